//! The limits and features that a device can be asked about.

use crate::sys::CUdevice_attribute;

open_enum! {
    /// A limit or feature to query with [`Device::attribute`](crate::Device::attribute).
    #[doc(alias = "CUdevice_attribute")]
    DeviceAttribute(CUdevice_attribute) {
        /// The maximum number of threads in a block.
        MAX_THREADS_PER_BLOCK = CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
        /// The maximum block size in x.
        MAX_BLOCK_DIM_X = CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X,
        /// The maximum block size in y.
        MAX_BLOCK_DIM_Y = CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y,
        /// The maximum block size in z.
        MAX_BLOCK_DIM_Z = CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z,
        /// The maximum grid size in x.
        MAX_GRID_DIM_X = CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X,
        /// The maximum grid size in y.
        MAX_GRID_DIM_Y = CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y,
        /// The maximum grid size in z.
        MAX_GRID_DIM_Z = CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z,
        /// The maximum bytes of shared memory per block, without opting in.
        MAX_SHARED_MEMORY_PER_BLOCK = CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK,
        /// The maximum bytes of shared memory per block that a kernel can opt in to.
        MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
        /// Bytes of shared memory on a multiprocessor.
        MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
        /// Bytes of constant memory.
        TOTAL_CONSTANT_MEMORY = CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY,
        /// Threads in a warp.
        WARP_SIZE = CU_DEVICE_ATTRIBUTE_WARP_SIZE,
        /// The maximum number of registers that a block can use.
        MAX_REGISTERS_PER_BLOCK = CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK,
        /// Registers on a multiprocessor.
        MAX_REGISTERS_PER_MULTIPROCESSOR = CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR,
        /// The number of multiprocessors.
        MULTIPROCESSOR_COUNT = CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        /// The maximum number of threads resident on a multiprocessor.
        MAX_THREADS_PER_MULTIPROCESSOR = CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR,
        /// The maximum number of blocks resident on a multiprocessor.
        MAX_BLOCKS_PER_MULTIPROCESSOR = CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR,
        /// The clock rate in kHz.
        CLOCK_RATE = CU_DEVICE_ATTRIBUTE_CLOCK_RATE,
        /// The memory clock rate in kHz.
        MEMORY_CLOCK_RATE = CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
        /// The width of the memory bus in bits.
        GLOBAL_MEMORY_BUS_WIDTH = CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
        /// Bytes of L2 cache.
        L2_CACHE_SIZE = CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE,
        /// The number of copy engines.
        ASYNC_ENGINE_COUNT = CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT,
        /// The major number of the compute capability.
        COMPUTE_CAPABILITY_MAJOR = CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        /// The minor number of the compute capability.
        COMPUTE_CAPABILITY_MINOR = CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        /// Whether a watchdog ends long kernels.
        KERNEL_EXEC_TIMEOUT = CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT,
        /// Whether the device shares the host's memory.
        INTEGRATED = CU_DEVICE_ATTRIBUTE_INTEGRATED,
        /// Whether memory errors are corrected.
        ECC_ENABLED = CU_DEVICE_ATTRIBUTE_ECC_ENABLED,
        /// Whether the device shares one address space with the host.
        UNIFIED_ADDRESSING = CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING,
        /// Whether the device supports managed memory.
        MANAGED_MEMORY = CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY,
        /// Whether the device can use managed memory while the host does.
        CONCURRENT_MANAGED_ACCESS = CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS,
        /// Whether the device supports stream-ordered allocation.
        MEMORY_POOLS_SUPPORTED = CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
        /// Whether the device supports virtual memory management: reserving and mapping addresses.
        VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
        /// Whether streams have priorities.
        STREAM_PRIORITIES_SUPPORTED = CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED,
        /// Whether the device supports cooperative launches.
        COOPERATIVE_LAUNCH = CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH,
        /// Whether the device supports thread block clusters.
        CLUSTER_LAUNCH = CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH,
        /// Whether the device supports tensor maps.
        TENSOR_MAP_ACCESS_SUPPORTED = CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED,
        /// The alignment in bytes that a texture's buffer needs.
        TEXTURE_ALIGNMENT = CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT,
        /// The maximum bytes of L2 cache that can be set aside for persisting accesses.
        MAX_PERSISTING_L2_CACHE_SIZE = CU_DEVICE_ATTRIBUTE_MAX_PERSISTING_L2_CACHE_SIZE,
        /// The size in bytes of the largest buffer that a stream can make persist in the L2 cache.
        MAX_ACCESS_POLICY_WINDOW_SIZE = CU_DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE,
    }
}

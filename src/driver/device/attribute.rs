//! The limits and features that a device can be asked about.

use crate::sys::CUdevice_attribute;

open_enum! {
    /// A question for [`Device::attribute`](crate::Device::attribute).
    #[doc(alias = "CUdevice_attribute")]
    DeviceAttribute(CUdevice_attribute) {
        /// The most threads in a block.
        MAX_THREADS_PER_BLOCK = CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
        /// The largest block in x.
        MAX_BLOCK_DIM_X = CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X,
        /// The largest block in y.
        MAX_BLOCK_DIM_Y = CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y,
        /// The largest block in z.
        MAX_BLOCK_DIM_Z = CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z,
        /// The largest grid in x.
        MAX_GRID_DIM_X = CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X,
        /// The largest grid in y.
        MAX_GRID_DIM_Y = CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y,
        /// The largest grid in z.
        MAX_GRID_DIM_Z = CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z,
        /// Bytes of shared memory that a block gets without asking.
        MAX_SHARED_MEMORY_PER_BLOCK = CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK,
        /// Bytes of shared memory that a block can ask for.
        MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
        /// Bytes of shared memory on a multiprocessor.
        MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
        /// Bytes of constant memory.
        TOTAL_CONSTANT_MEMORY = CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY,
        /// Threads in a warp.
        WARP_SIZE = CU_DEVICE_ATTRIBUTE_WARP_SIZE,
        /// The most registers that a block can use.
        MAX_REGISTERS_PER_BLOCK = CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK,
        /// Registers on a multiprocessor.
        MAX_REGISTERS_PER_MULTIPROCESSOR = CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR,
        /// The number of multiprocessors.
        MULTIPROCESSOR_COUNT = CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        /// The most threads resident on a multiprocessor.
        MAX_THREADS_PER_MULTIPROCESSOR = CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR,
        /// The most blocks resident on a multiprocessor.
        MAX_BLOCKS_PER_MULTIPROCESSOR = CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR,
        /// The clock in kHz.
        CLOCK_RATE = CU_DEVICE_ATTRIBUTE_CLOCK_RATE,
        /// The memory clock in kHz.
        MEMORY_CLOCK_RATE = CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
        /// The memory bus in bits.
        GLOBAL_MEMORY_BUS_WIDTH = CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
        /// Bytes of L2 cache.
        L2_CACHE_SIZE = CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE,
        /// The number of copy engines.
        ASYNC_ENGINE_COUNT = CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT,
        /// The architecture's major number.
        COMPUTE_CAPABILITY_MAJOR = CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        /// The architecture's minor number.
        COMPUTE_CAPABILITY_MINOR = CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        /// Whether a watchdog ends long kernels.
        KERNEL_EXEC_TIMEOUT = CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT,
        /// Whether it shares the host's memory.
        INTEGRATED = CU_DEVICE_ATTRIBUTE_INTEGRATED,
        /// Whether memory errors are corrected.
        ECC_ENABLED = CU_DEVICE_ATTRIBUTE_ECC_ENABLED,
        /// Whether it shares one address space with the host.
        UNIFIED_ADDRESSING = CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING,
        /// Whether it has managed memory.
        MANAGED_MEMORY = CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY,
        /// Whether it can use managed memory while the host does.
        CONCURRENT_MANAGED_ACCESS = CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS,
        /// Whether it has stream-ordered allocation.
        MEMORY_POOLS_SUPPORTED = CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
        /// Whether it can reserve and map addresses.
        VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
        /// Whether streams have priorities.
        STREAM_PRIORITIES_SUPPORTED = CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED,
        /// Whether it has cooperative launches.
        COOPERATIVE_LAUNCH = CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH,
        /// Whether it has thread block clusters.
        CLUSTER_LAUNCH = CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH,
        /// Whether it has tensor maps.
        TENSOR_MAP_ACCESS_SUPPORTED = CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED,
        /// The bytes that the address of a texture's buffer is a multiple of.
        TEXTURE_ALIGNMENT = CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT,
        /// The most bytes of L2 cache that can be set aside for what persists.
        MAX_PERSISTING_L2_CACHE_SIZE = CU_DEVICE_ATTRIBUTE_MAX_PERSISTING_L2_CACHE_SIZE,
        /// The largest buffer that a stream can have persist.
        MAX_ACCESS_POLICY_WINDOW_SIZE = CU_DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE,
    }
}

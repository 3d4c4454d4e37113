//! How much of the device a kernel can keep busy.

use std::ffi::c_int;

use crate::driver::{call, out};
use crate::sys::{CUfunction, Driver};
use crate::{DeviceAttribute, Kernel, LaunchConfig, Result};

/// The result of [`Kernel::suggested_block_size`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct BlockSize {
    /// The block size that lets the most threads be resident at once.
    pub threads: u32,
    /// The number of such blocks that fills the device.
    pub min_blocks: u32,
}

fn saturated(count: u32) -> c_int {
    c_int::try_from(count).unwrap_or(c_int::MAX)
}

/// # Occupancy
///
/// These methods apply to the kernel on its library's device. `shared_bytes` is the dynamic shared
/// memory for each block.
impl Kernel {
    /// Returns how many blocks of `threads` threads can be resident on one multiprocessor, which
    /// may be zero.
    ///
    /// Calls
    /// [`cuOccupancyMaxActiveBlocksPerMultiprocessor`](crate::sys::Driver::cuOccupancyMaxActiveBlocksPerMultiprocessor).
    #[doc(alias = "cuOccupancyMaxActiveBlocksPerMultiprocessor", alias = "occupancy")]
    pub fn max_active_blocks(&self, threads: u32, shared_bytes: usize) -> Result<u32> {
        let threads = saturated(threads);
        // SAFETY: the function is live, and the pointer is to a live integer.
        self.ask(|cu, raw, n| unsafe {
            call!(cu, cuOccupancyMaxActiveBlocksPerMultiprocessor(n, raw, threads, shared_bytes))
        })
        .map(c_int::unsigned_abs)
    }

    /// Returns the block size with the best occupancy, which is a good first guess at the fastest
    /// size.
    ///
    /// Calls
    /// [`cuOccupancyMaxPotentialBlockSize`](crate::sys::Driver::cuOccupancyMaxPotentialBlockSize).
    /// For a kernel with a `.reqntid`, returns the number of threads that the kernel requires
    /// instead.
    #[doc(alias = "cuOccupancyMaxPotentialBlockSize")]
    pub fn suggested_block_size(&self, shared_bytes: usize) -> Result<BlockSize> {
        // The driver ignores `.reqntid` here, and suggests a size that it would refuse to launch.
        if let Some(block) = self.required_block() {
            let threads = block.into_iter().fold(1, u32::saturating_mul);
            let device = self.context().device();
            let multiprocessors = device.attribute(DeviceAttribute::MULTIPROCESSOR_COUNT)?;
            let each = self.max_active_blocks(threads, shared_bytes)?;
            return Ok(BlockSize { threads, min_blocks: each * multiprocessors.unsigned_abs() });
        }
        // SAFETY: the function is live, and both pointers are to live integers.
        let (blocks, threads): (c_int, c_int) = self.ask(|cu, raw, (blocks, threads)| unsafe {
            call!(cu, cuOccupancyMaxPotentialBlockSize(blocks, threads, raw, None, shared_bytes, 0))
        })?;
        Ok(BlockSize { threads: threads.unsigned_abs(), min_blocks: blocks.unsigned_abs() })
    }

    /// Returns the bytes of dynamic shared memory available to each block, when one multiprocessor
    /// runs `blocks` blocks of `threads` threads.
    ///
    /// Calls
    /// [`cuOccupancyAvailableDynamicSMemPerBlock`](crate::sys::Driver::cuOccupancyAvailableDynamicSMemPerBlock).
    #[doc(alias = "cuOccupancyAvailableDynamicSMemPerBlock")]
    pub fn available_shared_memory(&self, blocks: u32, threads: u32) -> Result<usize> {
        let (blocks, threads) = (saturated(blocks), saturated(threads));
        // SAFETY: the function is live, and the pointer is to a live integer.
        self.ask(|cu, function, bytes| unsafe {
            call!(cu, cuOccupancyAvailableDynamicSMemPerBlock(bytes, function, blocks, threads))
        })
    }

    /// Returns how many of `config`'s clusters can be resident on the device.
    ///
    /// Calls [`cuOccupancyMaxActiveClusters`](crate::sys::Driver::cuOccupancyMaxActiveClusters).
    #[doc(alias = "cuOccupancyMaxActiveClusters")]
    pub fn max_active_clusters(&self, config: LaunchConfig) -> Result<u32> {
        self.ask(|cu, function, count| {
            // SAFETY: the function is live, and the pointers are to live values.
            config.with_raw(std::ptr::null_mut(), |config| unsafe {
                call!(cu, cuOccupancyMaxActiveClusters(count, function, config))
            })
        })
        .map(c_int::unsigned_abs)
    }

    /// Returns the maximum number of blocks in a cluster, for a launch with `config`'s grid, block
    /// and shared memory.
    ///
    /// Calls
    /// [`cuOccupancyMaxPotentialClusterSize`](crate::sys::Driver::cuOccupancyMaxPotentialClusterSize).
    #[doc(alias = "cuOccupancyMaxPotentialClusterSize")]
    pub fn max_cluster_size(&self, config: LaunchConfig) -> Result<u32> {
        self.ask(|cu, function, size| {
            // SAFETY: the function is live, and the pointers are to live values.
            config.with_raw(std::ptr::null_mut(), |config| unsafe {
                call!(cu, cuOccupancyMaxPotentialClusterSize(size, function, config))
            })
        })
        .map(c_int::unsigned_abs)
    }

    fn ask<T: Default>(
        &self,
        question: impl FnOnce(&Driver, CUfunction, &mut T) -> Result<()>,
    ) -> Result<T> {
        let cu = self.context().raw_context().enter()?;
        out(|answer| question(&cu, self.as_raw_function(), answer)).map_err(|error| {
            error.prefix(format_args!("cannot work out the occupancy of {:?}", self.name()))
        })
    }
}

//! How much of the device a kernel can keep busy.

use std::ffi::c_int;

use crate::driver::{call, out};
use crate::sys::{CUfunction, Driver};
use crate::{DeviceAttribute, Kernel, LaunchConfig, Result};

/// What [`Kernel::suggested_block_size`] gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct BlockSize {
    /// The threads in a block with which the most can be resident at once.
    pub threads: u32,
    /// The number of such blocks that fills the device.
    pub min_blocks: u32,
}

fn saturated(count: u32) -> c_int {
    c_int::try_from(count).unwrap_or(c_int::MAX)
}

/// These are about the kernel on its library's device. `shared_bytes` is dynamic shared memory for each block.
impl Kernel {
    /// How many blocks of `threads` can be resident on one multiprocessor. It is zero if none can.
    #[doc(alias = "cuOccupancyMaxActiveBlocksPerMultiprocessor", alias = "occupancy")]
    pub fn max_active_blocks(&self, threads: u32, shared_bytes: usize) -> Result<u32> {
        let threads = saturated(threads);
        // SAFETY: the function is live, and the pointer is to a live integer.
        self.ask(|cu, raw, n| unsafe {
            call!(cu, cuOccupancyMaxActiveBlocksPerMultiprocessor(n, raw, threads, shared_bytes))
        })
        .map(c_int::unsigned_abs)
    }

    /// The block size with the best occupancy, which is a good first guess at the fastest. For a kernel
    /// with a `.reqntid`, it is the number of threads that the kernel requires.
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

    /// The dynamic shared memory that each block can have, with `blocks` of `threads` on one multiprocessor.
    #[doc(alias = "cuOccupancyAvailableDynamicSMemPerBlock")]
    pub fn available_shared_memory(&self, blocks: u32, threads: u32) -> Result<usize> {
        let (blocks, threads) = (saturated(blocks), saturated(threads));
        // SAFETY: the function is live, and the pointer is to a live integer.
        self.ask(|cu, function, bytes| unsafe {
            call!(cu, cuOccupancyAvailableDynamicSMemPerBlock(bytes, function, blocks, threads))
        })
    }

    /// How many of `config`'s clusters can be resident on the device.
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

    /// The most blocks that a cluster can have, in a launch with `config`'s grid, block and memory.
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

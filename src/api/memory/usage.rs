//! Where a device's memory is, and how much of it the block cache may keep.

use crate::alloc::set_cache_limit;
use crate::{Context, MemoryUsage, Result};

/// # Memory usage
impl Context {
    /// Returns where the device's memory is: in live buffers, held by graphs, cached, or outside
    /// cudrive. An error for running out of memory has the same figures.
    ///
    /// ```
    /// # cudrive_emulator::install_if_no_gpu()?;
    /// # let ctx = cudrive::Context::new(0)?;
    /// # let stream = ctx.create_stream()?;
    /// ctx.reset_peak_memory();
    /// drop(stream.alloc::<u8>(3000)?);
    /// let _kept = stream.alloc::<u8>(1000)?;
    /// let usage = ctx.memory_usage()?;
    /// assert_eq!((usage.live, usage.peak), (1000, 3000));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias = "memory_stats", alias = "memory_allocated")]
    pub fn memory_usage(&self) -> Result<MemoryUsage> {
        self.0.memory_usage()
    }

    /// Starts [`MemoryUsage::peak`] again from what is in use now.
    pub fn reset_peak_memory(&self) {
        self.raw_context().ledger.reset_peak();
    }

    /// Limits the block cache, and empties it. Zero switches it off.
    ///
    /// The cache keeps dropped buffers of up to 4 MiB from the context's own pool, so that
    /// allocating and dropping them make no driver call. The default is 64 MiB for all of the
    /// context's streams together. With `CUDRIVE_CHECK=all` in the environment, the cache stays off.
    pub fn set_block_cache_limit(&self, bytes: usize) -> Result<()> {
        set_cache_limit(self.raw_context(), Some(bytes));
        self.0.release_caches(true)
    }
}

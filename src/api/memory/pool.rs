//! Pools, which keep freed memory for the next allocation.

use std::sync::Arc;

use crate::alloc::Pool;
use crate::base::{bail, not_owned};
use crate::driver::{self, Owned, Raw, process};
use crate::sys::CUmemoryPool;
use crate::{Context, PoolStats, Result, Version};

/// A memory pool in addition to the one that each context has.
///
/// Cloning the handle is cheap. The pool's buffers keep the pool alive.
///
/// ```
/// # cudrive_emulator::install_if_no_gpu()?;
/// # let ctx = cudrive::Context::new(0)?;
/// # let stream = ctx.create_stream()?;
/// let pool = ctx.create_pool(&cudrive::PoolOptions::new().retention(64 << 20).limit(1 << 30))?;
/// let buffer = stream.alloc_in::<f32>(&pool, 1000)?;
/// assert_eq!(pool.stats()?.used, 4000);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[doc(alias = "CUmemoryPool")]
pub struct MemoryPool {
    pub(crate) pool: Arc<Pool>,
    context: Context,
}

/// Settings for [`Context::create_pool`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PoolOptions {
    retained: Option<usize>,
    limit: Option<usize>,
    is_shareable: bool,
}

impl PoolOptions {
    /// Returns the defaults: the pool keeps all freed memory, and has no limit.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the release threshold. At each synchronization, the pool returns unused memory to the
    /// device until the pool holds `bytes`.
    pub fn retention(mut self, bytes: usize) -> Self {
        self.retained = Some(bytes);
        self
    }

    /// Limits the pool's size. An allocation that would grow the pool beyond `bytes` fails as out
    /// of memory. The driver rounds the limit up. Needs CUDA 12.2.
    ///
    /// A limit of all the device's memory or more, such as `usize::MAX`, means no limit.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = Some(bytes);
        self
    }

    /// Sets whether the pool can be shared with other processes, on Unix.
    pub fn shareable(mut self, on: bool) -> Self {
        self.is_shareable = on;
        self
    }
}

/// # Memory pools
impl Context {
    /// Returns whether the device supports memory pools. Without pools, every allocation is a
    /// [plain](crate::Stream::alloc_plain) one.
    pub fn has_pools(&self) -> bool {
        self.0.pool.is_some()
    }

    /// Returns the context's own pool, which [`Stream::alloc`](crate::Stream::alloc) takes from, or
    /// `None` on a device without pools.
    ///
    /// Use it to change the pool's retention, or to let another library allocate from the pool. The
    /// context owns the pool, so [`MemoryPool::into_raw`] fails.
    pub fn pool(&self) -> Option<MemoryPool> {
        self.0.pool.clone().map(|pool| MemoryPool { pool, context: self.clone() })
    }

    /// Returns the statistics of the context's own pool, or all zeros on a device without pools.
    ///
    /// Calls [`cuMemPoolGetAttribute`](crate::sys::Driver::cuMemPoolGetAttribute).
    #[doc(alias = "cuMemPoolGetAttribute")]
    pub fn pool_stats(&self) -> Result<PoolStats> {
        self.pool().map_or(Ok(PoolStats::default()), |pool| pool.stats())
    }

    /// Empties the block cache, and releases unused memory from the context's own pool, down to `keep` reserved bytes.
    ///
    /// Memory counts as unused once the host has synchronized with the stream that freed it. Calls
    /// [`cuMemPoolTrimTo`](crate::sys::Driver::cuMemPoolTrimTo).
    #[doc(alias = "cuMemPoolTrimTo")]
    pub fn trim_pool(&self, keep: usize) -> Result<()> {
        self.pool().map_or(Ok(()), |pool| pool.trim(keep))
    }

    /// Creates a pool for [`Stream::alloc_in`](crate::Stream::alloc_in).
    ///
    /// Calls [`cuMemPoolCreate`](crate::sys::Driver::cuMemPoolCreate).
    ///
    /// # Errors
    /// Fails if the device has no memory pools, or if `options` has a limit and the driver is older
    /// than CUDA 12.2.
    #[doc(alias = "cuMemPoolCreate")]
    pub fn create_pool(&self, options: &PoolOptions) -> Result<MemoryPool> {
        if !self.has_pools() {
            bail!(Unsupported, "the device has no memory pools");
        }
        // With a huge limit, the driver reports that it is out of memory.
        let device_bytes = self.device().total_memory()?;
        let limit = options.limit.filter(|&bytes| bytes < device_bytes);
        if limit.is_some() {
            driver::require(Version::new(12, 2), "a pool's limit")?;
        }
        let retention = options.retained.unwrap_or(usize::MAX);
        let pool = Pool::create(self.raw_context(), limit, options.is_shareable)
            .and_then(|pool| pool.set_retention(retention).map(|()| pool))
            .map_err(|error| error.prefix("cannot create the pool"))?;
        let pool = Arc::new(pool);
        self.0.created_pools.push(&pool);
        Ok(MemoryPool { pool, context: self.clone() })
    }
}

impl MemoryPool {
    /// Returns the context whose streams allocate from the pool.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Returns the pool's statistics.
    pub fn stats(&self) -> Result<PoolStats> {
        process::check_usable()?;

        self.pool.stats()
    }

    /// Releases the pool's unused memory, down to `keep` reserved bytes. See
    /// [`Context::trim_pool`].
    pub fn trim(&self, keep: usize) -> Result<()> {
        if self.pool.is_own() {
            self.context.0.release_caches(true)?;
        }
        self.pool.trim(keep)
    }

    /// Changes the release threshold. See [`PoolOptions::retention`]. Blocks in the
    /// [block cache](Context::set_block_cache_limit) stay reserved until [`trim`](Self::trim).
    pub fn set_retention(&self, bytes: usize) -> Result<()> {
        self.pool.set_retention(bytes)
    }

    /// Lets `peer`'s work use all of the pool's buffers from now on. For a context's own pool, this
    /// [enables peer access](Context::enable_peer_access).
    ///
    /// Calls [`cuMemPoolSetAccess`](crate::sys::Driver::cuMemPoolSetAccess).
    #[doc(alias = "cuMemPoolSetAccess")]
    pub fn grant_access(&self, peer: &Context) -> Result<()> {
        let Some(peers) = &self.pool.peers else {
            return peer.enable_peer_access(&self.context);
        };
        let opened = self.pool.open_to(peer.device());
        opened.map_err(|error| error.prefix(format_args!("cannot open the pool to {peer:?}")))?;
        peers.add(peer.raw_context());
        Ok(())
    }

    /// Returns the driver's handle, which is valid while this pool lives.
    pub fn as_raw(&self) -> CUmemoryPool {
        self.pool.raw.raw()
    }

    /// Wraps another library's pool, or a device's default pool. cudrive never destroys the pool.
    ///
    /// # Safety
    /// `raw` must be a pool on `context`'s device. The pool must stay live until this handle, its
    /// clones, their buffers and the graphs that use those buffers are gone, and the buffers' frees
    /// have finished.
    pub unsafe fn borrow_raw(context: &Context, raw: CUmemoryPool) -> Self {
        // SAFETY: as the caller promises.
        let raw = unsafe { Owned::borrowed(context.raw_context(), Raw(raw)) };
        Self { pool: Arc::new(Pool::new(raw)), context: context.clone() }
    }

    /// Takes ownership of a pool.
    ///
    /// # Safety
    /// `raw` must be a live pool on `context`'s device that nothing else destroys. Whatever other
    /// code allocates from the pool must be freed, and those frees must have finished, before this
    /// handle and its clones are gone.
    pub unsafe fn from_raw(context: &Context, raw: CUmemoryPool) -> Self {
        // SAFETY: as the caller promises.
        let pool = unsafe { Self::borrow_raw(context, raw) };
        // SAFETY: the caller gives up the right to destroy the pool.
        unsafe { pool.pool.raw.own() };
        pool
    }

    /// Gives up ownership, so the caller must destroy the pool. Remaining clones and buffers
    /// [borrow](Self::borrow_raw) the pool from now on.
    ///
    /// Wait for the frees of the pool's buffers before destroying the pool, or the driver may
    /// crash.
    ///
    /// # Errors
    /// Fails if the pool is borrowed or was given away already.
    pub fn into_raw(self) -> Result<CUmemoryPool> {
        self.pool.raw.disown().then(|| self.as_raw()).ok_or_else(|| not_owned("pool"))
    }
}

debug_fields!(MemoryPool, |it| { raw: it.as_raw(), context: it.context });

//! Pools, which keep freed memory for the next allocation.

use std::sync::Arc;

use crate::alloc::Pool;
use crate::base::{error, not_owned};
use crate::driver::{self, Owned, Raw};
use crate::sys::CUmemoryPool;
use crate::{Context, PoolStats, Result, Version};

/// A pool of the user's own, beside the one that each context has. It is cheap to clone, and its buffers
/// keep it alive.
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
    /// The defaults: it keeps all that is freed, and has no limit.
    pub fn new() -> Self {
        Self::default()
    }

    /// At each wait, it gives unused memory back to the device until it holds `bytes`.
    pub fn retention(mut self, bytes: usize) -> Self {
        self.retained = Some(bytes);
        self
    }

    /// An allocation that needs it to hold more than `bytes` runs out of memory. The driver rounds the
    /// limit up. Needs CUDA 12.2.
    ///
    /// A limit of all the device's memory or more, such as `usize::MAX`, means no limit.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = Some(bytes);
        self
    }

    /// Lets it be shared with other processes, on Unix.
    pub fn shareable(mut self, on: bool) -> Self {
        self.is_shareable = on;
        self
    }
}

impl Context {
    /// Whether the device has memory pools. Without them every allocation is a plain one.
    pub fn has_pools(&self) -> bool {
        self.0.pool.is_some()
    }

    /// What the context's own pool holds. All is zero on a device without pools.
    #[doc(alias = "cuMemPoolGetAttribute")]
    pub fn pool_stats(&self) -> Result<PoolStats> {
        self.0.pool.as_deref().map_or(Ok(PoolStats::default()), Pool::stats)
    }

    /// Gives its own pool's unused memory back to the device, down to `keep` bytes reserved.
    ///
    /// Memory counts as unused once the host has waited for the stream that freed it.
    #[doc(alias = "cuMemPoolTrimTo")]
    pub fn trim_pool(&self, keep: usize) -> Result<()> {
        self.0.pool.as_ref().map_or(Ok(()), |pool| pool.trim(keep))
    }

    /// A new pool, for [`Stream::alloc_in`](crate::Stream::alloc_in).
    #[doc(alias = "cuMemPoolCreate")]
    pub fn create_pool(&self, options: &PoolOptions) -> Result<MemoryPool> {
        if !self.has_pools() {
            return Err(error!(Unsupported, "the device has no memory pools"));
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
        Ok(MemoryPool { pool: Arc::new(pool), context: self.clone() })
    }
}

impl MemoryPool {
    /// The context whose streams allocate from it.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// What it holds.
    pub fn stats(&self) -> Result<PoolStats> {
        self.pool.stats()
    }

    /// As [`Context::trim_pool`].
    pub fn trim(&self, keep: usize) -> Result<()> {
        self.pool.trim(keep)
    }

    /// Changes what [`PoolOptions::retention`] set.
    pub fn set_retention(&self, bytes: usize) -> Result<()> {
        self.pool.set_retention(bytes)
    }

    /// Lets `peer`'s work use all its buffers, from now on.
    #[doc(alias = "cuMemPoolSetAccess")]
    pub fn grant_access(&self, peer: &Context) -> Result<()> {
        self.pool
            .open_to(peer.device())
            .map_err(|error| error.prefix(format_args!("cannot open the pool to {peer:?}")))?;
        if let Some(peers) = &self.pool.peers {
            peers.add(peer.raw_context());
        }
        Ok(())
    }

    /// The driver's handle, valid while this pool lives.
    pub fn as_raw(&self) -> CUmemoryPool {
        self.pool.raw.raw()
    }

    /// A handle to another library's pool, or to a device's default one, which it never destroys.
    ///
    /// # Safety
    /// `raw` is a pool on `context`'s device, and stays live until this handle, its clones, their buffers and
    /// the graphs that use those are gone, and the buffers' frees have finished.
    pub unsafe fn borrow_raw(context: &Context, raw: CUmemoryPool) -> Self {
        // SAFETY: as the caller promises.
        let raw = unsafe { Owned::borrowed(context.raw_context(), Raw(raw)) };
        Self { pool: Arc::new(Pool::new(raw)), context: context.clone() }
    }

    /// Takes over a pool.
    ///
    /// # Safety
    /// `raw` is a live pool on `context`'s device that nothing else destroys. Whatever other code allocates from it
    /// is freed, and those frees have finished, before this handle and its clones are gone.
    pub unsafe fn from_raw(context: &Context, raw: CUmemoryPool) -> Self {
        // SAFETY: as the caller promises.
        let pool = unsafe { Self::borrow_raw(context, raw) };
        // SAFETY: the caller gives up the right to destroy the pool.
        unsafe { pool.pool.raw.own() };
        pool
    }

    /// Hands over the duty to destroy it. Clones and buffers that are left [borrow](Self::borrow_raw) it from now on.
    /// Wait for its buffers' frees before destroying it, or the driver may crash.
    pub fn into_raw(self) -> Result<CUmemoryPool> {
        self.pool.raw.disown().then(|| self.as_raw()).ok_or_else(|| not_owned("pool"))
    }
}

debug_fields!(MemoryPool, |it| { raw: it.as_raw(), context: it.context });

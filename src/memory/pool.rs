//! Pools, which keep freed memory for the next allocation.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use super::reach::{PeerSet, full_access, location};
use crate::context::{Destroy, Owned, RawContext};
use crate::driver::{self, Raw, call, lock, out};
use crate::error::{error, not_owned};
use crate::order::{SyncPoint, Turn};
use crate::sys::{
    CUmemAllocationHandleType, CUmemAllocationType, CUmemPool_attribute as Attribute,
    CUmemPoolHandle_st, CUmemPoolProps, CUmemoryPool, CUstream, Driver,
};
use crate::{Context, Device, DeviceAttribute, Result, Version};

/// The header lets a pool go before its blocks and their frees, but driver 580 may then read the destroyed
/// pool and crash. So blocks hold this, or for a context's own pool the context, and the driver's pool
/// waits for their frees.
pub(crate) struct Pool {
    raw: Arc<Owned<Raw<CUmemPoolHandle_st>>>,
    /// None for a context's own pool, which its peers can reach.
    pub grants: Option<PeerSet>,
    /// The last on each stream. A context's own pool hears of it only when the stream is dropped, which
    /// spares each free a lock.
    frees: Mutex<Vec<SyncPoint>>,
}

impl Destroy for Raw<CUmemPoolHandle_st> {
    unsafe fn destroy(&self, context: &RawContext) -> Result<()> {
        // SAFETY: as the caller promises, and the context's stream is live.
        unsafe { Pool::destroy(context.driver, self.0, context.free_stream()) }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let frees = std::mem::take(self.frees.get_mut().unwrap_or_else(PoisonError::into_inner));
        frees.into_iter().for_each(|free| self.raw.context().retire(free, self.raw.clone()));
    }
}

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

/// The state of a pool, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// In live buffers.
    pub used: usize,
    /// Taken from the device, whether used or kept for reuse.
    pub reserved: usize,
    /// The most that was ever used.
    pub peak_used: usize,
    /// The most that was ever reserved.
    pub peak_reserved: usize,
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

/// What memory that may be `shareable` is made with.
pub(super) fn handle_type(shareable: bool) -> CUmemAllocationHandleType {
    match shareable {
        true => CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        false => CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
    }
}

impl Pool {
    fn new(raw: Owned<Raw<CUmemPoolHandle_st>>, grants: Option<PeerSet>) -> Self {
        Self { raw: Arc::new(raw), grants, frees: Mutex::default() }
    }

    /// Waits for the frees on the context's `idle` stream, which have no mark and nothing before them.
    ///
    /// # Safety
    /// Both handles are live, and `raw` is never used again.
    pub unsafe fn destroy(driver: &Driver, raw: CUmemoryPool, idle: CUstream) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            let waited = call!(driver, cuStreamSynchronize(idle));
            waited.and(call!(driver, cuMemPoolDestroy(raw)))
        }
    }

    pub fn note_free(&self, free: SyncPoint) {
        let mut frees = lock(&self.frees);
        if let Some(last) = frees.iter_mut().rfind(|last| last.is_on(&free.clock)) {
            last.epoch = free.epoch.max(last.epoch);
            return;
        }
        // Only a full list is swept, so that each stream costs a bounded number of queries on average.
        let mut finished = Vec::new();
        if frees.len() == frees.capacity() {
            finished.extend(frees.extract_if(.., |last| last.poll_if_closed()));
            let unfinished = frees.len();
            frees.reserve(unfinished);
        }
        frees.push(free);
        // Their destructors call the driver.
        drop((frees, finished));
    }

    /// The device's default pool is left alone, since other libraries share its settings.
    pub fn create_if_supported(context: &Arc<RawContext>) -> Result<Option<Self>> {
        let is_supported = context.device.attribute(DeviceAttribute::MEMORY_POOLS_SUPPORTED)? != 0;
        if !is_supported {
            return Ok(None);
        }
        let pool = Self::create(context, &PoolOptions::new(), None)?;
        pool.raw.disown();
        // SAFETY: the pool is new, and its handle here, which keeps the context, only borrows it now.
        unsafe { context.adopt_pool(pool.raw.raw()) };
        Ok(Some(pool))
    }

    fn create(
        context: &Arc<RawContext>,
        options: &PoolOptions,
        grants: Option<PeerSet>,
    ) -> Result<Self> {
        let properties = CUmemPoolProps {
            allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handleTypes: handle_type(options.is_shareable),
            location: location(context.device),
            // Zero would mean no limit.
            maxSize: options.limit.map_or(0, |bytes| bytes.max(1)),
            ..Default::default()
        };
        let cu = context.enter()?;
        // SAFETY: the call stores a new pool, and the properties are zero where not set.
        let raw =
            unsafe { Owned::create(context, |raw| call!(cu, cuMemPoolCreate(raw, &properties))) }?;
        let pool = Self::new(raw, grants);
        pool.set_retention(options.retained.unwrap_or(usize::MAX)).map(|()| pool)
    }

    /// The address of a block that exists from `turn` on. The turn is not part of a capture.
    #[inline]
    pub(super) fn allocate(&self, turn: &mut Turn<'_>, bytes: usize) -> Result<u64> {
        turn.relax()?;
        let (pool, stream) = (self.raw.raw(), turn.stream());
        // SAFETY: both handles are live, and the pointer is to a live integer.
        out(|at| unsafe { call!(turn, cuMemAllocFromPoolAsync(at, bytes, pool, stream)) })
    }

    pub fn open_to(&self, device: Device) -> Result<()> {
        let cu = self.raw.context().enter()?;
        // SAFETY: the pool is live, and there is one description.
        unsafe { call!(cu, cuMemPoolSetAccess(self.raw.raw(), &full_access(device), 1)) }
    }

    fn set_retention(&self, bytes: usize) -> Result<()> {
        let (cu, mut bytes) = (self.raw.context().enter()?, bytes as u64);
        // SAFETY: this attribute is a 64-bit integer.
        unsafe {
            call!(
                cu,
                cuMemPoolSetAttribute(
                    self.raw.raw(),
                    Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                    (&raw mut bytes).cast()
                )
            )
        }
    }

    fn stats(&self) -> Result<PoolStats> {
        let cu = self.raw.context().enter()?;
        let read = |attribute| {
            // SAFETY: every attribute asked for here is a 64-bit integer.
            out(|bytes: &mut usize| unsafe {
                call!(
                    cu,
                    cuMemPoolGetAttribute(
                        self.raw.raw(),
                        attribute,
                        std::ptr::from_mut(bytes).cast()
                    )
                )
            })
        };
        Ok(PoolStats {
            used: read(Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?,
            reserved: read(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?,
            peak_used: read(Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?,
            peak_reserved: read(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?,
        })
    }

    fn trim(&self, keep: usize) -> Result<()> {
        let context = self.raw.context();
        let cu = context.enter()?;
        context.collect_deferred();
        // SAFETY: the stream and the pool are live.
        unsafe {
            call!(cu, cuStreamSynchronize(context.free_stream()))?;
            call!(cu, cuMemPoolTrimTo(self.raw.raw(), keep))
        }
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
        let options = PoolOptions { limit, ..*options };
        let pool = Pool::create(self.raw_context(), &options, Some(PeerSet::default()));
        Ok(MemoryPool {
            pool: Arc::new(pool.map_err(|error| error.prefix("cannot create the pool"))?),
            context: self.clone(),
        })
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
        self.pool.grants.iter().for_each(|grants| grants.add(peer.raw_context()));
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
        Self { pool: Arc::new(Pool::new(raw, Some(PeerSet::default()))), context: context.clone() }
    }

    /// Takes over a pool.
    ///
    /// # Safety
    /// `raw` is a live pool on `context`'s device that nothing else destroys. Whatever other code allocates from it
    /// is freed, and those frees have finished, before this handle and its clones are gone.
    pub unsafe fn from_raw(context: &Context, raw: CUmemoryPool) -> Self {
        // SAFETY: as the caller promises.
        unsafe {
            let pool = Self::borrow_raw(context, raw);
            pool.pool.raw.own();
            pool
        }
    }

    /// Hands over the duty to destroy it. Clones and buffers that are left [borrow](Self::borrow_raw) it from now on.
    /// Wait for its buffers' frees before destroying it, or the driver may crash.
    pub fn into_raw(self) -> Result<CUmemoryPool> {
        self.pool.raw.disown().then(|| self.as_raw()).ok_or_else(|| not_owned("pool"))
    }
}

impl fmt::Debug for MemoryPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryPool")
            .field("raw", &self.as_raw())
            .field("context", &self.context)
            .finish()
    }
}

//! The driver's pools of stream-ordered memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::scratch::Page;
use super::{DeferredFree, Physical, full_access, location};
use crate::base::{Mutex, Result, WeakList};
use crate::driver::{
    Account, Charge, Destroy, Device, DeviceAttribute, Holds, Owned, PeerSet, Raw, RawContext,
    call, destroy_pool, out,
};
use crate::sync::{HazardTracker, LockedClock};
use crate::sys::{
    CUmemAllocationHandleType, CUmemAllocationType, CUmemPool_attribute as Attribute,
    CUmemPoolHandle_st, CUmemPoolProps,
};

/// The header lets a pool go before its memory and their frees, but driver 580 may then read the destroyed
/// pool and crash. So regions hold this, or for a context's own pool the context, and the driver's pool
/// waits for their frees.
pub(crate) struct Pool {
    pub raw: Arc<Owned<Raw<CUmemPoolHandle_st>>>,
    /// None for a context's own pool, which the context's peers can reach.
    pub peers: Option<PeerSet>,
    /// A context's own pool hears of a stream's frees only when the stream is dropped.
    pub frees: HazardTracker,
    pub limit: Option<usize>,
    /// A capture may take pages in place of its memory. The driver must see all memory of a pool that has a limit,
    /// or that other code or another process has.
    pub(super) may_use_pages: bool,
    /// The other devices that have access to the pool.
    devices: Mutex<Vec<Device>>,
    mapped: WeakList<Page>,
    page_bytes: AtomicUsize,
    /// The peaks of `used` and `reserved`, as far as pages have raised them.
    page_peaks: [AtomicUsize; 2],
}

/// Physical memory that counts as a pool's.
pub(crate) struct PoolPage {
    pub physical: Owned<Physical>,
    pub bytes: usize,
    pool: Arc<Pool>,
    _charge: Charge,
}

impl PoolPage {
    pub fn new(pool: &Arc<Pool>, bytes: usize) -> Result<Arc<Self>> {
        let context = pool.raw.context();
        let physical = Physical::create(context, bytes, false)?;
        pool.page_bytes.fetch_add(bytes, Ordering::Relaxed);
        let charge = Charge::new(context, Account::new(pool.is_own(), true), bytes);
        Ok(Arc::new(Self { physical, bytes, pool: pool.clone(), _charge: charge }))
    }
}

impl Drop for PoolPage {
    fn drop(&mut self) {
        self.pool.page_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Destroy for Raw<CUmemPoolHandle_st> {
    unsafe fn destroy(&self, context: &RawContext) -> Result<()> {
        // SAFETY: as the caller promises, and the context's stream is live.
        unsafe { destroy_pool(context.driver, self.0, context.free_stream()) }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.raw.context().drop_after(self.frees.pending(), self.raw.clone(), Holds::PerhapsMemory);
    }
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

/// What memory that may be `shareable` is made with.
pub(crate) fn handle_type(shareable: bool) -> CUmemAllocationHandleType {
    match shareable {
        true => CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        false => CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
    }
}

impl Pool {
    /// A pool of the user's.
    pub fn new(raw: Owned<Raw<CUmemPoolHandle_st>>) -> Self {
        Self {
            raw: Arc::new(raw),
            peers: Some(PeerSet::default()),
            frees: HazardTracker::new(1, None),
            limit: None,
            may_use_pages: false,
            devices: Mutex::default(),
            mapped: WeakList::default(),
            page_bytes: AtomicUsize::new(0),
            page_peaks: Default::default(),
        }
    }

    /// Whether it is its context's own pool.
    #[inline]
    pub fn is_own(&self) -> bool {
        self.peers.is_none()
    }

    /// A context's own pool. The device's default one is left alone, since other libraries share its settings.
    pub fn create_if_supported(context: &Arc<RawContext>) -> Result<Option<Self>> {
        if context.device.attribute(DeviceAttribute::MEMORY_POOLS_SUPPORTED)? == 0 {
            return Ok(None);
        }
        let mut pool = Self::create(context, None, false)?;
        pool.set_retention(usize::MAX)?;
        pool.peers = None;
        pool.raw.disown();
        // SAFETY: the pool is new, and its handle here, which keeps the context, only borrows it now.
        unsafe { context.adopt_pool(pool.raw.raw()) };
        Ok(Some(pool))
    }

    pub fn create(
        context: &Arc<RawContext>,
        limit: Option<usize>,
        shareable: bool,
    ) -> Result<Self> {
        let properties = CUmemPoolProps {
            allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handleTypes: handle_type(shareable),
            location: location(context.device),
            // Zero would mean no limit.
            maxSize: limit.map_or(0, |bytes| bytes.max(1)),
            ..Default::default()
        };
        let cu = context.enter()?;
        // SAFETY: the call stores a new pool, and the properties are zero where not set.
        let mut pool = Self::new(unsafe {
            Owned::create(context, |raw| call!(cu, cuMemPoolCreate(raw, &properties)))
        }?);
        (pool.limit, pool.may_use_pages) = (limit, limit.is_none() && !shareable);
        Ok(pool)
    }

    #[inline]
    pub(super) fn allocate(&self, stream: &LockedClock<'_>, bytes: usize) -> Result<u64> {
        let (driver, stream) = (stream.clock.context.driver, stream.clock.raw());
        // SAFETY: both handles are live, and the pointer is to a live integer.
        out(|at| unsafe {
            call!(driver, cuMemAllocFromPoolAsync(at, bytes, self.raw.raw(), stream))
        })
    }

    pub fn open_to(&self, device: Device) -> Result<()> {
        let cu = self.raw.context().enter()?;
        // SAFETY: the pool is live, and there is one description.
        unsafe { call!(cu, cuMemPoolSetAccess(self.raw.raw(), &full_access(device), 1)) }?;
        if !self.devices().contains(&device) {
            self.devices.lock().push(device);
        }
        self.mapped.live().iter().try_for_each(|page| page.open_to(device))
    }

    /// The devices that can address its memory.
    pub(super) fn devices(&self) -> Vec<Device> {
        [&[self.raw.context().device][..], &self.devices.lock()].concat()
    }

    /// Has every grant of access cover `added`, which were mapped for `devices`.
    pub(super) fn register_pages(&self, added: &[Arc<Page>], devices: &[Device]) -> Result<()> {
        if added.is_empty() {
            return Ok(());
        }
        added.iter().for_each(|page| self.mapped.push(page));
        let granted_meanwhile =
            self.devices().into_iter().filter(|device| !devices.contains(device));
        granted_meanwhile
            .flat_map(|device| added.iter().map(move |page| page.open_to(device)))
            .try_for_each(|opened| opened)?;
        let PoolStats { used, reserved, .. } = self.stats()?;
        self.page_peaks
            .iter()
            .zip([used, reserved])
            .for_each(|(peak, now)| _ = peak.fetch_max(now, Ordering::Relaxed));
        Ok(())
    }

    pub fn set_retention(&self, bytes: usize) -> Result<()> {
        let (cu, mut bytes) = (self.raw.context().enter()?, bytes as u64);
        let key = Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: this attribute is a 64-bit integer.
        unsafe { call!(cu, cuMemPoolSetAttribute(self.raw.raw(), key, (&raw mut bytes).cast())) }
    }

    pub fn stats(&self) -> Result<PoolStats> {
        let cu = self.raw.context().enter()?;
        let read = |key| {
            let mut bytes = 0usize;
            // SAFETY: every attribute asked for here is a 64-bit integer.
            unsafe {
                call!(cu, cuMemPoolGetAttribute(self.raw.raw(), key, (&raw mut bytes).cast()))
            }
            .map(|()| bytes)
        };
        let (context, pages) = (self.raw.context(), self.page_bytes.load(Ordering::Relaxed));
        let deferred = DeferredFree::all_in(context);
        let deferred: usize =
            deferred.iter().filter(|free| free.is_from(self)).map(|free| free.bytes).sum();
        // The driver counts cached blocks as used.
        let (cached, peak_used) = match self.is_own() {
            true => (context.ledger.unfreed(), context.ledger.pool_peak()),
            false => (0, read(Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?),
        };
        let used = read(Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?
            .saturating_sub(deferred + cached)
            + pages;
        let reserved = read(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)? + pages;
        let [most_used, most_reserved] =
            self.page_peaks.each_ref().map(|peak| peak.load(Ordering::Relaxed));
        Ok(PoolStats {
            used,
            reserved,
            peak_used: peak_used.max(most_used).max(used),
            peak_reserved: read(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?
                .max(most_reserved)
                .max(reserved),
        })
    }

    pub fn trim(&self, keep: usize) -> Result<()> {
        let context = self.raw.context();
        let cu = context.enter()?;
        context.collect_all_deferred();
        // SAFETY: the stream and the pool are live.
        unsafe {
            call!(cu, cuStreamSynchronize(context.free_stream()))?;
            call!(cu, cuMemPoolTrimTo(self.raw.raw(), keep))
        }
    }
}

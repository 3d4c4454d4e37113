//! The part of a context that the crate's own objects hold on to.

use std::mem::take;

use std::sync::atomic::{AtomicU64, Ordering};

use super::deferred::DeferredDrops;
use super::{CaptureGate, Ledger};
use crate::base::{Mutex, Rank, Result, bail, error};
use crate::driver::{self, Device, Raw, Relaxed, call, out, report, retry_once, run_or_defer};
use crate::sys::{
    CUcontext, CUctx_st, CUevent_flags, CUevent_st, CUmemPoolHandle_st, CUmemoryPool, CUstream,
    CUstream_flags, CUstream_st, Driver,
};

/// Keeps the driver's context alive.
///
/// The crate's deferred drops hold this, not a [`Context`](crate::Context). So the last `Context` can go
/// while they wait, and it drains them. A user's kept value may hold a `Context`.
pub(crate) struct RawContext {
    pub driver: &'static Driver,
    pub device: Device,
    /// The device's memory.
    pub total_bytes: usize,
    /// Whether kernels have a preferred cluster size. Asking for it elsewhere fails, which takes long.
    pub has_preferred_clusters: bool,
    pub ledger: Ledger,
    /// Whether the environment asked for the checks that cost time, when the context was opened.
    pub checks_all: bool,
    pub(super) deferred: DeferredDrops,
    /// Never used twice, unlike the driver's handles.
    pub id: u64,
    /// The contexts that have peer access to this one.
    pub peers: PeerSet,
    raw: Raw<CUctx_st>,
    ownership: Mutex<Ownership>,
    idle: IdleStreams,
    /// The context's own pool, which is here since every block holds this.
    pool: Mutex<Raw<CUmemPoolHandle_st>>,
    pub captures: CaptureGate,
}

/// What ends the crate's hold on a context.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ownership {
    /// Releasing one retain of the device's primary context.
    Primary,
    /// Destroying it.
    Created,
    Borrowed,
}

/// Streams that never have to wait, and an event. Each is null if it could not be made.
#[derive(Default)]
struct IdleStreams {
    /// For freeing pool blocks that nothing uses any more.
    frees: Raw<CUstream_st>,
    /// New streams wait for this one, which must never touch a pool. Once a stream follows a pool's work,
    /// each of its records and waits takes time in proportion to the number of such streams.
    origin: Raw<CUstream_st>,
    event: Raw<CUevent_st>,
}

fn wants_all_checks() -> Result<bool> {
    const VARIABLE: &str = "CUDRIVE_CHECK";
    let value = std::env::var_os(VARIABLE).unwrap_or_default();
    match value.to_string_lossy().trim().to_ascii_lowercase().as_str() {
        "" => Ok(false),
        "all" => Ok(true),
        _ => bail!(InvalidInput, "{VARIABLE} is {value:?}: set it to \"all\", or unset it"),
    }
}

impl RawContext {
    pub fn retain_primary(device: Device) -> Result<Self> {
        let driver = driver::get()?;
        let _relaxed = Relaxed::new(driver)?;
        // SAFETY: the pointer is to a live handle, and `Drop` balances the retain.
        let raw =
            out(|to| unsafe { call!(driver, cuDevicePrimaryCtxRetain(to, device.as_raw())) })?;
        // SAFETY: it was just retained.
        unsafe { Self::new(device, raw, Ownership::Primary) }
    }

    /// # Safety
    /// `raw` is a context on `device`, and lasts until `ownership` is ended, which this also does on failure.
    pub unsafe fn new(device: Device, raw: CUcontext, ownership: Ownership) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let driver = crate::sys::driver().expect("there is a device");
        let mut context = Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            peers: PeerSet::default(),
            ownership: Mutex::new(Rank::Table, ownership),
            driver,
            device,
            total_bytes: 0,
            has_preferred_clusters: false,
            checks_all: false,
            ledger: Ledger::default(),
            deferred: DeferredDrops::default(),
            raw: Raw(raw),
            idle: IdleStreams::default(),
            pool: Mutex::default(),
            captures: CaptureGate::default(),
        };
        (context.total_bytes, context.checks_all) = (device.total_memory()?, wants_all_checks()?);
        context.has_preferred_clusters = device.compute_capability()?.major() >= 10;
        let cu = context.enter()?;
        let IdleStreams { frees, origin, event } = &mut context.idle;
        // SAFETY: the pointers are to live handles, which `Drop` destroys.
        unsafe {
            for stream in [frees, origin] {
                call!(cu, cuStreamCreate(&mut stream.0, CUstream_flags::CU_STREAM_NON_BLOCKING.0))?;
            }
            call!(cu, cuEventCreate(&mut event.0, CUevent_flags::CU_EVENT_DISABLE_TIMING.0))?;
        }
        Ok(context)
    }

    #[inline]
    pub fn raw(&self) -> CUcontext {
        self.raw.0
    }

    pub fn is_primary(&self) -> bool {
        *self.ownership.lock() == Ownership::Primary
    }

    /// Tells whether it was `from`.
    pub fn change_ownership(&self, from: Ownership, to: Ownership) -> bool {
        let mut ownership = self.ownership.lock();
        let matches = *ownership == from;
        if matches {
            *ownership = to;
        }
        matches
    }

    /// # Safety
    /// `pool` is live, nothing else destroys it, and this is the only call.
    pub unsafe fn adopt_pool(&self, pool: CUmemoryPool) {
        *self.pool.lock() = Raw(pool);
    }

    pub fn free_stream(&self) -> CUstream {
        self.idle.frees.0
    }

    /// Makes a new stream follow all that the host has waited for, which it does anyway.
    /// `compute-sanitizer` knows that only of older streams, and would report races.
    ///
    /// # Safety
    /// `stream` is a live stream of this context, which is current.
    pub unsafe fn sync_for_sanitizer(&self, stream: CUstream) -> Result<()> {
        // SAFETY: the handles are live. Another thread's record of the event serves as well.
        unsafe {
            call!(self.driver, cuEventRecord(self.idle.event.0, self.idle.origin.0))?;
            call!(self.driver, cuStreamWaitEvent(stream, self.idle.event.0, 0))
        }
    }

    /// Refuses `what`, which belongs to `self`, for use in `user`.
    #[inline]
    pub fn check_same(&self, user: &Self, what: impl std::fmt::Display) -> Result<()> {
        if self.raw() == user.raw() {
            return Ok(());
        }
        let (own, other) = (self.device.ordinal(), user.device.ordinal());
        Err(match own == other {
            true => error!(WrongContext, "{what} belongs to another context on GPU {own}"),
            false => {
                error!(WrongContext, "{what} belongs to GPU {own}, and is used on GPU {other}")
            }
        })
    }
}

impl Drop for RawContext {
    fn drop(&mut self) {
        let (driver, device) = (self.driver, self.device.as_raw());
        let ownership = *self.ownership.get_mut();
        let (raw, idle) = (take(&mut self.raw), take(&mut self.idle));
        let pool = take(self.pool.get_mut());
        run_or_defer(move || {
            let _relaxed = retry_once(|| Relaxed::new(driver))?;
            let (raw, pool, IdleStreams { frees, origin, event }) = (raw, pool, idle);
            // SAFETY: each is null or live, a pool is made after the streams, and nothing else has their handles.
            unsafe {
                if !pool.0.is_null() {
                    report(destroy_pool(driver, pool.0, frees.0));
                }
                if !event.0.is_null() {
                    report(call!(driver, cuEventDestroy_v2(event.0)));
                }
                for stream in [frees, origin].iter().filter(|stream| !stream.0.is_null()) {
                    report(call!(driver, cuStreamDestroy_v2(stream.0)));
                }
            }
            // SAFETY: this is the crate's to end, and nothing of ours uses the context any more.
            unsafe {
                match ownership {
                    Ownership::Primary => call!(driver, cuDevicePrimaryCtxRelease_v2(device)),
                    Ownership::Created => call!(driver, cuCtxDestroy_v2(raw.0)),
                    Ownership::Borrowed => Ok(()),
                }
            }
        });
    }
}

/// Contexts that were given access. It is never taken back, since queued work and graphs may rely on it.
#[derive(Default)]
pub(crate) struct PeerSet(Mutex<Vec<u64>>);

impl PeerSet {
    pub fn add(&self, context: &RawContext) {
        if !self.has(context) {
            self.0.lock().push(context.id);
        }
    }

    pub fn has(&self, context: &RawContext) -> bool {
        self.0.lock().contains(&context.id)
    }
}

/// Destroys a pool after the frees on its context's free stream, which have nothing to wait for.
///
/// # Safety
/// Both handles are live, and `pool` is never used again.
pub(crate) unsafe fn destroy_pool(cu: &Driver, pool: CUmemoryPool, frees: CUstream) -> Result<()> {
    // SAFETY: as the caller promises.
    unsafe {
        let waited = call!(cu, cuStreamSynchronize(frees));
        waited.and(call!(cu, cuMemPoolDestroy(pool)))
    }
}

//! One stream's epochs, and the lock under which they end.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar};
use std::time::{Duration, Instant};

use super::backlog::{Cut, StepState};
use super::caches::{Now, RecentUses};
use super::demand::Demand;
use super::markers::Markers;
use super::wait_log::WaitLog;
use crate::base::{Bins, ErrorKind, HeldBlocks, Mutex, MutexGuard, Rank, Result, bail};
use crate::driver::{CaptureGate, Owned, Raw, RawContext, call, out};
use crate::sys::{
    CU_STREAM_LEGACY, CUgraph, CUresult, CUstream, CUstream_st, CUstreamCaptureStatus,
};

/// A thread that has held a stream's lock for this long is taken to be blocked in the driver.
const LONGEST_ENQUEUE: Duration = Duration::from_millis(1);

type OwnedStream = Owned<Raw<CUstream_st>>;

/// Epochs come from one counter, so an epoch alone names its stream.
fn fresh_epoch() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Follows one stream, and outlives it for as long as a sync point refers to it.
pub(crate) struct StreamClock {
    pub context: Arc<RawContext>,
    /// No other stream has had it, unlike the handle and the clock's address.
    pub id: u64,
    raw: Raw<CUstream_st>,
    /// Changes only under `state`'s lock.
    epoch: AtomicU64,
    /// The host knows that work up to this epoch has finished.
    finished: AtomicU64,
    /// Other code has the handle, and may be capturing the stream.
    is_raw_handle_shared: AtomicBool,
    pub(super) is_in_step: AtomicBool,
    /// The clock orders only the work within one capture.
    pub(super) is_for_capture: bool,
    state: Mutex<StreamState>,
    state_changed: Condvar,
    /// A hint: the last attempt to get `state`'s lock gave up.
    is_blocked: AtomicBool,
    pub captures: CaptureGate,
    /// The bytes that were allocated here and dropped, and still wait for their uses.
    pub deferred_bytes: AtomicUsize,
    /// Its allocations have had so many sizes that the block cache needs them rounded.
    pub rounds_blocks: AtomicBool,
    pub(super) markers: Mutex<Markers>,
    pub(super) waits: Mutex<WaitLog>,
    pub(super) demand: Demand,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Status {
    #[default]
    Live,
    /// This crate is capturing the stream. Its newest marker covers all of its real work.
    Capturing,
    /// The stream is gone, and its newest marker is its last.
    Destroyed,
    /// Its last handle went while no event could be recorded, but the stream lasts as long as the clock.
    Unreferenced,
    /// Likewise, but the stream is other code's and may be gone.
    Abandoned,
}

#[derive(Default)]
pub(crate) struct StreamState {
    pub status: Status,
    /// Threads that are enqueueing under range locks. A capture would take their work in.
    pub range_locks: usize,
    /// The epoch of the last work that the crate enqueued here, or zero.
    pub(super) last_work: u64,
    /// The last epoch in which a future was made that got no marker.
    pub(super) future_without_marker: u64,
    /// The epoch of the last stream-ordered free here, or zero.
    pub last_free: u64,
    /// This stream's part of the block cache.
    pub cached: Bins,
    /// The blocks whose frees must follow the backlog.
    pub held: HeldBlocks,
    /// Its kernels get an access policy window, which a graph's would not.
    pub has_cache_policy: bool,
    pub(super) step: StepState,
    pub(super) recent_uses: RecentUses,
    /// The stream, if destroying it is this clock's duty.
    owned: Option<OwnedStream>,
    sleepers: usize,
}

/// The work enqueued on a stream up to some moment.
#[derive(Clone)]
pub(crate) struct SyncPoint {
    pub clock: Arc<StreamClock>,
    pub epoch: u64,
}

impl SyncPoint {
    #[inline]
    pub fn is_known_finished(&self) -> bool {
        self.clock.finished() >= self.epoch
    }

    #[inline]
    pub fn is_on(&self, clock: &StreamClock) -> bool {
        std::ptr::eq(&*self.clock, clock)
    }
}

impl PartialEq for SyncPoint {
    fn eq(&self, other: &Self) -> bool {
        self.epoch == other.epoch
    }
}

impl StreamClock {
    /// `owned` is the stream, if destroying it is this clock's duty.
    pub fn new(context: &Arc<RawContext>, raw: CUstream, owned: Option<OwnedStream>) -> Arc<Self> {
        Self::with_rank(context.clone(), raw, Rank::Stream, owned)
    }

    /// A second clock for this stream, which orders only the work within one capture.
    pub fn for_capture(&self) -> Arc<Self> {
        Self::with_rank(self.context.clone(), self.raw(), Rank::CaptureClock, None)
    }

    fn with_rank(
        context: Arc<RawContext>,
        raw: CUstream,
        rank: Rank,
        owned: Option<OwnedStream>,
    ) -> Arc<Self> {
        Arc::new(Self {
            context,
            id: fresh_epoch(),
            raw: Raw(raw),
            epoch: AtomicU64::new(fresh_epoch()),
            finished: AtomicU64::new(0),
            is_raw_handle_shared: AtomicBool::new(false),
            is_in_step: AtomicBool::new(false),
            state: Mutex::new(rank, StreamState { owned, ..Default::default() }),
            is_for_capture: rank == Rank::CaptureClock,
            state_changed: Condvar::new(),
            is_blocked: AtomicBool::new(false),
            captures: CaptureGate::default(),
            deferred_bytes: AtomicUsize::new(0),
            rounds_blocks: AtomicBool::new(false),
            markers: Mutex::default(),
            waits: Mutex::default(),
            demand: Demand::default(),
        })
    }

    #[inline]
    pub fn raw(&self) -> CUstream {
        self.raw.0
    }

    pub fn is_legacy(&self) -> bool {
        self.raw() == CU_STREAM_LEGACY
    }

    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Acquire)
    }

    /// All work enqueued so far.
    #[inline]
    pub fn sync_point(self: &Arc<Self>) -> SyncPoint {
        SyncPoint { clock: self.clone(), epoch: self.epoch() }
    }

    /// Tells whether that is news.
    pub(super) fn raise_finished(&self, epoch: u64) -> bool {
        self.finished.fetch_max(epoch, Ordering::Release) < epoch
    }

    /// Tells the stream from every other that has a live clock.
    #[inline]
    pub(super) fn key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[inline]
    pub fn finished(&self) -> u64 {
        self.finished.load(Ordering::Acquire)
    }

    pub fn share_raw_handle(&self) {
        self.is_raw_handle_shared.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub fn is_raw_handle_shared(&self) -> bool {
        self.is_raw_handle_shared.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn lock(self: &Arc<Self>) -> LockedClock<'_> {
        self.lock_as_it_is().without_brief_capture()
    }

    /// It leaves a brief capture as it is. So it is only for the block cache, which makes no driver call.
    #[inline]
    pub fn lock_as_it_is(self: &Arc<Self>) -> LockedClock<'_> {
        LockedClock { clock: self, state: self.state.lock() }
    }

    /// As [`lock_as_it_is`](Self::lock_as_it_is), but never waits.
    #[inline]
    pub fn try_lock_as_it_is(self: &Arc<Self>) -> Option<LockedClock<'_>> {
        Some(LockedClock { clock: self, state: self.state.try_lock()? })
    }

    #[inline]
    pub fn try_lock(self: &Arc<Self>) -> Option<LockedClock<'_>> {
        let mut locked = self.try_lock_as_it_is()?;
        (!locked.is_in_brief_capture() || locked.interrupt_own_brief_capture()).then_some(locked)
    }

    /// For a query or a drop, which must not wait for a thread that the driver has blocked.
    pub fn lock_unless_blocked(self: &Arc<Self>) -> Option<LockedClock<'_>> {
        let locked = self.try_lock().or_else(|| self.lock_soon());
        self.is_blocked.store(locked.is_none(), Ordering::Relaxed);
        locked
    }

    fn lock_soon(self: &Arc<Self>) -> Option<LockedClock<'_>> {
        let start = Instant::now();
        while !self.is_blocked.load(Ordering::Relaxed) && start.elapsed() < LONGEST_ENQUEUE {
            std::thread::yield_now();
            if let Some(locked) = self.try_lock() {
                return Some(locked);
            }
        }
        None
    }

    /// The last stream-ordered free here, unless it is known to have finished.
    pub fn last_free(self: &Arc<Self>) -> Option<SyncPoint> {
        let epoch = self.lock_unless_blocked()?.last_free;
        (epoch > self.finished()).then(|| SyncPoint { clock: self.clone(), epoch })
    }

    /// The work that a wait for the whole stream will cover, as far as can be told without blocking.
    pub fn end_epoch_unless_blocked(self: &Arc<Self>) -> SyncPoint {
        // The blocked thread's work is in the current epoch, and is not enqueued yet.
        let epoch = self
            .lock_unless_blocked()
            .map_or_else(|| self.epoch() - 1, |mut locked| locked.end_epoch());
        SyncPoint { clock: self.clone(), epoch }
    }

    /// Whether the driver has the stream in any capture.
    ///
    /// # Safety
    /// The stream is live, and its context is current.
    pub unsafe fn ask_if_captured(&self) -> Result<bool> {
        let driver = self.context.driver;
        // SAFETY: as the caller promises.
        let status =
            out(|status| unsafe { call!(driver, cuStreamIsCapturing(self.raw(), status)) });
        match status {
            // The legacy stream, while a blocking stream is being captured.
            Err(error) if error.has_code(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) => Ok(true),
            status => Ok(status? != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE),
        }
    }

    /// Ends the driver's capture of the stream, and gives its graph.
    ///
    /// # Safety
    /// This thread began the capture, and the stream's context is current.
    pub unsafe fn end_capture(&self) -> Result<CUgraph> {
        let driver = self.context.driver;
        // SAFETY: as the caller promises, and the pointer is to a live handle.
        let end = || out(|graph| unsafe { call!(driver, cuStreamEndCapture(self.raw(), graph)) });
        // Most failures end the capture too. One that did not must not leave the stream stuck.
        end().or_else(|error| {
            // SAFETY: as the caller promises.
            match unsafe { self.ask_if_captured() } {
                Ok(false) => Err(error),
                _ => end().map_err(|_| error),
            }
        })
    }

    /// Makes destroying the stream this clock's duty.
    ///
    /// # Safety
    /// Nothing else destroys the stream.
    pub unsafe fn own_stream(&self) {
        // SAFETY: as the caller promises.
        let adopt = || unsafe { Owned::new(&self.context, Raw(self.raw())) };
        self.state.lock().owned.get_or_insert_with(adopt);
    }

    /// Tells whether destroying the stream was this clock's duty.
    pub fn disown_stream(&self) -> bool {
        let stream = self.state.lock().owned.take();
        stream.is_some_and(|stream| stream.disown())
    }
}

/// A clock and its lock. While this lives, no other thread enqueues on the stream or ends its epoch.
pub(crate) struct LockedClock<'a> {
    pub clock: &'a Arc<StreamClock>,
    state: MutexGuard<'a, StreamState>,
}

impl LockedClock<'_> {
    #[inline]
    pub(super) fn now(&self) -> Now {
        Now { stream: self.clock.key(), epoch: self.clock.epoch() }
    }

    /// Call before enqueueing anything.
    #[inline]
    pub fn begin_work(&mut self) {
        self.flush(Cut::Synchronization);
        self.note_work();
    }

    /// As [`begin_work`](Self::begin_work), for what goes into the backlog or may overtake it.
    #[inline]
    pub fn note_work(&mut self) {
        self.last_work = self.clock.epoch();
    }

    /// Ends the epoch and returns it. An event that is recorded next, under this lock, covers it.
    pub fn end_epoch(&mut self) -> u64 {
        self.flush(Cut::Synchronization);
        let ended = self.clock.epoch();
        self.clock.epoch.store(fresh_epoch(), Ordering::Release);
        ended
    }

    /// Whether work enqueued here from now on is sure to follow `point`.
    #[inline]
    pub fn is_after(&self, point: &SyncPoint) -> bool {
        point.is_on(self.clock) || point.is_known_finished() || self.clock.has_waited_for(point)
    }

    /// Whether the newest marker covers all of the stream's work, and no event can be recorded.
    #[inline]
    pub(super) fn is_frozen(&self) -> bool {
        matches!(self.status, Status::Capturing | Status::Destroyed)
    }

    /// Whether other code is capturing the stream. Its context is current.
    ///
    /// Every use of a stream that is not frozen asks this first, so an abandoned one is never touched.
    #[inline]
    pub fn is_captured_by_others(&self) -> Result<bool> {
        // Other code gets its turn in a step only after a flush.
        if !self.clock.is_raw_handle_shared() || self.is_frozen() || self.has_backlog() {
            return Ok(false);
        }
        self.ask_if_captured()
    }

    /// Whether the driver has the stream in any capture. Its context is current.
    pub fn ask_if_captured(&self) -> Result<bool> {
        if self.status == Status::Abandoned {
            bail!(
                Busy,
                "the memory was last used on a borrowed stream that was dropped while other code \
                 captured it, so the end of that use cannot be awaited"
            );
        }
        // SAFETY: a stream that is neither destroyed nor abandoned is live.
        unsafe { self.clock.ask_if_captured() }
    }

    /// Records a last event and lets go of the stream, whose last handle is gone.
    pub fn close(mut self) -> Result<()> {
        if let Err(error) = self.marker_after(self.clock.epoch()) {
            let lasts = self.owned.is_some() || self.clock.is_legacy();
            self.status = if lasts { Status::Unreferenced } else { Status::Abandoned };
            return if error.kind() == ErrorKind::RefusedInCapture { Ok(()) } else { Err(error) };
        }
        self.status = Status::Destroyed;
        let stream = self.owned.take();
        drop(self);
        stream.map_or(Ok(()), Owned::destroy_now)
    }

    /// Releases the lock until `condition` is false.
    pub fn sleep_while(mut self, condition: impl Fn(&StreamState) -> bool) -> Self {
        self.sleepers += 1;
        self.state = self.state.wait_while(&self.clock.state_changed, |state| condition(state));
        self.sleepers -= 1;
        self
    }

    pub fn wake_sleepers(&self) {
        if self.sleepers > 0 {
            self.clock.state_changed.notify_all();
        }
    }
}

impl Deref for LockedClock<'_> {
    type Target = StreamState;

    #[inline]
    fn deref(&self) -> &StreamState {
        &self.state
    }
}

impl DerefMut for LockedClock<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut StreamState {
        &mut self.state
    }
}

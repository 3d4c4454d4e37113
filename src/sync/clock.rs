//! One stream's epochs, and the lock under which they end.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar};

use super::VectorClock;
use super::caches::{Now, SharedReads};
use crate::base::{ErrorKind, Mutex, MutexGuard, Rank, Result, bail};
use crate::driver::{Owned, OwnedEvent, Raw, RawContext, call, out};
use crate::sys::{
    CU_STREAM_LEGACY, CUevent, CUevent_flags, CUstream, CUstream_st, CUstreamCaptureStatus,
};

type OwnedStream = Owned<Raw<CUstream_st>>;

/// Epochs come from one counter, so an epoch alone names its stream.
fn fresh_epoch() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Follows one stream, and outlives it for as long as a sync point refers to it.
pub(crate) struct StreamClock {
    pub context: Arc<RawContext>,
    raw: Raw<CUstream_st>,
    /// Changes only under `state`'s lock.
    epoch: AtomicU64,
    /// The host knows that work up to this epoch has finished.
    finished: AtomicU64,
    /// Other code has the handle, and may be capturing the stream.
    is_raw_handle_shared: AtomicBool,
    state: Mutex<StreamState>,
    state_changed: Condvar,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Status {
    #[default]
    Live,
    /// This crate is capturing the stream. The wait event covers all of its real work.
    Capturing,
    /// The stream is gone, and the wait event is its last.
    Destroyed,
    /// Its last handle went while no event could be recorded, but the stream lasts as long as the clock.
    Unreferenced,
    /// Likewise, but the stream is other code's and may be gone.
    Abandoned,
}

#[derive(Default)]
pub(crate) struct StreamState {
    pub status: Status,
    /// What the stream's next work is known to follow.
    pub follows: VectorClock,
    /// Threads that are enqueueing under range locks. A capture would take their work in.
    pub range_locks: usize,
    /// Threads inside `cuStreamSynchronize`, which would kill a capture.
    pub host_waits: usize,
    /// The epoch of the last stream-ordered free here, or zero.
    pub last_free: u64,
    pub(super) shared_reads: SharedReads,
    /// What other streams and the host wait on.
    wait_event: Option<EpochEvent>,
    /// An event before each pending `wait_value`, oldest first. Whoever ends that wait must not wait for it.
    early_events: VecDeque<EpochEvent>,
    /// What the host polls. It is not recorded again until reached, so polling makes progress.
    pub(super) poll_event: Option<EpochEvent>,
    /// The stream, if destroying it is this clock's duty.
    owned: Option<OwnedStream>,
    sleepers: usize,
}

/// An event that follows all work up to `epoch`.
pub(super) struct EpochEvent {
    pub event: OwnedEvent,
    pub epoch: u64,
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
            raw: Raw(raw),
            epoch: AtomicU64::new(fresh_epoch()),
            finished: AtomicU64::new(0),
            is_raw_handle_shared: AtomicBool::new(false),
            state: Mutex::new(rank, StreamState { owned, ..Default::default() }),
            state_changed: Condvar::new(),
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
        self.epoch.load(Ordering::Relaxed)
    }

    /// All work enqueued so far.
    #[inline]
    pub fn sync_point(self: &Arc<Self>) -> SyncPoint {
        SyncPoint { clock: self.clone(), epoch: self.epoch() }
    }

    pub fn note_finished(&self, epoch: u64) {
        self.finished.fetch_max(epoch, Ordering::Release);
    }

    #[inline]
    pub fn finished(&self) -> u64 {
        self.finished.load(Ordering::Acquire)
    }

    pub fn share_raw_handle(&self) {
        self.is_raw_handle_shared.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn is_raw_handle_shared(&self) -> bool {
        self.is_raw_handle_shared.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn lock(self: &Arc<Self>) -> LockedClock<'_> {
        LockedClock { clock: self, state: self.state.lock() }
    }

    pub(super) fn try_lock(self: &Arc<Self>) -> Option<LockedClock<'_>> {
        Some(LockedClock { clock: self, state: self.state.try_lock()? })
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
        Now { stream: Arc::as_ptr(self.clock).addr(), epoch: self.clock.epoch() }
    }

    /// Ends the epoch and returns it. An event that is recorded next, under this lock, covers it.
    pub fn end_epoch(&mut self) -> u64 {
        let ended = self.clock.epoch();
        self.clock.epoch.store(fresh_epoch(), Ordering::Relaxed);
        ended
    }

    /// Whether work enqueued here from now on is sure to follow `point`.
    #[inline]
    pub fn is_after(&self, point: &SyncPoint) -> bool {
        point.is_on(self.clock) || point.is_known_finished() || self.follows.covers(point)
    }

    /// Whether the wait event covers all of the stream's work, and no event can be recorded.
    #[inline]
    pub(super) fn is_frozen(&self) -> bool {
        matches!(self.status, Status::Capturing | Status::Destroyed)
    }

    /// Whether other code is capturing the stream. Its context is current.
    ///
    /// Every use of a stream that is not frozen asks this first, so an abandoned one is never touched.
    #[inline]
    pub fn is_captured_by_others(&self) -> Result<bool> {
        if !self.clock.is_raw_handle_shared() || self.is_frozen() {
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
        let (driver, stream) = (self.clock.context.driver, self.clock.raw());
        // SAFETY: a stream that is neither destroyed nor abandoned is live.
        let status = out(|status| unsafe { call!(driver, cuStreamIsCapturing(stream, status)) });
        Ok(status? != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// An event that follows the work of `epoch` enqueued so far, and the newest epoch that it covers.
    /// The event lives as long as the clock.
    pub fn event_after(&mut self, epoch: u64) -> Result<(CUevent, u64)> {
        let first_covering = self.early_events.partition_point(|early| early.epoch < epoch);
        if let Some(early) = self.early_events.get(first_covering) {
            return Ok((early.event.raw(), early.epoch));
        }
        let mut latest = self.wait_event.take();
        let result = match &mut latest {
            Some(latest) if latest.epoch >= epoch => Ok((latest.event.raw(), latest.epoch)),
            Some(latest) if self.is_frozen() => {
                latest.epoch = self.end_epoch();
                Ok((latest.event.raw(), latest.epoch))
            }
            latest => self.record(latest),
        };
        self.wait_event = latest;
        result
    }

    /// Records an event that stays where it is until it is reached, so that no wait for the work so far covers more.
    pub fn record_before_wait_value(&mut self) -> Result<()> {
        let finished = self.clock.finished();
        let is_spare = self.early_events.front().is_some_and(|early| early.epoch <= finished);
        let mut early = if is_spare { self.early_events.pop_front() } else { None };
        let recorded = self.record(&mut early);
        match early {
            Some(early) if recorded.is_ok() => self.early_events.push_back(early),
            // It covers nothing new, but another thread may still have its handle.
            Some(early) => self.early_events.push_front(early),
            None => {}
        }
        recorded.map(drop)
    }

    pub(super) fn record(&mut self, slot: &mut Option<EpochEvent>) -> Result<(CUevent, u64)> {
        let context = &self.clock.context;
        let cu = context.enter_to_enqueue()?;
        if self.is_captured_by_others()? {
            bail!(
                RefusedInCapture,
                "this must wait for a stream that other code is capturing: try again afterwards"
            );
        }
        let slot = match slot {
            Some(slot) => slot,
            None => {
                let event = context.create_event(CUevent_flags::CU_EVENT_DISABLE_TIMING.0)?;
                slot.insert(EpochEvent { event, epoch: 0 })
            }
        };
        let epoch = self.end_epoch();
        // SAFETY: both handles are live and of the current context.
        unsafe { call!(cu, cuEventRecord(slot.event.raw(), self.clock.raw())) }?;
        slot.epoch = epoch;
        Ok((slot.event.raw(), epoch))
    }

    /// Makes later work here follow `other`'s work of `epoch`. This stream's context is current.
    pub fn wait_for(&mut self, other: &mut LockedClock<'_>, epoch: u64) -> Result<()> {
        let (event, epoch) = other.event_after(epoch)?;
        let (driver, stream) = (self.clock.context.driver, self.clock.raw());
        // SAFETY: both handles are live, and `other`'s lock keeps the event from being recorded anew.
        unsafe { call!(driver, cuStreamWaitEvent(stream, event, 0)) }?;
        self.follows.learn(other.clock, epoch);
        Ok(())
    }

    /// Records a last event and lets go of the stream, whose last handle is gone.
    pub fn close(mut self) -> Result<()> {
        if let Err(error) = self.event_after(self.clock.epoch()) {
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

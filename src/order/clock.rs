//! One stream's epochs, and the lock under which they advance.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, TryLockError, Weak};

use super::CaptureSession;
use super::shortcut::Tickets;
use crate::context::{Owned, RawContext};
use crate::driver::{Raw, call, lock, out};
use crate::error::error;
use crate::sys::{
    CU_STREAM_LEGACY, CUevent, CUevent_flags, CUevent_st, CUstream, CUstream_st,
    CUstreamCaptureStatus,
};
use crate::{ErrorKind, Result};

pub(crate) type OwnedEvent = Owned<Raw<CUevent_st>>;

/// Epochs come from one counter, so an epoch alone names its timeline.
fn fresh_epoch() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Follows one stream, and outlives it for as long as a mark refers to it.
pub(crate) struct StreamClock {
    pub context: Arc<RawContext>,
    raw: Raw<CUstream_st>,
    /// Changes only under `state`'s lock.
    epoch: AtomicU64,
    /// The host knows that work up to this epoch has finished.
    finished: AtomicU64,
    /// Other code has the handle, and may be capturing the stream.
    exposed: AtomicBool,
    state: Mutex<State>,
    state_changed: Condvar,
}

#[derive(Default)]
pub(crate) struct State {
    pub seen: VectorClock,
    pub recording: Option<Arc<CaptureSession>>,
    pub(super) tickets: Tickets,
    /// Turns that are queueing work without holding the lock. A capture would take that work in.
    pub loans: usize,
    /// Threads inside `cuStreamSynchronize`, which would kill a capture.
    pub host_waits: usize,
    /// What others wait on.
    pub(super) fence: Option<EpochEvent>,
    /// What they wait on instead for work before a wait on a value, which they may be about to write. Oldest first.
    early_fences: VecDeque<EpochEvent>,
    /// What the host polls. It is not recorded again until reached, so polling makes progress.
    pub(super) probe: Option<EpochEvent>,
    /// The epoch of the last free of a pool's block here, or zero.
    pub(super) last_free: u64,
    /// The stream's last handle is gone, so nobody would note another free.
    pub(super) refuses_frees: bool,
    /// The stream is gone, and `fence` is its last event.
    pub(super) closed: bool,
    /// The stream may be gone, and left no last event.
    lost: bool,
    stream: Option<Owned<Raw<CUstream_st>>>,
    sleepers: usize,
}

/// An event that follows all work up to `epoch`.
pub(super) struct EpochEvent {
    pub event: OwnedEvent,
    pub epoch: u64,
}

/// The work queued on a stream up to some moment.
#[derive(Clone)]
pub(crate) struct SyncPoint {
    pub clock: Arc<StreamClock>,
    pub epoch: u64,
}

impl SyncPoint {
    #[inline]
    pub fn is_known_finished(&self) -> bool {
        self.clock.finished.load(Ordering::Acquire) >= self.epoch
    }

    #[inline]
    pub fn is_on(&self, clock: &StreamClock) -> bool {
        std::ptr::eq(&*self.clock, clock)
    }
}

impl StreamClock {
    /// `owned` is the stream, if it is this timeline's to destroy.
    pub fn new(
        context: &Arc<RawContext>,
        raw: CUstream,
        owned: Option<Owned<Raw<CUstream_st>>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            context: context.clone(),
            raw: Raw(raw),
            epoch: AtomicU64::new(fresh_epoch()),
            finished: AtomicU64::new(0),
            exposed: AtomicBool::new(false),
            state: Mutex::new(State { stream: owned, ..State::default() }),
            state_changed: Condvar::new(),
        })
    }

    #[inline]
    pub fn raw(&self) -> CUstream {
        self.raw.0
    }

    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Relaxed)
    }

    /// All work queued so far.
    pub fn mark(self: &Arc<Self>) -> SyncPoint {
        SyncPoint { clock: self.clone(), epoch: self.epoch() }
    }

    pub fn note_finished(&self, epoch: u64) {
        self.finished.fetch_max(epoch, Ordering::Release);
    }

    pub(super) fn finished(&self) -> u64 {
        self.finished.load(Ordering::Acquire)
    }

    pub fn expose(&self) {
        self.exposed.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub fn lock(&self) -> LockedClock<'_> {
        LockedClock { clock: self, state: lock(&self.state) }
    }

    pub(super) fn try_lock(&self) -> Option<LockedClock<'_>> {
        let state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        Some(LockedClock { clock: self, state })
    }

    /// Makes destroying the stream this timeline's duty.
    ///
    /// # Safety
    /// Nothing else destroys it.
    pub unsafe fn own_stream(&self) {
        // SAFETY: as the caller promises.
        self.lock()
            .stream
            .get_or_insert_with(|| unsafe { Owned::new(&self.context, Raw(self.raw())) });
    }

    /// Tells whether destroying the stream was this timeline's duty.
    pub fn disown_stream(&self) -> bool {
        let stream = self.lock().stream.take();
        stream.is_some_and(|stream| stream.disown())
    }

    /// Takes no more frees, and gives the last one unless it has finished.
    pub fn end_frees(self: &Arc<Self>) -> Option<SyncPoint> {
        let mut locked = self.lock();
        locked.refuses_frees = true;
        (locked.last_free > self.finished())
            .then(|| SyncPoint { clock: self.clone(), epoch: locked.last_free })
    }

    /// Leaves a last event and lets go of the stream.
    pub fn close(&self) -> Result<()> {
        let mut locked = self.lock();
        if let Err(error) = locked.fence(self.epoch()) {
            // An owned stream then lasts as long as `self`, but a borrowed one may go at any time.
            locked.lost = locked.stream.is_none() && self.raw() != CU_STREAM_LEGACY;
            return if error.kind() == ErrorKind::RefusedInCapture { Ok(()) } else { Err(error) };
        }
        locked.closed = true;
        let stream = locked.stream.take();
        drop(locked);
        stream.map_or(Ok(()), Owned::destroy_now)
    }
}

impl State {
    /// Whether no work has been queued since `fence` was recorded, nor can be.
    #[inline]
    pub(super) fn is_frozen(&self) -> bool {
        self.closed || self.recording.is_some()
    }
}

/// A timeline and its lock.
pub(crate) struct LockedClock<'a> {
    pub clock: &'a StreamClock,
    state: MutexGuard<'a, State>,
}

impl LockedClock<'_> {
    /// Ends the epoch and returns it. An event that is recorded next, under this lock, covers it.
    pub fn advance(&mut self) -> u64 {
        let ended = self.clock.epoch();
        self.clock.epoch.store(fresh_epoch(), Ordering::Relaxed);
        ended
    }

    /// Whether work queued here from now on is sure to follow `mark`.
    #[inline]
    pub fn follows(&self, mark: &SyncPoint) -> bool {
        mark.is_on(self.clock) || mark.is_known_finished() || self.seen.covers(mark)
    }

    /// Whether other code is capturing the stream. Its context is current.
    ///
    /// Every use of a stream that is not frozen asks this first, so a lost one is never touched.
    #[inline]
    pub fn is_captured_by_others(&self) -> Result<bool> {
        if !self.clock.exposed.load(Ordering::Relaxed) || self.is_frozen() {
            return Ok(false);
        }
        if self.lost {
            return Err(error!(
                Busy,
                "the memory was last used on a borrowed stream that was dropped while other code \
                 captured it, so the end of that use cannot be awaited"
            ));
        }
        let (driver, stream) = (self.clock.context.driver, self.clock.raw());
        // SAFETY: a stream that is neither closed nor lost is live.
        let status = out(|status| unsafe { call!(driver, cuStreamIsCapturing(stream, status)) });
        Ok(status? != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// An event that follows the work of `epoch` queued so far, and the newest epoch that it covers.
    /// The event lives as long as the timeline.
    pub fn fence(&mut self, epoch: u64) -> Result<(CUevent, u64)> {
        let first_covering = self.early_fences.partition_point(|early| early.epoch < epoch);
        if let Some(early) = self.early_fences.get(first_covering) {
            return Ok((early.event.raw(), early.epoch));
        }
        let mut fence = self.fence.take();
        let result = match &mut fence {
            Some(fence) if fence.epoch >= epoch => Ok((fence.event.raw(), fence.epoch)),
            Some(fence) if self.is_frozen() => {
                fence.epoch = self.advance();
                Ok((fence.event.raw(), fence.epoch))
            }
            fence => self.record(fence),
        };
        self.fence = fence;
        result
    }

    /// Records an event that stays where it is until it is reached, so that no wait for the work so far covers more.
    pub(super) fn leave_early_fence(&mut self) -> Result<()> {
        let is_spare =
            self.early_fences.front().is_some_and(|early| early.epoch <= self.clock.finished());
        let mut early = if is_spare { self.early_fences.pop_front() } else { None };
        let recorded = self.record(&mut early);
        match early {
            Some(early) if recorded.is_ok() => self.early_fences.push_back(early),
            // It covers nothing new, but another thread may still have its handle.
            Some(early) => self.early_fences.push_front(early),
            None => {}
        }
        recorded.map(drop)
    }

    pub(super) fn record(&mut self, beacon: &mut Option<EpochEvent>) -> Result<(CUevent, u64)> {
        let context = &self.clock.context;
        let cu = context.enter_to_enqueue()?;
        if self.is_captured_by_others()? {
            return Err(error!(
                RefusedInCapture,
                "this must wait for a stream that other code is capturing: try again afterwards"
            ));
        }
        let beacon = match beacon {
            Some(beacon) => beacon,
            None => {
                let event = create_event(context, CUevent_flags::CU_EVENT_DISABLE_TIMING.0)?;
                beacon.insert(EpochEvent { event, epoch: 0 })
            }
        };
        let epoch = self.advance();
        // SAFETY: both handles are live and of the current context.
        unsafe { call!(cu, cuEventRecord(beacon.event.raw(), self.clock.raw())) }?;
        beacon.epoch = epoch;
        Ok((beacon.event.raw(), epoch))
    }

    /// Makes later work here follow `mark`, which is on `other`. This stream's context is current.
    pub fn wait_for(&mut self, other: &mut LockedClock<'_>, mark: &SyncPoint) -> Result<()> {
        let (event, epoch) = other.fence(mark.epoch)?;
        let (driver, stream) = (self.clock.context.driver, self.clock.raw());
        // SAFETY: both handles are live, and `other`'s lock keeps the event from being recorded anew.
        unsafe { call!(driver, cuStreamWaitEvent(stream, event, 0)) }?;
        self.seen.learn(Arc::downgrade(&mark.clock), epoch);
        Ok(())
    }

    /// Releases the lock until `condition` is false.
    pub fn sleep_while(mut self, condition: impl Fn(&State) -> bool) -> Self {
        self.sleepers += 1;
        let Self { clock, state } = self;
        let woken = clock.state_changed.wait_while(state, |state| condition(state));
        let mut state = woken.unwrap_or_else(PoisonError::into_inner);
        state.sleepers -= 1;
        Self { clock, state }
    }

    pub fn wake_sleepers(&self) {
        if self.sleepers > 0 {
            self.clock.state_changed.notify_all();
        }
    }
}

impl Deref for LockedClock<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for LockedClock<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

pub(crate) fn create_event(context: &Arc<RawContext>, flags: u32) -> Result<OwnedEvent> {
    let cu = context.enter()?;
    // SAFETY: the call stores a new event of the current context.
    unsafe { Owned::create(context, |raw| call!(cu, cuEventCreate(raw, flags))) }
}

/// The newest epoch of each other stream that a stream or an event is known to follow.
#[derive(Default)]
pub(crate) struct VectorClock(Vec<(Weak<StreamClock>, u64)>);

impl VectorClock {
    fn covers(&self, mark: &SyncPoint) -> bool {
        let wanted = Arc::as_ptr(&mark.clock);
        self.0.iter().any(|(clock, epoch)| clock.as_ptr() == wanted && *epoch >= mark.epoch)
    }

    pub fn learn(&mut self, clock: Weak<StreamClock>, epoch: u64) {
        match self.0.iter_mut().find(|(known, _)| known.ptr_eq(&clock)) {
            Some((_, known)) => *known = epoch.max(*known),
            None => {
                self.0.retain(|(known, _)| known.strong_count() > 0);
                self.0.push((clock, epoch));
            }
        }
    }

    pub fn learn_all(&mut self, other: &Self) {
        for (clock, epoch) in other.0.iter().filter(|(known, _)| known.strong_count() > 0) {
            self.learn(clock.clone(), *epoch);
        }
    }

    pub fn copy_from(&mut self, other: &Self) {
        self.0.clone_from(&other.0);
    }
}

//! Points in a stream's work that other streams and the host can wait for.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use crate::context::Owned;
use crate::driver::{Raw, call, is_ready, lock, out, process};
use crate::error::{error, not_owned};
use crate::order::{
    Capturable, CaptureSession, Needs, OwnedEvent, Retained, SyncPoint, Turn, VectorClock, Work,
    confirm_reached, create_event,
};
use crate::sys::{CUevent, CUevent_flags, CUevent_record_flags, CUresult, Driver, Function};
use crate::{Context, Error, ErrorKind, Result, Stream};

bitflags::bitflags! {
    /// Settings for [`Context::create_event_with`].
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct EventFlags: u32 {
        /// It takes the time, for [`Event::duration_since`]. Recording it costs more.
        const TIMING = 1;
        /// A thread that waits for it sleeps instead of spinning.
        const BLOCKING_SYNC = 2;
        /// Other processes can open it. It can't take the time too.
        const INTERPROCESS = 4;
    }
}

/// A point in a stream's work. It is cheap to clone, and can be recorded again and again.
///
/// Buffers need no events to be safe across streams. Events give exact control of the overlap,
/// take times, and join streams to a capture. One that was never recorded counts as done.
#[derive(Clone)]
#[doc(alias = "CUevent", alias = "CudaEvent")]
pub struct Event {
    shared: Arc<Shared>,
    context: Context,
}

struct Shared {
    raw: OwnedEvent,
    flags: EventFlags,
    /// Other code has the handle, and may record it elsewhere.
    exposed: AtomicBool,
    /// Held around each driver call that records the event or makes a stream wait for it.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Where it was last recorded, and what that stream had waited for by then.
    mark: Option<SyncPoint>,
    seen: VectorClock,
    /// The capture that it was last recorded in.
    recording: Option<Weak<CaptureSession>>,
    records: u64,
    host_waits: usize,
}

impl Context {
    /// A new event that takes no time: the cheapest kind.
    #[doc(alias = "cuEventCreate", alias = "new_event")]
    pub fn create_event(&self) -> Result<Event> {
        self.create_event_with(EventFlags::empty())
    }

    /// A new event with these settings.
    pub fn create_event_with(&self, flags: EventFlags) -> Result<Event> {
        let mut raw_flags = 0;
        if !flags.contains(EventFlags::TIMING) {
            raw_flags |= CUevent_flags::CU_EVENT_DISABLE_TIMING.0;
        }
        if flags.contains(EventFlags::BLOCKING_SYNC) {
            raw_flags |= CUevent_flags::CU_EVENT_BLOCKING_SYNC.0;
        }
        if flags.contains(EventFlags::INTERPROCESS | EventFlags::TIMING) {
            return Err(error!(InvalidInput, "an event for other processes cannot take the time"));
        } else if flags.contains(EventFlags::INTERPROCESS) {
            raw_flags |= CUevent_flags::CU_EVENT_INTERPROCESS.0;
        }
        let raw = create_event(self.raw_context(), raw_flags)?;
        Ok(Event::new(self, raw, flags))
    }
}

impl Event {
    fn new(context: &Context, raw: OwnedEvent, flags: EventFlags) -> Self {
        let shared =
            Shared { raw, flags, exposed: AtomicBool::new(false), state: Mutex::default() };
        Self { shared: Arc::new(shared), context: context.clone() }
    }

    /// A handle to another library's event, which it never destroys. The driver does not tell an event's
    /// `flags`.
    ///
    /// # Safety
    /// `raw` is an event of `context`, and stays live until this handle, its clones and the graphs that
    /// use them are gone.
    pub unsafe fn borrow_raw(context: &Context, raw: CUevent, flags: EventFlags) -> Self {
        // SAFETY: as the caller promises.
        let event =
            Self::new(context, unsafe { Owned::borrowed(context.raw_context(), Raw(raw)) }, flags);
        event.as_raw();
        event
    }

    /// Takes over an event.
    ///
    /// # Safety
    /// `raw` is a live event of `context` that nothing else destroys.
    pub unsafe fn from_raw(context: &Context, raw: CUevent, flags: EventFlags) -> Self {
        // SAFETY: as the caller promises.
        unsafe {
            let event = Self::borrow_raw(context, raw, flags);
            event.shared.raw.own();
            event
        }
    }

    /// Hands over the duty to destroy it. Clones and graphs that are left [borrow](Self::borrow_raw) it
    /// from now on. It is valid while its context lives.
    pub fn into_raw(self) -> Result<CUevent> {
        self.shared.raw.disown().then(|| self.as_raw()).ok_or_else(|| not_owned("event"))
    }

    /// The context that it belongs to.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Whether the work before it has finished.
    #[doc(alias = "cuEventQuery", alias = "is_complete")]
    pub fn is_done(&self) -> Result<bool> {
        self.observe("query", |cu, raw| {
            // SAFETY: the event is live.
            is_ready(unsafe { cu.cuEventQuery(raw) }, Function::cuEventQuery)
        })
    }

    /// Blocks until the work before it has finished.
    #[doc(alias = "cuEventSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        let wait = |cu: &Driver, raw| unsafe { call!(cu, cuEventSynchronize(raw)) }.map(|()| true);
        self.observe("wait for", wait).map(drop)
    }

    /// Waits for both events, and gives the device's time from `start` to this one.
    ///
    /// Both need [`EventFlags::TIMING`]. If this one came first, the time is zero.
    #[doc(alias = "cuEventElapsedTime", alias = "elapsed_ms")]
    pub fn duration_since(&self, start: &Event) -> Result<Duration> {
        if !(self.shared.flags & start.shared.flags).contains(EventFlags::TIMING) {
            return Err(error!(
                InvalidInput,
                "both events must be created with EventFlags::TIMING"
            ));
        }
        self.synchronize()?;
        start.synchronize()?;
        let cu = self.context.raw_context().enter()?;
        let (start, end) = (start.shared.raw.raw(), self.shared.raw.raw());
        // SAFETY: both events are live, and the pointer is to a live float.
        let ms: f32 = out(|ms| unsafe { call!(cu, cuEventElapsedTime(ms, start, end)) }).map_err(
            |e| match e.has_code(CUresult::CUDA_ERROR_INVALID_HANDLE) {
                true => error!(InvalidInput, "both events must have been recorded, in one context"),
                false => e,
            },
        )?;
        Ok(Duration::try_from_secs_f32(ms / 1e3).unwrap_or_default())
    }

    /// The driver's handle, valid while this event lives.
    ///
    /// Since other code may now record it, waiting for it no longer spares cudrive's own waits.
    pub fn as_raw(&self) -> CUevent {
        self.shared.exposed.store(true, Ordering::Relaxed);
        self.shared.raw.raw()
    }

    /// What a graph that uses it must own.
    pub(crate) fn share(&self) -> Retained {
        self.shared.clone()
    }

    /// What a graph needs for a node that `records` this event, or else waits for it.
    pub(crate) fn node(&self, records: bool) -> EventNode {
        EventNode { event: self.shared.clone(), records }
    }

    pub(crate) fn check_not_captured(&self, verb: &str) -> Result<()> {
        self.lock_if_not_captured(verb).map(drop)
    }

    fn lock_if_not_captured(&self, verb: &str) -> Result<MutexGuard<'_, State>> {
        process::check_usable()?;
        let state = lock(&self.shared.state);
        if self.is_captured(&state) { Err(only_captured(verb)) } else { Ok(state) }
    }

    /// Other code may have recorded it since. Once the capture has ended, asking the driver does no harm.
    fn is_captured(&self, state: &State) -> bool {
        state.recording.is_some() && (!self.is_exposed() || state.is_in_live_capture())
    }

    fn is_exposed(&self) -> bool {
        self.shared.exposed.load(Ordering::Relaxed)
    }

    /// Asks the driver whether the event is reached, and remembers it if so.
    fn observe(
        &self,
        verb: &str,
        ask: impl FnOnce(&Driver, CUevent) -> Result<bool>,
    ) -> Result<bool> {
        let cu = self.context.raw_context().enter()?;
        let mut state = self.lock_if_not_captured(verb)?;
        let records = state.records;
        state.host_waits += 1;
        drop(state);
        let reached = ask(&cu, self.shared.raw.raw());
        let mut state = lock(&self.shared.state);
        state.host_waits -= 1;
        let reached = reached.map_err(|error| state.explain(error, verb));
        // If it was recorded anew meanwhile, the answer may be about either record.
        if let (Ok(true), Some(mark)) = (&reached, self.trusted_mark(&state))
            && state.records == records
        {
            // SAFETY: the event is live, and the lock keeps it from being recorded anew.
            unsafe { confirm_reached(&cu, self.shared.raw.raw()) }?;
            mark.clock.note_finished(mark.epoch);
        }
        drop(state);
        self.context.raw_context().collect_deferred();
        reached
    }

    fn trusted_mark<'a>(&self, state: &'a State) -> Option<&'a SyncPoint> {
        state.mark.as_ref().filter(|_| !self.is_exposed())
    }

    fn hold_back(&self, turn: &mut Turn<'_>) -> Result<()> {
        let state = lock(&self.shared.state);
        let is_in_streams_capture = (state.recording.as_ref().zip(turn.recording()))
            .is_some_and(|(own, streams)| own.as_ptr() == Arc::as_ptr(streams));
        // A never recorded event orders nothing.
        let is_unrecorded = state.records == 0 && !self.is_exposed();
        if !is_in_streams_capture && self.is_captured(&state) {
            return Err(error!(
                RefusedInCapture,
                "cannot wait on this event: it was last recorded in a capture that the stream cannot \
                 join; {RECORD_AT_REPLAY}"
            ));
        } else if !is_in_streams_capture && turn.recording().is_some() && !is_unrecorded {
            return Err(error!(
                RefusedInCapture,
                "cannot wait on this event: it was recorded outside this capture, so wait before capturing"
            ));
        }
        let ends = turn.ends_if_captured();
        // SAFETY: both handles are live.
        unsafe { call!(turn, cuStreamWaitEvent(turn.stream(), self.shared.raw.raw(), 0)) }
            .map_err(|error| state.explain(error, "wait on"))?;
        if ends != turn.ends_if_captured() {
            turn.note_no_single_node();
        }
        if self.is_exposed() {
            turn.notice_foreign_capture()?;
        }
        if let Some(mark) = self.trusted_mark(&state) {
            turn.with_clock(|_, clock| {
                clock.seen.learn(Arc::downgrade(&mark.clock), mark.epoch);
                clock.seen.learn_all(&state.seen);
            });
        }
        Ok(())
    }
}

const RECORD_AT_REPLAY: &str = "Stream::record_external makes each replay record it";

fn only_captured(verb: &str) -> Error {
    error!(
        RefusedInCapture,
        "cannot {verb} an event that was last recorded in a capture, where it only orders the graph's \
         nodes; {RECORD_AT_REPLAY}"
    )
}

impl State {
    fn is_in_live_capture(&self) -> bool {
        let recording = self.recording.as_ref().and_then(Weak::upgrade);
        recording.is_some_and(|recording| recording.origin().is_some())
    }

    /// The driver calls an event from a finished capture an invalid value.
    fn explain(&self, error: Error, verb: &str) -> Error {
        let is_from_capture = self.recording.is_some() && error.kind() == ErrorKind::InvalidInput;
        if is_from_capture { only_captured(verb) } else { error }
    }
}

/// An event that a graph records or waits for.
#[derive(Clone)]
pub(crate) struct EventNode {
    event: Arc<Shared>,
    records: bool,
}

/// The events of an executable's nodes, whose state each replay must keep true.
#[derive(Default)]
pub(crate) struct ReplayedEvents(BTreeMap<usize, ReplayedEvent>);

struct ReplayedEvent {
    event: Arc<Shared>,
    is_recorded: bool,
    is_awaited: bool,
}

impl ReplayedEvents {
    pub fn add(&mut self, EventNode { event, records }: &EventNode) {
        let fresh =
            || ReplayedEvent { event: event.clone(), is_recorded: false, is_awaited: false };
        let entry = self.0.entry(Arc::as_ptr(event).addr()).or_insert_with(fresh);
        entry.is_recorded |= records;
        entry.is_awaited |= !records;
    }

    /// Runs `replay`, which launches the executable in `turn`.
    pub fn around(&self, turn: &Turn<'_>, replay: impl FnOnce() -> Result<()>) -> Result<()> {
        // In the order of their addresses, so that two replays can't deadlock.
        let mut locked = Vec::from_iter(self.0.values().map(|one| (one, lock(&one.event.state))));
        // The driver would pull the stream into that capture.
        if locked.iter().any(|(one, state)| one.is_awaited && state.is_in_live_capture()) {
            return Err(error!(
                RefusedInCapture,
                "cannot replay a graph that waits for an event which a capture has just recorded: \
                 end that capture first"
            ));
        }
        replay()?;
        for (_, state) in locked.iter_mut().filter(|(one, _)| one.is_recorded) {
            (state.mark, state.recording) = (None, None);
            state.records += 1;
        }
        if self.0.values().any(|one| one.is_awaited) {
            turn.notice_foreign_capture()
        } else {
            Ok(())
        }
    }
}

impl Stream {
    /// Sets `event` to follow the work queued so far.
    ///
    /// During a capture this only orders the graph's nodes, and replays do not record the event: see
    /// [`record_external`](Self::record_external).
    #[doc(alias = "cuEventRecord")]
    pub fn record(&self, event: &Event) -> Result<()> {
        event.context.raw_context().check_same(self.raw_context(), "the event")?;
        let mut turn = self.clock().turn(Work("record an event", Capturable::ByThisCrate), [])?;
        turn.keep_if_captured(|| event.share());
        let mut state = lock(&event.shared.state);
        if turn.recording().is_some() && state.host_waits > 0 {
            return Err(error!(Busy, "cannot capture an event that another thread is waiting for"));
        }
        // After a failure, nothing is known about it.
        state.mark = None;
        state.records += 1;
        let mark = turn.with_clock(|stream, clock| {
            state.seen.copy_from(&clock.seen);
            SyncPoint { clock: stream.clone(), epoch: clock.advance() }
        });
        // SAFETY: both handles are live and of one context.
        unsafe { call!(turn, cuEventRecord(event.shared.raw.raw(), turn.stream())) }?;
        state.mark = Some(mark);
        state.recording = turn.recording().map(Arc::downgrade);
        Ok(())
    }

    /// As [`record`](Self::record), but during a capture it adds a node, so that each replay records `event`.
    ///
    /// Use it to time a part of a graph, or to let other streams and the host wait for that part. No
    /// stream can join the capture by this record.
    ///
    /// ```
    /// # cudrive_emulator::install_if_no_gpu()?;
    /// # let ctx = cudrive::Context::new(0)?;
    /// # let stream = ctx.create_stream()?;
    /// # let mut buffer = stream.alloc::<u8>(1 << 10)?;
    /// let timing = cudrive::EventFlags::TIMING;
    /// let (start, end) = (ctx.create_event_with(timing)?, ctx.create_event_with(timing)?);
    /// let graph = stream.capture(|| {
    ///     stream.record_external(&start)?;
    ///     stream.zero(&mut buffer)?;
    ///     stream.record_external(&end)
    /// })?;
    /// // SAFETY: the graph has no kernels.
    /// unsafe { graph.instantiate()?.launch(&stream)? };
    /// println!("the memset took {:?}", end.duration_since(&start)?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias = "cuEventRecordWithFlags", alias = "CU_EVENT_RECORD_EXTERNAL")]
    pub fn record_external(&self, event: &Event) -> Result<()> {
        event.context.raw_context().check_same(self.raw_context(), "the event")?;
        let turn = self.clock().turn(Work("record an event", Capturable::ByThisCrate), [])?;
        let Some(recording) = turn.recording() else {
            drop(turn);
            return self.record(event);
        };
        recording.add_loose(Needs::of_event(event.node(true)));
        let flags = CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL.0;
        // SAFETY: both handles are live and of one context. `as_raw` notes that graphs now record the event.
        unsafe { call!(turn, cuEventRecordWithFlags(event.as_raw(), turn.stream(), flags)) }
    }

    /// A new event that follows the work queued so far.
    pub fn record_event(&self) -> Result<Event> {
        let event = self.context().create_event()?;
        self.record(&event).map(|()| event)
    }

    /// Makes work queued from now on wait for `event`, without blocking the host.
    ///
    /// If this thread recorded the event in a capture, the stream joins that capture.
    #[doc(alias = "cuStreamWaitEvent")]
    pub fn wait(&self, event: &Event) -> Result<()> {
        process::check_usable()?;
        let recording = lock(&event.shared.state).recording.as_ref().and_then(Weak::upgrade);
        if let Some(recording) = recording.filter(|recording| recording.is_open_to(self)) {
            event.context.raw_context().check_same(self.raw_context(), "the capture")?;
            return recording.enlist(self, |turn| {
                event.hold_back(turn)?;
                // Other code may have recorded the event again, outside the capture.
                match recording.origin() {
                    Some(origin) if !event.is_exposed() || turn.is_captured_with(origin)? => Ok(()),
                    _ => {
                        turn.clock().expose();
                        Err(error!(
                            RefusedInCapture,
                            "the stream cannot join the capture, since other code has recorded the \
                             event again: use another event"
                        ))
                    }
                }
            });
        }
        event.hold_back(
            &mut self.clock().turn(Work("wait on an event", Capturable::ByThisCrate), [])?,
        )
    }

    /// Makes work queued from now on wait for the work queued on `other` so far.
    #[doc(alias = "join")]
    pub fn wait_for_stream(&self, other: &Stream) -> Result<()> {
        self.wait(&other.record_event()?)
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (raw, flags) = (self.shared.raw.raw(), self.shared.flags);
        f.debug_struct("Event").field("raw", &raw).field("flags", &flags).finish()
    }
}

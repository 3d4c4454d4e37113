//! Points in a stream's work that other streams and the host can wait for.

use std::sync::Arc;
use std::time::Duration;

use crate::base::{error, not_owned};
use crate::driver::{Owned, OwnedEvent, Raw, call, is_ready, out};
use crate::op::{EventState, Record, RecordNode};
use crate::sys::{CUevent, CUevent_flags, CUresult, Driver, Function};
use crate::{Context, Result, Stream};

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
    pub(crate) state: Arc<EventState>,
    flags: EventFlags,
    context: Context,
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
        Ok(Event::new(self, self.raw_context().create_event(raw_flags)?, flags))
    }
}

impl Event {
    fn new(context: &Context, raw: OwnedEvent, flags: EventFlags) -> Self {
        Self { state: Arc::new(EventState::new(raw)), flags, context: context.clone() }
    }

    /// A handle to another library's event, which it never destroys. The driver does not tell an event's
    /// `flags`.
    ///
    /// # Safety
    /// `raw` is an event of `context`, and stays live until this handle, its clones and the graphs that
    /// use them are gone.
    pub unsafe fn borrow_raw(context: &Context, raw: CUevent, flags: EventFlags) -> Self {
        // SAFETY: as the caller promises.
        let owned = unsafe { Owned::borrowed(context.raw_context(), Raw(raw)) };
        let event = Self::new(context, owned, flags);
        event.state.share_raw_handle();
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
            event.state.raw.own();
            event
        }
    }

    /// Hands over the duty to destroy it. Clones and graphs that are left [borrow](Self::borrow_raw) it
    /// from now on. It is valid while its context lives.
    pub fn into_raw(self) -> Result<CUevent> {
        self.state.raw.disown().then(|| self.as_raw()).ok_or_else(|| not_owned("event"))
    }

    /// The context that it belongs to.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Whether the work before it has finished.
    #[doc(alias = "cuEventQuery", alias = "is_complete")]
    pub fn is_done(&self) -> Result<bool> {
        self.state.query_or_sync("query", |cu, raw| {
            // SAFETY: the event is live.
            is_ready(unsafe { cu.cuEventQuery(raw) }, Function::cuEventQuery)
        })
    }

    /// Blocks until the work before it has finished.
    #[doc(alias = "cuEventSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        let wait = |cu: &Driver, raw| unsafe { call!(cu, cuEventSynchronize(raw)) }.map(|()| true);
        self.state.query_or_sync("wait for", wait).map(drop)
    }

    /// Waits for both events, and gives the device's time from `start` to this one.
    ///
    /// Both need [`EventFlags::TIMING`]. If this one came first, the time is zero.
    #[doc(alias = "cuEventElapsedTime", alias = "elapsed_ms")]
    pub fn duration_since(&self, start: &Event) -> Result<Duration> {
        if !(self.flags & start.flags).contains(EventFlags::TIMING) {
            return Err(error!(
                InvalidInput,
                "both events must be created with EventFlags::TIMING"
            ));
        }
        self.synchronize()?;
        start.synchronize()?;
        let cu = self.context.raw_context().enter()?;
        let (start, end) = (start.state.raw.raw(), self.state.raw.raw());
        // SAFETY: both events are live, and the pointer is to a live float.
        match out(|ms| unsafe { call!(cu, cuEventElapsedTime(ms, start, end)) }) {
            Err(error) if error.has_code(CUresult::CUDA_ERROR_INVALID_HANDLE) => {
                Err(error!(InvalidInput, "both events must have been recorded, in one context"))
            }
            ms => Ok(Duration::try_from_secs_f32(ms? / 1e3).unwrap_or_default()),
        }
    }

    /// The driver's handle, valid while this event lives.
    ///
    /// Since other code may now record it, waiting for it no longer spares cudrive's own waits.
    pub fn as_raw(&self) -> CUevent {
        self.state.share_raw_handle()
    }
}

impl Stream {
    /// Sets `event` to follow the work queued so far.
    ///
    /// During a capture this only orders the graph's nodes, and replays do not record the event: see
    /// [`record_external`](Self::record_external).
    #[doc(alias = "cuEventRecord")]
    pub fn record(&self, event: &Event) -> Result<()> {
        self.0.submit(Record(&event.state))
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
        self.0.submit(RecordNode(&event.state))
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
        self.0.wait(&event.state)
    }

    /// Makes work queued from now on wait for the work queued on `other` so far.
    #[doc(alias = "join")]
    pub fn wait_for_stream(&self, other: &Stream) -> Result<()> {
        self.wait(&other.record_event()?)
    }
}

debug_fields!(Event, |it| { raw: it.state.raw.raw(), flags: it.flags });

//! Points in a stream's work that other streams and the host can wait for.

use std::sync::Arc;
use std::time::Duration;

use crate::base::{bail, error, not_owned};
use crate::driver::{Owned, OwnedEvent, Raw, call, is_ready, out};
use crate::op::{EventState, Record, RecordNode};
use crate::sys::{CUevent, CUevent_flags, CUresult, Driver, Function};
use crate::{Context, Result, Stream};

bitflags::bitflags! {
    /// Settings for [`Context::create_event_with`].
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct EventFlags: u32 {
        /// The event records a timestamp, for [`Event::duration_since`]. This makes recording
        /// slower.
        const TIMING = 1;
        /// A thread that waits for the event sleeps instead of spinning.
        const BLOCKING_SYNC = 2;
        /// Other processes can open the event. This cannot be combined with `TIMING`.
        const INTERPROCESS = 4;
    }
}

/// A CUDA event: a point in a stream's work. An event is cheap to clone, and can be recorded many
/// times.
///
/// Buffers are safe to use across streams without events. Use events to control overlap exactly, to
/// measure time, and to join streams to a capture. An event that was never recorded counts as done.
#[derive(Clone)]
#[doc(alias = "CUevent", alias = "CudaEvent")]
pub struct Event {
    pub(crate) state: Arc<EventState>,
    flags: EventFlags,
    context: Context,
}

/// # Events
impl Context {
    /// Creates an event with timing disabled, which is the cheapest kind.
    #[doc(alias = "cuEventCreate", alias = "new_event")]
    pub fn create_event(&self) -> Result<Event> {
        self.create_event_with(EventFlags::empty())
    }

    /// Creates an event with these flags.
    ///
    /// Calls [`cuEventCreate`](crate::sys::Driver::cuEventCreate).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `flags` has both `INTERPROCESS` and
    /// `TIMING`.
    pub fn create_event_with(&self, flags: EventFlags) -> Result<Event> {
        let mut raw_flags = 0;
        if !flags.contains(EventFlags::TIMING) {
            raw_flags |= CUevent_flags::CU_EVENT_DISABLE_TIMING.0;
        }
        if flags.contains(EventFlags::BLOCKING_SYNC) {
            raw_flags |= CUevent_flags::CU_EVENT_BLOCKING_SYNC.0;
        }
        if flags.contains(EventFlags::INTERPROCESS | EventFlags::TIMING) {
            bail!(InvalidInput, "an INTERPROCESS event cannot also have TIMING");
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

    /// Borrows another library's event, which cudrive never destroys. Pass the event's `flags`,
    /// because the driver cannot report them.
    ///
    /// # Safety
    /// `raw` must be an event of `context`. It must stay live until this handle, its clones and the
    /// graphs that use them are gone.
    pub unsafe fn borrow_raw(context: &Context, raw: CUevent, flags: EventFlags) -> Self {
        // SAFETY: as the caller promises.
        let owned = unsafe { Owned::borrowed(context.raw_context(), Raw(raw)) };
        let event = Self::new(context, owned, flags);
        event.state.share_raw_handle();
        event
    }

    /// Takes ownership of an event.
    ///
    /// # Safety
    /// `raw` must be a live event of `context` that nothing else destroys.
    pub unsafe fn from_raw(context: &Context, raw: CUevent, flags: EventFlags) -> Self {
        // SAFETY: as the caller promises.
        unsafe {
            let event = Self::borrow_raw(context, raw, flags);
            event.state.raw.own();
            event
        }
    }

    /// Gives up ownership of the event, and returns its handle for the caller to destroy.
    ///
    /// Remaining clones and graphs [borrow](Self::borrow_raw) the event from now on. The handle is
    /// valid while its context lives.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the event is borrowed or was already
    /// given away.
    pub fn into_raw(self) -> Result<CUevent> {
        self.state.raw.disown().then(|| self.as_raw()).ok_or_else(|| not_owned("event"))
    }

    /// Returns the context that the event belongs to.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Returns whether the work before the event has finished.
    ///
    /// Calls [`cuEventQuery`](crate::sys::Driver::cuEventQuery).
    ///
    /// # Errors
    /// [`RefusedInCapture`](crate::ErrorKind::RefusedInCapture) if [`Stream::record`] last recorded
    /// the event in a capture.
    #[doc(alias = "cuEventQuery", alias = "is_complete")]
    pub fn is_done(&self) -> Result<bool> {
        self.state.query_or_sync("query", |cu, raw| {
            // SAFETY: the event is live.
            is_ready(unsafe { cu.cuEventQuery(raw) }, Function::cuEventQuery)
        })
    }

    /// Blocks until the work before the event has finished.
    ///
    /// Calls [`cuEventSynchronize`](crate::sys::Driver::cuEventSynchronize).
    ///
    /// # Errors
    /// [`RefusedInCapture`](crate::ErrorKind::RefusedInCapture) if [`Stream::record`] last recorded
    /// the event in a capture.
    #[doc(alias = "cuEventSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        let wait = |cu: &Driver, raw| unsafe { call!(cu, cuEventSynchronize(raw)) }.map(|()| true);
        self.state.query_or_sync("wait for", wait).map(drop)
    }

    /// Waits for both events, and returns the device time from `start` to this event.
    ///
    /// If this event came first, the duration is zero. Calls
    /// [`cuEventElapsedTime`](crate::sys::Driver::cuEventElapsedTime).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless both events have
    /// [`EventFlags::TIMING`] and were recorded in the same context.
    #[doc(alias = "cuEventElapsedTime", alias = "elapsed_ms")]
    pub fn duration_since(&self, start: &Event) -> Result<Duration> {
        if !(self.flags & start.flags).contains(EventFlags::TIMING) {
            bail!(InvalidInput, "create both events with EventFlags::TIMING");
        }
        self.synchronize()?;
        start.synchronize()?;
        let cu = self.context.raw_context().enter()?;
        let (start, end) = (start.state.raw.raw(), self.state.raw.raw());
        // SAFETY: both events are live, and the pointer is to a live float.
        match out(|ms| unsafe { call!(cu, cuEventElapsedTime(ms, start, end)) }) {
            Err(error) if error.has_code(CUresult::CUDA_ERROR_INVALID_HANDLE) => {
                Err(error!(InvalidInput, "both events must have been recorded in one context"))
            }
            ms => Ok(Duration::try_from_secs_f32(ms? / 1e3).unwrap_or_default()),
        }
    }

    /// Returns the driver's handle, which is valid while this event lives.
    ///
    /// Other code may record the event from now on, so cudrive no longer skips waits of its own
    /// after a wait for this event.
    pub fn as_raw(&self) -> CUevent {
        self.state.share_raw_handle()
    }
}

/// # Events
impl Stream {
    /// Records `event` after the work enqueued so far.
    ///
    /// During a capture, this only orders the graph's nodes, and launching the graph does not
    /// record the event: see [`record_external`](Self::record_external). Calls
    /// [`cuEventRecord`](crate::sys::Driver::cuEventRecord).
    #[doc(alias = "cuEventRecord")]
    pub fn record(&self, event: &Event) -> Result<()> {
        self.0.submit(Record(&event.state))
    }

    /// Records `event` like [`record`](Self::record), but during a capture adds a node, so that
    /// each launch of the graph records the event.
    ///
    /// Use this to time part of a graph, or to let other streams and the host wait for that part.
    /// No stream can join the capture through this record.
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

    /// Creates an event and records it after the work enqueued so far.
    pub fn record_event(&self) -> Result<Event> {
        let event = self.context().create_event()?;
        self.record(&event).map(|()| event)
    }

    /// Makes work enqueued from now on wait for `event`, without blocking the host.
    ///
    /// If this thread recorded the event in a capture, the stream joins that capture. Calls
    /// [`cuStreamWaitEvent`](crate::sys::Driver::cuStreamWaitEvent).
    #[doc(alias = "cuStreamWaitEvent")]
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.0.wait(&event.state)
    }

    /// Makes work enqueued from now on wait for the work enqueued on `other` so far.
    #[doc(alias = "join")]
    pub fn wait_for_stream(&self, other: &Stream) -> Result<()> {
        self.wait(&other.record_event()?)
    }
}

debug_fields!(Event, |it| { raw: it.state.raw.raw(), flags: it.flags });

//! Making a graph from the work that is issued on a stream.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use super::{Graph, Shared};
use crate::context::Owned;
use crate::driver::release::{insist, release, run_put_off};
use crate::driver::{Raw, call, out, process};
use crate::order::Recording;
use crate::sys::{CUgraph_st, CUstreamCaptureMode, CUstreamCaptureStatus};
use crate::{Error, ErrorKind, Result, Stream};

/// Which threads' *raw* calls the driver polices during a capture, killing it if one allocates or
/// waits. cudrive's own calls are safe in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "CUstreamCaptureMode")]
pub enum CaptureMode {
    /// The capturing thread's.
    #[default]
    ThreadLocal,
    /// Every thread's.
    Global,
    /// None.
    Relaxed,
}

/// Settings for a capture.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CaptureOptions {
    mode: CaptureMode,
}

impl CaptureOptions {
    /// The defaults: [`CaptureMode::ThreadLocal`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Which threads the driver polices.
    pub fn mode(mut self, mode: CaptureMode) -> Self {
        self.mode = mode;
        self
    }
}

/// A capture under way, which stays on its thread. Dropping it discards what was captured.
#[must_use = "the capture is discarded when this is dropped"]
pub struct Capture<'a> {
    stream: &'a Stream,
    /// None once it has ended.
    recording: Option<Arc<Recording>>,
    not_send: PhantomData<*const ()>,
}

impl Stream {
    /// Records the work that `work` issues on this stream, in place of running it.
    ///
    /// Ordinary code runs unchanged: it may allocate, upload, launch, copy and drop. Other streams
    /// join by waiting on an event recorded here. What can't be captured, such as a wait or a
    /// download into a plain slice, gives [`ErrorKind::RefusedInCapture`] and leaves the capture
    /// intact. If `work` fails or panics, the capture ends and the stream works as before.
    pub fn capture<E: From<Error>>(
        &self,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<Graph, E> {
        self.capture_with(&CaptureOptions::new(), work).map(|(graph, ())| graph)
    }

    /// As [`capture`](Self::capture), with settings, and also returns what `work` returned.
    pub fn capture_with<R, E: From<Error>>(
        &self,
        options: &CaptureOptions,
        work: impl FnOnce() -> Result<R, E>,
    ) -> Result<(Graph, R), E> {
        let capture = self.begin_capture(options)?;
        let output = work()?;
        Ok((capture.finish()?, output))
    }

    /// As [`capture_with`](Self::capture_with), for work that does not fit in a closure.
    #[doc(alias = "cuStreamBeginCapture")]
    pub fn begin_capture(&self, options: &CaptureOptions) -> Result<Capture<'_>> {
        process::check_usable()?;
        let mode = match options.mode {
            CaptureMode::ThreadLocal => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
            CaptureMode::Global => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
            CaptureMode::Relaxed => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
        };
        self.context().core().capture_begins();
        let recording = Recording::start();
        // SAFETY: the stream is live, and `Capture` ends the capture on this thread.
        let begun = recording.enlist(self, |turn| unsafe {
            call!(turn, cuStreamBeginCapture_v2(turn.stream(), mode))
        });
        if let Err(error) = begun {
            recording.finish();
            self.context().core().capture_ended();
            return Err(error.doing("cannot begin a capture"));
        }
        Ok(Capture { stream: self, recording: Some(recording), not_send: PhantomData })
    }
}

impl Capture<'_> {
    /// Ends the capture. Streams that joined it are joined back first.
    #[doc(alias = "cuStreamEndCapture", alias = "end_capture")]
    pub fn finish(mut self) -> Result<Graph> {
        process::check_usable()?;
        let recording = self.recording.take().expect("only `finish` and `drop` end a capture");
        end(self.stream, &recording)
    }
}

fn end(stream: &Stream, recording: &Recording) -> Result<Graph> {
    let graph = end_in_driver(stream, recording);
    let footprint = recording.finish();
    stream.context().core().capture_ended();
    run_put_off();
    let graph = graph.map_err(|error| match error.kind() {
        ErrorKind::CaptureFailed => error.doing(
            "the driver gave up on the capture, because a launch in it failed or a raw call broke its rules",
        ),
        _ => error.doing("cannot end the capture"),
    })?;
    let shared = Arc::new(Shared { graph, in_use: Mutex::new(()), footprint });
    Ok(Graph { shared, context: stream.context().clone() })
}

fn end_in_driver(stream: &Stream, recording: &Recording) -> Result<Owned<Raw<CUgraph_st>>> {
    let (context, raw) = (stream.context().core(), stream.timeline().raw());
    let cu = insist(|| context.enter())?;
    let joined = recording.join_members();
    // SAFETY: this thread began the capture, and the call stores a new graph.
    let end =
        || unsafe { Owned::create(context, |graph| call!(cu, cuStreamEndCapture(raw, graph))) };
    let graph = end().or_else(|error| {
        // Most failures end the capture too. One that did not must not leave the stream stuck.
        // SAFETY: the stream is live, and the pointer is to a live status.
        match out(|status| unsafe { call!(cu, cuStreamIsCapturing(raw, status)) }) {
            Ok(CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE) => Err(error),
            _ => end().map_err(|_| error),
        }
    });
    joined.and(graph)
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        if let Some(recording) = self.recording.take() {
            let stream = self.stream.clone();
            // A capture that the driver gave up on was to be discarded anyway.
            release(move || match end(&stream, &recording) {
                Err(error) if error.kind() != ErrorKind::CaptureFailed => Err(error),
                _ => Ok(()),
            });
        }
    }
}

impl fmt::Debug for Capture<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capture").field("stream", self.stream).finish()
    }
}

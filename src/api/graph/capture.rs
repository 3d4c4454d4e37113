//! Making a graph from the work that is issued on a stream.

use std::marker::PhantomData;
use std::sync::Arc;

use super::{Graph, Node, State, Status};
use crate::base::{GraphId, error};
use crate::driver::{Owned, Raw, call, out, process, run_or_defer};
use crate::queue::{CaptureSession, Captured};
use crate::sys::{CUstreamCaptureMode, CUstreamCaptureStatus};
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

/// Whether a stream is being captured, by this crate or by other code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "CUstreamCaptureStatus")]
pub enum CaptureStatus {
    /// Its work runs.
    Inactive,
    /// Its work is being recorded.
    Active,
    /// The driver gave up on the capture, which has yet to be ended.
    Failed,
}

/// A capture under way, which stays on its thread. Dropping it discards what was captured.
#[must_use = "the capture is discarded when this is dropped"]
pub struct Capture<'a> {
    stream: &'a Stream,
    /// None once it has ended.
    session: Option<Arc<CaptureSession>>,
    /// The existing graph that it adds to.
    target: Option<Graph>,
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
        let mode = options.mode.as_raw();
        // SAFETY: the stream is captured into a new graph.
        let session = unsafe { self.0.begin_capture(GraphId::fresh(), mode, None) }?;
        Ok(Capture { stream: self, session: Some(session), target: None, not_send: PhantomData })
    }

    /// As [`capture_with`](Self::capture_with), but adds the work to `graph`, after the nodes in
    /// `after`. Also returns the nodes that it ends in, for later ones to follow.
    ///
    /// Meanwhile the graph can't be used otherwise. If this fails once begun, the graph holds part of
    /// the work and can't be used again. It needs a driver for CUDA 12.3.
    #[doc(alias = "cuStreamBeginCaptureToGraph")]
    pub fn capture_into<R, E: From<Error>>(
        &self,
        options: &CaptureOptions,
        graph: &Graph,
        after: &[Node],
        work: impl FnOnce() -> Result<R, E>,
    ) -> Result<(Vec<Node>, R), E> {
        graph.context.raw_context().check_same(self.raw_context(), "the graph")?;
        let (after, mode) = (graph.raw_nodes(after)?, options.mode.as_raw());
        graph.lock()?.state.status = Status::BeingCapturedInto;
        let into = Some((graph.as_raw(), &after[..]));
        // SAFETY: the graph and its nodes are live, and its status keeps other calls off it.
        let session = unsafe { self.0.begin_capture(graph.subgraph.id, mode, into) }
            .inspect_err(|_| graph.root.state.lock().status = Status::Whole)?;
        let target = Some(graph.handle_to(graph.subgraph));
        let capture =
            Capture { stream: self, session: Some(session.clone()), target, not_send: PhantomData };
        let output = work()?;
        process::check_usable()?;
        session.join_streams()?;
        let (_, ends) = self.0.captured_ends()?;
        capture.finish()?;
        graph.root.state.lock().status = Status::Whole;
        Ok((ends, output))
    }

    /// Whether it is being captured.
    #[doc(alias = "cuStreamIsCapturing")]
    pub fn capture_status(&self) -> Result<CaptureStatus> {
        let cu = self.raw_context().enter_to_enqueue()?;
        let stream = self.clock().raw();
        // SAFETY: the stream is live, and the pointer is to a live status.
        Ok(match out(|status| unsafe { call!(cu, cuStreamIsCapturing(stream, status)) })? {
            CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => CaptureStatus::Inactive,
            CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE => CaptureStatus::Active,
            _ => CaptureStatus::Failed,
        })
    }

    /// The node that was captured last on this stream, for updating it later.
    ///
    /// Ask right after the launch, copy or fill. It is an error if that made no node, as empty work does, or may
    /// have made several, as [`copy_batch`](Self::copy_batch) and a [`fill`](Self::fill) with a wide value do.
    #[doc(alias = "cuStreamGetCaptureInfo")]
    pub fn last_captured_node(&self) -> Result<Node> {
        match self.0.captured_ends()? {
            (true, ends) if ends.len() == 1 => Ok(ends[0]),
            _ => Err(error!(InvalidInput, "no single node has just been captured on this stream")),
        }
    }
}

impl CaptureMode {
    fn as_raw(self) -> CUstreamCaptureMode {
        match self {
            Self::ThreadLocal => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
            Self::Global => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
            Self::Relaxed => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
        }
    }
}

impl Capture<'_> {
    /// Ends the capture. Streams that joined it are joined back first.
    #[doc(alias = "cuStreamEndCapture", alias = "end_capture")]
    pub fn finish(mut self) -> Result<Graph> {
        process::check_usable()?;
        let session = self.session.take().expect("only `finish` and `drop` end a capture");
        end(self.stream, &session, self.target.take())
    }
}

/// A `target` is left broken, for a caller that has all the work to declare whole.
fn end(stream: &Stream, session: &CaptureSession, target: Option<Graph>) -> Result<Graph> {
    let Captured { joined, graph: ended, resources } = session.end(&stream.0);
    let graph = match target {
        // SAFETY: the driver has just handed this graph over.
        None => ended
            .map(|raw| unsafe { Owned::new(stream.raw_context(), Raw(raw)) })
            .map(|graph| Graph::new(stream.context(), session.graph, State::new(graph))),
        Some(target) => {
            let mut state = target.root.state.lock();
            state.status = Status::Broken;
            if ended.as_ref().is_err_and(|error| error.kind() == ErrorKind::CaptureFailed) {
                // The header does not say whether the driver has destroyed it.
                state.graph.disown();
            }
            drop(state);
            ended.map(|_| target)
        }
    };
    let graph = joined.and(graph).map_err(|error| match error.kind() {
        ErrorKind::CaptureFailed => error.prefix(
            "the driver gave up on the capture, because a launch in it failed or a raw call broke its rules",
        ),
        _ => error.prefix("cannot end the capture"),
    })?;
    graph.adopt(&mut graph.root.state.lock(), resources);
    Ok(graph)
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        if let Some(session) = self.session.take() {
            let (stream, target) = (self.stream.clone(), self.target.take());
            // A capture that the driver gave up on was to be discarded anyway.
            run_or_defer(move || match end(&stream, &session, target) {
                Err(error) if error.kind() != ErrorKind::CaptureFailed => Err(error),
                _ => Ok(()),
            });
        }
    }
}

debug_fields!(Capture<'_>, |it| { stream: it.stream });

//! Making a graph from the work that is issued on a stream.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::{Graph, GraphId, Node, Status};
use crate::context::Owned;
use crate::driver::release::{retry_once, run_or_defer, run_put_off};
use crate::driver::{Raw, call, lock, out, process};
use crate::error::error;
use crate::order::{Capturable, CaptureSession, Turn, Work};
use crate::sys::{CUgraph, CUstreamCaptureMode, CUstreamCaptureStatus};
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
    recording: Option<Arc<CaptureSession>>,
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
        process::check_usable()?;
        // SAFETY: the stream is live.
        self.begin(GraphId::fresh(), |turn| unsafe {
            call!(turn, cuStreamBeginCapture_v2(turn.stream(), options.mode.as_raw()))
        })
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
        let first = if after.is_empty() { std::ptr::null() } else { after.as_ptr() };
        graph.lock()?.state.status = Status::BeingCapturedInto;
        // SAFETY: the stream, the graph and its nodes are live, and its health keeps other calls off it.
        let begun = self.begin(graph.subgraph.id, |turn| unsafe {
            call!(
                turn,
                cuStreamBeginCaptureToGraph(
                    turn.stream(),
                    graph.as_raw(),
                    first,
                    std::ptr::null(),
                    after.len(),
                    mode
                )
            )
        });
        let mut capture = begun.inspect_err(|_| lock(&graph.root.state).status = Status::Whole)?;
        capture.target = Some(graph.handle_to(graph.subgraph));
        let output = work()?;
        let ends = capture.join_and_find_ends()?;
        capture.finish()?;
        lock(&graph.root.state).status = Status::Whole;
        Ok((ends, output))
    }

    /// Whether it is being captured.
    #[doc(alias = "cuStreamIsCapturing")]
    pub fn capture_status(&self) -> Result<CaptureStatus> {
        let cu = self.raw_context().enter_to_enqueue()?;
        // SAFETY: the stream is live, and the pointer is to a live status.
        Ok(
            match out(|status| unsafe {
                call!(cu, cuStreamIsCapturing(self.clock().raw(), status))
            })? {
                CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => CaptureStatus::Inactive,
                CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE => CaptureStatus::Active,
                _ => CaptureStatus::Failed,
            },
        )
    }

    /// The node that was captured last on this stream, for updating it later.
    ///
    /// Ask right after the launch, copy or fill. It is an error if that made no node, as empty work does, or may
    /// have made several, as [`copy_batch`](Self::copy_batch) and a [`fill`](Self::fill) with a wide value do.
    #[doc(alias = "cuStreamGetCaptureInfo")]
    pub fn last_captured_node(&self) -> Result<Node> {
        match self.captured_ends()? {
            (recording, ends)
                if ends.len() == 1
                    && !recording.is_disclaimed(self.clock().raw(), ends[0].as_raw()) =>
            {
                Ok(ends[0])
            }
            _ => Err(error!(InvalidInput, "no single node has just been captured on this stream")),
        }
    }

    fn captured_ends(&self) -> Result<(Arc<CaptureSession>, Vec<Node>)> {
        let turn =
            self.clock().turn(Work("ask for a captured node", Capturable::ByThisCrate), [])?;
        let recording = turn
            .recording()
            .ok_or_else(|| error!(InvalidInput, "the stream is not being captured"))?;
        let ends = turn
            .frontier()?
            .into_iter()
            .map(|raw| Node::new(recording.graph, raw.expose_provenance()));
        Ok((recording.clone(), ends.collect()))
    }

    /// `start` begins the driver's capture, which the result ends on this thread.
    fn begin(
        &self,
        graph: GraphId,
        start: impl FnOnce(&mut Turn<'_>) -> Result<()>,
    ) -> Result<Capture<'_>> {
        self.raw_context().capture_begins();
        let recording = CaptureSession::start(graph);
        if let Err(error) = recording.enlist(self, start) {
            recording.finish();
            self.raw_context().capture_ended();
            return Err(error.prefix("cannot begin a capture"));
        }
        Ok(Capture {
            stream: self,
            recording: Some(recording),
            target: None,
            not_send: PhantomData,
        })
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
        let recording = self.recording.take().expect("only `finish` and `drop` end a capture");
        end(self.stream, &recording, self.target.take())
    }

    fn join_and_find_ends(&self) -> Result<Vec<Node>> {
        let _current = self.stream.raw_context().enter_to_enqueue()?;
        self.recording.as_deref().map_or(Ok(()), CaptureSession::join_members)?;
        self.stream.captured_ends().map(|(_, ends)| ends)
    }
}

/// A `target` is left broken, for a caller that has all the work to declare whole.
fn end(stream: &Stream, recording: &CaptureSession, target: Option<Graph>) -> Result<Graph> {
    let (joined, ended) = end_in_driver(stream, recording);
    let (footprint, kept) = recording.finish();
    stream.raw_context().capture_ended();
    run_put_off();
    let graph = match target {
        // SAFETY: the driver has just handed this graph over.
        None => ended
            .map(|raw| unsafe { Owned::new(stream.raw_context(), Raw(raw)) })
            .map(|graph| Graph::new(stream.context(), recording.graph, graph)),
        Some(target) => {
            let mut state = lock(&target.root.state);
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
    lock(&graph.root.state).kept.add_all(kept);
    let mut own = lock(&graph.footprint);
    own.nodes.extend(footprint.nodes);
    own.loose.extend(footprint.loose);
    drop(own);
    Ok(graph)
}

/// Tells whether the streams were joined, and how the capture ended.
fn end_in_driver(stream: &Stream, recording: &CaptureSession) -> (Result<()>, Result<CUgraph>) {
    let cu = match retry_once(|| stream.raw_context().enter_to_enqueue()) {
        Ok(cu) => cu,
        Err(error) => return (Ok(()), Err(error)),
    };
    let joined = recording.join_members();
    // SAFETY: this thread began the capture, and the pointer is to a live handle.
    let end = || out(|graph| unsafe { call!(cu, cuStreamEndCapture(stream.clock().raw(), graph)) });
    // Most failures end the capture too. One that did not must not leave the stream stuck.
    let ended = end().or_else(|error| match stream.capture_status() {
        Ok(CaptureStatus::Inactive) => Err(error),
        _ => end().map_err(|_| error),
    });
    (joined, ended)
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        if let Some(recording) = self.recording.take() {
            let (stream, target) = (self.stream.clone(), self.target.take());
            // A capture that the driver gave up on was to be discarded anyway.
            run_or_defer(move || match end(&stream, &recording, target) {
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

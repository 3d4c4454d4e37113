//! Making a graph from the work that is enqueued on a stream.

use std::marker::PhantomData;
use std::sync::Arc;

use super::{Graph, Node, ScratchPool, State, Status};
use crate::alloc::SharedPages;
use crate::base::{GraphId, error};
use crate::driver::{Owned, Raw, call, out, process, run_or_defer};
use crate::queue::{CaptureSession, Captured};
use crate::sys::{CUstreamCaptureMode, CUstreamCaptureStatus};
use crate::{Error, ErrorKind, Result, Stream};

/// Which threads' *raw* driver calls the driver checks during a capture.
///
/// If a checked call allocates or synchronizes, the driver invalidates the capture. cudrive's own
/// calls are safe in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "CUstreamCaptureMode")]
pub enum CaptureMode {
    /// Checks the capturing thread's calls.
    #[default]
    ThreadLocal,
    /// Checks every thread's calls.
    Global,
    /// Checks no calls.
    Relaxed,
}

/// Settings for a capture.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CaptureOptions {
    mode: CaptureMode,
    scratch: Option<ScratchPool>,
}

impl CaptureOptions {
    /// Creates the default options, with [`CaptureMode::ThreadLocal`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets which threads' raw calls the driver checks.
    pub fn mode(mut self, mode: CaptureMode) -> Self {
        self.mode = mode;
        self
    }

    /// Makes the graph share the memory of its temporaries with the other graphs of `pool`.
    pub fn scratch(mut self, pool: &ScratchPool) -> Self {
        self.scratch = Some(pool.clone());
        self
    }

    fn shared_pages(&self, stream: &Stream) -> Result<Option<&Arc<SharedPages>>> {
        let Some(pool) = &self.scratch else { return Ok(None) };
        pool.context().raw_context().check_same(stream.raw_context(), "the scratch pool")?;
        Ok(Some(&pool.pages))
    }
}

/// Whether a stream is being captured, by this crate or by other code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "CUstreamCaptureStatus")]
pub enum CaptureStatus {
    /// The stream is not being captured, so its work runs.
    Inactive,
    /// The stream's work is being captured.
    Active,
    /// The driver has invalidated the capture, which must still be ended.
    Failed,
}

/// A capture in progress, which can't leave its thread. Dropping it discards the captured work.
#[must_use = "the capture is discarded when this is dropped"]
pub struct Capture<'a> {
    stream: &'a Stream,
    /// None once the capture has ended.
    session: Option<Arc<CaptureSession>>,
    /// The existing graph that the capture adds to.
    target: Option<Graph>,
    not_send: PhantomData<*const ()>,
}

/// # Capture
impl Stream {
    /// Captures the work that `work` enqueues on this stream into a graph, instead of running it.
    ///
    /// Ordinary code runs unchanged: it may allocate, upload, launch, copy and drop. Another stream
    /// joins the capture by waiting on an event recorded on this stream.
    ///
    /// # Errors
    /// A call that can't be captured, such as a synchronization or a download into a plain slice,
    /// returns [`ErrorKind::RefusedInCapture`] and leaves the capture intact. If `work` fails or
    /// panics, the capture ends and the stream works as before.
    pub fn capture<E: From<Error>>(
        &self,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<Graph, E> {
        self.capture_with(&CaptureOptions::new(), work).map(|(graph, ())| graph)
    }

    /// Captures as [`capture`](Self::capture) does, with `options`. Also returns the output of
    /// `work`.
    pub fn capture_with<R, E: From<Error>>(
        &self,
        options: &CaptureOptions,
        work: impl FnOnce() -> Result<R, E>,
    ) -> Result<(Graph, R), E> {
        let capture = self.begin_capture(options)?;
        let output = work()?;
        Ok((capture.finish()?, output))
    }

    /// Begins a capture, which [`Capture::finish`] ends. Use this in place of
    /// [`capture_with`](Self::capture_with) for work that does not fit in a closure.
    ///
    /// Calls [`cuStreamBeginCapture_v2`](crate::sys::Driver::cuStreamBeginCapture_v2).
    #[doc(alias = "cuStreamBeginCapture")]
    pub fn begin_capture(&self, options: &CaptureOptions) -> Result<Capture<'_>> {
        let (mode, shared) = (options.mode.as_raw(), options.shared_pages(self)?);
        // SAFETY: the stream is captured into a new graph.
        let session = unsafe { self.0.begin_capture(GraphId::fresh(), mode, None, shared) }?;
        Ok(Capture { stream: self, session: Some(session), target: None, not_send: PhantomData })
    }

    /// Captures as [`capture_with`](Self::capture_with) does, but adds the work to `graph`, after
    /// the nodes in `after`. Returns the final nodes of the work, for later nodes to follow, and
    /// the output of `work`.
    ///
    /// `graph` can't be used for anything else during the capture.
    ///
    /// Calls [`cuStreamBeginCaptureToGraph`](crate::sys::Driver::cuStreamBeginCaptureToGraph).
    /// Needs CUDA 12.3.
    ///
    /// # Errors
    /// If the capture fails after it has begun, `graph` holds part of the work and can't be used
    /// again.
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
        let shared = options.shared_pages(self)?;
        graph.lock()?.state.status = Status::BeingCapturedInto;
        let into = Some((graph.as_raw(), &after[..]));
        // SAFETY: the graph and its nodes are live, and its status keeps other calls off it.
        let session = unsafe { self.0.begin_capture(graph.subgraph.id, mode, into, shared) }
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

    /// Returns whether the stream is being captured.
    ///
    /// Calls [`cuStreamIsCapturing`](crate::sys::Driver::cuStreamIsCapturing).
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

    /// Returns the node that was captured last on this stream, so that you can update the node
    /// later. Call this right after the launch, copy or fill.
    ///
    /// Calls [`cuStreamGetCaptureInfo_v2`](crate::sys::Driver::cuStreamGetCaptureInfo_v2).
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the operation made no node, as with empty work.
    /// Also if the operation may have made several nodes, as with [`copy_batch`](Self::copy_batch)
    /// or a [`fill`](Self::fill) with a wide value.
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
    /// Ends the capture and returns the graph. Streams that joined the capture are first joined
    /// back to the capturing stream.
    ///
    /// Calls [`cuStreamEndCapture`](crate::sys::Driver::cuStreamEndCapture).
    ///
    /// # Errors
    /// [`CaptureFailed`](ErrorKind::CaptureFailed) if the driver has invalidated the capture.
    #[doc(alias = "cuStreamEndCapture", alias = "end_capture")]
    pub fn finish(mut self) -> Result<Graph> {
        process::check_usable()?;
        let session = self.session.take().expect("only `finish` and `drop` end a capture");
        end(self.stream, &session, self.target.take())
    }
}

/// Ends a capture. Leaves a `target` marked as broken: the caller marks it whole if all the work
/// was captured.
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

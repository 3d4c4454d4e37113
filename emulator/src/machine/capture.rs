//! Stream capture, and the calls that kill one.

use std::borrow::Cow;
use std::cell::Cell;
use std::thread::{self, ThreadId};

use cudrive_sys::{CUresult, CUstreamCaptureMode};

use super::objects::fresh_id;
use super::{Action, Context, Failure, Graph, Id, State, Status, Work, fail};

const GLOBAL: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
const RELAXED: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;

thread_local! {
    pub(crate) static THREAD_MODE: Cell<CUstreamCaptureMode> = const { Cell::new(GLOBAL) };
}

pub(crate) struct Capture {
    pub origin: Id,
    pub is_killed: bool,
    context: Context,
    mode: CUstreamCaptureMode,
    thread: ThreadId,
    pub graph: Id,
    /// The number of nodes that the graph had before, if the caller gave it.
    inherited: Option<usize>,
}

/// A stream's or an event's place in a capture.
#[derive(Clone)]
pub(crate) struct Membership {
    pub capture: Id,
    /// The nodes that come next depend on these.
    pub frontier: Vec<Id>,
}

impl State {
    /// Captures into `target` after those of its nodes, or else into a new graph.
    pub fn begin_capture(
        &mut self,
        origin: Id,
        mode: CUstreamCaptureMode,
        target: Option<(Id, Vec<Id>)>,
    ) -> Status {
        let stream = self.streams.get_mut(&origin).expect("the caller checked the stream");
        if stream.is_legacy {
            return Err(fail!(
                CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                "the legacy stream cannot be captured"
            ));
        }
        if stream.capture.is_some() {
            return Err(fail!(CUDA_ERROR_ILLEGAL_STATE, "the stream is being captured already"));
        }
        let (id, thread, context) = (fresh_id(), thread::current().id(), stream.context);
        let inherited = target.as_ref().map(|(graph, _)| self.graphs[graph].nodes.len());
        let (graph, frontier) =
            target.unwrap_or_else(|| (self.graphs.add(Graph::default()), Vec::new()));
        stream.capture = Some(Membership { capture: id, frontier });
        let capture = Capture { origin, is_killed: false, context, mode, thread, graph, inherited };
        self.captures.insert(id, capture);
        Ok(())
    }

    pub fn end_capture(&mut self, origin: Id) -> Status<Id> {
        let own =
            self.streams[&origin].capture.clone().ok_or_else(|| fail!(CUDA_ERROR_ILLEGAL_STATE))?;
        if self.captures[&own.capture].origin != origin {
            return Err(self.kill(own.capture, CUresult::CUDA_ERROR_STREAM_CAPTURE_UNMATCHED));
        }
        let capture = self.captures.remove(&own.capture).expect("a member's capture exists");
        for stream in self.streams.values_mut() {
            stream.capture.take_if(|member| member.capture == own.capture);
        }
        self.graphs.entry(capture.graph).and_modify(|graph| graph.joined.clone_from(&own.frontier));
        let joined = self.ancestry(own.frontier);
        let added = &self.graphs[&capture.graph].nodes[capture.inherited.unwrap_or(0)..];
        let failure = if capture.mode != RELAXED && capture.thread != thread::current().id() {
            fail!(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD)
        } else if capture.is_killed {
            fail!(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        } else if !added.iter().all(|node| joined.contains(node)) {
            fail!(CUDA_ERROR_STREAM_CAPTURE_UNJOINED)
        } else {
            return Ok(capture.graph);
        };
        // The header leaves open what becomes of a caller's graph, so nothing may rely on it.
        if !self.graphs[&capture.graph].is_owned() {
            self.destroy_graph(capture.graph)?;
        }
        Err(failure)
    }

    pub fn kill(&mut self, capture: Id, code: CUresult) -> Failure {
        self.captures.entry(capture).and_modify(|capture| capture.is_killed = true);
        Failure(
            code,
            format!(
                "{} is not allowed during a capture, and killed it",
                crate::api::current_function()
            ),
        )
    }

    fn kill_where(&mut self, doomed: impl Fn(&Capture) -> bool) -> Status {
        let ids: Vec<Id> = self
            .captures
            .iter()
            .filter(|(_, capture)| doomed(capture))
            .map(|(&id, _)| id)
            .collect();
        let code = CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
        let mut failures: Vec<_> = ids.into_iter().map(|id| self.kill(id, code)).collect();
        failures.pop().map_or(Ok(()), Err)
    }

    /// For a call that allocates, frees or waits, which the capture modes are about.
    pub fn check_capture_modes(&mut self) -> Status {
        let mode = THREAD_MODE.get();
        if mode == RELAXED || self.captures.is_empty() {
            return Ok(());
        }
        let thread = thread::current().id();
        self.kill_where(|capture| match capture.thread == thread {
            true => capture.mode != RELAXED,
            false => capture.mode == GLOBAL && mode == GLOBAL,
        })
    }

    /// For a call that no captured stream allows, in any mode.
    pub fn check_not_captured(&mut self, stream: Id) -> Status {
        self.check_no_implicit_capture(stream)?;
        let capture = self.streams[&stream].capture.as_ref().map(|member| member.capture);
        capture.map_or(Ok(()), |id| {
            Err(self.kill(id, CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED))
        })
    }

    /// For the legacy stream, the capture of a blocking stream that its work would be ordered with.
    pub fn implicit_capture(&self, stream: Id) -> Option<Id> {
        let own = Some(&self.streams[&stream])
            .filter(|own| own.is_legacy && !self.captures.is_empty())?;
        let mut blocking =
            self.streams.values().filter(|other| other.is_blocking && other.context == own.context);
        blocking.find_map(|other| Some(other.capture.as_ref()?.capture))
    }

    fn check_no_implicit_capture(&mut self, stream: Id) -> Status {
        let capture = self.implicit_capture(stream);
        capture
            .map_or(Ok(()), |id| Err(self.kill(id, CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)))
    }

    pub fn check_none_captured_in(&mut self, context: Context) -> Status {
        self.kill_where(|capture| capture.context == context)
    }

    /// The stream's place in a capture that is still going, if it is being captured.
    pub fn membership(&self, stream: Id) -> Status<Option<Membership>> {
        match &self.streams[&stream].capture {
            Some(member) if self.captures[&member.capture].is_killed => {
                Err(fail!(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED))
            }
            member => Ok(member.clone()),
        }
    }

    /// Queues `action` on `stream`, or adds it to the graph that the stream is being captured into.
    pub fn issue(
        &mut self,
        stream: Id,
        name: impl Into<Cow<'static, str>>,
        action: Action,
    ) -> Status {
        let Some(member) = self.membership(stream)? else {
            self.check_no_implicit_capture(stream)?;
            self.enqueue(stream, &[], name, action);
            return Ok(());
        };
        self.capture_work(stream, member, Work::Plain(name.into().into_owned(), action))
    }

    /// Adds a node at `member`, which is the place of `stream` in its capture.
    pub fn capture_work(&mut self, stream: Id, member: Membership, work: Work<Id>) -> Status {
        let Membership { capture, frontier } = member;
        let frontier = vec![self.add_node(self.captures[&capture].graph, &frontier, work)?];
        self.streams
            .entry(stream)
            .and_modify(|stream| stream.capture = Some(Membership { capture, frontier }));
        Ok(())
    }
}

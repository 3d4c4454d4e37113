//! How streams enter and leave a capture.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{CaptureSession, CapturedStream, ON_THIS_THREAD, find_on_this_thread};
use crate::alloc::{Scratch, SharedPages};
use crate::base::{AccessKind, GraphId, Mutex, Node, Rank, Result, bail, error};
use crate::driver::process::ThreadTag;
use crate::driver::{call, first_of, process, retry_once, run_deferred_destructors};

use crate::op::{
    CaptureSupport, CaptureView, Declare, EventState, GraphResources, Mode, Nodes, Op, OpInfo,
    Resources, Target, Wait,
};
use crate::queue::{Queue, open::OPEN_SUBMISSIONS};
use crate::sync::{Status, interrupt_brief_captures};
use crate::sys::{CUgraph, CUgraphNode, CUstreamCaptureMode};

/// How a capture ended. The driver may give a graph even if the streams could not be joined, or the scratch settled.
pub(crate) struct Captured {
    pub joined: Result<()>,
    pub graph: Result<CUgraph>,
    pub resources: GraphResources,
}

impl Queue {
    /// Begins a capture, which this thread must [end](CaptureSession::end). Its nodes will be named by `graph`.
    ///
    /// # Safety
    /// `into` is a live graph of this context that no other call uses until then, and some of its nodes.
    pub unsafe fn begin_capture(
        self: &Arc<Self>,
        graph: GraphId,
        mode: CUstreamCaptureMode,
        into: Option<(CUgraph, &[CUgraphNode])>,
        shared: Option<&Arc<SharedPages>>,
    ) -> Result<Arc<CaptureSession>> {
        process::check_usable()?;
        interrupt_brief_captures();
        self.context.raw.captures.begin();
        let session = Arc::new(CaptureSession {
            graph,
            thread: ThreadTag::current(),
            is_live: Arc::new(AtomicBool::new(true)),
            scratch: Arc::new(Scratch::new(shared)),
            may_alias_earlier_nodes: shared.is_some() && into.is_some(),
            state: Mutex::new(Rank::Capture, Default::default()),
        });
        process::count_captures(1);
        _ = ON_THIS_THREAD.try_with(|all| all.borrow_mut().push(session.clone()));
        // SAFETY: the stream is live, and the caller vouches for the graph.
        let begun = session.join(self, &mut |target| unsafe {
            let stream = target.raw();
            let Some((graph, after)) = into else {
                return call!(target.cu, cuStreamBeginCapture_v2(stream, mode));
            };
            let (first, count, none) = (first_of(after), after.len(), std::ptr::null());
            call!(target.cu, cuStreamBeginCaptureToGraph(stream, graph, first, none, count, mode))
        });
        if let Err(error) = begun {
            _ = session.close(self);
            return Err(error.prefix("cannot begin a capture"));
        }
        Ok(session)
    }

    /// If this thread recorded `event` in a capture that the stream is not in, the stream joins that capture.
    pub fn wait(self: &Arc<Self>, event: &EventState) -> Result<()> {
        process::check_usable()?;
        let session = event.capture().and_then(|is_live| {
            find_on_this_thread(|session| {
                Arc::ptr_eq(&session.is_live, &is_live) && session.state.lock().find(self).is_none()
            })
        });
        let Some(session) = session else { return self.submit(Wait(event)) };
        event.raw.context().check_same(&self.context.raw, "the capture")?;
        let origin = session.state.lock().streams[0].queue.clock.raw();
        session.join(self, &mut |target| {
            Wait(event).enqueue(target)?;
            let id_of = |stream| session.ask_driver(&target.cu, stream).map(|found| found.map(|(id, _)| id));
            if !event.is_raw_handle_shared() || id_of(target.raw())?.is_some_and(|id| id_of(origin).is_ok_and(|own| own == Some(id))) {
                return Ok(());
            }
            self.clock.share_raw_handle();
            Err(error!(
                RefusedInCapture,
                "the stream cannot join the capture, since other code has recorded the event again: use another event"
            ))
        })
    }

    /// The nodes that the captured stream ends in, and whether one operation on it has just made them.
    pub fn captured_ends(&self) -> Result<(bool, Vec<Node>)> {
        let info = OpInfo::new("ask for a captured node", CaptureSupport::OwnCapture, Nodes::None);
        let target = self.prepare(&Declare::new(info, []))?;
        let not_captured = || error!(InvalidInput, "the stream is not being captured");
        let session = self.session().ok_or_else(not_captured)?;
        let ends = session.ends(&target)?;
        let is_named = session.state.lock().stream(self).unnamed_ends != ends;
        Ok((is_named, ends))
    }
}

impl CaptureSession {
    /// Adds `queue` to the capture, by the driver call that `enter` makes.
    fn join(
        self: &Arc<Self>,
        queue: &Arc<Queue>,
        enter: &mut dyn FnMut(&mut Target<'_>) -> Result<()>,
    ) -> Result<()> {
        let cu = queue.context.raw.enter_to_enqueue()?;
        let mut stream = queue.clock.lock();
        if OPEN_SUBMISSIONS.get() == 0 {
            stream = stream
                .sleep_while(|state| state.range_locks > 0 && state.status != Status::Capturing);
        }
        let obstacle = if queue.clock.is_legacy() {
            Some("the legacy stream cannot be captured: create a stream")
        } else if stream.status == Status::Capturing || stream.is_captured_by_others()? {
            Some("the stream is being captured already")
        } else {
            (stream.range_locks > 0)
                .then_some("a stream cannot enter a capture inside with_ptrs on it")
        };
        if let Some(obstacle) = obstacle {
            bail!(RefusedInCapture, "{obstacle}");
        }
        // Others will need this to wait for the stream's earlier work.
        stream.marker_after(queue.clock.epoch())?;
        stream.status = Status::Capturing;
        *queue.capture.lock() = Some(self.clone());
        drop(stream);
        queue.clock.captures.begin();
        let stream = queue.clock.lock();

        let clock = queue.clock.for_capture();
        let view = Arc::new(CaptureView { is_live: self.is_live.clone(), clock });
        let captured = CapturedStream { queue: queue.clone(), view, unnamed_ends: Vec::new() };
        self.state.lock().streams.push(captured);
        let target = Target { stream, cu, mode: Mode::Captured, capture: None };
        // Whatever the stream follows now was not captured on it, as if it were several nodes.
        let resources = Resources::keeping(Vec::from_iter(queue.green.clone()));
        self.add(queue, Nodes::Several, resources, target, enter).inspect_err(|_| {
            leave(queue);
            let left = self.state.lock().streams.pop();
            drop(left);
        })
    }

    /// Makes the first stream wait for all the others, as the driver demands.
    pub fn join_streams(&self) -> Result<()> {
        let state = self.state.lock();
        let Some((origin, others)) = state.streams.split_first() else { return Ok(()) };

        let ends = Vec::from_iter(others.iter().map(|other| other.view.clock.sync_point()));
        origin.view.clock.follow(&ends)
    }

    /// Ends the capture that this thread began on `origin`.
    pub fn end(&self, origin: &Queue) -> Captured {
        let joined = self.join_streams();
        let graph = retry_once(|| origin.context.raw.enter_to_enqueue()).and_then(|_current| {
            // SAFETY: this thread began the capture, and the context was just entered.
            unsafe { origin.clock.end_capture() }
        });
        let (resources, settled) = self.close(origin);
        run_deferred_destructors();
        Captured { joined: joined.and(settled), graph, resources }
    }

    /// Frees the streams for ordinary work and settles the scratch, once the driver's capture has ended.
    fn close(&self, origin: &Queue) -> (GraphResources, Result<()>) {
        _ = ON_THIS_THREAD
            .try_with(|all| all.borrow_mut().retain(|other| !std::ptr::eq(&**other, self)));
        process::count_captures(-1);
        self.is_live.store(false, Ordering::Relaxed);
        let mut state = std::mem::take(&mut *self.state.lock());
        state.streams.iter().for_each(|stream| leave(&stream.queue));
        origin.context.raw.captures.end();
        let (scratch, outcome) =
            self.scratch.settle(&|bytes, map| origin.context.make_room_for_pages(bytes, map));
        let mut kept =
            Resources::accessing(scratch.turn.iter().map(|turn| turn.access(AccessKind::Write)));
        (kept.descriptions, kept.scratch_bytes) =
            (scratch.pages, scratch.bytes + state.other_bytes);
        if kept.scratch_bytes > 0 {
            state.resources.unattributed.push(Arc::new(kept));
        }
        (state.resources, outcome)
    }
}

fn leave(queue: &Queue) {
    let mut stream = queue.clock.lock();
    stream.status = Status::Live;
    queue.clock.captures.end();
    let session = queue.capture.lock().take();
    drop((stream, session));
}

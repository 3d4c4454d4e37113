//! A capture under way: the order within it, and what its graph will own.

mod streams;

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub(crate) use self::streams::Captured;
use super::open::OPEN_SUBMISSIONS;
use super::{ContextState, Queue};
use crate::alloc::{Access, Scratch};
use crate::base::{AccessKind, GraphId, Mutex, Node, Result, bail};
use crate::driver::process::ThreadTag;
use crate::driver::{call, process, report};
use crate::op::{CaptureView, GraphResources, Nodes, Resources, Target};
use crate::sync::{HazardTracker, LockedClock, Use};
use crate::sys::{CUstream, CUstreamCaptureStatus, Driver};

thread_local! {
    static ON_THIS_THREAD: RefCell<Vec<Arc<CaptureSession>>> = const { RefCell::new(Vec::new()) };
}

pub(crate) struct CaptureSession {
    pub graph: GraphId,
    thread: ThreadTag,
    is_live: Arc<AtomicBool>,
    pub(super) scratch: Arc<Scratch>,
    /// Its scratch may be the same memory as that of nodes which the graph has already, at other addresses.
    may_alias_earlier_nodes: bool,
    state: Mutex<SessionState>,
}

#[derive(Default)]
struct SessionState {
    /// The stream that began the capture comes first. None is left once it has ended.
    streams: Vec<CapturedStream>,
    /// The order within the graph, by region. `resources` keeps each of those alive.
    hazards: HashMap<usize, HazardTracker>,
    resources: GraphResources,
    side_queue: Option<Arc<Queue>>,
    /// What the capture has allocated outside its scratch.
    other_bytes: usize,
}

struct CapturedStream {
    queue: Arc<Queue>,
    view: Arc<CaptureView>,
    /// The nodes that the stream ended in after a join, or after work that made no single node.
    unnamed_ends: Vec<Node>,
}

impl CaptureSession {
    pub(super) fn is_on_this_thread(&self) -> bool {
        self.thread == ThreadTag::current()
    }

    pub(super) fn count_bytes(&self, bytes: usize) {
        self.state.lock().other_bytes += bytes;
    }

    /// A stream outside the capture, for what must happen now and not at replay.
    pub(super) fn side_queue(&self, context: &Arc<ContextState>) -> Result<Arc<Queue>> {
        let existing = self.state.lock().side_queue.clone();
        let queue = existing.map_or_else(|| context.create_queue(0, false), Ok)?;
        Ok(self.state.lock().side_queue.insert(queue).clone())
    }

    /// Captures one operation, and gives its resources to its node or else to the whole graph.
    pub(super) fn add(
        &self,
        queue: &Queue,
        nodes: Nodes,
        mut resources: Resources,
        target: Target<'_>,
        enqueue: &mut dyn FnMut(&mut Target<'_>) -> Result<()>,
    ) -> Result<()> {
        let view = self.state.lock().stream(queue).view.clone();
        let mut target = Target { capture: Some(&view), ..target };
        let before = if nodes == Nodes::None { self.ends(&target)? } else { Vec::new() };
        let ordered = self.state.lock().order(queue, &self.scratch, &mut resources);
        let enqueued = ordered.and_then(|()| enqueue(&mut target));
        if enqueued.is_ok() && nodes != Nodes::None {
            self.state.lock().mark(queue);
        }
        // A launch inside `with_ptrs` may touch what that declares.
        resources.is_movable &= OPEN_SUBMISSIONS.get() == 0 && !self.may_alias_earlier_nodes;
        // The work is captured by now. If its node can't be found, the graph still owns what it uses.
        let ends = enqueued.as_ref().ok().and_then(|()| self.ends(&target).ok());

        let mut state = self.state.lock();
        if let (Nodes::One, Some(&[node])) = (nodes, ends.as_deref()) {
            state.resources.nodes.insert(node.key(), Arc::new(resources));
            return enqueued;
        }
        state.keep(if enqueued.is_ok() { resources } else { resources.without_effects() });
        if let Some(ends) = ends.filter(|ends| *ends != before) {
            state.stream(queue).unnamed_ends = ends;
        }
        enqueued
    }

    /// For work that other code captures.
    pub(super) fn order_and_keep(&self, queue: &Queue, mut resources: Resources) -> Result<()> {
        let mut state = self.state.lock();
        let ordered = state.order(queue, &self.scratch, &mut resources);
        state.keep(resources);
        ordered
    }

    /// Counts what other code has captured on `queue` as `access`. Any thread may call this, also while the
    /// stream is joining or leaving.
    pub(super) fn note_foreign_work(&self, queue: &Queue, access: Access<'_>) {
        let mut state = self.state.lock();
        let Some(view) = state.find(queue).map(|stream| stream.view.clone()) else { return };
        let kind = if access.region().is_read_only { AccessKind::Read } else { access.kind };
        let mut resources = Resources::accessing([Access { kind, ..access }]);
        state.track(&self.scratch, &mut resources);
        state.keep(resources);
        state.use_of(access).note_unordered(&view.clock.sync_point());
    }

    /// Applies `action` to accesses that were captured on `queue`, unless the capture has ended.
    pub(super) fn for_each_use<'a>(
        &self,
        queue: &Queue,
        accesses: impl Iterator<Item = Access<'a>>,
        action: fn(Use<'_>, &LockedClock<'_>),
    ) {
        let state = self.state.lock();
        if let Some(stream) = state.find(queue) {
            let stream = stream.view.clock.lock();
            accesses.for_each(|access| action(state.use_of(access), &stream));
        }
    }

    /// Follows work that other code has captured on `queue` with an event, unless the capture has ended.
    pub(super) fn mark(&self, queue: &Queue) {
        self.state.lock().mark(queue);
    }

    /// The nodes that work captured next would follow.
    pub(super) fn ends(&self, target: &Target<'_>) -> Result<Vec<Node>> {
        Ok(self.ask_driver(&target.cu, target.raw())?.map(|(_, ends)| ends).unwrap_or_default())
    }

    /// The driver's number for the capture that `stream` is in, and the nodes that the stream ends in.
    fn ask_driver(&self, cu: &Driver, stream: CUstream) -> Result<Option<(u64, Vec<Node>)>> {
        let (status, id, first, count) = &mut Default::default();
        let no_graph = std::ptr::null_mut();
        // SAFETY: the pointers are null or to live values. The driver's array lasts until the next call
        // that adds to the capture, which only this thread may make.
        let ends = unsafe {
            call!(cu, cuStreamGetCaptureInfo_v2(stream, status, id, no_graph, first, count))?;
            if *status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE {
                return Ok(None);
            }
            if *count > 0 { std::slice::from_raw_parts(*first, *count) } else { &[] }
        };
        let ends = ends.iter().map(|raw| Node::new(self.graph, raw.expose_provenance()));
        Ok(Some((*id, ends.collect())))
    }
}

impl SessionState {
    /// Orders work on `queue` after conflicting work on the capture's other streams.
    fn order(
        &mut self,
        queue: &Queue,
        scratch: &Arc<Scratch>,
        resources: &mut Resources,
    ) -> Result<()> {
        self.track(scratch, resources);
        let view = self.stream(queue).view.clone();
        let uses = resources.accesses().map(|access| self.use_of(access));
        view.clock.lock().order(&|visit| uses.clone().try_for_each(visit), &|_| Ok(true)).map(drop)
    }

    /// An event in a capture costs a replay nothing. With one after each operation, a wait by another of the
    /// capture's streams adds only the edge that it needs.
    fn mark(&self, queue: &Queue) {
        if let Some(stream) = self.find(queue).filter(|_| self.streams.len() > 1) {
            report(stream.view.clock.lock().keep_marker().map(drop));
        }
    }

    /// For resources that the capture is about to keep.
    fn track(&mut self, scratch: &Arc<Scratch>, resources: &mut Resources) {
        for (buffer, kind) in &mut resources.buffers {
            // The capture's own hold on its scratch does not stop reuse.
            buffer.end_lease_from(scratch);
            let fresh = || HazardTracker::new(buffer.region().bytes(), None);
            self.hazards.entry(buffer.access(*kind).region_key()).or_insert_with(fresh);
        }
    }

    fn keep(&mut self, resources: Resources) {
        if !(resources.buffers.is_empty() && resources.objects.is_empty()) {
            self.resources.unattributed.push(Arc::new(resources));
        }
    }

    fn use_of(&self, access: Access<'_>) -> Use<'_> {
        Use { tracker: &self.hazards[&access.region_key()], range: access.range, kind: access.kind }
    }

    fn find(&self, queue: &Queue) -> Option<&CapturedStream> {
        self.streams.iter().find(|stream| std::ptr::eq(&*stream.queue, queue))
    }

    fn stream(&mut self, queue: &Queue) -> &mut CapturedStream {
        let found = self.streams.iter_mut().find(|stream| std::ptr::eq(&*stream.queue, queue));
        found.expect("a stream that points to a capture is part of it")
    }
}

/// Refuses to use, right now, memory that this thread's captures touch. The use would see none of the
/// captured work, though the program reads as if it did.
pub(crate) fn refuse_if_captured(name: &str, access: Access<'_>) -> Result<()> {
    if process::is_capturing() && is_captured_on_this_thread(access) {
        bail!(
            RefusedInCapture,
            "cannot {name} outside the capture that uses this buffer: end the capture first, \
             or join the stream to it by waiting on one of its events"
        );
    }
    Ok(())
}

fn is_captured_on_this_thread(access: Access<'_>) -> bool {
    // An arena is one region of many buffers.
    let has_used = |tracker: &HazardTracker| {
        let is_used = |range| Use { tracker, range, kind: AccessKind::Write }.has_conflicts();
        is_used(access.buffer.range()) || is_used(access.range)
    };
    let key = access.region_key();
    find_on_this_thread(|session| session.state.lock().hazards.get(&key).is_some_and(has_used))
        .is_some()
}

fn find_on_this_thread(is_wanted: impl Fn(&CaptureSession) -> bool) -> Option<Arc<CaptureSession>> {
    // The list is gone only while the thread exits.
    ON_THIS_THREAD.try_with(|all| all.borrow().iter().find(|one| is_wanted(one)).cloned()).ok()?
}

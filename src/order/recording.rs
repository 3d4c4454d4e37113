//! A capture under way: its streams, the order within it, and what its graph will own.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use super::turn::LOANS_ON_THIS_THREAD;
use super::{
    Access, Claim, Footprint, HazardTracker, KeptSet, KernelUse, Needs, Retained, StreamClock, Turn,
};
use crate::driver::lock;
use crate::driver::process::{self, ThreadTag};
use crate::error::error;
use crate::graph::GraphId;
use crate::memory::Region;
use crate::sys::{CUgraphNode, CUstream};
use crate::{Result, Stream};

thread_local! {
    static ON_THIS_THREAD: RefCell<Vec<Arc<CaptureSession>>> = const { RefCell::new(Vec::new()) };
}

/// Allocations that were made and dropped during a capture on one stream, by size.
pub(crate) type Scratch = Mutex<BTreeMap<usize, Vec<Arc<Region>>>>;

pub(crate) struct CaptureSession {
    pub graph: GraphId,
    thread: ThreadTag,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The stream that began the capture comes first.
    members: Vec<Member>,
    /// The order within the graph, by the allocation's address.
    trackers: HashMap<usize, HazardTracker>,
    /// How many accesses to each allocation `footprint` and `latest` hold.
    handles: HashMap<usize, usize>,
    footprint: Footprint,
    /// The latest operation's, which may yet turn out to be one node's.
    latest: Option<Needs>,
    kept: KeptSet,
    side_stream: Option<Stream>,
    /// By stream, the node that it ended in after work that made none or several.
    disclaimed: HashMap<usize, usize>,
}

struct Member {
    stream: Stream,
    /// Stands in for the stream's own, which captured work must not change.
    clock: Arc<StreamClock>,
    scratch: Arc<Scratch>,
}

impl CaptureSession {
    /// Starts the bookkeeping of a capture on this thread. [`finish`](Self::finish) must follow.
    pub fn start(graph: GraphId) -> Arc<Self> {
        let recording =
            Arc::new(Self { graph, thread: ThreadTag::current(), state: Mutex::default() });
        update_thread_list(|all| all.push(recording.clone()));
        recording
    }

    pub fn disclaim(&self, stream: CUstream, node: CUgraphNode) {
        lock(&self.state).disclaimed.insert(stream.addr(), node.addr());
    }

    pub fn is_disclaimed(&self, stream: CUstream, node: CUgraphNode) -> bool {
        lock(&self.state).disclaimed.get(&stream.addr()) == Some(&node.addr())
    }

    pub fn is_on_this_thread(&self) -> bool {
        self.thread == ThreadTag::current()
    }

    /// The stream that began the capture, unless the capture has ended.
    pub fn origin(&self) -> Option<CUstream> {
        lock(&self.state).members.first().map(|member| member.clock.raw())
    }

    pub fn add_loose(&self, needs: Needs) {
        lock(&self.state).footprint.loose.push(Arc::new(needs));
    }

    /// Whether this is under way on this thread, and `stream` is not part of it yet.
    pub fn is_open_to(&self, stream: &Stream) -> bool {
        self.is_on_this_thread() && {
            let members = &lock(&self.state).members;
            !members.is_empty() && members.iter().all(|member| member.stream != *stream)
        }
    }

    /// Adds `stream` to the capture, by the driver call that `join` makes.
    pub fn enlist(
        self: &Arc<Self>,
        stream: &Stream,
        join: impl FnOnce(&mut Turn<'_>) -> Result<()>,
    ) -> Result<()> {
        let clock = stream.clock();
        let cu = clock.context.enter_to_enqueue()?;
        let mut locked = clock.lock();
        if LOANS_ON_THIS_THREAD.get() == 0 {
            locked = locked.sleep_while(|state| state.loans > 0 && state.recording.is_none());
        }
        let obstacle = if stream.is_legacy() {
            Some("the legacy stream cannot be captured: create a stream")
        } else if locked.recording.is_some() || locked.is_captured_by_others()? {
            Some("the stream is being captured already")
        } else {
            (locked.loans > 0).then_some("a stream cannot enter a capture inside with_ptrs on it")
        };
        if let Some(obstacle) = obstacle {
            return Err(error!(RefusedInCapture, "{obstacle}"));
        }
        // Others will need this to wait for the stream's earlier work.
        locked.fence(clock.epoch())?;
        locked.recording = Some(self.clone());
        let mut turn = Turn::joining(clock, locked.sleep_while(|state| state.host_waits > 0), cu);
        lock(&self.state).members.push(Member {
            stream: stream.clone(),
            clock: StreamClock::new(&clock.context, clock.raw(), None),
            scratch: Arc::default(),
        });
        stream.green_context().into_iter().for_each(|green| self.keep(green));
        // Whatever the stream follows now was not captured on it.
        join(&mut turn).map(|()| turn.note_no_single_node()).inspect_err(|_| {
            turn.leave_recording();
            lock(&self.state).members.pop();
        })
    }

    /// The timeline that stands in for `member` within this capture.
    pub fn timeline_of(&self, member: &StreamClock) -> Arc<StreamClock> {
        lock(&self.state).member(member).clock.clone()
    }

    /// The number of handles to `allocation` that this capture holds.
    pub fn handles_to(&self, allocation: &Arc<Region>) -> usize {
        lock(&self.state).handles.get(&Arc::as_ptr(allocation).addr()).copied().unwrap_or(0)
    }

    pub fn scratch_of(&self, member: &StreamClock) -> Arc<Scratch> {
        lock(&self.state).member(member).scratch.clone()
    }

    /// A stream outside the capture, for what must happen now and not at replay.
    pub fn side_stream(&self, member: &Stream) -> Result<Stream> {
        let existing = lock(&self.state).side_stream.clone();
        let stream = existing.map_or_else(|| member.context().create_stream(), Ok)?;
        Ok(lock(&self.state).side_stream.insert(stream).clone())
    }

    pub fn keep(&self, object: Retained) {
        lock(&self.state).kept.add(object);
    }

    /// Notes an operation on `member`, and orders it after conflicting ones on the other members.
    #[inline(never)]
    pub(super) fn capture<'a>(
        &self,
        member: &StreamClock,
        accesses: impl Iterator<Item = Access<'a>> + Clone,
    ) -> Result<()> {
        let mut state = lock(&self.state);
        accesses.clone().for_each(|access| state.track(access));
        state.set_latest(Some(Needs::of(accesses.clone())));
        let claims = accesses.map(|access| state.claim(access));
        state.member(member).clock.order(claims, |_| Ok(true)).map(drop)
    }

    /// Counts what other code has captured on `member` as `access`. Any thread may call this, also
    /// while the stream is joining or leaving.
    pub(super) fn note_foreign_work(&self, member: &StreamClock, access: Access<'_>) {
        let mut state = lock(&self.state);
        let Some(stand_in) = state.find(member).map(|member| member.clock.clone()) else {
            return;
        };
        state.track(access);
        let mut replayed = access;
        replayed.extent.writes &= !access.allocation.is_read_only;
        state.footprint.loose.push(Arc::new(Needs::of([replayed])));
        let _epoch_stays = stand_in.lock();
        state.claim(access).stamp_unordered(&stand_in);
    }

    /// The latest operation became `node`.
    #[inline(never)]
    pub(super) fn assign_to_node(
        &self,
        node: CUgraphNode,
        kernel: Option<KernelUse>,
        is_complete: bool,
    ) {
        let mut state = lock(&self.state);
        if let Some(mut needs) = state.latest.take() {
            (needs.kernel, needs.is_complete) = (kernel, is_complete);
            state.footprint.nodes.insert(node.expose_provenance(), Arc::new(needs));
        }
    }

    /// Applies `action` to accesses that were captured on `member`, unless the capture has ended.
    pub(super) fn for_each_claim<'a>(
        &self,
        member: &StreamClock,
        accesses: impl Iterator<Item = Access<'a>>,
        action: fn(Claim<'_>, &Arc<StreamClock>),
    ) {
        let state = lock(&self.state);
        if !state.members.is_empty() {
            accesses.for_each(|access| action(state.claim(access), &state.member(member).clock));
        }
    }

    /// Makes the first stream wait for all the others, as the driver demands. The context is current.
    pub fn join_members(&self) -> Result<()> {
        let state = lock(&self.state);
        let Some((origin, others)) = state.members.split_first() else { return Ok(()) };
        others.iter().try_for_each(|Member { clock: other, .. }| {
            let mut origin = origin.clock.lock();
            origin.wait_for(&mut other.lock(), &other.mark())
        })
    }

    /// Frees the streams for ordinary work, once the driver's capture has ended.
    pub fn finish(&self) -> (Footprint, KeptSet) {
        update_thread_list(|all| all.retain(|other| !std::ptr::eq(&**other, self)));
        let mut state = std::mem::take(&mut *lock(&self.state));
        for member in &state.members {
            member.stream.clock().lock().recording = None;
        }
        state.set_latest(None);
        (state.footprint, state.kept)
    }
}

impl State {
    fn set_latest(&mut self, needs: Option<Needs>) {
        let earlier = std::mem::replace(&mut self.latest, needs);
        self.footprint
            .loose
            .extend(earlier.filter(|needs| needs.accesses().next().is_some()).map(Arc::new));
    }

    fn claim(&self, access: Access<'_>) -> Claim<'_> {
        Claim { tracker: &self.trackers[&access.key()], extent: access.extent }
    }

    /// For an access that the footprint is about to get.
    fn track(&mut self, access: Access<'_>) {
        *self.handles.entry(access.key()).or_default() += 1;
        let fresh = || HazardTracker::new(access.allocation.bytes(), None);
        self.trackers.entry(access.key()).or_insert_with(fresh);
    }

    fn find(&self, clock: &StreamClock) -> Option<&Member> {
        self.members.iter().find(|member| std::ptr::eq(&**member.stream.clock(), clock))
    }

    fn member(&self, clock: &StreamClock) -> &Member {
        self.find(clock).expect("a stream that points to a recording is a member of it")
    }
}

fn update_thread_list(change: impl FnOnce(&mut Vec<Arc<CaptureSession>>)) {
    // The list is gone only while the thread exits.
    _ = ON_THIS_THREAD.try_with(|all| {
        change(&mut all.borrow_mut());
        process::set_capturing(!all.borrow().is_empty());
    });
}

/// Refuses to use, right now, memory that this thread's captures touch: it would see none of the
/// captured work, though the program reads as if it did.
#[inline]
pub(crate) fn refuse_if_captured<'a>(
    work: &str,
    mut accesses: impl Iterator<Item = Access<'a>>,
) -> Result<()> {
    if process::is_capturing() && accesses.any(is_captured_on_this_thread) {
        return Err(error!(
            RefusedInCapture,
            "cannot {work} outside the capture that uses this buffer: end the capture first, \
             or join the stream to it by waiting on one of its events"
        ));
    }
    Ok(())
}

fn is_captured_on_this_thread(access: Access<'_>) -> bool {
    let touches = |r: &Arc<CaptureSession>| lock(&r.state).trackers.contains_key(&access.key());
    ON_THIS_THREAD.try_with(|all| all.borrow().iter().any(touches)).unwrap_or(false)
}

//! Launching an executable graph.

use std::sync::Arc;

use super::event::Verb;
use super::{Op, OpInfo, ReplaySummary, Target};
use crate::alloc::Access;
use crate::base::{Result, bail};
use crate::driver::{Current, Owned, Raw, RawContext, call};
use crate::sync::SyncPoint;
use crate::sys::{CUgraph, CUgraphExec, CUgraphExec_st, CUgraphInstantiate_flags};

const REMEDY: &str = "capture the work itself";

pub(crate) type OwnedExec = Owned<Raw<CUgraphExec_st>>;

/// If it `has_priorities`, its nodes' priorities count, and no longer that of the replay's stream.
///
/// # Safety
/// `graph` is live, and used by no other call. `cu` has its context.
pub(crate) unsafe fn instantiate(
    cu: &Current,
    context: &Arc<RawContext>,
    graph: CUgraph,
    has_priorities: bool,
) -> Result<OwnedExec> {
    let flag = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY.0;
    let flags = if has_priorities { flag.into() } else { 0 };
    // SAFETY: as the caller promises, and the call stores a new executable.
    unsafe {
        Owned::create(context, |raw| call!(cu, cuGraphInstantiateWithFlags(raw, graph, flags)))
    }
}

/// It enqueues nothing if another thread has made the summary stale. Refresh that, and submit again.
pub(crate) struct Replay<'a> {
    exec: CUgraphExec,
    summary: &'a mut ReplaySummary,
    launched: &'a mut Option<SyncPoint>,
}

impl<'a> Replay<'a> {
    pub const INFO: OpInfo = OpInfo::not_capturable("replay a graph", REMEDY);

    /// # Safety
    /// `exec` is live, of the stream's context and used by no other call. Its kernels are right for the data that
    /// they meet. What it uses is in `summary`, and is kept until the work that `launched` gets has finished.
    pub unsafe fn new(
        exec: CUgraphExec,
        summary: &'a mut ReplaySummary,
        launched: &'a mut Option<SyncPoint>,
    ) -> Self {
        Self { exec, summary, launched }
    }
}

impl Op for Replay<'_> {
    /// Each operation was checked as it went into the graph.
    const NEEDS_CHECKS: bool = false;

    fn info(&self) -> OpInfo {
        Self::INFO
    }

    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        self.summary.accesses_to_order()
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        let events = || self.summary.events.values();
        let (mut calls, mut is_captured) = (Vec::new(), false);
        for one in events() {
            let (call, last) =
                one.event.begin_call(if one.is_recorded { Verb::Record } else { Verb::Wait });
            is_captured |= one.is_awaited && last.is_in_live_capture();
            calls.push(call);
        }
        // The driver would pull the stream into that capture.
        if is_captured {
            bail!(
                RefusedInCapture,
                "cannot replay a graph that waits for an event which a capture has just recorded: \
                 end that capture first"
            );
        }

        if !self.summary.begin_launch(&target.stream) {
            return Ok(());
        }
        // SAFETY: as `new`'s caller promised.
        unsafe { call!(target.cu, cuGraphLaunch(self.exec, target.raw())) }?;
        *self.launched = Some(target.stream.clock.sync_point());
        for recorded in events().filter(|one| one.is_recorded) {
            let mut last = recorded.event.last.lock();
            (last.point, last.capture) = (None, None);
            last.count += 1;
        }
        let has_waited = events().any(|one| one.is_awaited);
        drop(calls);
        self.summary.end_launch(&target.stream);
        if has_waited { target.notice_foreign_capture() } else { Ok(()) }
    }
}

/// Sends an executable to the device ahead of its first launch.
pub(crate) struct Preload(CUgraphExec);

impl Preload {
    /// # Safety
    /// `exec` is live, of the stream's context and used by no other call.
    pub unsafe fn new(exec: CUgraphExec) -> Self {
        Self(exec)
    }
}

impl Op for Preload {
    fn info(&self) -> OpInfo {
        OpInfo::not_capturable("preload a graph", REMEDY)
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        // SAFETY: as `new`'s caller promised.
        unsafe { call!(target.cu, cuGraphUpload(self.0, target.raw())) }
    }
}

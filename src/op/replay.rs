//! Launching an executable graph.

use super::event::Verb;
use super::{Op, OpInfo, ReplaySummary, Target};
use crate::alloc::Access;
use crate::base::{Result, bail};
use crate::driver::call;
use crate::sync::SyncPoint;
use crate::sys::CUgraphExec;

const REMEDY: &str = "capture the work itself";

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

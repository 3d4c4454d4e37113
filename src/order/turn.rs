//! The one way in which work gets onto a stream.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::Arc;

use super::clock::LockedClock;
use super::tracker::Obstacle;
use super::{
    Access, Capturable, CaptureSession, Claim, HazardTracker, KernelUse, Retained, StreamClock,
    SyncPoint, Work, refuse_if_captured,
};
use crate::Result;
use crate::context::Current;
use crate::driver::{call, process};
use crate::error::error;
use crate::sys::{CUgraphNode, CUstream, CUstreamCaptureStatus, Driver};

thread_local! {
    pub(super) static LOANS_ON_THIS_THREAD: Cell<usize> = const { Cell::new(0) };
}

/// The right to queue work on a stream, in its context, after every conflicting use.
pub(crate) struct Turn<'a> {
    clock: &'a Arc<StreamClock>,
    locked: LockedClock<'a>,
    cu: Current,
    /// Not into a capture, whether ours or another library's.
    runs_now: bool,
}

impl StreamClock {
    /// Takes a turn. The caller keeps the stream live.
    #[inline(always)]
    pub fn turn<'a, 'b>(
        self: &'a Arc<Self>,
        work: Work,
        accesses: impl IntoIterator<Item = Access<'b>, IntoIter: Clone>,
    ) -> Result<Turn<'a>> {
        let cu = self.context.enter_to_enqueue()?;
        let accesses = accesses.into_iter().filter(Access::has_bytes);
        accesses.clone().try_for_each(Access::check_allowed)?;
        let (locked, runs_now) = self.order(accesses.clone().map(Access::claim), |locked| {
            if let Some(recording) = &locked.recording {
                work.check_captured_by(recording)?;
                recording.capture(self, accesses.clone())?;
                Ok(false)
            } else if locked.is_captured_by_others()? {
                work.check_captured_by_others(accesses.clone())?;
                Ok(false)
            } else {
                refuse_if_captured(work.0, accesses.clone())?;
                Ok(true)
            }
        })?;
        Ok(Turn { clock: self, locked, cu, runs_now })
    }

    /// What an operation does that has nothing to do.
    #[cold]
    pub fn skip(self: &Arc<Self>) -> Result<()> {
        if process::is_capturing()
            && let Ok(turn) = self.turn(Work("do nothing", Capturable::ByThisCrate), [])
        {
            turn.note_no_single_node();
        }
        Ok(())
    }

    /// As [`skip`](Self::skip), if other code's work has left the stream's capture ending in `ends`.
    #[cold]
    pub fn note_if_no_node_since(self: &Arc<Self>, ends: Vec<CUgraphNode>) {
        if let Ok(turn) = self.turn(Work("do nothing", Capturable::ByThisCrate), [])
            && turn.ends_if_captured() == Some(ends)
        {
            turn.note_no_single_node();
        }
    }

    /// Runs `free` as in a turn, unless the stream is gone or captured.
    #[inline(always)]
    pub fn turn_to_free<R>(
        self: &Arc<Self>,
        claim: Claim<'_>,
        free: impl FnOnce(&Driver, CUstream) -> R,
    ) -> Result<Option<R>> {
        let mut cu = self.context.enter_to_enqueue()?;
        cu.relax()?;
        let takes_frees = |locked: &LockedClock<'_>| {
            Ok(!(locked.refuses_frees || locked.is_frozen() || locked.is_captured_by_others()?))
        };
        let (mut locked, runs_now) = self.order(std::iter::once(claim), takes_frees)?;
        if !runs_now {
            return Ok(None);
        }
        locked.last_free = self.epoch();
        Ok(Some(free(self.context.driver, self.raw())))
    }

    /// Locks the stream and, if `runs_now` says so, orders it after what `claims` conflict with.
    #[inline(always)]
    pub(super) fn order<'a, 'b>(
        self: &'a Arc<Self>,
        claims: impl Iterator<Item = Claim<'b>> + Clone,
        runs_now: impl Fn(&LockedClock<'_>) -> Result<bool>,
    ) -> Result<(LockedClock<'a>, bool)> {
        let (own, mut all) = (self.lock(), claims.clone());
        let (ordered, epoch) = (runs_now(&own)?, self.epoch());
        if !ordered || all.all(|claim| claim.is_stamped(&own, epoch)) {
            return Ok((own, ordered));
        }
        self.settle(own, claims, runs_now)
    }

    /// The rest of [`order`](Self::order), kept apart so that the usual case stays small.
    #[inline(never)]
    fn settle<'a, 'b>(
        self: &'a Arc<Self>,
        mut own: LockedClock<'a>,
        claims: impl Iterator<Item = Claim<'b>> + Clone,
        runs_now: impl Fn(&LockedClock<'_>) -> Result<bool>,
    ) -> Result<(LockedClock<'a>, bool)> {
        // The streams to wait for stay locked meanwhile, or a busy one could outrun this forever.
        let (mut needed, mut others) = (Vec::new(), Vec::new());
        loop {
            let epoch = self.epoch();
            let settle = |claim: Claim<'b>| match claim.is_stamped(&own, epoch) {
                true => None,
                false => claim.settle(self, &mut own, &mut others).transpose(),
            };
            let Some(obstacle) = claims.clone().find_map(settle).transpose()? else {
                return Ok((own, true));
            };
            // The stamps of this attempt only cause waits that were due anyway.
            drop((own, others));
            match obstacle {
                Obstacle::Loan(claim) => claim.wait_for_loans(),
                Obstacle::Stream(other) => {
                    needed.push(other);
                    needed.sort_unstable_by_key(Arc::as_ptr);
                }
            }
            (own, others) = self.lock_with(&needed);
            if !runs_now(&own)? {
                return Ok((own, false));
            }
        }
    }

    /// Counts the work that other code has queued or captured here so far as `access`.
    pub fn note_foreign_work(self: &Arc<Self>, access: Access<'_>) {
        if access.has_bytes() {
            let locked = self.lock();
            access.claim().stamp_unordered(self);
            locked.recording.iter().for_each(|recording| recording.note_foreign_work(self, access));
        }
    }

    /// Makes later work follow `marks`, and stamps nothing. The caller keeps the stream live.
    pub fn follow(&self, marks: &[SyncPoint]) -> Result<()> {
        let _current = self.context.enter_to_enqueue()?;
        marks.iter().filter(|mark| !mark.is_on(self)).try_for_each(|mark| {
            let (mut own, mut other) = self.lock_with(std::slice::from_ref(&mark.clock));
            if own.is_frozen() {
                return Err(error!(RefusedInCapture, "a capture of the stream began meanwhile"));
            }
            if own.follows(mark) { Ok(()) } else { own.wait_for(&mut other[0], mark) }
        })
    }

    /// Locks `self` and the sorted `others`, all in the order of their addresses.
    fn lock_with<'a, 'b>(
        &'a self,
        others: &'b [Arc<Self>],
    ) -> (LockedClock<'a>, Vec<LockedClock<'b>>) {
        let (before, after) = others.split_at(others.partition_point(|t| Arc::as_ptr(t) < self));
        let mut held: Vec<_> = before.iter().map(|other| other.lock()).collect();
        let own = self.lock();
        held.extend(after.iter().map(|other| other.lock()));
        (own, held)
    }
}

impl<'a> Turn<'a> {
    pub(super) fn joining(
        clock: &'a Arc<StreamClock>,
        locked: LockedClock<'a>,
        cu: Current,
    ) -> Self {
        Self { clock, locked, cu, runs_now: false }
    }

    #[inline]
    pub fn stream(&self) -> CUstream {
        self.clock.raw()
    }

    #[inline]
    pub fn clock(&self) -> &'a Arc<StreamClock> {
        self.clock
    }

    /// Whether this work goes into no capture.
    pub fn runs_now(&self) -> bool {
        self.runs_now
    }

    /// Stamps a read of something that nothing writes while it can be used.
    #[inline]
    pub fn note_read(&mut self, tracker: &HazardTracker) -> Result<()> {
        let claim = tracker.whole(false);
        if self.runs_now && !claim.is_stamped(&self.locked, self.clock.epoch()) {
            claim.settle(self.clock, &mut self.locked, &mut [])?;
        }
        Ok(())
    }

    /// Call after waiting on an event that other code may have recorded in a capture, which the
    /// stream has then joined.
    pub fn notice_foreign_capture(&self) -> Result<()> {
        if self.runs_now && capture_info(self, self.stream())?.is_some() {
            self.clock.expose();
        }
        Ok(())
    }

    /// Whether the driver has this stream in the same capture as `other`.
    pub fn is_captured_with(&self, other: CUstream) -> Result<bool> {
        let [own, other] = [capture_info(self, self.stream())?, capture_info(self, other)?];
        Ok(own.zip(other).is_some_and(|(own, other)| own.0 == other.0))
    }

    /// Records an event now, so that waits for the work so far do not cover what is queued next.
    pub fn leave_fence(&mut self) -> Result<()> {
        if self.runs_now { self.locked.leave_early_fence() } else { Ok(()) }
    }

    /// The capture that this work goes into.
    #[inline]
    pub fn recording(&self) -> Option<&Arc<CaptureSession>> {
        self.locked.recording.as_ref()
    }

    /// Gives the capture, if there is one, something that its graph must own.
    #[inline]
    pub fn keep_if_captured(&self, object: impl FnOnce() -> Retained) {
        if let Some(recording) = self.recording() {
            recording.keep(object());
        }
    }

    /// Says that the turn's work was one call. If that was captured, its accesses become its node's.
    #[inline(always)]
    pub fn note_single_node(&self, kernel: impl FnOnce() -> Option<KernelUse>) {
        if let Some(recording) = self.recording() {
            self.assign_to_node(recording, kernel());
        }
    }

    #[inline(never)]
    fn assign_to_node(&self, recording: &CaptureSession, kernel: Option<KernelUse>) {
        // Without a node, the graph still owns them.
        if let Ok([node]) = self.frontier().as_deref() {
            recording.assign_to_node(*node, kernel, LOANS_ON_THIS_THREAD.get() == 0);
        }
    }

    /// In a capture, the nodes that the stream ends in. Give them to [`StreamClock::note_if_no_node_since`].
    pub fn ends_if_captured(&self) -> Option<Vec<CUgraphNode>> {
        self.recording().and_then(|_| self.frontier().ok())
    }

    /// Says that the turn's work was no call or several, so that no node can stand for it.
    pub fn note_no_single_node(&self) {
        if let Some(recording) = self.recording()
            && let Ok([node]) = self.frontier().as_deref()
        {
            recording.disclaim(self.stream(), *node);
        }
    }

    /// The nodes that work captured next would follow.
    pub fn frontier(&self) -> Result<Vec<CUgraphNode>> {
        Ok(capture_info(self, self.stream())?.map(|(_, nodes)| nodes).unwrap_or_default())
    }

    /// For a call that the driver counts as unsafe for other streams' captures.
    #[inline]
    pub fn relax(&mut self) -> Result<()> {
        self.cu.relax()
    }

    /// This turn's work, and all before it.
    pub fn mark(&self) -> SyncPoint {
        self.clock.mark()
    }

    /// Gives `action` the timeline that orders this work: the stream's, or its stand-in in a capture.
    pub fn with_clock<R>(
        &mut self,
        action: impl FnOnce(&Arc<StreamClock>, &mut LockedClock<'_>) -> R,
    ) -> R {
        match self.recording().map(|recording| recording.timeline_of(self.clock)) {
            Some(stand_in) => action(&stand_in, &mut stand_in.lock()),
            None => action(self.clock, &mut self.locked),
        }
    }

    pub(super) fn leave_recording(&mut self) {
        self.locked.recording = None;
    }

    /// Runs `work` in the context but without the lock, for work on `accesses` that takes several
    /// calls or user code to queue. They are the accesses that the turn was taken for.
    ///
    /// Meanwhile other threads' conflicting uses wait, and so does a capture of the stream.
    pub fn lend<'b, R>(
        mut self,
        accesses: impl IntoIterator<Item = Access<'b>, IntoIter: Clone>,
        work: impl FnOnce() -> R,
    ) -> R {
        struct AtEnd<F: FnMut()>(F);

        impl<F: FnMut()> Drop for AtEnd<F> {
            fn drop(&mut self) {
                if !process::is_forked() {
                    self.0();
                }
            }
        }

        let (clock, runs_now, recording) = (self.clock, self.runs_now, self.recording().cloned());
        let accesses = accesses.into_iter().filter(Access::has_bytes);
        let for_each_claim = |action: fn(Claim<'_>, &Arc<StreamClock>)| match &recording {
            Some(recording) => recording.for_each_claim(clock, accesses.clone(), action),
            None if runs_now => accesses.clone().for_each(|access| action(access.claim(), clock)),
            None => {}
        };
        for_each_claim(|claim, clock| claim.begin_loan(clock));
        self.locked.loans += 1;
        LOANS_ON_THIS_THREAD.set(LOANS_ON_THIS_THREAD.get() + 1);
        let Self { locked, cu: _current, .. } = self;
        drop(locked);
        let _even_after_a_panic = AtEnd(|| {
            let mut locked = clock.lock();
            for_each_claim(|claim, clock| claim.end_loan(clock));
            LOANS_ON_THIS_THREAD.set(LOANS_ON_THIS_THREAD.get() - 1);
            locked.loans -= 1;
            locked.wake_sleepers();
        });
        work()
    }
}

impl Deref for Turn<'_> {
    type Target = Driver;

    #[inline]
    fn deref(&self) -> &Driver {
        &self.cu
    }
}

/// The driver's number for the capture that `stream` is in, and the nodes that its next work would follow.
fn capture_info(turn: &Turn<'_>, stream: CUstream) -> Result<Option<(u64, Vec<CUgraphNode>)>> {
    let (mut status, mut id, mut first, mut count) = Default::default();
    let no_graph = std::ptr::null_mut();
    // SAFETY: the pointers are null or to live values. The driver's array lasts until the next call
    // that adds to the capture, which only this thread may make.
    unsafe {
        call!(
            turn,
            cuStreamGetCaptureInfo_v2(
                stream,
                &mut status,
                &mut id,
                no_graph,
                &mut first,
                &mut count
            )
        )?;
        let is_active = status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
        let nodes = || if count > 0 { std::slice::from_raw_parts(first, count) } else { &[] };
        Ok(is_active.then(|| (id, nodes().to_vec())))
    }
}

//! An operation that stays open while its work is enqueued, by several calls or by user code.
//!
//! The stream is unlocked meanwhile. Other threads' conflicting uses wait, and so does a capture of the stream.

use std::cell::Cell;
use std::sync::Arc;

use super::capture::CaptureSession;
use super::step::make_way_for_other_code;
use super::submit::{accesses, uses};
use super::{CallSite, Queue};
use crate::base::{Node, Result};
use crate::driver::{Current, process};
use crate::op::{Mode, Op, Resources, Target};
use crate::sync::{LockedClock, Use};
use crate::sys::CU_STREAM_LEGACY;

thread_local! {
    /// The submissions that this thread has open.
    pub(super) static OPEN_SUBMISSIONS: Cell<usize> = const { Cell::new(0) };
}

/// What [`Queue::close`] needs to know of how an operation was opened.
pub(crate) struct OpenSubmission {
    mode: Mode,
    /// The capture, and its ends before the work.
    capture: Option<(Arc<CaptureSession>, Vec<Node>)>,
}

impl Queue {
    /// Orders the stream for `op`'s accesses, and runs `work` with the context current. A step may capture work
    /// that has a `site`.
    pub fn submit_while<R>(
        &self,
        op: impl Op,
        site: Option<CallSite>,
        work: impl FnOnce() -> R,
    ) -> Result<R> {
        self.submit_while_telling(op, site, work).map(|(output, _)| output)
    }

    /// Also tells whether a step was still capturing when `work` returned.
    #[inline]
    pub(super) fn submit_while_telling<R>(
        &self,
        op: impl Op,
        site: Option<CallSite>,
        work: impl FnOnce() -> R,
    ) -> Result<(R, bool)> {
        struct AtEnd<F: FnMut()>(F);

        impl<F: FnMut()> Drop for AtEnd<F> {
            fn drop(&mut self) {
                self.0();
            }
        }

        let (submission, _current) = self.open(&op, site)?;
        let mut was_captured = false;
        let even_after_a_panic = AtEnd(|| was_captured = self.close(&submission, &op));
        let output = work();
        drop(even_after_a_panic);
        self.skip_if_nothing_was_captured(&submission).map(|()| (output, was_captured))
    }

    /// This thread must call [`close`](Self::close) with the same accesses.
    #[inline]
    pub fn open(&self, op: &impl Op, site: Option<CallSite>) -> Result<(OpenSubmission, Current)> {
        let mut target = self.prepare(op)?;
        let mut submission = OpenSubmission { mode: target.mode, capture: None };
        if let Some(session) = (target.mode == Mode::Captured).then(|| self.session()).flatten() {
            session.order_and_keep(self, Resources::of(op))?;
            let ends = session.ends(&target)?;
            submission.capture = Some((session, ends));
        }
        if self.clock.is_in_step() {
            let is_exported = accesses(op).any(|access| access.conflicts_with_an_export());
            let is_open = !is_exported && self.is_open_to_listing(target.mode, &target.stream, 0);
            let site = site.filter(|_| is_open && !self.would_shut_out_the_legacy_stream());
            make_way_for_other_code(site, &mut target.stream);
        }
        self.for_each_use(&submission, op, &target.stream, |one, stream| one.lock_range(stream));
        target.stream.range_locks += 1;
        OPEN_SUBMISSIONS.set(OPEN_SUBMISSIONS.get() + 1);
        let Target { cu, .. } = target;
        Ok((submission, cu))
    }

    /// Counts all that has been enqueued on the stream as the operation's work, and tells whether that ended a brief
    /// capture. The context is current.
    #[inline]
    pub fn close(&self, submission: &OpenSubmission, op: &impl Op) -> bool {
        if process::is_forked() {
            return false;
        }
        let (mut stream, was_captured) = self.clock.lock_after_other_code();
        self.for_each_use(submission, op, &stream, |one, stream| one.unlock_range(stream));
        OPEN_SUBMISSIONS.set(OPEN_SUBMISSIONS.get() - 1);
        stream.range_locks -= 1;
        stream.wake_sleepers();
        stream.note_work();
        if submission.mode == Mode::Direct {
            stream.end_work(uses(op));
        }
        submission.capture.iter().for_each(|(session, _)| session.mark(self));
        was_captured
    }

    /// Call after `close`, so that no earlier node is taken for the operation's.
    #[inline]
    pub fn skip_if_nothing_was_captured(&self, submission: &OpenSubmission) -> Result<()> {
        match &submission.capture {
            Some((_, before)) if self.captured_ends().is_ok_and(|(_, ends)| ends == *before) => {
                self.skip()
            }
            _ => Ok(()),
        }
    }

    /// Whether a brief capture of this stream could make another thread's work on the legacy stream fail.
    fn would_shut_out_the_legacy_stream(&self) -> bool {
        self.may_be_blocking && self.context.has_stream(CU_STREAM_LEGACY)
    }

    fn for_each_use(
        &self,
        submission: &OpenSubmission,
        op: &impl Op,
        stream: &LockedClock<'_>,
        action: fn(Use<'_>, &LockedClock<'_>),
    ) {
        match &submission.capture {
            Some((session, _)) => session.for_each_use(self, accesses(op), action),
            None if submission.mode == Mode::Direct => uses(op).for_each(|one| action(one, stream)),
            None => {}
        }
    }
}

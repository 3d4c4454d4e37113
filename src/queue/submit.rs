//! Submitting an operation: checking it, ordering it, and enqueueing or capturing it.

use super::step::Candidate;
use super::{Queue, refuse_if_captured};
use crate::alloc::Access;
use crate::base::{Result, Retained, error};
use crate::driver::{Current, Holds, process};
use crate::op::{CaptureSupport, Declare, Extents, Mode, Nodes, Op, OpInfo, Resources, Target};
use crate::sync::{Cut, LockedClock, Status, SyncPoint, Use, Visit, Watcher};

#[inline(always)]
pub(super) fn accesses(op: &impl Op) -> impl Iterator<Item = Access<'_>> + Clone {
    op.accesses().filter(Access::has_bytes)
}

#[inline(always)]
pub(super) fn uses(op: &impl Op) -> impl Iterator<Item = Use<'_>> + Clone {
    accesses(op).map(Access::as_use)
}

#[cold]
fn extents(op: &impl Op) -> Extents {
    Extents::of(op.accesses())
}

/// What ordering needs of an operation. It hides the operation's type, so that the slow path is compiled once.
struct Needs<'a, 'b> {
    info: OpInfo,
    accesses: Visit<'a, Access<'b>>,
    /// False only for a future, which enqueues nothing that an earlier future must not cover.
    is_work: bool,
}

impl<'a, 'b> Needs<'a, 'b> {
    fn of(op: &impl Op, accesses: Visit<'a, Access<'b>>) -> Self {
        Self { info: op.info(), accesses, is_work: true }
    }
}

impl Queue {
    #[inline(always)]
    pub fn submit<O: Op>(&self, mut op: O) -> Result<()> {
        if op.is_empty() {
            return self.skip();
        }
        let cu = self.admit(&op)?;
        let listable = self.clock.is_in_step().then(|| op.as_listable()).flatten();
        let _pause = listable.and_then(|listable| self.prepare_to_list(listable));
        let mut target =
            Target { stream: self.clock.lock(), cu, mode: Mode::Direct, capture: None };
        let is_ready = !process::is_capturing() && target.stream.is_ready();
        if !(is_ready && uses(&op).all(|one| one.note_at_once(&mut target.stream))) {
            target = self.order(
                &Needs::of(&op, &|visit| accesses(&op).try_for_each(visit)),
                target.stream,
                target.cu,
            )?;
            if target.mode == Mode::Captured {
                let (nodes, resources) = (op.info().nodes, Resources::of(&op));
                let _told = extents(&op).tell();
                return self.capture_op(nodes, resources, target, &mut |target| op.enqueue(target));
            }
        }
        if !(self.clock.is_in_step() && self.offer_to_step(&op, &mut target)?) {
            target.stream.note_work();
            let _told = target.cu.checker().and_then(|_| extents(&op).tell());
            op.enqueue(&mut target)?;
        }
        if O::IS_WORK {
            target.stream.end_work(uses(&op));
        }
        Ok(())
    }

    /// Tells whether the step has listed `op`. If not, `op` can be enqueued.
    #[inline(never)]
    fn offer_to_step<O: Op>(&self, op: &O, target: &mut Target<'_>) -> Result<bool> {
        let Some(cut) = O::CUT else { return Ok(false) };
        let conflicts_with_an_export = accesses(op).any(Access::conflicts_with_an_export);
        let extents = target.cu.checker().map_or_else(Extents::default, |_| extents(op));
        let listable = op.as_listable();
        self.list(
            Candidate { listable, conflicts_with_an_export, extents, is_work: O::IS_WORK, cut },
            target,
        )
    }

    /// All that `submit` does before it enqueues or captures.
    pub(super) fn prepare(&self, op: &impl Op) -> Result<Target<'_>> {
        let cu = self.admit(op)?;
        self.order(&Needs::of(op, &|visit| accesses(op).try_for_each(visit)), self.clock.lock(), cu)
    }

    /// Checks `op`, and makes the context current.
    #[inline(always)]
    fn admit<O: Op>(&self, op: &O) -> Result<Current> {
        if O::NEEDS_CHECKS {
            op.check(&self.clock.context)?;
            accesses(op).try_for_each(Access::check_allowed)?;
        }
        self.clock.context.enter_to_enqueue()
    }

    /// Unless the work is captured, makes the stream follow all that the operation conflicts with.
    #[inline(never)]
    fn order<'a>(
        &self,
        op: &Needs<'_, '_>,
        stream: LockedClock<'a>,
        cu: Current,
    ) -> Result<Target<'a>> {
        let is_direct = |stream: &mut LockedClock<'_>| {
            if stream.status == Status::Capturing || stream.is_captured_by_others()? {
                return Ok(false);
            }
            if process::is_capturing() {
                (op.accesses)(&mut |access| refuse_if_captured(op.info.name, access))?;
            }
            if op.is_work {
                stream.mark_for_futures()?;
            }
            Ok(true)
        };
        let (stream, is_direct) = stream
            .order(&|visit| (op.accesses)(&mut |access| visit(access.as_use())), &is_direct)?;
        let mode = if is_direct { Mode::Direct } else { self.check_capturable(op, &stream)? };
        Ok(Target { stream, cu, mode, capture: None })
    }

    #[cold]
    fn check_capturable(&self, op: &Needs<'_, '_>, stream: &LockedClock<'_>) -> Result<Mode> {
        let OpInfo { name, capture, .. } = op.info;
        (op.accesses)(&mut Access::check_mapped)?;
        if self.clock.is_legacy() {
            Err(error!(
                RefusedInCapture,
                "cannot {name} on the legacy stream while a blocking stream is being captured"
            ))
        } else if stream.status != Status::Capturing {
            let mut is_on_host = false;
            (op.accesses)(&mut |access| {
                is_on_host |= access.region().is_on_host();
                Ok(())
            })?;
            // No host guard could hold off the replays of a graph that is not ours.
            if capture == CaptureSupport::AnyCapture && !is_on_host {
                return Ok(Mode::ForeignCapture);
            }
            Err(error!(
                RefusedInCapture,
                "cannot {name} while other code is capturing the stream: only launches, copies and fills \
                 on device memory can be part of its graph"
            ))
        } else if self.capture_on_this_thread().is_none() {
            Err(error!(RefusedInCapture, "cannot {name}: another thread is capturing the stream"))
        } else if let CaptureSupport::Refused(remedy) = capture {
            Err(error!(RefusedInCapture, "cannot {name} during a capture: {remedy}"))
        } else {
            Ok(Mode::Captured)
        }
    }

    #[inline(never)]
    fn capture_op(
        &self,
        nodes: Nodes,
        resources: Resources,
        target: Target<'_>,
        enqueue: &mut dyn FnMut(&mut Target<'_>) -> Result<()>,
    ) -> Result<()> {
        let session = self.session().expect("a stream that is being captured has a session");
        session.add(self, nodes, resources, target, enqueue)
    }

    /// Called in place of an empty operation, so that no earlier node is taken for it.
    #[cold]
    pub fn skip(&self) -> Result<()> {
        if self.capture_on_this_thread().is_some() {
            let info = OpInfo::new("do nothing", CaptureSupport::OwnCapture, Nodes::Several);
            _ = self.submit(Declare::new(info, []));
        }
        Ok(())
    }

    /// Makes later work follow `points`, if an operation with `info` may come next. A capture can't wait on
    /// work outside it, so there the host waits.
    pub fn follow(&self, info: OpInfo, points: &[SyncPoint]) -> Result<()> {
        let mode = self.prepare(&Declare::new(info, []))?.mode;
        match mode {
            Mode::Direct => self.clock.follow(points),
            Mode::Captured | Mode::ForeignCapture => points.iter().try_for_each(SyncPoint::wait),
        }
    }

    /// Call before submitting an operation with `info` that waits for a value and has accesses too. Its own uses must
    /// come after the marker, so the operation can't record that itself.
    pub fn mark_before_wait_value(&self, info: OpInfo) -> Result<()> {
        let mut target = self.prepare(&Declare::new(info, []))?;
        if target.mode == Mode::Direct { target.stream.begin_wait_value() } else { Ok(()) }
    }

    /// Starts to watch all work enqueued so far.
    pub fn watch(&self) -> Result<Watcher> {
        let info = OpInfo::not_capturable("await a stream", "its work runs at replay");
        let cu = self.clock.context.enter_to_enqueue()?;
        let Some(stream) = self.clock.lock_unless_blocked() else {
            // The driver has blocked another thread's work here, which the future covers too.
            let all = self.clock.sync_point();
            return all.marker_unless_blocked().map(|marker| Watcher::new(all, marker));
        };
        let needs = Needs { info, accesses: &|_| Ok(()), is_work: false };
        let mut target = self.order(&needs, stream, cu)?;
        let marker = target.stream.marker_for_future()?;
        Ok(Watcher::new(self.clock.sync_point(), marker))
    }

    /// Drops `value` after the work enqueued so far or, in a capture, with the graph.
    pub fn keep_alive(&self, value: Retained, holds: Holds) -> Result<()> {
        if let Some(session) = self.capture_on_this_thread() {
            return session.order_and_keep(self, Resources::keeping(vec![value]));
        }
        if process::may_call_driver() {
            self.clock.flush(Cut::Synchronization);
        }
        let info = OpInfo::new("keep a value alive", CaptureSupport::OwnCapture, Nodes::None);
        let allowed = self.submit(Declare::new(info, []));
        // Even after a failure, enqueued work may need the value.
        self.context.raw.drop_after(vec![self.clock.sync_point()], value, holds);
        allowed.map(|()| self.context.raw.collect_deferred())
    }

    /// Counts the work that other code has enqueued or captured here so far as `access`. Any thread may call this.
    pub fn note_foreign_work(&self, access: Access<'_>) {
        if access.has_bytes() {
            access.as_use().note_unordered(&self.clock.sync_point());
            if let Some(session) = self.session() {
                session.note_foreign_work(self, access);
            }
        }
    }
}

//! Recording an event and waiting on one, on a stream or as a node.

mod state;

use std::sync::Arc;

pub(crate) use self::state::EventState;
use self::state::RECORD_AT_REPLAY;
pub(super) use self::state::Verb;
use super::{
    CaptureSupport, Mode, NodeOp, NodeParams, Nodes, Op, OpInfo, OwnedOp, Resources, Target,
};
use crate::base::{Result, bail};
use crate::driver::{RawContext, call};
use crate::sync::{Cut, SyncPoint};
use crate::sys::CUevent_record_flags;

/// An event that a graph records or waits for.
pub(super) struct EventUse {
    pub event: Arc<EventState>,
    pub is_recorded: bool,
}

/// In a capture, this only orders the graph's nodes.
pub(crate) struct Record<'a>(pub &'a Arc<EventState>);

impl Op for Record<'_> {
    const CUT: Option<Cut> = Some(Cut::Synchronization);
    const IS_WORK: bool = false;

    fn info(&self) -> OpInfo {
        OpInfo::new("record an event", CaptureSupport::OwnCapture, Nodes::None)
    }

    fn check(&self, context: &RawContext) -> Result<()> {
        self.0.raw.context().check_same(context, "the event")
    }

    fn add_resources(&self, resources: &mut Resources) {
        resources.objects.push(self.0.clone());
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        let verb = if target.mode == Mode::Captured { Verb::RecordInCapture } else { Verb::Record };
        let (_call, mut last) = self.0.begin_call(verb);
        if target.mode == Mode::Captured && last.host_waits > 0 {
            bail!(Busy, "cannot capture an event that another thread is waiting for");
        }
        last.stop_watching()?;
        // During the call and after a failure, nothing is known about the event, and it may be in either capture.
        let capture = target.capture.map(|capture| capture.is_live.clone());
        let before = last.capture.clone();
        (last.point, last.capture) = (None, capture.clone().or(before.clone()));
        last.count += 1;
        let count = (last.records == 1).then_some(last.count);
        drop(last);
        let point = target.with_clock(|stream| SyncPoint {
            clock: stream.clock.clone(),
            epoch: stream.end_epoch(),
        });
        // SAFETY: both handles are live and of one context.
        unsafe { call!(target.cu, cuEventRecord(self.0.raw.raw(), target.raw())) }
            .inspect_err(|_| self.0.last.lock().capture = before)?;
        let mut last = self.0.last.lock();
        // Of two records that overlap, either may have been the last.
        (last.point, last.capture) = ((count == Some(last.count)).then_some(point), capture);
        Ok(())
    }
}

pub(crate) struct Wait<'a>(pub &'a EventState);

impl Op for Wait<'_> {
    const CUT: Option<Cut> = Some(Cut::Synchronization);

    fn info(&self) -> OpInfo {
        OpInfo::new("wait on an event", CaptureSupport::OwnCapture, Nodes::None)
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        let event = self.0;
        let (_call, last) = event.begin_call(Verb::Wait);
        let captures = last.capture.as_ref().zip(target.capture);
        if !captures.is_some_and(|(own, streams)| Arc::ptr_eq(own, &streams.is_live)) {
            if event.is_captured(&last) {
                bail!(
                    RefusedInCapture,
                    "cannot wait on this event: it was last recorded in a capture that the stream cannot \
                     join; {RECORD_AT_REPLAY}"
                );
            }
            // An event that was never recorded orders nothing.
            if target.mode == Mode::Captured && (last.count > 0 || event.is_raw_handle_shared()) {
                bail!(
                    RefusedInCapture,
                    "cannot wait on this event: it was recorded outside this capture, so wait before capturing"
                );
            }
        }
        let (point, count) = (event.trusted_point(&last).cloned(), last.count);
        drop(last);
        // SAFETY: both handles are live.
        unsafe { call!(target.cu, cuStreamWaitEvent(target.raw(), event.raw.raw(), 0)) }
            .map_err(|error| event.last.lock().explain(error, "wait on"))?;
        // Another thread, or other code that got the handle meanwhile, may have recorded the event before that call.
        if let Some(point) =
            point.filter(|_| event.last.lock().count == count && !event.is_raw_handle_shared())
        {
            target.with_clock(|stream| stream.note_wait(&point));
        }
        if event.is_raw_handle_shared() { target.notice_foreign_capture() } else { Ok(()) }
    }
}

/// A record that each replay makes. Outside a capture it is an ordinary one.
pub(crate) struct RecordNode<'a>(pub &'a Arc<EventState>);

impl Op for RecordNode<'_> {
    const CUT: Option<Cut> = Some(Cut::Synchronization);

    fn info(&self) -> OpInfo {
        OpInfo { nodes: Nodes::One, ..Record(self.0).info() }
    }

    fn check(&self, context: &RawContext) -> Result<()> {
        Record(self.0).check(context)
    }

    fn add_resources(&self, resources: &mut Resources) {
        resources.objects.push(self.0.clone());
        resources.event = Some(EventUse { event: self.0.clone(), is_recorded: true });
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        if target.mode == Mode::Direct {
            return Record(self.0).enqueue(target);
        }
        let flags = CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL.0;
        // SAFETY: both handles are live and of one context.
        unsafe {
            call!(target.cu, cuEventRecordWithFlags(self.0.share_raw_handle(), target.raw(), flags))
        }
    }
}

impl NodeOp for RecordNode<'_> {
    fn node_params(&self) -> Result<NodeParams> {
        Ok(NodeParams::EventRecord { event: self.0.share_raw_handle().expose_provenance() })
    }
}

/// A wait that each replay makes.
pub(crate) fn wait_node(event: &Arc<EventState>) -> OwnedOp {
    let mut resources = Resources::keeping(vec![event.clone()]);
    resources.event = Some(EventUse { event: event.clone(), is_recorded: false });
    let event = event.share_raw_handle().expose_provenance();
    OwnedOp { params: NodeParams::EventWait { event }, resources }
}

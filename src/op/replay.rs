//! Launching an executable graph.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::EventState;
use super::event::EventUse;
use super::{Op, OpInfo, Resources, Target};
use crate::alloc::{Access, Buffer};
use crate::base::{AccessKind, ByteRange, RangeMap, Result, error};
use crate::driver::{RawContext, call};
use crate::sync::SyncPoint;
use crate::sys::CUgraphExec;

const REMEDY: &str = "capture the work itself";
/// The write comes first, since noting it may cover the read.
const KINDS: [AccessKind; 2] = [AccessKind::Write, AccessKind::Read];

/// What a whole replay uses: for each region one written and one read span, and the events.
#[derive(Default)]
pub(crate) struct ReplaySummary {
    /// Apart from `users`, so that a replay reads little memory.
    spans: Vec<(Buffer, [ByteRange; 2])>,
    /// By region: its place in `spans`, and how many operations access each byte in each way.
    users: HashMap<usize, (usize, [RangeMap<isize>; 2])>,
    /// By address, and with whether a node records the event and whether one waits for it.
    events: BTreeMap<usize, (Arc<EventState>, bool, bool)>,
}

impl ReplaySummary {
    pub fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        self.spans.iter().flat_map(|(buffer, spans)| {
            [0, 1].map(|index| Access { buffer, range: spans[index], kind: KINDS[index] })
        })
    }

    pub fn add(&mut self, resources: &Resources) {
        resources.accesses().for_each(|access| self.count(access, 1));
        if let Some(EventUse { event, is_recorded }) = &resources.event {
            let unused = (event.clone(), false, false);
            let entry = self.events.entry(Arc::as_ptr(event).addr()).or_insert(unused);
            entry.1 |= is_recorded;
            entry.2 |= !is_recorded;
        }
    }

    /// Undoes an `add` of work that has no event.
    pub fn remove(&mut self, resources: &Resources) {
        resources.accesses().for_each(|access| self.count(access, -1));
    }

    fn count(&mut self, access: Access<'_>, change: isize) {
        let nothing = ByteRange::new(0, 0);
        let (position, users) = self.users.entry(access.region_key()).or_insert_with(|| {
            self.spans.push((access.to_buffer(), [nothing; 2]));
            (self.spans.len() - 1, Default::default())
        });
        let (position, index) = (*position, usize::from(access.kind == KINDS[1]));
        users[index].update(access.range, |count| {
            *count = Some(count.unwrap_or(0) + change).filter(|&count| count > 0)
        });
        self.spans[position].1[index] = users[index].hull().unwrap_or(nothing);
        if self.spans[position].1 == [nothing; 2] {
            self.users.remove(&access.region_key());
            self.spans.swap_remove(position);
            if let Some((moved, _)) = self.spans.get(position) {
                let key = moved.access(access.kind).region_key();
                self.users.entry(key).and_modify(|users| users.0 = position);
            }
        }
    }
}

pub(crate) struct Replay<'a> {
    exec: CUgraphExec,
    summary: &'a ReplaySummary,
    launched: &'a mut Option<SyncPoint>,
}

impl<'a> Replay<'a> {
    pub const INFO: OpInfo = OpInfo::not_capturable("replay a graph", REMEDY);

    /// # Safety
    /// `exec` is live, of the stream's context and used by no other call. Its kernels are right for the data that
    /// they meet. What it uses is in `summary`, and is kept until the work that `launched` gets has finished.
    pub unsafe fn new(
        exec: CUgraphExec,
        summary: &'a ReplaySummary,
        launched: &'a mut Option<SyncPoint>,
    ) -> Self {
        Self { exec, summary, launched }
    }
}

impl Op for Replay<'_> {
    fn info(&self) -> OpInfo {
        Self::INFO
    }

    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        self.summary.accesses()
    }

    /// Each operation was checked as it went into the graph.
    fn check(&self, _: &RawContext) -> Result<()> {
        Ok(())
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        let events = self.summary.events.values();
        let locks = events.map(|(event, records, waits)| (event.last.lock(), *records, *waits));
        let mut locked = Vec::from_iter(locks);
        // The driver would pull the stream into that capture.
        if locked.iter().any(|(last, _, is_awaited)| *is_awaited && last.is_in_live_capture()) {
            return Err(error!(
                RefusedInCapture,
                "cannot replay a graph that waits for an event which a capture has just recorded: \
                 end that capture first"
            ));
        }
        // SAFETY: as `new`'s caller promised.
        unsafe { call!(target.cu, cuGraphLaunch(self.exec, target.raw())) }?;
        *self.launched = Some(target.stream.clock.sync_point());
        for (last, ..) in locked.iter_mut().filter(|(_, is_recorded, _)| *is_recorded) {
            (last.point, last.capture) = (None, None);
            last.count += 1;
        }
        if locked.iter().any(|(.., is_awaited)| *is_awaited) {
            target.notice_foreign_capture()
        } else {
            Ok(())
        }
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

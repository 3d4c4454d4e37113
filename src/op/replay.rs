//! Launching an executable graph.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::EventState;
use super::event::EventUse;
use super::{Op, OpInfo, Resources, Target};
use crate::alloc::{Access, Buffer};
use crate::base::{AccessKind, ByteRange, Result, bail};
use crate::driver::{RawContext, call};
use crate::sync::SyncPoint;
use crate::sys::CUgraphExec;

const REMEDY: &str = "capture the work itself";

/// What a whole replay uses: for each region one written and one read span, and the events.
#[derive(Default)]
pub(crate) struct ReplaySummary {
    /// By kind of access.
    spans: [Spans; 2],
    /// By address, and with whether a node records the event and whether one waits for it.
    events: BTreeMap<usize, (Arc<EventState>, bool, bool)>,
}

impl ReplaySummary {
    pub fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        // The writes come first, since noting one may cover a read.
        let of = |kind| self.spans[kind as usize].buffers.iter().map(move |span| span.access(kind));
        of(AccessKind::Write).chain(of(AccessKind::Read))
    }

    pub fn add(&mut self, resources: &Resources) {
        resources.accesses().for_each(|one| self.spans[one.kind as usize].count(one, 1));
        if let Some(EventUse { event, is_recorded }) = &resources.event {
            let unused = (event.clone(), false, false);
            let entry = self.events.entry(Arc::as_ptr(event).addr()).or_insert(unused);
            entry.1 |= is_recorded;
            entry.2 |= !is_recorded;
        }
    }

    /// Undoes an `add` of work that has no event.
    pub fn remove(&mut self, resources: &Resources) {
        resources.accesses().for_each(|one| self.spans[one.kind as usize].count(one, -1));
    }
}

/// For each region, the span from the first to the last byte of some accesses.
#[derive(Default)]
struct Spans {
    /// Apart from the rest, so that a replay reads little memory.
    buffers: Vec<Buffer>,
    /// Each region's place in `buffers`.
    positions: HashMap<usize, usize>,
    /// How many accesses start or end at each offset of each region.
    bounds: BTreeMap<(usize, usize), isize>,
}

impl Spans {
    fn count(&mut self, access: Access<'_>, change: isize) {
        let region = access.region_key();
        for bound in [(region, access.range.start), (region, access.range.end)] {
            let count = self.bounds.remove(&bound).unwrap_or(0) + change;
            self.bounds.extend((count > 0).then_some((bound, count)));
        }
        let position = *self.positions.entry(region).or_insert_with(|| {
            self.buffers.push(access.to_buffer());
            self.buffers.len() - 1
        });
        let mut offsets = self.bounds.range((region, 0)..=(region, usize::MAX)).map(|(at, _)| at.1);
        if let Some((start, end)) = offsets.next().zip(offsets.next_back()) {
            let span = Access { range: ByteRange { start, end }, ..access };
            return self.buffers[position] = span.to_buffer();
        }
        self.buffers.swap_remove(position);
        self.positions.remove(&region);
        let moved = self.buffers.get(position).map(|moved| moved.access(access.kind).region_key());
        self.positions.extend(moved.map(|moved| (moved, position)));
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
            bail!(
                RefusedInCapture,
                "cannot replay a graph that waits for an event which a capture has just recorded: \
                 end that capture first"
            );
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

//! The unfinished uses of one region, by byte.

use std::collections::HashMap;
use std::sync::Arc;

use super::{LockedClock, StreamClock, SyncPoint};
use crate::base::{AccessKind, ByteRange, InlineVec, RangeMap};

/// A map with more pieces than this becomes one piece. That can add waits, and never loses one.
const MOST_PIECES: usize = 1 << 17;
/// Beyond this, a stream's uses all count as its newest one, so that neighbouring pieces merge.
const MOST_EXACT_PIECES: usize = 32;
/// The uses are swept after this many additions, and as many more as the last sweep left.
const FEWEST_BETWEEN_SWEEPS: usize = 32;

/// At most one for each stream.
type Points = InlineVec<SyncPoint>;

#[derive(Default)]
pub(super) struct PendingUses {
    writes: RangeMap<Points>,
    reads: RangeMap<Points>,
    /// Until two streams or the host have had a part, each map is one piece that spans the uses, and needs no heap.
    pub is_shared: bool,
    added_since_sweep: u32,
    left_by_sweep: u32,
}

impl PendingUses {
    pub fn written(bytes: usize, clock: &Arc<StreamClock>, epoch: u64) -> Self {
        let (range, mut points) = (ByteRange::new(0, bytes), Points::default());
        points.push(SyncPoint { clock: clock.clone(), epoch });
        Self { writes: RangeMap::single(range, points), ..Self::default() }
    }

    pub fn conflicts(&self, used: ByteRange, kind: AccessKind) -> impl Iterator<Item = &SyncPoint> {
        let reads = (kind == AccessKind::Write).then(|| self.reads.overlapping(used));
        let pieces = self.writes.overlapping(used).chain(reads.into_iter().flatten());
        pieces.flat_map(|(_, points)| points.iter())
    }

    /// Moves a stream's use of the whole region to `epoch`.
    pub fn renew(&mut self, stream: usize, kind: AccessKind, epoch: u64) {
        self.map(kind).update_all(|points| {
            let all = points.iter_mut().flat_map(Points::iter_mut);
            all.filter(|point| Arc::as_ptr(&point.clock).addr() == stream)
                .for_each(|point| point.epoch = epoch);
        });
    }

    /// Notes a use in `stream`'s current epoch. It `is_ordered` if it follows all that it conflicts with.
    /// Returns the bytes that the stream may go on using in that way.
    pub fn add(
        &mut self,
        stream: &LockedClock<'_>,
        used: ByteRange,
        kind: AccessKind,
        is_ordered: bool,
    ) -> ByteRange {
        let is_elsewhere = |at: &SyncPoint| !at.is_on(stream.clock) && !at.is_known_finished();
        self.is_shared = self.is_shared || self.points().any(is_elsewhere);
        let is_write = kind == AccessKind::Write;
        // Whatever would wait for such a use will wait for this one, which follows it.
        let is_superseded = |at: &SyncPoint| (is_write && is_ordered) || at.is_known_finished();
        let note = |slot: &mut Option<Points>| {
            let points = slot.get_or_insert_default();
            points.retain(|point| point.is_on(stream.clock) || !is_superseded(point));
            // Keeping the stream's old point spares two atomic operations.
            let own = points.iter_mut().find(|point| point.is_on(stream.clock));
            if own.map(|own| own.epoch = stream.clock.epoch()).is_none() {
                points.push(stream.clock.sync_point());
            }
        };

        if !self.is_shared {
            if is_write && self.reads.hull().is_some_and(|reads| used.contains(reads)) {
                self.reads = RangeMap::default();
            }
            let map = self.map(kind);
            let earlier = map.take_only();
            let is_pending = |points: &Points| !points.iter().all(SyncPoint::is_known_finished);
            let pending = earlier.as_ref().filter(|earlier| is_pending(&earlier.1));
            let span = pending.map_or(used, |earlier| earlier.0.hull(used));
            let mut points = earlier.map(|earlier| earlier.1);
            note(&mut points);
            map.set(span, points);
            return span;
        }
        if is_write {
            self.reads.update(used, |slot| {
                retain(slot, |point| !point.is_on(stream.clock) && !is_superseded(point))
            });
        }
        self.map(kind).update(used, note);
        self.added_since_sweep += 1;
        if self.added_since_sweep as usize > FEWEST_BETWEEN_SWEEPS + self.left_by_sweep as usize {
            self.sweep();
        }
        used
    }

    /// Forgets what has finished, and bounds the rest.
    #[cold]
    fn sweep(&mut self) {
        for map in [&mut self.writes, &mut self.reads] {
            map.update_all(|slot| retain(slot, |point| !point.poll_if_destroyed()));
            let Some(hull) = map.hull().filter(|_| map.len() > MOST_EXACT_PIECES) else { continue };
            let mut newest = HashMap::new();
            for point in map.values().flat_map(Points::iter) {
                let known = newest.entry(Arc::as_ptr(&point.clock)).or_insert(point.clone());
                known.epoch = known.epoch.max(point.epoch);
            }
            let renew = |at: &mut SyncPoint| at.epoch = newest[&Arc::as_ptr(&at.clock)].epoch;
            map.update_all(|slot| slot.iter_mut().flat_map(Points::iter_mut).for_each(renew));
            if map.len() > MOST_PIECES {
                let mut points = Points::default();
                newest.into_values().for_each(|point| points.push(point));
                *map = RangeMap::single(hull, points);
            }
        }
        (self.added_since_sweep, self.left_by_sweep) = (0, self.points().count() as u32);
    }

    pub fn points(&self) -> impl Iterator<Item = &SyncPoint> {
        self.writes.values().chain(self.reads.values()).flat_map(Points::iter)
    }

    fn map(&mut self, kind: AccessKind) -> &mut RangeMap<Points> {
        match kind {
            AccessKind::Read => &mut self.reads,
            AccessKind::Write => &mut self.writes,
        }
    }
}

fn retain(slot: &mut Option<Points>, stays: impl FnMut(&SyncPoint) -> bool) {
    slot.take_if(|points| {
        points.retain(stays);
        points.is_empty()
    });
}

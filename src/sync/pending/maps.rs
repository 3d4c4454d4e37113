//! The uses of a region that several streams use: for each byte, the points of its unfinished reads and writes.

use super::{Found, IsSettled, MOST_RANGES};
use crate::base::{AccessKind, ByteRange, InlineVec, RangeMap};
use crate::sync::order::keep_newest;
use crate::sync::{StreamClock, SyncPoint, Use};

/// The uses are swept after this much work, and twice as much more as the last sweep left.
const LEAST_BETWEEN_SWEEPS: usize = 32;
/// A list of points is searched only this far back, and a map keeps the newest points of only this many streams.
const FEW: usize = 8;

const MOST_WIDE_READS: usize = 64;
/// A sweep that finds this many points asks the driver whether some have finished.
const FEWEST_WORTH_A_QUERY: usize = 256;

/// A stream may be listed twice, until the next sweep.
type Points = InlineVec<SyncPoint>;

#[derive(Default)]
pub(super) struct UseMaps {
    /// By kind of access.
    maps: [UseMap; 2],
    /// A few reads that each span many pieces of the map, and would have to be noted in each.
    wide_reads: Vec<(ByteRange, SyncPoint)>,
    work_since_sweep: usize,
    left_by_sweep: usize,
}

#[derive(Default)]
struct UseMap {
    pieces: RangeMap<Points>,
    /// Each stream's newest point, so that a use of many pieces need not look at each. Incomplete beyond [`FEW`].
    newest: Points,
}

/// Lists `point`, and drops from a short list what `is_superseded`.
fn note(points: &mut Points, point: &SyncPoint, is_superseded: impl Fn(&SyncPoint) -> bool) {
    if points.len() <= FEW {
        points.retain(|other| other.is_on(&point.clock) || !is_superseded(other));
    }
    let own = points.iter_mut().rev().take(FEW).find(|other| other.is_on(&point.clock));
    if own.map(|own| own.epoch = own.epoch.max(point.epoch)).is_none() {
        points.push(point.clone());
    }
}

impl UseMaps {
    pub fn conflicts(
        &mut self,
        range: ByteRange,
        kind: AccessKind,
        is_settled: IsSettled<'_>,
        found: Found<'_>,
    ) {
        let wide = self
            .wide_reads
            .iter()
            .filter(|(read, _)| kind == AccessKind::Write && read.overlaps(range));
        wide.filter(|(_, point)| !is_settled(point))
            .for_each(|(_, point)| found(point, AccessKind::Read));
        for &earlier in kind.conflicting() {
            let UseMap { pieces, newest } = &self.maps[earlier as usize];
            for (index, (_, points)) in pieces.overlapping(range).enumerate() {
                if index == FEW && newest.len() <= FEW && newest.iter().all(is_settled) {
                    break;
                }
                self.work_since_sweep += usize::from(index > 0);
                points
                    .iter()
                    .filter(|point| !is_settled(point))
                    .for_each(|point| found(point, earlier));
            }
        }
        self.sweep_if_due();
    }

    /// The use `is_ordered` if it follows all that it conflicts with.
    pub fn add(&mut self, range: ByteRange, kind: AccessKind, point: &SyncPoint, is_ordered: bool) {
        // Whatever would wait for a use that this one follows will wait for this one.
        let supersedes = is_ordered && kind == AccessKind::Write;
        let reads = &mut self.maps[AccessKind::Read as usize].pieces;
        if supersedes && reads.overlapping(range).next().is_some() {
            reads.set(range, None);
        }
        self.wide_reads.retain(|(read, earlier)| {
            let follows =
                supersedes || (earlier.is_on(&point.clock) && earlier.epoch <= point.epoch);
            !(earlier.is_known_finished() || (follows && range.contains(*read)))
        });
        if kind == AccessKind::Read
            && self.wide_reads.len() < MOST_WIDE_READS
            && reads.overlapping(range).nth(FEW).is_some()
        {
            return self.wide_reads.push((range, point.clone()));
        }
        let UseMap { pieces, newest } = &mut self.maps[kind as usize];
        let note_in = |points: &mut Points| {
            if supersedes && points.len() > FEW {
                *points = Points::default();
            }
            note(points, point, |other| supersedes || other.is_known_finished());
        };
        match pieces.piece_mut(range) {
            // Views that are used again and again leave nothing more to sweep.
            Some(points) => {
                note_in(points);
                self.work_since_sweep += usize::from(points.len() > 1);
            }
            None => pieces.update(range, &mut |slot| {
                note_in(slot.get_or_insert_default());
                self.work_since_sweep += 1;
            }),
        }
        if newest.len() <= FEW {
            note(newest, point, SyncPoint::is_known_finished);
        }
        self.sweep_if_due();
    }

    /// Moves `clock`'s earlier use of the same kind and range to `epoch`, if no other stream has used those bytes.
    /// Returns the epoch that the use had.
    #[inline]
    pub fn repeat(&mut self, one: Use<'_>, clock: &StreamClock, epoch: u64) -> Option<u64> {
        let is_own = |points: &Points| points.iter().all(|point| point.is_on(clock));
        let [reads, writes] = &mut self.maps;
        let (same, other) = if one.is_write() { (writes, reads) } else { (reads, writes) };
        let mut others = other.pieces.overlapping(one.range);
        let is_alone = self.wide_reads.is_empty()
            && others.next().is_none_or(|(_, points)| is_own(points) && others.next().is_none());
        let newest = same.newest.iter_mut().find(|point| point.is_on(clock));
        match (same.pieces.piece_mut(one.range), newest) {
            (Some(points), Some(newest)) if is_alone && is_own(points) => {
                newest.epoch = epoch;
                points.iter_mut().map(|point| std::mem::replace(&mut point.epoch, epoch)).max()
            }
            _ => None,
        }
    }

    fn sweep_if_due(&mut self) {
        if self.work_since_sweep > LEAST_BETWEEN_SWEEPS + 2 * self.left_by_sweep {
            self.work_since_sweep = 0;
            self.left_by_sweep = self.maps.iter_mut().map(UseMap::sweep).sum();
        }
    }
}

impl UseMap {
    /// Forgets what has finished, and bounds the rest. Returns the number of points that are left.
    #[cold]
    fn sweep(&mut self) -> usize {
        let (mut all, mut pieces) = (Vec::new(), 0);
        self.pieces.values().for_each(|points| all.extend(points.iter().cloned()));
        if all.len() >= FEWEST_WORTH_A_QUERY {
            // Points are mostly in the order of their epochs, so these two often settle most of them.
            [all.len() / 2, all.len() * 7 / 8]
                .into_iter()
                .for_each(|index| all[index].poll_if_marked());
        }
        keep_newest(&mut all);
        all.retain(|point| !point.poll_if_destroyed());
        self.newest = Points::from_iter(all.iter().take(FEW + 1).cloned());
        let mut left = 0;
        self.pieces.update_all(&mut |slot| {
            slot.take_if(|points| {
                points.retain(|point| !point.is_known_finished());
                if points.len() > FEW {
                    let mut distinct = Vec::from_iter(points.iter().cloned());
                    keep_newest(&mut distinct);
                    *points = Points::from_iter(distinct);
                }
                (left, pieces) = (left + points.len(), pieces + usize::from(!points.is_empty()));
                points.is_empty()
            });
        });
        if let Some(hull) = self.pieces.hull().filter(|_| pieces > MOST_RANGES) {
            left = all.len();
            self.pieces.set(hull, Some(Points::from_iter(all)));
        }
        left
    }
}

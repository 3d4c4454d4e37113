//! The queued uses of one allocation, kept few.

use std::sync::Arc;

use super::few::Few;
use super::{Extent, StreamClock, SyncPoint};

/// Stamps beyond this many are tidied, whenever their number has doubled.
const TIDY_FROM: usize = 32;

struct Stamp {
    mark: SyncPoint,
    extent: Extent,
}

#[derive(Default)]
pub(super) struct Stamps {
    all: Few<Stamp>,
    tidied_len: usize,
    /// Once streams have met here, or the host has had a part, stamps are kept apart, so that disjoint views run side by side.
    shared: bool,
}

impl Stamps {
    pub fn conflicts(&self, extent: Extent) -> impl Iterator<Item = &SyncPoint> {
        self.all.iter().filter(move |stamp| stamp.extent.conflicts(extent)).map(|stamp| &stamp.mark)
    }

    pub fn is_empty(&self) -> bool {
        self.all.iter().next().is_none()
    }

    pub fn is_shared(&self) -> bool {
        self.shared
    }

    pub fn keep_apart(&mut self) {
        self.shared = true;
    }

    pub fn add_first(&mut self, mark: SyncPoint, extent: Extent) {
        self.all.push(Stamp { mark, extent });
    }

    /// Moves the stamp on `clock` for exactly `extent` to `epoch`.
    pub fn renew(&mut self, clock: *const StreamClock, extent: Extent, epoch: u64) {
        let is_it =
            |stamp: &&mut Stamp| Arc::as_ptr(&stamp.mark.clock) == clock && stamp.extent == extent;
        self.all.iter_mut().filter(is_it).for_each(|stamp| stamp.mark.epoch = epoch);
    }

    /// Records a use in `clock`'s current epoch, which `is_last` if it follows all that it
    /// conflicts with. Returns the bytes that its stamp can answer for.
    pub fn add(&mut self, clock: &Arc<StreamClock>, used: Extent, is_last: bool) -> Extent {
        let elsewhere = |stamp: &Stamp| !stamp.mark.is_on(clock) && !stamp.mark.is_known_finished();
        self.shared = self.shared || self.all.iter().any(elsewhere);
        let (epoch, shared, mut extent) = (clock.epoch(), self.shared, used);

        let is_outdated = |stamp: &Stamp| {
            let own = stamp.mark.is_on(clock);
            // Whatever would wait for the old use will wait for this one, which follows it.
            let follows = own || (is_last && used.writes);
            let superseded =
                follows && used.contains(stamp.extent) && (used.writes || !stamp.extent.writes);
            if superseded || stamp.mark.is_known_finished() {
                return true;
            }
            let merges = own
                && stamp.extent.writes == used.writes
                && (!shared || (stamp.mark.epoch == epoch && stamp.extent.adjoins(used)));
            if merges {
                extent = extent.hull(stamp.extent);
            }
            merges
        };
        // Taking over an old stamp's handle spares two atomic operations.
        let mut handle = None;
        self.all.remove(is_outdated, |old| {
            if old.mark.is_on(clock) {
                handle = Some(old.mark.clock);
            }
        });
        let clock = handle.unwrap_or_else(|| clock.clone());
        self.all.push(Stamp { mark: SyncPoint { clock, epoch }, extent });
        if self.all.spilled.len() >= TIDY_FROM.max(2 * self.tidied_len) {
            self.tidy();
        }
        // What merging added was never ordered against other streams.
        if shared { used } else { extent }
    }

    /// Forgets dropped streams that have finished, and leaves one read and one write for the others.
    #[cold]
    fn tidy(&mut self) {
        self.all.remove(|stamp| stamp.mark.poll_if_closed(), drop);
        let key = |stamp: &Stamp| (Arc::as_ptr(&stamp.mark.clock), stamp.extent.writes);
        self.all.spilled.sort_unstable_by_key(key);
        self.all.spilled.dedup_by(|stamp, kept| {
            let same = key(stamp) == key(kept);
            if same {
                kept.extent = kept.extent.hull(stamp.extent);
                kept.mark.epoch = kept.mark.epoch.max(stamp.mark.epoch);
            }
            same
        });
        self.tidied_len = self.all.spilled.len();
    }
}

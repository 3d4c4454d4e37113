//! The unfinished uses of one region, by byte.

mod log;
mod maps;
mod standing;

use std::sync::Arc;

use self::log::UseLog;
use self::maps::UseMaps;
use self::standing::Standing;
pub(crate) use self::standing::{Footprint, Replays};
use super::{StreamClock, SyncPoint, Use};
use crate::base::{AccessKind, ByteRange};

/// Beyond this many separate ranges, they become one. That can add waits, and never loses one.
const MOST_RANGES: usize = 1 << 18;
/// Each use of the region is compared with every footprint that stands in it.
const MOST_STANDING: usize = 64;

/// Tells whether the asker has no need to wait for a point.
pub(super) type IsSettled<'a> = &'a dyn Fn(&SyncPoint) -> bool;
/// Gets the point and the kind of an earlier use.
type Found<'a> = &'a mut dyn FnMut(&SyncPoint, AccessKind);

#[derive(Default)]
pub(super) struct PendingUses {
    /// The stream of the use that was added last, and the newest epoch since the stream last changed. Once the uses
    /// are shared, a repeated use of a part may leave this as it is.
    latest: Option<SyncPoint>,
    /// The uses, for as long as all are on that stream.
    log: UseLog,
    shared: Option<Box<Shared>>,
}

#[derive(PartialEq)]
pub(super) enum Added {
    /// The uses are shared, and had this one already. Only such a use is likely to repay caching.
    AgainInEpoch,
    Otherwise,
}

#[derive(Default)]
struct Shared {
    maps: UseMaps,
    standing: Vec<Standing>,
}

impl PendingUses {
    pub fn latest(&self) -> Option<&SyncPoint> {
        self.latest.as_ref()
    }

    pub fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    /// Gives `found` each use that conflicts with this access, unless its point `is_settled`.
    pub fn conflicts(
        &mut self,
        range: ByteRange,
        kind: AccessKind,
        is_settled: IsSettled<'_>,
        found: Found<'_>,
    ) {
        if !self.is_shared() {
            let Some(latest) = self.latest.as_ref().filter(|latest| !is_settled(latest)) else {
                return;
            };
            if self.log.is_short() {
                for entry in self.log.iter().filter(|entry| entry.conflicts_with(range, kind)) {
                    let point = SyncPoint { clock: latest.clock.clone(), epoch: entry.epoch };
                    if !is_settled(&point) {
                        found(&point, entry.kind);
                    }
                }
                return;
            }
        }
        let shared = self.share();
        shared.end_standing(&|standing| standing.footprint.conflicts_with(range, kind));
        shared.maps.conflicts(range, kind, is_settled, found);
    }

    /// Notes a use in that epoch of `clock`. It `is_ordered` if it follows all that it conflicts with.
    pub fn add(&mut self, one: Use<'_>, clock: &Arc<StreamClock>, epoch: u64, is_ordered: bool) {
        let replaces_all = is_ordered && one.is_write() && one.is_whole();
        match &mut self.latest {
            // Keeping the stream's old point spares two atomic operations.
            Some(latest) if latest.is_on(clock) => latest.epoch = latest.epoch.max(epoch),
            other => {
                if replaces_all || other.as_ref().is_none_or(SyncPoint::is_known_finished) {
                    self.log = UseLog::default();
                } else {
                    self.share();
                }
                self.latest = Some(SyncPoint { clock: clock.clone(), epoch });
            }
        }
        match &mut self.shared {
            Some(shared) => shared.maps.add(
                one.range,
                one.kind,
                &SyncPoint { clock: clock.clone(), epoch },
                is_ordered,
            ),
            None => self.log.add(one, epoch, clock.finished()),
        }
    }

    /// As [`add`](Self::add), if it is quick to tell that no other stream's use conflicts.
    #[inline]
    pub fn add_if_alone(&mut self, one: Use<'_>, clock: &StreamClock, epoch: u64) -> Option<Added> {
        match (&mut self.shared, &mut self.latest) {
            (Some(shared), _) if shared.standing.is_empty() => {
                let earlier = shared.maps.repeat(one, clock, epoch)?;
                Some(if earlier == epoch { Added::AgainInEpoch } else { Added::Otherwise })
            }
            (None, Some(latest)) if latest.is_on(clock) => {
                latest.epoch = epoch;
                self.log.add(one, epoch, clock.finished());
                Some(Added::Otherwise)
            }
            _ => None,
        }
    }

    /// Notes work that was enqueued with no regard to other uses. Later replays must follow it too.
    pub fn add_unordered(&mut self, one: Use<'_>, point: &SyncPoint) {
        if let Some(shared) = &mut self.shared {
            shared.end_standing(&|standing| standing.footprint.conflicts_with(one.range, one.kind));
        }
        self.add(one, &point.clock, point.epoch, false);
    }

    /// Moves the latest use, which is `whole`, to `epoch`. If there is none, it is the home stream's allocation.
    pub fn renew(&mut self, whole: Use<'_>, epoch: u64) {
        let clock = match &self.latest {
            Some(latest) if latest.epoch == epoch => return,
            Some(latest) => latest.clock.clone(),
            None => {
                whole.tracker.home.clone().expect("a cached use is noted, or is the allocation")
            }
        };
        self.add(whole, &clock, epoch, true);
    }

    pub fn let_stand(&mut self, footprint: &Footprint, replays: &Arc<Replays>, key: usize) -> bool {
        let standing = &mut self.share().standing;
        let has_room = standing.len() < MOST_STANDING;
        standing.extend(has_room.then(|| Standing {
            footprint: footprint.clone(),
            replays: replays.clone(),
            key,
        }));
        has_room
    }

    pub fn end_standing(&mut self, replays: &Arc<Replays>) {
        self.share().end_standing(&|standing| Arc::ptr_eq(&standing.replays, replays));
    }

    fn share(&mut self) -> &mut Shared {
        self.shared.get_or_insert_with(|| {
            let (mut shared, log) = (Box::<Shared>::default(), std::mem::take(&mut self.log));
            if let Some(SyncPoint { clock, .. }) = &self.latest {
                for entry in log.iter().filter(|entry| entry.epoch > clock.finished()) {
                    let point = SyncPoint { clock: clock.clone(), epoch: entry.epoch };
                    shared.maps.add(entry.range, entry.kind, &point, false);
                }
            }
            shared
        })
    }
}

impl Shared {
    /// Turns the footprints that `must_end` into ordinary uses.
    fn end_standing(&mut self, must_end: &dyn Fn(&Standing) -> bool) {
        for ended in self.standing.extract_if(.., |standing| must_end(standing)) {
            for launch in ended.replays.end_standing(ended.key) {
                ended
                    .footprint
                    .iter()
                    .for_each(|(range, kind)| self.maps.add(range, kind, &launch, false));
            }
        }
    }
}

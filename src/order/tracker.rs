//! The unfinished uses of one allocation.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::timeline::Locked;
use super::{Mark, Timeline};
use crate::Result;
use crate::driver::lock;
use crate::error::error;

/// Stamps beyond this many are tidied, whenever their number has doubled.
const TIDY_FROM: usize = 32;

/// Some bytes of an allocation, and whether they are written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Extent {
    pub start: usize,
    pub end: usize,
    pub writes: bool,
}

impl Extent {
    pub fn conflicts(self, other: Self) -> bool {
        (self.writes || other.writes) && self.start.max(other.start) < self.end.min(other.end)
    }

    fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    fn adjoins(self, other: Self) -> bool {
        self.start <= other.end && other.start <= self.end
    }

    pub fn hull(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end), ..self }
    }
}

/// An operation's wish to use an extent.
#[derive(Clone, Copy)]
pub(crate) struct Claim<'a> {
    pub tracker: &'a Tracker,
    pub extent: Extent,
}

pub(crate) struct Tracker {
    bytes: usize,
    /// The epoch and kind of a stamp on the whole allocation, or zero.
    ///
    /// A conflicting use must first end that epoch, under its stream's lock. So whoever holds the
    /// lock and finds the current epoch here has nothing to wait for and nothing to stamp.
    shortcut: AtomicU64,
    uses: Mutex<Uses>,
}

#[inline]
fn shortcut(epoch: u64, writes: bool) -> u64 {
    2 * epoch + u64::from(writes)
}

struct Stamp {
    mark: Mark,
    extent: Extent,
}

#[derive(Default)]
struct Uses {
    /// Room for one stream's read and write, so that a single stream needs no heap.
    inline: [Option<Stamp>; 2],
    spilled: Vec<Stamp>,
    tidied_len: usize,
    /// Once streams have met here, stamps are kept apart, so that disjoint views run side by side.
    shared: bool,
    host_guards: Vec<Extent>,
}

impl Tracker {
    pub fn new(bytes: usize) -> Self {
        Self { bytes, shortcut: AtomicU64::new(0), uses: Mutex::default() }
    }

    pub fn whole(&self, writes: bool) -> Extent {
        Extent { start: 0, end: self.bytes, writes }
    }

    /// Allocating counts as a write. The caller still holds the turn that `mark` came from.
    #[inline]
    pub fn stamp_first_write(&mut self, mark: Mark) {
        *self.shortcut.get_mut() = shortcut(mark.epoch, true);
        let stamp = Stamp { mark, extent: self.whole(true) };
        self.uses.get_mut().unwrap_or_else(PoisonError::into_inner).inline[0] = Some(stamp);
    }

    /// The uses that conflict with `extent`.
    pub fn conflicts(&self, extent: Extent) -> Vec<Mark> {
        lock(&self.uses).conflicts(extent).cloned().collect()
    }

    /// Keeps conflicting device work off `extent`, and returns the uses that the host must wait for.
    pub fn add_host_guard(&self, extent: Extent) -> Vec<Mark> {
        let mut uses = lock(&self.uses);
        uses.host_guards.push(extent);
        self.shortcut.store(0, Ordering::Relaxed);
        uses.conflicts(extent).cloned().collect()
    }

    pub fn remove_host_guard(&self, extent: Extent) {
        let guards = &mut lock(&self.uses).host_guards;
        if let Some(index) = guards.iter().position(|guard| *guard == extent) {
            guards.swap_remove(index);
        }
    }
}

impl Claim<'_> {
    /// Whether the stream whose lock is held, now in `epoch`, has this covered already.
    #[inline]
    pub(super) fn is_stamped(&self, epoch: u64) -> bool {
        let found = self.tracker.shortcut.load(Ordering::Relaxed);
        found == shortcut(epoch, true) || found == shortcut(epoch, self.extent.writes)
    }

    /// Makes `own` wait for the conflicting uses, and stamps it as the newest.
    ///
    /// If that needs a stream whose lock is not among `others`, returns that stream instead.
    pub(super) fn settle(
        &self,
        timeline: &Arc<Timeline>,
        own: &mut Locked<'_>,
        others: &mut [Locked<'_>],
    ) -> Result<Option<Arc<Timeline>>> {
        let Self { tracker, extent } = *self;
        let mut uses = lock(&tracker.uses);
        if uses.host_guards.iter().any(|guard| guard.conflicts(extent)) {
            return Err(error!(
                Busy,
                "the host holds a guard on this pinned memory: drop it first"
            ));
        }
        for mark in uses.conflicts(extent) {
            if !own.follows(mark) {
                match others.iter_mut().find(|other| mark.is_on(other.timeline)) {
                    Some(other) => own.wait_for(other, mark)?,
                    None => return Ok(Some(mark.timeline.clone())),
                }
            }
        }
        let stamped = uses.stamp(timeline, extent);
        // A stamp widened by merging was never ordered against other streams.
        let ordered = if uses.shared { extent } else { stamped };
        let is_whole = ordered.contains(tracker.whole(true)) && uses.host_guards.is_empty();
        let value = if is_whole { shortcut(timeline.epoch(), extent.writes) } else { 0 };
        tracker.shortcut.store(value, Ordering::Relaxed);
        Ok(None)
    }
}

impl Uses {
    fn stamps(&self) -> impl Iterator<Item = &Stamp> {
        self.inline.iter().flatten().chain(&self.spilled)
    }

    fn conflicts(&self, extent: Extent) -> impl Iterator<Item = &Mark> {
        self.stamps().filter(move |stamp| stamp.extent.conflicts(extent)).map(|stamp| &stamp.mark)
    }

    /// Records a use that follows all that it conflicts with, and returns its stamp's extent.
    fn stamp(&mut self, timeline: &Arc<Timeline>, mut extent: Extent) -> Extent {
        let (epoch, claimed) = (timeline.epoch(), extent);
        let elsewhere =
            |stamp: &Stamp| !stamp.mark.is_on(timeline) && !stamp.mark.is_known_finished();
        self.shared = self.shared || self.stamps().any(elsewhere);
        let shared = self.shared;

        // An outdated stamp of this stream lends its handle to the new one.
        let mut handle = None;
        self.remove_stamps(
            |stamp| {
                let own = stamp.mark.is_on(timeline);
                // Whatever would wait for the old use will wait for this one, which follows it.
                let superseded = claimed.contains(stamp.extent)
                    && (claimed.writes || (own && !stamp.extent.writes));
                if superseded || stamp.mark.is_known_finished() {
                    return true;
                }
                let merges = own
                    && stamp.extent.writes == claimed.writes
                    && (!shared || (stamp.mark.epoch == epoch && stamp.extent.adjoins(claimed)));
                if merges {
                    extent = extent.hull(stamp.extent);
                }
                merges
            },
            |removed| {
                if removed.mark.is_on(timeline) {
                    handle = Some(removed.mark.timeline);
                }
            },
        );
        let timeline = handle.unwrap_or_else(|| timeline.clone());
        self.push(Stamp { mark: Mark { timeline, epoch }, extent });
        extent
    }

    fn remove_stamps(&mut self, mut goes: impl FnMut(&Stamp) -> bool, taker: impl FnMut(Stamp)) {
        let inline = self.inline.each_mut().map(|slot| slot.take_if(|stamp| goes(stamp)));
        let spilled = self.spilled.extract_if(.., |stamp| goes(stamp));
        inline.into_iter().flatten().chain(spilled).for_each(taker);
    }

    fn push(&mut self, stamp: Stamp) {
        match self.inline.iter_mut().find(|slot| slot.is_none()) {
            Some(slot) => *slot = Some(stamp),
            None => self.spilled.push(stamp),
        }
        if self.spilled.len() >= TIDY_FROM.max(2 * self.tidied_len) {
            self.tidy();
        }
    }

    /// Forgets dropped streams that have finished, and leaves one read and one write for the others.
    #[cold]
    fn tidy(&mut self) {
        self.remove_stamps(|stamp| stamp.mark.poll_if_closed(), drop);
        let key = |stamp: &Stamp| (Arc::as_ptr(&stamp.mark.timeline), stamp.extent.writes);
        self.spilled.sort_unstable_by_key(key);
        self.spilled.dedup_by(|stamp, kept| {
            let same = key(stamp) == key(kept);
            if same {
                kept.extent = kept.extent.hull(stamp.extent);
                kept.mark.epoch = kept.mark.epoch.max(stamp.mark.epoch);
            }
            same
        });
        self.tidied_len = self.spilled.len();
    }
}

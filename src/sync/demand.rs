//! Deciding which work gets a marker right after it, so that a later wait for it covers no later work.
//!
//! Each automatic wait for a stream gives that stream *credit*, and each marker spends some. So a steady pipeline
//! keeps its markers, and a stream that nobody waits for any more stops paying for them.
//!
//! All of this is a guess about the future. It changes when events are recorded, and never what is waited for.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use super::{HazardTracker, LockedClock, SyncPoint, Use};
use crate::base::{AccessKind, Mutex};
use crate::driver::report;

const FIRST_ALLOWANCE: u32 = 16;
const LARGEST_ALLOWANCE: u32 = 4096;

/// How much others wait for one stream.
#[derive(Default)]
pub(super) struct Demand {
    /// Whether there is any credit.
    is_active: AtomicBool,
    /// The address of the first tracker that the stream's latest work wrote, or zero.
    last_written: AtomicUsize,
    /// The newest epoch that the stream found finished while it looked for a marker to reuse.
    pub polled: AtomicU64,
    credits: Mutex<Credits>,
}

#[derive(Default)]
struct Credits {
    /// For work on memory that has been waited for before.
    for_known: Credit,
    /// For any work, since memory that is new in each round has no such history.
    for_all: Credit,
}

#[derive(Default)]
struct Credit {
    left: u32,
    allowance: u32,
}

/// By kind of access: whether such a use of a region has been waited for, by another stream or by the host.
#[derive(Default)]
pub(super) struct Awaited([AtomicBool; 2]);

impl Credit {
    /// Credit that ran out between two waits was too little for one round.
    fn renew(&mut self) {
        if self.left == 0 {
            self.allowance = (16 * self.allowance).clamp(FIRST_ALLOWANCE, LARGEST_ALLOWANCE);
        }
        self.left = self.allowance;
    }

    fn spend(&mut self) -> bool {
        self.left.checked_sub(1).map(|left| self.left = left).is_some()
    }
}

impl Demand {
    /// Asks for a marker after the work that another thread is enqueueing.
    pub fn ask_for_marker(&self) {
        let left = &mut self.credits.lock().for_all.left;
        *left = (*left).max(1);
        self.is_active.store(true, Ordering::Relaxed);
    }

    /// Notes a wait for this stream's use of `tracker`.
    pub fn note_wait(&self, tracker: &HazardTracker, kind: AccessKind) {
        let is_known = tracker.awaited.0[kind as usize].swap(true, Ordering::Relaxed);
        let is_latest = kind == AccessKind::Write
            && self.last_written.load(Ordering::Relaxed) == std::ptr::from_ref(tracker).addr();
        let mut credits = self.credits.lock();
        credits.for_known.renew();
        if !is_known && !is_latest {
            credits.for_all.renew();
        }
        self.is_active.store(true, Ordering::Relaxed);
    }
}

impl Use<'_> {
    /// Notes that this use comes after another stream's. If only that stream's own polling has made a wait needless,
    /// the pipeline is still running, and keeps its credit.
    pub(super) fn note_handover(self, latest: &SyncPoint) {
        let demand = &latest.clock.demand;
        let polled = demand.polled.load(Ordering::Relaxed);
        if polled != 0 && polled >= latest.clock.finished() {
            let is_known = self
                .kind
                .conflicting()
                .iter()
                .any(|&kind| Self { kind, ..self }.has_been_awaited());
            let Credits { for_known, for_all } = &mut *demand.credits.lock();
            if is_known || latest.is_known_finished() {
                let credit = if is_known { for_known } else { for_all };
                if credit.allowance > 0 {
                    credit.renew();
                    demand.is_active.store(true, Ordering::Relaxed);
                }
            }
        }
    }

    fn has_been_awaited(self) -> bool {
        self.tracker.awaited.0[self.kind as usize].load(Ordering::Relaxed)
    }
}

impl LockedClock<'_> {
    /// Call after enqueueing work with these uses.
    #[inline(always)]
    pub fn end_work<'a>(&mut self, mut uses: impl Iterator<Item = Use<'a>> + Clone) {
        let demand = &self.clock.demand;
        let written = uses.clone().find(|one| one.kind == AccessKind::Write);
        let written = written.map_or(0, |one| std::ptr::from_ref(one.tracker).addr());
        demand.last_written.store(written, Ordering::Relaxed);
        // A marker after each operation of a step would leave nothing for a graph.
        if demand.is_active.load(Ordering::Relaxed) && !self.has_backlog() {
            self.spend_credit(uses.any(Use::has_been_awaited));
        }
    }

    /// Call after the last flush of a step, whose operations got no markers of their own.
    pub fn end_step(&mut self) {
        if self.clock.demand.is_active.load(Ordering::Relaxed) && !self.is_frozen() {
            self.spend_credit(true);
        }
    }

    /// Whether work with this use would get a marker because of the memory's history.
    pub(super) fn is_in_demand(&self, one: Use<'_>) -> bool {
        self.clock.demand.is_active.load(Ordering::Relaxed) && one.has_been_awaited()
    }

    #[cold]
    fn spend_credit(&mut self, is_known: bool) {
        let demand = &self.clock.demand;
        let mut credits = demand.credits.lock();
        let is_paid = credits.for_all.spend() | (is_known && credits.for_known.spend());
        demand
            .is_active
            .store(credits.for_all.left + credits.for_known.left > 0, Ordering::Relaxed);
        drop(credits);
        // The work is enqueued, so a failure here is not the caller's.
        if is_paid && self.is_captured_by_others().is_ok_and(|is_captured| !is_captured) {
            report(self.keep_marker().map(drop));
        }
    }
}

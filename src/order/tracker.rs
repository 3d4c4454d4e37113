//! Who is using one allocation: queued work, work that is still being queued, and the host.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::clock::LockedClock;
use super::few::Few;
use super::shortcut::{ReadTicket, Shortcut};
use super::stamps::Stamps;
use super::{Extent, StreamClock, SyncPoint, Turn};
use crate::Result;
use crate::driver::lock;
use crate::driver::process::ThreadTag;
use crate::error::error;

pub(crate) struct HazardTracker {
    bytes: usize,
    /// The stream that the memory is freed on.
    pub home: Option<Arc<StreamClock>>,
    shortcut: Shortcut,
    readers: ReadTicket,
    uses: Mutex<Uses>,
    loan_ended: Condvar,
}

#[derive(Default)]
struct Uses {
    stamps: Stamps,
    loans: Few<Loan>,
    host_guards: Vec<Extent>,
    sleepers: usize,
}

/// A use whose work a thread is still queueing, so that no event can cover it yet.
struct Loan {
    extent: Extent,
    thread: ThreadTag,
    clock: Arc<StreamClock>,
}

/// An operation's wish to use an extent.
#[derive(Clone, Copy)]
pub(crate) struct Claim<'a> {
    pub tracker: &'a HazardTracker,
    pub extent: Extent,
}

/// Why a claim could not be settled yet.
pub(super) enum Obstacle<'a> {
    /// It must wait for this stream, whose lock is not held.
    Stream(Arc<StreamClock>),
    /// It conflicts with another thread's loan.
    Loan(Claim<'a>),
}

impl HazardTracker {
    #[inline]
    pub fn new(bytes: usize, home: Option<Arc<StreamClock>>) -> Self {
        Self {
            bytes,
            home,
            readers: ReadTicket::default(),
            shortcut: Shortcut::default(),
            uses: Mutex::default(),
            loan_ended: Condvar::new(),
        }
    }

    #[inline]
    pub fn whole(&self, writes: bool) -> Claim<'_> {
        Claim { tracker: self, extent: Extent { start: 0, end: self.bytes, writes } }
    }

    /// Allocating counts as a write. Nothing else knows of the allocation yet.
    #[inline]
    pub fn stamp_first_write(&self, turn: &Turn<'_>) {
        self.shortcut.set(turn.clock(), true);
        // On the home stream, the stamp is made only if something asks for it.
        if self.home.as_ref().is_none_or(|home| !Arc::ptr_eq(home, turn.clock())) {
            lock(&self.uses).stamps.add(turn.clock(), self.whole(true).extent, true);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Uses> {
        self.take_shortcut(lock(&self.uses))
    }

    /// Brings the stamps up to date, and sends every use through the lock until the next is settled.
    fn take_shortcut<'a>(&self, mut uses: MutexGuard<'a, Uses>) -> MutexGuard<'a, Uses> {
        if let Some((clock, epoch, writes)) = self.shortcut.take() {
            let extent = self.whole(writes).extent;
            match &self.home {
                Some(home) if uses.stamps.is_empty() => {
                    uses.stamps.add_first(SyncPoint { clock: home.clone(), epoch }, extent)
                }
                _ => uses.stamps.renew(clock, extent, epoch),
            }
        }
        uses
    }
}

impl Uses {
    fn loans_against(&self, extent: Extent) -> impl Iterator<Item = &Loan> {
        self.loans.iter().filter(move |loan| loan.extent.conflicts(extent))
    }

    fn is_lent_to_another_thread(&self, extent: Extent) -> bool {
        self.loans_against(extent).any(|loan| loan.thread != ThreadTag::current())
    }
}

impl<'a> Claim<'a> {
    /// Whether it is settled on `own`, which is in `epoch`, without the allocation's lock.
    #[inline]
    pub(super) fn is_stamped(&self, own: &LockedClock<'_>, epoch: u64) -> bool {
        self.tracker.shortcut.covers(epoch, self.extent.writes) || self.has_other_shortcut(own)
    }

    fn has_other_shortcut(&self, own: &LockedClock<'_>) -> bool {
        let Self { tracker, extent } = self;
        let is_whole = extent.contains(tracker.whole(true).extent);
        (is_whole && tracker.shortcut.renew(own.clock, extent.writes))
            || (!extent.writes && tracker.readers.is_held_by(own))
    }

    /// Makes `own` wait for the conflicting uses, and stamps it as the newest.
    pub(super) fn settle(
        self,
        clock: &Arc<StreamClock>,
        own: &mut LockedClock<'_>,
        others: &mut [LockedClock<'_>],
    ) -> Result<Option<Obstacle<'a>>> {
        let Self { tracker, extent } = self;
        let mut uses = tracker.lock();
        if uses.host_guards.iter().any(|guard| guard.conflicts(extent)) {
            return Err(error!(Busy, "the host holds a guard on this memory: drop it first"));
        }
        if uses.is_lent_to_another_thread(extent) {
            return Ok(Some(Obstacle::Loan(self)));
        }
        // This thread's own loans count as far as their work has been queued.
        let lent_elsewhere =
            uses.loans_against(extent).filter(|loan| !Arc::ptr_eq(&loan.clock, clock));
        let lent: Vec<SyncPoint> = lent_elsewhere.map(|loan| loan.clock.mark()).collect();
        for mark in uses.stamps.conflicts(extent).chain(&lent) {
            if !own.follows(mark) {
                match others.iter_mut().find(|other| mark.is_on(other.clock)) {
                    Some(other) => own.wait_for(other, mark)?,
                    None => return Ok(Some(Obstacle::Stream(mark.clock.clone()))),
                }
            }
        }
        let is_whole = uses.stamps.add(clock, extent, true).contains(tracker.whole(true).extent);
        let is_unhindered = uses.host_guards.is_empty() && uses.loans.iter().next().is_none();
        if is_whole && is_unhindered {
            tracker.shortcut.set(clock, extent.writes);
            if !extent.writes && uses.stamps.is_shared() {
                tracker.readers.give_to(own);
            }
        }
        Ok(None)
    }

    /// Keeps other threads' conflicting uses waiting. The caller still holds the turn that settled it.
    pub(super) fn begin_loan(self, clock: &Arc<StreamClock>) {
        let loan = Loan { extent: self.extent, thread: ThreadTag::current(), clock: clock.clone() };
        self.lock_to_hinder().loans.push(loan);
    }

    /// Stamps the work of the loan, now that all of it is queued. The caller holds `clock`'s lock.
    pub(super) fn end_loan(self, clock: &Arc<StreamClock>) {
        let mut uses = self.tracker.lock();
        let (thread, mut found) = (ThreadTag::current(), false);
        let is_it = |loan: &Loan| {
            loan.extent == self.extent && loan.thread == thread && Arc::ptr_eq(&loan.clock, clock)
        };
        uses.loans.remove(|loan| is_it(loan) && !std::mem::replace(&mut found, true), drop);
        // This thread may have used the bytes on other streams meanwhile.
        uses.stamps.add(clock, self.extent, false);
        if uses.sleepers > 0 {
            self.tracker.loan_ended.notify_all();
        }
    }

    /// Stamps work that took no turn. The caller holds `clock`'s lock.
    pub(super) fn stamp_unordered(self, clock: &Arc<StreamClock>) {
        self.lock_to_hinder().stamps.add(clock, self.extent, false);
    }

    /// The queued uses that it conflicts with, once no other thread is queueing one.
    pub fn conflicts(self) -> Vec<SyncPoint> {
        self.outlast_loans().stamps.conflicts(self.extent).cloned().collect()
    }

    pub(super) fn wait_for_loans(self) {
        drop(self.outlast_loans());
    }

    /// Keeps conflicting device work off, and waits for what there is. [`Self::remove_host_guard`]
    /// must follow, even after an error.
    pub fn add_host_guard(self) -> Result<()> {
        let mut uses = self.lock_to_hinder();
        uses.host_guards.push(self.extent);
        if !self.extent.contains(self.tracker.whole(true).extent) {
            uses.stamps.keep_apart();
        }
        if uses.loans_against(self.extent).any(|loan| loan.thread == ThreadTag::current()) {
            return Err(error!(Busy, "an enclosing with_ptrs declares this memory"));
        }
        drop(uses);
        // A turn that was settled before the guard came may yet begin a loan, hence the second look.
        for _ in 0..2 {
            self.conflicts().iter().try_for_each(SyncPoint::wait)?;
        }
        Ok(())
    }

    pub fn remove_host_guard(self) {
        let guards = &mut lock(&self.tracker.uses).host_guards;
        if let Some(index) = guards.iter().position(|guard| *guard == self.extent) {
            guards.swap_remove(index);
        }
    }

    /// For adding what later uses must see, though their streams' epochs have not ended.
    fn lock_to_hinder(self) -> MutexGuard<'a, Uses> {
        let uses = self.tracker.lock();
        self.tracker.readers.revoke();
        uses
    }

    fn outlast_loans(self) -> MutexGuard<'a, Uses> {
        let mut uses = lock(&self.tracker.uses);
        uses.sleepers += 1;
        let woken = self
            .tracker
            .loan_ended
            .wait_while(uses, |uses| uses.is_lent_to_another_thread(self.extent));
        uses = woken.unwrap_or_else(PoisonError::into_inner);
        uses.sleepers -= 1;
        self.tracker.take_shortcut(uses)
    }
}

//! Who is using one allocation: queued work, work that is still being queued, and the host.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::few::Few;
use super::shortcut::{ReadTicket, Shortcut};
use super::stamps::Stamps;
use super::timeline::Locked;
use super::{Extent, Mark, Timeline, Turn};
use crate::Result;
use crate::driver::lock;
use crate::driver::process::ThreadTag;
use crate::error::error;

pub(crate) struct Tracker {
    bytes: usize,
    /// The stream that the memory is freed on.
    pub home: Option<Arc<Timeline>>,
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
    timeline: Arc<Timeline>,
}

/// An operation's wish to use an extent.
#[derive(Clone, Copy)]
pub(crate) struct Claim<'a> {
    pub tracker: &'a Tracker,
    pub extent: Extent,
}

/// Why a claim could not be settled yet.
pub(super) enum Obstacle<'a> {
    /// It must wait for this stream, whose lock is not held.
    Stream(Arc<Timeline>),
    /// It conflicts with another thread's loan.
    Loan(Claim<'a>),
}

impl Tracker {
    #[inline]
    pub fn new(bytes: usize, home: Option<Arc<Timeline>>) -> Self {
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
        self.shortcut.set(turn.timeline(), true);
        // On the home stream, the stamp is made only if something asks for it.
        if self.home.as_ref().is_none_or(|home| !Arc::ptr_eq(home, turn.timeline())) {
            lock(&self.uses).stamps.add(turn.timeline(), self.whole(true).extent, true);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Uses> {
        self.take_shortcut(lock(&self.uses))
    }

    /// Brings the stamps up to date, and sends every use through the lock until the next is settled.
    fn take_shortcut<'a>(&self, mut uses: MutexGuard<'a, Uses>) -> MutexGuard<'a, Uses> {
        if let Some((timeline, epoch, writes)) = self.shortcut.take() {
            let extent = self.whole(writes).extent;
            match &self.home {
                Some(home) if uses.stamps.is_empty() => {
                    uses.stamps.add_first(Mark { timeline: home.clone(), epoch }, extent)
                }
                _ => uses.stamps.renew(timeline, extent, epoch),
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
    pub(super) fn is_stamped(&self, own: &Locked<'_>, epoch: u64) -> bool {
        self.tracker.shortcut.covers(epoch, self.extent.writes) || self.has_other_shortcut(own)
    }

    fn has_other_shortcut(&self, own: &Locked<'_>) -> bool {
        let Self { tracker, extent } = self;
        let is_whole = extent.contains(tracker.whole(true).extent);
        (is_whole && tracker.shortcut.renew(own.timeline, extent.writes))
            || (!extent.writes && tracker.readers.is_held_by(own))
    }

    /// Makes `own` wait for the conflicting uses, and stamps it as the newest.
    pub(super) fn settle(
        self,
        timeline: &Arc<Timeline>,
        own: &mut Locked<'_>,
        others: &mut [Locked<'_>],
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
            uses.loans_against(extent).filter(|loan| !Arc::ptr_eq(&loan.timeline, timeline));
        let lent: Vec<Mark> = lent_elsewhere.map(|loan| loan.timeline.mark()).collect();
        for mark in uses.stamps.conflicts(extent).chain(&lent) {
            if !own.follows(mark) {
                match others.iter_mut().find(|other| mark.is_on(other.timeline)) {
                    Some(other) => own.wait_for(other, mark)?,
                    None => return Ok(Some(Obstacle::Stream(mark.timeline.clone()))),
                }
            }
        }
        let is_whole = uses.stamps.add(timeline, extent, true).contains(tracker.whole(true).extent);
        let is_unhindered = uses.host_guards.is_empty() && uses.loans.iter().next().is_none();
        if is_whole && is_unhindered {
            tracker.shortcut.set(timeline, extent.writes);
            if !extent.writes && uses.stamps.is_shared() {
                tracker.readers.give_to(own);
            }
        }
        Ok(None)
    }

    /// Keeps other threads' conflicting uses waiting. The caller still holds the turn that settled it.
    pub(super) fn begin_loan(self, timeline: &Arc<Timeline>) {
        let loan =
            Loan { extent: self.extent, thread: ThreadTag::current(), timeline: timeline.clone() };
        self.lock_to_hinder().loans.push(loan);
    }

    /// Stamps the work of the loan, now that all of it is queued. The caller holds `timeline`'s lock.
    pub(super) fn end_loan(self, timeline: &Arc<Timeline>) {
        let mut uses = self.tracker.lock();
        let (thread, mut found) = (ThreadTag::current(), false);
        let is_it = |loan: &Loan| {
            loan.extent == self.extent
                && loan.thread == thread
                && Arc::ptr_eq(&loan.timeline, timeline)
        };
        uses.loans.remove(|loan| is_it(loan) && !std::mem::replace(&mut found, true), drop);
        // This thread may have used the bytes on other streams meanwhile.
        uses.stamps.add(timeline, self.extent, false);
        if uses.sleepers > 0 {
            self.tracker.loan_ended.notify_all();
        }
    }

    /// Stamps work that took no turn. The caller holds `timeline`'s lock.
    pub(super) fn stamp_unordered(self, timeline: &Arc<Timeline>) {
        self.lock_to_hinder().stamps.add(timeline, self.extent, false);
    }

    /// The queued uses that it conflicts with, once no other thread is queueing one.
    pub fn conflicts(self) -> Vec<Mark> {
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
            self.conflicts().iter().try_for_each(Mark::wait)?;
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

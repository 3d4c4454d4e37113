//! Lets streams go on using an allocation without taking its lock.

use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

use super::StreamClock;
use super::clock::LockedClock;

/// Stands for the newest stamp, if that is on the whole allocation. Whoever locks the allocation's
/// uses [takes](Self::take) it first, so while it is set nothing else has happened to them.
#[derive(Default)]
pub(super) struct Shortcut {
    /// The stamp's true epoch and its kind, or zero. An epoch alone names its timeline only while
    /// it is current, hence the other field.
    value: AtomicU64,
    /// Only compared. The stamp keeps it alive, or else it is the home stream.
    clock: AtomicPtr<StreamClock>,
}

#[inline]
fn pack(epoch: u64, writes: bool) -> u64 {
    2 * epoch + u64::from(writes)
}

impl Shortcut {
    /// The caller holds `clock`'s lock, and has the allocation's uses to itself.
    #[inline]
    pub fn set(&self, clock: &StreamClock, writes: bool) {
        self.clock.store(std::ptr::from_ref(clock).cast_mut(), Ordering::Relaxed);
        self.value.store(pack(clock.epoch(), writes), Ordering::Release);
    }

    /// Whether a use in `epoch`, under its stream's lock, has nothing to wait for or to stamp.
    /// A conflicting use would first have to end that epoch, under the same lock.
    #[inline]
    pub fn covers(&self, epoch: u64, writes: bool) -> bool {
        let found = self.value.load(Ordering::Relaxed);
        found == pack(epoch, true) || found == pack(epoch, writes)
    }

    /// Moves a stamp of this kind on `clock`, whose lock is held, to the current epoch.
    /// Tells whether there was one.
    #[inline]
    pub fn renew(&self, clock: &StreamClock, writes: bool) -> bool {
        let (found, new) = (self.value.load(Ordering::Acquire), pack(clock.epoch(), writes));
        found != 0
            && found % 2 == new % 2
            && std::ptr::eq(self.clock.load(Ordering::Relaxed), clock)
            && self.value.compare_exchange(found, new, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }

    /// Clears it, and gives the stamp's timeline, true epoch and kind. The caller has locked the uses.
    pub fn take(&self) -> Option<(*const StreamClock, u64, bool)> {
        // Only the holder of that lock can change a zero.
        let is_set = self.value.load(Ordering::Relaxed) != 0;
        let found = is_set.then(|| self.value.swap(0, Ordering::AcqRel))?;
        Some((self.clock.load(Ordering::Relaxed).cast_const(), found / 2, found % 2 == 1))
    }
}

/// Serves the many streams that read one allocation, which would fight over the one shortcut.
///
/// A stream that got the ticket in its current epoch has a read stamp on the whole allocation. As
/// for the shortcut, a write elsewhere must first end that epoch. No number is issued twice.
#[derive(Default)]
pub(super) struct ReadTicket(AtomicU64);

/// The tickets that a stream got lately, each with its epoch.
pub(super) type Tickets = [(u64, u64); SLOTS];
const SLOTS: usize = 32;

impl ReadTicket {
    pub fn is_held_by(&self, stream: &LockedClock<'_>) -> bool {
        let ticket = self.0.load(Ordering::Relaxed);
        stream.tickets[ticket as usize % SLOTS] == (ticket, stream.clock.epoch())
    }

    /// The caller has locked the allocation's uses, as for `revoke`.
    pub fn give_to(&self, stream: &mut LockedClock<'_>) {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        if self.0.load(Ordering::Relaxed) == 0 {
            self.0.store(NEXT.fetch_add(1, Ordering::Relaxed), Ordering::Relaxed);
        }
        let ticket = self.0.load(Ordering::Relaxed);
        stream.tickets[ticket as usize % SLOTS] = (ticket, stream.clock.epoch());
    }

    pub fn revoke(&self) {
        self.0.store(0, Ordering::Relaxed);
    }
}

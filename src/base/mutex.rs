//! A mutex with a rank. Debug builds check that every thread takes its locks in the order of their ranks.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, PoisonError, TryLockError};

const TRIES_BEFORE_SLEEP: usize = 200;
const PAUSES_BETWEEN_TRIES: usize = 8;

/// The order in which locks are taken. A thread may take only a rank that comes after all that it holds.
///
/// The driver may block in any call that enqueues work. No lock from `Hazards` on is held across such a call
/// on a stream that has work, so those locks are always quick to get.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Rank {
    /// A user's host function, while it runs.
    HostFn,
    /// A buffer that is falling asleep or waking, which takes many calls.
    Sleep,
    Graph,
    GraphResources,
    /// Several are taken in the order of their addresses, as are the clocks of a capture.
    Stream,

    Capture,
    CaptureClock,
    /// A capture's scratch, which any drop of a buffer may need.
    Scratch,
    /// A page of scratch, or the list of pages that graphs share.
    Page,
    Hazards,
    /// What is known of an event's last record.
    LastRecord,
    /// The work that futures await.
    Watches,
    /// A table or a cache. No other lock is taken under it, but by a destructor.
    Table,
    /// What any destructor may need: the deferred drops, and the error handler.
    Cleanup,
}

/// Ignores poison, since no state under the crate's locks is left half-changed.
#[derive(Debug)]
pub(crate) struct Mutex<T> {
    inner: std::sync::Mutex<T>,
    rank: Rank,
}

pub(crate) struct MutexGuard<'a, T> {
    inner: std::sync::MutexGuard<'a, T>,
    #[cfg(debug_assertions)]
    _held: Held,
}

impl<T> Mutex<T> {
    #[inline]
    pub const fn new(rank: Rank, value: T) -> Self {
        Self { inner: std::sync::Mutex::new(value), rank }
    }

    #[inline]
    #[cfg_attr(debug_assertions, track_caller)]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        debug_assert!(may_take(self.rank), "took a {:?} lock after {:?}", self.rank, HELD.get());
        self.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    /// A lock that is quick to get is not worth a sleep, which costs its holder a system call too.
    #[cold]
    fn lock_contended(&self) -> MutexGuard<'_, T> {
        let tries = if self.rank >= Rank::Hazards { TRIES_BEFORE_SLEEP } else { 0 };
        let spun = (0..tries).find_map(|_| {
            (0..PAUSES_BETWEEN_TRIES).for_each(|_| std::hint::spin_loop());
            self.try_lock()
        });
        spun.unwrap_or_else(|| {
            self.guard(self.inner.lock().unwrap_or_else(PoisonError::into_inner))
        })
    }

    /// Never waits, and so may be called in any order.
    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        Some(self.guard(match self.inner.try_lock() {
            Ok(inner) => inner,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        }))
    }

    #[inline]
    pub fn get_mut(&mut self) -> &mut T {
        self.inner.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    fn guard<'a>(&self, inner: std::sync::MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        count(self.rank, 1);
        MutexGuard {
            inner,
            #[cfg(debug_assertions)]
            _held: Held(self.rank),
        }
    }
}

impl<T: Default> Default for Mutex<T> {
    fn default() -> Self {
        Self::new(Rank::Table, T::default())
    }
}

impl<T> MutexGuard<'_, T> {
    /// Releases the lock until `condition` is false.
    pub fn wait_while(mut self, changed: &Condvar, condition: impl FnMut(&mut T) -> bool) -> Self {
        self.inner =
            changed.wait_while(self.inner, condition).unwrap_or_else(PoisonError::into_inner);
        self
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

/// The number of locks of each rank that a thread holds.
type Counts = [u32; Rank::Cleanup as usize + 1];

thread_local! {
    static HELD: Cell<Counts> = Cell::default();
}

fn may_take(rank: Rank) -> bool {
    let may_repeat = matches!(rank, Rank::Stream | Rank::CaptureClock);
    HELD.get()[rank as usize + usize::from(may_repeat)..].iter().all(|&count| count == 0)
}

#[inline(always)]
fn count(rank: Rank, change: i32) {
    if cfg!(debug_assertions) {
        let mut held = HELD.get();
        held[rank as usize] = held[rank as usize].saturating_add_signed(change);
        HELD.set(held);
    }
}

#[cfg_attr(not(debug_assertions), expect(dead_code))]
struct Held(Rank);

impl Drop for Held {
    fn drop(&mut self) {
        count(self.0, -1);
    }
}

/// Runs a user's code, whose own locking is not the crate's to judge. `code` must not unwind.
pub(crate) fn unranked<R>(code: impl FnOnce() -> R) -> R {
    let outer = HELD.take();
    let output = code();
    HELD.set(outer);
    output
}

#[cfg(test)]
#[cfg(debug_assertions)]
mod tests {
    use super::*;

    fn allows(outer: Rank, inner: Rank) -> bool {
        let [outer, inner] = [outer, inner].map(|rank| Mutex::new(rank, ()));
        let _outer = outer.lock();
        drop((inner.try_lock().unwrap(), unranked(|| inner.try_lock().is_none())));
        unranked(|| drop(inner.lock()));
        std::panic::catch_unwind(|| drop(inner.lock())).is_ok()
    }

    #[test]
    fn locks_are_taken_in_the_order_of_their_ranks() {
        assert!(allows(Rank::Stream, Rank::Hazards) && allows(Rank::Stream, Rank::Stream));
        assert!(!allows(Rank::Hazards, Rank::Stream) && !allows(Rank::Table, Rank::Table));
    }
}

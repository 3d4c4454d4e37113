//! A mutex with a rank. Debug builds check that every thread takes its locks in the order of their ranks.

use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, PoisonError, TryLockError};

/// The order in which locks are taken. A thread may take only a rank that comes after all that it holds.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Rank {
    /// A user's host function, while it runs.
    HostFn,
    Graph,
    GraphResources,
    /// Several are taken in the order of their addresses, as are events and the clocks of a capture.
    Stream,
    Event,
    Capture,
    CaptureClock,
    Hazards,
    /// A table or a cache. No other lock is taken under it, but by a destructor.
    Table,
    /// What any destructor may need: the deferred drops, and the error handler.
    Cleanup,
}

/// Ignores poison, since no state under the crate's locks is left half-changed.
#[derive(Debug)]
pub(crate) struct Mutex<T> {
    inner: std::sync::Mutex<T>,
    #[cfg(debug_assertions)]
    rank: Rank,
}

pub(crate) struct MutexGuard<'a, T> {
    inner: std::sync::MutexGuard<'a, T>,
    #[cfg(debug_assertions)]
    _held: check::Held,
}

impl<T> Mutex<T> {
    #[inline]
    #[cfg_attr(not(debug_assertions), expect(unused_variables))]
    pub const fn new(rank: Rank, value: T) -> Self {
        Self {
            inner: std::sync::Mutex::new(value),
            #[cfg(debug_assertions)]
            rank,
        }
    }

    #[inline]
    #[cfg_attr(debug_assertions, track_caller)]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        #[cfg(debug_assertions)]
        check::may_take(self.rank);
        self.guard(self.inner.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Never waits, and so may be called in any order.
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.inner.try_lock() {
            Ok(inner) => Some(self.guard(inner)),
            Err(TryLockError::Poisoned(poisoned)) => Some(self.guard(poisoned.into_inner())),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[inline]
    pub fn get_mut(&mut self) -> &mut T {
        self.inner.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    fn guard<'a>(&self, inner: std::sync::MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        MutexGuard {
            inner,
            #[cfg(debug_assertions)]
            _held: check::Held::new(self.rank),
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

/// Runs a user's code, whose own locking is not the crate's to judge.
pub(crate) fn unranked<R>(code: impl FnOnce() -> R) -> R {
    #[cfg(debug_assertions)]
    let _outer = check::SetAside::new();
    code()
}

#[cfg(debug_assertions)]
mod check {
    use std::cell::Cell;

    use super::Rank;

    type Counts = [u32; Rank::Cleanup as usize + 1];

    thread_local! {
        static HELD: Cell<Counts> = const { Cell::new([0; size_of::<Counts>() / 4]) };
    }

    #[track_caller]
    pub fn may_take(rank: Rank) {
        let may_repeat = matches!(rank, Rank::Stream | Rank::Event | Rank::CaptureClock);
        let (held, first_forbidden) = (HELD.get(), rank as usize + usize::from(may_repeat));
        let is_in_order = held[first_forbidden..].iter().all(|&count| count == 0);
        assert!(is_in_order, "took a {rank:?} lock while holding these of each rank: {held:?}");
    }

    pub struct Held(Rank);

    impl Held {
        pub fn new(rank: Rank) -> Self {
            count(rank, 1);
            Self(rank)
        }
    }

    impl Drop for Held {
        fn drop(&mut self) {
            count(self.0, -1);
        }
    }

    fn count(rank: Rank, change: i32) {
        let mut held = HELD.get();
        held[rank as usize] = held[rank as usize].saturating_add_signed(change);
        HELD.set(held);
    }

    pub struct SetAside(Counts);

    impl SetAside {
        pub fn new() -> Self {
            Self(HELD.take())
        }
    }

    impl Drop for SetAside {
        fn drop(&mut self) {
            HELD.set(self.0);
        }
    }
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

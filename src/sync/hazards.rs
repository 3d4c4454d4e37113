//! Who is using one region: enqueued work, work that is still being enqueued, and the host.

use std::sync::{Arc, Condvar};

use super::caches::{LastUseCache, RegionLock, SharedReadCache};
use super::pending::PendingUses;
use super::{LockedClock, StreamClock, SyncPoint};
use crate::base::{AccessKind, ByteRange, InlineVec, Mutex, MutexGuard, Rank, Result, bail};
use crate::driver::process::ThreadTag;

/// Follows the uses of some bytes. An object that has no bytes, such as a library, counts as one byte.
pub(crate) struct HazardTracker {
    bytes: usize,
    /// The stream that made the memory and will free it. Its undeclared work precedes the free too.
    pub home: Option<Arc<StreamClock>>,
    last_use: LastUseCache,
    shared_reads: SharedReadCache,
    users: Mutex<Users>,
    range_lock_ended: Condvar,
}

#[derive(Default)]
struct Users {
    pending: PendingUses,
    range_locks: InlineVec<RangeLock>,
    host_guards: Vec<(ByteRange, AccessKind)>,
    sleepers: u32,
    lock: RegionLock,
}

/// A use whose work a thread is still enqueueing, so that no event can cover it yet.
struct RangeLock {
    range: ByteRange,
    kind: AccessKind,
    thread: ThreadTag,
    clock: Arc<StreamClock>,
}

/// An access to some of a tracker's bytes.
#[derive(Clone, Copy)]
pub(crate) struct Use<'a> {
    pub tracker: &'a HazardTracker,
    pub range: ByteRange,
    pub kind: AccessKind,
}

/// Why a use could not be ordered yet.
pub(super) enum Retry<'a> {
    /// It must wait for this stream, whose lock is not held.
    WithLockOf(Arc<StreamClock>),
    /// It conflicts with another thread's range lock.
    AfterRangeLocks(Use<'a>),
}

impl HazardTracker {
    #[inline]
    pub fn new(bytes: usize, home: Option<Arc<StreamClock>>) -> Self {
        let (last_use, shared_reads, range_lock_ended) = Default::default();
        let users = Mutex::new(Rank::Hazards, Users::default());
        Self { bytes, home, last_use, shared_reads, users, range_lock_ended }
    }

    /// Notes that `stream` has just allocated the memory. On the home stream, the cache alone says so.
    #[inline]
    pub fn note_allocation(&self, stream: &LockedClock<'_>) {
        let now = stream.now();
        // No other thread knows of the memory yet, which is as good as its lock.
        self.last_use.set(&mut RegionLock::default(), now, true);
        if !self.home.as_ref().is_some_and(|home| Arc::ptr_eq(home, stream.clock)) {
            self.users.lock().pending = PendingUses::written(self.bytes, stream.clock, now.epoch);
        }
    }

    #[inline]
    pub fn whole(&self, kind: AccessKind) -> Use<'_> {
        Use { tracker: self, range: ByteRange::new(0, self.bytes), kind }
    }

    /// All unfinished uses, once no other thread is enqueueing one.
    pub fn pending(&self) -> Vec<SyncPoint> {
        self.whole(AccessKind::Write).conflicts()
    }

    fn lock(&self) -> MutexGuard<'_, Users> {
        self.flush_cache(self.users.lock())
    }

    /// For adding what later uses must see, though their streams' epochs have not ended.
    fn lock_and_invalidate_readers(&self) -> MutexGuard<'_, Users> {
        let mut users = self.lock();
        self.shared_reads.invalidate(&mut users.lock);
        users
    }

    /// Brings the pending uses up to date, and sends every use through the lock until the next is ordered.
    fn flush_cache<'a>(&self, mut users: MutexGuard<'a, Users>) -> MutexGuard<'a, Users> {
        if let Some((stream, epoch, writes)) = self.last_use.flush(&mut users.lock) {
            let kind = if writes { AccessKind::Write } else { AccessKind::Read };
            match self.home.as_ref().filter(|_| users.pending.points().next().is_none()) {
                Some(clock) => users.pending = PendingUses::written(self.bytes, clock, epoch),
                None => users.pending.renew(stream, kind, epoch),
            }
        }
        users
    }
}

impl Users {
    fn range_locks_against(&self, other: Use<'_>) -> impl Iterator<Item = &RangeLock> {
        self.range_locks.iter().filter(move |lock| other.conflicts_with(lock.range, lock.kind))
    }

    fn is_locked_by_another_thread(&self, other: Use<'_>) -> bool {
        self.range_locks_against(other).any(|lock| lock.thread != ThreadTag::current())
    }
}

impl<'a> Use<'a> {
    fn conflicts_with(self, range: ByteRange, kind: AccessKind) -> bool {
        self.kind.conflicts_with(kind) && self.range.overlaps(range)
    }

    #[inline]
    fn is_write(self) -> bool {
        self.kind == AccessKind::Write
    }

    /// Whether a cache shows that the use is ordered and noted on `stream` already.
    #[inline]
    pub(super) fn is_cached(&self, stream: &LockedClock<'_>) -> bool {
        self.tracker.last_use.covers(stream.now(), self.is_write())
            || self.is_cached_otherwise(stream)
    }

    fn is_cached_otherwise(&self, stream: &LockedClock<'_>) -> bool {
        let (tracker, now) = (self.tracker, stream.now());
        (self.range.len() == tracker.bytes && tracker.last_use.renew(now, self.is_write()))
            || (!self.is_write() && tracker.shared_reads.covers(&stream.shared_reads, now))
    }

    /// Makes `stream` wait for the conflicting uses, and notes this one as the newest.
    pub(super) fn wait_for_hazards(
        self,
        stream: &mut LockedClock<'_>,
        others: &mut [LockedClock<'_>],
    ) -> Result<Option<Retry<'a>>> {
        let Self { tracker, range, kind } = self;
        let mut users = tracker.lock();
        if users.host_guards.iter().any(|&(range, kind)| self.conflicts_with(range, kind)) {
            bail!(Busy, "the host holds a guard on this memory: drop it first");
        }
        if users.is_locked_by_another_thread(self) {
            return Ok(Some(Retry::AfterRangeLocks(self)));
        }
        // This thread's own range locks count as far as their work has been enqueued.
        let elsewhere =
            users.range_locks_against(self).filter(|lock| !Arc::ptr_eq(&lock.clock, stream.clock));
        let being_enqueued = Vec::from_iter(elsewhere.map(|lock| lock.clock.sync_point()));
        for point in users.pending.conflicts(range, kind).chain(&being_enqueued) {
            if !stream.is_after(point) {
                match others.iter_mut().find(|other| point.is_on(other.clock)) {
                    Some(other) => stream.wait_for(other, point.epoch)?,
                    None => return Ok(Some(Retry::WithLockOf(point.clock.clone()))),
                }
            }
        }
        let is_whole = users.pending.add(stream, range, kind, true).len() == tracker.bytes;
        if is_whole && users.host_guards.is_empty() && users.range_locks.is_empty() {
            let now = stream.now();
            tracker.last_use.set(&mut users.lock, now, self.is_write());
            if !self.is_write() && users.pending.is_shared {
                tracker.shared_reads.add(&mut users.lock, &mut stream.shared_reads, now);
            }
        }
        Ok(None)
    }

    /// Notes work that was enqueued with no regard to other uses.
    pub fn note_unordered(self, stream: &LockedClock<'_>) {
        let mut users = self.tracker.lock_and_invalidate_readers();
        users.pending.add(stream, self.range, self.kind, false);
    }

    /// Keeps other threads' conflicting uses waiting. This use was ordered under `stream`, which is still held.
    pub fn lock_range(self, stream: &LockedClock<'_>) {
        let (thread, clock) = (ThreadTag::current(), stream.clock.clone());
        let lock = RangeLock { range: self.range, kind: self.kind, thread, clock };
        self.tracker.lock_and_invalidate_readers().range_locks.push(lock);
    }

    /// Notes the work of the range lock, now that all of it is enqueued.
    pub fn unlock_range(self, stream: &LockedClock<'_>) {
        let mut users = self.tracker.lock();
        let mut wanted =
            Some((self.range, self.kind, ThreadTag::current(), Arc::as_ptr(stream.clock)));
        users.range_locks.retain(|lock| {
            wanted
                .take_if(|wanted| {
                    *wanted == (lock.range, lock.kind, lock.thread, Arc::as_ptr(&lock.clock))
                })
                .is_none()
        });
        // This thread may have used the bytes on other streams meanwhile.
        users.pending.add(stream, self.range, self.kind, false);
        if users.sleepers > 0 {
            self.tracker.range_lock_ended.notify_all();
        }
    }

    /// The unfinished uses that it conflicts with, once no other thread is enqueueing one.
    pub fn conflicts(self) -> Vec<SyncPoint> {
        let users = self.tracker.flush_cache(self.wait_for_range_locks());
        let mut points = Vec::from_iter(users.pending.conflicts(self.range, self.kind).cloned());
        points.dedup();
        points
    }

    /// Keeps conflicting device work off, and waits for what there is. [`Self::remove_host_guard`]
    /// must follow, even after an error.
    pub fn add_host_guard(self) -> Result<()> {
        let mut users = self.tracker.lock_and_invalidate_readers();
        users.host_guards.push((self.range, self.kind));
        users.pending.is_shared |= self.range.len() < self.tracker.bytes;
        if users.range_locks_against(self).any(|lock| lock.thread == ThreadTag::current()) {
            bail!(Busy, "an enclosing with_ptrs declares this memory");
        }
        drop(users);
        // A use that was ordered before the guard came may yet take a range lock, hence the second look.
        for _ in 0..2 {
            self.conflicts().iter().try_for_each(SyncPoint::wait)?;
        }
        Ok(())
    }

    pub fn remove_host_guard(self) {
        let guards = &mut self.tracker.users.lock().host_guards;
        if let Some(index) = guards.iter().position(|guard| *guard == (self.range, self.kind)) {
            guards.swap_remove(index);
        }
    }

    fn wait_for_range_locks(self) -> MutexGuard<'a, Users> {
        let mut users = self.tracker.users.lock();
        users.sleepers += 1;
        users = users.wait_while(&self.tracker.range_lock_ended, |users| {
            users.is_locked_by_another_thread(self)
        });
        users.sleepers -= 1;
        users
    }

    pub(super) fn sleep_while_range_locked(self) {
        drop(self.wait_for_range_locks());
    }
}

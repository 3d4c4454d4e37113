//! Who is using one region: enqueued work, work that is still being enqueued, and the host.

use std::sync::{Arc, Condvar};

use super::caches::{LastUseCache, RegionLock, SharedUseCache};
use super::claims::{Barred, Claims, Holder};
use super::demand::Awaited;
use super::order::keep_newest;
use super::pending::{Added, IsSettled, PendingUses};
use super::{Footprint, LockedClock, Replays, StreamClock, SyncPoint, interrupt_brief_captures};
use crate::base::{AccessKind, ByteRange, Mutex, MutexGuard, Rank, Result, bail, error};
use crate::driver::process::ThreadTag;

/// Follows the uses of some bytes. An object that has no bytes, such as a library, counts as one byte.
pub(crate) struct HazardTracker {
    bytes: usize,
    /// The stream that made the memory and will free it. Its undeclared work precedes the free too.
    pub home: Option<Arc<StreamClock>>,
    last_use: LastUseCache,
    shared_uses: SharedUseCache,
    pub(super) awaited: Awaited,
    users: Mutex<Users>,
    range_lock_ended: Condvar,
}

#[derive(Default)]
struct Users {
    pending: PendingUses,
    claims: Claims,
    sleepers: u32,
    lock: RegionLock,
}

/// An access to some of a tracker's bytes.
#[derive(Clone, Copy)]
pub(crate) struct Use<'a> {
    pub tracker: &'a HazardTracker,
    pub range: ByteRange,
    pub kind: AccessKind,
}

/// What stands between a stream and its next operation.
pub(super) struct Obstacles<'a> {
    /// The work that the stream must wait for.
    pub points: Vec<SyncPoint>,
    /// A use that conflicts with another thread's range lock.
    pub range_locked: Option<Use<'a>>,
    attempt: Attempt,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Attempt {
    /// This thread's own range locks count as far as their work has been enqueued. No later attempt can tell
    /// that the stream has waited for them, so only this one looks.
    First,
    Later,
    /// It notes even a use that must still wait, though as one that supersedes nothing. So no other stream can get
    /// ahead of it, if the stream's lock is held from now until the waits and the work are enqueued.
    Insistent,
}

impl Obstacles<'_> {
    pub fn new(attempt: Attempt) -> Self {
        Self { points: Vec::new(), range_locked: None, attempt }
    }
}

impl HazardTracker {
    #[inline]
    pub fn new(bytes: usize, home: Option<Arc<StreamClock>>) -> Self {
        let (last_use, shared_uses, awaited, range_lock_ended) = Default::default();
        let users = Mutex::new(Rank::Hazards, Users::default());
        Self { bytes, home, last_use, shared_uses, awaited, users, range_lock_ended }
    }

    /// Notes that `stream` has just allocated the memory. On the home stream, the cache alone says so.
    #[inline]
    pub fn note_allocation(&self, stream: &LockedClock<'_>) {
        if self.is_at_home_on(stream) {
            // No other thread knows of the memory yet, which is as good as its lock.
            self.last_use.set(&mut RegionLock::default(), stream.now(), true);
        } else {
            self.whole(AccessKind::Write).note_unordered(&stream.clock.sync_point());
        }
    }

    #[inline]
    fn is_at_home_on(&self, stream: &LockedClock<'_>) -> bool {
        self.home.as_ref().is_some_and(|home| Arc::ptr_eq(home, stream.clock))
    }

    #[inline]
    pub fn whole(&self, kind: AccessKind) -> Use<'_> {
        Use { tracker: self, range: ByteRange::new(0, self.bytes), kind }
    }

    /// All unfinished uses, once no other thread is enqueueing one.
    pub fn pending(&self) -> Vec<SyncPoint> {
        self.whole(AccessKind::Write).conflicts()
    }

    /// Refuses all work from now on, and waits for what there is. After an error there is no bar.
    pub fn bar(&self, reason: &'static Barred) -> Result<()> {
        self.whole(AccessKind::Write)
            .claim_for_host(Holder::Bar(reason))
            .inspect_err(|_| self.lift_bar(reason))
    }

    /// Refuses all work from now on, even after an error, and gives `follow` the work that there is.
    pub fn bar_for_good(
        &self,
        reason: &'static Barred,
        follow: &dyn Fn(&[SyncPoint]) -> Result<()>,
    ) -> Result<()> {
        let whole = self.whole(AccessKind::Write);
        whole.claim(Holder::Bar(reason), &|| follow(&whole.conflicts()))
    }

    /// For work that goes into a graph, which is otherwise refused only when the graph is replayed.
    pub fn check_mapped(&self) -> Result<()> {
        let mut refusal = None;
        self.users.lock().claims.any_against(
            ByteRange::new(0, self.bytes),
            AccessKind::Write,
            &mut |holder| {
                if let Holder::Bar(Barred { reason, is_unmapped: true }) = holder {
                    refusal = Some(error!(Busy, "{reason}"));
                }
                refusal.is_some()
            },
        );
        refusal.map_or(Ok(()), Err)
    }

    pub fn lift_bar(&self, reason: &'static Barred) {
        self.users
            .lock()
            .claims
            .remove(ByteRange::new(0, self.bytes), (Holder::Bar(reason), AccessKind::Write));
    }

    /// Lets `footprint` stand for all later `replays`, if that is worthwhile. A replay has just been enqueued on
    /// `stream`. `key` names this region to `replays`.
    pub fn let_stand(
        &self,
        footprint: &Footprint,
        replays: &Arc<Replays>,
        key: usize,
        stream: &LockedClock<'_>,
    ) -> bool {
        let mut uses = footprint.iter().map(|(range, kind)| Use { tracker: self, range, kind });
        let users = self.users.lock();
        // The cache serves that case without the heap.

        if self.is_at_home_on(stream)
            && !users.pending.is_shared()
            && uses.clone().all(Use::is_whole)
        {
            return false;
        }
        drop(users);
        let mut users = self.lock_and_invalidate();
        let is_clear = |one: Use<'_>| {
            let mut is_ordered = true;
            users.pending.conflicts(
                one.range,
                one.kind,
                &|point| stream.is_after(point),
                &mut |_, _| is_ordered = false,
            );
            is_ordered && users.claims.is_empty() && !stream.is_in_demand(one)
        };
        uses.all(is_clear) && users.pending.let_stand(footprint, replays, key)
    }

    /// Undoes [`let_stand`](Self::let_stand), if nothing else has.
    pub fn end_standing(&self, replays: &Arc<Replays>) {
        self.lock().pending.end_standing(replays);
    }

    #[inline]
    fn is_cached_otherwise(
        &self,
        range: ByteRange,
        writes: bool,
        stream: &LockedClock<'_>,
    ) -> bool {
        (range.len() == self.bytes && self.last_use.renew(stream.now(), writes))
            || self.shared_uses.covers(
                &stream.recent_uses,
                stream.now(),
                (range.start, range.end),
                writes,
            )
    }

    #[inline(never)]
    fn note_at_once_otherwise(
        &self,
        range: ByteRange,
        kind: AccessKind,
        stream: &mut LockedClock<'_>,
    ) -> bool {
        let one = Use { tracker: self, range, kind };
        self.is_cached_otherwise(range, one.is_write(), stream) || one.note_if_alone(stream)
    }

    /// Brings the pending uses up to date, and sends every use through the lock until the next is ordered.
    fn lock(&self) -> MutexGuard<'_, Users> {
        let mut users = self.users.lock();
        if let Some((epoch, writes)) = self.last_use.flush(&mut users.lock) {
            let kind = if writes { AccessKind::Write } else { AccessKind::Read };
            users.pending.renew(self.whole(kind), epoch);
        }
        users
    }

    /// For adding what later uses must see, though their streams' epochs have not ended.
    fn lock_and_invalidate(&self) -> MutexGuard<'_, Users> {
        let mut users = self.lock();
        self.shared_uses.invalidate(&mut users.lock);
        users
    }
}

impl<'a> Use<'a> {
    #[inline]
    pub(super) fn is_write(self) -> bool {
        self.kind == AccessKind::Write
    }

    #[inline]
    pub(super) fn is_whole(self) -> bool {
        self.range.len() == self.tracker.bytes
    }

    /// Whether a cache shows that the use is ordered and noted on `stream` already.
    #[inline(always)]
    pub fn is_cached(self, stream: &LockedClock<'_>) -> bool {
        self.tracker.last_use.covers(stream.now(), self.is_write())
            || self.tracker.is_cached_otherwise(self.range, self.is_write(), stream)
    }

    /// Notes the use if that plainly needs no wait, and tells whether it did. If not, [`LockedClock::order`] must.
    #[inline(always)]
    pub fn note_at_once(self, stream: &mut LockedClock<'_>) -> bool {
        self.tracker.last_use.covers(stream.now(), self.is_write())
            || self.tracker.note_at_once_otherwise(self.range, self.kind, stream)
    }

    /// Notes a use of a part that only `stream` has used, as with its own pages of a cache. Tells whether it did.
    #[inline]
    fn note_if_alone(self, stream: &mut LockedClock<'_>) -> bool {
        if self.is_whole() {
            return false;
        }
        let (users, now) = (&mut *self.tracker.lock(), stream.now());
        if !users.claims.is_empty() {
            return false;
        }
        let added = users.pending.add_if_alone(self, stream.clock, now.epoch);
        if added == Some(Added::AgainInEpoch) {
            self.cache_as_shared(users, stream);
        }
        added.is_some()
    }

    #[inline]
    fn cache_as_shared(self, users: &mut Users, stream: &mut LockedClock<'_>) {
        let (now, bytes) = (stream.now(), (self.range.start, self.range.end));
        let recent = &mut stream.recent_uses;
        self.tracker.shared_uses.add(&mut users.lock, recent, now, bytes, self.is_write());
    }

    /// Notes this use as the newest if `stream` follows all that it conflicts with, and else adds to `obstacles`.
    pub(super) fn try_note(
        self,
        stream: &mut LockedClock<'_>,
        obstacles: &mut Obstacles<'a>,
    ) -> Result<()> {
        let (tracker, mut is_ordered) = (self.tracker, true);
        let mut users = tracker.lock();
        let mut refusal = None;
        users.claims.any_against(self.range, self.kind, &mut |holder| {
            match holder {
                Holder::HostGuard => {
                    refusal = Some("the host holds a guard on this memory: drop it first")
                }
                Holder::Bar(Barred { reason, .. }) => refusal = Some(reason),
                Holder::RangeLock(thread, _) if *thread != ThreadTag::current() => {
                    obstacles.range_locked = Some(self)
                }
                Holder::RangeLock(_, clock)
                    if obstacles.attempt == Attempt::First && !Arc::ptr_eq(clock, stream.clock) =>
                {
                    obstacles.points.push(clock.sync_point());
                    is_ordered = false;
                }
                Holder::RangeLock(..) => {}
            }
            refusal.is_some()
        });
        if let Some(reason) = refusal {
            bail!(Busy, "{reason}");
        }
        users.pending.conflicts(
            self.range,
            self.kind,
            &|point| stream.is_after(point),
            &mut |point, kind| {
                self.note_wait(point, kind, &mut obstacles.points);
                is_ordered = false;
            },
        );
        if obstacles.range_locked.is_some()
            || !(is_ordered || obstacles.attempt == Attempt::Insistent)
        {
            return Ok(());
        }
        if let Some(latest) = users.pending.latest().filter(|latest| !latest.is_on(stream.clock)) {
            self.note_handover(latest);
        }
        let now = stream.now();
        users.pending.add(self, stream.clock, now.epoch, is_ordered);
        if is_ordered && users.claims.is_empty() {
            if self.is_whole() {
                tracker.last_use.set(&mut users.lock, now, self.is_write());
            }
            if users.pending.is_shared() && !(self.is_whole() && self.is_write()) {
                self.cache_as_shared(&mut users, stream);
            }
        }
        Ok(())
    }

    /// Adds an earlier use, of `kind`, to what is about to be waited for.
    fn note_wait(self, point: &SyncPoint, kind: AccessKind, points: &mut Vec<SyncPoint>) {
        point.clock.demand.note_wait(self.tracker, kind);
        if points.last() != Some(point) {
            points.push(point.clone());
        }
    }

    /// Notes work up to `point` that was enqueued with no regard to other uses.
    pub fn note_unordered(self, point: &SyncPoint) {
        self.tracker.lock_and_invalidate().pending.add_unordered(self, point);
    }

    /// Keeps other threads' conflicting uses waiting. This use was ordered under `stream`, which is still held.
    pub fn lock_range(self, stream: &LockedClock<'_>) {
        let holder = Holder::RangeLock(ThreadTag::current(), stream.clock.clone());
        self.tracker.lock_and_invalidate().claims.add(self.range, (holder, self.kind));
    }

    /// Notes the work of the range lock, now that all of it is enqueued.
    pub fn unlock_range(self, stream: &LockedClock<'_>) {
        let holder = Holder::RangeLock(ThreadTag::current(), stream.clock.clone());
        let mut users = self.tracker.lock();
        users.claims.remove(self.range, (holder, self.kind));
        // This thread may have used the bytes on other streams meanwhile.
        users.pending.add(self, stream.clock, stream.clock.epoch(), false);
        if self.is_whole() && !users.pending.is_shared() && users.claims.is_empty() {
            self.tracker.last_use.set(&mut users.lock, stream.now(), self.is_write());
        }
        if users.sleepers > 0 {
            self.tracker.range_lock_ended.notify_all();
        }
    }

    /// The unfinished uses that it conflicts with, once no other thread is enqueueing one.
    pub fn conflicts(self) -> Vec<SyncPoint> {
        self.sleep_while_range_locked();

        self.conflicts_unless(&SyncPoint::is_known_finished)
    }

    /// Whether any use that it conflicts with is noted, finished or not.
    pub fn has_conflicts(self) -> bool {
        !self.conflicts_unless(&|_| false).is_empty()
    }

    pub(super) fn conflicts_unless(self, is_settled: IsSettled<'_>) -> Vec<SyncPoint> {
        let mut points = Vec::new();
        let found = &mut |point: &SyncPoint, _| points.push(point.clone());
        self.tracker.lock().pending.conflicts(self.range, self.kind, is_settled, found);
        keep_newest(&mut points);
        points
    }

    /// As [`conflicts`](Self::conflicts), for a host that is about to wait for them and is likely to do so again.
    pub fn conflicts_to_await(self) -> Vec<SyncPoint> {
        self.sleep_while_range_locked();
        let mut points = Vec::new();
        let found = &mut |point: &SyncPoint, kind| self.note_wait(point, kind, &mut points);
        let mut users = self.tracker.lock();
        users.pending.conflicts(self.range, self.kind, &SyncPoint::is_known_finished, found);
        users.pending.latest().inspect(|latest| self.note_handover(latest));
        drop(users);
        keep_newest(&mut points);
        points
    }

    /// Keeps conflicting device work off, and waits for what there is. [`Self::remove_host_guard`]
    /// must follow, even after an error.
    pub fn add_host_guard(self) -> Result<()> {
        self.claim_for_host(Holder::HostGuard)
    }

    fn claim_for_host(self, holder: Holder) -> Result<()> {
        self.claim(holder, &|| self.conflicts_to_await().iter().try_for_each(SyncPoint::wait))
    }

    /// `follow` makes the host, or a stream, wait for the uses that conflict with this one.
    fn claim(self, holder: Holder, follow: &dyn Fn() -> Result<()>) -> Result<()> {
        let mut users = self.tracker.lock_and_invalidate();
        users.claims.add(self.range, (holder, self.kind));
        let is_own = &mut |holder: &Holder| matches!(holder, Holder::RangeLock(thread, _) if *thread == ThreadTag::current());
        if users.claims.any_against(self.range, self.kind, is_own) {
            bail!(Busy, "an enclosing with_ptrs or upload is still using this memory");
        }
        drop(users);
        // A use that was ordered before the guard came may yet take a range lock, hence the second look.
        follow().and_then(|()| follow())
    }

    pub fn remove_host_guard(self) {
        self.tracker.users.lock().claims.remove(self.range, (Holder::HostGuard, self.kind));
    }

    pub(super) fn sleep_while_range_locked(self) {
        let is_others = &mut |holder: &Holder| matches!(holder, Holder::RangeLock(thread, _) if *thread != ThreadTag::current());
        if !self.tracker.users.lock().claims.any_against(self.range, self.kind, is_others) {
            return;
        }
        interrupt_brief_captures();
        let mut users = self.tracker.users.lock();
        users.sleepers += 1;
        users = users.wait_while(&self.tracker.range_lock_ended, |users| {
            users.claims.any_against(self.range, self.kind, is_others)
        });
        users.sleepers -= 1;
    }
}

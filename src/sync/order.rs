//! Making a stream follow the work that its next operation conflicts with.

use std::sync::Arc;

use super::hazards::Retry;
use super::{HazardTracker, LockedClock, Status, StreamClock, SyncPoint, Use};
use crate::base::{AccessKind, Result, bail};

/// A stream's lock, and those of the streams that it must wait for.
type Locks<'a, 'b> = (LockedClock<'a>, Vec<LockedClock<'b>>);

impl StreamClock {
    /// Makes later work follow `points`, and notes no use. The caller keeps the stream live.
    pub fn follow(self: &Arc<Self>, points: &[SyncPoint]) -> Result<()> {
        let _current = self.context.enter_to_enqueue()?;
        points.iter().filter(|point| !point.is_on(self)).try_for_each(|point| {
            let (mut stream, mut other) = self.lock_with(std::slice::from_ref(&point.clock));
            if stream.status == Status::Capturing {
                bail!(RefusedInCapture, "another thread has begun to capture the stream");
            }
            if stream.is_after(point) {
                Ok(())
            } else {
                stream.wait_for(&mut other[0], point.epoch)
            }
        })
    }

    /// Locks `self` and the sorted `others`, all in the order of their addresses.
    fn lock_with<'a, 'b>(self: &'a Arc<Self>, others: &'b [Arc<Self>]) -> Locks<'a, 'b> {
        let (before, after) =
            others.split_at(others.partition_point(|other| Arc::as_ptr(other) < Arc::as_ptr(self)));
        let mut held = Vec::from_iter(before.iter().map(Self::lock));
        let own = self.lock();
        held.extend(after.iter().map(Self::lock));
        (own, held)
    }
}

impl LockedClock<'_> {
    /// Whether work with these uses can be enqueued at once, with no need to [`order`](Self::order) it.
    #[inline(always)]
    pub fn is_ready_for<'a>(&self, mut uses: impl Iterator<Item = Use<'a>>) -> bool {
        self.status == Status::Live
            && !self.clock.is_raw_handle_shared()
            && uses.all(|one| one.is_cached(self))
    }

    /// If the work `is_direct`, and so runs now, orders the stream after all that `uses` conflict with. The
    /// stream's context is current.
    ///
    /// `is_direct` is asked again whenever the lock has been released. Its last answer is returned.
    #[inline]
    pub fn order<'b>(
        self,
        uses: impl Iterator<Item = Use<'b>> + Clone,
        is_direct: impl Fn(&LockedClock<'_>) -> Result<bool>,
    ) -> Result<(Self, bool)> {
        let (clock, mut stream) = (self.clock, self);
        let (mut needed, mut others) = (Vec::new(), Vec::new());
        while is_direct(&stream)? {
            let order = |one: Use<'b>| match one.is_cached(&stream) {
                true => None,
                false => one.wait_for_hazards(&mut stream, &mut others).transpose(),
            };
            let Some(retry) = uses.clone().find_map(order).transpose()? else {
                return Ok((stream, true));
            };
            // The uses that this attempt has noted only cause waits that were due anyway.
            drop((stream, others));
            match retry {
                Retry::AfterRangeLocks(one) => one.sleep_while_range_locked(),
                Retry::WithLockOf(other) => {
                    needed.push(other);
                    needed.sort_unstable_by_key(Arc::as_ptr);
                }
            }
            (stream, others) = clock.lock_with(&needed);
        }
        Ok((stream, false))
    }

    /// Notes that this stream's next work needs an object, such as a library, which only its destructor waits for.
    #[inline]
    pub fn note_need_of(&mut self, object: &HazardTracker) {
        let read = object.whole(AccessKind::Read);
        if !read.is_cached(self) {
            let ordered = read.wait_for_hazards(self, &mut []);
            debug_assert!(matches!(ordered, Ok(None)), "reads do not conflict");
        }
    }
}

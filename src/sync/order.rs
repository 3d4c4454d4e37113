//! Making a stream follow the work that its next operation conflicts with.

use std::sync::Arc;

use super::hazards::Retry;
use super::{HazardTracker, LockedClock, Status, StreamClock, SyncPoint, Use};
use crate::base::{AccessKind, Result, error};

/// A stream's lock, and those of the streams that it must wait for.
type Locks<'a, 'b> = (LockedClock<'a>, Vec<LockedClock<'b>>);

impl StreamClock {
    /// Locks the stream. If the work `is_direct`, and so runs now, also orders the stream after all that
    /// `uses` conflict with. The stream's context is current.
    ///
    /// `is_direct` is asked again whenever the lock has been released. Its last answer is returned.
    #[inline(always)]
    pub fn lock_in_order<'a, 'b>(
        self: &'a Arc<Self>,
        uses: impl Iterator<Item = Use<'b>> + Clone,
        is_direct: impl Fn(&LockedClock<'_>) -> Result<bool>,
    ) -> Result<(LockedClock<'a>, bool)> {
        let stream = self.lock();
        let direct = is_direct(&stream)?;
        if !direct || uses.clone().all(|one| one.is_cached(&stream)) {
            return Ok((stream, direct));
        }
        self.wait_for_hazards(stream, uses, is_direct)
    }

    /// The rest of [`lock_in_order`](Self::lock_in_order), kept apart so that the usual case stays small.
    #[inline(never)]
    fn wait_for_hazards<'a, 'b>(
        self: &'a Arc<Self>,
        mut stream: LockedClock<'a>,
        uses: impl Iterator<Item = Use<'b>> + Clone,
        is_direct: impl Fn(&LockedClock<'_>) -> Result<bool>,
    ) -> Result<(LockedClock<'a>, bool)> {
        // The streams to wait for stay locked meanwhile, or a busy one could outrun this forever.
        let (mut needed, mut others) = (Vec::new(), Vec::new());
        loop {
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
            (stream, others) = self.lock_with(&needed);
            if !is_direct(&stream)? {
                return Ok((stream, false));
            }
        }
    }

    /// Makes later work follow `points`, and notes no use. The caller keeps the stream live.
    pub fn follow(self: &Arc<Self>, points: &[SyncPoint]) -> Result<()> {
        let _current = self.context.enter_to_enqueue()?;
        points.iter().filter(|point| !point.is_on(self)).try_for_each(|point| {
            let (mut stream, mut other) = self.lock_with(std::slice::from_ref(&point.clock));
            if stream.status == Status::Capturing {
                return Err(error!(
                    RefusedInCapture,
                    "another thread has begun to capture the stream"
                ));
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

//! Making a stream follow the work that its next operation conflicts with.

use std::sync::Arc;

use super::hazards::{Attempt, Obstacles};
use super::{HazardTracker, LockedClock, Marker, Status, StreamClock, SyncPoint, Use};
use crate::base::{AccessKind, Result, WordMap, bail};
use crate::driver::PendingWork;

/// Passes each of some items to a function, until that fails. Unlike an iterator, it can be run again through `dyn`.
pub(crate) type Visit<'a, T> = &'a dyn Fn(&mut dyn FnMut(T) -> Result<()>) -> Result<()>;

/// A stream's lock, and those of the streams that keep overtaking it.
type Locks<'a, 'b> = (LockedClock<'a>, Vec<LockedClock<'b>>);

impl StreamClock {
    /// Makes later work follow `points`, and notes no use. The caller keeps the stream live.
    pub fn follow(self: &Arc<Self>, points: &[SyncPoint]) -> Result<()> {
        let _current = self.context.enter_to_enqueue()?;
        for point in points.iter().filter(|point| !self.lock().is_after(point)) {
            let marker = point.marker()?;
            let mut stream = self.lock();
            if stream.status == Status::Capturing {
                bail!(RefusedInCapture, "another thread has begun to capture the stream");
            }
            stream.wait_for(point, &marker)?;
        }
        Ok(())
    }

    /// Locks the stream if a free can be enqueued on it now, and would follow all uses of `whole` without a wait.
    pub fn lock_for_free(self: &Arc<Self>, whole: Use<'_>) -> Result<Option<LockedClock<'_>>> {
        let Some(stream) = self.lock_unless_blocked() else { return Ok(None) };
        let elsewhere = whole.conflicts_unless(&|point| stream.is_after(point));
        let stream = if elsewhere.is_empty() {
            Some(stream)
        } else {
            drop(stream);
            elsewhere.iter().all(SyncPoint::poll).then(|| self.lock_unless_blocked()).flatten()
        };
        let Some(stream) = stream.filter(|stream| stream.status == Status::Live) else {
            return Ok(None);
        };
        if !self.is_raw_handle_shared() {
            return Ok(Some(stream));
        }
        let _current = self.context.enter_to_enqueue()?;
        Ok((!stream.is_captured_by_others()?).then_some(stream))
    }

    /// Locks `self` and `others`, which are sorted, all in the order of their addresses.
    fn lock_with<'a, 'b>(self: &'a Arc<Self>, others: &'b [SyncPoint]) -> Locks<'a, 'b> {
        let (before, after) =
            others.split_at(others.partition_point(|other| other.clock.key() < self.key()));
        let mut held = Vec::from_iter(before.iter().map(|other| other.clock.lock()));
        let own = self.lock();
        after.iter().for_each(|other| held.push(other.clock.lock()));
        (own, held)
    }
}

/// Leaves the newest point of each stream.
pub(super) fn keep_newest(points: &mut Vec<SyncPoint>) {
    if points.len() > 1 {
        let mut newest = WordMap::<u64>::default();
        for point in &*points {
            let epoch = newest.entry(point.clock.key()).or_default();
            *epoch = point.epoch.max(*epoch);
        }
        // Epochs start at 1, so a zero keeps a duplicate out.
        points.retain(|point| {
            newest.get_mut(&point.clock.key()).is_some_and(|epoch| {
                let is_newest = *epoch == point.epoch;
                *epoch = if is_newest { 0 } else { *epoch };
                is_newest
            })
        });
    }
}

impl LockedClock<'_> {
    /// Whether work whose uses are all cached can be enqueued at once, with no need to [`order`](Self::order) it.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.status == Status::Live
            && (!self.clock.is_raw_handle_shared()
                || self.has_backlog()
                || self.is_in_brief_capture())
    }

    /// If the work `is_direct`, and so runs now, orders the stream after all that `uses` conflict with. The
    /// stream's context is current.
    ///
    /// `is_direct` is asked again whenever the lock has been released. Its last answer is returned.
    pub fn order(
        self,
        uses: Visit<'_, Use<'_>>,
        is_direct: &dyn Fn(&mut LockedClock<'_>) -> Result<bool>,
    ) -> Result<(Self, bool)> {
        let (clock, mut stream) = (self.clock, self);
        let (mut rivals, mut held) = (Vec::<SyncPoint>::new(), Vec::<LockedClock<'_>>::new());
        let (mut markers, mut attempt) = (Vec::new(), Attempt::First);
        while is_direct(&mut stream)? {
            stream.wait_for_all(&mut markers)?;
            // The uses that an attempt notes before it fails only cause waits that were due anyway.
            let mut obstacles = Obstacles::new(attempt);
            uses(&mut |one| {
                if one.is_cached(&stream) {
                    Ok(())
                } else {
                    one.try_note(&mut stream, &mut obstacles)
                }
            })?;
            let Obstacles { mut points, range_locked, .. } = obstacles;
            keep_newest(&mut points);
            for point in points.iter().filter(|_| attempt == Attempt::Insistent) {
                let rival = held.iter_mut().find(|rival| point.is_on(rival.clock));
                let marker = rival.map(|rival| rival.marker_after(point.epoch)).transpose()?;
                markers.extend(
                    marker
                        .or_else(|| point.recorded_marker())
                        .map(|marker| (point.clone(), marker)),
                );
            }
            drop(held);
            if range_locked.is_none() && markers.len() == points.len() {
                return stream.wait_for_all(&mut markers).map(|()| (stream, true));
            }
            // Another stream's lock may take long to get, and its queue may be full.
            drop(stream);
            markers.clear();
            range_locked.into_iter().for_each(Use::sleep_while_range_locked);
            if attempt == Attempt::First {
                markers = points
                    .into_iter()
                    .map(|point| point.marker().map(|marker| (point, marker)))
                    .collect::<Result<_>>()?;
                attempt = Attempt::Later;
            } else {
                // Those streams used the memory again while this one's lock was released, and might do so for ever.
                for point in points {
                    if let Err(index) =
                        rivals.binary_search_by_key(&point.clock.key(), |rival| rival.clock.key())
                    {
                        rivals.insert(index, point);
                    }
                }
                attempt = Attempt::Insistent;
            }
            (stream, held) = clock.lock_with(&rivals);
        }
        Ok((stream, false))
    }

    fn wait_for_all(&mut self, markers: &mut Vec<(SyncPoint, Marker)>) -> Result<()> {
        // An earlier wait may cover a later one.
        markers.drain(..).try_for_each(|(point, marker)| {
            if self.is_after(&point) { Ok(()) } else { self.wait_for(&point, &marker) }
        })
    }

    /// Notes that this stream's next work needs an object, such as a library, which only its destructor waits for.
    #[inline(always)]
    pub fn note_need_of(&mut self, object: &HazardTracker) {
        let read = object.whole(AccessKind::Read);
        if !read.is_cached(self) {
            self.note_read(read);
        }
    }

    fn note_read(&mut self, read: Use<'_>) {
        let noted = read.try_note(self, &mut Obstacles::new(Attempt::Later));
        debug_assert!(noted.is_ok(), "no guard holds an object");
    }
}

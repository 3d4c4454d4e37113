//! The events that the crate records on a stream, for other streams and the host to wait on.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Cut, LockedClock, Status, StreamClock, SyncPoint};
use crate::base::{ErrorKind, Result, bail};
use crate::driver::{OwnedEvent, call};
use crate::sys::CUevent_flags;

/// With this many kept markers unfinished, the driver is asked whether some can be reused.
const FEWEST_WORTH_A_QUERY: usize = 32;
/// The driver blocks once about a thousand things are enqueued on a stream.
const MOST_FOR_FUTURES: usize = 128;
/// The markers of a capture never finish, so beyond this many the oldest is reused.
const MOST_IN_A_CAPTURE: usize = 4096;

/// An event that follows a stream's work up to `epoch`, and no later work. It is not recorded again while this lives.
#[derive(Clone)]
pub(crate) struct Marker {
    pub event: Arc<OwnedEvent>,
    pub epoch: u64,
}

#[derive(Default)]
pub(super) struct Markers {
    /// Oldest first. Each stays where it is until the host knows it to be reached.
    kept: VecDeque<Marker>,
    /// The last one that was recorded because somebody asked. The next request moves it.
    requested: Option<Marker>,
    /// The number of kept markers at which to query again.
    next_query: usize,
    /// The epochs of the unfinished markers that were recorded only because other code may have enqueued work.
    for_futures: Vec<u64>,
    /// The epochs of the waits for a value that may not have ended, oldest first.
    wait_values: VecDeque<u64>,
}

impl Markers {
    /// The earliest marker that covers `epoch`.
    fn find(&self, epoch: u64) -> Option<&Marker> {
        let kept = self.kept.get(self.kept.partition_point(|marker| marker.epoch < epoch));
        let requested = self.requested.as_ref().filter(|marker| marker.epoch >= epoch);
        kept.into_iter().chain(requested).min_by_key(|marker| marker.epoch)
    }

    /// As `find`, but the marker stays where it is, so that polling it again and again makes progress.
    pub fn find_and_keep(&mut self, epoch: u64, finished: u64) -> Option<Marker> {
        let found = self.find(epoch)?.clone();
        if let Some(marker) = self.requested.take_if(|marker| marker.epoch == found.epoch) {
            self.requested = self.take_reached(finished);
            self.kept.insert(self.kept.partition_point(|kept| kept.epoch < marker.epoch), marker);
        }
        Some(found)
    }

    /// The epoch of the oldest wait for a value after `finished`.
    pub fn first_wait_value(&mut self, finished: u64) -> Option<u64> {
        self.wait_values.drain(..self.wait_values.partition_point(|&wait| wait <= finished));
        self.wait_values.front().copied()
    }

    fn take_reached(&mut self, finished: u64) -> Option<Marker> {
        (self.kept.front()?.epoch <= finished).then(|| self.kept.pop_front())?
    }

    fn newest(&self) -> Option<&Marker> {
        self.kept.back().into_iter().chain(&self.requested).max_by_key(|marker| marker.epoch)
    }
}

impl SyncPoint {
    /// The earliest marker that covers the work. Only if there is none does this take the stream's lock.
    pub fn marker(&self) -> Result<Marker> {
        let found = self.recorded_marker();
        found.map_or_else(|| self.clock.lock().marker_after(self.epoch), Ok)
    }

    /// As [`marker`](Self::marker), but gives None while the driver has another thread blocked on the stream.
    pub fn marker_unless_blocked(&self) -> Result<Option<Marker>> {
        if let Some(found) = self.recorded_marker() {
            return Ok(Some(found));
        }
        let Some(mut stream) = self.clock.lock_unless_blocked() else {
            self.clock.demand.ask_for_marker();
            return Ok(None);
        };
        stream.marker_after(self.epoch).map(Some)
    }

    /// For a future that has no marker yet. It records one only where that cannot block.
    pub(super) fn late_marker(&self) -> Result<Option<Marker>> {
        let markers = self.clock.markers.lock();
        let (found, newest) = (markers.find(self.epoch).cloned(), markers.newest().cloned());
        drop(markers);
        if found.is_some() || !newest.map_or(Ok(true), |newest| self.clock.query(&newest))? {
            return Ok(found);
        }
        match self.clock.try_lock().map(|mut stream| stream.marker_after(self.epoch)) {
            Some(Err(error)) if error.kind() == ErrorKind::RefusedInCapture => Ok(None),
            marker => marker.transpose(),
        }
    }

    pub(super) fn recorded_marker(&self) -> Option<Marker> {
        self.clock.markers.lock().find(self.epoch).cloned()
    }
}

impl StreamClock {
    /// All work of a stream whose last handle is gone. Once that is known finished, asking again costs nothing.
    pub fn last_work_if_dropped(self: &Arc<Self>) -> SyncPoint {
        let is_destroyed = self.try_lock().is_some_and(|stream| stream.status == Status::Destroyed);
        let last = self.markers.lock().newest().filter(|_| is_destroyed).map(|marker| marker.epoch);
        SyncPoint { clock: self.clone(), epoch: last.unwrap_or(self.epoch()) }
    }
}

impl LockedClock<'_> {
    /// The earliest marker that covers the work of `epoch` enqueued so far.
    pub fn marker_after(&mut self, epoch: u64) -> Result<Marker> {
        let mut markers = self.clock.markers.lock();
        if let Some(found) = markers.find(epoch) {
            return Ok(found.clone());
        }
        if let Some(last) = markers.newest().filter(|_| self.is_frozen()) {
            let marker = Marker { event: last.event.clone(), epoch: self.end_epoch() };
            return Ok(markers.requested.insert(marker).clone());
        }
        let spare = markers.requested.take();
        drop(markers);
        let marker = self.record(spare)?;
        Ok(self.clock.markers.lock().requested.insert(marker).clone())
    }

    /// A marker that covers all of the stream's work, other code's too, for a future. Gives None if the future must
    /// do with a later one, since more events would fill the driver's queue.
    pub fn marker_for_future(&mut self) -> Result<Option<Marker>> {
        self.flush(Cut::Synchronization);
        if !self.clock.is_raw_handle_shared() && self.range_locks == 0 {
            return self.marker_after(self.last_work).map(Some);
        }
        // Other code may have enqueued anything since the last future, so each needs an event of its own.
        let (finished, mut markers) = (self.clock.finished(), self.clock.markers.lock());
        markers.for_futures.retain(|&epoch| epoch > finished);
        let newest =
            markers.newest().filter(|_| markers.for_futures.len() >= MOST_FOR_FUTURES).cloned();
        drop(markers);
        if !newest.map_or(Ok(true), |newest| self.clock.query(&newest))? {
            self.future_without_marker = self.clock.epoch();
            return Ok(None);
        }
        let marker = self.marker_after(self.clock.epoch())?;
        self.clock.markers.lock().for_futures.push(marker.epoch);
        Ok(Some(marker))
    }

    /// Call before the crate enqueues work on a stream that other code has, so that no future covers that work.
    #[inline]
    pub fn mark_for_futures(&mut self) -> Result<()> {
        if self.future_without_marker == self.clock.epoch() {
            self.keep_marker().map(drop)
        } else {
            Ok(())
        }
    }

    /// Records a marker that stays where it is until it is reached, so that no wait for the work so far covers more.
    pub fn keep_marker(&mut self) -> Result<Marker> {
        let spare = self.spare_marker()?;
        let marker = self.record(spare)?;
        self.clock.markers.lock().kept.push_back(marker.clone());
        Ok(marker)
    }

    /// Call before enqueueing a wait for a value. Whoever ends that wait may first have to wait for the stream's
    /// earlier work, and must not wait for more.
    pub fn begin_wait_value(&mut self) -> Result<()> {
        self.keep_marker()?;
        self.begin_work();
        let mut markers = self.clock.markers.lock();
        markers.first_wait_value(self.clock.finished());
        markers.wait_values.push_back(self.last_work);
        Ok(())
    }

    fn spare_marker(&mut self) -> Result<Option<Marker>> {
        let mut markers = self.clock.markers.lock();
        let count = markers.kept.len();
        if self.clock.is_for_capture {
            return Ok((count >= MOST_IN_A_CAPTURE).then(|| markers.kept.pop_front()).flatten());
        }
        let spare = markers.take_reached(self.clock.finished());
        if spare.is_some() || count < markers.next_query.max(FEWEST_WORTH_A_QUERY) {
            return Ok(spare);
        }
        // Either half of them become spare, or twice as many are needed for the next query.
        let middle = markers.kept[count / 2].clone();
        drop(markers);
        let is_reached = self.clock.query(&middle)?;
        if is_reached {
            self.clock.demand.polled.store(middle.epoch, Ordering::Relaxed);
        }
        let mut markers = self.clock.markers.lock();
        markers.next_query = if is_reached { count } else { 2 * count };
        Ok(markers.take_reached(self.clock.finished()))
    }

    fn record(&mut self, spare: Option<Marker>) -> Result<Marker> {
        let context = &self.clock.context;
        let cu = context.enter_to_enqueue()?;
        if self.is_captured_by_others()? {
            bail!(
                RefusedInCapture,
                "this must wait for a stream that other code is capturing: try again afterwards"
            );
        }
        let event =
            match spare.map(|spare| spare.event).take_if(|event| Arc::get_mut(event).is_some()) {
                Some(unshared) => unshared,
                None => Arc::new(context.create_event(CUevent_flags::CU_EVENT_DISABLE_TIMING.0)?),
            };
        let epoch = self.end_epoch();
        // SAFETY: both handles are live and of the current context.
        unsafe { call!(cu, cuEventRecord(event.raw(), self.clock.raw())) }?;
        Ok(Marker { event, epoch })
    }

    /// Makes later work here follow `marker`, which is on `other`'s stream. This stream's context is current.
    pub(super) fn wait_for(&mut self, other: &SyncPoint, marker: &Marker) -> Result<()> {
        let (driver, stream) = (self.clock.context.driver, self.clock.raw());
        self.begin_work();
        // SAFETY: both handles are live.
        unsafe { call!(driver, cuStreamWaitEvent(stream, marker.event.raw(), 0)) }?;
        self.note_wait(&SyncPoint { clock: other.clock.clone(), epoch: marker.epoch });
        Ok(())
    }
}

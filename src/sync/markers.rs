//! The events that the crate records on a stream, for other streams and the host to wait on.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{LockedClock, SyncPoint};
use crate::base::{Result, bail};
use crate::driver::{OwnedEvent, call};
use crate::sys::CUevent_flags;

/// With this many kept markers unfinished, the driver is asked whether some can be reused.
const FEWEST_WORTH_A_QUERY: usize = 32;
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

    pub(super) fn recorded_marker(&self) -> Option<Marker> {
        self.clock.markers.lock().find(self.epoch).cloned()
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

    /// A marker that covers all of the stream's work, other code's too.
    pub fn marker_after_all(&mut self) -> Result<Marker> {
        let is_all_known = !self.clock.is_raw_handle_shared() && self.range_locks == 0;
        self.marker_after(if is_all_known { self.last_work } else { self.clock.epoch() })
    }

    /// Records a marker that stays where it is until it is reached, so that no wait for the work so far covers more.
    pub fn keep_marker(&mut self) -> Result<Marker> {
        let spare = self.spare_marker()?;
        let marker = self.record(spare)?;
        self.clock.markers.lock().kept.push_back(marker.clone());
        Ok(marker)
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

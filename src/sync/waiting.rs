//! How the host learns that a stream's work has finished.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Cut, LockedClock, Marker, Status, StreamClock, SyncPoint, interrupt_brief_captures};
use crate::base::{Error, ErrorKind, Result, error};
use crate::driver::{PendingWork, call, is_ready, process, report};
use crate::sys::{CUevent, CUresult, Driver, Function};

impl StreamClock {
    /// The caller's handle keeps the stream live.
    pub fn synchronize(self: &Arc<Self>) -> Result<()> {
        // SAFETY: the stream is live and in no capture.
        let wait =
            |cu: &Driver| unsafe { call!(cu, cuStreamSynchronize(self.raw())) }.map(|()| true);
        process::check_usable()?;
        self.flush(Cut::Synchronization);
        self.query_or_sync("wait for", &wait).map(drop)
    }

    /// The caller's handle keeps the stream live.
    pub fn is_idle(self: &Arc<Self>) -> Result<bool> {
        let query = |cu: &Driver| {
            // The driver makes a query wait for a thread that the stream's full queue has blocked.
            let Some(_stream) = self.lock_unless_blocked() else { return Ok(false) };
            // SAFETY: the stream is live and in no capture.
            is_ready(unsafe { cu.cuStreamQuery(self.raw()) }, Function::cuStreamQuery)
        };
        process::check_usable()?;
        interrupt_brief_captures();
        if self.is_in_step() {
            let Some(mut stream) = self.lock_unless_blocked() else { return Ok(false) };
            stream.flush(Cut::Synchronization);
        }
        self.query_or_sync("query", &query)
    }

    /// Has `ask` tell whether the stream is idle, and remembers it if so.
    fn query_or_sync(
        self: &Arc<Self>,
        verb: &str,
        ask: &dyn Fn(&Driver) -> Result<bool>,
    ) -> Result<bool> {
        let cu = self.context.enter()?;
        let captured = || {
            error!(
                RefusedInCapture,
                "cannot {verb} a stream while it is being captured: its work runs at replay"
            )
        };
        let outcome = self.captures.while_none(|| {
            // SAFETY: the caller's handle keeps the stream live.
            if self.is_raw_handle_shared() && unsafe { self.ask_if_captured() }? {
                return Err(captured());
            }
            let covered = self.end_epoch_unless_blocked();
            let is_idle = ask(&cu)?;
            if is_idle {
                covered.note_finished();
            }
            Ok(is_idle)
        });
        outcome.unwrap_or_else(|| Err(captured()))
    }

    /// Whether one of this stream's markers is reached. Remembers it if so.
    pub(super) fn query(self: &Arc<Self>, marker: &Marker) -> Result<bool> {
        let (cu, event) = (self.context.enter()?, marker.event.raw());
        // SAFETY: the marker keeps the event live and where it is, and it was recorded outside any capture.
        let is_reached = is_ready(unsafe { cu.cuEventQuery(event) }, Function::cuEventQuery)?;
        if is_reached {
            // SAFETY: as above.
            unsafe { confirm_reached(&cu, event) }?;
            SyncPoint { clock: self.clone(), epoch: marker.epoch }.note_finished();
        }
        Ok(is_reached)
    }
}

impl LockedClock<'_> {
    /// For work that no marker covers yet: learns whether it has finished, or leaves a marker for the next poll.
    fn poll(&mut self, epoch: u64) -> Result<()> {
        let cu = self.clock.context.enter()?;
        if self.is_frozen() {
            let marker = self.marker_after(epoch)?;
            return self.clock.query(&marker).map(drop);
        }
        if self.is_captured_by_others()? {
            return Ok(());
        }
        self.flush(Cut::Synchronization);
        // SAFETY: the stream is live and in no capture, as was checked under this lock.
        if is_ready(unsafe { cu.cuStreamQuery(self.clock.raw()) }, Function::cuStreamQuery)? {
            SyncPoint { clock: self.clock.clone(), epoch: self.end_epoch() }.note_finished();
            return Ok(());
        }
        self.keep_marker().map(drop)
    }
}

impl SyncPoint {
    /// Blocks until the work has finished. With no marker right after it, the wait covers later work too.
    pub fn wait(&self) -> Result<()> {
        if self.is_known_finished() {
            return Ok(());
        }
        let cu = self.clock.context.enter()?;
        let marker = self.marker()?;
        // SAFETY: the marker keeps the event live.
        unsafe { call!(cu, cuEventSynchronize(marker.event.raw())) }?;
        Self { clock: self.clock.clone(), epoch: marker.epoch }.note_finished();
        Ok(())
    }

    /// Learns what it can from a marker that is there already.
    pub(super) fn poll_if_marked(&self) {
        let is_worthwhile = !self.is_known_finished() && !self.clock.is_for_capture;
        if let Some(marker) = is_worthwhile.then(|| self.recorded_marker()).flatten()
            && matches!(self.clock.query(&marker).map_err(is_over_after), Ok(true))
        {
            self.clock.demand.polled.store(marker.epoch, Ordering::Relaxed);
        }
    }

    /// As `poll`, but asks the driver only about a stream that is gone.
    pub(super) fn poll_if_destroyed(&self) -> bool {
        let is_destroyed =
            || self.clock.try_lock().is_some_and(|locked| locked.status == Status::Destroyed);
        self.is_known_finished() || (is_destroyed() && self.poll())
    }
}

impl PendingWork for SyncPoint {
    fn position(&self) -> (usize, u64) {
        (self.clock.key(), self.epoch)
    }

    fn is_known_finished(&self) -> bool {
        self.is_known_finished()
    }

    fn may_need_the_host(&self) -> bool {
        self.clock
            .markers
            .lock()
            .first_wait_value(self.clock.finished())
            .is_some_and(|wait| wait <= self.epoch)
    }

    fn poll(&self) -> bool {
        if self.is_known_finished() {
            return true;
        }
        let marker = self.clock.markers.lock().find_and_keep(self.epoch, self.clock.finished());
        let polled = match marker {
            Some(marker) => self.clock.query(&marker).map(drop),
            None => self.clock.try_lock().map_or(Ok(()), |mut locked| locked.poll(self.epoch)),
        };
        polled.map_or_else(is_over_after, |()| self.is_known_finished())
    }

    fn wait_in_drop(&self) -> bool {
        self.wait().map_or_else(is_over_after, |()| true)
    }
}

/// Takes an error met while waiting on nobody's behalf. After a fault, or once the driver has shut down at
/// exit, the device runs nothing more, so the work is over; the user's own next call will report that.
fn is_over_after(error: Error) -> bool {
    match error.kind() {
        ErrorKind::Fault => return true,
        _ if error.has_code(CUresult::CUDA_ERROR_DEINITIALIZED) => return true,
        ErrorKind::Busy | ErrorKind::RefusedInCapture => {}
        _ => report(Err(error)),
    }
    false
}

/// Waits for an event that a query found reached. `compute-sanitizer` counts only the wait as order,
/// and would report the races that the query rules out.
///
/// # Safety
/// The event is live.
pub(crate) unsafe fn confirm_reached(cu: &Driver, event: CUevent) -> Result<()> {
    // SAFETY: as the caller promises.
    unsafe { call!(cu, cuEventSynchronize(event)) }
}

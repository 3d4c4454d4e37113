//! How the host learns that a stream's work has finished.

use std::sync::Arc;

use super::{LockedClock, Status, StreamClock, SyncPoint};
use crate::base::{Error, ErrorKind, Result, bail};
use crate::driver::{Current, PendingWork, call, is_ready, report};
use crate::sys::{CUevent, CUresult, Driver, Function};

impl StreamClock {
    pub fn synchronize(self: &Arc<Self>) -> Result<()> {
        let cu = self.context.enter()?;
        let mut locked = self.lock();
        locked.refuse_if_captured("wait for")?;
        let epoch = locked.end_epoch();
        locked.host_waits += 1;
        drop(locked);
        // SAFETY: the caller's handle keeps the stream live, and `host_waits` holds captures off.
        let result = unsafe { call!(cu, cuStreamSynchronize(self.raw())) };
        let mut locked = self.lock();
        locked.host_waits -= 1;
        locked.wake_sleepers();
        result.map(|()| self.note_finished(epoch))
    }

    pub fn is_idle(self: &Arc<Self>) -> Result<bool> {
        let cu = self.context.enter()?;
        let mut locked = self.lock();
        locked.refuse_if_captured("query")?;
        locked.query(&cu)
    }
}

impl LockedClock<'_> {
    fn refuse_if_captured(&self, verb: &str) -> Result<()> {
        if self.status == Status::Capturing || self.is_captured_by_others()? {
            bail!(
                RefusedInCapture,
                "cannot {verb} a stream while it is being captured: its work runs at replay"
            );
        }
        Ok(())
    }

    fn query(&mut self, cu: &Current) -> Result<bool> {
        // SAFETY: callers have checked, under this lock, that the stream is live and not captured.
        let code = unsafe { cu.cuStreamQuery(self.clock.raw()) };
        let idle = is_ready(code, Function::cuStreamQuery)?;
        if idle {
            let epoch = self.end_epoch();
            self.clock.note_finished(epoch);
        }
        Ok(idle)
    }

    fn query_event(&self, cu: &Current, (event, epoch): (CUevent, u64)) -> Result<bool> {
        // SAFETY: the event is this clock's own, and was recorded outside any capture.
        let reached = is_ready(unsafe { cu.cuEventQuery(event) }, Function::cuEventQuery)?;
        if reached {
            // SAFETY: as above, and the lock keeps it from being recorded anew.
            unsafe { confirm_reached(cu, event) }?;
            self.clock.note_finished(epoch);
        }
        Ok(reached)
    }

    /// Learns what it can about `epoch` without waiting.
    fn poll(&mut self, epoch: u64) -> Result<()> {
        let cu = self.clock.context.enter()?;
        if self.is_frozen() {
            let event = self.event_after(epoch)?;
            return self.query_event(&cu, event).map(drop);
        }
        if self.is_captured_by_others()? {
            return Ok(());
        }
        if let Some(polled) =
            self.poll_event.as_ref().filter(|polled| polled.epoch > self.clock.finished())
            && (!self.query_event(&cu, (polled.event.raw(), polled.epoch))?
                || polled.epoch >= epoch)
        {
            return Ok(());
        }
        if self.query(&cu)? {
            return Ok(());
        }
        let mut polled = self.poll_event.take();
        let recorded = self.record(&mut polled);
        self.poll_event = polled;
        recorded.map(drop)
    }
}

impl SyncPoint {
    /// Blocks until the work has finished. The wait may cover later work on that stream too.
    pub fn wait(&self) -> Result<()> {
        if self.is_known_finished() {
            return Ok(());
        }
        let cu = self.clock.context.enter()?;
        let (event, epoch) = self.clock.lock().event_after(self.epoch)?;
        // SAFETY: the clock keeps the event live. Recording it anew only moves it later.
        unsafe { call!(cu, cuEventSynchronize(event)) }?;
        self.clock.note_finished(epoch);
        Ok(())
    }

    /// As `poll`, but asks the driver only about a stream that is gone.
    pub fn poll_if_destroyed(&self) -> bool {
        self.poll_if(|locked| locked.status == Status::Destroyed)
    }

    fn poll_if(&self, worthwhile: impl FnOnce(&LockedClock<'_>) -> bool) -> bool {
        if !self.is_known_finished()
            && let Some(mut locked) = self.clock.try_lock().filter(worthwhile)
            && let Err(error) = locked.poll(self.epoch)
        {
            drop(locked);
            return is_over_after(error);
        }
        self.is_known_finished()
    }
}

impl PendingWork for SyncPoint {
    fn position(&self) -> (usize, u64) {
        (Arc::as_ptr(&self.clock).addr(), self.epoch)
    }

    fn is_known_finished(&self) -> bool {
        self.is_known_finished()
    }

    fn poll(&self) -> bool {
        self.poll_if(|_| true)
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

//! How the host learns that a stream's work has finished.

use super::clock::LockedClock;
use super::{StreamClock, SyncPoint};
use crate::context::Current;
use crate::driver::release::report;
use crate::driver::{call, is_ready};
use crate::error::error;
use crate::sys::{CUevent, CUresult, Driver, Function};
use crate::{Error, ErrorKind, Result};

impl StreamClock {
    pub fn synchronize(&self) -> Result<()> {
        let cu = self.context.enter()?;
        let mut locked = self.lock();
        locked.refuse_if_captured("wait for")?;
        let epoch = locked.advance();
        locked.host_waits += 1;
        drop(locked);
        // SAFETY: the caller's handle keeps the stream live, and `host_waits` holds captures off.
        let result = unsafe { call!(cu, cuStreamSynchronize(self.raw())) };
        let mut locked = self.lock();
        locked.host_waits -= 1;
        locked.wake_sleepers();
        result.map(|()| self.note_finished(epoch))
    }

    pub fn is_idle(&self) -> Result<bool> {
        let cu = self.context.enter()?;
        let mut locked = self.lock();
        locked.refuse_if_captured("query")?;
        locked.query(&cu)
    }
}

impl LockedClock<'_> {
    fn refuse_if_captured(&self, verb: &str) -> Result<()> {
        if self.recording.is_some() || self.is_captured_by_others()? {
            return Err(error!(
                RefusedInCapture,
                "cannot {verb} a stream while it is being captured: its work runs at replay"
            ));
        }
        Ok(())
    }

    fn query(&mut self, cu: &Current) -> Result<bool> {
        // SAFETY: callers have checked, under this lock, that the stream is live and not captured.
        let code = unsafe { cu.cuStreamQuery(self.clock.raw()) };
        let idle = is_ready(code, Function::cuStreamQuery)?;
        if idle {
            let epoch = self.advance();
            self.clock.note_finished(epoch);
        }
        Ok(idle)
    }

    fn query_event(&self, cu: &Current, (event, epoch): (CUevent, u64)) -> Result<bool> {
        // SAFETY: the event is this timeline's own, and was recorded outside any capture.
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
            let fence = self.fence(epoch)?;
            return self.query_event(&cu, fence).map(drop);
        }
        if self.is_captured_by_others()? {
            return Ok(());
        }
        if let Some(probe) = self.probe.as_ref().filter(|probe| probe.epoch > self.clock.finished())
            && (!self.query_event(&cu, (probe.event.raw(), probe.epoch))? || probe.epoch >= epoch)
        {
            return Ok(());
        }
        if self.query(&cu)? {
            return Ok(());
        }
        let mut probe = self.probe.take();
        let recorded = self.record(&mut probe);
        self.probe = probe;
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
        let (event, epoch) = self.clock.lock().fence(self.epoch)?;
        // SAFETY: the timeline keeps the event live. Recording it anew only moves it later.
        unsafe { call!(cu, cuEventSynchronize(event)) }?;
        self.clock.note_finished(epoch);
        Ok(())
    }

    /// Whether the device is done with the work, as far as can be told without blocking.
    pub fn poll(&self) -> bool {
        self.poll_if(|_| true)
    }

    /// As `poll`, but asks the driver only about a stream that is gone.
    pub fn poll_if_closed(&self) -> bool {
        self.poll_if(|locked| locked.closed)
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

    /// As `wait`, for a drop: tells whether the device is done with the work.
    pub fn wait_in_drop(&self) -> bool {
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

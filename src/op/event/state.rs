//! What is known of where an event was last recorded, and the host's waits for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::base::{Error, ErrorKind, Mutex, MutexGuard, Rank, Result, error};
use crate::driver::{OwnedEvent, process};
use crate::sync::{SyncPoint, VectorClock, confirm_reached};
use crate::sys::{CUevent, Driver};

pub(super) const RECORD_AT_REPLAY: &str = "Stream::record_external makes each replay record it";

/// What all handles to one event share.
pub(crate) struct EventState {
    pub raw: OwnedEvent,
    /// Other code or a graph has the handle, and may record the event at any time.
    is_raw_handle_shared: AtomicBool,
    /// Held around each driver call that records the event or makes a stream wait for it.
    pub(in crate::op) last: Mutex<LastRecord>,
}

#[derive(Default)]
pub(in crate::op) struct LastRecord {
    pub point: Option<SyncPoint>,
    /// What that stream had waited for by then.
    pub follows: VectorClock,
    /// Whether the capture that the event was recorded in, if any, is still under way.
    pub capture: Option<Arc<AtomicBool>>,
    pub count: u64,
    pub host_waits: usize,
}

impl EventState {
    pub fn new(raw: OwnedEvent) -> Self {
        let last = Mutex::new(Rank::Event, LastRecord::default());
        Self { raw, is_raw_handle_shared: AtomicBool::new(false), last }
    }

    pub fn share_raw_handle(&self) -> CUevent {
        self.is_raw_handle_shared.store(true, Ordering::Relaxed);
        self.raw.raw()
    }

    pub fn is_raw_handle_shared(&self) -> bool {
        self.is_raw_handle_shared.load(Ordering::Relaxed)
    }

    /// Names the capture that it was last recorded in.
    pub fn capture(&self) -> Option<Arc<AtomicBool>> {
        self.last.lock().capture.clone()
    }

    pub fn check_not_captured(&self, verb: &str) -> Result<()> {
        self.lock_if_not_captured(verb).map(drop)
    }

    fn lock_if_not_captured(&self, verb: &str) -> Result<MutexGuard<'_, LastRecord>> {
        process::check_usable()?;
        let last = self.last.lock();
        if self.is_captured(&last) { Err(only_captured(verb)) } else { Ok(last) }
    }

    /// Other code may have recorded the event since. Once the capture has ended, asking the driver does no harm.
    pub(super) fn is_captured(&self, last: &LastRecord) -> bool {
        last.capture.is_some() && (!self.is_raw_handle_shared() || last.is_in_live_capture())
    }

    pub(super) fn trusted_point<'a>(&self, last: &'a LastRecord) -> Option<&'a SyncPoint> {
        last.point.as_ref().filter(|_| !self.is_raw_handle_shared())
    }

    /// Has `ask` tell whether the event is reached, and remembers it if so.
    pub fn query_or_sync(
        &self,
        verb: &str,
        ask: impl FnOnce(&Driver, CUevent) -> Result<bool>,
    ) -> Result<bool> {
        let cu = self.raw.context().enter()?;
        let mut last = self.lock_if_not_captured(verb)?;
        let count = last.count;
        last.host_waits += 1;
        drop(last);
        let reached = ask(&cu, self.raw.raw());
        let mut last = self.last.lock();
        last.host_waits -= 1;
        let reached = reached.map_err(|error| last.explain(error, verb));
        // If it was recorded anew meanwhile, the answer may be about either record.
        if let (Ok(true), Some(point)) = (&reached, self.trusted_point(&last))
            && last.count == count
        {
            // SAFETY: the event is live, and the lock keeps it from being recorded anew.
            unsafe { confirm_reached(&cu, self.raw.raw()) }?;
            point.clock.note_finished(point.epoch);
        }
        drop(last);
        self.raw.context().collect_deferred();
        reached
    }
}

impl LastRecord {
    pub fn is_in_live_capture(&self) -> bool {
        self.capture.as_ref().is_some_and(|is_live| is_live.load(Ordering::Relaxed))
    }

    /// The driver calls an event from a finished capture an invalid value.
    pub fn explain(&self, error: Error, verb: &str) -> Error {
        let is_from_capture = self.capture.is_some() && error.kind() == ErrorKind::InvalidInput;
        if is_from_capture { only_captured(verb) } else { error }
    }
}

fn only_captured(verb: &str) -> Error {
    error!(
        RefusedInCapture,
        "cannot {verb} an event that was last recorded in a capture, where it only orders the graph's \
         nodes; {RECORD_AT_REPLAY}"
    )
}

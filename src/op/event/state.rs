//! What is known of where an event was last recorded, and the host's waits for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::base::{Error, ErrorKind, Mutex, MutexGuard, Rank, Result, error};
use crate::driver::{OwnedEvent, process};
use crate::sync::{Marker, SyncPoint, Watcher, confirm_reached, fail_watch, stop_watching_event};
use crate::sys::{CUevent, Driver};

pub(super) const RECORD_AT_REPLAY: &str = "Stream::record_external makes each replay record it";

/// What all handles to one event share.
pub(crate) struct EventState {
    pub raw: Arc<OwnedEvent>,
    /// Other code or a graph has the handle, and may record the event at any time.
    is_raw_handle_shared: AtomicBool,
    /// Never held across a call that records the event or makes a stream wait for it, since the driver may block there.
    pub(in crate::op) last: Mutex<LastRecord>,
}

#[derive(Default)]
pub(in crate::op) struct LastRecord {
    pub point: Option<SyncPoint>,
    /// The epoch of a record that futures may still await through this very event.
    watched: Option<u64>,
    /// Whether the capture that the event was recorded in, if any, is still under way.
    pub capture: Option<Arc<AtomicBool>>,
    pub count: u64,
    pub host_waits: usize,
    /// The calls under way that record the event or make a stream wait for it, and how many of them record it.
    calls: usize,
    pub records: usize,
    /// One of them records it in a capture.
    is_entering_capture: bool,
}

/// What a driver call does with an event.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::op) enum Verb {
    Wait,
    Record,
    RecordInCapture,
}

/// Counts a call as under way. Drop it after the lock that came with it.
pub(in crate::op) struct Call<'a>(&'a EventState, Verb);

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let mut last = self.0.last.lock();
        last.calls -= 1;
        last.records -= usize::from(self.1 != Verb::Wait);
        last.is_entering_capture = false;
    }
}

impl EventState {
    /// A record in a capture overlaps no other call, since a stream that waited for it would join the capture.
    pub(in crate::op) fn begin_call(&self, verb: Verb) -> (Call<'_>, MutexGuard<'_, LastRecord>) {
        let mut last = self.last.lock();
        while last.is_entering_capture || (verb == Verb::RecordInCapture && last.calls > 0) {
            drop(last);
            std::thread::yield_now();
            last = self.last.lock();
        }
        last.calls += 1;
        last.records += usize::from(verb != Verb::Wait);
        last.is_entering_capture = verb == Verb::RecordInCapture;
        (Call(self, verb), last)
    }

    pub fn new(raw: OwnedEvent) -> Self {
        let last = Mutex::new(Rank::LastRecord, LastRecord::default());
        Self { raw: Arc::new(raw), is_raw_handle_shared: AtomicBool::new(false), last }
    }

    pub fn share_raw_handle(&self) -> CUevent {
        self.is_raw_handle_shared.store(true, Ordering::Relaxed);
        if !process::is_forked() {
            let mut last = self.last.lock();
            let stopped = last.stop_watching();
            if let (Err(error), Some(epoch)) = (stopped, last.watched.take()) {
                drop(last);
                fail_watch(epoch, error);
            }
        }
        self.raw.raw()
    }

    /// Starts to watch the work before the last record. Gives None if the crate does not know that work.
    pub fn watch(&self) -> Result<Option<Watcher>> {
        let mut last = self.lock_if_not_captured("await")?;
        let Some(SyncPoint { clock, epoch }) = self.trusted_point(&last).cloned() else {
            return Ok(None);
        };
        last.watched = Some(epoch);
        Ok(Some(Watcher::new(
            SyncPoint { clock, epoch },
            Some(Marker { event: self.raw.clone(), epoch }),
        )))
    }

    pub fn is_raw_handle_shared(&self) -> bool {
        self.is_raw_handle_shared.load(Ordering::Relaxed)
    }

    /// Names the capture that it was last recorded in.
    pub fn capture(&self) -> Option<Arc<AtomicBool>> {
        self.last.lock().capture.clone()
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
        let (count, point) = (last.count, self.trusted_point(&last).cloned());
        last.host_waits += 1;
        drop(last);
        let reached = ask(&cu, self.raw.raw());
        let mut last = self.last.lock();
        last.host_waits -= 1;
        let reached = reached.map_err(|error| last.explain(error, verb));
        // If it was recorded anew meanwhile, the answer may be about either record.
        if let (Ok(true), Some(point)) = (&reached, point)
            && last.count == count
            && !self.is_raw_handle_shared()
        {
            // SAFETY: the event is live, and the lock keeps a new record from beginning.
            unsafe { confirm_reached(&cu, self.raw.raw()) }?;
            point.note_finished();
        }
        drop(last);
        self.raw.context().collect_deferred_after_wait();
        reached
    }
}

impl LastRecord {
    /// Call before the event moves.
    pub fn stop_watching(&mut self) -> Result<()> {
        self.watched.map_or(Ok(()), stop_watching_event)?;
        self.watched = None;
        Ok(())
    }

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

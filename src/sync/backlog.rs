//! Work that a step has ordered and noted, but has not yet given to the driver.
//!
//! To the trackers such work is enqueued. That holds because the backlog is *flushed* before the stream's epoch ends
//! and before anything else is enqueued, by whichever thread has the stream's lock.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{LockedClock, StreamClock, interrupt_brief_captures};
use crate::driver::process::ThreadTag;

/// Why a backlog is flushed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cut {
    /// The step or its chunk is complete.
    Complete,
    Synchronization,
    Transfer,
    OtherCode,
    Free,
    OtherThread,
    Other,
}

/// Neither method can fail, since the caller may be any drop or query. Errors are kept for the step.
pub(crate) trait Backlog: Any + Send {
    fn flush(&mut self, stream: &mut LockedClock<'_>, cut: Cut);

    /// Ends the driver's capture, and adds what it has to the backlog.
    fn end_brief_capture(&mut self, stream: &mut LockedClock<'_>);
}

/// What a stream knows of the step that runs on it.
#[derive(Default)]
pub(super) struct StepState {
    /// None while it is lent out, and outside a step.
    backlog: Option<Box<dyn Backlog>>,
    has_work: bool,
    /// The thread that has the stream in a brief capture.
    pub brief_capturer: Option<ThreadTag>,
}

impl StreamClock {
    /// Flushes the backlog, if there is a step. Call before asking the driver about the stream without its lock.
    pub fn flush(self: &Arc<Self>, cut: Cut) {
        interrupt_brief_captures();
        if self.is_in_step() {
            self.lock().flush(cut);
        }
    }

    /// Needs no lock, and is true for every step that has begun before the call.
    #[inline]
    pub fn is_in_step(&self) -> bool {
        self.is_in_step.load(Ordering::Relaxed)
    }
}

impl LockedClock<'_> {
    /// Begins or ends a step, and gives the backlog of the step that was running, flushed.
    pub fn swap_backlog(&mut self, new: Option<Box<dyn Backlog>>) -> Option<Box<dyn Backlog>> {
        self.flush(Cut::Complete);
        self.clock.is_in_step.store(new.is_some(), Ordering::Relaxed);
        std::mem::replace(&mut self.step.backlog, new)
    }

    /// Lends the backlog to `action`, if there is a step. Meanwhile only `action` can flush it.
    #[inline]
    pub fn with_backlog<R>(
        &mut self,
        action: impl FnOnce(&mut Self, &mut dyn Backlog) -> R,
    ) -> Option<R> {
        let mut backlog = self.step.backlog.take()?;
        let output = action(self, &mut *backlog);
        self.step.backlog = Some(backlog);
        Some(output)
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.step.has_work
    }

    /// Call when work is added to the backlog, and when the backlog is emptied.
    #[inline]
    pub fn set_has_backlog(&mut self, has_work: bool) {
        self.step.has_work = has_work;
        self.note_work();
    }

    #[inline]
    pub fn flush(&mut self, cut: Cut) {
        #[cold]
        fn flush_now(stream: &mut LockedClock<'_>, cut: Cut) {
            stream.with_backlog(|stream, backlog| backlog.flush(stream, cut));
        }
        if self.step.has_work {
            flush_now(self, cut);
        }
    }
}

//! Keeps the host's waits and captures apart, since a wait kills any capture of what it waits for.

use std::sync::Condvar;

use crate::base::Mutex;

/// Guards one stream, or one whole context.
#[derive(Default)]
pub(crate) struct CaptureGate {
    counts: Mutex<Counts>,
    changed: Condvar,
}

#[derive(Default)]
struct Counts {
    captures: usize,
    /// Captures that last for one call of other code. A wait sees these out, and is not refused.
    brief_captures: usize,
    waits: usize,
}

impl CaptureGate {
    /// Holds off later waits until [`end`](Self::end), and sees out those under way.
    pub fn begin(&self) {
        let mut counts = self.counts.lock();
        counts.captures += 1;
        drop(counts.wait_while(&self.changed, |counts| counts.waits > 0));
    }

    pub fn end(&self) {
        self.counts.lock().captures -= 1;
    }

    /// Holds off waits until [`end_brief`](Self::end_brief), unless one is under way. Then it gives false.
    pub fn try_begin_brief(&self) -> bool {
        let mut counts = self.counts.lock();
        counts.brief_captures += usize::from(counts.waits == 0);
        counts.waits == 0
    }

    pub fn end_brief(&self) {
        let mut counts = self.counts.lock();
        counts.brief_captures -= 1;
        if counts.waits > 0 {
            self.changed.notify_all();
        }
    }

    /// Runs `wait` unless a capture has begun. No lock is held meanwhile.
    pub fn while_none<R>(&self, wait: impl FnOnce() -> R) -> Option<R> {
        let mut counts = self.counts.lock();
        if counts.captures > 0 {
            return None;
        }
        counts.waits += 1;
        drop(counts.wait_while(&self.changed, |counts| counts.brief_captures > 0));
        let output = wait();
        let mut counts = self.counts.lock();
        counts.waits -= 1;
        if counts.captures > 0 {
            self.changed.notify_all();
        }
        Some(output)
    }
}

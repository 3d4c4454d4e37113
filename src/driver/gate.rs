//! Keeps the host's waits and captures apart, since a wait kills any capture of what it waits for.

use std::sync::Condvar;

use crate::base::Mutex;

/// Guards one stream, or one whole context.
#[derive(Default)]
pub(crate) struct CaptureGate {
    counts: Mutex<Counts>,
    waits_ended: Condvar,
}

#[derive(Default)]
struct Counts {
    captures: usize,
    waits: usize,
}

impl CaptureGate {
    /// Holds off later waits until [`end`](Self::end), and sees out those under way.
    pub fn begin(&self) {
        let mut counts = self.counts.lock();
        counts.captures += 1;
        drop(counts.wait_while(&self.waits_ended, |counts| counts.waits > 0));
    }

    pub fn end(&self) {
        self.counts.lock().captures -= 1;
    }

    /// Runs `wait` unless a capture has begun. No lock is held meanwhile.
    pub fn while_none<R>(&self, wait: impl FnOnce() -> R) -> Option<R> {
        let mut counts = self.counts.lock();
        if counts.captures > 0 {
            return None;
        }
        counts.waits += 1;
        drop(counts);
        let output = wait();
        let mut counts = self.counts.lock();
        counts.waits -= 1;
        if counts.captures > 0 {
            self.waits_ended.notify_all();
        }
        Some(output)
    }
}

//! A graphics API's semaphores, and the order that they give.
#![cfg_attr(not(unix), allow(dead_code, reason = "only descriptors can be imported"))]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::queue::Op;
use super::value::Signal;
use super::{Context, Id, State};
use crate::ReportKind;

/// What all imports of one semaphore share. It changes only under the emulator's lock.
#[derive(Debug)]
pub(crate) struct Payload {
    id: Id,
    pub device: usize,
    pub is_timeline: bool,
    pub count: AtomicU64,
}

pub(crate) struct Semaphore {
    pub context: Context,
    pub payload: Arc<Payload>,
}

/// A wait or a signal.
#[derive(Clone)]
pub(crate) struct SemaphoreUse {
    pub semaphore: Id,
    pub payload: Arc<Payload>,
    pub value: u64,
}

impl Payload {
    pub fn new(device: usize, is_timeline: bool) -> Self {
        Self { id: super::fresh_id(), device, is_timeline, count: AtomicU64::new(0) }
    }

    fn count_for(&self, value: u64) -> u64 {
        if self.is_timeline { value } else { 1 }
    }

    pub fn has_reached(&self, value: u64) -> bool {
        self.count.load(Ordering::Relaxed) >= self.count_for(value)
    }
}

impl State {
    pub fn signal_from_host(&mut self, payload: &Payload, value: u64) {
        self.set_count(payload, value, self.host_signal());
        self.wake_hosts();
    }

    pub(super) fn signal_from(&mut self, op: &Op, signal: &SemaphoreUse) {
        let SemaphoreUse { payload, value, .. } = signal;
        if payload.has_reached(*value) {
            let what = match payload.is_timeline {
                true => format!(
                    "{value} does not raise the timeline's count, which is {:?}",
                    payload.count
                ),
                false => "the binary semaphore is signaled already".to_owned(),
            };
            return self.report(ReportKind::InvalidSignal, op.label.blame(&what));
        }
        self.set_count(payload, *value, Signal::after(op));
    }

    /// The wait `op` has ended.
    pub(super) fn end_wait(&mut self, op: &Op, wait: &SemaphoreUse) {
        if let Some(signal) = self.take_signal(&wait.payload) {
            self.hand_over(op, signal);
        }
    }

    pub fn end_wait_on_host(&mut self, payload: &Payload) {
        if let Some(signal) = self.take_signal(payload) {
            self.learn(&signal.clock);
        }
    }

    fn set_count(&mut self, payload: &Payload, value: u64, signal: Signal) {
        payload.count.store(payload.count_for(value), Ordering::Relaxed);
        self.last_signals.insert(payload.id, signal);
    }

    fn take_signal(&mut self, payload: &Payload) -> Option<Signal> {
        if payload.is_timeline {
            return self.last_signals.get(&payload.id).cloned();
        }
        payload.count.store(0, Ordering::Relaxed);
        self.last_signals.remove(&payload.id)
    }
}

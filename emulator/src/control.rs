//! Steering the emulator from a test, and asking what it saw.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudrive_sys::{CUresult, CUstream, Function};

use crate::Report;
use crate::machine::{self, Action};

/// The mistakes found since the last call. Once taken, they no longer fail a wait.
pub fn take_reports() -> Vec<Report> {
    let mut state = machine::lock();
    state.reports_raised = 0;
    std::mem::take(&mut state.reports)
}

/// Describes each object that has been made and not destroyed. Queued frees count as done.
pub fn live_objects() -> Vec<String> {
    machine::lock().live_objects()
}

/// The number of driver calls so far.
pub fn call_count() -> u64 {
    machine::lock().calls.total
}

/// The number of calls so far to each function that has been called.
pub fn call_counts() -> BTreeMap<&'static str, u64> {
    let state = machine::lock();
    let counts = Function::ALL.iter().map(|function| function.name()).zip(state.calls.by_function);
    counts.filter(|&(_, count)| count > 0).collect()
}

/// Makes the `nth` driver call from now, counted from 1, do nothing and return `status`.
///
/// It replaces an earlier request, and an `nth` of zero cancels that.
pub fn fail_call(nth: u64, status: CUresult) {
    let calls = &mut machine::lock().calls;
    calls.failure = Some((calls.total.saturating_add(nth), status));
}

/// Runs `hook` at the start of every driver call, on the calling thread. It replaces the last one.
///
/// A hook that blocks or sleeps forces threads into a chosen interleaving. It must not panic.
pub fn on_call(hook: impl Fn(Function) + Send + Sync + 'static) {
    let previous = machine::lock().calls.before.replace(Arc::new(hook));
    drop(previous);
}

/// As [`on_call`], at the end of every call.
pub fn on_return(hook: impl Fn(Function) + Send + Sync + 'static) {
    let previous = machine::lock().calls.after.replace(Arc::new(hook));
    drop(previous);
}

/// Holds back the work queued on `stream` from now on, until the result is dropped.
///
/// # Panics
/// If `stream` is not a live stream of the emulator, or is a default stream with no context current.
pub fn hold(stream: CUstream) -> Hold {
    let open = Arc::new(AtomicBool::new(false));
    let mut state = machine::lock();
    let queued = state
        .stream(stream)
        .map(|queue| state.enqueue(queue, &[], "a hold", Action::Gate(open.clone())));
    drop(state);
    assert!(queued.is_ok(), "cannot hold {stream:?}: it is not a live stream of the emulator");
    Hold(open)
}

/// Holds a stream back: see [`hold`].
#[derive(Debug)]
#[must_use = "the stream goes on when this is dropped"]
pub struct Hold(Arc<AtomicBool>);

impl Drop for Hold {
    fn drop(&mut self) {
        let state = machine::lock();
        self.0.store(true, Ordering::Relaxed);
        state.wake_device();
    }
}

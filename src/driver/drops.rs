//! What every destructor goes through: when it may run, and where its errors go.

use std::sync::Arc;

use super::deferred::defer;
use super::{Relaxed, process};
use crate::base::{Error, Mutex, Rank, Result};
use crate::sys::CUresult;

type Handler = Arc<dyn Fn(Error) + Send + Sync>;

static HANDLER: Mutex<Option<Handler>> = Mutex::new(Rank::Cleanup, None);

/// Sets the process's handler for errors that have no caller: those of drops, and panics in
/// callbacks. Without one they are discarded.
///
/// The handler may run on any thread. It counts as a callback, so it can't use the GPU.
pub fn set_error_handler(handler: impl Fn(Error) + Send + Sync + 'static) {
    if !process::is_forked() {
        let previous = HANDLER.lock().replace(Arc::new(handler));
        drop(previous);
    }
}

/// Hands an error that has no caller to the user's handler.
#[inline]
pub(crate) fn report(result: Result<()>) {
    result.unwrap_or_else(call_error_handler);
}

#[cold]
fn call_error_handler(error: Error) {
    // At exit the driver may go first, taking everything with it.
    if process::is_forked() || error.has_code(CUresult::CUDA_ERROR_DEINITIALIZED) {
        return;
    }
    let handler = HANDLER.lock().clone();
    if let Some(handler) = handler {
        _ = process::run_as_callback(move || handler(error));
    }
}

/// Runs a destructor's work now, later if inside a callback, or never in a forked child.
#[inline]
pub(crate) fn run_or_defer(job: impl FnOnce() -> Result<()> + Send + 'static) {
    if process::is_forked() {
        std::mem::forget(job);
    } else if process::in_callback() {
        defer(Box::new(job));
    } else {
        report(job());
    }
}

/// For a clean-up that has no later chance: any call may fail with an earlier one's error.
#[inline]
pub(crate) fn retry_once<T>(mut step: impl FnMut() -> Result<T>) -> Result<T> {
    step().or_else(|first| {
        report(Err(first));
        step()
    })
}

/// A user's value that the crate drops later, inside some unrelated call.
pub(crate) struct UserValue<T: Send + 'static>(Mutex<Option<T>>);

impl<T: Send + 'static> UserValue<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(Rank::HostFn, Some(value)))
    }

    pub fn with(&self, action: impl FnOnce(&mut T)) {
        self.0.lock().as_mut().map(action);
    }
}

impl<T: Send + 'static> Drop for UserValue<T> {
    fn drop(&mut self) {
        let value = self.0.get_mut().take();
        run_or_defer(move || drop_outside_captures(value));
    }
}

/// A destructor may free, wait or queue work, which would kill a capture or become part of it.
fn drop_outside_captures(value: impl Send + 'static) -> Result<()> {
    if process::is_capturing() {
        defer(Box::new(move || drop_outside_captures(value)));
        return Ok(());
    }
    let relaxed = super::get().and_then(Relaxed::new);
    process::catch_panic("the destructor of a kept value", || drop(value)).and(relaxed.map(drop))
}

//! Host code that runs in a stream's order.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crate::driver::release::{UserValue, report};
use crate::driver::{call, lock, process};
use crate::order::{Capturable, Needs, Retained, Turn, Work};
use crate::sys::{CUhostFn, CUresult, CUstream};
use crate::{Error, Result, Stream};

type OneShot = Box<dyn FnOnce(Result<()>) + Send>;
type Repeatable = UserValue<Box<dyn FnMut() + Send>>;

/// Callbacks that have yet to run. The driver gets only a ticket, so one that it runs after
/// reporting a failure finds nothing here, rather than freed memory.
static PENDING: Mutex<BTreeMap<usize, OneShot>> = Mutex::new(BTreeMap::new());
/// The host functions of live graphs. After a fault the driver goes on calling a running graph's
/// host nodes, and no call waits for that, so these too are found by ticket.
static REPEATABLE: Mutex<BTreeMap<usize, Arc<Repeatable>>> = Mutex::new(BTreeMap::new());

/// Keeps a graph's host function callable.
struct Registration(usize);

impl Drop for Registration {
    fn drop(&mut self) {
        if !process::is_forked() {
            let function = lock(&REPEATABLE).remove(&self.0);
            drop(function);
        }
    }
}

fn next_ticket() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Stream {
    /// Runs `callback` once, after the work queued so far. After a fault it runs with the error.
    ///
    /// It runs on a thread of the driver's and holds later work back, so keep it short. It can't
    /// use the GPU; what it drops is released by a later call. A panic goes to the
    /// [error handler](crate::set_error_handler). It can't be captured: see
    /// [`launch_host_fn`](Self::launch_host_fn).
    #[doc(alias = "cuStreamAddCallback")]
    pub fn add_callback(&self, callback: impl FnOnce(Result<()>) + Send + 'static) -> Result<()> {
        let remedy = "it can run only once, so use launch_host_fn";
        let turn = self.clock().turn(Work("add a callback", Capturable::Never(remedy)), [])?;
        add_one_shot(turn, Box::new(callback))
    }

    /// Runs `function` after the work queued so far or, if captured, at each replay.
    ///
    /// It is skipped after a fault. Otherwise the rules of [`add_callback`](Self::add_callback) hold.
    #[doc(alias = "cuLaunchHostFunc")]
    pub fn launch_host_fn(&self, mut function: impl FnMut() + Send + 'static) -> Result<()> {
        let turn =
            self.clock().turn(Work("launch a host function", Capturable::ByThisCrate), [])?;
        let Some(recording) = turn.recording() else {
            // After a fault the driver would never run a host function, and so never drop it.
            return add_one_shot(turn, Box::new(move |status| _ = status.map(|()| function())));
        };
        let (function, run, data) = repeatable(function);
        recording.keep(function);
        recording.add_loose(Needs::of_host_fn());
        // SAFETY: the stream is live, and the function never follows `data`.
        unsafe { call!(turn, cuLaunchHostFunc(turn.stream(), run, data)) }
    }
}

/// Host code that a graph can run: what it must own, and the function and data for the driver.
pub(crate) fn repeatable(
    function: impl FnMut() + Send + 'static,
) -> (Retained, CUhostFn, *mut c_void) {
    let ticket = next_ticket();
    lock(&REPEATABLE).insert(ticket, Arc::new(UserValue::new(Box::new(function))));
    (Arc::new(Registration(ticket)), Some(run_repeatable), std::ptr::without_provenance_mut(ticket))
}

fn add_one_shot(turn: Turn<'_>, callback: OneShot) -> Result<()> {
    let ticket = next_ticket();
    lock(&PENDING).insert(ticket, callback);
    let data = std::ptr::without_provenance_mut(ticket);
    // SAFETY: the stream is live, and the callback never follows `data`.
    let result =
        unsafe { call!(turn, cuStreamAddCallback(turn.stream(), Some(run_one_shot), data, 0)) };
    // The callback's captures may need this stream's lock to be dropped.
    drop(turn);
    result.inspect_err(|_| drop(redeem(ticket)))
}

fn redeem(ticket: usize) -> Option<OneShot> {
    lock(&PENDING).remove(&ticket)
}

extern "system" fn run_one_shot(_: CUstream, status: CUresult, ticket: *mut c_void) {
    let Some(callback) = redeem(ticket.addr()) else { return };
    let status = match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        code => Err(Error::from_code(code, None)),
    };
    report(process::run_as_callback(move || callback(status)));
}

extern "system" fn run_repeatable(ticket: *mut c_void) {
    let Some(function) = lock(&REPEATABLE).get(&ticket.addr()).cloned() else { return };
    report(process::run_as_callback(move || function.with(|function| function())));
}

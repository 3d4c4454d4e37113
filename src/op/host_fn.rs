//! Host code that runs in a stream's order.
//!
//! The driver gets only an id for a closure. It may call one after a call has reported a fault, and nothing
//! waits for that. It then finds nothing here, rather than freed memory.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use super::{CaptureSupport, NodeOp, NodeParams, Nodes, Op, OpInfo, Resources, Target};
use crate::base::{Error, Mutex, Rank, Result};
use crate::driver::{UserValue, call, process, report};
use crate::sync::{Cut, StreamClock, SyncPoint};
use crate::sys::{CUresult, CUstream};

/// A closure, and the stream and the epoch that have finished when it runs.
type Once = (Box<dyn FnOnce(Result<()>) + Send>, Weak<StreamClock>, u64);
type Repeatable = UserValue<Box<dyn FnMut() + Send>>;

static CALLBACKS: Mutex<BTreeMap<usize, Once>> = Mutex::new(Rank::Table, BTreeMap::new());
static HOST_FNS: Mutex<BTreeMap<usize, Arc<Repeatable>>> = Mutex::new(Rank::Table, BTreeMap::new());

fn register<T>(table: &Mutex<BTreeMap<usize, T>>, closure: T) -> Result<usize> {
    static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
    process::check_usable()?;
    let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
    table.lock().insert(id, closure);
    Ok(id)
}

/// A closure that runs once, with the stream's status. It is dropped with this if it was not enqueued.
pub(crate) struct Callback {
    name: &'static str,
    id: Option<usize>,
}

impl Callback {
    pub fn new(name: &'static str, run: impl FnOnce(Result<()>) + Send + 'static) -> Result<Self> {
        Ok(Self { name, id: Some(register(&CALLBACKS, (Box::new(run), Weak::new(), 0))?) })
    }
}

impl Op for Callback {
    const CUT: Option<Cut> = Some(Cut::Synchronization);

    fn info(&self) -> OpInfo {
        OpInfo::not_capturable(self.name, "a callback can run only once, so use launch_host_fn")
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        let id = self.id.expect("it is enqueued once");
        if let Some((_, clock, epoch)) = CALLBACKS.lock().get_mut(&id) {
            (*clock, *epoch) = (Arc::downgrade(target.stream.clock), target.stream.end_epoch());
        }
        target.stream.begin_work();
        let id = std::ptr::without_provenance_mut(id);
        // SAFETY: the stream is live, and the function never follows its pointer.
        unsafe { call!(target.cu, cuStreamAddCallback(target.raw(), Some(run_callback), id, 0)) }?;
        self.id = None;
        Ok(())
    }
}

impl Drop for Callback {
    fn drop(&mut self) {
        drop(self.id.and_then(take_callback));
    }
}

fn take_callback(id: usize) -> Option<Once> {
    CALLBACKS.lock().remove(&id)
}

extern "system" fn run_callback(_: CUstream, status: CUresult, id: *mut c_void) {
    let Some((callback, clock, epoch)) = take_callback(id.addr()) else { return };
    report(process::run_as_callback(move || {
        let status = Error::check(status);
        // The callback can tell the rest of the program that the work has finished.
        if let (Ok(()), Some(clock)) = (&status, clock.upgrade()) {
            SyncPoint { clock, epoch }.note_finished();
        }
        callback(status);
    }));
}

/// A closure that a graph runs at each replay.
pub(crate) struct HostFn(Arc<Registration>);

/// Keeps the closure with this id callable.
struct Registration(usize);

impl HostFn {
    pub const NAME: &str = "launch a host function";

    pub fn new(closure: impl FnMut() + Send + 'static) -> Result<Self> {
        let id = register(&HOST_FNS, Arc::new(UserValue::new(Box::new(closure))))?;
        Ok(Self(Arc::new(Registration(id))))
    }
}

impl Op for HostFn {
    const CUT: Option<Cut> = Some(Cut::Synchronization);

    fn info(&self) -> OpInfo {
        OpInfo::new(Self::NAME, CaptureSupport::OwnCapture, Nodes::One)
    }

    fn add_resources(&self, resources: &mut Resources) {
        resources.objects.push(self.0.clone());
        resources.is_host_fn = true;
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        let id = std::ptr::without_provenance_mut(self.0.0);
        // SAFETY: the stream is live, and the function never follows its pointer.
        unsafe { call!(target.cu, cuLaunchHostFunc(target.raw(), Some(run_host_fn), id)) }
    }
}

impl NodeOp for HostFn {
    fn node_params(&self) -> Result<NodeParams> {
        Ok(NodeParams::HostFn { id: self.0.0 })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !process::is_forked() {
            let closure = HOST_FNS.lock().remove(&self.0);
            drop(closure);
        }
    }
}

pub(super) extern "system" fn run_host_fn(id: *mut c_void) {
    let Some(closure) = HOST_FNS.lock().get(&id.addr()).cloned() else { return };
    report(process::run_as_callback(move || closure.with(|closure| closure())));
}

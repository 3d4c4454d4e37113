//! Host code that runs in stream order.

use crate::op::{Callback, HostFn};
use crate::{Result, Stream};

/// # Host callbacks
impl Stream {
    /// Enqueues `callback` to run once, after the work enqueued so far. After a fault, the callback
    /// receives the error.
    ///
    /// The callback runs on a driver thread and blocks the stream's later work, so keep it short.
    /// It cannot use the GPU, and objects that it drops are released by a later cudrive call. A
    /// panic goes to the [error handler](crate::set_error_handler).
    ///
    /// A callback cannot be captured: use [`launch_host_fn`](Self::launch_host_fn) in a graph.
    /// Calls [`cuStreamAddCallback`](crate::sys::Driver::cuStreamAddCallback).
    #[doc(alias = "cuStreamAddCallback")]
    pub fn add_callback(&self, callback: impl FnOnce(Result<()>) + Send + 'static) -> Result<()> {
        self.0.submit(Callback::new("add a callback", callback)?)
    }

    /// Enqueues `function` to run after the work enqueued so far. If captured, the function runs at
    /// each launch of the graph.
    ///
    /// After a fault, the function is skipped. Otherwise the rules of
    /// [`add_callback`](Self::add_callback) apply. Calls
    /// [`cuLaunchHostFunc`](crate::sys::Driver::cuLaunchHostFunc) during a capture, and
    /// [`cuStreamAddCallback`](crate::sys::Driver::cuStreamAddCallback) otherwise.
    #[doc(alias = "cuLaunchHostFunc")]
    pub fn launch_host_fn(&self, mut function: impl FnMut() + Send + 'static) -> Result<()> {
        if self.0.capture_on_this_thread().is_some() {
            return self.0.submit(HostFn::new(function)?);
        }
        // After a fault the driver would never run a host function, and so never drop it.
        self.0.submit(Callback::new(HostFn::NAME, move |status| _ = status.map(|()| function()))?)
    }
}

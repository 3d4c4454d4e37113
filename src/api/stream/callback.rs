//! Host code that runs in a stream's order.

use crate::op::{Callback, HostFn};
use crate::{Result, Stream};

impl Stream {
    /// Runs `callback` once, after the work queued so far. After a fault it runs with the error.
    ///
    /// It runs on a thread of the driver's and holds later work back, so keep it short. It can't
    /// use the GPU; what it drops is released by a later call. A panic goes to the
    /// [error handler](crate::set_error_handler). It can't be captured: see
    /// [`launch_host_fn`](Self::launch_host_fn).
    #[doc(alias = "cuStreamAddCallback")]
    pub fn add_callback(&self, callback: impl FnOnce(Result<()>) + Send + 'static) -> Result<()> {
        self.0.submit(Callback::new("add a callback", callback)?)
    }

    /// Runs `function` after the work queued so far or, if captured, at each replay.
    ///
    /// It is skipped after a fault. Otherwise the rules of [`add_callback`](Self::add_callback) hold.
    #[doc(alias = "cuLaunchHostFunc")]
    pub fn launch_host_fn(&self, mut function: impl FnMut() + Send + 'static) -> Result<()> {
        if self.0.capture_on_this_thread().is_some() {
            return self.0.submit(HostFn::new(function)?);
        }
        // After a fault the driver would never run a host function, and so never drop it.
        self.0.submit(Callback::new(HostFn::NAME, move |status| _ = status.map(|()| function()))?)
    }
}

//! Telling a profiler which part of the program to record.

use crate::driver::call;
use crate::{Context, Result};

/// # Profiling
///
/// These calls mark the range that `nsys profile --capture-range=cudaProfilerApi` and
/// `ncu --profile-from-start=off` record. With no profiler attached, they do nothing.
impl Context {
    /// Starts the recording. Synchronize first, to keep earlier work out of it.
    ///
    /// Calls [`cuProfilerStart`](crate::sys::Driver::cuProfilerStart).
    #[doc(alias = "cuProfilerStart", alias = "profiler_start")]
    pub fn start_profiler(&self) -> Result<()> {
        let cu = self.raw_context().enter()?;
        // SAFETY: a context is current.
        unsafe { call!(cu, cuProfilerStart()) }
    }

    /// Stops the recording. Synchronize first, to keep enqueued work in it.
    ///
    /// Calls [`cuProfilerStop`](crate::sys::Driver::cuProfilerStop).
    #[doc(alias = "cuProfilerStop", alias = "profiler_stop")]
    pub fn stop_profiler(&self) -> Result<()> {
        let cu = self.raw_context().enter()?;
        // SAFETY: a context is current.
        unsafe { call!(cu, cuProfilerStop()) }
    }
}

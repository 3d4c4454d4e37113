//! Entering a context, and leaving the thread as it was found.

use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::null_mut;

use super::RawContext;
use crate::base::Result;
use crate::driver::{Relaxed, call, out, process, report, retry_once};
use crate::sys::{CUcontext, CUstreamCaptureMode, Driver};

/// Keeps a context current on this thread, and gives the driver to call in it.
pub(crate) struct Current {
    driver: &'static Driver,
    pushed: bool,
    /// The capture mode to go back to.
    relaxed_from: Option<CUstreamCaptureMode>,
    not_send: PhantomData<*const ()>,
}

impl RawContext {
    /// For calls that only queue work.
    #[inline(always)]
    pub fn enter_to_enqueue(&self) -> Result<Current> {
        process::check_usable()?;
        // Other libraries share the thread, so no remembered answer can be trusted.
        // SAFETY: the pointer is to a live handle.
        let current: CUcontext = out(|raw| unsafe { call!(self.driver, cuCtxGetCurrent(raw)) })?;
        let must_push = current != self.raw();
        if must_push {
            // SAFETY: the context is live, and the result pops it again.
            unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.raw())) }?;
        }
        Ok(Current::new(self.driver, must_push))
    }

    /// For every other call. The driver counts many as unsafe for captures, and would kill one that
    /// this thread has begun, or that any thread has begun in global mode.
    #[inline(always)]
    pub fn enter(&self) -> Result<Current> {
        let mut current = self.enter_to_enqueue()?;
        current.relax()?;
        Ok(current)
    }

    /// Pushes the context even if it is current, so that the pop also undoes another library's `cuCtxSetCurrent`.
    pub fn push(&self) -> Result<Current> {
        process::check_usable()?;
        // SAFETY: `self` keeps the context alive, and the `Current` pops it.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.raw())) }?;
        Ok(Current::new(self.driver, true))
    }
}

impl Current {
    #[inline]
    fn new(driver: &'static Driver, pushed: bool) -> Self {
        Self { driver, pushed, relaxed_from: None, not_send: PhantomData }
    }

    /// Makes this as if it came from [`RawContext::enter_relaxed`].
    #[inline]
    pub fn relax(&mut self) -> Result<()> {
        if self.relaxed_from.is_none() {
            self.relaxed_from = Some(Relaxed::begin(self.driver)?);
        }
        Ok(())
    }
}

fn pop(driver: &Driver) {
    if !process::is_forked() {
        // SAFETY: this undoes a push on the same thread.
        report(retry_once(|| unsafe { call!(driver, cuCtxPopCurrent_v2(&mut null_mut())) }));
    }
}

impl Deref for Current {
    type Target = Driver;

    #[inline]
    fn deref(&self) -> &Driver {
        self.driver
    }
}

impl Drop for Current {
    #[inline]
    fn drop(&mut self) {
        if self.pushed {
            pop(self.driver);
        }
        if let Some(mode) = self.relaxed_from {
            Relaxed::end(self.driver, mode);
        }
    }
}

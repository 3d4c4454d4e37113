//! Entering a context, and leaving the thread as it was found.

use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::null_mut;

use super::RawContext;
use crate::base::Result;
use crate::driver::{Relaxed, call, out, process, report, retry_once};
use crate::sys::{CUcontext, CUstreamCaptureMode, Driver};

const PUSHED: u64 = 1 << 32;
const RELAXED: u64 = 1 << 33;

/// Keeps a context current on this thread, and gives the driver to call in it.
pub(crate) struct Current {
    driver: &'static Driver,
    /// [`PUSHED`], [`RELAXED`], and in the low half the capture mode to go back to. As one word it stays in a
    /// register, where three fields would be copied through memory in each call.
    to_undo: u64,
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
        Self { driver, to_undo: if pushed { PUSHED } else { 0 }, not_send: PhantomData }
    }

    /// Makes this as if it came from [`RawContext::enter`].
    #[inline]
    pub fn relax(&mut self) -> Result<()> {
        if self.to_undo & RELAXED == 0 {
            self.to_undo |= RELAXED | u64::from(Relaxed::begin(self.driver)?.0);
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
        if self.to_undo & PUSHED != 0 {
            pop(self.driver);
        }
        if self.to_undo & RELAXED != 0 {
            Relaxed::end(self.driver, CUstreamCaptureMode(self.to_undo as u32));
        }
    }
}

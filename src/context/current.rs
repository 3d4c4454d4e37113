//! Entering a context, and leaving the thread as it was found.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use super::ContextCore;
use crate::Result;
use crate::driver::release::{insist, report};
use crate::driver::{Relaxed, call, out, process};
use crate::sys::{CUcontext, Driver};

/// Keeps a context current on this thread, and gives the driver to call in it.
pub(crate) struct Current {
    driver: &'static Driver,
    pushed: bool,
    relaxed: Option<Relaxed>,
    not_send: PhantomData<*const ()>,
}

impl ContextCore {
    /// For calls that only queue work.
    #[inline]
    pub fn enter(&self) -> Result<Current> {
        process::check_usable()?;
        // Other libraries share the thread, so no remembered answer can be trusted.
        // SAFETY: the pointer is to a live handle.
        let current: CUcontext = out(|raw| unsafe { call!(self.driver, cuCtxGetCurrent(raw)) })?;
        if current == self.raw() {
            return Ok(Current::new(self.driver, false));
        }
        self.push()
    }

    /// For every other call. The driver counts many as unsafe for captures, and would kill one that
    /// this thread has begun, or that any thread has begun in global mode.
    #[inline]
    pub fn enter_relaxed(&self) -> Result<Current> {
        let mut current = self.enter()?;
        current.relax()?;
        Ok(current)
    }

    fn push(&self) -> Result<Current> {
        // SAFETY: `self` keeps the context alive, and `Current` pops it.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.raw())) }?;
        Ok(Current::new(self.driver, true))
    }
}

impl Current {
    #[inline]
    fn new(driver: &'static Driver, pushed: bool) -> Self {
        Self { driver, pushed, relaxed: None, not_send: PhantomData }
    }

    /// Makes this as if it came from [`ContextCore::enter_relaxed`].
    #[inline]
    pub fn relax(&mut self) -> Result<()> {
        if self.relaxed.is_none() {
            self.relaxed = Some(Relaxed::new(self.driver)?);
        }
        Ok(())
    }

    fn pop(&self) {
        if !process::is_forked() {
            // SAFETY: this undoes a push on the same thread.
            report(insist(|| unsafe {
                call!(self, cuCtxPopCurrent_v2(&mut CUcontext::default()))
            }));
        }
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
            self.pop();
        }
    }
}

/// Keeps a context current on this thread: see [`Context::enter`](crate::Context::enter).
#[must_use = "the context is current only while this lives"]
pub struct ContextGuard<'a> {
    _current: Current,
    context: &'a ContextCore,
}

impl<'a> ContextGuard<'a> {
    pub(super) fn new(context: &'a ContextCore) -> Result<Self> {
        process::check_usable()?;
        // Always a push, so that the pop also undoes another library's `cuCtxSetCurrent`.
        Ok(Self { _current: context.push()?, context })
    }
}

impl fmt::Debug for ContextGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ContextGuard").field("device", &self.context.device).finish()
    }
}

//! Making a context current for other libraries' calls.

use std::cell::Cell;

use crate::driver::{Current, RawContext, call, process};
use crate::{Context, Result};

/// Keeps a context current on this thread until the guard is dropped. [`Context::enter`] returns
/// it.
#[must_use = "the context is current only while this lives"]
pub struct ContextGuard<'a> {
    _current: Current,
    context: &'a RawContext,
}

/// # The current context
impl Context {
    /// Makes the context current on this thread until the guard is dropped, for calls into other
    /// libraries.
    ///
    /// Guards form a stack: drop them in the reverse order of their creation. Calls
    /// [`cuCtxPushCurrent`](crate::sys::Driver::cuCtxPushCurrent_v2).
    #[doc(alias = "cuCtxPushCurrent")]
    pub fn enter(&self) -> Result<ContextGuard<'_>> {
        let context = self.raw_context();
        Ok(ContextGuard { _current: context.push()?, context })
    }

    /// Makes the context current on this thread and leaves it so, for libraries that expect that. It also spares
    /// each of cudrive's calls a push and a pop.
    ///
    /// The thread keeps the context alive until the thread ends or calls this method for another context. Inside
    /// [`enter`](Self::enter), the context stays current only until the guard is dropped.
    ///
    /// Calls [`cuCtxSetCurrent`](crate::sys::Driver::cuCtxSetCurrent).
    #[doc(alias = "cuCtxSetCurrent", alias = "bind_to_thread")]
    pub fn make_current(&self) -> Result<()> {
        thread_local! {
            static KEPT: Cell<Option<Context>> = const { Cell::new(None) };
        }
        process::check_usable()?;
        // SAFETY: the context is live.
        unsafe { call!(self.raw_context().driver, cuCtxSetCurrent(self.as_raw())) }?;
        // A thread that is exiting keeps nothing.
        _ = KEPT.try_with(|kept| kept.set(Some(self.clone())));
        Ok(())
    }
}

debug_fields!(ContextGuard<'_>, |it| { device: it.context.device });

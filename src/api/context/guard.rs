//! Making a context current for other libraries' calls.

use crate::driver::{Current, RawContext};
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
    #[doc(alias = "cuCtxPushCurrent", alias = "bind_to_thread")]
    pub fn enter(&self) -> Result<ContextGuard<'_>> {
        let context = self.raw_context();
        Ok(ContextGuard { _current: context.push()?, context })
    }
}

debug_fields!(ContextGuard<'_>, |it| { device: it.context.device });

//! Queues of device work.

mod callback;
mod completion;
mod create;
mod event;
mod green;

use std::hash::{Hash, Hasher};
use std::sync::Arc;

pub use self::completion::Completion;
pub(crate) use self::completion::await_points;
pub use self::create::StreamOptions;
pub use self::event::{Event, EventFlags};
pub use self::green::GreenContext;
use crate::driver::{RawContext, UserValue, call, out};
use crate::queue::Queue;
use crate::sync::StreamClock;
use crate::sys::CUstream;
use crate::{Context, Result};

/// A queue of device work, which runs in order.
///
/// Memory may be used on any stream: if two operations touch the same bytes and one of them writes,
/// they run in the order in which they were issued. A stream is cheap to clone, and dropping it
/// does not wait for its work.
#[derive(Clone)]
#[doc(alias = "CUstream", alias = "CudaStream")]
pub struct Stream(pub(crate) Arc<Queue>);

impl Stream {
    /// The context that it belongs to.
    #[inline]
    pub fn context(&self) -> &Context {
        Context::from_ref(&self.0.context)
    }

    /// Its priority. A lower number runs first.
    #[doc(alias = "cuStreamGetPriority")]
    pub fn priority(&self) -> Result<i32> {
        let cu = self.raw_context().enter()?;
        // SAFETY: the stream is live, and the pointer is to a live integer.
        out(|priority| unsafe { call!(cu, cuStreamGetPriority(self.clock().raw(), priority)) })
    }

    /// Whether all of its work has finished.
    #[doc(alias = "cuStreamQuery")]
    pub fn is_done(&self) -> Result<bool> {
        let idle = self.clock().is_idle()?;
        self.raw_context().collect_deferred();
        Ok(idle)
    }

    /// Blocks until all of its work has finished. A kernel's fault is usually reported here.
    #[doc(alias = "cuStreamSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        self.clock().synchronize()?;
        self.raw_context().collect_deferred();
        Ok(())
    }

    /// Drops `value` only after the work queued so far, in some later allocation, replay or wait.
    ///
    /// During a capture the graph owns it instead. Use it for whatever queued work needs and
    /// cudrive can't see, such as another library's handle.
    pub fn keep_alive(&self, value: impl Send + 'static) -> Result<()> {
        self.0.keep_alive(Arc::new(UserValue::new(value)))
    }

    /// The driver's handle, valid while this stream lives.
    ///
    /// From now on each operation asks the driver whether other code is capturing the stream.
    pub fn as_raw(&self) -> CUstream {
        self.clock().share_raw_handle();
        self.clock().raw()
    }

    #[inline]
    pub(crate) fn raw_context(&self) -> &Arc<RawContext> {
        self.context().raw_context()
    }

    #[inline]
    pub(crate) fn clock(&self) -> &Arc<StreamClock> {
        &self.0.clock
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Stream {}

impl Hash for Stream {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

debug_fields!(Stream, |it| { raw: it.clock().raw(), context: it.context() });

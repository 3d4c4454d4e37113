//! Queues of device work.

mod callback;
mod completion;
mod create;
mod green;
mod registry;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

pub(crate) use self::callback::repeatable;
pub use self::completion::Completion;
pub(crate) use self::completion::await_marks;
pub use self::create::StreamOptions;
pub use self::green::GreenContext;
pub(crate) use self::registry::StreamRegistry;
use crate::context::RawContext;
use crate::driver::release::{UserValue, run_or_defer};
use crate::driver::{call, out};
use crate::order::{Capturable, Retained, StreamClock, Work};
use crate::sys::{CU_STREAM_LEGACY, CUstream};
use crate::{Context, Result};

/// A queue of device work, which runs in order.
///
/// Memory may be used on any stream: if two operations touch the same bytes and one of them writes,
/// they run in the order in which they were issued. A stream is cheap to clone, and dropping it
/// does not wait for its work.
#[derive(Clone)]
#[doc(alias = "CUstream", alias = "CudaStream")]
pub struct Stream(Arc<Shared>);

/// What all handles to one stream share.
struct Shared {
    clock: Arc<StreamClock>,
    context: Context,
    /// The green context that it was made in.
    green: Option<Retained>,
}

impl Stream {
    /// The context that it belongs to.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.0.context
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
        let value = Arc::new(UserValue::new(value));
        let turn = self.clock().turn(Work("keep a value alive", Capturable::ByThisCrate), []);
        match turn.map(|turn| turn.recording().cloned()) {
            Ok(Some(recording)) => {
                recording.keep(value);
                Ok(())
            }
            // Even after a failure, queued work may need the value.
            outcome => {
                self.raw_context().retire(self.clock().mark(), value);
                outcome.map(|_| self.raw_context().collect_deferred())
            }
        }
    }

    /// The driver's handle, valid while this stream lives.
    ///
    /// From now on each operation asks the driver whether other code is capturing the stream.
    pub fn as_raw(&self) -> CUstream {
        self.clock().expose();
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

    pub(crate) fn green_context(&self) -> Option<Retained> {
        self.0.green.clone()
    }

    pub(crate) fn is_legacy(&self) -> bool {
        self.clock().raw() == CU_STREAM_LEGACY
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let (clock, context) = (self.clock.clone(), self.context.clone());
        let green = self.green.take();
        run_or_defer(move || {
            context.0.streams.forget_dropped(clock.raw());
            let last_free = clock.end_frees();
            let (last_work, closed) = (clock.mark(), clock.close());
            if let (Some(pool), Some(free)) = (&context.0.pool, last_free) {
                pool.note_free(free);
            }
            green
                .into_iter()
                .for_each(|green| context.raw_context().retire(last_work.clone(), green));
            closed
        });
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

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let raw = self.clock().raw();
        f.debug_struct("Stream").field("raw", &raw).field("context", self.context()).finish()
    }
}

//! The one way in which work gets onto a stream. Only this layer knows whether a stream's work runs, is
//! captured, or is listed in a step.

mod allocate;
mod capture;
mod context;
mod open;
mod shortage;
mod step;
mod submit;
mod transfer;
mod waits;

use std::sync::Arc;

pub(crate) use self::capture::{CaptureSession, Captured, refuse_if_captured};
pub(crate) use self::context::ContextState;
pub(crate) use self::open::OpenSubmission;
pub use self::shortage::MemoryUsage;
pub(crate) use self::shortage::Need;
pub(crate) use self::step::{CallSite, Step};
pub use self::step::{ChunkCuts, ChunkMisses, GraphCacheStats};
use crate::alloc::{release_cached, take_cached};
use crate::base::{Mutex, Retained};
use crate::driver::{Holds, process, run_or_defer};
use crate::sync::StreamClock;

/// What all handles to one stream share.
pub(crate) struct Queue {
    pub clock: Arc<StreamClock>,
    pub context: Arc<ContextState>,
    /// The green context that the stream was made in.
    pub green: Option<Retained>,
    /// Other code made the stream.
    is_borrowed: bool,
    /// Whether it may synchronize with the legacy stream.
    may_be_blocking: bool,
    /// Set while the clock's status is `Capturing`. Both change under the clock's lock.
    capture: Mutex<Option<Arc<CaptureSession>>>,
}

impl Queue {
    /// The capture that this thread has the stream in. No other thread can change the answer.
    #[inline]
    pub fn capture_on_this_thread(&self) -> Option<Arc<CaptureSession>> {
        if !(process::is_capturing() && process::may_call_driver()) {
            return None;
        }
        self.session().filter(|session| session.is_on_this_thread())
    }

    fn session(&self) -> Option<Arc<CaptureSession>> {
        self.capture.lock().clone()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let (clock, context, green) = (self.clock.clone(), self.context.clone(), self.green.take());
        run_or_defer(move || {
            context.forget_stream(&clock);
            let released = release_cached(&clock, true);
            let mut stream = clock.lock();
            // Another thread may have dropped a buffer meanwhile, or have had the lock.
            let late = take_cached(&mut stream, true);
            let is_freeing = stream.last_free > clock.finished();
            if let Some(pool) = context.pool.as_ref().filter(|_| is_freeing) {
                stream.note_need_of(&pool.frees);
            }
            let last_work = clock.sync_point();
            let closed = stream.close();
            if let Some(green) = green {
                context.raw.drop_after(vec![last_work], green, Holds::NoMemory);
            }
            released.and(closed).and(late.release())
        });
    }
}

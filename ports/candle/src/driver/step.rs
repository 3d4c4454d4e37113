//! Running a step of a model through a graph cache.

use std::cell::RefCell;
use std::io;
use std::sync::{PoisonError, TryLockError};

use cudrive::{GraphCacheStats, PtrGuard, Stream};

use super::CudaStream;

struct Running {
    stream: Stream,
    /// While this is set, the stream's work runs directly.
    direct: Option<PtrGuard<()>>,
}

thread_local! {
    static RUNNING: RefCell<Option<Running>> = const { RefCell::new(None) };
}

/// Returns whether this thread's work on `stream` is being listed for graphs.
pub(super) fn is_listing(stream: &Stream) -> bool {
    RUNNING.with_borrow(|step| {
        step.as_ref().is_some_and(|step| step.stream == *stream && step.direct.is_none())
    })
}

/// Other code has got the raw handle, and may use it at any time. So the rest of the step runs directly.
pub(super) fn stop_listing(stream: &Stream) {
    if is_listing(stream) {
        let guard = stream.declare(()).ok();
        RUNNING.with_borrow_mut(|step| {
            step.iter_mut().zip(guard).for_each(|(step, guard)| step.direct = Some(guard))
        });
    }
}

/// Ends the step for this module, after a panic too.
struct Ending;

impl Drop for Ending {
    fn drop(&mut self) {
        drop(RUNNING.take());
    }
}

/// # Graphs, which cudarc does not have in this form
impl CudaStream {
    /// Calls `step` once, and enqueues its work through this stream's [`GraphCache`](cudrive::GraphCache).
    ///
    /// The results are the same as without the cache. Lengths, scalars and the model's path may change from call to
    /// call. Inside another step, or while another thread has a step on this stream, `step` is simply called.
    ///
    /// # Errors
    /// The error of `step`, or that of a launch which the driver has rejected.
    ///
    /// # Safety
    /// - C code that enqueues work during the step gets the stream from a call of [`cu_stream`](Self::cu_stream)
    ///   within the step, on this thread. candle's own launchers do. The rest of that step then runs directly.
    /// - No other code uses stream 0, calls cuBLAS with this stream's handle, or synchronizes the whole GPU during the
    ///   step, on any thread. Creating a candle device can do those things.
    /// - If the driver rejects a launch, the later kernels are safe on buffers that it has not written.
    pub unsafe fn cached_step<R, E: From<io::Error>>(
        &self,
        step: impl FnOnce() -> Result<R, E>,
    ) -> Result<R, E> {
        let stream = self.as_cudrive().map_err(io::Error::other)?;
        let mut cache = match self.cache.try_lock() {
            _ if RUNNING.with_borrow(Option::is_some) => return step(),
            Ok(cache) => cache,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return step(),
        };
        let run = || {
            RUNNING.set(Some(Running { stream: stream.clone(), direct: None }));
            let _ending = Ending;
            Ok::<_, cudrive::Error>(step())
        };
        // SAFETY: this crate's own uses of the raw handle are declared, and the caller vouches for other code. The
        // only work that is captured is cuBLAS's, which has a workspace and outlives its products' steps.
        unsafe { cache.run(stream, run) }.map_err(io::Error::other)?
    }

    /// Returns the statistics of this stream's cache. It waits for another thread's step, so do not call it in a step.
    pub fn cache_stats(&self) -> GraphCacheStats {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner).stats()
    }
}

//! Creating streams, and taking them from or giving them to other libraries.

use std::cell::RefCell;
use std::ops::RangeInclusive;

use crate::base::{bail, not_owned};
use crate::driver::{call, out, process};
use crate::sys::{CU_STREAM_LEGACY, CU_STREAM_PER_THREAD, CUcontext, CUstream};
use crate::{Context, Result, Stream};

/// Settings for [`Context::create_stream_with`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct StreamOptions {
    pub(super) priority: i32,
    pub(super) is_blocking: bool,
}

impl StreamOptions {
    /// Creates the default options: a non-blocking stream with priority 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the priority, which is clamped to [`Context::stream_priorities`]. A lower number is a
    /// higher priority.
    pub fn priority(mut self, priority: i32) -> Self {
        self.priority = priority;
        self
    }

    /// Sets whether the stream synchronizes with the [legacy stream](Context::legacy_stream), as CUDA's
    /// per-thread stream does. Choose this if a C library enqueues its work on stream 0.
    ///
    /// While a blocking stream is being captured, work on the legacy stream is an error. If other code
    /// enqueues that work, the driver also invalidates the capture.
    #[doc(alias = "CU_STREAM_DEFAULT")]
    pub fn blocking(mut self, is_blocking: bool) -> Self {
        self.is_blocking = is_blocking;
        self
    }
}

/// # Streams
impl Context {
    /// Creates a non-blocking stream, which does not synchronize with the legacy stream.
    #[doc(alias = "cuStreamCreate", alias = "new_stream")]
    pub fn create_stream(&self) -> Result<Stream> {
        self.create_stream_with(&StreamOptions::new())
    }

    /// Creates a stream with these options.
    ///
    /// Calls [`cuStreamCreateWithPriority`](crate::sys::Driver::cuStreamCreateWithPriority).
    #[doc(alias = "cuStreamCreateWithPriority")]
    pub fn create_stream_with(&self, options: &StreamOptions) -> Result<Stream> {
        self.0.create_queue(options.priority, options.is_blocking).map(Stream)
    }

    /// Returns the range of stream priorities, from the highest priority to the lowest.
    ///
    /// Calls [`cuCtxGetStreamPriorityRange`](crate::sys::Driver::cuCtxGetStreamPriorityRange).
    #[doc(alias = "cuCtxGetStreamPriorityRange")]
    pub fn stream_priorities(&self) -> Result<RangeInclusive<i32>> {
        let cu = self.raw_context().enter()?;
        let (mut least, mut greatest) = (0, 0);
        // SAFETY: both pointers are to live integers.
        unsafe { call!(cu, cuCtxGetStreamPriorityRange(&mut least, &mut greatest)) }?;
        Ok(greatest..=least)
    }

    /// Returns the legacy default stream, which C code gets by passing null. This stream cannot be
    /// captured.
    #[doc(alias = "CU_STREAM_LEGACY", alias = "default_stream")]
    pub fn legacy_stream(&self) -> Result<Stream> {
        process::check_usable()?;
        Ok(Stream(self.0.borrow_queue(CU_STREAM_LEGACY)))
    }

    /// Returns this thread's own stream, which is created on first use and keeps the context alive
    /// until the thread ends.
    ///
    /// Unlike the driver's `CU_STREAM_PER_THREAD`, the handle still names the same stream when sent
    /// to another thread, and the stream is not [blocking](StreamOptions::blocking).
    #[doc(alias = "CU_STREAM_PER_THREAD", alias = "per_thread_stream")]
    pub fn thread_stream(&self) -> Result<Stream> {
        thread_local! {
            static STREAMS: RefCell<Vec<Stream>> = const { RefCell::new(Vec::new()) };
        }
        let find = |all: &[Stream]| all.iter().find(|stream| stream.context() == self).cloned();
        if let Ok(Some(stream)) = STREAMS.try_with(|all| find(&all.borrow())) {
            return Ok(stream);
        }
        let stream = self.create_stream()?;
        // A thread that is exiting gets a stream that is not remembered.
        _ = STREAMS.try_with(|all| all.borrow_mut().push(stream.clone()));
        Ok(stream)
    }
}

/// # Raw handles
impl Stream {
    /// Borrows another library's stream, which cudrive never destroys. Null means the legacy
    /// stream.
    ///
    /// # Errors
    /// [`WrongContext`](crate::ErrorKind::WrongContext) if the stream does not belong to `context`,
    /// and [`InvalidInput`](crate::ErrorKind::InvalidInput) for `CU_STREAM_PER_THREAD`.
    ///
    /// # Safety
    /// `raw` must stay a live stream until this handle, its clones and the buffers allocated on the
    /// stream have been dropped. If one of those is dropped inside a callback, or is kept alive by
    /// a graph or by [`keep_alive`](Self::keep_alive), it counts as dropped only once a later wait
    /// has released it.
    pub unsafe fn borrow_raw(context: &Context, raw: CUstream) -> Result<Self> {
        if raw.is_null() || raw == CU_STREAM_LEGACY {
            return context.legacy_stream();
        }
        if raw == CU_STREAM_PER_THREAD {
            bail!(
                InvalidInput,
                "CU_STREAM_PER_THREAD is a different stream on each thread: use Context::thread_stream"
            );
        }
        let cu = context.raw_context().enter()?;
        // SAFETY: the caller vouches for the stream, and the pointer is to a live handle.
        let owner: CUcontext = out(|owner| unsafe { call!(cu, cuStreamGetCtx(raw, owner)) })?;
        if owner != context.as_raw() && !context.0.has_stream(raw) {
            bail!(WrongContext, "the stream does not belong to {context:?}");
        }
        Ok(Self(context.0.borrow_queue(raw)))
    }

    /// Takes ownership of a stream.
    ///
    /// # Errors
    /// As for [`borrow_raw`](Self::borrow_raw). After an error, the caller still owns the stream.
    ///
    /// # Safety
    /// `raw` must be a live stream that nothing else destroys.
    pub unsafe fn from_raw(context: &Context, raw: CUstream) -> Result<Self> {
        // SAFETY: the stream is live, and cudrive keeps it for as long as it is needed.
        let stream = unsafe { Self::borrow_raw(context, raw) }?;
        if !stream.clock().is_legacy() {
            // SAFETY: as the caller promises.
            unsafe { stream.clock().own_stream() };
        }
        Ok(stream)
    }

    /// Gives up ownership of the stream, and returns its handle for the caller to destroy.
    ///
    /// Remaining clones and buffers [borrow](Self::borrow_raw) the stream from now on. The handle
    /// is valid while its context lives.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the stream is borrowed, was already
    /// given away, or belongs to a green context.
    pub fn into_raw(self) -> Result<CUstream> {
        process::check_usable()?;
        if self.0.green.is_some() {
            bail!(
                InvalidInput,
                "cannot give away a green context's stream: the stream depends on the green context"
            );
        }
        self.clock().disown_stream().then(|| self.as_raw()).ok_or_else(|| not_owned("stream"))
    }
}

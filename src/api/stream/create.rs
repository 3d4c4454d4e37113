//! The ways to get a stream.

use std::cell::RefCell;
use std::ops::RangeInclusive;

use crate::base::{error, not_owned};
use crate::driver::{call, out, process};
use crate::sys::{CU_STREAM_LEGACY, CU_STREAM_PER_THREAD, CUcontext, CUstream};
use crate::{Context, Result, Stream};

/// Settings for [`Context::create_stream_with`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct StreamOptions {
    pub(super) priority: i32,
}

impl StreamOptions {
    /// The defaults: priority 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// A lower number runs first. It is clamped to [`Context::stream_priorities`].
    pub fn priority(mut self, priority: i32) -> Self {
        self.priority = priority;
        self
    }
}

impl Context {
    /// A new stream. It does not synchronise with the legacy stream.
    #[doc(alias = "cuStreamCreate", alias = "new_stream")]
    pub fn create_stream(&self) -> Result<Stream> {
        self.create_stream_with(&StreamOptions::new())
    }

    /// A new stream with these settings.
    #[doc(alias = "cuStreamCreateWithPriority")]
    pub fn create_stream_with(&self, options: &StreamOptions) -> Result<Stream> {
        self.0.create_queue(options.priority).map(Stream)
    }

    /// The priorities that a stream can have, from the most urgent to the least.
    #[doc(alias = "cuCtxGetStreamPriorityRange")]
    pub fn stream_priorities(&self) -> Result<RangeInclusive<i32>> {
        let cu = self.raw_context().enter()?;
        let (mut least, mut greatest) = (0, 0);
        // SAFETY: both pointers are to live integers.
        unsafe { call!(cu, cuCtxGetStreamPriorityRange(&mut least, &mut greatest)) }?;
        Ok(greatest..=least)
    }

    /// The context's default stream, which C code gets by passing null. It can't be captured.
    #[doc(alias = "CU_STREAM_LEGACY", alias = "default_stream")]
    pub fn legacy_stream(&self) -> Result<Stream> {
        process::check_usable()?;
        Ok(Stream(self.0.borrow_queue(CU_STREAM_LEGACY)))
    }

    /// This thread's own stream, made on first use. It keeps the context alive until the thread ends.
    ///
    /// Unlike the driver's `CU_STREAM_PER_THREAD`, it stays the same queue when sent elsewhere.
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

impl Stream {
    /// A handle to another library's stream, which it never destroys. Null is the legacy stream.
    ///
    /// # Safety
    /// `raw` must stay a live stream until this handle, its clones and the buffers allocated on it
    /// have been dropped. One that is dropped inside a callback, or kept alive by a graph or
    /// [`keep_alive`](Self::keep_alive), counts only once a later wait has released it.
    pub unsafe fn borrow_raw(context: &Context, raw: CUstream) -> Result<Self> {
        if raw.is_null() || raw == CU_STREAM_LEGACY {
            return context.legacy_stream();
        }
        if raw == CU_STREAM_PER_THREAD {
            return Err(error!(
                InvalidInput,
                "CU_STREAM_PER_THREAD is a different queue on each thread: use Context::thread_stream"
            ));
        }
        let cu = context.raw_context().enter()?;
        // SAFETY: the caller vouches for the stream, and the pointer is to a live handle.
        let owner: CUcontext = out(|owner| unsafe { call!(cu, cuStreamGetCtx(raw, owner)) })?;
        if owner != context.as_raw() && !context.0.has_stream(raw) {
            return Err(error!(WrongContext, "the stream does not belong to {context:?}"));
        }
        Ok(Self(context.0.borrow_queue(raw)))
    }

    /// Takes over a stream. After an error it is still the caller's.
    ///
    /// # Safety
    /// `raw` is a live stream that nothing else destroys.
    pub unsafe fn from_raw(context: &Context, raw: CUstream) -> Result<Self> {
        // SAFETY: it is live, and from now on lasts as long as it is needed.
        let stream = unsafe { Self::borrow_raw(context, raw) }?;
        if !stream.clock().is_legacy() {
            // SAFETY: as the caller promises.
            unsafe { stream.clock().own_stream() };
        }
        Ok(stream)
    }

    /// Hands over the duty to destroy it. Clones and buffers that are left [borrow](Self::borrow_raw) it
    /// from now on. It is valid while its context lives.
    pub fn into_raw(self) -> Result<CUstream> {
        process::check_usable()?;
        if self.0.green.is_some() {
            return Err(error!(
                InvalidInput,
                "a green context's stream cannot be given away, since it needs that"
            ));
        }
        self.clock().disown_stream().then(|| self.as_raw()).ok_or_else(|| not_owned("stream"))
    }
}

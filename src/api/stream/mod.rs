//! Streams and events: enqueuing device work, ordering it and waiting for it.
//!
//! Start with [`Context::create_stream`]. Allocations, copies and kernel launches are methods of
//! [`Stream`], whose page lists them by task.
//!
//! | Type | Purpose |
//! |---|---|
//! | [`Stream`], [`StreamOptions`] | A queue of device work that runs in order, and its priority |
//! | [`Event`], [`EventFlags`] | A point in a stream's work, to wait for or to time |
//! | [`Completion`] | A future for a stream's or an event's work |
//! | [`GreenContext`] | A subset of a GPU's multiprocessors, with its own streams |
//!
//! To wait for work, block with [`Stream::synchronize`], poll with [`Stream::is_done`], or await
//! [`Stream::completion`]. To order one stream after another without blocking the host, use
//! [`Stream::wait`] or [`Stream::wait_for_stream`]. Buffers need neither: cudrive orders
//! conflicting accesses across streams.
//!
//! The [guide](crate::manual::guide) covers streams and how to time a kernel. The
//! [safety page](crate::manual::safety) lists the calls that block.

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
use crate::driver::{Holds, RawContext, UserValue, call, out};
use crate::queue::Queue;
use crate::sync::StreamClock;
use crate::sys::CUstream;
use crate::{Context, Result};

/// A CUDA stream: a queue of device work that runs in order.
///
/// Memory may be used on any stream. If two operations access the same bytes and one of them
/// writes, they run in the order in which they were enqueued. A stream is cheap to clone, and
/// dropping a stream does not wait for its work.
///
/// | Task | Methods |
/// |---|---|
/// | Create a stream | [`Context::create_stream`] |
/// | Allocate device memory | [`alloc`](Self::alloc), [`zeros`](Self::zeros), [`duplicate`](Self::duplicate), [`alloc_in`](Self::alloc_in), [`alloc_plain`](Self::alloc_plain) |
/// | Copy from the host | [`upload`](Self::upload), [`upload_into`](Self::upload_into) |
/// | Copy from a file | [`upload_file`](Self::upload_file), [`upload_file_into`](Self::upload_file_into), [`upload_file_ranges`](Self::upload_file_ranges) |
/// | Copy to the host | [`download`](Self::download), [`download_into`](Self::download_into) |
/// | Copy between buffers | [`copy`](Self::copy), [`copy_batch`](Self::copy_batch), [`copy_2d`](Self::copy_2d), [`copy_3d`](Self::copy_3d) |
/// | Copy to or from an array | [`copy_to_array`](Self::copy_to_array), [`copy_from_array`](Self::copy_from_array) |
/// | Fill a buffer | [`zero`](Self::zero), [`fill`](Self::fill) |
/// | Launch a kernel | [`launch`](Self::launch), [`launch_typed`](Self::launch_typed), [`launch_unchecked`](Self::launch_unchecked) |
/// | Wait for the stream | [`synchronize`](Self::synchronize), [`is_done`](Self::is_done), [`completion`](Self::completion) |
/// | Record an event | [`record`](Self::record), [`record_event`](Self::record_event), [`record_external`](Self::record_external) |
/// | Wait for other streams | [`wait`](Self::wait), [`wait_for_stream`](Self::wait_for_stream) |
/// | Write or wait for a value in memory | [`write_value`](Self::write_value), [`wait_value`](Self::wait_value) |
/// | Run host code in stream order | [`add_callback`](Self::add_callback), [`launch_host_fn`](Self::launch_host_fn) |
/// | Capture a graph | [`capture`](Self::capture), [`capture_with`](Self::capture_with), [`begin_capture`](Self::begin_capture), [`capture_into`](Self::capture_into) |
/// | Inspect a capture | [`capture_status`](Self::capture_status), [`last_captured_node`](Self::last_captured_node) |
/// | Prefetch managed memory | [`prefetch`](Self::prefetch) |
/// | Keep data in the L2 cache | [`set_persisting`](Self::set_persisting), [`clear_persisting`](Self::clear_persisting) |
/// | Call another library | [`with_ptrs`](Self::with_ptrs), [`keep_alive`](Self::keep_alive) |
/// | Share memory with another library | [`import`](Self::import), [`import_read_only`](Self::import_read_only), [`export`](Self::export), [`export_mut`](Self::export_mut) |
/// | Open another process's memory (Unix) | [`open_ipc_buffer`](#method.open_ipc_buffer), [`open_ipc_pool_buffer`](#method.open_ipc_pool_buffer) |
/// | Query the stream | [`context`](Self::context), [`priority`](Self::priority) |
/// | Use raw handles | [`as_raw`](Self::as_raw), [`borrow_raw`](Self::borrow_raw), [`from_raw`](Self::from_raw), [`into_raw`](Self::into_raw) |
#[derive(Clone)]
#[doc(alias = "CUstream", alias = "CudaStream")]
pub struct Stream(pub(crate) Arc<Queue>);

/// # Querying and synchronizing
impl Stream {
    /// Returns the context that the stream belongs to.
    #[inline]
    pub fn context(&self) -> &Context {
        Context::from_ref(&self.0.context)
    }

    /// Returns the stream's priority. A lower number is a higher priority.
    ///
    /// Calls [`cuStreamGetPriority`](crate::sys::Driver::cuStreamGetPriority).
    #[doc(alias = "cuStreamGetPriority")]
    pub fn priority(&self) -> Result<i32> {
        let cu = self.raw_context().enter()?;
        // SAFETY: the stream is live, and the pointer is to a live integer.
        out(|priority| unsafe { call!(cu, cuStreamGetPriority(self.clock().raw(), priority)) })
    }

    /// Returns whether all work on the stream has finished.
    ///
    /// Calls [`cuStreamQuery`](crate::sys::Driver::cuStreamQuery).
    ///
    /// # Errors
    /// [`RefusedInCapture`](crate::ErrorKind::RefusedInCapture) while the stream is being captured.
    #[doc(alias = "cuStreamQuery")]
    pub fn is_done(&self) -> Result<bool> {
        let idle = self.clock().is_idle()?;
        self.raw_context().collect_deferred_after_wait();
        self.0.check_step().map(|()| idle)
    }

    /// Blocks until all work on the stream has finished.
    ///
    /// Calls [`cuStreamSynchronize`](crate::sys::Driver::cuStreamSynchronize).
    ///
    /// # Errors
    /// [`RefusedInCapture`](crate::ErrorKind::RefusedInCapture) while the stream is being captured.
    /// A kernel's [`Fault`](crate::ErrorKind::Fault) is usually reported here.
    #[doc(alias = "cuStreamSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        self.clock().synchronize()?;
        self.raw_context().collect_deferred_after_wait();
        self.0.check_step()
    }

    /// Keeps `value` alive until the work enqueued so far has finished. A later allocation, graph
    /// launch or wait then drops the value.
    ///
    /// During a capture, the graph owns the value instead. Use this for anything that enqueued work
    /// needs and cudrive cannot see, such as another library's handle.
    pub fn keep_alive(&self, value: impl Send + 'static) -> Result<()> {
        fn holds<T>(_: &T) -> Holds {
            if std::mem::needs_drop::<T>() { Holds::PerhapsMemory } else { Holds::NoMemory }
        }
        let holds = holds(&value);
        self.0.keep_alive(Arc::new(UserValue::new(value)), holds)
    }

    /// Returns the driver's handle, which is valid while this stream lives.
    ///
    /// After this call, each operation on the stream asks the driver whether other code is
    /// capturing the stream.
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

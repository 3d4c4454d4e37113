//! Letting other code use what cudrive owns.

use std::fmt;
use std::sync::atomic::Ordering;

use bytemuck::Pod;

use crate::alloc::Buffer;
use crate::base::{AccessKind, Retained};
use crate::driver::run_or_defer;
use crate::op::{CaptureSupport, Declare, Nodes, OpInfo};
use crate::{AsView, AsViewMut, DeviceSpan, DeviceView, Result, Stream};

/// Keeps memory alive while other code uses it on a stream: see [`Stream::export`].
#[must_use = "the memory is kept only while this lives"]
pub struct Exported<T> {
    span: DeviceSpan<T>,
    buffer: Buffer,
    kind: AccessKind,
    stream: Stream,
}

/// Keeps alive the resources of a graph that was given away. Drop this value only after that graph
/// and its launches are gone.
#[must_use = "the graph's buffers and code may be freed when this is dropped"]
pub struct KeepAlive(#[allow(dead_code, reason = "it is only held")] pub(crate) Retained);

/// # Exporting memory
impl Stream {
    /// Exports `buffer` to code that reads it on this stream, for longer than a call of
    /// [`with_ptrs`](Self::with_ptrs). The stream waits for earlier writes, and the returned
    /// [`Exported`] keeps the memory alive.
    ///
    /// When the `Exported` is dropped, the work enqueued on this stream by then counts as a use of
    /// the buffer, so later uses and the free follow that work. Until then, only work on this
    /// stream is ordered with the other code's work.
    ///
    /// A graph keeps the buffer alive if the `Exported` was created or dropped during the graph's
    /// capture. For any other graph that uses the buffer, pass the `Exported` to
    /// [`Graph::keep_alive`](crate::Graph::keep_alive).
    pub fn export<T: Pod>(&self, buffer: &impl AsView<T>) -> Result<Exported<T>> {
        self.export_view(buffer.as_view(), AccessKind::Read)
    }

    /// Exports `buffer` to code that may write it. See [`export`](Self::export).
    pub fn export_mut<T: Pod>(&self, buffer: &mut impl AsViewMut<T>) -> Result<Exported<T>> {
        self.export_view(buffer.as_view(), AccessKind::Write)
    }

    fn export_view<T: Pod>(
        &self,
        view: DeviceView<'_, T>,
        kind: AccessKind,
    ) -> Result<Exported<T>> {
        let access = view.access(kind);
        let info = OpInfo::new("export a buffer", CaptureSupport::AnyCapture, Nodes::None);
        // It is counted first, so that no step lists work on the buffer after the flush below.
        let exports = access.region().exports(kind);
        exports.fetch_add(1, Ordering::Relaxed);
        let declared = self.0.submit(Declare::new(info, [access]));
        declared.inspect_err(|_| _ = exports.fetch_sub(1, Ordering::Relaxed))?;
        let buffer = access.to_buffer();
        Ok(Exported { span: view.as_span(), buffer, kind, stream: self.clone() })
    }
}

impl<T> Exported<T> {
    /// Returns the address and the length, which are valid while `self` lives.
    pub fn as_span(&self) -> DeviceSpan<T> {
        self.span
    }

    /// Returns whether the other code may only read the memory.
    pub fn is_read_only(&self) -> bool {
        self.kind == AccessKind::Read
    }
}

impl<T> Drop for Exported<T> {
    fn drop(&mut self) {
        let (buffer, kind, stream) = (self.buffer.clone(), self.kind, self.stream.clone());
        run_or_defer(move || {
            stream.0.note_foreign_work(buffer.access(kind));
            buffer.region().exports(kind).fetch_sub(1, Ordering::Relaxed);
            Ok(())
        });
    }
}

impl<T> fmt::Debug for Exported<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exported").field("span", &self.span).field("stream", &self.stream).finish()
    }
}

impl fmt::Debug for KeepAlive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeepAlive").finish_non_exhaustive()
    }
}

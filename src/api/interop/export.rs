//! Letting other code use what cudrive owns.

use std::fmt;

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

/// Owns what a graph that was given away uses. Drop it after that graph and its launches are gone.
#[must_use = "the graph's buffers and code may be freed when this is dropped"]
pub struct KeepAlive(#[allow(dead_code, reason = "it is only held")] pub(crate) Retained);

impl Stream {
    /// Hands `buffer` to code that reads it on this stream, for longer than [`with_ptrs`](Self::with_ptrs)
    /// lasts. The stream waits for earlier writes, and the result keeps the memory alive.
    ///
    /// When the result is dropped, the work that is queued on this stream by then counts as a use: later
    /// uses and the free follow it. Until then, only work on this stream is in order with the other code's.
    ///
    /// A graph owns the buffer if the result was made or dropped during its capture. For another that
    /// uses it, give the result to [`Graph::keep_alive`](crate::Graph::keep_alive).
    pub fn export<T: Pod>(&self, buffer: &impl AsView<T>) -> Result<Exported<T>> {
        self.export_view(buffer.as_view(), AccessKind::Read)
    }

    /// As [`export`](Self::export), for code that may write it.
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
        self.0.submit(Declare::new(info, [access]))?;
        let buffer = access.to_buffer();
        Ok(Exported { span: view.as_span(), buffer, kind, stream: self.clone() })
    }
}

impl<T> Exported<T> {
    /// The address and length, valid while this lives.
    pub fn as_span(&self) -> DeviceSpan<T> {
        self.span
    }

    /// Whether the other code may only read.
    pub fn is_read_only(&self) -> bool {
        self.kind == AccessKind::Read
    }
}

impl<T> Drop for Exported<T> {
    fn drop(&mut self) {
        let (buffer, kind, stream) = (self.buffer.clone(), self.kind, self.stream.clone());
        run_or_defer(move || {
            stream.0.note_foreign_work(buffer.access(kind));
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

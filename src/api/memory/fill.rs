//! Setting every element of a buffer.

use bytemuck::Pod;

use super::AsViewMut;
use crate::base::AccessKind;
use crate::op::Fill;
use crate::{Result, Stream};

/// # Memsets
impl Stream {
    /// Enqueues a memset of every byte of `destination` to zero.
    #[doc(alias = "memset_zeros")]
    pub fn zero<T: Pod>(&self, destination: &mut impl AsViewMut<T>) -> Result<()> {
        self.0.submit(Fill::new(destination.as_view().access(AccessKind::Write), &[0]))
    }

    /// Enqueues a write of `value` to every element of `destination`.
    ///
    /// If the value's bytes repeat every 1, 2 or 4 bytes, this is one call of
    /// [`cuMemsetD8Async`](crate::sys::Driver::cuMemsetD8Async),
    /// [`cuMemsetD16Async`](crate::sys::Driver::cuMemsetD16Async) or
    /// [`cuMemsetD32Async`](crate::sys::Driver::cuMemsetD32Async). Any other value is written once,
    /// and copies then double the filled part. In pinned memory, those copies block until the
    /// stream's work has finished.
    #[doc(alias = "cuMemsetD8Async", alias = "cuMemsetD32Async", alias = "memset")]
    pub fn fill<T: Pod>(&self, destination: &mut impl AsViewMut<T>, value: T) -> Result<()> {
        let destination = destination.as_view().access(AccessKind::Write);
        self.0.submit(Fill::new(destination, bytemuck::bytes_of(&value)))
    }
}

//! Copies between buffers.

use bytemuck::Pod;

use super::{AsView, AsViewMut, DeviceView};
use crate::base::{AccessKind, error};
use crate::op::LinearCopy;
use crate::{Result, Stream};

/// # Copies
impl Stream {
    /// Enqueues a copy of `source` to `destination`, without blocking.
    ///
    /// Either side may be device or [pinned](crate::PinnedSlice) memory, and device memory may be
    /// on another GPU. Only a copy from pinned to pinned memory blocks, because the driver makes
    /// that copy synchronous.
    ///
    /// Calls [`cuMemcpyAsync`](crate::sys::Driver::cuMemcpyAsync), or
    /// [`cuMemcpyPeerAsync`](crate::sys::Driver::cuMemcpyPeerAsync) between GPUs if this context
    /// cannot address both sides.
    ///
    /// # Errors
    /// Fails if the two sides differ in length or overlap.
    #[doc(alias = "cuMemcpyAsync", alias = "cuMemcpyDtoDAsync", alias = "memcpy_dtod")]
    pub fn copy<T: Pod>(
        &self,
        source: &impl AsView<T>,
        destination: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        let copy = linear_copy(source.as_view(), destination.as_view())?;
        self.0.submit(copy.or_between_gpus(self.raw_context()))
    }
}

#[inline]
pub(crate) fn linear_copy<'a, T: Pod>(
    source: DeviceView<'a, T>,
    destination: DeviceView<'a, T>,
) -> Result<LinearCopy<'a>> {
    check_lengths(source.len(), destination.len())?;
    LinearCopy::new(source.access(AccessKind::Read), destination.access(AccessKind::Write))
}

pub(crate) fn check_lengths(source: usize, destination: usize) -> Result<()> {
    if source == destination {
        return Ok(());
    }
    Err(error!(
        InvalidInput,
        "cannot copy {source} elements into {destination}: slice the longer side"
    ))
}

//! Copies between buffers, which never block.

use bytemuck::Pod;

use super::{AsView, AsViewMut, DeviceView};
use crate::context::RawContext;
use crate::driver::call;
use crate::error::error;
use crate::order::{Access, Capturable, Work};
use crate::{Result, Stream};

impl Stream {
    /// Copies `source` to `destination`, which is as long, without blocking.
    ///
    /// Either may be device or [pinned](crate::PinnedSlice) memory, and device memory may be on
    /// another GPU. Only a copy from pinned to pinned memory blocks, as the driver makes it.
    #[doc(alias = "cuMemcpyAsync", alias = "cuMemcpyDtoDAsync", alias = "memcpy_dtod")]
    pub fn copy<T: Pod>(
        &self,
        source: &impl AsView<T>,
        destination: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        let (source, destination) = check_copy(source.as_view(), destination.as_view())?;
        self.copy_bytes(source, destination)
    }

    pub(super) fn copy_bytes(&self, source: Access<'_>, destination: Access<'_>) -> Result<()> {
        let (from, to, bytes) = (source.address(), destination.address(), source.bytes());
        if bytes == 0 {
            return self.clock().skip();
        }
        let own = self.raw_context();
        if !(source.allocation.is_visible_to(own) && destination.allocation.is_visible_to(own))
            && let (Some(sender), Some(receiver)) =
                (source.allocation.device_context(), destination.allocation.device_context())
        {
            let work = Work(
                "copy between GPUs",
                Capturable::Never("enable peer access, or copy before or after it"),
            );
            let turn = self.clock().turn(work, [source, destination])?;
            let (sender, receiver) = (sender.raw(), receiver.raw());
            // SAFETY: both ranges lie in live allocations of those contexts, tracked by the turn.
            return unsafe {
                call!(turn, cuMemcpyPeerAsync(to, receiver, from, sender, bytes, turn.stream()))
            };
        }
        check_both_reachable(own, source, destination)?;
        let turn = self.clock().turn(Work("copy", Capturable::Always), [source, destination])?;
        // SAFETY: both ranges lie in live allocations, tracked by the turn, and do not overlap.
        unsafe { call!(turn, cuMemcpyAsync(to, from, bytes, turn.stream())) }?;
        turn.note_single_node(|| None);
        Ok(())
    }
}

/// The two sides of a copy, if they are as long and do not overlap.
#[inline]
pub(crate) fn check_copy<'a, T: Pod>(
    source: DeviceView<'a, T>,
    destination: DeviceView<'a, T>,
) -> Result<(Access<'a>, Access<'a>)> {
    check_lengths(source.len(), destination.len())?;
    let (source, destination) = (source.access(false), destination.access(true));
    check_apart(source, destination).map(|()| (source, destination))
}

#[inline]
pub(crate) fn check_both_reachable(
    user: &RawContext,
    source: Access<'_>,
    destination: Access<'_>,
) -> Result<()> {
    source.allocation.check_visible(user, "the source")?;
    destination.allocation.check_visible(user, "the destination")
}

#[inline]
pub(crate) fn check_apart(source: Access<'_>, destination: Access<'_>) -> Result<()> {
    if source.key() == destination.key() && source.extent.conflicts(destination.extent) {
        return Err(error!(InvalidInput, "the source and the destination of a copy overlap"));
    }
    Ok(())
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

//! Operations that change only the speed of later work.

use super::{CaptureSupport, Nodes, Op, OpInfo, Target};
use crate::alloc::Access;
use crate::base::Result;
use crate::driver::{RawContext, call};
use crate::sys::{CUaccessPolicyWindow, CUdevice, CUstreamAttrValue};

/// Moves managed memory to a device or to the host.
pub(crate) struct Prefetch<'a>(pub Access<'a>, pub CUdevice);

impl Op for Prefetch<'_> {
    fn info(&self) -> OpInfo {
        OpInfo::not_capturable("prefetch", "prefetch before the replay")
    }

    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        std::iter::once(self.0)
    }

    fn is_empty(&self) -> bool {
        !self.0.has_bytes()
    }

    /// Every context can address managed memory, and the driver refuses any other.
    fn check(&self, _: &RawContext) -> Result<()> {
        Ok(())
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        target.cu.relax()?;
        let (address, bytes) = (self.0.address(), self.0.bytes());
        // SAFETY: the bytes are live.
        unsafe { call!(target.cu, cuMemPrefetchAsync(address, bytes, self.1, target.raw())) }
            .map_err(|error| {
                error.prefix("cannot prefetch the buffer, which must be managed memory")
            })
    }
}

pub(crate) struct SetCachePolicy(pub CUaccessPolicyWindow);

impl Op for SetCachePolicy {
    fn info(&self) -> OpInfo {
        OpInfo::new("set a cache policy", CaptureSupport::AnyCapture, Nodes::None)
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        let mut value = CUstreamAttrValue::default();
        value.accessPolicyWindow = self.0;
        let key = crate::sys::CU_STREAM_ATTRIBUTE_ACCESS_POLICY_WINDOW;
        // SAFETY: the value is of this attribute's type. The addresses are only compared.
        unsafe { call!(target.cu, cuStreamSetAttribute(target.raw(), key, &value)) }?;
        target.stream.has_cache_policy = self.0.num_bytes > 0;
        Ok(())
    }
}

//! Each context's own pool, which keeps freed memory for the next allocation.

use std::sync::Arc;

use crate::context::{ContextCore, Owned};
use crate::driver::{Raw, call, out};
use crate::order::Turn;
use crate::sys::{
    CUmemAllocationType, CUmemLocationType, CUmemPool_attribute, CUmemPoolHandle_st, CUmemPoolProps,
};
use crate::{Context, DeviceAttribute, Result};

pub(crate) struct Pool(Owned<Raw<CUmemPoolHandle_st>>);

/// The state of a context's pool, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// In live buffers.
    pub used: usize,
    /// Taken from the device, whether used or kept for reuse.
    pub reserved: usize,
    /// The most that was ever used.
    pub peak_used: usize,
    /// The most that was ever reserved.
    pub peak_reserved: usize,
}

impl Pool {
    /// The device's default pool is left alone, since other libraries share its settings.
    pub fn create_if_supported(context: &Arc<ContextCore>) -> Result<Option<Self>> {
        if context.device.attribute(DeviceAttribute::MEMORY_POOLS_SUPPORTED)? == 0 {
            return Ok(None);
        }
        let kind = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        let mut properties = CUmemPoolProps { allocType: kind, ..Default::default() };
        properties.location.type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        properties.location.__bindgen_anon_1.id = context.device.as_raw();
        let cu = context.enter_relaxed()?;
        // SAFETY: the call stores a new pool, and the properties are zero where not set.
        let pool =
            unsafe { Owned::create(context, |raw| call!(cu, cuMemPoolCreate(raw, &properties))) }?;
        let (threshold, mut keep_all) =
            (CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
        // SAFETY: this attribute is a 64-bit integer.
        unsafe {
            call!(cu, cuMemPoolSetAttribute(pool.raw(), threshold, (&raw mut keep_all).cast()))
        }?;
        Ok(Some(Self(pool)))
    }

    /// The address of a block that exists from `turn` on. The turn is not part of a capture.
    #[inline]
    pub(super) fn allocate(&self, turn: &mut Turn<'_>, bytes: usize) -> Result<u64> {
        turn.relax()?;
        let (pool, stream) = (self.0.raw(), turn.stream());
        // SAFETY: both handles are live, and the pointer is to a live integer.
        out(|at| unsafe { call!(turn, cuMemAllocFromPoolAsync(at, bytes, pool, stream)) })
    }

    fn bytes(&self, attribute: CUmemPool_attribute) -> Result<usize> {
        let (cu, mut bytes) = (self.0.context().enter_relaxed()?, 0u64);
        // SAFETY: every attribute asked for here is a 64-bit integer.
        unsafe {
            call!(cu, cuMemPoolGetAttribute(self.0.raw(), attribute, (&raw mut bytes).cast()))
        }?;
        Ok(bytes as usize)
    }
}

impl Context {
    /// Whether the device has memory pools. Without them every allocation is a plain one.
    pub fn has_pools(&self) -> bool {
        self.0.pool.is_some()
    }

    /// What the context's pool holds. All is zero on a device without pools.
    #[doc(alias = "cuMemPoolGetAttribute")]
    pub fn pool_stats(&self) -> Result<PoolStats> {
        let Some(pool) = &self.0.pool else { return Ok(PoolStats::default()) };
        Ok(PoolStats {
            used: pool.bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?,
            reserved: pool.bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?,
            peak_used: pool.bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?,
            peak_reserved: pool.bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?,
        })
    }

    /// Gives the pool's unused memory back to the device, down to `keep` bytes reserved.
    ///
    /// Memory counts as unused once the host has waited for the stream that freed it.
    #[doc(alias = "cuMemPoolTrimTo")]
    pub fn trim_pool(&self, keep: usize) -> Result<()> {
        let cu = self.core().enter_relaxed()?;
        self.core().release_finished();
        let Some(Pool(pool)) = &self.0.pool else { return Ok(()) };
        // SAFETY: the stream and the pool are live.
        unsafe {
            call!(cu, cuStreamSynchronize(self.core().idle_stream()))?;
            call!(cu, cuMemPoolTrimTo(pool.raw(), keep))
        }
    }
}

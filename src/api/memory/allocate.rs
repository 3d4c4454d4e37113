//! Allocating device memory, now or for a capture.

use std::sync::Arc;

use bytemuck::Pod;

use super::{AsView, DeviceSlice, MemoryPool};
use crate::alloc::{Pool, byte_count};
use crate::{Result, Stream};

/// # Allocating device memory
impl Stream {
    /// Allocates `len` elements from the context's pool, without blocking. Their values are
    /// unspecified.
    ///
    /// Calls [`cuMemAllocFromPoolAsync`](crate::sys::Driver::cuMemAllocFromPoolAsync) if the device
    /// [has pools](crate::Context::has_pools), unless the
    /// [block cache](crate::Context::set_block_cache_limit) has a block of that size. During a capture, the buffer is the graph's scratch
    /// memory, which each replay may overwrite.
    #[doc(alias = "cuMemAllocAsync", alias = "cuMemAllocFromPoolAsync")]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<DeviceSlice<T>> {
        self.alloc_from(self.context().0.pool.as_ref(), len)
    }

    /// Allocates `len` elements from `pool`. See [`alloc`](Self::alloc).
    ///
    /// # Errors
    /// Fails if the pool belongs to another context, or if the memory cannot be allocated.
    pub fn alloc_in<T: Pod>(&self, pool: &MemoryPool, len: usize) -> Result<DeviceSlice<T>> {
        pool.context().raw_context().check_same(self.raw_context(), "the pool")?;
        self.alloc_from(Some(&pool.pool), len)
    }

    /// Allocates `len` elements outside any pool. Their values are unspecified.
    ///
    /// Some libraries need such memory. Allocating it is slow, and freeing it synchronizes the
    /// device. Calls [`cuMemAlloc`](crate::sys::Driver::cuMemAlloc_v2).
    #[doc(alias = "cuMemAlloc")]
    pub fn alloc_plain<T: Pod>(&self, len: usize) -> Result<DeviceSlice<T>> {
        self.alloc_from(None, len)
    }

    /// Allocates `len` elements whose bytes are all zero.
    #[doc(alias = "alloc_zeros")]
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<DeviceSlice<T>> {
        let mut buffer = self.alloc(len)?;
        self.zero(&mut buffer).map(|()| buffer)
    }

    /// Allocates a copy of `source`.
    #[doc(alias = "clone_dtod")]
    pub fn duplicate<T: Pod>(&self, source: &impl AsView<T>) -> Result<DeviceSlice<T>> {
        let source = source.as_view();
        let mut buffer = self.alloc(source.len())?;
        self.copy(&source, &mut buffer).map(|()| buffer)
    }

    #[inline]
    fn alloc_from<T: Pod>(&self, pool: Option<&Arc<Pool>>, len: usize) -> Result<DeviceSlice<T>> {
        let buffer = self.0.allocate(pool, byte_count::<T>(len)?)?;
        Ok(DeviceSlice::new(buffer, self.clone(), len))
    }
}

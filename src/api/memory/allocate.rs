//! Allocating device memory, now or for a capture.

use std::sync::Arc;

use bytemuck::Pod;

use super::{AsView, DeviceSlice, MemoryPool};
use crate::alloc::{Pool, byte_count};
use crate::{Result, Stream};

impl Stream {
    /// Allocates `len` elements from the context's pool, without blocking. Their values are
    /// unspecified.
    ///
    /// During a capture the memory is the graph's scratch: each replay may overwrite it.
    #[doc(alias = "cuMemAllocAsync", alias = "cuMemAllocFromPoolAsync")]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<DeviceSlice<T>> {
        self.alloc_from(self.context().0.pool.as_ref(), len)
    }

    /// As [`alloc`](Self::alloc), from `pool`.
    pub fn alloc_in<T: Pod>(&self, pool: &MemoryPool, len: usize) -> Result<DeviceSlice<T>> {
        pool.context().raw_context().check_same(self.raw_context(), "the pool")?;
        self.alloc_from(Some(&pool.pool), len)
    }

    /// Allocates `len` elements outside any pool. Their values are unspecified.
    ///
    /// Some libraries need such memory. It is slow to get, and freeing it waits for the device.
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
        let mut buffer = self.alloc(source.as_view().len())?;
        self.copy(source, &mut buffer).map(|()| buffer)
    }

    #[inline]
    fn alloc_from<T: Pod>(&self, pool: Option<&Arc<Pool>>, len: usize) -> Result<DeviceSlice<T>> {
        let buffer = self.0.allocate(pool, byte_count::<T>(len)?)?;
        Ok(DeviceSlice::new(buffer, self.clone(), len))
    }
}

//! Buffers over memory that other code allocated.

use std::ffi::c_int;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use crate::alloc::{Buffer, Region, byte_count};
use crate::base::{AccessKind, Retained, bail};
use crate::driver::{UserValue, call};
use crate::sys::{CUmemoryPool, CUmemorytype, CUpointer_attribute as Attribute};
use crate::{DeviceSlice, DeviceSpan, Result, Stream};

/// Calls a function when dropped. Use a `Deleter` as the owner in [`Stream::import`] when a
/// callback frees the memory.
pub struct Deleter(Option<Box<dyn FnOnce() + Send>>);

impl Deleter {
    /// Creates a deleter. `delete` runs once, on the thread of some later cudrive call.
    pub fn new(delete: impl FnOnce() + Send + 'static) -> Self {
        Self(Some(Box::new(delete)))
    }
}

impl Drop for Deleter {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|delete| delete());
    }
}

impl fmt::Debug for Deleter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Deleter").finish_non_exhaustive()
    }
}

/// # Importing memory
impl Stream {
    /// Creates a buffer over memory that `owner` keeps alive. The buffer's uses on any stream
    /// follow the work enqueued on this stream so far.
    ///
    /// `owner` is dropped once, after the buffer and the graphs that use it are gone and their
    /// enqueued work has finished. That happens in the last of those drops, or in a later
    /// allocation, replay or wait.
    ///
    /// # Errors
    /// Fails if the span is misaligned, is not memory that the driver knows, or is on another GPU.
    /// After an error, `owner` is dropped at once.
    ///
    /// # Safety
    /// While `owner` lives, the elements must be memory that this context can read and write. The
    /// caller must order other code's uses of the elements, and uses through another buffer. One
    /// way is to enqueue those uses on this stream inside [`with_ptrs`](Self::with_ptrs).
    pub unsafe fn import<T: Pod>(
        &self,
        span: DeviceSpan<T>,
        owner: impl Send + 'static,
    ) -> Result<DeviceSlice<T>> {
        // SAFETY: as the caller promises.
        unsafe { self.wrap(span, Some(Arc::new(UserValue::new(owner))), false) }
    }

    /// Imports memory like [`import`](Self::import), but any work that would write the buffer
    /// fails.
    ///
    /// # Safety
    /// As for `import`, except that the memory need not be writable.
    pub unsafe fn import_read_only<T: Pod>(
        &self,
        span: DeviceSpan<T>,
        owner: impl Send + 'static,
    ) -> Result<DeviceSlice<T>> {
        // SAFETY: as the caller promises.
        unsafe { self.wrap(span, Some(Arc::new(UserValue::new(owner))), true) }
    }

    /// # Safety
    /// As for `import`. With no owner, the memory outlasts its uses.
    unsafe fn wrap<T: Pod>(
        &self,
        span: DeviceSpan<T>,
        owner: Option<Retained>,
        is_read_only: bool,
    ) -> Result<DeviceSlice<T>> {
        let (address, bytes, _) = self.examine(span)?;
        // SAFETY: as the caller promises.
        let mut region = unsafe {
            Region::foreign(self.raw_context(), address, bytes, Some(self.clock()), owner)
        };
        region.is_read_only = is_read_only;
        Ok(self.adopt(region, span.len()))
    }

    fn adopt<T: Pod>(&self, region: Region, len: usize) -> DeviceSlice<T> {
        let buffer = Buffer::from(region);
        self.0.note_foreign_work(buffer.access(AccessKind::Write));
        DeviceSlice::new(buffer, self.clone(), len)
    }

    /// Checks that the driver knows the span, and that the span is not on another GPU. Returns its
    /// address, its size in bytes, and whether it is from a pool.
    fn examine<T: Pod>(&self, span: DeviceSpan<T>) -> Result<(u64, usize, bool)> {
        let (cu, address) = (self.raw_context().enter()?, span.ptr().as_raw());
        let bytes = byte_count::<T>(span.len())?;
        if bytes == 0 {
            return Ok((0, 0, false));
        } else if !address.is_multiple_of(align_of::<T>() as u64) {
            let name = std::any::type_name::<T>();
            bail!(InvalidInput, "{address:#x} is not aligned for {name}");
        }
        let (mut kind, mut ordinal, mut pool) =
            (CUmemorytype(0), 0 as c_int, CUmemoryPool::default());
        for end in [address.saturating_add(bytes as u64 - 1), address] {
            let mut asked = [
                Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                Attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
            ];
            let mut answers =
                [(&raw mut kind).cast(), (&raw mut ordinal).cast(), (&raw mut pool).cast()];
            // SAFETY: each answer has its attribute's type. Any address may be asked about.
            unsafe {
                call!(cu, cuPointerGetAttributes(3, asked.as_mut_ptr(), answers.as_mut_ptr(), end))
            }?;
            if kind == CUmemorytype(0) {
                bail!(
                    InvalidInput,
                    "{bytes} bytes at {address:#x} are not all memory that the driver knows"
                );
            }
        }
        let own = self.context().device().ordinal();
        if kind == CUmemorytype::CU_MEMORYTYPE_DEVICE && ordinal as usize != own {
            bail!(WrongContext, "the memory belongs to GPU {ordinal}, and the stream to GPU {own}");
        }
        Ok((address, bytes, !pool.is_null()))
    }
}

impl<T: Pod> DeviceSlice<T> {
    /// Creates a buffer over a raw address, which cudrive never frees. The buffer's uses on any
    /// stream follow the work enqueued on `stream` so far.
    ///
    /// # Safety
    /// The conditions of [`Stream::import`] must hold for as long as the buffer, a graph that uses
    /// the buffer, or work enqueued with either exists.
    pub unsafe fn borrow_raw(stream: &Stream, span: DeviceSpan<T>) -> Result<Self> {
        // SAFETY: as the caller promises.
        unsafe { stream.wrap(span, None, false) }
    }

    /// Takes ownership of a driver allocation, pooled or not, which will be freed on `stream`.
    /// After an error, the caller still has ownership.
    ///
    /// # Safety
    /// `span` must start at the start of a live allocation of the stream's context, and lie within
    /// that allocation. Nothing else may free the allocation, and only the work already enqueued on
    /// `stream` may use it. If the allocation is from a pool other than the context's own, that
    /// pool must live until the free has finished.
    #[doc(alias = "upgrade_device_ptr", alias = "from_raw_parts")]
    pub unsafe fn from_raw(stream: &Stream, span: DeviceSpan<T>) -> Result<Self> {
        let region = match stream.examine(span)? {
            (_, 0, _) if span.ptr().is_null() => Region::empty(),
            (_, 0, _) => {
                bail!(InvalidInput, "an allocation cannot be taken over as no bytes");
            }
            // SAFETY: as the caller promises.
            (address, bytes, is_pooled) => unsafe {
                Region::from_raw(address, bytes, is_pooled, stream.clock())
            },
        };
        Ok(stream.adopt(region, span.len()))
    }
}

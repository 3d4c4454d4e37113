//! Uploads from and downloads to pageable host memory.

use std::num::NonZeroUsize;
use std::slice;

use bytemuck::Pod;

use super::{AsView, AsViewMut, DeviceSlice, check_lengths};
use crate::base::{AccessKind, error};
use crate::driver::process;
use crate::op::prefer_huge_pages;
use crate::{Context, Result, Stream};

/// # Uploads and downloads
impl Stream {
    /// Allocates a device buffer, and copies `source` to it as [`upload_into`](Self::upload_into)
    /// does.
    #[doc(alias = "clone_htod", alias = "memcpy_stod")]
    pub fn upload<T: Pod>(&self, source: &[T]) -> Result<DeviceSlice<T>> {
        let mut buffer = self.alloc(source.len())?;
        self.upload_into(source, &mut buffer).map(|()| buffer)
    }

    /// Copies `source` to `destination`. The caller may reuse `source` as soon as this method
    /// returns.
    ///
    /// An upload of more than 2 MiB first waits for this stream. A captured upload replays the
    /// bytes that `source` holds now. To send fresh bytes at each replay, [`copy`](Self::copy) from
    /// pinned memory.
    ///
    /// # Errors
    /// Fails if the two sides differ in length.
    #[doc(alias = "cuMemcpyHtoDAsync", alias = "memcpy_htod")]
    pub fn upload_into<T: Pod>(
        &self,
        source: &[T],
        destination: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        let destination = destination.as_view();
        check_lengths(source.len(), destination.len())?;
        if size_of_val(source) == 0 {
            return self.0.skip();
        }
        self.0.upload(bytemuck::cast_slice(source), destination.access(AccessKind::Write))
    }

    /// Copies `source` to a new vector, and blocks until the elements have arrived.
    #[doc(alias = "clone_dtoh", alias = "memcpy_dtov")]
    pub fn download<T: Pod>(&self, source: &impl AsView<T>) -> Result<Vec<T>> {
        let source = source.as_view();
        let bytes = source.byte_len();
        let mut elements = Vec::new();
        elements.try_reserve_exact(source.len()).map_err(|_| {
            error!(OutOfMemory, "cannot allocate {bytes} bytes of host memory to download into")
        })?;
        // SAFETY: the vector has room for that many bytes, which need no initialisation as this type.
        let room = unsafe { slice::from_raw_parts_mut(elements.as_mut_ptr() as *mut _, bytes) };
        prefer_huge_pages(room);
        self.0.download(source.access(AccessKind::Read), room)?;
        // SAFETY: every byte was just written, and any bytes are a `T`.
        unsafe { elements.set_len(source.len()) };
        Ok(elements)
    }

    /// Copies `source` to `destination`, and blocks until the elements have arrived.
    ///
    /// # Errors
    /// Fails if the two sides differ in length.
    #[doc(alias = "cuMemcpyDtoHAsync", alias = "memcpy_dtoh")]
    pub fn download_into<T: Pod>(
        &self,
        source: &impl AsView<T>,
        destination: &mut [T],
    ) -> Result<()> {
        let source = source.as_view();
        check_lengths(source.len(), destination.len())?;
        let start = destination.as_mut_ptr().cast();
        // SAFETY: these are the slice's own bytes. Only initialised ones are written, and any are a `T`.
        let room = unsafe { slice::from_raw_parts_mut(start, source.byte_len()) };
        self.0.download(source.access(AccessKind::Read), room)
    }
}

/// # Staging for uploads and downloads
impl Context {
    /// Limits the pinned memory that stages uploads and downloads of pageable slices.
    ///
    /// The default is 64 MiB, allocated on demand in chunks of 2 MiB. With a limit below one chunk,
    /// those copies still work, but more slowly. Lowering the limit frees pinned memory, and the
    /// driver then waits for all work on the device.
    pub fn set_staging_limit(&self, bytes: usize) -> Result<()> {
        process::check_usable()?;
        self.0.staging.set_limit(bytes);
        Ok(())
    }

    /// Limits the threads that one large upload or download uses, including the caller's.
    ///
    /// The default is the number of cores, up to 12. The extra threads end before the copy returns.
    pub fn set_staging_threads(&self, threads: NonZeroUsize) {
        self.0.staging.set_threads(threads);
    }
}

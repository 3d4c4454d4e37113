//! A stream, with its allocations and copies.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use cudrive::{CaptureStatus, GraphCache, GraphCacheOptions, Stream};

use super::memory::{bytes_of, bytes_of_mut};
use super::sys::{self, CUstreamCaptureStatus};
use super::{
    CudaContext, CudaSlice, DevicePtr, DevicePtrMut, DeviceRepr, HostSlice, Result,
    ValidAsZeroBits, step,
};

/// A queue of work on a GPU.
#[derive(Debug)]
pub struct CudaStream {
    /// Its graphs go before the stream.
    pub(super) cache: Mutex<GraphCache>,
    stream: cudrive::Result<Stream>,
    context: Arc<CudaContext>,
}

static STREAMS_SO_FAR: AtomicUsize = AtomicUsize::new(0);

/// A size that overflows becomes one that no GPU has.
fn byte_len<T>(len: usize) -> usize {
    len.saturating_mul(size_of::<T>())
}

impl CudaStream {
    pub(super) fn new(context: &Arc<CudaContext>, stream: cudrive::Result<Stream>) -> Arc<Self> {
        let cache = GraphCache::with_options(&GraphCacheOptions::new().capture_other_code(true));
        STREAMS_SO_FAR.fetch_add(1, Ordering::Relaxed);
        Arc::new(Self { cache: cache.into(), stream, context: context.clone() })
    }

    /// Returns whether the process has had just one stream, so that no work has another's to wait for.
    pub(super) fn is_the_only_one() -> bool {
        STREAMS_SO_FAR.load(Ordering::Relaxed) == 1
    }

    /// Returns cudrive's stream. cudarc has no such method.
    pub fn as_cudrive(&self) -> cudrive::Result<&Stream> {
        self.stream.as_ref().map_err(Clone::clone)
    }

    /// Returns the stream's context.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    /// Returns the raw handle for a C launcher, and makes the context current for it.
    pub fn cu_stream(&self) -> sys::CUstream {
        let Ok(stream) = &self.stream else { return std::ptr::null_mut() };
        // If this fails, then so does the launcher's work.
        _ = self.context.bind_to_thread();
        step::stop_listing(stream);
        stream.as_raw()
    }

    /// Blocks until the stream's work has finished.
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.as_cudrive()?.synchronize()?)
    }

    /// Returns whether the stream is being captured.
    pub fn capture_status(&self) -> Result<CUstreamCaptureStatus> {
        Ok(match self.as_cudrive()?.capture_status()? {
            CaptureStatus::Inactive => CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE,
            CaptureStatus::Active => CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE,
            _ => CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_INVALIDATED,
        })
    }

    /// Allocates `len` elements with unspecified values.
    ///
    /// # Safety
    /// Nothing is required. It is `unsafe` as in cudarc.
    pub unsafe fn alloc<T: DeviceRepr>(self: &Arc<Self>, len: usize) -> Result<CudaSlice<T>> {
        Ok(CudaSlice::new(self.as_cudrive()?.alloc(byte_len::<T>(len))?, self))
    }

    /// Allocates `len` zeros.
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(
        self: &Arc<Self>,
        len: usize,
    ) -> Result<CudaSlice<T>> {
        Ok(CudaSlice::new(self.as_cudrive()?.zeros(byte_len::<T>(len))?, self))
    }

    /// Copies host memory to a new buffer.
    pub fn clone_htod<T: DeviceRepr, Src: HostSlice<T> + ?Sized>(
        self: &Arc<Self>,
        source: &Src,
    ) -> Result<CudaSlice<T>> {
        Ok(CudaSlice::new(self.as_cudrive()?.upload(bytes_of(source.as_ref()))?, self))
    }

    /// Copies device memory, which may be another GPU's, to a new buffer.
    pub fn clone_dtod<T: DeviceRepr, Src: DevicePtr<T>>(
        self: &Arc<Self>,
        source: &Src,
    ) -> Result<CudaSlice<T>> {
        Ok(CudaSlice::new(self.as_cudrive()?.duplicate(&source.as_view().as_bytes())?, self))
    }

    /// Copies device memory to a new vector.
    pub fn clone_dtoh<T: DeviceRepr, Src: DevicePtr<T>>(
        self: &Arc<Self>,
        source: &Src,
    ) -> Result<Vec<T>> {
        // SAFETY: any bytes are a `T`.
        let mut elements = Vec::from_iter((0..source.len()).map(|_| unsafe { std::mem::zeroed() }));
        self.memcpy_dtoh(source, &mut elements).map(|()| elements)
    }

    /// Copies host memory to the start of `destination`.
    pub fn memcpy_htod<T: DeviceRepr, Src: HostSlice<T> + ?Sized, Dst: DevicePtrMut<T>>(
        self: &Arc<Self>,
        source: &Src,
        destination: &mut Dst,
    ) -> Result<()> {
        let source = bytes_of(source.as_ref());
        let destination = destination.as_view().as_bytes().try_slice(..source.len())?;
        Ok(self.as_cudrive()?.upload_into(source, &mut destination.shared_mut())?)
    }

    /// Copies device memory to the start of `destination`.
    pub fn memcpy_dtod<T, Src: DevicePtr<T>, Dst: DevicePtrMut<T>>(
        self: &Arc<Self>,
        source: &Src,
        destination: &mut Dst,
    ) -> Result<()> {
        let source = source.as_view().as_bytes();
        let destination = destination.as_view().as_bytes().try_slice(..source.len())?;
        Ok(self.as_cudrive()?.copy(&source, &mut destination.shared_mut())?)
    }

    /// Copies device memory to the start of `destination`, and blocks until it has arrived.
    pub fn memcpy_dtoh<T: DeviceRepr, Src: DevicePtr<T>, Dst: HostSlice<T> + ?Sized>(
        self: &Arc<Self>,
        source: &Src,
        destination: &mut Dst,
    ) -> Result<()> {
        let (source, destination) =
            (source.as_view().as_bytes(), bytes_of_mut(destination.as_mut()));
        // One that is too short is left whole, for cudrive to refuse.
        let len = source.len().min(destination.len());
        Ok(self.as_cudrive()?.download_into(&source, &mut destination[..len])?)
    }
}

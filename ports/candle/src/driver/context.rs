//! A GPU, and the code that is loaded on it.

use std::sync::Arc;

use cudrive::{Context, Device, Kernel, Library, StreamOptions};

use super::{CudaStream, Result, sys};
use crate::nvrtc::Ptx;

/// A device's primary context.
#[derive(Debug)]
pub struct CudaContext(Context);

/// Loaded PTX.
#[derive(Debug)]
pub struct CudaModule(Library);

/// A kernel.
#[derive(Clone, Debug)]
pub struct CudaFunction(pub(super) Kernel);

impl CudaContext {
    /// Opens a GPU, and makes its context current on this thread.
    pub fn new(ordinal: usize) -> Result<Arc<Self>> {
        let context = Self(Context::new(ordinal)?);
        context.bind_to_thread().map(|()| Arc::new(context))
    }

    /// Returns the number of GPUs.
    pub fn device_count() -> Result<i32> {
        Ok(Device::count()? as i32)
    }

    /// Returns cudrive's context. cudarc has no such method.
    pub fn as_cudrive(&self) -> &Context {
        &self.0
    }

    /// Returns the GPU's number.
    pub fn ordinal(&self) -> usize {
        self.0.device().ordinal()
    }

    /// Returns the GPU's handle.
    pub fn cu_device(&self) -> sys::CUdevice {
        self.0.device().as_raw()
    }

    /// Makes the context current on this thread.
    pub fn bind_to_thread(&self) -> Result<()> {
        Ok(self.0.make_current()?)
    }

    /// Creates a stream that is not ordered with stream 0.
    pub fn new_stream(self: &Arc<Self>) -> Result<Arc<CudaStream>> {
        Ok(CudaStream::new(self, Ok(self.0.create_stream()?)))
    }

    /// Creates a stream that is ordered with stream 0, as CUDA's per-thread stream is. Unlike that one, it is
    /// the same stream on every thread. If it cannot be created, each use of it gives the error.
    pub fn per_thread_stream(self: &Arc<Self>) -> Arc<CudaStream> {
        CudaStream::new(self, self.0.create_stream_with(&StreamOptions::new().blocking(true)))
    }

    /// Loads PTX.
    pub fn load_module(self: &Arc<Self>, ptx: Ptx) -> Result<Arc<CudaModule>> {
        Ok(Arc::new(CudaModule(self.0.load_library(ptx.0)?)))
    }

    /// Does nothing: cudrive orders buffers across streams, at no cost on one stream.
    ///
    /// # Safety
    /// Nothing is required. It is `unsafe` as in cudarc.
    pub unsafe fn disable_event_tracking(&self) {}

    /// Returns true, since buffers are always ordered across streams.
    pub fn is_event_tracking(&self) -> bool {
        true
    }
}

impl CudaModule {
    /// Returns the kernel called `name`.
    pub fn load_function(self: &Arc<Self>, name: &str) -> Result<CudaFunction> {
        Ok(CudaFunction(self.0.kernel(name)?))
    }
}

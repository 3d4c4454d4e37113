//! Matrix products by cuBLAS.

pub mod result;
pub mod sys;

use std::ffi::{c_int, c_longlong};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudrive::{DeviceSlice, Stream};

use self::result::CublasError;
use self::sys::{
    Functions, RawHandle, cublasComputeType_t, cublasGemmAlgo_t, cublasOperation_t, cudaDataType_t,
};
use crate::driver::{CudaStream, DevicePtr, DevicePtrMut};

static HANDLES_SO_FAR: AtomicU64 = AtomicU64::new(0);

/// A cuBLAS handle on one stream.
pub struct CudaBlas {
    raw: RawHandle,
    /// No other handle has had it.
    id: u64,
    functions: &'static Functions,
    stream: Stream,
    /// With this, cuBLAS allocates nothing, so its products can be captured.
    workspace: DeviceSlice<u8>,
}

// SAFETY: cuBLAS lets any thread use a handle.
unsafe impl Send for CudaBlas {}
// SAFETY: as above, and nothing changes the handle's settings.
unsafe impl Sync for CudaBlas {}

/// What [`result::gemm_strided_batched_ex`] takes. cudarc has a raw pointer here.
#[derive(Clone, Copy, Debug)]
pub struct Handle<'a>(&'a CudaBlas);

impl CudaBlas {
    /// Creates a handle whose work goes to `stream`.
    pub fn new(stream: Arc<CudaStream>) -> Result<Self, CublasError> {
        let (functions, stream) =
            (sys::cublas().map_err(CublasError::Unusable)?, stream.as_cudrive()?);
        let _current = stream.context().enter()?;
        // These are the sizes that cuBLAS takes by itself, so that it picks the same kernels.
        let is_hopper_or_later = stream.context().device().compute_capability()?.major() >= 9;
        let workspace = stream.alloc(if is_hopper_or_later { 32 << 20 } else { 4 << 20 })?;
        let mut raw = std::ptr::null_mut();
        // SAFETY: the context is current, and the result keeps the stream and the workspace.
        unsafe {
            CublasError::check((functions.cublasCreate_v2)(&mut raw))?;
            let id = HANDLES_SO_FAR.fetch_add(1, Ordering::Relaxed);
            let blas = Self { raw, id, functions, stream: stream.clone(), workspace };
            CublasError::check((functions.cublasSetStream_v2)(raw, stream.as_raw()))?;
            let (start, len) = (blas.workspace.as_ptr().as_raw(), blas.workspace.len());
            CublasError::check((functions.cublasSetWorkspace_v2)(raw, start, len)).map(|()| blas)
        }
    }

    /// Returns the handle, which callers dereference.
    pub fn handle(&self) -> impl std::ops::Deref<Target = Handle<'_>> {
        std::mem::ManuallyDrop::new(Handle(self))
    }
}

impl Drop for CudaBlas {
    fn drop(&mut self) {
        // A step may have captured products that it has not enqueued yet.
        _ = self.stream.synchronize();
        if let Ok(_current) = self.stream.context().enter() {
            // SAFETY: the handle is live, and its work has finished.
            unsafe { (self.functions.cublasDestroy_v2)(self.raw) };
        }
    }
}

impl fmt::Debug for CudaBlas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CudaBlas").field("stream", &self.stream).finish_non_exhaustive()
    }
}

/// The arguments of one product, with cuBLAS's names.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug)]
pub struct GemmConfig<T> {
    pub transa: cublasOperation_t,
    pub transb: cublasOperation_t,
    pub m: c_int,
    pub n: c_int,
    pub k: c_int,
    pub alpha: T,
    pub lda: c_int,
    pub ldb: c_int,
    pub beta: T,
    pub ldc: c_int,
}

/// The arguments of a batch of products, with cuBLAS's names.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug)]
pub struct StridedBatchedConfig<T> {
    pub gemm: GemmConfig<T>,
    pub batch_size: c_int,
    pub stride_a: c_longlong,
    pub stride_b: c_longlong,
    pub stride_c: c_longlong,
}

/// Products of matrices of `T`. candle uses this for `f64` alone.
pub trait Gemm<T> {
    /// Enqueues a batch of products.
    ///
    /// # Safety
    /// The buffers are large enough for `config`.
    unsafe fn gemm_strided_batched<A: DevicePtr<T>, B: DevicePtr<T>, C: DevicePtrMut<T>>(
        &self,
        config: StridedBatchedConfig<T>,
        a: &A,
        b: &B,
        c: &mut C,
    ) -> Result<(), CublasError>;
}

impl Gemm<f64> for CudaBlas {
    unsafe fn gemm_strided_batched<A: DevicePtr<f64>, B: DevicePtr<f64>, C: DevicePtrMut<f64>>(
        &self,
        config: StridedBatchedConfig<f64>,
        a: &A,
        b: &B,
        c: &mut C,
    ) -> Result<(), CublasError> {
        let StridedBatchedConfig { gemm, batch_size, stride_a, stride_b, stride_c } = config;
        let (stream, real) = (a.as_view().stream(), cudaDataType_t::CUDA_R_64F);
        let ((a, _a), (b, _b), (c, _c)) =
            (a.device_ptr(stream), b.device_ptr(stream), c.device_ptr_mut(stream));
        // SAFETY: as the caller promises.
        #[rustfmt::skip]
        let result = unsafe {
            result::gemm_strided_batched_ex(
                Handle(self), gemm.transa, gemm.transb, gemm.m, gemm.n, gemm.k, (&raw const gemm.alpha).cast(),
                a as _, real, gemm.lda, stride_a,
                b as _, real, gemm.ldb, stride_b, (&raw const gemm.beta).cast(),
                c as _, real, gemm.ldc, stride_c,
                batch_size, cublasComputeType_t::CUBLAS_COMPUTE_64F, cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT_TENSOR_OP,
            )
        };
        result
    }
}

//! The declarations of `cublas_api.h` that candle needs.

use std::ffi::{c_int, c_longlong, c_void};

use cudrive::sys::CUstream;

c_enum!(cublasOperation_t { CUBLAS_OP_N = 0, CUBLAS_OP_T = 1 });
c_enum!(cudaDataType_t { CUDA_R_32F = 0, CUDA_R_64F = 1, CUDA_R_16F = 2, CUDA_R_16BF = 14 });
c_enum!(cublasGemmAlgo_t { CUBLAS_GEMM_DEFAULT_TENSOR_OP = 99 });
c_enum!(cublasComputeType_t {
    CUBLAS_COMPUTE_16F = 64,
    CUBLAS_COMPUTE_32F = 68,
    CUBLAS_COMPUTE_64F = 70,
    CUBLAS_COMPUTE_32F_FAST_16F = 74,
    CUBLAS_COMPUTE_32F_FAST_16BF = 75,
    CUBLAS_COMPUTE_32F_FAST_TF32 = 77
});

pub(super) type RawHandle = *mut c_void;

functions! {
    cublas from if cfg!(windows) { ["cublas64_13.dll", "cublas64_12.dll"] } else { ["libcublas.so.13", "libcublas.so.12"] };
    fn cublasCreate_v2(*mut RawHandle);
    fn cublasDestroy_v2(RawHandle);
    fn cublasSetStream_v2(RawHandle, CUstream);
    fn cublasSetWorkspace_v2(RawHandle, u64, usize);
    fn cublasGemmStridedBatchedEx(
        RawHandle, cublasOperation_t, cublasOperation_t, c_int, c_int, c_int, *const c_void,
        *const c_void, cudaDataType_t, c_int, c_longlong,
        *const c_void, cudaDataType_t, c_int, c_longlong, *const c_void,
        *mut c_void, cudaDataType_t, c_int, c_longlong,
        c_int, cublasComputeType_t, cublasGemmAlgo_t
    );
}

//! cuBLAS calls that take raw addresses.

use std::ffi::{c_int, c_longlong, c_void};

use super::Handle;
use super::sys::{cublasComputeType_t, cublasGemmAlgo_t, cublasOperation_t, cudaDataType_t};
use crate::driver::pointer::Loans;

library_error!(CublasError, "cuBLAS");

/// Calls `cublasGemmStridedBatchedEx`, and declares that it reads the buffers of `a` and `b` and writes that of `c`.
///
/// # Safety
/// As for that function. The three addresses come from `device_ptr` or `device_ptr_mut`, whose guards still live.
#[allow(clippy::too_many_arguments)]
pub unsafe fn gemm_strided_batched_ex(
    handle: Handle<'_>,
    transa: cublasOperation_t,
    transb: cublasOperation_t,
    m: c_int,
    n: c_int,
    k: c_int,
    alpha: *const c_void,
    a: *const c_void,
    a_type: cudaDataType_t,
    lda: c_int,
    stride_a: c_longlong,
    b: *const c_void,
    b_type: cudaDataType_t,
    ldb: c_int,
    stride_b: c_longlong,
    beta: *const c_void,
    c: *mut c_void,
    c_type: cudaDataType_t,
    ldc: c_int,
    stride_c: c_longlong,
    batch_count: c_int,
    compute_type: cublasComputeType_t,
    algorithm: cublasGemmAlgo_t,
) -> Result<(), CublasError> {
    let Handle(blas) = handle;
    Loans::with(|loans| {
        let [read_a, read_b, written] =
            [a, b, c.cast_const()].map(|address| loans.claim(address.addr() as u64));
        let buffers =
            (read_a, read_b, written.map(|view| view.shared_mut()), blas.workspace.shared_mut());
        // SAFETY: both scalars have the type that goes with the compute type.
        let scalars = [alpha, beta].map(|at| unsafe {
            std::slice::from_raw_parts(at.cast::<u8>(), scalar_bytes(compute_type))
        });
        let types = (transa, transb, [a_type, b_type, c_type], compute_type, algorithm);
        let sizes = ([m, n, k, lda, ldb, ldc, batch_count], [stride_a, stride_b, stride_c]);
        let key = (blas.id, types, sizes, scalars, [a.addr(), b.addr(), c.addr()]);
        // SAFETY: as the caller promises. The context is current, and the workspace's lock keeps other threads out.
        #[rustfmt::skip]
        let multiply = |_| CublasError::check(unsafe {
            (blas.functions.cublasGemmStridedBatchedEx)(
                blas.raw, transa, transb, m, n, k, alpha,
                a, a_type, lda, stride_a,
                b, b_type, ldb, stride_b, beta,
                c, c_type, ldc, stride_c,
                batch_count, compute_type, algorithm,
            )
        });
        // SAFETY: the key has every argument, and names a handle whose settings never change.
        unsafe { blas.stream.with_ptrs_keyed(key, buffers, multiply) }
    })
}

fn scalar_bytes(compute_type: cublasComputeType_t) -> usize {
    match compute_type {
        cublasComputeType_t::CUBLAS_COMPUTE_16F => 2,
        cublasComputeType_t::CUBLAS_COMPUTE_64F => 8,
        _ => 4,
    }
}

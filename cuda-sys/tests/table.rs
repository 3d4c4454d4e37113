//! The function table and the integer newtypes.

use std::ffi::{c_int, c_void};

use cudrive_sys::{CUresult, Driver, Function};

#[test]
fn every_export_has_its_exact_name_and_first_version() {
    assert_eq!(Function::ALL.len(), 586);
    assert!(Function::ALL.iter().all(|function| !function.name().contains("_pt")));
    let samples = [
        (Function::cuMemAlloc, "cuMemAlloc", 2000),
        (Function::cuMemAlloc_v2, "cuMemAlloc_v2", 3020),
        (Function::cuLibraryLoadData, "cuLibraryLoadData", 12_000),
        (Function::cuKernelGetParamInfo, "cuKernelGetParamInfo", 12_040),
        (Function::cuCtxCreate_v4, "cuCtxCreate_v4", 12_050),
        (Function::cuCtxSynchronize_v2, "cuCtxSynchronize_v2", 13_000),
    ];
    for (function, name, since) in samples {
        assert_eq!((function.name(), function.since()), (name, since));
    }
}

#[test]
fn a_present_function_is_called_and_a_missing_one_is_a_status() {
    extern "system" fn version(answer: &mut c_int) -> CUresult {
        *answer = 12_340;
        CUresult::CUDA_SUCCESS
    }
    let lookup = |function| {
        if function == Function::cuDriverGetVersion {
            version as *const c_void
        } else {
            std::ptr::null()
        }
    };
    let mut answer = 0;
    // SAFETY: the one function has the right signature, and gets a live integer.
    let statuses = unsafe {
        let driver = Driver::from_lookup("test", lookup);
        [driver.cuDriverGetVersion(&mut answer), driver.cuInit(0)]
    };
    assert_eq!(
        (statuses, answer),
        ([CUresult::CUDA_SUCCESS, CUresult::CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER], 12_340)
    );
}

#[test]
fn an_unknown_value_keeps_its_number() {
    assert_eq!(
        (CUresult(2).name(), CUresult(4242).name()),
        (Some("CUDA_ERROR_OUT_OF_MEMORY"), None)
    );
    assert!(format!("{:?}", CUresult(4242)).contains("4242"));
}

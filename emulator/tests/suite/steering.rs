//! Posing as other drivers and devices, and steering calls.

use std::sync::{Arc, Mutex};

use cudrive_emulator::{Config, call_count, call_counts, fail_call, hold, on_call};
use test_harness::{emulated, emulated_as, in_child};

use crate::raw::*;

#[test]
fn an_old_driver_has_only_its_own_symbols() {
    for (minor, has_param_info) in [(0, false), (4, true)] {
        emulated_as(Config::new().driver_version(12, minor), || {
            let gpu = Gpu::open();
            let version: i32 = made!(gpu, cuDriverGetVersion());
            assert_eq!(version as u32, 12_000 + 10 * minor);
            assert_eq!(gpu.driver.has(Function::cuKernelGetParamInfo), has_param_info);
            assert!(
                gpu.driver.has(Function::cuLibraryLoadData)
                    && !gpu.driver.has(Function::cuLogsDumpToMemory)
            );
            Ok(())
        });
    }
}

#[test]
fn a_device_may_lack_pools_and_memory() {
    emulated_as(Config::new().pools(false).memory(1000), || {
        let gpu = Gpu::open();
        assert_eq!(
            status!(gpu, cuMemAllocAsync(&mut 0, 4, gpu.a)),
            CUresult::CUDA_ERROR_NOT_SUPPORTED
        );
        let block = gpu.alloc(600);
        assert_eq!(status!(gpu, cuMemAlloc_v2(&mut 0, 600)), CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        ok!(gpu, cuMemFree_v2(block));
        ok!(gpu, cuMemFree_v2(gpu.alloc(1000)));
        Ok(())
    });
}

#[test]
fn calls_are_counted_hooked_and_failed() {
    emulated(|| {
        let (gpu, seen) = (Gpu::open(), Arc::new(Mutex::new(Vec::new())));
        let (before, log) = (call_count(), seen.clone());
        on_call(move |function| log.lock().unwrap().push(function));
        fail_call(2, CUresult(4242));
        let statuses = [(); 3].map(|()| status!(gpu, cuStreamQuery(gpu.a)));
        assert_eq!(statuses, [SUCCESS, CUresult(4242), SUCCESS]);
        assert_eq!((call_count() - before, call_counts()["cuStreamQuery"]), (3, 3));
        assert_eq!(*seen.lock().unwrap(), [Function::cuStreamQuery; 3]);
        Ok(())
    });
}

#[test]
fn a_held_stream_waits_while_others_go_on() {
    emulated(|| {
        let gpu = Gpu::open();
        let (words, held) = (gpu.alloc(8), hold(gpu.a));
        gpu.store(gpu.a, words, 1);
        gpu.store(gpu.b, words + 4, 2);
        ok!(gpu, cuStreamSynchronize(gpu.b));
        assert!(gpu.is_busy(gpu.a));
        drop(held);
        assert_eq!(gpu.read(words, 2), [1, 2]);
        ok!(gpu, cuMemFree_v2(words));
        Ok(())
    });
}

#[test]
fn it_says_what_it_is_and_can_be_installed_twice() {
    emulated(|| {
        cudrive_emulator::install()?;
        let (gpu, mut name) = (Gpu::open(), [0u8; 64]);
        ok!(gpu, cuDeviceGetName(name.as_mut_ptr().cast(), 64, 1));
        assert!(name.starts_with(b"cudrive emulator (not a GPU)\0"));
        Ok(())
    });
}

#[test]
fn a_forced_backend_is_never_swapped_for_the_other() {
    let cases =
        [("gpu", "missing-driver"), ("", "missing-driver"), ("tpu", "must be gpu or emulator")];
    for (backend, words) in cases {
        in_child(
            backend,
            &[("CUDRIVE_BACKEND", backend), ("CUDRIVE_DRIVER", "missing-driver")],
            || {
                let error = cudrive_emulator::install_if_no_gpu().unwrap_err();
                assert!(error.to_string().contains(words), "{error}");
                Ok(())
            },
        );
    }
}

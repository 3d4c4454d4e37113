//! What the real driver does after a fault and after a fork. Each test has a process of its own.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use test_harness::{faulting, isolated};

use crate::raw::*;

const ILLEGAL_ADDRESS: CUresult = CUresult::CUDA_ERROR_ILLEGAL_ADDRESS;

#[test]
fn a_fault_comes_late_and_the_context_stays_dead() {
    faulting(|| {
        let gpu = Gpu::open();
        gpu.stall(gpu.a);
        gpu.store(gpu.a, 0, 1);
        assert_eq!(status!(gpu, cuStreamSynchronize(gpu.a)), ILLEGAL_ADDRESS);
        assert_eq!(status!(gpu, cuMemAlloc_v2(&mut 0, 4)), ILLEGAL_ADDRESS);
        assert_eq!(status!(gpu, cuStreamSynchronize(gpu.b)), ILLEGAL_ADDRESS);

        let (driver, mut context) = (gpu.driver, null_mut());
        drop(gpu);
        let revived = unsafe {
            driver.cuDevicePrimaryCtxRetain(&mut context, 0) == SUCCESS
                && driver.cuCtxSetCurrent(context) == SUCCESS
                && driver.cuMemAlloc_v2(&mut 0, 4) == SUCCESS
        };
        assert!(!revived);
        Ok(())
    });
}

#[test]
fn after_a_fault_a_callback_runs_and_a_host_function_does_not() {
    unsafe extern "system" fn host_function(sender: *mut c_void) {
        unsafe { &*sender.cast::<Sender<Option<CUresult>>>() }.send(None).unwrap();
    }
    unsafe extern "system" fn callback(_: CUstream, status: CUresult, sender: *mut c_void) {
        unsafe { &*sender.cast::<Sender<Option<CUresult>>>() }.clone().send(Some(status)).unwrap();
    }
    faulting(|| {
        let (gpu, (sender, ran)) = (Gpu::open(), channel::<Option<CUresult>>());
        let sender = std::ptr::from_ref(&sender).cast_mut().cast();
        gpu.stall(gpu.a);
        gpu.store(gpu.a, 0, 1);
        ok!(gpu, cuLaunchHostFunc(gpu.a, Some(host_function), sender));
        ok!(gpu, cuStreamAddCallback(gpu.a, Some(callback), sender, 0));
        assert_eq!(ran.recv_timeout(Duration::from_secs(30))?, Some(ILLEGAL_ADDRESS));
        Ok(())
    });
}

#[test]
fn after_a_fault_a_graphs_host_nodes_are_called_unless_a_kernel_is_in_the_way() {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    static IS_REPORTED: AtomicBool = AtomicBool::new(false);
    unsafe extern "system" fn host_node(_: *mut c_void) {
        CALLS.fetch_add(1, Ordering::SeqCst);
        eventually(|| IS_REPORTED.load(Ordering::SeqCst));
    }
    fn eventually(holds: impl Fn() -> bool) -> bool {
        (0..5000).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            holds()
        })
    }
    faulting(|| {
        let gpu = Gpu::open();
        let call = || ok!(gpu, cuLaunchHostFunc(gpu.a, Some(host_node), null_mut()));
        let exec = gpu.capture(|| {
            (0..3).for_each(|_| call());
            gpu.stall(gpu.a);
            call();
        });
        ok!(gpu, cuGraphLaunch(exec, gpu.a));
        assert!(eventually(|| CALLS.load(Ordering::SeqCst) == 1));
        gpu.store(gpu.b, 0, 1);
        assert_eq!(status!(gpu, cuStreamSynchronize(gpu.b)), ILLEGAL_ADDRESS);
        assert_eq!(CALLS.load(Ordering::SeqCst), 1);
        IS_REPORTED.store(true, Ordering::SeqCst);
        assert!(eventually(|| CALLS.load(Ordering::SeqCst) >= 3));
        std::thread::sleep(Duration::from_millis(100));
        assert_eq!(CALLS.load(Ordering::SeqCst), 3);
        Ok(())
    });
}

#[test]
fn a_trap_and_a_misaligned_store_have_their_own_statuses() {
    for (variant, expected) in [("trap", 719), ("misaligned", 716)] {
        test_harness::in_child(variant, &[], || {
            test_harness::backend();
            let gpu = Gpu::open();
            if variant == "trap" {
                gpu.launch("stop", gpu.a, args![])
            } else {
                gpu.store(gpu.a, gpu.alloc(8) + 1, 1)
            }
            assert_eq!(status!(gpu, cuCtxSynchronize()), CUresult(expected));
            Ok(())
        });
    }
}

#[cfg(unix)]
#[test]
fn a_forked_child_is_not_initialised() {
    isolated(|| {
        let (gpu, mut exit) = (Gpu::open(), 0);
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::_exit(gpu.driver.cuMemAlloc_v2(&mut 0, 4).0 as i32);
            }
            libc::waitpid(child, &mut exit, 0);
        }
        assert_eq!(CUresult(libc::WEXITSTATUS(exit) as u32), CUresult::CUDA_ERROR_NOT_INITIALIZED);
        Ok(())
    });
}

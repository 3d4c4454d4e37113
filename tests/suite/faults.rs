//! Faults, forks, exits and deliberate leaks. Each test has a process of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crate::support::*;

/// One of every kind of object, with work done on them.
fn objects(gpu: &Gpu) -> Result<impl Send + use<>> {
    let (pooled, mut plain) = (gpu.a.upload(&[1u32])?, gpu.b.alloc_plain::<u32>(1)?);
    let mut pinned = gpu.ctx.alloc_pinned::<u32>(1)?;
    let graph =
        gpu.a.capture(|| gpu.a.copy(&pooled, &mut plain).and(gpu.a.copy(&plain, &mut pinned)))?;
    let mut exec = graph.instantiate()?;
    replay(&mut exec, &gpu.b)?;
    Ok((
        pooled,
        plain,
        pinned,
        graph,
        exec,
        gpu.a.record_event()?,
        gpu.ctx.load_library(IMAGES)?,
        gpu.ctx.create_stream()?,
    ))
}

#[test]
fn after_a_fault_waits_and_futures_give_it_and_drops_are_quiet() {
    let output = test_harness::child_output("", &[], || {
        test_harness::backend();
        let (gpu, witness) = (Gpu::open(0)?, Arc::new(()));
        let (objects, mut pinned, stop) =
            (objects(&gpu)?, gpu.ctx.alloc_pinned::<u32>(1)?, gpu.library.kernel("stop")?);
        gpu.run(&gpu.a, "spin", (500_000u32,))?;
        // SAFETY: the kernel touches no memory.
        unsafe { gpu.a.launch(&stop, threads(1), ())? };
        gpu.a.fill(&mut pinned, 1)?;
        let (kept, event) = (witness.clone(), gpu.a.record_event()?);
        gpu.a.launch_host_fn(move || panic!("{kept:?} ran after a fault"))?;
        gpu.a.keep_alive(witness.clone())?;
        let futures = [event.completion(), gpu.a.completion()];

        let error = fails(gpu.a.synchronize(), ErrorKind::Fault, &["context is dead"]);
        assert!(error.is_fatal() && error.code() == Some(719));
        futures
            .into_iter()
            .for_each(|future| _ = fails(pollster::block_on(future), ErrorKind::Fault, &[]));
        fails(pinned.read(), ErrorKind::Fault, &[]);
        fails(gpu.b.zeros::<u8>(1), ErrorKind::Fault, &[]);
        fails(pollster::block_on(gpu.b.completion()), ErrorKind::Fault, &[]);
        drop((objects, pinned, stop, event, gpu));
        assert_eq!(Arc::strong_count(&witness), 1);
        assert!(Context::new(0).and_then(|ctx| ctx.create_stream()?.zeros::<u8>(1)).is_err());
        Ok(())
    });
    expect_quiet_success(output);
}

fn expect_quiet_success(output: Option<std::process::Output>) {
    if let Some(output) = output {
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    }
}

#[test]
fn a_fault_during_a_capture_ends_it_with_a_fatal_error() {
    test_harness::faulting(|| {
        let gpu = Gpu::open(0)?;
        let result = gpu.a.capture(|| {
            gpu.stall(&gpu.a)?;
            gpu.run(&gpu.b, "store", (Arg::null(), 1u32))?;
            gpu.b.synchronize()
        });
        assert_eq!(fails(result, ErrorKind::Fault, &[]).code(), Some(700));
        fails(gpu.ctx.synchronize(), ErrorKind::Fault, &[]);
        Ok(())
    });
}

#[cfg(unix)]
#[test]
fn objects_can_be_dropped_after_the_driver_has_shut_down_at_exit() {
    static LATE: std::sync::Mutex<Option<Box<dyn Send>>> = std::sync::Mutex::new(None);
    extern "C" fn drop_late() {
        drop(LATE.lock().unwrap().take().unwrap());
    }
    expect_quiet_success(test_harness::child_output("", &[], || {
        // Registered before the driver's own handlers, so it runs after them.
        // SAFETY: the function takes no arguments.
        unsafe { libc::atexit(drop_late) };
        test_harness::backend();
        set_error_handler(|error| eprintln!("{error}"));
        let gpu = Gpu::open(0)?;
        *LATE.lock().unwrap() = Some(Box::new((objects(&gpu)?, gpu)));
        Ok(())
    }));
}

#[cfg(unix)]
#[test]
fn a_forked_child_gets_errors_that_name_fork_and_drops_nothing() {
    test_harness::isolated(|| {
        let gpu = Gpu::open(0)?;
        let (objects, buffer, pinned) =
            (objects(&gpu)?, gpu.a.upload(&[5u32])?, gpu.ctx.alloc_pinned::<u32>(1)?);
        let ((entered, inside), (leave, left)) =
            (std::sync::mpsc::channel(), std::sync::mpsc::channel::<()>());
        // Another thread is using the stream when the fork comes, and does not exist in the child.
        let stream = gpu.a.clone();
        let holder = std::thread::spawn(move || {
            stream.with_ptrs((), |()| _ = (entered.send(()), left.recv()))
        });
        inside.recv()?;

        // SAFETY: the child only makes the calls under test, and then exits.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let results = [
                gpu.a.synchronize(),
                gpu.bump(&gpu.a, &buffer, 1),
                gpu.a.download(&buffer).map(drop),
                gpu.a.upload(&[1u8]).map(drop),
                gpu.a.capture(|| Ok(())).map(drop),
                pinned.read().map(drop),
                pollster::block_on(gpu.a.completion()),
                gpu.ctx.load_library(IMAGES).map(drop),
                Context::new(0).map(drop),
                buffer.free_sync(),
            ];
            drop((objects, pinned, gpu));
            let names_fork = |result: &Result<()>| {
                result
                    .as_ref()
                    .is_err_and(|e| e.kind() == ErrorKind::Forked && e.to_string().contains("fork"))
            };
            // SAFETY: this ends the child without running the parent's handlers.
            unsafe {
                libc::_exit(
                    results
                        .iter()
                        .position(|result| !names_fork(result))
                        .map_or(0, |index| index as i32 + 1),
                )
            };
        }
        let mut status = 0;
        // SAFETY: the pointer is to a live integer.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        drop(leave);
        holder.join().unwrap()?;
        assert_eq!(gpu.a.download(&buffer)?, [5]);
        Ok(())
    });
}

#[test]
fn leaks_are_the_worst_of_forgetting_a_future_or_a_capture() {
    test_harness::faulting(|| {
        let gpu = Gpu::open(0)?;
        let (mut pinned, buffer) = (gpu.ctx.alloc_pinned::<u32>(1)?, gpu.a.upload(&[1u32])?);
        gpu.stall(&gpu.a)?;
        gpu.a.copy(&buffer, &mut pinned)?;
        // As good as forgotten, in a place where a leak checker still finds it.
        static NEVER_DROPPED: std::sync::OnceLock<Completion> = std::sync::OnceLock::new();
        NEVER_DROPPED.get_or_init(|| gpu.a.completion());
        std::mem::forget(gpu.a.begin_capture(&CaptureOptions::new())?);
        gpu.bump(&gpu.a, &buffer, 1)?;
        drop((pinned, buffer));
        fails(gpu.a.synchronize(), ErrorKind::RefusedInCapture, &[]);
        assert_eq!(gpu.b.download(&gpu.b.upload(&[2u32])?)?, [2]);
        assert_eq!(cudrive_emulator::take_reports(), []);
        Ok(())
    });
}

/// Replays `graph` behind a slow kernel, traps on another stream, and drops the executable.
fn drop_after_a_fault(gpu: &Gpu, graph: Graph) -> Outcome {
    let (mut exec, stop) = (graph.instantiate()?, gpu.library.kernel("stop")?);
    replay(&mut exec, &gpu.a)?;
    // SAFETY: the kernel touches no memory.
    unsafe { gpu.b.launch(&stop, threads(1), ())? };
    fails(gpu.b.synchronize(), ErrorKind::Fault, &[]);
    drop((graph, exec));
    Ok(())
}

#[test]
fn host_nodes_that_run_on_after_a_fault_never_call_a_dropped_closure() {
    static DROPS: AtomicUsize = AtomicUsize::new(0);
    struct Witness(AtomicUsize);
    impl Drop for Witness {
        fn drop(&mut self) {
            DROPS.fetch_add(1, Ordering::SeqCst);
        }
    }
    test_harness::faulting(|| {
        let (gpu, errors) = (Gpu::open(0)?, handled_errors());
        let graph = gpu.a.capture(|| {
            (0..200).try_for_each(|_| {
                let witness = Box::new(Witness(AtomicUsize::new(0)));
                gpu.a.launch_host_fn(move || {
                    assert_eq!(witness.0.fetch_add(1, Ordering::SeqCst), 0);
                    std::thread::sleep(Duration::from_millis(2));
                })
            })
        })?;
        drop_after_a_fault(&gpu, graph)?;
        // Whatever was freed is overwritten, while the driver gets to the remaining nodes.
        let _noise = Vec::from_iter((0..10_000).map(|size| vec![0xa5u8; size % 100]));
        std::thread::sleep(Duration::from_secs(1));
        // The one that was running then goes with a later call.
        _ = gpu.a.alloc::<u8>(1);
        assert_eq!(DROPS.load(Ordering::SeqCst), 200);
        assert!(errors.lock().unwrap().iter().all(Error::is_fatal), "{errors:?}");
        Ok(())
    });
}

#[test]
fn what_another_librarys_host_node_may_use_is_leaked_after_a_fault() {
    extern "system" fn nap(_: *mut std::ffi::c_void) {
        std::thread::sleep(Duration::from_millis(2));
    }
    test_harness::faulting(|| {
        static DATA: std::sync::LazyLock<Arc<()>> = std::sync::LazyLock::new(Arc::default);
        let gpu = Gpu::open(0)?;
        let graph = gpu.a.capture(|| {
            gpu.a.keep_alive(DATA.clone())?;
            gpu.a.with_ptrs((), |()| {
                for _ in 0..200 {
                    raw!(cuLaunchHostFunc(gpu.a.as_raw(), Some(nap), std::ptr::null_mut()));
                }
            })
        })?;
        drop_after_a_fault(&gpu, graph)?;
        drop(gpu);
        assert_eq!(Arc::strong_count(&DATA), 2);
        Ok(())
    });
}

//! What the real driver was seen to do. On a GPU these check that; on the emulator, its likeness.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use crate::raw::*;

const IMAGES: &str = include_str!("../../../kernels/images.ptx");
const GLOBAL: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
const KILLED: Result<(), CUresult> = Err(CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);

/// How a capture of one launch and `work` ends.
fn capture_outcome(
    gpu: &Gpu,
    mode: CUstreamCaptureMode,
    work: impl FnOnce(),
) -> Result<(), CUresult> {
    let graph = gpu.try_capture(mode, || {
        gpu.launch("spin", gpu.a, args![0u32]);
        work();
    });
    graph.map(|graph| ok!(gpu, cuGraphDestroy(graph)))
}

fn relaxed<R>(gpu: &Gpu, work: impl FnOnce() -> R) -> R {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    ok!(gpu, cuThreadExchangeStreamCaptureMode(&mut mode));
    let result = work();
    ok!(gpu, cuThreadExchangeStreamCaptureMode(&mut mode));
    result
}

#[test]
fn an_unknown_status_has_no_name() {
    anywhere(|gpu| {
        assert_eq!(
            status!(gpu, cuGetErrorName(CUresult(12345), &mut null())),
            CUresult::CUDA_ERROR_INVALID_VALUE
        );
        let mut name = null();
        ok!(gpu, cuGetErrorName(CUresult(2), &mut name));
        assert_eq!(unsafe { std::ffi::CStr::from_ptr(name) }, c"CUDA_ERROR_OUT_OF_MEMORY");
    });
}

#[test]
fn the_log_gives_the_reason_for_a_refused_launch() {
    anywhere(|gpu| {
        let function = gpu.function(gpu.library, c"stop");
        let status = status!(
            gpu,
            cuLaunchKernel(function, 1, 1, 1, 2048, 1, 1, 0, gpu.a, null_mut(), null_mut())
        );
        assert_eq!(status, CUresult::CUDA_ERROR_INVALID_VALUE);
        let log = gpu.log();
        let [last, reason] = [0, 1].map(|back| log.lines().nth_back(back).unwrap());
        assert!(
            last.ends_with("][CUDA][E] Returning 1 (CUDA_ERROR_INVALID_VALUE) from cuLaunchKernel"),
            "{last}"
        );
        assert!(reason.contains("2048") && reason.contains("1024"), "{reason}");
    });
}

#[test]
fn bad_images_load_and_fail_on_first_use() {
    anywhere(|gpu| {
        let good = kernel(75, "");
        let cases = [
            (kernel(75, "bad;").into_bytes(), CUresult::CUDA_ERROR_INVALID_PTX),
            (
                good.replace("8.0", "99.0").into_bytes(),
                CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
            ),
            (kernel(999, "").into_bytes(), CUresult::CUDA_ERROR_INVALID_PTX),
            (kernel(75, "// é").into_bytes(), CUresult::CUDA_ERROR_INVALID_PTX),
            (b"garbage".to_vec(), CUresult::CUDA_ERROR_INVALID_IMAGE),
            (Vec::new(), CUresult::CUDA_ERROR_INVALID_IMAGE),
            (
                include_bytes!("../../../kernels/images.sm_50.cubin").to_vec(),
                CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU,
            ),
        ];
        for (image, expected) in cases {
            let library = gpu.load(&image);
            assert_eq!(status!(gpu, cuLibraryGetModule(&mut null_mut(), library)), expected);
            assert_eq!(
                status!(gpu, cuLibraryGetKernel(&mut null_mut(), library, c"k".as_ptr())),
                expected
            );
            ok!(gpu, cuLibraryUnload(library));
        }
        for (text, loads) in
            [(good.replace('\n', "\r\n"), true), (format!("\u{feff}{good}"), false)]
        {
            let library = gpu.load(text.as_bytes());
            assert_eq!(
                status!(gpu, cuLibraryGetModule(&mut null_mut(), library)) == SUCCESS,
                loads
            );
            ok!(gpu, cuLibraryUnload(library));
        }
    });
}

#[test]
fn parameters_are_probed_one_by_one_in_a_context() {
    anywhere(|gpu| {
        let library = gpu.load(IMAGES.as_bytes());
        let kernel: CUkernel = made!(gpu, cuLibraryGetKernel(library, c"seven".as_ptr()));
        let probe = |index| {
            let (mut offset, mut size) = (0, 0);
            (
                status!(gpu, cuKernelGetParamInfo(kernel, index, &mut offset, &mut size)),
                offset,
                size,
            )
        };
        let expected = [(0, 1), (8, 8), (16, 2), (32, 16), (48, 3), (56, 8), (64, 1)];
        assert_eq!(
            std::array::from_fn(probe),
            expected.map(|(offset, size)| (SUCCESS, offset, size))
        );
        assert_eq!(probe(7).0, CUresult::CUDA_ERROR_INVALID_VALUE);
        ok!(gpu, cuCtxPopCurrent_v2(&mut null_mut()));
        assert_eq!(probe(0).0, CUresult::CUDA_ERROR_INVALID_CONTEXT);
        ok!(gpu, cuCtxPushCurrent_v2(gpu.context));
        ok!(gpu, cuLibraryUnload(library));
    });
}

#[test]
fn empty_allocations_and_grids() {
    anywhere(|gpu| {
        assert_eq!(status!(gpu, cuMemAlloc_v2(&mut 0, 0)), CUresult::CUDA_ERROR_INVALID_VALUE);
        let address: u64 = made!(gpu, cuMemAllocAsync(0, gpu.a));
        assert_eq!(address, 0);
        let function = gpu.function(gpu.library, c"stop");
        let status = status!(
            gpu,
            cuLaunchKernel(function, 0, 1, 1, 1, 1, 1, 0, gpu.a, null_mut(), null_mut())
        );
        assert_eq!(status, CUresult::CUDA_ERROR_INVALID_VALUE);
    });
}

#[test]
fn frees_wait_for_running_work_except_of_a_pool_block() {
    anywhere(|gpu| {
        let (plain, pooled): (u64, u64) = (gpu.alloc(4), made!(gpu, cuMemAllocAsync(4, gpu.b)));
        let pinned: *mut c_void = made!(gpu, cuMemHostAlloc(4, 0));
        let library = gpu.load(IMAGES.as_bytes());
        gpu.function(library, c"add_one");
        ok!(gpu, cuStreamSynchronize(gpu.b));
        let waits = |free: &dyn Fn()| {
            gpu.stall(gpu.a);
            free();
            !gpu.is_busy(gpu.a)
        };
        assert!(!waits(&|| ok!(gpu, cuMemFree_v2(pooled))));
        assert!(waits(&|| ok!(gpu, cuMemFree_v2(plain))));
        assert!(waits(&|| ok!(gpu, cuMemFreeHost(pinned))));
        assert!(waits(&|| ok!(gpu, cuLibraryUnload(library))));
    });
}

#[test]
fn a_copy_to_pinned_memory_returns_at_once_and_others_do_not() {
    anywhere(|gpu| {
        let (device, pinned): (u64, *mut c_void) = (gpu.alloc(4), made!(gpu, cuMemHostAlloc(8, 0)));
        let (word, mut pageable) = (pinned.cast::<u32>(), 0u32);
        unsafe { word.write(0) };
        gpu.stall(gpu.a);
        gpu.store(gpu.a, device, 7);
        ok!(gpu, cuMemcpyDtoHAsync_v2(pinned, device, 4, gpu.a));
        assert_eq!(unsafe { word.read_volatile() }, 0);
        ok!(gpu, cuMemcpyAsync(pinned as u64 + 4, pinned as u64, 4, gpu.a));
        assert_eq!(unsafe { word.add(1).read_volatile() }, 7);
        gpu.stall(gpu.a);
        ok!(gpu, cuMemcpyDtoHAsync_v2((&raw mut pageable).cast(), device, 4, gpu.a));
        assert_eq!(pageable, 7);
        ok!(gpu, cuMemFree_v2(device));
        ok!(gpu, cuMemFreeHost(pinned));
    });
}

#[test]
fn a_pools_idle_memory_counts_as_used_and_the_pool_may_go_first() {
    alone(|gpu| {
        const BYTES: usize = 256 << 20;
        let free = || {
            let mut free = 0;
            ok!(gpu, cuMemGetInfo_v2(&mut free, &mut 0));
            free
        };
        let (pool, mut keep_all) = (gpu.create_pool(), u64::MAX);
        let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        ok!(gpu, cuMemPoolSetAttribute(pool, threshold, (&raw mut keep_all).cast()));
        let before = free();
        let block: u64 = made!(gpu, cuMemAllocFromPoolAsync(BYTES, pool, gpu.a));
        ok!(gpu, cuMemFreeAsync(block, gpu.a));
        ok!(gpu, cuStreamSynchronize(gpu.a));
        assert!(free() + BYTES <= before);
        ok!(gpu, cuMemPoolTrimTo(pool, 0));
        assert!(free() + BYTES > before);

        // Unlike the asynchronous free above, this one is never subtracted.
        let (block, mut used): (u64, u64) =
            (made!(gpu, cuMemAllocFromPoolAsync(4, pool, gpu.a)), 0);
        ok!(gpu, cuCtxSynchronize());
        ok!(gpu, cuMemFree_v2(block));
        ok!(gpu, cuCtxSynchronize());
        ok!(
            gpu,
            cuMemPoolGetAttribute(
                pool,
                CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
                (&raw mut used).cast()
            )
        );
        assert_eq!(used, 4);

        let block: u64 = made!(gpu, cuMemAllocFromPoolAsync(4, pool, gpu.a));
        ok!(gpu, cuMemPoolDestroy(pool));
        gpu.store(gpu.a, block, 5);
        assert_eq!(gpu.read(block, 1), [5]);
        ok!(gpu, cuMemFreeAsync(block, gpu.a));
    });
}

/// Things that were made before a capture, for calls during it to use up.
struct Props {
    plain: u64,
    pooled: u64,
    pinned: usize,
    library: usize,
    event: usize,
    exec: usize,
}

/// A call that the capture modes police. It clears what it used up, and frees what it made.
type Policed = fn(&Gpu, &mut Props) -> CUresult;

fn used_up<T: Default>(status: CUresult, prop: &mut T) -> CUresult {
    if status == SUCCESS {
        *prop = T::default();
    }
    status
}

const POLICED: [(&str, Policed); 11] = [
    ("cuMemAlloc", |gpu, _| {
        let mut address = 0;
        let status = status!(gpu, cuMemAlloc_v2(&mut address, 4));
        if status == SUCCESS { status!(gpu, cuMemFree_v2(address)) } else { status }
    }),
    ("cuMemHostAlloc", |gpu, _| {
        let mut start = null_mut();
        let status = status!(gpu, cuMemHostAlloc(&mut start, 4, 0));
        if status == SUCCESS { status!(gpu, cuMemFreeHost(start)) } else { status }
    }),
    ("cuMemAllocAsync", |gpu, _| {
        let mut address = 0;
        let status = status!(gpu, cuMemAllocAsync(&mut address, 4, gpu.b));
        if status == SUCCESS { status!(gpu, cuMemFreeAsync(address, gpu.b)) } else { status }
    }),
    ("cuMemFree", |gpu, props| used_up(status!(gpu, cuMemFree_v2(props.plain)), &mut props.plain)),
    ("cuMemFreeAsync", |gpu, props| {
        used_up(status!(gpu, cuMemFreeAsync(props.pooled, gpu.b)), &mut props.pooled)
    }),
    ("cuMemFreeHost", |gpu, props| {
        used_up(status!(gpu, cuMemFreeHost(props.pinned as _)), &mut props.pinned)
    }),
    ("cuLibraryUnload", |gpu, props| {
        used_up(status!(gpu, cuLibraryUnload(props.library as _)), &mut props.library)
    }),
    ("cuGraphExecDestroy", |gpu, props| {
        used_up(status!(gpu, cuGraphExecDestroy(props.exec as _)), &mut props.exec)
    }),
    ("cuStreamSynchronize", |gpu, _| status!(gpu, cuStreamSynchronize(gpu.b))),
    ("cuStreamQuery", |gpu, _| status!(gpu, cuStreamQuery(gpu.b))),
    ("cuEventQuery", |gpu, props| status!(gpu, cuEventQuery(props.event as _))),
];

fn with_props<R>(gpu: &Gpu, work: impl FnOnce(&mut Props) -> R) -> R {
    let (pinned, event): (*mut c_void, CUevent) =
        (made!(gpu, cuMemHostAlloc(4, 0)), made!(gpu, cuEventCreate(2)));
    let (library, exec) =
        (gpu.load(IMAGES.as_bytes()), gpu.capture(|| gpu.launch("spin", gpu.a, args![0u32])));
    gpu.function(library, c"add_one");
    let (plain, pooled) = (gpu.alloc(4), made!(gpu, cuMemAllocAsync(4, gpu.b)));
    ok!(gpu, cuEventRecord(event, gpu.b));
    ok!(gpu, cuCtxSynchronize());
    let mut props = Props {
        plain,
        pooled,
        pinned: pinned as _,
        library: library as _,
        event: event as _,
        exec: exec as _,
    };
    let result = work(&mut props);
    let remaining =
        [props.plain as usize, props.pooled as usize, props.pinned, props.library, props.exec];
    for ((_, free), _) in POLICED[3..8].iter().zip(remaining).filter(|&(_, prop)| prop != 0) {
        assert_eq!(free(gpu, &mut props), SUCCESS);
    }
    ok!(gpu, cuEventDestroy_v2(event));
    result
}

#[test]
fn allocating_freeing_and_waiting_kill_a_capture_unless_relaxed_or_on_another_thread() {
    anywhere(|gpu| {
        for (name, call) in POLICED {
            let outcome = |mode, how: &dyn Fn(&mut Props) -> CUresult| {
                with_props(gpu, |props| capture_outcome(gpu, mode, || _ = how(props)))
            };
            let elsewhere = |props: &mut Props| gpu.on_another_thread(|gpu| call(gpu, props));
            let relaxed_elsewhere =
                |props: &mut Props| gpu.on_another_thread(|gpu| relaxed(gpu, || call(gpu, props)));
            assert_eq!(outcome(THREAD_LOCAL, &|props| call(gpu, props)), KILLED, "{name}");
            assert_eq!(
                outcome(THREAD_LOCAL, &|props| relaxed(gpu, || call(gpu, props))),
                Ok(()),
                "{name}"
            );
            assert_eq!(outcome(THREAD_LOCAL, &elsewhere), Ok(()), "{name}");
            assert_eq!(outcome(GLOBAL, &elsewhere), KILLED, "{name}");
            assert_eq!(outcome(GLOBAL, &relaxed_elsewhere), Ok(()), "{name}");
        }
    });
}

#[test]
fn some_calls_kill_a_capture_in_any_mode_from_any_thread() {
    unsafe extern "system" fn nothing(_: CUstream, _: CUresult, _: *mut c_void) {}
    let calls: [Policed; 6] = [
        |gpu, _| status!(gpu, cuCtxSynchronize()),
        |gpu, _| status!(gpu, cuStreamSynchronize(gpu.a)),
        |gpu, props| status!(gpu, cuStreamWaitEvent(gpu.a, props.event as _, 0)),
        |gpu, props| status!(gpu, cuGraphLaunch(props.exec as _, gpu.a)),
        |gpu, _| status!(gpu, cuStreamAddCallback(gpu.a, Some(nothing), null_mut(), 0)),
        |gpu, _| gpu.launch_from(gpu.library, "narrow", gpu.a, 128, args![]),
    ];
    anywhere(|gpu| {
        for (index, call) in calls.into_iter().enumerate() {
            with_props(gpu, |props| {
                let outcome = capture_outcome(gpu, THREAD_LOCAL, || {
                    assert_ne!(relaxed(gpu, || call(gpu, props)), SUCCESS)
                });
                assert_eq!(outcome, KILLED, "call {index}");
                let outcome = capture_outcome(gpu, THREAD_LOCAL, || {
                    _ = gpu.on_another_thread(|gpu| call(gpu, props))
                });
                assert_eq!(outcome, KILLED, "call {index}");
            });
        }
    });
}

#[test]
fn some_calls_leave_a_capture_alive() {
    anywhere(|gpu| {
        with_props(gpu, |props| {
            let (earlier, mut library): (CUevent, _) = (made!(gpu, cuEventCreate(2)), null_mut());
            ok!(gpu, cuEventRecord(earlier, gpu.a));
            let outcome = capture_outcome(gpu, THREAD_LOCAL, || {
                assert_eq!(
                    status!(gpu, cuMemFreeAsync(props.pooled, gpu.a)),
                    CUresult::CUDA_ERROR_INVALID_VALUE
                );
                assert_eq!(
                    status!(gpu, cuStreamBeginCapture_v2(gpu.a, THREAD_LOCAL)),
                    CUresult::CUDA_ERROR_ILLEGAL_STATE
                );
                library = gpu.load(IMAGES.as_bytes());
                ok!(gpu, cuStreamWaitEvent(gpu.b, earlier, 0));
                ok!(gpu, cuGraphLaunch(props.exec as _, gpu.b));
                ok!(gpu, cuEventDestroy_v2(earlier));
            });
            assert_eq!(outcome, Ok(()));
            ok!(gpu, cuLibraryUnload(library));
        });
    });
}

#[test]
fn a_capture_needs_its_own_thread_a_created_stream_and_joined_forks() {
    anywhere(|gpu| {
        let refused = status!(gpu, cuStreamBeginCapture_v2(CU_STREAM_LEGACY, THREAD_LOCAL));
        assert_eq!(refused, CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);

        let event: CUevent = made!(gpu, cuEventCreate(2));
        let unjoined = capture_outcome(gpu, THREAD_LOCAL, || {
            ok!(gpu, cuEventRecord(event, gpu.a));
            ok!(gpu, cuStreamWaitEvent(gpu.b, event, 0));
            gpu.launch("spin", gpu.b, args![0u32]);
        });
        assert_eq!(unjoined, Err(CUresult::CUDA_ERROR_STREAM_CAPTURE_UNJOINED));
        assert_eq!(
            capture_outcome(gpu, THREAD_LOCAL, || ok!(gpu, cuEventRecord(event, gpu.a))),
            Ok(())
        );
        assert_eq!(
            status!(gpu, cuStreamWaitEvent(gpu.b, event, 0)),
            CUresult::CUDA_ERROR_INVALID_VALUE
        );
        ok!(gpu, cuEventDestroy_v2(event));

        let lost = capture_outcome(gpu, THREAD_LOCAL, || {
            let status = gpu
                .on_another_thread(|gpu| status!(gpu, cuStreamEndCapture(gpu.a, &mut null_mut())));
            assert_eq!(status, CUresult::CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
        });
        assert!(lost.is_err());
    });
}

#[test]
fn a_captured_copy_reads_host_memory_at_each_replay_and_a_running_graph_may_be_destroyed() {
    anywhere(|gpu| {
        let (device, host) = (gpu.alloc(4), AtomicU32::new(1));
        let exec = gpu.capture(|| {
            gpu.launch("spin", gpu.a, args![20_000u32]);
            ok!(gpu, cuMemcpyHtoDAsync_v2(device, host.as_ptr().cast(), 4, gpu.a));
        });
        host.store(2, Ordering::SeqCst);
        ok!(gpu, cuGraphLaunch(exec, gpu.a));
        assert_eq!(gpu.read(device, 1), [2]);
        host.store(3, Ordering::SeqCst);
        ok!(gpu, cuGraphLaunch(exec, gpu.a));
        ok!(gpu, cuGraphExecDestroy(exec));
        assert_eq!(gpu.read(device, 1), [3]);
        ok!(gpu, cuMemFree_v2(device));
    });
}

#[test]
fn a_captured_sequence_has_an_edge_from_each_node_to_the_next() {
    anywhere(|gpu| {
        let graph =
            gpu.try_capture(THREAD_LOCAL, || (0..3).for_each(|_| gpu.stall(gpu.a))).unwrap();
        let ([mut nodes, mut from, mut to], mut count) = ([[null_mut(); 3]; 3], 3);
        ok!(gpu, cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count));
        ok!(gpu, cuGraphGetEdges(graph, null_mut(), null_mut(), &mut count));
        assert_eq!(count, 2);
        // Spare room is cleared.
        (from[2], to[2], count) = (nodes[0], nodes[0], 3);
        ok!(gpu, cuGraphGetEdges(graph, from.as_mut_ptr(), to.as_mut_ptr(), &mut count));
        assert_eq!(count, 2);
        assert_eq!(
            [from, to],
            [[nodes[0], nodes[1], null_mut()], [nodes[1], nodes[2], null_mut()]]
        );
        ok!(gpu, cuGraphDestroy(graph));
    });
}

#[test]
fn the_legacy_stream_orders_blocking_streams_only() {
    anywhere(|gpu| {
        let (blocking, word): (CUstream, _) = (made!(gpu, cuStreamCreate(0)), gpu.alloc(4));
        gpu.stall(CU_STREAM_LEGACY);
        gpu.store(CU_STREAM_LEGACY, word, 1);
        gpu.store(blocking, word, 2);
        ok!(gpu, cuStreamSynchronize(gpu.a));
        assert!(gpu.is_busy(blocking));
        assert_eq!(gpu.read(word, 1), [2]);
        ok!(gpu, cuStreamDestroy_v2(blocking));
        ok!(gpu, cuMemFree_v2(word));
    });
}

#[test]
fn a_host_function_may_not_free() {
    static BLOCK: AtomicU64 = AtomicU64::new(0);
    static STATUS: AtomicU32 = AtomicU32::new(0);
    unsafe extern "system" fn free(stream: *mut c_void) {
        let status = unsafe {
            driver().unwrap().cuMemFreeAsync(BLOCK.load(Ordering::SeqCst), stream.cast())
        };
        STATUS.store(status.0, Ordering::SeqCst);
    }
    anywhere(|gpu| {
        BLOCK.store(made!(gpu, cuMemAllocAsync(4, gpu.a)), Ordering::SeqCst);
        ok!(gpu, cuLaunchHostFunc(gpu.a, Some(free), gpu.a.cast()));
        ok!(gpu, cuStreamSynchronize(gpu.a));
        assert_eq!(CUresult(STATUS.load(Ordering::SeqCst)), CUresult::CUDA_ERROR_NOT_PERMITTED);
        ok!(gpu, cuMemFreeAsync(BLOCK.load(Ordering::SeqCst), gpu.a));
    });
}

#[test]
fn one_page_cannot_be_registered_both_read_only_and_for_writing() {
    anywhere(|gpu| {
        #[repr(align(4096))]
        struct Page([u8; 4096]);
        let mut page = Box::new(Page([0; 4096]));
        let [first, second] = [0, 2048].map(|offset| page.0[offset..].as_mut_ptr().cast());
        let flags = CU_MEMHOSTREGISTER_DEVICEMAP;
        ok!(gpu, cuMemHostRegister_v2(first, 1024, flags));
        let read_only = flags | CU_MEMHOSTREGISTER_READ_ONLY;
        assert_eq!(status!(gpu, cuMemHostRegister_v2(second, 1024, read_only)), INVALID_VALUE);
        ok!(gpu, cuMemHostUnregister(first));
    });
}

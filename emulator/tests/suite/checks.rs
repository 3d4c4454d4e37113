//! Each of the emulator's checks, tripped by wrong calls and left alone by their right twins.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudrive_emulator::{Config, ReportKind, hold, live_objects, take_reports};
use test_harness::emulated_messily;

use crate::raw::*;

pub fn emulated(test: impl FnOnce(&Gpu)) {
    emulated_messily(Config::new(), || {
        test(&Gpu::open());
        assert_eq!(take_reports(), []);
        Ok(())
    });
}

/// The next wait fails, and the first report is of this kind and has these words.
#[track_caller]
pub fn expect(gpu: &Gpu, kind: ReportKind, words: &[&str]) {
    assert_ne!(status!(gpu, cuCtxSynchronize()), SUCCESS);
    let reports = take_reports();
    assert_eq!(reports.first().map(|report| report.kind()), Some(kind), "{reports:?}");
    for word in words {
        assert!(reports[0].to_string().contains(word), "{word:?} is not in: {}", reports[0]);
    }
}

#[track_caller]
fn expect_nothing(gpu: &Gpu) {
    ok!(gpu, cuCtxSynchronize());
}

fn pause() {
    std::thread::sleep(std::time::Duration::from_millis(30));
}

#[test]
fn a_race_is_reported_whichever_side_runs_first() {
    emulated(|gpu| {
        let word = gpu.alloc(4);
        for held in [gpu.a, gpu.b] {
            let hold = hold(held);
            gpu.store(gpu.a, word, 1);
            ok!(gpu, cuMemsetD32Async(word, 2, 1, gpu.b));
            pause();
            drop(hold);
            expect(gpu, ReportKind::Race, &["kernel `store`", "a fill", "bytes 0..4"]);
        }
        // The first is long over, but nothing says so.
        gpu.store(gpu.a, word, 1);
        pause();
        ok!(gpu, cuMemcpyAsync(gpu.alloc(4), word, 4, gpu.b));
        expect(gpu, ReportKind::Race, &["which writes", "which reads"]);
    });
}

#[test]
fn a_wait_by_the_host_orders_only_what_is_issued_after_it() {
    emulated(|gpu| {
        let word = gpu.alloc(4);
        gpu.store(gpu.a, word, 1);
        let hold = hold(gpu.b);
        gpu.store(gpu.b, word, 2);
        ok!(gpu, cuStreamSynchronize(gpu.a));
        drop(hold);
        expect(gpu, ReportKind::Race, &[]);

        gpu.store(gpu.a, word, 1);
        ok!(gpu, cuStreamSynchronize(gpu.a));
        gpu.store(gpu.b, word, 2);
        expect_nothing(gpu);
    });
}

#[test]
fn events_readers_and_disjoint_bytes_are_no_race() {
    emulated(|gpu| {
        let (words, event): (u64, CUevent) = (gpu.alloc(16), made!(gpu, cuEventCreate(2)));
        gpu.store(gpu.a, words, 1);
        ok!(gpu, cuEventRecord(event, gpu.a));
        ok!(gpu, cuStreamWaitEvent(gpu.b, event, 0));
        ok!(gpu, cuMemcpyAsync(words + 4, words, 4, gpu.a));
        ok!(gpu, cuMemcpyAsync(words + 8, words, 4, gpu.b));
        assert_eq!(gpu.read(words, 3), [1, 1, 1]);

        // An event covers only what came before it.
        ok!(gpu, cuEventRecord(event, gpu.a));
        gpu.store(gpu.a, words, 2);
        ok!(gpu, cuStreamWaitEvent(gpu.b, event, 0));
        gpu.store(gpu.b, words, 3);
        expect(gpu, ReportKind::Race, &[]);
    });
}

#[test]
fn atomics_race_with_plain_accesses_only() {
    emulated(|gpu| {
        let (library, word) =
            (gpu.load(kernel(75, "red.global.add.u32 [%out], 1;").as_bytes()), gpu.alloc(4));
        gpu.store(gpu.a, word, 0);
        expect_nothing(gpu);
        _ = [gpu.a, gpu.b]
            .map(|stream| gpu.launch_from(library, "k", stream, 1, args![word, word]));
        expect_nothing(gpu);
        gpu.launch_from(library, "k", gpu.a, 1, args![word, word]);
        gpu.store(gpu.b, word, 0);
        expect(gpu, ReportKind::Race, &["atomically"]);
    });
}

#[test]
fn the_branches_of_a_graph_can_race() {
    emulated(|gpu| {
        let (word, event): (u64, CUevent) = (gpu.alloc(4), made!(gpu, cuEventCreate(2)));
        let link = |from, to| {
            ok!(gpu, cuEventRecord(event, from));
            ok!(gpu, cuStreamWaitEvent(to, event, 0));
        };
        let exec = gpu.capture(|| {
            link(gpu.a, gpu.b);
            gpu.store(gpu.a, word, 1);
            gpu.store(gpu.b, word, 2);
            link(gpu.b, gpu.a);
        });
        ok!(gpu, cuGraphLaunch(exec, gpu.a));
        expect(gpu, ReportKind::Race, &["node 0 of graph", "node 1 of graph"]);
    });
}

#[test]
fn allocating_and_freeing_race_like_writes() {
    emulated(|gpu| {
        let block: u64 = made!(gpu, cuMemAllocAsync(4, gpu.a));
        gpu.store(gpu.b, block, 1);
        expect(gpu, ReportKind::Race, &["an allocation"]);
        gpu.store(gpu.b, block, 1);
        pause();
        ok!(gpu, cuMemFreeAsync(block, gpu.a));
        expect(gpu, ReportKind::Race, &["a free", "kernel `store`"]);

        let block: u64 = made!(gpu, cuMemAllocAsync(4, gpu.a));
        gpu.store(gpu.a, block, 1);
        pause();
        ok!(gpu, cuMemFree_v2(block));
        expect(gpu, ReportKind::Race, &["cuMemFree"]);
    });
}

#[test]
fn a_kernel_uses_freed_memory() {
    emulated(|gpu| {
        let block: u64 = made!(gpu, cuMemAllocAsync(4, gpu.a));
        ok!(gpu, cuMemFreeAsync(block, gpu.a));
        gpu.store(gpu.a, block, 1);
        expect(gpu, ReportKind::UseAfterFree, &["kernel `store`", "freed by a free"]);
    });
}

#[test]
fn a_graph_uses_freed_device_memory_though_it_was_handed_out_again() {
    emulated(|gpu| {
        let block = gpu.alloc(4);
        let exec = gpu.capture(|| gpu.store(gpu.a, block, 1));
        ok!(gpu, cuMemFree_v2(block));
        gpu.alloc(4);
        ok!(gpu, cuGraphLaunch(exec, gpu.a));
        expect(gpu, ReportKind::UseAfterFree, &["of graph", "cuMemFree"]);
    });
}

#[test]
fn a_copy_or_a_graph_uses_freed_pinned_memory() {
    emulated(|gpu| {
        let (block, pinned): (u64, *mut c_void) = (gpu.alloc(4), made!(gpu, cuMemHostAlloc(4, 0)));
        let exec = gpu.capture(|| ok!(gpu, cuMemcpyDtoHAsync_v2(pinned, block, 4, gpu.a)));
        ok!(gpu, cuMemFreeHost(pinned));
        assert_ne!(status!(gpu, cuMemcpyHtoDAsync_v2(block, pinned, 4, gpu.a)), SUCCESS);
        expect(gpu, ReportKind::UseAfterFree, &["cuMemcpyHtoDAsync", "pinned"]);
        ok!(gpu, cuGraphLaunch(exec, gpu.a));
        expect(gpu, ReportKind::UseAfterFree, &["of graph", "cuMemFreeHost"]);
    });
}

#[test]
fn a_graph_uses_an_unloaded_library() {
    emulated(|gpu| {
        let library = gpu.load(kernel(75, "").as_bytes());
        let exec = gpu.capture(|| _ = gpu.launch_from(library, "k", gpu.a, 1, args![0u64, 0u64]));
        ok!(gpu, cuLibraryUnload(library));
        ok!(gpu, cuGraphLaunch(exec, gpu.a));
        expect(gpu, ReportKind::StaleHandle, &["kernel `k`", "unloaded"]);
    });
}

#[test]
fn a_stream_allocates_behind_a_free_from_a_destroyed_pool() {
    emulated(|gpu| {
        for waits in [true, false] {
            let pool = gpu.create_pool();
            let block: u64 = made!(gpu, cuMemAllocFromPoolAsync(4, pool, gpu.a));
            ok!(gpu, cuMemFreeAsync(block, gpu.a));
            if waits {
                ok!(gpu, cuStreamSynchronize(gpu.a));
            }
            ok!(gpu, cuMemPoolDestroy(pool));
            let _: u64 = made!(gpu, cuMemAllocAsync(4, gpu.a));
            match waits {
                true => expect_nothing(gpu),
                false => expect(gpu, ReportKind::UseAfterFree, &["a free", "destroyed pool"]),
            }
        }
    });
}

#[test]
fn memory_is_freed_twice() {
    emulated(|gpu| {
        let (block, held): (u64, _) = (made!(gpu, cuMemAllocAsync(4, gpu.a)), hold(gpu.a));
        ok!(gpu, cuMemFreeAsync(block, gpu.a));
        assert_ne!(status!(gpu, cuMemFreeAsync(block, gpu.a)), SUCCESS);
        drop(held);
        expect(gpu, ReportKind::UseAfterFree, &["twice"]);
        assert_ne!(status!(gpu, cuMemFree_v2(block)), SUCCESS);
        expect(gpu, ReportKind::UseAfterFree, &["cuMemFree"]);
    });
}

#[test]
fn a_copy_a_fill_and_a_kernel_overrun_by_a_few_bytes() {
    emulated(|gpu| {
        let (short, long) = (gpu.alloc(4), gpu.alloc(8));
        assert_ne!(status!(gpu, cuMemcpyAsync(short, long, 5, gpu.a)), SUCCESS);
        expect(gpu, ReportKind::OutOfBounds, &["cuMemcpyAsync", "4-byte"]);
        assert_ne!(status!(gpu, cuMemsetD8Async(long, 0, 9, gpu.a)), SUCCESS);
        expect(gpu, ReportKind::OutOfBounds, &["cuMemsetD8Async"]);
        gpu.store(gpu.a, short + 4, 1);
        expect(
            gpu,
            ReportKind::OutOfBounds,
            &["kernel `store`", "past the end", "PTX line", "thread [0, 0, 0]"],
        );
    });
}

#[test]
fn mistakes_within_a_kernel_are_named() {
    let cases = [
        (".shared .b8 s[4]; st.shared.u32 [s+4], 1;", ReportKind::OutOfBounds, "shared memory"),
        (".local .b8 l[4]; st.local.u32 [l+4], 1;", ReportKind::OutOfBounds, "local memory"),
        ("st.global.u32 [%out+2], 1;", ReportKind::Misaligned, "st.global.u32"),
        (
            ".reg .b32 %t; mov.u32 %t, %tid.x; and.b32 %t, %t, 1; bar.sync %t;",
            ReportKind::Deadlock,
            "bar.sync",
        ),
        ("pmevent 1;", ReportKind::Unsupported, "`pmevent` on PTX line 8"),
        ("cp.async.bulk.commit_group;", ReportKind::Unsupported, "cp.async.bulk.commit_group"),
        (".reg .b32 %t; mov.u32 %t, %pm0;", ReportKind::Unsupported, "%pm0"),
    ];
    for (index, (body, kind, word)) in cases.into_iter().enumerate() {
        // A process for each case, since a fault kills the context. The configuration tells them apart.
        emulated_messily(Config::new().devices(index + 1), || {
            let gpu = Gpu::open();
            let (library, block) = (gpu.load(kernel(75, body).as_bytes()), gpu.alloc(8));
            assert_eq!(gpu.launch_from(library, "k", gpu.a, 2, args![block, block]), SUCCESS);
            expect(&gpu, kind, &["kernel `k`", word]);
            Ok(())
        });
    }
}

#[test]
fn a_function_that_it_lacks_is_named() {
    emulated(|gpu| {
        assert_eq!(
            status!(gpu, cuArrayDestroy(std::ptr::null_mut())),
            CUresult::CUDA_ERROR_NOT_SUPPORTED
        );
        assert!(gpu.log().contains("does not implement cuArrayDestroy"));
    });
}

#[test]
fn stale_handles_are_reported() {
    emulated(|gpu| {
        let (stream, event): (CUstream, CUevent) =
            (made!(gpu, cuStreamCreate(1)), made!(gpu, cuEventCreate(2)));
        let (library, exec) = (gpu.load(kernel(75, "").as_bytes()), gpu.capture(|| {}));
        let function = gpu.function(library, c"k");
        ok!(gpu, cuStreamDestroy_v2(stream));
        ok!(gpu, cuEventDestroy_v2(event));
        ok!(gpu, cuLibraryUnload(library));
        ok!(gpu, cuGraphExecDestroy(exec));
        let stale = |status, what| {
            assert_eq!(status, CUresult::CUDA_ERROR_INVALID_HANDLE);
            expect(gpu, ReportKind::StaleHandle, &[what]);
        };
        stale(status!(gpu, cuStreamQuery(stream)), "stream");
        stale(status!(gpu, cuEventDestroy_v2(event)), "event");
        stale(status!(gpu, cuGraphLaunch(exec, gpu.a)), "executable graph");
        stale(
            status!(
                gpu,
                cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, gpu.a, null_mut(), null_mut())
            ),
            "function",
        );

        let other = Gpu::open_on(gpu.driver, 1);
        let orphan: CUevent = made!(other, cuEventCreate(2));
        drop(other);
        stale(status!(gpu, cuEventQuery(orphan)), "event");
    });
}

#[test]
fn objects_of_another_context_are_reported() {
    emulated(|first| {
        let (block, event): (u64, CUevent) = (first.alloc(4), made!(first, cuEventCreate(2)));
        let function = first.function(first.library, c"narrow");
        let gpu = &Gpu::open_on(first.driver, 1);
        let wrong = |status, what| {
            assert_ne!(status, SUCCESS);
            expect(gpu, ReportKind::WrongContext, &[what]);
        };
        wrong(status!(gpu, cuMemsetD8Async(block, 0, 4, first.a)), "the stream");
        wrong(status!(gpu, cuEventRecord(event, gpu.a)), "the event");
        wrong(status!(gpu, cuMemsetD8Async(block, 0, 4, gpu.a)), "allocation");
        wrong(
            status!(
                gpu,
                cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, gpu.a, null_mut(), null_mut())
            ),
            "the function",
        );
        gpu.store(gpu.a, block, 1);
        expect(gpu, ReportKind::WrongContext, &["kernel `store`"]);
    });
}

#[test]
fn a_report_fails_one_wait_and_reaches_the_log() {
    emulated(|gpu| {
        let word = gpu.alloc(4);
        _ = [gpu.a, gpu.b].map(|stream| gpu.store(stream, word, 1));
        assert_eq!(status!(gpu, cuCtxSynchronize()), CUresult::CUDA_ERROR_ILLEGAL_STATE);
        assert!(gpu.log().contains("Race: nothing orders kernel `store`"));
        expect_nothing(gpu);
        assert_eq!(take_reports().len(), 1);
    });
}

#[test]
fn it_lists_what_is_alive() {
    emulated(|gpu| {
        let before = live_objects();
        let (block, event): (u64, CUevent) = (gpu.alloc(12), made!(gpu, cuEventCreate(2)));
        let new: Vec<_> =
            live_objects().into_iter().filter(|object| !before.contains(object)).collect();
        assert_eq!(
            new,
            [
                format!("event {:#x}", event.addr()),
                format!("the 12-byte device allocation at {block:#x}")
            ]
        );
        ok!(gpu, cuMemFree_v2(block));
        ok!(gpu, cuEventDestroy_v2(event));
        assert_eq!(live_objects(), before);
    });
}

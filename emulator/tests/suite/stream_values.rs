//! Words that streams write and wait on.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};

use cudrive_emulator::ReportKind;

use crate::checks::{emulated, expect};
use crate::raw::*;

const EQUAL: u32 = 1;

fn zeroed_words(gpu: &Gpu) -> u64 {
    let words = gpu.alloc(16);
    ok!(gpu, cuMemsetD32Async(words, 0, 4, gpu.a));
    ok!(gpu, cuStreamSynchronize(gpu.a));
    words
}

#[test]
fn each_comparison_holds_a_stream_until_the_host_meets_it() {
    anywhere(|gpu| {
        let pinned: *mut c_void = made!(gpu, cuMemHostAlloc(8, 0));
        let word = unsafe { AtomicU64::from_ptr(pinned.cast()) };
        // At least (with wrapping), equal, any bit, and any bit in neither.
        for (flags, value, early, late) in
            [(0, 2, u64::MAX, 3), (1, 5, 6, 5), (2, 3 << 40, 1, 1 << 40), (3, !1, 1, 0)]
        {
            word.store(early, Ordering::SeqCst);
            ok!(gpu, cuStreamWaitValue64_v2(gpu.a, pinned.addr() as u64, value, flags));
            std::thread::sleep(std::time::Duration::from_millis(5));
            let was_held = gpu.is_busy(gpu.a);
            word.store(late, Ordering::SeqCst);
            ok!(gpu, cuStreamSynchronize(gpu.a));
            assert!(was_held, "{flags}");
        }
        ok!(gpu, cuMemFreeHost(pinned));
    });
}

#[test]
fn a_value_orders_two_streams_also_from_a_graph() {
    anywhere(|gpu| {
        let words = zeroed_words(gpu);
        let graph = gpu.try_capture(THREAD_LOCAL, || {
            ok!(gpu, cuStreamWaitValue32_v2(gpu.a, words, 1, EQUAL));
            gpu.store(gpu.a, words + 4, 8);
        });
        let kind: CUgraphNodeType = asked!(gpu, cuGraphNodeGetType(gpu.nodes(graph.unwrap())[0]));
        let exec = made!(gpu, cuGraphInstantiateWithFlags(graph.unwrap(), 0));
        gpu.stall(gpu.b);
        gpu.store(gpu.b, words + 4, 7);
        ok!(gpu, cuStreamWriteValue64_v2(gpu.b, words + 8, 3 << 32, 0));
        ok!(gpu, cuStreamWriteValue32_v2(gpu.b, words, 1, 0));
        ok!(gpu, cuGraphLaunch(exec, gpu.a));
        // Waiting for the one stream is enough.
        ok!(gpu, cuStreamSynchronize(gpu.a));
        let mut host = [0u32; 4];
        ok!(gpu, cuMemcpyDtoH_v2(host.as_mut_ptr().cast(), words, 16));
        assert_eq!((kind, host), (CUgraphNodeType::CU_GRAPH_NODE_TYPE_BATCH_MEM_OP, [1, 8, 0, 3]));
        ok!(gpu, cuGraphExecDestroy(exec));
        ok!(gpu, cuGraphDestroy(graph.unwrap()));
        ok!(gpu, cuMemFree_v2(words));
    });
}

#[test]
fn a_word_is_aligned_and_not_in_a_pool() {
    anywhere(|gpu| {
        let (plain, pooled): (u64, u64) =
            (zeroed_words(gpu), made!(gpu, cuMemAllocAsync(4, gpu.a)));
        let refusals = [
            status!(gpu, cuStreamWriteValue32_v2(gpu.a, pooled, 1, 0)),
            // Were it accepted, this wait would end at once.
            status!(gpu, cuStreamWaitValue32_v2(gpu.a, pooled, 0, 3)),
            status!(gpu, cuStreamWriteValue64_v2(gpu.a, plain + 4, 1, 0)),
        ];
        assert_eq!(refusals, [INVALID_VALUE; 3]);
        ok!(gpu, cuMemFreeAsync(pooled, gpu.a));
        ok!(gpu, cuMemFree_v2(plain));
    });
}

#[test]
fn a_value_orders_nothing_that_comes_after_its_write() {
    emulated(|gpu| {
        let words = zeroed_words(gpu);
        ok!(gpu, cuStreamWaitValue32_v2(gpu.a, words, 1, EQUAL));
        ok!(gpu, cuStreamWriteValue32_v2(gpu.b, words, 1, 0));
        [gpu.a, gpu.b].into_iter().for_each(|stream| gpu.store(stream, words + 4, 1));
        expect(gpu, ReportKind::Race, &["bytes 4..8"]);
        ok!(gpu, cuStreamWriteValue32_v2(gpu.b, words, 2, 0));
        gpu.store(gpu.a, words, 1);
        expect(gpu, ReportKind::Race, &["a write of a value"]);
    });
}

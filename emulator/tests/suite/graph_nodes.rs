//! Event nodes, child graphs, and how an update pairs nodes.

use std::ptr::null_mut;

use crate::raw::*;

const EXTERNAL: u32 = 1;

#[test]
fn external_records_and_waits_are_captured_as_nodes() {
    anywhere(|gpu| {
        let events: [CUevent; 2] = [(); 2].map(|()| made!(gpu, cuEventCreate(0)));
        let outside = status!(gpu, cuEventRecordWithFlags(events[0], gpu.a, EXTERNAL));
        assert_eq!(outside, CUresult::CUDA_ERROR_ILLEGAL_STATE);
        let graph = gpu.try_capture(THREAD_LOCAL, || {
            ok!(gpu, cuEventRecordWithFlags(events[0], gpu.a, EXTERNAL));
            ok!(gpu, cuStreamWaitEvent(gpu.a, events[1], EXTERNAL));
        });
        let nodes = gpu.nodes(graph.unwrap());
        let recorded: CUevent = asked!(gpu, cuGraphEventRecordNodeGetEvent(nodes[0]));
        assert_eq!([recorded, asked!(gpu, cuGraphEventWaitNodeGetEvent(nodes[1]))], events);
        assert_eq!(
            status!(gpu, cuGraphEventWaitNodeGetEvent(nodes[0], &mut null_mut())),
            INVALID_VALUE
        );
        ok!(gpu, cuGraphDestroy(graph.unwrap()));
        events.into_iter().for_each(|event| ok!(gpu, cuEventDestroy_v2(event)));
    });
}

#[test]
fn a_replay_records_a_captured_event_for_real() {
    anywhere(|gpu| {
        let [start, end]: [CUevent; 2] = [(); 2].map(|()| made!(gpu, cuEventCreate(0)));
        let exec = gpu.capture(|| {
            ok!(gpu, cuEventRecordWithFlags(start, gpu.a, EXTERNAL));
            gpu.launch("spin", gpu.a, args![1000u32]);
            ok!(gpu, cuEventRecordWithFlags(end, gpu.a, EXTERNAL));
        });
        let (other, mut milliseconds) = (made!(gpu, cuStreamCreate(1)), 0.0);
        let graph = gpu.try_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED, || {
            ok!(gpu, cuEventRecord(end, gpu.a));
            ok!(gpu, cuGraphLaunch(exec, gpu.b));
            ok!(gpu, cuStreamWaitEvent(other, end, 0));
            let status: CUstreamCaptureStatus = asked!(gpu, cuStreamIsCapturing(other));
            assert_eq!(status, CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
        });
        ok!(gpu, cuStreamSynchronize(other));
        ok!(gpu, cuEventElapsedTime(&mut milliseconds, start, end));
        assert!(milliseconds > 0.0);
        ok!(gpu, cuGraphDestroy(graph.unwrap()));
        ok!(gpu, cuGraphExecDestroy(exec));
        ok!(gpu, cuStreamDestroy_v2(other));
        [start, end].into_iter().for_each(|event| ok!(gpu, cuEventDestroy_v2(event)));
    });
}

#[test]
fn a_wait_node_on_a_captured_event_pulls_the_stream_into_the_capture() {
    anywhere(|gpu| {
        let event = made!(gpu, cuEventCreate(0));
        let exec = gpu.capture(|| ok!(gpu, cuStreamWaitEvent(gpu.a, event, EXTERNAL)));
        let graph = gpu.try_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED, || {
            ok!(gpu, cuEventRecord(event, gpu.a));
            ok!(gpu, cuGraphLaunch(exec, gpu.b));
            let status: CUstreamCaptureStatus = asked!(gpu, cuStreamIsCapturing(gpu.b));
            assert_eq!(status, CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE);
        });
        ok!(gpu, cuGraphDestroy(graph.unwrap()));
        ok!(gpu, cuGraphExecDestroy(exec));
        ok!(gpu, cuEventDestroy_v2(event));
    });
}

#[test]
fn an_update_pairs_nodes_in_the_order_in_which_streams_were_joined() {
    anywhere(|gpu| {
        let (words, event) = (gpu.alloc(12), made!(gpu, cuEventCreate(0)));
        let follow = |later, earlier| {
            ok!(gpu, cuEventRecord(event, earlier));
            ok!(gpu, cuStreamWaitEvent(later, event, 0));
        };
        let capture = |(kernel_on, fill_on), is_fill_first: bool, has_last_node| {
            let work = || {
                follow(gpu.b, gpu.a);
                for is_fill in [is_fill_first, !is_fill_first] {
                    match is_fill {
                        true => ok!(gpu, cuMemsetD32Async(words, 1, 1, fill_on)),
                        false => gpu.store(kernel_on, words + 4, 2),
                    }
                }
                follow(gpu.a, gpu.b);
                if has_last_node {
                    gpu.store(gpu.a, words + 8, 3);
                }
            };
            gpu.try_capture(THREAD_LOCAL, work).unwrap()
        };
        // The first update only creates the nodes in another order. The second only swaps their streams.
        let outcomes = [false, true].map(|has_last_node| {
            [((gpu.a, gpu.b), true), ((gpu.b, gpu.a), false)].map(|(streams, is_fill_first)| {
                let old = capture((gpu.a, gpu.b), false, has_last_node);
                let (new, exec) = (
                    capture(streams, is_fill_first, has_last_node),
                    made!(gpu, cuGraphInstantiateWithFlags(old, 0)),
                );
                let status = status!(gpu, cuGraphExecUpdate_v2(exec, new, &mut Default::default()));
                ok!(gpu, cuGraphExecDestroy(exec));
                [old, new].into_iter().for_each(|graph| ok!(gpu, cuGraphDestroy(graph)));
                status == SUCCESS
            })
        });
        assert_eq!(outcomes, [[true, false]; 2]);
        ok!(gpu, cuEventDestroy_v2(event));
        ok!(gpu, cuMemFree_v2(words));
    });
}

#[test]
fn a_child_node_owns_a_copy_that_can_be_changed() {
    anywhere(|gpu| {
        let word = gpu.alloc(4);
        let stores = || [1, 2].into_iter().for_each(|value| gpu.store(gpu.a, word, value));
        let (original, parent) =
            (gpu.try_capture(THREAD_LOCAL, stores).unwrap(), made!(gpu, cuGraphCreate(0)));
        let holder = made!(gpu, cuGraphAddChildGraphNode(parent, null_mut(), 0, original));
        let child: CUgraph = asked!(gpu, cuGraphChildGraphNodeGetGraph(holder));
        ok!(gpu, cuGraphDestroyNode(gpu.nodes(child)[1]));
        assert_eq!(gpu.nodes(original).len(), 2);
        ok!(gpu, cuGraphDestroy(original));
        let exec = made!(gpu, cuGraphInstantiateWithFlags(parent, 0));
        ok!(gpu, cuGraphLaunch(exec, gpu.a));
        assert_eq!(gpu.read(word, 1), [1]);
        ok!(gpu, cuGraphExecDestroy(exec));
        ok!(gpu, cuGraphDestroy(parent));
        ok!(gpu, cuMemFree_v2(word));
    });
}

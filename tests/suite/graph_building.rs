//! Graphs that are built node by node, or captured into.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::support::*;

#[test]
fn nodes_of_every_kind_run_in_order_and_own_what_they_touch() {
    anywhere(|gpu| {
        let (graph, child) = (gpu.ctx.create_graph()?, gpu.ctx.create_graph()?);
        let (mut x, mut y) = (gpu.a.alloc::<u32>(2)?, gpu.b.alloc::<u32>(2)?);
        let (input, mut output) =
            (gpu.ctx.alloc_pinned_from(&[1u32, 2])?, gpu.ctx.alloc_pinned(2)?);
        let (runs, addend) = (Arc::new(AtomicU32::new(0)), gpu.a.upload(&[100u32, 200])?);
        gpu.add_mix(&child, &[], &y, &addend, 0)?;

        let inputs = [graph.add_copy(&[], &input, &mut x)?, graph.add_fill(&[], &mut y, 10)?];
        let mixed = gpu.add_mix(&graph, &[graph.add_empty(&inputs)?], &y, &x, 0)?;
        let nested = graph.add_child(&[mixed, mixed], &child)?;
        let (copied, counter) = (graph.add_copy(&[], &y, &mut output)?, runs.clone());
        graph.add_edge(nested, copied)?;
        graph.add_host_fn(&[copied], move || _ = counter.fetch_add(1, Ordering::SeqCst))?;

        let mut exec = graph.instantiate()?;
        drop((graph, child, x, y, input, addend));
        let newer = [gpu.a.zeros::<u32>(2)?, gpu.b.zeros::<u32>(2)?];
        for stream in [&gpu.a, &gpu.b] {
            replay(&mut exec, stream)?;
            assert_eq!(*output.read()?, [193, 296]);
        }
        assert_eq!([gpu.a.download(&newer[0])?, gpu.a.download(&newer[1])?], [[0; 2]; 2]);
        drop(exec);
        gpu.ctx.synchronize()?;
        assert_eq!((runs.load(Ordering::SeqCst), Arc::strong_count(&runs)), (2, 1));
        Ok(())
    });
}

#[test]
fn event_nodes_order_a_graph_with_the_outside() {
    anywhere(|gpu| {
        let (graph, [go, done]) =
            (gpu.ctx.create_graph()?, [(); 2].map(|()| gpu.ctx.create_event().unwrap()));
        let mut out = gpu.a.zeros::<u32>(1)?;
        let fill = graph.add_fill(&[graph.add_event_wait(&[], &go)?], &mut out, 7)?;
        graph.add_event_record(&[fill], &done)?;
        let (mut exec, gate) = (graph.instantiate()?, gpu.gate(&gpu.b)?);
        gpu.b.record(&go)?;
        replay(&mut exec, &gpu.a)?;
        drop((go, graph));
        std::thread::sleep(std::time::Duration::from_millis(20));
        assert!(!done.is_done()?);
        drop(gate);
        done.synchronize()?;
        assert_eq!(gpu.a.download(&out)?, [7]);
        Ok(())
    });
}

#[test]
fn a_built_graph_is_ordered_with_other_streams_and_held_off_by_guards() {
    anywhere(|gpu| {
        let (graph, child) = (gpu.ctx.create_graph()?, gpu.ctx.create_graph()?);
        let (mut input, mut out) = (gpu.a.zeros::<u32>(1)?, gpu.ctx.alloc_pinned::<u32>(1)?);
        child.add_copy(&[], &input, &mut out)?;
        graph.add_child(&[], &child)?;
        let mut exec = graph.instantiate()?;
        gpu.stall(&gpu.a)?;
        gpu.a.fill(&mut input, 4)?;
        replay(&mut exec, &gpu.b)?;
        let guard = out.read()?;
        assert_eq!(*guard, [4]);
        fails(replay(&mut exec, &gpu.b), ErrorKind::Busy, &["guard"]);
        Ok(())
    });
}

#[test]
fn bad_nodes_are_refused_and_leave_the_graph_as_it_was() {
    anywhere(|gpu| {
        let (graph, other) = (gpu.ctx.create_graph()?, gpu.ctx.create_graph()?);
        let (own, foreign) = (graph.add_empty(&[])?, other.add_empty(&[])?);
        let (mut x, store) = (gpu.a.zeros::<u32>(4)?, gpu.library.kernel("store")?);
        let invalid = |result: Result<()>, word| fails(result, ErrorKind::InvalidInput, &[word]);
        invalid(graph.add_empty(&[own, foreign]).map(drop), "another graph");
        invalid(graph.add_edge(foreign, own), "another graph");
        invalid(graph.node_kind(foreign).map(drop), "another graph");
        invalid(graph.add_edge(own, own), "itself");
        drop(other);
        invalid(graph.add_empty(&[foreign]).map(drop), "another graph");
        invalid(
            graph.add_copy(&[], &x.slice(..1), &mut x.slice(1..).shared_mut()).map(drop),
            "1 elements into 3",
        );
        invalid(
            graph.add_copy(&[], &x.slice(..3), &mut x.slice(1..).shared_mut()).map(drop),
            "overlap",
        );
        invalid(graph.add_fill(&[], &mut x.cast_mut::<u64>()?, 1).map(drop), "repeat");
        // SAFETY: none of them is added.
        unsafe {
            let add = |config, args: &[Arg<'_>]| graph.add_kernel(&[], &store, config, args);
            let (pointer, kind) = (Arg::writing(&mut x), ErrorKind::ArgumentMismatch);
            fails(add(threads(1), &[pointer]), kind, &["\"store\"", "takes 2 arguments"]);
            fails(add(threads(1), &[pointer, 1f32.as_arg()]), kind, &["argument 1", "float"]);
            let too_wide = LaunchConfig::new(1, 2048);
            fails(add(too_wide, &[pointer, 1u32.as_arg()]), ErrorKind::InvalidLaunch, &["1024"]);
        }
        assert_eq!(graph.nodes()?, [own]);

        let later = graph.add_empty(&[own])?;
        invalid(graph.add_edge(own, later), "already");
        graph.add_edge(later, own)?;
        invalid(graph.instantiate().map(drop), "cycle");
        Ok(())
    });
}

#[test]
fn work_that_does_nothing_keeps_its_place_in_the_order() {
    anywhere(|gpu| {
        let (graph, mut none, out) =
            (gpu.ctx.create_graph()?, gpu.a.alloc::<u32>(0)?, gpu.a.zeros::<u32>(1)?);
        let mut last = graph.add_fill(&[], &mut out.shared_mut(), 1)?;
        last = graph.add_fill(&[last], &mut none, 1)?;
        last = graph.add_copy(&[last], &out.slice(..0), &mut none)?;
        last = gpu.add_mix(&graph, &[last], &none, &none, 0)?;
        assert_eq!(graph.node_kind(last)?, NodeKind::Empty);
        gpu.add_mix(&graph, &[last], &out, &out, 0)?;
        run_once(&graph, &gpu.a)?;
        assert_eq!(gpu.a.download(&out)?, [4]);
        Ok(())
    });
}

#[test]
fn another_contexts_buffers_events_and_graphs_are_refused() {
    emulated(|gpu| {
        let (graph, far) = (gpu.ctx.create_graph()?, Gpu::open(1)?);
        let (mut near_buffer, mut far_buffer) = (gpu.a.zeros::<u32>(1)?, far.a.zeros::<u32>(1)?);
        for result in [
            graph.add_fill(&[], &mut far_buffer, 1),
            graph.add_copy(&[], &far_buffer, &mut near_buffer),
            gpu.add_mix(&graph, &[], &near_buffer, &far_buffer, 0),
            graph.add_event_record(&[], &far.ctx.create_event()?),
            graph.add_child(&[], &far.ctx.create_graph()?),
        ] {
            fails(result, ErrorKind::WrongContext, &["GPU 1"]);
        }
        let captured = far.a.capture_into(&CaptureOptions::new(), &graph, &[], || Ok(()));
        fails(captured, ErrorKind::WrongContext, &["the graph"]);
        Ok(())
    });
}

#[test]
fn a_capture_adds_to_a_graph_between_built_nodes() {
    anywhere(|gpu| {
        let (graph, mut x) = (gpu.ctx.create_graph()?, gpu.a.alloc::<u32>(1)?);
        let fill = graph.add_fill(&[], &mut x, 1)?;
        let (ends, y) = gpu.a.capture_into(&CaptureOptions::new(), &graph, &[fill], || {
            assert_eq!(gpu.a.capture_status()?, CaptureStatus::Active);
            fails(graph.add_empty(&[]), ErrorKind::Busy, &["captured into"]);
            let y = gpu.a.duplicate(&x)?;
            gpu.b.wait_for_stream(&gpu.a)?;
            gpu.stall(&gpu.b)?;
            gpu.bump(&gpu.b, &y, 20)?;
            gpu.bump(&gpu.a, &x, 1).map(|()| y)
        })?;
        assert_eq!(gpu.a.capture_status()?, CaptureStatus::Inactive);
        gpu.add_mix(&graph, &ends, &x, &y, 0)?;
        drop(y);
        run_once(&graph, &gpu.b)?;
        assert_eq!(gpu.a.download(&x)?, [27]);
        Ok(())
    });
}

#[test]
fn a_failed_capture_into_a_graph_frees_the_stream_and_marks_the_graph() {
    anywhere(|gpu| {
        let (graph, mut x) = (gpu.ctx.create_graph()?, gpu.a.zeros::<u32>(1)?);
        let result = gpu.a.capture_into(&CaptureOptions::new(), &graph, &[], || {
            gpu.a.fill(&mut x, 1)?;
            gpu.a.synchronize()
        });
        fails(result, ErrorKind::RefusedInCapture, &[]);
        fails(graph.instantiate(), ErrorKind::InvalidInput, &["failed halfway"]);
        assert_eq!(gpu.a.download(&x)?, [0]);

        // The driver gives up on this one.
        let graph = gpu.ctx.create_graph()?;
        let result = gpu.a.capture_into(&CaptureOptions::new(), &graph, &[], || {
            gpu.launch(&gpu.a, "store", LaunchConfig::new(1, 2048), (&mut x, 1u32)).unwrap_err();
            assert_eq!(gpu.a.capture_status()?, CaptureStatus::Failed);
            Ok(())
        });
        fails(result, ErrorKind::CaptureFailed, &[]);
        fails(graph.nodes(), ErrorKind::InvalidInput, &["failed halfway"]);
        assert_eq!(gpu.a.download(&x)?, [0]);
        Ok(())
    });
}

#[test]
fn a_clone_changes_apart_and_outlives_its_original() {
    anywhere(|gpu| {
        let (out, input, graph) =
            (gpu.a.zeros::<u32>(1)?, gpu.a.upload(&[1u32])?, gpu.ctx.create_graph()?);
        let node = gpu.add_mix(&graph, &[], &out, &input, 0)?;
        let clone = graph.try_clone()?;
        fails(clone.add_empty(&[node]), ErrorKind::InvalidInput, &["another graph"]);
        fails(graph.find_cloned_node(&graph, node), ErrorKind::InvalidInput, &["not cloned"]);
        let twin = clone.find_cloned_node(&graph, node)?;
        // A graph can embed itself, as it was.
        clone.add_child(&[twin], &clone)?;
        assert_eq!((graph.node_count()?, clone.kernel_node(twin)?), (1, graph.kernel_node(node)?));
        drop((graph, input));
        let _newer = gpu.a.zeros::<u32>(1)?;
        run_once(&clone, &gpu.b)?;
        assert_eq!(gpu.a.download(&out)?, [4]);
        Ok(())
    });
}

#[test]
fn threads_build_and_instantiate_one_graph_while_another_captures() {
    anywhere(|gpu| {
        let (graph, out) = (gpu.ctx.create_graph()?, gpu.a.zeros::<u32>(4)?);
        let add = |index| {
            graph.add_fill(&[], &mut out.slice(index..=index).shared_mut(), index as u32)?;
            graph.try_clone()?.instantiate().map(drop)
        };
        gpu.b.capture_with(&CaptureOptions::new().mode(CaptureMode::Global), || {
            std::thread::scope(|scope| {
                let threads = [0, 1, 2, 3].map(|index| scope.spawn(move || add(index)));
                threads.into_iter().try_for_each(|thread| thread.join().unwrap())
            })
        })?;
        run_once(&graph, &gpu.a)?;
        assert_eq!(gpu.a.download(&out)?, [0, 1, 2, 3]);
        Ok(())
    });
}

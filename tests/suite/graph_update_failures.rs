//! What an executable still does after a change to it, or to its graphs, has failed.

use crate::support::*;

/// Adds a launch that writes `100 * tag + blocks in its cluster` to `out`.
fn add_kernel(
    gpu: &Gpu,
    graph: &Graph,
    after: &[Node],
    out: DeviceView<'_, u32>,
    [tag, cluster]: [u32; 2],
) -> Result<Node> {
    let kernel = gpu.ctx.load_library(crate::graph_attributes::ptx())?.kernel("any")?;
    let config = LaunchConfig::new(8, 1);
    let config = if cluster > 1 { config.cluster(cluster) } else { config };
    // SAFETY: the kernel writes one word.
    unsafe { graph.add_kernel(after, &kernel, config, (out.shared_mut(), tag)) }
}

/// A fill of the first word, and then a launch that writes the second.
fn fill_and_launch(
    gpu: &Gpu,
    words: &impl AsView<u32>,
    tag: u32,
    cluster: u32,
) -> Result<(Graph, [Node; 2])> {
    let (graph, words) = (gpu.ctx.create_graph()?, words.as_view());
    let fill = graph.add_fill(&[], &mut words.slice(..1).shared_mut(), tag)?;
    let launch = add_kernel(gpu, &graph, &[fill], words.slice(1..), [tag, cluster])?;
    Ok((graph, [fill, launch]))
}

/// Runs `work` with its nth driver call failing, and leaves no failure behind.
fn with_failing_call<R>(gpu: &Gpu, nth: u64, work: impl FnOnce() -> R) -> R {
    cudrive_emulator::fail_call(nth, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    let outcome = work();
    (0..nth).for_each(|_| _ = gpu.b.capture_status());
    outcome
}

#[test]
fn a_node_stays_off_whichever_call_of_an_update_fails() {
    emulated(|gpu| {
        let (_errors, words) = (handled_errors(), gpu.a.zeros::<u32>(2)?);
        for cluster in [2, 4] {
            let outcomes = (1..100).map(|nth| {
                let (first, nodes) = fill_and_launch(gpu, &words, 1, 2)?;
                let (second, _) = fill_and_launch(gpu, &words, 2, cluster)?;
                let mut exec = first.instantiate()?;
                nodes.into_iter().try_for_each(|node| exec.set_enabled(node, false))?;
                // This keeps the old executable for later, since one whose destruction fails is leaked.
                let held = cudrive_emulator::hold(gpu.a.as_raw());
                replay(&mut exec, &gpu.a)?;
                let updated = with_failing_call(gpu, nth, || exec.update(&second));
                drop(held);
                replay(&mut exec, &gpu.a)?;
                assert_eq!(gpu.a.download(&words)?, [0, 0], "call {nth} failed");
                Ok(updated.is_ok())
            });
            let outcomes = outcomes.collect::<Result<Vec<_>>>()?;
            assert!(!outcomes[0] && outcomes[98], "each call has been failed");
        }
        Ok(())
    });
}

#[test]
fn a_fill_stays_off_when_an_update_moves_it_to_pinned_memory() {
    anywhere(|gpu| {
        let (device, pinned) = (gpu.a.zeros::<u32>(2)?, gpu.ctx.alloc_pinned::<u32>(2)?);
        let (first, [fill, _]) = fill_and_launch(gpu, &device, 1, 2)?;
        let mut exec = first.instantiate()?;
        exec.set_enabled(fill, false)?;
        exec.update(&fill_and_launch(gpu, &pinned, 2, 4)?.0)?;
        replay(&mut exec, &gpu.a)?;
        assert_eq!(*pinned.read()?, [0, 204]);
        Ok(())
    });
}

#[test]
fn an_executable_does_not_depend_on_the_graph_that_it_was_updated_from() {
    anywhere(|gpu| {
        let words = gpu.a.zeros::<u32>(2)?;
        let (first, [_, launch]) = fill_and_launch(gpu, &words, 1, 2)?;
        let (second, _) = fill_and_launch(gpu, &words, 2, 4)?;
        let mut exec = first.instantiate()?;
        exec.update(&second)?;
        let (raw, _owned) = second.into_raw()?;
        let _current = gpu.ctx.enter()?;
        raw!(cuGraphDestroy(raw));
        exec.set_enabled(launch, false)?;
        replay(&mut exec, &gpu.a)?;
        assert_eq!(gpu.a.download(&words)?, [2, 0]);
        Ok(())
    });
}

#[test]
fn the_two_bodies_of_an_if_are_told_apart() {
    emulated(|gpu| {
        let word = gpu.a.zeros::<u32>(1)?;
        let build = |tag| {
            let graph = gpu.ctx.create_graph()?;
            let (_, then, otherwise) = graph.add_if_else(&[], graph.create_condition(1)?)?;
            add_kernel(gpu, &then, &[], word.as_view(), [tag, 2])?;
            add_kernel(gpu, &otherwise, &[], word.as_view(), [tag, 1]).map(|_| graph)
        };
        let mut exec = build(1)?.instantiate()?;
        exec.update(&build(2)?)?;
        replay(&mut exec, &gpu.a)?;
        assert_eq!(gpu.a.download(&word)?, [202]);
        Ok(())
    });
}

#[test]
fn a_child_that_was_refused_leaves_nothing_in_the_graph() {
    emulated(|gpu| {
        let (parent, child) = (gpu.ctx.create_graph()?, gpu.ctx.create_graph()?);
        let mut words = gpu.a.zeros::<u32>(1)?;
        let foreign = child.add_fill(&[], &mut words, 1)?;
        fails(parent.add_child(&[foreign], &child), ErrorKind::InvalidInput, &["another graph"]);
        drop(child);
        let span = words.into_raw()?;
        // SAFETY: it was just given away.
        drop(unsafe { DeviceSlice::from_raw(&gpu.a, span) }?);
        Ok(())
    });
}

#[test]
fn a_padded_argument_is_not_read_even_if_its_node_was_not_found() {
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Padded(u8, u16);
    emulated(|gpu| {
        let kernel = gpu.ctx.load_library(crate::graph_attributes::ptx())?.kernel("any")?;
        let mut word = gpu.a.zeros::<u32>(1)?;
        // SAFETY: the graph never runs.
        let mut launch = || unsafe {
            gpu.a.launch(&kernel, threads(1), (&mut word, Arg::padded(&Padded(1, 2))))
        };
        let graphs = (1..8)
            .filter_map(|nth| gpu.a.capture(|| with_failing_call(gpu, nth, &mut launch)).ok());
        let graphs = Vec::from_iter(graphs);
        assert!(graphs.len() > 3);
        for graph in graphs {
            assert!(graph.kernel_node(graph.nodes()?[0])?.args.unwrap()[1].is_empty());
        }
        Ok(())
    });
}

#[test]
fn an_update_that_could_not_keep_a_node_off_changes_nothing() {
    emulated(|gpu| {
        let words = gpu.a.zeros::<u32>(2)?;
        let (first, [_, launch]) = fill_and_launch(gpu, &words, 1, 2)?;
        let mut exec = first.instantiate()?;
        exec.set_enabled(launch, false)?;
        gpu.a
            .capture_into(&CaptureOptions::new(), &first, &[], || gpu.a.synchronize())
            .unwrap_err();
        let (second, _) = fill_and_launch(gpu, &words, 2, 2)?;
        fails(exec.update(&second), ErrorKind::InvalidInput, &["halfway"]);
        replay(&mut exec, &gpu.a)?;
        assert_eq!(gpu.a.download(&words)?, [1, 0]);
        Ok(())
    });
}

#[test]
fn a_graph_that_cannot_be_cloned_still_updates_a_cluster() {
    emulated(|gpu| {
        let words = gpu.a.zeros::<u32>(2)?;
        let mut exec = fill_and_launch(gpu, &words, 1, 2)?.0.instantiate()?;
        let (second, _) = fill_and_launch(gpu, &words, 2, 4)?;
        cudrive_emulator::on_call(|function| {
            if function == sys::Function::cuGraphClone {
                cudrive_emulator::fail_call(1, CUresult::CUDA_ERROR_NOT_SUPPORTED);
            }
        });
        exec.update(&second)?;
        replay(&mut exec, &gpu.a)?;
        assert_eq!(gpu.a.download(&words)?, [2, 204]);
        Ok(())
    });
}

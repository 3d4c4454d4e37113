//! Branches and loops on the device.

use crate::support::*;

/// Adds a node that sets `condition` to the word in `value`.
fn add_setter(
    gpu: &Gpu,
    graph: &Graph,
    condition: Condition,
    value: &DeviceSlice<u32>,
) -> Result<Node> {
    let kernel = gpu.ctx.load_library(CONDITIONAL)?.kernel("set_condition")?;
    // SAFETY: the kernel reads one word, and the condition is this graph's.
    unsafe { graph.add_kernel(&[], &kernel, threads(1), (condition, value)) }
}

/// Adds a loop that runs what `work` captures on stream `a` as often as `left` says, which is not zero.
pub fn add_loop(
    gpu: &Gpu,
    graph: &Graph,
    after: &[Node],
    left: &DeviceSlice<u32>,
    work: impl FnOnce(&Graph) -> Result<()>,
) -> Result<Graph> {
    let (condition, kernel) =
        (graph.create_condition(1)?, gpu.ctx.load_library(CONDITIONAL)?.kernel("count_down")?);
    let (_, body) = graph.add_while(after, condition)?;
    gpu.a.capture_into(&CaptureOptions::new(), &body, &[], || {
        work(&body)?;
        // SAFETY: the kernel updates one word, and the condition is this graph's.
        unsafe { gpu.a.launch(&kernel, threads(1), (condition, left.shared_mut())) }
    })?;
    Ok(body)
}

#[test]
fn if_else_and_switch_run_the_body_that_the_device_picks() {
    anywhere(|gpu| {
        let (graph, mut value, mut out) =
            (gpu.ctx.create_graph()?, gpu.a.alloc::<u32>(1)?, gpu.a.alloc::<u32>(3)?);
        let steered = || {
            let condition = graph.create_condition(0)?;
            add_setter(gpu, &graph, condition, &value).map(|node| ([node], condition))
        };
        let (first, second, third) = (steered()?, steered()?, steered()?);
        graph.add_if(&first.0, first.1)?.1.add_fill(&[], &mut out.slice_mut(..1), 1)?;
        let (_, then, otherwise) = graph.add_if_else(&second.0, second.1)?;
        then.add_fill(&[], &mut out.slice_mut(1..2), 2)?;
        gpu.b.capture_into(&CaptureOptions::new(), &otherwise, &[], || {
            gpu.b.upload_into(&[3], &mut out.slice_mut(1..2))
        })?;
        for (body, mark) in graph.add_switch(&third.0, third.1, 3)?.1.iter().zip(10..) {
            body.add_fill(&[], &mut out.slice_mut(2..), mark)?;
        }

        let mut exec = graph.instantiate()?;
        drop((graph, then, otherwise));
        for (picked, expected) in
            [(0, [0, 3, 10]), (2, [1, 2, 12]), (3, [1, 2, 0]), (0, [0, 3, 10])]
        {
            gpu.a.fill(&mut value, picked)?;
            gpu.a.zero(&mut out)?;
            replay(&mut exec, &gpu.b)?;
            assert_eq!(gpu.a.download(&out)?, expected);
        }
        Ok(())
    });
}

#[test]
fn a_loop_starts_afresh_at_each_replay_and_owns_its_scratch() {
    anywhere(|gpu| {
        let (graph, mut left, mut total) =
            (gpu.ctx.create_graph()?, gpu.a.alloc::<u32>(1)?, gpu.a.zeros::<u32>(1)?);
        let (start, other) = (graph.add_fill(&[], &mut left, 4)?, gpu.a.zeros::<u32>(1)?);
        add_loop(gpu, &graph, &[start], &left, |_| {
            gpu.b.wait_for_stream(&gpu.a)?;
            gpu.bump(&gpu.b, &other, 1)?;
            gpu.mix(&gpu.a, &mut total, &gpu.a.duplicate(&left)?, 0)
        })?;
        let mut exec = graph.instantiate()?;
        drop((graph, left));
        replay(&mut exec, &gpu.a)?;
        replay(&mut exec, &gpu.b)?;
        let expected = [4, 3, 2, 1, 4, 3, 2, 1].into_iter().fold(0, |total, left| 3 * total + left);
        assert_eq!([gpu.a.download(&total)?, gpu.a.download(&other)?], [[expected], [8]]);
        Ok(())
    });
}

#[test]
fn loops_nest_and_a_node_in_a_body_can_be_updated() {
    anywhere(|gpu| {
        let (graph, total) = (gpu.ctx.create_graph()?, gpu.a.zeros::<u32>(1)?);
        let (mut outer_left, mut inner_left) = (gpu.a.alloc::<u32>(1)?, gpu.a.alloc::<u32>(1)?);
        let start = graph.add_fill(&[], &mut outer_left, 3)?;
        let outer = add_loop(gpu, &graph, &[start], &outer_left, |_| Ok(()))?;
        // A condition gets its initial value once in a replay, so the inner one is set anew.
        let (condition, refill) =
            (outer.create_condition(0)?, outer.add_fill(&[], &mut inner_left, 2)?);
        let setter = add_setter(gpu, &outer, condition, &inner_left)?;
        outer.add_edge(refill, setter)?;
        let inner = outer.add_while(&[setter], condition)?.1;
        let count_down = gpu.ctx.load_library(CONDITIONAL)?.kernel("count_down")?;
        gpu.a.capture_into(&CaptureOptions::new(), &inner, &[], || {
            gpu.bump(&gpu.a, &total, 1)?;
            // SAFETY: the kernel updates one word, and the condition is this graph's.
            unsafe { gpu.a.launch(&count_down, threads(1), (condition, &mut inner_left)) }
        })?;
        let mut exec = graph.instantiate()?;
        gpu.stall(&gpu.b)?;
        replay(&mut exec, &gpu.b)?;
        exec.set_fill(refill, &mut inner_left, 10)?;
        replay(&mut exec, &gpu.b)?;
        assert_eq!(gpu.a.download(&total)?, [3 * 2 + 3 * 10]);
        Ok(())
    });
}

#[test]
fn what_conditional_nodes_rule_out_is_a_clear_error() {
    anywhere(|gpu| {
        let (graph, other) = (gpu.ctx.create_graph()?, gpu.ctx.create_graph()?);
        let condition = graph.create_condition(1)?;
        fails(other.add_if(&[], condition), ErrorKind::InvalidInput, &["another graph"]);
        fails(graph.add_switch(&[], condition, 0), ErrorKind::InvalidInput, &["needs a body"]);
        let (node, body) = graph.add_if(&[], condition)?;
        fails(graph.add_while(&[], condition), ErrorKind::InvalidInput, &["of its own"]);
        fails(body.add_empty(&[node]), ErrorKind::InvalidInput, &["another graph"]);
        fails(body.instantiate(), ErrorKind::InvalidInput, &["outer graph"]);
        fails(graph.try_clone(), ErrorKind::Unsupported, &["conditional"]);
        fails(other.add_child(&[], &graph), ErrorKind::Unsupported, &["conditional"]);
        body.add_fill(&[], &mut gpu.a.alloc(1)?, 0u8)?;
        let exec = graph.instantiate()?;
        assert!(graph.instantiate().unwrap_err().to_string().contains("another executable"));
        drop(exec);
        let refused = body.add_host_fn(&[], || ()).and_then(|_| graph.instantiate());
        assert!(refused.unwrap_err().to_string().contains("conditional body"));
        Ok(())
    });
}

#[test]
fn an_old_driver_names_the_version_that_a_node_needs() {
    emulated_as(Config::new().driver_version(12, 0), |gpu| {
        let graph = gpu.ctx.create_graph()?;
        fails(graph.create_condition(0), ErrorKind::DriverTooOld, &["12.3", "12.0"]);
        let captured = gpu.a.capture_into(&CaptureOptions::new(), &graph, &[], || Ok(()));
        fails(captured, ErrorKind::DriverTooOld, &["12.3", "12.0"]);
        // The rest works.
        let out = gpu.a.upload(&[1u32])?;
        gpu.add_mix(&graph, &[graph.add_empty(&[])?], &out, &out, 0)?;
        assert!(graph.to_dot()?.contains("mix"));
        // SAFETY: the launch declared its buffers.
        unsafe { graph.parallelize()? };
        run_once(&graph, &gpu.a)?;
        assert_eq!(gpu.a.download(&out)?, [4]);
        Ok(())
    });
    emulated_as(Config::new().driver_version(12, 4), |gpu| {
        let graph = gpu.ctx.create_graph()?;
        let condition = graph.create_condition(0)?;
        fails(graph.add_if_else(&[], condition), ErrorKind::DriverTooOld, &["12.8", "12.4"]);
        fails(graph.add_switch(&[], condition, 1), ErrorKind::DriverTooOld, &["12.8", "12.4"]);
        graph.add_if(&[], condition)?;
        Ok(())
    });
}

#[test]
fn the_emulator_finds_races_within_a_body_and_beside_it() {
    for is_beside in [false, true] {
        emulated_as(Config::new().devices(1 + usize::from(is_beside)), |gpu| {
            let (graph, mut out) = (gpu.ctx.create_graph()?, gpu.a.zeros::<u32>(1)?);
            let body = graph.add_if(&[], graph.create_condition(1)?)?.1;
            body.add_fill(&[], &mut out, 1)?;
            if is_beside { &graph } else { &body }.add_fill(&[], &mut out, 2)?;
            run_once(&graph, &gpu.a)?;
            assert!(gpu.a.synchronize().unwrap_err().to_string().contains("the body of"));
            assert_eq!(cudrive_emulator::take_reports().len(), 1);
            Ok(())
        });
    }
}

//! Changing an executable, and what becomes of the buffers that it had.

use crate::support::*;

/// Captures `out = 3 * out + input`.
fn capture_mix(
    gpu: &Gpu,
    out: &DeviceSlice<u32>,
    input: &DeviceSlice<u32>,
) -> Result<(Graph, Node)> {
    gpu.a.capture_with(&CaptureOptions::new(), || {
        fails(gpu.a.last_captured_node(), ErrorKind::InvalidInput, &["no single node"]);
        gpu.mix(&gpu.a, &mut out.shared_mut(), input, 0)?;
        gpu.a.last_captured_node()
    })
}

fn set_mix(
    gpu: &Gpu,
    exec: &mut GraphExec,
    node: Node,
    out: &DeviceSlice<u32>,
    input: &DeviceSlice<u32>,
) -> Result<()> {
    let (mix, len) = (gpu.library.kernel("mix")?, out.len() as u32);
    // SAFETY: the tests give buffers of one length.
    unsafe { exec.set_kernel(node, &mix, threads(len), (out.shared_mut(), input, 0u32, len)) }
}

fn pool_used(gpu: &Gpu) -> Result<usize> {
    gpu.ctx.pool_stats().map(|stats| stats.used)
}

#[test]
fn a_kernel_node_takes_new_arguments_a_new_grid_and_a_new_kernel() {
    anywhere(|gpu| {
        let (small, large) = (gpu.a.upload(&[1u32])?, gpu.a.upload(&[2u32; 100])?);
        let (graph, node) = capture_mix(gpu, &small, &small)?;
        let (mut exec, mut unchanged) = (graph.instantiate()?, graph.instantiate()?);
        drop(graph);
        // A launch that is queued keeps what it had.
        gpu.stall(&gpu.a)?;
        replay(&mut exec, &gpu.a)?;
        set_mix(gpu, &mut exec, node, &large, &large)?;
        replay(&mut exec, &gpu.b)?;
        let add_one = gpu.ctx.load_library(IMAGES)?.kernel("add_one")?;
        // SAFETY: the kernel updates one word.
        unsafe { exec.set_kernel(node, &add_one, threads(1), (small.shared_mut(), 1u32))? };
        drop(add_one);
        replay(&mut exec, &gpu.a)?;
        replay(&mut unchanged, &gpu.b)?;
        assert_eq!((gpu.a.download(&small)?, gpu.a.download(&large)?), (vec![20], vec![8; 100]));
        Ok(())
    });
}

#[test]
fn work_that_is_no_node_or_several_never_names_another() {
    anywhere(|gpu| {
        let (a, words, wide) = (&gpu.a, gpu.a.zeros::<u32>(4)?, gpu.a.zeros::<f64>(4)?);
        let (none, part) = (words.slice(..0), |index: usize| words.slice(index..=index));
        let unnamed: [&dyn Fn() -> Result<()>; 11] = [
            &|| a.with_ptrs(&words, |_| ()),
            &|| a.prefetch(&none, Location::Host),
            &|| {
                gpu.b
                    .wait_for_stream(a)
                    .and(gpu.bump(&gpu.b, &words, 1))
                    .and(a.wait_for_stream(&gpu.b))
            },
            &|| gpu.bump(a, &none, 1),
            &|| a.copy(&none, &mut none.shared_mut()),
            &|| a.zero(&mut none.shared_mut()),
            &|| a.upload_into(&[], &mut none.shared_mut()),
            &|| a.copy_2d(&none, 0, &mut none.shared_mut(), 0, [0, 0]),
            &|| a.copy_batch::<u32>([]),
            &|| a.copy_batch([(part(0), part(1).shared_mut()), (part(2), part(3).shared_mut())]),
            &|| a.fill(&mut wide.shared_mut(), 1.1),
        ];
        let _capture = a.begin_capture(&CaptureOptions::new())?;
        for work in unnamed {
            gpu.bump(a, &words, 1).and_then(|()| a.last_captured_node())?;
            work()?;
            fails(a.last_captured_node(), ErrorKind::InvalidInput, &["no single node"]);
        }
        Ok(())
    });
}

#[test]
fn a_stream_names_no_node_that_was_captured_elsewhere() {
    anywhere(|gpu| {
        let (word, none) = (gpu.a.zeros::<u32>(1)?, ["no single node"]);
        let (graph, first) = gpu.a.capture_with(&CaptureOptions::new(), || {
            gpu.bump(&gpu.a, &word, 1)?;
            gpu.b.wait_for_stream(&gpu.a)?;
            fails(gpu.b.last_captured_node(), ErrorKind::InvalidInput, &none);
            gpu.a.last_captured_node()
        })?;
        gpu.a.capture_into(&CaptureOptions::new(), &graph, &[first], || {
            fails(gpu.a.last_captured_node(), ErrorKind::InvalidInput, &none);
            gpu.a.with_ptrs((), |()| gpu.bump(&gpu.a, &word, 1))??;
            assert_ne!(gpu.a.last_captured_node()?, first);
            Result::<_>::Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn a_node_cannot_become_cooperative_even_after_a_whole_update() {
    anywhere(|gpu| {
        let word = gpu.a.zeros::<u32>(1)?;
        let (graph, node) = capture_mix(gpu, &word, &word)?;
        let (mut exec, mix) = (graph.instantiate()?, gpu.library.kernel("mix")?);
        exec.update(&capture_mix(gpu, &word, &word)?.0)?;
        let args = (word.shared_mut(), &word, 0u32, 1u32);
        // SAFETY: both arguments have one word.
        let changed = unsafe { exec.set_kernel(node, &mix, threads(1).cooperative(true), args) };
        fails(changed, ErrorKind::InvalidInput, &["cooperative"]);
        Ok(set_mix(gpu, &mut exec, node, &word, &word)?)
    });
}

#[test]
fn a_node_that_moves_along_a_ring_leaves_the_other_slots_free() {
    test_harness::isolated(|| {
        let gpu = &Gpu::open(0)?;
        let (mut ring, mut out) = (gpu.ctx.alloc_pinned::<u32>(2)?, gpu.a.zeros::<u32>(2)?);
        let graph = gpu.ctx.create_graph()?;
        let node = graph.add_copy(&[], &ring.slice(..1), &mut out.slice_mut(..1))?;
        let mut exec = graph.instantiate()?;
        ring.write_range(..1)?[0] = 7;
        replay(&mut exec, &gpu.a)?;
        gpu.a.record_event()?.synchronize()?;
        ring.write_range(1..)?[0] = 8;
        let _gate = gpu.gate(&gpu.a)?;
        exec.set_copy(node, &ring.slice(1..), &mut out.slice_mut(1..))?;
        replay(&mut exec, &gpu.a)?;
        ring.write_range(..1)?[0] = 9;
        assert_eq!(gpu.b.download(&out.slice(..1))?, [7]);
        Ok(())
    });
}

#[test]
fn a_replaced_buffer_lives_until_its_launches_end_and_no_longer() {
    test_harness::isolated(|| {
        let gpu = &Gpu::open(0)?;
        let (out, first) = (gpu.a.zeros::<u32>(1)?, gpu.a.upload(&[5u32; 256])?);
        let (graph, node) = capture_mix(gpu, &out, &first)?;
        let (mut exec, gate) = (graph.instantiate()?, gpu.gate(&gpu.b)?);
        replay(&mut exec, &gpu.b)?;
        drop((graph, first));
        // The first of these is never launched, and goes at once.
        set_mix(gpu, &mut exec, node, &out, &gpu.a.zeros(1024)?)?;
        set_mix(gpu, &mut exec, node, &out, &out)?;
        gpu.a.synchronize()?;
        assert_eq!(pool_used(gpu)?, 4 + 1024);
        drop(gate);
        gpu.b.synchronize()?;
        gpu.a.synchronize()?;
        assert_eq!((pool_used(gpu)?, gpu.a.download(&out)?), (4, vec![5]));
        Ok(())
    });
}

#[test]
fn a_replay_is_ordered_by_its_new_buffers_and_not_by_its_old() {
    anywhere(|gpu| {
        let (out, mut old, mut new) =
            (gpu.a.zeros::<u32>(1)?, gpu.a.zeros::<u32>(1)?, gpu.a.zeros::<u32>(1)?);
        let ((graph, node), third) = (capture_mix(gpu, &out, &old)?, gpu.ctx.create_stream()?);
        let mut exec = graph.instantiate()?;
        set_mix(gpu, &mut exec, node, &out, &new)?;
        let _gate = gpu.gate(&third)?;
        third.fill(&mut old, 1)?;
        gpu.stall(&gpu.b)?;
        gpu.b.fill(&mut new, 9)?;
        replay(&mut exec, &gpu.a)?;
        assert_eq!(gpu.a.download(&out)?, [9]);
        Ok(())
    });
}

#[test]
fn copies_and_fills_change_whether_built_or_captured_and_can_be_switched_off() {
    anywhere(|gpu| {
        for is_captured in [false, true] {
            let (mut x, mut y, mut z) =
                (gpu.a.zeros::<u32>(4)?, gpu.a.zeros::<u32>(4)?, gpu.a.zeros::<u32>(4)?);
            let (graph, [fill, copy]) = if is_captured {
                gpu.a.capture_with(&CaptureOptions::new(), || {
                    let fill = gpu.a.fill(&mut x, 0).and(gpu.a.last_captured_node())?;
                    gpu.a.copy(&x, &mut y).and(gpu.a.last_captured_node()).map(|copy| [fill, copy])
                })?
            } else {
                let graph = gpu.ctx.create_graph()?;
                let fill = graph.add_fill(&[], &mut x, 0)?;
                let copy = graph.add_copy(&[fill], &x, &mut y)?;
                (graph, [fill, copy])
            };
            let mut exec = graph.instantiate()?;
            exec.set_fill(fill, &mut z, 0x0102_0304)?;
            exec.set_copy(copy, &z.slice(..2), &mut y.slice_mut(1..3))?;
            replay(&mut exec, &gpu.b)?;
            assert_eq!(gpu.a.download(&y)?, [0, 0x0102_0304, 0x0102_0304, 0]);

            gpu.a.fill(&mut z, 7)?;
            for (enabled, expected) in [(false, 7), (true, 0x0102_0304)] {
                exec.set_enabled(fill, enabled)?;
                replay(&mut exec, &gpu.b)?;
                assert_eq!(gpu.a.download(&y.slice(1..2))?, [expected]);
            }
        }
        Ok(())
    });
}

#[test]
fn a_bad_update_is_refused_and_changes_nothing() {
    anywhere(|gpu| {
        let (mut out, input) = (gpu.a.zeros::<u32>(1)?, gpu.a.upload(&[2u32])?);
        let ((graph, node), (_, foreign)) =
            (capture_mix(gpu, &out, &input)?, capture_mix(gpu, &out, &out)?);
        let mut copied = gpu.a.zeros::<u32>(1)?;
        let (copy, empty) = (graph.add_copy(&[node], &out, &mut copied)?, graph.add_empty(&[])?);
        let mut exec = graph.instantiate()?;
        let too_late = graph.add_fill(&[], &mut out, 1)?;

        let invalid = |result, word| fails(result, ErrorKind::InvalidInput, &[word]);
        invalid(set_mix(gpu, &mut exec, foreign, &out, &out), "another graph");
        invalid(set_mix(gpu, &mut exec, copy, &out, &out), "Copy node");
        invalid(exec.set_fill(node, &mut out, 1), "Kernel node");
        invalid(exec.set_enabled(empty, false), "Empty node");
        invalid(exec.set_copy(copy, &input.slice(..0), &mut out.slice_mut(..0)), "set_enabled");
        invalid(exec.set_copy(copy, &gpu.ctx.alloc_pinned(1)?, &mut out), "pinned");
        exec.set_fill(too_late, &mut out, 1).unwrap_err();
        // SAFETY: it is refused.
        let result =
            unsafe { exec.set_kernel(node, &gpu.library.kernel("mix")?, threads(1), (&mut out,)) };
        fails(result, ErrorKind::ArgumentMismatch, &["takes 4 arguments"]);
        replay(&mut exec, &gpu.a)?;
        assert_eq!(gpu.a.download(&copied)?, [2]);
        Ok(())
    });
}

#[test]
fn a_new_capture_replaces_all_the_work_and_releases_the_old() {
    test_harness::isolated(|| {
        let gpu = &Gpu::open(0)?;
        let out = gpu.a.zeros::<u32>(1)?;
        let (graph, node) = capture_mix(gpu, &out, &gpu.a.upload(&[1u32; 256])?)?;
        let mut exec = graph.instantiate()?;
        drop(graph);
        for value in [2u32, 3] {
            gpu.stall(&gpu.b)?;
            replay(&mut exec, &gpu.b)?;
            exec.update(&capture_mix(gpu, &out, &gpu.a.upload(&[value])?)?.0)?;
        }
        replay(&mut exec, &gpu.a)?;
        // The first graph's names still serve.
        set_mix(gpu, &mut exec, node, &out, &out)?;
        replay(&mut exec, &gpu.a)?;
        assert_eq!(gpu.a.download(&out)?, [18 * 4]);
        gpu.ctx.synchronize()?;
        gpu.ctx.synchronize()?;
        assert_eq!(pool_used(gpu)?, 8);
        Ok(())
    });
}

#[test]
fn a_refused_update_gives_the_reason_and_the_node() {
    anywhere(|gpu| {
        let mut out = gpu.a.upload(&[1u32])?;
        let mut exec = gpu
            .a
            .capture(|| gpu.a.fill(&mut out, 2).and(gpu.bump(&gpu.a, &out, 1)))?
            .instantiate()?;
        let shorter = gpu.a.capture(|| gpu.bump(&gpu.a, &out, 9))?;
        let error =
            fails(exec.update(&shorter), ErrorKind::UpdateRefused, &["nodes or edges differ"]);
        assert_eq!(error.node(), None);

        let (other_kind, culprit) = gpu.a.capture_with(&CaptureOptions::new(), || {
            let first = gpu.bump(&gpu.a, &out, 9).and(gpu.a.last_captured_node());
            gpu.bump(&gpu.a, &out, 9).and(first)
        })?;
        let words = ["another kind", "node 0", "\"bump\""];
        let error = fails(exec.update(&other_kind), ErrorKind::UpdateRefused, &words);
        assert_eq!(error.node(), Some(culprit));
        replay(&mut exec, &gpu.a)?;
        assert_eq!(gpu.a.download(&out)?, [3]);
        Ok(())
    });
}

#[test]
fn scratch_that_an_update_replaces_in_one_node_stays_for_the_others() {
    anywhere(|gpu| {
        let mut out = gpu.a.zeros::<u32>(1)?;
        let (graph, fill) = gpu.a.capture_with(&CaptureOptions::new(), || {
            let mut scratch = gpu.a.upload(&[6u32])?;
            let fill = gpu.a.fill(&mut scratch, 1).and(gpu.a.last_captured_node());
            gpu.mix(&gpu.a, &mut out, &scratch, 0).and(fill)
        })?;
        let mut exec = graph.instantiate()?;
        drop(graph);
        exec.set_fill(fill, &mut out, 1)?;
        gpu.ctx.synchronize()?;
        replay(&mut exec, &gpu.b)?;
        assert_eq!(gpu.a.download(&out)?, [9]);
        Ok(())
    });
}

#[test]
fn a_fill_that_is_off_keeps_the_order_around_it_and_stays_off_through_changes() {
    anywhere(|gpu| {
        let (word, seen) = (gpu.a.zeros::<u32>(1)?, gpu.a.zeros::<u32>(1)?);
        let (device, pinned) = (gpu.a.alloc::<u32>(1000)?, gpu.ctx.alloc_pinned::<u32>(1000)?);
        for filled in [device.as_view(), pinned.as_view()] {
            let capture = |value| {
                gpu.a.capture(|| {
                    gpu.run(&gpu.a, "spin", (2_000u32,))?;
                    gpu.bump(&gpu.a, &word, 1)?;
                    gpu.a.fill(&mut filled.shared_mut(), value)?;
                    gpu.a.copy(&word, &mut seen.shared_mut())
                })
            };
            let last_filled = |exec: &mut GraphExec| {
                gpu.a.zero(&mut filled.shared_mut())?;
                replay(exec, &gpu.a)?;
                assert_eq!(gpu.a.download(&seen)?, gpu.a.download(&word)?);
                Result::<_>::Ok(gpu.a.download(&filled)?[999])
            };
            let graph = capture(1)?;
            let (mut exec, fill) = (graph.instantiate()?, graph.nodes()?[2]);
            for value in 1..=3 {
                exec.set_enabled(fill, false)?;
                match value {
                    2 => exec.update(&capture(value)?)?,
                    3 => exec.set_fill(fill, &mut filled.shared_mut(), value)?,
                    _ => {}
                }
                assert_eq!([last_filled(&mut exec)?, last_filled(&mut exec)?], [0, 0]);
                exec.set_enabled(fill, true)?;
                assert_eq!(last_filled(&mut exec)?, value);
            }
        }
        Ok(())
    });
}

#[test]
fn one_of_two_fills_alike_is_switched_off_before_an_update_and_not_after() {
    anywhere(|gpu| {
        let words = gpu.a.zeros::<u32>(2)?;
        let build = |value| {
            let graph = gpu.ctx.create_graph()?;
            words.chunks(1).try_for_each(|word| {
                graph.add_fill(&[], &mut word.shared_mut(), value).map(drop)
            })?;
            Result::<_>::Ok(graph)
        };
        let graph = build(1)?;
        let (mut exec, first) = (graph.instantiate()?, graph.nodes()?[0]);
        exec.set_enabled(first, false)?;
        exec.update(&build(2)?)?;
        replay(&mut exec, &gpu.a)?;
        assert_eq!(gpu.a.download(&words)?, [0, 2]);
        exec.set_enabled(first, true)?;
        exec.update(&build(3)?)?;
        fails(exec.set_enabled(first, false), ErrorKind::Unsupported, &["before the update"]);
        replay(&mut exec, &gpu.a)?;
        assert_eq!(gpu.a.download(&words)?, [3, 3]);
        Ok(())
    });
}

//! Waits and signals: on streams, in graphs and in steps.

use super::*;

/// The graphics API's side of frames that `change` must add 1 to, between the timeline's two values.
fn check_frames(
    memory: &Memory,
    semaphore: &Semaphore,
    mut change: impl FnMut(u64, u64) -> Result<()>,
) -> Outcome {
    for frame in 1..=5 {
        let (written, changed) = (2 * frame, 2 * frame + 1);
        change(written, changed)?;
        // Work that did not wait has time to show it.
        std::thread::sleep(std::time::Duration::from_millis(5));
        memory.write(0, &(10 * frame as u32).to_le_bytes());
        semaphore.signal(written);
        semaphore.wait(changed);
        assert_eq!(words(memory), [10 * frame as u32 + 1]);
    }
    Ok(())
}

/// Gives `test` one shared word and a timeline, as each side sees them.
fn with_a_word(
    test: impl FnOnce(&Gpu, (&Memory, &Semaphore), DeviceSlice<u32>, TimelineSemaphore) -> Outcome,
) {
    emulated(|gpu| {
        let (memory, semaphore) = (Memory::new(0, 4), Semaphore::timeline(0));
        let word = import(&gpu.ctx, &memory)?.map_buffer(&gpu.a, 0, 1)?;
        test(gpu, (&memory, &semaphore), word, timeline(&gpu.ctx, &semaphore)?)
    });
}

#[test]
fn uses_on_any_stream_lie_between_the_wait_and_the_signal() {
    with_a_word(|gpu, (memory, semaphore), word, timeline| {
        let third = gpu.ctx.create_stream()?;
        check_frames(memory, semaphore, |written, changed| {
            gpu.a.wait_semaphore(timeline.at(written), &word)?;
            gpu.stall(&gpu.b).and(gpu.bump(&gpu.b, &word, 1))?;
            third.signal_semaphore(timeline.at(changed), &word)
        })
    });
}

#[test]
fn reads_lie_between_them_too() {
    with_a_word(|gpu, (memory, semaphore), word, timeline| {
        let (mut copy, held) = (gpu.b.zeros::<u32>(1)?, hold(gpu.b.as_raw()));
        gpu.a.wait_semaphore(timeline.at(1), &word)?;
        gpu.b.copy(&word, &mut copy)?;
        gpu.a.signal_semaphore(timeline.at(2), &word)?;
        memory.write(0, &[7]);
        semaphore.signal(1);
        std::thread::sleep(std::time::Duration::from_millis(20));
        assert_eq!(semaphore.value(), 1);
        drop(held);
        semaphore.wait(2);
        memory.write(0, &[9]);
        assert_eq!(gpu.b.download(&copy)?, [7]);
        Ok(())
    });
}

#[test]
fn a_wait_does_not_hold_back_those_who_need_earlier_work_of_its_stream() {
    with_a_word(|gpu, (_, semaphore), word, timeline| {
        let other = gpu.a.zeros::<u32>(1)?;
        gpu.bump(&gpu.a, &other, 3)?;
        gpu.a.wait_semaphore(timeline.at(1), &word)?;
        let found = gpu.b.download(&other);
        semaphore.signal(1);
        assert_eq!(found?, [3]);
        Ok(())
    });
}

#[test]
fn a_replay_keeps_its_semaphore_and_takes_new_values() {
    with_a_word(|gpu, (memory, semaphore), word, first| {
        let mut nodes = Vec::new();
        let graph = gpu.a.capture(|| {
            gpu.b.wait_for_stream(&gpu.a)?;
            gpu.a.wait_semaphore(first.at(0), &word)?;
            nodes.push(gpu.a.last_captured_node()?);
            gpu.stall(&gpu.b).and(gpu.bump(&gpu.b, &word, 1))?;
            gpu.a.signal_semaphore(first.at(0), &word)?;
            gpu.a.last_captured_node().map(|node| nodes.push(node))
        })?;
        assert_eq!(
            [graph.node_kind(nodes[0])?, graph.node_kind(nodes[1])?],
            [NodeKind::SemaphoreWait, NodeKind::SemaphoreSignal]
        );
        let (mut exec, kernel) = (graph.instantiate()?, graph.nodes()?[1]);
        fails(exec.set_semaphore(kernel, first.at(1)), ErrorKind::InvalidInput, &["a Kernel node"]);
        drop((graph, word, first));
        check_frames(memory, semaphore, |written, changed| {
            let again = timeline(&gpu.ctx, semaphore)?;
            exec.set_semaphore(nodes[0], again.at(written))?;
            exec.set_semaphore(nodes[1], again.at(changed))?;
            drop(again);
            replay(&mut exec, &gpu.b)
        })
    });
}

#[test]
fn a_node_that_is_given_a_new_value_still_orders_its_buffers() {
    with_a_word(|gpu, (memory, semaphore), word, timeline| {
        let graph = gpu.a.capture(|| gpu.a.wait_semaphore(timeline.at(0), &word))?;
        let (mut exec, node) = (graph.instantiate()?, graph.nodes()?[0]);
        check_frames(memory, semaphore, |written, changed| {
            exec.set_semaphore(node, timeline.at(written)).and(replay(&mut exec, &gpu.a))?;
            gpu.bump(&gpu.b, &word, 1).and(gpu.b.signal_semaphore(timeline.at(changed), ()))
        })
    });
}

#[test]
fn a_step_has_graphs_between_its_semaphores() {
    with_a_word(|gpu, (memory, semaphore), word, timeline| {
        let (mut cache, other) = (GraphCache::new(), gpu.a.zeros::<u32>(1)?);
        check_frames(memory, semaphore, |written, changed| {
            step(&mut cache, &gpu.a, || {
                gpu.a.wait_semaphore(timeline.at(written), &word)?;
                (0..20).try_for_each(|_| gpu.bump(&gpu.a, &other, 1))?;
                gpu.bump(&gpu.a, &word, 1)?;
                gpu.b.signal_semaphore(timeline.at(changed), &word)
            })
        })?;
        assert!(cache.stats().replayed > 0, "{:?}", cache.stats());
        Ok(())
    });
}

#[test]
fn a_binary_semaphore_is_reset_by_each_wait_and_outlasts_its_work() {
    emulated(|gpu| {
        let (theirs, count) =
            ([Semaphore::binary(0), Semaphore::binary(0)], gpu.a.zeros::<u32>(1)?);
        // SAFETY: each signal has one wait.
        let import = |one: &Semaphore| unsafe {
            gpu.ctx.import_binary_semaphore(handle(&gpu.ctx, one.export())?)
        };
        for round in 1..=3 {
            let (ready, done, held) =
                (import(&theirs[0])?, import(&theirs[1])?, hold(gpu.a.as_raw()));
            theirs[0].signal(1);
            gpu.a.wait_semaphore(&ready, ()).and(gpu.bump(&gpu.a, &count, 1))?;
            gpu.a.signal_semaphore(&done, ())?;
            drop((ready, done));
            assert!(is_live("semaphore"));
            drop(held);
            theirs[1].wait(1);
            assert_eq!((theirs[0].value(), gpu.a.download(&count)?), (0, vec![round]));
            gpu.a.synchronize()?;
            assert!(!is_live("semaphore"));
        }
        check_drops_in_capture(gpu, || import(&theirs[0]))
    });
}

#[test]
fn a_loop_over_frames_releases_what_it_has_dropped() {
    with_a_word(|gpu, (memory, semaphore), _, timeline| {
        let mut counts = Vec::new();
        check_frames(memory, semaphore, |written, changed| {
            let word = import(&gpu.ctx, memory)?.map_buffer::<u32>(&gpu.a, 0, 1)?;
            gpu.a.wait_semaphore(timeline.at(written), &word).and(gpu.bump(&gpu.a, &word, 1))?;
            counts.push(live_objects().iter().filter(|one| one.starts_with("external")).count());
            gpu.a.signal_semaphore(timeline.at(changed), &word)
        })?;
        // The marker after a frame's signal may still be on its way.
        assert!(counts.iter().all(|&count| count <= 3), "{counts:?}");
        Ok(())
    });
}

#[test]
fn no_release_waits_for_a_signal_that_has_yet_to_come() {
    with_a_word(|gpu, (_, semaphore), mut word, timeline| {
        let held = hold(gpu.b.as_raw());
        gpu.b.zero(&mut word)?;
        let idle = import(&gpu.ctx, &Memory::new(0, 4))?.map_array::<u32>(
            0,
            &[1],
            &ImageOptions::new(),
        )?;
        gpu.a.wait_semaphore(timeline.at(1), ())?;
        drop((word, idle, held));
        gpu.b.synchronize()?;
        gpu.b.alloc::<u8>(1)?;
        assert!(is_live("external memory"));
        semaphore.signal(1);
        gpu.a.synchronize()?;
        assert!(!is_live("external memory"));
        Ok(())
    });
}

#[test]
fn the_emulator_reports_a_replay_that_repeats_its_signal() {
    with_a_word(|gpu, (_, semaphore), word, timeline| {
        let graph = gpu.a.capture(|| gpu.a.signal_semaphore(timeline.at(3), &word))?;
        run_once(&graph, &gpu.a).and(gpu.a.synchronize())?;
        fails(
            run_once(&graph, &gpu.a).and(gpu.a.synchronize()),
            ErrorKind::Driver,
            &["3 does not raise"],
        );
        let kinds =
            Vec::from_iter(cudrive_emulator::take_reports().iter().map(|report| report.kind()));
        assert_eq!(
            (kinds, semaphore.value()),
            (vec![cudrive_emulator::ReportKind::InvalidSignal], 3)
        );
        Ok(())
    });
}

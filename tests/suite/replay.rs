//! A graph owns what it touches, and its replays are ordered like any other work.

use std::sync::Arc;

use crate::support::*;

#[test]
fn a_replay_leaves_alone_the_buffer_that_came_after_a_dropped_one() {
    anywhere(|gpu| {
        let captured = gpu.a.zeros::<u32>(64)?;
        let graph = gpu.a.capture(|| gpu.bump(&gpu.a, &captured, 7))?;
        drop(captured);
        let newer = gpu.a.zeros::<u32>(64)?;
        replay(&mut graph.instantiate()?, &gpu.a)?;
        assert_eq!(gpu.a.download(&newer)?, [0; 64]);
        Ok(())
    });
}

#[test]
fn a_graph_keeps_its_library_pinned_memory_and_the_stream_of_its_scratch_may_go() {
    anywhere(|gpu| {
        let (mut out, stream) = (gpu.a.zeros::<u32>(1)?, gpu.ctx.create_stream()?);
        let (kernel, pinned) =
            (gpu.ctx.load_library(IMAGES)?.kernel("add_one")?, gpu.ctx.alloc_pinned_from(&[4u32])?);
        let graph = stream.capture(|| {
            let mut scratch = stream.duplicate(&pinned)?;
            // SAFETY: the kernel updates one word.
            unsafe { stream.launch(&kernel, threads(1), (&mut scratch, 1u32))? };
            stream.copy(&scratch, &mut out)
        })?;
        let mut exec = graph.instantiate()?;
        drop((kernel, pinned, stream, graph));
        replay(&mut exec, &gpu.b)?;
        drop(exec);
        assert_eq!(gpu.a.download(&out)?, [5]);
        Ok(())
    });
}

#[test]
fn what_is_dropped_behind_a_replay_goes_after_it_without_blocking() {
    anywhere(|gpu| {
        let (witness, out) = (Arc::new(()), gpu.a.zeros::<u32>(1)?);
        let (plain, pinned) = (gpu.a.alloc_plain::<u32>(1)?, gpu.ctx.alloc_pinned_from(&[4u32])?);
        let graph = gpu.a.capture(|| {
            gpu.a.keep_alive(witness.clone())?;
            gpu.a.copy(&pinned, &mut plain.shared_mut())?;
            gpu.a.copy(&plain, &mut out.shared_mut())
        })?;
        graph.keep_alive(witness.clone());
        let (mut exec, gate) = (graph.instantiate()?, gpu.gate(&gpu.b)?);
        replay(&mut exec, &gpu.b)?;
        drop((plain, pinned, graph, exec));
        gpu.a.alloc::<u8>(1)?;
        assert_eq!(Arc::strong_count(&witness), 3);
        drop(gate);
        // Allocations alone release it, though the host never waits for that stream.
        while Arc::strong_count(&witness) > 1 {
            gpu.a.alloc::<u8>(1)?;
        }
        assert_eq!(gpu.a.download(&out)?, [4]);
        Ok(())
    });
}

#[test]
fn each_replay_is_ordered_with_work_on_other_streams() {
    anywhere(|gpu| {
        let (mut input, mut out, third) =
            (gpu.a.zeros::<u32>(1)?, gpu.a.zeros::<u32>(1)?, gpu.ctx.create_stream()?);
        let graph =
            gpu.a.capture(|| gpu.stall(&gpu.a).and(gpu.mix(&gpu.a, &mut out, &input, 0)))?;
        let mut exec = graph.instantiate()?;
        for (value, stream) in [(1, &gpu.a), (2, &third), (3, &gpu.a)] {
            gpu.stall(&gpu.b)?;
            gpu.b.fill(&mut input, value)?;
            replay(&mut exec, stream)?;
        }
        gpu.b.zero(&mut input)?;
        assert_eq!(gpu.b.download(&out)?, [18]);
        Ok(())
    });
}

#[test]
fn long_run_of_replays_with_temporaries_stays_right_and_flat() {
    anywhere(|gpu| {
        let mut total = gpu.a.zeros::<u32>(1)?;
        let mut capture = || {
            gpu.a.capture(|| {
                let addend = gpu.a.upload(&[1u32])?;
                gpu.bump(&gpu.a, &addend, 1)?;
                gpu.mix(&gpu.a, &mut total, &addend, 0)
            })
        };
        drop(capture()?.instantiate()?);
        let mut exec = capture()?.instantiate()?;
        gpu.ctx.synchronize()?;
        let before = gpu.ctx.pool_stats()?;
        (0..10_000).try_for_each(|_| replay(&mut exec, &gpu.a))?;
        assert_eq!(
            gpu.a.download(&total)?,
            [(0..10_000).fold(0u32, |sum, _| sum.wrapping_mul(3).wrapping_add(2))]
        );
        assert_eq!(gpu.ctx.pool_stats()?, before);
        drop((exec, total));
        gpu.ctx.synchronize()?;
        assert_eq!(gpu.ctx.pool_stats()?.used, 0);
        Ok(())
    });
}

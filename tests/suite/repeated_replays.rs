//! An executable that is replayed again and again stops ordering each buffer, until something conflicts with it.

use crate::support::*;

/// An executable on `gpu.b` that adds 1 to the even words of `out`, and copies `input` to word 1. Both buffers
/// are from `gpu.a`. Its last replay is behind a slow kernel on `stream`.
fn settled(
    gpu: &Gpu,
    out: &impl AsView<u32>,
    input: &impl AsView<u32>,
    stream: &Stream,
) -> Result<GraphExec> {
    let (out, b) = (out.as_view(), &gpu.b);
    let work = || {
        out.chunks(1).step_by(2).try_for_each(|word| gpu.bump(b, &word, 1))?;
        b.copy(input, &mut out.slice(1..2).shared_mut())
    };
    let mut exec = b.capture(work)?.instantiate()?;
    (0..4).try_for_each(|_| replay(&mut exec, b))?;
    b.synchronize().and(gpu.stall(stream))?;
    replay(&mut exec, stream).map(|()| exec)
}

fn on_either_stream(
    test: impl Fn(&Gpu, &mut DeviceSlice<u32>, &mut DeviceSlice<u32>, GraphExec) -> Outcome,
) {
    anywhere(|gpu| {
        for stream in [&gpu.b, &gpu.ctx.create_stream()?] {
            let (mut out, mut input) = (gpu.a.zeros::<u32>(4)?, gpu.a.upload(&[7u32])?);
            let exec = settled(gpu, &out, &input, stream)?;
            test(gpu, &mut out, &mut input, exec)?;
        }
        Ok(())
    });
}

#[test]
fn later_uses_follow_the_latest_replay_and_the_next_replay_follows_them() {
    on_either_stream(|gpu, out, input, mut exec| {
        gpu.a.fill(input, 8)?;
        assert_eq!(gpu.a.download(out)?, [5, 7, 5, 0]);
        gpu.stall(&gpu.a)?;
        gpu.a.fill(input, 9).and(gpu.a.fill(out, 10))?;
        replay(&mut exec, &gpu.b)?;
        assert_eq!(gpu.a.download(out)?, [11, 9, 11, 10]);
        Ok(())
    });
}

#[test]
fn a_dropped_executable_is_still_waited_for() {
    on_either_stream(|gpu, out, _, exec| {
        drop(exec);
        assert_eq!(gpu.a.download(out)?, [5, 7, 5, 0]);
        Ok(())
    });
}

#[test]
fn a_changed_node_is_ordered_by_its_new_bytes_and_its_old_ones() {
    anywhere(|gpu| {
        let (slab, input) = (gpu.a.zeros::<u32>(4)?, gpu.a.upload(&[7u32, 8])?);
        let word = |index| slab.slice(index..=index);
        let graph = gpu.b.capture(|| {
            gpu.bump(&gpu.b, &word(0), 1)
                .and(gpu.b.copy(&input.slice(..1), &mut word(1).shared_mut()))
        })?;
        let (mut exec, copy) = (graph.instantiate()?, graph.nodes()?[1]);
        (0..4).try_for_each(|_| replay(&mut exec, &gpu.b))?;
        gpu.stall(&gpu.b).and(replay(&mut exec, &gpu.b))?;
        exec.set_copy(copy, &input.slice(1..), &mut word(3).shared_mut())?;
        gpu.bump(&gpu.a, &word(1), 1)?;
        gpu.stall(&gpu.a).and(gpu.bump(&gpu.a, &input.slice(1..), 1))?;
        replay(&mut exec, &gpu.b)?;
        assert_eq!(gpu.a.download(&slab)?, [6, 8, 0, 9]);
        Ok(())
    });
}

#[test]
fn a_guard_waits_for_the_latest_replay_and_refuses_the_next() {
    anywhere(|gpu| {
        let (out, input) = (gpu.ctx.alloc_pinned::<u32>(4)?, gpu.a.upload(&[7u32])?);
        let mut exec = settled(gpu, &out, &input, &gpu.b)?;
        let beside = out.read_range(3..)?;
        replay(&mut exec, &gpu.b)?;
        let guard = out.read()?;
        assert_eq!((&*guard, beside[0]), (&[6, 7, 6, 0][..], 0));
        fails(replay(&mut exec, &gpu.b), ErrorKind::Busy, &["guard"]);
        Ok(())
    });
}

#[test]
fn a_use_that_a_stream_repeats_follows_a_replay_on_another_stream() {
    anywhere(|gpu| {
        let (slab, out) = (gpu.a.zeros::<u32>(2)?, gpu.b.zeros::<u32>(1)?);
        gpu.b.fill(&mut slab.slice(..1).shared_mut(), 1)?;
        let mut only_reads = gpu
            .b
            .capture(|| {
                gpu.b.with_ptrs(slab.slice(..1), |word| {
                    gpu.run(&gpu.b, "mix", (out.as_ptr(), word, 0u32, 1u32))
                })?
            })?
            .instantiate()?;
        gpu.ctx.synchronize().and(replay(&mut only_reads, &gpu.b))?;
        // One epoch of `b` has the same write before and after the next two replays.
        gpu.b.fill(&mut slab.slice(..1).shared_mut(), 2)?;
        replay(&mut only_reads, &gpu.b)?;
        gpu.stall(&gpu.a).and(replay(&mut only_reads, &gpu.a))?;
        gpu.b.fill(&mut slab.slice(..1).shared_mut(), 100)?;
        gpu.ctx.synchronize()?;
        assert_eq!(gpu.a.download(&out)?, [(3 + 2) * 3 + 2]);
        Ok(())
    });
}

#[test]
fn two_graphs_that_share_weights_never_wait_for_each_other() {
    anywhere(|gpu| {
        let weights = (0..50).map(|_| gpu.a.upload(&[1u32])).collect::<Result<Vec<_>>>()?;
        let outs = [gpu.a.zeros::<u32>(1)?, gpu.b.zeros::<u32>(1)?];
        let capture = |out: &DeviceSlice<u32>| {
            gpu.a
                .capture(|| {
                    weights.iter().try_for_each(|weight| gpu.a.copy(weight, &mut out.shared_mut()))
                })?
                .instantiate()
        };
        let (mut first, mut second) = (capture(&outs[0])?, capture(&outs[1])?);
        gpu.ctx.synchronize()?;
        let gate = gpu.gate(&gpu.a)?;
        (0..10).try_for_each(|_| replay(&mut first, &gpu.a).and(replay(&mut second, &gpu.b)))?;
        assert_eq!(gpu.b.download(&outs[1])?, [1]);
        gpu.b.fill(&mut weights[49].shared_mut(), 2)?;
        gate.open();
        assert_eq!(gpu.a.download(&outs[0])?, [1]);
        replay(&mut first, &gpu.a)?;
        assert_eq!(gpu.a.download(&outs[0])?, [2]);
        Ok(())
    });
}

#[test]
fn the_next_replay_follows_the_work_of_an_export_that_was_dropped() {
    anywhere(|gpu| {
        let (mut input, mut out) = (gpu.b.zeros::<u32>(1)?, gpu.a.zeros::<u32>(1)?);
        let mut exec = gpu.a.capture(|| gpu.a.copy(&input, &mut out))?.instantiate()?;
        let exported = gpu.b.export_mut(&mut input)?;
        (0..4).try_for_each(|_| replay(&mut exec, &gpu.a))?;
        gpu.a.synchronize().and(gpu.stall(&gpu.b))?;
        gpu.run(&gpu.b, "store", (exported.as_span().ptr(), 7u32))?;
        drop(exported);
        replay(&mut exec, &gpu.a)?;
        assert_eq!(gpu.a.download(&out)?, [7]);
        Ok(())
    });
}

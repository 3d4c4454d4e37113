//! Automatic ordering makes no work wait that events placed by hand would let run.
//!
//! Each test puts a gate in front of the work that must not be waited for. A needless wait then fails the test.

use crate::support::*;

const LAYERS: usize = 80;

/// Adds 1 to one sequence's page in each layer of a `[layer][sequence]` cache.
fn append(gpu: &Gpu, stream: &Stream, cache: &DeviceSlice<u32>, sequence: usize) -> Result<()> {
    let mut pages = cache.chunks(1).skip(sequence).step_by(cache.len() / LAYERS);
    pages.try_for_each(|page| gpu.bump(stream, &page, 1))
}

#[test]
fn streams_on_their_own_pages_of_a_cache_do_not_wait_for_one_another() {
    anywhere(|gpu| {
        let (streams, cache) = (create_streams(gpu, 4)?, gpu.a.zeros::<u32>(4 * LAYERS)?);
        gpu.a.synchronize()?;
        let gate = gpu.gate(&streams[0])?;
        for _ in 0..3 {
            (0..4).try_for_each(|index| append(gpu, &streams[index], &cache, index))?;
        }
        streams[1..].iter().try_for_each(Stream::synchronize)?;
        gate.open();
        assert_eq!(gpu.a.download(&cache)?, [3; 4 * LAYERS]);
        Ok(())
    });
}

#[test]
fn a_page_that_one_stream_has_had_for_many_rounds_is_still_ordered_with_others() {
    anywhere(|gpu| {
        let (cache, mut seen) = (gpu.a.zeros::<u32>(2 * LAYERS)?, gpu.b.zeros::<u32>(1)?);
        for _ in 0..3 {
            append(gpu, &gpu.a, &cache, 0).and(append(gpu, &gpu.b, &cache, 1))?;
            gpu.ctx.synchronize()?;
        }
        let page = cache.slice(40..41);
        gpu.stall(&gpu.a).and(gpu.bump(&gpu.a, &page, 1))?;
        gpu.stall(&gpu.b).and(gpu.b.copy(&page, &mut seen))?;
        gpu.bump(&gpu.a, &page, 1)?;
        assert_eq!((gpu.b.download(&seen)?, gpu.b.download(&page)?), (vec![4], vec![5]));
        Ok(())
    });
}

#[test]
fn graphs_on_their_own_pages_of_a_cache_do_not_wait_for_one_another() {
    anywhere(|gpu| {
        let (streams, cache) = (create_streams(gpu, 4)?, gpu.a.zeros::<u32>(8 * LAYERS)?);
        let capture = |index| gpu.a.capture(|| append(gpu, &gpu.a, &cache, index))?.instantiate();
        let mut execs = (0..8).map(capture).collect::<Result<Vec<_>>>()?;
        gpu.a.synchronize()?;
        let gate = gpu.gate(&streams[0])?;
        for _ in 0..5 {
            execs
                .iter_mut()
                .zip(streams.iter().cycle())
                .try_for_each(|(exec, stream)| replay(exec, stream))?;
        }
        streams[1..].iter().try_for_each(Stream::synchronize)?;
        assert_eq!(gpu.b.download(&cache.slice(1..4))?, [5; 3]);
        gate.open();
        assert_eq!(gpu.a.download(&cache)?, [5; 8 * LAYERS]);
        Ok(())
    });
}

/// Declares a write of every second word, which enqueues nothing.
fn declare_even_words(stream: &Stream, buffer: &DeviceSlice<u32>) -> Result<()> {
    buffer.chunks(1).step_by(2).try_for_each(|word| stream.with_ptrs(word.shared_mut(), drop))
}

#[test]
fn a_hundred_thousand_ranges_are_kept_apart() {
    anywhere(|gpu| {
        for is_shared_before in [false, true] {
            let buffer = gpu.a.zeros::<u32>(200_000)?;
            if is_shared_before {
                gpu.bump(&gpu.b, &buffer.slice(..1), 0)?;
            }
            gpu.b.wait_for_stream(&gpu.a)?;
            let gate = gpu.gate(&gpu.a)?;
            declare_even_words(&gpu.a, &buffer)?;
            for odd in buffer.chunks(1).skip(1).step_by(2_000) {
                gpu.bump(&gpu.b, &odd, 1)?;
            }
            gpu.b.synchronize()?;
            gpu.bump(&gpu.b, &buffer.slice(100_000..=100_000), 1)?;
            assert!(!gpu.b.is_done()?);
            drop(gate);
        }
        Ok(())
    });
}

#[test]
fn beyond_the_bound_no_wait_is_lost() {
    anywhere(|gpu| {
        let buffer = gpu.a.zeros::<u32>(1_200_000)?;
        gpu.stall(&gpu.a)?;
        gpu.bump(&gpu.a, &buffer.slice(1..2), 1)?;
        declare_even_words(&gpu.a, &buffer)?;
        gpu.bump(&gpu.b, &buffer.slice(1..2), 1)?;
        gpu.stall(&gpu.b)?;
        gpu.bump(&gpu.b, &buffer.slice(3..4), 1)?;
        declare_even_words(&gpu.b, &buffer)?;
        assert_eq!(gpu.a.download(&buffer.slice(..4))?, [0, 2, 0, 1]);
        Ok(())
    });
}

#[test]
fn a_guard_waits_only_for_its_own_bytes() {
    anywhere(|gpu| {
        let mut words = gpu.ctx.alloc_pinned::<u32>(3)?;
        gpu.a.zero(&mut words)?;
        gpu.a.wait_value(&words.slice(1..2), Until::Equal(1))?;
        gpu.a.fill(&mut words.slice_mut(..1), 5)?;
        gpu.a.fill(&mut words.slice_mut(2..), 6)?;
        words.write_range(1..2)?[0] = 1;
        assert_eq!(*words.read()?, [5, 1, 6]);
        Ok(())
    });
}

/// Round `index` uploads into a slot, mixes it into that slot's output, and perhaps downloads that.
struct Pipeline<'a> {
    gpu: &'a Gpu,
    source: PinnedSlice<u32>,
    results: PinnedSlice<u32>,
    inputs: [DeviceView<'a, u32>; 2],
    outputs: [DeviceView<'a, u32>; 2],
    down: Stream,
}

impl Pipeline<'_> {
    fn upload(&self, index: usize) -> Result<()> {
        self.gpu.a.copy(&self.source.slice(index..=index), &mut self.inputs[index % 2].shared_mut())
    }

    fn compute(&self, index: usize) -> Result<()> {
        let mut output = self.outputs[index % 2].shared_mut();
        self.gpu.b.zero(&mut output)?;
        self.gpu.mix(&self.gpu.b, &mut output, &self.inputs[index % 2], 1)
    }

    fn download(&self, index: usize) -> Result<()> {
        self.down
            .copy(&self.outputs[index % 2], &mut self.results.slice(index..=index).shared_mut())
    }

    fn round(&self, index: usize) -> Result<()> {
        self.upload(index).and(self.compute(index)).and(self.download(index))
    }
}

const ROUNDS: usize = 40;

/// Gives `check` pipelines of every form, each of which has run `ROUNDS` rounds of `step`.
fn steady_pipelines(
    gpu: &Gpu,
    step: impl Fn(&Pipeline<'_>, usize) -> Result<()>,
    check: impl Fn(&Pipeline<'_>) -> Outcome,
) -> Outcome {
    for (has_third_stream, is_one_buffer) in
        [(false, false), (false, true), (true, false), (true, true)]
    {
        let gpu = &Gpu::within(gpu.ctx.clone())?;
        let buffers = [(); 4].map(|()| gpu.a.zeros::<u32>(2).unwrap());
        let slots = |first: usize| match is_one_buffer {
            true => [buffers[first].slice(..1), buffers[first].slice(1..)],
            false => [buffers[first].slice(..1), buffers[first + 1].slice(..1)],
        };
        let pipeline = Pipeline {
            gpu,
            source: gpu.ctx.alloc_pinned_from(&Vec::from_iter(0..2 * ROUNDS as u32))?,
            results: gpu.ctx.alloc_pinned(2 * ROUNDS)?,
            inputs: slots(0),
            outputs: slots(2),
            down: if has_third_stream { gpu.ctx.create_stream()? } else { gpu.b.clone() },
        };
        (0..ROUNDS).try_for_each(|index| step(&pipeline, index))?;
        check(&pipeline)?;
        assert_eq!(*pipeline.results.read_range(..ROUNDS - 1)?, Vec::from_iter(1..ROUNDS as u32));
    }
    Ok(())
}

#[test]
fn a_steady_upload_does_not_wait_for_the_other_slots_kernel() {
    anywhere(|gpu| {
        steady_pipelines(
            gpu,
            |pipeline, index| pipeline.round(index),
            |pipeline| {
                let gate = pipeline.gpu.gate(&pipeline.gpu.b)?;
                pipeline.round(ROUNDS).and(pipeline.upload(ROUNDS + 1))?;
                pipeline.gpu.a.synchronize()?;
                drop(gate);
                Ok(())
            },
        )
    });
}

#[test]
fn a_steady_kernel_does_not_wait_for_the_other_slots_copies() {
    anywhere(|gpu| {
        // The upload runs a round ahead, and the download a round behind.
        let step = |pipeline: &Pipeline<'_>, index| {
            (if index == 0 { 0 } else { index + 1 }..=index + 1)
                .try_for_each(|next| pipeline.upload(next))?;
            pipeline.compute(index)?;
            index.checked_sub(1).map_or(Ok(()), |last| pipeline.download(last))
        };
        steady_pipelines(gpu, step, |pipeline| {
            let Pipeline { gpu, down, .. } = pipeline;
            let mut gates = vec![gpu.gate(&gpu.a)?];
            if *down != gpu.b {
                gates.push(gpu.gate(down)?);
            }
            pipeline.download(ROUNDS - 1).and(pipeline.upload(ROUNDS + 1))?;
            pipeline.compute(ROUNDS).and(gpu.b.synchronize())?;
            gates.iter().for_each(Gate::open);
            Ok(())
        })
    });
}

#[test]
fn a_pipeline_of_graphs_keeps_its_overlap_at_every_round() {
    anywhere(|gpu| {
        let [slots, outs] = [(); 2].map(|()| [(); 2].map(|()| gpu.a.zeros::<u32>(1).unwrap()));
        let capture = |slot: usize| {
            gpu.b
                .capture(|| gpu.mix(&gpu.b, &mut outs[slot].shared_mut(), &slots[slot], 0))?
                .instantiate()
        };
        // Freeing a gate waits for the device, which would hide a missing event.
        let (mut execs, mut gates) = ([capture(0)?, capture(1)?], Vec::new());
        for index in 0..ROUNDS {
            let gate = (index > 4).then(|| gpu.gate(&gpu.b)).transpose()?;
            replay(&mut execs[index % 2], &gpu.b)?;
            gpu.a.fill(&mut slots[(index + 1) % 2].shared_mut(), 1)?;
            if let Some(gate) = gate {
                gpu.a.synchronize()?;
                gate.open();
                gates.push(gate);
            }
        }
        Ok(gpu.ctx.synchronize()?)
    });
}

#[test]
fn a_fresh_buffer_each_round_holds_up_neither_stream() {
    anywhere(|gpu| {
        let mut total = gpu.b.zeros::<u32>(1)?;
        let mut round = |input: DeviceSlice<u32>| {
            let next = gpu.a.upload(&[1u32])?;
            gpu.mix(&gpu.b, &mut total, &input, 0).map(|()| next)
        };
        let mut input = gpu.a.upload(&[1u32])?;
        let gate = gpu.gate(&gpu.b)?;
        for _ in 0..ROUNDS {
            input = round(input)?;
        }
        gpu.a.synchronize()?;
        gate.open();

        input = round(input)?;
        let second_gate = gpu.gate(&gpu.a)?;
        drop(round(input)?);
        let expected = (0..ROUNDS + 2).fold(0u32, |sum, _| sum.wrapping_mul(3).wrapping_add(1));
        assert_eq!(gpu.b.download(&total)?, [expected]);
        second_gate.open();
        drop(total);
        gpu.ctx.synchronize().and(gpu.ctx.trim_pool(0))?;
        assert_eq!(gpu.ctx.pool_stats()?.reserved, 0);
        Ok(())
    });
}

#[test]
fn a_steady_guard_does_not_wait_for_the_other_slots_copy() {
    anywhere(|gpu| {
        let (mut ring, all) = (gpu.ctx.alloc_pinned::<u32>(2)?, gpu.a.alloc::<u32>(ROUNDS)?);
        let mut gate = None;
        for (index, part) in all.chunks(1).enumerate() {
            ring.write_range(index % 2..=index % 2)?[0] = index as u32;
            if index == ROUNDS - 2 {
                gate = Some(gpu.gate(&gpu.a)?);
            }
            gpu.a.copy(&ring.slice(index % 2..=index % 2), &mut part.shared_mut())?;
        }
        drop(gate);
        assert_eq!(gpu.a.download(&all)?, Vec::from_iter(0..ROUNDS as u32));
        Ok(())
    });
}

#[test]
fn a_wait_inside_a_capture_adds_only_the_edge_that_it_needs() {
    anywhere(|gpu| {
        let [x, y] = [(); 2].map(|()| gpu.a.alloc::<u32>(1).unwrap());
        let mut nodes = Vec::new();
        let graph = gpu.a.capture(|| {
            gpu.b.wait_for_stream(&gpu.a)?;
            for (stream, buffer) in [(&gpu.a, &x), (&gpu.a, &y), (&gpu.b, &x)] {
                gpu.bump(stream, buffer, 1)?;
                nodes.push(stream.last_captured_node()?);
            }
            Result::<()>::Ok(())
        })?;
        let edges = graph.edges()?;
        assert!(edges.len() == 2 && edges.contains(&(nodes[0], nodes[2])), "{edges:?}");
        Ok(())
    });
}

#[test]
fn only_work_that_is_waited_for_gets_an_event_and_only_while_it_is() {
    emulated(|gpu| {
        let (weights, mut slot, mut state) =
            (gpu.a.upload(&[1u32])?, gpu.a.zeros::<u32>(1)?, gpu.b.zeros::<u32>(1)?);
        let mut round = |is_fed: bool| {
            if is_fed {
                gpu.a.fill(&mut slot, 1)?;
            }
            gpu.mix(&gpu.b, &mut state, &slot, 0)?;
            (0..10).try_for_each(|_| gpu.mix(&gpu.b, &mut state, &weights, 0))
        };
        for (is_fed, events_a_round) in [(true, 2), (false, 0)] {
            (0..30).try_for_each(|_| round(is_fed))?;
            let records = calls_to("cuEventRecord", || (0..20).try_for_each(|_| round(is_fed)))?;
            assert_eq!(records, 20 * events_a_round);
        }
        Ok(())
    });
}

#[test]
fn a_pipeline_with_rounds_of_hundreds_of_launches_gets_its_overlap_too() {
    test_harness::isolated(|| {
        for device_keeps_up in [false, true] {
            let gpu = &Gpu::open(0)?;
            let (slots, _current) =
                ([(); 2].map(|()| gpu.a.zeros::<u32>(1).unwrap()), gpu.ctx.enter()?);
            let launch = |index: usize| {
                // cudrive learns nothing from this call, but its own polls then find the work finished.
                if device_keeps_up && index < 10 {
                    raw!(cuCtxSynchronize());
                }
                gpu.b.zero(&mut slots[index % 2].shared_mut())
            };
            let compute = |index: usize| (0..300).try_for_each(|_| launch(index));
            let upload = |index: usize| gpu.a.fill(&mut slots[index % 2].shared_mut(), 1);
            (0..10).try_for_each(|index| upload(index).and(compute(index)))?;
            let gate = gpu.gate(&gpu.b)?;
            upload(10).and(compute(10)).and(upload(11)).and(gpu.a.synchronize())?;
            drop(gate);
        }
        Ok(())
    });
}

#[test]
fn a_free_that_waits_for_another_stream_still_makes_room_without_blocking() {
    anywhere(|gpu| {
        const BYTES: usize = 32 << 20;
        let (pool, mut result) =
            (gpu.ctx.create_pool(&PoolOptions::new().limit(BYTES))?, gpu.b.zeros::<u32>(1)?);
        let first = gpu.a.alloc_in::<u32>(&pool, BYTES / 4)?;
        gpu.a.fill(&mut first.slice(..1).shared_mut(), 7)?;
        let gate = gpu.gate(&gpu.b)?;
        gpu.mix(&gpu.b, &mut result, &first, 0)?;
        drop(first);
        assert_eq!(pool.stats()?.used, 0);
        let second = gpu.a.alloc_in::<u32>(&pool, BYTES / 4)?;
        gpu.a.fill(&mut second.slice(..1).shared_mut(), 9)?;
        gate.open();
        assert_eq!(gpu.b.download(&result)?, [7]);
        Ok(())
    });
}

#[test]
fn a_host_that_runs_ahead_of_a_pipeline_holds_bounded_memory() {
    anywhere(|gpu| {
        let pool = gpu.ctx.create_pool(&PoolOptions::new())?;
        let gate = gpu.gate(&gpu.b)?;
        for _ in 0..12 {
            let input = gpu.a.alloc_in::<u8>(&pool, 200 << 20)?;
            gpu.b.with_ptrs(&input, drop)?;
        }
        assert!(pool.stats()?.reserved < 1500 << 20, "{:?}", pool.stats()?);
        drop(gate);
        Ok(())
    });
}

#[test]
fn a_kernel_does_not_wait_for_a_replay_behind_its_fresh_input() {
    anywhere(|gpu| {
        let (slab, mut total) = (gpu.a.zeros::<u32>(2)?, gpu.b.zeros::<u32>(1)?);
        let mut unrelated =
            gpu.a.capture(|| gpu.bump(&gpu.a, &slab.slice(..1), 1))?.instantiate()?;
        (0..4).try_for_each(|_| replay(&mut unrelated, &gpu.a))?;
        for round in 0..5 {
            let input = gpu.a.upload(&[1u32])?;
            let _gate = (round == 4).then(|| gpu.gate(&gpu.a)).transpose()?;
            replay(&mut unrelated, &gpu.a).and(gpu.mix(&gpu.b, &mut total, &input, 0))?;
            gpu.b.synchronize()?;
        }
        Ok(())
    });
}

#[test]
fn a_pipeline_that_the_device_keeps_up_with_keeps_its_events() {
    emulated(|gpu| {
        let (slots, _current) =
            ([(); 2].map(|()| gpu.a.zeros::<u32>(1).unwrap()), gpu.ctx.enter()?);
        let round = |index: usize| {
            gpu.a.fill(&mut slots[index % 2].shared_mut(), 1)?;
            // cudrive learns nothing from this wait.
            raw!(cuCtxSynchronize());
            (0..100).try_for_each(|_| gpu.b.zero(&mut slots[index % 2].shared_mut()))
        };
        (0..10).try_for_each(round)?;
        assert!(calls_to("cuEventRecord", || (0..100).try_for_each(round))? >= 100 * 100);
        Ok(())
    });
}

#[test]
fn a_guard_does_not_wait_for_a_later_replay_that_waits_for_the_host() {
    anywhere(|gpu| {
        let [mut flag, mut result] = [(); 2].map(|()| gpu.ctx.alloc_pinned::<u32>(1).unwrap());
        let graph = gpu.a.capture(|| gpu.a.wait_value(&flag, Until::Equal(7)))?;
        gpu.a.fill(&mut result, 7).and(run_once(&graph, &gpu.a))?;
        flag.write()?[0] = result.read()?[0];
        Ok(gpu.a.synchronize()?)
    });
}

#[test]
fn a_write_follows_a_read_that_spans_many_other_reads() {
    anywhere(|gpu| {
        let (table, third) = (gpu.a.zeros::<u32>(100)?, gpu.ctx.create_stream()?);
        table.chunks(1).step_by(2).try_for_each(|row| third.with_ptrs(row, drop))?;
        gpu.stall(&gpu.b)?;
        let copy = gpu.b.duplicate(&table)?;
        gpu.a.fill(&mut table.slice(51..52).shared_mut(), 1)?;
        assert_eq!(gpu.b.download(&copy)?, [0; 100]);
        Ok(())
    });
}

//! A graph holds little more memory than its code takes when run directly, and graphs can share theirs.

use crate::context_settings::isolated;
use crate::support::*;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const PAGE: usize = 2 * MIB;

type Alloc<'a> = &'a dyn Fn(usize) -> Result<DeviceSlice<u8>>;
type Program = fn(Alloc<'_>) -> Result<Vec<DeviceSlice<u8>>>;

fn transformer(alloc: Alloc<'_>) -> Result<Vec<DeviceSlice<u8>>> {
    let (mut kept, mut hidden) = (Vec::new(), alloc(MIB)?);
    for _ in 0..32 {
        let (normed, queries) = (alloc(MIB)?, alloc(MIB)?);
        kept.extend([alloc(256 * KIB)?, alloc(256 * KIB)?]);
        drop(normed);
        let (scores, weights) = (alloc(8 * MIB)?, alloc(8 * MIB)?);
        drop((queries, scores));
        let attended = alloc(MIB)?;
        drop(weights);
        let (gate, up) = (alloc(3584 * KIB)?, alloc(3584 * KIB)?);
        hidden = alloc(MIB)?;
        drop((attended, gate, up));
    }
    kept.push(hidden);
    Ok(kept)
}

fn drop_much_and_keep_little(alloc: Alloc<'_>) -> Result<Vec<DeviceSlice<u8>>> {
    (0..16).map(|_| alloc(8 * MIB).map(drop).and_then(|()| alloc(4))).collect()
}

fn chain(alloc: Alloc<'_>, sizes: impl Iterator<Item = usize>) -> Result<Vec<DeviceSlice<u8>>> {
    sizes.map(alloc).try_fold(Vec::new(), |_last, next| next.map(|next| vec![next]))
}

fn random(alloc: Alloc<'_>) -> Result<Vec<DeviceSlice<u8>>> {
    let (mut dice, mut live) = (fastrand::Rng::with_seed(3), Vec::new());
    for _ in 0..1000 {
        let most = 1 << dice.usize(8..24);
        live.push(alloc(dice.usize(1..most))?);
        while live.len() > dice.usize(10..30) {
            live.swap_remove(dice.usize(..live.len()));
        }
    }
    Ok(live)
}

#[test]
fn a_capture_holds_little_more_than_the_direct_peak() {
    let programs: [(&str, f64, Program); 7] = [
        ("a transformer", 1.25, transformer),
        ("small survivors", 1.0, drop_much_and_keep_little),
        ("equal", 1.0, |alloc| chain(alloc, (0..20).map(|_| 16 * MIB))),
        ("growing", 1.7, |alloc| chain(alloc, (1..=32).map(|step| step * MIB))),
        ("growing slowly", 1.7, |alloc| chain(alloc, (1..=300).map(|step| step * 10_000))),
        ("shrinking", 1.7, |alloc| chain(alloc, (1..=32).rev().map(|step| step * MIB))),
        ("random", 1.7, random),
    ];
    isolated(|gpu| {
        for ((name, factor, program), is_own_pool) in
            programs.into_iter().flat_map(|one| [(one, true), (one, false)])
        {
            let pool = if is_own_pool {
                gpu.ctx.pool().unwrap()
            } else {
                gpu.ctx.create_pool(&PoolOptions::new())?
            };
            let alloc = |bytes| gpu.a.alloc_in(&pool, bytes);
            gpu.ctx.reset_peak_memory();
            program(&alloc)?;
            let direct = gpu.ctx.memory_usage()?.peak;
            let (graph, outputs) =
                gpu.a.capture_with(&CaptureOptions::new(), || program(&alloc))?;
            let held = pool.stats()?.used;
            assert!(
                held >= direct && held as f64 <= factor * direct as f64 + 1.5 * PAGE as f64,
                "{name}: {held} for {direct}"
            );
            assert_eq!(
                (
                    graph.scratch_bytes(),
                    graph.instantiate()?.scratch_bytes(),
                    gpu.ctx.memory_usage()?.graphs
                ),
                (held, held, held)
            );
            drop((graph, outputs));
            gpu.ctx.synchronize()?;
            assert_eq!((pool.stats()?.used, gpu.ctx.memory_usage()?.graphs), (0, 0), "{name}");
        }
        Ok(())
    });
}

#[test]
fn a_tiny_graph_stays_tiny() {
    isolated(|gpu| {
        for (bytes, most) in [(4, 8), (100 * KIB, 200 * KIB)] {
            let graph = gpu
                .a
                .capture(|| chain(&|bytes| gpu.a.zeros(bytes), (0..50).map(|_| bytes)).map(drop))?;
            assert_eq!(graph.scratch_bytes(), most);
        }
        Ok(())
    });
}

#[test]
fn a_pool_with_a_limit_and_a_device_with_no_virtual_memory_reuse_whole_blocks() {
    for config in [Config::new(), Config::new().virtual_memory(false)] {
        emulated_as(config.clone(), |gpu| {
            let options = match gpu.ctx.create_scratch() {
                Ok(_) => PoolOptions::new().limit(40 * MIB),
                refused => {
                    (
                        fails(refused, ErrorKind::Unsupported, &["virtual memory"]),
                        PoolOptions::new(),
                    )
                        .1
                }
            };
            let pool = gpu.ctx.create_pool(&options)?;
            let graph = gpu.a.capture(|| {
                chain(&|bytes| gpu.a.alloc_in(&pool, bytes), (0..50).map(|_| 16 * MIB)).map(drop)
            })?;
            assert_eq!((graph.scratch_bytes(), pool.stats()?.used), (32 * MIB, 32 * MIB));
            Ok(())
        });
    }
}

/// The output is `3 * input + input + 1` in its first word. It passes through temporaries that grow with `batch`.
fn decoder(
    gpu: &Gpu,
    stream: &Stream,
    input: &DeviceSlice<u32>,
    batch: usize,
) -> Result<DeviceSlice<u32>> {
    let pass_on = |from: &DeviceSlice<u32>, len: usize| {
        let mut next = stream.alloc::<u32>(len)?;
        stream.copy(&from.slice(..1), &mut next.slice_mut(len - 1..))?;
        stream.copy(&next.slice(len - 1..), &mut next.slice(..1).shared_mut()).map(|()| next)
    };
    let mut hidden = pass_on(input, batch * 4096)?;
    for _ in 0..4 {
        let wide = pass_on(&pass_on(&hidden, batch * 12_288)?, batch * 32_768)?;
        hidden = pass_on(&wide, batch * 4096)?;
    }
    let mut output = pass_on(&hidden, batch * 8000)?;
    gpu.mix(stream, &mut output.slice_mut(..1), input, 1).map(|()| output)
}

#[test]
fn graphs_of_35_batch_sizes_hold_little_more_than_the_largest_and_their_outputs() {
    isolated(|gpu| {
        let input = gpu.a.upload(&[5u32])?;
        gpu.ctx.reset_peak_memory();
        decoder(gpu, &gpu.a, &input, 256)?;
        let direct = gpu.ctx.memory_usage()?.peak;
        let rising = Vec::from_iter([1, 2, 4].into_iter().chain((1..=32).map(|step| 8 * step)));
        let (falling, mut shuffled) = (rising.iter().rev().copied().collect(), rising.clone());
        fastrand::Rng::with_seed(1).shuffle(&mut shuffled);
        for batches in [rising, falling, shuffled] {
            let options = CaptureOptions::new().scratch(&gpu.ctx.create_scratch()?);
            let capture = |&batch: &usize| {
                gpu.a.capture_with(&options, || decoder(gpu, &gpu.a, &input, batch))
            };
            let graphs = batches.iter().map(capture).collect::<Result<Vec<_>>>()?;
            let outputs: usize = graphs.iter().map(|(_, output)| output.byte_len()).sum();
            let held = gpu.ctx.pool_stats()?.used;
            assert!(
                (held - outputs) as f64 <= 1.3 * direct as f64,
                "{held} with {outputs} of outputs, for {direct}"
            );

            let streams = [&gpu.a, &gpu.b, &gpu.ctx.create_stream()?];
            for (((graph, _), stream), value) in graphs.iter().zip(streams.iter().cycle()).zip(0..)
            {
                stream.fill(&mut input.shared_mut(), value).and(run_once(graph, stream))?;
            }
            for ((_, output), value) in graphs.iter().zip(0..) {
                assert_eq!(gpu.b.download(&output.slice(..1))?, [4 * value + 1]);
            }
            drop(graphs);
            gpu.ctx.synchronize()?;
            assert_eq!(gpu.ctx.memory_usage()?.graphs, 0);
        }
        Ok(())
    });
}

/// Fills a temporary with `value`, waits a while, and copies some of it to an output of `len` words.
fn slow_copy(gpu: &Gpu, stream: &Stream, value: u32, len: usize) -> Result<DeviceSlice<u32>> {
    let mut temporary = stream.alloc::<u32>(MIB)?;
    stream.fill(&mut temporary, value).and(gpu.stall(stream))?;
    stream.duplicate(&temporary.slice(..len))
}

#[test]
fn replays_that_share_a_pool_take_turns_and_leave_one_anothers_outputs_alone() {
    anywhere(|gpu| {
        let options = CaptureOptions::new().scratch(&gpu.ctx.create_scratch()?);
        // Each keeps other allocations than the one before, so nothing foretells which survive.
        let capture = |value: u32| {
            gpu.a.capture_with(&options, || {
                (0..value).try_for_each(|_| gpu.a.zeros::<u8>(8 * MIB).map(drop))?;
                slow_copy(gpu, &gpu.a, value, 20_000)
            })
        };
        let graphs = (1..=3).map(capture).collect::<Result<Vec<_>>>()?;
        let mut execs =
            graphs.iter().map(|(graph, _)| graph.instantiate()).collect::<Result<Vec<_>>>()?;
        let streams = create_streams(gpu, 3)?;
        for _ in 0..3 {
            execs.iter_mut().zip(&streams).try_for_each(|(exec, stream)| replay(exec, stream))?;
        }
        for ((_, output), value) in graphs.iter().zip(1..) {
            assert_eq!(gpu.b.download(output)?, [value; 20_000]);
        }
        Ok(())
    });
}

#[test]
fn a_capture_inside_another_of_the_same_pool_shares_nothing_with_it() {
    anywhere(|gpu| {
        let options = CaptureOptions::new().scratch(&gpu.ctx.create_scratch()?);
        let (mut inner, graph) = (None, gpu.ctx.create_graph()?);
        let (outer, output) = gpu.a.capture_with(&options, || {
            let mut temporary = gpu.a.alloc::<u32>(MIB)?;
            gpu.a.fill(&mut temporary, 1)?;
            inner = Some(gpu.b.capture_with(&options, || slow_copy(gpu, &gpu.b, 2, 1))?);
            gpu.stall(&gpu.a).and(gpu.a.duplicate(&temporary.slice(..1)))
        })?;
        let (inner, inner_output) = inner.unwrap();
        graph.add_child(&[], &outer).and(graph.add_child(&[], &inner))?;
        run_once(&graph, &gpu.a)?;
        assert_eq!([gpu.a.download(&output)?, gpu.a.download(&inner_output)?], [[1], [2]]);
        Ok(())
    });
}

#[test]
fn parallelize_keeps_two_captures_of_one_pool_in_order() {
    anywhere(|gpu| {
        let options = CaptureOptions::new().scratch(&gpu.ctx.create_scratch()?);
        let (graph, first) = gpu.a.capture_with(&options, || slow_copy(gpu, &gpu.a, 1, 1))?;
        let last = *graph.nodes()?.last().unwrap();
        let (_, second) =
            gpu.a.capture_into(&options, &graph, &[last], || slow_copy(gpu, &gpu.a, 2, 1))?;
        // SAFETY: the kernels touch no memory.
        unsafe { graph.parallelize() }?;
        run_once(&graph, &gpu.a)?;
        assert_eq!([gpu.a.download(&first)?, gpu.a.download(&second)?], [[1], [2]]);
        Ok(())
    });
}

#[test]
fn a_buffer_in_shared_pages_is_refused_outside_its_capture_until_that_ends() {
    anywhere(|gpu| {
        let options = CaptureOptions::new().scratch(&gpu.ctx.create_scratch()?);
        let mut escaped = None;
        let failed = gpu.a.capture_with(&options, || {
            let buffer = escaped.insert(gpu.a.alloc::<u32>(MIB)?);
            let refused = on_another_thread(|| gpu.b.zero(buffer));
            Err::<(), _>(fails(refused, ErrorKind::Busy, &["ScratchPool"]))
        });
        let mut buffer = failed.err().and(escaped).unwrap();
        gpu.b.fill(&mut buffer, 3)?;
        run_once(&gpu.a.capture_with(&options, || slow_copy(gpu, &gpu.a, 1, 1))?.0, &gpu.a)?;
        assert_eq!(gpu.a.download(&buffer.slice(..2))?, [3, 3]);
        Ok(())
    });
}

#[test]
fn an_output_outlives_its_graph_with_only_its_own_pages_and_can_be_given_away() {
    isolated(|gpu| {
        let (graph, output) = gpu.a.capture_with(&CaptureOptions::new(), || {
            let _large = gpu.a.alloc::<u8>(20 * MIB)?;
            slow_copy(gpu, &gpu.a, 7, MIB / 2)
        })?;
        let output = gives_back(output.into_raw(), ErrorKind::Busy, &["graph"]);
        run_once(&graph, &gpu.b)?;
        drop(graph);
        gpu.ctx.synchronize()?;
        assert_eq!(gpu.ctx.pool_stats()?.used, PAGE);
        // SAFETY: the memory was just given away.
        let moved = unsafe { DeviceSlice::from_raw(&gpu.a, output.into_raw()?) }?;
        assert!(gpu.b.download(&moved)?.iter().all(|&word| word == 7));
        moved.free_sync().and(gpu.ctx.synchronize())?;
        assert_eq!(gpu.ctx.pool_stats()?.used, 0);
        Ok(())
    });
}

#[test]
fn a_buffer_in_an_arena_is_a_buffer_like_any_other() {
    anywhere(|gpu| {
        let make = || {
            let work = || gpu.a.alloc::<u8>(MIB + 1).and_then(|_before| gpu.a.alloc::<u32>(MIB));
            gpu.a.capture_with(&CaptureOptions::new(), work).map(|(_, buffer)| buffer)
        };
        check_is_a_buffer(gpu, make, |buffer| buffer.slice(..64))
    });
}

#[test]
fn peer_access_covers_scratch_from_before_and_after_it_was_granted() {
    emulated(|near| {
        let (far, pool) = (Gpu::open(1)?, near.ctx.create_pool(&PoolOptions::new())?);
        for pool in [pool, near.ctx.pool().unwrap()] {
            let output = || {
                near.a.capture_with(&CaptureOptions::new(), || near.a.alloc_in::<u32>(&pool, MIB))
            };
            let before = output()?.1;
            fails(far.bump(&far.a, &before.slice(..1), 1), ErrorKind::WrongContext, &[]);
            pool.grant_access(&far.ctx)?;
            [before, output()?.1]
                .iter()
                .try_for_each(|buffer| far.use_new(&far.a, &buffer.slice(..1)))?;
        }
        let foreign = CaptureOptions::new().scratch(&far.ctx.create_scratch()?);
        fails(near.a.begin_capture(&foreign), ErrorKind::WrongContext, &["scratch pool"]);
        Ok(far.ctx.synchronize().and(near.ctx.synchronize())?)
    });
}

#[test]
fn a_request_that_ran_out_of_memory_leaves_the_shared_pages_to_the_next() {
    emulated_as(Config::new().memory(100 * MIB), |gpu| {
        let scratch = gpu.ctx.create_scratch()?;
        let options = CaptureOptions::new().scratch(&scratch);
        let _first = gpu.a.capture_with(&options, || gpu.a.alloc::<u8>(60 * MIB).map(drop))?;
        let _live = gpu.a.alloc_plain::<u8>(30 * MIB)?;
        let _second = gpu.a.capture_with(&options, || {
            fails(gpu.a.alloc::<u8>(80 * MIB), ErrorKind::OutOfMemory, &[]);
            gpu.a.alloc::<u8>(64 * MIB).map(drop)
        })?;
        assert_eq!(scratch.byte_len(), 64 * MIB);
        Ok(())
    });
}

#[test]
fn captures_that_overlap_in_a_chain_reuse_the_pages_of_those_that_have_ended() {
    anywhere(|gpu| {
        let scratch = gpu.ctx.create_scratch()?;
        let (options, mut graphs) = (CaptureOptions::new().scratch(&scratch), Vec::new());
        let mut open = gpu.a.begin_capture(&options)?;
        for stream in [&gpu.b, &gpu.a].into_iter().cycle().take(10) {
            let next = stream.begin_capture(&options)?;
            stream.alloc::<u8>(4 * MIB)?;
            graphs.push(std::mem::replace(&mut open, next).finish()?);
        }
        assert_eq!(scratch.byte_len(), 8 * MIB);
        Ok(())
    });
}

#[test]
fn a_capture_of_other_code_pays_for_one_wrong_guess_at_its_outputs() {
    isolated(|gpu| {
        let options = CaptureOptions::new().scratch(&gpu.ctx.create_scratch()?);
        let keep_all = || (0..8).map(|_| gpu.a.alloc::<u8>(4)).collect::<Result<Vec<_>>>();
        let _first = gpu.a.capture_with(&options, keep_all)?;
        let drop_all = || (0..8).try_for_each(|_| gpu.a.alloc::<u8>(32 * MIB).map(drop));
        assert_eq!(gpu.a.capture_with(&options, drop_all)?.0.scratch_bytes(), 32 * MIB);
        Ok(())
    });
}

#[test]
fn a_capture_that_uses_one_output_of_a_graph_leaves_the_others_usable() {
    anywhere(|gpu| {
        let outputs = || Ok::<_, Error>([gpu.a.alloc::<u32>(MIB)?, gpu.a.alloc::<u32>(MIB)?]);
        let (_graph, [mut used, mut sibling]) =
            gpu.a.capture_with(&CaptureOptions::new(), outputs)?;
        gpu.a.capture(|| {
            gpu.a.zero(&mut used.slice_mut(..1))?;
            fails(gpu.b.zero(&mut used.slice_mut(1..)), ErrorKind::RefusedInCapture, &[]);
            gpu.b.fill(&mut sibling, 7)
        })?;
        assert_eq!(gpu.b.download(&sibling.slice(..1))?, [7]);
        Ok(())
    });
}

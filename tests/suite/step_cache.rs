//! Which chunks of a step get graphs, what a replay costs, and how the cache stays within its limit.

use crate::block_cache::cached;
use crate::steps::count_up;
use crate::support::*;

/// Launches one of three kernels for each letter of `script`.
fn play(gpu: &Gpu, script: &[u8]) -> Result<()> {
    script.iter().try_for_each(|letter| match letter {
        0 => gpu.run(&gpu.a, "bump", (Arg::null(), 0u32, 0u32)),
        1 => gpu.run(&gpu.a, "mix", (Arg::null(), Arg::null(), 0u32, 0u32)),
        _ => gpu.run(&gpu.a, "narrow", ()),
    })
}

fn script(seed: u64, len: usize) -> Vec<u8> {
    let mut dice = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| dice.u8(..3)).collect()
}

/// What the cache does in one step.
fn stats_of(gpu: &Gpu, cache: &mut GraphCache, script: &[u8]) -> Result<GraphCacheStats> {
    cache.reset_stats();
    step(cache, &gpu.a, || play(gpu, script))?;
    Ok(cache.stats())
}

#[test]
fn a_steady_step_makes_one_call_for_each_chunk_and_one_for_each_change() {
    cached(|gpu| {
        let (weights, mut cache) = (gpu.a.upload(&[1u32; 8])?, GraphCache::new());
        let mut run = |position: u32| {
            step(&mut cache, &gpu.a, || {
                let mut x = gpu.a.upload(&[position; 8])?;
                for layer in 0..100 {
                    let (strides, mut next) = (gpu.a.upload(&[layer; 8])?, gpu.a.zeros::<u32>(8)?);
                    gpu.mix(&gpu.a, &mut next, &x, if layer % 10 == 0 { position } else { 0 })?;
                    gpu.mix(&gpu.a, &mut next, &weights, 0)
                        .and(gpu.mix(&gpu.a, &mut next, &strides, 0))?;
                    x = gpu.a.duplicate(&next)?;
                }
                Ok(())
            })
        };
        (0..4).try_for_each(&mut run)?;
        let mut calls = driver_calls(|| Ok(run(4)?))?;
        calls.retain(|(name, _)| !name.starts_with("cuCtx") && !name.starts_with("cuThread"));
        let graphs = cache.stats().graphs as u64;
        assert_eq!(calls, [("cuGraphExecKernelNodeSetParams_v2", 11), ("cuGraphLaunch", graphs)]);
        assert!((601 / 128..=601 / 20 + 1).contains(&graphs), "{graphs}");
        Ok(())
    });
}

#[test]
fn a_step_that_feeds_on_its_output_and_grows_needs_no_new_addresses() {
    cached(|gpu| {
        let (mut x, mut cache) = (gpu.a.zeros::<u32>(1)?, GraphCache::new());
        let mut run = |cache: &mut GraphCache, len: usize| {
            let output = step(cache, &gpu.a, || {
                let grown = gpu.a.alloc::<u32>(len)?;
                gpu.bump(&gpu.a, &grown.slice(..1), 1)?;
                (0..30).try_fold(gpu.a.duplicate(&x)?, |last, _| gpu.a.duplicate(&last))
            });
            output.map(|output| x = output)
        };
        (1025..1045).try_for_each(|len| run(&mut cache, len))?;
        cache.reset_stats();
        let more = || (1045..1065).try_for_each(|len| run(&mut cache, len));
        assert_eq!(calls_to("cuMemAllocFromPoolAsync", more)?, 0);
        assert_eq!((cache.stats().replayed, cache.stats().patched), (20 * 32, 0));
        Ok(())
    });
}

#[test]
fn an_added_or_changed_operation_spoils_little_more_than_its_own_chunk() {
    anywhere(|gpu| {
        for base in [script(1, 1200), script(2, 7).repeat(170), script(3, 45).repeat(27)] {
            let (mut cache, mut spoiled) = (GraphCache::new(), 0);
            (0..2).try_for_each(|_| stats_of(gpu, &mut cache, &base).map(drop))?;
            for place in (100..1100).step_by(100) {
                let mut changed = base.clone();
                changed.splice(place..place + place / 100 % 2, [(base[place] + 1) % 3]);
                spoiled += stats_of(gpu, &mut cache, &changed)?.misses.new;
            }

            assert!(spoiled <= 15, "10 changes spoiled {spoiled} chunks");
        }
        Ok(())
    });
}

#[test]
fn short_steps_and_steps_that_never_repeat_make_no_graph() {
    anywhere(|gpu| {
        let mut cache = GraphCache::new();
        for seed in 0..10 {
            assert_eq!(stats_of(gpu, &mut cache, &[0, 1, 2])?.misses.short, 1);
            let stats = stats_of(gpu, &mut cache, &script(seed, 19))?;
            assert_eq!((stats.misses.new, stats.direct, stats.graphs), (1, 19, 0));
        }
        Ok(())
    });
}

#[test]
fn a_full_cache_keeps_what_is_in_use_and_evicts_the_rest() {
    anywhere(|gpu| {
        let limit = 4 * 16 * (9 << 10);
        let mut cache = GraphCache::with_options(&GraphCacheOptions::new().limit(limit));
        let mut cycle = |seeds: std::ops::Range<u64>| {
            let all = seeds.map(|seed| stats_of(gpu, &mut cache, &script(seed, 16)));
            let all = all.collect::<Result<Vec<_>>>()?;
            assert!(all.iter().all(|stats| stats.bytes <= limit));
            let sum = |count: fn(&GraphCacheStats) -> u64| all.iter().map(count).sum::<u64>();
            Result::<_>::Ok([
                sum(|it| it.replayed) / 16,
                sum(|it| it.misses.no_room),
                sum(|it| it.evicted),
            ])
        };
        assert_eq!(cycle(0..6)?, [0, 0, 0]);
        (0..3).try_for_each(|_| cycle(0..6).map(|counts| assert_eq!(counts, [4, 2, 0])))?;
        let evicted = (0..3).map(|_| cycle(10..13).map(|counts| counts[2])).sum::<Result<u64>>()?;
        assert_eq!(evicted, 3);
        assert_eq!(cycle(10..13)?, [3, 0, 0]);
        cache.clear();
        assert_eq!((cache.stats().graphs, cache.stats().bytes), (0, 0));
        Ok(())
    });
}

#[test]
fn a_cache_with_no_room_only_costs_time() {
    anywhere(|gpu| {
        let (word, options) = (gpu.a.zeros::<u32>(1)?, GraphCacheOptions::new().limit(0));
        let mut cache = GraphCache::with_options(&options);
        (0..3).try_for_each(|_| step(&mut cache, &gpu.a, || count_up(gpu, &word, 10)))?;
        assert_eq!((cache.stats().misses.no_room, gpu.a.download(&word)?), (2, vec![30]));
        Ok(())
    });
}

#[test]
fn dropping_a_cache_does_not_wait_and_it_keeps_nothing_alive() {
    emulated(|gpu| {
        let (word, mut cache) = (gpu.a.zeros::<u32>(1)?, GraphCache::new());
        let stream = gpu.ctx.create_stream()?;
        let work = || (0..4).try_for_each(|_| gpu.bump(&stream, &word, 1));
        (0..2).try_for_each(|_| step(&mut cache, &stream, work))?;
        let _gate = gpu.gate(&stream)?;
        step(&mut cache, &stream, work)?;
        let calls = driver_calls(|| {
            drop(stream);
            Ok(())
        })?;
        assert!(calls.contains(&("cuStreamDestroy_v2", 1)));
        word.into_raw().map(|span| {
            // SAFETY: the memory was just given away.
            unsafe { DeviceSlice::from_raw(&gpu.a, span) }
        })??;
        drop(cache);
        Ok(())
    });
}

#[test]
fn another_streams_waits_do_not_cost_a_step_its_graphs() {
    anywhere(|gpu| {
        let (word, mut cache) = (gpu.a.zeros::<u32>(1)?, GraphCache::new());
        for round in 1..=6 {
            let early = step(&mut cache, &gpu.a, || {
                let early = gpu.a.duplicate(&word)?;
                count_up(gpu, &word, 19).map(|()| early)
            })?;
            assert_eq!(gpu.b.download(&early)?, [19 * (round - 1)]);
        }
        assert_eq!(cache.stats().replayed, 5 * 20, "{cache:?}");
        Ok(())
    });
}

#[test]
fn a_full_cache_whose_chunks_come_in_no_order_seldom_evicts() {
    anywhere(|gpu| {
        let mut cache =
            GraphCache::with_options(&GraphCacheOptions::new().limit(10 * 16 * (9 << 10)));
        let mut dice = fastrand::Rng::with_seed(1);
        (0..1000).try_for_each(|_| {
            step(&mut cache, &gpu.a, || play(gpu, &script(dice.u64(..40), 16)))
        })?;
        let stats = cache.stats();
        assert!(
            stats.evicted < 50 && stats.misses.new <= 40 && stats.replayed > 200 * 16,
            "{stats:?}"
        );
        Ok(())
    });
}

#[test]
fn a_stream_that_lasts_for_one_step_gets_no_graph() {
    anywhere(|gpu| {
        let mut cache = GraphCache::new();
        for _ in 0..50 {
            let stream = gpu.ctx.create_stream()?;
            step(&mut cache, &stream, || (0..4).try_for_each(|_| gpu.run(&stream, "narrow", ())))?;
            stream.synchronize()?;
        }
        assert_eq!(cache.stats().graphs, 0);
        Ok(())
    });
}

//! Other code's work in a step: between graphs, or captured into them.

use std::sync::Barrier;
use std::time::Duration;

use crate::context_settings::isolated;
use crate::steps::count_up;
use crate::support::*;

pub fn capturing_cache() -> GraphCache {
    GraphCache::with_options(&GraphCacheOptions::new().capture_other_code(true))
}

#[test]
fn declared_work_runs_between_graphs_or_on_request_inside_them() {
    anywhere(|gpu| {
        for (mut cache, replayed, cuts) in [(GraphCache::new(), 12, 3), (capturing_cache(), 15, 0)]
        {
            let (out, one, mut expected) = (gpu.a.zeros::<u32>(1)?, gpu.a.upload(&[1u32])?, 0u32);
            for k in 0..4 {
                cache.reset_stats();
                step(&mut cache, &gpu.a, || {
                    (0..3).try_for_each(|_| {
                        count_up(gpu, &out, 4).and(gpu.foreign_mix(&gpu.a, &out, &one, k))
                    })
                })?;
                (0..3).for_each(|_| expected = (expected + 4) * 3 + 1 + k);
                assert_eq!(gpu.b.download(&out)?, [expected]);
            }
            let stats = cache.stats();
            assert_eq!(
                (stats.replayed, stats.direct, stats.cuts.other_code),
                (replayed, 15 - replayed, cuts)
            );
        }
        Ok(())
    });
}

#[test]
fn keyed_work_is_called_again_only_for_another_key_or_other_buffers() {
    anywhere(|gpu| {
        let (words, sum) = (gpu.a.zeros::<u32>(2)?, gpu.a.zeros::<u32>(1)?);
        let (mut cache, mut expected) = (capturing_cache(), 0u32);
        let (first, again) = (true, false);
        let rounds = [
            (0, 5, first),
            (0, 5, again),
            (0, 5, again),
            (0, 6, first),
            (1, 6, first),
            (0, 5, again),
            (1, 6, again),
        ];
        for (index, value, is_called) in rounds {
            let (word, mut was_called) = (words.slice(index..=index), false);
            gpu.b.zero(&mut words.shared_mut())?;
            step(&mut cache, &gpu.a, || {
                let store = |word: DevicePtr<u32>| {
                    raw!(cuMemsetD32Async(word.as_raw(), value, 1, gpu.a.as_raw()));
                    was_called = true;
                    Result::<_>::Ok(())
                };
                // SAFETY: the memset depends only on the value and the address.
                unsafe { gpu.a.with_ptrs_keyed(value, word.shared_mut(), store) }?;
                gpu.run(&gpu.a, "mix", (sum.shared_mut(), &word, 0u32, 1u32))
            })?;
            expected = expected * 3 + value;
            assert_eq!((gpu.b.download(&sum)?[0], was_called), (expected, is_called));
        }
        Ok(())
    });
}

#[test]
fn keyed_work_is_always_called_unless_one_capture_got_all_of_it() {
    isolated(|gpu| {
        let word = gpu.a.zeros::<u32>(1)?;
        let small = GraphCacheOptions::new().capture_other_code(true).limit(0);
        let cases: [(GraphCache, &dyn Fn() -> Result<()>); 5] = [
            (GraphCache::new(), &|| Ok(())),
            (GraphCache::with_options(&small), &|| Ok(())),
            (capturing_cache(), &|| gpu.bump(&gpu.a, &word, 1)),
            (capturing_cache(), &|| gpu.a.synchronize()),
            (capturing_cache(), &|| word.try_slice(..9).map(drop)),
        ];
        for (mut cache, middle) in cases {
            let mut calls = 0;
            for _ in 0..3 {
                let store = |word: DevicePtr<u32>| {
                    raw!(cuMemsetD32Async(word.as_raw(), 7, 1, gpu.a.as_raw()))
                };
                // SAFETY: the work is the same each time.
                _ = step(&mut cache, &gpu.a, || unsafe {
                    gpu.a.with_ptrs_keyed((), word.shared_mut(), |word| {
                        calls += 1;
                        store(word);
                        middle().map(|()| store(word))
                    })
                });
            }
            assert_eq!((calls, gpu.a.download(&word)?), (3, vec![7]));
        }
        Ok(())
    });
}

#[test]
fn captured_work_may_change_its_cluster_and_spoils_only_its_own_chunk() {
    anywhere(|gpu| {
        let ring =
            gpu.ctx.load_library(include_str!("../../kernels/hopper.ptx"))?.kernel("ring")?;
        let (out, word, mut cache) =
            (gpu.a.zeros::<u32>(16)?, gpu.a.zeros::<u32>(1)?, capturing_cache());
        for (round, (cluster, grid)) in
            [(2, 8), (2, 8), (2, 16), (4, 8), (4, 16), (2, 8), (4, 8)].into_iter().enumerate()
        {
            cache.reset_stats();
            step(&mut cache, &gpu.a, || {
                count_up(gpu, &word, 40)?;
                gpu.a.with_ptrs(out.shared_mut(), |mut out| {
                    let config = LaunchConfig::new(grid, 1).cluster(cluster);
                    launch_as_other_code(&gpu.a, &ring, config, &mut [(&raw mut out).cast()]);
                })?;
                count_up(gpu, &word, 100)
            })?;
            let next = (0..grid).map(|block| block / cluster * cluster + (block + 1) % cluster);
            assert_eq!(gpu.a.download(&out.slice(..grid as usize))?, Vec::from_iter(next));
            assert!(round == 0 || cache.stats().misses.new == u64::from(round == 3), "{cache:?}");
        }
        Ok(())
    });
}

#[test]
fn work_that_cannot_join_a_graph_runs_in_its_place_and_is_seldom_captured_again() {
    emulated(|gpu| {
        let (word, copy, mut cache) =
            (gpu.a.zeros::<u32>(1)?, gpu.a.zeros::<u32>(1)?, capturing_cache());
        let mut run = |round: u32| {
            step(&mut cache, &gpu.a, || {
                count_up(gpu, &word, 4)?;
                gpu.a.with_ptrs((&word, copy.shared_mut()), |(from, to)| {
                    raw!(cuMemcpyDtoDAsync_v2(to.as_raw(), from.as_raw(), 4, gpu.a.as_raw()))
                })?;
                count_up(gpu, &word, 1)
            })?;
            gpu.a.download(&copy).map(|copy| assert_eq!(copy, [5 * round + 4]))
        };
        assert_eq!(calls_to("cuStreamBeginCapture_v2", || (0..4).try_for_each(&mut run))?, 1);
        assert_eq!(calls_to("cuStreamBeginCapture_v2", || (4..30).try_for_each(run))?, 1);
        Ok(())
    });
}

#[test]
fn cudrive_can_be_used_inside_captured_work() {
    isolated(|gpu| {
        let (word, mut cache, mut total) = (gpu.a.zeros::<u32>(1)?, capturing_cache(), 0);
        let uses: [&dyn Fn() -> Result<()>; 7] = [
            &|| gpu.a.download(&word).map(drop),
            &|| gpu.a.synchronize(),
            &|| gpu.a.is_done().map(drop),
            &|| gpu.ctx.synchronize(),
            &|| gpu.a.alloc::<u8>(1).map(drop),
            &|| gpu.a.capture(|| Result::<_>::Ok(())).map(drop).or(Ok(())),
            &|| gpu.a.with_ptrs((), drop),
        ];
        for use_cudrive in uses {
            step(&mut cache, &gpu.a, || {
                count_up(gpu, &word, 4)?;
                gpu.a.with_ptrs(word.shared_mut(), |word| {
                    let store =
                        |value| raw!(cuMemsetD32Async(word.as_raw(), value, 1, gpu.a.as_raw()));
                    store(0);
                    use_cudrive().map(|()| store(total))
                })??;
                count_up(gpu, &word, 4)
            })?;
            total += 4;
            assert_eq!(gpu.a.download(&word)?, [total]);
        }
        Ok(())
    });
}

#[test]
fn a_launch_inside_captured_work_stays_in_its_place_and_its_chunk() {
    anywhere(|gpu| {
        let (out, one, mut cache) =
            (gpu.a.zeros::<u32>(1)?, gpu.a.upload(&[1u32])?, capturing_cache());
        for value in 0..3 {
            step(&mut cache, &gpu.a, || {
                gpu.a.with_ptrs(out.shared_mut(), |word| {
                    raw!(cuMemsetD32Async(word.as_raw(), value, 1, gpu.a.as_raw()));
                    gpu.run(&gpu.a, "mix", (word, &one, 1u32, 1u32))?;
                    gpu.run(&gpu.a, "mix", (word, &one, 2u32, 1u32))
                })??;
                gpu.foreign_mix(&gpu.a, &out, &one, 3)
            })?;
            assert_eq!(gpu.a.download(&out)?, [((value * 3 + 2) * 3 + 3) * 3 + 4]);
        }
        assert_eq!((cache.stats().replayed, cache.stats().cuts), (2 * 4, ChunkCuts::default()));
        Ok(())
    });
}

#[test]
fn other_threads_see_captured_work_out_and_are_not_refused() {
    isolated(|gpu| {
        let (word, mut cache) = (gpu.a.zeros::<u32>(1)?, capturing_cache());
        let others: [&(dyn Fn() -> Result<()> + Sync); 6] = [
            &|| gpu.ctx.synchronize(),
            &|| gpu.a.synchronize(),
            &|| gpu.a.is_done().map(drop),
            &|| gpu.a.zeros::<u8>(1).map(drop),
            &|| gpu.b.download(&word).map(drop),
            &|| gpu.a.capture(|| Result::<_>::Ok(())).map(drop),
        ];
        for (other, value) in others.into_iter().zip(1..) {
            let inside = Barrier::new(2);
            std::thread::scope(|scope| {
                let other = scope.spawn(|| (inside.wait(), other()).1);
                step(&mut cache, &gpu.a, || {
                    count_up(gpu, &word, 4)?;
                    gpu.a.with_ptrs(word.shared_mut(), |word| {
                        inside.wait();
                        std::thread::sleep(Duration::from_millis(20));
                        raw!(cuMemsetD32Async(word.as_raw(), value, 1, gpu.a.as_raw()))
                    })
                })
                .and(other.join().unwrap())
            })?;
            assert_eq!(gpu.a.download(&word)?, [value]);
        }
        Ok(())
    });
}

#[test]
fn work_that_breaks_its_capture_gives_an_error_with_its_place() {
    isolated(|gpu| {
        let (word, mut cache) = (gpu.a.zeros::<u32>(1)?, capturing_cache());
        let work = || {
            count_up(gpu, &word, 4)?;
            gpu.a.with_ptrs((), |()| {
                // SAFETY: the stream is live.
                _ = unsafe { sys::driver().unwrap().cuStreamSynchronize(gpu.a.as_raw()) }
            })
        };
        fails(
            step(&mut cache, &gpu.a, work),
            ErrorKind::CaptureFailed,
            &[file!(), "capture_other_code"],
        );
        step(&mut cache, &gpu.a, work)?;
        assert_eq!(gpu.a.download(&word)?, [8]);
        Ok(())
    });
}

#[test]
fn work_on_an_exported_buffer_stays_in_order_with_other_codes() {
    anywhere(|gpu| {
        let (mut shared, own, mut cache) =
            (gpu.a.zeros::<u32>(1)?, gpu.a.zeros::<u32>(1)?, capturing_cache());
        let (exported, one) = (gpu.a.export_mut(&mut shared)?, gpu.a.upload(&[1u32])?);
        let (_weights, _current) = (gpu.a.export(&one)?, gpu.ctx.enter()?);
        for value in 0..4 {
            let seen = step(&mut cache, &gpu.a, || {
                (0..4).try_for_each(|_| gpu.mix(&gpu.a, &mut own.shared_mut(), &one, 0))?;
                gpu.bump(&gpu.a, &shared, 100).and(gpu.foreign_mix(&gpu.a, &shared, &one, 0))?;
                raw!(cuMemsetD32Async(exported.as_span().ptr().as_raw(), value, 1, gpu.a.as_raw()));
                gpu.a.duplicate(&shared)
            })?;
            assert_eq!(gpu.a.download(&seen)?, [value]);
        }
        assert_eq!(cache.stats().replayed, 3 * 4);
        drop(exported);
        (0..2).try_for_each(|_| step(&mut cache, &gpu.a, || count_up(gpu, &shared, 5)))?;
        assert_eq!(cache.stats().replayed, 3 * 4 + 5);
        Ok(())
    });
}

#[test]
fn two_threads_whose_captured_work_needs_each_others_stream_do_not_deadlock() {
    isolated(|gpu| {
        let (words, both_inside) =
            ([gpu.a.upload(&[1u32])?, gpu.b.upload(&[2u32])?], Barrier::new(2));
        let run = |stream: &Stream, others: &DeviceSlice<u32>| {
            let side = gpu.ctx.create_stream()?;
            step(&mut capturing_cache(), stream, || {
                stream.with_ptrs((), |()| (both_inside.wait(), side.duplicate(others)).1)?
            })
        };
        let [from_b, from_a] = std::thread::scope(|scope| {
            [scope.spawn(|| run(&gpu.a, &words[1])), scope.spawn(|| run(&gpu.b, &words[0]))]
                .map(|thread| thread.join().unwrap())
        });
        assert_eq!([gpu.a.download(&from_a?)?, gpu.a.download(&from_b?)?], [[1], [2]]);
        Ok(())
    });
}

#[test]
fn captured_work_that_misses_is_not_instantiated_each_time() {
    emulated(|gpu| {
        let options = GraphCacheOptions::new().capture_other_code(true).limit(0);
        let (mut cache, out, one) =
            (GraphCache::with_options(&options), gpu.a.zeros::<u32>(1)?, gpu.a.upload(&[1u32])?);
        let work = || {
            step(&mut cache, &gpu.a, || {
                (0..4).try_for_each(|k| gpu.foreign_mix(&gpu.a, &out, &one, k))
            })
        };
        assert_eq!(calls_to("cuGraphInstantiateWithFlags", work)?, 1);
        assert_eq!(gpu.a.download(&out)?, [((3 + 2) * 3 + 3) * 3 + 4]);
        Ok(())
    });
}

#[test]
fn captured_work_can_take_a_workspace_from_the_block_cache() {
    crate::block_cache::cached(|gpu| {
        let (word, mut cache) = (gpu.a.zeros::<u32>(1)?, capturing_cache());
        drop(gpu.a.alloc::<u8>(256)?);
        for value in 0..3 {
            step(&mut cache, &gpu.a, || {
                gpu.a.with_ptrs(word.shared_mut(), |word| {
                    let _workspace = gpu.a.alloc::<u8>(256)?;
                    raw!(cuMemsetD32Async(word.as_raw(), value, 1, gpu.a.as_raw()));
                    Ok(())
                })?
            })?;
        }
        assert_eq!((cache.stats().replayed, gpu.a.download(&word)?), (2, vec![2]));
        Ok(())
    });
}

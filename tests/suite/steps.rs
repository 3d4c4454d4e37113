//! A step means what it would mean launch by launch.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::mpsc;

use crate::support::*;

/// `word += 1`, `count` times.
pub fn count_up(gpu: &Gpu, word: &impl AsView<u32>, count: u32) -> Result<()> {
    (0..count).try_for_each(|_| gpu.bump(&gpu.a, word, 1))
}

/// Runs `step` directly and through a cache, for each of `rounds`, and compares what it gives.
fn same_as_direct<T: PartialEq + std::fmt::Debug>(
    gpu: &Gpu,
    rounds: u32,
    work: impl Fn(u32) -> Result<T>,
) -> Result<GraphCacheStats> {
    let mut cache = GraphCache::new();
    for round in 0..rounds {
        assert_eq!(step(&mut cache, &gpu.a, || work(round))?, work(round)?, "round {round}");
    }
    Ok(cache.stats())
}

#[test]
fn scalars_addresses_lengths_and_grids_may_change() {
    anywhere(|gpu| {
        let (inputs, out) = (gpu.a.upload(&Vec::from_iter(0..400u32))?, gpu.a.alloc::<u32>(400)?);
        let stats = same_as_direct(gpu, 12, |round| {
            let (start, len) = (3 * round as usize, 1 + 17 * round as usize);
            gpu.a.zero(&mut out.shared_mut())?;
            for layer in 0..20 {
                let input = inputs.slice(start + layer..start + layer + len);
                gpu.mix(
                    &gpu.a,
                    &mut out.slice(layer..).shared_mut(),
                    &input,
                    round * layer as u32,
                )?;
            }
            gpu.a.download(&out)
        })?;
        assert_eq!((stats.replayed, stats.direct), (11 * 21, 21 + 12), "{stats:?}");
        Ok(())
    });
}

#[test]
fn copies_fills_and_uploads_of_any_length_and_alignment_are_exact() {
    anywhere(|gpu| {
        let (source, out) = (gpu.a.alloc::<u8>(5000)?, gpu.a.alloc::<u8>(15_000)?);
        let stats = same_as_direct(gpu, 60, |round| {
            let mut dice = fastrand::Rng::with_seed(round.into());
            let mut place = |base: usize, most: usize| {
                let word = [1, 2, 4, 16][dice.usize(..4)];
                let start = base + word * dice.usize(..20);
                start..start + word * dice.usize(1..=most / word)
            };
            let bytes =
                |len| Vec::from_iter((0..len).map(|index| (index * 7 + round as usize) as u8));
            let (small, large, copied, filled) =
                (place(0, 256), place(608, 4400), place(5008, 4000), place(10_000, 900));
            gpu.a.fill(&mut source.shared_mut(), 0xAA).and(gpu.a.zero(&mut out.shared_mut()))?;
            gpu.a.upload_into(&bytes(small.len()), &mut source.slice(small).shared_mut())?;
            let large = large.start..large.end.min(5000);
            gpu.a.upload_into(&bytes(large.len()), &mut source.slice(large).shared_mut())?;
            gpu.a.copy(&source, &mut out.slice(..5000).shared_mut())?;
            let from = round as usize % 3 * 4;
            gpu.a.copy(
                &source.slice(from..from + copied.len()),
                &mut out.slice(copied).shared_mut(),
            )?;
            gpu.a.fill(&mut out.slice(filled).shared_mut(), round as u8)?;
            let wide = out.slice(12_000..13_200);
            gpu.a
                .fill(&mut wide.cast::<u16>()?.slice(1..round as usize + 2).shared_mut(), 0x1234)?;
            gpu.a.fill(
                &mut wide.cast::<u64>()?.slice(20 + round as usize % 2..100).shared_mut(),
                1 << 40 | 5,
            )?;
            gpu.a.fill(&mut wide.cast::<[u8; 3]>()?.slice(300..).shared_mut(), [1, 2, 3])?;
            gpu.a.download(&out)
        })?;
        assert!(stats.replayed > 6 * 60, "{stats:?}");
        Ok(())
    });
}

#[test]
fn launches_keep_their_attributes() {
    anywhere(|gpu| {
        let library = gpu.ctx.load_library(include_str!("../../kernels/hopper.ptx"))?;
        let (ring, out) = (library.kernel("ring")?, gpu.a.alloc::<u32>(16)?);
        let one = gpu.a.upload(&[1u32])?;
        let stats = same_as_direct(gpu, 12, |round| {
            let (cluster, grid) = ([2, 4][round as usize / 2 % 2], [8, 16][round as usize % 2]);
            gpu.a.zero(&mut out.shared_mut())?;
            // SAFETY: each block writes one word.
            unsafe {
                gpu.a.launch(
                    &ring,
                    LaunchConfig::new(grid, 1).cluster(cluster),
                    (out.shared_mut(),),
                )
            }?;
            let single = LaunchConfig::new(1, 1);
            for config in [single.priority(-1), single.cooperative(true), single] {
                gpu.launch(&gpu.a, "mix", config, (out.shared_mut(), &one, round, 1u32))?;
            }
            gpu.launch(&gpu.a, "spin", single.programmatic_dependency(true), (0u32,))?;
            gpu.a.download(&out)
        })?;
        assert_eq!((stats.replayed, stats.graphs >= 2), (10 * 6, true), "{stats:?}");
        Ok(())
    });
}

#[test]
fn arguments_with_padding_are_never_taken_for_unchanged() {
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Padded(u8, f64);

    anywhere(|gpu| {
        let out = gpu.a.alloc::<u32>(7)?;
        let stats = same_as_direct(gpu, 5, |round| {
            let padded = Padded(round as u8, 2.0);
            for _ in 0..4 {
                let args = (1u8, [2u32; 4], [3u32; 16], Arg::padded(&padded), out.shared_mut());
                gpu.run(&gpu.a, "by_value", args)?;
            }
            gpu.a.download(&out)
        })?;
        assert!(stats.replayed == 16 && stats.patched >= 8, "{stats:?}");
        Ok(())
    });
}

#[test]
fn whatever_needs_the_pending_work_enqueues_it_first() {
    type Observer = fn(&Gpu, &PinnedSlice<u32>) -> Result<u32>;
    fn peek(word: &PinnedSlice<u32>) -> u32 {
        let word = std::ptr::with_exposed_provenance::<u32>(word.as_ptr().as_raw() as usize);
        // SAFETY: the word is live pinned memory, and the device is done with it.
        unsafe { word.read_volatile() }
    }
    fn poll(mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        while !is_done()? {}
        Ok(())
    }
    let observers: [Observer; 14] = [
        |_, word| Ok(word.read()?[0]),
        |gpu, word| Ok(gpu.a.download(word)?[0]),
        |gpu, word| Ok(gpu.b.download(word)?[0]),
        |gpu, word| gpu.a.synchronize().map(|()| peek(word)),
        |gpu, word| gpu.ctx.synchronize().map(|()| peek(word)),
        |gpu, word| poll(|| gpu.a.is_done()).map(|()| peek(word)),
        |gpu, word| gpu.a.record_event()?.synchronize().map(|()| peek(word)),
        |gpu, word| pollster::block_on(gpu.a.completion()).map(|()| peek(word)),
        |gpu, word| gpu.b.wait_for_stream(&gpu.a).and(gpu.b.synchronize()).map(|()| peek(word)),
        |gpu, word| {
            let (sender, receiver) = mpsc::channel();
            gpu.a.add_callback(move |_| sender.send(()).unwrap())?;
            Ok(receiver.recv().map(|()| peek(word)).unwrap())
        },
        |gpu, word| {
            let (sender, receiver) = mpsc::channel::<()>();
            gpu.a.keep_alive(sender)?;
            let is_dropped = || receiver.try_recv() == Err(mpsc::TryRecvError::Disconnected);
            poll(|| gpu.b.synchronize().map(|()| is_dropped())).map(|()| peek(word))
        },
        |gpu, word| {
            gpu.a.with_ptrs((), |()| raw!(cuStreamSynchronize(gpu.a.as_raw()))).map(|()| peek(word))
        },
        |gpu, word| {
            let mut copy = gpu.b.alloc::<u32>(1)?;
            run_once(&gpu.a.capture(|| gpu.a.copy(word, &mut copy))?, &gpu.b)?;
            Ok(gpu.b.download(&copy)?[0])
        },
        |gpu, word| step(&mut GraphCache::new(), &gpu.a, || Ok(gpu.a.download(word)?[0])),
    ];
    crate::context_settings::isolated(|gpu| {
        let (word, mut cache, mut total) = (gpu.ctx.alloc_pinned::<u32>(1)?, GraphCache::new(), 0);
        for (index, observe) in observers.into_iter().enumerate() {
            for is_elsewhere in [false, true, false] {
                let seen = step(&mut cache, &gpu.a, || {
                    count_up(gpu, &word, 5)?;
                    let observe = || observe(gpu, &word);
                    if is_elsewhere { on_another_thread(observe) } else { observe() }
                })?;
                total += 5;
                assert_eq!(seen, total, "observer {index}");
            }
        }
        assert_eq!(cache.stats().replayed, u64::from(total) - 5);
        Ok(())
    });
}

#[test]
fn the_work_before_an_error_or_a_panic_runs() {
    anywhere(|gpu| {
        let (word, mut cache) = (gpu.a.zeros::<u32>(1)?, GraphCache::new());
        for _ in 0..2 {
            let failing = || count_up(gpu, &word, 5).and_then(|()| gpu.run(&gpu.a, "store", ()));
            fails(step(&mut cache, &gpu.a, failing), ErrorKind::ArgumentMismatch, &[]);
            let panicking =
                || count_up(gpu, &word, 5).map(|()| std::panic::resume_unwind(Box::new(())));
            assert!(
                catch_unwind(AssertUnwindSafe(|| step::<()>(&mut cache, &gpu.a, panicking)))
                    .is_err()
            );
        }
        assert_eq!((cache.stats().replayed, gpu.a.download(&word)?), (15, vec![20]));
        Ok(())
    });
}

#[test]
fn a_rejected_launch_is_named_by_a_later_call_or_by_run() {
    anywhere(|gpu| {
        let (word, mut cache) = (gpu.a.zeros::<u32>(1)?, GraphCache::new());
        let work = |threads: u32| {
            count_up(gpu, &word, 2)?;
            gpu.launch(&gpu.a, "narrow", LaunchConfig::new(1, threads), ())?;
            count_up(gpu, &word, 2)
        };
        let words = ["cannot launch \"narrow\"", "65 threads, and the limit is 64"];
        // The launch is first rejected directly, then in a new graph, and then in a patch.
        for threads in [65, 65, 64, 64, 64, 64, 65] {
            match step(&mut cache, &gpu.a, || work(threads)) {
                outcome if threads == 64 => outcome?,
                outcome => _ = fails(outcome, ErrorKind::InvalidLaunch, &words),
            }
        }
        assert!(cache.stats().replayed > 0 && cache.stats().misses.refused >= 2, "{cache:?}");
        step(&mut cache, &gpu.a, || {
            fails(work(65).and_then(|()| gpu.a.download(&word)), ErrorKind::InvalidLaunch, &words);
            fails(work(65).and_then(|()| gpu.a.synchronize()), ErrorKind::InvalidLaunch, &words);
            Ok(())
        })?;
        assert_eq!(gpu.a.download(&word)?, [9 * 4]);
        Ok(())
    });
}

#[test]
fn a_change_to_a_kernels_attribute_applies_to_later_launches_only() {
    anywhere(|gpu| {
        let (out, mut cache) = (gpu.a.zeros::<u32>(1)?, GraphCache::new());
        let kernel = gpu.library.kernel("through_shared")?;
        let launch = |kib: u32| {
            let config = LaunchConfig::new(1, 2).shared_memory((kib as usize) << 10);
            (0..4).try_for_each(|_| {
                gpu.launch(&gpu.a, "through_shared", config, (out.shared_mut(), kib << 8))
            })
        };
        for _ in 0..3 {
            step(&mut cache, &gpu.a, || {
                kernel.set_max_dynamic_shared_memory(60 << 10).and(launch(60))
            })?;
        }
        assert_eq!(cache.stats().replayed, 8);
        step(&mut cache, &gpu.a, || {
            launch(60).and(kernel.set_max_dynamic_shared_memory(50 << 10))
        })?;
        fails(
            step(&mut cache, &gpu.a, || launch(60)),
            ErrorKind::InvalidLaunch,
            &["shared memory"],
        );
        step(&mut cache, &gpu.a, || {
            kernel.set_max_dynamic_shared_memory(60 << 10).and(launch(60))
        })?;
        assert_eq!((cache.stats().replayed, gpu.a.download(&out)?), (16, vec![60 << 8]));
        Ok(())
    });
}

#[test]
fn a_replaced_library_never_runs_stale_code() {
    anywhere(|gpu| {
        let (word, mut cache) = (gpu.a.zeros::<u32>(1)?, GraphCache::new());
        for version in 1..6 {
            let ptx = format!(
                ".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry set(.param .u64 out) {{ \
                 .reg .b64 %a; .reg .b32 %v; ld.param.u64 %a, [out]; mov.u32 %v, {version}; st.u32 [%a], %v; ret; }}"
            );
            let mut kernel = Some(gpu.ctx.load_library(ptx)?.kernel("set")?);
            for is_last in [false, false, true] {
                step(&mut cache, &gpu.a, || {
                    gpu.a.zero(&mut word.shared_mut())?;
                    for _ in 0..4 {
                        // SAFETY: the kernel writes one word.
                        unsafe {
                            gpu.a.launch(kernel.as_ref().unwrap(), threads(1), (word.shared_mut(),))
                        }?;
                    }
                    // Its launches are still pending.
                    kernel.take_if(|_| is_last);
                    Ok(())
                })?;
                assert_eq!(gpu.a.download(&word)?, [version]);
            }
        }
        assert_eq!(cache.stats().replayed, 5 * 2 * 5);
        Ok(())
    });
}

#[test]
fn steps_nest_and_run_during_a_capture() {
    anywhere(|gpu| {
        let (mut out, one) = (gpu.a.zeros::<u32>(1)?, gpu.a.upload(&[1u32])?);
        let [mut outer, mut inner, mut beside] = [(); 3].map(|()| GraphCache::new());
        let mut expected = 0u32;
        let mut four = |stream: &Stream, out: &mut DeviceSlice<u32>, k: u32| {
            (0..4).for_each(|_| expected = expected.wrapping_mul(3).wrapping_add(1 + k));
            (0..4).try_for_each(|_| gpu.mix(stream, out, &one, k))
        };
        for _ in 0..3 {
            step(&mut outer, &gpu.a, || {
                four(&gpu.a, &mut out, 1)?;
                step(&mut inner, &gpu.a, || four(&gpu.a, &mut out, 2))?;
                step(&mut beside, &gpu.b, || {
                    four(&gpu.b, &mut out, 3).and(four(&gpu.a, &mut out, 4))
                })
            })?;
        }
        let graph = gpu.a.capture(|| step(&mut outer, &gpu.a, || four(&gpu.a, &mut out, 5)))?;
        assert_eq!(graph.nodes()?.len(), 4);
        step(&mut outer, &gpu.a, || run_once(&graph, &gpu.a))?;
        assert_eq!(gpu.a.download(&out)?, [expected]);
        assert_eq!([outer, inner, beside].map(|cache| cache.stats().replayed), [16, 8, 8]);
        Ok(())
    });
}

#[test]
fn another_threads_work_and_step_on_the_stream_run_directly_and_in_order() {
    anywhere(|gpu| {
        let (out, one) = (gpu.a.zeros::<u32>(1)?, gpu.a.upload(&[1u32])?);
        let mix = |k| gpu.mix(&gpu.a, &mut out.shared_mut(), &one, k);
        let (mut cache, mut other) = (GraphCache::new(), GraphCache::new());
        step(&mut cache, &gpu.a, || {
            mix(1)?;
            on_another_thread(|| step(&mut other, &gpu.a, || mix(2)))?;
            mix(3)
        })?;
        assert_eq!(gpu.a.download(&out)?, [(2 * 3 + 3) * 3 + 4]);
        assert_eq!(cache.stats().cuts.other_thread, 1);
        Ok(())
    });
}

#[test]
fn one_cache_does_not_tie_two_streams_together() {
    anywhere(|gpu| {
        let (words, mut cache) = ([gpu.a.zeros::<u32>(1)?, gpu.b.zeros(1)?], GraphCache::new());
        let mut count = |stream: &Stream, word: &DeviceSlice<u32>| {
            step(&mut cache, stream, || (0..4).try_for_each(|_| gpu.bump(stream, word, 1)))
        };
        (0..2).try_for_each(|_| count(&gpu.a, &words[0]).and(count(&gpu.b, &words[1])))?;
        let _gate = gpu.gate(&gpu.a)?;
        count(&gpu.a, &words[0]).and(count(&gpu.b, &words[1]))?;
        assert_eq!(gpu.b.download(&words[1])?, [12]);
        Ok(())
    });
}

#[test]
fn a_step_does_not_load_its_kernels_while_the_device_waits_for_the_host() {
    emulated(|gpu| {
        let (mut flag, mut cache) = (gpu.ctx.alloc_pinned::<u32>(1)?, GraphCache::new());
        gpu.b.wait_value(&flag, Until::Equal(1))?;
        let mut zeros = || step(&mut cache, &gpu.a, || gpu.a.zeros::<u32>(1)).map(drop);
        assert_eq!(calls_to("cuLibraryLoadData", &mut zeros)?, 0);
        gpu.a.write_value(&mut flag, 1).and(gpu.b.synchronize())?;
        assert_eq!(calls_to("cuLibraryLoadData", || zeros().and(zeros()))?, 1);
        Ok(())
    });
}

#[test]
fn a_write_that_another_stream_waits_for_is_not_held_back() {
    anywhere(|gpu| {
        let (mut flag, mut cache) = (gpu.a.alloc_plain::<u32>(1)?, GraphCache::new());
        step(&mut cache, &gpu.a, || gpu.a.zero(&mut flag))?;
        for round in 1..4 {
            step(&mut cache, &gpu.a, || {
                gpu.b.wait_value(&flag, Until::Equal(round))?;
                gpu.run(&gpu.a, "store", (&mut flag, round))?;
                gpu.b.synchronize()
            })?;
        }
        assert_eq!(gpu.b.download(&flag)?, [3]);
        Ok(())
    });
}

#[test]
fn a_failure_to_load_the_steps_kernels_is_not_for_ever() {
    emulated(|gpu| {
        let (mut word, mut cache) = (gpu.a.zeros::<u32>(1)?, GraphCache::new());
        let has_failed = std::sync::atomic::AtomicBool::new(false);
        cudrive_emulator::on_call(move |function| {
            if function.name() == "cuLibraryLoadData" && !has_failed.swap(true, Ordering::Relaxed) {
                cudrive_emulator::fail_call(1, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
            }
        });
        let mut fill =
            || step(&mut cache, &gpu.a, || (0..10).try_for_each(|k| gpu.a.fill(&mut word, k)));
        assert_eq!(calls_to("cuMemsetD32Async", || (0..4).try_for_each(|_| fill()))?, 1);
        assert_eq!((cache.stats().replayed, gpu.a.download(&word)?), (20, vec![9]));
        Ok(())
    });
}

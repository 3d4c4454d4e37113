//! `with_ptrs`, whose closure may do anything.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;

use crate::support::*;

#[test]
fn declared_work_is_ordered_even_if_it_waits_or_records_midway() {
    anywhere(|gpu| {
        let (buffer, event) = (gpu.b.zeros::<u32>(1)?, gpu.ctx.create_event()?);
        gpu.stall(&gpu.b)?;
        gpu.bump(&gpu.b, &buffer, 1)?;
        gpu.a.with_ptrs(buffer.shared_mut(), |ptr| -> Result<()> {
            gpu.run(&gpu.a, "bump", (ptr, 10u32, 1u32))?;
            gpu.a.record(&event)?;
            gpu.a.synchronize()?;
            gpu.bump(&gpu.b, &buffer, 100)?;
            gpu.b.synchronize()?;
            gpu.stall(&gpu.a)?;
            gpu.run(&gpu.a, "bump", (ptr, 1000u32, 1u32))
        })??;
        gpu.b.wait(&event)?;
        assert_eq!(gpu.b.download(&buffer)?, [1111]);
        Ok(())
    });
}

#[test]
fn with_ptrs_takes_any_shape_and_survives_a_panic() {
    anywhere(|gpu| {
        let (x, mut y) = (gpu.a.zeros::<u32>(2)?, gpu.a.zeros::<f32>(2)?);
        let expected =
            (Some(x.as_ptr()), vec![x.as_ptr(), x.as_ptr().wrapping_add(1)], [y.as_ptr()]);
        assert_eq!(
            gpu.a.with_ptrs((Some(&x), x.chunks(1).collect::<Vec<_>>(), [&mut y]), |all| all)?,
            expected
        );
        let panicking = AssertUnwindSafe(|| gpu.a.with_ptrs(&x, |_| panic!("on purpose")));
        assert!(catch_unwind(panicking).is_err() && current_context().is_null());
        assert_eq!(on_another_thread(|| gpu.a.download(&x))?, [0, 0]);
        Ok(())
    });
}

fn slow_bump(gpu: &Gpu, stream: &Stream, ptr: DevicePtr<u32>) -> Result<()> {
    gpu.stall(stream).and(gpu.run(stream, "bump", (ptr, 7u32, 1u32)))
}

#[test]
fn in_a_capture_an_event_midway_loses_no_edge() {
    anywhere(|gpu| {
        let (x, mut seen) = (gpu.a.zeros::<u32>(1)?, gpu.a.zeros::<u32>(2)?);
        let graph = gpu.a.capture(|| {
            gpu.a.with_ptrs(x.shared_mut(), |ptr| {
                gpu.b.wait_for_stream(&gpu.a)?;
                slow_bump(gpu, &gpu.a, ptr)?;
                gpu.b.copy(&x, &mut seen.slice_mut(..1))?;
                gpu.a.wait_for_stream(&gpu.b)?;
                slow_bump(gpu, &gpu.a, ptr)
            })??;
            gpu.b.copy(&x, &mut seen.slice_mut(1..))
        })?;
        replay(&mut graph.instantiate()?, &gpu.a)?;
        assert_eq!(gpu.a.download(&seen)?, [7, 14]);
        Ok(())
    });
}

#[test]
fn a_capture_may_end_inside_the_closure() {
    anywhere(|gpu| {
        let (x, capture) = (gpu.a.zeros::<u32>(1)?, gpu.a.begin_capture(&CaptureOptions::new())?);
        let graph = gpu
            .a
            .with_ptrs(x.shared_mut(), |ptr| slow_bump(gpu, &gpu.a, ptr).and(capture.finish()))??;
        replay(&mut graph.instantiate()?, &gpu.b)?;
        assert_eq!(gpu.a.download(&x)?, [7]);
        Ok(())
    });
}

#[test]
fn work_before_a_panic_is_still_waited_for() {
    anywhere(|gpu| {
        let x = gpu.b.zeros::<u32>(1)?;
        let work = |ptr| {
            gpu.b.zero(&mut x.shared_mut()).and(gpu.a.wait_for_stream(&gpu.b)).unwrap();
            slow_bump(gpu, &gpu.a, ptr).unwrap();
            std::panic::resume_unwind(Box::new("on purpose"))
        };
        assert!(catch_unwind(AssertUnwindSafe(|| gpu.a.with_ptrs(x.shared_mut(), work))).is_err());
        assert_eq!(gpu.b.download(&x)?, [7]);
        Ok(())
    });
}

/// Runs `work` on two threads at once, one for each stream, with a barrier for them to meet at.
fn side_by_side(
    gpu: &Gpu,
    work: impl Fn(usize, &Stream, &Barrier) -> Result<()> + Sync,
) -> Outcome {
    let barrier = Barrier::new(2);
    std::thread::scope(|scope| {
        let other = scope.spawn(|| work(1, &gpu.b, &barrier));
        Ok(work(0, &gpu.a, &barrier).and(other.join().unwrap())?)
    })
}

#[test]
fn two_closures_overlap_on_disjoint_views_of_one_buffer() {
    anywhere(|gpu| {
        let slab = gpu.a.zeros::<u32>(200)?;
        side_by_side(gpu, |side, stream, both_inside| {
            let views: Vec<_> = (0..100)
                .map(|i| i * 37 % 100 * 2 + side)
                .map(|at| slab.slice(at..=at).shared_mut())
                .collect();
            stream.with_ptrs(views, |ptrs| {
                both_inside.wait();
                ptrs.into_iter()
                    .try_for_each(|ptr| gpu.run(stream, "store", (ptr, side as u32 + 1)))
            })?
        })?;
        assert_eq!(gpu.a.download(&slab)?, [1, 2].repeat(100));
        Ok(())
    });
}

#[test]
fn two_closures_can_each_use_what_the_others_stream_wrote() {
    anywhere(|gpu| {
        let written = [gpu.b.upload(&[0u32])?, gpu.a.upload(&[1u32])?];
        side_by_side(gpu, |side, stream, both_inside| {
            stream.with_ptrs((), |()| {
                both_inside.wait();
                let copy = stream.download(&written[side]);
                both_inside.wait();
                copy.map(|copy| assert_eq!(copy, [side as u32]))
            })?
        })
    });
}

#[test]
fn a_guard_on_another_thread_waits_for_the_closure_and_one_inside_it_is_refused() {
    anywhere(|gpu| {
        let pinned = gpu.ctx.alloc_pinned::<u32>(1)?;
        side_by_side(gpu, |side, stream, inside| {
            if side == 1 {
                inside.wait();
                return pinned.read().map(|guard| assert_eq!(*guard, [7]));
            }
            stream.with_ptrs(pinned.shared_mut(), |ptr| {
                fails(pinned.read(), ErrorKind::Busy, &["with_ptrs"]);
                inside.wait();
                gpu.stall(stream).and(stream.synchronize()).and(slow_bump(gpu, stream, ptr))
            })?
        })
    });
}

#[test]
fn guards_order_their_work_whatever_order_they_end_in() {
    anywhere(|gpu| {
        let (first, second) = (gpu.b.zeros::<u32>(1)?, gpu.b.zeros::<u32>(1)?);
        gpu.stall(&gpu.b)?;
        gpu.bump(&gpu.b, &first, 1)?;
        let (outer, inner) =
            (gpu.a.declare(first.shared_mut())?, gpu.a.declare(second.shared_mut())?);
        gpu.stall(&gpu.a)?;
        gpu.run(&gpu.a, "bump", (outer.ptrs(), 10u32, 1u32))?;
        drop(outer);
        assert_eq!(gpu.b.download(&first)?, [11]);
        gpu.stall(&gpu.a)?;
        gpu.run(&gpu.a, "bump", (inner.ptrs(), 100u32, 1u32))?;
        drop(inner);
        assert_eq!(gpu.b.download(&second)?, [100]);
        Ok(())
    });
}

#[test]
fn a_guard_makes_the_calls_that_the_closure_does_and_one_more_question() {
    emulated(|gpu| {
        let (mut buffer, _current) = (gpu.a.zeros::<u32>(1)?, gpu.ctx.enter()?);
        assert_eq!(
            driver_calls(|| Ok(gpu.a.with_ptrs(&mut buffer, drop)?))?,
            [("cuCtxGetCurrent", 1)]
        );
        assert_eq!(
            driver_calls(|| Ok(gpu.a.declare(&mut buffer).map(drop)?))?,
            [("cuCtxGetCurrent", 2)]
        );
        Ok(())
    });
}

#[test]
fn a_guards_buffers_belong_to_the_graph_and_its_work_stays_in_order_in_a_step() {
    anywhere(|gpu| {
        let (total, input) = (gpu.a.zeros::<u32>(1)?, gpu.a.upload(&[5u32])?);
        let overwrite = |value| {
            let (guard, _current) = (gpu.a.declare(input.shared_mut())?, gpu.ctx.enter()?);
            raw!(cuMemsetD32Async(guard.ptrs().as_raw(), value, 1, gpu.a.as_raw()));
            gpu.mix(&gpu.a, &mut total.shared_mut(), &input, 0)
        };
        let mut cache =
            GraphCache::with_options(&GraphCacheOptions::new().capture_other_code(true));
        step(&mut cache, &gpu.a, || {
            gpu.mix(&gpu.a, &mut total.shared_mut(), &input, 0).and_then(|()| overwrite(1))
        })?;
        assert_eq!(gpu.b.download(&total)?, [16]);

        let graph = gpu.a.capture(|| overwrite(2))?;
        drop(input);
        let other = gpu.a.upload(&[7u32])?;
        run_once(&graph, &gpu.a)?;
        assert_eq!([gpu.b.download(&total)?, gpu.b.download(&other)?], [[50], [7]]);
        Ok(())
    });
}

#[test]
fn a_guard_may_outlive_a_capture_or_a_step_and_may_be_leaked() {
    anywhere(|gpu| {
        let buffer = gpu.a.zeros::<u32>(1)?;
        let mut guard = None;
        gpu.a.capture(|| gpu.a.declare(buffer.shared_mut()).map(|open| guard = Some(open)))?;
        drop(guard);
        drop(step(&mut GraphCache::new(), &gpu.a, || gpu.a.declare(buffer.shared_mut()))?);
        on_another_thread(|| gpu.bump(&gpu.b, &buffer, 1))?;
        assert_eq!(gpu.a.download(&buffer)?, [1]);
        Ok(())
    });
    test_harness::emulated_messily(Config::new(), || {
        let gpu = Gpu::open(0)?;
        let buffer = gpu.a.upload(&[1u32])?;
        std::mem::forget(gpu.a.declare(buffer.shared_mut())?);
        gpu.bump(&gpu.b, &buffer, 1)?;
        assert_eq!(gpu.a.download(&buffer)?, [2]);
        drop(buffer);
        assert_eq!(gpu.a.download(&gpu.a.zeros::<u32>(1)?)?, [0]);
        Ok(())
    });
}

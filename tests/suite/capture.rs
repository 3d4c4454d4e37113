//! What can be captured, and what a capture survives.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::support::*;

const MODES: [CaptureMode; 3] =
    [CaptureMode::ThreadLocal, CaptureMode::Global, CaptureMode::Relaxed];

/// Ordinary code, with temporaries.
fn step(gpu: &Gpu, state: &mut DeviceSlice<u32>) -> Result<()> {
    let mut offsets = gpu.a.upload(&[1u32, 2])?;
    let before = gpu.a.duplicate(state)?;
    gpu.mix(&gpu.a, &mut offsets, &before, 0)?;
    drop(before);
    let mut ones = gpu.a.alloc_plain::<u32>(2)?;
    gpu.a.fill(&mut ones, 1)?;
    gpu.mix(&gpu.a, &mut offsets, &ones, 0)?;
    gpu.mix(&gpu.a, state, &offsets, 7)
}

#[test]
fn the_same_code_gives_the_same_result_eagerly_and_replayed_in_every_mode() {
    anywhere(|gpu| {
        let mut eager = gpu.a.zeros::<u32>(2)?;
        (0..3).try_for_each(|_| step(gpu, &mut eager))?;
        for mode in MODES {
            let mut state = gpu.a.zeros::<u32>(2)?;
            let (graph, ()) =
                gpu.a.capture_with(&CaptureOptions::new().mode(mode), || step(gpu, &mut state))?;
            assert_eq!(gpu.a.download(&state)?, [0, 0]);
            let (mut first, mut second) = (graph.instantiate()?, graph.instantiate()?);
            first.preload(&gpu.b)?;
            replay(&mut first, &gpu.a)
                .and(replay(&mut second, &gpu.b))
                .and(replay(&mut first, &gpu.b))?;
            assert_eq!(gpu.a.download(&state)?, gpu.a.download(&eager)?);
        }
        Ok(())
    });
}

#[test]
fn a_captured_upload_replays_the_bytes_that_it_had() {
    anywhere(|gpu| {
        for len in [3, 5 << 20] {
            let (mut host, mut buffer) = (vec![1u8; len], gpu.a.zeros::<u8>(len)?);
            let mut exec =
                gpu.a.capture(|| gpu.a.upload_into(&host, &mut buffer))?.instantiate()?;
            host.fill(2);
            drop(host);
            replay(&mut exec, &gpu.a)?;
            assert!(gpu.a.download(&buffer)? == vec![1; len]);
        }
        Ok(())
    });
}

#[test]
fn memory_dropped_during_a_capture_is_reused_on_that_stream_only() {
    anywhere(|gpu| {
        gpu.a.capture(|| {
            let first = gpu.a.zeros::<u32>(256)?.as_ptr();
            gpu.b.wait_for_stream(&gpu.a)?;
            assert_ne!(gpu.b.alloc::<u32>(256)?.as_ptr(), first);
            let (larger, smaller) = (gpu.a.alloc::<u32>(257)?, gpu.a.alloc::<u32>(100)?);
            assert!(larger.as_ptr() != first && smaller.as_ptr() == first && smaller.len() == 100);
            assert_ne!(gpu.a.alloc::<u32>(100)?.as_ptr(), first);
            smaller.free_sync()?;
            assert_ne!(gpu.a.alloc_plain::<u32>(256)?.as_ptr(), first);
            let before = gpu.ctx.pool_stats()?.used;
            (0..100).try_for_each(|_| gpu.a.zeros::<u32>(256).map(drop))?;
            assert_eq!(gpu.ctx.pool_stats()?.used, before);
            Result::<()>::Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn joined_streams_are_ordered_within_the_graph_and_joined_back() {
    anywhere(|gpu| {
        let (mut x, mut y) = (gpu.a.upload(&[1u32])?, gpu.b.upload(&[0u32])?);
        let graph = gpu.a.capture(|| {
            gpu.b.wait(&gpu.a.record_event()?)?;
            gpu.stall(&gpu.a)?;
            gpu.a.fill(&mut x, 5)?;
            gpu.mix(&gpu.b, &mut y, &x, 0)?;
            gpu.a.fill(&mut x, 6)?;
            gpu.stall(&gpu.b)?;
            gpu.bump(&gpu.b, &y, 100)
        })?;
        assert_eq!((graph.node_count()?, gpu.b.download(&y)?), (6, vec![0]));
        replay(&mut graph.instantiate()?, &gpu.a)?;
        assert_eq!([gpu.b.download(&x)?, gpu.b.download(&y)?], [[6], [105]]);
        Ok(())
    });
}

#[test]
fn loading_and_unloading_code_on_any_thread_leaves_the_capture_intact() {
    anywhere(|gpu| {
        for (mode, elsewhere) in MODES.into_iter().flat_map(|mode| [(mode, false), (mode, true)]) {
            let (buffer, older) =
                (gpu.a.zeros::<u32>(1)?, gpu.ctx.load_library(IMAGES)?.kernel("add_one")?);
            let (graph, ()) = gpu.a.capture_with(&CaptureOptions::new().mode(mode), || {
                let churn = || gpu.ctx.load_library(IMAGES)?.kernel("seven").map(|_| drop(older));
                if elsewhere { on_another_thread(churn) } else { churn() }?;
                gpu.bump(&gpu.a, &buffer, 2)
            })?;
            run_once(&graph, &gpu.a)?;
            assert_eq!(gpu.a.download(&buffer)?, [2]);
        }
        Ok(())
    });
}

#[test]
fn dropping_any_object_on_any_thread_leaves_the_capture_intact() {
    anywhere(|gpu| {
        for (mode, elsewhere) in MODES.into_iter().flat_map(|mode| [(mode, false), (mode, true)]) {
            let (buffer, stream) = (gpu.a.zeros::<u32>(1)?, gpu.ctx.create_stream()?);
            let mut exec = stream.capture(|| step_on(gpu, &stream))?.instantiate()?;
            replay(&mut exec, &gpu.a)?;
            let (used_here, pinned) = (gpu.b.zeros::<u32>(1)?, gpu.ctx.alloc_pinned::<u32>(1)?);
            gpu.a.copy(&pinned, &mut used_here.shared_mut())?;
            let memory = (gpu.a.zeros::<u32>(1)?, gpu.a.alloc_plain::<u32>(1)?, used_here, pinned);
            let objects = (memory, stream, exec, gpu.a.record_event()?);

            let (graph, ()) = gpu.a.capture_with(&CaptureOptions::new().mode(mode), || {
                gpu.bump(&gpu.a, &buffer, 1)?;
                let churn = || {
                    drop(objects);
                    assert_eq!(gpu.b.download(&gpu.b.upload(&[1u8])?)?, [1]);
                    gpu.b.capture(|| gpu.stall(&gpu.b))?.instantiate()?;
                    gpu.ctx.trim_pool(0).and(gpu.b.synchronize())
                };
                if elsewhere { on_another_thread(churn) } else { churn() }?;
                gpu.bump(&gpu.a, &buffer, 2)
            })?;
            replay(&mut graph.instantiate()?, &gpu.a)?;
            assert_eq!(gpu.a.download(&buffer)?, [3]);
        }
        gpu.ctx.synchronize()?;
        assert_eq!(gpu.ctx.pool_stats()?.used, 0);
        Ok(())
    });
}

fn step_on(gpu: &Gpu, stream: &Stream) -> Result<()> {
    gpu.bump(stream, &stream.zeros::<u32>(1)?, 1)
}

#[test]
fn after_an_error_a_panic_or_a_dropped_guard_the_streams_work_and_capture_again() {
    anywhere(|gpu| {
        let buffer = gpu.a.zeros::<u32>(1)?;
        let begin = || gpu.b.wait_for_stream(&gpu.a).and_then(|()| gpu.bump(&gpu.b, &buffer, 100));
        let too_wide = || gpu.launch(&gpu.a, "narrow", LaunchConfig::new(1, 128), ());
        let endings: [&dyn Fn(); 5] = [
            &|| {
                assert_eq!(
                    gpu.a
                        .capture(|| -> Outcome { Err(begin().map(|()| "mine")?.into()) })
                        .unwrap_err()
                        .to_string(),
                    "mine"
                )
            },
            &|| {
                assert!(
                    catch_unwind(AssertUnwindSafe(|| gpu
                        .a
                        .capture(|| begin().map(|()| panic!("on purpose")))))
                    .is_err()
                )
            },
            &|| drop((gpu.a.begin_capture(&CaptureOptions::new()).unwrap(), begin().unwrap())),
            &|| {
                _ = fails(
                    gpu.a.capture(|| begin().and(too_wide())),
                    ErrorKind::InvalidLaunch,
                    &["limit is 64"],
                )
            },
            &|| {
                _ = fails(
                    gpu.a.capture(|| begin().map(|()| _ = too_wide())),
                    ErrorKind::CaptureFailed,
                    &["a launch in it failed"],
                )
            },
        ];
        for (ending, count) in endings.into_iter().zip(1..) {
            ending();
            gpu.ctx.synchronize()?;
            let capture = gpu.a.begin_capture(&CaptureOptions::new())?;
            gpu.bump(&gpu.a, &buffer, 1)?;
            replay(&mut capture.finish()?.instantiate()?, &gpu.a)?;
            assert_eq!(gpu.b.download(&buffer)?, [count]);
        }
        Ok(())
    });
}

#[test]
fn another_thread_uses_the_capturing_streams_buffers_meanwhile() {
    anywhere(|gpu| {
        gpu.stall(&gpu.a)?;
        let buffer = gpu.a.upload(&[1u32])?;
        let graph = gpu.a.capture(|| {
            gpu.bump(&gpu.a, &buffer, 10)?;
            assert_eq!(on_another_thread(|| gpu.b.download(&buffer))?, [1]);
            on_another_thread(|| gpu.stall(&gpu.b).and(gpu.bump(&gpu.b, &buffer, 100)))
        })?;
        replay(&mut graph.instantiate()?, &gpu.a)?;
        assert_eq!(gpu.a.download(&buffer)?, [111]);
        Ok(())
    });
}

#[test]
fn declared_raw_work_is_captured_and_its_buffers_owned() {
    anywhere(|gpu| {
        let (input, mut out) = (gpu.a.upload(&[9u8])?, gpu.a.zeros::<u8>(1)?);
        let copy = |(from, to): (DevicePtr<u8>, DevicePtr<u8>)| {
            raw!(cuMemcpyAsync(to.as_raw(), from.as_raw(), 1, gpu.a.as_raw()))
        };
        let graph = gpu.a.capture(|| gpu.a.with_ptrs((&input, &mut out), copy))?;
        drop(input);
        let _in_its_place = gpu.a.upload(&[0u8])?;
        replay(&mut graph.instantiate()?, &gpu.b)?;
        assert_eq!(gpu.a.download(&out)?, [9]);
        Ok(())
    });
}

#[test]
fn a_kept_values_destructor_runs_after_the_capture_in_which_it_fell_due() {
    /// Frees with a raw call, and queues work.
    struct Handle(DeviceSlice<u32>, u64);
    impl Drop for Handle {
        fn drop(&mut self) {
            let _current = self.0.context().enter().unwrap();
            raw!(cuMemFree_v2(self.1));
            self.0.stream().zero(&mut self.0.shared_mut()).unwrap();
        }
    }
    anywhere(|gpu| {
        let (_current, witness) = (gpu.ctx.enter()?, std::sync::Arc::new(()));
        let handle = || {
            let mut address = 0;
            raw!(cuMemAlloc_v2(&mut address, 4));
            gpu.a.zeros(1).map(|buffer| (Handle(buffer, address), witness.clone()))
        };
        let (owner, behind_work) = (gpu.a.capture(|| Result::<()>::Ok(()))?, handle()?);
        owner.keep_alive(handle()?);
        let gate = gpu.gate(&gpu.b)?;
        gpu.b.keep_alive(behind_work)?;
        drop(gate);
        let graph = gpu.a.capture(|| {
            drop(owner);
            gpu.b.synchronize()
        })?;
        assert_eq!((graph.node_count()?, std::sync::Arc::strong_count(&witness)), (0, 1));
        Ok(())
    });
}

#[test]
fn a_wait_for_a_buffer_does_not_make_another_streams_node_the_last() {
    anywhere(|gpu| {
        let mut words = gpu.a.zeros::<u32>(4)?;
        gpu.a.capture(|| {
            gpu.b.wait_for_stream(&gpu.a)?;
            gpu.a.fill(&mut words, 1)?;
            let _exported = gpu.b.export(&words)?;
            fails(gpu.b.last_captured_node(), ErrorKind::InvalidInput, &["no single node"]);

            let mut scratch = gpu.b.alloc::<u32>(4)?;
            gpu.a.fill(&mut scratch, 1)?;
            drop(scratch);
            let _reused = gpu.b.alloc::<u32>(4)?;
            fails(gpu.b.last_captured_node(), ErrorKind::InvalidInput, &["no single node"]);
            Result::<_>::Ok(())
        })?;
        Ok(())
    });
}

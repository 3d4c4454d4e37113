//! What a capture rules out is refused before the driver sees it.

use crate::support::*;

#[track_caller]
fn refused<T>(result: Result<T>, words: &str) {
    fails(result, ErrorKind::RefusedInCapture, &[words]);
}

/// Runs `attempts` in the middle of a capture on stream `a`, which must come through.
fn during_capture(gpu: &Gpu, attempts: impl FnOnce(&DeviceSlice<u32>) -> Outcome) -> Outcome {
    let buffer = gpu.a.zeros::<u32>(1)?;
    let graph = gpu.a.capture(|| -> Outcome {
        gpu.bump(&gpu.a, &buffer, 1)?;
        attempts(&buffer)?;
        Ok(gpu.bump(&gpu.a, &buffer, 2)?)
    })?;
    replay(&mut graph.instantiate()?, &gpu.a)?;
    assert_eq!(gpu.a.download(&buffer)?, [3]);
    Ok(())
}

#[test]
fn waits_from_any_thread() {
    anywhere(|gpu| {
        during_capture(gpu, |buffer| {
            let captured = gpu.a.record_event()?;
            let waits = || {
                refused(gpu.a.synchronize(), "cannot wait for a stream");
                refused(gpu.a.is_done(), "cannot query a stream");
                refused(gpu.ctx.synchronize(), "cannot wait for a context");
                refused(captured.synchronize().and(captured.is_done()), "recorded in a capture");
                refused(pollster::block_on(gpu.a.completion()), "captur");
                refused(pollster::block_on(captured.completion()), "cannot await");
            };
            waits();
            on_another_thread(waits);
            refused(gpu.a.download(buffer), "PinnedSlice");
            refused(gpu.a.download(&gpu.a.alloc::<u8>(3 << 20)?), "PinnedSlice");
            Ok(())
        })
    });
}

#[test]
fn outside_events_one_shot_callbacks_replays_and_nested_captures() {
    anywhere(|gpu| {
        let (outside, mut exec) =
            (gpu.b.record_event()?, gpu.b.capture(|| gpu.stall(&gpu.b))?.instantiate()?);
        let ended = gpu.b.capture_with(&CaptureOptions::new(), || gpu.b.record_event())?.1;
        refused(gpu.b.wait(&ended), "last recorded in a capture");
        refused(gpu.ctx.legacy_stream()?.capture(|| Ok(())), "legacy");
        refused(gpu.a.with_ptrs((), |()| gpu.a.capture(|| Ok(())))?, "with_ptrs");
        during_capture(gpu, |_| {
            refused(gpu.a.wait(&outside), "outside this capture");
            refused(gpu.a.wait(&ended), "cannot join");
            gpu.a.wait(&gpu.ctx.create_event()?)?;
            refused(gpu.a.add_callback(drop), "launch_host_fn");
            refused(replay(&mut exec, &gpu.a).and(exec.preload(&gpu.a)), "cannot replay");
            refused(gpu.a.begin_capture(&CaptureOptions::new()), "already");
            let inside = gpu.a.record_event()?;
            refused(gpu.ctx.legacy_stream()?.wait(&inside), "legacy");
            refused(gpu.b.capture(|| gpu.b.wait(&inside)), "already");
            Ok(())
        })?;
        gpu.b.record(&ended)?;
        Ok(ended.synchronize()?)
    });
}

#[test]
fn another_threads_work_on_the_stream() {
    anywhere(|gpu| {
        during_capture(gpu, |buffer| {
            let inside = gpu.a.record_event()?;
            on_another_thread(|| {
                refused(gpu.bump(&gpu.a, buffer, 100), "another thread");
                refused(gpu.a.alloc::<u8>(1).and(gpu.a.upload(&[1u8])), "another thread");
                refused(gpu.a.record_event(), "another thread");
                refused(gpu.b.wait(&inside), "cannot join");
            });
            Ok(())
        })
    });
}

#[test]
fn this_threads_use_of_the_captures_buffers_outside_it() {
    anywhere(|gpu| {
        let mut pinned = gpu.ctx.alloc_pinned::<u32>(1)?;
        during_capture(gpu, |buffer| {
            refused(gpu.bump(&gpu.b, buffer, 100), "join the stream");
            refused(gpu.b.download(buffer), "outside the capture");
            gpu.a.copy(buffer, &mut pinned)?;
            refused(pinned.read(), "from the host");
            assert_eq!(gpu.b.download(&gpu.b.upload(&[4u32])?)?, [4]);
            Ok(())
        })
    });
}

#[test]
fn under_another_librarys_capture_launches_pass_frees_wait_and_the_rest_is_refused() {
    anywhere(|gpu| {
        let (mut x, mut y, dropped) =
            (gpu.a.zeros::<u32>(1)?, gpu.a.zeros::<u32>(1)?, gpu.a.zeros::<u32>(1)?);
        let (mut pinned, _current) = (gpu.ctx.alloc_pinned::<u32>(1)?, gpu.ctx.enter()?);
        let (mut graph, mut exec) = (std::ptr::null_mut(), std::ptr::null_mut());

        raw!(cuStreamBeginCapture_v2(
            gpu.a.as_raw(),
            sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL
        ));
        gpu.a.fill(&mut x, 4).and(gpu.bump(&gpu.a, &x, 1)).and(gpu.a.copy(&x, &mut y))?;
        drop(dropped);
        refused(gpu.a.alloc::<u32>(1), "other code");
        refused(gpu.a.upload_into(&[1], &mut x), "other code");
        refused(gpu.a.copy(&x, &mut pinned), "other code");
        refused(gpu.a.record_event(), "other code");
        refused(gpu.a.synchronize(), "being captured");
        refused(gpu.ctx.synchronize(), "other code");
        refused(gpu.b.download(&y), "other code");
        refused(gpu.a.begin_capture(&CaptureOptions::new()), "already");
        assert_eq!(gpu.b.download(&gpu.b.upload(&[4u32])?)?, [4]);
        raw!(cuStreamEndCapture(gpu.a.as_raw(), &mut graph));

        raw!(cuGraphInstantiateWithFlags(&mut exec, graph, 0));
        gpu.a.with_ptrs((&mut x, &mut y), |_| raw!(cuGraphLaunch(exec, gpu.a.as_raw())))?;
        assert_eq!(gpu.b.download(&y)?, [5]);
        raw!(cuGraphExecDestroy(exec));
        raw!(cuGraphDestroy(graph));
        drop((x, y));
        gpu.ctx.synchronize()?;
        assert_eq!(gpu.ctx.pool_stats()?.used, 0);
        Ok(())
    });
}

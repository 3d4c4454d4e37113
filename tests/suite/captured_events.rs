//! Events that captures, replays and other code record.

use crate::support::*;

fn recorder(gpu: &Gpu, event: &Event) -> Result<GraphExec> {
    let graph = gpu.ctx.create_graph()?;
    graph.add_event_record(&[], event)?;
    graph.instantiate()
}

fn timers(gpu: &Gpu) -> Result<[Event; 2]> {
    let create = || gpu.ctx.create_event_with(EventFlags::TIMING);
    Ok([create()?, create()?])
}

#[test]
fn a_stream_does_not_join_by_an_event_that_a_replay_has_recorded_since() {
    anywhere(|gpu| {
        let (event, third) = (gpu.ctx.create_event()?, gpu.ctx.create_stream()?);
        let (mut exec, pinned) = (recorder(gpu, &event)?, gpu.ctx.alloc_pinned::<u32>(1)?);
        let guard = pinned.read()?;
        let graph = gpu.a.capture(|| {
            gpu.a.record(&event)?;
            replay(&mut exec, &third)?;
            gpu.b.wait(&event)?;
            assert_eq!(gpu.b.capture_status()?, CaptureStatus::Inactive);
            fails(gpu.b.fill(&mut pinned.shared_mut(), 1), ErrorKind::Busy, &["guard"]);
            fails(gpu.a.wait(&event), ErrorKind::RefusedInCapture, &["outside this capture"]);
            gpu.b.synchronize()
        })?;
        assert_eq!((guard[0], graph.node_count()?), (0, 0));
        Ok(())
    });
}

#[test]
fn a_stream_does_not_join_by_an_event_that_other_code_has_recorded_since() {
    anywhere(|gpu| {
        let (event, third) = (gpu.ctx.create_event()?, gpu.ctx.create_stream()?);
        let _current = gpu.ctx.enter()?;
        gpu.a.capture(|| {
            gpu.a.record(&event)?;
            raw!(cuEventRecord(event.as_raw(), third.as_raw()));
            fails(gpu.b.wait(&event), ErrorKind::RefusedInCapture, &["recorded the event again"]);
            gpu.b.synchronize()?;
            gpu.a.record(&event)?;
            gpu.b.wait(&event)?;
            assert_eq!(gpu.b.capture_status()?, CaptureStatus::Active);
            Result::<_>::Ok(())
        })?;
        fails(event.synchronize(), ErrorKind::RefusedInCapture, &["record_external"]);
        fails(gpu.b.wait(&event), ErrorKind::RefusedInCapture, &["record_external"]);
        raw!(cuEventRecord(event.as_raw(), third.as_raw()));
        Ok(gpu.b.wait(&event).and(event.synchronize())?)
    });
}

#[test]
fn a_stream_that_other_codes_event_pulls_into_a_capture_is_known_to_be_captured() {
    anywhere(|gpu| {
        let (event, _current) = (gpu.ctx.create_event()?, gpu.ctx.enter()?);
        let (mode, mut graph) =
            (sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED, std::ptr::null_mut());
        raw!(cuStreamBeginCapture_v2(gpu.a.as_raw(), mode));
        raw!(cuEventRecord(event.as_raw(), gpu.a.as_raw()));
        gpu.b.wait(&event)?;
        fails(gpu.b.synchronize(), ErrorKind::RefusedInCapture, &[]);
        raw!(cuStreamEndCapture(gpu.a.as_raw(), &mut graph));
        raw!(cuGraphDestroy(graph));
        Ok(gpu.b.synchronize()?)
    });
}

#[test]
fn a_replay_that_waits_for_a_captured_event_is_refused() {
    anywhere(|gpu| {
        let (event, waiter, outer) =
            (gpu.ctx.create_event()?, gpu.ctx.create_graph()?, gpu.ctx.create_graph()?);
        waiter.add_event_wait(&[], &event)?;
        outer.add_child(&[], &waiter)?;
        for graph in [waiter.try_clone()?, outer] {
            let mut exec = graph.instantiate()?;
            gpu.a.capture(|| {
                gpu.a.record(&event)?;
                fails(
                    replay(&mut exec, &gpu.b),
                    ErrorKind::RefusedInCapture,
                    &["waits for an event"],
                );
                assert_eq!(gpu.b.capture_status()?, CaptureStatus::Inactive);
                Result::<_>::Ok(())
            })?;
            gpu.a.record(&event)?;
            replay(&mut exec, &gpu.b)?;
        }
        Ok(gpu.b.synchronize()?)
    });
}

#[test]
fn captured_timers_name_the_remedy_and_work_once_a_replay_has_recorded_them() {
    anywhere(|gpu| {
        let [start, end] = timers(gpu)?;
        run_once(&gpu.a.capture(|| gpu.a.record(&start).and(gpu.a.record(&end)))?, &gpu.a)?;
        fails(end.duration_since(&start), ErrorKind::RefusedInCapture, &["record_external"]);
        replay(&mut recorder(gpu, &start)?, &gpu.a)?;
        gpu.stall(&gpu.a)?;
        replay(&mut recorder(gpu, &end)?, &gpu.a)?;
        assert!(end.duration_since(&start)?.as_millis() >= 50);
        Ok(())
    });
}

#[test]
fn each_replay_records_external_events_also_after_an_update() {
    anywhere(|gpu| {
        let capture = |[start, end]: &[Event; 2], microseconds: u32| {
            gpu.a.capture(|| {
                gpu.a.record_external(start)?;
                gpu.run(&gpu.a, "spin", (microseconds,))?;
                gpu.a.record_external(end)
            })
        };
        let (first, second) = (timers(gpu)?, timers(gpu)?);
        let mut exec = capture(&first, 20_000)?.instantiate()?;
        for _ in 0..2 {
            gpu.a.capture(|| first.iter().try_for_each(|event| gpu.a.record(event)))?;
            replay(&mut exec, &gpu.b)?;
            assert!(first[1].duration_since(&first[0])?.as_millis() >= 19);
        }
        drop(first);
        exec.update(&capture(&second, 40_000)?)?;
        replay(&mut exec, &gpu.b)?;
        assert!(second[1].duration_since(&second[0])?.as_millis() >= 39);
        Ok(())
    });
}

#[test]
fn an_external_event_signals_other_streams_from_the_middle_of_a_replay() {
    anywhere(|gpu| {
        let (event, mut word) = (gpu.ctx.create_event()?, gpu.a.zeros::<u32>(1)?);
        let (mut copy, (finish, finished)) =
            (gpu.b.zeros::<u32>(1)?, std::sync::mpsc::channel::<()>());
        gpu.ctx.synchronize()?;
        let graph = gpu.a.capture(|| {
            gpu.stall(&gpu.a)?;
            gpu.a.fill(&mut word, 7)?;
            gpu.a.record_external(&event)?;
            fails(gpu.a.wait(&event), ErrorKind::RefusedInCapture, &[]);
            gpu.a.launch_host_fn(move || {
                _ = finished.recv_timeout(std::time::Duration::from_secs(20))
            })
        })?;
        run_once(&graph, &gpu.a)?;
        gpu.b.wait(&event)?;
        // By its address, so that only the event orders it.
        gpu.run(&gpu.b, "mix", (&mut copy, word.as_ptr(), 0u32, 1u32))?;
        assert_eq!((gpu.b.download(&copy)?, gpu.a.is_done()?), (vec![7], false));
        drop(finish);
        // Outside a capture it is an ordinary record.
        gpu.a.record_external(&event)?;
        event.synchronize()?;
        assert!(gpu.a.is_done()?);
        Ok(())
    });
}

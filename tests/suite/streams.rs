//! Streams and events.

use std::time::Duration;

use crate::support::*;

#[test]
fn a_stream_has_the_priority_asked_for_within_the_range() {
    anywhere(|gpu| {
        let range = gpu.ctx.stream_priorities()?;
        let with = |priority| {
            gpu.ctx.create_stream_with(&StreamOptions::new().priority(priority))?.priority()
        };
        assert!(range.start() < range.end());
        assert_eq!([gpu.a.priority()?, with(-1)?, with(-1000)?], [0, -1, *range.start()]);
        Ok(())
    });
}

#[test]
fn streams_and_events_can_be_queried_and_waited_for() {
    anywhere(|gpu| {
        let never_recorded = gpu.ctx.create_event_with(EventFlags::BLOCKING_SYNC)?;
        assert!(never_recorded.is_done()?);
        let gate = gpu.gate(&gpu.a)?;
        let event = gpu.a.record_event()?;
        gpu.b.wait(&never_recorded)?;
        gpu.b.synchronize()?;
        gpu.b.wait_for_stream(&gpu.a)?;
        assert_eq!([gpu.a.is_done()?, gpu.b.is_done()?, event.is_done()?], [false; 3]);
        drop(gate);
        gpu.b.synchronize()?;
        assert_eq!([gpu.a.is_done().and(gpu.b.is_done())?, event.is_done()?], [true; 2]);
        Ok(())
    });
}

#[test]
fn events_time_the_work_between_them() {
    anywhere(|gpu| {
        let timer = || gpu.ctx.create_event_with(EventFlags::TIMING);
        let (start, end) = (timer()?, timer()?);
        fails(end.duration_since(&start), ErrorKind::InvalidInput, &["recorded"]);
        gpu.a.record(&start)?;
        gpu.stall(&gpu.a)?;
        gpu.a.record(&end)?;
        assert!(end.duration_since(&start)? >= Duration::from_millis(55));
        assert_eq!(start.duration_since(&end)?, Duration::ZERO);
        fails(gpu.a.record_event()?.duration_since(&start), ErrorKind::InvalidInput, &["TIMING"]);
        Ok(())
    });
}

#[test]
fn created_streams_do_not_wait_for_the_legacy_stream_but_their_buffers_do() {
    anywhere(|gpu| {
        let legacy = gpu.ctx.legacy_stream()?;
        let (buffer, other) = (legacy.zeros::<u32>(2)?, gpu.a.upload(&[3u32])?);
        let gate = gpu.gate(&legacy)?;
        gpu.bump(&legacy, &buffer, 5)?;
        assert_eq!(gpu.a.download(&other)?, [3]);
        gpu.bump(&gpu.a, &buffer, 1)?;
        drop(gate);
        assert_eq!(gpu.b.download(&buffer)?, [6, 6]);
        Ok(())
    });
}

#[test]
fn each_thread_has_its_own_stream_and_the_drivers_is_refused() {
    anywhere(|gpu| {
        let own = || gpu.ctx.thread_stream().unwrap();
        let ((first, again), other) =
            (on_another_thread(|| (own(), own())), on_another_thread(own));
        assert!(first == again && first != other);
        // SAFETY: the handle is always valid.
        fails(
            unsafe { Stream::borrow_raw(&gpu.ctx, sys::CU_STREAM_PER_THREAD) },
            ErrorKind::InvalidInput,
            &["thread_stream"],
        );
        Ok(())
    });
}

#[test]
fn a_borrowed_stream_shares_its_state_and_is_not_destroyed() {
    anywhere(|gpu| {
        let (_current, mut foreign) = (gpu.ctx.enter()?, std::ptr::null_mut());
        raw!(cuStreamCreate(&mut foreign, 1));
        // SAFETY: each stream outlives its handle.
        let borrow = |raw| unsafe { Stream::borrow_raw(&gpu.ctx, raw) };
        assert_eq!(
            (borrow(gpu.a.as_raw())?, borrow(std::ptr::null_mut())?),
            (gpu.a.clone(), gpu.ctx.legacy_stream()?)
        );

        let buffer = gpu.a.zeros::<u32>(1)?;
        gpu.stall(&borrow(foreign)?)?;
        gpu.bump(&borrow(foreign)?, &buffer, 4)?;
        raw!(cuStreamDestroy_v2(foreign));
        assert_eq!(gpu.a.download(&buffer)?, [4]);
        Ok(())
    });
}

#[test]
fn a_blocking_stream_is_in_order_with_stream_0() {
    anywhere(|gpu| {
        let stream = gpu.ctx.create_stream_with(&StreamOptions::new().blocking(true))?;
        let (buffer, _current) = (stream.zeros::<u32>(1)?, gpu.ctx.enter()?);
        gpu.stall(&stream)?;
        gpu.bump(&stream, &buffer, 1)?;
        raw!(cuMemsetD32Async(buffer.as_ptr().as_raw(), 10, 1, std::ptr::null_mut()));
        gpu.bump(&stream, &buffer, 100)?;
        assert_eq!(stream.download(&buffer)?, [110]);
        Ok(())
    });
}

#[test]
fn the_legacy_stream_is_refused_while_a_blocking_one_is_captured() {
    anywhere(|gpu| {
        let (stream, legacy) = (
            gpu.ctx.create_stream_with(&StreamOptions::new().blocking(true))?,
            gpu.ctx.legacy_stream()?,
        );
        let (buffer, other, dropped) =
            (stream.zeros::<u32>(1)?, legacy.zeros::<u32>(1)?, legacy.zeros::<u32>(2 << 20)?);
        let errors = handled_errors();
        let graph = stream.capture(|| {
            fails(gpu.bump(&legacy, &other, 1), ErrorKind::RefusedInCapture, &["blocking"]);
            fails(
                on_another_thread(|| legacy.synchronize()),
                ErrorKind::RefusedInCapture,
                &["captured"],
            );
            drop(dropped);
            gpu.bump(&stream, &buffer, 1)
        })?;
        run_once(&graph, &stream)?;
        assert_eq!([stream.download(&buffer)?, legacy.download(&other)?], [[1], [0]]);
        assert!(errors.lock().unwrap().is_empty(), "{errors:?}");
        Ok(())
    });
}

//! Whatever the host has seen finish is not waited for again, however the host learned it.

use std::sync::mpsc;

use crate::support::*;

type Way = fn(&Gpu, &Stream) -> Result<()>;

fn until(mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    while !is_done()? {
        std::thread::yield_now();
    }
    Ok(())
}

fn written_pinned(gpu: &Gpu, stream: &Stream) -> Result<PinnedSlice<u32>> {
    let mut pinned = gpu.ctx.alloc_pinned(1)?;
    stream.zero(&mut pinned).map(|()| pinned)
}

const WAYS: [(&str, Way); 15] = [
    ("synchronize", |_, stream| stream.synchronize()),
    ("is_done", |_, stream| until(|| stream.is_done())),
    ("the context", |gpu, _| gpu.ctx.synchronize()),
    ("an event", |_, stream| stream.record_event()?.synchronize()),
    ("a query of an event", |_, stream| {
        stream.record_event().and_then(|event| until(|| event.is_done()))
    }),
    ("timing", |gpu, stream| {
        let event = gpu.ctx.create_event_with(EventFlags::TIMING)?;
        stream.record(&event).and(event.duration_since(&event).map(drop))
    }),
    ("an awaited stream", |_, stream| pollster::block_on(stream.completion())),
    ("an awaited event", |_, stream| pollster::block_on(stream.record_event()?.completion())),
    ("a callback", |_, stream| {
        let (sender, receiver) = mpsc::channel();
        stream.add_callback(move |outcome| sender.send(outcome).unwrap())?;
        receiver.recv().unwrap()
    }),
    ("a host function", |_, stream| {
        let (sender, receiver) = mpsc::channel();
        stream.launch_host_fn(move || sender.send(()).unwrap()).map(|()| receiver.recv().unwrap())
    }),
    ("a download", |_, stream| stream.download(&stream.zeros::<u8>(1)?).map(drop)),
    ("a large download", |_, stream| stream.download(&stream.zeros::<u8>(5 << 20)?).map(drop)),
    ("a guard", |gpu, stream| written_pinned(gpu, stream)?.read().map(drop)),
    ("an awaited guard", |gpu, stream| {
        pollster::block_on(written_pinned(gpu, stream)?.read_async()).map(drop)
    }),
    ("free_sync", |_, stream| stream.zeros::<u8>(1)?.free_sync()),
];

/// Gives a stream that follows `writer`'s work so far.
type Join = fn(&Gpu, &Stream) -> Result<Stream>;

fn by_event(gpu: &Gpu, writer: &Stream) -> Result<Stream> {
    let stream = gpu.ctx.create_stream()?;
    stream.wait_for_stream(writer).map(|()| stream)
}

const JOINS: [(&str, Join); 5] = [
    ("no join", |_, writer| Ok(writer.clone())),
    ("an event", by_event),
    ("a stream that is gone", |gpu, writer| by_event(gpu, &by_event(gpu, writer)?)),
    ("a chain of streams", |gpu, writer| {
        (0..40).try_fold(writer.clone(), |last, _| by_event(gpu, &last))
    }),
    ("an automatic wait", |gpu, writer| {
        let stream = gpu.ctx.create_stream()?;
        gpu.bump(&stream, &writer.zeros::<u32>(1)?, 1).map(|()| stream)
    }),
];

#[test]
fn every_way_of_waiting_counts_through_every_join() {
    emulated(|gpu| {
        for ((way_name, way), (join_name, join)) in
            WAYS.iter().flat_map(|way| JOINS.map(|join| (way, join)))
        {
            let writer = gpu.ctx.create_stream()?;
            let buffer = writer.upload(&[7u32])?;
            way(gpu, &join(gpu, &writer)?)?;
            let waits = calls_to("cuStreamWaitEvent", || gpu.bump(&gpu.b, &buffer, 1))?;
            assert_eq!(
                (waits, gpu.b.download(&buffer)?),
                (0, vec![8]),
                "{way_name}, after {join_name}"
            );
        }
        Ok(())
    });
}

#[test]
fn a_read_does_not_wait_for_unrelated_work_after_a_finished_write() {
    anywhere(|gpu| {
        for (_, way) in WAYS {
            let writer = gpu.ctx.create_stream()?;
            let buffer = writer.upload(&[7u32])?;
            way(gpu, &by_event(gpu, &writer)?)?;
            let _gate = gpu.gate(&writer)?;
            assert_eq!(gpu.b.download(&buffer)?, [7]);
        }
        Ok(())
    });
}

#[test]
fn a_wait_for_the_context_covers_dropped_borrowed_and_green_streams() {
    emulated_as(Config::new().multiprocessors(32), |gpu| {
        let (buffer, green) = (gpu.a.zeros::<u32>(3)?, gpu.ctx.split(1, 16)?.0.remove(0));
        let (legacy, green) = (gpu.ctx.legacy_stream()?, green.create_stream()?);
        for (stream, word) in
            [&gpu.ctx.create_stream()?, &legacy, &green].into_iter().zip(buffer.chunks(1))
        {
            gpu.bump(stream, &word, 1)?;
        }
        gpu.ctx.synchronize()?;
        assert_eq!(calls_to("cuStreamWaitEvent", || gpu.bump(&gpu.b, &buffer, 1))?, 0);
        Ok(())
    });
}

#[test]
fn a_wait_for_an_earlier_point_says_nothing_of_a_later_join() {
    anywhere(|gpu| {
        let (buffer, third) = (gpu.a.zeros::<u32>(1)?, gpu.ctx.create_stream()?);
        let early = gpu.b.record_event()?;
        gpu.stall(&gpu.a)?;
        gpu.bump(&gpu.a, &buffer, 1)?;
        gpu.b.wait_for_stream(&gpu.a)?;
        third.wait(&early).and(early.synchronize())?;
        assert_eq!(third.download(&buffer)?, [1]);
        Ok(())
    });
}

#[test]
fn a_hub_of_many_streams_vouches_only_for_what_it_had_joined() {
    anywhere(|gpu| {
        let (buffer, reader) = (gpu.a.zeros::<u32>(1)?, gpu.ctx.create_stream()?);
        let workers = create_streams(gpu, 40)?;
        workers.iter().try_for_each(|worker| gpu.b.wait_for_stream(worker))?;
        reader.wait_for_stream(&gpu.b)?;
        gpu.stall(&workers[0])?;
        gpu.bump(&workers[0], &buffer, 1)?;
        gpu.b.wait_for_stream(&workers[0])?;
        assert_eq!(reader.download(&buffer)?, [1]);
        Ok(())
    });
}

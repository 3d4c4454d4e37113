//! The driver calls that many streams and views cost, counted on the emulator. The benchmark has their times.

use std::sync::Arc;

use crate::support::*;

#[test]
fn a_write_after_many_readers_waits_once_for_each() {
    emulated(|gpu| {
        let (readers, mut table) = (create_streams(gpu, 1000)?, gpu.a.zeros::<u32>(1)?);
        for _ in 0..2 {
            let (_gate, busy) = (gpu.gate(&gpu.b)?, gpu.b.record_event()?);
            readers.iter().try_for_each(|reader| reader.wait(&busy))?;
            readers
                .iter()
                .cycle()
                .take(3000)
                .try_for_each(|reader| reader.with_ptrs(&table, drop))?;
            assert_eq!(calls_to("cuStreamWaitEvent", || gpu.a.zero(&mut table))?, 1000);
        }
        Ok(())
    });
}

#[test]
fn a_fork_and_a_join_by_hand_need_no_further_wait() {
    emulated(|gpu| {
        const WORKERS: usize = 200;
        let (workers, rows) =
            (create_streams(gpu, WORKERS)?, [(); 2].map(|()| gpu.a.zeros::<u32>(WORKERS).unwrap()));
        let event = gpu.ctx.create_event()?;
        let round = |round: usize| {
            gpu.a.record(&event)?;
            for (index, worker) in workers.iter().enumerate() {
                worker.wait(&event)?;
                // It reads what another worker wrote in the round before.
                let (from, to) = ((index + 7) % WORKERS, rows[1 - round % 2].slice(index..=index));
                worker.copy(&rows[round % 2].slice(from..=from), &mut to.shared_mut())?;
            }
            workers.iter().try_for_each(|worker| worker.record(&event).and(gpu.a.wait(&event)))
        };
        assert_eq!(
            calls_to("cuStreamWaitEvent", || (0..3).try_for_each(round))?,
            3 * 2 * WORKERS as u64
        );
        Ok(())
    });
}

#[test]
fn thousands_of_declared_views_hold_off_exactly_their_own_bytes() {
    anywhere(|gpu| {
        let (buffer, pinned) = (gpu.a.zeros::<u32>(20_000)?, gpu.ctx.alloc_pinned::<u32>(20_000)?);
        let even = Vec::from_iter(buffer.chunks(1).step_by(2));
        gpu.a.synchronize()?;
        gpu.a.with_ptrs(Vec::from_iter(even.iter().map(DeviceView::shared_mut)), |ptrs| {
            on_another_thread(|| gpu.bump(&gpu.b, &buffer.slice(9_999..10_000), 1))?;
            gpu.stall(&gpu.a).and(gpu.run(&gpu.a, "store", (ptrs[5_000], 5u32)))
        })??;
        assert_eq!(on_another_thread(|| gpu.b.download(&buffer.slice(9_999..=10_000)))?, [1, 5]);

        let guards = (0..10_000)
            .map(|index| pinned.read_range(2 * index..=2 * index))
            .collect::<Result<Vec<_>>>()?;
        gpu.bump(&gpu.a, &pinned.slice(9_999..10_000), 1)?;
        fails(gpu.bump(&gpu.a, &pinned.slice(10_000..=10_000), 1), ErrorKind::Busy, &["guard"]);
        drop(guards);
        Ok(gpu.a.zero(&mut pinned.shared_mut())?)
    });
}

#[test]
fn small_uploads_on_a_thousand_busy_streams_do_not_block() {
    anywhere(|gpu| {
        let (streams, buffer) = (create_streams(gpu, 1000)?, gpu.a.zeros::<u32>(16 * 1000)?);
        gpu.a.upload(&[0u8])?.free_sync()?;
        let gate = gpu.gate(&gpu.a)?;
        let busy = gpu.a.record_event()?;
        for ((stream, part), index) in streams.iter().zip(buffer.chunks(16)).zip(0..) {
            stream.wait(&busy).and(stream.upload_into(&[index; 16], &mut part.shared_mut()))?;
        }
        gate.open();
        assert_eq!(
            gpu.b.download(&buffer)?,
            Vec::from_iter((0..16 * 1000).map(|index| index / 16))
        );
        Ok(())
    });
}

#[test]
fn small_uploads_on_many_streams_pin_one_chunk() {
    emulated(|gpu| {
        let (streams, buffer) = (create_streams(gpu, 100)?, gpu.a.zeros::<u32>(100)?);
        let _held =
            Vec::from_iter(streams.iter().map(|stream| cudrive_emulator::hold(stream.as_raw())));
        let upload = |(stream, word): (&Stream, DeviceView<'_, u32>)| {
            stream.upload_into(&[1], &mut word.shared_mut())
        };
        assert_eq!(
            calls_to("cuMemHostAlloc", || streams
                .iter()
                .zip(buffer.chunks(1))
                .try_for_each(upload))?,
            1
        );
        Ok(())
    });
}

#[test]
fn a_small_upload_does_not_block_when_no_staging_is_left() {
    anywhere(|gpu| {
        let ctx = &gpu.ctx;
        let (mut buffer, mut source) = (gpu.a.alloc::<u32>(4)?, [1, 2, 3, 4]);
        ctx.set_staging_limit(0)?;
        let gate = gpu.gate(&gpu.a)?;
        gpu.a.upload_into(&source, &mut buffer)?;
        source.fill(0);
        gate.open();
        assert_eq!(gpu.a.download(&buffer)?, [1, 2, 3, 4]);
        Ok(ctx.set_staging_limit(64 << 20)?)
    });
}

#[test]
fn values_that_wait_for_many_streams_cost_an_allocation_almost_no_queries() {
    emulated(|gpu| {
        let (streams, value) = (create_streams(gpu, 80)?, Arc::new(()));
        let mut held =
            Vec::from_iter(streams.iter().map(|stream| cudrive_emulator::hold(stream.as_raw())));
        streams.iter().try_for_each(|stream| stream.keep_alive(value.clone()))?;
        let allocate = || (0..160).try_for_each(|_| gpu.a.alloc::<u8>(1).map(drop));
        assert!(calls_to("cuEventQuery", allocate)? <= 10);

        drop(held.remove(40));
        streams[40].synchronize()?;
        assert_eq!(Arc::strong_count(&value), 80);
        drop(held);
        // cudrive learns nothing from this wait, so the allocations must find out by themselves.
        let _current = gpu.ctx.enter()?;
        raw!(cuCtxSynchronize());
        allocate()?;
        assert_eq!(Arc::strong_count(&value), 1);
        Ok(())
    });
}

#[test]
fn a_stream_that_the_host_never_waits_for_reuses_its_events() {
    emulated(|gpu| {
        let (mut slot, mut out, _current) =
            (gpu.a.zeros::<u32>(1)?, gpu.b.zeros::<u32>(1)?, gpu.ctx.enter()?);
        let rounds = || {
            (0..2000).try_for_each(|_| {
                raw!(cuCtxSynchronize());
                gpu.a.fill(&mut slot, 1).and(gpu.b.copy(&slot, &mut out))
            })
        };
        assert!(calls_to("cuEventCreate", rounds)? <= 80);
        Ok(())
    });
}

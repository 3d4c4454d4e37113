//! The user's own pools.

use std::sync::mpsc::channel;
use std::time::Duration;

use crate::support::*;

const MIB: usize = 1 << 20;

#[test]
fn a_pools_buffers_are_ordinary() {
    anywhere(|gpu| {
        let pool = gpu.ctx.create_pool(&PoolOptions::new())?;
        check_is_a_buffer(gpu, || gpu.a.alloc_in::<u32>(&pool, 64), AsView::as_view)
    });
}

#[test]
fn a_pools_buffers_outlive_its_handle() {
    anywhere(|gpu| {
        let make = || gpu.a.alloc_in::<u32>(&gpu.ctx.create_pool(&PoolOptions::new())?, 64);
        check_is_a_buffer(gpu, make, AsView::as_view)
    });
}

#[test]
fn a_pool_can_be_dropped_during_a_capture() {
    anywhere(|gpu| check_drops_in_capture(gpu, || gpu.ctx.create_pool(&PoolOptions::new())));
}

fn live_pools() -> usize {
    cudrive_emulator::live_objects().iter().filter(|name| name.starts_with("pool")).count()
}

#[test]
fn no_pool_is_destroyed_before_its_frees() {
    emulated(|gpu| {
        let held = cudrive_emulator::hold(gpu.a.as_raw());
        drop(gpu.a.alloc_in::<u8>(&gpu.ctx.create_pool(&PoolOptions::new())?, 1)?);
        assert_eq!(live_pools(), 2);
        drop(held);
        gpu.a.synchronize()?;
        assert_eq!(live_pools(), 1);
        Ok(())
    });
}

#[test]
fn no_pool_is_destroyed_before_its_blocks() {
    test_harness::emulated_as(Config::new(), || {
        let ctx = Context::new(0)?;
        let (stream, graph) = (ctx.create_stream()?, ctx.create_graph()?);
        graph.add_fill(&[], &mut stream.alloc::<u8>(1)?, 0)?;
        graph.add_fill(
            &[],
            &mut stream.alloc_in::<u8>(&ctx.create_pool(&PoolOptions::new())?, 1)?,
            0,
        )?;
        let (raw, blocks) = graph.into_raw()?;
        raw!(cuGraphDestroy(raw));
        drop((stream, ctx));
        assert_eq!(live_pools(), 2);
        drop(blocks);
        assert_eq!(live_pools(), 0);
        Ok(())
    });
}

/// As a plugin does that opens the context for each call, while its host keeps it.
#[test]
fn a_stream_can_outlast_the_contexts_handles_and_their_pools() {
    test_harness::isolated(|| {
        let device = Device::new(0)?.as_raw();
        raw!(cuDevicePrimaryCtxRetain(&mut std::ptr::null_mut(), device));
        for _ in 0..20 {
            let stream = Context::new(0)?.legacy_stream()?;
            let buffer = stream.zeros::<u8>(1)?;
            stream.record_event()?.synchronize()?;
            stream.add_callback(|_| std::thread::sleep(Duration::from_millis(2)))?;
            buffer.free_async()?;
        }
        raw!(cuDevicePrimaryCtxRelease_v2(device));
        Ok(())
    });
}

#[test]
fn the_end_of_a_context_waits_for_a_stream_only_if_a_free_is_queued_there() {
    test_harness::emulated_as(Config::new(), || {
        let device = Device::new(0)?.as_raw();
        raw!(cuDevicePrimaryCtxRetain(&mut std::ptr::null_mut(), device));
        for frees in [true, false] {
            let stream = Context::new(0)?.create_stream()?;
            drop(stream.alloc::<u8>(1)?);
            stream.synchronize()?;
            let (held, (ran, outcome)) = (cudrive_emulator::hold(stream.as_raw()), channel());
            stream.add_callback(move |result| _ = ran.send(result))?;
            if frees {
                drop(stream.alloc::<u8>(1)?);
                std::thread::spawn(|| (std::thread::sleep(Duration::from_millis(50)), drop(held)));
                drop(stream);
                outcome.try_recv()??;
            } else {
                drop((stream, held));
                outcome.recv()??;
            }
            assert_eq!(live_pools(), 0);
        }
        raw!(cuDevicePrimaryCtxRelease_v2(device));
        Ok(())
    });
}

#[test]
fn a_pool_counts_keeps_and_gives_back_its_memory() {
    anywhere(|gpu| {
        let (pool, before) =
            (gpu.ctx.create_pool(&PoolOptions::new())?, gpu.ctx.pool_stats()?.used);
        let reserved_after_a_use = || -> Result<usize> {
            drop(gpu.a.alloc_in::<u8>(&pool, MIB)?);
            gpu.a.synchronize().and_then(|()| Ok(pool.stats()?.reserved))
        };
        let buffer = gpu.a.alloc_in::<u8>(&pool, 3 * MIB)?;
        assert_eq!((pool.stats()?.used, gpu.ctx.pool_stats()?.used), (3 * MIB, before));
        buffer.free_sync()?;
        assert!(reserved_after_a_use()? >= 3 * MIB);
        assert_eq!((pool.stats()?.used, pool.stats()?.peak_used), (0, 3 * MIB));
        pool.trim(0)?;
        assert_eq!(pool.stats()?.reserved, 0);
        pool.set_retention(0)?;
        assert_eq!(reserved_after_a_use()?, 0);
        Ok(())
    });
}

#[test]
fn a_limit_holds_also_for_a_captures_scratch() {
    anywhere(|gpu| {
        let pool = gpu.ctx.create_pool(&PoolOptions::new().limit(32 * MIB))?;
        let too_much = || {
            _ = fails(
                gpu.a.alloc_in::<u8>(&pool, 100 * MIB),
                ErrorKind::OutOfMemory,
                &["104857600 bytes"],
            )
        };
        too_much();
        let (graph, scratch) = gpu.a.capture_with(&CaptureOptions::new(), || {
            too_much();
            let mut scratch = gpu.a.alloc_in::<u32>(&pool, 4)?;
            gpu.a.fill(&mut scratch, 9).map(|()| scratch)
        })?;
        run_once(&graph, &gpu.a)?;
        assert_eq!((gpu.a.download(&scratch)?, pool.stats()?.used), (vec![9; 4], 16));
        Ok(())
    });
}

#[test]
fn a_pool_goes_out_as_a_raw_handle_and_comes_back() {
    anywhere(|gpu| {
        let raw = gpu.ctx.create_pool(&PoolOptions::new())?.into_raw()?;
        // SAFETY: the pool is live until the second handle is dropped, which is last.
        let (borrowed, owned) =
            unsafe { (MemoryPool::borrow_raw(&gpu.ctx, raw), MemoryPool::from_raw(&gpu.ctx, raw)) };
        let buffer = gpu.a.alloc_in::<u8>(&borrowed, 100)?;
        fails(borrowed.into_raw(), ErrorKind::InvalidInput, &["pool"]);
        assert_eq!(owned.stats()?.used, buffer.len());
        Ok(buffer.free_sync()?)
    });
}

#[test]
fn a_device_without_pools_says_so() {
    emulated_as(Config::new().pools(false), |gpu| {
        fails(
            gpu.ctx.create_pool(&PoolOptions::new()),
            ErrorKind::Unsupported,
            &["no memory pools"],
        );
        Ok(())
    });
}

#[test]
fn a_driver_that_would_ignore_the_limit_says_so() {
    test_harness::emulated_as(Config::new().driver_version(12, 0), || {
        fails(
            Context::new(0)?.create_pool(&PoolOptions::new().limit(MIB)),
            ErrorKind::DriverTooOld,
            &["12.2", "12.0"],
        );
        Ok(())
    });
}

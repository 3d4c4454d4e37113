//! An allocation tries all memory that is free or about to be, and a failed one holds nothing.

use std::time::Duration;

use crate::support::*;

const MIB: usize = 1 << 20;

fn small_device(test: impl FnOnce(&Gpu) -> Outcome) {
    emulated_as(Config::new().memory(100 * MIB), test);
}

#[test]
fn a_refused_request_leaves_the_device_as_it_was() {
    test_harness::alone(|| {
        let gpu = Gpu::open(0)?;
        let (pool, before) = (gpu.ctx.create_pool(&PoolOptions::new())?, gpu.ctx.memory_info()?);
        for bytes in [before.total, 2 * before.total] {
            for refused in [
                gpu.a.alloc::<u8>(bytes + 1),
                gpu.a.alloc_in(&pool, bytes + 1),
                gpu.a.alloc_plain(bytes + 1),
            ] {
                fails(refused, ErrorKind::OutOfMemory, &["outside cudrive"]);
            }
        }
        let _held = gpu.a.alloc::<u8>(8 * MIB)?;
        fails(
            gpu.a.alloc::<u8>(before.total - MIB),
            ErrorKind::OutOfMemory,
            &[&format!("{} live", 8 * MIB)],
        );
        assert!(gpu.ctx.pool_stats()?.reserved <= 32 * MIB && pool.stats()?.reserved == 0);
        Ok(())
    });
}

#[test]
fn the_error_and_the_query_say_where_the_memory_is() {
    small_device(|gpu| {
        let (_current, mut foreign) = (gpu.ctx.enter()?, 0);
        raw!(cuMemAlloc_v2(&mut foreign, 30 * MIB));
        let pool = gpu.ctx.create_pool(&PoolOptions::new())?;
        let mut growable = gpu.ctx.alloc_growable::<u8>(4 * MIB)?;
        growable.grow_to(4 * MIB)?;
        let _live = (
            gpu.a.alloc::<u8>(MIB)?,
            gpu.a.alloc_plain::<u8>(2 * MIB)?,
            gpu.a.alloc_in::<u8>(&pool, 3 * MIB)?,
        );
        let _graph = gpu.a.capture(|| gpu.a.alloc::<u8>(20 * MIB).map(drop))?;
        drop((gpu.a.alloc::<u8>(MIB)?, gpu.a.alloc_in::<u8>(&pool, 5 * MIB)?));
        let MemoryUsage { live, graphs, cached, outside, free, total, peak, .. } =
            gpu.ctx.memory_usage()?;
        assert_eq!(
            [live, graphs, cached, outside, free, total, peak],
            [10, 20, 6, 30, 34, 100, 36].map(|mib| mib * MIB)
        );
        gpu.ctx.reset_peak_memory();
        assert_eq!(gpu.ctx.memory_usage()?.peak, 30 * MIB);

        gpu.a.synchronize()?;
        let words = [40, 10, 0, 20, 30].map(|mib| mib * MIB);
        let [free, live, cached, graphs, outside] = words;
        let place = format!(
            "with {free} of {total} free ({live} live, {cached} cached, {graphs} held by graphs, {outside} outside cudrive)"
        );
        fails(gpu.a.alloc::<u8>(41 * MIB), ErrorKind::OutOfMemory, &[&place]);
        raw!(cuMemFree_v2(foreign));
        Ok(())
    });
}

type Ask = fn(&Gpu) -> Result<()>;
const ASKS: [Ask; 5] = [
    |gpu| gpu.b.alloc::<u8>(80 * MIB).map(drop),
    |gpu| gpu.b.alloc_plain::<u8>(80 * MIB).map(drop),
    |gpu| gpu.ctx.alloc_physical(80 * MIB).map(drop),
    |gpu| gpu.b.alloc_in::<u8>(&gpu.ctx.create_pool(&PoolOptions::new())?, 80 * MIB).map(drop),
    |gpu| gpu.b.capture(|| gpu.b.alloc::<u8>(80 * MIB).map(drop)).map(drop),
];

#[test]
fn memory_that_is_cached_or_about_to_be_freed_is_found() {
    // Each leaves 60 MiB that is free once the held stream has run.
    let drops: [fn(&Gpu, &Stream) -> Result<()>; 6] = [
        |_, held| held.alloc::<u8>(60 * MIB).map(drop),
        |_, held| (0..30).map(|_| held.alloc::<u8>(2 * MIB)).collect::<Result<Vec<_>>>().map(drop),
        |gpu, held| held.with_ptrs(&gpu.a.alloc::<u8>(60 * MIB)?, drop),
        |gpu, held| held.keep_alive(gpu.a.alloc::<u8>(60 * MIB)?),
        |gpu, held| {
            run_once(
                &gpu.a.capture(|| gpu.a.zero(&mut gpu.a.alloc::<u8>(60 * MIB)?.slice_mut(..1)))?,
                held,
            )
        },
        |gpu, held| {
            let short_lived = gpu.ctx.create_stream()?;
            short_lived.wait_for_stream(held).and(short_lived.alloc::<u8>(60 * MIB).map(drop))
        },
    ];
    small_device(|gpu| {
        let (held, unrelated) = (gpu.ctx.create_stream()?, gpu.ctx.create_stream()?);
        let pairs = (0..ASKS.len()).flat_map(|ask| (0..drops.len()).map(move |drop| (ask, drop)));
        // A kept value is never dropped on a thread that is capturing.
        for (ask, leave_memory) in
            pairs.filter(|&pair| pair != (4, 3)).map(|(ask, drop)| (ASKS[ask], drops[drop]))
        {
            let (hold, gate) = (cudrive_emulator::hold(held.as_raw()), gpu.gate(&unrelated)?);
            unrelated.alloc::<u8>(5 * MIB)?;
            leave_memory(gpu, &held)?;
            std::thread::scope(|scope| {
                scope.spawn(|| (std::thread::sleep(Duration::from_millis(20)), drop(hold)));
                // Freeing plain memory waits for the device, and so for the gate.
                scope.spawn(|| (std::thread::sleep(Duration::from_millis(60)), gate.open()));
                ask(gpu)
            })?;
            gpu.ctx.synchronize()?;
        }
        Ok(gpu.ctx.synchronize()?)
    });
}

#[test]
fn it_waits_for_nothing_that_cannot_help() {
    small_device(|gpu| {
        let (flag, _live) = (gpu.ctx.alloc_pinned::<u32>(1)?, gpu.a.alloc::<u8>(60 * MIB)?);
        gpu.a.wait_value(&flag, Until::Equal(1))?;
        // If the test fails, freeing the flag would wait for ever.
        let mut flag = std::mem::ManuallyDrop::new(flag);
        gpu.a.keep_alive(vec![1u8]).and(gpu.a.upload(&[1u8; 100]))?;
        drop(gpu.a.alloc::<u8>(5 * MIB)?);
        let third = gpu.ctx.create_stream()?;
        let hold = cudrive_emulator::hold(third.as_raw());
        third.keep_alive(1u8)?;
        for ask in ASKS {
            fails(ask(gpu), ErrorKind::OutOfMemory, &[]);
        }
        let full = gpu.ctx.create_pool(&PoolOptions::new().limit(32 * MIB))?;
        let _all_of_it = gpu.b.alloc_in::<u8>(&full, 32 * MIB)?;
        fails(
            gpu.b.alloc_in::<u8>(&full, MIB),
            ErrorKind::OutOfMemory,
            &["a pool that is limited to 33554432"],
        );
        flag.write()?[0] = 1;
        drop((hold, std::mem::ManuallyDrop::into_inner(flag)));
        Ok(gpu.ctx.synchronize()?)
    });
}

#[test]
fn a_refused_allocation_leaves_its_capture_intact_and_no_larger() {
    small_device(|gpu| {
        let options = CaptureOptions::new().scratch(&gpu.ctx.create_scratch()?);
        let _live = gpu.a.alloc::<u8>(50 * MIB)?;
        let (graph, output) = gpu.a.capture_with(&options, || {
            fails(gpu.a.alloc::<u8>(60 * MIB), ErrorKind::OutOfMemory, &[]);
            gpu.a.zeros::<u8>(3 * MIB)
        })?;
        run_once(&graph, &gpu.a)?;
        assert_eq!(
            (gpu.a.download(&output.slice(..1))?, gpu.ctx.memory_usage()?.graphs),
            (vec![0], 4 * MIB)
        );
        Ok(())
    });
}

#[test]
fn any_stream_takes_over_a_full_pools_deferred_memory_without_blocking() {
    anywhere(|gpu| {
        let (pool, third) =
            (gpu.ctx.create_pool(&PoolOptions::new().limit(32 * MIB))?, gpu.ctx.create_stream()?);
        let gate = gpu.gate(&gpu.b)?;
        for stream in [&gpu.a, &gpu.b, &third] {
            gpu.use_new(&gpu.b, &stream.alloc_in::<u32>(&pool, 8 * MIB)?.slice(..1))?;
        }
        drop(gate);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU to itself, since it takes most of its memory"]
fn most_of_a_device_is_dropped_and_asked_for_again_at_once() {
    test_harness::alone(|| {
        let gpu = Gpu::open(0)?;
        let bytes = gpu.ctx.memory_info()?.free / 10 * 6;
        gpu.stall(&gpu.a).and(gpu.a.alloc::<u8>(bytes))?;
        gpu.b.alloc_plain::<u8>(bytes)?;
        gpu.stall(&gpu.a).and(gpu.a.alloc::<u8>(bytes))?;
        gpu.b.alloc::<u8>(bytes / 3 * 4)?;
        Ok(())
    });
}

#[test]
fn the_query_counts_memory_that_it_has_just_released_as_free() {
    small_device(|gpu| {
        let mut gate = Some(gpu.gate(&gpu.a)?);
        run_once(&gpu.a.capture(|| gpu.a.zeros::<u8>(20 * MIB).map(drop))?, &gpu.a)?;
        gate.take();
        while gpu.ctx.memory_usage().inspect(|usage| assert_eq!(usage.outside, 0))?.graphs > 0 {}
        Ok(())
    });
}

//! Small dropped buffers stay in the crate, and nothing but the driver calls shows it.

use test_harness::Backend;

use crate::support::*;

/// Runs on the emulator with the cache on, whatever the environment says.
pub fn cached(test: impl FnOnce(&Gpu) -> Outcome) {
    cached_on(|| Ok(cudrive_emulator::install().map(|()| Backend::Emulator)?), test);
}

/// As [`cached`], but on a GPU if there is one.
pub fn cached_anywhere(test: impl FnOnce(&Gpu) -> Outcome) {
    cached_on(|| Ok(test_harness::backend()), test);
}

fn cached_on(choose_backend: fn() -> Outcome<Backend>, test: impl FnOnce(&Gpu) -> Outcome) {
    test_harness::in_child("", &[("CUDRIVE_CHECK", "")], || {
        let backend = choose_backend()?;
        test(&Gpu::open(0)?)?;
        test_harness::check_clean(backend)
    });
}

/// Allocates and drops in an order that would permute a stack of free blocks.
fn step(stream: &Stream) -> Result<Vec<u64>> {
    let (mut live, mut addresses) = (std::collections::VecDeque::new(), Vec::new());
    for index in 0..30 {
        let buffer = stream.alloc::<u8>([100, 100, 4000, 100, 1 << 20][index % 5])?;
        addresses.push(buffer.as_ptr().as_raw());
        live.push_back(buffer);
        if index % 4 != 0 {
            live.pop_front();
        }
    }
    Ok(addresses)
}

#[test]
fn a_repeated_step_makes_no_driver_call_and_gets_the_same_addresses() {
    cached(|gpu| {
        let first = step(&gpu.a)?;
        for _ in 0..3 {
            assert_eq!(
                driver_calls(|| {
                    assert_eq!(step(&gpu.a)?, first);
                    Ok(())
                })?,
                []
            );
            gpu.a.synchronize()?;
        }
        Ok(())
    });
}

#[test]
fn the_next_buffer_of_a_block_follows_the_last_ones_uses() {
    anywhere(|gpu| {
        for reader in [&gpu.a, &gpu.b] {
            let (input, mut out) = (gpu.a.upload(&[7u32])?, reader.zeros::<u32>(1)?);
            gpu.stall(reader).and(gpu.mix(reader, &mut out, &input, 0))?;
            drop(input);
            let third = gpu.ctx.create_stream()?;
            third.fill(&mut gpu.a.alloc::<u32>(1)?, 9)?;
            assert_eq!(reader.download(&out)?, [7]);
        }
        Ok(())
    });
}

#[test]
fn statistics_trimming_and_giving_away_are_as_without_it() {
    cached(|gpu| {
        drop(gpu.a.alloc::<u8>(1000)?);
        let kept = gpu.a.alloc::<u8>(600)?;
        let stats = gpu.ctx.pool_stats()?;
        assert_eq!((stats.used, stats.peak_used), (600, 1000));
        assert_eq!(calls_to("cuMemFreeAsync", || kept.free_sync())?, 1);

        let span = gpu.a.alloc::<u8>(1000)?.into_raw()?;
        let _current = gpu.ctx.enter()?;
        raw!(cuMemFreeAsync(span.ptr().as_raw(), gpu.a.as_raw()));
        drop((gpu.a.zeros::<u8>(5)?, gpu.b.zeros::<u8>(5)?));
        gpu.ctx.synchronize().and(gpu.ctx.trim_pool(0))?;
        let stats = gpu.ctx.pool_stats()?;
        assert_eq!((stats.used, stats.reserved), (0, 0));
        Ok(())
    });
}

fn cached_blocks() -> usize {
    cudrive_emulator::live_objects()
        .iter()
        .filter(|object| object.contains("device allocation"))
        .count()
}

#[test]
fn it_keeps_to_its_limit_and_to_the_contexts_own_pool() {
    cached(|gpu| {
        let drop_many = |stream: &Stream| {
            (0..10).map(|_| stream.alloc::<u8>(1000)).collect::<Result<Vec<_>>>().map(drop)
        };
        gpu.ctx.set_block_cache_limit(4500)?;
        drop_many(&gpu.a).and(drop_many(&gpu.b))?;
        assert_eq!(cached_blocks(), 4);
        gpu.ctx.set_block_cache_limit(usize::MAX)?;
        drop((
            gpu.a.alloc::<u8>((4 << 20) + 1)?,
            gpu.a.alloc_in::<u8>(&gpu.ctx.create_pool(&PoolOptions::new())?, 1)?,
        ));
        assert_eq!(cached_blocks(), 0);

        let stream = gpu.ctx.create_stream()?;
        drop_many(&stream)?;
        assert_eq!(cached_blocks(), 10);
        drop(stream);
        assert_eq!(cached_blocks(), 0);
        Ok(())
    });
}

#[test]
fn sizes_and_streams_that_have_gone_out_of_use_make_way() {
    cached(|gpu| {
        gpu.ctx.set_block_cache_limit(100_000)?;
        (1..1000).try_for_each(|bytes| gpu.b.alloc::<u8>(bytes).map(drop))?;
        let rounds = || (0..200).try_for_each(|_| gpu.a.alloc::<u8>(90_000).map(drop));
        rounds()?;
        assert_eq!(calls_to("cuMemAllocFromPoolAsync", rounds)?, 0);
        Ok(())
    });
}

#[test]
fn the_variable_switches_it_off_and_a_misspelling_is_an_error() {
    for value in ["all", " ALL\r"] {
        test_harness::in_child(value, &[("CUDRIVE_CHECK", value)], || {
            cudrive_emulator::install()?;
            let gpu = Gpu::open(0)?;
            gpu.ctx.set_block_cache_limit(1 << 20)?;
            assert_eq!(calls_to("cuMemFreeAsync", || gpu.a.alloc::<u8>(1).map(drop))?, 1);
            Ok(())
        });
    }
    test_harness::in_child("misspelt", &[("CUDRIVE_CHECK", "al")], || {
        cudrive_emulator::install()?;
        fails(Context::new(0), ErrorKind::InvalidInput, &["CUDRIVE_CHECK is \"al\"", "\"all\""]);
        Ok(())
    });
}

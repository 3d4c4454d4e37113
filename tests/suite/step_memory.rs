//! A step's temporaries are ordinary allocations, and take little more than they do directly.

use crate::block_cache::cached_anywhere;
use crate::support::*;

const MIB: usize = 1 << 20;

/// Passes a word through buffers of these sizes, two of which live at a time.
fn relay(gpu: &Gpu, word: u32, sizes: &[usize]) -> Result<DeviceSlice<u32>> {
    sizes.iter().try_fold(gpu.a.upload(&[word])?, |last, bytes| {
        let mut next = gpu.a.alloc::<u32>(bytes / 4)?;
        gpu.a.copy(&last.slice(..1), &mut next.slice_mut(..1)).map(|()| next)
    })
}

#[test]
fn temporaries_take_at_most_a_tenth_more_than_directly() {
    cached_anywhere(|gpu| {
        let mut dice = fastrand::Rng::with_seed(1);
        let random = Vec::from_iter((0..25).map(|_| 4 * dice.usize(2 * MIB..8 * MIB)));
        let growing = Vec::from_iter((5..25).map(|step| step * MIB));
        let layers = [8 * MIB, 32 * MIB, 32 * MIB, 8 * MIB, 5 * MIB].repeat(5);
        for sizes in [vec![16 * MIB; 10], growing, random, layers, vec![MIB + 4; 10]] {
            let peak_of = |mut cache: Option<GraphCache>| {
                gpu.a.synchronize().and(gpu.ctx.trim_pool(0))?;
                let (pool, mut used) = (gpu.ctx.pool().unwrap().as_raw(), 0u64);
                let key = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH;
                raw!(cuMemPoolSetAttribute(pool, key, (&raw mut used).cast()));
                for word in 0..3 {
                    let work = || relay(gpu, word, &sizes);
                    let output =
                        cache.as_mut().map_or_else(work, |cache| step(cache, &gpu.a, work))?;
                    assert_eq!(gpu.a.download(&output.slice(..1))?, [word]);
                }
                raw!(cuMemPoolGetAttribute(pool, key, (&raw mut used).cast()));
                Result::<_>::Ok(used)
            };
            let (direct, cached) = (peak_of(None)?, peak_of(Some(GraphCache::new()))?);
            assert!(direct > 0 && cached as f64 <= 1.1 * direct as f64, "{cached} for {direct}");
            assert_eq!(gpu.ctx.pool_stats()?.used, 0);
        }
        Ok(())
    });
}

#[test]
fn large_temporaries_of_one_size_do_not_cut_a_chunk() {
    cached_anywhere(|gpu| {
        let mut cache = GraphCache::new();
        for word in 0..3 {
            let output = step(&mut cache, &gpu.a, || {
                let output = relay(gpu, word, &[16 * MIB; 20])?;
                assert_eq!(gpu.ctx.pool_stats()?.used, 16 * MIB);
                Ok(output)
            })?;
            assert_eq!(gpu.a.download(&output.slice(..1))?, [word]);
        }
        assert_eq!((cache.stats().replayed, cache.stats().cuts.free), (2 * 21, 0));
        Ok(())
    });
}

#[test]
fn any_allocation_gets_the_memory_that_a_step_has_dropped() {
    emulated_as(Config::new().memory(100 * MIB), |gpu| {
        let second_context = Context::new_private(0, ContextFlags::default())?.create_stream()?;
        let others: [&dyn Fn() -> Result<DeviceSlice<u8>>; 5] = [
            &|| second_context.alloc_plain(70 * MIB),
            &|| {
                gpu.a
                    .with_ptrs((), |()| {
                        let mut address = 0;
                        raw!(cuMemAlloc_v2(&mut address, 70 * MIB));
                        raw!(cuMemFree_v2(address));
                    })
                    .and(gpu.a.alloc(0))
            },
            &|| gpu.a.alloc(70 * MIB),
            &|| gpu.b.alloc_plain(70 * MIB),
            &|| on_another_thread(|| gpu.b.alloc(70 * MIB)),
        ];
        for other in others {
            step(&mut crate::step_neighbours::capturing_cache(), &gpu.a, || {
                gpu.use_new(&gpu.a, &gpu.a.alloc::<u32>(15 * MIB)?.slice(..1))?;
                other().map(drop)
            })?;
        }
        Ok(())
    });
}

#[test]
fn results_are_ordinary_buffers_that_outlive_later_steps_and_the_cache() {
    anywhere(|gpu| {
        let (mut cache, sizes) = (GraphCache::new(), [1000, 2000, 1000, 1000, 4 * 1001]);
        let results = (0..8).map(|word| step(&mut cache, &gpu.a, || relay(gpu, word, &sizes)));
        let results = results.collect::<Result<Vec<_>>>()?;
        drop(cache);
        for (result, word) in results.into_iter().zip(0..) {
            // SAFETY: the memory was just given away.
            let result = unsafe { DeviceSlice::from_raw(&gpu.b, result.into_raw()?) }?;
            gpu.a.synchronize()?;
            assert_eq!((result.len(), gpu.b.download(&result.slice(..1))?), (1001, vec![word]));
        }
        let make = || step(&mut GraphCache::new(), &gpu.a, || gpu.a.alloc::<u32>(65));
        check_is_a_buffer(gpu, make, |buffer| buffer.slice(..64))
    });
}

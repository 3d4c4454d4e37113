//! Allocating, viewing, filling, copying and freeing.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::{Pod, Zeroable};

use crate::support::*;

#[test]
fn a_buffer_tells_its_stream_length_bytes_and_address() {
    anywhere(|gpu| {
        let buffer = gpu.b.zeros::<f64>(5)?;
        assert_eq!(
            (buffer.stream(), buffer.len(), buffer.byte_len(), buffer.is_empty()),
            (&gpu.b, 5, 40, false)
        );
        assert_eq!(
            buffer.slice(2..).as_span(),
            DeviceSpan::new(buffer.as_ptr().wrapping_add(2), 3)
        );
        assert!(
            !buffer.as_ptr().is_null() && format!("{buffer:?}").starts_with("DeviceSlice<f64>")
        );
        assert_eq!(gpu.b.download(&buffer)?, [0.0; 5]);
        Ok(())
    });
}

#[test]
fn views_name_the_right_elements() {
    anywhere(|gpu| {
        let mut buffer = gpu.a.upload(&[0u16, 1, 2, 3, 4, 5, 6])?;
        assert_eq!(gpu.a.download(&buffer.slice(1..6).slice(1..=2))?, [2, 3]);
        let chunks = buffer.chunks(3).map(|chunk| gpu.a.download(&chunk));
        assert_eq!(chunks.collect::<Result<Vec<_>>>()?, [&[0, 1, 2][..], &[3, 4, 5], &[6]]);

        let (head, tail) = buffer.split_at_mut(3);
        gpu.a.copy(&head, &mut tail.into_split_at(1).1)?;
        assert_eq!(gpu.a.download(&gpu.b.duplicate(&buffer)?)?, [0, 1, 2, 3, 0, 1, 2]);
        buffer
            .chunks_mut(4)
            .zip([8, 9])
            .try_for_each(|(mut chunk, value)| gpu.a.fill(&mut chunk, value))?;
        gpu.a.zero(&mut buffer.slice_mut(3..5))?;
        assert_eq!(gpu.a.download(&buffer)?, [8, 8, 8, 0, 0, 9, 9]);
        Ok(())
    });
}

#[test]
fn casts_check_length_and_alignment() {
    anywhere(|gpu| {
        let mut bytes = gpu.a.upload(&[1u8, 0, 0, 0, 2, 0, 0, 0, 3])?;
        assert_eq!(gpu.a.download(&bytes.slice(..8).cast::<u32>()?)?, [1, 2]);
        gpu.a.fill(&mut bytes.slice_mut(4..8).cast_mut::<u16>()?, 0x0505)?;
        fails(bytes.cast::<u32>(), ErrorKind::InvalidInput, &["9 bytes", "u32"]);
        fails(bytes.slice(1..5).cast::<u32>(), ErrorKind::InvalidInput, &["aligned"]);
        fails(bytes.cast::<()>(), ErrorKind::InvalidInput, &[]);
        let bytes = bytes.into_cast::<u16>().unwrap_err().into_inner();
        assert_eq!(
            gpu.a.download(&bytes.into_cast::<[u8; 3]>().unwrap())?,
            [[1, 0, 0], [0, 5, 5], [5, 5, 3]]
        );
        Ok(())
    });
}

#[test]
fn fill_takes_any_value_at_any_offset() {
    fn check<T: Pod + PartialEq + std::fmt::Debug>(gpu: &Gpu, value: T) -> Outcome {
        for len in [1, 2, 37] {
            let mut buffer = gpu.a.zeros::<T>(len + 2)?;
            gpu.a.fill(&mut buffer.slice_mut(1..=len), value)?;
            let expected = [vec![T::zeroed()], vec![value; len], vec![T::zeroed()]].concat();
            assert_eq!(gpu.a.download(&buffer)?, expected);
        }
        Ok(())
    }
    anywhere(|gpu| {
        check(gpu, 7u8)
            .and(check(gpu, -2i16))
            .and(check(gpu, 1.5f32))
            .and(check(gpu, std::f64::consts::PI))?;
        check(gpu, [1u8, 2, 3])
            .and(check(gpu, [1u8, 2, 1, 2, 1, 2]))
            .and(check(gpu, [1u16, 2, 3]))
            .and(check(gpu, u128::MAX - 1))?;
        let mut bytes = gpu.a.zeros::<u8>(9)?;
        gpu.a.fill(&mut bytes.slice_mut(1..).cast_mut::<[u8; 4]>()?, [1, 2, 3, 4])?;
        assert_eq!(gpu.a.download(&bytes)?, [0, 1, 2, 3, 4, 1, 2, 3, 4]);
        Ok(())
    });
}

#[test]
fn every_copy_refuses_unequal_lengths_and_overlap() {
    anywhere(|gpu| {
        let (mut three, four) = (gpu.a.upload(&[1u8, 2, 3])?, gpu.a.zeros::<u8>(4)?);
        fails(gpu.a.copy(&four, &mut three), ErrorKind::InvalidInput, &["4 elements into 3"]);
        fails(
            gpu.a.upload_into(&[0; 2], &mut three),
            ErrorKind::InvalidInput,
            &["2 elements into 3"],
        );
        fails(
            gpu.a.download_into(&three, &mut [0; 4]),
            ErrorKind::InvalidInput,
            &["3 elements into 4"],
        );
        fails(
            gpu.a.copy(&three.slice(..2), &mut three.slice(1..).shared_mut()),
            ErrorKind::InvalidInput,
            &["overlap"],
        );
        assert_eq!(gpu.a.download(&three)?, [1, 2, 3]);
        Ok(())
    });
}

#[test]
fn sizes_and_ranges_that_overflow_are_refused() {
    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(C, align(512))]
    struct Page([u8; 512]);

    anywhere(|gpu| {
        for len in [(1 << 62) + 1, 1 << 61, usize::MAX] {
            fails(gpu.a.alloc::<f32>(len), ErrorKind::InvalidInput, &[&len.to_string(), "f32"]);
            fails(
                gpu.a.alloc_plain::<f32>(len).and(gpu.a.zeros::<f32>(len)),
                ErrorKind::InvalidInput,
                &[],
            );
            fails(gpu.ctx.alloc_pinned::<f32>(len), ErrorKind::InvalidInput, &[]);
        }
        fails(gpu.a.alloc::<Page>(1), ErrorKind::InvalidInput, &["aligned to 512"]);

        let (mut buffer, backwards) =
            (gpu.a.zeros::<f32>(4)?, std::ops::Range { start: 3, end: 2 });
        fails(buffer.try_slice(..=usize::MAX), ErrorKind::InvalidInput, &["4 elements"]);
        fails(buffer.try_slice_mut(1..(1 << 62) + 2), ErrorKind::InvalidInput, &[]);
        fails(buffer.try_slice(backwards), ErrorKind::InvalidInput, &["3..2"]);
        assert_eq!(buffer.try_slice(4..)?.len(), 0);
        let panics = |work: &dyn Fn()| catch_unwind(AssertUnwindSafe(work)).is_err();
        assert!(
            panics(&|| _ = buffer.slice(..5))
                && panics(&|| _ = buffer.split_at(5))
                && panics(&|| _ = buffer.chunks(0))
        );
        Ok(())
    });
}

fn use_empty_things(gpu: &Gpu) -> Outcome {
    let (mut empty, mut pinned) = (gpu.a.upload::<u32>(&[])?, gpu.ctx.alloc_pinned::<u32>(0)?);
    let (other, plain) = (gpu.a.zeros::<u32>(0)?, gpu.a.alloc_plain::<u32>(0)?);
    gpu.a.fill(&mut empty, 1)?;
    gpu.b.copy(&other, &mut empty)?;
    gpu.b.copy(&plain, &mut pinned)?;
    gpu.mix(&gpu.b, &mut empty, &other, 1)?;
    gpu.launch(&gpu.a, "store", LaunchConfig::for_elements(0), (&mut empty, 1u32))?;
    gpu.launch(&gpu.a, "store", LaunchConfig::new((5, 0, 1), 1), (&mut empty, 1u32))?;
    gpu.a.download_into(&empty, &mut [])?;
    assert_eq!((gpu.a.download(&gpu.a.duplicate(&empty)?)?, pinned.write()?.len()), (vec![], 0));
    assert_eq!(gpu.a.download(&gpu.a.upload(&[(); 3])?)?, [(); 3]);
    empty.free_sync()?;
    Ok(other.free_async()?)
}

#[test]
fn empty_buffers_and_grids_work_everywhere() {
    anywhere(|gpu| {
        use_empty_things(gpu)?;
        let graph = gpu.a.capture(|| use_empty_things(gpu))?;
        replay(&mut graph.instantiate()?, &gpu.a)?;
        assert_eq!(graph.node_count()?, 0);
        Ok(())
    });
}

#[test]
fn empty_buffers_and_grids_make_no_driver_call() {
    emulated(|gpu| {
        let before = cudrive_emulator::call_count();
        use_empty_things(gpu)?;
        assert_eq!(cudrive_emulator::call_count(), before);
        Ok(())
    });
}

#[test]
fn running_out_of_memory_says_how_much_and_the_next_allocation_works() {
    anywhere(|gpu| {
        let too_much = 8 * gpu.ctx.memory_info()?.total;
        for result in [gpu.a.alloc::<u8>(too_much), gpu.a.alloc_plain(too_much)] {
            let error =
                fails(result, ErrorKind::OutOfMemory, &[&format!("{too_much} bytes"), " free"]);
            assert!(!error.is_fatal());
        }
        assert_eq!(gpu.a.download(&gpu.a.zeros::<u8>(2)?)?, [0, 0]);
        Ok(())
    });
}

#[test]
fn memory_that_waits_for_a_replay_is_taken_back_before_running_out() {
    emulated_as(Config::new().memory(1000), |gpu| {
        let graph =
            gpu.a.capture(|| gpu.stall(&gpu.a).and_then(|()| gpu.a.zeros::<u8>(800).map(drop)))?;
        replay(&mut graph.instantiate()?, &gpu.a)?;
        drop(graph);
        assert_eq!(gpu.b.download(&gpu.b.upload(&[1u8; 800])?)?, [1; 800]);
        Ok(())
    });
}

#[test]
fn the_pool_keeps_freed_memory_until_trimmed_and_leaves_the_default_pool_alone() {
    anywhere(|gpu| {
        const BYTES: usize = 64 << 20;
        assert!(gpu.ctx.has_pools());
        let buffer = gpu.a.alloc::<u8>(BYTES)?;
        assert_eq!(gpu.ctx.pool_stats()?.used, BYTES);
        drop(buffer);
        gpu.a.synchronize()?;
        let stats = gpu.ctx.pool_stats()?;
        assert!(
            stats.used == 0 && stats.reserved >= BYTES && stats.peak_used == BYTES,
            "{stats:?}"
        );
        gpu.ctx.trim_pool(0)?;
        assert_eq!(gpu.ctx.pool_stats()?.reserved, 0);

        let (mut pool, mut threshold) = (std::ptr::null_mut(), 1u64);
        raw!(cuDeviceGetDefaultMemPool(&mut pool, 0));
        raw!(cuMemPoolGetAttribute(
            pool,
            sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
            (&raw mut threshold).cast()
        ));
        assert_eq!(threshold, 0);
        Ok(())
    });
}

#[test]
fn dropping_does_not_block_and_free_sync_does() {
    anywhere(|gpu| {
        let (dropped, freed, waited) =
            (gpu.a.zeros::<u32>(1)?, gpu.a.zeros::<u32>(1)?, gpu.a.zeros::<u32>(1)?);
        let gate = gpu.gate(&gpu.b)?;
        [&dropped, &freed].into_iter().try_for_each(|buffer| gpu.bump(&gpu.b, buffer, 1))?;
        drop(dropped);
        freed.free_async()?;
        gpu.a.synchronize()?;
        assert!(!gpu.b.is_done()?);
        drop(gate);

        gpu.stall(&gpu.b)?;
        let stalled = gpu.b.record_event()?;
        gpu.bump(&gpu.b, &waited, 1)?;
        waited.free_sync()?;
        assert!(stalled.is_done()?);
        assert_eq!(gpu.ctx.pool_stats()?.used, 0);
        gpu.a.synchronize().and(gpu.ctx.trim_pool(0))?;
        assert_eq!(gpu.ctx.pool_stats()?.reserved, 0);
        Ok(())
    });
}

#[test]
fn everything_works_on_a_device_with_no_pools() {
    emulated_as(Config::new().pools(false), |gpu| {
        assert_eq!((gpu.ctx.has_pools(), gpu.ctx.pool_stats()?), (false, PoolStats::default()));
        gpu.ctx.trim_pool(0)?;
        crate::contexts::use_everything(0, || {})?;
        crate::random_programs::run(gpu, 1, 2, 1500)
    });
}

#[test]
fn an_error_in_a_drop_goes_to_the_handler_and_not_to_the_next_call() {
    test_harness::emulated_messily(Config::new(), || {
        let (gpu, errors) = (Gpu::open(0)?, handled_errors());
        gpu.ctx.set_block_cache_limit(0)?;
        let (dropped, freed, _current) =
            (gpu.a.zeros::<u8>(1)?, gpu.a.zeros::<u8>(1)?, gpu.ctx.enter()?);
        // The context query and the change of capture mode come first.
        cudrive_emulator::fail_call(3, CUresult::CUDA_ERROR_UNKNOWN);
        drop(dropped);
        gpu.a.synchronize()?;
        cudrive_emulator::fail_call(3, CUresult::CUDA_ERROR_UNKNOWN);
        fails(freed.free_async(), ErrorKind::Driver, &["cuMemFreeAsync"]);
        assert_eq!(
            errors.lock().unwrap().iter().map(Error::function).collect::<Vec<_>>(),
            [Some("cuMemFreeAsync")]
        );
        Ok(())
    });
}

#[test]
fn generic_code_needs_no_bound_to_measure_slice_or_print_a_buffer() {
    fn describe<T>(buffer: &DeviceSlice<T>) -> (usize, usize, Context, String) {
        let view = buffer.slice(1..);
        (buffer.len(), view.len(), view.shared_mut().context().clone(), format!("{buffer:?}"))
    }
    anywhere(|gpu| {
        let (len, rest, context, text) = describe(&gpu.a.zeros::<u16>(3)?);
        assert!(
            (len, rest, &context) == (3, 2, &gpu.ctx) && text.starts_with("DeviceSlice<u16>"),
            "{text}"
        );
        assert_eq!(gpu.a.alloc::<u8>(0)?.as_view().context(), &gpu.ctx);
        Ok(())
    });
}

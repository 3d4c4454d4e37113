//! Pinned memory and its guards.

use crate::support::*;

#[test]
fn copies_do_not_block_and_a_guard_waits_for_them() {
    anywhere(|gpu| {
        let (mut up, mut down) =
            (gpu.ctx.alloc_pinned_from(&[1u32, 2, 3])?, gpu.ctx.alloc_pinned::<u32>(4)?);
        let (mut buffer, gate) = (gpu.a.alloc::<u32>(3)?, gpu.gate(&gpu.a)?);
        gpu.a.copy(&up, &mut buffer)?;
        gpu.stall(&gpu.b)?;
        gpu.b.copy(&buffer.slice(1..), &mut down.slice_mut(2..))?;
        // The device only reads this one.
        assert_eq!(*up.read()?, [1, 2, 3]);
        drop(gate);
        up.write()?.fill(9);
        assert_eq!(*down.read()?, [0, 0, 2, 3]);
        Ok(())
    });
}

#[test]
fn a_guard_on_one_range_leaves_the_rest_to_the_device() {
    anywhere(|gpu| {
        let (mut pinned, buffer) = (gpu.ctx.alloc_pinned::<u32>(4)?, gpu.a.upload(&[5u32, 6])?);
        let gate = gpu.gate(&gpu.a)?;
        gpu.a.copy(&buffer, &mut pinned.slice_mut(..2))?;
        pinned.write_range(2..)?.copy_from_slice(&[7, 8]);
        let tail = pinned.read_range(2..)?;
        gpu.bump(&gpu.a, &pinned.slice(..2), 10)?;
        fails(gpu.bump(&gpu.a, &pinned.slice(1..3), 10), ErrorKind::Busy, &["guard"]);
        fails(pinned.read_range(3..5), ErrorKind::InvalidInput, &[]);
        drop((tail, gate));
        assert_eq!(*pinned.read()?, [15, 16, 7, 8]);
        Ok(())
    });
}

#[test]
fn device_writes_and_replays_fail_while_the_host_reads() {
    anywhere(|gpu| {
        let (mut pinned, buffer) = (gpu.ctx.alloc_pinned::<u32>(1)?, gpu.a.upload(&[5u32])?);
        let mut exec = gpu.a.capture(|| gpu.a.copy(&buffer, &mut pinned))?.instantiate()?;
        // A recent use on this stream must not let the next one skip the check.
        gpu.a.fill(&mut pinned, 1)?;
        let guard = pinned.read()?;
        fails(replay(&mut exec, &gpu.a), ErrorKind::Busy, &["guard"]);
        fails(gpu.a.zero(&mut pinned.shared_mut()), ErrorKind::Busy, &[]);
        fails(gpu.a.with_ptrs(pinned.shared_mut(), drop), ErrorKind::Busy, &[]);
        assert_eq!((gpu.a.download(&gpu.a.duplicate(&pinned)?)?, &*guard), (vec![1], &[1][..]));
        drop(guard);
        replay(&mut exec, &gpu.a)?;
        assert_eq!(*pinned.read()?, [5]);
        Ok(())
    });
}

#[test]
fn a_replay_that_reads_fails_while_the_host_writes_and_then_sees_the_new_bytes() {
    anywhere(|gpu| {
        let (mut pinned, mut buffer) = (gpu.ctx.alloc_pinned::<u32>(1)?, gpu.a.zeros::<u32>(1)?);
        let mut exec = gpu.a.capture(|| gpu.a.copy(&pinned, &mut buffer))?.instantiate()?;
        let mut guard = pinned.write()?;
        guard[0] = 4;
        fails(replay(&mut exec, &gpu.a), ErrorKind::Busy, &[]);
        drop(guard);
        gpu.stall(&gpu.a)?;
        replay(&mut exec, &gpu.a)?;
        pinned.write()?[0] = 5;
        assert_eq!(gpu.a.download(&buffer)?, [4]);
        Ok(())
    });
}

#[test]
fn write_combined_memory_is_a_buffer() {
    anywhere(|gpu| {
        let mut staged = gpu.ctx.alloc_write_combined::<u32>(2)?;
        staged.write()?[1] = 4;
        assert_eq!(gpu.a.download(&gpu.a.duplicate(&staged)?)?, [0, 4]);
        check_is_a_buffer(gpu, || gpu.ctx.alloc_write_combined(64), AsView::as_view)
    });
}

#[test]
fn a_registered_vector_is_a_buffer() {
    test_harness::isolated(|| {
        let gpu = &Gpu::open(0)?;
        check_is_a_buffer(
            gpu,
            || gpu.ctx.register_pinned(vec![0; 64]).map_err(Refused::into_error),
            AsView::as_view,
        )
    });
}

#[test]
fn registered_vectors_stay_in_place_and_may_share_a_page() {
    anywhere(|gpu| {
        let vectors: Vec<Vec<u32>> = (0..8).map(|index| vec![index; 3]).collect();
        let starts: Vec<_> = vectors.iter().map(|vector| vector.as_ptr()).collect();
        let register = |vector| gpu.ctx.register_pinned(vector).map_err(Refused::into_error);
        let mut all = vectors.into_iter().map(register).collect::<Result<Vec<_>>>()?;
        while let Some(pinned) = all.pop() {
            gpu.stall(&gpu.a)?;
            gpu.bump(&gpu.a, &pinned, 10)?;
            let guard = pinned.read()?;
            assert_eq!(
                (&guard[..], guard.as_ptr()),
                (&[all.len() as u32 + 10; 3][..], starts[all.len()])
            );
        }
        assert!(register(Vec::new())?.read()?.is_empty());
        gives_back(register(vec![1])?.into_raw(), ErrorKind::InvalidInput, &[]);
        Ok(())
    });
}

#[test]
fn the_host_refills_one_slot_of_a_ring_while_a_later_copy_is_queued() {
    test_harness::isolated(|| {
        let gpu = &Gpu::open(0)?;
        let (mut ring, mut out) = (gpu.ctx.alloc_pinned::<u32>(2)?, gpu.a.zeros::<u32>(2)?);
        ring.write_range(..1)?[0] = 7;
        gpu.a.copy(&ring.slice(..1), &mut out.slice_mut(..1))?;
        let (copied, gate) = (gpu.a.record_event()?, gpu.gate(&gpu.a)?);
        gpu.a.copy(&ring.slice(1..), &mut out.slice_mut(1..))?;
        copied.synchronize()?;
        ring.write_range(..1)?[0] = 9;
        drop(gate);
        assert_eq!(gpu.a.download(&out)?, [7, 0]);
        Ok(())
    });
}

#[test]
fn a_vector_that_cannot_be_registered_comes_back() {
    emulated(|gpu| {
        let mut vector = vec![1u32, 2];
        for failing in 1.. {
            cudrive_emulator::fail_call(failing, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
            match gpu.ctx.register_pinned(vector) {
                Err(refused) => vector = refused.into_inner(),
                Ok(pinned) => {
                    cudrive_emulator::fail_call(0, CUresult::CUDA_SUCCESS);
                    assert!(failing > 2 && pinned.read()?[..] == [1, 2]);
                    break;
                }
            }
        }
        Ok(())
    });
}

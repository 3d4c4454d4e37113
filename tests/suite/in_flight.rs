//! What the host does to memory while a slow kernel keeps the device from getting to it.

use std::sync::Arc;

use crate::support::*;

#[test]
fn a_plain_slice_that_happens_to_be_pinned_is_done_with_on_return() {
    anywhere(|gpu| {
        for len in [4, 3 << 20] {
            let (mut pinned, mut buffer) =
                (gpu.ctx.alloc_pinned::<u8>(len)?, gpu.a.zeros::<u8>(len)?);
            let plain: &mut [u8] = &mut pinned.write()?;
            gpu.stall(&gpu.a)?;
            gpu.a.fill(&mut buffer, 7)?;
            gpu.a.download_into(&buffer, plain)?;
            assert!(*plain == vec![7; len]);

            plain.fill(8);
            gpu.stall(&gpu.a)?;
            gpu.a.upload_into(plain, &mut buffer)?;
            plain.fill(9);
            assert!(gpu.a.download(&buffer)? == vec![8; len]);
        }
        Ok(())
    });
}

#[test]
fn a_dropped_buffer_is_not_reused_while_another_stream_reads_it() {
    anywhere(|gpu| {
        for alloc in [Stream::alloc::<u32>, Stream::alloc_plain::<u32>] {
            let (mut input, mut result) = (alloc(&gpu.a, 64)?, gpu.b.zeros::<u32>(64)?);
            gpu.a.fill(&mut input, 5)?;
            gpu.stall(&gpu.b)?;
            gpu.mix(&gpu.b, &mut result, &input, 0)?;
            drop(input);
            gpu.a.fill(&mut alloc(&gpu.a, 64)?, 0xdead)?;
            assert_eq!(gpu.b.download(&result)?, [5; 64]);
        }
        Ok(())
    });
}

#[test]
fn pinned_memory_and_a_library_can_be_dropped_while_in_use() {
    anywhere(|gpu| {
        let (pinned, kernel) =
            (gpu.ctx.alloc_pinned_from(&[3u32])?, gpu.ctx.load_library(IMAGES)?.kernel("add_one")?);
        gpu.stall(&gpu.a)?;
        let mut buffer = gpu.a.duplicate(&pinned)?;
        drop(pinned);
        gpu.stall(&gpu.a)?;
        // SAFETY: the kernel updates one word.
        unsafe { gpu.a.launch(&kernel, threads(1), (&mut buffer, 1u32))? };
        drop(kernel);
        assert_eq!(gpu.a.download(&buffer)?, [4]);
        Ok(())
    });
}

#[test]
fn a_kept_value_outlives_the_work_before_it() {
    anywhere(|gpu| {
        let (witness, gate) = (Arc::new(()), gpu.gate(&gpu.a)?);
        gpu.a.keep_alive(witness.clone())?;
        gpu.b.synchronize()?;
        assert_eq!(Arc::strong_count(&witness), 2);
        drop(gate);
        gpu.a.synchronize()?;
        assert_eq!(Arc::strong_count(&witness), 1);
        Ok(())
    });
}

#[test]
fn forgetting_a_guard_keeps_the_device_off_and_harms_nothing() {
    anywhere(|gpu| {
        let (mut pinned, buffer) = (gpu.ctx.alloc_pinned::<u32>(2)?, gpu.a.upload(&[1u32])?);
        gpu.stall(&gpu.a)?;
        gpu.a.copy(&buffer, &mut pinned.slice_mut(..1))?;
        std::mem::forget(pinned.write_range(1..)?);
        fails(gpu.a.zero(&mut pinned), ErrorKind::Busy, &[]);
        drop((pinned, buffer));
        Ok(gpu.a.synchronize()?)
    });
}

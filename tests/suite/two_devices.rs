//! Two contexts at once. Only the emulator is sure to have two devices.

use crate::support::*;

fn two(test: impl FnOnce(&Gpu, &Gpu) -> Outcome) {
    emulated(|first| test(first, &Gpu::open(1)?));
}

#[test]
fn another_context_stays_current_around_every_call_and_drop() {
    emulated(|gpu| {
        let _current = gpu.ctx.enter()?;
        crate::contexts::use_everything(1, || assert_eq!(current_context(), gpu.ctx.as_raw()))
    });
}

#[test]
fn copies_kernels_events_and_pinned_memory_work_across_contexts() {
    two(|first, second| {
        first.stall(&first.a)?;
        let mut source = first.a.upload(&[1u32, 2])?;
        let (copy, mut pinned) = (second.a.duplicate(&source)?, first.ctx.alloc_pinned::<u32>(2)?);
        first.a.zero(&mut source)?;
        first.bump(&second.b, &copy, 10)?;
        second.a.wait(&first.a.record_event()?)?;
        second.a.copy(&copy, &mut pinned)?;
        first.b.copy(&copy, &mut source)?;
        drop(copy);
        assert_eq!((&*pinned.read()?, first.a.download(&source)?), (&[11, 12][..], vec![11, 12]));
        Ok(())
    });
}

#[test]
fn what_cannot_cross_contexts_is_refused() {
    two(|first, second| {
        let (mut buffer, mut pinned) =
            (first.a.zeros::<u32>(1)?, first.ctx.alloc_pinned::<u32>(1)?);
        let mut exec = first.a.capture(|| first.bump(&first.a, &buffer, 1))?.instantiate()?;
        let wrong =
            |result, what| _ = fails(result, ErrorKind::WrongContext, &[what, "GPU 0", "GPU 1"]);
        wrong(second.bump(&second.a, &buffer, 1), "argument 0");
        wrong(second.a.fill(&mut buffer, 1), "buffer");
        wrong(second.a.upload_into(&[1], &mut buffer), "destination");
        wrong(second.a.download(&buffer).map(drop), "source");
        wrong(second.a.copy(&buffer, &mut pinned), "source");
        wrong(second.a.record(&first.ctx.create_event()?), "event");
        wrong(replay(&mut exec, &second.a), "graph");
        first.a.capture(|| {
            wrong(second.a.wait(&first.a.record_event()?), "capture");
            fails(
                first.a.copy(&second.a.zeros(1)?, &mut buffer),
                ErrorKind::RefusedInCapture,
                &["between GPUs"],
            );
            Result::<()>::Ok(())
        })?;
        // SAFETY: the stream outlives the call.
        fails(
            unsafe { Stream::borrow_raw(&second.ctx, first.a.as_raw()) },
            ErrorKind::WrongContext,
            &[],
        );
        assert_eq!(first.a.download(&buffer)?, [0]);
        Ok(())
    });
}

#[test]
fn a_graph_keeps_what_another_context_made_after_that_has_ended() {
    emulated(|first| {
        let (second, mut buffer) = (Gpu::open(1)?, first.a.zeros::<u32>(1)?);
        let pinned = second.ctx.alloc_pinned_from(&[4u32])?;
        let mut exec =
            first.a.capture(|| second.mix(&first.a, &mut buffer, &pinned, 1))?.instantiate()?;
        drop((second, pinned));
        replay(&mut exec, &first.a)?;
        drop(exec);
        assert_eq!(first.a.download(&buffer)?, [5]);
        Ok(())
    });
}

#[test]
fn peer_access_goes_one_way_and_is_ordered_across_contexts() {
    two(|near, far| {
        assert!(near.ctx.device().can_access_peer(far.ctx.device())?);
        for buffer in [far.a.alloc::<u32>(2)?, far.a.alloc_plain(2)?] {
            near.ctx.enable_peer_access(&far.ctx)?;
            far.stall(&far.a)?;
            far.a.fill(&mut buffer.shared_mut(), 1)?;
            near.bump(&near.a, &buffer, 1)?;
            let mut own = near.a.zeros::<u32>(2)?;
            let mut exec = near.a.capture(|| near.a.copy(&buffer, &mut own))?.instantiate()?;
            far.bump(&far.b, &buffer, 1)?;
            drop(buffer);
            replay(&mut exec, &near.b)?;
            assert_eq!(near.a.download(&own)?, [3, 3]);
            fails(far.bump(&far.a, &own, 1), ErrorKind::WrongContext, &["GPU 0", "GPU 1"]);
        }
        Ok(())
    });
}

#[test]
fn a_users_pool_is_opened_to_a_peer_by_itself() {
    two(|near, far| {
        let pool = far.ctx.create_pool(&PoolOptions::new())?;
        let mut buffer = far.a.alloc_in::<u32>(&pool, 2)?;
        fails(near.a.alloc_in::<u32>(&pool, 2), ErrorKind::WrongContext, &["pool"]);
        near.ctx.enable_peer_access(&far.ctx)?;
        fails(near.a.fill(&mut buffer, 1), ErrorKind::WrongContext, &[]);
        pool.grant_access(&near.ctx)?;
        drop(pool);
        near.a.fill(&mut buffer, 1)?;
        near.bump(&near.b, &buffer, 1)?;
        assert_eq!(far.a.download(&buffer)?, [2, 2]);
        Ok(())
    });
}

#[test]
fn devices_that_cannot_be_peers_say_so_and_still_copy() {
    emulated_as(Config::new().peers(false), |near| {
        let far = Gpu::open(1)?;
        fails(near.ctx.enable_peer_access(&far.ctx), ErrorKind::Unsupported, &["copy instead"]);
        assert!(far.ctx.create_pool(&PoolOptions::new())?.grant_access(&near.ctx).is_err());
        assert_eq!(near.a.download(&near.a.duplicate(&far.a.upload(&[7u32])?)?)?, [7]);
        Ok(())
    });
}

#[test]
fn another_contexts_buffer_can_be_declared_and_exported_and_is_ordered() {
    two(|near, far| {
        let mut buffer = far.a.zeros::<u32>(1)?;
        let gate = far.gate(&far.a)?;
        far.a.fill(&mut buffer, 1)?;
        near.a.with_ptrs(&buffer, |_| ())?;
        drop(near.b.export(&buffer)?);
        assert!(!near.a.is_done()? && !near.b.is_done()?);
        drop(gate);
        Ok(near.ctx.synchronize()?)
    });
}

#[test]
fn a_library_does_not_keep_alive_another_context_that_launched_its_kernel() {
    emulated(|gpu| {
        gpu.library.kernel("narrow")?;
        let before = cudrive_emulator::live_objects();
        let stream = Context::new_private(1, ContextFlags::default())?.create_stream()?;
        gpu.run(&stream, "narrow", ())?;
        stream.synchronize()?;
        drop(stream);
        assert_eq!(cudrive_emulator::live_objects(), before);
        Ok(())
    });
}

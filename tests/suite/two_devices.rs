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

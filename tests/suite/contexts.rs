//! Contexts: shared, kept alive, and never left current.

use std::sync::Arc;

use crate::support::*;

/// Makes and drops every kind of object, calling `check` after each step.
pub fn use_everything(ordinal: usize, check: impl Fn()) -> Outcome {
    macro_rules! checked {
        ($step:expr) => {
            ($step, check()).0
        };
    }
    let gpu = checked!(Gpu::open(ordinal)?);
    let mut x = checked!(gpu.a.upload(&[1u32; 4])?);
    let plain = checked!(gpu.b.alloc_plain::<u32>(4)?);
    let mut pinned = checked!(gpu.ctx.alloc_pinned::<u32>(4)?);
    checked!(gpu.b.fill(&mut plain.shared_mut(), 5)?);
    let event = checked!(gpu.b.record_event()?);
    checked!(gpu.a.wait(&event)?);
    let graph = checked!(gpu.a.capture(|| checked!(gpu.mix(&gpu.a, &mut x, &plain, 1)))?);
    let mut exec = checked!(graph.instantiate()?);
    checked!(replay(&mut exec, &gpu.b)?);
    checked!(gpu.a.copy(&x, &mut pinned)?);
    assert_eq!(*checked!(pinned.read()?), [9; 4]);
    assert_eq!(checked!(gpu.b.download(&x)?), [9; 4]);
    checked!(gpu.a.with_ptrs(&x, |_| assert_eq!(current_context(), gpu.ctx.as_raw()))?);
    checked!(fails(
        gpu.launch(&gpu.a, "narrow", LaunchConfig::new(1, 128), ()),
        ErrorKind::InvalidLaunch,
        &[]
    ));
    checked!(gpu.ctx.synchronize()?);
    let objects: [Box<dyn Send>; 7] = [
        Box::new(gpu),
        Box::new(x),
        Box::new(plain),
        Box::new(pinned),
        Box::new(event),
        Box::new(graph),
        Box::new(exec),
    ];
    objects.into_iter().for_each(|object| checked!(drop(object)));
    Ok(())
}

#[test]
fn no_call_or_drop_leaves_a_context_current() {
    test_harness::anywhere(|| use_everything(0, || assert!(current_context().is_null())));
}

#[test]
fn a_guard_makes_it_current_even_if_other_code_changed_it() {
    anywhere(|gpu| {
        let guard = gpu.ctx.enter()?;
        use_everything(0, || assert_eq!(current_context(), gpu.ctx.as_raw()))?;
        raw!(cuCtxPushCurrent_v2(gpu.ctx.as_raw()));
        raw!(cuCtxPopCurrent_v2(&mut std::ptr::null_mut()));
        drop(guard);
        assert!(current_context().is_null());

        // A remembered answer would now be wrong.
        raw!(cuCtxSetCurrent(gpu.ctx.as_raw()));
        gpu.a.synchronize()?;
        raw!(cuCtxSetCurrent(std::ptr::null_mut()));
        assert_eq!(gpu.a.download(&gpu.a.upload(&[7u8])?)?, [7]);
        Ok(())
    });
}

#[test]
fn each_object_tells_its_context_and_two_handles_share_one() {
    anywhere(|gpu| {
        let (again, buffer) = (Context::new(0)?, gpu.a.zeros::<u8>(1 << 20)?);
        let (kernel, graph) = (gpu.library.kernel("spin")?, gpu.a.capture(|| gpu.stall(&gpu.a))?);
        let (event, pinned, exec) =
            (gpu.ctx.create_event()?, gpu.ctx.alloc_pinned::<u8>(1)?, graph.instantiate()?);
        let all = [
            gpu.a.context(),
            buffer.context(),
            kernel.context(),
            kernel.library().unwrap().context(),
            graph.context(),
        ];
        assert!(
            all.into_iter()
                .chain([event.context(), pinned.context(), exec.context()])
                .all(|ctx| *ctx == again)
        );
        assert_eq!(again.pool_stats()?.used, 1 << 20);
        assert_eq!(again.legacy_stream()?, gpu.ctx.legacy_stream()?);
        Ok(())
    });
}

#[test]
fn objects_outlive_the_handles_that_made_them() {
    test_harness::anywhere(|| {
        let (buffer, kernel) = {
            let gpu = Gpu::open(0)?;
            (gpu.a.upload(&[1u32])?, gpu.library.kernel("store")?)
        };
        // SAFETY: the kernel writes one word.
        unsafe { buffer.stream().launch(&kernel, threads(1), (buffer.shared_mut(), 2u32))? };
        drop(kernel);
        assert_eq!(buffer.stream().download(&buffer)?, [2]);
        Ok(())
    });
}

#[test]
fn the_end_of_a_context_releases_what_waits_for_queued_work() {
    test_harness::anywhere(|| {
        let (gpu, witness) = (Gpu::open(0)?, Arc::new(()));
        let graph =
            gpu.a.capture(|| gpu.stall(&gpu.a).and_then(|()| gpu.a.zeros::<u32>(4).map(drop)))?;
        graph.keep_alive(witness.clone());
        replay(&mut graph.instantiate()?, &gpu.a)?;
        gpu.a.keep_alive(witness.clone())?;
        drop((graph, gpu));
        assert_eq!(Arc::strong_count(&witness), 1);
        Ok(())
    });
}

#[test]
fn objects_can_be_dropped_while_their_thread_exits() {
    thread_local! {
        static LATE: std::cell::OnceCell<(DeviceSlice<u32>, GraphExec, Event)> = const { std::cell::OnceCell::new() };
    }
    test_harness::isolated(|| {
        let errors = handled_errors();
        on_another_thread(|| -> Outcome {
            // Touched first, so that it is destroyed after the crate's own thread-locals.
            LATE.with(|_| {});
            let gpu = Gpu::open(0)?;
            let stream = gpu.ctx.thread_stream()?;
            let buffer = stream.zeros(4)?;
            let mut exec = stream.capture(|| gpu.bump(&stream, &buffer, 1))?.instantiate()?;
            replay(&mut exec, &stream)?;
            let objects = (buffer, exec, stream.record_event()?);
            LATE.with(|late| late.set(objects).unwrap());
            Ok(())
        })?;
        assert_eq!(errors.lock().unwrap().len(), 0);
        Ok(())
    });
}

#[test]
fn a_context_that_is_made_current_stays_so_and_lives_as_long_as_the_thread() {
    test_harness::emulated(|| {
        on_another_thread(|| {
            let raw = Context::new(0).and_then(|ctx| ctx.make_current().map(|()| ctx.as_raw()))?;
            let other = Context::new(1)?;
            other.create_stream()?.synchronize()?;
            assert_eq!(current_context(), raw);
            raw!(cuCtxSynchronize());
            other.make_current()?;
            assert_eq!(current_context(), other.as_raw());
            Result::<()>::Ok(())
        })?;
        Ok(())
    });
}

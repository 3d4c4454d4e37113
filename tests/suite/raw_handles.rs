//! Giving handles away, taking them over, and borrowing them.

use std::ptr::null_mut;

use crate::support::*;

fn primary_context_is_active() -> bool {
    let mut active = 0;
    raw!(cuDevicePrimaryCtxGetState(0, &mut 0, &mut active));
    active != 0
}

#[test]
fn a_primary_context_is_one_context_however_it_is_reached() {
    test_harness::isolated(|| {
        // SAFETY: each is a live context, and the retain that was given away is taken back once.
        unsafe {
            assert_eq!(Context::borrow_current()?, None);
            fails(Context::borrow_raw(null_mut()), ErrorKind::InvalidInput, &["null"]);
            let raw = Context::new(0)?.into_raw()?;
            assert!(primary_context_is_active());
            let ctx = Context::borrow_raw(raw)?;
            assert_eq!(ctx.legacy_stream()?, Context::new(0)?.legacy_stream()?);
            assert_eq!(
                ctx.enter().and_then(|_current| Context::borrow_current())?.as_ref(),
                Some(&ctx)
            );
            drop((ctx, Context::from_raw(raw)?));
        }
        assert!(!primary_context_is_active() && current_context().is_null());
        assert_eq!(Device::from_raw(Device::new(0)?.as_raw())?.ordinal(), 0);
        fails(Device::from_raw(99), ErrorKind::NoDevice, &["99"]);
        Ok(())
    });
}

#[test]
fn a_created_context_is_borrowed_or_taken_over() {
    anywhere(|gpu| {
        let mut raw = null_mut();
        raw!(cuCtxCreate_v2(&mut raw, 0, 0));
        // SAFETY: it is live until the handle that took it over is dropped.
        let ctx = unsafe { Context::borrow_current()? }.unwrap();
        raw!(cuCtxPopCurrent_v2(&mut null_mut()));
        assert!(ctx != gpu.ctx && ctx.as_raw() == raw && Context::new(0)? == gpu.ctx);
        let stream = ctx.create_stream()?;
        let mut buffer = stream.upload(&[1u32])?;
        gpu.bump(&stream, &buffer, 2)?;
        assert_eq!(stream.download(&buffer)?, [3]);
        fails(gpu.a.zero(&mut buffer), ErrorKind::WrongContext, &["another context"]);
        fails(ctx.clone().into_raw(), ErrorKind::InvalidInput, &["borrowed"]);
        // SAFETY: nothing else destroys it.
        unsafe { Context::from_raw(Context::from_raw(raw)?.into_raw()?)? };
        Ok(())
    });
}

#[test]
fn streams_events_and_libraries_go_and_come_back() {
    anywhere(|gpu| {
        let (stream, event) =
            (gpu.ctx.create_stream()?, gpu.ctx.create_event_with(EventFlags::TIMING)?);
        let (library, kept) = (gpu.ctx.load_library(IMAGES)?, stream.clone());
        let raw = (stream.into_raw()?, event.into_raw()?, library.into_raw()?);
        fails(kept.into_raw(), ErrorKind::InvalidInput, &["given away already"]);
        // SAFETY: all three are live, and each is taken over once.
        unsafe {
            fails(
                Event::borrow_raw(&gpu.ctx, raw.1, EventFlags::TIMING).into_raw(),
                ErrorKind::InvalidInput,
                &["borrowed"],
            );
            fails(
                Library::borrow_raw(&gpu.ctx, raw.2)?.into_raw(),
                ErrorKind::InvalidInput,
                &["borrowed"],
            );
            let (stream, event) = (
                Stream::from_raw(&gpu.ctx, raw.0)?,
                Event::from_raw(&gpu.ctx, raw.1, EventFlags::TIMING),
            );
            let (library, mut buffer) =
                (Library::from_raw(&gpu.ctx, raw.2)?, stream.upload(&[1u32])?);
            let function = Kernel::borrow_raw_function(
                &gpu.ctx,
                library.kernel("add_one")?.as_raw_function(),
            )?;
            assert!(
                function.name() == "add_one"
                    && function.library().is_none()
                    && library.image().is_none()
            );
            fails(
                stream.launch(&function, threads(1), (&mut buffer, 1u64)),
                ErrorKind::ArgumentMismatch,
                &[],
            );
            run_once(
                &stream.capture(|| stream.launch(&function, threads(1), (&mut buffer, 1u32)))?,
                &stream,
            )?;
            stream.record(&event)?;
            assert_eq!(
                (event.duration_since(&event)?.as_nanos(), stream.download(&buffer)?),
                (0, vec![2])
            );
        }
        Ok(())
    });
}

#[test]
fn a_graph_and_an_executable_go_with_what_they_own() {
    anywhere(|gpu| {
        let mut out = gpu.a.zeros::<u32>(1)?;
        let graph = gpu.a.capture(|| gpu.mix(&gpu.a, &mut out, &gpu.a.upload(&[1u32])?, 0))?;
        let ((raw_exec, for_exec), (raw_graph, for_graph)) =
            (graph.instantiate()?.into_raw()?, graph.into_raw()?);
        let _newer = gpu.a.zeros::<u32>(1)?;
        // SAFETY: both are live with what they use, and each is taken over once.
        unsafe {
            gives_back(
                Graph::borrow_raw(&gpu.ctx, raw_graph).into_raw(),
                ErrorKind::InvalidInput,
                &["borrowed"],
            );
            gpu.a.with_ptrs(&mut out, |_| {
                GraphExec::borrow_raw(&gpu.ctx, raw_exec).launch(&gpu.a)
            })??;
            let (graph, mut exec) =
                (Graph::from_raw(&gpu.ctx, raw_graph), GraphExec::from_raw(&gpu.ctx, raw_exec));
            graph.keep_alive((for_exec, for_graph));
            let last = *graph.nodes()?.last().unwrap();
            assert_eq!(graph.kernel_node(last)?.name, "mix");
            fails(exec.set_enabled(last, false), ErrorKind::InvalidInput, &["another graph"]);
            gpu.b.with_ptrs(&mut out, |_| exec.launch(&gpu.b).and(run_once(&graph, &gpu.b)))??;
        }
        assert_eq!(gpu.a.download(&out)?, [13]);
        Ok(())
    });
}

#[test]
fn memory_of_each_kind_goes_and_comes_back_after_its_uses() {
    anywhere(|gpu| {
        for mut buffer in [gpu.a.alloc::<u32>(2)?, gpu.a.alloc_plain(2)?, gpu.a.alloc(0)?] {
            gpu.stall(&gpu.b)?;
            gpu.b.fill(&mut buffer, 4)?;
            let span = buffer.into_raw().unwrap();
            // SAFETY: it was given away on this stream.
            let back = unsafe { DeviceSlice::from_raw(&gpu.a, span)? };
            assert_eq!(gpu.ctx.create_stream()?.download(&back)?, vec![4; span.len()]);
        }
        for mut pinned in [gpu.ctx.alloc_pinned::<u32>(2)?, gpu.ctx.alloc_pinned(0)?] {
            gpu.stall(&gpu.b)?;
            gpu.b.fill(&mut pinned, 5)?;
            let elements = pinned.into_raw().unwrap();
            // SAFETY: it was just given away.
            unsafe {
                assert_eq!(elements.as_ref(), vec![5; elements.len()]);
                assert_eq!(
                    *PinnedSlice::<u32>::from_raw(&gpu.ctx, elements).read()?,
                    vec![5; elements.len()]
                );
            }
        }
        Ok(())
    });
}

#[test]
fn shared_memory_is_not_given_away_and_is_not_lost() {
    anywhere(|gpu| {
        let (mut buffer, mut pinned) = (gpu.a.upload(&[1u32])?, gpu.ctx.alloc_pinned::<u32>(1)?);
        let graph = gpu.a.capture(|| gpu.a.copy(&buffer, &mut pinned))?;
        buffer = gives_back(buffer.into_raw(), ErrorKind::Busy, &[]);
        pinned = gives_back(pinned.into_raw(), ErrorKind::Busy, &[]);
        run_once(&graph, &gpu.a)?;
        assert_eq!(*pinned.read()?, [1]);
        // SAFETY: the buffer outlives it.
        let borrowed = unsafe { DeviceSlice::borrow_raw(&gpu.a, buffer.as_span())? };
        gives_back(borrowed.into_raw(), ErrorKind::InvalidInput, &["borrowed"]);
        Ok(())
    });
}

#[test]
fn giving_reused_scratch_away_waits_for_the_uses_of_all_its_bytes() {
    emulated(|gpu| {
        let held = cudrive_emulator::hold(gpu.b.as_raw());
        let (_, small) = gpu.a.capture_with(&CaptureOptions::new(), || {
            let mut large = gpu.a.alloc::<u32>(1024)?;
            on_another_thread(|| gpu.b.fill(&mut large.slice_mut(512..), 1))?;
            drop(large);
            gpu.a.alloc::<u32>(4)
        })?;
        let (span, _current) = (small.into_raw()?, gpu.ctx.enter()?);
        raw!(cuMemFreeAsync(span.ptr().as_raw(), gpu.a.as_raw()));
        drop(held);
        gpu.ctx.synchronize()?;
        assert!(cudrive_emulator::take_reports().is_empty());
        Ok(())
    });
}

//! Limits, flags, private contexts and green contexts.

use crate::support::*;

/// Runs `test` in a process of its own, on a GPU or on an emulator with enough multiprocessors to divide.
pub fn isolated(test: impl FnOnce(&Gpu) -> Outcome) {
    if test_harness::is_child() {
        cudrive_emulator::configure(Config::new().multiprocessors(28));
    }
    test_harness::isolated(|| test(&Gpu::open(0)?));
}

#[test]
fn limits_and_flags_are_set_and_kernels_still_run() {
    isolated(|gpu| {
        gpu.ctx.set_limit(Limit::STACK_SIZE, 4096)?;
        gpu.ctx.set_limit(Limit::MALLOC_HEAP_SIZE, 16 << 20)?;
        gpu.ctx.set_cache_config(CacheConfig::PreferL1)?;
        assert_eq!(
            [gpu.ctx.limit(Limit::STACK_SIZE)?, gpu.ctx.limit(Limit::MALLOC_HEAP_SIZE)?],
            [4096, 16 << 20]
        );
        assert!(
            gpu.ctx
                .set_limit(Limit::STACK_SIZE, 1 << 40)
                .is_err_and(|error| error.to_string().contains("STACK_SIZE"))
        );
        for flags in
            [ContextFlags::BLOCKING_SYNC | ContextFlags::KEEP_LOCAL_MEMORY, ContextFlags::YIELD]
        {
            gpu.ctx.set_flags(flags)?;
            assert!(gpu.ctx.flags()?.contains(flags), "{flags:?} became {:?}", gpu.ctx.flags());
        }
        assert!(!gpu.ctx.flags()?.contains(ContextFlags::BLOCKING_SYNC));
        let count = gpu.a.zeros::<u32>(1)?;
        let graph = gpu.a.capture(|| {
            fails(gpu.ctx.set_limit(Limit::STACK_SIZE, 8192), ErrorKind::RefusedInCapture, &[]);
            gpu.bump(&gpu.a, &count, 1)
        })?;
        run_once(&graph, &gpu.a)?;
        assert_eq!(gpu.a.download(&count)?, [1]);
        Ok(())
    });
}

#[test]
fn two_ways_to_wait_are_refused() {
    anywhere(|gpu| {
        let both = ContextFlags::SPIN | ContextFlags::YIELD;
        fails(gpu.ctx.set_flags(both), ErrorKind::InvalidInput, &["more than one way"]);
        fails(Context::new_private(0, both), ErrorKind::InvalidInput, &["more than one way"]);
        Ok(())
    });
}

#[test]
fn a_private_context_has_its_own_memory_and_is_ordered_with_others() {
    isolated(|gpu| {
        let private = Gpu::within(Context::new_private(0, ContextFlags::BLOCKING_SYNC)?)?;
        assert!(current_context().is_null());
        assert!(
            !private.ctx.is_primary() && gpu.ctx.is_primary() && private.ctx != Context::new(0)?
        );
        assert!(private.ctx.flags()?.contains(ContextFlags::BLOCKING_SYNC));
        private.ctx.set_flags(ContextFlags::YIELD)?;
        assert!(private.ctx.flags()?.contains(ContextFlags::YIELD));

        let source = gpu.a.upload(&[1u32, 2])?;
        fails(
            private.bump(&private.a, &source, 1),
            ErrorKind::WrongContext,
            &["another context on GPU 0"],
        );
        gpu.stall(&gpu.a)?;
        gpu.bump(&gpu.a, &source, 10)?;
        let (copy, mut pinned) = (private.a.duplicate(&source)?, gpu.ctx.alloc_pinned::<u32>(2)?);
        drop(source);
        private.bump(&private.b, &copy, 100)?;
        private.a.copy(&copy, &mut pinned)?;
        drop((copy, private));
        assert_eq!(pinned.read()?[..], [111, 112]);
        Ok(())
    });
}

#[test]
fn a_private_context_can_end_during_anothers_capture() {
    isolated(|gpu| check_drops_in_capture(gpu, || Context::new_private(0, ContextFlags::empty())));
}

/// The multiprocessors that kernels on `stream` run on, eagerly and as its graph on another stream.
fn multiprocessors_used(gpu: &Gpu, stream: Stream) -> Result<[Vec<usize>; 2]> {
    let (mark, mut flags) =
        (gpu.ctx.load_library(FEATURES)?.kernel("mark_multiprocessor")?, gpu.a.zeros::<u32>(1024)?);
    let marked = |flags: &_| -> Result<_> {
        Ok(gpu
            .a
            .download::<u32>(flags)?
            .into_iter()
            .zip(0..)
            .filter(|pair| pair.0 > 0)
            .map(|pair| pair.1)
            .collect())
    };
    // SAFETY: there is a flag for each multiprocessor.
    let launch = |flags: &mut DeviceSlice<u32>| unsafe {
        stream.launch(&mark, LaunchConfig::new(1000, 1024), (flags,))
    };
    launch(&mut flags)?;
    let eager = marked(&flags)?;
    gpu.a.zero(&mut flags)?;
    let graph = stream.capture(|| launch(&mut flags))?;
    drop(stream);
    run_once(&graph, &gpu.a)?;
    Ok([eager, marked(&flags)?])
}

#[test]
fn green_contexts_keep_kernels_to_their_own_multiprocessors() {
    isolated(|gpu| {
        let total = gpu.ctx.device().attribute(DeviceAttribute::MULTIPROCESSOR_COUNT)? as u32;
        for (count, each) in [(0, 8), (1, 0), (2, total), (u32::MAX, u32::MAX)] {
            fails(gpu.ctx.split(count, each), ErrorKind::InvalidInput, &["multiprocessors"]);
        }
        let (parts, rest) = gpu.ctx.split(2, 8)?;
        let mut all = Vec::new();
        for part in parts.into_iter().chain(rest) {
            // SAFETY: it was just given away.
            let part = unsafe { GreenContext::from_raw(&gpu.ctx, part.into_raw()?)? };
            let (count, stream) = (part.multiprocessor_count() as usize, part.create_stream()?);
            drop(part);
            let [eager, replayed] = multiprocessors_used(gpu, stream)?;
            assert!(count >= 8 && eager.len() == count, "{eager:?} are not {count}");
            assert_eq!(eager, replayed);
            all.extend(eager);
        }
        all.sort_unstable();
        assert_eq!(all, Vec::from_iter(0..total as usize));
        Ok(())
    });
}

#[test]
fn a_green_stream_is_an_ordinary_one() {
    isolated(|gpu| {
        let green = || gpu.ctx.split(1, 8)?.0[0].create_stream();
        let other = Gpu { a: green()?, ..Gpu::open(0)? };
        check_is_a_buffer(&other, || other.a.alloc(64), AsView::as_view)?;
        let (stream, count) = (green()?, gpu.a.zeros::<u32>(1)?);
        gpu.stall(&stream)?;
        gpu.bump(&stream, &count, 1)?;
        drop(stream);
        assert_eq!(gpu.a.download(&count)?, [1]);
        Ok(())
    });
}

#[test]
fn a_green_context_can_end_during_a_capture() {
    isolated(|gpu| check_drops_in_capture(gpu, || gpu.ctx.split(1, 8)?.0[0].create_stream()));
}

#[test]
fn an_old_driver_says_what_green_contexts_need() {
    test_harness::emulated_as(Config::new().driver_version(12, 4), || {
        fails(Context::new(0)?.split(1, 8), ErrorKind::DriverTooOld, &["12.5", "12.4"]);
        Ok(())
    });
}

//! Importing and exporting memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::support::*;

/// Imports `buffer` on its stream, and counts the runs of a deleter that frees it.
fn import(
    buffer: DeviceSlice<u32>,
    read_only: bool,
) -> Result<(DeviceSlice<u32>, impl Fn() -> u32)> {
    let (runs, stream, span) =
        (Arc::new(AtomicU32::new(0)), buffer.stream().clone(), buffer.as_span());
    let counter = runs.clone();
    let deleter = Deleter::new(move || drop((buffer, counter.fetch_add(1, Ordering::SeqCst))));
    // SAFETY: the deleter owns the memory.
    let imported = unsafe {
        if read_only {
            stream.import_read_only(span, deleter)
        } else {
            stream.import(span, deleter)
        }
    }?;
    Ok((imported, move || runs.load(Ordering::SeqCst)))
}

#[test]
fn an_import_follows_its_streams_work_and_its_deleter_follows_its_last_use() {
    anywhere(|gpu| {
        let (mut source, mut out) = (gpu.a.alloc::<u32>(1)?, gpu.a.zeros::<u32>(1)?);
        gpu.stall(&gpu.a)?;
        gpu.a.fill(&mut source, 7)?;
        let ((imported, runs), gate) = (import(source, false)?, gpu.gate(&gpu.b)?);
        gpu.b.copy(&imported, &mut out)?;
        drop(imported);
        gpu.a.synchronize()?;
        assert_eq!(runs(), 0);
        drop(gate);
        assert_eq!((gpu.b.download(&out)?, runs()), (vec![7], 1));
        Ok(())
    });
}

#[test]
fn a_graph_owns_an_import_and_a_capture_survives_the_drop_of_another() {
    anywhere(|gpu| {
        let ((used, used_runs), (unused, unused_runs)) =
            (import(gpu.a.upload(&[3])?, true)?, import(gpu.b.alloc_plain(1)?, false)?);
        let mut out = gpu.a.zeros::<u32>(1)?;
        let graph = gpu.a.capture(|| gpu.a.copy(&used, &mut out).map(|()| drop((used, unused))))?;
        gpu.ctx.synchronize()?;
        assert_eq!((used_runs(), unused_runs()), (0, 1));
        run_once(&graph, &gpu.b)?;
        drop(graph);
        assert_eq!(gpu.b.download(&out)?, [3]);
        gpu.ctx.synchronize()?;
        assert_eq!(used_runs(), 1);
        Ok(())
    });
}

#[test]
fn nothing_safe_writes_a_read_only_import() {
    anywhere(|gpu| {
        let ((mut fixed, _), mut other) =
            (import(gpu.a.upload(&[3])?, true)?, gpu.a.zeros::<u32>(1)?);
        let graph = gpu.ctx.create_graph()?;
        let (fill, copy) = (
            graph.add_fill(&[], &mut other, 0)?,
            graph.add_copy(&[], &fixed, &mut gpu.a.alloc(1)?)?,
        );
        let mut exec = graph.instantiate()?;
        for result in [
            gpu.a.zero(&mut fixed),
            gpu.a.upload_into(&[1], &mut fixed),
            gpu.a.copy(&other, &mut fixed.cast::<u32>()?.shared_mut()),
            gpu.bump(&gpu.b, &fixed, 1),
            gpu.a.with_ptrs(&mut fixed, drop),
            gpu.a.export_mut(&mut fixed).map(drop),
            gpu.a.capture(|| gpu.a.zero(&mut fixed)).map(drop),
            graph.add_fill(&[], &mut fixed, 1).map(drop),
            graph.add_copy(&[], &other, &mut fixed).map(drop),
            gpu.add_mix(&graph, &[], &fixed, &other, 0).map(drop),
            exec.set_fill(fill, &mut fixed, 1),
            exec.set_copy(copy, &other, &mut fixed),
        ] {
            fails(result, ErrorKind::ReadOnly, &["read-only"]);
        }
        assert!(fixed.is_read_only() && !fixed.try_clone()?.is_read_only());
        assert_eq!(gpu.b.download(&fixed)?, [3]);
        // The import's owner holds the context, so only a later call can release it.
        drop((fixed, graph, exec));
        Ok(gpu.ctx.synchronize()?)
    });
}

#[test]
fn a_bad_import_is_refused_and_its_owner_is_dropped() {
    anywhere(|gpu| {
        let (buffer, owner, host) = (gpu.a.zeros::<u32>(4)?, Arc::new(()), [0u32; 4]);
        let start = buffer.as_ptr().as_raw();
        for (address, len, word) in [
            (start + 1, 1, "aligned"),
            (0, 1, "not all memory"),
            (host.as_ptr() as u64, 4, "not all memory"),
            (start, 1 << 48, "not all memory"),
            (start, usize::MAX, "more bytes"),
        ] {
            // SAFETY: it is refused.
            let result = unsafe {
                gpu.a.import(
                    DeviceSpan::<u32>::new(DevicePtr::from_raw(address), len),
                    owner.clone(),
                )
            };
            fails(result, ErrorKind::InvalidInput, &[word]);
        }
        // SAFETY: it has no elements.
        assert!(unsafe { gpu.a.import(DeviceSpan::<u32>::default(), owner.clone())? }.is_empty());
        gpu.a.synchronize()?;
        assert_eq!(Arc::strong_count(&owner), 1);
        Ok(())
    });
}

#[test]
fn another_gpus_memory_is_not_imported() {
    emulated(|gpu| {
        let far = Gpu::open(1)?.a.zeros::<u32>(1)?;
        // SAFETY: it is refused.
        fails(unsafe { gpu.a.import(far.as_span(), ()) }, ErrorKind::WrongContext, &["GPU 1"]);
        Ok(())
    });
}

#[test]
fn an_export_follows_earlier_work_and_later_work_and_the_free_follow_it() {
    anywhere(|gpu| {
        let third = gpu.ctx.create_stream()?;
        for is_dropped in [false, true] {
            let (mut buffer, mut seen) = (gpu.a.alloc::<u32>(1)?, gpu.a.zeros::<u32>(1)?);
            gpu.stall(&gpu.a)?;
            gpu.a.fill(&mut buffer, 1)?;
            let exported = gpu.b.export_mut(&mut buffer)?;
            let buffer = Some(buffer).filter(|_| !is_dropped);
            gpu.stall(&gpu.b)?;
            gpu.run(&gpu.b, "bump", (exported.as_span().ptr(), 1u32, 1u32))?;
            gpu.run(&gpu.b, "mix", (&mut seen, exported.as_span().ptr(), 0u32, 1u32))?;
            assert!(!exported.is_read_only());
            drop(exported);
            let newer = gpu.a.zeros::<u32>(1)?;
            buffer.iter().for_each(|buffer| assert_eq!(third.download(buffer).unwrap(), [2]));
            assert_eq!([gpu.b.download(&seen)?, gpu.b.download(&newer)?], [[2], [0]]);
        }
        Ok(())
    });
}

#[cfg(unix)]
#[test]
fn a_deleter_runs_once_when_its_buffer_is_dropped_at_exit() {
    static BUFFER: std::sync::Mutex<Option<DeviceSlice<u32>>> = std::sync::Mutex::new(None);
    extern "C" fn drop_buffer() {
        BUFFER.lock().unwrap().take();
    }
    // The driver's own handler runs before one that was registered earlier.
    for variant in ["before the driver's", "after the driver's"] {
        let output = test_harness::child_output(variant, &[], || {
            // SAFETY: the handler is a plain function.
            let register =
                |wanted| assert!(variant != wanted || unsafe { libc::atexit(drop_buffer) } == 0);
            register("after the driver's");
            test_harness::backend();
            let gpu = Gpu::open(0)?;
            let (source, stream) = (gpu.a.zeros::<u32>(1)?, gpu.a.clone());
            let span = source.as_span();
            let deleter = Deleter::new(move || {
                drop((source, std::io::Write::write_all(&mut std::io::stderr(), b"<deleted>")))
            });
            // SAFETY: the deleter owns the memory.
            let mut imported = unsafe { stream.import(span, deleter)? };
            stream.fill(&mut imported, 1)?;
            drop(gpu);
            *BUFFER.lock().unwrap() = Some(imported);
            register("before the driver's");
            Ok(())
        });
        if let Some(output) = output {
            assert!(
                output.status.success()
                    && String::from_utf8_lossy(&output.stderr).matches("<deleted>").count() == 1,
                "{variant}: {output:?}"
            );
        }
    }
}

#[test]
fn a_pinned_copy_is_awaited_without_waiting_for_later_work() {
    anywhere(|gpu| {
        let (source, mut pinned) = (gpu.a.upload(&[6u32])?, gpu.ctx.alloc_pinned::<u32>(1)?);
        let first_gate = gpu.gate(&gpu.a)?;
        gpu.a.copy(&source, &mut pinned)?;
        {
            let mut reading = std::pin::pin!(pinned.read_async());
            assert!(
                reading
                    .as_mut()
                    .poll(&mut std::task::Context::from_waker(std::task::Waker::noop()))
                    .is_pending()
            );
            let later_gate = gpu.gate(&gpu.a)?;
            first_gate.open();
            assert_eq!(*pollster::block_on(reading)?, [6]);
            drop(later_gate);
        }
        gpu.stall(&gpu.b)?;
        gpu.b.copy(&pinned, &mut source.shared_mut())?;
        pollster::block_on(pinned.write_async())?[0] = 9;
        assert_eq!(gpu.b.download(&source)?, [6]);
        Ok(())
    });
}

/// As another library would, on a stream that has forked already.
fn fill_after_fork(gpu: &Gpu, span: DeviceSpan<u32>) -> Result<()> {
    let _current = gpu.ctx.enter()?;
    gpu.b.wait_for_stream(&gpu.a)?;
    raw!(cuMemsetD32Async(span.ptr().as_raw(), 7, span.len(), gpu.a.as_raw()));
    Ok(())
}

#[test]
fn an_export_that_ends_in_a_capture_is_ordered_and_owned_by_the_graph() {
    anywhere(|gpu| {
        let [mut read, mut unread, mut copy] = [(); 3].map(|()| gpu.a.zeros::<u32>(4).unwrap());
        let exports = [gpu.a.export_mut(&mut read)?, gpu.a.export_mut(&mut unread)?];
        let graph = gpu.a.capture(|| {
            exports.iter().try_for_each(|export| fill_after_fork(gpu, export.as_span()))?;
            fill_after_fork(gpu, exports[0].as_span())?;
            on_another_thread(|| drop(exports));
            gpu.b.copy(&read, &mut copy)
        })?;
        let nodes = graph.nodes()?;
        assert!(graph.edges()?.contains(&(nodes[2], nodes[3])));
        drop((read, unread));
        run_once(&graph, &gpu.a)?;
        assert_eq!(gpu.a.download(&copy)?, [7; 4]);
        Ok(())
    });
}

#[test]
fn an_import_in_a_capture_follows_what_was_captured_on_its_stream() {
    anywhere(|gpu| {
        for read_only in [false, true] {
            let (foreign, mut copy) = (gpu.a.zeros::<u32>(4)?, gpu.a.zeros::<u32>(4)?);
            let graph = gpu.a.capture(|| {
                fill_after_fork(gpu, foreign.as_span())?;
                gpu.b.copy(&import(foreign, read_only)?.0, &mut copy)
            })?;
            assert_eq!(graph.edges()?.len(), 1);
            run_once(&graph, &gpu.a)?;
            assert_eq!(gpu.a.download(&copy)?, [7; 4]);
        }
        Ok(())
    });
}

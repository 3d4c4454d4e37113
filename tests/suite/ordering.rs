//! Memory follows its uses across streams, and costs nothing when it need not.

use crate::support::*;

#[test]
fn conflicting_uses_run_in_the_order_of_their_issue() {
    anywhere(|gpu| {
        let readers = [gpu.b.clone(), gpu.ctx.create_stream()?];
        gpu.stall(&gpu.a)?;
        let mut source = gpu.a.upload(&[1u32; 4])?;
        let mut results = [gpu.b.zeros::<u32>(4)?, gpu.b.zeros::<u32>(4)?];
        // Reads after a write, the first reader the slower.
        gpu.stall(&readers[0])?;
        gpu.stall(&readers[0])?;
        readers
            .iter()
            .zip(&mut results)
            .try_for_each(|(stream, result)| gpu.mix(stream, result, &source, 0))?;
        // A write after both reads, and a write after that.
        gpu.a.fill(&mut source, 2)?;
        gpu.mix(&readers[1], &mut source, &results[1], 0)?;
        assert_eq!([gpu.a.download(&results[0])?, gpu.a.download(&source)?], [[1; 4], [7; 4]]);
        Ok(())
    });
}

#[test]
fn a_use_after_an_event_is_not_covered_by_it() {
    anywhere(|gpu| {
        let buffer = gpu.a.zeros::<u32>(1)?;
        let event = gpu.a.record_event()?;
        gpu.stall(&gpu.a)?;
        gpu.bump(&gpu.a, &buffer, 1)?;
        gpu.b.wait(&event)?;
        event.synchronize()?;
        assert_eq!(gpu.b.download(&buffer)?, [1]);
        Ok(())
    });
}

#[test]
fn an_event_that_other_code_records_is_not_trusted() {
    anywhere(|gpu| {
        let (buffer, idle, _current) =
            (gpu.a.zeros::<u32>(1)?, gpu.ctx.create_stream()?, gpu.ctx.enter()?);
        gpu.stall(&gpu.a)?;
        gpu.bump(&gpu.a, &buffer, 1)?;
        let event = gpu.a.record_event()?;
        raw!(cuEventRecord(event.as_raw(), idle.as_raw()));
        gpu.b.wait(&event)?;
        event.synchronize()?;
        assert_eq!(gpu.b.download(&buffer)?, [1]);
        Ok(())
    });
}

#[test]
fn a_dropped_stream_is_still_waited_for() {
    anywhere(|gpu| {
        let (buffer, stream) = (gpu.a.zeros::<u32>(1)?, gpu.ctx.create_stream()?);
        gpu.stall(&stream)?;
        gpu.bump(&stream, &buffer, 1)?;
        drop(stream);
        assert_eq!(gpu.a.download(&buffer)?, [1]);
        Ok(())
    });
}

#[test]
fn readers_and_disjoint_views_do_not_wait_for_one_another() {
    anywhere(|gpu| {
        let (weights, mut slab) = (gpu.a.upload(&[1u32; 2])?, gpu.a.zeros::<u32>(4)?);
        gpu.a.synchronize()?;
        let ((mut left, mut right), gate) = (slab.split_at_mut(2), gpu.gate(&gpu.a)?);
        gpu.mix(&gpu.a, &mut left, &weights, 1)?;
        gpu.mix(&gpu.b, &mut right, &weights, 2)?;
        assert_eq!(gpu.b.download(&right)?, [3, 3]);
        drop(gate);
        assert_eq!(gpu.b.download(&slab)?, [2, 2, 3, 3]);
        Ok(())
    });
}

#[test]
fn an_event_of_the_users_spares_the_wait_for_later_work() {
    anywhere(|gpu| {
        let buffer = gpu.a.upload(&[1u32])?;
        gpu.b.wait(&gpu.a.record_event()?)?;
        let _gate = gpu.gate(&gpu.a)?;
        assert_eq!(gpu.b.download(&buffer)?, [1]);
        Ok(())
    });
}

#[test]
fn undeclared_work_on_a_buffers_own_stream_precedes_its_free() {
    anywhere(|gpu| {
        let mut result = gpu.a.zeros::<u32>(1)?;
        let frees: [fn(DeviceSlice<u32>) -> Result<()>; 2] =
            [DeviceSlice::free_async, DeviceSlice::free_sync];
        for free in frees {
            let input = gpu.a.upload(&[1u32])?;
            gpu.a.synchronize()?;
            gpu.stall(&gpu.a)?;
            gpu.run(&gpu.a, "mix", (&mut result, input.as_ptr(), 0u32, 1u32))?;
            free(input)?;
            gpu.b.upload(&[99u32])?;
        }
        assert_eq!(gpu.a.download(&result)?, [4]);
        Ok(())
    });
}

#[test]
fn on_one_stream_each_operation_enqueues_with_one_driver_call() {
    emulated(|gpu| {
        let pinned = gpu.ctx.alloc_pinned::<u32>(4)?;
        gpu.ctx.set_block_cache_limit(0)?;
        let calls = driver_calls(|| {
            let (mut x, mut y) = (gpu.a.alloc::<u32>(4)?, gpu.a.zeros::<u32>(4)?);
            gpu.a.copy(&pinned, &mut x)?;
            gpu.mix(&gpu.a, &mut y.slice_mut(1..), &x, 0)?;
            Ok(gpu.a.copy(&y, &mut x)?)
        })?;
        let expected = [
            ("cuCtxGetCurrent", 8),
            ("cuCtxPopCurrent_v2", 8),
            ("cuCtxPushCurrent_v2", 8),
            ("cuLaunchKernel", 1),
            ("cuMemAllocFromPoolAsync", 2),
            ("cuMemFreeAsync", 2),
            ("cuMemcpyAsync", 2),
            ("cuMemsetD8Async", 1),
            ("cuThreadExchangeStreamCaptureMode", 8),
        ];
        assert_eq!(calls, expected);
        Ok(())
    });
}

#[test]
fn the_users_own_events_and_waits_add_nothing() {
    emulated(|gpu| {
        let (third, event, mut out) =
            (gpu.ctx.create_stream()?, gpu.ctx.create_event()?, gpu.a.zeros::<u32>(1)?);
        let x = gpu.a.zeros::<u32>(1)?;
        let calls = driver_calls(|| {
            for (from, to) in [(&gpu.a, &gpu.b), (&gpu.b, &third)] {
                from.record(&event)?;
                to.wait(&event)?;
                gpu.mix(to, &mut out, &x, 0)?;
            }
            third.synchronize()?;
            Ok(gpu.bump(&gpu.a, &out, 1)?)
        })?;
        assert_eq!(
            calls,
            [
                ("cuCtxGetCurrent", 8),
                ("cuCtxPopCurrent_v2", 8),
                ("cuCtxPushCurrent_v2", 8),
                ("cuEventRecord", 2),
                ("cuLaunchKernel", 3),
                ("cuStreamSynchronize", 1),
                ("cuStreamWaitEvent", 2),
                ("cuThreadExchangeStreamCaptureMode", 2)
            ]
        );
        Ok(())
    });
}

#[test]
fn one_wait_covers_every_buffer_of_the_other_stream() {
    emulated(|gpu| {
        let buffers = (0..10).map(|_| gpu.a.zeros::<u32>(1)).collect::<Result<Vec<_>>>()?;
        let calls = driver_calls(|| {
            Ok(buffers.iter().try_for_each(|buffer| gpu.bump(&gpu.b, buffer, 1))?)
        })?;
        assert_eq!(
            calls,
            [
                ("cuCtxGetCurrent", 12),
                ("cuCtxPopCurrent_v2", 10),
                ("cuCtxPushCurrent_v2", 10),
                ("cuEventCreate", 1),
                ("cuEventRecord", 1),
                ("cuLaunchKernel", 10),
                ("cuStreamWaitEvent", 1),
                ("cuThreadExchangeStreamCaptureMode", 2)
            ]
        );
        Ok(())
    });
}

#[test]
fn a_library_waits_for_its_kernels_before_the_driver_unloads_it() {
    emulated(|gpu| {
        let (stream, library) = (gpu.ctx.create_stream()?, gpu.ctx.load_library(TESTING)?);
        // SAFETY: the kernel touches no memory.
        unsafe { stream.launch(&library.kernel("spin")?, threads(1), (60_000u32,))? };
        drop(stream);
        let calls = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
        let log = calls.clone();
        cudrive_emulator::on_call(move |function| log.lock().unwrap().push(function.name()));
        drop(library);
        let calls = calls.lock().unwrap().clone();
        let position = |name| calls.iter().position(|call| *call == name).expect(name);
        assert!(position("cuEventSynchronize") < position("cuLibraryUnload"));
        Ok(())
    });
}

#[test]
fn a_refused_operation_forgets_no_earlier_use_of_its_other_buffers() {
    anywhere(|gpu| {
        let [mut x, mut y, guarded] = [(); 3].map(|()| gpu.ctx.alloc_pinned::<u32>(1).unwrap());
        gpu.stall(&gpu.a).and(gpu.a.fill(&mut x, 7)).and(gpu.a.fill(&mut y, 7))?;
        let _guard = guarded.read()?;
        fails(
            gpu.b.with_ptrs((&mut x, &mut y, guarded.shared_mut()), drop),
            ErrorKind::Busy,
            &["guard"],
        );
        assert_eq!(y.read()?[0], 7);
        Ok(())
    });
}

#[test]
fn threads_that_copy_between_the_same_two_buffers_never_race() {
    emulated(|gpu| {
        let buffers = [gpu.a.zeros::<u32>(1)?, gpu.a.zeros::<u32>(1)?];
        let run = |thread: usize| {
            let stream = gpu.ctx.create_stream()?;
            (thread..2000).try_for_each(|step| {
                stream.copy(&buffers[step % 2], &mut buffers[1 - step % 2].shared_mut())
            })
        };
        std::thread::scope(|scope| {
            [0, 1, 2].map(|thread| scope.spawn(move || run(thread))).map(|one| one.join().unwrap())
        })
        .into_iter()
        .collect::<Result<()>>()?;
        Ok(gpu.ctx.synchronize()?)
    });
}

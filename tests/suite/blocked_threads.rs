//! While the driver blocks one thread, other threads can still query, take guards and drop.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use cudrive::sys::Function;

use crate::support::*;

#[test]
fn a_full_queue_behind_a_wait_does_not_keep_the_host_from_ending_it() {
    anywhere(|gpu| {
        const LAUNCHES: usize = 5000;
        let (mut flag, count, event) =
            (gpu.ctx.alloc_pinned::<u32>(1)?, gpu.a.zeros::<u32>(1)?, gpu.a.record_event()?);
        let (dropped, exported) = (gpu.a.zeros::<u32>(1)?, gpu.a.export(&gpu.a.zeros::<u32>(1)?)?);
        gpu.a.zero(&mut flag).and(gpu.a.wait_value(&flag, Until::Equal(1)))?;
        let launched = AtomicUsize::new(0);
        std::thread::scope(|scope| -> Outcome {
            let launch = |_| {
                gpu.bump(&gpu.a, &count, 1).map(|()| _ = launched.fetch_add(1, Ordering::SeqCst))
            };
            let launcher = scope.spawn(move || (0..LAUNCHES).try_for_each(launch));
            let mut seen = 0;
            while seen == 0 || seen != launched.load(Ordering::SeqCst) {
                seen = launched.load(Ordering::SeqCst);
                std::thread::sleep(Duration::from_millis(200));
            }
            let (is_done, _) = (gpu.a.is_done(), event.synchronize());
            drop((dropped, exported));
            flag.write()?[0] = 1;
            assert!(seen < LAUNCHES && !is_done?);
            Ok(launcher.join().unwrap()?)
        })?;
        assert_eq!(gpu.a.download(&count)?, [LAUNCHES as u32]);
        Ok(())
    });
}

/// What a blocked thread and a bystander both touch.
struct Shared {
    buffer: DeviceSlice<u32>,
    /// The device uses its first word, and the bystander its second.
    pinned: PinnedSlice<u32>,
    event: Event,
}

#[test]
fn no_call_that_enqueues_holds_up_a_query_a_guard_or_a_drop() {
    type Blocked = fn(&Gpu, &Shared) -> Result<()>;
    fn first_word(shared: &Shared) -> DeviceView<'_, u32> {
        shared.pinned.slice(..1)
    }
    let replay_with_event: Blocked = |gpu, shared| {
        let work =
            || gpu.bump(&gpu.a, &first_word(shared), 1).and(gpu.a.record_external(&shared.event));
        run_once(&gpu.a.capture(work)?, &gpu.a)
    };
    let cases: [(Function, Blocked); 12] = [
        (Function::cuLaunchKernel, |gpu, shared| gpu.bump(&gpu.a, &first_word(shared), 1)),
        (Function::cuMemcpyAsync, |gpu, shared| {
            gpu.a.copy(&first_word(shared), &mut shared.buffer.shared_mut())
        }),
        (Function::cuMemcpyAsync, |gpu, shared| {
            gpu.a.upload_into(&[1], &mut shared.buffer.shared_mut())
        }),
        (Function::cuMemAllocFromPoolAsync, |gpu, _| gpu.a.alloc::<u8>(1).map(drop)),
        (Function::cuMemFreeAsync, |gpu, _| gpu.a.alloc::<u8>(1).map(drop)),
        (Function::cuEventRecord, |gpu, shared| gpu.a.record(&shared.event)),
        (Function::cuStreamWaitEvent, |gpu, shared| gpu.a.wait(&shared.event)),
        (Function::cuStreamAddCallback, |gpu, _| gpu.a.add_callback(drop)),
        (Function::cuStreamAddCallback, |gpu, _| {
            gpu.stall(&gpu.a).and(pollster::block_on(gpu.a.completion()))
        }),
        (Function::cuGraphLaunch, replay_with_event),
        // The two halves of an automatic wait.
        (Function::cuEventRecord, |gpu, shared| {
            gpu.bump(&gpu.b, &first_word(shared), 1).and(gpu.bump(&gpu.a, &first_word(shared), 1))
        }),
        (Function::cuStreamWaitEvent, |gpu, shared| {
            gpu.bump(&gpu.b, &first_word(shared), 1).and(gpu.bump(&gpu.a, &first_word(shared), 1))
        }),
    ];
    emulated(|gpu| {
        gpu.ctx.set_block_cache_limit(0)?;
        for (function, blocked) in cases {
            let gpu = &Gpu::within(gpu.ctx.clone())?;
            let shared = Shared {
                buffer: gpu.a.zeros(1)?,
                pinned: gpu.ctx.alloc_pinned(2)?,
                event: gpu.a.record_event()?,
            };
            let dropped = [gpu.a.zeros::<u8>(1)?, gpu.b.zeros::<u8>(1)?];
            let mut exec =
                gpu.a.capture(|| gpu.a.zero(&mut shared.buffer.shared_mut()))?.instantiate()?;
            let exported = replay(&mut exec, &gpu.a).and(gpu.a.export(&shared.buffer))?;

            let (meeting, hits) = (Arc::new(Barrier::new(2)), Arc::new(AtomicUsize::new(0)));
            let in_hook = meeting.clone();
            cudrive_emulator::on_call(move |called| {
                if called == function && hits.fetch_add(1, Ordering::SeqCst) == 0 {
                    (0..2).for_each(|_| _ = in_hook.wait());
                }
            });
            std::thread::scope(|scope| -> Outcome {
                let thread = scope.spawn(|| blocked(gpu, &shared));
                meeting.wait();
                for stream in [&gpu.a, &gpu.b] {
                    stream.is_done().and(stream.synchronize())?;
                }
                shared
                    .event
                    .is_done()
                    .and(shared.event.synchronize())
                    .and(gpu.ctx.synchronize())?;
                assert_eq!(shared.pinned.read_range(1..)?[0], 0);
                drop((dropped, exported, exec));
                let (future, idle) = (gpu.a.completion(), gpu.ctx.create_stream()?);
                idle.wait(&shared.event).and(idle.synchronize())?;
                meeting.wait();
                Ok(thread.join().unwrap().and(pollster::block_on(future))?)
            })?;
        }
        Ok(gpu.ctx.synchronize()?)
    });
}

#[test]
fn a_stream_that_another_thread_keeps_using_the_memory_on_does_not_starve_this_one() {
    emulated(|gpu| {
        let (count, done) = (gpu.a.zeros::<u32>(1)?, AtomicUsize::new(0));
        let others = std::thread::scope(|scope| -> Result<usize> {
            let rival = scope.spawn(|| {
                (0..)
                    .take_while(|_| done.load(Ordering::SeqCst) == 0)
                    .try_fold(0, |n, _: u32| gpu.bump(&gpu.a, &count, 1).map(|()| n + 1))
            });
            let outcome = (0..200).try_for_each(|_| gpu.bump(&gpu.b, &count, 1));
            done.store(1, Ordering::SeqCst);
            outcome.and(rival.join().unwrap())
        })?;
        assert_eq!(gpu.a.download(&count)?, [others as u32 + 200]);
        Ok(())
    });
}

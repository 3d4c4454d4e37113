//! Host callbacks and futures.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, mpsc};

use crate::support::*;

#[test]
fn callbacks_run_in_the_streams_order() {
    anywhere(|gpu| {
        let ((first, ran), gate) = (mpsc::channel(), gpu.gate(&gpu.a)?);
        let second = first.clone();
        gpu.a.add_callback(move |status| first.send(status.map(|()| 1).unwrap()).unwrap())?;
        gpu.a.launch_host_fn(move || second.send(2).unwrap())?;
        gpu.b.synchronize()?;
        assert!(ran.try_recv().is_err());
        drop(gate);
        assert_eq!(ran.iter().collect::<Vec<_>>(), [1, 2]);
        Ok(())
    });
}

#[test]
fn a_captured_callback_runs_at_each_replay_and_is_dropped_once() {
    anywhere(|gpu| {
        let runs = Arc::new(AtomicU32::new(0));
        let counter = runs.clone();
        let count = move || _ = counter.fetch_add(1, Ordering::SeqCst);
        let mut exec =
            gpu.a.capture(|| gpu.stall(&gpu.a).and(gpu.a.launch_host_fn(count)))?.instantiate()?;
        (0..3).try_for_each(|_| replay(&mut exec, &gpu.a))?;
        drop(exec);
        gpu.a.synchronize()?;
        assert_eq!((runs.load(Ordering::SeqCst), Arc::strong_count(&runs)), (3, 1));
        Ok(())
    });
}

#[test]
fn a_callback_cannot_use_the_gpu_and_what_it_drops_is_freed_later() {
    anywhere(|gpu| {
        let (sender, answer) = mpsc::channel();
        let (stream, buffer) = (gpu.ctx.create_stream()?, gpu.a.zeros::<u32>(1)?);
        let mut exec = stream.capture(|| gpu.bump(&stream, &buffer, 1))?.instantiate()?;
        replay(&mut exec, &gpu.a)?;
        let rest = (
            exec,
            gpu.ctx.alloc_pinned::<u8>(1)?,
            gpu.ctx.load_library(IMAGES)?,
            gpu.b.zeros::<u8>(1)?,
        );
        gpu.a.add_callback(move |_| {
            let results = [
                stream.synchronize(),
                stream.download(&buffer).map(drop),
                Context::new(0).map(drop),
                buffer.free_sync(),
            ];
            drop((stream, rest));
            sender.send(results).unwrap();
        })?;
        answer
            .recv()?
            .into_iter()
            .for_each(|result| _ = fails(result, ErrorKind::InCallback, &["callback"]));
        assert!(gpu.ctx.pool_stats()?.used > 0);
        gpu.ctx.synchronize().and(gpu.ctx.synchronize())?;
        assert_eq!(gpu.ctx.pool_stats()?.used, 0);
        Ok(())
    });
}

#[test]
fn panics_in_callbacks_and_late_destructors_go_to_the_handler() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("third");
        }
    }
    test_harness::isolated(|| {
        let (gpu, errors) = (Gpu::open(0)?, handled_errors());
        gpu.a.add_callback(|_| panic!("first"))?;
        let graph = gpu.a.capture(|| gpu.a.launch_host_fn(|| panic!("{}", "second".to_owned())))?;
        graph.keep_alive(Bomb);
        let mut exec = graph.instantiate()?;
        replay(&mut exec, &gpu.a).and(replay(&mut exec, &gpu.a))?;
        drop((graph, exec));
        gpu.a.synchronize()?;
        let errors = std::mem::take(&mut *errors.lock().unwrap());
        assert_eq!(errors.len(), 4);
        for (error, words) in errors.into_iter().zip(["first", "second", "second", "third"]) {
            fails(Result::<()>::Err(error), ErrorKind::Panicked, &[words]);
        }
        Ok(())
    });
}

#[test]
fn a_future_resolves_after_the_work_before_it_and_no_later_work() {
    anywhere(|gpu| {
        let gate = gpu.gate(&gpu.a)?;
        let (event, mut early) = (gpu.a.record_event()?, std::pin::pin!(gpu.a.completion()));
        assert!(
            early
                .as_mut()
                .poll(&mut std::task::Context::from_waker(std::task::Waker::noop()))
                .is_pending()
        );
        drop(gate);
        let later_gate = gpu.gate(&gpu.a)?;
        pollster::block_on(async { early.await.and((&event).await) })?;
        drop(later_gate);
        gpu.stall(&gpu.a)?;
        let stalled = gpu.a.record_event()?;
        pollster::block_on(async { (&gpu.a).await })?;
        assert!(stalled.is_done()?);
        Ok(())
    });
}

#[test]
fn a_program_that_only_awaits_still_releases_what_it_kept() {
    anywhere(|gpu| {
        let witness = Arc::new(());
        for _ in 0..20 {
            gpu.run(&gpu.a, "spin", (1000u32,))?;
            gpu.a.keep_alive(witness.clone())?;
            pollster::block_on(gpu.a.completion())?;
        }
        assert!(Arc::strong_count(&witness) <= 4);
        Ok(())
    });
}

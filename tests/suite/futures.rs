//! Thousands of pending futures block nothing, and each resolves when its own work has finished.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{self, Wake, Waker};
use std::time::Duration;

use crate::support::*;

const MANY: usize = 10_000;

type Boxed<'a> = Pin<Box<dyn Future<Output = Result<()>> + 'a>>;

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

impl Wakes {
    /// Polls each future once, and expects it to sleep.
    fn of(futures: &mut [Boxed<'_>]) -> Arc<Self> {
        let wakes = Arc::<Self>::default();
        let waker = Waker::from(wakes.clone());
        assert!(futures.iter_mut().all(|future| {
            future.as_mut().poll(&mut task::Context::from_waker(&waker)).is_pending()
        }));
        wakes
    }

    /// Makes no call to cudrive, which might resolve a future in passing.
    fn reach(&self, count: usize) {
        while self.0.load(Ordering::SeqCst) < count {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn finish(futures: Vec<Boxed<'_>>) -> Result<()> {
    futures.into_iter().try_for_each(pollster::block_on)
}

#[test]
fn ten_thousand_futures_of_each_kind_stall_no_other_thread() {
    anywhere(|gpu| {
        let (pinned, count) = (gpu.ctx.alloc_pinned::<u32>(1)?, gpu.b.zeros::<u32>(1)?);
        let gate = gpu.gate(&gpu.a)?;
        gpu.bump(&gpu.a, &pinned, 1)?;
        let event = gpu.a.record_event()?;
        let mut futures = Vec::<Boxed<'_>>::new();
        for _ in 0..MANY {
            futures.push(Box::pin(gpu.a.completion()));
            futures.push(Box::pin(event.completion()));
            futures.push(Box::pin(async {
                pinned.read_async().await.map(|guard| assert_eq!(guard[0], 1))
            }));
        }
        let wakes = Wakes::of(&mut futures);
        on_another_thread(|| {
            gpu.bump(&gpu.b, &count, 1).and_then(|()| pollster::block_on(gpu.b.completion()))
        })?;
        assert_eq!(wakes.0.load(Ordering::SeqCst), 0);
        gate.open();
        wakes.reach(3 * MANY);
        Ok(finish(futures)?)
    });
}

#[test]
fn futures_of_hundreds_of_busy_streams_stall_no_other_thread() {
    anywhere(|gpu| {
        let (streams, count) = (create_streams(gpu, 200)?, gpu.b.zeros::<u32>(1)?);
        let gate = gpu.gate(&gpu.a)?;
        let busy = gpu.a.record_event()?;
        streams.iter().try_for_each(|stream| stream.wait(&busy))?;
        let mut futures =
            Vec::from_iter(streams.iter().map(|stream| Box::pin(stream.completion()) as Boxed<'_>));
        let wakes = Wakes::of(&mut futures);
        on_another_thread(|| gpu.bump(&gpu.b, &count, 1))?;
        gate.open();
        wakes.reach(streams.len());
        Ok(finish(futures)?)
    });
}

#[test]
fn each_future_wakes_when_its_own_stream_is_done_with_few_callbacks_pending() {
    emulated(|gpu| {
        let streams = create_streams(gpu, 100)?;
        let mut held =
            Vec::from_iter(streams.iter().map(|stream| cudrive_emulator::hold(stream.as_raw())));
        let mut futures =
            Vec::from_iter(streams.iter().map(|stream| Box::pin(stream.completion()) as Boxed<'_>));
        let wakes = Wakes::of(&mut futures);
        assert!(cudrive_emulator::call_counts()["cuStreamAddCallback"] <= 8);
        for done in 1..=streams.len() {
            drop(held.pop());
            wakes.reach(done);
            pollster::block_on(futures.pop().unwrap())?;
            assert_eq!(wakes.0.load(Ordering::SeqCst), done);
        }
        Ok(())
    });
}

#[test]
fn a_dropped_future_costs_nothing_afterwards() {
    emulated(|gpu| {
        let (_gate, objects) = (gpu.gate(&gpu.a)?, cudrive_emulator::live_objects().len());
        let mut all_wakes = Vec::new();
        for _ in 0..500 {
            let event = gpu.a.record_event()?;
            all_wakes
                .push(Wakes::of(&mut [Box::pin(event.completion()), Box::pin(gpu.a.completion())]));
        }
        assert!(all_wakes.iter().all(|wakes| Arc::strong_count(wakes) == 1));
        assert!(cudrive_emulator::live_objects().len() <= objects + 1);
        assert!(cudrive_emulator::call_counts()["cuStreamAddCallback"] <= 8);
        assert_eq!(
            driver_calls(|| {
                std::thread::sleep(Duration::from_millis(30));
                Ok(())
            })?,
            []
        );
        Ok(())
    });
}

#[test]
fn a_future_keeps_to_its_record_when_the_event_moves() {
    anywhere(|gpu| {
        type Move = fn(&Gpu, &Stream, &Event) -> Result<()>;
        let moves: [Move; 4] = [
            |_, stream, event| stream.record(event),
            |_, stream, event| stream.capture(|| stream.record(event)).map(drop),
            |_, stream, event| run_once(&stream.capture(|| stream.record_external(event))?, stream),
            |gpu, stream, event| {
                gpu.ctx.enter().map(|_current| raw!(cuEventRecord(event.as_raw(), stream.as_raw())))
            },
        ];
        for move_event in moves {
            let gate = gpu.gate(&gpu.a)?;
            let event = gpu.a.record_event()?;
            let mut futures: Vec<Boxed<'_>> = vec![Box::pin(event.completion())];
            move_event(gpu, &gpu.b, &event).and(gpu.b.synchronize())?;
            Wakes::of(&mut futures);
            drop(gate);
            finish(futures)?;

            let event = gpu.a.record_event()?;
            let (future, _gate) = (event.completion(), gpu.gate(&gpu.a)?);
            move_event(gpu, &gpu.a, &event)?;
            pollster::block_on(future)?;
        }
        Ok(())
    });
}

#[test]
fn a_future_is_ready_once_the_host_has_waited_and_covers_no_later_work() {
    anywhere(|gpu| {
        let gate = gpu.gate(&gpu.a)?;
        let (mut polled, unpolled): (Vec<Boxed<'_>>, _) =
            (vec![Box::pin(gpu.a.completion())], gpu.a.completion());
        Wakes::of(&mut polled);
        gate.open();
        gpu.a.synchronize()?;
        assert!(polled[0].as_mut().poll(&mut task::Context::from_waker(Waker::noop())).is_ready());
        let _second_gate = gpu.gate(&gpu.a)?;
        Ok(pollster::block_on(unpolled)?)
    });
}

#[test]
fn after_a_fault_every_pending_future_resolves_to_it() {
    test_harness::faulting(|| {
        let gpu = Gpu::open(0)?;
        gpu.library.kernel("stop")?;
        let gate = gpu.gate(&gpu.a)?;
        gpu.run(&gpu.a, "stop", ())?;
        let after_the_fault =
            |_| gpu.a.record_event().map(|event| Box::pin(event.completion()) as Boxed<'_>);
        let mut futures = (0..50).map(after_the_fault).collect::<Result<Vec<_>>>()?;
        let wakes = Wakes::of(&mut futures);
        gate.open();
        // The flags may be gone with the context, so the gate is never dropped.
        static KEPT: std::sync::OnceLock<Gate> = std::sync::OnceLock::new();
        KEPT.get_or_init(|| gate);
        wakes.reach(futures.len());
        assert!(
            futures
                .into_iter()
                .all(|future| pollster::block_on(future).is_err_and(|error| error.is_fatal()))
        );
        Ok(())
    });
}

#[test]
fn ten_thousand_futures_of_a_stream_that_other_code_has_do_not_fill_its_queue() {
    anywhere(|gpu| {
        let gate = gpu.gate(&gpu.a)?;
        gpu.a.as_raw();
        let mut futures =
            Vec::from_iter((0..MANY).map(|_| Box::pin(gpu.a.completion()) as Boxed<'_>));
        let wakes = Wakes::of(&mut futures);
        let second_gate = gpu.gate(&gpu.a)?;
        let mut later =
            Vec::from_iter((0..MANY).map(|_| Box::pin(gpu.a.completion()) as Boxed<'_>));
        let later_wakes = Wakes::of(&mut later);
        gate.open();
        wakes.reach(MANY);
        assert_eq!(later_wakes.0.load(Ordering::SeqCst), 0);
        second_gate.open();
        later_wakes.reach(MANY);
        Ok(finish(futures).and(finish(later))?)
    });
}

//! Two threads, with one stopped inside each of its driver calls in turn while the other runs.
//!
//! This reaches the narrow windows that random programs seldom hit. The emulator reports any race.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use crate::support::*;

/// For each start and end of a driver call of `first`: prepares, starts `second` there, and then checks.
fn interleave<S: Sync>(
    prepare: impl Fn() -> Result<S>,
    first: impl Fn(&S) -> Result<()>,
    second: impl Fn(&S) -> Result<()> + Sync,
    check: impl Fn(S) -> Outcome,
) -> Outcome {
    for stop_at in 0.. {
        let (state, calls) = (prepare()?, Arc::new(AtomicUsize::new(0)));
        let ((start, started), (finish, finished)) = (mpsc::channel(), mpsc::channel());
        let (main, counter, finished, nudge) =
            (std::thread::current().id(), calls.clone(), Mutex::new(finished), start.clone());
        std::thread::scope(|scope| -> Outcome {
            let (state, second) = (&state, &second);
            let other = scope.spawn(move || {
                _ = started.recv();
                (second(state), finish.send(())).0
            });
            let stop = Arc::new(move || {
                if std::thread::current().id() == main
                    && counter.fetch_add(1, Ordering::Relaxed) == stop_at
                {
                    _ = nudge.send(());
                    // If the other thread is rightly blocked, this runs out.
                    _ = finished.lock().unwrap().recv_timeout(Duration::from_millis(15));
                }
            });
            let at_return = stop.clone();
            cudrive_emulator::on_call(move |_| stop());
            cudrive_emulator::on_return(move |_| at_return());
            let outcome = first(state);
            cudrive_emulator::on_call(|_| {});
            cudrive_emulator::on_return(|_| {});
            _ = start.send(());
            Ok(outcome.and(other.join().unwrap())?)
        })?;
        check(state)?;
        if calls.load(Ordering::Relaxed) <= stop_at {
            assert!(stop_at > 0);
            break;
        }
    }
    Ok(())
}

fn unless_refused(result: Result<()>) -> Result<()> {
    result.or_else(
        |error| if error.kind() == ErrorKind::RefusedInCapture { Ok(()) } else { Err(error) },
    )
}

fn holds(gpu: &Gpu, expected: u32) -> impl Fn(DeviceSlice<u32>) -> Outcome {
    move |buffer| {
        assert_eq!(gpu.a.download(&buffer)?, [expected]);
        Ok(())
    }
}

#[test]
fn two_writers_on_two_streams() {
    emulated(|gpu| {
        let third = gpu.ctx.create_stream()?;
        interleave(
            || third.zeros(1),
            |x| gpu.bump(&gpu.a, x, 1),
            |x| gpu.bump(&gpu.b, x, 2),
            holds(gpu, 3),
        )
    });
}

#[test]
fn two_writers_of_two_buffers_in_opposite_order() {
    emulated(|gpu| {
        let mix = |stream, out: &DeviceSlice<u32>, input: &DeviceSlice<u32>| {
            gpu.mix(stream, &mut out.shared_mut(), input, 1)
        };
        let prepare = || Ok((gpu.b.zeros(1)?, gpu.a.zeros(1)?));
        interleave(
            prepare,
            |(x, y)| mix(&gpu.a, x, y),
            |(x, y)| mix(&gpu.b, y, x),
            |(x, y)| {
                assert!(
                    [[1, 2], [2, 1]].contains(&[gpu.a.download(&x)?[0], gpu.a.download(&y)?[0]])
                );
                Ok(())
            },
        )
    });
}

#[test]
fn a_launch_while_its_stream_records_or_is_waited_for() {
    emulated(|gpu| {
        let event = gpu.ctx.create_event()?;
        let launch = |x: &DeviceSlice<u32>| gpu.bump(&gpu.a, x, 1);
        let record = |_: &DeviceSlice<u32>| gpu.a.record(&event);
        let synchronize = |_: &DeviceSlice<u32>| gpu.a.synchronize();
        let check = |x: DeviceSlice<u32>| {
            gpu.b.wait(&event)?;
            gpu.bump(&gpu.b, &x, 2)?;
            holds(gpu, 3)(x)
        };
        interleave(|| gpu.a.zeros(1), launch, record, check)?;
        interleave(|| gpu.a.zeros(1), record, launch, check)?;
        interleave(|| gpu.a.zeros(1), synchronize, launch, check)
    });
}

#[test]
fn an_event_recorded_anew_while_it_is_recorded_or_waited_for() {
    emulated(|gpu| {
        let (event, idle) = (gpu.ctx.create_event()?, gpu.ctx.create_stream()?);
        let prepare = || gpu.a.zeros(1).and_then(|x| gpu.a.record(&event).map(|()| x));
        let check_without_event = |x: DeviceSlice<u32>| {
            gpu.bump(&gpu.b, &x, 2)?;
            holds(gpu, 2)(x)
        };
        let check = |x| gpu.b.wait(&event).map(|()| check_without_event(x))?;
        interleave(prepare, |_| gpu.b.wait(&event), |_| idle.record(&event), check)?;
        let unrelated = || prepare().and_then(|x| idle.record(&event).map(|()| x));
        interleave(
            unrelated,
            |_| gpu.b.wait(&event),
            |_| gpu.a.record(&event),
            check_without_event,
        )?;
        interleave(
            unrelated,
            |_| event.synchronize(),
            |_| gpu.a.record(&event),
            check_without_event,
        )?;
        interleave(prepare, |_| event.synchronize(), |_| idle.record(&event), check)?;
        interleave(prepare, |_| idle.record(&event), |_| gpu.a.record(&event), check)?;
        interleave(prepare, |_| gpu.a.record(&event), |_| idle.record(&event), check)
    });
}

#[test]
fn declared_work_and_a_writer_on_another_stream() {
    emulated(|gpu| {
        let declared = |x: &DeviceSlice<u32>| {
            gpu.a.with_ptrs(x.shared_mut(), |ptr| {
                gpu.run(&gpu.a, "bump", (ptr, 1u32, 1u32))?;
                gpu.a.synchronize()?;
                gpu.run(&gpu.a, "bump", (ptr, 1u32, 1u32))
            })?
        };
        interleave(|| gpu.a.zeros(1), declared, |x| gpu.bump(&gpu.b, x, 2), holds(gpu, 4))
    });
}

#[test]
fn a_capture_and_another_threads_waits() {
    emulated(|gpu| {
        let capture = |x: &DeviceSlice<u32>| {
            replay(&mut gpu.a.capture(|| gpu.bump(&gpu.a, x, 1))?.instantiate()?, &gpu.a)
        };
        let waits = |x: &DeviceSlice<u32>| {
            unless_refused(gpu.a.synchronize()).and(unless_refused(gpu.ctx.synchronize()))?;
            gpu.bump(&gpu.b, x, 2)
        };
        interleave(|| gpu.a.zeros(1), capture, waits, holds(gpu, 3))?;
        interleave(|| gpu.a.zeros(1), waits, capture, holds(gpu, 3))
    });
}

#[test]
fn a_host_guard_and_a_device_write() {
    emulated(|gpu| {
        let write = |pinned: &PinnedSlice<u32>| match gpu.bump(&gpu.a, pinned, 1) {
            Err(error) if error.kind() == ErrorKind::Busy => Ok(()),
            result => result,
        };
        let read = |pinned: &PinnedSlice<u32>| {
            let guard = pinned.read()?;
            let before = guard[0];
            gpu.a.synchronize()?;
            // SAFETY: the reference is valid. The compiler must not assume what is being tested.
            assert_eq!(unsafe { std::ptr::read_volatile(&guard[0]) }, before);
            Ok(())
        };
        let prepare = || {
            gpu.ctx.alloc_pinned(1).and_then(|pinned| gpu.bump(&gpu.a, &pinned, 1).map(|()| pinned))
        };
        interleave(prepare, write, read, |_| Ok(()))?;
        interleave(prepare, read, write, |_| Ok(()))
    });
}

#[test]
fn two_threads_whose_operations_share_both_of_their_buffers() {
    emulated(|gpu| {
        let (writer, prepare) = (gpu.ctx.create_stream()?, |writer: &Stream| {
            Ok((writer.upload(&[1u32])?, writer.upload(&[2u32])?))
        });
        interleave(
            || gpu.run(&writer, "spin", (20_000u32,)).and(prepare(&writer)),
            |(x, y)| {
                gpu.mix(&gpu.a, &mut y.shared_mut(), x, 0).and(gpu.a.copy(x, &mut y.shared_mut()))
            },
            |(x, y)| gpu.b.copy(y, &mut x.shared_mut()),
            // The copy back ran before, between or after the other thread's two operations.
            |(x, y)| {
                assert!(
                    [[2, 2], [7, 7], [1, 1]]
                        .contains(&[gpu.a.download(&x)?[0], gpu.a.download(&y)?[0]])
                );
                Ok(())
            },
        )
    });
}

#[test]
fn a_replay_and_a_sleep() {
    emulated(|gpu| {
        let prepare = || {
            let mut buffer = gpu.ctx.alloc_growable::<u32>(1)?;
            buffer.grow_to(1).and(gpu.a.zero(&mut buffer))?;
            let mut exec = gpu.a.capture(|| gpu.bump(&gpu.a, &buffer, 1))?.instantiate()?;
            (0..2).try_for_each(|_| replay(&mut exec, &gpu.a))?;
            Ok((buffer, Mutex::new((exec, 2))))
        };
        type State = (GrowableSlice<u32>, Mutex<(GraphExec, u32)>);
        let run = |(_, exec): &State| {
            let (exec, count) = &mut *exec.lock().unwrap();
            *count += u32::from(replay(exec, &gpu.a).is_ok());
            Ok(())
        };
        let nap = |(buffer, _): &State| buffer.save_and_sleep().and(buffer.wake());
        let check = |(buffer, exec): State| {
            assert_eq!(gpu.b.download(&buffer)?, [exec.lock().unwrap().1]);
            Ok(())
        };
        interleave(prepare, run, nap, check)?;
        interleave(prepare, nap, run, check)
    });
}

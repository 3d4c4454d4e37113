//! Seeded random programs over several streams and threads, against a plain sequential model.
//!
//! Each thread has buffers of its own, which the model follows exactly. All threads also share
//! streams, events, a table that they read, and counters that they add to without atomics: any
//! order gives the same sums, and any overlap loses an update.

mod graphs;
mod model;
mod program;
mod steps;

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use self::program::Program;
use crate::support::*;

const TABLE: [u32; 8] = [3, 1, 4, 1, 5, 9, 2, 6];

/// What the threads have in common.
struct Commons<'a> {
    gpu: &'a Gpu,
    table: DeviceSlice<u32>,
    counters: DeviceSlice<u32>,
    sums: [AtomicU32; 4],
    events: [Event; 2],
    /// `None` on a device that has no pools.
    scratch: Option<ScratchPool>,
    /// The most streams that one capture has. With one, no graph has branches.
    most_members: usize,
    /// Where each thread's own streams come from, if not from the context.
    green: Option<GreenContext>,
    /// Most operations are inside steps.
    has_steps: bool,
    /// The operations that the steps' caches have replayed.
    replayed: AtomicU64,
}

#[derive(Default)]
struct Variant {
    is_unbranched: bool,
    green: Option<GreenContext>,
    has_steps: bool,
}

impl Commons<'_> {
    fn create_stream(&self) -> Result<Stream> {
        self.green
            .as_ref()
            .map_or_else(|| self.gpu.ctx.create_stream(), GreenContext::create_stream)
    }
}

pub fn run(gpu: &Gpu, seed: u64, threads: u64, operations: u64) -> Outcome {
    run_with(gpu, seed, threads, operations, Variant::default()).map(drop)
}

/// Gives the number of operations that were replayed in steps.
fn run_with(
    gpu: &Gpu,
    seed: u64,
    threads: u64,
    operations: u64,
    Variant { is_unbranched, green, has_steps }: Variant,
) -> Outcome<u64> {
    let (table, counters) = (gpu.a.upload(&TABLE)?, gpu.b.zeros(4)?);
    let events = [gpu.ctx.create_event()?, gpu.ctx.create_event()?];
    let scratch = gpu.ctx.pool().map(|_| gpu.ctx.create_scratch()).transpose()?;
    let commons = &Commons {
        gpu,
        table,
        counters,
        sums: Default::default(),
        events,
        scratch,
        most_members: if is_unbranched { 1 } else { 3 },
        green,
        has_steps,
        replayed: AtomicU64::new(0),
    };
    std::thread::scope(|scope| {
        let start = |thread| {
            scope.spawn(move || {
                Program::new(commons, seed * 100 + thread)?.run(operations / threads)
            })
        };
        let running: Vec<_> = (0..threads).map(start).collect();
        running.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    let sums = commons.sums.each_ref().map(|sum| sum.load(Ordering::Relaxed));
    assert_eq!(gpu.a.download(&commons.counters)?, sums, "seed {seed}");
    Ok(commons.replayed.load(Ordering::Relaxed))
}

fn run_and_check_nothing_is_left(gpu: &Gpu, seeds: u64, threads: u64, operations: u64) -> Outcome {
    (0..seeds).try_for_each(|seed| run(gpu, seed, threads, operations))?;
    check_nothing_is_left(gpu)
}

fn run_steps(gpu: &Gpu, seeds: u64, threads: u64, operations: u64) -> Outcome {
    let variant = || Variant { has_steps: true, ..Variant::default() };
    let replayed = (0..seeds).map(|seed| run_with(gpu, seed, threads, operations, variant()));
    let replayed = replayed.sum::<Outcome<u64>>()?;
    assert!(replayed > seeds * operations / 10, "only {replayed} operations were replayed");
    check_nothing_is_left(gpu)
}

fn check_nothing_is_left(gpu: &Gpu) -> Outcome {
    // The first wait may itself queue frees.
    gpu.ctx.synchronize().and(gpu.ctx.synchronize())?;
    assert_eq!(gpu.ctx.pool_stats()?.used, 0);
    Ok(())
}

fn give_way_inside_driver_calls() {
    cudrive_emulator::on_call(|_| {
        (fastrand::u8(..8) == 0).then(std::thread::yield_now).unwrap_or_default()
    });
}

#[test]
fn on_one_thread() {
    anywhere(|gpu| run_and_check_nothing_is_left(gpu, 10, 1, 1000));
}

#[test]
fn on_four_threads() {
    anywhere(|gpu| run_and_check_nothing_is_left(gpu, 4, 4, 2000));
}

#[test]
fn on_four_threads_that_give_way_inside_driver_calls() {
    emulated(|gpu| {
        give_way_inside_driver_calls();
        run_and_check_nothing_is_left(gpu, 4, 4, 2000)
    });
}

/// `compute-sanitizer` can follow the order of these.
#[test]
fn with_unbranched_graphs() {
    anywhere(|gpu| {
        [(1, false), (4, false), (1, true)].into_iter().try_for_each(|(threads, has_steps)| {
            let variant = Variant { is_unbranched: true, has_steps, green: None };
            run_with(gpu, 7, threads, 2000, variant).map(drop)
        })
    });
}

#[test]
#[ignore = "takes minutes without a GPU"]
fn long_run_of_a_million_operations() {
    anywhere(|gpu| run_and_check_nothing_is_left(gpu, 5, 4, 200_000));
}

#[test]
#[ignore = "needs a GPU"]
fn on_four_threads_that_share_a_green_context() {
    anywhere(|gpu| {
        [false, true].into_iter().try_for_each(|has_steps| {
            let green = gpu.ctx.split(1, 16)?.0.pop();
            run_with(gpu, 3, 4, 20_000, Variant { green, has_steps, is_unbranched: false })
                .map(drop)
        })
    });
}

#[test]
fn in_steps_on_one_thread() {
    anywhere(|gpu| run_steps(gpu, 4, 1, 3000));
}

#[test]
fn in_steps_on_four_threads_that_give_way_inside_driver_calls() {
    emulated(|gpu| {
        give_way_inside_driver_calls();
        run_steps(gpu, 2, 4, 8000)
    });
}

#[test]
#[ignore = "takes minutes without a GPU"]
fn long_run_of_a_million_operations_in_steps() {
    anywhere(|gpu| run_steps(gpu, 5, 4, 200_000));
}

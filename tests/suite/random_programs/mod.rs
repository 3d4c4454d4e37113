//! Seeded random programs over several streams and threads, against a plain sequential model.
//!
//! Each thread has buffers of its own, which the model follows exactly. All threads also share
//! streams, events, a table that they read, and counters that they add to without atomics: any
//! order gives the same sums, and any overlap loses an update.

mod graphs;
mod model;
mod program;

use std::sync::atomic::{AtomicU32, Ordering};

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
}

impl Commons<'_> {
    fn create_stream(&self) -> Result<Stream> {
        self.green
            .as_ref()
            .map_or_else(|| self.gpu.ctx.create_stream(), GreenContext::create_stream)
    }
}

pub fn run(gpu: &Gpu, seed: u64, threads: u64, operations: u64) -> Outcome {
    run_with(gpu, seed, threads, operations, 3, None)
}

fn run_with(
    gpu: &Gpu,
    seed: u64,
    threads: u64,
    operations: u64,
    most_members: usize,
    green: Option<GreenContext>,
) -> Outcome {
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
        most_members,
        green,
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
    Ok(())
}

fn run_and_check_nothing_is_left(gpu: &Gpu, seeds: u64, threads: u64, operations: u64) -> Outcome {
    (0..seeds).try_for_each(|seed| run(gpu, seed, threads, operations))?;
    // The first wait may itself queue frees.
    gpu.ctx.synchronize().and(gpu.ctx.synchronize())?;
    assert_eq!(gpu.ctx.pool_stats()?.used, 0);
    Ok(())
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
        cudrive_emulator::on_call(|_| {
            (fastrand::u8(..8) == 0).then(std::thread::yield_now).unwrap_or_default()
        });
        run_and_check_nothing_is_left(gpu, 4, 4, 2000)
    });
}

/// `compute-sanitizer` can follow the order of these.
#[test]
fn with_unbranched_graphs() {
    anywhere(|gpu| {
        [1, 4].into_iter().try_for_each(|threads| run_with(gpu, 7, threads, 2000, 1, None))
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
    anywhere(|gpu| run_with(gpu, 3, 4, 20_000, 3, gpu.ctx.split(1, 16)?.0.pop()));
}

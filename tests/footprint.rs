//! The crate's use of memory: flat over long runs, and no heap at all on the hot path.
//!
//! This is a binary of its own because it replaces the allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::*;
use std::sync::atomic::{AtomicIsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use cudrive::sys::*;
use cudrive::{
    Args, Context, DeviceSlice, GraphCache, GraphCacheOptions, Kernel, LaunchConfig, PoolOptions,
    Result, Stream,
};
use test_harness::Backend;

const ROUNDS: u32 = 100_000;

static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.fetch_add(layout.size() as isize, Ordering::Relaxed);
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size() as isize, Ordering::Relaxed);
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Rig {
    ctx: Context,
    stream: Stream,
    kernel: Kernel,
    /// Lives through all rounds, and is read in each.
    weights: DeviceSlice<u32>,
    total: DeviceSlice<u32>,
}

impl Rig {
    fn new() -> Result<Self> {
        let ctx = Context::new(0)?;
        let (stream, kernel) = (
            ctx.create_stream()?,
            ctx.load_library(include_str!("../kernels/testing.ptx"))?.kernel("mix")?,
        );
        Ok(Self { weights: stream.upload(&[1])?, total: stream.zeros(1)?, ctx, stream, kernel })
    }

    /// `out = 3 * out + input`.
    fn mix(&self, stream: &Stream, out: &DeviceSlice<u32>, input: &DeviceSlice<u32>) -> Result<()> {
        // SAFETY: the kernel reads one word and updates another.
        unsafe {
            stream.launch(
                &self.kernel,
                LaunchConfig::new(1, 1),
                (out.shared_mut(), input, 0u32, 1u32),
            )
        }
    }

    /// The heap, the device's memory, and the process's resident memory where that is known.
    fn usage(&self) -> Result<[isize; 3]> {
        // The emulator keeps its own record of work until the host has seen it finish.
        if test_harness::backend() == Backend::Emulator {
            let _current = self.ctx.enter()?;
            // SAFETY: the context is current. cudrive learns nothing from this call.
            assert_eq!(unsafe { driver().unwrap().cuCtxSynchronize() }, CUresult::CUDA_SUCCESS);
        }
        let memory = self.ctx.memory_info()?;
        let statm = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
        let pages: isize = statm.split(' ').nth(1).map_or(0, |pages| pages.parse().unwrap());
        Ok([
            LIVE_BYTES.load(Ordering::Relaxed),
            (memory.total - memory.free) as isize,
            pages * 4096,
        ])
    }
}

/// Runs rounds that each mix a 1 into `total`. The host never waits through cudrive, so the crate
/// must find out by itself what has finished.
fn stays_flat(mut round: impl FnMut(&Rig) -> Result<()>) {
    stays_flat_with(|_| Ok(()), |rig, ()| round(rig));
}

/// As [`stays_flat`], with something that lasts through all rounds.
fn stays_flat_with<S>(
    prepare: impl FnOnce(&Rig) -> Result<S>,
    mut round: impl FnMut(&Rig, &mut S) -> Result<()>,
) {
    // A GPU's free memory is one figure for all processes, so these tests would measure one another.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = (test_harness::backend() == Backend::Gpu)
        .then(|| TURN.lock().unwrap_or_else(PoisonError::into_inner));
    test_harness::isolated(|| {
        let (rig, mut samples) = (Rig::new()?, Vec::with_capacity(1000));
        let mut lasting = prepare(&rig)?;
        for _ in 0..1000 {
            (0..ROUNDS / 1000).try_for_each(|_| round(&rig, &mut lasting))?;
            samples.push(rig.usage()?);
        }
        // Records of finished work are swept in batches, so the heap rises and falls by up to 750 KB. Only what
        // stays above an early peak has grown.
        let growth = [0, 1, 2].map(|index| {
            let of = |sample: &[isize; 3]| sample[index];
            samples[900..].iter().map(of).min().unwrap()
                - samples[100..200].iter().map(of).max().unwrap()
        });
        println!("growth in bytes of the heap, the device and resident memory: {growth:?}");
        let mut steps: Vec<_> = samples.iter().map(|sample| sample[1]).enumerate().collect();
        steps.dedup_by_key(|step| step.1);
        println!("the device's bytes in use, by the sample in which they changed: {steps:?}");
        // The heap may take a step when a queue first reaches a new depth, but not a word in each round.
        // Resident memory, which has the driver's own, gets less than one object a round.
        assert!(growth[0] < 256 << 10 && growth[1] < 64 << 10 && growth[2] < 8 << 20, "{growth:?}");
        assert_eq!(
            rig.stream.download(&rig.total)?,
            [(0..ROUNDS).fold(0u32, |sum, _| sum.wrapping_mul(3).wrapping_add(1))]
        );
        Ok(())
    });
}

#[test]
#[ignore = "takes half a minute on the emulator"]
fn long_run_of_short_lived_streams() {
    stays_flat(|rig| rig.mix(&rig.ctx.create_stream()?, &rig.total, &rig.weights));
}

#[test]
#[ignore = "takes half a minute on the emulator"]
fn long_run_of_short_lived_streams_that_free() {
    stays_flat_with(
        |rig| rig.ctx.create_pool(&PoolOptions::new()),
        |rig, pool| {
            let stream = rig.ctx.create_stream()?;
            // It uses nothing that lasts, so only the pools can find out that it has finished.
            drop((stream.zeros::<u8>(1)?, stream.alloc_in::<u8>(pool, 1)?));
            rig.mix(&rig.stream, &rig.total, &rig.weights)
        },
    );
}

#[test]
#[ignore = "takes half a minute on the emulator"]
fn long_run_of_captures() {
    stays_flat(|rig| {
        let graph = rig
            .stream
            .capture(|| rig.mix(&rig.stream, &rig.total, &rig.stream.duplicate(&rig.weights)?))?;
        // SAFETY: the kernel is right for any data.
        unsafe { graph.instantiate()?.launch(&rig.stream) }
    });
}

#[test]
#[ignore = "takes half a minute on the emulator"]
fn long_run_of_replays_whose_buffers_are_dropped_meanwhile() {
    stays_flat(|rig| {
        let input = rig.stream.upload(&[1u32])?;
        let graph = rig.stream.capture(|| rig.mix(&rig.stream, &rig.total, &input))?;
        graph.keep_alive(Arc::new([0u8; 64]));
        let mut exec = graph.instantiate()?;
        // SAFETY: the kernel is right for any data.
        unsafe { exec.launch(&rig.stream)? };
        drop((input, graph, exec));
        Ok(())
    });
}

#[test]
#[ignore = "takes half a minute on the emulator"]
fn long_run_of_a_million_updates() {
    let prepare = |rig: &Rig| {
        let graph = rig.stream.capture(|| rig.mix(&rig.stream, &rig.total, &rig.weights))?;
        Ok((graph.instantiate()?, graph.nodes()?[0]))
    };
    stays_flat_with(prepare, |rig, (exec, node)| {
        for update in (0..1_000_000 / ROUNDS).rev() {
            // Only the last of them is launched.
            let input =
                if update == 0 { rig.stream.duplicate(&rig.weights) } else { rig.stream.alloc(1) }?;
            let args = (rig.total.shared_mut(), &input, 0u32, 1u32);
            // SAFETY: the kernel reads one word and updates another.
            unsafe { exec.set_kernel(*node, &rig.kernel, LaunchConfig::new(1, 1), args)? };
        }
        // SAFETY: the kernel is right for any data.
        unsafe { exec.launch(&rig.stream) }
    });
}

#[test]
#[ignore = "takes half a minute on the emulator"]
fn long_run_of_steps_of_ever_new_shapes() {
    let options = GraphCacheOptions::new().limit(2 << 20);
    let prepare = |rig: &Rig| {
        let narrow = rig.kernel.library().unwrap().kernel("narrow")?;
        Ok((GraphCache::with_options(&options), narrow, 0u32))
    };
    stays_flat_with(prepare, |rig, (cache, narrow, round)| {
        *round += 1;
        // Four steps have one shape, which gets a graph and evicts another. The next four have a shape each.
        let shape = if *round % 8 < 4 { *round / 8 * 8 } else { *round };
        let len = 1 + *round as usize % 1000;
        let step = || {
            let mut input = rig.stream.alloc::<u32>(len)?;
            for bit in 0..17 {
                match shape >> bit & 1 {
                    // SAFETY: the kernel does nothing.
                    0 => unsafe { rig.stream.launch(narrow, LaunchConfig::new(1, 1), ()) },
                    _ => rig.stream.copy(&rig.weights, &mut input.slice_mut(..1)),
                }?;
            }
            rig.stream.upload_into(&[1], &mut input.slice_mut(..1))?;
            rig.mix(&rig.stream, &rig.total, &input)
        };
        // SAFETY: no other code uses the stream.
        unsafe { cache.run(&rig.stream, step) }?;
        assert!(*round < ROUNDS || cache.stats().evicted > u64::from(ROUNDS) / 50, "{cache:?}");
        Ok(())
    });
}

/// The emulator, with its own allocations left out of the count.
fn uncounted_emulator() -> Driver {
    static EMULATOR: LazyLock<Driver> = LazyLock::new(cudrive_emulator::driver);
    let mut table = std::collections::HashMap::new();
    macro_rules! wrap {
        ($(fn $name:ident($($param:ident: $ty:ty),*);)*) => {$(
            #[allow(non_snake_case)]
            unsafe extern "system" fn $name($($param: $ty),*) -> CUresult {
                let before = ALLOCATIONS.get();
                // SAFETY: the contract is the same.
                (unsafe { EMULATOR.$name($($param),*) }, ALLOCATIONS.set(before)).0
            }
            table.insert(Function::$name, $name as *const c_void);
        )*};
    }
    for_each_function!(wrap);
    // SAFETY: each wrapper has its function's signature.
    unsafe { Driver::from_lookup("uncounted", |function| table[&function]) }
}

#[test]
fn work_on_one_stream_makes_no_heap_allocation() {
    test_harness::in_child("", &[], || {
        install(uncounted_emulator())?;
        let rig = Rig::new()?;
        let (stream, mut slab, event) =
            (&rig.stream, rig.stream.zeros::<u32>(100)?, rig.ctx.create_event()?);
        let mut exec =
            stream.capture(|| rig.mix(stream, &rig.total, &rig.weights))?.instantiate()?;
        let before = ALLOCATIONS.get();
        for index in 1..100 {
            rig.mix(stream, &rig.total, &rig.weights)?;
            stream
                .copy(&slab.slice(index - 1..index), &mut slab.slice(index..=index).shared_mut())?;
            stream.with_ptrs((&mut slab, &rig.weights), drop)?;
            let mut args = Args::new();
            args.push(rig.total.shared_mut()).push(&rig.weights).push(0u32).push(1u32);
            // SAFETY: the kernel reads one word and updates another.
            unsafe { stream.launch(&rig.kernel, LaunchConfig::new(1, 1), args)? };
            // SAFETY: the kernel is right for any data.
            unsafe { exec.launch(stream)? };
            if index % 10 == 0 { stream.synchronize() } else { stream.record(&event) }?;
        }
        assert_eq!(ALLOCATIONS.get() - before, 0);
        Ok(())
    });
}

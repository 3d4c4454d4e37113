//! The emulator's checks inside kernels: each seeded mistake is reported, and no correct twin is.

use cudrive_emulator::ReportKind::{self, *};
use cudrive_emulator::take_reports;

use crate::support::*;

const MISTAKES: &str = include_str!("../../kernels/mistakes.ptx");
const SOURCE: &str = include_str!("../../kernels/mistakes.cu");
const ORDINARY: &str = include_str!("../../kernels/ordinary.ptx");
const DEBUG: &str = include_str!("../../kernels/debug.ptx");

/// A pair of kernels, their blocks, the first result of the right one, and the kind and some words of the wrong one's report.
type Case = (&'static str, u32, u32, ReportKind, &'static str);

#[rustfmt::skip]
const CASES: [Case; 38] = [
    ("read_later_thread", 1, 32, Race, "of the shared variable"),
    ("read_earlier_thread", 1, 0, Race, "thread [0, 0, 0] of block [0, 0, 0], which writes"),
    ("overwrite_tile", 1, 190, Race, "4tile`"),
    ("within_warp", 1, 0, Race, "thread [1, 0, 0]"),
    ("between_warps", 1, 0, Race, "thread [32, 0, 0]"),
    ("global_histogram", 1, 16, Race, "byte 0 of argument 0"),
    ("shared_histogram", 1, 16, Race, "4bins`"),
    ("count_before_zeroing", 1, 2016, Race, "atomically"),
    ("read_before_all_counted", 1, 2016, Race, "thread [63, 0, 0]"),
    ("store_together", 3, 7, Race, "thread [1, 0, 0]"),
    ("neighbouring_bytes", 1, 0x0302_0100, Race, "byte 0 of argument 0"),
    ("between_blocks", 2, 0, Race, "block [1, 0, 0]"),
    ("block_atomic", 2, 4032, Race, "the scope of its block"),
    ("missing_fence", 4, 10, Race, "block [3, 0, 0]"),
    ("narrow_fence", 4, 10, Race, "block [3, 0, 0]"),
    ("volatile_flag", 2, 63, Race, "block [1, 0, 0]"),
    ("spin_lock", 3, 15, Race, "block [1, 0, 0]"),
    ("swap_loop", 2, 63, Race, "argument 0"),
    ("reuse_cub_storage", 1, 8128, Race, "inlined from block_reduce"),
    ("copy_without_barrier", 1, 0, Race, "cp.async"),
    ("arrive_without_wait", 1, 0, Race, "4tile`"),
    ("add_to_unzeroed", 1, 0x3f80_0000, Uninitialized, "byte 0 of argument 0"),
    ("count_in_unzeroed", 1, 2016, Uninitialized, "atom.global"),
    ("partly_filled_tile", 1, 1225, Uninitialized, "byte 200 of the shared variable"),
    ("local_array", 1, 6, Uninitialized, "local memory"),
    ("branch_on_garbage", 1, 9, Uninitialized, "decides a branch"),
    ("index_by_garbage", 1, 63, Uninitialized, "is an address"),
    ("harmless_garbage", 1, 98, Uninitialized, "4tile`"),
    ("copy_without_wait", 1, 3, Uninitialized, "has not been waited for"),
    ("write_past_view", 1, 1, OutOfBounds, "offset 1024 lies outside the 1024-byte view that is argument 0"),
    ("write_to_input", 1, 1, ReadOnly, "argument 1"),
    ("overrun_shared_array", 1, 3, OutOfBounds, "5first`"),
    ("halo_before_array", 1, 1, OutOfBounds, "offset -4"),
    ("shuffle_from_exited", 1, 190, Uninitialized, "which is absent"),
    ("shuffle_outside_mask", 1, 1, Uninitialized, "lane 16, which is outside the mask"),
    ("vote_with_exited", 1, 0xa_aaaa, Divergence, "names lane 20"),
    ("outside_own_mask", 1, 3, Divergence, "lane 16 is outside"),
    ("divergent_barrier", 1, 3, Divergence, "two barriers"),
];

fn checked(test: impl FnOnce(&Gpu) -> Outcome) {
    emulated_as(Config::new().check_kernels(true), test);
}

fn numbers(stream: &Stream) -> Result<DeviceSlice<u32>> {
    stream.upload(&Vec::from_iter(0..256))
}

/// Gives the kernel's output.
fn run(gpu: &Gpu, library: &Library, name: &str, blocks: u32) -> Result<Vec<u32>> {
    let (mut buffer, input) = (gpu.a.alloc::<u32>(300)?, numbers(&gpu.a)?);
    let mut out = buffer.slice_mut(16..16 + 256);
    if !name.contains("unzeroed") {
        gpu.a.zero(&mut out)?;
    }
    let config = LaunchConfig::new(blocks, 64);
    let config = config.cooperative(name.starts_with("between_blocks"));
    // SAFETY: even the wrong kernels stay within the two allocations. `launch` may refuse one that writes its input.
    unsafe { gpu.a.launch_unchecked(&library.kernel(name)?, config, (&mut out, &input)) }?;
    gpu.a.download(&out)
}

/// The lines of the source that a case's kernels come from.
fn lines_of(name: &str) -> std::ops::Range<usize> {
    let start = SOURCE.lines().position(|line| line == format!("CASE({name}) {{")).unwrap();
    start + 1..start + 2 + SOURCE.lines().skip(start).position(|line| line == "}").unwrap()
}

#[test]
fn each_mistake_is_reported_with_its_kernel_and_line() {
    assert_eq!(SOURCE.lines().filter(|line| line.starts_with("CASE(")).count(), CASES.len());
    checked(|gpu| {
        let (library, mut missed) = (gpu.ctx.load_library(MISTAKES)?, Vec::new());
        for (name, blocks, _, kind, words) in CASES {
            let (outcome, reports) =
                (run(gpu, &library, &format!("{name}_wrong"), blocks), take_reports());
            // These two call a function that has the lines.
            let lines = if name.ends_with("_fence") {
                lines_of("block_atomic").end..lines_of(name).start
            } else {
                lines_of(name)
            };
            let is_it = |text: String| {
                text.contains(words)
                    && text.contains(&format!("`{name}_wrong`"))
                    && lines.clone().any(|line| text.contains(&format!("mistakes.cu:{line},")))
            };
            if outcome.is_ok()
                || !reports.iter().any(|report| report.kind() == kind && is_it(report.to_string()))
            {
                missed.push(format!("{name}: {reports:#?}"));
            }
        }
        assert!(missed.is_empty(), "{}", missed.join("\n"));
        Ok(())
    });
}

fn run_twins(gpu: &Gpu) -> Outcome {
    let library = gpu.ctx.load_library(MISTAKES)?;
    for (name, blocks, first, ..) in CASES {
        assert_eq!(run(gpu, &library, &format!("{name}_right"), blocks)?[0], first, "{name}");
    }
    Ok(())
}

#[test]
fn no_twin_is_reported() {
    checked(run_twins);
}

#[test]
fn the_twins_give_the_same_results_anywhere() {
    anywhere(run_twins);
}

#[test]
fn nothing_is_reported_unless_the_checks_are_on() {
    emulated_as(Config::new().check_kernels(false), |gpu| {
        let library = gpu.ctx.load_library(MISTAKES)?;
        CASES.iter().try_for_each(|(name, blocks, ..)| {
            run(gpu, &library, &format!("{name}_wrong"), *blocks).map(drop)
        })?;
        Ok(())
    });
}

#[test]
fn the_variable_turns_the_checks_on() {
    let variables =
        [("CUDRIVE_CHECK", " All\n"), ("CUDRIVE_BACKEND", "emulator"), ("CUDRIVE_DRIVER", "")];
    test_harness::in_child("", &variables, || {
        cudrive_emulator::install_if_no_gpu()?;
        let gpu = Gpu::open(0)?;
        assert!(run(&gpu, &gpu.ctx.load_library(MISTAKES)?, "within_warp_wrong", 1).is_err());
        Ok(())
    });
}

fn run_ordinary(gpu: &Gpu) -> Outcome {
    let rounded = |at: u32| {
        if at < 16 {
            at
        } else {
            (at as f32 / (1 << (at.ilog2() - 3)) as f32).round_ties_even() as u32
                * (1 << (at.ilog2() - 3))
        }
    };
    type Expected<'a> = &'a dyn Fn(u32) -> u32;
    let cases: [(&str, &str, Expected<'_>); 8] = [
        (ORDINARY, "sort_descending", &|at| 127 - at),
        (ORDINARY, "scan_partial_tile", &|at| at * (at + 1) / 2),
        (ORDINARY, "reduce_in_groups", &|_| 2016),
        (ORDINARY, "stage_with_barrier", &|at| 255 - at),
        (ORDINARY, "release_and_acquire", &|_| 42),
        (ORDINARY, "tensor_product", &|at| 2 * (at % 16 * 16 + at / 16)),
        (ORDINARY, "round_to_fp8", &rounded),
        (DEBUG, "reverse", &|at| 63 - at),
    ];
    for (image, name, expected) in cases {
        let found = run(gpu, &gpu.ctx.load_library(image)?, name, 1)?;
        assert_eq!(found[..64], Vec::from_iter((0..64).map(expected)), "{name}");
    }
    Ok(())
}

#[test]
fn kernels_that_use_the_toolkits_libraries_run_anywhere() {
    anywhere(run_ordinary);
}

#[test]
fn kernels_that_use_the_toolkits_libraries_are_not_reported() {
    checked(run_ordinary);
}

#[track_caller]
fn is_reported(gpu: &Gpu, kind: ReportKind) {
    assert!(gpu.a.synchronize().is_err());
    assert_eq!(Vec::from_iter(take_reports().iter().map(|report| report.kind())), [kind]);
}

#[test]
fn a_view_is_known_in_graphs_steps_and_unoptimised_code() {
    checked(|gpu| {
        let (reverse, input) = (gpu.ctx.load_library(DEBUG)?.kernel("reverse")?, numbers(&gpu.a)?);
        let (buffer, config) = (gpu.a.zeros::<u32>(64)?, LaunchConfig::new(1, 64));
        let args = |len: usize| (buffer.slice(..len).shared_mut(), &input);
        // SAFETY: the kernel stays within the buffers, though not within the shorter view.
        unsafe {
            let launch = |len| gpu.a.launch(&reverse, config, args(len));
            launch(63)?;
            is_reported(gpu, OutOfBounds);
            run_once(&gpu.a.capture(|| launch(63))?, &gpu.a)?;
            is_reported(gpu, OutOfBounds);

            let graph = gpu.ctx.create_graph()?;
            let (node, mut exec) =
                (graph.add_kernel(&[], &reverse, config, args(63))?, graph.instantiate()?);
            exec.launch(&gpu.a)?;
            is_reported(gpu, OutOfBounds);
            exec.set_kernel(node, &reverse, config, args(64))
                .and(exec.launch(&gpu.a))
                .and(gpu.a.synchronize())?;

            let mut cache = GraphCache::new();
            for len in [63, 63, 64, 63] {
                cache.run(&gpu.a, || [64, 64, 64, len].into_iter().try_for_each(launch))?;
                if len == 63 { is_reported(gpu, OutOfBounds) } else { gpu.a.synchronize()? }
            }
        }
        Ok(())
    });
}

#[test]
fn memory_that_another_buffer_has_left_is_uninitialised() {
    checked(|gpu| {
        let scratch = gpu.ctx.create_scratch()?;
        let forget_to_zero = |len: usize| {
            drop(gpu.a.zeros::<u32>(len)?);
            gpu.bump(&gpu.a, &gpu.a.alloc::<u32>(len)?.slice(..4), 1)
        };
        forget_to_zero(4)?;
        is_reported(gpu, Uninitialized);
        step(&mut GraphCache::new(), &gpu.a, || forget_to_zero(4))?;
        is_reported(gpu, Uninitialized);
        for (options, len) in
            [(CaptureOptions::new(), 4), (CaptureOptions::new().scratch(&scratch), 1 << 19)]
        {
            run_once(&gpu.a.capture_with(&options, || forget_to_zero(len))?.0, &gpu.a)?;
            is_reported(gpu, Uninitialized);
        }
        Ok(())
    });
}

#[test]
fn a_copy_carries_what_is_uninitialised_and_other_code_may_initialise_scratch() {
    checked(|gpu| {
        let mut half = gpu.a.alloc::<u32>(1000)?;
        gpu.a.zero(&mut half.slice_mut(1..500))?;
        let copy = gpu.a.duplicate(&half.slice(1..))?;
        gpu.bump(&gpu.a, &copy.slice(..499), 1).and(gpu.a.download(&copy))?;
        gpu.bump(&gpu.a, &copy.slice(499..500), 1)?;
        is_reported(gpu, Uninitialized);

        let graph = gpu.a.capture(|| {
            drop(gpu.a.zeros::<u32>(4)?);
            let mut reused = gpu.a.alloc::<u32>(4)?;
            gpu.a.with_ptrs(&mut reused, |at| {
                raw!(cuMemsetD32Async(at.as_raw(), 0, 4, gpu.a.as_raw()))
            })?;
            gpu.bump(&gpu.a, &reused, 1)
        })?;
        Ok(run_once(&graph, &gpu.a).and(gpu.a.synchronize())?)
    });
}

#[test]
fn printf_prints_what_c_does() {
    let print = || {
        test_harness::backend();
        let gpu = Gpu::open(0)?;
        assert_eq!(run(&gpu, &gpu.ctx.load_library(ORDINARY)?, "print_all", 1)?[0], 10);
        Ok(())
    };
    if let Some(output) = test_harness::child_output("", &[], print) {
        let expected = "-3|   42|ff  |-1099511627776|4464|B|1.25|1.000000e+10|     right|cu|100%\n";
        assert!(
            output.status.success() && String::from_utf8_lossy(&output.stdout).contains(expected),
            "{output:?}"
        );
    }
}

mod faults {
    use super::*;

    #[test]
    fn a_failed_assertion_gives_its_text_place_and_thread() {
        let fail = || {
            test_harness::backend();
            let gpu = Gpu::open(0)?;
            fails(
                run(&gpu, &gpu.ctx.load_library(ORDINARY)?, "fail_assertion", 2),
                ErrorKind::Fault,
                &["ASSERT"],
            );
            Ok(())
        };
        if let Some(output) = test_harness::child_output("", &[], fail) {
            let line = include_str!("../../kernels/ordinary.cu")
                .lines()
                .position(|line| line.contains("assert("))
                .unwrap()
                + 1;
            let expected = format!(
                "ordinary.cu:{line}: void fail_assertion(unsigned int *, const unsigned int *): block: [1,0,0], thread: [9,0,0] \
                 Assertion `in[threadIdx.x] != 9 || blockIdx.x != 1` failed."
            );
            assert!(
                output.status.success()
                    && String::from_utf8_lossy(&output.stderr).contains(&expected),
                "{output:?}"
            );
        }
    }

    #[test]
    fn a_later_error_names_the_test_that_was_to_blame() {
        test_harness::emulated_messily(Config::new(), || {
            let gpu = Gpu::open(0)?;
            let culprit = || gpu.run(&gpu.b, "store", (8u64, 1u32)).and(gpu.b.synchronize());
            std::thread::scope(|scope| {
                std::thread::Builder::new()
                    .name("tests::culprit".into())
                    .spawn_scoped(scope, culprit)
                    .map(drop)
            })?;
            fails(gpu.a.zeros::<u8>(1), ErrorKind::Fault, &["the thread `tests::culprit`"]);
            Ok(())
        });
    }
}

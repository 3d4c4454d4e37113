//! Kernels compiled by `nvcc`, against the same computations in Rust.

use crate::raw::*;

/// Runs a kernel of `language.cu`, and gives its input and output.
fn run(gpu: &Gpu, name: &str) -> (Vec<u32>, Vec<u32>) {
    let input: Vec<u32> =
        (1..=64u32).map(|i| i.wrapping_mul(2_654_435_761).rotate_left(i)).collect();
    let library = gpu.load(include_bytes!("../../../kernels/language.ptx"));
    let output = gpu.run(library, name, 64, &input, 64);
    ok!(gpu, cuLibraryUnload(library));
    (input, output)
}

/// `expected` gives a thread's output from the whole input.
fn check(name: &str, expected: impl Fn(&[u32], usize) -> u32) {
    anywhere(|gpu| {
        let (input, output) = run(gpu, name);
        assert_eq!(output, (0..64).map(|thread| expected(&input, thread)).collect::<Vec<_>>());
    });
}

#[test]
fn calls_by_value_recursive_and_indirect() {
    const FIBONACCI: [u32; 10] = [0, 1, 1, 2, 3, 5, 8, 13, 21, 34];
    check("calls", |input, t| {
        input[t].wrapping_add(6 + FIBONACCI[t % 10] + [2 * t, t * t][t % 2] as u32)
    });
}

#[test]
fn constant_and_global_variables() {
    check("variables", |input, t| [2, 3, 5, 7][input[t] as usize % 4] + 100);
}

#[test]
fn generic_pointers_to_each_space() {
    check("generic_pointers", |input, t| input[t].wrapping_add(1 + 11 + 21));
}

#[test]
fn local_arrays() {
    check("local_sort", |input, t| {
        let mut values: [u32; 8] = std::array::from_fn(|i| input[(t + i) % 64]);
        values.sort_unstable();
        values[t % 8]
    });
}

#[test]
fn loops_and_switches() {
    check("branches", |input, t| {
        let next = |&n: &u32| (n != 1).then_some(if n % 2 == 1 { 3 * n + 1 } else { n / 2 });
        let steps = std::iter::successors(Some(input[t] % 50 + 1), next).count() as u32 - 1;
        [steps, steps << 3, !steps, steps / 7, 0, 0][t % 6]
    });
}

#[test]
fn vector_loads_and_stores() {
    check("vectors", |input, t| input[t ^ 3]);
}

#[test]
fn narrow_and_wide_integers() {
    check("narrow_types", |input, t| {
        (i32::from(bytemuck::cast_slice::<_, i8>(input)[t])
            * i32::from(bytemuck::cast_slice::<_, u16>(input)[t])) as u32
    });
}

#[test]
fn integers_of_128_bits() {
    check("wide_types", |input, t| {
        let big = u128::from(input[t]) << 50 | 0xf_ffff_ffff_ffff;
        (big.wrapping_mul(big).wrapping_add(big) >> 70) as u32
    });
}

/// Runs a kernel of `int128.cu` on pairs of numbers. `divide` gives their quotient and remainder,
/// or None where C++ leaves those undefined.
fn check_128(name: &str, divide: impl Fn(u128, u128) -> Option<[u128; 2]>) {
    let mixed = 0x0123_4567_89ab_cdef_fedc_ba98_7654_3211;
    let magnitudes = [0, 1, 7, 100, u64::MAX.into(), 1 << 64, mixed >> 40, mixed, u128::MAX >> 1];
    let numbers: Vec<u128> = magnitudes.into_iter().flat_map(|n| [n, !n]).collect();
    let pairs = numbers.iter().flat_map(|&a| numbers.iter().map(move |&b| [a, b]));
    let mut pairs: Vec<_> = pairs.filter(|&[a, b]| divide(a, b).is_some()).collect();
    pairs.resize(pairs.len().next_multiple_of(256), [100, 7]);
    anywhere(|gpu| {
        let library = gpu.load(include_bytes!("../../../kernels/int128.ptx"));
        let input = bytemuck::cast_slice(&pairs);
        let output = gpu.run(library, name, pairs.len() as u32, input, 20 * pairs.len());
        ok!(gpu, cuLibraryUnload(library));
        for (&[a, b], words) in pairs.iter().zip(output.chunks(20)) {
            let [quotient, remainder] = divide(a, b).unwrap();
            assert_eq!(
                bytemuck::pod_read_unaligned::<[u128; 5]>(bytemuck::cast_slice(words)),
                [quotient, remainder, a.wrapping_mul(b), a.wrapping_add(b), a.wrapping_sub(b)],
                "for {a:#x} and {b:#x}"
            );
        }
    });
}

#[test]
fn unsigned_arithmetic_in_128_bits() {
    check_128("unsigned_128", |a, b| Some([a.checked_div(b)?, a % b]));
}

#[test]
fn signed_arithmetic_in_128_bits() {
    check_128("signed_128", |a, b| {
        let (a, b) = (a as i128, b as i128);
        Some([a.checked_div(b)? as u128, (a % b) as u128])
    });
}

#[test]
fn shared_memory_and_barriers() {
    check("barriers", |input, t| {
        let odd = input.iter().filter(|&word| word & 1 == 1).count() as u32;
        input[..=t].iter().fold(odd + 100, |sum, &word| sum.wrapping_add(word))
    });
}

#[test]
fn atomics() {
    check("atomics", |input, t| match t {
        0..8 => input.iter().filter(|&&word| word as usize % 8 == t).count() as u32,
        8 => u32::MAX,
        9 => 4,
        10 => 128,
        11 => *input.iter().max().unwrap(),
        _ => 0,
    });
}

#[test]
fn warp_shuffles() {
    check("shuffles", |input, t| {
        let (up, down) = (if t % 32 == 0 { t } else { t - 1 }, if t % 8 < 6 { t + 2 } else { t });
        let times = |factor: u32, lane: usize| input[lane].wrapping_mul(factor);
        input[t / 32 * 32 + 3] ^ times(2, up) ^ times(3, down) ^ times(5, t ^ 5)
    });
}

#[test]
fn warp_votes_in_divergent_branches() {
    check("votes", |input, t| match input[t] & 1 {
        1 => {
            (0..32)
                .filter(|lane| input[t / 32 * 32 + lane] & 3 == 3)
                .map(|lane| 1u32 << lane)
                .sum::<u32>()
                + 1
        }
        _ => 0xf << (t % 32 / 4 * 4),
    });
}

#[test]
fn half_precision() {
    check("halves", |input, t| 2 * (input[t] % 32 + t as u32) + 2);
}

#[test]
fn the_mathematical_library() {
    anywhere(|gpu| {
        let (input, output) = run(gpu, "mathematics");
        for (word, bits) in input.into_iter().zip(output) {
            let x = f64::from((word % 1000) as f32 / 100.0 + 0.1);
            let expected = 2.0 * ((-x).exp() + x.ln())
                + x.sin()
                + x.sqrt()
                + x.powf(0.3)
                + x.tanh()
                + x.cos()
                + 1.0 / x;
            assert!((f64::from(f32::from_bits(bits)) - expected).abs() < 1e-5, "at {x}");
        }
    });
}

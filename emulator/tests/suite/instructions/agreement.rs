//! When two results count as the same.
//!
//! Results must be equal bit for bit. There are three exceptions:
//!
//! - An approximate instruction may be off by the error that the PTX manual allows.
//! - `sin` and `cos` of finite angles beyond 100π are not compared, since the manual gives no bound.
//! - If several inputs of `f64` arithmetic are NaNs, any NaN will do. A GPU keeps one input's
//!   payload, and `ptxas` is free to swap the inputs.

use std::f64::consts::PI;

use super::forms::Form;
use super::kernels::Results;
use super::values::{Columns, Format, ROWS};

/// Replaces each NaN that could have come from several inputs with one fixed NaN.
pub fn without_ambiguous_nans(form: &Form, columns: &Columns, mut results: Results) -> Results {
    const ARITHMETIC: [&str; 10] =
        ["add.", "sub.", "mul.", "fma.", "mad.", "div.", "min.", "max.", "atom.", "red."];
    if !form.words().any(|word| ARITHMETIC.iter().any(|opcode| word.starts_with(opcode))) {
        return results;
    }
    let is_nan = |bits: u64| f64::from_bits(bits).is_nan();
    let doubles = form.inputs.iter().filter(|input| input.ty == "f64");
    let doubles: Vec<_> = doubles.map(|input| &columns[input]).collect();
    // An atomic's first result is the old value, which involves no arithmetic.
    let result = results.last_mut().unwrap();
    for row in 0..ROWS {
        if is_nan(result[row]) && doubles.iter().filter(|input| is_nan(input[row])).count() > 1 {
            result[row] = f64::NAN.to_bits();
        }
    }
    results
}

/// Whether two results of `form` in `row` agree.
pub fn agree(form: &Form, columns: &Columns, row: usize, results: [u64; 2]) -> bool {
    if results[0] == results[1] || !form.is_approximate() {
        return results[0] == results[1];
    }
    let (name, input) = (form.words().next().unwrap(), columns[&form.inputs[0]][row]);
    match form.results[0].ty.strip_suffix("x2") {
        Some(ty) => [0, 16].into_iter().all(|shift| {
            let half = |bits: u64| bits >> shift & 0xffff;
            are_close(name, ty, half(input), results.map(half))
        }),
        None => are_close(name, &form.results[0].ty, input, results),
    }
}

enum Error {
    Ulps(u64),
    /// These two hold a power of two's exponent.
    Absolute(f64),
    Relative(f64),
}

fn are_close(name: &str, ty: &str, input: u64, [first, second]: [u64; 2]) -> bool {
    let format = Format::of(ty).unwrap();
    let [input, x, y] = [input, first, second].map(|bits| format.value(bits));
    if input == 0.0 || ![input, x, y].into_iter().all(f64::is_finite) {
        return first == second;
    }
    let error = match (name.split('.').next().unwrap(), ty) {
        // The manual gives no bound for `f64`. With `.ftz`, only the upper 32 bits are computed.
        (_, "f64") if name.contains(".ftz") => {
            return (first | second) as u32 == 0 && first.abs_diff(second) <= 1 << 32;
        }
        (_, "f64") | ("rcp", _) => Error::Ulps(1),
        ("div", _) | ("ex2", "f32") => Error::Ulps(2),
        ("sqrt", _) => Error::Relative(-23.0),
        ("rsqrt", _) => Error::Relative(-22.9),
        ("sin" | "cos", _) if input.abs() <= 2.0 * PI => Error::Absolute(-20.5),
        ("sin" | "cos", _) if input.abs() <= 100.0 * PI => Error::Absolute(-14.7),
        ("sin" | "cos", _) => return true,
        ("lg2", _) if 0.5 < input && input < 2.0 => Error::Absolute(-22.0),
        ("lg2", _) => Error::Relative(-22.0),
        ("ex2", "f16") => Error::Relative(-9.9),
        ("ex2", "bf16") => Error::Relative(-7.0),
        ("tanh", "f32") => Error::Relative(-11.0),
        ("tanh", "f16") => Error::Absolute(-10.987),
        ("tanh", "bf16") => Error::Absolute(-8.0),
        _ => panic!("add the error that the PTX manual allows for {name}"),
    };
    let bound = match error {
        Error::Ulps(ulps) => return first.abs_diff(second) <= ulps,
        Error::Absolute(exponent) => exponent.exp2(),
        Error::Relative(exponent) => exponent.exp2() * x.abs().max(format.least_normal()),
    };
    // The manual measures from the true value, from which the emulator's is half an ulp away.
    let ulp = (format.value(first ^ 1) - x).abs();
    (x - y).abs() <= bound + ulp / 2.0
}

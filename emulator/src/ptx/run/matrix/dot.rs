//! One element of a matrix product, as an H100's tensor cores compute it.

use crate::ptx::isa::{Class, Mod, Mods, Opcode, Type};
use crate::ptx::run::real::Format;
use crate::ptx::run::{Outcome, float, narrow};

/// Each term is cut off this many bits below the largest one's exponent.
const KEPT_BITS: i32 = 25;

/// The types of a product's parts, and how its terms are grouped.
#[derive(Clone, Copy)]
pub(super) struct Types {
    pub result: Type,
    pub factors: [Type; 2],
    pub addend: Type,
    /// The products in one fused sum. `wmma` on `tf32` makes two such sums.
    pub fused: usize,
}

/// A number, and the exponent that it is aligned by. A product's is the sum of its factors' exponents.
#[derive(Clone, Copy)]
struct Term(f64, i32);

fn term(ty: Type, bits: u64) -> Term {
    let (value, least) = match ty.class {
        Class::TensorFloat => (f32::from_bits(bits as u32 & !0x1fff).into(), -126),
        Class::Float8 { .. } => (narrow::widen(ty, bits), -14),
        _ => (float::value(ty, bits, Mods::default()), Format::of(ty).least_exponent),
    };
    Term(value, ((value.to_bits() >> 52 & 0x7ff) as i32 - 1023).max(least))
}

/// `addend` plus the sum of the products of `pairs`.
pub(super) fn dot(types: Types, mods: Mods, pairs: &[[u64; 2]], addend: u64) -> Outcome<u64> {
    let Types { result, factors: [left, right], .. } = types;
    if !result.is_float() {
        let sum = pairs.iter().map(|&[a, b]| left.integer(a) * right.integer(b)).sum::<i128>()
            + result.integer(addend);
        return Ok(if mods.has(Mod::Satfinite) { result.clamp(sum) } else { sum } as u32 as u64);
    } else if result.bits == 64 {
        return pairs.iter().try_fold(addend, |sum, &[a, b]| {
            float::arithmetic(Opcode::Fma, result, mods, [a, b, sum, 0])
        });
    }
    let product = |&[a, b]: &[u64; 2]| {
        let [a, b] = [term(left, a), term(right, b)];
        Term(a.0 * b.0, a.1 + b.1)
    };
    if let Class::Float8 { .. } = left.class {
        // The factors are widened to `f16`: the low half of each register, and then the high half. The addend comes last.
        let half = |which: usize| pairs.chunks(2).skip(which).step_by(2).flatten().map(product);
        let sum = [0, 1]
            .into_iter()
            .fold(0, |sum, which| fused_sum(result, half(which).chain([term(result, sum)])));
        return float::arithmetic(Opcode::Add, result, mods, [sum, addend, 0, 0]);
    }
    let add =
        |sum: Term, pairs: &[[u64; 2]]| fused_sum(result, pairs.iter().map(product).chain([sum]));
    let (first, rest) = pairs.split_at(types.fused);
    let sum = add(term(types.addend, addend), first);
    Ok(if rest.is_empty() { sum } else { add(term(result, sum), rest) })
}

fn fused_sum(ty: Type, terms: impl Iterator<Item = Term> + Clone) -> u64 {
    let largest = terms.clone().filter(|term| term.0 != 0.0).map(|term| term.1).max().unwrap_or(0);
    let unit = 2f64.powi(largest.min(300) - KEPT_BITS);
    let sum = terms.fold(0.0, |sum, term| sum + (term.0 / unit).trunc()) * unit;
    match ty.bits {
        32 if sum.abs() >= 2f64.powi(128) => {
            float::encode(ty, sum * f64::INFINITY, Mods::default())
        }
        32 => float::encode(ty, sum, Mods::only(Mod::Rz)),
        _ => float::encode(ty, sum, Mods::default()),
    }
}

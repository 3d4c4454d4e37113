//! Comparison and selection.

use std::cmp::Ordering;

use super::float;
use crate::ptx::isa::{Mod, Mods, Type};
use crate::ptx::module::Instruction;

fn holds(ty: Type, mods: Mods, a: u64, b: u64) -> bool {
    use Mod::*;
    let order = match ty.is_float() {
        true => float::value(ty, a, mods).partial_cmp(&float::value(ty, b, mods)),
        false => Some(ty.integer(a).cmp(&ty.integer(b))),
    };
    mods.meets(match order {
        Some(Ordering::Less) => const { Mods::of(&[Lt, Le, Ne, Lo, Ls, Ltu, Leu, Neu, Num]) },
        Some(Ordering::Equal) => const { Mods::of(&[Eq, Le, Ge, Ls, Hs, Equ, Leu, Geu, Num]) },
        Some(Ordering::Greater) => const { Mods::of(&[Gt, Ge, Ne, Hi, Hs, Gtu, Geu, Neu, Num]) },
        None => const { Mods::of(&[Equ, Neu, Ltu, Leu, Gtu, Geu, Nan]) },
    })
}

/// The two results of `setp`. The second compares the upper halves of packed floats, and for other
/// types comes from the opposite comparison.
pub(super) fn predicates(instruction: &Instruction, [a, b, c, _]: [u64; 4]) -> [bool; 2] {
    let Instruction { mods, source_ty, .. } = *instruction;
    let first = holds(source_ty, mods, a, b);
    let second = if source_ty.packed { holds(source_ty, mods, a >> 16, b >> 16) } else { !first };
    let other = c & 1 == 1;
    match mods.first_of(&[Mod::And, Mod::Or, Mod::Xor]) {
        Some(Mod::And) => [first && other, second && other],
        Some(Mod::Or) => [first || other, second || other],
        Some(_) => [first != other, second != other],
        None => [first, second],
    }
}

pub(super) fn set(instruction: &Instruction, inputs: [u64; 4]) -> u64 {
    let Instruction { ty, source_ty, .. } = *instruction;
    let truth = if ty.is_float() { float::float_bits(ty, 1.0) } else { u64::MAX };
    let [low, high] = predicates(instruction, inputs).map(|holds| if holds { truth } else { 0 });
    if source_ty.packed { high << 16 | low & 0xffff } else { low }
}

/// Whether `slct` takes its first source.
pub(super) fn is_not_negative(instruction: &Instruction, bits: u64) -> bool {
    match instruction.source_ty {
        ty if ty.is_float() => float::value(ty, bits, instruction.mods) >= 0.0,
        ty => ty.integer(bits) >= 0,
    }
}

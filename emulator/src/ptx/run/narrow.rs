//! Conversions to and from the floats that only tensor cores compute with: `tf32` and those of 8 bits.

use super::float;
use super::real::{Format, Real, Rounding};
use crate::ptx::isa::{Class, Mod, Mods, Type};
use crate::ptx::module::Instruction;

const HALF: Type = Type::new(Class::Float, 16);
const NAN: u64 = 0x7f;

/// Gives None unless one side of the conversion has such a type.
pub(super) fn convert(instruction: &Instruction, [a, b, ..]: [u64; 4]) -> Option<u64> {
    let Instruction { mods, ty, source_ty, .. } = *instruction;
    let value = |bits| float::value(source_ty, bits, Mods::default());
    let widened = |bits| {
        float::limit(HALF, float::encode(HALF, widen(source_ty, bits), Mods::default()), mods)
    };
    Some(match (ty.class, source_ty.class) {
        (Class::TensorFloat, _) => to_tensor_float(a as u32, mods).into(),
        (Class::Float8 { fraction_bits }, _) => {
            let [high, low] = if source_ty.packed { [a >> 16, a] } else { [a, b] };
            to_float8(fraction_bits, value(high), mods) << 8
                | to_float8(fraction_bits, value(low), mods)
        }
        (_, Class::Float8 { .. }) => widened(a >> 8) << 16 | widened(a),
        _ => return None,
    })
}

/// The number that the low byte of `bits` holds.
pub(super) fn widen(ty: Type, bits: u64) -> f64 {
    if ty.class == (Class::Float8 { fraction_bits: 2 }) {
        return float::value(HALF, bits << 8 & 0xffff, Mods::default());
    }
    // It has no infinity, and is otherwise an `f16` with a smaller bias.
    let shifted = (bits & 0x80) << 8 | (bits & 0x7f) << 7;
    if bits & NAN == NAN { f64::NAN } else { 256.0 * float::value(HALF, shifted, Mods::default()) }
}

fn to_float8(fraction_bits: u32, value: f64, mods: Mods) -> u64 {
    let (least_exponent, largest) = if fraction_bits == 2 { (-14, 0x7b) } else { (-6, 0x7e) };
    let unbounded = Format { fraction_bits, sign: 1 << 15, infinity: 1 << 14, least_exponent };
    let magnitude =
        Real::new(value.abs().min(1e6)).round(unbounded, Rounding::Nearest).min(largest);
    match value.is_sign_negative() {
        _ if value.is_nan() => NAN,
        true if mods.has(Mod::Relu) => 0,
        is_negative => u64::from(is_negative) << 7 | magnitude,
    }
}

fn to_tensor_float(bits: u32, mods: Mods) -> u32 {
    const DROPPED: u32 = 0x1fff;
    let (value, infinity) = (f32::from_bits(bits), f32::INFINITY.to_bits());
    let increment = match mods.first_of(&[Mod::Rna, Mod::Rn]) {
        // A GPU saturates by subtracting from whatever is not finite.
        _ if value.is_nan() && mods.has(Mod::Rna) => {
            return (bits & !DROPPED) - (u32::from(mods.has(Mod::Satfinite)) << 13);
        }
        _ if value.is_nan() => return 0x7fff_e000,
        _ if value.is_sign_negative() && mods.has(Mod::Relu) => return 0,
        Some(Mod::Rna) => DROPPED / 2 + 1,
        Some(_) => DROPPED / 2 + (bits >> 13 & 1),
        None => 0,
    };
    let largest = if mods.has(Mod::Satfinite) { infinity - 1 } else { infinity };
    (bits & 1 << 31 | (value.abs().to_bits() + increment).min(largest)) & !DROPPED
}

//! Float arithmetic and conversion, correctly rounded. Approximate instructions are computed exactly.

use half::{bf16, f16};

use super::Trap;
use super::thread::malformed;
use crate::ptx::isa::{Class, Mod, Mods, Opcode, Type};
use crate::ptx::module::Instruction;

/// The nearest `f64` to a result, and something with the sign of what that left out.
#[derive(Clone, Copy)]
struct Exact(f64, f64);

impl Exact {
    fn sum(a: f64, b: f64) -> Self {
        let sum = a + b;
        let b_part = sum - a;
        Self(sum, (a - (sum - b_part)) + (b - b_part))
    }

    fn integer(value: i128) -> Self {
        Self(value as f64, (value - value as f64 as i128) as f64)
    }

    /// How `candidate` compares with the true result.
    fn excess(self, candidate: f64) -> f64 {
        if candidate == self.0 { -self.1 } else { candidate - self.0 }
    }
}

fn decode(ty: Type, bits: u64) -> f64 {
    match (ty.class, ty.bits) {
        (Class::BrainFloat, _) => bf16::from_bits(bits as u16).to_f64(),
        (_, 16) => f16::from_bits(bits as u16).to_f64(),
        (_, 32) => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

fn is_subnormal(ty: Type, value: f64) -> bool {
    let least_normal = match (ty.class, ty.bits) {
        (Class::Float, 16) => f16::MIN_POSITIVE.to_f64(),
        (_, 64) => f64::MIN_POSITIVE,
        _ => f32::MIN_POSITIVE.into(),
    };
    value != 0.0 && value.abs() < least_normal
}

/// The number in a register.
pub(super) fn value(ty: Type, bits: u64, mods: Mods) -> f64 {
    let value = decode(ty, bits);
    if mods.has(Mod::Ftz) && is_subnormal(ty, value) { 0f64.copysign(value) } else { value }
}

/// The bits of the nearest float of type `ty`.
pub(in crate::ptx) fn float_bits(ty: Type, value: f64) -> u64 {
    nearest(ty, Exact(value, 0.0))
}

fn nearest(ty: Type, exact: Exact) -> u64 {
    // Rounding twice is right if the first rounding makes an inexact result odd.
    let odd = |ty: Type, bits: u64| {
        let (wide, excess) = (decode(ty, bits), exact.excess(decode(ty, bits)));
        match bits & 1 == 0 && wide.is_finite() && excess.abs() > 0.0 {
            true if (excess > 0.0) == wide.is_sign_positive() => bits.saturating_sub(1),
            true => bits + 1,
            false => bits,
        }
    };
    let single = || f64::from_bits(odd(Type::new(Class::Float, 64), exact.0.to_bits())) as f32;
    let odd_single =
        || f32::from_bits(odd(Type::new(Class::Float, 32), single().to_bits().into()) as u32);
    match (ty.class, ty.bits) {
        (Class::BrainFloat, _) => bf16::from_f32(odd_single()).to_bits().into(),
        (_, 16) => f16::from_f32(odd_single()).to_bits().into(),
        (_, 32) => single().to_bits().into(),
        _ => exact.0.to_bits(),
    }
}

fn round(ty: Type, mut exact: Exact, mods: Mods) -> u64 {
    if mods.has(Mod::Sat) && !(0.0 < exact.0 && exact.0 < 1.0) {
        exact = Exact(if exact.0 >= 1.0 { 1.0 } else { 0.0 }, 0.0);
    }
    if exact.0.is_nan() {
        return if ty.bits == 64 { exact.0.to_bits() } else { (1 << (ty.bits - 1)) - 1 };
    }
    let mut bits = nearest(ty, exact);
    let (excess, positive) = (exact.excess(decode(ty, bits)), exact.0.is_sign_positive());
    let too_far_out = if positive { excess > 0.0 } else { excess < 0.0 };
    let wrong_side = match mods.first_of(&[Mod::Rz, Mod::Rm, Mod::Rp]) {
        Some(Mod::Rz) => too_far_out,
        Some(Mod::Rm) => excess > 0.0,
        Some(_) => excess < 0.0,
        None => false,
    };
    if wrong_side {
        bits = if too_far_out { bits - 1 } else { bits + 1 };
    }
    if mods.has(Mod::Ftz) && is_subnormal(ty, decode(ty, bits)) {
        bits & 1 << (ty.bits - 1)
    } else {
        bits
    }
}

/// Applies `operation` to one float of each input or, if they are packed, to each half.
fn each_lane(
    ty: Type,
    inputs: [u64; 4],
    operation: impl Fn([u64; 4]) -> Result<u64, Trap>,
) -> Result<u64, Trap> {
    let low = operation(inputs)?;
    Ok(if ty.packed {
        operation(inputs.map(|input| input >> 16))? << 16 | low & 0xffff
    } else {
        low
    })
}

pub(super) fn sum(ty: Type, a: u64, b: u64) -> Result<u64, Trap> {
    each_lane(ty, [a, b, 0, 0], |[a, b, ..]| {
        Ok(round(ty, Exact::sum(decode(ty, a), decode(ty, b)), Mods::default()))
    })
}

pub(super) fn compute(instruction: &Instruction, inputs: [u64; 4]) -> Result<u64, Trap> {
    let Instruction { opcode, mods, ty, .. } = *instruction;
    if matches!(opcode, Opcode::Min | Opcode::Max) && instruction.operands.len() > 3 {
        return Err(malformed());
    }
    each_lane(ty, inputs, |inputs| {
        let [a, b, c, _] = inputs.map(|input| value(ty, input, mods));
        let plain = |value: f64| Exact(value, 0.0);
        let quotient = |a: f64, b: f64| Exact(a / b, -(a / b).mul_add(b, -a) * b.signum());
        // Rounding down makes an exact zero negative, unless both terms are positive zeros.
        let zero_of = |x: f64, y: f64| if mods.has(Mod::Rm) { -(-x - y) } else { x + y };
        let exact = match opcode {
            Opcode::Add if a == -b && a.is_finite() => plain(zero_of(a, b)),
            Opcode::Sub if a == b && a.is_finite() => plain(zero_of(a, -b)),
            Opcode::Fma | Opcode::Mad if a * b == -c && a.mul_add(b, c) == 0.0 => {
                plain(zero_of(a * b, c))
            }
            Opcode::Add => Exact::sum(a, b),
            Opcode::Sub => Exact::sum(a, -b),
            Opcode::Mul => Exact(a * b, a.mul_add(b, -(a * b))),
            // The product of two narrower floats is exact.
            Opcode::Fma | Opcode::Mad if ty.bits < 64 => Exact::sum(a * b, c),
            Opcode::Fma | Opcode::Mad => {
                let (result, product) = (a.mul_add(b, c), a * b);
                let Exact(high, low) = Exact::sum(product, c);
                Exact(result, (high - result) + (low + a.mul_add(b, -product)))
            }
            Opcode::Div => quotient(a, b),
            Opcode::Rcp => quotient(1.0, a),
            Opcode::Sqrt => Exact(a.sqrt(), -a.sqrt().mul_add(a.sqrt(), -a)),
            Opcode::Rsqrt => plain(a.sqrt().recip()),
            Opcode::Sin => plain(a.sin()),
            Opcode::Cos => plain(a.cos()),
            Opcode::Ex2 => plain(a.exp2()),
            Opcode::Lg2 => plain(a.log2()),
            Opcode::Tanh => plain(a.tanh()),
            Opcode::Abs => plain(a.abs()),
            Opcode::Neg => plain(-a),
            Opcode::Copysign => plain(b.copysign(a)),
            Opcode::Min | Opcode::Max if a.is_nan() || b.is_nan() => {
                plain(if mods.has(Mod::Nan) { f64::NAN } else { a.min(b) })
            }
            Opcode::Min => plain(std::cmp::min_by(a, b, f64::total_cmp)),
            Opcode::Max => plain(std::cmp::max_by(a, b, f64::total_cmp)),
            Opcode::Testp => return Ok(test(ty, a, mods).into()),
            _ => return Err(malformed()),
        };
        Ok(round(ty, exact, mods))
    })
}

fn test(ty: Type, value: f64, mods: Mods) -> bool {
    let true_of: &[Mod] = match value {
        _ if value.is_nan() => &[Mod::Notanumber],
        _ if value.is_infinite() => &[Mod::Number, Mod::Infinite],
        _ if is_subnormal(ty, value) => &[Mod::Number, Mod::Finite, Mod::Subnormal],
        _ => &[Mod::Number, Mod::Finite, Mod::Normal],
    };
    mods.first_of(true_of).is_some()
}

/// `cvt`, between any two types.
pub(super) fn convert(instruction: &Instruction, [a, b, ..]: [u64; 4]) -> u64 {
    let Instruction { mods, ty, source_ty, .. } = *instruction;
    if !source_ty.is_float() {
        let number = source_ty.integer(a);
        return match ty.is_float() {
            true => round(ty, Exact::integer(number), mods),
            false => {
                ty.integer(if mods.has(Mod::Sat) { ty.clamp(number) } else { number } as u64) as u64
            }
        };
    }
    let number = value(source_ty, a, mods);
    let number = match mods.first_of(&[Mod::Rni, Mod::Rzi, Mod::Rmi, Mod::Rpi]) {
        Some(Mod::Rni) => number.round_ties_even(),
        Some(Mod::Rzi) => number.trunc(),
        Some(Mod::Rmi) => number.floor(),
        Some(_) => number.ceil(),
        None => number,
    };
    if !ty.is_float() {
        let gives_top_bit = number.is_nan() && (ty.bits == 64 || source_ty.bits == 64);
        return if gives_top_bit { 1 << (ty.bits - 1) } else { ty.clamp(number as i128) as u64 };
    }
    let first = round(ty, Exact(number, 0.0), mods);
    if ty.packed {
        first << 16 | round(ty, Exact(value(source_ty, b, mods), 0.0), mods)
    } else {
        first
    }
}

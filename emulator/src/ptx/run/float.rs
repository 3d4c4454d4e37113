//! Float arithmetic and conversion, correctly rounded. Approximate instructions are computed exactly.

use half::{bf16, f16};

use super::real::{Format, Real, Rounding};
use super::thread::malformed;
use super::{Outcome, Trap};
use crate::ptx::isa::{Class, Mod, Mods, Opcode, Type};
use crate::ptx::module::Instruction;

const QUIET: u64 = 1 << 51;
/// What an invalid operation on `f64` gives.
const INVALID: u64 = 0xfff8 << 48;

/// A NaN keeps its sign and payload, which a cast does not promise.
fn decode(ty: Type, bits: u64) -> f64 {
    let value = match (ty.class, ty.bits) {
        (Class::BrainFloat, _) => bf16::from_bits(bits as u16).to_f64(),
        (_, 16) => f16::from_bits(bits as u16).to_f64(),
        (_, 32) => f32::from_bits(bits as u32).into(),
        _ => return f64::from_bits(bits),
    };
    if value.is_nan() { f64::from_bits(convert_nan(Type::F64, ty, bits)) } else { value }
}

/// A quiet NaN with the sign of `bits`, and as much of its payload as fits.
fn convert_nan(to: Type, from: Type, bits: u64) -> u64 {
    let (to, from) = (Format::of(to), Format::of(from));
    let sign = if bits & from.sign == 0 { 0 } else { to.sign };
    let payload = bits << (64 - from.fraction_bits) | 1 << 63;
    sign | to.infinity | payload >> (64 - to.fraction_bits)
}

/// The number in a register.
pub(super) fn value(ty: Type, bits: u64, mods: Mods) -> f64 {
    let flushes = mods.has(Mod::Ftz) && Format::of(ty).is_subnormal(bits);
    decode(ty, if flushes { bits & Format::of(ty).sign } else { bits })
}

/// The bits of the nearest float of type `ty`.
pub(in crate::ptx) fn float_bits(ty: Type, value: f64) -> u64 {
    match value.is_nan() {
        true if Format::of(ty).fraction_bits == 52 => value.to_bits(),
        true => convert_nan(ty, Type::F64, value.to_bits()),
        false => encode(ty, value, Mods::default()),
    }
}

/// Rounds, flushes and saturates as `mods` say.
fn round(ty: Type, real: Real, mods: Mods) -> u64 {
    let (format, rounding) = (Format::of(ty), Rounding::of(mods));
    let bits = real.round(format, rounding);
    let flushes = mods.has(Mod::Ftz) && real.is_tiny(format, rounding);
    saturate(ty, if flushes { bits & format.sign } else { bits }, mods)
}

/// As `round`, for any `f64`. Only in `f64` does arithmetic keep a NaN's payload.
pub(super) fn encode(ty: Type, value: f64, mods: Mods) -> u64 {
    let format = Format::of(ty);
    let bits = match value {
        _ if value.is_finite() => return round(ty, Real::new(value), mods),
        f64::INFINITY => format.infinity,
        f64::NEG_INFINITY => format.sign | format.infinity,
        _ if ty.bits == 64 => value.to_bits() | QUIET,
        _ => format.sign - 1,
    };
    saturate(ty, bits, mods)
}

fn saturate(ty: Type, bits: u64, mods: Mods) -> u64 {
    match mods.has(Mod::Sat) {
        // Negative numbers and NaNs.
        true if bits > Format::of(ty).infinity => 0,
        true => bits.min(float_bits(ty, 1.0)),
        false => bits,
    }
}

/// Applies `.relu` and `.satfinite` to a result.
pub(super) fn limit(ty: Type, bits: u64, mods: Mods) -> u64 {
    let Format { sign, infinity, .. } = Format::of(ty);
    match bits & !sign {
        magnitude if magnitude > infinity => bits,
        _ if mods.has(Mod::Relu) && bits & sign != 0 => 0,
        magnitude if mods.has(Mod::Satfinite) && magnitude == infinity => bits - 1,
        _ => bits,
    }
}

/// Applies `operation` to one float of each input or, if they are packed, to each half.
fn each_lane(
    ty: Type,
    inputs: [u64; 4],
    operation: impl Fn([u64; 4]) -> Outcome<u64>,
) -> Outcome<u64> {
    let low = operation(inputs)?;
    Ok(if ty.packed {
        operation(inputs.map(|input| input >> 16))? << 16 | low & 0xffff
    } else {
        low
    })
}

/// An atomic's operation. Global memory has adders of its own, which flush subnormal `f32`s and pass
/// on a signaling `f64` NaN unchanged.
pub(super) fn atomic(
    instruction: &Instruction,
    old: u64,
    operand: u64,
    is_global: bool,
) -> Outcome<u64> {
    let (ty, choices) = (
        instruction.ty,
        [(Mod::Add, Opcode::Add), (Mod::Min, Opcode::Min), (Mod::Max, Opcode::Max)],
    );
    let (_, opcode) =
        choices.into_iter().find(|choice| instruction.mods.has(choice.0)).ok_or_else(malformed)?;
    if is_global
        && ty.bits == 64
        && let Some(nan) = [operand, old].into_iter().find(|&bits| decode(ty, bits).is_nan())
    {
        return Ok(nan);
    }
    let mods = if is_global && ty.bits == 32 { Mods::only(Mod::Ftz) } else { Mods::default() };
    each_lane(ty, [operand, old, 0, 0], |inputs| arithmetic(opcode, ty, mods, inputs))
}

pub(super) fn compute(instruction: &Instruction, inputs: [u64; 4]) -> Outcome<u64> {
    let Instruction { opcode, mods, ty, source_ty, .. } = *instruction;
    if ty != source_ty || !matches!(ty.class, Class::Float | Class::BrainFloat) {
        return Err(Trap::Unsupported("arithmetic on floats of different types".into()).into());
    }
    // `ptxas` accepts these forms of `fma`, but PTX does not define them and a GPU disobeys them.
    if ty.class == Class::BrainFloat && Rounding::of(mods) != Rounding::Nearest {
        return Err(Trap::Unsupported("this rounding mode on bf16".into()).into());
    }
    let [a, b, ..] = inputs;
    match opcode {
        Opcode::Min | Opcode::Max if instruction.operands.len() > 3 => Err(malformed()),
        Opcode::Copysign => Ok(a & Format::of(ty).sign | b & !Format::of(ty).sign),
        Opcode::Testp => Ok(test(ty, a, mods).into()),
        // These two read and write only the upper half of an `f64`.
        Opcode::Rcp | Opcode::Rsqrt
            if ty.bits == 64 && mods.has(Mod::Approx) && mods.has(Mod::Ftz) =>
        {
            let bits = arithmetic(opcode, ty, mods, [a >> 32 << 32, 0, 0, 0])?;
            Ok(if decode(ty, bits).is_nan() { 0x7fff_ffff } else { bits >> 32 } << 32)
        }
        // Other instructions on `f64` ignore `.ftz`.
        _ if ty.bits == 64 => arithmetic(opcode, ty, mods.without(Mod::Ftz), inputs),
        Opcode::Min | Opcode::Max if mods.has(Mod::Xorsign) => each_lane(ty, inputs, |inputs| {
            let sign = Format::of(ty).sign;
            let bits = arithmetic(opcode, ty, mods, inputs.map(|input| input & !sign))?;
            Ok(if decode(ty, bits).is_nan() { bits } else { bits | (inputs[0] ^ inputs[1]) & sign })
        }),
        _ if mods.has(Mod::Relu) => each_lane(ty, inputs, |inputs| {
            Ok(limit(ty, arithmetic(opcode, ty, mods, inputs)?, mods))
        }),
        _ => each_lane(ty, inputs, |inputs| arithmetic(opcode, ty, mods, inputs)),
    }
}

pub(super) fn arithmetic(opcode: Opcode, ty: Type, mods: Mods, inputs: [u64; 4]) -> Outcome<u64> {
    let [a, b, c] = [inputs[0], inputs[1], inputs[2]].map(|input| value(ty, input, mods));
    // `div.approx` multiplies by a reciprocal, which is flushed if it is subnormal.
    let is_huge_divisor =
        opcode == Opcode::Div && mods.has(Mod::Approx) && b.abs() > 2f64.powi(126);
    let are_finite = a.is_finite() && b.is_finite() && c.is_finite();
    let real = match opcode {
        _ if !are_finite || is_huge_divisor => None,
        Opcode::Add => Some(Real::new(a).plus(b, Rounding::of(mods))),
        Opcode::Sub => Some(Real::new(a).plus(-b, Rounding::of(mods))),
        Opcode::Mul => Some(Real::product(a, b)),
        Opcode::Fma | Opcode::Mad => Some(Real::product(a, b).plus(c, Rounding::of(mods))),
        Opcode::Div if b != 0.0 => Some(Real::quotient(a, b)),
        Opcode::Rcp if a != 0.0 => Some(Real::quotient(1.0, a)),
        Opcode::Sqrt if a > 0.0 => Some(Real::square_root(a)),
        _ => None,
    };
    if let Some(real) = real {
        return Ok(round(ty, real, mods));
    }
    // What remains is exact in `f64`, or is an approximate instruction.
    let result = match opcode {
        Opcode::Add => a + b,
        Opcode::Sub => a - b,
        Opcode::Mul => a * b,
        Opcode::Fma | Opcode::Mad => a.mul_add(b, c),
        Opcode::Div if is_huge_divisor => a * 0f64.copysign(b),
        Opcode::Div => a / b,
        Opcode::Rcp => a.recip(),
        Opcode::Sqrt => a.sqrt(),
        Opcode::Rsqrt => a.sqrt().recip(),
        Opcode::Sin => a.sin(),
        Opcode::Cos => a.cos(),
        Opcode::Ex2 => a.exp2(),
        Opcode::Lg2 => a.log2(),
        Opcode::Tanh => a.tanh(),
        Opcode::Abs => a.abs(),
        Opcode::Neg => -a,
        Opcode::Min | Opcode::Max if mods.has(Mod::Nan) && (a.is_nan() || b.is_nan()) => f64::NAN,
        Opcode::Min | Opcode::Max if a.is_nan() => b,
        Opcode::Min | Opcode::Max if b.is_nan() => a,
        Opcode::Min => std::cmp::min_by(a, b, f64::total_cmp),
        Opcode::Max => std::cmp::max_by(a, b, f64::total_cmp),
        _ => return Err(malformed()),
    };
    if !result.is_nan() {
        return Ok(encode(ty, result, mods));
    }
    let by_priority = if opcode == Opcode::Div { [a, b, c] } else { [b, c, a] };
    let nan = by_priority.into_iter().find(|input| input.is_nan());
    Ok(encode(ty, nan.unwrap_or(f64::from_bits(INVALID)), mods))
}

fn test(ty: Type, bits: u64, mods: Mods) -> bool {
    let true_of: &[Mod] = match decode(ty, bits) {
        value if value.is_nan() => &[Mod::Notanumber],
        value if value.is_infinite() => &[Mod::Number, Mod::Infinite],
        _ if Format::of(ty).is_subnormal(bits) => &[Mod::Number, Mod::Finite, Mod::Subnormal],
        _ => &[Mod::Number, Mod::Finite, Mod::Normal],
    };
    mods.first_of(true_of).is_some()
}

/// `cvt`, between any two types.
pub(super) fn convert(instruction: &Instruction, [a, b, ..]: [u64; 4]) -> u64 {
    let Instruction { mods, ty, source_ty, .. } = *instruction;
    let extend = |number: i128| ty.integer(number as u64) as u64;
    match (source_ty.is_float(), ty.is_float()) {
        (false, false) if mods.has(Mod::Sat) => extend(ty.clamp(source_ty.integer(a))),
        (false, false) => extend(source_ty.integer(a)),
        (false, true) => round(ty, Real::integer(source_ty.integer(a)), mods),
        (true, false) => match whole(value(source_ty, a, mods), mods) {
            nan if nan.is_nan() && (ty.bits == 64 || source_ty.bits == 64) => {
                extend(1 << (ty.bits - 1))
            }
            number => extend(ty.clamp(number as i128)),
        },
        (true, true) if ty.packed => {
            convert_float(instruction, a) << 16 | convert_float(instruction, b)
        }
        (true, true) => convert_float(instruction, a),
    }
}

/// Rounds to a whole number, if `mods` say how.
fn whole(number: f64, mods: Mods) -> f64 {
    match mods.first_of(&[Mod::Rni, Mod::Rzi, Mod::Rmi, Mod::Rpi]) {
        _ if number.is_nan() => number,
        Some(Mod::Rni) => number.round_ties_even(),
        Some(Mod::Rzi) => number.trunc(),
        Some(Mod::Rmi) => number.floor(),
        Some(_) => number.ceil(),
        None => number,
    }
}

fn convert_float(instruction: &Instruction, bits: u64) -> u64 {
    let Instruction { mods, ty, source_ty, .. } = *instruction;
    // Here `.ftz` applies only to the side that is an `f32`, and a conversion to `f16` ignores it.
    let is_to_half = ty.class == Class::Float && ty.bits == 16;
    let mods_for =
        |ty: Type| if ty.bits == 32 && !is_to_half { mods } else { mods.without(Mod::Ftz) };
    let number = value(source_ty, bits, mods_for(source_ty));
    if number.is_nan() && !mods.has(Mod::Sat) {
        let is_widened_brain_float = source_ty.class == Class::BrainFloat && ty.bits == 32;
        match (source_ty.bits, ty.bits) {
            // These compile to a move and a shift.
            (32, 32) | (64, 64) if mods.is_empty() => return bits,
            _ if is_widened_brain_float && !mods.has(Mod::Ftz) => return bits << 16,
            // Flushing is an operation on `f32`, so it loses the payload.
            (32, 64) if mods.has(Mod::Ftz) => return convert_nan(ty, source_ty, 0x7fff_ffff),
            (64, _) => return convert_nan(ty, source_ty, bits),
            _ => {}
        }
    }
    limit(ty, encode(ty, whole(number, mods), mods_for(ty)), mods)
}

//! Integer and bit arithmetic, comparison and selection.

use std::cmp::Ordering;

use super::thread::malformed;
use super::{Trap, float};
use crate::ptx::isa::{Class, Mod, Opcode, Type};
use crate::ptx::module::Instruction;

/// Works in 128 bits, so that nothing overflows before the register truncates it.
pub(super) fn compute(
    instruction: &Instruction,
    inputs: [u64; 4],
    carry: &mut bool,
) -> Result<u64, Trap> {
    let Instruction { opcode, mods, ty, .. } = *instruction;
    let [a, b, c, _] = inputs.map(|input| ty.integer(input));
    let unsigned = |value: i128| Type::new(Class::Unsigned, ty.bits).integer(value as u64);
    let product = match mods.has(Mod::Hi) {
        true => a.wrapping_mul(b) >> ty.bits,
        false => a.wrapping_mul(b),
    };
    let carry_in =
        i128::from(*carry && matches!(opcode, Opcode::Addc | Opcode::Subc | Opcode::Madc));
    let mut add = |x: i128, y: i128, sign: i128| {
        if mods.has(Mod::Cc) {
            *carry = (unsigned(x) + sign * (unsigned(y) + carry_in)) >> ty.bits != 0;
        }
        let sum = x.wrapping_add(sign * (y + carry_in));
        if mods.has(Mod::Sat) { ty.clamp(sum) } else { sum }
    };
    let result = match opcode {
        Opcode::Add | Opcode::Addc => add(a, b, 1),
        Opcode::Sub | Opcode::Subc => add(a, b, -1),
        Opcode::Mul => product,
        Opcode::Mad if mods.has(Mod::Wide) => product.wrapping_add(inputs[2].into()),
        Opcode::Mad | Opcode::Madc => add(product, c, 1),
        Opcode::Mul24 | Opcode::Mad24 => {
            let [x, y] = [inputs[0], inputs[1]].map(|input| Type::new(ty.class, 24).integer(input));
            ((x * y) >> if mods.has(Mod::Hi) { 16 } else { 0 }) + c
        }
        // PTX leaves division by zero unspecified.
        Opcode::Div => a.checked_div(b).unwrap_or(-1),
        Opcode::Rem => a.checked_rem(b).unwrap_or(-1),
        Opcode::Sad => (a - b).abs() + c,
        Opcode::Dp4a => {
            let byte =
                |class, input: u64, index: u32| Type::new(class, 8).integer(input >> (8 * index));
            let term =
                |i| byte(ty.class, inputs[0], i) * byte(instruction.source_ty.class, inputs[1], i);
            (0..4).map(term).sum::<i128>() + c
        }
        Opcode::Abs => a.abs(),
        Opcode::Neg => -a,
        Opcode::Min => a.min(b),
        Opcode::Max => a.max(b),
        _ => return bits(instruction, inputs),
    };
    Ok(result as u64)
}

fn bits(instruction: &Instruction, inputs: [u64; 4]) -> Result<u64, Trap> {
    let Instruction { opcode, mods, ty, .. } = *instruction;
    let [a, b, c, d] = inputs;
    let (value, width) = (ty.integer(a), ty.bits);
    let low_ones = |count: u32| ((1u128 << count.min(64)) - 1) as u64;
    // The second value above the first, as funnel shifts and permutes see them.
    let both = b << 32 | a & 0xffff_ffff;
    Ok(match opcode {
        Opcode::And => a & b,
        Opcode::Or => a | b,
        Opcode::Xor => a ^ b,
        Opcode::Not => !a,
        Opcode::Cnot => (value == 0).into(),
        Opcode::Lop3 => {
            let pick = |input: u64, wanted: u64| if wanted == 0 { !input } else { input };
            let rows = (0..8).filter(|row| d >> row & 1 == 1);
            rows.fold(0, |result, row| {
                result | pick(a, row & 4) & pick(b, row & 2) & pick(c, row & 1)
            })
        }
        Opcode::Shl => (value << (b as u32).min(width)) as u64,
        Opcode::Shr => (value >> (b as u32).min(width)) as u64,
        Opcode::Shf => {
            let count = if mods.has(Mod::Clamp) { (c as u32).min(32) } else { c as u32 % 32 };
            if mods.has(Mod::L) { both << count >> 32 } else { both >> count }
        }
        Opcode::Popc => value.count_ones().into(),
        Opcode::Clz => (value.leading_zeros() - (128 - width)).into(),
        Opcode::Brev => a.reverse_bits() >> (64 - width),
        Opcode::Bfind => match (if value < 0 { !value } else { value }).checked_ilog2() {
            Some(bit) if mods.has(Mod::Shiftamt) => (width - 1 - bit).into(),
            bit => bit.unwrap_or(u32::MAX).into(),
        },
        Opcode::Bfe => match (b as u8 as u32, c as u8 as u32) {
            (_, 0) => 0,
            (start, len) => {
                Type::new(ty.class, len.min(64)).integer((value >> start.min(width)) as u64) as u64
            }
        },
        Opcode::Bfi => {
            let start = c as u8 as u32;
            let mask = low_ones(d as u8 as u32).unbounded_shl(start);
            b & !mask | a.unbounded_shl(start) & mask
        }
        Opcode::Prmt => (0..4).fold(0, |result, index| {
            let selector = c >> (4 * index);
            let byte = (both >> (8 * (selector & 7))) as u8;
            let byte = if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 };
            result | u64::from(byte) << (8 * index)
        }),
        _ => return Err(malformed()),
    })
}

/// `setp` and `set`. The second predicate of `setp` comes from the `inverted` comparison.
pub(super) fn set(
    instruction: &Instruction,
    [a, b, c, _]: [u64; 4],
    inverted: bool,
) -> Result<u64, Trap> {
    use Mod::*;
    let Instruction { opcode, mods, ty, source_ty, .. } = *instruction;
    if source_ty.packed {
        return Err(Trap::Unsupported("comparing packed floats".into()));
    }
    let order = match source_ty.is_float() {
        true => float::value(source_ty, a, mods).partial_cmp(&float::value(source_ty, b, mods)),
        false => Some(source_ty.integer(a).cmp(&source_ty.integer(b))),
    };
    let accepted: &[Mod] = match order {
        Some(Ordering::Less) => &[Lt, Le, Ne, Lo, Ls, Ltu, Leu, Neu, Num],
        Some(Ordering::Equal) => &[Eq, Le, Ge, Ls, Hs, Equ, Leu, Geu, Num],
        Some(Ordering::Greater) => &[Gt, Ge, Ne, Hi, Hs, Gtu, Geu, Neu, Num],
        None => &[Equ, Neu, Ltu, Leu, Gtu, Geu, Nan],
    };
    let (holds, other) = (mods.first_of(accepted).is_some() != inverted, c & 1 == 1);
    let holds = match mods.first_of(&[And, Or, Xor]) {
        Some(And) => holds && other,
        Some(Or) => holds || other,
        Some(_) => holds != other,
        None => holds,
    };
    Ok(match holds {
        false => 0,
        true if opcode == Opcode::Set && ty.is_float() => float::float_bits(ty, 1.0),
        true => u64::MAX,
    })
}

/// `selp` and `slct`.
pub(super) fn select(instruction: &Instruction, [a, b, c, _]: [u64; 4]) -> u64 {
    let ty = instruction.source_ty;
    let first = match instruction.opcode {
        Opcode::Selp => c & 1 == 1,
        _ if ty.is_float() => float::value(ty, c, instruction.mods) >= 0.0,
        _ => ty.integer(c) >= 0,
    };
    if first { a } else { b }
}

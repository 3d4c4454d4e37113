//! Integer and bit arithmetic.

use super::thread::malformed;
use super::{Outcome, Trap};
use crate::ptx::isa::{Class, Mod, Opcode, Type};
use crate::ptx::module::Instruction;

/// Works in 128 bits, so that nothing overflows before the register truncates it.
pub(super) fn compute(
    instruction: &Instruction,
    inputs: [u64; 4],
    carry: &mut bool,
) -> Outcome<u64> {
    let ty = instruction.ty;
    if !ty.packed {
        return compute_one(instruction, ty, inputs, carry);
    }
    let mut half = |shift: u32| {
        compute_one(
            instruction,
            Type { packed: false, ..ty },
            inputs.map(|input| input >> shift),
            carry,
        )
    };
    Ok(half(16)? << 16 | half(0)? & 0xffff)
}

#[inline(always)]
fn compute_one(
    instruction: &Instruction,
    ty: Type,
    inputs: [u64; 4],
    carry: &mut bool,
) -> Outcome<u64> {
    let Instruction { opcode, mods, .. } = *instruction;
    let [a, b, c, _] = inputs.map(|input| ty.integer(input));
    let unsigned = |value: i128| Type::new(Class::Unsigned, ty.bits).integer(value as u64);
    let product = match mods.has(Mod::Hi) {
        true => a.wrapping_mul(b) >> ty.bits,
        false => a.wrapping_mul(b),
    };
    // A GPU subtracts by adding the complement and one, so after a subtraction the carry flag means
    // "no borrow". The PTX manual says the opposite, but nvcc's 128-bit division relies on this.
    let carry_in = i128::from(match opcode {
        Opcode::Addc | Opcode::Subc | Opcode::Madc => *carry,
        _ => opcode == Opcode::Sub,
    });
    let mut add = |x: i128, y: i128| {
        if mods.has(Mod::Cc) {
            *carry = (unsigned(x) + unsigned(y) + carry_in) >> ty.bits != 0;
        }
        let sum = x.wrapping_add(y + carry_in);
        if mods.has(Mod::Sat) { ty.clamp(sum) } else { sum }
    };
    let result = match opcode {
        Opcode::Add | Opcode::Addc => add(a, b),
        Opcode::Sub | Opcode::Subc => add(a, !b),
        Opcode::Mul => product,
        Opcode::Mad if mods.has(Mod::Wide) => product.wrapping_add(inputs[2].into()),
        // `ptxas` accepts this form, but PTX does not define it and a GPU drops most of the product.
        Opcode::Madc if mods.has(Mod::Hi) && ty.bits == 16 => {
            return Err(Trap::Unsupported("this instruction".into()).into());
        }
        Opcode::Mad | Opcode::Madc => add(product, c),
        Opcode::Mul24 | Opcode::Mad24 => {
            let [x, y] = [inputs[0], inputs[1]].map(|input| Type::new(ty.class, 24).integer(input));
            add((x * y) >> if mods.has(Mod::Hi) { 16 } else { 0 }, c)
        }
        // PTX leaves division by zero unspecified. A GPU sets every bit.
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
        Opcode::Dp2a => {
            let bytes = inputs[1] >> if mods.has(Mod::Hi) { 16 } else { 0 };
            let half = |index: u32| Type::new(ty.class, 16).integer(inputs[0] >> (16 * index));
            let byte = |index: u32| {
                Type::new(instruction.source_ty.class, 8).integer(bytes >> (8 * index))
            };
            half(0) * byte(0) + half(1) * byte(1) + c
        }
        Opcode::Min if mods.has(Mod::Relu) => a.min(b).max(0),
        Opcode::Max if mods.has(Mod::Relu) => a.max(b).max(0),
        Opcode::Abs => a.abs(),
        Opcode::Neg => -a,
        Opcode::Min => a.min(b),
        Opcode::Max => a.max(b),
        _ => return bits(instruction, inputs),
    };
    Ok(result as u64)
}

fn bits(instruction: &Instruction, inputs: [u64; 4]) -> Outcome<u64> {
    let Instruction { opcode, mods, ty, .. } = *instruction;
    let [a, b, c, d] = inputs;
    let (value, width) = (ty.integer(a), ty.bits);
    let low_ones = |count: u32| ((1u128 << count.min(64)) - 1) as u64;
    // Only the 32-bit forms of `bfe` and `bfi` ignore the upper bits of a position or length.
    let field = |input: u64| if width == 64 { input as u32 } else { input as u8 as u32 };
    let count =
        |input: u64| if mods.has(Mod::Clamp) { (input as u32).min(32) } else { input as u32 % 32 };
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
            if mods.has(Mod::L) {
                both << count(c) >> 32
            } else {
                both >> count(c)
            }
        }
        Opcode::Popc => value.count_ones().into(),
        Opcode::Clz => (value.leading_zeros() - (128 - width)).into(),
        Opcode::Brev => a.reverse_bits() >> (64 - width),
        Opcode::Bfind => match (if value < 0 { !value } else { value }).checked_ilog2() {
            Some(bit) if mods.has(Mod::Shiftamt) => (width - 1 - bit).into(),
            bit => bit.unwrap_or(u32::MAX).into(),
        },
        Opcode::Bfe => match (field(b), field(c)) {
            (_, 0) => 0,
            (start, len) => {
                Type::new(ty.class, len.min(64)).integer((value >> start.min(width)) as u64) as u64
            }
        },
        Opcode::Bfi => {
            let start = field(c);
            let mask = low_ones(field(d)).unbounded_shl(start);
            b & !mask | a.unbounded_shl(start) & mask
        }
        Opcode::Bmsk => low_ones(count(b)).unbounded_shl(count(a)),
        Opcode::Szext if count(b) == 0 => 0,
        Opcode::Szext => Type::new(ty.class, count(b)).integer(a) as u64,
        Opcode::Fns => nth_set_bit(a as u32, b as u32, c as i32).into(),
        Opcode::Prmt => (0..4).fold(0, |result, index| {
            let selector =
                match mods.first_of(&[Mod::F4e, Mod::B4e, Mod::Rc8, Mod::Ecl, Mod::Ecr, Mod::Rc16])
                {
                    None => c >> (4 * index),
                    Some(Mod::F4e) => c % 4 + index,
                    Some(Mod::B4e) => (c % 4 + 8 - index) % 8,
                    Some(Mod::Rc8) => c % 4,
                    Some(Mod::Ecl) => (c % 4).max(index),
                    Some(Mod::Ecr) => (c % 4).min(index),
                    Some(_) => c % 2 * 2 + index % 2,
                };
            let byte = (both >> (8 * (selector & 7))) as u8;
            let byte = if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 };
            result | u64::from(byte) << (8 * index)
        }),
        _ => return Err(malformed()),
    })
}

/// The position of the `nth` set bit from `base` on, or downwards if `nth` is negative.
fn nth_set_bit(mask: u32, base: u32, nth: i32) -> u32 {
    let (is_set, skipped) = (
        |bit: &u32| mask.unbounded_shr(*bit) & 1 == 1,
        nth.unsigned_abs().saturating_sub(1) as usize,
    );
    match nth {
        0 => Some(base).filter(is_set),
        1.. => (base..32).filter(is_set).nth(skipped),
        _ => (0..=base.min(31)).rev().filter(is_set).nth(skipped),
    }
    .unwrap_or(u32::MAX)
}

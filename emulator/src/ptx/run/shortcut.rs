//! The commonest arithmetic, in the host's own instructions. It gives what `integer` and `float` would.

use crate::ptx::isa::{Class, Mod, Mods, Opcode, Type};
use crate::ptx::module::Instruction;

/// These change nothing in the forms below.
const DEFAULTS: Mods = Mods::of(&[Mod::Lo, Mod::Wide, Mod::Rn]);

#[inline(always)]
pub(super) fn compute(instruction: &Instruction, [a, b, c, _]: [u64; 4]) -> Option<u64> {
    let Instruction { opcode, mods, ty, source_ty, .. } = *instruction;
    if !mods.is_within(DEFAULTS) || ty != source_ty {
        return None;
    }
    match ty {
        Type { class: Class::Unsigned | Class::Signed, packed: false, .. } => {
            let product = || (ty.integer(a) as u64).wrapping_mul(ty.integer(b) as u64);
            match opcode {
                Opcode::Add => Some(a.wrapping_add(b)),
                Opcode::Sub => Some(a.wrapping_sub(b)),
                Opcode::Mul => Some(product()),
                Opcode::Mad => Some(product().wrapping_add(c)),
                Opcode::And => Some(a & b),
                Opcode::Or => Some(a | b),
                Opcode::Xor => Some(a ^ b),
                Opcode::Shl => Some(a.unbounded_shl(b as u32)),
                _ => None,
            }
        }
        Type { class: Class::Float, bits: 32, .. } => {
            let [a, b, c] = [a, b, c].map(|bits| f32::from_bits(bits as u32));
            let result = match opcode {
                Opcode::Add => a + b,
                Opcode::Sub => a - b,
                Opcode::Mul => a * b,
                Opcode::Fma => a.mul_add(b, c),
                _ => return None,
            };
            // A GPU's NaN has other bits than the host's.
            (!result.is_nan()).then_some(result.to_bits().into())
        }
        _ => None,
    }
}

//! `atom` and `red`, on single values and vectors.

use super::check::Shadow;
use super::memory::{Manner, Scope, Value, window_of};
use super::thread::{Step, malformed};
use super::{Outcome, Trap, float};
use crate::ptx::isa::{Mod, Opcode};
use crate::ptx::module::{Instruction, Operand};

impl Step<'_, '_> {
    pub fn atomic(&mut self, instruction: &Instruction) -> Outcome {
        let Instruction { opcode, mods, ty, ref operands, .. } = *instruction;
        let (results, rest) = operands.split_at(usize::from(opcode == Opcode::Atom));
        let (results, sources) =
            (results.first().map_or(&[][..], Operand::elements), rest[1].elements());
        let (size, scope) = (ty.bytes(), Scope::of(mods));
        let at = self.pointer(&rest[0], window_of(mods))?.aligned(size * sources.len())?;
        let manner = match results {
            _ if mods.has(Mod::Cas) => Manner::Swap(scope),
            [] | [Operand::Sink] => Manner::Reduce(scope),
            _ => Manner::Update(scope),
        };
        if mods.first_of(&[Mod::Release, Mod::AcqRel]).is_some() {
            self.fence(scope);
        }
        // A result may go to a register that a later element comes from.
        let mut inputs = [Value::default(); 8];
        for (input, source) in inputs.iter_mut().zip(sources) {
            *input = self.value(source, ty)?;
        }
        let swap_in = if mods.has(Mod::Cas) {
            self.value(rest.get(2).ok_or_else(malformed)?, ty)?
        } else {
            Value::default()
        };
        for (index, input) in inputs.iter().copied().enumerate().take(sources.len()) {
            let at = at.plus(index * size);
            let old = self.load(at, size, manner)?;
            let bits = match ty.is_float() {
                true => float::atomic(instruction, old.bits, input.bits, !at.is_shared())?,
                false => combine(instruction, old.bits, input.bits, swap_in.bits)?,
            };
            let all =
                old.shadow.merged(input.shadow).merged(swap_in.shadow).field(0, ty.register_bits());
            let shadow = match mods.first_of(&[Mod::Exch, Mod::And, Mod::Or]) {
                Some(Mod::Exch) => input.shadow,
                Some(bitwise) => all
                    .computed()
                    .with_bits(Shadow::of_bitwise(bitwise == Mod::And, old, input).undefined),
                None => all.computed(),
            };
            self.store(at, size, Value { bits, shadow }, manner)?;
            results.get(index).map_or(Ok(()), |result| self.assign(result, old))?;
        }
        Ok(())
    }
}

/// The operation of an atomic or a warp reduction on integers.
pub(super) fn combine(
    instruction: &Instruction,
    old: u64,
    operand: u64,
    swap_in: u64,
) -> Outcome<u64> {
    use Mod::*;
    let (ty, choices) = (instruction.ty, [Add, Inc, Dec, Min, Max, And, Or, Xor, Exch, Cas]);
    let (a, b) = (ty.integer(old), ty.integer(operand));
    Ok(match instruction.mods.first_of(&choices).ok_or_else(malformed)? {
        _ if ty.is_float() => {
            return Err(Trap::Unsupported("this reduction of floats".into()).into());
        }
        Add => a + b,
        Inc if a >= b => 0,
        Inc => a + 1,
        Dec if a == 0 || a > b => b,
        Dec => a - 1,
        Min => a.min(b),
        Max => a.max(b),
        And => a & b,
        Or => a | b,
        Xor => a ^ b,
        Cas if a == b => swap_in.into(),
        Cas => a,
        _ => b,
    } as u64)
}

//! What is known of a value beyond its bits: which bits are undefined, and what it points into.
//!
//! Undefined bits may be moved freely, and may go into arithmetic whose result is never used. They are reported once
//! they decide a branch or an address, or once a result of theirs reaches global memory.

use crate::ptx::isa::{Mod, Opcode, Type};
use crate::ptx::module::{Instruction, Operand, Space};
use crate::ptx::run::memory::Value;
use crate::ptx::run::thread::Step;
use crate::ptx::run::{Outcome, integer};

/// What a pointer was derived from.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Target {
    #[default]
    None,
    /// Arithmetic on pointers has made it, so it may point anywhere.
    Mixed,
    /// One of the launch's extents.
    View(u16),
    /// One of the module's variables in shared memory.
    Variable(u16),
}

#[derive(Clone, Copy, Default)]
pub struct Notes {
    /// Names the read that the undefined bits come from, counted from 1. It is zero in memory that was never written.
    pub origin: u16,
    /// The undefined bits are a result, and not a mere copy.
    pub is_computed: bool,
    pub target: Target,
}

#[derive(Clone, Copy, Default)]
pub struct Shadow {
    pub undefined: u64,
    pub notes: Notes,
}

/// The shadow of one byte of shared or local memory.
#[derive(Clone, Copy)]
pub struct Mark {
    undefined: u8,
    notes: Notes,
}

impl Mark {
    pub const UNWRITTEN: Self = Self {
        undefined: u8::MAX,
        notes: Notes { origin: 0, is_computed: false, target: Target::None },
    };
}

impl Shadow {
    pub fn read(marks: &[Mark]) -> Self {
        let undefined =
            marks.iter().rev().fold(0, |bits, mark| bits << 8 | u64::from(mark.undefined));
        let worst = marks
            .iter()
            .filter(|mark| mark.undefined != 0)
            .max_by_key(|mark| mark.notes.is_computed);
        Self { undefined, notes: worst.unwrap_or(&marks[0]).notes }
    }

    pub fn write(self, marks: &mut [Mark]) {
        for (mark, undefined) in marks.iter_mut().zip(self.undefined.to_le_bytes()) {
            *mark = Mark { undefined, notes: self.notes };
        }
    }

    pub fn is_undefined(self) -> bool {
        self.undefined != 0
    }

    pub fn with_bits(self, undefined: u64) -> Self {
        Self { undefined, ..self }
    }

    /// The undefined bits of both, with the notes of the worse.
    pub fn merged(self, other: Self) -> Self {
        let badness = |one: Self| (one.is_undefined(), one.notes.is_computed);
        let notes = if badness(other) > badness(self) { other.notes } else { self.notes };
        Self { undefined: self.undefined | other.undefined, notes }
    }

    /// The shadow of a result that depends on every bit of this value.
    pub fn computed(self) -> Self {
        let notes = Notes { is_computed: true, target: Target::None, ..self.notes };
        if self.is_undefined() { Self { undefined: u64::MAX, notes } } else { Self::default() }
    }

    /// The shadow of `a & b`, or of `a | b`. A defined bit may settle the result by itself.
    pub fn of_bitwise(is_and: bool, a: Value, b: Value) -> Self {
        let lets_through =
            |one: Value| one.shadow.undefined | if is_and { one.bits } else { !one.bits };
        a.shadow
            .merged(b.shadow)
            .with_bits(a.shadow.undefined & lets_through(b) | b.shadow.undefined & lets_through(a))
    }

    /// The shadow of the `bits` from `shift` on.
    pub fn field(self, shift: u32, bits: u32) -> Self {
        self.with_bits(self.undefined.unbounded_shr(shift) & u64::MAX >> (64 - bits))
    }

    fn pointing_into(mut self, target: Target) -> Self {
        self.notes.target = target;
        self
    }
}

impl Step<'_, '_> {
    #[inline(always)]
    pub fn shadow(&self, operand: &Operand) -> Shadow {
        if self.is_checked() { self.checked_shadow(operand) } else { Shadow::default() }
    }

    fn checked_shadow(&self, operand: &Operand) -> Shadow {
        match *operand {
            Operand::Register(index) => self.thread.shadows[self.thread.register_index(index)],
            Operand::Offset(ref inner, _) | Operand::Not(ref inner) => self.shadow(inner),
            Operand::Variable(index)
                if self.launch.module.variables[index].space != Space::Global =>
            {
                Shadow::default()
                    .pointing_into(u16::try_from(index).map_or(Target::Mixed, Target::Variable))
            }
            _ => Shadow::default(),
        }
    }

    #[inline]
    pub fn set_shadow(&mut self, operand: &Operand, shadow: Shadow) {
        if let (true, &Operand::Register(index)) = (self.is_checked(), operand) {
            let index = self.thread.register_index(index);
            self.thread.shadows[index] = shadow;
        }
    }

    /// Gives the result of a `mov` its shadow.
    #[inline(never)]
    pub fn propagate_move(&mut self, target: &Operand, source: &Operand, ty: Type) {
        let width = |operand: &Operand| (ty.bits / operand.elements().len().max(1) as u32).max(1);
        let whole = match source {
            Operand::List(parts) => {
                let placed = parts.iter().zip(0..).map(|(part, index)| {
                    let part = self.shadow(part).field(0, width(source));
                    part.with_bits(part.undefined.unbounded_shl(index * width(source)))
                });
                placed.fold(Shadow::default(), Shadow::merged).pointing_into(Target::Mixed)
            }
            _ => self.shadow(source),
        };
        let Operand::List(parts) = target else { return self.set_shadow(target, whole) };
        for (part, index) in parts.iter().zip(0..) {
            self.set_shadow(
                part,
                whole.field(index * width(target), width(target)).pointing_into(Target::Mixed),
            );
        }
    }

    /// Gives the results of arithmetic on `inputs` their shadow.
    #[inline(never)]
    pub fn propagate(&mut self, instruction: &Instruction, inputs: [u64; 4]) -> Outcome {
        let Instruction { opcode, ref operands, .. } = *instruction;
        let mut shadows = [Shadow::default(); 4];
        for (shadow, operand) in shadows.iter_mut().zip(&operands[1..]) {
            *shadow = self.shadow(operand);
        }
        let result = match opcode {
            Opcode::Selp if shadows[2].undefined & 1 == 0 => {
                shadows[usize::from(inputs[2] & 1 == 0)]
            }
            _ if shadows.iter().any(|shadow| shadow.is_undefined()) => {
                undefined_bits(instruction, inputs, shadows)?.pointing_into(Target::Mixed)
            }
            _ => Shadow::default().pointing_into(target_of(
                instruction,
                inputs,
                shadows.map(|shadow| shadow.notes.target),
            )),
        };
        operands[0].elements().iter().for_each(|target| self.set_shadow(target, result));
        Ok(())
    }
}

fn undefined_bits(
    instruction: &Instruction,
    inputs: [u64; 4],
    mut shadows: [Shadow; 4],
) -> Outcome<Shadow> {
    let Instruction { opcode, mods, ty, source_ty, .. } = *instruction;
    // A register may be wider than the instruction, but these inputs have a type of their own.
    let has_own_type = |index| {
        opcode == Opcode::Slct || (opcode == Opcode::Mad && mods.has(Mod::Wide) && index == 2)
    };
    for (_, shadow) in shadows.iter_mut().enumerate().filter(|(index, _)| !has_own_type(*index)) {
        *shadow = shadow.field(0, source_ty.register_bits());
    }
    let value = |index: usize| Value { bits: inputs[index], shadow: shadows[index] };
    let all = shadows.into_iter().fold(Shadow::default(), Shadow::merged);
    let moves = |count: usize| {
        if shadows[count..].iter().any(|control| control.is_undefined()) {
            return Ok(all.computed());
        }
        // The instruction moves the undefined bits as it moves the value's.
        let masks = std::array::from_fn(|index| {
            if index < count { shadows[index].undefined } else { inputs[index] }
        });
        integer::compute(instruction, masks, &mut false).map(|moved| all.with_bits(moved))
    };
    Ok(match opcode {
        Opcode::And | Opcode::Or => Shadow::of_bitwise(opcode == Opcode::And, value(0), value(1)),
        Opcode::Not | Opcode::Lop3 => all,
        // A shift by whole bytes may be part of a copy. Any other multiplies or divides.
        Opcode::Shl | Opcode::Shr if !inputs[1].is_multiple_of(8) => {
            all.computed().with_bits(moves(1)?.undefined)
        }
        Opcode::Shl | Opcode::Shr | Opcode::Bfe | Opcode::Brev => moves(1)?,
        Opcode::Shf | Opcode::Bfi | Opcode::Prmt => moves(2)?,
        Opcode::Cvt if !ty.is_float() && !source_ty.is_float() && !mods.has(Mod::Sat) => {
            all.with_bits(ty.integer(source_ty.integer(all.undefined) as u64) as u64)
        }
        _ => all.computed(),
    })
}

/// A pointer keeps its target while offsets are added to it, and while its low bits are changed.
fn target_of(instruction: &Instruction, inputs: [u64; 4], targets: [Target; 4]) -> Target {
    use Target::{Mixed, None};
    let Instruction { opcode, ty, source_ty, .. } = *instruction;
    match (opcode, targets) {
        (_, [None, None, None, None]) => None,
        _ if ty.is_float() || source_ty.is_float() => None,
        (Opcode::Add | Opcode::Or | Opcode::Xor, [only, None, ..] | [None, only, ..]) => only,
        (Opcode::Sub | Opcode::Cvt, [only, None, ..]) | (Opcode::Mad, [None, None, only, _]) => {
            only
        }
        (Opcode::And, [only, None, ..]) if inputs[1] >> (ty.bits - 1) & 1 == 1 => only,
        _ => Mixed,
    }
}

//! Loads, stores and atomics, in every state space.
//!
//! All addresses are generic ones, with a window each for shared, local and parameter memory.

use cudrive_sys::CUresult;

use super::thread::{Step, malformed};
use super::{Trap, float};
use crate::ReportKind;
use crate::ptx::isa::{Mod, Opcode, Type};
use crate::ptx::module::Instruction;

const WINDOW_MASK: u64 = !0xffff_ffff;
const SHARED_WINDOW: u64 = 0x00c1 << 48;
pub(super) const LOCAL_WINDOW: u64 = 0x00c2 << 48;
pub(super) const PARAM_WINDOW: u64 = 0x00c3 << 48;
const FUNCTION_WINDOW: u64 = 0x00c4 << 48;
pub(super) const WORKSPACE_WINDOW: u64 = 0x00c5 << 48;
/// Where parameters start in `sm_90`'s constant bank.
pub(in crate::ptx) const PARAM_BANK_START: usize = 0x210;

pub(crate) fn function_address(index: usize) -> u64 {
    FUNCTION_WINDOW + index as u64
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Touch {
    Read,
    Write,
    /// Volatile accesses too. These may race with one another.
    Atomic,
}

pub(crate) trait GlobalMemory {
    fn bytes(&mut self, address: u64, size: usize, touch: Touch) -> Result<&mut [u8], Trap>;
    fn set_condition(&mut self, handle: u64, value: u32) -> Result<(), Trap>;
}

impl Step<'_, '_> {
    pub fn access_memory(&mut self, instruction: &Instruction) -> Result<(), Trap> {
        let Instruction { opcode, mods, ty, ref operands, .. } = *instruction;
        let window = match mods.first_of(&[Mod::Shared, Mod::Local]) {
            Some(Mod::Shared) => Some(SHARED_WINDOW),
            Some(_) => Some(LOCAL_WINDOW),
            None => None,
        };
        let position = usize::from(!matches!(opcode, Opcode::St | Opcode::Red));
        let given = self.read(&operands[position], Type::U64)?;
        let address = window.map_or(given, |window| window | given & !WINDOW_MASK);
        let is_strong =
            mods.first_of(&[Mod::Volatile, Mod::Relaxed, Mod::Acquire, Mod::Release]).is_some();
        let touch = |plain| if is_strong { Touch::Atomic } else { plain };
        let size = ty.bytes();

        match opcode {
            Opcode::Cvta if mods.has(Mod::To) && window.is_some() => {
                self.write(&operands[0], given & !WINDOW_MASK)
            }
            Opcode::Cvta => self.write(&operands[0], address),
            Opcode::Isspacep => {
                let found = Some(given & WINDOW_MASK)
                    .filter(|at| [SHARED_WINDOW, LOCAL_WINDOW].contains(at));
                self.write(&operands[0], (found == window).into())
            }
            Opcode::Ld | Opcode::Ldu => {
                let targets = operands[0].elements();
                check_alignment(address, size * targets.len())?;
                targets.iter().zip((address..).step_by(size)).try_for_each(|(target, address)| {
                    let bits = self.load(address, size, touch(Touch::Read))?;
                    self.write(target, ty.integer(bits) as u64)
                })
            }
            Opcode::St => {
                let sources = operands[1].elements();
                check_alignment(address, size * sources.len())?;
                sources.iter().zip((address..).step_by(size)).try_for_each(|(source, address)| {
                    self.store(address, size, self.read(source, ty)?, touch(Touch::Write))
                })
            }
            _ => {
                check_alignment(address, size)?;
                let input = |index: usize| {
                    self.read(operands.get(position + index).ok_or_else(malformed)?, ty)
                };
                let (operand, swap_in) =
                    (input(1)?, if mods.has(Mod::Cas) { input(2)? } else { 0 });
                let old = self.load(address, size, Touch::Atomic)?;
                let new = if ty.is_float() && mods.has(Mod::Add) {
                    float::atomic_sum(ty, old, operand, address & WINDOW_MASK != SHARED_WINDOW)?
                } else {
                    combine(instruction, old, operand, swap_in)?
                };
                self.store(address, size, new, Touch::Atomic)?;
                if opcode == Opcode::Atom { self.write(&operands[0], old) } else { Ok(()) }
            }
        }
    }

    fn load(&mut self, address: u64, size: usize, touch: Touch) -> Result<u64, Trap> {
        let launch = self.launch;
        let bytes = match address & WINDOW_MASK {
            PARAM_WINDOW => {
                let start = (address as u32 as usize).wrapping_sub(PARAM_BANK_START);
                let within = launch.params.get(start..).and_then(|rest| rest.get(..size));
                within.ok_or_else(|| beyond("parameter", start, size, launch.params.len()))?
            }
            _ => self.bytes(address, size, touch)?,
        };
        Ok(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn store(&mut self, address: u64, size: usize, value: u64, touch: Touch) -> Result<(), Trap> {
        self.bytes(address, size, touch)
            .map(|bytes| bytes.copy_from_slice(&value.to_le_bytes()[..size]))
    }

    fn bytes(&mut self, address: u64, size: usize, touch: Touch) -> Result<&mut [u8], Trap> {
        let offset = address as u32;
        let (space, (bytes, start)) = match address & WINDOW_MASK {
            SHARED_WINDOW => ("shared", self.block.shared_at(offset)),
            LOCAL_WINDOW => ("local", (&mut self.thread.stack[..], offset as usize)),
            WORKSPACE_WINDOW => ("cooperative", (&mut self.block.workspace[..], offset as usize)),
            _ => return self.memory.bytes(address, size, touch),
        };
        let available = bytes.len();
        bytes.get_mut(start..start + size).ok_or_else(|| beyond(space, start, size, available))
    }
}

fn beyond(space: &str, start: usize, size: usize, available: usize) -> Trap {
    let what = format!(
        "{size} bytes at offset {start} are beyond the {available} bytes of {space} memory"
    );
    Trap::Mistake(ReportKind::OutOfBounds, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS, what)
}

fn check_alignment(address: u64, size: usize) -> Result<(), Trap> {
    if address.is_multiple_of(size as u64) && address.checked_add(2 * size as u64).is_some() {
        return Ok(());
    }
    let what = format!("{address:#x} is not aligned for {size} bytes");
    Err(Trap::Mistake(ReportKind::Misaligned, CUresult::CUDA_ERROR_MISALIGNED_ADDRESS, what))
}

/// The operation of an atomic or a warp reduction.
pub(super) fn combine(
    instruction: &Instruction,
    old: u64,
    operand: u64,
    swap_in: u64,
) -> Result<u64, Trap> {
    use Mod::*;
    let (ty, choices) = (instruction.ty, [Add, Inc, Dec, Min, Max, And, Or, Xor, Exch, Cas]);
    let (a, b) = (ty.integer(old), ty.integer(operand));
    Ok(match instruction.mods.first_of(&choices).ok_or_else(malformed)? {
        _ if ty.is_float() => {
            return Err(Trap::Unsupported("this atomic operation on floats".into()));
        }
        Add => a + b,
        Inc => {
            if a >= b {
                0
            } else {
                a + 1
            }
        }
        Dec => {
            if a == 0 || a > b {
                b
            } else {
                a - 1
            }
        }
        Min => a.min(b),
        Max => a.max(b),
        And => a & b,
        Or => a | b,
        Xor => a ^ b,
        Cas => {
            if a == b {
                swap_in.into()
            } else {
                a
            }
        }
        _ => b,
    } as u64)
}

//! Loads and stores, in every state space.
//!
//! All addresses are generic ones, with a window each for shared, local and parameter memory.

use cudrive_sys::CUresult;

use super::check::{Shadow, Target};
use super::thread::Step;
use super::{Outcome, Trap};
use crate::ReportKind;
use crate::ptx::isa::{Mod, Mods, Opcode, Type};
use crate::ptx::module::{Instruction, Operand};

const WINDOW_MASK: u64 = !0xffff_ffff;
pub(super) const SHARED_WINDOW: u64 = 0x00c1 << 48;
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

    /// These three are only for bytes that have just been accessed.
    fn undefined_bits(&self, address: u64, size: usize) -> u64;
    fn set_undefined_bits(&mut self, address: u64, size: usize, bits: u64);
    /// The address at which the allocation starts, and its name.
    fn describe(&self, address: u64) -> (u64, String);
}

#[derive(Clone, Copy)]
pub(super) struct Pointer {
    pub address: u64,
    pub target: Target,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Value {
    pub bits: u64,
    pub shadow: Shadow,
}

/// Where an access has turned out to lie.
#[derive(Clone, Copy)]
pub(super) enum Location {
    /// In the block with this place in the group.
    Shared {
        place: usize,
        index: usize,
    },
    Local(usize),
    /// At this address of the host's, which every mapping of the bytes has in common.
    Global(usize),
    Param,
    Workspace,
}

/// The threads for which an access is atomic, or a fence is effective. A cluster counts as the device.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    Block,
    Device,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Manner {
    Plain,
    /// A volatile or atomic load or store.
    Strong(Scope),
    /// One half of an atomic: one whose old value is unused, one whose old value is used, or a compare-and-swap.
    Reduce(Scope),
    Update(Scope),
    Swap(Scope),
}

impl Scope {
    pub fn of(mods: Mods) -> Self {
        if mods.has(Mod::Cta) { Self::Block } else { Self::Device }
    }
}

impl Manner {
    pub fn scope(self) -> Option<Scope> {
        match self {
            Self::Plain => None,
            Self::Strong(scope) | Self::Reduce(scope) | Self::Update(scope) | Self::Swap(scope) => {
                Some(scope)
            }
        }
    }

    pub fn is_update(self) -> bool {
        !matches!(self, Self::Plain | Self::Strong(_))
    }

    /// Whether its load can tell the thread that another has got somewhere.
    pub fn observes(self) -> bool {
        !matches!(self, Self::Plain | Self::Reduce(_))
    }

    fn touch(self, plain: Touch) -> Touch {
        if self == Self::Plain { plain } else { Touch::Atomic }
    }
}

impl Pointer {
    pub fn plus(self, bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(bytes as u64), ..self }
    }

    pub fn is_shared(self) -> bool {
        self.address & WINDOW_MASK == SHARED_WINDOW
    }

    /// `size` is a power of two.
    #[inline(always)]
    pub fn aligned(self, size: usize) -> Outcome<Self> {
        let is_aligned = self.address.trailing_zeros() >= size.trailing_zeros();
        if is_aligned && self.address.checked_add(2 * size as u64).is_some() {
            return Ok(self);
        }
        Err(misaligned(self.address, size))
    }
}

impl From<u64> for Value {
    fn from(bits: u64) -> Self {
        Self { bits, shadow: Shadow::default() }
    }
}

impl Value {
    /// Its `bits` from `shift` on.
    pub fn field(self, shift: u32, bits: u32) -> Self {
        Self {
            bits: self.bits >> shift & u64::MAX >> (64 - bits),
            shadow: self.shadow.field(shift, bits),
        }
    }

    /// Puts `part` at `shift`, where this has zeros.
    pub fn insert(&mut self, part: Self, shift: u32) {
        self.bits |= part.bits << shift;
        self.shadow = self.shadow.merged(part.shadow.with_bits(part.shadow.undefined << shift));
    }
}

/// The window of the state space that an instruction names, unless its addresses are generic ones.
pub(super) fn window_of(mods: Mods) -> Option<u64> {
    if mods.has(Mod::Shared) {
        Some(SHARED_WINDOW)
    } else {
        mods.has(Mod::Local).then_some(LOCAL_WINDOW)
    }
}

fn to_generic(address: u64, window: Option<u64>) -> u64 {
    window.map_or(address, |window| window | address & !WINDOW_MASK)
}

impl Step<'_, '_> {
    /// `cvta` and `isspacep`.
    pub fn convert_address(&mut self, instruction: &Instruction) -> Outcome {
        let Instruction { opcode, mods, ref operands, .. } = *instruction;
        let (window, Value { bits: given, shadow }) =
            (window_of(mods), self.value(&operands[1], Type::U64)?);
        let result = match opcode {
            Opcode::Isspacep => {
                let found = Some(given & WINDOW_MASK)
                    .filter(|at| [SHARED_WINDOW, LOCAL_WINDOW].contains(at));
                Value { bits: (found == window).into(), shadow: shadow.computed() }
            }
            _ if mods.has(Mod::To) && window.is_some() => {
                Value { bits: given & !WINDOW_MASK, shadow }
            }
            _ => Value { bits: to_generic(given, window), shadow },
        };
        self.assign(&operands[0], result)
    }

    /// `ld`, `ldu` and `st`.
    pub fn load_or_store(&mut self, instruction: &Instruction) -> Outcome {
        let Instruction { opcode, mods, ty, ref operands, .. } = *instruction;
        let (size, is_store) = (ty.bytes(), opcode == Opcode::St);
        let registers = operands[usize::from(is_store)].elements();
        let at = self
            .pointer(&operands[usize::from(!is_store)], window_of(mods))?
            .aligned(size * registers.len())?;
        let is_strong = mods
            .meets(const { Mods::of(&[Mod::Volatile, Mod::Relaxed, Mod::Acquire, Mod::Release]) });
        let manner = if is_strong { Manner::Strong(Scope::of(mods)) } else { Manner::Plain };
        if mods.has(Mod::Release) {
            self.fence(Scope::of(mods));
        }
        registers.iter().enumerate().try_for_each(|(index, register)| {
            if is_store {
                return self.store(at.plus(index * size), size, self.value(register, ty)?, manner);
            }
            let Value { bits, shadow } = self.load(at.plus(index * size), size, manner)?;
            let extend = |bits| ty.integer(bits) as u64;
            self.assign(
                register,
                Value { bits: extend(bits), shadow: shadow.with_bits(extend(shadow.undefined)) },
            )
        })
    }

    #[inline(always)]
    pub fn pointer(&mut self, operand: &Operand, window: Option<u64>) -> Outcome<Pointer> {
        let Value { bits, shadow } = self.value(operand, Type::U64)?;
        self.check_operand(operand, if window.is_some() { 32 } else { 64 }, "is an address");
        Ok(Pointer { address: to_generic(bits, window), target: shadow.notes.target })
    }

    #[inline(always)]
    pub fn load(&mut self, at: Pointer, size: usize, manner: Manner) -> Outcome<Value> {
        let launch = self.launch;
        let (bytes, location) = match at.address & WINDOW_MASK {
            PARAM_WINDOW => {
                let start = (at.address as u32 as usize).wrapping_sub(PARAM_BANK_START);
                let within = launch.params.get(start..).and_then(|rest| rest.get(..size));
                (
                    within.ok_or_else(|| beyond("parameter", start, size, launch.params.len()))?,
                    Location::Param,
                )
            }
            _ => self
                .bytes(at.address, size, manner.touch(Touch::Read))
                .map(|(bytes, location)| (&*bytes, location))?,
        };
        let bits = match *bytes {
            [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
            [a, b, c, d, e, f, g, h] => u64::from_le_bytes([a, b, c, d, e, f, g, h]),
            _ => bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)),
        };
        let shadow = if self.is_checked() {
            self.check_load(at, location, size, manner, bits)
        } else {
            Shadow::default()
        };
        Ok(Value { bits, shadow })
    }

    #[inline(always)]
    pub fn store(&mut self, at: Pointer, size: usize, value: Value, manner: Manner) -> Outcome {
        let (is_checked, new) = (self.is_checked(), &value.bits.to_le_bytes()[..size]);
        let (bytes, location) = self.bytes(at.address, size, manner.touch(Touch::Write))?;
        let is_unchanged = is_checked && bytes == new;
        bytes.copy_from_slice(new);
        if is_checked {
            self.check_store(at, location, size, manner, value, is_unchanged);
        }
        Ok(())
    }

    #[inline(always)]
    fn bytes(&mut self, address: u64, size: usize, touch: Touch) -> Outcome<(&mut [u8], Location)> {
        let offset = address as u32 as usize;
        let (space, bytes, index, location) = match address & WINDOW_MASK {
            SHARED_WINDOW => {
                let (place, index, end) = self.block.shared_at(offset as u32, self.launch);
                (
                    "shared",
                    &mut self.block.shared[place][..end],
                    index,
                    Location::Shared { place, index },
                )
            }
            LOCAL_WINDOW => ("local", &mut self.thread.stack[..], offset, Location::Local(offset)),
            WORKSPACE_WINDOW => {
                ("cooperative", &mut self.block.workspace[..], offset, Location::Workspace)
            }
            _ => {
                let bytes = self.memory.bytes(address, size, touch)?;
                let location = Location::Global(bytes.as_ptr().addr());
                return Ok((bytes, location));
            }
        };
        let available = bytes.len();
        Ok((
            bytes
                .get_mut(index..index + size)
                .ok_or_else(|| beyond(space, index, size, available))?,
            location,
        ))
    }
}

#[cold]
fn misaligned(address: u64, size: usize) -> Box<Trap> {
    let what = format!("{address:#x} is not aligned for {size} bytes");
    Trap::Mistake(ReportKind::Misaligned, CUresult::CUDA_ERROR_MISALIGNED_ADDRESS, what).into()
}

#[cold]
fn beyond(space: &str, start: usize, size: usize, available: usize) -> Trap {
    let what = format!(
        "{size} bytes at offset {start} are beyond the {available} bytes of {space} memory"
    );
    Trap::Mistake(ReportKind::OutOfBounds, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS, what)
}

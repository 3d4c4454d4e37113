//! One thread: its registers, operands, branches and calls.

use std::time::{Duration, SystemTime};

use cudrive_sys::CUresult;

use super::memory::{
    LOCAL_WINDOW, PARAM_BANK_START, PARAM_WINDOW, WORKSPACE_WINDOW, function_address,
};
use super::{Block, GlobalMemory, Launch, Trap, compare, float, integer, unflatten};
use crate::ptx::isa::{Opcode, Type};
use crate::ptx::module::{Function, Instruction, Operand, Slot, Special};

const MOST_STACK_BYTES: usize = 512 << 10;
const FRAME_ALIGNMENT: usize = 256;

pub(super) struct Thread {
    pub rank: u32,
    pub index: [u32; 3],
    pub wait: Wait,
    /// How often it has arrived at its cluster's barrier.
    pub cluster_arrivals: u64,
    /// Local memory.
    pub stack: Vec<u8>,
    registers: Vec<u64>,
    frame: Frame,
    callers: Vec<Frame>,
    carry: bool,
}

#[derive(Clone, Copy, Default)]
struct Frame {
    function: usize,
    /// The instruction after the one that ran last.
    next: usize,
    first_register: usize,
    first_byte: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wait {
    None,
    Barrier,
    Warp,
    Cluster,
    Exited,
}

/// A thread together with all that its instructions can reach.
pub(super) struct Step<'a, 'm> {
    pub launch: &'a Launch,
    pub block: &'a mut Block,
    pub thread: &'a mut Thread,
    pub memory: &'a mut (dyn GlobalMemory + 'm),
}

impl Thread {
    pub fn new(rank: u32, launch: &Launch) -> Self {
        let (stack, registers, callers) = Default::default();
        let (index, frame) = (unflatten(rank.into(), launch.block), Frame::default());
        Self {
            rank,
            index,
            wait: Wait::Exited,
            cluster_arrivals: 0,
            stack,
            registers,
            frame,
            callers,
            carry: false,
        }
    }

    pub fn start(&mut self, launch: &Launch) {
        self.wait = Wait::None;
        self.cluster_arrivals = 0;
        self.callers.clear();
        self.registers.clear();
        self.stack.clear();
        self.enter(launch.kernel, &launch.module.functions[launch.kernel]);
    }

    fn enter(&mut self, index: usize, function: &Function) {
        let (first_register, first_byte) =
            (self.registers.len(), self.stack.len().next_multiple_of(FRAME_ALIGNMENT));
        self.frame = Frame { function: index, next: 0, first_register, first_byte };
        self.registers.resize(first_register + function.registers, 0);
        self.stack
            .resize(first_byte + function.frame_bytes.min(MOST_STACK_BYTES), crate::UNINITIALIZED);
    }

    /// The instruction that it ran last, or waits at.
    pub fn current<'a>(&self, launch: &'a Launch) -> &'a Instruction {
        &code(launch, self.frame)[self.frame.next - 1]
    }

    pub fn describe(&self, launch: &Launch, block: &Block) -> String {
        let Instruction { name, line, .. } = self.current(launch);
        format!(
            "`{name}` on PTX line {line}, in thread {:?} of block {:?}",
            self.index, block.index
        )
    }
}

fn code(launch: &Launch, frame: Frame) -> &[Instruction] {
    launch.module.functions[frame.function].body.as_deref().unwrap_or_default()
}

pub(super) fn malformed() -> Trap {
    Trap::Unsupported("these operands".into())
}

impl Step<'_, '_> {
    /// Runs until it waits, sleeps or has had its turn. Returns the instructions run, and any sleep.
    pub fn run(&mut self, turn: usize) -> Result<(usize, Option<Duration>), Trap> {
        for count in 1..=turn {
            let Some(instruction) =
                code(self.launch, self.thread.frame).get(self.thread.frame.next)
            else {
                self.leave()?;
                return Ok((count, None));
            };
            self.thread.frame.next += 1;
            let nap = self.execute(instruction).map_err(|trap| self.locate(trap))?;
            if nap.is_some() || self.thread.wait != Wait::None {
                return Ok((count, nap));
            }
        }
        Ok((turn, None))
    }

    pub fn locate(&self, trap: Trap) -> Trap {
        let place = self.thread.describe(self.launch, self.block);
        match trap {
            Trap::Mistake(kind, code, what) => {
                Trap::Mistake(kind, code, format!("{what}, at {place}"))
            }
            Trap::Unsupported(what) => Trap::Unsupported(format!("{what}: {place}")),
            requested => requested,
        }
    }

    fn execute(&mut self, instruction: &Instruction) -> Result<Option<Duration>, Trap> {
        use Opcode as Op;
        if let Some(guard) = &instruction.guard
            && self.read(guard, Type::PREDICATE)? & 1 == 0
        {
            return Ok(None);
        }
        let Instruction { opcode, ty, ref operands, .. } = *instruction;
        match opcode {
            Op::Unsupported => return Err(Trap::Unsupported("this instruction".into())),
            Op::Trap => return Err(Trap::Requested(CUresult::CUDA_ERROR_LAUNCH_FAILED)),
            Op::Nanosleep => {
                return Ok(Some(Duration::from_nanos(self.read(&operands[0], ty)?.min(1_000_000))));
            }
            Op::Membar | Op::Fence | Op::Prefetch | Op::Griddepcontrol => {}
            Op::Bra => self.jump(Some(&operands[0]))?,
            Op::Brx => {
                let Operand::List(targets) = &operands[1] else { return Err(malformed()) };
                self.jump(targets.get(self.read(&operands[0], ty)? as u32 as usize))?;
            }
            Op::Call => self.call(operands)?,
            Op::Ret => self.leave()?,
            Op::Exit => self.thread.wait = Wait::Exited,
            Op::Bar
            | Op::Barrier
            | Op::Shfl
            | Op::Vote
            | Op::Match
            | Op::Redux
            | Op::Activemask => self.thread.wait = super::sync::wait_at(instruction),
            Op::Ld | Op::Ldu | Op::St | Op::Atom | Op::Red | Op::Cvta | Op::Isspacep => {
                self.access_memory(instruction)?
            }
            Op::ClusterArrive => self.thread.cluster_arrivals += 1,
            Op::ClusterWait => self.thread.wait = Wait::Cluster,
            Op::Mapa => {
                let (address, rank) =
                    (self.read(&operands[1], ty)?, self.read(&operands[2], Type::U32)?);
                self.write(&operands[0], self.block.map_to_rank(address, rank))?;
            }
            Op::Mov => self.mov(&operands[0], &operands[1], ty)?,
            _ => self.compute(instruction)?,
        }
        Ok(None)
    }

    fn compute(&mut self, instruction: &Instruction) -> Result<(), Trap> {
        let Instruction { opcode, ty, source_ty, ref operands, .. } = *instruction;
        let mut inputs = [0; 4];
        for (index, (input, operand)) in inputs.iter_mut().zip(&operands[1..]).enumerate() {
            let operand_ty = match (opcode, index) {
                (Opcode::Setp | Opcode::Set | Opcode::Selp, 2) => Type::PREDICATE,
                (Opcode::Slct, 0 | 1) => ty,
                _ => source_ty,
            };
            *input = self.read(operand, operand_ty)?;
        }
        let [a, b, c, _] = inputs;
        let result = match opcode {
            Opcode::Setp => {
                let mut results =
                    operands[0].elements().iter().zip(compare::predicates(instruction, inputs));
                return results.try_for_each(|(target, holds)| self.write(target, holds.into()));
            }
            Opcode::Set => compare::set(instruction, inputs),
            Opcode::Selp if c & 1 == 1 => a,
            Opcode::Slct if compare::is_not_negative(instruction, c) => a,
            Opcode::Selp | Opcode::Slct => b,
            Opcode::Cvt => float::convert(instruction, inputs),
            _ if ty.is_float() => float::compute(instruction, inputs)?,
            _ => integer::compute(instruction, inputs, &mut self.thread.carry)?,
        };
        self.write(&operands[0], result)
    }

    /// It also packs a vector into one register, and unpacks one.
    fn mov(&mut self, target: &Operand, source: &Operand, ty: Type) -> Result<(), Trap> {
        let width =
            |parts: &[Operand]| Some(ty.bits / parts.len().max(1) as u32).filter(|&bits| bits > 0);
        let mut value = 0;
        match source {
            Operand::List(parts) => {
                let part_ty = Type { bits: width(parts).ok_or_else(malformed)?, ..Type::U64 };
                for (part, index) in parts.iter().zip(0..) {
                    value |= (part_ty.integer(self.read(part, part_ty)?) as u64)
                        << (index * part_ty.bits);
                }
            }
            _ => value = self.read(source, ty)?,
        }
        let Operand::List(parts) = target else { return self.write(target, value) };
        let bits = width(parts).ok_or_else(malformed)?;
        parts
            .iter()
            .zip(0..)
            .try_for_each(|(part, index)| self.write(part, value >> (index * bits)))
    }

    /// The operand's bits. Those above its type's width are arbitrary.
    pub fn read(&self, operand: &Operand, ty: Type) -> Result<u64, Trap> {
        let frame = &self.thread.frame;
        Ok(match *operand {
            Operand::Register(index) => self.thread.registers[frame.first_register + index],
            Operand::Integer(bits) if ty.bits == 1 => (bits != 0).into(),
            Operand::Integer(bits) => bits,
            Operand::Float(value) => float::float_bits(ty, value),
            // `ptxas` does not convert these bits for a 64-bit instruction.
            Operand::Single(bits) if ty.bits >= 32 => bits.into(),
            Operand::Single(bits) => float::float_bits(ty, f32::from_bits(bits).into()),
            Operand::Special(special) => self.special(special),
            Operand::Variable(index) => self.launch.addresses[index],
            Operand::Function(index) => function_address(index),
            Operand::KernelParam(slot) => PARAM_WINDOW + (PARAM_BANK_START + slot.offset) as u64,
            Operand::Frame(slot) => LOCAL_WINDOW + (frame.first_byte + slot.offset) as u64,
            Operand::Offset(ref base, offset) => self.read(base, ty)?.wrapping_add(offset),
            Operand::Not(ref predicate) => !self.read(predicate, Type::PREDICATE)?,
            Operand::Unsupported(ref name) => {
                return Err(Trap::Unsupported(format!("the register {name}")));
            }
            Operand::Label(_) | Operand::List(_) | Operand::Sink => return Err(malformed()),
        })
    }

    pub fn write(&mut self, operand: &Operand, value: u64) -> Result<(), Trap> {
        match *operand {
            Operand::Register(index) => {
                self.thread.registers[self.thread.frame.first_register + index] = value
            }
            Operand::Sink => {}
            _ => return Err(malformed()),
        }
        Ok(())
    }

    fn special(&self, special: Special) -> u64 {
        let lane = self.thread.rank % 32;
        u64::from(match special {
            Special::Thread(axis) => self.thread.index[axis],
            Special::BlockSize(axis) => self.launch.block[axis],
            Special::Block(axis) => self.block.index[axis],
            Special::GridSize(axis) => self.launch.grid[axis],
            Special::Cluster(register) => self.block.cluster_register(register, self.launch.grid),
            Special::Multiprocessor => self.block.multiprocessor(),
            Special::Workspace { shift } if self.block.placement.is_cooperative => {
                (WORKSPACE_WINDOW >> shift) as u32
            }
            Special::Workspace { .. } => 0,
            Special::Lane => lane,
            Special::Warp => self.thread.rank / 32,
            Special::LaneMask(wanted) => {
                let parts = [(1 << lane) - 1, 1 << lane, !1 << lane];
                parts.into_iter().zip(wanted).map(|(part, wanted)| part * u32::from(wanted)).sum()
            }
            Special::DynamicSharedBytes => self.launch.dynamic_shared_bytes as u32,
            Special::Nanoseconds => {
                return SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
            }
        })
    }

    fn jump(&mut self, target: Option<&Operand>) -> Result<(), Trap> {
        let Some(&Operand::Label(next)) = target else { return Err(malformed()) };
        self.thread.frame.next = next;
        Ok(())
    }

    /// `call (results), function, (arguments)`, where either list may be missing.
    fn call(&mut self, operands: &[Operand]) -> Result<(), Trap> {
        let position = usize::from(matches!(operands[0], Operand::List(_)));
        let address = self.read(operands.get(position).ok_or_else(malformed)?, Type::U64)?;
        let index = address.wrapping_sub(function_address(0)) as usize;
        let callee = self
            .launch
            .module
            .functions
            .get(index)
            .ok_or(Trap::Requested(CUresult::CUDA_ERROR_INVALID_PC))?;
        match (&callee.body, callee.name.as_str()) {
            (None, "__assertfail") => return Err(Trap::Requested(CUresult::CUDA_ERROR_ASSERT)),
            (None, "cudaGraphSetConditional") => {
                return self.set_condition(&slots(operands.get(position + 1))?);
            }
            (None, name) => return Err(Trap::Unsupported(format!("the external function {name}"))),
            _ if self.thread.stack.len() + callee.frame_bytes + self.thread.callers.len() * 64
                > MOST_STACK_BYTES =>
            {
                return Err(Trap::Requested(CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR));
            }
            _ => {}
        }
        let caller = self.thread.frame;
        let arguments = slots(operands.get(position + 1))?;
        self.thread.callers.push(caller);
        self.thread.enter(index, callee);
        self.pass((caller, &arguments), (self.thread.frame, &callee.params));
        Ok(())
    }

    fn set_condition(&mut self, arguments: &[Slot]) -> Result<(), Trap> {
        let [handle @ Slot { size: 8, .. }, value @ Slot { size: 4, .. }] = arguments else {
            return Err(malformed());
        };
        let frame = &self.thread.stack[self.thread.frame.first_byte..];
        let read = |slot: &Slot| {
            frame[slot.offset..][..slot.size]
                .iter()
                .rev()
                .fold(0, |all, &byte| all << 8 | u64::from(byte))
        };
        self.memory.set_condition(read(handle), read(value) as u32)
    }

    fn leave(&mut self) -> Result<(), Trap> {
        let Some(caller) = self.thread.callers.pop() else {
            self.thread.wait = Wait::Exited;
            return Ok(());
        };
        let callee = std::mem::replace(&mut self.thread.frame, caller);
        let wanted = slots(self.thread.current(self.launch).operands.first())?;
        self.pass(
            (callee, &self.launch.module.functions[callee.function].results),
            (caller, &wanted),
        );
        self.thread.registers.truncate(callee.first_register);
        self.thread.stack.truncate(callee.first_byte);
        Ok(())
    }

    fn pass(&mut self, (sender, from): (Frame, &[Slot]), (receiver, to): (Frame, &[Slot])) {
        for (from, to) in from.iter().zip(to) {
            let start = sender.first_byte + from.offset;
            self.thread.stack.copy_within(
                start..start + from.size.min(to.size),
                receiver.first_byte + to.offset,
            );
        }
    }
}

/// The parameter variables that `list` names, if it is a list.
fn slots(list: Option<&Operand>) -> Result<Vec<Slot>, Trap> {
    let Some(Operand::List(items)) = list else { return Ok(Vec::new()) };
    let slot =
        |item: &Operand| if let Operand::Frame(slot) = item { Ok(*slot) } else { Err(malformed()) };
    items.iter().map(slot).collect()
}

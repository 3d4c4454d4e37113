//! One thread: its registers, operands and branches.

use std::time::{Duration, SystemTime};

use cudrive_sys::CUresult;

use super::asynchronous::Copies;
use super::check::{Mark, Order, Rendezvous, Shadow};
use super::memory::{
    LOCAL_WINDOW, PARAM_BANK_START, PARAM_WINDOW, Scope, Value, WORKSPACE_WINDOW, function_address,
};
use super::team::BARRIERS;
use super::{
    Block, GlobalMemory, Launch, Outcome, Trap, compare, float, integer, narrow, shortcut,
    unflatten,
};
use crate::ptx::isa::{Mod, Opcode, Type};
use crate::ptx::module::{Instruction, Operand, Special};

#[derive(Default)]
pub(super) struct Thread {
    pub rank: u32,
    pub index: [u32; 3],
    pub wait: Wait,
    /// How often it has arrived at its cluster's barrier.
    pub cluster_arrivals: u64,
    /// Its arrivals at each of the block's barriers that it has not waited for, and that have yet to count.
    pub arrivals: [u8; BARRIERS],
    /// Local memory.
    pub stack: Vec<u8>,
    pub registers: Vec<u64>,
    pub frame: Frame,
    pub callers: Vec<Frame>,
    carry: bool,
    pub copies: Copies,
    /// Only then does it have a shadow for each register, a mark for each byte of its stack, and an order.
    pub is_checked: bool,
    pub shadows: Vec<Shadow>,
    pub marks: Vec<Mark>,
    pub order: Order,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Frame {
    pub function: usize,
    /// The instruction after the one that ran last.
    pub next: usize,
    pub first_register: usize,
    pub first_byte: usize,
}

/// Names an instruction of the module.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Site {
    function: u32,
    index: u32,
}

impl Site {
    pub fn instruction(self, launch: &Launch) -> &Instruction {
        &launch.code(self.function as usize)[self.index as usize]
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Wait {
    None,
    Barrier,
    Warp,
    Cluster,
    #[default]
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
    pub fn new(rank: u32, launch: &Launch, is_checked: bool) -> Self {
        Self { rank, index: unflatten(rank.into(), launch.block), is_checked, ..Self::default() }
    }

    pub fn start(&mut self, launch: &Launch) {
        self.wait = Wait::None;
        (self.cluster_arrivals, self.arrivals, self.copies, self.order) = Default::default();
        self.callers.clear();
        self.resize(0, 0);
        self.enter(launch.kernel, &launch.module.functions[launch.kernel]);
    }

    /// The instruction that it ran last, or waits at.
    pub fn current<'a>(&self, launch: &'a Launch) -> &'a Instruction {
        self.site().instruction(launch)
    }

    pub fn site(&self) -> Site {
        Site { function: self.frame.function as u32, index: self.frame.next as u32 - 1 }
    }

    #[inline]
    pub fn register_index(&self, register: usize) -> usize {
        self.frame.first_register + register
    }
}

#[cold]
pub(super) fn malformed() -> Box<Trap> {
    Trap::Unsupported("these operands".into()).into()
}

impl Step<'_, '_> {
    /// Runs until it waits, sleeps or has had its turn. Returns the instructions run, and any sleep.
    pub fn run(&mut self, turn: usize) -> Outcome<(usize, Option<Duration>)> {
        for count in 1..=turn {
            let Some(instruction) =
                self.launch.code(self.thread.frame.function).get(self.thread.frame.next)
            else {
                self.leave()?;
                return Ok((count, None));
            };
            self.thread.frame.next += 1;
            let nap = self.execute(instruction).map_err(|trap| self.locate(*trap))?;
            if nap.is_some() || self.thread.wait != Wait::None {
                return Ok((count, nap));
            }
        }
        Ok((turn, None))
    }

    /// Names the thread and its instruction.
    pub fn describe(&self) -> String {
        self.launch.describe(self.thread.site(), self.thread.rank, self.block.index)
    }

    #[cold]
    pub fn locate(&self, trap: Trap) -> Box<Trap> {
        let place = self.describe();
        Box::new(match trap {
            Trap::Mistake(kind, code, what) => {
                Trap::Mistake(kind, code, format!("{what}, at {place}"))
            }
            Trap::Unsupported(what) => Trap::Unsupported(format!("{what}: {place}")),
            requested => requested,
        })
    }

    #[inline(always)]
    fn execute(&mut self, instruction: &Instruction) -> Outcome<Option<Duration>> {
        use Opcode as Op;
        if let Some(guard) = &instruction.guard {
            self.check_operand(guard, 1, "decides a branch");
            if self.read(guard, Type::PREDICATE)? & 1 == 0 {
                return Ok(None);
            }
        }
        let Instruction { opcode, mods, ty, ref operands, .. } = *instruction;
        match opcode {
            Op::Unsupported => return Err(Trap::Unsupported("this instruction".into()).into()),
            Op::Trap => return Err(Trap::Requested(CUresult::CUDA_ERROR_LAUNCH_FAILED).into()),
            Op::Nanosleep => {
                return Ok(Some(Duration::from_nanos(self.read(&operands[0], ty)?.min(1_000_000))));
            }
            Op::Membar | Op::Fence => self.fence(Scope::of(mods)),
            Op::Prefetch | Op::Prefetchu | Op::Applypriority | Op::Discard | Op::Griddepcontrol => {
            }
            Op::Createpolicy => self.assign(&operands[0], Value::default())?,
            Op::Bra => self.jump(Some(&operands[0]))?,
            Op::Brx => {
                let Operand::List(targets) = &operands[1] else { return Err(malformed()) };
                self.check_operand(&operands[0], 32, "decides a branch");
                self.jump(targets.get(self.read(&operands[0], ty)? as u32 as usize))?;
            }
            Op::Call => self.call(operands)?,
            Op::Ret => self.leave()?,
            Op::Exit => self.thread.wait = Wait::Exited,
            Op::Bar | Op::Barrier if mods.has(Mod::Arrive) => {
                let number = self.read(&operands[0], ty)? as usize % BARRIERS;
                self.thread.arrivals[number] = self.thread.arrivals[number].saturating_add(1);
                self.arrive_at(Rendezvous::Barrier(number as u64));
            }
            Op::Bar | Op::Barrier if !mods.has(Mod::Warp) => self.thread.wait = Wait::Barrier,
            Op::Bar
            | Op::Barrier
            | Op::Shfl
            | Op::Vote
            | Op::Match
            | Op::Redux
            | Op::Activemask
            | Op::Elect => self.thread.wait = Wait::Warp,
            Op::Ldmatrix | Op::Stmatrix | Op::Movmatrix | Op::Mma | Op::Wmma => {
                self.thread.wait = Wait::Warp
            }
            Op::Ld | Op::Ldu | Op::St => self.load_or_store(instruction)?,
            Op::Atom | Op::Red => self.atomic(instruction)?,
            Op::Cvta | Op::Isspacep => self.convert_address(instruction)?,
            Op::Cp => self.copy_asynchronously(instruction)?,
            Op::Mbarrier => return Ok(self.mbarrier(instruction)?.then_some(Duration::ZERO)),
            Op::ClusterArrive => {
                self.thread.cluster_arrivals += 1;
                self.arrive_at(Rendezvous::Cluster);
            }
            Op::ClusterWait => self.thread.wait = Wait::Cluster,
            Op::Mapa => {
                let (address, rank) =
                    (self.value(&operands[1], ty)?, self.read(&operands[2], Type::U32)?);
                self.assign(
                    &operands[0],
                    Value { bits: self.block.map_to_rank(address.bits, rank), ..address },
                )?;
            }
            Op::Mov => self.mov(&operands[0], &operands[1], ty)?,
            _ => self.compute(instruction)?,
        }
        Ok(None)
    }

    fn compute(&mut self, instruction: &Instruction) -> Outcome {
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
        if self.is_checked() {
            self.propagate(instruction, inputs)?;
        }
        if let Some(result) = shortcut::compute(instruction, inputs) {
            return self.write(&operands[0], result);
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
            Opcode::Cvt => narrow::convert(instruction, inputs)
                .unwrap_or_else(|| float::convert(instruction, inputs)),
            _ if ty.is_float() => float::compute(instruction, inputs)?,
            _ => integer::compute(instruction, inputs, &mut self.thread.carry)?,
        };
        self.write(&operands[0], result)
    }

    /// It also packs a vector into one register, and unpacks one.
    fn mov(&mut self, target: &Operand, source: &Operand, ty: Type) -> Outcome {
        let width =
            |parts: &[Operand]| Some(ty.bits / parts.len().max(1) as u32).filter(|&bits| bits > 0);
        if self.is_checked() {
            self.propagate_move(target, source, ty);
        }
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
    #[inline(always)]
    pub fn read(&self, operand: &Operand, ty: Type) -> Outcome<u64> {
        match *operand {
            Operand::Register(index) => {
                Ok(self.thread.registers[self.thread.register_index(index)])
            }
            Operand::Integer(bits) if ty.bits > 1 => Ok(bits),
            _ => self.read_any(operand, ty),
        }
    }

    fn read_any(&self, operand: &Operand, ty: Type) -> Outcome<u64> {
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
                return Err(Trap::Unsupported(format!("the register {name}")).into());
            }
            Operand::Label(_) | Operand::List(_) | Operand::Sink => return Err(malformed()),
        })
    }

    #[inline(always)]
    pub fn value(&self, operand: &Operand, ty: Type) -> Outcome<Value> {
        Ok(Value { bits: self.read(operand, ty)?, shadow: self.shadow(operand) })
    }

    #[inline(always)]
    pub fn assign(&mut self, operand: &Operand, value: Value) -> Outcome {
        self.set_shadow(operand, value.shadow);
        self.write(operand, value.bits)
    }

    /// The register's shadow has been set.
    #[inline]
    fn write(&mut self, operand: &Operand, value: u64) -> Outcome {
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
            Special::TotalSharedBytes => self.launch.shared_bytes().next_multiple_of(128) as u32,
            Special::Multiprocessors => {
                self.block.placement.multiprocessors.first
                    + self.block.placement.multiprocessors.count
            }
            Special::Nanoseconds => {
                return SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
            }
        })
    }

    fn jump(&mut self, target: Option<&Operand>) -> Outcome {
        let Some(&Operand::Label(next)) = target else { return Err(malformed()) };
        self.thread.frame.next = next;
        Ok(())
    }
}

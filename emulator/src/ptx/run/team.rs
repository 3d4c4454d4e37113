//! The threads of one block, and the barriers at which they meet.

use cudrive_sys::CUresult;

use super::check::{Rendezvous, Shadow};
use super::memory::Value;
use super::thread::{Step, Thread, Wait};
use super::{Block, GlobalMemory, Launch, Outcome, Trap};
use crate::ReportKind;
use crate::ptx::isa::{Mod, Opcode, Type};
use crate::ptx::module::Instruction;

pub(super) const BARRIERS: usize = 16;

/// As a [`Step`], with all threads of the running block.
pub(super) struct Team<'a, 'm> {
    pub launch: &'a Launch,
    pub block: &'a mut Block,
    pub threads: &'a mut [Thread],
    pub memory: &'a mut (dyn GlobalMemory + 'm),
}

/// A waiting thread's instruction, and the values of its operands after any destination.
#[derive(Clone, Copy)]
pub(super) struct Arrival<'a> {
    pub instruction: &'a Instruction,
    pub inputs: [Value; 4],
    count: usize,
}

impl Arrival<'_> {
    pub fn last(&self) -> Value {
        self.inputs[self.count.saturating_sub(1)]
    }
}

fn has_result(instruction: &Instruction) -> bool {
    !matches!(instruction.opcode, Opcode::Bar | Opcode::Barrier) || instruction.mods.has(Mod::Red)
}

impl<'a, 'm> Team<'a, 'm> {
    pub fn step(&mut self, rank: usize) -> Step<'_, 'm> {
        Step {
            launch: self.launch,
            block: self.block,
            thread: &mut self.threads[rank],
            memory: self.memory,
        }
    }

    /// Has one thread do `action`, and says in a trap which thread that was.
    pub fn as_thread<R>(
        &mut self,
        rank: usize,
        action: impl FnOnce(&mut Step<'_, 'm>) -> Outcome<R>,
    ) -> Outcome<R> {
        let mut step = self.step(rank);
        action(&mut step).map_err(|trap| step.locate(*trap))
    }

    /// Lets every thread go whose partners have all arrived. Tells whether any went.
    pub fn release(&mut self) -> Outcome<bool> {
        let mut released = false;
        for warp in 0..self.threads.len().div_ceil(32) {
            if self.threads.iter().skip(32 * warp).take(32).any(|thread| thread.wait == Wait::Warp)
            {
                released |= self.release_warp(warp)?;
            }
        }
        let mut waiting: [Vec<(usize, Arrival<'_>)>; BARRIERS] = Default::default();
        for rank in 0..self.threads.len() {
            if self.threads[rank].wait == Wait::Barrier {
                let arrival = self.arrival(rank)?;
                waiting[arrival.inputs[0].bits as usize % BARRIERS].push((rank, arrival));
            }
        }
        for (number, here) in waiting.iter().enumerate().filter(|(_, here)| !here.is_empty()) {
            released |= self.release_barrier(number, here)?;
        }
        Ok(released)
    }

    pub fn arrival(&mut self, rank: usize) -> Outcome<Arrival<'a>> {
        let instruction = self.threads[rank].current(self.launch);
        let sources = match instruction.opcode.is_for_matrices() {
            true => &[],
            false => &instruction.operands[usize::from(has_result(instruction))..],
        };
        let predicate_index = match instruction.opcode {
            Opcode::Vote => Some(0),
            _ if instruction.mods.has(Mod::Red) => sources.len().checked_sub(1),
            _ => None,
        };
        self.as_thread(rank, |step| {
            let mut inputs = [Value::default(); 4];
            for (index, (input, source)) in inputs.iter_mut().zip(sources).enumerate() {
                *input = step.value(
                    source,
                    if Some(index) == predicate_index { Type::PREDICATE } else { Type::U32 },
                )?;
            }
            Ok(Arrival { instruction, inputs, count: sources.len().min(4) })
        })
    }

    fn release_barrier(&mut self, number: usize, here: &[(usize, Arrival<'_>)]) -> Outcome<bool> {
        let first = here[0].1;
        let names_count = first.count > 1 + usize::from(first.instruction.mods.has(Mod::Red));
        let has_arrived = |thread: &&Thread| thread.arrivals[number] > 0;
        let counted = self
            .threads
            .iter()
            .filter(|thread| thread.wait != Wait::Exited || has_arrived(thread))
            .count();
        let expected =
            if names_count { counted.min(first.inputs[1].bits as u32 as usize) } else { counted };
        if here.len() + self.threads.iter().filter(has_arrived).count() < expected {
            return Ok(false);
        }
        self.threads
            .iter_mut()
            .for_each(|thread| thread.arrivals[number] = thread.arrivals[number].saturating_sub(1));
        if self.block.checker.is_some() {
            self.check_barrier(number, here, names_count);
        }

        let votes = here.iter().filter(|(_, arrival)| arrival.last().bits & 1 == 1).count();
        let bits = match first.instruction.mods.first_of(&[Mod::And, Mod::Or]) {
            Some(Mod::And) => (votes == here.len()).into(),
            Some(_) => (votes > 0).into(),
            None => votes as u64,
        };
        let shadow = here
            .iter()
            .map(|(_, arrival)| arrival.last().shadow.field(0, 1))
            .fold(Shadow::default(), Shadow::merged);
        for &(rank, Arrival { instruction, .. }) in here {
            self.threads[rank].wait = Wait::None;
            if has_result(instruction) {
                self.as_thread(rank, |step| {
                    step.assign(&instruction.operands[0], Value { bits, shadow: shadow.computed() })
                })?;
            }
        }
        Ok(true)
    }

    fn check_barrier(&mut self, number: usize, here: &[(usize, Arrival<'_>)], names_count: bool) {
        let is_aligned = |instruction: &Instruction| {
            instruction.opcode == Opcode::Bar || instruction.mods.has(Mod::Aligned)
        };
        for pair in here.windows(2) {
            let [(earlier, first), (later, second)] = [pair[0], pair[1]];
            if earlier / 32 == later / 32
                && is_aligned(second.instruction)
                && !std::ptr::eq(first.instruction, second.instruction)
            {
                let other = self.step(earlier).describe();
                self.step(later).report(ReportKind::Divergence, |_| {
                    format!("a warp waits at two barriers: at {other}, and")
                });
                break;
            }
        }
        let mut lanes = vec![0; self.threads.len().div_ceil(32)];
        here.iter().for_each(|(rank, _)| lanes[rank / 32] |= 1 << (rank % 32));
        self.step(here[0].0).pass_through(Rendezvous::Barrier(number as u64));
        self.order_threads(0, names_count.then_some(&lanes));
    }

    pub fn deadlock(&mut self) -> Trap {
        let stuck = self.threads.iter().position(|thread| thread.wait != Wait::Exited);
        let place = stuck.map(|rank| self.step(rank).describe()).unwrap_or_default();
        let what = format!("threads wait for one another forever, at {place}");
        Trap::Mistake(ReportKind::Deadlock, CUresult::CUDA_ERROR_LAUNCH_TIMEOUT, what)
    }
}

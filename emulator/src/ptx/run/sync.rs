//! Instructions at which threads meet: barriers, shuffles, votes and warp reductions.

use cudrive_sys::CUresult;

use super::memory::combine;
use super::thread::{Step, Thread, Wait, malformed};
use super::{Block, GlobalMemory, Launch, Trap};
use crate::ReportKind;
use crate::ptx::isa::{Mod, Opcode, Type};
use crate::ptx::module::{Instruction, Operand};

/// A waiting thread's instruction, and the values of its operands after any destination.
#[derive(Clone, Copy)]
struct Arrival<'a> {
    instruction: &'a Instruction,
    inputs: [u64; 4],
    count: usize,
}

impl Arrival<'_> {
    fn last(&self) -> u64 {
        self.inputs[self.count.saturating_sub(1)]
    }
}

pub(super) fn wait_at(instruction: &Instruction) -> Wait {
    let is_barrier = matches!(instruction.opcode, Opcode::Bar | Opcode::Barrier);
    if is_barrier && !instruction.mods.has(Mod::Warp) { Wait::Barrier } else { Wait::Warp }
}

fn has_result(instruction: &Instruction) -> bool {
    !matches!(instruction.opcode, Opcode::Bar | Opcode::Barrier) || instruction.mods.has(Mod::Red)
}

/// Lets every thread go whose partners have all arrived. Tells whether any went.
pub(super) fn release(
    launch: &Launch,
    block: &mut Block,
    threads: &mut [Thread],
    memory: &mut dyn GlobalMemory,
) -> Result<bool, Trap> {
    if threads.iter().all(|thread| matches!(thread.wait, Wait::None | Wait::Exited)) {
        return Ok(false);
    }
    let mut arrivals = Vec::with_capacity(threads.len());
    for thread in threads.iter_mut() {
        let waits = matches!(thread.wait, Wait::Barrier | Wait::Warp);
        let step = Step { launch, block, thread, memory };
        arrivals.push(
            waits.then(|| arrive(&step, launch).map_err(|trap| step.locate(trap))).transpose()?,
        );
    }
    let waits: Vec<Wait> = threads.iter().map(|thread| thread.wait).collect();
    let mut barriers = [None; 16];
    let mut released = false;
    for (rank, (thread, own)) in threads.iter_mut().zip(&arrivals).enumerate() {
        let Some(own) = own else { continue };
        let warp = rank / 32 * 32..arrivals.len().min(rank / 32 * 32 + 32);
        let outcome = match waits[rank] {
            Wait::Warp => meet_in_warp(own, rank % 32, &arrivals[warp.clone()], &waits[warp])?,
            _ => *barriers[own.inputs[0] as usize % 16]
                .get_or_insert_with(|| meet_at_barrier(own, &arrivals, &waits)),
        };
        let Some((value, predicate)) = outcome else { continue };
        (thread.wait, released) = (Wait::None, true);
        let mut step = Step { launch, block, thread, memory };
        match &own.instruction.operands[0] {
            _ if !has_result(own.instruction) => {}
            Operand::List(both) => both
                .iter()
                .zip([value, predicate.into()])
                .try_for_each(|(to, v)| step.write(to, v))?,
            target => step.write(target, value)?,
        }
    }
    Ok(released)
}

fn arrive<'a>(step: &Step<'_, '_>, launch: &'a Launch) -> Result<Arrival<'a>, Trap> {
    let instruction = step.thread.current(launch);
    let sources = &instruction.operands[usize::from(has_result(instruction))..];
    let mut inputs = [0; 4];
    let predicate_index = match instruction.opcode {
        Opcode::Vote => Some(0),
        _ if instruction.mods.has(Mod::Red) => sources.len().checked_sub(1),
        _ => None,
    };
    for (index, (input, source)) in inputs.iter_mut().zip(sources).enumerate() {
        let ty = if Some(index) == predicate_index { Type::PREDICATE } else { Type::U32 };
        *input = step.read(source, ty)?;
    }
    Ok(Arrival { instruction, inputs, count: sources.len().min(4) })
}

/// A result and a predicate, once the meeting is complete.
type Outcome = Option<(u64, bool)>;

fn meet_at_barrier(own: &Arrival<'_>, all: &[Option<Arrival<'_>>], waits: &[Wait]) -> Outcome {
    let at_barrier =
        all.iter().zip(waits).filter(|(_, wait)| **wait == Wait::Barrier).flat_map(|(a, _)| a);
    let here: Vec<_> =
        at_barrier.filter(|other| other.inputs[0] as u32 == own.inputs[0] as u32).collect();
    let mods = own.instruction.mods;
    let names_count = own.count > 1 + usize::from(mods.has(Mod::Red));
    let alive = waits.iter().filter(|wait| **wait != Wait::Exited).count();
    let expected = if names_count { alive.min(own.inputs[1] as u32 as usize) } else { alive };
    let votes = here.iter().filter(|arrival| arrival.last() & 1 == 1).count();
    let value = match mods.first_of(&[Mod::And, Mod::Or]) {
        Some(Mod::And) => (votes == here.len()).into(),
        Some(_) => (votes > 0).into(),
        None => votes as u64,
    };
    (here.len() >= expected).then_some((value, false))
}

fn meet_in_warp(
    own: &Arrival<'_>,
    lane: usize,
    warp: &[Option<Arrival<'_>>],
    waits: &[Wait],
) -> Result<Outcome, Trap> {
    let Instruction { opcode, mods, ty, .. } = *own.instruction;
    let lanes_where = |holds: &dyn Fn(&Arrival<'_>) -> bool| {
        let lanes =
            warp.iter().enumerate().filter(|(_, arrival)| arrival.as_ref().is_some_and(holds));
        lanes.map(|(lane, _)| 1u32 << lane).sum::<u32>()
    };
    if opcode == Opcode::Activemask {
        let together = lanes_where(&|other| std::ptr::eq(other.instruction, own.instruction));
        return Ok(Some((together.into(), false)));
    }
    let mask = own.last() as u32;
    let is_partner = |other: &Arrival<'_>| {
        other.instruction.name == own.instruction.name && other.last() as u32 == mask
    };
    let present = lanes_where(&is_partner) & mask;
    if (0..warp.len()).any(|lane| (mask & !present) >> lane & 1 == 1 && waits[lane] != Wait::Exited)
    {
        return Ok(None);
    }
    let votes = lanes_where(&|other| other.inputs[0] & 1 == 1) & present;
    let value = match opcode {
        Opcode::Shfl => {
            let source = shuffle_source(own, lane as i32)?;
            // Reading a lane that takes no part is undefined, so it gives a value that shows.
            let taking_part =
                warp.get(source.unwrap_or(lane)).copied().flatten().filter(is_partner);
            let value = taking_part
                .map_or(u64::from_ne_bytes([crate::UNINITIALIZED; 8]), |other| other.inputs[0]);
            return Ok(Some((value, source.is_some())));
        }
        Opcode::Vote if mods.has(Mod::Ballot) => votes.into(),
        Opcode::Vote if mods.has(Mod::All) => (votes == present).into(),
        Opcode::Vote if mods.has(Mod::Any) => (votes != 0).into(),
        Opcode::Vote => (votes == present || votes == 0).into(),
        Opcode::Match => {
            (lanes_where(&|other| ty.integer(other.inputs[0]) == ty.integer(own.inputs[0]))
                & present)
                .into()
        }
        Opcode::Redux => {
            let others =
                (0..warp.len()).filter(|&other| other != lane && present >> other & 1 == 1);
            let mut inputs = others.filter_map(|other| warp[other]).map(|other| other.inputs[0]);
            inputs
                .try_fold(own.inputs[0], |total, input| combine(own.instruction, total, input, 0))?
        }
        _ => 0,
    };
    Ok(Some((value, false)))
}

/// The lane to read, unless it lies outside this lane's segment.
fn shuffle_source(own: &Arrival<'_>, lane: i32) -> Result<Option<usize>, Trap> {
    let (operand, control) = (own.inputs[1] as i32 & 31, own.inputs[2] as i32);
    let segment_mask = control >> 8 & 31;
    let (first, bound) = (lane & segment_mask, lane & segment_mask | control & 31 & !segment_mask);
    let mode = own
        .instruction
        .mods
        .first_of(&[Mod::Up, Mod::Down, Mod::Bfly, Mod::Idx])
        .ok_or_else(malformed)?;
    let source = match mode {
        Mod::Up => lane - operand,
        Mod::Down => lane + operand,
        Mod::Bfly => lane ^ operand,
        _ => first | operand & !segment_mask,
    };
    Ok((if mode == Mod::Up { source >= bound } else { source <= bound }).then_some(source as usize))
}

pub(super) fn deadlock(launch: &Launch, block: &Block, threads: &[Thread]) -> Trap {
    let stuck = threads.iter().find(|thread| thread.wait != Wait::Exited);
    let place = stuck.map(|thread| thread.describe(launch, block)).unwrap_or_default();
    let what = format!("threads wait for one another forever, at {place}");
    Trap::Mistake(ReportKind::Deadlock, CUresult::CUDA_ERROR_LAUNCH_TIMEOUT, what)
}

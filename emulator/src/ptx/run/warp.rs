//! Instructions at which the lanes of a warp meet: shuffles, votes, matches and reductions.

use super::Outcome;
use super::atomic::combine;
use super::check::Shadow;
use super::memory::Value;
use super::team::{Arrival, Team};
use super::thread::{Step, Wait, malformed};
use crate::ReportKind;
use crate::ptx::isa::{Mod, Opcode};
use crate::ptx::module::Instruction;

/// The lanes that do one instruction together.
struct Meeting<'a, 'b> {
    arrivals: &'b [Option<Arrival<'a>>],
    /// Those at the instruction, and those that its mask names.
    partners: u32,
    mask: u32,
    exited: u32,
}

fn lanes(mask: u32) -> impl Iterator<Item = usize> {
    (0..32).filter(move |lane| mask >> lane & 1 == 1)
}

fn lanes_where(arrivals: &[Option<Arrival<'_>>], holds: impl Fn(&Arrival<'_>) -> bool) -> u32 {
    arrivals
        .iter()
        .enumerate()
        .filter(|(_, arrival)| arrival.as_ref().is_some_and(&holds))
        .map(|(lane, _)| 1 << lane)
        .sum()
}

fn mask_of(arrival: &Arrival<'_>) -> u32 {
    match arrival.instruction.opcode {
        Opcode::Activemask => 0,
        opcode if opcode.is_for_matrices() => u32::MAX,
        _ => arrival.last().bits as u32,
    }
}

impl Team<'_, '_> {
    pub fn release_warp(&mut self, warp: usize) -> Outcome<bool> {
        let ranks = 32 * warp..self.threads.len().min(32 * warp + 32);
        let (mut arrivals, mut exited) = (Vec::with_capacity(32), 0);
        for rank in ranks.clone() {
            exited |= u32::from(self.threads[rank].wait == Wait::Exited) << (rank % 32);
            arrivals.push(
                (self.threads[rank].wait == Wait::Warp).then(|| self.arrival(rank)).transpose()?,
            );
        }
        let (mut left, mut released) = (lanes_where(&arrivals, |_| true), false);
        while let Some(&Some(first)) = arrivals.get(left.trailing_zeros() as usize) {
            let (instruction, mask) = (first.instruction, mask_of(&first));
            let partners = lanes_where(&arrivals, |other| {
                let is_alike = instruction.opcode != Opcode::Activemask
                    && other.instruction.name == instruction.name;
                (std::ptr::eq(other.instruction, instruction) || is_alike) && mask_of(other) == mask
            });
            left &= !partners;
            if lanes(mask & !partners & !exited).any(|lane| lane < ranks.len()) {
                continue;
            }
            if instruction.opcode != Opcode::Activemask {
                self.order_threads(warp, Some(&[partners]));
            }
            if instruction.opcode.is_for_matrices() {
                self.matrix_instruction(warp, partners)?;
                self.order_threads(warp, Some(&[partners]));
            } else {
                let meeting = Meeting { arrivals: &arrivals, partners, mask, exited };
                lanes(partners).try_for_each(|lane| {
                    self.as_thread(32 * warp + lane, |step| meeting.finish(step, lane))
                })?;
            }
            lanes(partners).for_each(|lane| self.threads[32 * warp + lane].wait = Wait::None);
            released = true;
        }
        Ok(released)
    }
}

impl Meeting<'_, '_> {
    fn finish(&self, step: &mut Step<'_, '_>, lane: usize) -> Outcome {
        let own = self.arrivals[lane].expect("a partner has arrived");
        let Instruction { opcode, mods, ty, ref operands, .. } = *own.instruction;
        let (mask, present) = (self.mask, self.partners & self.mask);
        if opcode != Opcode::Activemask && mask >> lane & 1 == 0 {
            step.report(ReportKind::Divergence, |_| {
                format!("lane {lane} is outside its own mask {mask:#x},")
            });
        } else if let Some(absent) =
            lanes(mask & self.exited).next().filter(|_| opcode == Opcode::Vote)
        {
            step.report(ReportKind::Divergence, |_| {
                format!("the mask {mask:#x} of a vote names lane {absent}, which has exited,")
            });
        }
        let inputs =
            || lanes(present).filter_map(|lane| self.arrivals[lane]).map(|other| other.inputs[0]);
        let those = |holds: &dyn Fn(u64) -> bool| {
            lanes_where(self.arrivals, |other| holds(other.inputs[0].bits)) & present
        };
        let equals = || those(&|bits| ty.integer(bits) == ty.integer(own.inputs[0].bits));
        let votes = || those(&|bits| bits & 1 == 1);
        let (bits, predicate) = match opcode {
            Opcode::Bar | Opcode::Barrier => return Ok(()),
            Opcode::Shfl => return self.shuffle(step, &own, lane),
            Opcode::Activemask => (self.partners.into(), false),
            Opcode::Elect => {
                (present.trailing_zeros().into(), present.trailing_zeros() as usize == lane)
            }
            Opcode::Vote if mods.has(Mod::Ballot) => (votes().into(), false),
            Opcode::Vote if mods.has(Mod::All) => ((votes() == present).into(), false),
            Opcode::Vote if mods.has(Mod::Any) => ((votes() != 0).into(), false),
            Opcode::Vote => ([0, present].contains(&votes()).into(), false),
            Opcode::Match if mods.has(Mod::All) && equals() != present => (0, false),
            Opcode::Match => (equals().into(), true),
            _ => {
                let mut others =
                    lanes(present & !(1 << lane)).filter_map(|lane| self.arrivals[lane]);
                (
                    others.try_fold(own.inputs[0].bits, |total, other| {
                        combine(own.instruction, total, other.inputs[0].bits, 0)
                    })?,
                    false,
                )
            }
        };
        let width = if opcode == Opcode::Vote { 1 } else { ty.bits };
        let shadows =
            inputs().take_while(|_| step.is_checked()).map(|input| input.shadow.field(0, width));
        let shadow = shadows.fold(Shadow::default(), Shadow::merged).computed();
        let mut results = operands[0].elements().iter().zip([bits, predicate.into()]);
        results.try_for_each(|(result, bits)| step.assign(result, Value { bits, shadow }))
    }

    fn shuffle(&self, step: &mut Step<'_, '_>, own: &Arrival<'_>, lane: usize) -> Outcome {
        step.check_defined(own.inputs[1].shadow.field(0, 5), "is a lane's number");
        let source = shuffle_source(own, lane as i32)?;
        let from = source.unwrap_or(lane);
        let value = match self
            .arrivals
            .get(from)
            .copied()
            .flatten()
            .filter(|_| self.partners >> from & 1 == 1)
        {
            Some(other) => other.inputs[0],
            // That is undefined, so it gives a value that shows. Correct code may get one and not use it.
            None => {
                let why = if self.mask >> from & 1 == 1 { "absent" } else { "outside the mask" };
                let shadow = step
                    .undefined_from(u64::MAX, |_| format!("a read of lane {from}, which is {why}"));
                Value {
                    bits: u64::from_ne_bytes([crate::UNINITIALIZED; 8]),
                    shadow: shadow.computed(),
                }
            }
        };
        let mut results = own.instruction.operands[0]
            .elements()
            .iter()
            .zip([value, u64::from(source.is_some()).into()]);
        results.try_for_each(|(result, value)| step.assign(result, value))
    }
}

/// The lane to read, unless it lies outside this lane's segment.
fn shuffle_source(own: &Arrival<'_>, lane: i32) -> Outcome<Option<usize>> {
    let (operand, control) = (own.inputs[1].bits as i32 & 31, own.inputs[2].bits as i32);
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

//! The checks that look for mistakes inside a kernel. None of them changes what the kernel does.

mod access;
mod naming;
mod order;
mod races;
mod shadow;

use std::collections::{HashMap, HashSet};

pub(super) use self::order::Order;
use self::order::{Clock, ThreadId};
use self::races::Words;
pub(super) use self::shadow::{Mark, Shadow, Target};
use super::memory::Scope;
use super::team::Team;
use super::thread::{Site, Step, Thread};
use crate::ReportKind;
use crate::ptx::module::Operand;

/// The checks' state for one launch.
pub(super) struct Checker {
    clock: Clock,
    global: Words,
    shared: Words,
    /// For the shared memory of each block in the group.
    marks: Vec<Vec<Mark>>,
    /// Describes each instruction's first read of undefined bits.
    origins: Vec<String>,
    origin_numbers: HashMap<Site, u16>,
    /// One mistake in a kernel is made by thousands of threads, so each has one report.
    reported: HashSet<Mistake>,
    pub findings: Vec<(ReportKind, String)>,
}

#[derive(PartialEq, Eq, Hash)]
enum Mistake {
    At(ReportKind, Site),
    Race([Site; 2]),
    UseOf(u16),
}

/// A barrier that threads arrive at without waiting.
#[derive(Clone, Copy)]
pub(super) enum Rendezvous {
    Barrier(u64),
    Cluster,
}

impl Checker {
    pub fn new(blocks: u64) -> Self {
        let (global, shared, marks, origins, origin_numbers, reported, findings) =
            Default::default();
        Self {
            clock: Clock::new(blocks),
            global,
            shared,
            marks,
            origins,
            origin_numbers,
            reported,
            findings,
        }
    }

    /// Call when `blocks` new blocks start, each with that much shared memory.
    pub fn start_group(&mut self, blocks: usize, shared_bytes: usize) {
        self.shared = Words::default();
        self.marks = vec![vec![Mark::UNWRITTEN; shared_bytes]; blocks];
    }
}

impl Step<'_, '_> {
    #[inline]
    pub fn is_checked(&self) -> bool {
        self.block.checker.is_some()
    }

    fn checker(&mut self) -> &mut Checker {
        self.block.checker.as_mut().expect("only a checked launch gets here")
    }

    fn id(&self) -> ThreadId {
        ThreadId::new(self.block.number, self.thread.rank)
    }

    fn report_once(
        &mut self,
        mistake: Mistake,
        kind: ReportKind,
        describe: impl FnOnce(&Self) -> String,
    ) {
        if self.block.checker.as_mut().is_some_and(|checker| checker.reported.insert(mistake)) {
            let message = describe(self);
            self.checker().findings.push((kind, message));
        }
    }

    /// Reports a mistake in the current instruction, if the launch is checked.
    pub fn report(&mut self, kind: ReportKind, describe: impl FnOnce(&Self) -> String) {
        let mistake = Mistake::At(kind, self.thread.site());
        self.report_once(mistake, kind, |step| {
            format!("{} at {}", describe(step), step.describe())
        });
    }

    /// Reports undefined bits that `serve` as something that must be defined.
    pub fn check_defined(&mut self, shadow: Shadow, serve: &str) {
        if shadow.is_undefined() {
            let origin = shadow.notes.origin;
            self.report_once(Mistake::UseOf(origin), ReportKind::Uninitialized, |step| {
                let origins = &step.block.checker.as_ref().expect("it has a shadow").origins;
                format!(
                    "an undefined value {serve}, at {}. It comes from {}",
                    step.describe(),
                    origins[usize::from(origin) - 1]
                )
            });
        }
    }

    /// As [`check_defined`](Self::check_defined), for the low `bits` of an operand.
    #[inline(always)]
    pub fn check_operand(&mut self, operand: &Operand, bits: u32, serve: &str) {
        if self.is_checked() {
            self.check_defined(self.shadow(operand).field(0, bits), serve);
        }
    }

    /// A shadow for `undefined` bits that this instruction has got from `source`.
    pub fn undefined_from(
        &mut self,
        undefined: u64,
        source: impl FnOnce(&Self) -> String,
    ) -> Shadow {
        let (site, mut shadow) = (self.thread.site(), Shadow::default());
        let Some(checker) = &self.block.checker else { return shadow };
        // The last number serves all later origins too.
        let known = checker.origin_numbers.get(&site).copied();
        let known = known.or((checker.origins.len() == usize::from(u16::MAX)).then_some(u16::MAX));
        shadow.notes.origin = known.unwrap_or_else(|| {
            let origin = format!("{}, by {}", source(self), self.describe());
            let checker = self.checker();
            checker.origins.push(origin);
            *checker.origin_numbers.entry(site).or_insert(checker.origins.len() as u16)
        });
        shadow.with_bits(undefined)
    }

    /// Lets the thread's later flags and atomics order its accesses so far, for the threads in `scope`.
    pub fn fence(&mut self, scope: Scope) {
        let id = self.id();
        let (Some(checker), order) = (&mut self.block.checker, &mut self.thread.order) else {
            return;
        };
        order.known.learn(&checker.clock.past_of_lanes(id, 1 << (id.rank() % 32)));
        order.for_block = order.known.clone();
        if scope == Scope::Device {
            order.for_device = order.known.clone();
        }
    }

    pub fn arrive_at(&mut self, barrier: Rendezvous) {
        self.fence(if let Rendezvous::Cluster = barrier { Scope::Device } else { Scope::Block });
        let (id, key) = (self.id(), self.key_of(barrier));
        if let Some(checker) = &mut self.block.checker {
            checker.shared.signals.entry(key).or_default().send(id, &self.thread.order);
        }
    }

    pub fn pass_through(&mut self, barrier: Rendezvous) {
        let (id, key) = (self.id(), self.key_of(barrier));
        if let Some(signal) =
            self.block.checker.as_ref().and_then(|checker| checker.shared.signals.get(&key))
        {
            signal.receive(id, &mut self.thread.order);
        }
    }

    /// No byte of shared memory has it.
    fn key_of(&self, barrier: Rendezvous) -> u64 {
        let (place, blocks) = (self.block.place, self.block.placement.cluster_blocks());
        let (place, number) = match barrier {
            Rendezvous::Barrier(number) => (place, 1 + number),
            Rendezvous::Cluster => (place / blocks * blocks, 0),
        };
        access::shared_key(place, u32::MAX as usize - number as usize)
    }
}

impl Team<'_, '_> {
    /// Orders all that the threads have done before all that they do next. They are these `lanes` of the warps from
    /// `first` on, or with no lanes the whole block.
    pub fn order_threads(&mut self, first: usize, lanes: Option<&[u32]>) {
        let Some(checker) = &mut self.block.checker else { return };
        let id = |warp: usize| ThreadId::new(self.block.number, 32 * warp as u32);
        let takes_part = |thread: &&mut Thread| {
            lanes.is_none_or(|lanes| {
                lanes[thread.rank as usize / 32 - first] >> (thread.rank % 32) & 1 == 1
            })
        };
        let end =
            lanes.map_or(usize::MAX, |lanes| 32 * (first + lanes.len())).min(self.threads.len());
        let (threads, mut all) = (&mut self.threads[32 * first..end], Order::default());
        threads.iter_mut().filter(takes_part).for_each(|thread| all.learn(&thread.order));
        match lanes {
            None => all.known.learn(&checker.clock.past_of_block(id(0))),
            Some(lanes) => {
                for (warp, &lanes) in (first..).zip(lanes).filter(|(_, lanes)| **lanes != 0) {
                    all.known.learn(&checker.clock.past_of_lanes(id(warp), lanes));
                }
            }
        }
        threads.iter_mut().filter(takes_part).for_each(|thread| thread.order = all.clone());
    }
}

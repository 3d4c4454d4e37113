//! Running a grid: one group of blocks after another, and a group's threads by turns.

mod asynchronous;
mod atomic;
mod builtin;
mod call;
mod check;
mod compare;
mod float;
mod group;
mod integer;
mod matrix;
mod memory;
mod narrow;
mod real;
mod shortcut;
mod team;
mod thread;
mod warp;

use std::sync::Arc;
use std::time::Duration;

use cudrive_sys::CUresult;
use cudrive_sys::checker::Extent;

use self::check::{Checker, Rendezvous};
pub(super) use self::float::float_bits;
use self::group::Block;
pub(crate) use self::group::{Placement, Share};
pub(super) use self::memory::PARAM_BANK_START;
pub(crate) use self::memory::{GlobalMemory, Touch, function_address};
use self::team::Team;
use self::thread::{Site, Thread, Wait};
use super::Module;
use super::module::{Instruction, RESERVED_SHARED};
use crate::ReportKind;

/// A thread gives way after this many instructions, in case it spins on another.
const TURN: usize = 512;

/// A kernel and all that it is launched with.
pub(crate) struct Launch {
    pub module: Arc<Module>,
    pub kernel: usize,
    /// Of each of the module's variables: a global address, or an offset into shared memory.
    pub addresses: Vec<u64>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub static_shared_bytes: usize,
    pub dynamic_shared_bytes: usize,
    pub params: Vec<u8>,
    /// The views among its arguments, if the launcher has told of them.
    pub extents: Arc<[Extent]>,
}

impl Launch {
    pub fn fixed_cluster(&self) -> Option<[u32; 3]> {
        self.module.functions[self.kernel].required_cluster
    }

    fn shared_bytes(&self) -> usize {
        self.static_shared_bytes + self.dynamic_shared_bytes
    }

    fn code(&self, function: usize) -> &[Instruction] {
        self.module.functions[function].body.as_deref().unwrap_or_default()
    }

    fn describe(&self, site: Site, rank: u32, block: [u32; 3]) -> String {
        let (instruction, thread) =
            (self.module.describe(site.instruction(self)), unflatten(rank.into(), self.block));
        format!("{instruction}, in thread {thread:?} of block {block:?}")
    }
}

/// Why a kernel stopped early.
#[derive(Debug)]
pub(crate) enum Trap {
    /// The kernel asked to, as by `trap`.
    Requested(CUresult),
    /// An `assert` failed, and this is what the driver prints.
    Assertion(String),
    /// It made a mistake, which a GPU would answer with this status at best.
    Mistake(ReportKind, CUresult, String),
    Unsupported(String),
}

/// With the trap in a box, the interpreter's results fit in registers.
pub(crate) type Outcome<T = ()> = Result<T, Box<Trap>>;

pub(crate) enum Progress {
    Done,
    /// It wants to go on after this long.
    Paused(Duration),
}

pub(crate) struct Grid {
    launch: Arc<Launch>,
    next_block: u64,
    block: Block,
    /// Those of each block in the group.
    threads: Vec<Vec<Thread>>,
}

/// The position of `flat` in a box of `size`.
fn unflatten(flat: u64, size: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = size.map(u64::from);
    [flat % x, flat / x % y, flat / x / y].map(|index| index as u32)
}

impl Grid {
    pub fn new(launch: Arc<Launch>, mut placement: Placement, is_checked: bool) -> Self {
        placement.cluster = placement.cluster.or(launch.fixed_cluster());
        let blocks = placement.blocks(launch.grid);
        let together =
            if placement.is_cooperative { blocks as usize } else { placement.cluster_blocks() };
        let block_threads = |_| {
            (0..launch.block.iter().product())
                .map(|rank| Thread::new(rank, &launch, is_checked))
                .collect()
        };
        let threads = (0..together).map(block_threads).collect();
        let block = Block {
            index: [0; 3],
            placement,
            number: 0,
            place: 0,
            shared: vec![Vec::new(); together],
            workspace: [0; 8],
            printed: Vec::new(),
            checker: is_checked.then(|| Box::new(Checker::new(blocks))),
        };
        Self { launch, next_block: 0, block, threads }
    }

    /// What the kernel has printed since the last call.
    pub fn take_printed(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.block.printed)
    }

    /// What the checks have found since the last call.
    pub fn take_findings(&mut self) -> Vec<(ReportKind, String)> {
        self.block
            .checker
            .as_mut()
            .map(|checker| std::mem::take(&mut checker.findings))
            .unwrap_or_default()
    }

    /// Runs about `budget` instructions.
    pub fn run(&mut self, memory: &mut dyn GlobalMemory, mut budget: usize) -> Outcome<Progress> {
        while budget > 0 {
            if self.threads.iter().all(|block| has_ended(block)) && !self.start_next_group() {
                return Ok(Progress::Done);
            }
            let (mut ran, mut nap) = (false, None);
            for place in 0..self.threads.len() {
                let mut team = self.team(place, memory);
                for rank in 0..team.threads.len() {
                    if team.threads[rank].wait == Wait::None {
                        let (count, slept) = team.step(rank).run(TURN)?;
                        budget = budget.saturating_sub(count);
                        ran |= slept.is_none();
                        nap = nap.max(slept);
                    }
                }
                if !has_ended(team.threads) {
                    ran |= team.release()?;
                }
            }
            ran |= self.release_clusters(memory);
            match nap {
                _ if ran => {}
                Some(nap) => return Ok(Progress::Paused(nap)),
                None => {
                    let place =
                        self.threads.iter().position(|block| !has_ended(block)).unwrap_or(0);
                    return Err(self.team(place, memory).deadlock().into());
                }
            }
        }
        Ok(Progress::Paused(Duration::ZERO))
    }

    /// Ends the waits at each cluster's barrier that all of its threads have reached. Tells whether any ended.
    fn release_clusters(&mut self, memory: &mut dyn GlobalMemory) -> bool {
        let (blocks, mut released) = (self.block.placement.cluster_blocks(), false);
        for first in (0..self.threads.len()).step_by(blocks) {
            let cluster = &self.threads[first..first + blocks];
            if cluster.iter().flatten().all(|thread| thread.wait != Wait::Cluster) {
                continue;
            }
            let complete = group::completed_arrivals(cluster);
            for place in first..first + blocks {
                let mut team = self.team(place, memory);
                for rank in 0..team.threads.len() {
                    let mut step = team.step(rank);
                    if step.thread.wait == Wait::Cluster && step.thread.cluster_arrivals <= complete
                    {
                        step.pass_through(Rendezvous::Cluster);
                        (step.thread.wait, released) = (Wait::None, true);
                    }
                }
            }
        }
        released
    }

    fn team<'a, 'm>(
        &'a mut self,
        place: usize,
        memory: &'a mut (dyn GlobalMemory + 'm),
    ) -> Team<'a, 'm> {
        self.switch_to(place);
        Team {
            launch: &self.launch,
            block: &mut self.block,
            threads: &mut self.threads[place],
            memory,
        }
    }

    /// Makes the block at `place` in the group the running one.
    fn switch_to(&mut self, place: usize) {
        let block = &mut self.block;
        (block.place, block.number) =
            (place, self.next_block - (self.threads.len() - place) as u64);
        block.index = block.placement.index_of(block.number, &self.launch);
    }

    fn start_next_group(&mut self) -> bool {
        let (grid, shared_bytes) = (
            self.launch.grid,
            self.launch.shared_bytes().next_multiple_of(16) + RESERVED_SHARED.len(),
        );
        if self.next_block == self.block.placement.blocks(grid) {
            return false;
        }
        self.next_block += self.threads.len() as u64;
        if let Some(checker) = &mut self.block.checker {
            checker.start_group(self.threads.len(), shared_bytes);
        }
        for place in 0..self.threads.len() {
            self.switch_to(place);
            self.block.shared[place].clear();
            self.block.shared[place].resize(shared_bytes, crate::UNINITIALIZED);
            if (0..3).all(|axis| self.block.index[axis] < grid[axis]) {
                self.threads[place].iter_mut().for_each(|thread| thread.start(&self.launch));
            }
        }
        true
    }
}

fn has_ended(block: &[Thread]) -> bool {
    block.iter().all(|thread| thread.wait == Wait::Exited)
}

//! Running a grid: one group of blocks after another, and a group's threads by turns.

mod compare;
mod float;
mod group;
mod integer;
mod memory;
mod real;
mod sync;
mod thread;

use std::sync::Arc;
use std::time::Duration;

use cudrive_sys::CUresult;

pub(super) use self::float::float_bits;
use self::group::Block;
pub(crate) use self::group::{Placement, Share};
pub(super) use self::memory::PARAM_BANK_START;
pub(crate) use self::memory::{GlobalMemory, Touch, function_address};
use self::thread::{Step, Thread, Wait};
use super::Module;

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
}

impl Launch {
    pub fn fixed_cluster(&self) -> Option<[u32; 3]> {
        self.module.functions[self.kernel].required_cluster
    }
}

/// Why a kernel stopped early.
#[derive(Debug)]
pub(crate) enum Trap {
    /// The kernel asked to, by `trap` or a failed `assert`.
    Requested(CUresult),
    /// It made a mistake, which a GPU would answer with this status at best.
    Mistake(crate::ReportKind, CUresult, String),
    Unsupported(String),
}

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
    pub fn new(launch: Arc<Launch>, mut placement: Placement) -> Self {
        placement.cluster = placement.cluster.or(launch.fixed_cluster());
        let together = match placement.is_cooperative {
            true => placement.blocks(launch.grid) as usize,
            false => placement.cluster_blocks(),
        };
        let block_threads =
            |_| (0..launch.block.iter().product()).map(|rank| Thread::new(rank, &launch)).collect();
        let (threads, parked) =
            ((0..together).map(block_threads).collect(), vec![Vec::new(); together]);
        let block = Block {
            index: [0; 3],
            shared: Vec::new(),
            placement,
            number: 0,
            place: 0,
            parked,
            workspace: [0; 8],
        };
        Self { launch, next_block: 0, block, threads }
    }

    /// Runs about `budget` instructions.
    pub fn run(
        &mut self,
        memory: &mut dyn GlobalMemory,
        mut budget: usize,
    ) -> Result<Progress, Trap> {
        while budget > 0 {
            if self.threads.iter().all(|block| has_ended(block)) && !self.start_next_group() {
                return Ok(Progress::Done);
            }
            let (mut ran, mut nap) = (false, None);
            for place in 0..self.threads.len() {
                self.switch_to(place);
                let threads = &mut self.threads[place];
                for thread in threads.iter_mut().filter(|thread| thread.wait == Wait::None) {
                    let mut step =
                        Step { launch: &self.launch, block: &mut self.block, thread, memory };
                    let (count, slept) = step.run(TURN)?;
                    budget = budget.saturating_sub(count);
                    ran |= slept.is_none();
                    nap = nap.max(slept);
                }
                ran |= sync::release(&self.launch, &mut self.block, threads, memory)?;
            }
            for cluster in self.threads.chunks_mut(self.block.placement.cluster_blocks()) {
                ran |= group::release_cluster(cluster);
            }
            match nap {
                _ if ran => {}
                Some(nap) => return Ok(Progress::Paused(nap)),
                None => {
                    let place =
                        self.threads.iter().position(|block| !has_ended(block)).unwrap_or(0);
                    self.switch_to(place);
                    return Err(sync::deadlock(&self.launch, &self.block, &self.threads[place]));
                }
            }
        }
        Ok(Progress::Paused(Duration::ZERO))
    }

    /// Makes the block at `place` in the group the running one.
    fn switch_to(&mut self, place: usize) {
        let block = &mut self.block;
        std::mem::swap(&mut block.shared, &mut block.parked[block.place]);
        std::mem::swap(&mut block.shared, &mut block.parked[place]);
        (block.place, block.number) =
            (place, self.next_block - (self.threads.len() - place) as u64);
        block.index = block.placement.index_of(block.number, &self.launch);
    }

    fn start_next_group(&mut self) -> bool {
        let Launch { grid, static_shared_bytes, dynamic_shared_bytes, .. } = *self.launch;
        if self.next_block == self.block.placement.blocks(grid) {
            return false;
        }
        self.next_block += self.threads.len() as u64;
        for place in 0..self.threads.len() {
            self.switch_to(place);
            self.block.shared.clear();
            self.block
                .shared
                .resize(static_shared_bytes + dynamic_shared_bytes, crate::UNINITIALIZED);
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

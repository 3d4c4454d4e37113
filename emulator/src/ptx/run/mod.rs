//! Running a grid: one block after another, and a block's threads by turns.

mod compare;
mod float;
mod integer;
mod memory;
mod real;
mod sync;
mod thread;

use std::sync::Arc;
use std::time::Duration;

use cudrive_sys::CUresult;

pub(super) use self::float::float_bits;
pub(super) use self::memory::PARAM_BANK_START;
pub(crate) use self::memory::{GlobalMemory, Touch, function_address};
use self::thread::{Step, Thread, Wait};
use super::Module;
use super::module::ClusterRegister;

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
    threads: Vec<Thread>,
}

/// What the threads of a block share.
#[derive(Default)]
struct Block {
    index: [u32; 3],
    /// The size of its cluster, if the launch or the kernel gives one.
    cluster: Option<[u32; 3]>,
    shared: Vec<u8>,
}

impl Block {
    fn cluster_register(&self, register: ClusterRegister, grid: [u32; 3]) -> u32 {
        let size = self.cluster.unwrap_or([1; 3]);
        let within = |axis: usize| self.index[axis] % size[axis];
        match register {
            ClusterRegister::Block(axis) => within(axis),
            ClusterRegister::Size(axis) => size[axis],
            ClusterRegister::Index(axis) => self.index[axis] / size[axis],
            ClusterRegister::Count(axis) => grid[axis] / size[axis],
            ClusterRegister::Rank => within(0) + size[0] * (within(1) + size[1] * within(2)),
            ClusterRegister::Blocks => size.iter().product(),
            ClusterRegister::IsExplicit => self.cluster.is_some().into(),
        }
    }
}

/// The position of `flat` in a box of `size`.
fn unflatten(flat: u64, size: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = size.map(u64::from);
    [flat % x, flat / x % y, flat / x / y].map(|index| index as u32)
}

impl Grid {
    pub fn new(launch: Arc<Launch>, cluster: Option<[u32; 3]>) -> Self {
        let cluster = cluster.or(launch.module.functions[launch.kernel].required_cluster);
        let threads =
            (0..launch.block.iter().product()).map(|rank| Thread::new(rank, &launch)).collect();
        Self { launch, next_block: 0, block: Block { cluster, ..Block::default() }, threads }
    }

    /// Runs about `budget` instructions.
    pub fn run(
        &mut self,
        memory: &mut dyn GlobalMemory,
        mut budget: usize,
    ) -> Result<Progress, Trap> {
        while budget > 0 {
            if self.threads.iter().all(|thread| thread.wait == Wait::Exited)
                && !self.start_next_block()
            {
                return Ok(Progress::Done);
            }
            let (mut ran, mut nap) = (false, None);
            for thread in self.threads.iter_mut().filter(|thread| thread.wait == Wait::None) {
                let mut step =
                    Step { launch: &self.launch, block: &mut self.block, thread, memory };
                let (count, slept) = step.run(TURN)?;
                budget = budget.saturating_sub(count);
                ran |= slept.is_none();
                nap = nap.max(slept);
            }
            let released = sync::release(&self.launch, &mut self.block, &mut self.threads, memory)?;
            match nap {
                _ if ran || released => {}
                Some(nap) => return Ok(Progress::Paused(nap)),
                None => return Err(sync::deadlock(&self.launch, &self.block, &self.threads)),
            }
        }
        Ok(Progress::Paused(Duration::ZERO))
    }

    fn start_next_block(&mut self) -> bool {
        let Launch { grid, static_shared_bytes, dynamic_shared_bytes, .. } = *self.launch;
        if self.next_block == grid.into_iter().map(u64::from).product::<u64>() {
            return false;
        }
        self.block.index = unflatten(self.next_block, grid);
        self.next_block += 1;
        self.block.shared.clear();
        self.block.shared.resize(static_shared_bytes + dynamic_shared_bytes, crate::UNINITIALIZED);
        self.threads.iter_mut().for_each(|thread| thread.start(&self.launch));
        true
    }
}

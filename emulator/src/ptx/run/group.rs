//! Blocks that run together: those of a cluster, or all those of a cooperative launch.

use super::check::Checker;
use super::thread::{Thread, Wait};
use super::{Launch, unflatten};
use crate::ptx::module::{ClusterRegister, RESERVED_SHARED};

/// Above this many bits, an address in shared memory names a block of the cluster by its rank plus one.
const RANK_SHIFT: u32 = 24;

/// How a launch's blocks are placed on the device.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    /// The size of a cluster, if the launch or the kernel gives one.
    pub cluster: Option<[u32; 3]>,
    pub is_cooperative: bool,
    pub multiprocessors: Share,
}

/// Consecutive multiprocessors.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    pub first: u32,
    pub count: u32,
}

/// What the threads of the running block share, with one another and with the rest of their group.
pub(super) struct Block {
    pub index: [u32; 3],
    pub placement: Placement,
    /// Its place in the order in which blocks start, and in its group.
    pub number: u64,
    pub place: usize,
    /// The shared memory of each block in the group, with the reserved part last.
    pub shared: Vec<Vec<u8>>,
    /// The driver gives a cooperative launch these bytes for its barrier.
    pub workspace: [u8; 8],
    /// What the launch has printed, until the host takes it.
    pub printed: Vec<u8>,
    pub checker: Option<Box<Checker>>,
}

impl Placement {
    fn cluster_size(&self) -> [u32; 3] {
        self.cluster.unwrap_or([1; 3])
    }

    pub(super) fn cluster_blocks(&self) -> usize {
        self.cluster_size().iter().product::<u32>() as usize
    }

    /// Rounded up, since an update of a graph can leave a cluster that does not divide its grid.
    fn clusters(&self, grid: [u32; 3]) -> [u32; 3] {
        std::array::from_fn(|axis| grid[axis].div_ceil(self.cluster_size()[axis]))
    }

    pub(super) fn blocks(&self, grid: [u32; 3]) -> u64 {
        self.clusters(grid)
            .into_iter()
            .map(u64::from)
            .fold(self.cluster_blocks() as u64, u64::saturating_mul)
    }

    /// Blocks are numbered cluster by cluster.
    pub(super) fn index_of(&self, number: u64, launch: &Launch) -> [u32; 3] {
        let (size, blocks) = (self.cluster_size(), self.cluster_blocks() as u64);
        let (cluster, within) = (
            unflatten(number / blocks, self.clusters(launch.grid)),
            unflatten(number % blocks, size),
        );
        std::array::from_fn(|axis| cluster[axis] * size[axis] + within[axis])
    }
}

impl Block {
    fn rank(&self) -> usize {
        self.place % self.placement.cluster_blocks()
    }

    pub fn multiprocessor(&self) -> u32 {
        let Share { first, count } = self.placement.multiprocessors;
        first + (self.number % u64::from(count)) as u32
    }

    pub fn cluster_register(&self, register: ClusterRegister, grid: [u32; 3]) -> u32 {
        let size = self.placement.cluster_size();
        match register {
            ClusterRegister::Block(axis) => self.index[axis] % size[axis],
            ClusterRegister::Size(axis) => size[axis],
            ClusterRegister::Index(axis) => self.index[axis] / size[axis],
            ClusterRegister::Count(axis) => self.placement.clusters(grid)[axis],
            ClusterRegister::Rank => self.rank() as u32,
            ClusterRegister::Blocks => self.placement.cluster_blocks() as u32,
            ClusterRegister::IsExplicit => self.placement.cluster.is_some().into(),
        }
    }

    /// The place of the block whose shared memory `address` lies in, its index there, and where that part ends.
    #[inline]
    pub fn shared_at(&self, address: u32, launch: &Launch) -> (usize, usize, usize) {
        let (place, offset) = match ((address >> RANK_SHIFT) as usize).checked_sub(1) {
            Some(rank)
                if self.placement.cluster.is_some() && rank < self.placement.cluster_blocks() =>
            {
                (self.place - self.rank() + rank, address % (1 << RANK_SHIFT))
            }
            _ => (self.place, address),
        };
        let bytes = launch.shared_bytes();
        if RESERVED_SHARED.contains(&offset) {
            let end = self.shared[place].len();
            (place, end - (RESERVED_SHARED.end - offset) as usize, end)
        } else {
            (place, offset as usize, bytes)
        }
    }

    /// What `mapa` gives: the address of the same bytes in the block with this rank.
    pub fn map_to_rank(&self, address: u64, rank: u64) -> u64 {
        let tag = if rank as u32 as usize == self.rank() {
            0
        } else {
            u64::from(rank as u32).min(0xfe) + 1
        };
        address & !(0xff << RANK_SHIFT) | tag << RANK_SHIFT
    }
}

/// How often all threads of the cluster with these blocks have arrived at its barrier.
pub(super) fn completed_arrivals(blocks: &[Vec<Thread>]) -> u64 {
    let alive = blocks.iter().flatten().filter(|thread| thread.wait != Wait::Exited);
    alive.map(|thread| thread.cluster_arrivals).min().unwrap_or(0)
}

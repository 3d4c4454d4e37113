//! Blocks that run together: those of a cluster, or all those of a cooperative launch.

use super::thread::{Thread, Wait};
use super::{Launch, unflatten};
use crate::ptx::module::ClusterRegister;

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
    pub shared: Vec<u8>,
    pub placement: Placement,
    /// Its place in the order in which blocks start, and in its group.
    pub number: u64,
    pub place: usize,
    /// The shared memory of each block in the group. The running block's is taken out.
    pub parked: Vec<Vec<u8>>,
    /// The driver gives a cooperative launch these bytes for its barrier.
    pub workspace: [u8; 8],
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

    /// The shared memory that `address` lies in, and the offset in it.
    pub fn shared_at(&mut self, address: u32) -> (&mut [u8], usize) {
        let (own, offset) = (self.rank(), (address & ((1 << RANK_SHIFT) - 1)) as usize);
        match ((address >> RANK_SHIFT) as usize).checked_sub(1) {
            Some(rank) if rank == own && self.placement.cluster.is_some() => {
                (&mut self.shared, offset)
            }
            Some(rank) if rank != own && rank < self.placement.cluster_blocks() => {
                (&mut self.parked[self.place - own + rank], offset)
            }
            _ => (&mut self.shared, address as usize),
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

/// Ends the waits at the barrier of the cluster with these blocks. Tells whether any ended.
pub(super) fn release_cluster(blocks: &mut [Vec<Thread>]) -> bool {
    let alive = blocks.iter().flatten().filter(|thread| thread.wait != Wait::Exited);
    let complete = alive.map(|thread| thread.cluster_arrivals).min().unwrap_or(0);
    let waiting = blocks.iter_mut().flatten().filter(|thread| thread.wait == Wait::Cluster);
    waiting
        .filter(|thread| thread.cluster_arrivals <= complete)
        .map(|thread| thread.wait = Wait::None)
        .count()
        > 0
}

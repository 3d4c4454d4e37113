//! Free blocks of memory, by their exact size.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::WordMap;

/// The driver rounds every block up, so a limit in bytes alone would not bound tiny blocks.
const MOST_BLOCKS: usize = 8192;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Block {
    /// Its place among its stream's blocks, by when they came from the driver.
    pub serial: u64,
    pub address: u64,
}

/// Of one size, the block with the lowest serial is taken first. So what a request gets depends only on which blocks
/// are free, and a sequence of requests that is repeated gets the same addresses.
#[derive(Default)]
pub(crate) struct Bins {
    by_size: WordMap<Bin>,
    blocks: usize,
    serials: u64,
    /// The stream's epoch when a block was last put here. All earlier uses of the blocks come before its end.
    pub epoch: u64,
}

#[derive(Default)]
struct Bin {
    free: BinaryHeap<Reverse<Block>>,
    /// A block was taken since the last sweep.
    is_in_use: bool,
}

impl Bins {
    #[inline]
    pub fn next_serial(&mut self) -> u64 {
        self.serials += 1;
        self.serials
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.blocks < MOST_BLOCKS
    }

    #[inline]
    pub fn put(&mut self, bytes: usize, block: Block, epoch: u64) {
        if self.by_size.len() > 2 * MOST_BLOCKS {
            self.forget_empty();
        }
        self.by_size.entry(bytes).or_default().free.push(Reverse(block));
        (self.blocks, self.epoch) = (self.blocks + 1, epoch);
    }

    #[inline]
    pub fn take(&mut self, bytes: usize) -> Option<Block> {
        let bin = self.by_size.get_mut(&bytes)?;
        let Reverse(block) = bin.free.pop()?;
        (bin.is_in_use, self.blocks) = (true, self.blocks - 1);
        Some(block)
    }

    /// Takes out all blocks, or only those of the sizes that nobody has taken since the last call. Gives each one's
    /// address and size.
    pub fn sweep(&mut self, takes_all: bool) -> Vec<(u64, usize)> {
        let mut taken = Vec::new();
        for (&bytes, bin) in &mut self.by_size {
            if !std::mem::take(&mut bin.is_in_use) || takes_all {
                taken.extend(bin.free.drain().map(|Reverse(block)| (block.address, bytes)));
            }
        }
        self.blocks -= taken.len();
        self.forget_empty();
        taken
    }

    #[cold]
    fn forget_empty(&mut self) {
        self.by_size.retain(|_, bin| !bin.free.is_empty());
    }
}

/// Dropped blocks that can't be freed yet, and can be reused meanwhile.
#[derive(Default)]
pub(crate) struct HeldBlocks {
    pub bins: Bins,
    pub bytes: usize,
    /// What the driver has had to allocate while blocks were held.
    pub excess_bytes: usize,
}

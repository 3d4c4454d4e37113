//! Free blocks of memory, by their exact size.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::WordMap;

/// The driver rounds every block up, so a limit in bytes alone would not bound tiny blocks.
const MOST_BLOCKS: usize = 8192;
/// A size is out of use once this many blocks of other sizes have been taken.
const TAKES_UNTIL_STALE: u64 = 4096;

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
    /// The blocks that have been taken so far, and at the last sweep.
    takes: u64,
    swept_at: u64,
    /// The stream's epoch when a block was last put here. All earlier uses of the blocks come before its end.
    pub epoch: u64,
}

#[derive(Default)]
struct Bin {
    free: BinaryHeap<Reverse<Block>>,
    /// The count of takes when a block of this size was last taken.
    taken_at: u64,
}

impl Bins {
    #[inline]
    pub fn next_serial(&mut self) -> u64 {
        self.serials += 1;
        self.serials
    }

    #[inline]
    pub fn sizes(&self) -> usize {
        self.by_size.len()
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
        self.takes += 1;
        (bin.taken_at, self.blocks) = (self.takes, self.blocks - 1);
        Some(block)
    }

    /// Whether sizes may have gone stale since the last sweep.
    pub fn is_due_for_a_sweep(&self) -> bool {
        self.takes - self.swept_at > TAKES_UNTIL_STALE
    }

    /// Takes out all blocks, or only those of the sizes that are stale or that nobody has taken since the last call.
    /// Gives each one's address and size.
    pub fn sweep(&mut self, takes_all: bool) -> Vec<(u64, usize)> {
        let mut taken = Vec::new();
        let too_old = std::mem::replace(&mut self.swept_at, self.takes)
            .max(self.takes.saturating_sub(TAKES_UNTIL_STALE));
        for (&bytes, bin) in &mut self.by_size {
            if bin.taken_at <= too_old || takes_all {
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

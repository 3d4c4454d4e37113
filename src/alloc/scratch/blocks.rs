//! The whole regions that a capture may hand out again.

use std::sync::Arc;

use crate::alloc::Region;

/// The driver rounds every block up to this, so a smaller one saves nothing.
const LEAST_BYTES: usize = 512;

/// Sorted by size.
#[derive(Default)]
pub(super) struct FreeBlocks(Vec<Arc<Region>>);

impl FreeBlocks {
    pub fn put(&mut self, block: Arc<Region>) {
        self.0.insert(self.first_of_at_least(block.bytes()), block);
    }

    pub fn has(&self, bytes: usize) -> bool {
        self.find(bytes).is_some()
    }

    pub fn take(&mut self, bytes: usize) -> Option<Arc<Region>> {
        self.find(bytes).map(|index| self.0.remove(index))
    }

    /// The size of a new block for `bytes`. Requests that keep outgrowing their blocks get room to grow, so that
    /// they leave a few blocks behind and not one each.
    pub fn size_for(&self, bytes: usize) -> usize {
        let outgrown =
            self.0[..self.first_of_at_least(bytes)].last().map_or(0, |block| block.bytes());
        if bytes - outgrown < outgrown / 4 { outgrown + outgrown / 2 } else { bytes }
    }

    /// The smallest block that is large enough, unless a buffer that stays would waste most of it.
    fn find(&self, bytes: usize) -> Option<usize> {
        let index = self.first_of_at_least(bytes);
        (self.0.get(index)?.bytes() / 4 <= bytes.max(LEAST_BYTES)).then_some(index)
    }

    fn first_of_at_least(&self, bytes: usize) -> usize {
        self.0.partition_point(|block| block.bytes() < bytes)
    }
}

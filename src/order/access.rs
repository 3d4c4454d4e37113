//! The bytes that an operation touches.

use std::sync::Arc;

use super::{Claim, Extent};
use crate::Result;
use crate::error::error;
use crate::memory::Region;

/// Bytes of an allocation that an operation reads or writes.
#[derive(Clone, Copy)]
pub(crate) struct Access<'a> {
    pub allocation: &'a Arc<Region>,
    pub extent: Extent,
}

impl<'a> Access<'a> {
    pub fn whole(allocation: &'a Arc<Region>, writes: bool) -> Self {
        Self { allocation, extent: allocation.tracker.whole(writes).extent }
    }

    #[inline]
    pub fn address(self) -> u64 {
        self.allocation.address() + self.extent.start as u64
    }

    #[inline]
    pub fn bytes(self) -> usize {
        self.extent.end - self.extent.start
    }

    #[inline]
    pub fn has_bytes(&self) -> bool {
        self.bytes() > 0
    }

    #[inline]
    pub fn check_allowed(self) -> Result<()> {
        if self.extent.writes && self.allocation.is_read_only {
            return Err(error!(ReadOnly, "the buffer is read-only: duplicate it to change it"));
        }
        Ok(())
    }

    /// Tells its allocation from every other live one.
    pub fn key(self) -> usize {
        Arc::as_ptr(self.allocation).addr()
    }

    #[inline]
    pub fn claim(self) -> Claim<'a> {
        Claim { tracker: &self.allocation.tracker, extent: self.extent }
    }
}

//! Ranges of regions: owned by a slice or a graph, or borrowed by an operation.

use std::sync::Arc;

use super::Region;
use super::scratch::{Scratch, ScratchLease};
use crate::base::{AccessKind, ByteRange, Result, bail, error, not_owned};
use crate::sync::Use;

/// A range of a region, which it keeps alive.
#[derive(Clone)]
pub(crate) struct Buffer {
    region: Arc<Region>,
    range: ByteRange,
    /// Offers the region for reuse once every clone that has the lease is gone.
    lease: Option<Arc<ScratchLease>>,
}

/// Bytes of a buffer that an operation reads or writes.
#[derive(Clone, Copy)]
pub(crate) struct Access<'a> {
    pub buffer: &'a Buffer,
    /// Counted from the start of the region.
    pub range: ByteRange,
    pub kind: AccessKind,
}

impl From<Region> for Buffer {
    fn from(region: Region) -> Self {
        Self::whole(Arc::new(region))
    }
}

impl Buffer {
    #[inline]
    pub fn whole(region: Arc<Region>) -> Self {
        Self { range: ByteRange::new(0, region.bytes()), region, lease: None }
    }

    /// The first `bytes` of a region, which goes to `scratch` once the program is done with it.
    pub fn leased(region: Arc<Region>, bytes: usize, scratch: &Arc<Scratch>) -> Self {
        let lease = Some(Arc::new(ScratchLease::new(&region, scratch)));
        Self::from_parts(region, bytes, lease)
    }

    #[inline]
    pub fn from_parts(region: Arc<Region>, bytes: usize, lease: Option<Arc<ScratchLease>>) -> Self {
        Self { region, range: ByteRange::new(0, bytes), lease }
    }

    #[inline]
    pub fn into_parts(self) -> (Arc<Region>, Option<Arc<ScratchLease>>) {
        (self.region, self.lease)
    }

    #[inline]
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Tells its region from every other live one.
    pub fn region_key(&self) -> usize {
        Arc::as_ptr(&self.region).addr()
    }

    #[inline]
    pub fn range(&self) -> ByteRange {
        self.range
    }

    #[inline]
    pub fn access(&self, kind: AccessKind) -> Access<'_> {
        Access { buffer: self, range: self.range, kind }
    }

    /// Lets the region be reused though this clone lives, if its lease is from `scratch`.
    pub fn end_lease_from(&mut self, scratch: &Arc<Scratch>) {
        self.lease.take_if(|lease| lease.is_from(scratch));
    }

    /// The region, unless a graph or an export shares it.
    pub fn into_region(self) -> Result<Region, Arc<Region>> {
        drop(self.lease);
        Arc::try_unwrap(self.region)
    }

    /// After this succeeds, so does [`into_region`](Self::into_region).
    pub fn check_can_be_given_away(&mut self) -> Result<()> {
        if !self.region.can_be_given_away() {
            return Err(not_owned("memory"));
        }
        self.lease.take_if(|lease| lease.has_expired());
        Arc::get_mut(&mut self.region).map(drop).ok_or_else(|| {
            error!(
                Busy,
                "a graph or an export still shares the memory: drop it, and wait for its launches"
            )
        })
    }
}

impl<'a> Access<'a> {
    #[inline]
    pub fn region(self) -> &'a Region {
        &self.buffer.region
    }

    #[inline]
    pub fn address(self) -> u64 {
        self.region().address() + self.range.start as u64
    }

    #[inline]
    pub fn bytes(self) -> usize {
        self.range.len()
    }

    #[inline]
    pub fn has_bytes(&self) -> bool {
        self.bytes() > 0
    }

    #[inline]
    pub fn check_allowed(self) -> Result<()> {
        if self.kind == AccessKind::Write && self.region().is_read_only {
            bail!(ReadOnly, "the buffer is read-only: duplicate it to change it");
        }
        Ok(())
    }

    pub fn region_key(self) -> usize {
        self.buffer.region_key()
    }

    #[inline]
    pub fn as_use(self) -> Use<'a> {
        Use { tracker: &self.region().hazards, range: self.range, kind: self.kind }
    }

    /// A buffer of just these bytes.
    pub fn to_buffer(self) -> Buffer {
        Buffer { range: self.range, ..self.buffer.clone() }
    }
}

//! Ranges of regions: owned by a slice or a graph, or borrowed by an operation.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Region;
use super::scratch::{Scratch, ScratchLease};
use crate::base::{AccessKind, ByteRange, Error, Result, bail, error, not_owned};
use crate::sync::Use;

/// A range of a region, which it keeps alive.
#[derive(Clone)]
pub(crate) struct Buffer {
    region: Arc<Region>,
    range: ByteRange,
    /// Offers the bytes for reuse once every clone that has the lease is gone.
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
        let bytes = region.bytes();
        Self::front(region, bytes)
    }

    /// The first `bytes` of `region`.
    #[inline]
    pub fn front(region: Arc<Region>, bytes: usize) -> Self {
        Self { range: ByteRange::new(0, bytes), region, lease: None }
    }

    pub(super) fn leased(region: Arc<Region>, range: ByteRange, lease: ScratchLease) -> Self {
        Self { region, range, lease: Some(Arc::new(lease)) }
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

    /// Tells a buffer of scratch from the others that have had its memory. Any other buffer gives zero.
    pub fn tenant(&self) -> u64 {
        self.lease.as_ref().map_or(0, |lease| lease.id)
    }

    /// Lets the bytes be reused though this clone lives, if its lease is from `scratch`.
    pub fn end_lease_from(&mut self, scratch: &Arc<Scratch>) {
        self.lease.take_if(|lease| lease.is_from(scratch));
    }

    /// The region, unless a graph or an export shares it.
    pub fn into_region(self) -> Result<Region, Arc<Region>> {
        drop(self.lease);
        Arc::try_unwrap(self.region)
    }

    /// Whether it is part of a capture's arena, and so no allocation of the driver's.
    pub fn is_in_arena(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.is_arena_in_use().is_some())
    }

    /// After this succeeds, nothing else shares the bytes. Unless they are in an arena,
    /// [`into_region`](Self::into_region) then succeeds too.
    pub fn check_can_be_given_away(&mut self) -> Result<()> {
        if let Some(lease) = &mut self.lease
            && let Some(is_in_use) = lease.is_arena_in_use()
        {
            return (!is_in_use && Arc::get_mut(lease).is_some())
                .then_some(())
                .ok_or_else(still_shared);
        } else if !self.region.can_be_given_away() {
            return Err(not_owned("memory"));
        }
        self.lease.take_if(|lease| lease.has_expired());
        Arc::get_mut(&mut self.region).map(drop).ok_or_else(still_shared)
    }

    /// Blocks until the uses of its bytes so far have finished, and then frees them unless they are shared.
    pub fn wait_and_free(self) -> Result<()> {
        let range =
            if self.is_in_arena() { self.range } else { ByteRange::new(0, self.region.bytes()) };
        self.region.wait_for_uses(range)?;
        self.into_region().map_or(Ok(()), Region::free_now)
    }
}

fn still_shared() -> Error {
    error!(Busy, "a graph or an export still shares the memory: drop it, and wait for its launches")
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

    /// Whether other code may have enqueued conflicting work on the region without telling.
    #[inline]
    pub fn conflicts_with_an_export(self) -> bool {
        let is_exported = |&kind| self.region().exports(kind).load(Ordering::Relaxed) > 0;
        self.kind.conflicting().iter().any(is_exported)
    }

    /// Only a token, a region that has one, and other code's memory can be unmapped.
    pub fn check_mapped(self) -> Result<()> {
        let region = self.region();
        if region.presence.is_some() || region.address() == 0 || !region.can_be_given_away() {
            region.hazards.check_mapped()
        } else {
            Ok(())
        }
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

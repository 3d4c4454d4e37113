//! Large copies: several threads, each moving pieces through two chunks in turn.

use std::mem::MaybeUninit;
use std::sync::Arc;

use super::host::copy;
use crate::alloc::{CHUNK_BYTES, Chunk, host_ptr};
use crate::base::Result;
use crate::driver::{Current, Raw, RawContext, call};
use crate::sync::StreamClock;
use crate::sys::CUevent_st;

/// The smallest piece that is worth a call of its own, so that the device moves it while the host
/// copies the next.
pub(super) const STEP_BYTES: usize = 512 << 10;

/// From these sizes on, stores that go around the cache are faster. The device reads staging from
/// memory, and a download is likely to be read next.
const UNCACHED_UPLOAD_BYTES: usize = 32 << 10;
pub(super) const UNCACHED_DOWNLOAD_BYTES: usize = 2 << 20;

/// Part of the user's slice or file, at most a chunk long.
pub(crate) trait Piece: Send {
    /// One thread more is worth starting for this many bytes. A download's threads also wait for the device.
    const BYTES_PER_THREAD: usize = if Self::IS_DOWNLOAD { 4 << 20 } else { 1 << 20 };

    /// The size of a copy's pieces. Small ones get the device started sooner, and large ones keep it busier.
    fn bytes_for(total: usize) -> usize {
        let count = if Self::IS_DOWNLOAD { 4 } else { 16 };
        (total / count).next_power_of_two().clamp(STEP_BYTES, CHUNK_BYTES)
    }

    fn bytes(&self) -> usize;

    /// Does the host's part that comes before the device's, and returns the copy's `(to, from)`.
    ///
    /// # Safety
    /// `staged` has room for the piece, and nothing else is using it.
    unsafe fn stage_in(&self, staged: u64, device: u64) -> Result<(u64, u64)>;

    /// Whether the host has a part after the device's.
    const IS_DOWNLOAD: bool;

    /// The whole copy `is_large` if it would not fit in the cache.
    ///
    /// # Safety
    /// As for `stage_in`, and the device's part has finished.
    unsafe fn stage_out(self, staged: u64, is_large: bool);
}

impl Piece for &[u8] {
    const IS_DOWNLOAD: bool = false;

    fn bytes(&self) -> usize {
        self.len()
    }

    unsafe fn stage_in(&self, staged: u64, device: u64) -> Result<(u64, u64)> {
        let is_large = self.len() >= UNCACHED_UPLOAD_BYTES;
        // SAFETY: as the caller promises.
        unsafe { copy(self.as_ptr(), host_ptr(staged), self.len(), is_large) };
        Ok((device, staged))
    }

    unsafe fn stage_out(self, _: u64, _: bool) {}
}

impl Piece for &mut [MaybeUninit<u8>] {
    const IS_DOWNLOAD: bool = true;

    fn bytes(&self) -> usize {
        self.len()
    }

    unsafe fn stage_in(&self, staged: u64, device: u64) -> Result<(u64, u64)> {
        Ok((staged, device))
    }

    unsafe fn stage_out(self, staged: u64, is_large: bool) {
        // SAFETY: as the caller promises.
        unsafe { copy(host_ptr(staged), self.as_mut_ptr().cast(), self.len(), is_large) };
    }
}

/// The free end of a leased chunk, and the piece that is passing through it.
pub(crate) struct Slot<P> {
    staged: u64,
    event: Raw<CUevent_st>,
    piece: Option<P>,
    is_large: bool,
}

/// One thread's share. `next` gives a piece and its device address.
///
/// # Safety
/// The pieces' device ranges are under a range lock on the stream, and the slots' chunks are kept until its work ends.
pub(crate) unsafe fn move_pieces<P: Piece>(
    clock: &StreamClock,
    slots: &mut [Slot<P>],
    mut next: impl FnMut() -> Option<(u64, P)>,
) -> Result<()> {
    let (cu, stream) = (clock.context.enter()?, clock.raw());
    for index in (0..slots.len()).cycle() {
        let Some((device, piece)) = next() else { break };
        let slot = &mut slots[index];
        slot.finish(&cu)?;
        // SAFETY: the slot is this thread's and idle. The caller vouches for the rest.
        unsafe {
            let (to, from) = piece.stage_in(slot.staged, device)?;
            call!(cu, cuMemcpyAsync(to, from, piece.bytes(), stream))?;
            call!(cu, cuEventRecord(slot.event.0, stream))?;
        }
        slot.piece = Some(piece);
    }
    slots.iter_mut().filter(|_| P::IS_DOWNLOAD).try_for_each(|slot| slot.finish(&cu))
}

impl<P: Piece> Slot<P> {
    pub fn new(chunk: &mut Chunk, context: &Arc<RawContext>, whole_bytes: usize) -> Result<Self> {
        let is_large = whole_bytes >= UNCACHED_DOWNLOAD_BYTES;
        let event = Raw(chunk.event(context)?);
        Ok(Self { staged: chunk.address(), event, piece: None, is_large })
    }

    fn finish(&mut self, cu: &Current) -> Result<()> {
        let Some(piece) = self.piece.take() else { return Ok(()) };
        // SAFETY: the lease keeps the event live, and it follows this piece's copy.
        unsafe {
            call!(cu, cuEventSynchronize(self.event.0))?;
            piece.stage_out(self.staged, self.is_large);
        }
        Ok(())
    }
}

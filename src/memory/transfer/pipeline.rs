//! Large copies: several threads, each moving pieces through two chunks in turn.

use std::mem::MaybeUninit;
use std::sync::Mutex;
use std::thread;

use super::host::copy;
use crate::context::Current;
use crate::driver::{Raw, call, lock};
use crate::memory::block::host_ptr;
use crate::memory::staging::{CHUNK_BYTES, Lease};
use crate::order::{Access, StreamClock, Work};
use crate::sys::CUevent_st;
use crate::{Result, Stream};

/// One thread more is worth starting for this many bytes.
const BYTES_PER_THREAD: usize = 4 << 20;
/// The smallest piece that is worth a call of its own, so that the device moves it while the host
/// copies the next.
pub(super) const STEP_BYTES: usize = 512 << 10;

/// From these sizes on, stores that go around the cache are faster. The device reads staging from
/// memory, and a download is likely to be read next.
const UNCACHED_UPLOAD_BYTES: usize = 32 << 10;
pub(super) const UNCACHED_DOWNLOAD_BYTES: usize = 2 << 20;

/// Small pieces get the device started sooner, and large ones keep it busier.
pub(super) fn piece_bytes(total: usize) -> usize {
    (total / 4).next_power_of_two().clamp(STEP_BYTES, CHUNK_BYTES)
}

/// Part of the user's slice, at most a chunk long.
pub(super) trait Piece: Send {
    fn bytes(&self) -> usize;

    /// Does the host's part that comes before the device's, and returns the copy's `(to, from)`.
    ///
    /// # Safety
    /// `staged` has room for the piece, and nothing else is using it.
    unsafe fn before(&self, staged: u64, device: u64) -> (u64, u64);

    /// Whether the host has a part after the device's.
    const COMES_BACK: bool;

    /// The whole copy `is_large` if it would not fit in the cache.
    ///
    /// # Safety
    /// As for `before`, and the device's part has finished.
    unsafe fn after(self, staged: u64, is_large: bool);
}

impl Piece for &[u8] {
    const COMES_BACK: bool = false;

    fn bytes(&self) -> usize {
        self.len()
    }

    unsafe fn before(&self, staged: u64, device: u64) -> (u64, u64) {
        // SAFETY: as the caller promises.
        unsafe {
            copy(self.as_ptr(), host_ptr(staged), self.len(), self.len() >= UNCACHED_UPLOAD_BYTES)
        };
        (device, staged)
    }

    unsafe fn after(self, _: u64, _: bool) {}
}

impl Piece for &mut [MaybeUninit<u8>] {
    const COMES_BACK: bool = true;

    fn bytes(&self) -> usize {
        self.len()
    }

    unsafe fn before(&self, staged: u64, device: u64) -> (u64, u64) {
        (staged, device)
    }

    unsafe fn after(self, staged: u64, is_large: bool) {
        // SAFETY: as the caller promises.
        unsafe { copy(host_ptr(staged), self.as_mut_ptr().cast(), self.len(), is_large) };
    }
}

/// The free end of a leased chunk, and the piece that is passing through it.
struct Slot<P> {
    staged: u64,
    event: Raw<CUevent_st>,
    piece: Option<P>,
    is_large: bool,
}

impl Stream {
    /// Copies between `device` and `pieces`, which together are as long, and cut by [`piece_bytes`].
    pub(super) fn run_pipeline<P: Piece>(
        &self,
        work: Work,
        device: Access<'_>,
        pieces: impl ExactSizeIterator<Item = P> + Send,
    ) -> Result<()> {
        // Other threads are kept off these bytes below, so let nothing slow happen there.
        let earlier_work = self.clock().turn(work, [device])?.mark();
        earlier_work.wait()?;

        let piece_bytes = device.bytes().min(piece_bytes(device.bytes()));
        let mut leases = self.lease_for_pipeline(pieces.len(), piece_bytes)?;
        let mut slots = Vec::new();
        for Lease { chunk, .. } in &mut leases {
            slots.push(Slot {
                staged: chunk.address(),
                event: Raw(chunk.event(self.context())?),
                piece: None,
                is_large: device.bytes() >= UNCACHED_DOWNLOAD_BYTES,
            });
        }

        let queue = Mutex::new((device.address()..).step_by(piece_bytes).zip(pieces));
        let worker = |slots: &mut [Slot<P>]| {
            let result = move_pieces(self.clock(), slots, || lock(&queue).next());
            // The other threads need not go on.
            result.inspect_err(|_| lock(&queue).by_ref().for_each(drop))
        };
        let threads = self.context().0.staging.threads();
        let outcome = self.clock().turn(work, [device])?.lend([device], || {
            thread::scope(|scope| {
                let per_thread = slots.len().div_ceil(threads).max(2);
                let mut shares = slots.chunks_mut(per_thread);
                let own = shares.next().expect("there is always a lease");
                // A thread that can't be started leaves more for the others.
                let start =
                    |share| thread::Builder::new().spawn_scoped(scope, || worker(share)).ok();
                let helpers: Vec<_> = shares.filter_map(start).collect();
                let results =
                    helpers.into_iter().map(|helper| helper.join().expect("a copy does not panic"));
                results.fold(worker(own), Result::and)
            })
        });
        for Lease { chunk, .. } in &mut leases {
            if P::COMES_BACK && outcome.is_ok() {
                chunk.note_idle();
            } else {
                chunk.reserve(piece_bytes, self.clock().mark());
            }
        }
        outcome
    }

    fn lease_for_pipeline(&self, pieces: usize, piece_bytes: usize) -> Result<Vec<Lease<'_>>> {
        let staging = &self.context().0.staging;
        let threads = staging.threads().min((pieces * piece_bytes / BYTES_PER_THREAD).max(1));
        let pinned = std::iter::from_fn(|| staging.lease(self, piece_bytes).transpose());
        let mut leases = pinned.take(pieces.min(2 * threads)).collect::<Result<Vec<_>>>()?;
        if leases.is_empty() {
            leases.push(staging.lease_heap(self.context(), piece_bytes)?);
        }
        Ok(leases)
    }
}

/// One thread's share. `next` gives a piece and its device address, which is lent for this copy.
fn move_pieces<P: Piece>(
    clock: &StreamClock,
    slots: &mut [Slot<P>],
    mut next: impl FnMut() -> Option<(u64, P)>,
) -> Result<()> {
    let (cu, stream) = (clock.context.enter()?, clock.raw());
    for index in (0..slots.len()).cycle() {
        let Some((device, piece)) = next() else { break };
        let slot = &mut slots[index];
        slot.finish(&cu)?;
        // SAFETY: the slot is this thread's and idle. The device range belongs to the access that
        // is lent, and the chunk will be reserved until the work queued here ends.
        unsafe {
            let (to, from) = piece.before(slot.staged, device);
            call!(cu, cuMemcpyAsync(to, from, piece.bytes(), stream))?;
            call!(cu, cuEventRecord(slot.event.0, stream))?;
        }
        slot.piece = Some(piece);
    }
    slots.iter_mut().filter(|_| P::COMES_BACK).try_for_each(|slot| slot.finish(&cu))
}

impl<P: Piece> Slot<P> {
    fn finish(&mut self, cu: &Current) -> Result<()> {
        let Some(piece) = self.piece.take() else { return Ok(()) };
        // SAFETY: the lease keeps the event live, and it follows this piece's copy.
        unsafe {
            call!(cu, cuEventSynchronize(self.event.0))?;
            piece.after(self.staged, self.is_large);
        }
        Ok(())
    }
}

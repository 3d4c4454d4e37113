//! Uploads and downloads of ordinary slices: one staged copy, or a pipeline on several threads.

use std::mem::MaybeUninit;
use std::thread;

use super::Queue;
use crate::alloc::{Access, CHUNK_BYTES, ChunkLease, SMALL_BYTES};
use crate::base::{AccessKind, Mutex, Rank, Result};
use crate::driver::process;
use crate::op::{
    DOWNLOAD, Declare, LinearCopy, OpInfo, Piece, Slot, StagedDownload, StagedUpload, UPLOAD,
    move_pieces, piece_bytes,
};

/// One thread more is worth starting for this many bytes.
const BYTES_PER_THREAD: usize = 4 << 20;

impl Queue {
    /// `destination` is as long as `source`.
    pub fn upload(&self, source: &[u8], destination: Access<'_>) -> Result<()> {
        if source.is_empty() {
            return self.skip();
        }
        process::check_usable()?;
        destination.region().check_visible(&self.context.raw, "the destination")?;
        if let Some(capture) = self.capture_on_this_thread() {
            let side = capture.side_queue(&self.context)?;
            let snapshot = side.allocate(self.context.pool.as_ref(), source.len())?;
            side.upload(source, snapshot.access(AccessKind::Write))?;
            return self.submit(LinearCopy::new(snapshot.access(AccessKind::Read), destination)?);
        }
        match self.lease_one_chunk(source.len())? {
            Some(mut lease) => {
                // Staging from the heap goes as a deferred drop, and a program may do nothing but upload.
                if !lease.chunk.is_pinned() {
                    self.context.raw.collect_deferred();
                }
                self.submit(StagedUpload { source, destination, chunk: &mut lease.chunk })
            }
            None => {
                self.run_pipeline(UPLOAD, destination, source.chunks(piece_bytes(source.len())))
            }
        }
    }

    /// `destination` is as long as `source`. On success, all of it is initialised.
    pub fn download(&self, source: Access<'_>, destination: &mut [MaybeUninit<u8>]) -> Result<()> {
        if destination.is_empty() {
            return Ok(());
        }
        process::check_usable()?;
        source.region().check_visible(&self.context.raw, "the source")?;
        let piece = piece_bytes(source.bytes());
        match self.lease_one_chunk(source.bytes())? {
            Some(mut lease) => {
                let mut staged = StagedDownload::new(source, &mut lease.chunk, &self.context.raw)?;
                self.submit(&mut staged)?;
                staged.finish(destination)?;
            }
            None => self.run_pipeline(DOWNLOAD, source, destination.chunks_mut(piece))?,
        }
        self.context.raw.collect_deferred_after_wait();
        Ok(())
    }

    fn lease_one_chunk(&self, bytes: usize) -> Result<Option<ChunkLease<'_>>> {
        let staging = &self.context.staging;
        let pinned = if bytes > CHUNK_BYTES { None } else { staging.lease(&self.clock, bytes)? };
        match pinned {
            None if bytes <= SMALL_BYTES => staging.lease_heap(&self.context.raw, bytes).map(Some),
            pinned => Ok(pinned),
        }
    }

    /// Copies between `device` and `pieces`, which together are as long, and cut by [`piece_bytes`].
    fn run_pipeline<P: Piece>(
        &self,
        info: OpInfo,
        device: Access<'_>,
        pieces: impl ExactSizeIterator<Item = P> + Send,
    ) -> Result<()> {
        // Other threads are kept off these bytes below, so let nothing slow happen there.
        self.submit(Declare::new(info, [device]))?;
        self.clock.sync_point().wait()?;

        let piece_bytes = device.bytes().min(piece_bytes(device.bytes()));
        let mut leases = self.lease_for_pipeline(pieces.len(), piece_bytes)?;
        let slot = |lease: &mut ChunkLease<'_>| {
            Slot::new(&mut lease.chunk, &self.context.raw, device.bytes())
        };
        let mut slots = leases.iter_mut().map(slot).collect::<Result<Vec<_>>>()?;

        let pieces = Mutex::new(Rank::Table, (device.address()..).step_by(piece_bytes).zip(pieces));
        let worker = |slots: &mut [Slot<P>]| {
            // SAFETY: this runs under the range lock below, and the chunks are reserved after it.
            let result = unsafe { move_pieces(&self.clock, slots, || pieces.lock().next()) };
            // The other threads need not go on.
            result.inspect_err(|_| pieces.lock().by_ref().for_each(drop))
        };
        let threads = self.context.staging.threads();
        let outcome = self.submit_while(Declare::new(info, [device]), || {
            thread::scope(|scope| {
                let per_thread = slots.len().div_ceil(threads).max(2);
                let mut shares = slots.chunks_mut(per_thread);
                let own = shares.next().expect("there is always a lease");
                // A thread that can't be started leaves more for the others.
                let start =
                    |share| thread::Builder::new().spawn_scoped(scope, || worker(share)).ok();
                let helpers: Vec<_> = shares.filter_map(start).collect();
                let results = helpers.into_iter().map(|one| one.join().expect("no copy panics"));
                results.fold(worker(own), Result::and)
            })
        })?;
        let copies = self.clock.sync_point();
        leases.iter_mut().for_each(|lease| _ = lease.chunk.reserve(piece_bytes, copies.clone()));
        // A download's copies have finished, but only a wait for the stream lets other streams know.
        outcome.and_then(|()| if P::IS_DOWNLOAD { copies.wait() } else { Ok(()) })
    }

    fn lease_for_pipeline(&self, pieces: usize, piece_bytes: usize) -> Result<Vec<ChunkLease<'_>>> {
        let staging = &self.context.staging;
        let threads = staging.threads().min((pieces * piece_bytes / BYTES_PER_THREAD).max(1));
        let pinned = std::iter::from_fn(|| staging.lease(&self.clock, piece_bytes).transpose());
        let mut leases = pinned.take(pieces.min(2 * threads)).collect::<Result<Vec<_>>>()?;
        if leases.is_empty() {
            leases.push(staging.lease_heap(&self.context.raw, piece_bytes)?);
        }
        Ok(leases)
    }
}

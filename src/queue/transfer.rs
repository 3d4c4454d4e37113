//! Uploads and downloads of ordinary slices and files: one staged copy, or a pipeline on several threads.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use super::{CaptureSession, Queue};
use crate::alloc::{Access, Buffer, CHUNK_BYTES, ChunkLease, SMALL_BYTES};
use crate::base::{AccessKind, Mutex, Rank, Result, bail};
use crate::driver::process;
use crate::op::{
    DOWNLOAD, Declare, FileRange, LinearCopy, ListedUpload, OpInfo, Piece, Slot, StagedDownload,
    StagedUpload, UPLOAD, have_overlap, move_pieces,
};
use crate::sync::{Cut, StreamClock};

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
            let snapshot = self.allocate_snapshot(&capture, &side, source.len())?;
            side.upload(source, snapshot.access(AccessKind::Write))?;
            return self.submit(LinearCopy::new(snapshot.access(AccessKind::Read), destination)?);
        }
        if self.clock.is_in_step() {
            let is_declined = &Cell::new(false);
            self.submit(ListedUpload { source, destination, is_declined })?;
            if !is_declined.get() {
                return Ok(());
            }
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
                let piece = <&[u8]>::bytes_for(source.len());
                let pieces = (destination.address()..).step_by(piece).zip(source.chunks(piece));
                self.run_pipeline(UPLOAD, &[destination], piece, pieces, &mut |_| {})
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
        let piece = <&mut [MaybeUninit<u8>]>::bytes_for(source.bytes());
        match self.lease_one_chunk(source.bytes())? {
            Some(mut lease) => {
                let mut staged = StagedDownload::new(source, &mut lease.chunk, &self.context.raw)?;
                self.submit(&mut staged)?;
                staged.finish(destination)?;
            }
            None => {
                let pieces = (source.address()..).step_by(piece).zip(destination.chunks_mut(piece));
                self.run_pipeline(DOWNLOAD, &[source], piece, pieces, &mut |_| {})?;
            }
        }
        self.context.raw.collect_deferred_after_wait();
        Ok(())
    }

    /// Each range is as long as its destination. `progress` gets the bytes that have been read, and the total.
    pub fn upload_file(
        &self,
        mut ranges: Vec<(FileRange<'_>, Access<'_>)>,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<()> {
        ranges.retain(|(_, destination)| destination.has_bytes());
        let destinations = Vec::from_iter(ranges.iter().map(|range| range.1));
        let total: usize = destinations.iter().map(|destination| destination.bytes()).sum();
        if total == 0 {
            return self.skip().map(|()| progress(0, 0));
        }
        process::check_usable()?;
        for destination in &destinations {
            destination.region().check_visible(&self.context.raw, "the destination")?;
        }
        if have_overlap(destinations.iter().copied()) {
            bail!(InvalidInput, "two destinations of the upload overlap");
        }
        if let Some(capture) = self.capture_on_this_thread() {
            let side = capture.side_queue(&self.context)?;
            let snapshots = destinations
                .iter()
                .map(|destination| self.allocate_snapshot(&capture, &side, destination.bytes()));
            let snapshots = snapshots.collect::<Result<Vec<_>>>()?;
            let to_snapshots = ranges
                .iter()
                .zip(&snapshots)
                .map(|(range, snapshot)| (range.0, snapshot.access(AccessKind::Write)));
            side.upload_file(to_snapshots.collect(), progress)?;
            return snapshots.iter().zip(destinations).try_for_each(|(snapshot, destination)| {
                self.submit(LinearCopy::new(snapshot.access(AccessKind::Read), destination)?)
            });
        }
        let piece = FileRange::bytes_for(total);
        let pieces = ranges.iter().flat_map(|(range, destination)| {
            (destination.address()..).step_by(piece).zip(range.split(piece))
        });
        self.run_pipeline(UPLOAD, &destinations, piece, pieces, &mut |done| {
            progress(done as u64, total as u64)
        })
    }

    /// Device memory for the bytes that a captured upload will copy at each replay.
    fn allocate_snapshot(
        &self,
        capture: &CaptureSession,
        side: &Self,
        bytes: usize,
    ) -> Result<Buffer> {
        let region = self.allocate_for_capture(capture, side, self.context.pool.as_ref(), bytes)?;
        capture.count_bytes(bytes);
        Ok(Buffer::whole(region))
    }

    fn lease_one_chunk(&self, bytes: usize) -> Result<Option<ChunkLease<'_>>> {
        let staging = &self.context.staging;
        let pinned = if bytes > CHUNK_BYTES { None } else { staging.lease(&self.clock, bytes)? };
        match pinned {
            None if bytes <= SMALL_BYTES => staging.lease_heap(&self.context.raw, bytes).map(Some),
            pinned => Ok(pinned),
        }
    }

    /// Copies each of `pieces`, which have at most `piece_bytes`, to or from its address. Together they are `device`.
    /// `progress` is called on this thread with the bytes that are done.
    fn run_pipeline<P: Piece>(
        &self,
        info: OpInfo,
        device: &[Access<'_>],
        piece_bytes: usize,
        pieces: impl Iterator<Item = (u64, P)> + Send,
        progress: &mut dyn FnMut(usize),
    ) -> Result<()> {
        // Other threads are kept off these bytes below, so let nothing slow happen there.
        let declare = || Declare::new(info, device.iter().copied());
        self.clock.flush(Cut::Transfer);
        self.submit(declare())?;
        self.clock.sync_point().wait()?;
        self.check_step()?;

        let total: usize = device.iter().map(|access| access.bytes()).sum();
        let most_pieces = device.iter().map(|access| access.bytes().div_ceil(piece_bytes)).sum();
        let piece_bytes = piece_bytes.min(total);
        let mut staging = PipelineStaging {
            leases: self.lease_for_pipeline(
                most_pieces,
                total / P::BYTES_PER_THREAD,
                piece_bytes,
            )?,
            piece_bytes,
            clock: &self.clock,
        };
        let slot =
            |lease: &mut ChunkLease<'_>| Slot::new(&mut lease.chunk, &self.context.raw, total);
        let mut slots = staging.leases.iter_mut().map(slot).collect::<Result<Vec<_>>>()?;

        let (pieces, done) = (Mutex::new(Rank::Table, pieces), AtomicUsize::new(0));
        let worker = |slots: &mut [Slot<P>], progress: &mut dyn FnMut(usize)| {
            let mut last_bytes = 0;
            let next = || {
                // The piece before has been staged by now.
                let so_far = done.fetch_add(last_bytes, Ordering::Relaxed) + last_bytes;
                if last_bytes > 0 && so_far < total {
                    progress(so_far);
                }
                pieces.lock().next().inspect(|(_, piece)| last_bytes = piece.bytes())
            };
            // SAFETY: this runs under the range lock below, and the chunks are reserved after it.
            let result = unsafe { move_pieces(&self.clock, slots, next) };
            // The other threads need not go on.
            result.inspect_err(|_| pieces.lock().by_ref().for_each(drop))
        };
        let threads = self.context.staging.threads();
        self.submit_while(declare(), None, || {
            thread::scope(|scope| {
                let per_thread = slots.len().div_ceil(threads).max(2);
                let mut shares = slots.chunks_mut(per_thread);
                let own = shares.next().expect("there is always a lease");
                // A thread that can't be started leaves more for the others.
                let start = |share| {
                    thread::Builder::new().spawn_scoped(scope, || worker(share, &mut |_| {})).ok()
                };
                let helpers: Vec<_> = shares.filter_map(start).collect();
                let results = helpers.into_iter().map(|one| one.join().expect("no copy panics"));
                results.fold(worker(own, progress), Result::and)
            })
        })??;
        drop(staging);
        // A download's copies have finished, but only a wait for the stream lets other streams know.
        if P::IS_DOWNLOAD {
            self.clock.sync_point().wait()?;
        }
        progress(total);
        Ok(())
    }

    fn lease_for_pipeline(
        &self,
        pieces: usize,
        most_threads: usize,
        piece_bytes: usize,
    ) -> Result<Vec<ChunkLease<'_>>> {
        let staging = &self.context.staging;
        let threads = staging.threads().min(most_threads.max(1));
        let pinned = std::iter::from_fn(|| staging.lease(&self.clock, piece_bytes).transpose());
        let mut leases = pinned.take(pieces.min(2 * threads)).collect::<Result<Vec<_>>>()?;
        if leases.is_empty() {
            leases.push(staging.lease_heap(&self.context.raw, piece_bytes)?);
        }
        Ok(leases)
    }
}

/// Reserves each chunk for the copies that were enqueued, also if the caller's `progress` panics.
struct PipelineStaging<'a> {
    leases: Vec<ChunkLease<'a>>,
    piece_bytes: usize,
    clock: &'a Arc<StreamClock>,
}

impl Drop for PipelineStaging<'_> {
    fn drop(&mut self) {
        for lease in &mut self.leases {
            lease.chunk.reserve(self.piece_bytes, self.clock.sync_point());
        }
    }
}

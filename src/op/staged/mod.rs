//! Copies between a buffer and an ordinary slice, through pinned staging.
//!
//! The device never sees the user's memory. So that memory is done with when a call returns, even if the call
//! fails or the slice happens to be pinned.

mod file;
mod host;
mod pipeline;

use std::mem::MaybeUninit;
use std::sync::Arc;

pub(crate) use self::file::{FileRange, known_length};
pub(crate) use self::host::prefer_huge_pages;
pub(crate) use self::pipeline::{Piece, Slot, move_pieces};
use self::pipeline::{STEP_BYTES, UNCACHED_DOWNLOAD_BYTES};
use super::{Op, OpInfo, Target};
use crate::alloc::{Access, Chunk};
use crate::base::Result;
use crate::driver::{RawContext, call};
use crate::sync::{Cut, SyncPoint};
use crate::sys::CUevent;

pub(crate) const UPLOAD: OpInfo =
    OpInfo::not_capturable("upload", "the staged bytes would not last until a replay");
pub(crate) const DOWNLOAD: OpInfo = OpInfo::not_capturable(
    "download into a slice",
    "the data exists only at replay, so copy into a PinnedSlice",
);

/// `chunk` is leased, and has room for `source`. `destination` is as long.
pub(crate) struct StagedUpload<'a> {
    pub source: &'a [u8],
    pub destination: Access<'a>,
    pub chunk: &'a mut Chunk,
}

impl Op for StagedUpload<'_> {
    const CUT: Option<Cut> = Some(Cut::Transfer);

    fn info(&self) -> OpInfo {
        UPLOAD
    }

    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        std::iter::once(self.destination)
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        let staged = self.chunk.reserve(self.source.len(), target.stream.clock.sync_point());
        for (step, offset) in self.source.chunks(STEP_BYTES).zip((0..).step_by(STEP_BYTES)) {
            // SAFETY: the lease gave this thread that much idle room, which is reserved until these copies end.
            unsafe {
                let (to, from) =
                    step.stage_in(staged + offset, self.destination.address() + offset)?;
                target.copy(to, from, step.len())?;
            }
        }
        Ok(())
    }
}

/// The device moves the tail in the time that the host takes to copy the head.
pub(crate) struct StagedDownload<'a> {
    source: Access<'a>,
    chunk: &'a mut Chunk,
    /// The head's length, and the event that follows its copy.
    head: Option<(usize, CUevent)>,
    /// Where the bytes go, and the work that puts them there.
    enqueued: Option<(u64, SyncPoint)>,
}

impl<'a> StagedDownload<'a> {
    /// `chunk` is leased, and has room for `source`.
    pub fn new(
        source: Access<'a>,
        chunk: &'a mut Chunk,
        context: &Arc<RawContext>,
    ) -> Result<Self> {
        let event = (source.bytes() > STEP_BYTES).then(|| chunk.event(context)).transpose()?;
        let head = event.map(|event| ((source.bytes() / 4).next_multiple_of(4096), event));
        Ok(Self { source, chunk, head, enqueued: None })
    }

    /// Waits for the enqueued copies, and hands their bytes to `destination`.
    pub fn finish(self, destination: &mut [MaybeUninit<u8>]) -> Result<()> {
        assert_eq!(destination.len(), self.source.bytes());
        let (staged, copies) = self.enqueued.expect("it was submitted");
        let is_large = destination.len() >= UNCACHED_DOWNLOAD_BYTES;
        let (head, tail) = destination.split_at_mut(self.head.map_or(0, |(bytes, _)| bytes));
        let staged_tail = staged + head.len() as u64;
        // SAFETY: each part is read after a wait for its copy. The lease keeps the event live, and others
        // off the chunk.
        unsafe {
            if let Some((_, event)) = self.head {
                let cu = copies.clock.context.enter()?;
                call!(cu, cuEventSynchronize(event))?;
                head.stage_out(staged, is_large);
            }
            copies.wait()?;
            tail.stage_out(staged_tail, is_large);
        }
        Ok(())
    }
}

impl Op for &mut StagedDownload<'_> {
    const CUT: Option<Cut> = Some(Cut::Transfer);

    fn info(&self) -> OpInfo {
        DOWNLOAD
    }

    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        std::iter::once(self.source)
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        let (from, bytes, copies) =
            (self.source.address(), self.source.bytes(), target.stream.clock.sync_point());
        let staged = self.chunk.reserve(bytes, copies.clone());
        self.enqueued = Some((staged, copies));
        let head = self.head.map_or(0, |(bytes, _)| bytes);
        // SAFETY: the staged bytes are reserved until these copies end.
        unsafe {
            if let Some((_, event)) = self.head {
                target.copy(staged, from, head)?;
                call!(target.cu, cuEventRecord(event, target.raw()))?;
            }
            target.copy(staged + head as u64, from + head as u64, bytes - head)?;
        }
        // Recorded now, so that the wait for it covers no work of another thread's.
        target.stream.marker_after(target.stream.clock.epoch()).map(drop)
    }
}

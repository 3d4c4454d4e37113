//! Copies from and to plain slices.
//!
//! The device never sees the user's memory, only staging that the crate owns. So that memory is done
//! with when a call returns, even if the call fails or the slice happens to be pinned.

mod host;
mod pipeline;

use std::mem::MaybeUninit;

use bytemuck::Pod;

use self::pipeline::{Piece, STEP_BYTES, UNCACHED_DOWNLOAD_BYTES, piece_bytes};
use super::copy::check_lengths;
use super::staging::{CHUNK_BYTES, Lease};
use super::{AsView, AsViewMut, DeviceSlice};
use crate::driver::{call, process};
use crate::error::error;
use crate::order::{Access, Capturable, Work};
use crate::{Result, Stream};

const UPLOAD: Work = Work("upload", Capturable::Never("it began on another thread meanwhile"));
const DOWNLOAD: Work = Work(
    "download into a plain slice",
    Capturable::Never("the data exists only at replay, so copy into a PinnedSlice"),
);

impl Stream {
    /// Allocates a device copy of `source`, as [`upload_into`](Self::upload_into) fills one.
    #[doc(alias = "clone_htod", alias = "memcpy_stod")]
    pub fn upload<T: Pod>(&self, source: &[T]) -> Result<DeviceSlice<T>> {
        let mut buffer = self.alloc(source.len())?;
        self.upload_into(source, &mut buffer).map(|()| buffer)
    }

    /// Copies `source` to `destination`, which is as long. `source` is done with on return.
    ///
    /// Beyond 2 MiB it first waits for this stream. A captured upload replays the bytes that
    /// `source` holds now; for fresh ones at each replay, [`copy`](Self::copy) from pinned memory.
    #[doc(alias = "cuMemcpyHtoDAsync", alias = "memcpy_htod")]
    pub fn upload_into<T: Pod>(
        &self,
        source: &[T],
        destination: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        let destination = destination.as_view();
        check_lengths(source.len(), destination.len())?;
        if size_of_val(source) == 0 {
            return self.clock().skip();
        }
        self.upload_bytes(bytemuck::cast_slice(source), destination.access(true))
    }

    /// Waits for `source`, and returns its elements.
    #[doc(alias = "clone_dtoh", alias = "memcpy_dtov")]
    pub fn download<T: Pod>(&self, source: &impl AsView<T>) -> Result<Vec<T>> {
        let (source, mut elements) = (source.as_view(), Vec::new());
        elements.try_reserve_exact(source.len()).map_err(|_| {
            error!(
                OutOfMemory,
                "cannot allocate {} bytes of host memory to download into",
                source.byte_len()
            )
        })?;
        // SAFETY: the vector has room for that many bytes, which need no initialisation as this type.
        let room = unsafe {
            std::slice::from_raw_parts_mut(elements.as_mut_ptr() as *mut _, source.byte_len())
        };
        host::prefer_huge_pages(room);
        self.download_bytes(source.access(false), room)?;
        // SAFETY: every byte was just written, and any bytes are a `T`.
        unsafe { elements.set_len(source.len()) };
        Ok(elements)
    }

    /// Waits for `source`, and copies it to `destination`, which is as long.
    #[doc(alias = "cuMemcpyDtoHAsync", alias = "memcpy_dtoh")]
    pub fn download_into<T: Pod>(
        &self,
        source: &impl AsView<T>,
        destination: &mut [T],
    ) -> Result<()> {
        let source = source.as_view();
        check_lengths(source.len(), destination.len())?;
        // SAFETY: these are the slice's own bytes. Only initialised ones are written, and any are a `T`.
        let room = unsafe {
            std::slice::from_raw_parts_mut(destination.as_mut_ptr().cast(), source.byte_len())
        };
        self.download_bytes(source.access(false), room)
    }

    fn upload_bytes(&self, source: &[u8], destination: Access<'_>) -> Result<()> {
        destination.allocation.check_visible(self.raw_context(), "the destination")?;
        let capture = || {
            Ok(self.clock().turn(Work("upload", Capturable::ByThisCrate), [])?.recording().cloned())
        };
        process::check_usable()?;
        if let Some(recording) =
            if process::is_capturing() { capture() } else { Result::<_>::Ok(None) }?
        {
            let snapshot = recording.side_stream(self)?.upload(source)?;
            return self.copy_bytes(snapshot.as_view().access(false), destination);
        }
        let Some(mut lease) = self.lease_one_chunk(source.len())? else {
            return self.run_pipeline(
                UPLOAD,
                destination,
                source.chunks(piece_bytes(source.len())),
            );
        };
        let turn = self.clock().turn(UPLOAD, [destination])?;
        let staged = lease.chunk.reserve(source.len(), turn.mark());
        for (step, offset) in source.chunks(STEP_BYTES).zip((0..).step_by(STEP_BYTES)) {
            // SAFETY: the lease gave this thread that much idle room, which is reserved until these
            // copies end. The turn tracks the other side.
            unsafe {
                let (to, from) = step.before(staged + offset, destination.address() + offset);
                call!(turn, cuMemcpyAsync(to, from, step.len(), turn.stream()))?;
            }
        }
        Ok(())
    }

    fn download_bytes(
        &self,
        source: Access<'_>,
        destination: &mut [MaybeUninit<u8>],
    ) -> Result<()> {
        let bytes = destination.len();
        if bytes == 0 {
            return Ok(());
        }
        process::check_usable()?;
        source.allocation.check_visible(self.raw_context(), "the source")?;
        match self.lease_one_chunk(bytes)? {
            Some(lease) => self.download_through(lease, source, destination)?,
            None => {
                self.run_pipeline(DOWNLOAD, source, destination.chunks_mut(piece_bytes(bytes)))?
            }
        }
        self.raw_context().collect_deferred();
        Ok(())
    }

    /// `lease` has room for `source`, and `destination` is as long.
    fn download_through(
        &self,
        mut lease: Lease<'_>,
        source: Access<'_>,
        destination: &mut [MaybeUninit<u8>],
    ) -> Result<()> {
        let (from, bytes) = (source.address(), destination.len());
        // The device moves the tail in the time that the host takes to copy the head.
        let (head, tail) = destination.split_at_mut(match bytes > STEP_BYTES {
            true => (bytes / 4).next_multiple_of(4096),
            false => 0,
        });
        let (skipped, is_large) = (head.len() as u64, bytes >= UNCACHED_DOWNLOAD_BYTES);
        let head_is_in = (skipped > 0).then(|| lease.chunk.event(self.context())).transpose()?;
        let turn = self.clock().turn(DOWNLOAD, [source])?;
        let (mark, staged, stream) =
            (turn.mark(), lease.chunk.reserve(bytes, turn.mark()), turn.stream());
        // SAFETY: the staged bytes are reserved until these copies end, and the turn tracks the rest.
        unsafe {
            if let Some(event) = head_is_in {
                call!(turn, cuMemcpyAsync(staged, from, head.len(), stream))?;
                call!(turn, cuEventRecord(event, stream))?;
            }
            call!(turn, cuMemcpyAsync(staged + skipped, from + skipped, tail.len(), stream))?;
        }
        drop(turn);
        // SAFETY: each part is read after a wait for its copy. The lease keeps the event live, and others
        // off the chunk.
        unsafe {
            if let Some(event) = head_is_in {
                let cu = self.raw_context().enter()?;
                call!(cu, cuEventSynchronize(event))?;
                head.after(staged, is_large);
            }
            mark.wait()?;
            tail.after(staged + skipped, is_large);
        }
        Ok(())
    }

    fn lease_one_chunk(&self, bytes: usize) -> Result<Option<Lease<'_>>> {
        if bytes > CHUNK_BYTES { Ok(None) } else { self.context().0.staging.lease(self, bytes) }
    }
}

//! Allocating device memory, now or for a capture.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{CaptureSession, ContextState, Queue};
use crate::alloc::{Buffer, DeferredFree, Pool, Region};
use crate::base::{AccessKind, Error, ErrorKind, Result};
use crate::driver::process;
use crate::op::{Allocate, CaptureSupport, Declare, Nodes, OpInfo};

/// A host that runs ahead of a pipeline would otherwise hold a buffer for each round, until the device is full.
const MOST_DEFERRED_BYTES: usize = 1 << 30;
/// A wait for the newest buffers would cost the pipeline its overlap, however large they are.
const NEWEST_LEFT_DEFERRED: usize = 2;

/// A pool, or none for plain memory.
type Source<'a> = Option<&'a Arc<Pool>>;

impl Queue {
    /// From `pool`, or with none by `cuMemAlloc`.
    #[inline(always)]
    pub fn allocate(&self, pool: Source<'_>, bytes: usize) -> Result<Buffer> {
        let allocate = || match self.clock.deferred_bytes.load(Ordering::Relaxed) {
            0 => self.allocate_on(self, pool, bytes),
            deferred => self.allocate_beside_deferred(pool, bytes, deferred),
        };
        let (region, lease) = match self.capture_on_this_thread() {
            _ if bytes == 0 => (Arc::new(Region::empty()), None),
            None => (self.context.make_room_for(bytes, "device", allocate)?, None),
            Some(capture) => self.allocate_scratch(&capture, pool, bytes)?.into_parts(),
        };
        // Made only here, so that it is written once, where the caller wants it.
        Ok(Buffer::from_parts(region, bytes, lease))
    }

    /// Memory that was dropped here and waits for other streams is reused only when there is much of it, or no other.
    #[inline(never)]
    fn allocate_beside_deferred(
        &self,
        pool: Source<'_>,
        bytes: usize,
        deferred: usize,
    ) -> Result<Arc<Region>> {
        if deferred > MOST_DEFERRED_BYTES {
            self.free_deferred(MOST_DEFERRED_BYTES / 2, NEWEST_LEFT_DEFERRED)?;
        }
        match self.allocate_on(self, pool, bytes) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.free_deferred(0, 0)?;
                self.allocate_on(self, pool, bytes)
            }
            outcome => outcome,
        }
    }

    /// Makes this stream wait for and free its oldest deferred memory, until that many bytes or buffers are left.
    fn free_deferred(&self, bytes_left: usize, buffers_left: usize) -> Result<()> {
        let mut own = DeferredFree::all_in(&self.context.raw);
        own.retain(|free| Arc::ptr_eq(&free.home, &self.clock));
        own.truncate(own.len().saturating_sub(buffers_left));
        for free in own
            .iter()
            .take_while(|_| self.clock.deferred_bytes.load(Ordering::Relaxed) > bytes_left)
        {
            self.follow(Allocate::INFO, &free.uses)?;
            let mut target = self.prepare(&Declare::new(Allocate::INFO, []))?;
            target.cu.relax()?;
            // SAFETY: the stream follows the uses, and is in no capture, or the operation would have been refused.
            unsafe { free.free_on(&mut target.stream) }?;
        }
        Ok(())
    }

    /// Allocates in `queue`'s order a region that will be freed on this stream.
    #[inline(always)]
    fn allocate_on(&self, queue: &Self, pool: Source<'_>, bytes: usize) -> Result<Arc<Region>> {
        let mut region = None;
        queue.submit(Allocate { pool, bytes, free_stream: &self.clock, region: &mut region })?;
        Ok(region.expect("a successful allocation gives a region"))
    }

    /// Ordinary memory, because a graph with allocation nodes can't be cloned or instantiated twice.
    #[inline(never)]
    fn allocate_scratch(
        &self,
        capture: &CaptureSession,
        pool: Source<'_>,
        bytes: usize,
    ) -> Result<Buffer> {
        let allocate = || self.allocate_on(&*capture.side_queue(&self.context)?, pool, bytes);
        let fresh = || self.context.make_room_for(bytes, "device", allocate);
        // Memory that was asked for by kind is not swapped with the usual kind.
        let buffer = if pool.map(Arc::as_ptr) == self.context.pool.as_ref().map(Arc::as_ptr) {
            let scratch = capture.scratch_of(self);
            Buffer::leased(scratch.take(bytes).map_or_else(fresh, Ok)?, bytes, &scratch)
        } else {
            Buffer::whole(fresh()?)
        };
        // The graph owns the buffer, and its next user follows the last, even if neither declares it.
        let info = OpInfo::new("allocate", CaptureSupport::OwnCapture, Nodes::None);
        self.submit(Declare::new(info, [buffer.access(AccessKind::Write)]))?;
        Ok(buffer)
    }
}

impl ContextState {
    /// Runs `allocate`, after releasing what it can; if memory runs out, waits for more and retries.
    #[inline]
    pub fn make_room_for<R>(
        &self,
        bytes: usize,
        memory: &str,
        allocate: impl Fn() -> Result<R>,
    ) -> Result<R> {
        process::check_usable()?;
        self.raw.collect_deferred();
        allocate().or_else(|error| self.retry(error, bytes, memory, &allocate))
    }

    #[cold]
    fn retry<R>(
        &self,
        error: Error,
        bytes: usize,
        memory: &str,
        allocate: &dyn Fn() -> Result<R>,
    ) -> Result<R> {
        let ran_out = |error: &Error| error.kind() == ErrorKind::OutOfMemory;
        let result =
            if ran_out(&error) && self.raw.drain_deferred() { allocate() } else { Err(error) };
        result.map_err(|error| {
            if !ran_out(&error) {
                return error;
            }
            let info = self.memory_info().ok().filter(|_| memory == "device");
            let free = info
                .map_or_else(String::new, |(free, total)| format!(", with {free} of {total} free"));
            error.prefix(format_args!("cannot allocate {bytes} bytes of {memory} memory{free}"))
        })
    }
}

//! Allocating device memory, now or for a capture.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{CaptureSession, ContextState, Need, Queue};
use crate::alloc::{Buffer, DeferredFree, LARGEST_CACHED, Pool, Region, Request, size_class};
use crate::base::{AccessKind, ErrorKind, Result};
use crate::driver::{Account, process};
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
        if bytes == 0 {
            return Ok(Region::empty().into());
        }
        process::check_usable()?;
        self.context.raw.collect_deferred();
        let is_rounded = (self.clock.is_in_step()
            || self.clock.rounds_blocks.load(Ordering::Relaxed))
            && pool.is_some_and(|pool| pool.is_own());
        let block_bytes = if is_rounded { size_class(&self.context.raw, bytes) } else { bytes };
        match self.reuse_cached(pool, block_bytes) {
            Some(region) => Ok(Buffer::front(region, bytes)),
            None => self.allocate_anew(pool, bytes, block_bytes),
        }
    }

    /// Makes no driver call.
    #[inline(always)]
    fn reuse_cached(&self, pool: Source<'_>, bytes: usize) -> Option<Arc<Region>> {
        if bytes > LARGEST_CACHED || !pool?.is_own() {
            return None;
        }
        let mut stream = self.clock.lock_as_it_is();
        if stream.is_ready() { Region::reuse_cached(&mut stream, bytes) } else { None }
    }

    #[inline(never)]
    fn allocate_anew(&self, pool: Source<'_>, bytes: usize, block_bytes: usize) -> Result<Buffer> {
        if let Some(capture) = self.capture_on_this_thread() {
            return self.allocate_scratch(&capture, pool, bytes);
        }
        let account = Account::new(pool.is_some_and(|pool| pool.is_own()), false);
        let allocate = || {
            self.context.sweep_caches_if_full()?;
            if self.clock.deferred_bytes.load(Ordering::Relaxed) > MOST_DEFERRED_BYTES {
                self.free_oldest_deferred()?;
            }
            match (self.allocate_on(self, pool, block_bytes, account), pool) {
                (Err(error), Some(pool))
                    if error.kind() == ErrorKind::OutOfMemory
                        && self.free_deferred_of(pool, bytes)? =>
                {
                    self.allocate_on(self, Some(pool), block_bytes, account)
                }
                (outcome, _) => outcome,
            }
        };
        let region = self.context.retry_if_short(bytes, Need::Device(pool), allocate)?;
        Ok(Buffer::front(region, bytes))
    }

    /// Halves the memory that was dropped here and waits for other streams.
    fn free_oldest_deferred(&self) -> Result<()> {
        let mut own = DeferredFree::all_in(&self.context.raw);
        own.retain(|free| Arc::ptr_eq(&free.home, &self.clock));
        own.truncate(own.len().saturating_sub(NEWEST_LEFT_DEFERRED));
        let is_too_much =
            || self.clock.deferred_bytes.load(Ordering::Relaxed) > MOST_DEFERRED_BYTES / 2;
        own.iter().take_while(|_| is_too_much()).try_for_each(|free| self.free_after_waiting(free))
    }

    /// Frees enough of `pool`'s deferred memory for `bytes`, if that can help, and tells whether it did.
    #[cold]
    fn free_deferred_of(&self, pool: &Pool, bytes: usize) -> Result<bool> {
        let mut frees = DeferredFree::all_in(&self.context.raw);
        frees.retain(|free| free.is_from(pool));
        if frees.is_empty() {
            return Ok(false);
        }
        let (stats, mut freed) = (pool.stats()?, 0);
        let room = (stats.reserved + self.context.memory_info()?.0)
            .min(pool.limit.map_or(usize::MAX, |limit| limit.max(stats.reserved)));
        for free in frees.iter().filter(|_| stats.used + bytes <= room) {
            if freed < bytes {
                self.free_after_waiting(free)?;
                freed += free.bytes;
            }
        }
        Ok(freed > 0)
    }

    /// Makes this stream wait for the memory's uses and free it, so that the host need not wait.
    fn free_after_waiting(&self, free: &DeferredFree) -> Result<()> {
        self.follow(Allocate::INFO, &free.uses)?;
        let mut target = self.prepare(&Declare::new(Allocate::INFO, []))?;
        target.cu.relax()?;
        // SAFETY: the stream follows the uses, and is in no capture, or the operation would have been refused.
        unsafe { free.free_on(&mut target.stream) }
    }

    /// Allocates in `queue`'s order a region that will be freed on this stream.
    fn allocate_on(
        &self,
        queue: &Self,
        pool: Source<'_>,
        bytes: usize,
        account: Account,
    ) -> Result<Arc<Region>> {
        let mut region = None;
        queue.submit(Allocate {
            pool,
            bytes,
            account,
            free_stream: &self.clock,
            region: &mut region,
        })?;
        Ok(region.expect("a successful allocation gives a region"))
    }

    /// Ordinary memory, because a graph with allocation nodes can't be cloned or instantiated twice.
    fn allocate_scratch(
        &self,
        capture: &CaptureSession,
        pool: Source<'_>,
        bytes: usize,
    ) -> Result<Buffer> {
        let new_block = |bytes| self.allocate_for_capture(capture, self, pool, bytes);
        // Plain memory that was asked for as such may be shared with another process.
        let buffer = if pool.is_none() && self.context.pool.is_some() {
            Buffer::whole(new_block(bytes).inspect(|_| capture.count_bytes(bytes))?)
        } else {
            let request = Request { stream: &self.clock, pool, bytes };
            capture.scratch.allocate(request, &new_block, &|bytes, map| {
                self.context.make_room_for_pages(bytes, map)
            })?
        };
        // The graph owns the buffer, and its next user follows the last, even if neither declares it.
        let info = OpInfo::new("allocate", CaptureSupport::OwnCapture, Nodes::None);
        self.submit(Declare::new(info, [buffer.access(AccessKind::Write)]))?;
        Ok(buffer)
    }

    /// Allocates now, outside the capture, a region that will be freed on `home`.
    pub(super) fn allocate_for_capture(
        &self,
        capture: &CaptureSession,
        home: &Self,
        pool: Source<'_>,
        bytes: usize,
    ) -> Result<Arc<Region>> {
        let account = Account::new(pool.is_some_and(|pool| pool.is_own()), true);
        let allocate =
            || home.allocate_on(&*capture.side_queue(&self.context)?, pool, bytes, account);
        self.context.make_room_for(bytes, Need::Device(pool), allocate)
    }
}

impl ContextState {
    pub(super) fn make_room_for_pages(
        &self,
        bytes: usize,
        map: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        self.make_room_for(bytes, Need::Device(None), map)
    }
}

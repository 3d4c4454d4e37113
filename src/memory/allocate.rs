//! Allocating device memory, now or for a capture.

use std::sync::{Arc, Weak};

use bytemuck::Pod;

use super::allocation::byte_count;
use super::block::Block;
use super::{Allocation, AsView, DeviceSlice, Pool};
use crate::driver::{lock, process};
use crate::order::{Access, Capturable, Recording, Scratch, Turn, Work};
use crate::{Context, ErrorKind, Result, Stream};

const ALLOCATE: Work = Work("allocate", Capturable::ByThisCrate);

impl Stream {
    /// Allocates `len` elements from the context's pool, without blocking. Their values are
    /// unspecified.
    ///
    /// During a capture the memory is the graph's scratch: each replay may overwrite it.
    #[doc(alias = "cuMemAllocAsync", alias = "cuMemAllocFromPoolAsync")]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<DeviceSlice<T>> {
        self.alloc_from(self.context().0.pool.as_ref(), len)
    }

    /// Allocates `len` elements outside any pool. Their values are unspecified.
    ///
    /// Some libraries need such memory. It is slow to get, and freeing it waits for the device.
    #[doc(alias = "cuMemAlloc")]
    pub fn alloc_plain<T: Pod>(&self, len: usize) -> Result<DeviceSlice<T>> {
        self.alloc_from(None, len)
    }

    /// Allocates `len` elements whose bytes are all zero.
    #[doc(alias = "alloc_zeros")]
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<DeviceSlice<T>> {
        let mut buffer = self.alloc(len)?;
        self.zero(&mut buffer).map(|()| buffer)
    }

    /// Allocates a copy of `source`.
    #[doc(alias = "clone_dtod")]
    pub fn duplicate<T: Pod>(&self, source: &impl AsView<T>) -> Result<DeviceSlice<T>> {
        let mut buffer = self.alloc(source.as_view().len())?;
        self.copy(source, &mut buffer).map(|()| buffer)
    }

    #[inline]
    fn alloc_from<T: Pod>(&self, pool: Option<&Pool>, len: usize) -> Result<DeviceSlice<T>> {
        let allocation = match byte_count::<T>(len)? {
            0 => Arc::new(Allocation::new(None, 0, None)),
            bytes => {
                self.context().make_room_for(bytes, "device", || self.allocate(pool, bytes))?
            }
        };
        Ok(DeviceSlice::new(allocation, self.clone(), len))
    }

    fn allocate(&self, pool: Option<&Pool>, bytes: usize) -> Result<Arc<Allocation>> {
        let turn = self.timeline().turn(ALLOCATE, [])?;
        let Some(recording) = turn.recording().cloned() else {
            return self.allocate_in(turn, pool, bytes, Weak::new());
        };
        drop(turn);
        let allocation = self.allocate_scratch(&recording, pool, bytes)?;
        // The graph owns it, and its next user follows the last, even if neither declares it.
        let access =
            Access { allocation: &allocation, extent: allocation.tracker.whole(true).extent };
        drop(self.timeline().turn(ALLOCATE, [access])?);
        Ok(allocation)
    }

    /// Allocates on the stream of `turn`, memory that will be freed on `self`.
    fn allocate_in(
        &self,
        mut turn: Turn<'_>,
        pool: Option<&Pool>,
        bytes: usize,
        scratch: Weak<Scratch>,
    ) -> Result<Arc<Allocation>> {
        let (block, born) = match pool {
            Some(pool) => (pool.allocate(&mut turn, bytes)?, Some(turn.mark())),
            None => (Block::plain(self.context().core(), bytes)?, None),
        };
        let mut allocation = Allocation::new(Some(block), bytes, Some(self.timeline()));
        allocation.scratch = scratch;
        if let Some(mark) = born {
            allocation.tracker.stamp_first_write(mark);
        }
        Ok(Arc::new(allocation))
    }

    /// Ordinary memory, because a graph with allocation nodes can't be cloned or instantiated twice.
    fn allocate_scratch(
        &self,
        recording: &Recording,
        pool: Option<&Pool>,
        bytes: usize,
    ) -> Result<Arc<Allocation>> {
        // Plain memory that was asked for by name is not swapped with pool memory.
        let reusable = pool.is_some() == self.context().has_pools();
        let scratch = reusable.then(|| recording.scratch_of(self.timeline()));
        if let Some(reused) =
            scratch.as_ref().and_then(|scratch| take_best_fit(recording, scratch, bytes))
        {
            return Ok(reused);
        }
        let side = recording.side_stream(self)?;
        let scratch = scratch.as_ref().map_or_else(Weak::new, Arc::downgrade);
        self.allocate_in(side.timeline().turn(ALLOCATE, [])?, pool, bytes, scratch)
    }
}

fn take_best_fit(
    recording: &Recording,
    scratch: &Scratch,
    bytes: usize,
) -> Option<Arc<Allocation>> {
    let mut by_size = lock(scratch);
    // The list holds one handle. One that is not the capture's is another graph's, which reads it.
    let is_free = |allocation: &Arc<Allocation>| {
        Arc::strong_count(allocation) == 1 + recording.handles_to(allocation)
    };
    by_size
        .range_mut(bytes..)
        .find_map(|(_, all)| Some(all.swap_remove(all.iter().rposition(is_free)?)))
}

/// Offers a dropped buffer to later allocations of the capture that made it.
#[inline]
pub(super) fn offer_for_reuse(allocation: &Arc<Allocation>) {
    if let Some(scratch) = allocation.scratch.upgrade().filter(|_| !process::is_forked()) {
        lock(&scratch).entry(allocation.bytes()).or_default().push(allocation.clone());
    }
}

impl Context {
    /// Runs `allocate`, after releasing what it can; if memory runs out, waits for more and retries.
    #[inline]
    pub(super) fn make_room_for<R>(
        &self,
        bytes: usize,
        memory: &str,
        allocate: impl Fn() -> Result<R>,
    ) -> Result<R> {
        process::check_usable()?;
        self.core().release_finished();
        let mut result = allocate();
        let ran_out =
            |result: &Result<R>| result.as_ref().is_err_and(|e| e.kind() == ErrorKind::OutOfMemory);
        if ran_out(&result) && self.core().retired.drain() {
            result = allocate();
        }
        if !ran_out(&result) {
            return result;
        }
        let free = match self.memory_info() {
            Ok(info) if memory == "device" => {
                format!(", with {} of {} free", info.free, info.total)
            }
            _ => String::new(),
        };
        result.map_err(|e| {
            e.doing(format_args!("cannot allocate {bytes} bytes of {memory} memory{free}"))
        })
    }
}

//! Allocating device memory, now or for a capture.

use std::sync::{Arc, Weak};

use bytemuck::Pod;

use super::allocation::byte_count;
use super::block::RawMemory;
use super::{AsView, DeviceSlice, MemoryPool, Pool, Region};
use crate::driver::{lock, process};
use crate::order::{Access, Capturable, CaptureSession, Scratch, Turn, Work};
use crate::{Context, Error, ErrorKind, Result, Stream};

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

    /// As [`alloc`](Self::alloc), from `pool`.
    pub fn alloc_in<T: Pod>(&self, pool: &MemoryPool, len: usize) -> Result<DeviceSlice<T>> {
        pool.context().raw_context().check_same(self.raw_context(), "the pool")?;
        self.alloc_from(Some(&pool.pool), len)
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
    fn alloc_from<T: Pod>(&self, pool: Option<&Arc<Pool>>, len: usize) -> Result<DeviceSlice<T>> {
        let allocation = match byte_count::<T>(len)? {
            0 => Arc::new(Region::empty()),
            bytes => {
                self.context().make_room_for(bytes, "device", || self.allocate(pool, bytes))?
            }
        };
        Ok(DeviceSlice::new(allocation, self.clone(), len))
    }

    #[inline]
    fn allocate(&self, pool: Option<&Arc<Pool>>, bytes: usize) -> Result<Arc<Region>> {
        let mut turn = self.clock().turn(ALLOCATE, [])?;
        let Some(recording) = turn.recording().cloned() else {
            return self.allocate_in(&mut turn, pool, bytes);
        };
        drop(turn);
        self.allocate_scratch(&recording, pool, bytes)
    }

    /// Allocates on the stream of `turn`, memory that will be freed on `self`.
    #[inline(always)]
    fn allocate_in(
        &self,
        turn: &mut Turn<'_>,
        pool: Option<&Arc<Pool>>,
        bytes: usize,
    ) -> Result<Arc<Region>> {
        let Some(pool) = pool else { return self.allocate_plain(bytes) };
        let address = pool.allocate(turn, bytes)?;
        // SAFETY: the block was just allocated, in this context.
        let allocation = Arc::new(unsafe { Region::from_pool(pool, address, bytes, self.clock()) });
        allocation.tracker.stamp_first_write(turn);
        Ok(allocation)
    }

    #[inline(never)]
    fn allocate_plain(&self, bytes: usize) -> Result<Arc<Region>> {
        let block = RawMemory::plain(self.raw_context(), bytes)?;
        Ok(Arc::new(Region::of_block(block, bytes, Some(self.clock()))))
    }

    /// Ordinary memory, because a graph with allocation nodes can't be cloned or instantiated twice.
    #[inline(never)]
    fn allocate_scratch(
        &self,
        recording: &CaptureSession,
        pool: Option<&Arc<Pool>>,
        bytes: usize,
    ) -> Result<Arc<Region>> {
        // Memory that was asked for by kind is not swapped with the usual kind.
        let reusable = pool.map(Arc::as_ptr) == self.context().0.pool.as_ref().map(Arc::as_ptr);
        let scratch = reusable.then(|| recording.scratch_of(self.clock()));
        let reused = scratch.as_ref().and_then(|scratch| take_best_fit(recording, scratch, bytes));
        let fresh = || -> Result<Arc<Region>> {
            let side = recording.side_stream(self)?;
            let mut allocation =
                self.allocate_in(&mut side.clock().turn(ALLOCATE, [])?, pool, bytes)?;
            let sole = Arc::get_mut(&mut allocation).expect("it was just made");
            sole.scratch = scratch.as_ref().map_or_else(Weak::new, Arc::downgrade);
            Ok(allocation)
        };
        let allocation = reused.map_or_else(fresh, Ok)?;
        // The graph owns it, and its next user follows the last, even if neither declares it.
        drop(self.clock().turn(ALLOCATE, [Access::whole(&allocation, true)])?);
        Ok(allocation)
    }
}

fn take_best_fit(
    recording: &CaptureSession,
    scratch: &Scratch,
    bytes: usize,
) -> Option<Arc<Region>> {
    let mut by_size = lock(scratch);
    // The list holds one handle. One that is not the capture's is another graph's, which reads it.
    let is_free = |allocation: &Arc<Region>| {
        Arc::strong_count(allocation) == 1 + recording.handles_to(allocation)
    };
    by_size
        .range_mut(bytes..)
        .find_map(|(_, all)| Some(all.swap_remove(all.iter().rposition(is_free)?)))
}

/// Offers a dropped buffer to later allocations of the capture that made it.
#[inline]
pub(super) fn offer_for_reuse(allocation: &Arc<Region>) {
    if let Some(scratch) = allocation.scratch.upgrade().filter(|_| !process::is_forked()) {
        lock(&scratch).entry(allocation.bytes()).or_default().push(allocation.clone());
    }
}

impl Context {
    /// Runs `allocate`, after releasing what it can; if memory runs out, waits for more and retries.
    #[inline]
    pub(crate) fn make_room_for<R>(
        &self,
        bytes: usize,
        memory: &str,
        allocate: impl Fn() -> Result<R>,
    ) -> Result<R> {
        process::check_usable()?;
        self.raw_context().collect_deferred();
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
        let result = if ran_out(&error) && self.raw_context().retired.drain() {
            allocate()
        } else {
            Err(error)
        };
        result.map_err(|error| {
            if !ran_out(&error) {
                return error;
            }
            let info = self.memory_info().ok().filter(|_| memory == "device");
            let free = info.map_or_else(String::new, |info| {
                format!(", with {} of {} free", info.free, info.total)
            });
            error.prefix(format_args!("cannot allocate {bytes} bytes of {memory} memory{free}"))
        })
    }
}

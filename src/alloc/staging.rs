//! The bounded store of pinned chunks that ordinary slices pass through.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Kind, RawMemory};
use crate::base::{ErrorKind, Mutex, Rank, Result};
use crate::driver::{Holds, Owned, OwnedEvent, PendingWork, RawContext};
use crate::sync::{StreamClock, SyncPoint};
use crate::sys::{CUevent, CUevent_flags};

pub(crate) const CHUNK_BYTES: usize = 2 << 20;
const DEFAULT_LIMIT: usize = 64 << 20;
const DEFAULT_THREADS: usize = 12;
/// Copies up to this size share chunks with other streams' copies. The driver takes such an upload from ordinary
/// memory without waiting for the stream.
pub(crate) const SMALL_BYTES: usize = 64 << 10;
/// Copies that share a chunk are each on cache lines of their own.
const GRAIN: usize = 128;

pub(crate) struct Staging {
    store: Mutex<Store>,
    /// Zero until set or first needed.
    threads: AtomicUsize,
}

struct Store {
    /// Oldest use first. The device may still be reading these.
    returned: Vec<Chunk>,
    /// Leased or returned.
    pinned: usize,
    limit: usize,
}

#[derive(Default)]
pub(crate) struct Chunk {
    /// None only while it is dropped.
    memory: Option<Owned<RawMemory>>,
    /// The bytes before this offset may be in use until all of `uses` have finished.
    used: usize,
    uses: Vec<SyncPoint>,
    /// Its first copy was small. No other chunk takes copies from several streams, since one blocked stream holds it all.
    is_for_small: bool,
    event: Option<OwnedEvent>,
}

/// One copy's sole use of the free end of a chunk.
pub(crate) struct ChunkLease<'a> {
    staging: &'a Staging,
    pub chunk: Chunk,
}

impl Default for Staging {
    fn default() -> Self {
        let store = Store { returned: Vec::new(), pinned: 0, limit: DEFAULT_LIMIT / CHUNK_BYTES };
        Self { store: Mutex::new(Rank::Table, store), threads: AtomicUsize::new(0) }
    }
}

impl Staging {
    pub fn set_limit(&self, bytes: usize) {
        let mut store = self.store.lock();
        store.limit = bytes / CHUNK_BYTES;
        let excess = store.pinned.saturating_sub(store.limit).min(store.returned.len());
        store.pinned -= excess;
        let _freed_after_unlocking: Vec<Chunk> = store.returned.drain(..excess).collect();
        drop(store);
    }

    pub fn set_threads(&self, threads: NonZeroUsize) {
        self.threads.store(threads.get(), Ordering::Relaxed);
    }

    pub fn threads(&self) -> usize {
        if self.threads.load(Ordering::Relaxed) == 0 {
            let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
            let default = cores.min(DEFAULT_THREADS);
            _ = self.threads.compare_exchange(0, default, Ordering::Relaxed, Ordering::Relaxed);
        }
        self.threads.load(Ordering::Relaxed)
    }

    /// Pinned room for `bytes`, up to a chunk, unless other streams hold it all.
    /// For more than [`SMALL_BYTES`] this may wait for `stream`, never for another.
    pub fn lease(&self, stream: &Arc<StreamClock>, bytes: usize) -> Result<Option<ChunkLease<'_>>> {
        let is_small = bytes <= SMALL_BYTES;
        let is_own = |chunk: &Chunk| matches!(&chunk.uses[..], [only] if only.is_on(stream));
        let take = |find: &dyn Fn(&[Chunk]) -> Option<usize>| {
            let returned = &mut self.store.lock().returned;
            returned.iter_mut().for_each(Chunk::forget_finished);
            let chunk = returned.remove(find(returned)?);
            Some(ChunkLease { staging: self, chunk })
        };
        let is_usable = |chunk: &Chunk| {
            chunk.used + bytes <= CHUNK_BYTES
                && (chunk.used == 0 || is_own(chunk) || (is_small && chunk.is_for_small))
        };
        // The newest is the likeliest to be in the cache.
        let usable = |all: &[Chunk]| all.iter().rposition(is_usable);

        let mut lease = take(&usable);
        while lease.is_none() && self.poll_oldest_of_each_stream() {
            lease = take(&usable);
        }
        if lease.is_none() {
            lease = self.grow(&stream.context)?;
        }
        if lease.is_none() && !is_small {
            lease = take(&|all| all.iter().position(is_own));
            if let Some(ChunkLease { chunk, .. }) = &mut lease {
                chunk.uses.iter().try_for_each(SyncPoint::wait)?;
                chunk.note_idle();
            }
        }
        Ok(lease)
    }

    /// Ordinary memory, for when `lease` has nothing.
    pub fn lease_heap(&self, context: &Arc<RawContext>, bytes: usize) -> Result<ChunkLease<'_>> {
        Ok(ChunkLease { staging: self, chunk: Chunk::new(RawMemory::heap(context, bytes)?) })
    }

    /// Asks about one use of each chunk, and tells whether any has finished.
    fn poll_oldest_of_each_stream(&self) -> bool {
        let mut oldest: Vec<SyncPoint> = Vec::new();
        for point in self.store.lock().returned.iter().filter_map(|chunk| chunk.uses.last()) {
            if !oldest.iter().any(|other| other.is_on(&point.clock)) {
                oldest.push(point.clone());
            }
        }
        // After a fault, a poll counts work as over that is not known to have finished.
        oldest.iter().any(|point| point.poll() && point.is_known_finished())
    }

    fn grow(&self, context: &Arc<RawContext>) -> Result<Option<ChunkLease<'_>>> {
        let mut store = self.store.lock();
        if store.pinned >= store.limit {
            return Ok(None);
        }
        store.pinned += 1;
        drop(store);
        match RawMemory::pinned(context, CHUNK_BYTES, 0) {
            Ok(memory) => Ok(Some(ChunkLease { staging: self, chunk: Chunk::new(memory) })),
            Err(error) => {
                self.store.lock().pinned -= 1;
                if error.kind() == ErrorKind::OutOfMemory { Ok(None) } else { Err(error) }
            }
        }
    }
}

impl Chunk {
    fn new(memory: Owned<RawMemory>) -> Self {
        Self { memory: Some(memory), used: 0, uses: Vec::new(), is_for_small: false, event: None }
    }

    pub fn is_pinned(&self) -> bool {
        self.memory.as_ref().is_some_and(|memory| memory.kind == Kind::Pinned)
    }

    /// Where its free end starts.
    pub fn address(&self) -> u64 {
        self.memory.as_ref().map_or(0, |memory| memory.address) + self.used as u64
    }

    /// An event for its holder's use, which lives as long as it does.
    pub fn event(&mut self, context: &Arc<RawContext>) -> Result<CUevent> {
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING.0;
        let event = self.event.take().map_or_else(|| context.create_event(flags), Ok)?;
        Ok(self.event.insert(event).raw())
    }

    /// Takes `bytes` of the free end, for the work up to `point`.
    pub fn reserve(&mut self, bytes: usize, point: SyncPoint) -> u64 {
        let address = self.address();
        if self.used == 0 {
            self.is_for_small = bytes <= SMALL_BYTES;
        }
        self.used += bytes.next_multiple_of(GRAIN);
        self.uses.pop_if(|last| last.is_on(&point.clock));
        self.uses.push(point);
        address
    }

    /// The device is known to be done with all of it.
    fn note_idle(&mut self) {
        self.used = 0;
        self.uses.clear();
    }

    fn forget_finished(&mut self) {
        while self.uses.pop_if(|last| last.is_known_finished()).is_some() {}
        if self.uses.is_empty() {
            self.used = 0;
        }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if let Some(memory) = self.memory.take().filter(|_| !self.uses.is_empty()) {
            memory.context().clone().drop_after(
                std::mem::take(&mut self.uses),
                Arc::new(memory),
                Holds::NoMemory,
            );
        }
    }
}

impl Drop for ChunkLease<'_> {
    fn drop(&mut self) {
        if self.chunk.is_pinned() {
            let mut store = self.staging.store.lock();
            if store.pinned > store.limit {
                store.pinned -= 1;
            } else {
                store.returned.push(std::mem::take(&mut self.chunk));
            }
        }
    }
}

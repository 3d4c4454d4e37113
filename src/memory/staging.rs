//! The bounded store of pinned chunks that plain slices pass through.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::block::{Kind, RawMemory};
use crate::context::Owned;
use crate::driver::{lock, process};
use crate::order::{OwnedEvent, SyncPoint, create_event};
use crate::sys::{CUevent, CUevent_flags};
use crate::{Context, ErrorKind, Result, Stream};

pub(super) const CHUNK_BYTES: usize = 2 << 20;
const DEFAULT_LIMIT: usize = 64 << 20;
const DEFAULT_THREADS: usize = 12;
/// Small copies share a chunk, each on cache lines of its own.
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

pub(super) struct Chunk {
    /// None only while it is dropped.
    block: Option<Owned<RawMemory>>,
    /// The bytes before this offset may be in use until `last_use`.
    used: usize,
    last_use: Option<SyncPoint>,
    event: Option<OwnedEvent>,
}

/// One copy's sole use of the free end of a chunk.
pub(super) struct Lease<'a> {
    staging: &'a Staging,
    pub chunk: Chunk,
}

impl Default for Staging {
    fn default() -> Self {
        let store = Store { returned: Vec::new(), pinned: 0, limit: DEFAULT_LIMIT / CHUNK_BYTES };
        Self { store: Mutex::new(store), threads: AtomicUsize::new(0) }
    }
}

impl Context {
    /// Caps the pinned memory that uploads and downloads of plain slices pass through.
    ///
    /// It is 64 MiB by default, made as needed in chunks of 2 MiB. With less than one chunk, those
    /// copies still work, more slowly.
    pub fn set_staging_limit(&self, bytes: usize) -> Result<()> {
        process::check_usable()?;
        let mut store = lock(&self.0.staging.store);
        store.limit = bytes / CHUNK_BYTES;
        let excess = store.pinned.saturating_sub(store.limit).min(store.returned.len());
        store.pinned -= excess;
        let _freed_after_unlocking: Vec<Chunk> = store.returned.drain(..excess).collect();
        drop(store);
        Ok(())
    }

    /// Caps the threads that one large upload or download uses, counting the caller's.
    ///
    /// By default it is the number of cores, up to 12. They end before the copy returns.
    pub fn set_staging_threads(&self, threads: NonZeroUsize) {
        self.0.staging.threads.store(threads.get(), Ordering::Relaxed);
    }
}

impl Staging {
    pub(super) fn threads(&self) -> usize {
        if self.threads.load(Ordering::Relaxed) == 0 {
            let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
            let default = cores.min(DEFAULT_THREADS);
            _ = self.threads.compare_exchange(0, default, Ordering::Relaxed, Ordering::Relaxed);
        }
        self.threads.load(Ordering::Relaxed)
    }

    /// Pinned room for `bytes`, up to a chunk, unless other streams hold it all.
    /// This may wait for `stream`, never for another.
    pub(super) fn lease(&self, stream: &Stream, bytes: usize) -> Result<Option<Lease<'_>>> {
        let is_own =
            |chunk: &Chunk| chunk.last_use.as_ref().is_some_and(|m| m.is_on(stream.clock()));
        let has_room = |chunk: &Chunk| is_own(chunk) && chunk.used + bytes <= CHUNK_BYTES;
        let is_known_free =
            |chunk: &Chunk| chunk.last_use.as_ref().is_none_or(SyncPoint::is_known_finished);
        let take = |find: &dyn Fn(&[Chunk]) -> Option<usize>| {
            let returned = &mut lock(&self.store).returned;
            let chunk = returned.remove(find(returned)?);
            Some(Lease { staging: self, chunk })
        };
        // The newest is the likeliest to be in the cache.
        let usable =
            |all: &[Chunk]| all.iter().rposition(|chunk| is_known_free(chunk) || has_room(chunk));

        let mut lease = take(&usable);
        if lease.is_none() {
            self.poll_oldest_of_each_stream();
            lease = take(&usable);
        }
        if lease.is_none() {
            lease = self.grow(stream.context())?;
        }
        if lease.is_none() {
            lease = take(&|all| all.iter().position(is_own));
            let last_use = lease.as_ref().and_then(|lease| lease.chunk.last_use.as_ref());
            last_use.map_or(Ok(()), SyncPoint::wait)?;
        }
        if let Some(lease) = lease.as_mut().filter(|lease| is_known_free(&lease.chunk)) {
            lease.chunk.note_idle();
        }
        Ok(lease)
    }

    /// Ordinary memory, for when `lease` has nothing.
    pub(super) fn lease_heap(&self, context: &Context, bytes: usize) -> Result<Lease<'_>> {
        Ok(Lease {
            staging: self,
            chunk: Chunk::new(RawMemory::heap(context.raw_context(), bytes)?),
        })
    }

    fn poll_oldest_of_each_stream(&self) {
        let mut oldest: Vec<SyncPoint> = Vec::new();
        for mark in lock(&self.store).returned.iter().filter_map(|chunk| chunk.last_use.as_ref()) {
            if !oldest.iter().any(|other| other.is_on(&mark.clock)) {
                oldest.push(mark.clone());
            }
        }
        _ = oldest.iter().any(SyncPoint::poll);
    }

    fn grow(&self, context: &Context) -> Result<Option<Lease<'_>>> {
        let mut store = lock(&self.store);
        if store.pinned >= store.limit {
            return Ok(None);
        }
        store.pinned += 1;
        drop(store);
        match RawMemory::pinned(context.raw_context(), CHUNK_BYTES, 0) {
            Ok(block) => Ok(Some(Lease { staging: self, chunk: Chunk::new(block) })),
            Err(error) => {
                lock(&self.store).pinned -= 1;
                if error.kind() == ErrorKind::OutOfMemory { Ok(None) } else { Err(error) }
            }
        }
    }
}

impl Chunk {
    fn new(block: Owned<RawMemory>) -> Self {
        Self { block: Some(block), used: 0, last_use: None, event: None }
    }

    /// Where its free end starts.
    pub fn address(&self) -> u64 {
        self.block.as_ref().map_or(0, |block| block.address) + self.used as u64
    }

    /// An event for its holder's use, which lives as long as it does.
    pub fn event(&mut self, context: &Context) -> Result<CUevent> {
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING.0;
        let event =
            self.event.take().map_or_else(|| create_event(context.raw_context(), flags), Ok)?;
        Ok(self.event.insert(event).raw())
    }

    /// Takes `bytes` of the free end, for the work up to `mark`.
    pub fn reserve(&mut self, bytes: usize, mark: SyncPoint) -> u64 {
        let address = self.address();
        self.used += bytes.next_multiple_of(GRAIN);
        self.last_use = Some(mark);
        address
    }

    /// The device is known to be done with all of it.
    pub fn note_idle(&mut self) {
        (self.used, self.last_use) = (0, None);
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if let (Some(block), Some(mark)) = (self.block.take(), self.last_use.take()) {
            block.context().clone().retire(mark, Arc::new(block));
        }
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        if self.chunk.block.as_ref().is_some_and(|block| block.kind == Kind::Pinned) {
            let mut store = lock(&self.staging.store);
            if store.pinned > store.limit {
                store.pinned -= 1;
            } else {
                let hollow = Chunk { block: None, used: 0, last_use: None, event: None };
                store.returned.push(std::mem::replace(&mut self.chunk, hollow));
            }
        }
    }
}

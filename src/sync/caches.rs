//! Lets streams go on using a region without taking its lock.
//!
//! This is all of the crate's lock-free code. It imports only its atomics, so that `tests/loom.rs` can
//! check it under every interleaving.

use super::atomic::{AtomicU64, AtomicUsize, Ordering};

/// A stream and its current epoch. Only the holder of the stream's lock has one.
#[derive(Clone, Copy)]
pub(super) struct Now {
    pub stream: usize,
    pub epoch: u64,
}

/// Lies under the region's lock, so a `&mut` to it proves that the lock is held.
#[derive(Default)]
pub(super) struct RegionLock(());

/// Stands for the newest use, if that is of the whole region. Whoever locks the region
/// [flushes](Self::flush) the cache first, so while it is set nothing else has happened to the region.
#[derive(Default)]
pub(super) struct LastUseCache {
    /// The use's true epoch and whether it writes, or zero.
    value: AtomicU64,
    /// An epoch names its stream only while it is current, so renewing needs this too.
    stream: AtomicUsize,
}

#[inline]
fn pack(epoch: u64, writes: bool) -> u64 {
    2 * epoch + u64::from(writes)
}

impl LastUseCache {
    #[inline]
    pub fn set(&self, _: &mut RegionLock, now: Now, writes: bool) {
        self.stream.store(now.stream, Ordering::Relaxed);
        self.value.store(pack(now.epoch, writes), Ordering::Release);
    }

    /// Whether a use has nothing to wait for or to note. A conflicting use on another stream would first
    /// have to end this epoch, under the lock that the caller holds.
    #[inline]
    pub fn covers(&self, now: Now, writes: bool) -> bool {
        let found = self.value.load(Ordering::Relaxed);
        found == pack(now.epoch, true) || found == pack(now.epoch, writes)
    }

    /// Moves a cached use of this kind on this stream to the current epoch. Tells whether there was one.
    #[inline]
    pub fn renew(&self, now: Now, writes: bool) -> bool {
        let found = self.value.load(Ordering::Acquire);
        let new = pack(now.epoch, writes);
        found != 0
            && found % 2 == new % 2
            && self.stream.load(Ordering::Relaxed) == now.stream
            && self.value.compare_exchange(found, new, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }

    /// Clears the cache, and gives the use's stream, its true epoch and whether it writes.
    pub fn flush(&self, _: &mut RegionLock) -> Option<(usize, u64, bool)> {
        // Only the holder of the region's lock can change a zero.
        let is_set = self.value.load(Ordering::Relaxed) != 0;
        let found = is_set.then(|| self.value.swap(0, Ordering::AcqRel))?;
        Some((self.stream.load(Ordering::Relaxed), found / 2, found % 2 == 1))
    }
}

/// Serves the many streams that read one region, which would evict each other from the [`LastUseCache`].
///
/// A stream that has this cache's key for its current epoch has a read of the whole region noted. A
/// write on another stream must first end that epoch. No key is issued twice.
#[derive(Default)]
pub(super) struct SharedReadCache(AtomicU64);

/// The keys that a stream got lately, each with its epoch. It lies under the stream's lock.
#[derive(Default)]
pub(super) struct SharedReads([(u64, u64); SLOTS]);
const SLOTS: usize = 32;

impl SharedReadCache {
    #[inline]
    pub fn covers(&self, reads: &SharedReads, now: Now) -> bool {
        let key = self.0.load(Ordering::Relaxed);
        reads.0[key as usize % SLOTS] == (key, now.epoch) && key != 0
    }

    pub fn add(&self, _: &mut RegionLock, reads: &mut SharedReads, now: Now) {
        // It only has to give distinct numbers, so it is no part of the model.
        static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
        if self.0.load(Ordering::Relaxed) == 0 {
            self.0.store(NEXT.fetch_add(1, Ordering::Relaxed), Ordering::Relaxed);
        }
        let key = self.0.load(Ordering::Relaxed);
        reads.0[key as usize % SLOTS] = (key, now.epoch);
    }

    pub fn invalidate(&self, _: &mut RegionLock) {
        self.0.store(0, Ordering::Relaxed);
    }
}

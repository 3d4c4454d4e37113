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

    /// Clears the cache, and gives the use's true epoch and whether it writes.
    pub fn flush(&self, _: &mut RegionLock) -> Option<(u64, bool)> {
        // Only the holder of the region's lock can change a zero.
        let is_set = self.value.load(Ordering::Relaxed) != 0;
        let found = is_set.then(|| self.value.swap(0, Ordering::AcqRel))?;
        Some((found / 2, found % 2 == 1))
    }
}

/// Serves streams that read one region together, or that use their own parts of it. They would evict each other
/// from the [`LastUseCache`].
///
/// A stream that has this cache's key for its current epoch has that use noted. A conflicting use on another
/// stream must first end that epoch. No key is issued twice.
#[derive(Default)]
pub(super) struct SharedUseCache(AtomicU64);

/// The uses that a stream has noted lately, by a hash. It lies under the stream's lock.
#[derive(Default)]
pub(super) struct RecentUses {
    slots: Vec<Slot>,
    /// The epoch of the newest use. In any other, the slots need not be read.
    epoch: u64,
    /// How often a use has evicted another of the same epoch.
    evictions: usize,
}

const FEWEST_SLOTS: usize = 32;
const MOST_SLOTS: usize = 4096;

#[derive(Clone, Copy, Default)]
struct Slot {
    key: u64,
    /// The epoch, and whether the use writes.
    value: u64,
    bytes: (usize, usize),
}

impl RecentUses {
    /// Any index, if there are no slots.
    #[inline]
    fn index(&self, key: u64, start: usize, writes: bool) -> usize {
        let mix = |word: u64| word.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(24);
        mix(mix(start as u64) ^ pack(key, writes)) as usize & self.slots.len().wrapping_sub(1)
    }
}

impl SharedUseCache {
    /// `bytes` is a start and an end.
    #[inline]
    pub fn covers(
        &self,
        recent: &RecentUses,
        now: Now,
        bytes: (usize, usize),
        writes: bool,
    ) -> bool {
        let key = self.0.load(Ordering::Relaxed);
        recent.epoch == now.epoch
            && recent.slots.get(recent.index(key, bytes.0, writes)).is_some_and(|slot| {
                (slot.key, slot.value, slot.bytes) == (key, pack(now.epoch, writes), bytes)
            })
    }

    pub fn add(
        &self,
        _: &mut RegionLock,
        recent: &mut RecentUses,
        now: Now,
        bytes: (usize, usize),
        writes: bool,
    ) {
        // It only has to give distinct numbers, so it is no part of the model.
        static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
        if self.0.load(Ordering::Relaxed) == 0 {
            self.0.store(NEXT.fetch_add(1, Ordering::Relaxed), Ordering::Relaxed);
        }
        if recent.evictions >= recent.slots.len() && recent.slots.len() < MOST_SLOTS {
            recent.slots = vec![Slot::default(); FEWEST_SLOTS.max(2 * recent.slots.len())];
            recent.evictions = 0;
        }
        recent.epoch = now.epoch;
        let key = self.0.load(Ordering::Relaxed);
        let index = recent.index(key, bytes.0, writes);
        recent.evictions += usize::from(recent.slots[index].value / 2 == now.epoch);
        recent.slots[index] = Slot { key, value: pack(now.epoch, writes), bytes };
    }

    pub fn invalidate(&self, _: &mut RegionLock) {
        self.0.store(0, Ordering::Relaxed);
    }
}

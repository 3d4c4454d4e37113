//! How much device memory the crate holds in one context, and for what.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::RawContext;

/// What some bytes in use count as.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Account {
    /// A buffer from the context's own pool. Only these go into the block cache.
    Pool,
    /// What a capture allocated from that pool, or in its place.
    PoolScratch,
    Other,
    OtherScratch,
}

/// The figures are read one by one, so they agree only while no other thread allocates.
#[derive(Default)]
pub(crate) struct Ledger {
    /// By account.
    in_use: [AtomicUsize; 4],
    /// The bytes of [`Account::Pool`] and of the block cache. A hit in the cache then changes one number only.
    taken_from_pool: AtomicUsize,
    peak: AtomicUsize,
    pool_peak: AtomicUsize,
    /// Dropped in a step, and not yet freed.
    pub held: AtomicUsize,
    pub cache_limit: AtomicUsize,
    /// The blocks that found the cache full since it was last swept.
    pub cache_overflows: AtomicUsize,
}

impl Account {
    pub fn new(is_own_pool: bool, is_scratch: bool) -> Self {
        match (is_own_pool, is_scratch) {
            (true, false) => Self::Pool,
            (true, true) => Self::PoolScratch,
            (false, false) => Self::Other,
            (false, true) => Self::OtherScratch,
        }
    }
}

impl Ledger {
    /// For memory that has just come from the driver.
    #[inline]
    pub fn add(&self, account: Account, bytes: usize) {
        self.raise(account, bytes);
        if account == Account::Pool {
            self.taken_from_pool.fetch_add(bytes, Relaxed);
        }
    }

    /// For memory that is about to go back to the driver.
    #[inline]
    pub fn remove(&self, account: Account, bytes: usize) {
        if account == Account::Pool {
            self.remove_cached(bytes);
        }
        self.in_use[account as usize].fetch_sub(bytes, Relaxed);
    }

    /// Moves a buffer's bytes into the cache, and tells whether they fit there.
    #[inline]
    pub fn try_cache(&self, bytes: usize) -> bool {
        let in_use = &self.in_use[Account::Pool as usize];
        let left = in_use.fetch_sub(bytes, Relaxed) - bytes;
        let fits = self.taken_from_pool.load(Relaxed).saturating_sub(left)
            <= self.cache_limit.load(Relaxed);
        if !fits {
            in_use.fetch_add(bytes, Relaxed);
        }
        fits
    }

    #[inline]
    pub fn reuse_cached(&self, bytes: usize) {
        self.raise(Account::Pool, bytes);
    }

    pub fn remove_cached(&self, bytes: usize) {
        self.taken_from_pool.fetch_sub(bytes, Relaxed);
    }

    #[inline]
    fn raise(&self, account: Account, bytes: usize) {
        self.in_use[account as usize].fetch_add(bytes, Relaxed);
        let of_pool = self.of([Account::Pool, Account::PoolScratch]);
        let all = of_pool + self.of([Account::Other, Account::OtherScratch]);
        for (peak, now) in [(&self.pool_peak, of_pool), (&self.peak, all)] {
            if now > peak.load(Relaxed) {
                peak.fetch_max(now, Relaxed);
            }
        }
    }

    #[inline]
    fn of(&self, [a, b]: [Account; 2]) -> usize {
        self.in_use[a as usize].load(Relaxed) + self.in_use[b as usize].load(Relaxed)
    }

    pub fn live(&self) -> usize {
        self.of([Account::Pool, Account::Other])
    }

    pub fn scratch(&self) -> usize {
        self.of([Account::PoolScratch, Account::OtherScratch])
    }

    pub fn cached(&self) -> usize {
        let in_use = self.in_use[Account::Pool as usize].load(Relaxed);
        self.taken_from_pool.load(Relaxed).saturating_sub(in_use)
    }

    /// The dropped blocks that the driver counts as used: cached and held ones.
    pub fn unfreed(&self) -> usize {
        self.cached() + self.held.load(Relaxed)
    }

    /// The most of `live` and `scratch` together, since the last reset.
    pub fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    pub fn reset_peak(&self) {
        self.peak.store(self.live() + self.scratch(), Relaxed);
    }

    /// The most that was ever in use of the context's own pool.
    pub fn pool_peak(&self) -> usize {
        self.pool_peak.load(Relaxed)
    }
}

/// Counts some bytes as in use until it is dropped.
pub(crate) struct Charge(Arc<RawContext>, Account, usize);

impl Charge {
    pub fn new(context: &Arc<RawContext>, account: Account, bytes: usize) -> Self {
        context.ledger.add(account, bytes);
        Self(context.clone(), account, bytes)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.ledger.remove(self.1, self.2);
    }
}

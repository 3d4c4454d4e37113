//! Where a context's device memory is, and what is done when it runs out.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::ContextState;
use crate::alloc::{DeferredFree, OVERFLOWS_BETWEEN_SWEEPS, Pool, release_cached};
use crate::base::{Error, ErrorKind, Result};
use crate::driver::{PendingWork, process};
use crate::sync::{Cut, SyncPoint};

/// An allocation that waits for memory polls, since it can't know which stream will be the first to free enough.
const POLLING_PERIOD: Duration = Duration::from_micros(100);

/// Where a device's memory is, in bytes, from [`Context::memory_usage`](crate::Context::memory_usage).
///
/// `live`, `graphs`, `cached`, `outside` and `free` add up to `total`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUsage {
    /// In this context's buffers and arrays, other than those that a capture allocated. A dropped
    /// buffer counts for as long as a graph uses it. Managed and imported memory do not count.
    pub live: usize,
    /// Allocated during captures: the graphs' scratch memory and their outputs.
    pub graphs: usize,
    /// Dropped, and kept for reuse by the block cache or by a pool that cudrive created.
    pub cached: usize,
    /// Held by anything else: other processes, libraries and contexts, loaded code, and the driver
    /// itself.
    pub outside: usize,
    /// Not in use at all.
    pub free: usize,
    /// The device's memory.
    pub total: usize,
    /// The most that `live` and `graphs` have been together since the last
    /// [reset](crate::Context::reset_peak_memory).
    pub peak: usize,
}

/// What an allocation needs.
#[derive(Clone, Copy)]
pub(crate) enum Need<'a> {
    /// From that pool, or from none.
    Device(Option<&'a Arc<Pool>>),
    /// Names the kind. Device memory does not help it.
    Host(&'static str),
}

impl ContextState {
    /// Runs `allocate`, after releasing what is due. If memory runs out, makes room and tries again.
    #[inline]
    pub fn make_room_for<R>(
        &self,
        bytes: usize,
        need: Need<'_>,
        allocate: impl FnMut() -> Result<R>,
    ) -> Result<R> {
        process::check_usable()?;
        self.raw.collect_deferred();
        self.retry_if_short(bytes, need, allocate)
    }

    #[inline]
    pub(super) fn retry_if_short<R>(
        &self,
        bytes: usize,
        need: Need<'_>,
        mut allocate: impl FnMut() -> Result<R>,
    ) -> Result<R> {
        // A pool would reserve the whole device before it gave up.
        let is_hopeless = bytes > self.raw.total_bytes && matches!(need, Need::Device(_));
        let error = match if is_hopeless { Err(out_of_memory()) } else { allocate() } {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => error,
            outcome => return outcome,
        };
        let mut allocated = None;
        self.retry(error, bytes, need, &mut || allocate().map(|done| allocated = Some(done)))?;
        Ok(allocated.expect("a retry succeeds only when an allocation has"))
    }

    #[cold]
    fn retry(
        &self,
        mut error: Error,
        bytes: usize,
        need: Need<'_>,
        allocate: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let is_hopeless = bytes > self.raw.total_bytes && matches!(need, Need::Device(_));
        let mut is_worth_a_try = !is_hopeless;
        while is_worth_a_try {
            self.release_idle(need)?;
            error = match allocate() {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => error,
                outcome => return outcome,
            };
            // A pool keeps all that it took for a request that failed.
            self.release_idle(need)?;
            let awaited = self.work_that_may_free(bytes, need)?;
            is_worth_a_try = !awaited.is_empty();
            while is_worth_a_try && !awaited.iter().any(|work| work.poll()) {
                std::thread::sleep(POLLING_PERIOD);
            }
        }
        Err(self.explain_shortage(error, bytes, need))
    }

    fn release_idle(&self, need: Need<'_>) -> Result<()> {
        self.raw.collect_all_deferred();
        if let Need::Device(pool) = need {
            let holds_memory_here = |other: &&Arc<Self>| {
                other.raw.device == self.raw.device
                    && other.raw.ledger.held.load(Ordering::Relaxed) > 0
            };
            Self::all()
                .iter()
                .filter(holds_memory_here)
                .for_each(|other| other.flush_steps(Cut::Free));
            self.release_caches(true)?;
            let mut pools = self.pools();
            // Another library's pool is trimmed only of what this request left there.
            pools.extend(
                pool.filter(|pool| !pools.iter().any(|own| Arc::ptr_eq(own, pool))).cloned(),
            );
            pools.iter().try_for_each(|pool| pool.trim(0))?;
        }
        Ok(())
    }

    /// The unfinished work after which enough memory may be free. Each has an event to poll.
    fn work_that_may_free(
        &self,
        bytes: usize,
        need: Need<'_>,
    ) -> Result<Vec<Arc<dyn PendingWork>>> {
        let mut awaited = self.raw.deferred_work_that_may_free();
        let Need::Device(pool) = need else { return Ok(awaited) };
        let usage = self.memory_usage()?;
        if bytes > usage.total - usage.outside
            || pool.is_some_and(|pool| pool.limit.is_some_and(|limit| bytes > limit))
        {
            return Ok(Vec::new());
        }
        let mut frees = Vec::<SyncPoint>::new();
        let mut deferred = DeferredFree::all_in(&self.raw);
        match pool.filter(|pool| pool.limit.is_some() && bytes <= usage.free) {
            // The driver itself waits for the frees that are enqueued to a full pool.
            Some(full) => deferred.retain(|free| free.is_from(full)),
            None if bytes > usage.free + usage.cached && awaited.is_empty() => deferred.clear(),
            None => {
                frees.extend(self.queues().iter().filter_map(|queue| queue.clock.last_free()));
                frees.extend(self.pools().iter().flat_map(|pool| pool.frees.pending()));
            }
        }
        frees.extend(deferred.iter().flat_map(|free| free.uses.iter().cloned()));
        // The driver counts a free as done once the host has waited for an event after it.
        frees.retain(|free| !free.is_known_finished() && free.marker().is_ok());
        awaited.extend(frees.into_iter().map(|free| Arc::new(free) as Arc<dyn PendingWork>));
        Ok(awaited)
    }

    fn explain_shortage(&self, error: Error, bytes: usize, need: Need<'_>) -> Error {
        let (Need::Device(pool), Ok(usage)) = (need, self.memory_usage()) else {
            let kind = if let Need::Host(kind) = need { kind } else { "device" };
            return error.prefix(format_args!("cannot allocate {bytes} bytes of {kind} memory"));
        };
        let MemoryUsage { live, graphs, cached, outside, free, total, .. } = usage;
        let limit = pool.and_then(|pool| pool.limit);
        let pool = limit
            .map_or_else(String::new, |limit| format!(" from a pool that is limited to {limit}"));
        error.prefix(format_args!(
            "cannot allocate {bytes} bytes of device memory{pool}, with {free} of {total} free \
             ({live} live, {cached} cached, {graphs} held by graphs, {outside} outside cudrive)"
        ))
    }

    pub fn memory_usage(&self) -> Result<MemoryUsage> {
        process::check_usable()?;
        self.raw.collect_all_deferred();
        let (free, total) = self.memory_info()?;
        let idle =
            |pool: &Arc<Pool>| pool.stats().map(|stats| stats.reserved.saturating_sub(stats.used));
        let (ledger, cached) =
            (&self.raw.ledger, self.pools().iter().map(idle).sum::<Result<usize>>()?);
        let (live, graphs) = (ledger.live(), ledger.scratch());
        let outside = total.saturating_sub(free + live + graphs + cached);
        Ok(MemoryUsage { live, graphs, cached, outside, free, total, peak: ledger.peak() })
    }

    /// Frees every stream's cached blocks, or only those of sizes that have gone out of use.
    pub fn release_caches(&self, takes_all: bool) -> Result<()> {
        process::check_usable()?;
        self.raw.ledger.cache_overflows.store(0, Ordering::Relaxed);
        let queues = if self.raw.ledger.unfreed() > 0 { self.queues() } else { Vec::new() };
        queues.iter().try_for_each(|queue| release_cached(&queue.clock, takes_all))
    }

    /// Call before an allocation that the cache could not serve.
    #[inline]
    pub(super) fn sweep_caches_if_full(&self) -> Result<()> {
        match self.raw.ledger.cache_overflows.load(Ordering::Relaxed) {
            ..OVERFLOWS_BETWEEN_SWEEPS => Ok(()),
            _ => self.release_caches(false),
        }
    }
}

#[cold]
fn out_of_memory() -> Error {
    Error::from_code(crate::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY, None)
}

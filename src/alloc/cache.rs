//! The block cache: small blocks of the context's pool that were dropped, kept for their stream's next allocations.
//!
//! A block is cached only where it could have been freed in stream order, and the same stream gets it back. So its
//! next buffer needs no more ordering than one from the driver. Blocks are never split, so each is still something
//! that `cuMemFreeAsync` takes. Only a step or a stream of ever new sizes rounds them, so elsewhere the emulator still sees
//! an overrun by one byte.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::deferred_free::{Source, free_on};
use super::{DeferredFree, Kind, RawMemory};
use crate::base::{Block, Result};
use crate::driver::{Owned, PendingWork, RawContext};
use crate::sync::{Cut, LockedClock, Status, StreamClock, SyncPoint};

/// A larger block goes back to the driver, whose time is small beside the work on such a buffer.
pub(crate) const LARGEST_CACHED: usize = 4 << 20;
/// A stream that has cached more sizes than this seldom asks for exactly one of them again.
const MOST_EXACT_SIZES: usize = 128;
/// The cache is swept after this many blocks have found it full.
pub(crate) const OVERFLOWS_BETWEEN_SWEEPS: usize = 64;
const DEFAULT_LIMIT: usize = 64 << 20;

/// Sets the cache's limit, or with none its default. It stays off if the environment or an emulator checks every free.
pub(crate) fn set_cache_limit(context: &RawContext, bytes: Option<usize>) {
    let is_checked = context.checks_all || context.driver.checker().is_some();
    let limit = if is_checked { 0 } else { bytes.unwrap_or(DEFAULT_LIMIT) };
    context.ledger.cache_limit.store(limit, Ordering::Relaxed);
}

/// Rounds up by at most a sixteenth, so that a length which changes from step to step still finds its block.
pub(crate) fn size_class(context: &RawContext, bytes: usize) -> usize {
    match bytes <= LARGEST_CACHED.min(context.ledger.cache_limit.load(Ordering::Relaxed)) {
        true => bytes.next_multiple_of(1 << bytes.ilog2().saturating_sub(4)),
        false => bytes,
    }
}

/// Takes over a buffer's block if there is room. `stream` allocated it, and follows all of its uses.
#[inline(always)]
pub(super) fn try_keep(stream: &mut LockedClock<'_>, block: Block, bytes: usize) -> bool {
    let (ledger, epoch) = (&stream.clock.context.ledger, stream.clock.epoch());
    if bytes > LARGEST_CACHED || ledger.cache_limit.load(Ordering::Relaxed) < bytes {
        return false;
    }
    if stream.cached.sizes() > MOST_EXACT_SIZES {
        stream.clock.rounds_blocks.store(true, Ordering::Relaxed);
    }
    let fits = stream.cached.has_room() && ledger.try_cache(bytes);
    if fits {
        stream.cached.put(bytes, block, epoch);
    } else {
        let weight = if stream.cached.is_due_for_a_sweep() { OVERFLOWS_BETWEEN_SWEEPS } else { 1 };
        ledger.cache_overflows.fetch_add(weight, Ordering::Relaxed);
    }
    fits
}

/// Frees all of a stream's cached blocks, or only those of sizes that have gone out of use. It skips a stream on
/// which the driver has blocked another thread.
pub(crate) fn release_cached(clock: &Arc<StreamClock>, takes_all: bool) -> Result<()> {
    let Some(mut stream) = clock.lock_unless_blocked() else { return Ok(()) };
    if takes_all && stream.held.bytes > 0 {
        stream.flush(Cut::Free);
    }
    let taken = take_cached(&mut stream, takes_all);
    drop(stream);
    taken.release()
}

/// Blocks that have left the cache, each with its size.
#[must_use]
pub(crate) struct Uncached(Vec<(u64, usize)>, SyncPoint);

pub(crate) fn take_cached(stream: &mut LockedClock<'_>, takes_all: bool) -> Uncached {
    Uncached(
        stream.cached.sweep(takes_all),
        SyncPoint { clock: stream.clock.clone(), epoch: stream.cached.epoch },
    )
}

impl Uncached {
    /// The stream's lock is not held.
    pub fn release(self) -> Result<()> {
        let Self(blocks, last_use) = self;
        // The driver trims only what was freed on a stream that the host has then waited for.
        let is_idle = blocks.is_empty() || last_use.poll();
        let (clock, mut outcome) = (&last_use.clock, Ok(()));
        for (address, bytes) in blocks {
            clock.context.ledger.remove_cached(bytes);
            // SAFETY: the cache was the block's owner.
            let memory =
                unsafe { Owned::new(&clock.context, RawMemory { address, kind: Kind::Pool }) };
            if !is_idle {
                outcome = outcome.and(free_if_live(clock, &memory));
            }
            if !memory.is_disowned() {
                DeferredFree::begin(
                    memory,
                    bytes,
                    vec![last_use.clone()],
                    clock.clone(),
                    Source::Context,
                );
            }
        }
        outcome
    }
}

/// Disowns `memory` if it enqueues the free.
fn free_if_live(clock: &Arc<StreamClock>, memory: &Owned<RawMemory>) -> Result<()> {
    let _current = clock.context.enter()?;
    let Some(mut stream) = clock.lock_unless_blocked() else { return Ok(()) };
    if stream.status != Status::Live || stream.is_captured_by_others()? {
        return Ok(());
    }
    memory.disown();
    // SAFETY: this was the memory's owner, and a cached block's stream follows all of its uses.
    unsafe { free_on(&mut stream, memory.address, None) }
}

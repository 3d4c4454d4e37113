//! Blocks of the context's pool that were dropped in a step and that the block cache has no room for.
//!
//! Their frees must follow the step's backlog. Flushing for each would leave nothing for a graph, so they are held
//! until the next flush, and serve requests of their own size meanwhile.

use std::sync::atomic::Ordering::Relaxed;

use super::deferred_free::free_on;
use crate::base::Block;
use crate::driver::{Account, report};
use crate::sync::{Cut, LockedClock};

/// Holding blocks raises the peak by at most this fraction of them.
const EXCESS_DIVISOR: usize = 32;

/// Takes over a buffer's block, if there is a backlog. `stream` allocated it, and follows all of its uses.
pub(super) fn try_hold(stream: &mut LockedClock<'_>, block: Block, bytes: usize) -> bool {
    let ledger = &stream.clock.context.ledger;
    // With the cache off, each free is to be seen where the program has it.
    let may_hold = stream.has_backlog() && ledger.cache_limit.load(Relaxed) > 0;
    if may_hold {
        ledger.remove(Account::Pool, bytes);
        ledger.held.fetch_add(bytes, Relaxed);
        stream.held.bins.put(bytes, block, 0);
        stream.held.bytes += bytes;
    }
    may_hold
}

pub(super) fn take_held(stream: &mut LockedClock<'_>, bytes: usize) -> Option<Block> {
    let (block, ledger) = (stream.held.bins.take(bytes)?, &stream.clock.context.ledger);
    stream.held.bytes -= bytes;
    ledger.held.fetch_sub(bytes, Relaxed);
    ledger.add(Account::Pool, bytes);
    Some(block)
}

/// Call before the driver allocates `bytes`, which the held blocks would have served if they were free.
pub(crate) fn free_held_unless_negligible(stream: &mut LockedClock<'_>, bytes: usize) {
    if stream.held.bytes > 0 {
        stream.held.excess_bytes = stream.held.excess_bytes.saturating_add(bytes);
        if stream.held.excess_bytes > stream.held.bytes / EXCESS_DIVISOR {
            stream.flush(Cut::Free);
        }
    }
}

/// # Safety
/// The backlog has just been enqueued. The context is current in the relaxed capture mode.
pub(crate) unsafe fn free_held(stream: &mut LockedClock<'_>) {
    stream.held.excess_bytes = 0;
    let bytes = std::mem::take(&mut stream.held.bytes);
    if bytes > 0 {
        stream.clock.context.ledger.held.fetch_sub(bytes, Relaxed);
        for (address, _) in stream.held.bins.sweep(true) {
            // SAFETY: the stream owned the block, and now follows all of its uses.
            report(unsafe { free_on(stream, address, None) });
        }
    }
}

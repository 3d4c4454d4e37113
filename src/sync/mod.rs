//! Order between streams. This layer knows no buffer, kernel or graph.
//!
//! - A [`StreamClock`] follows one stream. Its *epoch* ends whenever an event is recorded on the stream or
//!   the host waits for it. So a [`SyncPoint`], a stream and an epoch, stands for the work enqueued so far.
//! - A [`HazardTracker`] follows one region of memory, and has the sync points of its unfinished uses.
//! - [`LockedClock::order`] makes a stream wait for each conflicting use that it has not waited for
//!   yet, and notes the new use. The caller holds the stream's lock until the work is enqueued, and an epoch
//!   ends only under that lock. So an event covers every use that was noted before it.
//! - Work that takes user code or many calls to enqueue can't hold the stream's lock. It takes a *range lock*,
//!   which keeps other threads off its bytes. The use is noted when the range lock ends.

mod caches;
mod clock;
mod hazards;
mod order;
mod pending;
mod vector_clock;
mod waiting;

// `tests/loom.rs` gives `caches.rs` other atomics by this name.
use std::sync::atomic;

pub(crate) use self::clock::{LockedClock, Status, StreamClock, SyncPoint};
pub(crate) use self::hazards::{HazardTracker, Use};
pub(crate) use self::vector_clock::VectorClock;
pub(crate) use self::waiting::confirm_reached;

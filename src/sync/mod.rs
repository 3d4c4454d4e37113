//! Order between streams. This layer knows no buffer, kernel or graph.
//!
//! - A [`StreamClock`] follows one stream. Its *epoch* ends whenever an event is recorded on the stream or
//!   the host waits for it. So a [`SyncPoint`], a stream and an epoch, stands for the work enqueued so far.
//! - A [`HazardTracker`] follows one region of memory, and has the sync points of its unfinished uses.
//! - [`LockedClock::order`] makes a stream wait for each conflicting use that it has not waited for
//!   yet, and notes the new use. The caller holds the stream's lock until the work is enqueued, and an epoch
//!   ends only under that lock. So an event covers every use that was noted before it.
//! - A [`Marker`] is an event that ends an epoch. One that is recorded only when somebody asks covers the
//!   stream's later work too. So a stream that others wait for records markers right after its work: see `demand`.
//! - Work that takes user code or many calls to enqueue can't hold the stream's lock. It takes a *range lock*,
//!   which keeps other threads off its bytes. The use is noted when the range lock ends.
//! - In a step of a `GraphCache`, work is noted at once and reaches the driver later: see `backlog`.
//!
//! The driver may block while a stream's lock is held. So markers, the log of waits and the trackers have locks
//! of their own, and a query or a drop does without the stream's lock if it can't get it soon.

mod backlog;
mod brief;
mod caches;
mod claims;
mod clock;
mod demand;
mod hazards;
mod markers;
mod order;
mod pending;
mod wait_log;
mod waiting;
mod watch;

// `tests/loom.rs` gives `caches.rs` other atomics by this name.
use std::sync::atomic;

pub(crate) use self::backlog::{Backlog, Cut};
pub(crate) use self::brief::interrupt_brief_captures;
pub(crate) use self::claims::Barred;
pub(crate) use self::clock::{LockedClock, Status, StreamClock, SyncPoint};
pub(crate) use self::hazards::{HazardTracker, Use};
pub(crate) use self::markers::Marker;
pub(crate) use self::order::Visit;
pub(crate) use self::pending::{Footprint, Replays};
pub(crate) use self::waiting::confirm_reached;
pub(crate) use self::watch::{Watcher, fail_watch, stop_watching_event};

//! Orders conflicting uses of memory across streams, and gives captures what they touch.
//!
//! Every operation takes a [`Turn`] on its stream, naming the bytes that it reads and writes:
//!
//! - A [`StreamClock`] follows one stream. Its *epoch* advances whenever an event is recorded on it or
//!   the host waits for it, so a [`SyncPoint`] (a timeline and an epoch) stands for work queued so far.
//! - A [`HazardTracker`] follows one allocation, stamped with the marks of its unfinished uses.
//! - A turn waits for each conflicting mark that its stream has not waited for yet, and stamps its
//!   own. It holds the stream's lock until the work is queued, and an epoch advances only under that
//!   lock: so an event covers all work stamped before it.
//! - Work that takes user code or many calls to queue gets a *loan* instead of the lock. That keeps
//!   other threads off its bytes, and is stamped when it ends.
//! - Under capture, a [`CaptureSession`] does the same with timelines and trackers of its own.
//! - [`Retired`] holds what is dropped while the device may still use it.
//!
//! Locks are taken in this order: timelines (by address), an event, a recording, a tracker.

mod access;
mod clock;
mod extent;
mod few;
mod footprint;
mod recording;
mod retired;
mod shortcut;
mod stamps;
mod tracker;
mod turn;
mod waiting;
mod work;

pub(crate) use self::access::Access;
pub(crate) use self::clock::{OwnedEvent, StreamClock, SyncPoint, VectorClock, create_event};
pub(crate) use self::extent::Extent;
pub(crate) use self::footprint::{Footprint, KeptSet, KernelUse, Needs};
pub(crate) use self::recording::{CaptureSession, Scratch, refuse_if_captured};
pub(crate) use self::retired::{Retained, Retired};
pub(crate) use self::tracker::{Claim, HazardTracker};
pub(crate) use self::turn::Turn;
pub(crate) use self::waiting::confirm_reached;
pub(crate) use self::work::{Capturable, Work};

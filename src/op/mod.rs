//! Operations as values: what each one touches and keeps, and how it becomes a driver call, a node or a patch.
//!
//! An operation borrows its parts and lives on the stack. It knows nothing of order or capture: `queue` gives
//! it a [`Target`] on which it may simply enqueue. A new kind needs one file here, and its public method.

mod copy;
mod declare;
mod event;
mod extents;
mod fill;
mod graphics;
mod hints;
mod host_fn;
pub(crate) mod inspect;
mod launch;
mod node;
mod replay;
mod resources;
mod staged;
mod step;
mod summary;
mod value;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub(crate) use self::copy::{BoxCopy, CopyBatch, LinearCopy, have_overlap};
pub(crate) use self::declare::{Allocate, Declare};
pub(crate) use self::event::{EventState, Record, RecordNode, Wait, wait_node};
pub(crate) use self::extents::Extents;
pub(crate) use self::fill::{Fill, Memset};
pub(crate) use self::graphics::{Semaphore, SemaphoreOp, SemaphoreVerb, SetMapped};
pub(crate) use self::hints::{Prefetch, SetCachePolicy};
pub(crate) use self::host_fn::{Callback, HostFn};
pub use self::launch::{Arg, Dim3, LaunchConfig};
pub(crate) use self::launch::{
    Element, Function, Launch, Shape, Signature, describe, probe_params,
};
pub(crate) use self::node::{NodeOp, NodeParams, OwnedOp};
pub(crate) use self::replay::{OwnedExec, Preload, Replay, instantiate};
pub(crate) use self::resources::{GraphResources, KernelUse, Resources};
pub(crate) use self::staged::{
    DOWNLOAD, FileRange, Piece, Slot, StagedDownload, StagedUpload, UPLOAD, known_length,
    move_pieces, prefer_huge_pages,
};
pub(crate) use self::step::{
    CapturedWork, ChunkGraph, Explain, Listable, ListedUpload, Movers, OpList, Repeat, SingleGraphs,
};
use self::step::{Move, Source};
pub(crate) use self::summary::ReplaySummary;
pub(crate) use self::value::{WaitValue, WriteValue};
use crate::alloc::Access;
use crate::base::Result;
use crate::driver::{Current, RawContext, call};
use crate::sync::{Cut, LockedClock, StreamClock};
use crate::sys::CUstream;

/// Work for a stream. Making a value whose work safe code can't vouch for, such as a launch, is `unsafe`.
pub(crate) trait Op {
    /// False if it takes the device no time, so that an event after it is as good as one before it.
    const IS_WORK: bool = true;
    /// False skips `check`, and the check that no write is to read-only memory.
    const NEEDS_CHECKS: bool = true;
    /// Why a step's backlog is flushed before it, if it is not listed. None if it may overtake the backlog.
    const CUT: Option<Cut> = Some(Cut::Other);

    fn info(&self) -> OpInfo;

    /// All bytes that the work reads or writes.
    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        std::iter::empty()
    }

    /// Whether there is nothing to do. The operation then succeeds with no driver call.
    fn is_empty(&self) -> bool {
        false
    }

    /// Refuses what `context`'s streams can't run.
    fn check(&self, context: &RawContext) -> Result<()> {
        self.accesses().try_for_each(|access| access.region().check_visible(context, "the buffer"))
    }

    /// Adds what a graph must keep for the work, beyond the buffers of its accesses.
    fn add_resources(&self, _resources: &mut Resources) {}

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()>;

    /// The form in which a step can list it, in place of `enqueue`.
    fn as_listable(&self) -> Option<Listable<'_>> {
        None
    }
}

#[derive(Clone, Copy)]
pub(crate) struct OpInfo {
    /// As in "cannot {name}".
    pub name: &'static str,
    pub capture: CaptureSupport,
    pub nodes: Nodes,
}

/// Which captures an operation may be part of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CaptureSupport {
    /// Also another library's, which owns none of the memory.
    AnyCapture,
    OwnCapture,
    /// With what to do instead.
    Refused(&'static str),
}

/// What an operation adds to a captured graph.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Nodes {
    None,
    One,
    /// It is work, but no single node stands for it.
    Several,
}

impl OpInfo {
    pub const fn new(name: &'static str, capture: CaptureSupport, nodes: Nodes) -> Self {
        Self { name, capture, nodes }
    }

    pub const fn not_capturable(name: &'static str, remedy: &'static str) -> Self {
        Self::new(name, CaptureSupport::Refused(remedy), Nodes::None)
    }
}

/// A locked stream, in its context, that follows every use which the operation conflicts with.
pub(crate) struct Target<'a> {
    pub stream: LockedClock<'a>,
    pub cu: Current,
    pub mode: Mode,
    /// The stream's place in the capture, if the mode is [`Mode::Captured`].
    pub capture: Option<&'a CaptureView>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    Direct,
    Captured,
    /// Other code is capturing the stream.
    ForeignCapture,
}

/// As much of a capture as an event needs to know.
pub(crate) struct CaptureView {
    /// Shared by all of the capture's streams, so its address names the capture.
    pub is_live: Arc<AtomicBool>,
    /// Orders the stream's captured work, which must not change the stream's own clock.
    pub clock: Arc<StreamClock>,
}

impl Target<'_> {
    /// # Safety
    /// The two ranges are live and apart, and the operation declares or owns them.
    #[inline]
    unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { call!(self.cu, cuMemcpyAsync(to, from, bytes, self.raw())) }
    }

    #[inline]
    pub fn raw(&self) -> CUstream {
        self.stream.clock.raw()
    }

    /// Gives `action` the clock that orders this work.
    fn with_clock<R>(&mut self, action: impl FnOnce(&mut LockedClock<'_>) -> R) -> R {
        match self.capture {
            Some(capture) => action(&mut capture.clock.lock()),
            None => action(&mut self.stream),
        }
    }

    /// Call after a wait on an event that other code may have recorded in a capture, which the stream has then joined.
    fn notice_foreign_capture(&self) -> Result<()> {
        if self.mode == Mode::Direct && self.stream.ask_if_captured()? {
            self.stream.clock.share_raw_handle();
        }
        Ok(())
    }
}

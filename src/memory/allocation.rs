//! A block and its uses, and the ways in which it is freed.

use std::sync::{Arc, Weak};

use super::block::{ALIGNMENT, Block, Kind};
use crate::context::{ContextCore, Owned};
use crate::driver::release::{release, report};
use crate::driver::{call, process};
use crate::error::error;
use crate::order::{Mark, Scratch, Timeline, Tracker};
use crate::{ErrorKind, Result};

/// Shared by the slice that the user holds and by every graph that touches it.
pub(crate) struct Allocation {
    pub tracker: Tracker,
    address: u64,
    /// None if it has no bytes.
    block: Option<Owned<Block>>,
    /// The stream that it is freed on.
    home: Option<Arc<Timeline>>,
    /// Where it goes for reuse, while the capture that made it lasts.
    pub(super) scratch: Weak<Scratch>,
}

/// The bytes in `len` elements, if that can be allocated at all.
pub(super) fn byte_count<T>(len: usize) -> Result<usize> {
    let (size, align, name) = (size_of::<T>(), align_of::<T>(), std::any::type_name::<T>());
    if align > ALIGNMENT {
        return Err(error!(
            InvalidInput,
            "{name} is aligned to {align} bytes, and memory to {ALIGNMENT}"
        ));
    }
    let bytes = len.checked_mul(size).filter(|&bytes| isize::try_from(bytes).is_ok());
    bytes.ok_or_else(|| {
        error!(InvalidInput, "{len} elements of {name} are more bytes than can exist")
    })
}

impl Allocation {
    pub(super) fn new(
        block: Option<Owned<Block>>,
        bytes: usize,
        home: Option<&Arc<Timeline>>,
    ) -> Self {
        let address = block.as_ref().map_or(0, |block| block.address);
        Self {
            tracker: Tracker::new(bytes),
            address,
            block,
            home: home.cloned(),
            scratch: Weak::new(),
        }
    }

    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.tracker.whole(false).extent.end
    }

    pub fn is_pinned(&self) -> bool {
        self.block.as_ref().is_some_and(|block| block.kind == Kind::Pinned)
    }

    /// The context whose streams alone can address it, if there is such a limit.
    #[inline]
    pub fn confined_to(&self) -> Option<&ContextCore> {
        self.block
            .as_ref()
            .filter(|block| block.kind != Kind::Pinned)
            .map(|block| &**block.context())
    }

    #[inline]
    pub fn check_reachable(&self, user: &ContextCore, what: impl std::fmt::Display) -> Result<()> {
        self.confined_to().map_or(Ok(()), |own| own.check_same(user, what))
    }

    /// As dropping it, but returns the error.
    pub(super) fn free(mut self) -> Result<()> {
        self.free_block()
    }

    /// Blocks until its uses so far have finished.
    pub(super) fn wait_for_uses(&self) -> Result<()> {
        self.uses().iter().try_for_each(Mark::wait)
    }

    pub(super) fn wait_and_free(mut self) -> Result<()> {
        self.wait_for_uses()?;
        self.block.take().map_or(Ok(()), Owned::destroy_now)
    }

    /// The declared uses, and whatever else was queued on its own stream.
    fn uses(&self) -> Vec<Mark> {
        self.home.iter().map(Timeline::mark).chain(self.tracker.whole(true).conflicts()).collect()
    }

    /// Nothing refers to it any more.
    fn free_block(&mut self) -> Result<()> {
        let Some(block) = self.block.take() else { return Ok(()) };
        let mut outcome = Ok(());
        if let (Kind::Pool, Some(home)) = (block.kind, &self.home) {
            match home.turn_to_free(self.tracker.whole(true)) {
                Ok(Some(turn)) => {
                    let (block, _context) = block.into_parts();
                    // SAFETY: this was its last owner, and the turn follows all of its uses.
                    return unsafe { call!(turn, cuMemFreeAsync(block.address, turn.stream())) };
                }
                Ok(None) => {}
                Err(error)
                    if matches!(error.kind(), ErrorKind::Busy | ErrorKind::RefusedInCapture) => {}
                Err(error) => outcome = Err(error),
            }
        }
        let mut marks = self.uses();
        if block.kind != Kind::Pool {
            // The driver's own free would wait as long, but its header does not promise to.
            marks.retain(|mark| !mark.outlast());
        }
        if marks.is_empty() {
            return outcome.and(block.destroy_now());
        }
        block.context().clone().retired.push(marks, Arc::new(block));
        outcome
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // It is large, so it is moved only if it must be.
        if process::may_call_driver() {
            report(self.free_block());
        } else if self.block.is_some() {
            let allocation = std::mem::replace(self, Self::new(None, 0, None));
            release(move || allocation.free());
        }
    }
}

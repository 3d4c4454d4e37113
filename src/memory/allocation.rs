//! Memory and its uses, and the ways in which it is freed.

use std::sync::{Arc, Weak};

use super::block::{ALIGNMENT, Kind, RawMemory};
use super::{PeerSet, Pool, Visibility};
use crate::context::{Owned, RawContext};
use crate::driver::release::{report, run_or_defer};
use crate::driver::{Raw, call, process};
use crate::error::error;
use crate::order::{HazardTracker, Retained, Scratch, StreamClock, SyncPoint};
use crate::sys::{CUctx_st, Driver};
use crate::{ErrorKind, Result};

/// Shared by the slice that the user holds and by every graph that touches it.
pub(crate) struct Region {
    pub tracker: HazardTracker,
    pub is_read_only: bool,
    address: u64,
    /// Where guards find it, or zero if the host can't reach it.
    pub host_address: u64,
    reach: Visibility,
    /// The context whose streams can always address it, or null if all can.
    native_to: Raw<CUctx_st>,
    backing: Backing,
    /// The user's pool that it is from.
    pool: Option<Arc<Pool>>,
    /// Where it goes for reuse, while the capture that made it lasts.
    pub(super) scratch: Weak<Scratch>,
}

enum Backing {
    /// It has no bytes, or has been freed.
    None,
    /// A pool's block, which is freed on its home stream. That has the context.
    Pooled,
    RawMemory(Owned<RawMemory>),
    /// Memory of this context that lasts while its owner does, or that other code keeps alive.
    Foreign(Arc<RawContext>, Option<Retained>),
}

impl Backing {
    #[inline]
    fn context<'a>(&'a self, tracker: &'a HazardTracker) -> Option<&'a RawContext> {
        match self {
            Self::None => None,
            Self::Pooled => tracker.home.as_ref().map(|home| &*home.context),
            Self::RawMemory(block) => Some(block.context()),
            Self::Foreign(context, _) => Some(context),
        }
    }
}

/// The bytes in `len` elements, if that can be allocated at all.
#[inline]
pub(crate) fn byte_count<T>(len: usize) -> Result<usize> {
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

impl Region {
    pub fn empty() -> Self {
        Self::new(0, Backing::None, Visibility::Everyone, HazardTracker::new(0, None))
    }

    /// `home` is the stream whose undeclared work the free follows too.
    pub(super) fn of_block(
        block: Owned<RawMemory>,
        bytes: usize,
        home: Option<&Arc<StreamClock>>,
    ) -> Self {
        Self::new(
            block.address,
            Backing::RawMemory(block),
            Visibility::Peers,
            HazardTracker::new(bytes, home.cloned()),
        )
    }

    /// # Safety
    /// The block is from a pool of `home`'s context, and nothing else frees it.
    #[inline]
    pub unsafe fn pooled(
        address: u64,
        bytes: usize,
        home: &Arc<StreamClock>,
        reach: Visibility,
    ) -> Self {
        Self::new(address, Backing::Pooled, reach, HazardTracker::new(bytes, Some(home.clone())))
    }

    /// # Safety
    /// As for `pooled`, and the block is from `pool`.
    #[inline]
    pub unsafe fn from_pool(
        pool: &Arc<Pool>,
        address: u64,
        bytes: usize,
        home: &Arc<StreamClock>,
    ) -> Self {
        // SAFETY: as the caller promises.
        let mut allocation = unsafe { Self::pooled(address, bytes, home, Visibility::Peers) };
        if pool.grants.is_some() {
            allocation.pool = Some(pool.clone());
        }
        allocation
    }

    /// # Safety
    /// The block is a plain one of `home`'s context, and nothing else frees it.
    pub unsafe fn plain(address: u64, bytes: usize, home: &Arc<StreamClock>) -> Self {
        // SAFETY: as the caller promises.
        Self::of_block(
            unsafe { Owned::new(&home.context, RawMemory { address, kind: Kind::Plain }) },
            bytes,
            Some(home),
        )
    }

    /// `owner` is dropped after its last use.
    ///
    /// # Safety
    /// `context` can use these bytes for as long as `owner` lives or, with none, until their last use ends.
    pub unsafe fn foreign(
        context: &Arc<RawContext>,
        address: u64,
        bytes: usize,
        home: Option<&Arc<StreamClock>>,
        owner: Option<Retained>,
    ) -> Self {
        Self::new(
            address,
            Backing::Foreign(context.clone(), owner),
            Visibility::Nobody,
            HazardTracker::new(bytes, home.cloned()),
        )
    }

    #[inline]
    fn new(address: u64, backing: Backing, reach: Visibility, tracker: HazardTracker) -> Self {
        let native_to =
            Raw(backing.context(&tracker).map_or(std::ptr::null_mut(), RawContext::raw));
        Self {
            tracker,
            is_read_only: false,
            address,
            host_address: 0,
            reach,
            native_to,
            backing,
            pool: None,
            scratch: Weak::new(),
        }
    }

    /// For memory that the host reaches too, at an address that may differ from the device's.
    pub(super) fn on_host(mut self, host: u64, device: u64) -> Self {
        (self.host_address, self.address) = (host, device);
        self
    }

    pub(super) fn visible_to(mut self, reach: Visibility) -> Self {
        if matches!(reach, Visibility::Everyone) {
            self.native_to = Raw::default();
        }
        self.reach = reach;
        self
    }

    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.tracker.whole(false).extent.end
    }

    pub fn is_on_host(&self) -> bool {
        self.host_address != 0
    }

    /// Whether it is device memory from `cuMemAlloc`.
    #[cfg(unix)]
    pub fn is_plain(&self) -> bool {
        matches!(&self.backing, Backing::RawMemory(block) if block.kind == Kind::Plain)
    }

    /// The context that it is device memory of.
    pub fn device_context(&self) -> Option<&RawContext> {
        self.backing.context(&self.tracker).filter(|_| !self.is_on_host())
    }

    #[inline]
    pub fn is_native_to(&self, user: &RawContext) -> bool {
        self.native_to.0 == user.raw() || self.native_to.0.is_null()
    }

    #[inline]
    pub fn is_visible_to(&self, user: &RawContext) -> bool {
        self.is_native_to(user)
            || match &self.reach {
                Visibility::Peers => self.peers().is_some_and(|peers| peers.has(user)),
                Visibility::Granted(grants) => grants.has(user),
                Visibility::Everyone | Visibility::Nobody => false,
            }
    }

    /// A user's pool has peers of its own.
    fn peers(&self) -> Option<&PeerSet> {
        match &self.pool {
            Some(pool) => pool.grants.as_ref(),
            None => self.backing.context(&self.tracker).map(|own| &own.peers),
        }
    }

    #[inline]
    pub fn check_visible(&self, user: &RawContext, what: impl std::fmt::Display) -> Result<()> {
        if self.is_visible_to(user) {
            return Ok(());
        }
        self.backing.context(&self.tracker).map_or(Ok(()), |own| own.check_same(user, what))
    }

    /// Blocks until its uses so far have finished.
    pub(super) fn wait_for_uses(&self) -> Result<()> {
        self.uses().iter().try_for_each(SyncPoint::wait)
    }

    pub(super) fn wait_and_free(mut self) -> Result<()> {
        self.wait_for_uses()?;
        if let Backing::RawMemory(block) = self.take_backing() {
            block.destroy_now()
        } else {
            Ok(())
        }
    }

    /// The declared uses, and whatever else was queued on its own stream.
    fn uses(&self) -> Vec<SyncPoint> {
        let home = self.tracker.home.iter().map(StreamClock::mark);
        home.chain(self.tracker.whole(true).conflicts()).collect()
    }

    /// Whether `cuMemFree` or `cuMemFreeHost` is all that freeing it takes.
    pub(super) fn can_be_given_away(&self) -> bool {
        !matches!(self.backing, Backing::Foreign(..))
    }

    /// Leaves freeing it to other code.
    pub(super) fn give_away(mut self) {
        if let Backing::RawMemory(block) = self.take_backing() {
            block.disown();
        }
    }

    /// Gives up its memory. A pool's block comes back as one that needs no stream to be freed on.
    fn take_backing(&mut self) -> Backing {
        match (std::mem::replace(&mut self.backing, Backing::None), &self.tracker.home) {
            (Backing::Pooled, Some(home)) => {
                let block = RawMemory { address: self.address, kind: Kind::Pool };
                // SAFETY: this was the block's owner.
                Backing::RawMemory(unsafe { Owned::new(&home.context, block) })
            }
            (backing, _) => backing,
        }
    }

    /// As dropping it, but returns the error.
    #[inline]
    pub(super) fn free(&mut self) -> Result<()> {
        // SAFETY: this is its owner, and the turn follows all of its uses.
        let free = |cu: &Driver, stream| unsafe { call!(cu, cuMemFreeAsync(self.address, stream)) };
        let outcome = match (&self.backing, &self.tracker.home) {
            (Backing::None, _) => return Ok(()),
            (Backing::Pooled, Some(home)) => {
                match home.turn_to_free(self.tracker.whole(true), free) {
                    Ok(Some(result)) => {
                        self.pool.iter().for_each(|pool| pool.note_free(home.mark()));
                        self.backing = Backing::None;
                        return result;
                    }
                    Err(error)
                        if !matches!(
                            error.kind(),
                            ErrorKind::Busy | ErrorKind::RefusedInCapture
                        ) =>
                    {
                        Err(error)
                    }
                    _ => Ok(()),
                }
            }
            _ => Ok(()),
        };
        outcome.and(self.free_after_uses())
    }

    #[inline(never)]
    fn free_after_uses(&mut self) -> Result<()> {
        let mut marks = self.uses();
        let block = match self.take_backing() {
            Backing::RawMemory(block) => block,
            Backing::Foreign(context, owner) => {
                owner.into_iter().for_each(|owner| context.retired.push(marks.clone(), owner));
                return Ok(());
            }
            Backing::None | Backing::Pooled => return Ok(()),
        };
        if block.kind != Kind::Pool {
            // The driver's own free would wait as long, but its header does not promise to.
            marks.retain(|mark| !mark.wait_in_drop());
        }
        if marks.is_empty() {
            return block.destroy_now();
        }
        block.context().clone().retired.push(marks, Arc::new((block, self.pool.take())));
        Ok(())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // It is large, so it is moved only if it must be.
        if process::may_call_driver() {
            report(self.free());
        } else if !matches!(self.backing, Backing::None) {
            let mut allocation = std::mem::replace(self, Self::empty());
            run_or_defer(move || allocation.free());
        }
    }
}

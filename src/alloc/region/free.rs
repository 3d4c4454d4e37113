//! The ways in which a region is freed or given away.

use std::sync::Arc;

use super::{Backing, Region};
use crate::alloc::cache::try_keep;
use crate::alloc::deferred_free::{Source, free_on};
use crate::alloc::held::try_hold;
use crate::alloc::{DeferredFree, Kind, RawMemory, Visibility};
use crate::base::{AccessKind, Block, ByteRange, ErrorKind, Result};
use crate::driver::{Account, Holds, Owned, PendingWork, process, report, run_or_defer};
use crate::sync::{StreamClock, SyncPoint, Use};

impl Region {
    /// Blocks until the uses of `range` so far have finished.
    pub(in crate::alloc) fn wait_for_uses(&self, range: ByteRange) -> Result<()> {
        self.uses(range).iter().try_for_each(SyncPoint::wait)
    }

    /// Its uses have finished.
    pub(in crate::alloc) fn free_now(mut self) -> Result<()> {
        if let Backing::Owned(memory) = self.take_backing() { memory.destroy_now() } else { Ok(()) }
    }

    /// The declared uses of `range`, and whatever else was enqueued on the free stream.
    pub(in crate::alloc) fn uses(&self, range: ByteRange) -> Vec<SyncPoint> {
        let mut uses = Use { tracker: &self.hazards, range, kind: AccessKind::Write }.conflicts();
        uses.extend(self.hazards.home.iter().map(StreamClock::sync_point));
        uses
    }

    /// Whether `cuMemFree` or `cuMemFreeHost` is all that freeing it takes.
    pub fn can_be_given_away(&self) -> bool {
        !matches!(self.backing, Backing::Foreign(..))
    }

    /// Leaves freeing it to other code.
    pub fn give_away(mut self) {
        if let Backing::Owned(memory) = self.take_backing() {
            memory.disown();
        }
    }

    /// Gives up its memory. Stream-ordered memory comes back in a form that needs no stream to be freed on.
    fn take_backing(&mut self) -> Backing {
        if let (Some(account), Some(context)) = (self.account.take(), self.context()) {
            context.ledger.remove(account, self.bytes());
        }
        match (std::mem::replace(&mut self.backing, Backing::None), &self.hazards.home) {
            (Backing::Pooled { .. }, Some(stream)) => {
                let memory = RawMemory { address: self.address, kind: Kind::Pool };
                // SAFETY: this was the memory's owner.
                Backing::Owned(unsafe { Owned::new(&stream.context, memory) })
            }
            (backing, _) => backing,
        }
    }

    /// As dropping it, but returns the error.
    #[inline]
    pub fn free(&mut self) -> Result<()> {
        let outcome = self.free_in_stream_order().or_else(|error| match error.kind() {
            ErrorKind::Busy | ErrorKind::RefusedInCapture => Ok(()),
            _ => Err(error),
        });
        if matches!(self.backing, Backing::None) {
            outcome
        } else {
            outcome.and(self.free_after_uses())
        }
    }

    /// Does nothing unless the memory is stream-ordered, and its stream can free it now and without waiting.
    #[inline(always)]
    fn free_in_stream_order(&mut self) -> Result<()> {
        let (&Backing::Pooled { serial }, Some(clock)) = (&self.backing, &self.hazards.home) else {
            return Ok(());
        };
        let whole = self.hazards.whole(AccessKind::Write);
        if self.account == Some(Account::Pool)
            && let Some(mut stream) = clock.try_lock_as_it_is()
            && stream.is_ready()
            && whole.is_cached(&stream)
            && try_keep(&mut stream, Block { serial, address: self.address }, whole.range.len())
        {
            (self.backing, self.account) = (Backing::None, None);
            return Ok(());
        }
        self.free_if_ordered(serial)
    }

    #[inline(never)]
    fn free_if_ordered(&mut self, serial: u64) -> Result<()> {
        let (clock, bytes) =
            (self.hazards.home.as_ref().expect("pool memory has a stream"), self.bytes());
        let Some(mut stream) = clock.lock_for_free(self.hazards.whole(AccessKind::Write))? else {
            return Ok(());
        };
        let block = Block { serial, address: self.address };
        if self.account == Some(Account::Pool)
            && (try_keep(&mut stream, block, bytes) || try_hold(&mut stream, block, bytes))
        {
            (self.backing, self.account) = (Backing::None, None);
            return Ok(());
        }
        let _current = clock.context.enter()?;
        self.account.take().inspect(|&account| clock.context.ledger.remove(account, bytes));
        self.backing = Backing::None;
        // SAFETY: this was the memory's owner, and the stream follows all of its uses.
        unsafe { free_on(&mut stream, self.address, self.pool.as_deref()) }
    }

    #[inline(never)]
    fn free_after_uses(&mut self) -> Result<()> {
        let mut uses = self.uses(ByteRange::new(0, self.bytes()));
        match self.take_backing() {
            Backing::Owned(memory) => {
                if memory.kind != Kind::Pool {
                    // The driver's own free would wait as long, but its header does not promise to.
                    uses.retain(|point| !point.wait_in_drop());
                }
                if uses.is_empty() {
                    return memory.destroy_now();
                }
                let source = match (self.pool.take(), &self.visibility) {
                    (Some(pool), _) => Source::User(pool),
                    (None, Visibility::Peers) => Source::Context,
                    (None, _) => Source::Unknown,
                };
                match self.hazards.home.clone().filter(|_| memory.kind == Kind::Pool) {
                    Some(home) => DeferredFree::begin(memory, self.bytes(), uses, home, source),
                    None => memory.context().clone().drop_after(
                        uses,
                        Arc::new((memory, source)),
                        Holds::PerhapsMemory,
                    ),
                }
            }
            Backing::Foreign(context, Some(owner)) => {
                context.drop_after(uses, owner, Holds::PerhapsMemory)
            }
            _ => {}
        }
        Ok(())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // It is large, so it is moved only if it must be.
        if process::may_call_driver() {
            report(self.free());
        } else if !matches!(self.backing, Backing::None) {
            let mut region = std::mem::replace(self, Self::empty());
            run_or_defer(move || region.free());
        }
    }
}

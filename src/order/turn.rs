//! The one way in which work gets onto a stream.

use std::ops::Deref;
use std::sync::Arc;

use super::timeline::Locked;
use super::{Claim, Extent, Kept, Mark, Patience, Recording, Timeline, refuse_if_captured};
use crate::Result;
use crate::context::Current;
use crate::driver::process::{self, ThreadTag};
use crate::error::error;
use crate::memory::Allocation;
use crate::sys::{CUstream, Driver};

/// Bytes of an allocation that an operation reads or writes.
#[derive(Clone, Copy)]
pub(crate) struct Access<'a> {
    pub allocation: &'a Arc<Allocation>,
    pub extent: Extent,
}

impl<'a> Access<'a> {
    #[inline]
    pub fn address(self) -> u64 {
        self.allocation.address() + self.extent.start as u64
    }

    #[inline]
    pub fn bytes(self) -> usize {
        self.extent.end - self.extent.start
    }

    #[inline]
    fn claim(self) -> Claim<'a> {
        Claim { tracker: &self.allocation.tracker, extent: self.extent }
    }
}

/// Which captures an operation may be part of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Capturable {
    /// Also another library's, which owns none of the memory.
    Always,
    ByThisCrate,
    /// With what to do instead.
    Never(&'static str),
}

/// An operation's name, as in "cannot {name}", and how it goes with capture.
#[derive(Clone, Copy)]
pub(crate) struct Work(pub &'static str, pub Capturable);

/// The right to queue work on a stream, in its context, after every conflicting use.
pub(crate) struct Turn<'a> {
    timeline: &'a Arc<Timeline>,
    locked: Locked<'a>,
    cu: Current,
}

impl Timeline {
    /// Takes a turn. The caller keeps the stream live.
    #[inline]
    pub fn turn<'a, 'b>(
        self: &'a Arc<Self>,
        work: Work,
        accesses: impl IntoIterator<Item = Access<'b>, IntoIter: Clone>,
    ) -> Result<Turn<'a>> {
        let cu = self.context.enter()?;
        let accesses = accesses.into_iter().filter(|access| access.bytes() > 0);
        let locked = self.order(accesses.clone().map(Access::claim), Patience::Wait, |locked| {
            if let Some(recording) = &locked.recording {
                work.check_captured_by(recording)?;
                recording.capture(self, accesses.clone())?;
                Ok(false)
            } else if locked.is_captured_by_others()? {
                work.check_captured_by_others(accesses.clone())?;
                Ok(false)
            } else {
                refuse_if_captured(work.0, accesses.clone())?;
                Ok(true)
            }
        })?;
        Ok(Turn::new(self, locked, cu))
    }

    /// Takes a turn for a free, unless the stream is gone, captured, or lent to another thread.
    pub fn turn_to_free<'a>(self: &'a Arc<Self>, claim: Claim<'_>) -> Result<Turn<'a>> {
        let cu = self.context.enter_relaxed()?;
        let locked = self.order([claim].into_iter(), Patience::GiveUp, |locked| {
            if locked.is_frozen() || locked.is_captured_by_others()? {
                return Err(error!(Busy, "the stream takes no frees"));
            }
            Ok(true)
        })?;
        Ok(Turn::new(self, locked, cu))
    }

    /// Locks the stream and, if `runs_now` says so, orders it after what `claims` conflict with.
    #[inline]
    pub(super) fn order<'a, 'b>(
        self: &'a Arc<Self>,
        claims: impl Iterator<Item = Claim<'b>> + Clone,
        patience: Patience,
        runs_now: impl Fn(&Locked<'_>) -> Result<bool>,
    ) -> Result<Locked<'a>> {
        let mut own = self.lock(patience)?;
        if !runs_now(&own)? {
            return Ok(own);
        }
        let Some(first) = self.settle(claims.clone(), &mut own, &mut [])? else { return Ok(own) };
        drop(own);
        // The streams to wait for stay locked meanwhile, or a busy one could outrun this forever.
        // The stamps of an unfinished attempt only cause waits that were due anyway.
        let mut needed = vec![first];
        loop {
            let (mut own, mut others) = self.lock_with(&needed, patience)?;
            if !runs_now(&own)? {
                return Ok(own);
            }
            let Some(next) = self.settle(claims.clone(), &mut own, &mut others)? else {
                return Ok(own);
            };
            drop((own, others));
            needed.push(next);
            needed.sort_unstable_by_key(Arc::as_ptr);
        }
    }

    #[inline]
    fn settle<'b>(
        self: &Arc<Self>,
        claims: impl Iterator<Item = Claim<'b>>,
        own: &mut Locked<'_>,
        others: &mut [Locked<'_>],
    ) -> Result<Option<Arc<Self>>> {
        let epoch = self.epoch();
        for claim in claims.filter(|claim| !claim.is_stamped(epoch)) {
            if let Some(needed) = claim.settle(self, own, others)? {
                return Ok(Some(needed));
            }
        }
        Ok(None)
    }

    /// Locks `self` and the sorted `others` by address, and holds none while one is lent away.
    fn lock_with<'a, 'b>(
        &'a self,
        others: &'b [Arc<Self>],
        patience: Patience,
    ) -> Result<(Locked<'a>, Vec<Locked<'b>>)> {
        let (before, after) = others.split_at(others.partition_point(|t| Arc::as_ptr(t) < self));
        loop {
            let mut held: Vec<_> = before.iter().map(|other| other.lock_even_if_lent()).collect();
            let own = self.lock_even_if_lent();
            held.extend(after.iter().map(|other| other.lock_even_if_lent()));
            let lent = match held.iter().find(|other| other.is_lent_away()) {
                Some(other) => other.timeline,
                None if own.is_lent_away() => self,
                None => return Ok((own, held)),
            };
            drop((own, held));
            drop(lent.lock(patience)?);
        }
    }
}

impl Work {
    fn check_captured_by(self, recording: &Recording) -> Result<()> {
        let Self(name, capturable) = self;
        if !recording.is_on_this_thread() {
            Err(error!(RefusedInCapture, "cannot {name}: another thread is capturing the stream"))
        } else if let Capturable::Never(remedy) = capturable {
            Err(error!(RefusedInCapture, "cannot {name} during a capture: {remedy}"))
        } else {
            Ok(())
        }
    }

    fn check_captured_by_others<'b>(self, mut all: impl Iterator<Item = Access<'b>>) -> Result<()> {
        // No host guard could hold off the replays of a graph that is not ours.
        if self.1 == Capturable::Always && !all.any(|access| access.allocation.is_pinned()) {
            return Ok(());
        }
        Err(error!(
            RefusedInCapture,
            "cannot {} while other code is capturing the stream: only launches, copies and fills \
             on device memory can be part of its graph",
            self.0
        ))
    }
}

impl<'a> Turn<'a> {
    #[inline]
    pub(super) fn new(timeline: &'a Arc<Timeline>, locked: Locked<'a>, cu: Current) -> Self {
        Self { timeline, locked, cu }
    }

    #[inline]
    pub fn stream(&self) -> CUstream {
        self.timeline.raw()
    }

    /// The capture that this work goes into.
    #[inline]
    pub fn recording(&self) -> Option<&Arc<Recording>> {
        self.locked.recording.as_ref()
    }

    /// Gives the capture, if there is one, something that its graph must own.
    #[inline]
    pub fn keep_if_captured(&self, object: impl FnOnce() -> Kept) {
        if let Some(recording) = self.recording() {
            recording.keep(object());
        }
    }

    /// For a call that the driver counts as unsafe for other streams' captures.
    pub fn relax(&mut self) -> Result<()> {
        self.cu.relax()
    }

    /// This turn's work, and all before it.
    pub fn mark(&self) -> Mark {
        self.timeline.mark()
    }

    /// Gives `action` the timeline that orders this work: the stream's, or its stand-in in a capture.
    pub fn with_clock<R>(
        &mut self,
        action: impl FnOnce(&Arc<Timeline>, &mut Locked<'_>) -> R,
    ) -> R {
        match self.recording().map(|recording| recording.timeline_of(self.timeline)) {
            Some(stand_in) => action(&stand_in, &mut stand_in.lock_even_if_lent()),
            None => action(self.timeline, &mut self.locked),
        }
    }

    pub(super) fn leave_recording(&mut self) {
        self.locked.recording = None;
    }

    /// Runs `work`, which may queue on the stream or use this crate, with other threads kept off
    /// the stream and its context current.
    pub fn lend<R>(mut self, work: impl FnOnce() -> R) -> R {
        struct Loan<'a>(&'a Timeline, Option<ThreadTag>);

        impl Drop for Loan<'_> {
            fn drop(&mut self) {
                if !process::is_forked() {
                    let mut locked = self.0.lock_even_if_lent();
                    locked.lent_to = self.1;
                    locked.wake_sleepers();
                }
            }
        }

        let outer = self.locked.lent_to.replace(ThreadTag::current());
        let Self { timeline, locked, cu: _current } = self;
        drop(locked);
        let _loan = Loan(timeline, outer);
        work()
    }
}

impl Deref for Turn<'_> {
    type Target = Driver;

    #[inline]
    fn deref(&self) -> &Driver {
        &self.cu
    }
}

//! A step's operations as a list, and the graph that stands for one chunk of them.
//!
//! A list holds only kernel launches and captured work of other code. Copies, fills and uploads become launches of the
//! crate's own kernels. So a graph knows memory only by addresses in arguments, and may outlive any buffer.

mod captured;
mod chunk_graph;
mod list;
mod movers;
mod singles;

use std::cell::Cell;
use std::sync::Arc;

pub(crate) use self::captured::CapturedWork;
pub(crate) use self::chunk_graph::ChunkGraph;
pub(crate) use self::list::{Explain, OpList};
pub(crate) use self::movers::Movers;
pub(super) use self::movers::{Move, Source};
pub(crate) use self::singles::SingleGraphs;
use super::{Launch, Op, OpInfo, Target, UPLOAD};
use crate::alloc::Access;
use crate::base::Result;
use crate::driver::RawContext;
use crate::sync::Cut;

pub(crate) enum Listable<'a> {
    Launch(&'a Launch<'a>),
    Move(Move<'a>),
    Captured(&'a Arc<CapturedWork>),
}

/// Other code's work that a step has captured before, and that only a step can do again.
pub(crate) struct Repeat<'a, D> {
    pub work: &'a Arc<CapturedWork>,
    pub declaration: &'a D,
    /// Is set if the step did not list it. Nothing has been enqueued then.
    pub is_declined: &'a Cell<bool>,
}

impl<D: Op> Op for Repeat<'_, D> {
    const IS_WORK: bool = false;
    const CUT: Option<Cut> = Some(Cut::OtherCode);

    fn info(&self) -> OpInfo {
        self.declaration.info()
    }

    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        self.declaration.accesses()
    }

    fn check(&self, context: &RawContext) -> Result<()> {
        self.declaration.check(context)
    }

    fn enqueue(&mut self, _: &mut Target<'_>) -> Result<()> {
        self.is_declined.set(true);
        Ok(())
    }

    fn as_listable(&self) -> Option<Listable<'_>> {
        Some(Listable::Captured(self.work))
    }
}

/// An upload that only a step can make, since it has no staging.
pub(crate) struct ListedUpload<'a> {
    pub source: &'a [u8],
    pub destination: Access<'a>,
    /// Is set if the step did not list it. Nothing has been enqueued then.
    pub is_declined: &'a Cell<bool>,
}

impl Op for ListedUpload<'_> {
    const IS_WORK: bool = false;
    const CUT: Option<Cut> = Some(Cut::Transfer);

    fn info(&self) -> OpInfo {
        UPLOAD
    }

    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        std::iter::once(self.destination)
    }

    fn enqueue(&mut self, _: &mut Target<'_>) -> Result<()> {
        self.is_declined.set(true);
        Ok(())
    }

    fn as_listable(&self) -> Option<Listable<'_>> {
        Some(Listable::Move(Move { from: Source::Host(self.source), to: self.destination }))
    }
}

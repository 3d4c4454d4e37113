//! Operations that enqueue no work of their own.

use std::marker::PhantomData;
use std::sync::Arc;

use super::{Op, OpInfo, Target};
use crate::alloc::{Access, Pool, RawMemory, Region, free_held_unless_negligible};
use crate::base::Result;
use crate::driver::{Account, RawContext};
use crate::sync::{Cut, StreamClock};

/// Orders the stream for some accesses, and does nothing else. Other code does the work, and may have its
/// own way to reach another context's memory.
pub(crate) struct Declare<'a, A>(OpInfo, A, PhantomData<Access<'a>>);

impl<'a, A: Iterator<Item = Access<'a>> + Clone> Declare<'a, A> {
    pub fn new(info: OpInfo, accesses: impl IntoIterator<IntoIter = A>) -> Self {
        Self(info, accesses.into_iter(), PhantomData)
    }
}

impl<'a, A: Iterator<Item = Access<'a>> + Clone> Op for Declare<'a, A> {
    const CUT: Option<Cut> = Some(Cut::OtherCode);
    const IS_WORK: bool = false;

    fn info(&self) -> OpInfo {
        self.0
    }

    #[allow(clippy::map_identity, reason = "it shortens the lifetime")]
    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        // Shortens the lifetime.
        self.1.clone().map(|access| -> Access<'_> { access })
    }

    fn check(&self, _: &RawContext) -> Result<()> {
        Ok(())
    }

    fn enqueue(&mut self, _: &mut Target<'_>) -> Result<()> {
        Ok(())
    }
}

/// Allocates a region from `pool` in the stream's order, or with no pool by `cuMemAlloc`.
pub(crate) struct Allocate<'a> {
    pub pool: Option<&'a Arc<Pool>>,
    pub bytes: usize,
    pub account: Account,
    pub free_stream: &'a Arc<StreamClock>,
    pub region: &'a mut Option<Arc<Region>>,
}

impl Allocate<'_> {
    pub const INFO: OpInfo =
        OpInfo::not_capturable("allocate", "a graph with allocation nodes can't be cloned");
}

impl Op for Allocate<'_> {
    const CUT: Option<Cut> = None;
    const IS_WORK: bool = false;

    fn info(&self) -> OpInfo {
        Self::INFO
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        let Self { bytes, account, free_stream, .. } = *self;
        let reuse = |stream: &mut _| {
            Region::reuse_cached(stream, bytes).or_else(|| Region::reuse_held(stream, bytes))
        };
        *self.region = (account == Account::Pool).then(|| reuse(&mut target.stream)).flatten();
        if self.region.is_none() {
            free_held_unless_negligible(&mut target.stream, bytes);
            target.cu.relax()?;
            *self.region = Some(match self.pool {
                Some(pool) => {
                    Region::allocate(pool, bytes, account, &mut target.stream, free_stream)?
                }
                None => {
                    let memory = RawMemory::plain(&free_stream.context, bytes)?;
                    Arc::new(Region::owning(memory, bytes, Some(free_stream)).counted_as(account))
                }
            });
        }
        Ok(())
    }
}

//! Pool memory that was dropped while its stream could not free it without waiting.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Pool, RawMemory};
use crate::base::{Mutex, Rank, Result};
use crate::driver::{Holds, Owned, RawContext, call};
use crate::sync::{Cut, LockedClock, StreamClock, SyncPoint};

/// A deferred drop. If memory gets short first, the stream waits for the uses after all, and frees it.
pub(crate) struct DeferredFree {
    memory: Mutex<Option<Owned<RawMemory>>>,
    pub bytes: usize,
    pub uses: Vec<SyncPoint>,
    pub home: Arc<StreamClock>,
    source: Source,
}

/// The pool that the memory is from.
pub(crate) enum Source {
    Context,
    User(Arc<Pool>),
    Unknown,
}

impl DeferredFree {
    pub(super) fn begin(
        memory: Owned<RawMemory>,
        bytes: usize,
        uses: Vec<SyncPoint>,
        home: Arc<StreamClock>,
        source: Source,
    ) {
        home.deferred_bytes.fetch_add(bytes, Ordering::Relaxed);
        let (context, memory) = (memory.context().clone(), Mutex::new(Rank::Table, Some(memory)));
        context.drop_after(
            uses.clone(),
            Arc::new(Self { memory, bytes, uses, home, source }),
            Holds::NoMemory,
        );
    }

    /// Those of `context` that still hold their memory, oldest first.
    pub fn all_in(context: &RawContext) -> Vec<Arc<Self>> {
        let objects = context
            .deferred_objects()
            .into_iter()
            .filter_map(|object| object.downcast::<Self>().ok());
        let mut all = Vec::from_iter(objects.filter(|free| free.memory.lock().is_some()));
        all.sort_unstable_by_key(|free| free.uses.iter().map(|point| point.epoch).max());
        all
    }

    pub fn is_from(&self, pool: &Pool) -> bool {
        match &self.source {
            Source::Context => pool.is_own(),
            Source::User(own) => std::ptr::eq(&**own, pool),
            Source::Unknown => false,
        }
    }

    /// # Safety
    /// `stream` follows all of the uses, and its context is current in the relaxed capture mode.
    pub unsafe fn free_on(&self, stream: &mut LockedClock<'_>) -> Result<()> {
        let Some(memory) = self.take() else { return Ok(()) };
        memory.disown();
        let pool = if let Source::User(pool) = &self.source { Some(&**pool) } else { None };
        // SAFETY: this was the memory's owner, and the caller vouches for the rest.
        unsafe { free_on(stream, memory.address, pool) }
    }

    fn take(&self) -> Option<Owned<RawMemory>> {
        let memory = self.memory.lock().take();
        memory.inspect(|_| _ = self.home.deferred_bytes.fetch_sub(self.bytes, Ordering::Relaxed))
    }
}

impl Drop for DeferredFree {
    fn drop(&mut self) {
        drop(self.take());
    }
}

/// Enqueues a free of memory from the user's `pool`, or with none from another.
///
/// # Safety
/// The caller owns the memory, and `stream` follows all of its uses. The context is current in the relaxed capture mode.
#[inline(always)]
pub(super) unsafe fn free_on(
    stream: &mut LockedClock<'_>,
    address: u64,
    pool: Option<&Pool>,
) -> Result<()> {
    stream.flush(Cut::Free);
    stream.note_work();
    stream.last_free = stream.clock.epoch();
    if let Some(pool) = pool {
        stream.note_need_of(&pool.frees);
    }
    // SAFETY: as the caller promises.
    unsafe { call!(stream.clock.context.driver, cuMemFreeAsync(address, stream.clock.raw())) }
}

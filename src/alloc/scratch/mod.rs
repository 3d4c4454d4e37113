//! The memory that a capture allocates, and its reuse once the program has dropped a buffer.
//!
//! Small requests get *blocks*: whole regions from the driver's pool, which are reused as they are. Everything else
//! comes from an *arena*, a range of addresses that is mapped page by page as it grows, and whose free bytes split
//! and merge. Nothing runs during a capture, so the pages behind an arena can still be changed when it ends.

mod arena;
mod blocks;
mod free_list;
mod shared;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use self::arena::Arena;
pub(crate) use self::arena::Page;
use self::blocks::FreeBlocks;
use self::shared::Claim;
pub(crate) use self::shared::SharedPages;
use super::{Buffer, Pool, Region};
use crate::base::{ByteRange, Mutex, Rank, Result, Retained};
use crate::driver::process;
use crate::sync::StreamClock;

/// A request up to this size always gets a block, since a page is 64 times as large.
const SMALL_BYTES: usize = 32 << 10;
/// Without shared pages, blocks serve every request until they add up to this. So a tiny graph takes no page.
const MOST_IN_BLOCKS: usize = 1 << 20;

/// Runs an allocation of that many bytes, and makes room for it if it fails.
pub(crate) type MakeRoom<'a> = &'a dyn Fn(usize, &mut dyn FnMut() -> Result<()>) -> Result<()>;

/// One capture's scratch.
pub(crate) struct Scratch(Mutex<State>);

#[derive(Default)]
struct State {
    heaps: Vec<Heap>,
    shared: Option<Claim>,
    /// For each allocation so far, whether the program still holds its buffer.
    is_held: Vec<bool>,
    bytes_in_blocks: usize,
}

/// What one stream has allocated from one pool. Reuse across streams would order work that could run side by side.
struct Heap {
    stream: Arc<StreamClock>,
    pool: Option<Arc<Pool>>,
    blocks: FreeBlocks,
    arenas: Vec<Arena>,
}

#[derive(Clone, Copy, PartialEq)]
enum Fit {
    AnyBlock,
    /// Of exactly that size.
    NewBlock,
    Arena,
}

/// A request of the program's.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub stream: &'a Arc<StreamClock>,
    /// None on a device without pools.
    pub pool: Option<&'a Arc<Pool>>,
    pub bytes: usize,
}

/// Gives a buffer's bytes back to the scratch when dropped, unless the capture has ended.
pub(crate) struct ScratchLease {
    /// No other lease has had it, and it is not zero.
    pub id: u64,
    scratch: Weak<Scratch>,
    /// The allocation's place in the capture, and its heap's.
    ordinal: usize,
    heap: usize,
    memory: Leased,
}

enum Leased {
    Block(Arc<Region>),
    /// The pages stay mapped for a buffer that outlives its graph.
    Arena {
        arena: usize,
        range: ByteRange,
        _pages: Vec<Arc<Page>>,
        graph: Weak<()>,
    },
}

/// What a graph must own of its scratch, besides the buffers that it uses.
#[derive(Default)]
pub(crate) struct Settled {
    pub pages: Vec<Retained>,
    /// Each replay writes this, if the graph shares pages with others.
    pub turn: Option<Buffer>,
    pub bytes: usize,
}

impl Scratch {
    pub fn new(shared: Option<&Arc<SharedPages>>) -> Self {
        Self(Mutex::new(
            Rank::Scratch,
            State { shared: shared.map(SharedPages::claim), ..State::default() },
        ))
    }

    /// `new_block` allocates that many bytes from the request's pool.
    ///
    /// Only the capturing thread calls this. The lock is released while memory is obtained, since making room drops things.
    pub fn allocate(
        self: &Arc<Self>,
        request: Request<'_>,
        new_block: &dyn Fn(usize) -> Result<Arc<Region>>,
        make_room: MakeRoom<'_>,
    ) -> Result<Buffer> {
        let mut state = self.0.lock();
        let (heap, ordinal, bytes) = (state.heap_for(request), state.is_held.len(), request.bytes);
        let fit = state.choose(heap, request);
        drop(state);

        let placed =
            if fit == Fit::Arena { self.place_in_arena(heap, bytes, make_room)? } else { None };
        let (region, start, memory) = match placed {
            Some(placed) => placed,
            None => {
                let mut state = self.0.lock();
                let blocks = &mut state.heaps[heap].blocks;
                let (reused, new_bytes) = if fit == Fit::NewBlock {
                    (None, bytes)
                } else {
                    (blocks.take(bytes), blocks.size_for(bytes))
                };
                drop(state);
                let new =
                    || new_block(new_bytes).inspect(|_| self.0.lock().bytes_in_blocks += new_bytes);
                let block = reused.map_or_else(new, Ok)?;
                (block.clone(), 0, Leased::Block(block))
            }
        };
        self.0.lock().is_held.push(true);
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let lease = ScratchLease { id, scratch: Arc::downgrade(self), ordinal, heap, memory };
        Ok(Buffer::leased(region, ByteRange::new(start, bytes), lease))
    }

    /// Gives None if the device or the process has no addresses for an arena.
    fn place_in_arena(
        &self,
        heap: usize,
        bytes: usize,
        make_room: MakeRoom<'_>,
    ) -> Result<Option<(Arc<Region>, usize, Leased)>> {
        let mut placed = None;
        make_room(bytes, &mut || {
            let State { heaps, shared, .. } = &mut *self.0.lock();
            let Heap { stream, pool: Some(pool), arenas, .. } = &mut heaps[heap] else {
                return Ok(());
            };
            let shared = shared.as_mut().filter(|_| pool.is_own());
            if !arenas.iter().any(|arena| arena.has_addresses_for(bytes)) {
                arenas.extend(Arena::new(stream, pool, bytes, shared.is_some())?);
            }
            let Some(index) = arenas.iter().position(|arena| arena.has_addresses_for(bytes)) else {
                return Ok(());
            };
            let (range, pages) = arenas[index].take(bytes, shared)?;
            let memory =
                Leased::Arena { arena: index, range, _pages: pages, graph: arenas[index].graph() };
            placed = Some((arenas[index].region.clone(), range.start, memory));
            Ok(())
        })?;
        Ok(placed)
    }

    /// Ends the capture's use of it. Each buffer that the program still holds gets pages of its own.
    pub fn settle(&self, make_room: MakeRoom<'_>) -> (Settled, Result<()>) {
        let State { heaps, shared, is_held, bytes_in_blocks } = std::mem::take(&mut *self.0.lock());
        let (mut settled, mut outcome) =
            (Settled { bytes: bytes_in_blocks, ..Settled::default() }, Ok(()));
        for arena in heaps.into_iter().flat_map(|heap| heap.arenas) {
            outcome = outcome.and(arena.keep_held_bytes_apart(make_room));
            settled.bytes += arena.mapped_bytes();
            settled.pages.push(arena.into_owner());
        }
        settled.turn = shared.and_then(|claim| claim.finish(is_held));
        (settled, outcome)
    }
}

impl State {
    fn heap_for(&mut self, Request { stream, pool, .. }: Request<'_>) -> usize {
        let is_it = |heap: &Heap| {
            Arc::ptr_eq(&heap.stream, stream)
                && heap.pool.as_ref().map(Arc::as_ptr) == pool.map(Arc::as_ptr)
        };
        self.heaps.iter().position(is_it).unwrap_or_else(|| {
            let (blocks, arenas) = Default::default();
            self.heaps.push(Heap { stream: stream.clone(), pool: pool.cloned(), blocks, arenas });
            self.heaps.len() - 1
        })
    }

    fn choose(&self, heap: usize, Request { pool, bytes, .. }: Request<'_>) -> Fit {
        let Some(pool) = pool.filter(|pool| pool.may_use_pages) else { return Fit::AnyBlock };
        let shared = self.shared.as_ref().filter(|_| pool.is_own());
        let is_tiny = || {
            self.heaps[heap].blocks.has(bytes)
                || bytes <= MOST_IN_BLOCKS.saturating_sub(self.bytes_in_blocks) / 2
        };
        match shared {
            _ if bytes <= SMALL_BYTES => Fit::AnyBlock,
            // In shared pages, a buffer that outlives the capture would cost whole pages.
            Some(shared) if shared.is_likely_to_survive(self.is_held.len()) => Fit::NewBlock,
            None if is_tiny() => Fit::AnyBlock,
            // A wrong guess has left it behind.
            Some(_) if self.heaps[heap].blocks.has(bytes) => Fit::AnyBlock,
            _ => Fit::Arena,
        }
    }
}

impl ScratchLease {
    pub(super) fn is_from(&self, scratch: &Arc<Scratch>) -> bool {
        self.scratch.as_ptr() == Arc::as_ptr(scratch)
    }

    /// Whether all that it does is to keep a whole region, which its buffer does too.
    pub(super) fn has_expired(&self) -> bool {
        matches!(self.memory, Leased::Block(_)) && self.scratch.upgrade().is_none()
    }

    /// None for a block. Otherwise, whether the capture or a graph of it is still there.
    pub(super) fn is_arena_in_use(&self) -> Option<bool> {
        let Leased::Arena { graph, .. } = &self.memory else { return None };
        Some(graph.upgrade().is_some())
    }
}

impl Drop for ScratchLease {
    fn drop(&mut self) {
        let Some(scratch) = self.scratch.upgrade().filter(|_| !process::is_forked()) else {
            return;
        };
        let State { heaps, is_held, shared, .. } = &mut *scratch.0.lock();
        // It has none once it is settled.
        let Some(heap) = heaps.get_mut(self.heap) else { return };
        is_held[self.ordinal] = false;
        shared.iter_mut().for_each(|shared| shared.note_drop(self.ordinal));
        match &self.memory {
            Leased::Block(region) => heap.blocks.put(region.clone()),
            Leased::Arena { arena, range, .. } => heap.arenas[*arena].free.give_back(*range),
        }
    }
}

//! The graphs of a cache: which chunk gets one, and which goes to make room.
//!
//! All of this is a guess about the future. What a graph does rests on the comparison of two lists alone.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{ChunkMisses, GraphCacheStats};
use crate::base::{Result, WordHasher, WordMap};
use crate::driver::Current;
use crate::op::{ChunkGraph, OpList};
use crate::sync::StreamClock;

/// A graph of fewer operations takes longer than launching them.
const FEWEST_OPERATIONS: usize = 4;
/// Each layer of a model gets its own graphs, to keep its own addresses. A longer loop goes round these.
const MOST_REPEATS: usize = 256;
/// A step whose input is the last step's output alternates between sets of addresses, as a server does between batch
/// sizes. So a chunk that needs heavy patching this often gets another graph, up to a few.
const HEAVY_PATCHES_PER_VARIANT: u32 = 3;
const MOST_VARIANTS: usize = 4;
/// The chunks without a graph that are remembered.
const MOST_SIGHTINGS: usize = 4096;
/// Making a graph costs as much as launching its chunk twice. So that a full cache whose chunks come in no order loses
/// little, it evicts one byte for this many bytes' worth of chunks that have run.
const USE_PER_EVICTION: usize = 32;
/// After a refusal by the driver, a chunk goes without a new graph for at most this many sightings.
const LONGEST_BACKOFF: u64 = 64;

#[derive(Default)]
pub(super) struct Store {
    pub limit: usize,
    pub stats: GraphCacheStats,
    /// By a hash of the stream, the chunk's shape, and how often the step has had that shape before.
    slots: BTreeMap<usize, Slot>,
    repeats: WordMap<usize>,
    /// The number of the step. Unlike the statistics, it is never reset.
    pub now: u64,
    /// The bytes that this step found no room for.
    wanted_bytes: usize,
    /// The last earlier step that had one of those chunks. Only a graph that has been idle since is worth less.
    wanted_since: u64,
    /// The bytes that have been evicted and not yet earned by use. Eviction stops when this reaches the limit.
    eviction_debt: usize,
    /// These are retired once the stream's lock is released.
    discarded: Vec<ChunkGraph>,
}

#[derive(Default)]
struct Slot {
    graphs: Vec<ChunkGraph>,
    /// The last step that had the chunk, counted from 1, or zero if it is new.
    last_step: u64,
    /// The sightings that must pass before the next graph, and how many the last refusal asked for.
    backoff_left: u64,
    backoff: u64,
    heavy_patches: u32,
}

type Miss = fn(&mut ChunkMisses) -> &mut u64;

fn hash(value: impl Hash) -> usize {
    let mut hasher = WordHasher::default();
    value.hash(&mut hasher);
    hasher.finish() as usize
}

impl Store {
    pub fn begin_step(&mut self) {
        self.now += 1;
        self.stats.steps += 1;
        self.repeats.clear();
    }

    /// Enqueues `list` as a graph if it can, and tells whether it did. If so, `list` has other operations afterwards.
    ///
    /// # Safety
    /// The list is the stream's backlog, and `cu` has the stream's context in the relaxed capture mode.
    pub unsafe fn replay(
        &mut self,
        cu: &Current,
        stream: &Arc<StreamClock>,
        list: &mut OpList,
    ) -> bool {
        if list.len() < FEWEST_OPERATIONS && list.captured_count() == 0 {
            self.stats.misses.short += 1;
            return false;
        }
        let key = self.key_for(list, stream);
        let (bytes, operations) = (ChunkGraph::bytes_for(list), list.len() as u64);
        self.eviction_debt = self.eviction_debt.saturating_sub(bytes / USE_PER_EVICTION);
        let mut slot = self.slots.remove(&key).unwrap_or_default();
        let mut chosen = slot.closest(list, stream);
        let is_first = chosen.is_none();
        if chosen.as_ref().is_none_or(|(_, changed)| slot.wants_another_graph(changed, list)) {
            // SAFETY: as the caller promises.
            let added = self.add_graph(&mut slot, bytes, is_first, &|| unsafe {
                ChunkGraph::new(cu, stream, list)
            });
            match added {
                Ok(index) => chosen = Some((index, Vec::new())),
                Err(count) => *count(&mut self.stats.misses) += u64::from(is_first),
            }
        }
        let mut is_replayed = false;
        if let Some((index, changed)) = chosen {
            // SAFETY: as the caller promises, and these are the graph's differences from the list.
            is_replayed = unsafe { slot.graphs[index].launch(cu, list, &changed) }.is_ok();
            if is_replayed {
                self.stats.replayed += operations;
                self.stats.patched += changed.len() as u64;
                if !changed.is_empty() {
                    slot.backoff = 0;
                }
            } else {
                self.stats.misses.refused += 1;
                self.discard(slot.graphs.swap_remove(index));
                slot.back_off();
            }
        }
        slot.last_step = self.now;
        self.slots.insert(key, slot);
        is_replayed
    }

    /// Gives the new graph's place in `slot`, or the cause of the miss.
    fn add_graph(
        &mut self,
        slot: &mut Slot,
        bytes: usize,
        is_first: bool,
        create: &dyn Fn() -> Result<ChunkGraph>,
    ) -> Result<usize, Miss> {
        if slot.last_step == 0 {
            return Err(|misses| &mut misses.new);
        } else if slot.backoff_left > 0 {
            slot.backoff_left -= 1;
            return Err(|misses| &mut misses.refused);
        }
        // A second graph only saves patches, so it leaves room for first ones.
        if self.stats.bytes + bytes > if is_first { self.limit } else { self.limit / 2 } {
            if is_first && slot.last_step < self.now && bytes <= self.limit {
                self.wanted_bytes += bytes;
                self.wanted_since = self.wanted_since.max(slot.last_step);
            }
            return Err(|misses| &mut misses.no_room);
        }
        let Ok(graph) = create() else {
            slot.back_off();
            return Err(|misses| &mut misses.refused);
        };
        self.stats.graphs += 1;
        self.stats.bytes += bytes;
        slot.heavy_patches = 0;
        slot.graphs.push(graph);
        Ok(slot.graphs.len() - 1)
    }

    fn key_for(&mut self, list: &OpList, stream: &StreamClock) -> usize {
        if self.slots.len() > self.stats.graphs + MOST_SIGHTINGS {
            self.slots.retain(|_, slot| !slot.graphs.is_empty());
        }
        if self.repeats.len() > self.stats.graphs + MOST_SIGHTINGS {
            self.repeats.clear();
        }
        let shape = hash((list.shape_hash(), stream.id));
        let repeats = self.repeats.entry(shape).or_default();
        *repeats += 1;
        hash((shape, *repeats % MOST_REPEATS))
    }

    fn discard(&mut self, graph: ChunkGraph) {
        self.stats.graphs -= 1;
        self.stats.bytes -= graph.bytes;
        self.discarded.push(graph);
    }

    /// Makes room for what the step wanted. No stream's lock is held.
    ///
    /// Evicting whatever is oldest would rebuild every graph each time, in a cycle of steps that exceeds the limit.
    pub fn end_step(&mut self) {
        let (bytes, since) = (std::mem::take(&mut self.wanted_bytes), self.wanted_since);
        if bytes > 0 {
            let is_idle = |slot: &Slot| slot.last_step < since && !slot.graphs.is_empty();
            let idle = self.slots.iter().filter(|(_, slot)| is_idle(slot));
            let mut idle = Vec::from_iter(idle.map(|(&key, slot)| (slot.last_step, key)));
            idle.sort_unstable();
            for (_, key) in idle {
                if self.stats.bytes + bytes <= self.limit || self.eviction_debt >= self.limit {
                    break;
                }
                let slot = self.slots.get_mut(&key).expect("it was just listed");
                for graph in std::mem::take(&mut slot.graphs) {
                    self.stats.evicted += 1;
                    self.eviction_debt += graph.bytes;
                    self.discard(graph);
                }
            }
            self.wanted_since = 0;
        }
        self.discarded.drain(..).for_each(ChunkGraph::retire);
    }

    pub fn clear(&mut self) {
        let slots = std::mem::take(&mut self.slots);
        slots.into_values().flat_map(|slot| slot.graphs).for_each(ChunkGraph::retire);
        (self.stats.graphs, self.stats.bytes) = (0, 0);
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.clear();
    }
}

impl Slot {
    fn back_off(&mut self) {
        self.backoff = (2 * self.backoff).clamp(1, LONGEST_BACKOFF);
        self.backoff_left = self.backoff;
    }

    /// The graph that needs the fewest patches for `list`, and the places of those.
    fn closest(&self, list: &OpList, stream: &StreamClock) -> Option<(usize, Vec<usize>)> {
        let patches =
            |(index, graph): (usize, &ChunkGraph)| Some((index, graph.differences(list, stream)?));
        self.graphs.iter().enumerate().filter_map(patches).min_by_key(|(_, changed)| changed.len())
    }

    fn wants_another_graph(&mut self, changed: &[usize], list: &OpList) -> bool {
        // Captured work is patched in any graph, unless it has a key.
        let avoidable = changed.len().saturating_sub(list.captured_count());
        let is_heavy = 4 * avoidable > list.len() && self.graphs.len() < MOST_VARIANTS;
        self.heavy_patches = self.heavy_patches.saturating_add(is_heavy.into());
        is_heavy && self.heavy_patches >= HEAVY_PATCHES_PER_VARIANT
    }
}

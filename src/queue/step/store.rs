//! The graphs of a cache: which chunk gets one, and which goes to make room.
//!
//! All of this is a guess about the future. What a graph does rests on the comparison of two lists alone.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::GraphCacheStats;
use crate::base::{WordHasher, WordMap};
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

#[derive(Default)]
pub(super) struct Store {
    pub limit: usize,
    pub stats: GraphCacheStats,
    /// By a hash of the stream, the chunk's shape, and how often the step has had that shape before.
    slots: BTreeMap<usize, Slot>,
    repeats: WordMap<usize>,
    /// The number of the step. Unlike the statistics, it is never reset.
    now: u64,
    /// The bytes that this step found no room for.
    wanted_bytes: usize,
    /// The last earlier step that had one of those chunks. Only a graph that has been idle since is worth less.
    wanted_since: u64,
    /// These are retired once the stream's lock is released.
    discarded: Vec<ChunkGraph>,
}

#[derive(Default)]
struct Slot {
    graphs: Vec<ChunkGraph>,
    last_step: u64,
    sightings: u64,
    /// Each refusal by the driver doubles this.
    sightings_before_a_graph: u64,
    heavy_patches: u32,
}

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
        let (slot, stats) = (self.slots.entry(key).or_default(), &mut self.stats);
        let last_seen = std::mem::replace(&mut slot.last_step, self.now);
        slot.sightings += 1;

        let mut closest = slot.closest(list, stream);
        if closest.as_ref().is_none_or(|(_, changed)| slot.wants_another_graph(changed, list)) {
            let bytes = ChunkGraph::bytes_for(list);
            // A second graph only saves patches, so it leaves room for first ones.
            let limit = if closest.is_some() { self.limit / 2 } else { self.limit };
            let miss = if slot.sightings == 1 {
                Some(&mut stats.misses.new)
            } else if slot.sightings <= slot.sightings_before_a_graph {
                Some(&mut stats.misses.refused)
            } else if stats.bytes + bytes > limit {
                if closest.is_none() && last_seen < self.now && bytes <= limit {
                    self.wanted_bytes += bytes;
                    self.wanted_since = self.wanted_since.max(last_seen);
                }
                Some(&mut stats.misses.no_room)
            // SAFETY: as the caller promises.
            } else if let Ok(graph) = unsafe { ChunkGraph::new(cu, stream, list) } {
                (stats.graphs, stats.bytes) = (stats.graphs + 1, stats.bytes + graph.bytes);
                (closest, slot.heavy_patches) = (Some((slot.graphs.len(), Vec::new())), 0);
                slot.graphs.push(graph);
                None
            } else {
                slot.sightings_before_a_graph = 2 * slot.sightings;
                Some(&mut stats.misses.refused)
            };
            miss.filter(|_| closest.is_none()).into_iter().for_each(|count| *count += 1);
        }
        let (Some((index, changed)), operations) = (closest, list.len() as u64) else {
            return false;
        };
        // SAFETY: as the caller promises, and these are the graph's differences from the list.
        if unsafe { slot.graphs[index].launch(cu, list, &changed) }.is_ok() {
            stats.replayed += operations;
            stats.patched += changed.len() as u64;
            return true;
        }
        stats.misses.refused += 1;
        slot.sightings_before_a_graph = (2 * slot.sightings_before_a_graph).max(2);
        let graph = slot.graphs.swap_remove(index);
        slot.sightings = 1;
        self.discard(graph);
        false
    }

    fn key_for(&mut self, list: &OpList, stream: &Arc<StreamClock>) -> usize {
        if self.slots.len() > self.stats.graphs + MOST_SIGHTINGS {
            self.slots.retain(|_, slot| !slot.graphs.is_empty());
        }
        if self.repeats.len() > self.stats.graphs + MOST_SIGHTINGS {
            self.repeats.clear();
        }
        let shape = hash((list.shape_hash(), Arc::as_ptr(stream).addr()));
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
            idle.sort_unstable_by(|a, b| b.cmp(a));
            while let Some((_, key)) = idle.pop().filter(|_| self.stats.bytes + bytes > self.limit)
            {
                for graph in self.slots.remove(&key).expect("it was just listed").graphs {
                    self.stats.evicted += 1;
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
    /// The graph that needs the fewest patches for `list`, and the places of those.
    fn closest(&self, list: &OpList, stream: &StreamClock) -> Option<(usize, Vec<usize>)> {
        let patches =
            |(index, graph): (usize, &ChunkGraph)| Some((index, graph.differences(list, stream)?));
        self.graphs.iter().enumerate().filter_map(patches).min_by_key(|(_, changed)| changed.len())
    }

    fn wants_another_graph(&mut self, changed: &[usize], list: &OpList) -> bool {
        // Captured work is patched in any graph.
        let avoidable = changed.len().saturating_sub(list.captured_count());
        let is_heavy = 4 * avoidable > list.len() && self.graphs.len() < MOST_VARIANTS;
        self.heavy_patches = self.heavy_patches.saturating_add(is_heavy.into());
        is_heavy && self.heavy_patches >= HEAVY_PATCHES_PER_VARIANT
    }
}

//! What a graph cache tells of its work.

use crate::sync::Cut;

/// What a [`GraphCache`](crate::GraphCache) has done, from [`stats`](crate::GraphCache::stats).
///
/// In a steady loop `replayed` grows, `patched` grows much less, and `misses.new` stands still.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GraphCacheStats {
    /// The calls of [`run`](crate::GraphCache::run).
    pub steps: u64,
    /// The operations that ran in a graph.
    pub replayed: u64,
    /// Those of `replayed` whose arguments or grid had changed. Each costs one driver call.
    pub patched: u64,
    /// The operations that were enqueued one by one: those of chunks that missed, and those that
    /// cannot go into a graph.
    pub direct: u64,
    /// The graphs that the cache holds now.
    pub graphs: usize,
    /// An estimate of the device and host memory that those graphs hold.
    pub bytes: usize,
    /// The graphs that were dropped to make room for others.
    pub evicted: u64,
    /// The chunks that ran without a graph, by cause.
    pub misses: ChunkMisses,
    /// The chunks that were ended early, by cause.
    pub cuts: ChunkCuts,
}

/// Why chunks of a step ran without a graph. Part of [`GraphCacheStats`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChunkMisses {
    /// The cache had not seen these kernels in this order. If this keeps growing, the step's
    /// kernels, their attributes or its stream keep changing.
    pub new: u64,
    /// The chunk had fewer than 4 operations, which are quicker without a graph. It was the end of
    /// its step, or was [cut](GraphCacheStats::cuts).
    pub short: u64,
    /// The cache was full of graphs that are in use. Raise its
    /// [limit](crate::GraphCacheOptions::limit).
    pub no_room: u64,
    /// The driver refused to create, patch or launch the graph, now or shortly before. A rejected
    /// launch has that effect too.
    pub refused: u64,
}

/// What made a step enqueue its pending operations early. Part of [`GraphCacheStats`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChunkCuts {
    /// A wait, a query, an event, a guard, a callback, the start of a capture, order with another
    /// stream, or a drop or `keep_alive` that must know when the work has finished.
    pub synchronization: u64,
    /// A download, or a copy, fill or upload that cannot go into a graph.
    pub transfer: u64,
    /// [`with_ptrs`](crate::Stream::with_ptrs), an export, work on an exported buffer, or a write
    /// to a buffer that a [`wait_value`](crate::Stream::wait_value) has used.
    pub other_code: u64,
    /// Memory had to go back to its pool, so that the step takes no more than it does directly.
    pub free: u64,
    /// Another thread enqueued work on the stream, or had a step there when this one began.
    pub other_thread: u64,
    /// Anything else, such as the replay of an ordinary graph or a change to a kernel's attribute.
    pub other: u64,
}

impl ChunkCuts {
    pub(super) fn count(&mut self, cut: Cut) {
        *match cut {
            Cut::Complete => return,
            Cut::Synchronization => &mut self.synchronization,
            Cut::Transfer => &mut self.transfer,
            Cut::OtherCode => &mut self.other_code,
            Cut::Free => &mut self.free,
            Cut::OtherThread => &mut self.other_thread,
            Cut::Other => &mut self.other,
        } += 1;
    }
}

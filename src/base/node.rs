//! Identifiers for graphs and their nodes.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::base::{Result, error};
use crate::sys::CUgraphNode;

/// Identifies a graph. Unlike the driver's handles, an id is never reused, so a node whose id
/// matches a live graph is live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GraphId(u64);

impl GraphId {
    pub fn fresh() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// Identifies a node of a graph, and the same node in executables instantiated from that graph.
///
/// A `Node` keeps nothing alive. Using a node with another graph is an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "CUgraphNode")]
pub struct Node {
    graph: GraphId,
    raw: usize,
}

impl Node {
    pub(crate) fn new(graph: GraphId, raw: usize) -> Self {
        Self { graph, raw }
    }

    /// Returns the driver's handle, which is valid while the node's graph lives.
    pub fn as_raw(self) -> CUgraphNode {
        std::ptr::with_exposed_provenance_mut(self.raw)
    }

    /// The node's key in per-node maps, such as a graph's resources.
    pub(crate) fn key(self) -> usize {
        self.raw
    }

    pub(crate) fn check_in(self, is_right: impl FnOnce(GraphId) -> bool) -> Result<()> {
        let foreign = || error!(InvalidInput, "the node belongs to another graph");
        is_right(self.graph).then_some(()).ok_or_else(foreign)
    }
}

//! Names for a graph's nodes.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::base::{Result, error};
use crate::sys::CUgraphNode;

/// Never used twice, unlike the driver's handles. So a node whose id matches a live graph is live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GraphId(u64);

impl GraphId {
    pub fn fresh() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// Names one node of one graph, and the same node in that graph's executables.
///
/// It keeps nothing alive. Using it with another graph is an error.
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

    /// The driver's handle, valid while its graph lives.
    pub fn as_raw(self) -> CUgraphNode {
        std::ptr::with_exposed_provenance_mut(self.raw)
    }

    /// Its key in a footprint.
    pub(crate) fn key(self) -> usize {
        self.raw
    }

    pub(crate) fn check_in(self, is_right: impl FnOnce(GraphId) -> bool) -> Result<()> {
        let foreign = || error!(InvalidInput, "the node belongs to another graph");
        is_right(self.graph).then_some(()).ok_or_else(foreign)
    }
}

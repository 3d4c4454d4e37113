//! Names for a graph's nodes.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::Result;
use crate::error::error;
use crate::sys::{CUgraphNode, CUgraphNodeType};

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
    pub(super) fn new(graph: GraphId, raw: usize) -> Self {
        Self { graph, raw }
    }

    /// The driver's handle, valid while its graph lives.
    pub fn as_raw(self) -> CUgraphNode {
        std::ptr::with_exposed_provenance_mut(self.raw)
    }

    /// Its key in a footprint.
    pub(super) fn key(self) -> usize {
        self.raw
    }

    pub(super) fn check_in(self, is_right: impl FnOnce(GraphId) -> bool) -> Result<()> {
        is_right(self.graph)
            .then_some(())
            .ok_or_else(|| error!(InvalidInput, "the node belongs to another graph"))
    }
}

/// What a node does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "CUgraphNodeType")]
pub enum NodeKind {
    /// Launches a kernel.
    Kernel,
    /// Copies memory.
    Copy,
    /// Fills memory.
    Fill,
    /// Runs host code.
    HostFn,
    /// Runs another graph.
    Child,
    /// Only orders other nodes.
    Empty,
    /// Waits for an event.
    EventWait,
    /// Records an event.
    EventRecord,
    /// Runs a body or not, or again and again.
    Conditional,
    /// Something that only other code can add, such as an allocation. A later release may name such a
    /// kind, so match it with `_`.
    Other,
}

impl NodeKind {
    pub(super) fn from_raw(raw: CUgraphNodeType) -> Self {
        match raw {
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL => Self::Kernel,
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY => Self::Copy,
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMSET => Self::Fill,
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_HOST => Self::HostFn,
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_GRAPH => Self::Child,
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY => Self::Empty,
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_WAIT_EVENT => Self::EventWait,
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_EVENT_RECORD => Self::EventRecord,
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL => Self::Conditional,
            _ => Self::Other,
        }
    }
}

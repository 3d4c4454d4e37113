//! The kinds of node.

use crate::sys::CUgraphNodeType;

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
    /// Runs a host function.
    HostFn,
    /// Runs another graph.
    Child,
    /// Only orders other nodes.
    Empty,
    /// Waits for an event.
    EventWait,
    /// Records an event.
    EventRecord,
    /// Runs a body conditionally, or in a loop.
    Conditional,
    /// Any other node, such as an allocation. A later release may give such a node its own variant,
    /// so match this one with `_`.
    Other,
    /// Waits for another API's semaphore.
    SemaphoreWait,
    /// Signals another API's semaphore.
    SemaphoreSignal,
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
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT => Self::SemaphoreWait,
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL => Self::SemaphoreSignal,
            _ => Self::Other,
        }
    }
}

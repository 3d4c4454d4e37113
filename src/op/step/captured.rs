//! One call of other code, captured so that it can join a step's graphs.

use crate::base::Result;
use crate::driver::{Owned, Raw, call, retry_once};
use crate::op::inspect::{
    GraphAccess, NodeAttributes, dependencies, fill_of, launch_of, priority_of, raw_nodes, type_of,
};
use crate::sync::LockedClock;
use crate::sys::{CUgraph, CUgraph_st, CUgraphNode, CUgraphNodeType, CUstreamCaptureMode};

pub(crate) struct CapturedWork {
    graph: Owned<Raw<CUgraph_st>>,
    /// None unless it is one chain of kernels and fills. Of any other graph it can't be told what an update does.
    pub(super) chain: Option<Vec<Link>>,
}

/// What an update must leave as it is. The driver reports success for a node whose cluster changes, and may go on
/// running the old cluster.
#[derive(Clone, Copy, PartialEq, Hash)]
pub(super) enum Link {
    Kernel { function: usize, attributes: NodeAttributes, priority: i32, starts_early: bool },
    Fill { element_bytes: u32, width: usize, height: usize },
}

impl CapturedWork {
    /// # Safety
    /// The stream is in no capture. This thread calls [`end`](Self::end) if this succeeds.
    pub unsafe fn begin(stream: &LockedClock<'_>) -> Result<()> {
        // The other code may allocate and load as it goes.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let cu = stream.clock.context.enter_to_enqueue()?;
        // SAFETY: the stream is live.
        unsafe { call!(cu, cuStreamBeginCapture_v2(stream.clock.raw(), mode)) }
    }

    pub fn end(stream: &LockedClock<'_>) -> Result<Self> {
        let context = &stream.clock.context;
        let cu = retry_once(|| context.enter_to_enqueue())?;
        // SAFETY: `begin`'s caller ends the capture on its own thread, and the context was just entered.
        let raw = unsafe { stream.clock.end_capture() }?;
        // SAFETY: the graph is new, and no other thread knows of it.
        let (graph, access) =
            unsafe { (Owned::new(context, Raw(raw)), GraphAccess::new(cu, context)) };
        Ok(Self { graph, chain: read_chain(&access, raw).ok().flatten() })
    }

    pub fn is_empty(&self) -> bool {
        self.chain.as_ref().is_some_and(Vec::is_empty)
    }

    /// Whether it can be a node of a chunk's graph. Otherwise it needs an executable of its own.
    pub fn can_join(&self) -> bool {
        self.chain.is_some()
    }

    pub(super) fn raw(&self) -> CUgraph {
        self.graph.raw()
    }

    pub(super) fn priorities(&self) -> impl Iterator<Item = i32> {
        self.chain.iter().flatten().filter_map(|link| match link {
            Link::Kernel { priority, .. } => Some(*priority),
            Link::Fill { .. } => None,
        })
    }
}

fn read_chain(access: &GraphAccess, graph: CUgraph) -> Result<Option<Vec<Link>>> {
    let nodes = raw_nodes(access, graph)?;
    let earlier = std::iter::once(None).chain(nodes.iter().copied().map(Some));
    nodes.iter().zip(earlier).map(|(&node, earlier)| read_link(access, node, earlier)).collect()
}

fn read_link(
    access: &GraphAccess,
    node: CUgraphNode,
    earlier: Option<CUgraphNode>,
) -> Result<Option<Link>> {
    let starts_early = match (&dependencies(access, node)?[..], earlier) {
        ([], None) => false,
        (&[(only, has_data)], Some(earlier)) if only == earlier => has_data,
        _ => return Ok(None),
    };
    Ok(match type_of(access, node)? {
        CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL => Some(Link::Kernel {
            function: launch_of(access, node)?.func.addr(),
            attributes: NodeAttributes::read(access, node)?,
            priority: priority_of(access, node)?,
            starts_early,
        }),
        CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMSET => {
            let fill = fill_of(access, node)?;
            let (element_bytes, width, height) = (fill.elementSize, fill.width, fill.height);
            Some(Link::Fill { element_bytes, width, height })
        }
        _ => None,
    })
}

//! An operation that owns its parts, and becomes a graph's node or a patch to an executable.

use std::ptr::with_exposed_provenance_mut as handle;

use super::host_fn::run_host_fn as run;
use super::launch::KernelParams;
use super::{Memset, Op, Resources};
use crate::alloc::Access;
use crate::base::{Result, error};
use crate::driver::{Current, RawContext, call, first_of, out};
use crate::sys::{
    CUDA_HOST_NODE_PARAMS, CUDA_MEMCPY3D, CUcontext, CUgraph, CUgraphExec, CUgraphNode,
    CUmemorytype,
};

/// An operation that one node can do.
pub(crate) trait NodeOp: Op {
    /// The operation is checked, and not empty.
    fn node_params(&self) -> Result<NodeParams>;
}

/// One of the driver's kinds of node. Two are equal only if they are sure to do the same.
#[derive(Clone, PartialEq)]
pub(crate) enum NodeParams {
    Empty,
    Kernel(KernelParams),
    Copy { to: u64, from: u64, bytes: usize },
    Fill(Memset),
    HostFn { id: usize },
    EventRecord { event: usize },
    EventWait { event: usize },
}

pub(crate) struct OwnedOp {
    pub params: NodeParams,
    pub resources: Resources,
}

impl OwnedOp {
    /// Checks `op` as a stream of `context` would.
    pub fn new(op: &impl NodeOp, context: &RawContext) -> Result<Self> {
        if op.is_empty() {
            return Ok(Self::empty());
        }
        op.check(context)?;
        op.accesses()
            .filter(Access::has_bytes)
            .try_for_each(|access| access.check_allowed().and(access.check_mapped()))?;
        Ok(Self { params: op.node_params()?, resources: Resources::of(op) })
    }

    pub fn empty() -> Self {
        let resources = Resources { is_movable: true, ..Resources::default() };
        Self { params: NodeParams::Empty, resources }
    }
}

impl NodeParams {
    /// # Safety
    /// `graph` is live and locked, `after` are its nodes, and it will own the operation's resources.
    pub unsafe fn add_to(
        &self,
        cu: &Current,
        context: CUcontext,
        graph: CUgraph,
        after: &[CUgraphNode],
    ) -> Result<CUgraphNode> {
        let (after, count) = (first_of(after), after.len());
        // SAFETY: as the caller promises. The driver copies the parameters.
        out(|node| unsafe {
            match *self {
                Self::Empty => call!(cu, cuGraphAddEmptyNode(node, graph, after, count)),
                Self::Kernel(ref kernel) => {
                    kernel.with_raw(|raw| {
                        call!(cu, cuGraphAddKernelNode_v2(node, graph, after, count, raw))
                    })?;
                    kernel.config.attributes.set_on(cu, *node)
                }
                Self::Copy { to, from, bytes } => {
                    let raw = raw_copy(to, from, bytes);
                    call!(cu, cuGraphAddMemcpyNode(node, graph, after, count, &raw, context))
                }
                Self::Fill(fill) => {
                    let raw = fill.to_raw();
                    call!(cu, cuGraphAddMemsetNode(node, graph, after, count, &raw, context))
                }
                Self::HostFn { id } => {
                    let raw = CUDA_HOST_NODE_PARAMS { fn_: Some(run), userData: handle(id) };
                    call!(cu, cuGraphAddHostNode(node, graph, after, count, &raw))
                }
                Self::EventRecord { event } => {
                    call!(cu, cuGraphAddEventRecordNode(node, graph, after, count, handle(event)))
                }
                Self::EventWait { event } => {
                    call!(cu, cuGraphAddEventWaitNode(node, graph, after, count, handle(event)))
                }
            }
        })
    }

    /// # Safety
    /// `exec` is live and used by no other call, `node` is of its graph, which is locked, and `exec` will own
    /// the operation's resources.
    pub unsafe fn patch(
        &self,
        cu: &Current,
        context: CUcontext,
        exec: CUgraphExec,
        node: CUgraphNode,
    ) -> Result<()> {
        // SAFETY: as the caller promises. The driver copies the parameters.
        unsafe {
            match *self {
                Self::Kernel(ref kernel) => kernel
                    .with_raw(|raw| call!(cu, cuGraphExecKernelNodeSetParams_v2(exec, node, raw))),
                Self::Copy { to, from, bytes } => {
                    let raw = raw_copy(to, from, bytes);
                    call!(cu, cuGraphExecMemcpyNodeSetParams(exec, node, &raw, context))
                        .map_err(|error| error.prefix(COPY_RULES))
                }
                Self::Fill(fill) => {
                    call!(cu, cuGraphExecMemsetNodeSetParams(exec, node, &fill.to_raw(), context))
                        .map_err(|error| error.prefix(FILL_RULES))
                }
                _ => Err(error!(Unsupported, "only a kernel, copy or fill node can be changed")),
            }
        }
    }
}

const COPY_RULES: &str =
    "each side of a copy must stay device or pinned memory, and not be captured on a green context";
const FILL_RULES: &str =
    "the driver may refuse a fill of another size, or one captured on a green context";

fn raw_copy(to: u64, from: u64, bytes: usize) -> CUDA_MEMCPY3D {
    CUDA_MEMCPY3D {
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        srcDevice: from,
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        dstDevice: to,
        WidthInBytes: bytes,
        Height: 1,
        Depth: 1,
        ..Default::default()
    }
}

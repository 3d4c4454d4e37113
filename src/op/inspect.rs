//! Reading a graph's nodes back from the driver.

use std::ops::Deref;
use std::ptr::null_mut;

use super::Dim3;
use crate::base::{ErrorKind, Result};
use crate::driver::{Current, RawContext, call, out};
use crate::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUDA_MEMSET_NODE_PARAMS, CUgraph, CUgraphEdgeData, CUgraphNode,
    CUgraphNodeType, CUlaunchAttributeID as Id, CUlaunchAttributeValue, Function,
};

/// A current context, and the sole use of one graph. Each handle below belongs to that graph, or to one inside it.
pub(crate) struct GraphAccess {
    cu: Current,
    has_preferred_clusters: bool,
}

impl GraphAccess {
    /// # Safety
    /// While this lives, the graph is live and no other thread uses it.
    pub unsafe fn new(cu: Current, context: &RawContext) -> Self {
        Self { cu, has_preferred_clusters: context.has_preferred_clusters }
    }
}

impl Deref for GraphAccess {
    type Target = Current;

    fn deref(&self) -> &Current {
        &self.cu
    }
}

pub(crate) fn type_of(guard: &GraphAccess, node: CUgraphNode) -> Result<CUgraphNodeType> {
    // SAFETY: the node is live and its graph locked, and the pointer is to a live integer.
    out(|kind| unsafe { call!(guard, cuGraphNodeGetType(node, kind)) })
}

pub(crate) fn raw_nodes(guard: &GraphAccess, graph: CUgraph) -> Result<Vec<CUgraphNode>> {
    // SAFETY: the graph is live and locked, and the array is null or has room for `count`.
    let read =
        |nodes, count: &mut usize| unsafe { call!(guard, cuGraphGetNodes(graph, nodes, count)) };
    let mut count = out(|count| read(null_mut(), count))?;
    let mut nodes = vec![CUgraphNode::default(); count];
    if count > 0 {
        read(nodes.as_mut_ptr(), &mut count)?;
    }
    Ok(nodes)
}

/// The nodes that `node` follows, in the driver's order, each with whether its edge has data.
pub(crate) fn dependencies(
    guard: &GraphAccess,
    node: CUgraphNode,
) -> Result<Vec<(CUgraphNode, bool)>> {
    // SAFETY: the node is live and its graph locked, and the arrays are null or have room for `count`.
    let read = |from, data, count: &mut usize| unsafe {
        // The older function fails on an edge that has data.
        match guard.has(Function::cuGraphNodeGetDependencies_v2) {
            true => call!(guard, cuGraphNodeGetDependencies_v2(node, from, data, count)),
            false => call!(guard, cuGraphNodeGetDependencies(node, from, count)),
        }
    };
    let mut count = out(|count| read(null_mut(), null_mut(), count))?;
    let mut from = vec![CUgraphNode::default(); count];
    let mut data = vec![CUgraphEdgeData::default(); count];
    if count > 0 {
        read(from.as_mut_ptr(), data.as_mut_ptr(), &mut count)?;
    }
    let has_data = |data: CUgraphEdgeData| [data.from_port, data.to_port, data.type_] != [0; 3];
    Ok(from.into_iter().zip(data.into_iter().map(has_data)).collect())
}

pub(crate) fn launch_of(guard: &GraphAccess, node: CUgraphNode) -> Result<CUDA_KERNEL_NODE_PARAMS> {
    // SAFETY: the node is live and its graph locked, and the pointer is to a live struct.
    out(|launch| unsafe { call!(guard, cuGraphKernelNodeGetParams_v2(node, launch)) })
}

/// The attributes of a kernel node that can change its results.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct NodeAttributes {
    pub cluster: Option<Dim3>,
    pub is_cooperative: bool,
    preferred_cluster: Option<Dim3>,
    sync_domain: u32,
}

impl NodeAttributes {
    pub fn read(guard: &GraphAccess, node: CUgraphNode) -> Result<Self> {
        let size = |id| {
            // SAFETY: both kinds of cluster are three integers.
            let size = unsafe { attribute(guard, node, id)?.clusterDim };
            Result::<_>::Ok((size.x > 0).then(|| Dim3::new(size.x, size.y, size.z)))
        };
        let cluster = size(Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)?;
        let preferred = cluster
            .filter(|_| guard.has_preferred_clusters)
            .map(|_| size(Id::CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION));
        let cooperative = attribute(guard, node, Id::CU_LAUNCH_ATTRIBUTE_COOPERATIVE)?;
        let domain = attribute(guard, node, Id::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN)?;
        Ok(Self {
            cluster,
            preferred_cluster: preferred.transpose()?.flatten(),
            // SAFETY: each is read as its attribute's type.
            is_cooperative: unsafe { cooperative.cooperative } != 0,
            // SAFETY: as above.
            sync_domain: unsafe { domain.memSyncDomain.0 },
        })
    }
}

/// Reads an attribute of a kernel node. Returns zeros if the driver or device lacks it.
fn attribute(guard: &GraphAccess, node: CUgraphNode, id: Id) -> Result<CUlaunchAttributeValue> {
    // SAFETY: the node is live and its graph locked, and the pointer is to a live value.
    let value = out(|to| unsafe { call!(guard, cuGraphKernelNodeGetAttribute(node, id, to)) });
    value.or_else(|error| match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::Unsupported => Ok(Default::default()),
        _ => Err(error),
    })
}

pub(crate) fn fill_of(guard: &GraphAccess, node: CUgraphNode) -> Result<CUDA_MEMSET_NODE_PARAMS> {
    // SAFETY: the node is live and its graph locked, and the pointer is to a live struct.
    out(|fill| unsafe { call!(guard, cuGraphMemsetNodeGetParams(node, fill)) })
}

pub(crate) fn priority_of(guard: &GraphAccess, node: CUgraphNode) -> Result<i32> {
    // SAFETY: the value is read as its attribute's type.
    attribute(guard, node, Id::CU_LAUNCH_ATTRIBUTE_PRIORITY).map(|value| unsafe { value.priority })
}

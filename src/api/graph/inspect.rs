//! Reading a graph's nodes and edges.

use std::sync::Arc;

use super::{Graph, GraphGuard, Node, NodeKind};
use crate::base::bail;
use crate::op::inspect::{NodeAttributes, dependencies, launch_of, raw_nodes, type_of};
use crate::op::{KernelUse, Signature};
use crate::sys::CUgraphNode;
use crate::{LaunchConfig, Param, Result};

/// What a kernel node launches.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelNode {
    /// The kernel's name.
    pub name: String,
    /// The launch's grid, block, shared memory and cluster, and whether it is cooperative. A
    /// priority or a programmatic dependency is not reported.
    pub config: LaunchConfig,
    /// The bytes of each argument, or `None` if the kernel's parameters are not known. An argument
    /// from [`Arg::padded`](crate::Arg::padded) is empty, since some of its bytes are
    /// uninitialised.
    pub args: Option<Vec<Vec<u8>>>,
}

pub(super) struct Edge {
    pub earlier: Node,
    pub later: Node,
    /// Whether the edge is more than a plain dependency, as for a programmatic dependent launch.
    pub has_data: bool,
}

/// # Inspecting
impl Graph {
    /// Returns the graph's nodes, without those inside child graphs and conditional bodies.
    ///
    /// Calls [`cuGraphGetNodes`](crate::sys::Driver::cuGraphGetNodes).
    #[doc(alias = "cuGraphGetNodes")]
    pub fn nodes(&self) -> Result<Vec<Node>> {
        self.read_nodes(&self.lock()?)
    }

    /// Returns the number of [`nodes`](Self::nodes).
    pub fn node_count(&self) -> Result<usize> {
        self.nodes().map(|nodes| nodes.len())
    }

    /// Returns the graph's edges, each as `(earlier, later)`.
    #[doc(alias = "cuGraphGetEdges")]
    pub fn edges(&self) -> Result<Vec<(Node, Node)>> {
        let guard = self.lock()?;
        let edges = self.read_edges(&guard, &self.read_nodes(&guard)?)?;
        Ok(edges.into_iter().map(|edge| (edge.earlier, edge.later)).collect())
    }

    /// Returns what `node` does.
    ///
    /// Calls [`cuGraphNodeGetType`](crate::sys::Driver::cuGraphNodeGetType).
    #[doc(alias = "cuGraphNodeGetType")]
    pub fn node_kind(&self, node: Node) -> Result<NodeKind> {
        self.check_owns(node)?;
        kind_of(&self.lock()?, node.as_raw())
    }

    /// Returns the kernel, launch configuration and arguments of `node`.
    ///
    /// Calls [`cuGraphKernelNodeGetParams_v2`](crate::sys::Driver::cuGraphKernelNodeGetParams_v2).
    /// Needs CUDA 12.3 for another library's kernel.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `node` is not a kernel node of this
    /// graph.
    #[doc(alias = "cuGraphKernelNodeGetParams")]
    pub fn kernel_node(&self, node: Node) -> Result<KernelNode> {
        self.check_owns(node)?;
        self.read_kernel(&self.lock()?, node)
    }

    pub(super) fn read_nodes(&self, guard: &GraphGuard<'_>) -> Result<Vec<Node>> {
        let nodes = raw_nodes(guard, self.as_raw())?;
        Ok(nodes.into_iter().map(|raw| self.subgraph.node(raw)).collect())
    }

    /// The edges into `nodes`, which are this graph's. `cuGraphGetEdges` would take time that grows with the
    /// square of the graph.
    pub(super) fn read_edges(&self, guard: &GraphGuard<'_>, nodes: &[Node]) -> Result<Vec<Edge>> {
        let mut edges = Vec::new();
        for &later in nodes {
            for (from, has_data) in dependencies(guard, later.as_raw())? {
                edges.push(Edge { earlier: self.subgraph.node(from), later, has_data });
            }
        }
        Ok(edges)
    }

    /// `node` must belong to this graph.
    pub(super) fn read_kernel(&self, guard: &GraphGuard<'_>, node: Node) -> Result<KernelNode> {
        match kind_of(guard, node.as_raw())? {
            NodeKind::Kernel => {}
            other => {
                bail!(InvalidInput, "this is a {other:?} node, not a kernel node");
            }
        }
        let launch = launch_of(guard, node.as_raw())?;
        let resources = self.resources.lock();
        // A launch whose node was not found may be this one.
        let own = resources.nodes.get(&node.key());
        let candidates = own.map_or(&resources.unattributed[..], std::slice::from_ref);
        let kernels = candidates.iter().flat_map(|candidate| &candidate.kernel);
        let is_same = |kernel: &&KernelUse| kernel.function == launch.func.addr();
        let known = Vec::from_iter(kernels.filter(is_same).cloned());
        drop(resources);
        let signature = match known.first() {
            Some(known) => known.signature.clone(),
            // SAFETY: whoever added the node keeps its function live.
            None => Arc::new(unsafe { Signature::of_function(guard, launch.func) }?),
        };
        let (name, params) = (signature.name.clone(), signature.layout());
        let read = |(index, param): (usize, &Param)| {
            if known.iter().any(|known| known.padded.contains(&index)) {
                return Vec::new();
            }
            // SAFETY: the node holds one pointer for each parameter.
            let arg = unsafe { *launch.kernelParams.add(index) };
            // SAFETY: that points to the node's own copy of the argument, which is initialised.
            unsafe { std::slice::from_raw_parts(arg.cast(), param.size()) }.to_vec()
        };
        let params = params.filter(|params| params.is_empty() || !launch.kernelParams.is_null());
        let grid = (launch.gridDimX, launch.gridDimY, launch.gridDimZ);
        let block = (launch.blockDimX, launch.blockDimY, launch.blockDimZ);
        let mut config = LaunchConfig::new(grid, block);
        let attributes = NodeAttributes::read(guard, node.as_raw())?;
        config.attributes.cluster = attributes.cluster;
        config.attributes.is_cooperative = attributes.is_cooperative;
        let args = params.map(|params| params.iter().enumerate().map(read).collect());
        Ok(KernelNode { name, config: config.shared_memory(launch.sharedMemBytes as usize), args })
    }
}

pub(super) fn kind_of(guard: &GraphGuard<'_>, node: CUgraphNode) -> Result<NodeKind> {
    type_of(guard, node).map(NodeKind::from_raw)
}

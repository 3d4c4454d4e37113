//! A graph's nodes, edges and launch attributes as the driver has them.
//!
//! `cuGraphExecUpdate` reports success for a node whose cluster changes, and may go on running the old
//! cluster. An executable therefore keeps the outline of its graph, to compare a new graph with.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::inspect::kind_of;
use super::{Graph, GraphGuard, NodeKind, Subgraph};
use crate::driver::{call, out};
use crate::op::inspect::{
    NodeAttributes, dependencies, fill_of, launch_of, priority_of, raw_nodes,
};
use crate::sys::{
    CUDA_MEMSET_NODE_PARAMS, CUfunction, CUfunction_attribute, CUgraphExecUpdateResult as Why,
    CUgraphExecUpdateResultInfo, CUgraphNode,
};
use crate::{Dim3, Result};

/// Returns the cluster size that a live function's code requires, if any.
pub(super) fn fixed_cluster(guard: &GraphGuard<'_>, function: CUfunction) -> Result<Option<Dim3>> {
    // SAFETY: the function is live, and the pointer is to a live integer.
    let read = |id| out(|size| unsafe { call!(guard, cuFuncGetAttribute(size, id, function)) });
    if function.is_null() {
        return Ok(None);
    }
    let x = read(CUfunction_attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH)?;
    if x == 0 {
        return Ok(None);
    }
    let y = read(CUfunction_attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT)?;
    let z = read(CUfunction_attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH)?;
    Ok(Some([x, y, z].map(i32::unsigned_abs).into()))
}

/// The nodes of a graph and of the graphs inside it, each after the node that contains it.
#[derive(Default)]
pub(super) struct Outline {
    pub nodes: Vec<NodeOutline>,
    pub has_priorities: bool,
    /// Whether other code added a host node. Its data may be a value given to `keep_alive`.
    pub has_foreign_host_nodes: bool,
}

pub(super) struct NodeOutline {
    pub handle: usize,
    pub kind: NodeKind,
    pub attributes: NodeAttributes,
    /// What a fill does now, unless an update has left that unknown.
    pub fill: Option<CUDA_MEMSET_NODE_PARAMS>,
    /// The function that was captured with a programmatic dependency, if the node has one.
    pub starts_early: Option<usize>,
    /// The position of the child or conditional node that contains it, and which body it is in.
    parent: Option<(usize, usize)>,
    /// The positions of its dependencies, each with whether its edge has data.
    after: Vec<(usize, bool)>,
}

impl NodeOutline {
    fn new(node: CUgraphNode, kind: NodeKind, parent: Option<(usize, usize)>) -> Self {
        let handle = node.expose_provenance();
        let attributes = NodeAttributes::default();
        Self { handle, kind, parent, attributes, fill: None, starts_early: None, after: Vec::new() }
    }

    pub fn as_raw(&self) -> CUgraphNode {
        std::ptr::with_exposed_provenance_mut(self.handle)
    }
}

impl Outline {
    /// Reads everything but the edges.
    pub fn of_nodes(graph: &Graph, guard: &GraphGuard<'_>) -> Result<Self> {
        let mut outline = Self::default();
        let mut graphs = vec![(graph.subgraph, None)];
        while let Some((subgraph, parent)) = graphs.pop() {
            for node in raw_nodes(guard, subgraph.as_raw())? {
                let position = outline.nodes.len();
                let mut entry = NodeOutline::new(node, kind_of(guard, node)?, parent);
                match entry.kind {
                    NodeKind::Kernel => {
                        entry.attributes = NodeAttributes::read(guard, node)?;
                        // Only a captured node has the cluster of its code as an attribute.
                        if entry.attributes.cluster.is_none() {
                            let function = launch_of(guard, node)?.func;
                            entry.attributes.cluster = fixed_cluster(guard, function)?;
                        }
                        outline.has_priorities |= priority_of(guard, node)? != 0;
                    }
                    NodeKind::Fill => entry.fill = Some(fill_of(guard, node)?),
                    NodeKind::Child => {
                        // SAFETY: the node is live and its graph locked. The child lives as long as its node.
                        let child = out(|to| unsafe {
                            call!(guard, cuGraphChildGraphNodeGetGraph(node, to))
                        })?;
                        graphs.push((Subgraph::new(subgraph.id, child), Some((position, 0))));
                    }
                    NodeKind::Conditional => {
                        let bodies = guard.state.bodies.get(&subgraph.node(node));
                        let parents = (0..).map(|index| Some((position, index)));
                        graphs.extend(bodies.into_iter().flatten().copied().zip(parents));
                    }
                    _ => {}
                }
                outline.nodes.push(entry);
            }
        }
        let host_nodes = outline.nodes.iter().filter(|node| node.kind == NodeKind::HostFn).count();
        let own_host_nodes = || graph.resources.lock().all().filter(|own| own.is_host_fn).count();
        outline.has_foreign_host_nodes = host_nodes > 0 && host_nodes > own_host_nodes();
        Ok(outline)
    }

    pub fn read_edges(&mut self, guard: &GraphGuard<'_>) -> Result<()> {
        let positions = self.positions();
        for node in &mut self.nodes {
            let after = dependencies(guard, node.as_raw())?.into_iter();
            node.after =
                after.map(|(earlier, has_data)| (positions[&earlier.addr()], has_data)).collect();
            if node.kind == NodeKind::Kernel && node.after.iter().any(|&(_, has_data)| has_data) {
                node.starts_early = Some(launch_of(guard, node.as_raw())?.func.addr());
            }
        }
        Ok(())
    }

    /// Returns each node's position, by the node's handle.
    pub fn positions(&self) -> HashMap<usize, usize> {
        self.nodes.iter().map(|node| node.handle).zip(0..).collect()
    }

    pub fn has_attributes(&self) -> bool {
        self.nodes.iter().any(|node| node.attributes != NodeAttributes::default())
    }

    /// Whether both have the same nodes and edges in the same order, with the same nodes cooperative.
    pub fn has_shape_of(&self, other: &Self) -> bool {
        let shape = |node: &NodeOutline| (node.kind, node.parent, node.attributes.is_cooperative);
        let same =
            |(a, b): (&NodeOutline, &NodeOutline)| shape(a) == shape(b) && a.after == b.after;
        self.nodes.len() == other.nodes.len() && self.nodes.iter().zip(&other.nodes).all(same)
    }

    /// What the driver would say of an update from `old` to this graph, if it compared attributes.
    pub fn first_difference(&self, old: &Self) -> CUgraphExecUpdateResultInfo {
        let pairs = || self.nodes.iter().zip(&old.nodes);
        let first = |differ: fn(&NodeOutline, &NodeOutline) -> bool| {
            pairs().find(|(new, old)| differ(new, old)).map(|(new, _)| new.as_raw())
        };
        let (result, node) = if self.nodes.len() != old.nodes.len() {
            (Why::CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED, None)
        } else if let Some(node) = first(|new, old| new.after != old.after) {
            (Why::CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED, Some(node))
        } else if let Some(node) = first(|new, old| new.kind != old.kind) {
            (Why::CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED, Some(node))
        } else {
            let node = first(|new, old| new.attributes != old.attributes);
            (Why::CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED, node)
        };
        let node = node.unwrap_or_default();
        CUgraphExecUpdateResultInfo { result, errorNode: node, ..Default::default() }
    }

    /// Whether every node keeps its attributes, however the driver pairs the two graphs' nodes.
    ///
    /// The driver pairs the nodes that nothing follows, in an order that it does not report, and
    /// then their dependencies in order. So it may pair any two such nodes whose ancestors have the
    /// same shape.
    pub fn keeps_attributes_of(&self, other: &Self) -> bool {
        let mut attributes_by_shape = HashMap::new();
        let mut ends = self.end_digests().into_iter().chain(other.end_digests());
        ends.all(|(_, [shape, attributes])| {
            *attributes_by_shape.entry(shape).or_insert(attributes) == attributes
        })
    }

    /// For each node, the fill that an update from `new` gives it, where the pairing is certain.
    pub fn fills_after_update(&self, new: &Self) -> Vec<Option<CUDA_MEMSET_NODE_PARAMS>> {
        let mut ends_by_shape: HashMap<u64, [Vec<usize>; 2]> = HashMap::new();
        for (side, outline) in [self, new].into_iter().enumerate() {
            for (end, [shape, _]) in outline.end_digests() {
                ends_by_shape.entry(shape).or_default()[side].push(end);
            }
        }
        let certain = ends_by_shape.values().filter(|ends| ends.iter().all(|side| side.len() == 1));
        let mut pairs = Vec::from_iter(certain.map(|[own, other]| (own[0], other[0])));
        let mut partners = vec![None; self.nodes.len()];
        while let Some((own, other)) = pairs.pop() {
            if partners[own].replace(other).is_none() {
                let after = self.nodes[own].after.iter().zip(&new.nodes[other].after);
                pairs.extend(after.map(|(own, other)| (own.0, other.0)));
            }
        }
        partners.into_iter().map(|partner| new.nodes[partner?].fill).collect()
    }

    /// For each node that nothing follows, digests of its ancestors' shape and of their attributes.
    fn end_digests(&self) -> Vec<(usize, [u64; 2])> {
        let mut followers = vec![Vec::new(); self.nodes.len()];
        for (position, node) in self.nodes.iter().enumerate() {
            node.after.iter().for_each(|&(earlier, _)| followers[earlier].push(position));
        }
        let ends = Vec::from_iter((0..self.nodes.len()).filter(|&node| followers[node].is_empty()));
        // The shape of a node inside another includes that of the outer one.
        for (position, node) in self.nodes.iter().enumerate() {
            node.parent.iter().for_each(|&(parent, _)| followers[parent].push(position));
        }
        let inputs = |node: &NodeOutline| node.after.len() + usize::from(node.parent.is_some());
        let mut missing = Vec::from_iter(self.nodes.iter().map(inputs));
        let mut ready = Vec::from_iter((0..missing.len()).filter(|&node| missing[node] == 0));
        let mut digests = vec![[0u64; 2]; self.nodes.len()];
        while let Some(position) = ready.pop() {
            let node = &self.nodes[position];
            let [mut shape, mut attributes] = [DefaultHasher::new(), DefaultHasher::new()];
            (node.kind, node.parent.map(|(parent, body)| (digests[parent][0], body)))
                .hash(&mut shape);
            node.attributes.hash(&mut attributes);
            for &(earlier, _) in &node.after {
                shape.write_u64(digests[earlier][0]);
                attributes.write_u64(digests[earlier][1]);
            }
            digests[position] = [shape.finish(), attributes.finish()];
            for &later in &followers[position] {
                missing[later] -= 1;
                ready.extend((missing[later] == 0).then_some(later));
            }
        }
        ends.into_iter().map(|node| (node, digests[node])).collect()
    }
}

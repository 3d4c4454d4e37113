//! Graphs as they are built: nodes and the edges between them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cudrive_sys::{CUgraphEdgeData, CUgraphNodeType as Type};

use super::{Action, Branch, Condition, Id, State, Status, fail};

#[derive(Default)]
pub(crate) struct Graph {
    pub nodes: Vec<Id>,
    pub conditions: Vec<Arc<Condition>>,
    /// It belongs to a conditional node, and goes with that.
    pub is_body: bool,
    /// It belongs to a child-graph node, and goes with that.
    pub is_child: bool,
    /// The last nodes of its capture, in the order in which their streams were joined.
    pub joined: Vec<Id>,
    /// If it is a clone, its nodes by their originals.
    pub clones: BTreeMap<Id, Id>,
}

impl Graph {
    pub fn is_owned(&self) -> bool {
        self.is_body || self.is_child
    }
}

/// An edge's ports and type. They only allow an earlier start, so every edge orders its nodes in full.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct EdgeData([u8; 3]);

impl EdgeData {
    const PROGRAMMATIC: Self = Self([1, 0, 1]);

    pub fn from_raw(raw: CUgraphEdgeData) -> Self {
        Self([raw.from_port, raw.to_port, raw.type_])
    }

    pub fn to_raw(self) -> CUgraphEdgeData {
        let [from_port, to_port, type_] = self.0;
        CUgraphEdgeData { from_port, to_port, type_, reserved: [0; 5] }
    }
}

pub(crate) struct Node {
    pub graph: Id,
    pub work: Work<Id>,
    /// In the order in which they were given.
    pub dependencies: Vec<(Id, EdgeData)>,
    /// The `kernelParams` array that was handed out for it.
    pub arguments: Vec<usize>,
}

/// What a node does. `Body` is a graph, or what an executable made of it.
#[derive(Clone)]
pub(crate) enum Work<Body> {
    /// With its name in reports.
    Plain(String, Action),
    Record(Id),
    Wait(Id),
    Child(Body),
    Conditional(Branch<Body>),
}

impl<Body> Work<Body> {
    pub fn empty() -> Self {
        Self::Plain("an empty node".into(), Action::Nothing)
    }

    pub fn node_type(&self) -> Type {
        match self {
            Self::Plain(_, Action::Kernel { .. }) => Type::CU_GRAPH_NODE_TYPE_KERNEL,
            Self::Plain(_, Action::Copy { .. }) => Type::CU_GRAPH_NODE_TYPE_MEMCPY,
            Self::Plain(_, Action::Fill { .. }) => Type::CU_GRAPH_NODE_TYPE_MEMSET,
            Self::Plain(_, Action::Callback(_)) => Type::CU_GRAPH_NODE_TYPE_HOST,
            Self::Plain(_, Action::WriteValue(_) | Action::WaitValue(..)) => {
                Type::CU_GRAPH_NODE_TYPE_BATCH_MEM_OP
            }
            Self::Plain(_, Action::SignalSemaphore(_)) => Type::CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL,
            Self::Plain(_, Action::WaitSemaphore(_)) => Type::CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT,
            Self::Plain(..) => Type::CU_GRAPH_NODE_TYPE_EMPTY,
            Self::Record(_) => Type::CU_GRAPH_NODE_TYPE_EVENT_RECORD,
            Self::Wait(_) => Type::CU_GRAPH_NODE_TYPE_WAIT_EVENT,
            Self::Child(_) => Type::CU_GRAPH_NODE_TYPE_GRAPH,
            Self::Conditional(_) => Type::CU_GRAPH_NODE_TYPE_CONDITIONAL,
        }
    }
}

impl State {
    pub fn check_nodes_in(&mut self, graph: Id, nodes: &[Id]) -> Status {
        self.get::<Graph>(graph)?;
        nodes.iter().try_for_each(|&node| match self.get::<Node>(node)?.graph == graph {
            true => Ok(()),
            false => Err(fail!(CUDA_ERROR_INVALID_VALUE, "the node belongs to another graph")),
        })
    }

    pub fn check_dependencies(&mut self, graph: Id, after: &[Id]) -> Status {
        self.check_nodes_in(graph, after)?;
        match BTreeSet::from_iter(after).len() == after.len() {
            true => Ok(()),
            false => Err(fail!(CUDA_ERROR_INVALID_VALUE, "a dependency is given twice")),
        }
    }

    pub fn add_node(&mut self, graph: Id, after: &[Id], work: Work<Id>) -> Status<Id> {
        self.check_dependencies(graph, after)?;
        let dependencies = after.iter().map(|&earlier| (earlier, EdgeData::default())).collect();
        let id = self.nodes.add(Node { graph, work, dependencies, arguments: Vec::new() });
        self.get::<Graph>(graph)?.nodes.push(id);
        Ok(id)
    }

    pub fn destroy_graph(&mut self, id: Id) -> Status {
        self.take::<Graph>(id)?
            .nodes
            .into_iter()
            .try_for_each(|node| self.destroy_node(node).map(drop))
    }

    /// Gives its graph, which still lists it.
    pub fn destroy_node(&mut self, id: Id) -> Status<Id> {
        let Node { graph, work, .. } = self.take(id)?;
        match work {
            Work::Conditional(branch) => {
                branch.bodies.into_iter().try_for_each(|body| self.destroy_graph(body))?
            }
            Work::Child(child) => self.destroy_graph(child)?,
            _ => {}
        }
        Ok(graph)
    }

    pub fn has_conditionals(&mut self, graph: Id) -> Status<bool> {
        self.get::<Graph>(graph)?;
        let is_conditional = |node| matches!(self.nodes[node].work, Work::Conditional(_));
        Ok(self.graphs[&graph].nodes.iter().any(is_conditional))
    }

    pub fn clone_graph(&mut self, original: Id) -> Status<Id> {
        if self.has_conditionals(original)? {
            return Err(fail!(CUDA_ERROR_NOT_SUPPORTED, "conditional nodes cannot be cloned"));
        }
        let (id, mut clones) = (self.graphs.add(Graph::default()), BTreeMap::new());
        for node in self.graphs[&original].nodes.clone() {
            let work = match self.nodes[&node].work.clone() {
                Work::Child(child) => self.embed(child)?,
                work => work,
            };
            clones.insert(node, self.add_node(id, &[], work)?);
        }
        for (node, &clone) in &clones {
            let dependencies =
                self.nodes[node].dependencies.iter().map(|(node, data)| (clones[node], *data));
            self.get::<Node>(clone)?.dependencies = dependencies.collect();
        }
        let joined = self.graphs[&original]
            .joined
            .iter()
            .filter_map(|node| clones.get(node))
            .copied()
            .collect();
        let clone = self.get::<Graph>(id)?;
        (clone.joined, clone.clones) = (joined, clones);
        Ok(id)
    }

    /// The work of a node that holds its own copy of `graph`.
    pub fn embed(&mut self, graph: Id) -> Status<Work<Id>> {
        let child = self.clone_graph(graph)?;
        self.get::<Graph>(child)?.is_child = true;
        Ok(Work::Child(child))
    }

    /// Marks the edges that lead from kernel nodes to `node`.
    pub fn make_edges_programmatic(&mut self, node: Id) {
        let mut edges = self.nodes[&node].dependencies.clone();
        for (earlier, data) in &mut edges {
            if self.nodes[&*earlier].work.node_type() == Type::CU_GRAPH_NODE_TYPE_KERNEL {
                *data = EdgeData::PROGRAMMATIC;
            }
        }
        self.nodes.entry(node).and_modify(|node| node.dependencies = edges);
    }

    /// `nodes`, and all that come before them.
    pub fn ancestry(&self, mut nodes: Vec<Id>) -> BTreeSet<Id> {
        let mut found = BTreeSet::new();
        while let Some(node) = nodes.pop() {
            if found.insert(node) {
                nodes.extend(self.nodes[&node].dependencies.iter().map(|edge| edge.0));
            }
        }
        found
    }
}

//! Graphs as they are built: nodes and the edges between them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cudrive_sys::CUgraphNodeType as Type;

use super::{Action, Branch, Condition, Id, Program, State, Status, fail};

#[derive(Default)]
pub(crate) struct Graph {
    pub nodes: Vec<Id>,
    pub conditions: Vec<Arc<Condition>>,
    /// It belongs to a conditional node, and goes with that.
    pub is_body: bool,
    /// If it is a clone, its nodes by their originals.
    pub clones: BTreeMap<Id, Id>,
}

pub(crate) struct Node {
    pub graph: Id,
    pub work: Work<Id>,
    pub dependencies: BTreeSet<Id>,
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
    Child(Arc<Program>),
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

    pub fn add_node(&mut self, graph: Id, after: &[Id], work: Work<Id>) -> Status<Id> {
        self.check_nodes_in(graph, after)?;
        let dependencies: BTreeSet<Id> = after.iter().copied().collect();
        if dependencies.len() < after.len() {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE, "a dependency is given twice"));
        }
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
        if let Work::Conditional(branch) = work {
            branch.bodies.into_iter().try_for_each(|body| self.destroy_graph(body))?;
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
            clones.insert(node, self.add_node(id, &[], self.nodes[&node].work.clone())?);
        }
        for (node, &clone) in &clones {
            let dependencies = self.nodes[node].dependencies.iter().map(|node| clones[node]);
            self.get::<Node>(clone)?.dependencies = dependencies.collect();
        }
        self.get::<Graph>(id)?.clones = clones;
        Ok(id)
    }

    /// `nodes`, and all that come before them.
    pub fn ancestry(&self, mut nodes: Vec<Id>) -> BTreeSet<Id> {
        let mut found = BTreeSet::new();
        while let Some(node) = nodes.pop() {
            if found.insert(node) {
                nodes.extend(&self.nodes[&node].dependencies);
            }
        }
        found
    }
}

//! Nodes that branch and loop on the device.

use super::{Graph, Node, Subgraph};
use crate::base::{GraphId, bail};
use crate::driver::{self, call, first_of, out};
use crate::sys::{
    CU_GRAPH_COND_ASSIGN_DEFAULT, CUDA_CONDITIONAL_NODE_PARAMS, CUgraphConditionalHandle,
    CUgraphConditionalNodeType, CUgraphNodeParams, CUgraphNodeType,
};
use crate::{Arg, KernelArg, Result, Version};

const IF: CUgraphConditionalNodeType = CUgraphConditionalNodeType::CU_GRAPH_COND_TYPE_IF;
const WHILE: CUgraphConditionalNodeType = CUgraphConditionalNodeType::CU_GRAPH_COND_TYPE_WHILE;
const SWITCH: CUgraphConditionalNodeType = CUgraphConditionalNodeType::CU_GRAPH_COND_TYPE_SWITCH;

/// A value on the device that controls one conditional node.
///
/// Pass the condition to a kernel of the same graph as a `cudaGraphConditionalHandle`. The kernel
/// sets the value with `cudaGraphSetConditional`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "CUgraphConditionalHandle")]
pub struct Condition {
    raw: CUgraphConditionalHandle,
    graph: GraphId,
}

impl Condition {
    /// Returns the driver's handle.
    pub fn as_raw(self) -> CUgraphConditionalHandle {
        self.raw
    }
}

impl KernelArg for Condition {
    fn as_arg(&self) -> Arg<'_> {
        self.raw.as_arg()
    }
}

/// # Branches and loops
///
/// Each body that these methods return is an empty graph, to add nodes to or to capture into. A
/// body can hold kernel, copy, fill, empty, child and conditional nodes, and runs only as part of
/// the outer graph.
impl Graph {
    /// Creates a condition that starts at `initial` in each replay. Exactly one conditional node of
    /// this graph must use the condition.
    ///
    /// Calls
    /// [`cuGraphConditionalHandleCreate`](crate::sys::Driver::cuGraphConditionalHandleCreate).
    /// Needs CUDA 12.3.
    #[doc(alias = "cuGraphConditionalHandleCreate")]
    pub fn create_condition(&self, initial: u32) -> Result<Condition> {
        let mut guard = self.lock()?;
        let (graph, context) = (self.as_raw(), self.context.as_raw());
        let flags = CU_GRAPH_COND_ASSIGN_DEFAULT;
        // SAFETY: the graph is live and locked, and the pointer is to a live integer.
        let raw = out(|raw| unsafe {
            call!(guard, cuGraphConditionalHandleCreate(raw, graph, context, initial, flags))
        })?;
        guard.state.conditions.insert(raw);
        Ok(Condition { raw, graph: self.subgraph.id })
    }

    /// Adds a node that runs its body if `condition` is not zero. Returns the node and the body.
    ///
    /// Calls [`cuGraphAddNode`](crate::sys::Driver::cuGraphAddNode).
    pub fn add_if(&self, after: &[Node], condition: Condition) -> Result<(Node, Self)> {
        self.add_conditional(after, condition, IF, 1)
            .map(|(node, mut bodies)| (node, bodies.remove(0)))
    }

    /// Adds a node that runs its first body if `condition` is not zero, and its second body
    /// otherwise. Returns the node and both bodies.
    ///
    /// Calls [`cuGraphAddNode`](crate::sys::Driver::cuGraphAddNode). Needs CUDA 12.8.
    pub fn add_if_else(&self, after: &[Node], condition: Condition) -> Result<(Node, Self, Self)> {
        self.add_conditional(after, condition, IF, 2)
            .map(|(node, mut bodies)| (node, bodies.remove(0), bodies.remove(0)))
    }

    /// Adds a node that repeats its body while `condition` is not zero. Returns the node and the
    /// body.
    ///
    /// Calls [`cuGraphAddNode`](crate::sys::Driver::cuGraphAddNode).
    pub fn add_while(&self, after: &[Node], condition: Condition) -> Result<(Node, Self)> {
        self.add_conditional(after, condition, WHILE, 1)
            .map(|(node, mut bodies)| (node, bodies.remove(0)))
    }

    /// Adds a node with `cases` bodies, which runs the body whose index is `condition`. If
    /// `condition` is out of range, no body runs. Returns the node and the bodies.
    ///
    /// Calls [`cuGraphAddNode`](crate::sys::Driver::cuGraphAddNode). Needs CUDA 12.8.
    pub fn add_switch(
        &self,
        after: &[Node],
        condition: Condition,
        cases: u32,
    ) -> Result<(Node, Vec<Self>)> {
        self.add_conditional(after, condition, SWITCH, cases)
    }

    fn add_conditional(
        &self,
        after: &[Node],
        condition: Condition,
        kind: CUgraphConditionalNodeType,
        size: u32,
    ) -> Result<(Node, Vec<Self>)> {
        if condition.graph != self.subgraph.id {
            bail!(InvalidInput, "the condition belongs to another graph");
        }
        if kind == SWITCH || size > 1 {
            driver::require(Version::new(12, 8), "an if-else or switch node")?;
        }
        let type_ = CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL;
        let mut params = CUgraphNodeParams { type_, ..Default::default() };
        let (handle, ctx) = (condition.raw, self.context.as_raw());
        params.__bindgen_anon_1.conditional =
            CUDA_CONDITIONAL_NODE_PARAMS { handle, type_: kind, size, ctx, ..Default::default() };

        let added = self.add_raw(after, |cu, after| {
            let (graph, first, count) = (self.as_raw(), first_of(after), after.len());
            // SAFETY: the graph is live and locked, and the parameters are zero where not set.
            out(|to| unsafe { call!(cu, cuGraphAddNode(to, graph, first, count, &mut params)) })
        });
        let (mut guard, node) = added.map_err(|error| {
            error.prefix("cannot add the node, which needs a body and a condition of its own")
        })?;
        // SAFETY: the driver has pointed the parameters to an array of `size` graphs. The array lives
        // as long as the node, and the graph is still locked.
        let bodies = unsafe {
            let first = params.__bindgen_anon_1.conditional.phGraph_out;
            std::slice::from_raw_parts(first, size as usize)
        };
        let subgraph = |&raw| Subgraph::new(GraphId::fresh(), raw);
        let subgraphs: Vec<_> = bodies.iter().map(subgraph).collect();
        guard.state.bodies.insert(node, subgraphs.clone());
        Ok((node, subgraphs.into_iter().map(|subgraph| self.handle_to(subgraph)).collect()))
    }
}

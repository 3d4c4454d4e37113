//! The edges that a graph needs. Nodes are positions here, and joins take the positions after them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::rc::Rc;
use std::sync::Arc;

use super::conflicts::History;
use super::lanes;
use crate::alloc::Access;
use crate::base::{AccessKind, ByteRange};
use crate::op::Resources;

pub(super) struct Step {
    /// The node's dependencies in the graph as it is now.
    pub after: Vec<usize>,
    /// None for a barrier: a node whose accesses are unknown.
    pub resources: Option<Arc<Resources>>,
}

pub(super) struct Plan {
    pub edges: Vec<(usize, usize)>,
    /// The number of empty nodes to add.
    pub joins: usize,
    steps: usize,
}

impl Plan {
    /// Adds an empty node that follows all of `nodes`, and returns its position.
    pub fn join(&mut self, nodes: Vec<usize>) -> usize {
        let join = self.steps + self.joins;
        self.joins += 1;
        self.edges.extend(distinct(nodes).into_iter().map(|node| (node, join)));
        join
    }
}

/// The barriers that a node reaches through no other barrier. Nodes along a chain share one list.
type Barriers = Rc<[usize]>;

pub(super) fn distinct(mut nodes: Vec<usize>) -> Vec<usize> {
    nodes.sort_unstable();
    nodes.dedup();
    nodes
}

/// Plans the edges. Returns None if the steps have a cycle.
pub(super) fn make(steps: &[Step]) -> Option<Plan> {
    let mut successors = vec![Vec::new(); steps.len()];
    for (node, step) in steps.iter().enumerate() {
        step.after.iter().for_each(|&earlier| successors[earlier].push(node));
    }
    let order = sorted(steps, &successors)?;
    let above = nearest_barriers(steps, order.iter(), |node| &steps[node].after);
    let below = nearest_barriers(steps, order.iter().rev(), |node| &successors[node]);

    let mut plan = Plan { edges: Vec::new(), joins: 0, steps: steps.len() };
    let mut history = History::default();
    // For each node, the dependencies and dependants that its memory gives it, without joins.
    let mut dependencies = vec![Vec::new(); steps.len()];
    let mut dependants = dependencies.clone();
    // The nodes and the joins, each after its dependencies.
    let mut order_with_joins = Vec::new();
    for &node in &order {
        let (mut earlier, first_join) = (Vec::new(), steps.len() + plan.joins);
        let accesses = || {
            steps[node].resources.iter().flat_map(|resources| resources.accesses()).map(by_address)
        };
        accesses()
            .for_each(|(range, kind)| history.conflicts(range, kind, &mut plan, &mut earlier));
        accesses().for_each(|(range, kind)| history.add(range, kind, node));
        order_with_joins.extend((first_join..steps.len() + plan.joins).chain([node]));
        for earlier in distinct(earlier) {
            plan.edges.push((earlier, node));
            if earlier < steps.len() {
                dependencies[node].push(earlier);
                dependants[earlier].push(node);
            }
        }
    }
    for node in 0..steps.len() {
        // An edge to a barrier is implied if a neighbour on the way there has it too.
        let is_implied = |barrier: &usize, neighbours: &[usize], reach: &[Barriers]| {
            neighbours.iter().any(|&neighbour| reach[neighbour].binary_search(barrier).is_ok())
        };
        let from_above =
            above[node].iter().filter(|barrier| !is_implied(barrier, &dependencies[node], &above));
        plan.edges.extend(from_above.map(|&barrier| (barrier, node)));
        if steps[node].resources.is_some() {
            let to_below = below[node]
                .iter()
                .filter(|barrier| !is_implied(barrier, &dependants[node], &below));
            plan.edges.extend(to_below.map(|&barrier| (node, barrier)));
        }
    }
    plan.edges = lanes::narrow(steps, &order_with_joins, &plan.edges);
    Some(plan)
}

/// Imports can make two buffers share bytes. Arrays have no address, and so all count as one.
fn by_address(access: Access<'_>) -> (ByteRange, AccessKind) {
    (ByteRange::new(access.address() as usize, access.bytes()), access.kind)
}

/// Sorts the nodes topologically, with ties in order of position. Returns None for a cycle.
fn sorted(steps: &[Step], successors: &[Vec<usize>]) -> Option<Vec<usize>> {
    let mut missing: Vec<usize> = steps.iter().map(|step| step.after.len()).collect();
    let mut ready: BinaryHeap<_> =
        (0..steps.len()).filter(|&node| missing[node] == 0).map(Reverse).collect();
    let mut order = Vec::with_capacity(steps.len());
    while let Some(Reverse(node)) = ready.pop() {
        order.push(node);
        for &later in &successors[node] {
            missing[later] -= 1;
            ready.extend((missing[later] == 0).then_some(Reverse(later)));
        }
    }
    (order.len() == steps.len()).then_some(order)
}

/// Returns the [`Barriers`] of each node. `order` must list each node after its `neighbours`.
fn nearest_barriers<'a>(
    steps: &[Step],
    order: impl Iterator<Item = &'a usize>,
    neighbours: impl Fn(usize) -> &'a Vec<usize>,
) -> Vec<Barriers> {
    let mut nearest = vec![Barriers::default(); steps.len()];
    for &node in order {
        let through = |&neighbour: &usize| match steps[neighbour].resources {
            Some(_) => nearest[neighbour].clone(),
            None => [neighbour].into(),
        };
        let listed = |neighbour| through(neighbour).to_vec();
        nearest[node] = match &neighbours(node)[..] {
            [only] => through(only),
            several => distinct(several.iter().flat_map(listed).collect()).into(),
        };
    }
    nearest
}

//! Graphs, and launching one as ordinary operations.

use std::sync::Arc;

use super::{Action, Clock, Context, Id, State};

#[derive(Clone)]
pub(crate) struct Node {
    pub name: String,
    pub action: Action,
    /// Indices of earlier nodes.
    pub dependencies: Vec<usize>,
}

#[derive(Default)]
pub(crate) struct Graph {
    pub nodes: Vec<Node>,
}

pub(crate) struct Exec {
    pub context: Context,
    /// Each node and its lane: a chain of nodes that runs on one queue.
    nodes: Arc<[(Node, usize)]>,
    /// The queues of the lanes but the first, which is the stream that it is launched on.
    pub side_queues: Vec<Id>,
    last_launch: Clock,
}

impl Graph {
    /// Which nodes are among `nodes` or come before them.
    pub fn ancestry(&self, nodes: &[usize]) -> Vec<bool> {
        let mut included = vec![false; self.nodes.len()];
        nodes.iter().for_each(|&node| included[node] = true);
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if included[index] {
                node.dependencies.iter().for_each(|&earlier| included[earlier] = true);
            }
        }
        included
    }
}

impl State {
    /// A lane only ever continues along an edge, so it adds no order that would hide a race.
    pub fn instantiate(&mut self, nodes: Vec<Node>, context: Context) -> Exec {
        let (mut lane_ends, mut placed) = (Vec::new(), Vec::<(Node, usize)>::new());
        for (index, node) in nodes.into_iter().enumerate() {
            let continued =
                node.dependencies.iter().find(|&&earlier| lane_ends[placed[earlier].1] == earlier);
            let lane = continued.map_or(lane_ends.len(), |&earlier| placed[earlier].1);
            lane_ends.resize(lane_ends.len().max(lane + 1), index);
            lane_ends[lane] = index;
            placed.push((node, lane));
        }
        let side_queues =
            lane_ends.iter().skip(1).map(|_| self.queues.open_hidden(context)).collect();
        Exec { context, nodes: placed.into(), side_queues, last_launch: Clock::default() }
    }

    pub fn launch_graph(&mut self, id: Id, stream: Id) {
        let Exec { nodes, side_queues, last_launch, .. } = &self.execs[&id];
        let (nodes, last_launch) = (nodes.clone(), last_launch.clone());
        let queues: Vec<Id> = [stream].iter().chain(side_queues).copied().collect();

        let start = self.enqueue(stream, &[&last_launch], "the start of a graph", Action::Nothing);
        let mut ends: Vec<Clock> = Vec::with_capacity(nodes.len());
        for (index, (node, lane)) in nodes.iter().enumerate() {
            let after: Vec<&Clock> =
                node.dependencies.iter().map(|&earlier| &ends[earlier]).chain([&start]).collect();
            let name = format!("{} in node {index} of graph {id:#x}", node.name);
            let end = self.enqueue(queues[*lane], &after, name, node.action.clone());
            ends.push(end);
        }
        let tails: Vec<Clock> = queues.iter().map(|&queue| self.queues.tail(queue)).collect();
        let end = self.enqueue(
            stream,
            &tails.iter().collect::<Vec<_>>(),
            "the end of a graph",
            Action::Nothing,
        );
        self.execs.entry(id).and_modify(|exec| exec.last_launch = end);
    }
}

//! Limiting a plan's width, since the driver instantiates and replays a very wide graph more slowly than a chain.
//!
//! The graph as it was is cut into *chains*, each a path through it. The nodes of one chain are then dealt onto a few
//! *lanes*, and each follows the one before it in its lane. So every added edge is an order that the graph had already.

use super::plan::{Step, distinct};

const LANES: usize = 16;

/// For each lane of a chain, the rank of the last node there that some node follows, or zero.
type Reach = [usize; LANES];

#[derive(Clone, Copy, Default)]
struct Place {
    chain: usize,
    /// None for a join, which costs the device no work.
    lane: Option<usize>,
    /// Its place in the order, from 1.
    rank: usize,
    /// Counts the node itself.
    reach: Reach,
}

/// Gives the edges that keep all of `edges`' order within the width. `order` lists each node after its dependencies.
pub(super) fn narrow(
    steps: &[Step],
    order: &[usize],
    edges: &[(usize, usize)],
) -> Vec<(usize, usize)> {
    let mut dependencies = vec![Vec::new(); order.len()];
    edges.iter().for_each(|&(earlier, later)| dependencies[later].push(earlier));
    let (chains, count) = chains(steps, order);
    // For each chain, the rank of the last node of each lane.
    let mut ends = vec![Reach::default(); count];
    let (mut places, mut narrowed) = (vec![Place::default(); order.len()], Vec::new());
    for (&node, rank) in order.iter().zip(1..) {
        let (chain, mut earlier) = (chains[node], std::mem::take(&mut dependencies[node]));
        let lane = (node < steps.len()).then(|| {
            let lane = choose_lane(&ends[chain], &reach_of(&places, &earlier, chain));
            let before = std::mem::replace(&mut ends[chain][lane], rank);
            earlier.extend(before.checked_sub(1).map(|before| order[before]));
            lane
        });
        // Newest first, so that a dependency is dropped if one that is kept follows it.
        let ranks = distinct(earlier.iter().map(|&earlier| places[earlier].rank).collect());
        let mut reach = Reach::default();
        for earlier in ranks.into_iter().rev().map(|rank| order[rank - 1]) {
            let place = &places[earlier];
            if !(place.chain == chain && place.lane.is_some_and(|lane| reach[lane] >= place.rank)) {
                narrowed.push((earlier, node));
                extend(&mut reach, place, chain);
            }
        }
        lane.inspect(|&lane| reach[lane] = rank);
        places[node] = Place { chain, lane, rank, reach };
    }
    narrowed
}

/// The chain of each node, and the number of chains. A join counts to the chain of the node that it was made for.
fn chains(steps: &[Step], order: &[usize]) -> (Vec<usize>, usize) {
    let (mut chains, mut ends) = (vec![0; order.len()], Vec::new());
    for run in order.split_inclusive(|&node| node < steps.len()) {
        let node = run[run.len() - 1];
        let continued = steps[node].after.iter().find(|&&earlier| ends[chains[earlier]] == earlier);
        let chain = continued.map_or(ends.len(), |&earlier| chains[earlier]);
        ends.resize(ends.len().max(chain + 1), node);
        ends[chain] = node;
        run.iter().for_each(|&node| chains[node] = chain);
    }
    (chains, ends.len())
}

/// The lane whose last node is the newest that is followed anyway, or else the lane that has rested longest.
fn choose_lane(ends: &Reach, reach: &Reach) -> usize {
    let free = (0..LANES)
        .filter(|&lane| ends[lane] > 0 && ends[lane] == reach[lane])
        .max_by_key(|&lane| ends[lane]);
    free.or_else(|| (0..LANES).min_by_key(|&lane| ends[lane])).expect("there are lanes")
}

fn reach_of(places: &[Place], nodes: &[usize], chain: usize) -> Reach {
    let mut reach = Reach::default();
    nodes.iter().for_each(|&node| extend(&mut reach, &places[node], chain));
    reach
}

fn extend(reach: &mut Reach, by: &Place, chain: usize) {
    if by.chain == chain {
        reach.iter_mut().zip(by.reach).for_each(|(own, other)| *own = other.max(*own));
    }
}

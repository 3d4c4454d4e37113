//! Graphs as executables hold them: a list of steps, each after those that it depends on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use cudrive_sys::{CUgraphConditionalNodeType, CUgraphExecUpdateResult as Why, CUgraphNodeType};

use super::{Action, AfterFault, Callback, EdgeData, Graph, Id, State, Status, Work, fail};

#[derive(Clone, Default)]
pub(crate) struct Program {
    pub steps: Vec<Step>,
    /// The steps that none depends on, in the order in which an update pairs them.
    exits: Vec<usize>,
    /// The number of chains that the steps fall into, each of which runs on one queue.
    pub lanes: usize,
    /// Its bodies' too.
    pub conditions: Vec<Arc<Condition>>,
}

#[derive(Clone)]
pub(crate) struct Step {
    pub node: Id,
    pub work: Work<Arc<Program>>,
    /// Indices of earlier steps.
    pub after: Vec<usize>,
    /// Of the edge from each of those.
    edges: Vec<EdgeData>,
    pub lane: usize,
    pub is_enabled: bool,
}

/// What matters about an executable when it is updated.
#[derive(Clone, Copy)]
pub(crate) struct UpdateRules {
    pub uses_priorities: bool,
    pub was_launched: bool,
}

pub(crate) struct Condition {
    pub handle: u64,
    pub initial: Option<u32>,
    pub value: AtomicU32,
}

#[derive(Clone)]
pub(crate) struct Branch<Body> {
    pub condition: Arc<Condition>,
    pub kind: CUgraphConditionalNodeType,
    pub bodies: Vec<Body>,
}

impl State {
    pub fn compile(&mut self, graph: Id) -> Status<Program> {
        let Graph { nodes, conditions, .. } = &*self.get::<Graph>(graph)?;
        let (nodes, mut unused) = (nodes.clone(), conditions.clone());
        let mut program = Program { conditions: unused.clone(), ..Program::default() };
        let mut places = BTreeMap::new();
        for node in self.sorted(&nodes)? {
            let (after, edges) = self.nodes[&node]
                .dependencies
                .iter()
                .map(|(node, data)| (places[node], *data))
                .unzip();
            let work = match self.nodes[&node].work.clone() {
                // The driver calls a graph's host nodes even after a fault, unlike the host functions of a stream.
                Work::Plain(name, Action::Callback(callback)) => Work::Plain(
                    name,
                    Action::Callback(Callback {
                        after_fault: AfterFault::CalledIfUnblocked,
                        ..callback
                    }),
                ),
                Work::Plain(name, mut action) => {
                    action.adopt_fixed_cluster();
                    Work::Plain(name, action)
                }
                Work::Record(event) => Work::Record(event),
                Work::Wait(event) => Work::Wait(event),
                Work::Child(child) => Work::Child(Arc::new(self.compile(child)?)),
                Work::Conditional(Branch { condition, kind, bodies }) => {
                    unused.retain(|other| other.handle != condition.handle);
                    let bodies = bodies.into_iter().map(|body| self.compile_body(body));
                    let bodies = bodies.collect::<Status<Vec<_>>>()?;
                    program.conditions.extend(bodies.iter().flat_map(|b| b.conditions.clone()));
                    Work::Conditional(Branch { condition, kind, bodies })
                }
            };
            places.insert(node, program.steps.len());
            program.steps.push(Step { node, work, after, edges, lane: 0, is_enabled: true });
        }
        if !unused.is_empty() {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE, "a conditional handle has no node"));
        }
        let mut taken: BTreeSet<usize> =
            program.steps.iter().flat_map(|step| step.after.clone()).collect();
        let candidates =
            self.graphs[&graph].joined.iter().chain(&nodes).filter_map(|node| places.get(node));
        program.exits = candidates.copied().filter(|&step| taken.insert(step)).collect();
        program.assign_lanes();
        Ok(program)
    }

    fn compile_body(&mut self, graph: Id) -> Status<Arc<Program>> {
        let body = self.compile(graph)?;
        if body.involves_host() {
            return Err(fail!(
                CUDA_ERROR_INVALID_VALUE,
                "a body has a host, event or semaphore node"
            ));
        }
        Ok(Arc::new(body))
    }

    /// The nodes in an order that the edges allow, and otherwise in their own.
    fn sorted(&self, nodes: &[Id]) -> Status<Vec<Id>> {
        let (mut missing, mut dependants) = (BTreeMap::new(), BTreeMap::<Id, Vec<Id>>::new());
        for &node in nodes {
            let dependencies = &self.nodes[&node].dependencies;
            dependencies
                .iter()
                .for_each(|&(other, _)| dependants.entry(other).or_default().push(node));
            missing.insert(node, dependencies.len());
        }
        let mut ready: BTreeSet<Id> = nodes.iter().copied().filter(|n| missing[n] == 0).collect();
        let mut order = Vec::new();
        while let Some(node) = ready.pop_first() {
            order.push(node);
            for later in dependants.remove(&node).unwrap_or_default() {
                let count = missing.entry(later).or_default();
                *count -= 1;
                ready.extend((*count == 0).then_some(later));
            }
        }
        match order.len() == nodes.len() {
            true => Ok(order),
            false => Err(fail!(CUDA_ERROR_INVALID_VALUE, "the graph has a cycle")),
        }
    }
}

impl Program {
    /// A lane only ever continues along an edge, so it adds no order that would hide a race.
    fn assign_lanes(&mut self) {
        let mut ends = Vec::new();
        for index in 0..self.steps.len() {
            let mut lanes = self.steps[index].after.iter().map(|&at| (at, self.steps[at].lane));
            let lane = lanes.find(|&(at, lane)| ends[lane] == at).map_or(ends.len(), |end| end.1);
            ends.resize(ends.len().max(lane + 1), index);
            (ends[lane], self.steps[index].lane) = (index, lane);
        }
        self.lanes = ends.len();
    }

    fn involves_host(&self) -> bool {
        self.steps.iter().any(|step| match &step.work {
            Work::Child(child) => child.involves_host(),
            Work::Record(_) | Work::Wait(_) => true,
            Work::Plain(
                _,
                Action::Callback(_) | Action::SignalSemaphore(_) | Action::WaitSemaphore(_),
            ) => true,
            _ => false,
        })
    }

    /// The step for a kernel, copy or fill node, which may be in a body or a child. Queued launches keep theirs.
    pub fn step_mut(&mut self, node: Id) -> Option<&mut Step> {
        self.steps.iter_mut().find_map(|step| match step {
            Step { work: Work::Conditional(branch), .. } => {
                branch.bodies.iter_mut().find_map(|body| Arc::make_mut(body).step_mut(node))
            }
            Step { work: Work::Child(child), .. } => Arc::make_mut(child).step_mut(node),
            Step { work: Work::Plain(_, Action::Nothing | Action::Callback(_)), .. } => None,
            Step { work: Work::Plain(..), .. } => Some(step).filter(|step| step.node == node),
            _ => None,
        })
    }

    /// What the child graph node `node` runs.
    pub fn child_mut(&mut self, node: Id) -> Option<&mut Arc<Self>> {
        self.steps.iter_mut().find_map(|step| match &mut step.work {
            Work::Child(child) if step.node == node => Some(child),
            _ => None,
        })
    }

    /// For each step, the one of `old` that it replaces. The driver pairs the exits first, and then the
    /// dependencies of each pair in their order.
    fn pair_with(&self, old: &Self) -> Result<Vec<usize>, Id> {
        if self.steps.len() != old.steps.len() {
            return Err(0);
        }
        if self.exits.len() != old.exits.len() {
            return Err(self.steps[self.exits[self.exits.len() - 1]].node);
        }
        let (mut partners, mut is_taken) =
            (vec![None; self.steps.len()], vec![false; old.steps.len()]);
        let mut pairs: Vec<_> =
            self.exits.iter().zip(&old.exits).map(|(&own, &other)| (own, other, own)).collect();
        while let Some((own, other, dependant)) = pairs.pop() {
            match partners[own].replace(other) {
                Some(known) if known == other => continue,
                None if !std::mem::replace(&mut is_taken[other], true) => {}
                _ => return Err(self.steps[dependant].node),
            }
            let (new, old) = (&self.steps[own], &old.steps[other]);
            if new.edges != old.edges {
                return Err(new.node);
            }
            pairs.extend(new.after.iter().zip(&old.after).map(|(&new, &old)| (new, old, own)));
        }
        // Every step leads to an exit, so every step has a partner.
        Ok(partners.into_iter().flatten().collect())
    }

    /// Takes on the node names and switches of `old`, or tells why and where it can't replace that.
    pub fn succeed(&mut self, old: &Self, rules: UpdateRules) -> Result<(), (Why, Id)> {
        let partners = self
            .pair_with(old)
            .map_err(|node| (Why::CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED, node))?;
        for (new, old) in
            self.steps.iter_mut().zip(partners.into_iter().map(|index| &old.steps[index]))
        {
            old.check_replaceable_by(&new.work).map_err(|why| (why, new.node))?;
            match (&mut new.work, &old.work) {
                (Work::Child(new), Work::Child(old)) => Arc::make_mut(new).succeed(old, rules)?,
                (
                    Work::Plain(_, Action::Kernel { launch, attributes, .. }),
                    Work::Plain(_, Action::Kernel { launch: old_launch, attributes: before, .. }),
                ) => {
                    if attributes.is_cooperative != before.is_cooperative
                        || (rules.uses_priorities && attributes.priority != before.priority)
                    {
                        return Err((Why::CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED, new.node));
                    }
                    // The driver reports success, but never drops a cluster, and after a launch the kernel goes on
                    // seeing the old one. A new grid counts as that here too, so that tests show the mistake early.
                    let is_regridded = before.cluster.is_some() && launch.grid != old_launch.grid;
                    if attributes.cluster.is_none() || rules.was_launched || is_regridded {
                        attributes.cluster = before.cluster;
                    }
                }
                (Work::Conditional(new), Work::Conditional(old)) => {
                    let mut pairs = new.bodies.iter_mut().zip(&old.bodies);
                    pairs.try_for_each(|(new, old)| Arc::make_mut(new).succeed(old, rules))?;
                }
                _ => {}
            }
            (new.node, new.is_enabled) = (old.node, old.is_enabled);
        }
        Ok(())
    }
}

impl Step {
    pub fn check_replaceable_by(&self, new: &Work<Arc<Program>>) -> Result<(), Why> {
        let shape = |work: &Work<Arc<Program>>| -> (CUgraphNodeType, [usize; 2]) {
            let details = match work {
                Work::Plain(_, Action::Copy { to, from, .. }) => {
                    [to, from].map(|place| place.is_on_host().into())
                }
                Work::Plain(_, Action::Fill { to, .. }) => [to.is_on_host().into(), 0],
                Work::Conditional(branch) => [branch.kind.0 as usize, branch.bodies.len()],
                _ => [0, 0],
            };
            (work.node_type(), details)
        };
        match (shape(&self.work), shape(new)) {
            (old, new) if old.0 != new.0 => Err(Why::CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED),
            (old, new) if old.1 != new.1 => Err(Why::CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED),
            _ => Ok(()),
        }
    }
}

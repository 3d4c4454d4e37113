//! Running an executable graph as ordinary operations.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cudrive_sys::CUgraphConditionalNodeType as Kind;

use super::queue::{Label, Op};
use super::{
    Action, Branch, Clock, Context, Event, Id, Membership, Program, Recorded, State, Status, Work,
};

pub(crate) struct Exec {
    pub context: Context,
    /// The graph that it was made from.
    pub source: Id,
    pub program: Arc<Program>,
    pub flags: u64,
    pub last_launch: Option<Clock>,
}

/// Where a program's operations go.
#[derive(Clone)]
struct Run {
    context: Context,
    name: String,
    /// The conditional node's operation that they are a part of.
    parent: Option<Arc<Label>>,
    side_queues: Vec<Id>,
    /// Where an event that a node waits for was recorded, if that was in a capture which is still going.
    joined: Option<Membership>,
}

/// A conditional node that is running its bodies.
pub(super) struct Branching {
    run: Run,
    queue: Id,
    /// The end of the body that was queued last.
    pub end: Clock,
}

impl State {
    pub fn launch_graph(&mut self, id: Id, stream: Id) -> Status {
        let Exec { context, program, last_launch, .. } = &self.execs[&id];
        let (program, last_launch) = (program.clone(), last_launch.clone().unwrap_or_default());
        let name = format!("graph {id:#x}");
        let mut run =
            Run { context: *context, name, parent: None, side_queues: Vec::new(), joined: None };

        let reset = Action::ResetConditions(program.conditions.clone());
        let start = self.enqueue(stream, &[&last_launch], "the start of a graph", reset);
        let end = self.enqueue_program(&program, stream, &start, &mut run);
        run.side_queues.into_iter().for_each(|queue| self.queues.close(queue));
        self.get::<Exec>(id)?.last_launch = Some(end?);
        // The driver pulls the stream into that capture, as if the stream itself had waited.
        self.streams.entry(stream).and_modify(|stream| stream.capture = run.joined);
        Ok(())
    }

    /// Its first lane and its end go on `queue`.
    fn enqueue_program(
        &mut self,
        program: &Program,
        queue: Id,
        start: &Clock,
        run: &mut Run,
    ) -> Status<Clock> {
        let mut queues = vec![queue];
        queues.extend((1..program.lanes).map(|_| self.queues.open_hidden(run.context)));
        run.side_queues.extend(&queues[1..]);

        let mut ends: Vec<Clock> = Vec::with_capacity(program.steps.len());
        for (index, step) in program.steps.iter().enumerate() {
            let (queue, mut after) = (queues[step.lane], start.clone());
            step.after.iter().for_each(|&earlier| after.join(&ends[earlier]));
            let time = Arc::default();
            let (name, action) = match &step.work {
                _ if !step.is_enabled => ("a disabled node", Action::Nothing),
                Work::Plain(name, action) => (name.as_str(), action.clone()),
                Work::Record(_) => ("an event", Action::TakeTime(Arc::clone(&time))),
                Work::Wait(event) => {
                    match self.get::<Event>(*event)?.recorded.clone() {
                        Recorded::At(clock, _) => after.join(&clock),
                        Recorded::InCapture(member)
                            if self.captures.contains_key(&member.capture) =>
                        {
                            run.joined = Some(member)
                        }
                        _ => {}
                    }
                    ("a wait", Action::Nothing)
                }
                Work::Child(child) => {
                    after = self.enqueue_program(child, queue, &after, run)?;
                    ("a child graph", Action::Nothing)
                }
                Work::Conditional(branch) => ("a conditional", Action::Branch(branch.clone())),
            };
            let name = format!("{name} in node {index} of {}", run.name);
            let end = self.enqueue_within(run.parent.as_ref(), queue, &[&after], name, action);
            if let Work::Record(event) = step.work {
                self.get::<Event>(event)?.recorded = Recorded::At(end.clone(), time);
            }
            ends.push(end);
        }
        let mut after = start.clone();
        queues.iter().for_each(|&queue| after.join(&self.queues.tail(queue)));
        let name = "the end of a graph";
        Ok(self.enqueue_within(run.parent.as_ref(), queue, &[&after], name, Action::Nothing))
    }

    /// Queues the next body of the conditional node at the head of `queue`, whose last one has
    /// finished. Tells whether the node is done instead.
    pub(super) fn advance_branch(
        &mut self,
        queue: Id,
        branch: &Branch<Arc<Program>>,
        branching: &mut Option<Branching>,
    ) -> bool {
        let Op { label, clock, context, .. } = &*self.queues.head_mut(queue);
        let (label, end, context) = (label.clone(), clock.clone(), *context);
        let value = branch.condition.value.load(Ordering::Relaxed) as usize;
        let body = match branch.kind {
            _ if self.check_healthy(context).is_err() => None,
            Kind::CU_GRAPH_COND_TYPE_WHILE => branch.bodies.first().filter(|_| value != 0),
            _ if branching.is_some() => None,
            Kind::CU_GRAPH_COND_TYPE_IF => branch.bodies.get(usize::from(value == 0)),
            _ => branch.bodies.get(value),
        };
        let Some(body) = body else {
            let queues = branching.take().into_iter().flat_map(|own| own.run.side_queues);
            queues.for_each(|queue| self.queues.discard(queue));
            return true;
        };
        let Branching { run, queue, end } = branching.get_or_insert_with(|| {
            let (queue, name) = (self.queues.open_hidden(context), format!("the body of {label}"));
            let run =
                Run { context, name, parent: Some(label), side_queues: vec![queue], joined: None };
            Branching { run, queue, end }
        });
        *end = self.enqueue_program(body, *queue, end, run).expect("a body has no event to miss");
        false
    }
}

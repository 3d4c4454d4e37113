//! Queues of operations, and the order between them.
//!
//! One operation is ordered after another if its [`Clock`] says so, or if the host knew the other to
//! have finished when it was issued. Neither depends on how the device happens to schedule them.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::Thread;

use super::objects::fresh_id;
use super::{Action, Context, Id, State};

/// For each queue, how many of its operations come before some point.
#[derive(Clone, Debug, Default)]
pub(crate) struct Clock(Vec<(Id, u64)>);

impl Clock {
    fn get(&self, queue: Id) -> u64 {
        self.0.iter().find(|(id, _)| *id == queue).map_or(0, |&(_, count)| count)
    }

    fn raise(&mut self, queue: Id, count: u64) {
        match self.0.iter_mut().find(|(id, _)| *id == queue) {
            Some((_, own)) => *own = count.max(*own),
            None => self.0.push((queue, count)),
        }
    }

    pub fn includes(&self, label: &Label) -> bool {
        self.get(label.queue) >= label.position
    }

    pub fn join(&mut self, other: &Self) {
        other.0.iter().for_each(|&(queue, count)| self.raise(queue, count));
    }
}

/// An operation's identity, which the memory that it touched remembers.
pub(crate) struct Label {
    pub name: Cow<'static, str>,
    queue: Id,
    /// Its place in its queue, from 1.
    position: u64,
    /// Its place among all operations.
    serial: u64,
    /// The serial of the first operation issued after the host learnt that this had finished.
    known_from: AtomicU64,
    /// The conditional node that it is a part of. That stands for it outside the body.
    parent: Option<Arc<Label>>,
    thread: Thread,
}

impl Label {
    /// Says that this operation did `what`.
    pub fn blame(&self, what: &str) -> String {
        format!("{self}: {what}{}", self.issuer())
    }

    /// Names the thread that enqueued it, which under `cargo test` has the name of its test.
    pub fn issuer(&self) -> String {
        match (&self.parent, self.thread.name()) {
            (Some(parent), _) => parent.issuer(),
            (None, None | Some("main")) => String::new(),
            (None, Some(name)) => format!(" (enqueued by the thread `{name}`)"),
        }
    }

    pub fn is_known_by(&self, serial: u64) -> bool {
        self.known_from.load(Ordering::Relaxed) <= serial
            || self.parent.as_ref().is_some_and(|parent| parent.is_known_by(serial))
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (operation {} of stream {:#x})", self.name, self.position, self.queue)
    }
}

pub(crate) struct Op {
    pub label: Arc<Label>,
    /// What comes before it.
    pub clock: Clock,
    /// It also follows what the host had waited for by this serial.
    pub knows_until: u64,
    pub context: Context,
    pub action: Action,
}

impl Op {
    /// The point just after it.
    pub fn end(&self) -> Clock {
        let mut clock = self.clock.clone();
        clock.raise(self.label.queue, self.label.position);
        clock
    }

    pub fn follows(&self, other: &Label) -> bool {
        self.clock.includes(other)
            || other.is_known_by(self.knows_until)
            || other.parent.as_ref().is_some_and(|parent| self.follows(parent))
    }
}

struct Queue {
    context: Context,
    pending: VecDeque<Op>,
    /// Everything issued so far.
    clock: Clock,
    done: u64,
    /// Operations that the host has not seen finish.
    unknown: VecDeque<Arc<Label>>,
    is_open: bool,
}

/// A queue that is missing has finished, and the host knows it.
#[derive(Default)]
pub(crate) struct Queues {
    all: BTreeMap<Id, Queue>,
    /// Those with pending operations.
    busy: BTreeSet<Id>,
    next_serial: u64,
}

impl Queues {
    pub fn open(&mut self, id: Id, context: Context) {
        let (pending, clock, unknown) = Default::default();
        self.all.insert(id, Queue { context, pending, clock, done: 0, unknown, is_open: true });
    }

    /// A queue that no stream stands for.
    pub fn open_hidden(&mut self, context: Context) -> Id {
        let id = fresh_id();
        self.open(id, context);
        id
    }

    pub fn close(&mut self, id: Id) {
        self.all.entry(id).and_modify(|queue| queue.is_open = false);
        self.forget_if_over(id);
    }

    /// For a finished queue that the host will never ask about.
    pub fn discard(&mut self, id: Id) {
        self.all.remove(&id);
    }

    fn forget_if_over(&mut self, id: Id) {
        if self.all.get(&id).is_some_and(|queue| !queue.is_open && queue.unknown.is_empty()) {
            self.all.remove(&id);
        }
    }

    /// Everything issued on `id` so far.
    pub fn tail(&self, id: Id) -> Clock {
        self.all.get(&id).map(|queue| queue.clock.clone()).unwrap_or_default()
    }

    /// Everything issued in the contexts that are `wanted`.
    pub fn tails(&self, wanted: impl Fn(Context) -> bool) -> Clock {
        let queues = self.all.iter().filter(|(_, queue)| wanted(queue.context));
        Clock(queues.map(|(&id, queue)| (id, queue.clock.get(id))).collect())
    }

    /// The last operation issued on `id`, unless the host has seen it finish.
    pub fn newest(&self, id: Id) -> Option<Arc<Label>> {
        self.all.get(&id)?.unknown.back().cloned()
    }

    pub fn backlog(&self, id: Id) -> usize {
        self.all.get(&id).map_or(0, |queue| queue.pending.len())
    }

    pub fn has_reached(&self, clock: &Clock) -> bool {
        clock.0.iter().all(|(id, count)| self.all.get(id).is_none_or(|queue| queue.done >= *count))
    }

    /// The host has learnt that `clock` is reached, so all that it issues from now on follows that.
    pub(super) fn learn(&mut self, clock: &Clock) {
        for &(id, count) in &clock.0 {
            let Some(queue) = self.all.get_mut(&id) else { continue };
            let known = queue.unknown.partition_point(|label| label.position <= count);
            queue
                .unknown
                .drain(..known)
                .for_each(|label| label.known_from.store(self.next_serial, Ordering::Relaxed));
            self.forget_if_over(id);
        }
    }

    /// The serial of the oldest operation that has yet to finish, or of the next one.
    pub fn oldest_serial(&self) -> u64 {
        self.heads().map(|(_, op)| op.label.serial).min().unwrap_or(self.next_serial)
    }

    pub fn next_serial(&self) -> u64 {
        self.next_serial
    }

    pub fn heads(&self) -> impl Iterator<Item = (Id, &Op)> {
        self.busy.iter().map(|&id| (id, &self.all[&id].pending[0]))
    }

    pub fn head_mut(&mut self, id: Id) -> &mut Op {
        &mut self.all.get_mut(&id).expect("a busy queue exists").pending[0]
    }

    pub fn finish_head(&mut self, id: Id) -> Op {
        let queue = self.all.get_mut(&id).expect("a busy queue exists");
        queue.done += 1;
        if queue.pending.len() == 1 {
            self.busy.remove(&id);
        }
        queue.pending.pop_front().expect("a busy queue has a head")
    }

    fn push(
        &mut self,
        parent: Option<&Arc<Label>>,
        id: Id,
        after: &[&Clock],
        name: Cow<'static, str>,
        action: Action,
    ) -> Clock {
        let mut clock = self.tail(id);
        after.iter().for_each(|other| clock.join(other));
        let is_news = |queue: &Queue, count: u64| {
            queue.unknown.front().is_some_and(|first| first.position <= count)
        };
        // A body counts as issued with its node, when the host may have known less than now.
        clock.0.retain(|&(other, count)| {
            parent.is_some()
                || other == id
                || self.all.get(&other).is_some_and(|q| is_news(q, count))
        });

        let (position, serial) =
            (clock.get(id) + 1, parent.map_or(self.next_serial, |parent| parent.serial));
        let label = Arc::new(Label {
            name,
            queue: id,
            position,
            thread: std::thread::current(),
            serial,
            known_from: AtomicU64::new(u64::MAX),
            parent: parent.cloned(),
        });
        let queue = self.all.get_mut(&id).expect("an open queue exists");
        queue.clock.clone_from(&clock);
        queue.clock.raise(id, position);
        queue.unknown.push_back(label.clone());
        queue.pending.push_back(Op {
            label,
            clock,
            knows_until: serial,
            context: queue.context,
            action,
        });
        self.busy.insert(id);
        self.next_serial += 1;
        queue.clock.clone()
    }
}

impl State {
    /// Queues `action` on `id`, also after the given points, and returns the point after it.
    pub fn enqueue(
        &mut self,
        id: Id,
        after: &[&Clock],
        name: impl Into<Cow<'static, str>>,
        action: Action,
    ) -> Clock {
        self.enqueue_within(None, id, after, name, action)
    }

    /// As `enqueue`, for an operation that may be a part of `parent`.
    pub(super) fn enqueue_within(
        &mut self,
        parent: Option<&Arc<Label>>,
        id: Id,
        after: &[&Clock],
        name: impl Into<Cow<'static, str>>,
        action: Action,
    ) -> Clock {
        let implicit = self.implicit_order(id);
        let after: Vec<&Clock> = after.iter().copied().chain([&implicit]).collect();
        let clock = self.queues.push(parent, id, &after, name.into(), action);
        self.start_device();
        clock
    }

    /// The legacy stream and the blocking streams of its context wait for one another.
    pub fn implicit_order(&self, id: Id) -> Clock {
        let mut clock = Clock::default();
        if let Some(own) = self.streams.get(&id).filter(|own| own.is_legacy || own.is_blocking) {
            for (&other, stream) in
                self.streams.iter().filter(|(_, stream)| stream.context == own.context)
            {
                if (own.is_legacy && stream.is_blocking) || (own.is_blocking && stream.is_legacy) {
                    clock.join(&self.queues.tail(other));
                }
            }
        }
        clock
    }
}

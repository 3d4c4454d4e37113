//! The queue of deferred drops: objects that the device may still use, and destructors that could not run yet.
//!
//! No thread does this in the background. A later allocation, replay or wait collects what is due.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::{RawContext, report, run_or_defer};
use crate::base::{Mutex, Rank, Result, Retained};

/// One call asks the driver about at most this many streams in vain, since a query costs as much as an allocation.
const QUERIES_PER_CALL: usize = 4;
/// After this many calls in a row have found nothing, allocations and replays ask about only one stream, and only
/// once in this many calls.
const PATIENCE: usize = 16;

/// The work on one stream up to some point.
pub(crate) trait PendingWork: Send + Sync + 'static {
    /// A number for the stream, and one that grows along it.
    fn position(&self) -> (usize, u64);

    fn is_known_finished(&self) -> bool;

    /// Whether the work is behind a wait for a value, which only the asking thread may be able to end.
    fn may_need_the_host(&self) -> bool;

    /// Whether the device is done with the work, as far as can be told without blocking.
    fn poll(&self) -> bool;

    /// Blocks, and tells whether the device is done with the work.
    fn wait_in_drop(&self) -> bool;
}

/// Whether it is worth waiting for an object when memory has run out.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Holds {
    /// Or memory that is known and waited for in another way.
    NoMemory,
    PerhapsMemory,
}

type Destructor = Box<dyn FnOnce() -> Result<()> + Send>;
/// Oldest first. An object stands in the line of every stream that it waits for.
type Line = VecDeque<(Arc<dyn PendingWork>, Retained, Holds)>;
type IsOver = fn(&(dyn PendingWork + 'static)) -> bool;

/// These wait only for a thread that may call the driver.
static DESTRUCTORS: Mutex<Vec<Destructor>> = Mutex::new(Rank::Cleanup, Vec::new());
/// A hint that spares the lock, as is [`DeferredDrops::any`]. Each changes only under its lock.
static ANY_DESTRUCTORS: AtomicBool = AtomicBool::new(false);

/// The objects of one context that wait for the device.
pub(super) struct DeferredDrops {
    lines: Mutex<Lines>,
    any: AtomicBool,
    /// The calls in a row that have found nothing to drop.
    calls_in_vain: AtomicUsize,
    /// The context's last handle is gone, so no later call will come to collect anything.
    is_closed: AtomicBool,
}

#[derive(Default)]
struct Lines {
    by_stream: HashMap<usize, Line>,
    /// Each stream that has a line, in the order in which they are to be polled.
    turns: VecDeque<usize>,
    /// The streams on which the host has just seen the first work in the line finish.
    due: Vec<usize>,
    objects: usize,
}

impl Default for DeferredDrops {
    fn default() -> Self {
        let (any, calls_in_vain, is_closed) = Default::default();
        Self { lines: Mutex::new(Rank::Cleanup, Lines::default()), any, calls_in_vain, is_closed }
    }
}

pub(super) fn defer(destructor: Destructor) {
    let mut destructors = DESTRUCTORS.lock();
    destructors.push(destructor);
    ANY_DESTRUCTORS.store(true, Ordering::Relaxed);
}

/// Runs the destructors that were deferred. The caller may use the driver.
#[inline]
pub(crate) fn run_deferred_destructors() {
    #[cold]
    fn run_all() {
        let mut queue = DESTRUCTORS.lock();
        ANY_DESTRUCTORS.store(false, Ordering::Relaxed);
        let destructors = std::mem::take(&mut *queue);
        drop(queue);
        destructors.into_iter().for_each(|destructor| report(destructor()));
    }
    if ANY_DESTRUCTORS.load(Ordering::Relaxed) {
        run_all();
    }
}

impl RawContext {
    /// Drops `object` once all of `work` has finished. A destructor may call this.
    pub fn drop_after<W: PendingWork>(
        self: &Arc<Self>,
        mut work: Vec<W>,
        object: Retained,
        holds: Holds,
    ) {
        let context = self.clone();
        run_or_defer(move || {
            work.retain(|work| !work.poll());
            work.into_iter()
                .for_each(|work| context.deferred.push(Arc::new(work), object.clone(), holds));
            drop(object);
            if context.deferred.is_closed.load(Ordering::Relaxed) {
                context.close_deferred();
            }
            Ok(())
        });
    }

    /// Has the next collection look at `stream`'s line, if the work at its head is known to have finished.
    pub fn note_progress(&self, stream: usize) {
        if self.deferred.any.load(Ordering::Relaxed) {
            let mut lines = self.deferred.lines.lock();
            let is_due = lines.head(stream).is_some_and(|head| head.is_known_finished());
            if is_due && lines.due.last() != Some(&stream) {
                lines.due.push(stream);
            }
        }
    }

    /// Drops what is known to be due, and now and then asks the driver. The caller may use the driver.
    #[inline]
    pub fn collect_deferred(&self) {
        run_deferred_destructors();
        if self.deferred.any.load(Ordering::Relaxed) {
            self.deferred.collect(match self.deferred.calls_in_vain.load(Ordering::Relaxed) {
                ..PATIENCE => QUERIES_PER_CALL,
                calls => usize::from(calls % PATIENCE == 0),
            });
        }
    }

    /// As [`collect_deferred`](Self::collect_deferred), but always asks about a few streams.
    #[inline]
    pub fn collect_deferred_after_wait(&self) {
        run_deferred_destructors();
        if self.deferred.any.load(Ordering::Relaxed) {
            self.deferred.collect(QUERIES_PER_CALL);
        }
    }

    /// As [`collect_deferred`](Self::collect_deferred), but asks about every stream.
    pub fn collect_all_deferred(&self) {
        run_deferred_destructors();
        self.deferred.drop_all_that(PendingWork::poll);
    }

    /// Each object that is waiting, once.
    pub fn deferred_objects(&self) -> Vec<Retained> {
        let (lines, mut seen) = (self.deferred.lines.lock(), HashSet::new());
        let objects = lines.by_stream.values().flatten().map(|(_, object, _)| object);
        objects.filter(|object| seen.insert(Arc::as_ptr(object).addr())).cloned().collect()
    }

    /// For each stream, the first work that an object which may hold memory waits for.
    pub fn deferred_work_that_may_free(&self) -> Vec<Arc<dyn PendingWork>> {
        let first = |line: &Line| {
            line.iter().find(|entry| entry.2 == Holds::PerhapsMemory).map(|entry| entry.0.clone())
        };
        let mut all =
            Vec::from_iter(self.deferred.lines.lock().by_stream.values().filter_map(first));
        all.retain(|work| !work.may_need_the_host());
        all
    }

    /// Waits for what is deferred and drops it, now and from now on.
    pub fn close_deferred(&self) {
        // The lines' lock is taken next, so each push comes before that or sees the flag.
        self.deferred.is_closed.store(true, Ordering::Relaxed);
        // There is no later chance, so a wait that fails gets a second one.
        self.deferred.drop_all_that(|work| work.wait_in_drop() || work.wait_in_drop());
    }
}

impl DeferredDrops {
    fn push(&self, work: Arc<dyn PendingWork>, object: Retained, holds: Holds) {
        let (stream, lines) = (work.position().0, &mut *self.lines.lock());
        let begin_line = || {
            lines.turns.push_back(stream);
            Line::new()
        };
        lines.by_stream.entry(stream).or_insert_with(begin_line).push_back((work, object, holds));
        lines.objects += 1;
        self.any.store(true, Ordering::Relaxed);
    }

    #[inline(never)]
    fn collect(&self, queries: usize) {
        let (mut found, mut asked_in_vain) = (false, 0);
        loop {
            let mut lines = self.lines.lock();
            let (stream, is_over): (_, IsOver) = match lines.due.pop() {
                Some(stream) => (stream, PendingWork::is_known_finished),
                None if asked_in_vain >= queries.min(lines.turns.len()) => break,
                None => {
                    let Some(stream) = lines.next_turn() else { break };
                    asked_in_vain += 1;
                    (stream, PendingWork::poll)
                }
            };
            drop(lines);
            if self.drop_heads(stream, is_over) {
                (found, asked_in_vain) = (true, 0);
            }
        }
        let calls =
            if found { 0 } else { self.calls_in_vain.load(Ordering::Relaxed).wrapping_add(1) };
        self.calls_in_vain.store(calls, Ordering::Relaxed);
    }

    /// Goes on until a whole round drops nothing, since destructors may defer more.
    fn drop_all_that(&self, is_over: IsOver) {
        let round = || {
            let streams = self.lines.lock().turns.clone();
            streams.into_iter().fold(false, |any, stream| self.drop_heads(stream, is_over) | any)
        };
        while round() {}
    }

    /// Drops the objects at the head of `stream`'s line for as long as their work `is_over`. Tells whether any went.
    fn drop_heads(&self, stream: usize, is_over: IsOver) -> bool {
        let head = || self.lines.lock().head(stream).cloned();
        let mut any = false;
        while let Some(over) = head().filter(|head| is_over(&**head)) {
            let mut lines = self.lines.lock();
            // Another thread may have taken that head meanwhile.
            let is_due =
                |(work, ..): &mut (Arc<dyn PendingWork>, _, _)| work.position() <= over.position();
            let line = lines.by_stream.get_mut(&stream);
            let due = line
                .and_then(|line| line.front_mut().is_some_and(is_due).then(|| line.pop_front()));
            lines.objects -= usize::from(due.is_some());
            if lines.objects == 0 {
                *lines = Lines::default();
                self.any.store(false, Ordering::Relaxed);
            }
            // Destructors may defer more.
            drop((lines, due));
            any = true;
        }
        any
    }
}

impl Lines {
    fn head(&self, stream: usize) -> Option<&Arc<dyn PendingWork>> {
        self.by_stream.get(&stream)?.front().map(|(work, ..)| work)
    }

    /// The next stream that has something waiting for it. Empty lines go on the way.
    fn next_turn(&mut self) -> Option<usize> {
        loop {
            let stream = self.turns.pop_front()?;
            if self.head(stream).is_some() {
                self.turns.push_back(stream);
                return Some(stream);
            }
            self.by_stream.remove(&stream);
        }
    }
}

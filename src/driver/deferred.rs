//! The queue of deferred drops: objects that the device may still use, and destructors that could not run yet.
//!
//! There is no background thread. A later allocation, replay or wait collects what is due.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{RawContext, report, run_or_defer};
use crate::base::{Mutex, Rank, Result, Retained};

/// The work on one stream up to some point.
pub(crate) trait PendingWork: Send + Sync + 'static {
    /// A number for the stream, and one that grows along it.
    fn position(&self) -> (usize, u64);

    fn is_known_finished(&self) -> bool;

    /// Whether the device is done with the work, as far as can be told without blocking.
    fn poll(&self) -> bool;

    /// Blocks, and tells whether the device is done with the work.
    fn wait_in_drop(&self) -> bool;
}

type Destructor = Box<dyn FnOnce() -> Result<()> + Send>;
/// Oldest first, and never empty. An object stands in the line of every stream that it waits for.
type Line = VecDeque<(Arc<dyn PendingWork>, Retained)>;

struct DeferredDrops {
    /// These wait only for a thread that may call the driver.
    destructors: Vec<Destructor>,
    /// By context, and then by stream.
    waiting: BTreeMap<u64, BTreeMap<usize, Line>>,
}

static QUEUE: Mutex<DeferredDrops> =
    Mutex::new(Rank::Cleanup, DeferredDrops { destructors: Vec::new(), waiting: BTreeMap::new() });
/// A hint that spares the lock, as is [`DeferredFlags::any`]. Each changes only under the lock.
static ANY_DESTRUCTORS: AtomicBool = AtomicBool::new(false);

/// A context's part of the queue's state.
#[derive(Default)]
pub(super) struct DeferredFlags {
    any: AtomicBool,
    /// The context's last handle is gone, so no later call will come to collect anything.
    is_closed: AtomicBool,
}

pub(super) fn defer(destructor: Destructor) {
    let mut queue = QUEUE.lock();
    queue.destructors.push(destructor);
    ANY_DESTRUCTORS.store(true, Ordering::Relaxed);
}

/// Runs the destructors that were deferred. The caller may use the driver.
#[inline]
pub(crate) fn run_deferred_destructors() {
    #[cold]
    fn run_all() {
        let mut queue = QUEUE.lock();
        ANY_DESTRUCTORS.store(false, Ordering::Relaxed);
        let destructors = std::mem::take(&mut queue.destructors);
        drop(queue);
        destructors.into_iter().for_each(|destructor| report(destructor()));
    }
    if ANY_DESTRUCTORS.load(Ordering::Relaxed) {
        run_all();
    }
}

impl RawContext {
    /// Drops `object` once all of `work` has finished. A destructor may call this.
    pub fn drop_after<W: PendingWork>(self: &Arc<Self>, work: Vec<W>, object: Retained) {
        let context = self.clone();
        run_or_defer(move || {
            context.push_deferred(work, object);
            Ok(())
        });
    }

    fn push_deferred<W: PendingWork>(&self, mut work: Vec<W>, object: Retained) {
        work.retain(|work| !work.poll());
        if work.is_empty() {
            return;
        }
        let mut queue = QUEUE.lock();
        let lines = queue.waiting.entry(self.id).or_default();
        for work in work {
            lines.entry(work.position().0).or_default().push_back((Arc::new(work), object.clone()));
        }
        self.deferred.any.store(true, Ordering::Relaxed);
        drop(queue);
        if self.deferred.is_closed.load(Ordering::Relaxed) {
            self.close_deferred();
        }
    }

    /// Drops what is due. The caller may use the driver.
    #[inline]
    pub fn collect_deferred(&self) {
        run_deferred_destructors();
        if self.deferred.any.load(Ordering::Relaxed) {
            while self.drop_heads(PendingWork::poll) {}
        }
    }

    /// Waits for what is deferred and drops it, to make room. Tells whether there was anything.
    pub fn drain_deferred(&self) -> bool {
        let any = self.deferred.any.load(Ordering::Relaxed);
        while self.drop_heads(PendingWork::wait_in_drop) {}
        any
    }

    /// Waits for what is deferred and drops it, now and from now on.
    pub fn close_deferred(&self) {
        // `drop_heads` then takes the lock, so each push comes before that or sees the flag.
        self.deferred.is_closed.store(true, Ordering::Relaxed);
        // There is no later chance, so a wait that fails gets a second one.
        while self.drop_heads(|work| work.wait_in_drop() || work.wait_in_drop()) {}
    }

    /// Drops the objects at the head of each line whose first work `is_over`. Tells whether any went.
    #[inline(never)]
    fn drop_heads(&self, is_over: fn(&(dyn PendingWork + 'static)) -> bool) -> bool {
        let heads = |lines: &BTreeMap<_, Line>| {
            Vec::from_iter(lines.values().map(|line| line[0].0.clone()))
        };
        let Some(mut over) = QUEUE.lock().waiting.get(&self.id).map(heads) else { return false };
        over.retain(|work| is_over(&**work));
        let reached = BTreeMap::from_iter(over.iter().map(|work| work.position()));

        // Declared before the guard, since destructors may defer more.
        let mut due = Vec::new();
        let mut queue = QUEUE.lock();
        let lines = queue.waiting.entry(self.id).or_default();
        lines.retain(|stream, line| {
            let is_due = |work: &dyn PendingWork| {
                work.is_known_finished() || reached.get(stream) >= Some(&work.position().1)
            };
            due.extend(line.drain(..line.iter().take_while(|(work, _)| is_due(&**work)).count()));
            !line.is_empty()
        });
        if lines.is_empty() {
            queue.waiting.remove(&self.id);
            self.deferred.any.store(false, Ordering::Relaxed);
        }
        !due.is_empty()
    }
}

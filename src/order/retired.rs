//! Objects that were dropped while the device may still use them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::SyncPoint;
use crate::context::RawContext;
use crate::driver::lock;
use crate::driver::release::{run_or_defer, run_put_off};

/// Anything that is held only so that it stays alive.
pub(crate) type Retained = Arc<dyn Send + Sync>;

#[derive(Default)]
pub(crate) struct Retired {
    any: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// One line for each stream, none empty. An object stands in every line that it waits for.
    lines: Vec<VecDeque<(SyncPoint, Retained)>>,
    /// The context has ended, so no later call will come to release anything.
    closed: bool,
}

impl Retired {
    /// Drops `object` once all of `marks` have finished. The caller holds none of the crate's locks.
    pub fn push(&self, marks: impl IntoIterator<Item = SyncPoint>, object: Retained) {
        let pending: Vec<SyncPoint> = marks.into_iter().filter(|mark| !mark.poll()).collect();
        if pending.is_empty() {
            return;
        }
        let mut state = lock(&self.state);
        for mark in pending {
            let entry = (mark, object.clone());
            match state.lines.iter_mut().find(|line| line[0].0.is_on(&entry.0.clock)) {
                Some(line) => line.push_back(entry),
                None => state.lines.push(VecDeque::from([entry])),
            }
        }
        self.any.store(true, Ordering::Relaxed);
        let closed = state.closed;
        drop(state);
        if closed {
            self.close();
        }
    }

    /// Waits for what is retired, to make room. Tells whether there was anything.
    pub fn drain(&self) -> bool {
        let any = self.any.load(Ordering::Relaxed);
        while self.release_where(SyncPoint::wait_in_drop) {}
        any
    }

    /// Waits for and releases everything, now and from now on.
    pub fn close(&self) {
        lock(&self.state).closed = true;
        // There is no later chance, so a wait that fails gets a second one.
        let outlast = |mark: &SyncPoint| mark.wait_in_drop() || mark.wait_in_drop();
        while self.release_where(outlast) {}
    }

    /// Drops the objects at the head of each line whose first mark `is_over`. Tells if any went.
    fn release_where(&self, is_over: impl Fn(&SyncPoint) -> bool) -> bool {
        let mut over: Vec<SyncPoint> =
            lock(&self.state).lines.iter().map(|line| line[0].0.clone()).collect();
        over.retain(is_over);
        let goes = |mark: &SyncPoint| {
            mark.is_known_finished()
                || over.iter().any(|over| over.is_on(&mark.clock) && over.epoch >= mark.epoch)
        };
        let mut released = Vec::new();
        let mut state = lock(&self.state);
        state.lines.retain_mut(|line| {
            let count = line.iter().take_while(|(mark, _)| goes(mark)).count();
            released.extend(line.drain(..count));
            !line.is_empty()
        });
        self.any.store(!state.lines.is_empty(), Ordering::Relaxed);
        // Destructors may retire more.
        drop(state);
        !released.is_empty()
    }
}

impl RawContext {
    /// Drops `object` once `mark` has finished. A destructor may call this.
    pub fn retire(self: &Arc<Self>, mark: SyncPoint, object: Retained) {
        let context = self.clone();
        run_or_defer(move || {
            context.retired.push([mark], object);
            Ok(())
        });
    }

    /// Releases what waited for work that has now finished, and what callbacks dropped.
    /// The caller may use the driver, and holds none of the crate's locks.
    #[inline]
    pub fn collect_deferred(&self) {
        run_put_off();
        if self.retired.any.load(Ordering::Relaxed) {
            while self.retired.release_where(SyncPoint::poll) {}
        }
    }
}

//! A step of a graph cache: operations are ordered as ever, but listed and not enqueued. Each *chunk* of the list then
//! goes to the driver as one graph, or one by one.

mod keyed;
mod other_code;
mod stats;
mod store;

use std::any::Any;
use std::sync::atomic::Ordering;

use self::keyed::KeyedWork;
pub(crate) use self::other_code::CallSite;
pub(super) use self::other_code::make_way_for_other_code;
use self::other_code::{OtherCode, Pause};
pub use self::stats::{ChunkCuts, ChunkMisses, GraphCacheStats};
use self::store::Store;
use super::open::OPEN_SUBMISSIONS;
use super::{ContextState, Queue};
use crate::alloc::free_held;
use crate::base::{Error, Result};
use crate::driver::process::{self, ThreadTag};
use crate::driver::{report, retry_once};
use crate::op::{Explain, Extents, Listable, Mode, Movers, OpList, SingleGraphs, Target};
use crate::sync::{Backlog, Cut, LockedClock};

/// A cache's state. It lies in the stream's clock while a step runs.
pub(crate) struct Step {
    list: OpList,
    store: Store,
    other_code: OtherCode,
    keyed: KeyedWork,
    /// Only this thread's operations are listed, so that each other thread gets its own errors.
    thread: ThreadTag,
    /// The first error of a flush, until the step's thread hears of it.
    error: Option<Error>,
    explain: Explain,
    singles: SingleGraphs,
}

/// What a step needs to know of an operation.
pub(super) struct Candidate<'a> {
    pub listable: Option<Listable<'a>>,
    pub conflicts_with_an_export: bool,
    pub extents: Extents,
    pub is_work: bool,
    pub cut: Cut,
}

impl Step {
    pub fn new(limit: usize, captures_other_code: bool, explain: Explain) -> Self {
        let (list, mut store, singles) = <(OpList, Store, _)>::default();
        store.limit = limit;
        let (other_code, thread) = (OtherCode::new(captures_other_code), ThreadTag::current());
        Self {
            list,
            store,
            other_code,
            keyed: KeyedWork::new(limit),
            thread,
            error: None,
            explain,
            singles,
        }
    }

    pub fn stats(&self) -> GraphCacheStats {
        self.store.stats
    }

    pub fn reset_stats(&mut self) {
        let GraphCacheStats { graphs, bytes, .. } = self.store.stats;
        self.store.stats = GraphCacheStats { graphs, bytes, ..Default::default() };
    }

    pub fn clear(&mut self) {
        self.store.clear();
        self.singles = SingleGraphs::default();
        self.other_code.forget_sites();
        self.keyed.clear();
    }

    fn fail(&mut self, error: Error) {
        match self.error {
            None => self.error = Some(error),
            // After a fault every call fails alike.
            Some(_) if error.is_fatal() => {}
            Some(_) => report(Err(error)),
        }
    }

    /// For a call in the step, which fails in place of an earlier one.
    fn check(&mut self) -> Result<()> {
        self.error.take().map_or(Ok(()), |error| Err(error.prefix("earlier in this step")))
    }
}

impl Backlog for Step {
    fn flush(&mut self, stream: &mut LockedClock<'_>, cut: Cut) {
        if self.list.is_empty() {
            return;
        }
        stream.set_has_backlog(false);
        self.store.stats.cuts.count(cut);
        let mut list = std::mem::take(&mut self.list);
        match retry_once(|| stream.clock.context.enter()) {
            // SAFETY: the list is the backlog, which comes before the frees, and the context was just entered.
            Ok(cu) => unsafe {
                let is_alone = list.has_work_that_cannot_join();
                if is_alone || !self.store.replay(&cu, stream.clock, &mut list) {
                    self.store.stats.direct += list.len() as u64;
                    let errors =
                        list.enqueue_each(&cu, stream.clock, self.explain, &mut self.singles);
                    errors.into_iter().for_each(|error| self.fail(error));
                }
                free_held(stream);
                list.clear();
            },
            Err(error) => {
                self.fail(error.prefix("cannot enqueue a step's work"));
                list.clear();
            }
        }
        self.list = list;
    }

    fn end_brief_capture(&mut self, stream: &mut LockedClock<'_>) {
        self.take_captured_work(stream);
    }
}

/// Lends `action` the stream's step, if there is one.
fn with_step<'a, R>(
    stream: &mut LockedClock<'a>,
    action: impl FnOnce(&mut LockedClock<'a>, &mut Step) -> R,
) -> Option<R> {
    stream.with_backlog(|stream, backlog| {
        action(stream, (backlog as &mut dyn Any).downcast_mut().expect("a backlog is a step's"))
    })
}

/// A step under way. It ends when dropped, and goes back to its cache.
pub(crate) struct RunningStep<'a> {
    queue: &'a Queue,
    /// Is None until the step has ended.
    home: &'a mut Option<Box<Step>>,
    /// The step that this one runs inside.
    outer: Option<Box<dyn Backlog>>,
}

impl Queue {
    /// Lends the step in `home` to the stream, unless another thread has a step here. Work then runs directly.
    pub fn begin_step<'a>(&'a self, home: &'a mut Option<Box<Step>>) -> Result<RunningStep<'a>> {
        process::check_usable()?;
        self.context.raw.collect_deferred();
        let (mut stream, thread) = (self.clock.lock(), ThreadTag::current());
        let step = home.as_mut().expect("a step goes back to its cache");
        step.store.begin_step();
        step.thread = thread;
        let is_taken = with_step(&mut stream, |_, other| other.thread != thread) == Some(true);
        step.store.stats.cuts.other_thread += u64::from(is_taken);
        let outer = home.take_if(|_| !is_taken).and_then(|step| stream.swap_backlog(Some(step)));
        Ok(RunningStep { queue: self, home, outer })
    }

    /// Whether work that this thread submits now could go into a graph. `paused` calls of `with_ptrs` do not count.
    pub(super) fn is_open_to_listing(
        &self,
        mode: Mode,
        stream: &LockedClock<'_>,
        paused: usize,
    ) -> bool {
        // A node would run outside the green context. Inside `with_ptrs`, other code enqueues at any time.
        mode == Mode::Direct
            && self.green.is_none()
            && !stream.has_cache_policy
            && stream.range_locks == paused
    }

    /// Lists an operation that has been ordered, or else flushes the backlog for it. Tells whether it was listed.
    pub(super) fn list(&self, op: Candidate<'_>, target: &mut Target<'_>) -> Result<bool> {
        let mode = target.mode;
        let list = |stream: &mut LockedClock<'_>, step: &mut Step| {
            if step.thread != ThreadTag::current() {
                step.flush(stream, Cut::OtherThread);
                return Ok(false);
            }
            let is_open = self.is_open_to_listing(mode, stream, step.other_code.is_paused.into());
            let movers = self.context.movers.get();
            match (op.listable.filter(|_| is_open && !op.conflicts_with_an_export), movers) {
                (Some(Listable::Launch(launch)), _) => {
                    step.check()?;
                    step.list.push_launch(launch, op.extents, stream);
                }
                (Some(Listable::Captured(work)), _) => {
                    step.check()?;
                    step.list.push_captured(work.clone());
                }
                (Some(Listable::Move(one)), Some(movers))
                    if one.suits_a_kernel(&self.context.raw) =>
                {
                    step.check()?;
                    stream.note_need_of(movers.launches());
                    movers.with_launch(&one, |launch| {
                        step.list.push_launch(launch, op.extents, stream)
                    });
                }
                _ => {
                    let is_exported = op.conflicts_with_an_export;
                    step.flush(stream, if is_exported { Cut::OtherCode } else { op.cut });
                    if op.is_work {
                        step.check()?;
                        step.store.stats.direct += 1;
                    }
                    return Ok(false);
                }
            }
            stream.set_has_backlog(true);
            if step.list.is_complete() {
                step.flush(stream, Cut::Complete);
            }
            Ok(true)
        };
        with_step(&mut target.stream, list).unwrap_or(Ok(false))
    }

    /// Gives the error of an operation that this thread's step has listed, if there is one.
    pub fn check_step(&self) -> Result<()> {
        let check = |_: &mut LockedClock<'_>, step: &mut Step| {
            if step.thread == ThreadTag::current() { step.check() } else { Ok(()) }
        };
        let stream = self.clock.is_in_step().then(|| self.clock.lock_unless_blocked()).flatten();
        stream.and_then(|mut stream| with_step(&mut stream, check)).unwrap_or(Ok(()))
    }

    /// Call before locking the stream for `op`, and keep the result until after that lock.
    #[inline(never)]
    pub(super) fn prepare_to_list(&self, op: Listable<'_>) -> Option<Pause<'_>> {
        if self.context.movers.get().is_none()
            && matches!(op, Listable::Move(one) if one.suits_a_kernel(&self.context.raw))
        {
            self.load_movers();
        }
        (OPEN_SUBMISSIONS.get() > 0).then(|| Pause::begin(self)).flatten()
    }

    /// Until that succeeds, copies, fills and uploads run directly. After failures it is tried ever more seldom.
    #[cold]
    fn load_movers(&self) {
        let context = &self.context;
        // Loading may wait for the device, and the device for this thread.
        if context.unfinished_waits().is_empty()
            && (context.calls_for_movers.fetch_add(1, Ordering::Relaxed) + 1).is_power_of_two()
            && let Ok(movers) = Movers::load(&context.raw)
        {
            _ = context.movers.set(movers);
        }
    }
}

impl ContextState {
    /// Flushes the backlog of each stream that is in a step.
    pub fn flush_steps(&self, cut: Cut) {
        self.queues().iter().for_each(|queue| queue.clock.flush(cut));
    }
}

impl RunningStep<'_> {
    /// Enqueues what is left, and gives an error that no call in the step has reported.
    pub fn end(&mut self) -> Result<()> {
        if process::is_forked() {
            std::mem::forget(self.outer.take());
            return Ok(());
        }
        let clock = &self.queue.clock;
        if self.home.is_none() {
            let mut stream = clock.lock();
            let had_backlog = stream.has_backlog();
            let own: Box<dyn Any> = stream.swap_backlog(self.outer.take()).expect("it was lent");
            *self.home = Some(own.downcast().expect("steps on a stream end in reverse order"));
            if had_backlog {
                stream.end_step();
            }
        }
        let step = self.home.as_mut().expect("it has just come back");
        step.store.end_step();
        step.singles.retire_spent();
        step.error.take().map_or(Ok(()), Err)
    }
}

impl Drop for RunningStep<'_> {
    fn drop(&mut self) {
        report(self.end());
    }
}

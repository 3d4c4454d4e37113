//! Awaiting device work.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::Pin;
use std::task::{self, Poll};

use crate::sync::{SyncPoint, Watcher};
use crate::{Context, Event, Result, Stream};

/// A future that resolves when the work enqueued before its creation has finished. After a fault,
/// it resolves to the error.
///
/// Any executor works. Any number of futures can be pending, and none holds up a stream. Dropping
/// the future cancels no work.
///
/// The driver wakes the task. While tasks sleep on more than 8 different pieces of work, a helper
/// thread polls the others, because the driver blocks when many callbacks are pending. That thread
/// spends at most a fifth of its time on queries, and ends when none is left.
#[derive(Debug)]
#[must_use = "this waits only when awaited"]
pub struct Completion {
    watcher: Result<Watcher>,
    /// Keeps the context alive, because a destroyed context would never run the callback.
    _context: Context,
}

// Nothing changes the error that it may hold, so a panic can't leave it half changed.
impl UnwindSafe for Completion {}
impl RefUnwindSafe for Completion {}

/// # Awaiting
impl Stream {
    /// Returns a future for the work enqueued so far. Awaiting `&stream` does the same.
    pub fn completion(&self) -> Completion {
        Completion::new(self.context(), self.0.watch())
    }
}

impl Event {
    /// Returns a future for the work before the event's last record. Awaiting `&event` does the
    /// same.
    pub fn completion(&self) -> Completion {
        // Other code or a graph may record the event again at any time, so a stream must wait for it now.
        let through_a_stream = || {
            let stream = self.context().create_stream()?;
            stream.wait(self).and_then(|()| stream.0.watch())
        };
        let watcher = self.state.watch().transpose().unwrap_or_else(through_a_stream);
        Completion::new(self.context(), watcher)
    }
}

/// Awaits all of `points`, so that a later blocking wait for any of them returns at once.
pub(crate) async fn await_points(context: &Context, points: Vec<SyncPoint>) -> Result<()> {
    // All are begun first, so that none covers work that is enqueued meanwhile.
    let watch = |point: &SyncPoint| {
        let watcher =
            point.marker_unless_blocked().map(|marker| Watcher::new(point.clone(), marker));
        Completion::new(context, watcher)
    };
    for completion in Vec::from_iter(points.iter().map(watch)) {
        completion.await?;
    }
    Ok(())
}

impl Completion {
    fn new(context: &Context, watcher: Result<Watcher>) -> Self {
        if watcher.is_ok() {
            // A program that only awaits makes no other call that runs deferred drops.
            context.raw_context().collect_deferred();
        }
        Self { watcher, _context: context.clone() }
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.watcher.as_ref().map_err(Clone::clone)?.poll(task.waker())
    }
}

impl IntoFuture for &Stream {
    type Output = Result<()>;
    type IntoFuture = Completion;

    fn into_future(self) -> Completion {
        self.completion()
    }
}

impl IntoFuture for &Event {
    type Output = Result<()>;
    type IntoFuture = Completion;

    fn into_future(self) -> Completion {
        self.completion()
    }
}

//! Awaiting device work.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker};

use crate::base::Mutex;
use crate::driver::process;
use crate::sync::SyncPoint;
use crate::{Context, Event, Result, Stream};

/// A future that resolves when the work enqueued before its creation has finished. After a fault,
/// it resolves to the error.
///
/// The driver wakes the task, so any executor works and no thread polls. Dropping the future
/// cancels no work.
#[derive(Debug)]
#[must_use = "this waits only when awaited"]
pub struct Completion {
    slot: Arc<Mutex<Slot>>,
    /// Keeps the context alive, because a destroyed context would never run the callback.
    _context: Context,
}

#[derive(Debug, Default)]
struct Slot {
    outcome: Option<Result<()>>,
    waker: Option<Waker>,
}

/// # Awaiting
impl Stream {
    /// Returns a future for the work enqueued so far. Awaiting `&stream` does the same.
    pub fn completion(&self) -> Completion {
        Completion::new(self.context(), || Ok(self.clone()))
    }
}

impl Event {
    /// Returns a future for the work before the event's last record. Awaiting `&event` does the
    /// same.
    pub fn completion(&self) -> Completion {
        Completion::new(self.context(), || {
            self.state.check_not_captured("await")?;
            let stream = self.context().create_stream()?;
            stream.wait(self).map(|()| stream)
        })
    }
}

/// Awaits all of `points`, so that a later blocking wait for any of them returns at once.
pub(crate) async fn await_points(context: &Context, mut points: Vec<SyncPoint>) -> Result<()> {
    points.retain(|point| !point.is_known_finished());
    if !points.is_empty() {
        let follower = || {
            let stream = context.create_stream()?;
            stream.clock().follow(&points).map(|()| stream)
        };
        Completion::new(context, follower).await?;
        points.iter().for_each(|point| point.clock.note_finished(point.epoch));
    }
    Ok(())
}

impl Completion {
    fn new(context: &Context, stream: impl FnOnce() -> Result<Stream>) -> Self {
        let slot = Arc::<Mutex<Slot>>::default();
        let filled = slot.clone();
        let queued = stream()
            .and_then(|stream| stream.add_callback(move |outcome| resolve(&filled, outcome)));
        match queued {
            // A program that only awaits makes no other call that runs deferred drops.
            Ok(()) => context.raw_context().collect_deferred(),
            failure => resolve(&slot, failure),
        }
        Self { slot, _context: context.clone() }
    }
}

fn resolve(slot: &Mutex<Slot>, outcome: Result<()>) {
    let mut slot = slot.lock();
    slot.outcome = Some(outcome);
    let waker = slot.waker.take();
    drop(slot);
    waker.into_iter().for_each(Waker::wake);
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        if process::is_forked() {
            return Poll::Ready(process::check_usable());
        }
        let waker = task.waker().clone();
        let mut slot = self.slot.lock();
        if let Some(outcome) = &slot.outcome {
            return Poll::Ready(outcome.clone());
        }
        let previous = slot.waker.replace(waker);
        // Dropping a waker runs the executor's code.
        drop((slot, previous));
        Poll::Pending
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

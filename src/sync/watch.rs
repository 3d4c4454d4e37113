//! Waking futures when the work that they await has finished.
//!
//! Futures that await the same work share a *watch*. A watch costs the driver nothing until one of its futures is
//! polled and must sleep. Then a callback on a stream of its own wakes them.
//!
//! The driver blocks every thread once a few dozen streams have a callback pending, and a callback can't be
//! cancelled. So only a few are pending at a time. While more watches than that are asleep, a thread polls the rest.

use std::collections::{BTreeSet, HashMap};
use std::ffi::c_void;
use std::sync::{Arc, LazyLock};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::{Marker, StreamClock, SyncPoint};
use crate::base::{Error, Mutex, Rank, Result, error};
use crate::driver::{Owned, OwnedEvent, Raw, call, process, report};
use crate::sys::{CUevent_flags, CUresult, CUstream, CUstream_flags, CUstream_st};

const MOST_CALLBACKS: usize = 8;
/// The polling thread sleeps this long between rounds, and four times as long as the round's queries took.
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);

static WATCHES: LazyLock<Mutex<Watches>> =
    LazyLock::new(|| Mutex::new(Rank::Watches, Watches::default()));

/// An epoch names its watch.
#[derive(Default)]
struct Watches {
    all: HashMap<u64, Watch>,
    /// The epochs that have a callback pending. Their watches may be gone.
    callbacks: Vec<u64>,
    /// The stream and the epoch of each watch that the thread polls.
    polled: BTreeSet<(usize, u64)>,
    has_thread: bool,
    futures_made: u64,
}

/// Its driver objects are used only under the lock or by one of its futures. So its last future releases them.
struct Watch {
    clock: Arc<StreamClock>,
    /// None until the thread has got one, if none could be recorded without blocking.
    marker: Option<Marker>,
    outcome: Option<Result<()>>,
    futures: usize,
    /// By future.
    wakers: HashMap<u64, Waker>,
}

/// One future's share of a watch.
#[derive(Debug)]
pub(crate) struct Watcher {
    epoch: u64,
    id: u64,
}

impl Watcher {
    /// Watches `marker`, or with none the work of `point`. The marker is on that stream. If its event is the user's,
    /// call [`stop_watching_event`] before that moves.
    pub fn new(point: SyncPoint, marker: Option<Marker>) -> Self {
        let (epoch, clock) =
            (marker.as_ref().map_or(point.epoch, |marker| marker.epoch), &point.clock);
        let mut watches = WATCHES.lock();
        let watch = || Watch {
            clock: clock.clone(),
            marker: None,
            outcome: None,
            futures: 0,
            wakers: HashMap::new(),
        };
        let watch = watches.all.entry(epoch).or_insert_with(watch);
        watch.futures += 1;
        watch.marker = watch.marker.take().or(marker);
        watches.futures_made += 1;
        Self { epoch, id: watches.futures_made }
    }

    pub fn poll(&self, waker: &Waker) -> Poll<Result<()>> {
        if process::is_forked() {
            return Poll::Ready(process::check_usable());
        }
        // Cloning, dropping and waking a waker run the executor's code, so none happens under the lock.
        let waker = waker.clone();
        let mut watches = WATCHES.lock();
        let is_armed = watches.is_armed(self.epoch);
        let watch = watches.all.get_mut(&self.epoch).expect("a future keeps its watch");
        // An executor may poll from inside a callback.
        let may_ask = process::may_call_driver();
        let outcome =
            watch.outcome.clone().or_else(|| may_ask.then(|| watch.query(self.epoch)).flatten());
        if let Some(outcome) = outcome {
            drop(watches);
            resolve(self.epoch, outcome.clone());
            return Poll::Ready(outcome);
        }
        let _previous = watch.wakers.insert(self.id, waker);
        let may_call_back = may_ask && !is_armed && watches.callbacks.len() < MOST_CALLBACKS;
        let marker = watches.all[&self.epoch].marker.as_ref().filter(|_| may_call_back);
        let helper = marker.map(Marker::helper_stream);
        let Some(helper) = helper else {
            let handed_over = if is_armed { Ok(()) } else { watches.hand_to_thread(self.epoch) };
            drop(watches);
            return pending_unless(self.epoch, handed_over);
        };
        watches.callbacks.push(self.epoch);
        drop(watches);
        let added = helper.and_then(|helper| add_callback(&helper, self.epoch));
        if added.is_err() {
            WATCHES.lock().callbacks.retain(|&epoch| epoch != self.epoch);
        }
        pending_unless(self.epoch, added)
    }
}

fn pending_unless(epoch: u64, armed: Result<()>) -> Poll<Result<()>> {
    let Err(error) = armed else { return Poll::Pending };
    resolve(epoch, Err(error.clone()));
    Poll::Ready(Err(error))
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if process::is_forked() {
            return;
        }
        let mut watches = WATCHES.lock();
        let watch = watches.all.get_mut(&self.epoch).expect("a future keeps its watch");
        watch.futures -= 1;
        let (waker, stream) = (watch.wakers.remove(&self.id), watch.clock.key());
        let unwatched = (watch.futures == 0).then(|| {
            watches.polled.remove(&(stream, self.epoch));
            watches.all.remove(&self.epoch)
        });
        drop((watches, waker, unwatched));
    }
}

/// Gives the watch of `epoch`, if there is one, an event of its own in place of the user's.
pub(crate) fn stop_watching_event(epoch: u64) -> Result<()> {
    let mut watches = WATCHES.lock();
    let Some(watch) = watches.all.get_mut(&epoch).filter(|watch| watch.outcome.is_none()) else {
        return Ok(());
    };
    if let Some(marker) = &mut watch.marker {
        marker.event = Arc::new(marker.copy_event()?);
    }
    Ok(())
}

/// For a watch whose event may move, since [`stop_watching_event`] failed.
pub(crate) fn fail_watch(epoch: u64, error: Error) {
    report(process::catch_panic("a waker", || resolve(epoch, Err(error))));
}

impl Watch {
    /// The outcome, if there is one yet.
    fn query(&self, epoch: u64) -> Option<Result<()>> {
        let is_reached = self
            .marker
            .as_ref()
            .map_or(Ok(self.clock.finished() >= epoch), |marker| self.clock.query(marker));
        is_reached.map(|is_reached| is_reached.then_some(())).transpose()
    }
}

impl Marker {
    /// A new stream that follows the work. Nothing else is on it, so no call on it blocks.
    fn helper_stream(&self) -> Result<Owned<Raw<CUstream_st>>> {
        let (context, flags) = (self.event.context(), CUstream_flags::CU_STREAM_NON_BLOCKING.0);
        let cu = context.enter()?;
        // SAFETY: the first call stores a new stream of the current context, and the event is live.
        unsafe {
            let helper = Owned::create(context, |raw| call!(cu, cuStreamCreate(raw, flags)))?;
            call!(cu, cuStreamWaitEvent(helper.raw(), self.event.raw(), 0)).map(|()| helper)
        }
    }

    fn copy_event(&self) -> Result<OwnedEvent> {
        let (context, helper) = (self.event.context(), self.helper_stream()?);
        let (cu, event) =
            (context.enter()?, context.create_event(CUevent_flags::CU_EVENT_DISABLE_TIMING.0)?);
        // SAFETY: both handles are live and of the current context.
        unsafe { call!(cu, cuEventRecord(event.raw(), helper.raw())) }.map(|()| event)
    }
}

fn add_callback(helper: &Owned<Raw<CUstream_st>>, epoch: u64) -> Result<()> {
    extern "system" fn reached(_: CUstream, status: CUresult, epoch: *mut c_void) {
        let epoch = epoch.addr() as u64;
        WATCHES.lock().callbacks.retain(|&other| other != epoch);
        report(process::run_as_callback(|| resolve(epoch, Error::check(status))));
    }
    let (cu, epoch) = (helper.context().enter()?, std::ptr::without_provenance_mut(epoch as usize));
    // SAFETY: the stream is live, and the function never follows its pointer.
    unsafe { call!(cu, cuStreamAddCallback(helper.raw(), Some(reached), epoch, 0)) }
}

/// Gives the watch of `epoch` its outcome, if it is still there, and wakes its futures.
fn resolve(epoch: u64, outcome: Result<()>) {
    let mut watches = WATCHES.lock();
    let Some(watch) = watches.all.get_mut(&epoch) else { return };
    if watch.outcome.get_or_insert(outcome).is_ok() {
        SyncPoint { clock: watch.clock.clone(), epoch }.note_finished();
    }
    let (wakers, stream) = (std::mem::take(&mut watch.wakers), watch.clock.key());
    watches.polled.remove(&(stream, epoch));
    drop(watches);
    wakers.into_values().for_each(Waker::wake);
}

impl Watches {
    fn is_armed(&self, epoch: u64) -> bool {
        self.callbacks.contains(&epoch)
            || self.polled.contains(&(self.all[&epoch].clock.key(), epoch))
    }

    fn hand_to_thread(&mut self, epoch: u64) -> Result<()> {
        if !self.has_thread {
            let started = std::thread::Builder::new()
                .name("cudrive-futures".into())
                .spawn(poll_until_none_is_left);
            started.map_err(|cause| {
                error!(OutOfMemory, "cannot start a thread to await so much work: {cause}")
            })?;
        }
        self.has_thread = true;
        self.polled.insert((self.all[&epoch].clock.key(), epoch));
        Ok(())
    }
}

/// The lock is not held meanwhile, in case the driver blocks after all.
fn mark_late(point: SyncPoint) -> Result<()> {
    let marker = point.late_marker()?;
    if let Some(watch) = WATCHES.lock().all.get_mut(&point.epoch) {
        watch.marker = watch.marker.take().or(marker);
    }
    Ok(())
}

fn poll_until_none_is_left() {
    let (mut next, mut pause) = ((0, 0), SHORTEST_PAUSE);
    loop {
        let mut watches = WATCHES.lock();
        let Some(&(stream, epoch)) = watches.polled.range(next..).next() else {
            watches.has_thread = !watches.polled.is_empty();
            if !watches.has_thread {
                return;
            }
            drop(watches);
            std::thread::sleep(pause);
            (next, pause) = ((0, 0), SHORTEST_PAUSE);
            continue;
        };
        let (start, watch) = (Instant::now(), &watches.all[&epoch]);
        let unmarked =
            watch.marker.is_none().then(|| SyncPoint { clock: watch.clock.clone(), epoch });
        let outcome = watch.query(epoch);
        drop(watches);
        let outcome =
            outcome.or_else(|| unmarked.and_then(|point| mark_late(point).err().map(Err)));
        match outcome {
            Some(outcome) => report(process::catch_panic("a waker", || resolve(epoch, outcome))),
            // The stream's later work has not finished either.
            None => (next, pause) = ((stream + 1, 0), pause + 4 * start.elapsed()),
        }
    }
}

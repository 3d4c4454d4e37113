//! What each stream has waited for. That spares waits, and tells what else has finished once the stream has.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use super::{LockedClock, StreamClock, SyncPoint};
use crate::base::WordMap;

/// A wait passes on up to this many of the other stream's waits, so that it takes constant time.
const MOST_PASSED_ON: usize = 16;
/// A stream with more than that to pass on is a *hub*, as one that joins many others is. It passes on only this many,
/// and is asked about the rest. A log names as many hubs.
const FEW: usize = 4;
/// A sweep keeps this many of the latest waits, and of the others only the last for each stream.
const LATEST_KEPT: usize = 256;

#[derive(Default)]
pub(super) struct WaitLog {
    /// Oldest first.
    waits: VecDeque<Wait>,
    /// The `at` and the `epoch` of the last wait for each stream.
    last: WordMap<(u64, u64)>,
    hubs: Vec<Wait>,
    left_by_sweep: usize,
}

/// The stream's work from its own epoch `at` on follows `other`'s work of `epoch`.
#[derive(Clone)]
struct Wait {
    at: u64,
    /// Weak, since two streams may wait for each other.
    other: Weak<StreamClock>,
    epoch: u64,
}

impl Wait {
    fn key(&self) -> usize {
        self.other.as_ptr().addr()
    }

    fn point(&self) -> Option<SyncPoint> {
        Some(SyncPoint { clock: self.other.upgrade()?, epoch: self.epoch })
    }

    /// No memory can refer to a clock that is gone.
    fn is_of_use(&self) -> bool {
        self.point().is_some_and(|point| !point.is_known_finished())
    }
}

impl WaitLog {
    /// The newest epoch of `stream` that the work of epoch `at` is known to follow, or zero.
    fn epoch_of(&self, stream: usize, at: u64) -> u64 {
        self.last.get(&stream).filter(|last| last.0 <= at).map_or(0, |last| last.1)
    }

    fn add(&mut self, wait: Wait) {
        let last = self.last.entry(wait.key()).or_default();
        if last.1 < wait.epoch {
            *last = (wait.at, wait.epoch);
            self.waits.push_back(wait);
        }
    }

    fn add_hub(&mut self, hub: Wait) {
        if !self.hubs.iter().any(|known| known.key() == hub.key() && known.epoch >= hub.epoch) {
            self.hubs.retain(|known| known.key() != hub.key());
            self.hubs.truncate(FEW - 1);
            self.hubs.insert(0, hub);
        }
    }

    /// Takes the oldest wait, if the stream had made it by `epoch`.
    fn pop_made_by(&mut self, epoch: u64) -> Option<Wait> {
        let wait = (self.waits.front()?.at <= epoch).then(|| self.waits.pop_front())??;
        if self.epoch_of(wait.key(), u64::MAX) == wait.epoch {
            self.last.remove(&wait.key());
        }
        Some(wait)
    }

    /// Bounds the log of a stream that the host never waits for.
    #[cold]
    fn sweep(&mut self) {
        let latest = self.waits.len() - LATEST_KEPT;
        let (waits, last) = (std::mem::take(&mut self.waits), std::mem::take(&mut self.last));
        for (index, wait) in waits.into_iter().enumerate() {
            let is_last = last.get(&wait.key()).is_some_and(|last| last.1 == wait.epoch);
            if (is_last || index >= latest) && wait.is_of_use() {
                self.add(wait);
            }
        }
        self.left_by_sweep = self.waits.len();
    }
}

impl StreamClock {
    pub(super) fn has_waited_for(&self, point: &SyncPoint) -> bool {
        let (stream, log) = (point.clock.key(), self.waits.lock());
        if log.epoch_of(stream, u64::MAX) >= point.epoch {
            return true;
        }
        let hubs: [_; FEW] = std::array::from_fn(|index| log.hubs.get(index).and_then(Wait::point));
        drop(log);
        hubs.iter()
            .flatten()
            .any(|hub| hub.clock.waits.lock().epoch_of(stream, hub.epoch) >= point.epoch)
    }
}

impl LockedClock<'_> {
    /// Notes that later work here follows `point`, and so all that `point` follows.
    pub fn note_wait(&mut self, point: &SyncPoint) {
        if point.is_on(self.clock) {
            return;
        }
        let at = self.clock.epoch();
        let known = self.clock.waits.lock().epoch_of(point.clock.key(), u64::MAX).min(point.epoch);
        let theirs = point.clock.waits.lock();
        let [start, end] =
            [known, point.epoch].map(|epoch| theirs.waits.partition_point(|wait| wait.at <= epoch));
        let is_hub = end - start > MOST_PASSED_ON;
        let is_news = |wait: &&Wait| {
            wait.at <= point.epoch && wait.key() != self.clock.key() && wait.is_of_use()
        };
        let passed_on = theirs.waits.range(if is_hub { end - FEW } else { start }..end);
        let passed_on = Vec::from_iter(passed_on.filter(is_news).cloned());
        let hubs = Vec::from_iter(theirs.hubs.iter().rev().filter(is_news).cloned());
        drop(theirs);

        let direct = Wait { at, other: Arc::downgrade(&point.clock), epoch: point.epoch };
        let mut log = self.clock.waits.lock();
        if log.waits.len() > 2 * (log.left_by_sweep + LATEST_KEPT) {
            log.sweep();
        }
        hubs.into_iter().for_each(|hub| log.add_hub(Wait { at, ..hub }));
        if is_hub {
            log.add_hub(direct.clone());
        }
        passed_on.into_iter().for_each(|wait| log.add(Wait { at, ..wait }));
        log.add(direct);
    }
}

impl SyncPoint {
    /// Notes that the host has seen the work finish, and so all that the work follows.
    pub fn note_finished(&self) {
        let mut earlier = Vec::new();
        self.clock.finish(self.epoch, &mut earlier);
        while let Some(point) = earlier.pop() {
            point.clock.finish(point.epoch, &mut earlier);
        }
    }
}

impl StreamClock {
    fn finish(&self, epoch: u64, earlier: &mut Vec<SyncPoint>) {
        if self.raise_finished(epoch) {
            let mut log = self.waits.lock();
            while let Some(wait) = log.pop_made_by(epoch) {
                earlier.extend(wait.point());
            }
            drop(log);
            self.context.note_progress(self.key());
        }
    }
}

//! What a stream or an event is known to follow.

use std::sync::{Arc, Weak};

use super::{StreamClock, SyncPoint};
use crate::base::Result;

/// The newest epoch of each other stream that is known to come first, sorted by the stream's address.
#[derive(Default)]
pub(crate) struct VectorClock(Vec<(Weak<StreamClock>, u64)>);

impl VectorClock {
    pub(super) fn covers(&self, point: &SyncPoint) -> bool {
        self.find(Arc::as_ptr(&point.clock)).is_ok_and(|index| self.0[index].1 >= point.epoch)
    }

    pub fn learn(&mut self, clock: &Arc<StreamClock>, epoch: u64) {
        // Only a full list is swept, so that each stream costs constant time on average.
        if self.0.len() == self.0.capacity() && self.find(Arc::as_ptr(clock)).is_err() {
            self.0.retain(|(known, _)| known.upgrade().is_some());
            self.0.reserve(self.0.len());
        }
        match self.find(Arc::as_ptr(clock)) {
            Ok(index) => self.0[index].1 = epoch.max(self.0[index].1),
            Err(index) => self.0.insert(index, (Arc::downgrade(clock), epoch)),
        }
    }

    pub fn learn_all(&mut self, other: &Self) {
        let live = other.0.iter().filter_map(|(clock, epoch)| Some((clock.upgrade()?, *epoch)));
        live.for_each(|(clock, epoch)| self.learn(&clock, epoch));
    }

    pub fn copy_from(&mut self, other: &Self) {
        self.0.clone_from(&other.0);
    }

    fn find(&self, clock: *const StreamClock) -> Result<usize, usize> {
        self.0.binary_search_by_key(&clock, |(known, _)| known.as_ptr())
    }
}

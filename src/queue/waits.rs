//! Keeping calls that wait for the whole device away from streams that wait for the host.

use std::sync::{Arc, Weak};

use super::ContextState;
use crate::base::Retained;
use crate::driver::{Holds, PendingWork, run_or_defer};
use crate::sync::SyncPoint;

struct AfterWaits(Weak<ContextState>, Option<Retained>);

impl ContextState {
    /// The work of each stream that has an unfinished wait for a value or a semaphore.
    pub(super) fn unfinished_waits(&self) -> Vec<SyncPoint> {
        let all = self.queues().into_iter().map(|queue| queue.clock.sync_point());
        all.filter(|all| all.may_need_the_host() && !all.poll()).collect()
    }

    /// Wraps `object`, whose release may wait for the device, so that it is released only while there is no such wait.
    pub fn release_between_waits(self: &Arc<Self>, object: Retained) -> Retained {
        Arc::new(AfterWaits(Arc::downgrade(self), Some(object)))
    }
}

impl Drop for AfterWaits {
    fn drop(&mut self) {
        let (context, Some(object)) = (self.0.clone(), self.1.take()) else { return };
        run_or_defer(move || {
            let Some(context) = context.upgrade() else { return Ok(()) };
            let waits = context.unfinished_waits();
            if !waits.is_empty() {
                context.raw.drop_after(
                    waits,
                    context.release_between_waits(object),
                    Holds::PerhapsMemory,
                );
            }
            Ok(())
        });
    }
}

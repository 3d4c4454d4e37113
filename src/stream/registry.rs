//! A context's streams by raw handle, so that two handles to one stream share their state.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use super::{Shared, Stream};
use crate::driver::{lock, process};
use crate::error::error;
use crate::order::{Retained, StreamClock};
use crate::sys::CUstream;
use crate::{Context, Result};

#[derive(Default)]
pub(crate) struct StreamRegistry(Mutex<HashMap<usize, Entry>>);

struct Entry {
    stream: Weak<Shared>,
    clock: Arc<StreamClock>,
}

impl StreamRegistry {
    /// The handle to `raw`, made from `clock` if there is none.
    pub(super) fn get_or_insert(
        &self,
        context: &Context,
        raw: CUstream,
        green: Option<Retained>,
        clock: impl FnOnce() -> Arc<StreamClock>,
    ) -> Stream {
        let mut all = lock(&self.0);
        if let Some(shared) = all.get(&raw.addr()).and_then(|entry| entry.stream.upgrade()) {
            return Stream(shared);
        }
        let clock = clock();
        let shared = Arc::new(Shared { clock: clock.clone(), context: context.clone(), green });
        all.insert(raw.addr(), Entry { stream: Arc::downgrade(&shared), clock });
        Stream(shared)
    }

    pub(super) fn has(&self, raw: CUstream) -> bool {
        lock(&self.0).get(&raw.addr()).is_some_and(|entry| entry.stream.strong_count() > 0)
    }

    pub(super) fn forget_dropped(&self, raw: CUstream) {
        let mut all = lock(&self.0);
        if all.get(&raw.addr()).is_some_and(|entry| entry.stream.strong_count() == 0) {
            all.remove(&raw.addr());
        }
    }

    /// Refuses a wait for the whole context while other code captures one of its streams.
    pub fn check_none_captured(&self) -> Result<()> {
        process::check_usable()?;
        let all: Vec<_> = lock(&self.0).values().map(|entry| entry.clock.clone()).collect();
        for clock in all {
            let _current = clock.context.enter_to_enqueue()?;
            if clock.lock().is_captured_by_others()? {
                return Err(error!(
                    RefusedInCapture,
                    "cannot wait for a context while other code is capturing one of its streams"
                ));
            }
        }
        Ok(())
    }
}

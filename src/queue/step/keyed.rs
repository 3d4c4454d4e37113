//! Other code's work that is known by a key, so that a step can list it again without calling that code.

use std::cell::Cell;
use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{CallSite, Step, with_step};
use crate::base::Result;
use crate::driver::process::{self, ThreadTag};
use crate::op::{CapturedWork, Op, Repeat};
use crate::queue::Queue;

/// One piece of work is kept for this much of the cache's limit. It takes a few KiB of host memory.
const LIMIT_BYTES_PER_ENTRY: usize = 64 << 10;

pub(super) struct KeyedWork {
    entries: HashMap<Key, Entry>,
    most_entries: usize,
    captures_begun: u64,
    /// What the last brief capture gave, if that can join a graph.
    last: Option<Arc<CapturedWork>>,
}

struct Entry {
    work: Arc<CapturedWork>,
    /// It has been repeated since the last purge.
    is_in_use: bool,
}

/// All that was hashed, so that two keys never collide.
#[derive(PartialEq, Eq, Hash)]
struct Key(Vec<u8>);

impl Hasher for Key {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.len() as u64
    }
}

impl KeyedWork {
    pub fn new(limit: usize) -> Self {
        let most_entries = limit / LIMIT_BYTES_PER_ENTRY;
        Self { entries: HashMap::new(), most_entries, captures_begun: 0, last: None }
    }

    pub fn clear(&mut self) {
        (self.entries, self.last) = Default::default();
    }

    pub fn note_capture_begun(&mut self) {
        (self.captures_begun, self.last) = (self.captures_begun + 1, None);
    }

    pub fn note_captured(&mut self, work: &Arc<CapturedWork>) {
        self.last = Some(work.clone());
    }

    fn find(&mut self, key: &Key) -> Option<Arc<CapturedWork>> {
        let entry = self.entries.get_mut(key)?;
        entry.is_in_use = true;
        Some(entry.work.clone())
    }

    fn keep_last(&mut self, key: Key) {
        if self.entries.len() >= self.most_entries {
            // A purge that left the table nearly full would soon be due again.
            let mut room = self.most_entries * 3 / 4;
            self.entries.retain(|_, entry| {
                let stays = std::mem::take(&mut entry.is_in_use) && room > 0;
                room -= usize::from(stays);
                stays
            });
        }
        if let Some(work) = self.last.take().filter(|_| self.most_entries > 0) {
            self.entries.insert(key, Entry { work, is_in_use: false });
        }
    }
}

impl Queue {
    /// As [`submit_while`](Self::submit_while). But a step that has captured work with this `key`, `site` and these
    /// accesses lists that work again, and does not call `work`.
    pub fn submit_keyed<E>(
        &self,
        op: impl Op,
        key: impl Hash,
        site: CallSite,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<Result<(), E>> {
        if !self.clock.is_in_step() || self.capture_on_this_thread().is_some() {
            return self.submit_while(op, Some(site), work);
        }
        process::check_usable()?;
        let mut whole_key = Key(Vec::with_capacity(256));
        (self.clock.id, std::ptr::from_ref(site), op.accesses().count()).hash(&mut whole_key);
        op.accesses().for_each(|access| (access.address(), access.bytes()).hash(&mut whole_key));
        key.hash(&mut whole_key);

        let found = self.with_keyed(|keyed| (keyed.find(&whole_key), keyed.captures_begun));
        if let Some((Some(work), _)) = &found {
            let is_declined = &Cell::new(false);
            self.submit(Repeat { work, declaration: &op, is_declined })?;
            if !is_declined.get() {
                return Ok(Ok(()));
            }
        }
        let (outcome, ended_in_capture) = self.submit_while_telling(op, Some(site), work)?;
        if let Some((_, begun)) = found.filter(|_| outcome.is_ok() && ended_in_capture) {
            // Work that called cudrive was captured in pieces.
            self.with_keyed(|keyed| {
                (keyed.captures_begun == begun + 1).then(|| keyed.keep_last(whole_key))
            });
        }
        Ok(outcome)
    }

    /// Gives None unless this thread has a step on the stream.
    fn with_keyed<R>(&self, action: impl FnOnce(&mut KeyedWork) -> R) -> Option<R> {
        let if_own = |_: &mut _, step: &mut Step| {
            (step.thread == ThreadTag::current()).then(|| action(&mut step.keyed))
        };
        with_step(&mut self.clock.lock(), if_own).flatten()
    }
}

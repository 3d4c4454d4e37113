//! The pages that the graphs of one `ScratchPool` take turns in.
//!
//! Each graph maps them at addresses of its own. So no tracker can see that two graphs touch the same memory, and
//! instead every replay writes one region that has no memory, the *turn*.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use crate::alloc::{Buffer, PoolPage, Region};
use crate::base::{Mutex, Rank, Result};
use crate::driver::process;

pub(crate) struct SharedPages {
    turn: Buffer,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By when they were made.
    pages: BTreeMap<u64, Slot>,
    /// Counts the pages that were made, and the captures that began or ended.
    now: u64,
    /// For each allocation of the last capture, whether its buffer outlived that capture.
    survivors: Arc<[bool]>,
}

struct Slot {
    /// It lasts as long as some graph has it mapped.
    page: Weak<PoolPage>,
    holder: Holder,
}

/// Captures that overlap in time share no page, since one may be the body of a loop in the other.
#[derive(Clone, Copy, PartialEq)]
enum Holder {
    CaptureBegunAt(u64),
    NoneSince(u64),
}

/// One capture's use of the pages.
pub(super) struct Claim {
    shared: Arc<SharedPages>,
    began: u64,
    /// The capture has every page before this that it can have. Set it back to give up the later ones.
    pub next_page: u64,
    survivors: Arc<[bool]>,
}

impl State {
    fn tick(&mut self) -> u64 {
        self.now += 1;
        self.now
    }
}

impl Default for SharedPages {
    fn default() -> Self {
        Self { turn: Region::token().into(), state: Mutex::new(Rank::Page, State::default()) }
    }
}

impl SharedPages {
    pub fn bytes(&self) -> usize {
        let pages = Vec::from_iter(self.state.lock().pages.values().map(|slot| slot.page.clone()));
        pages.iter().filter_map(Weak::upgrade).map(|page| page.bytes).sum()
    }

    pub(super) fn claim(self: &Arc<Self>) -> Claim {
        let mut state = self.state.lock();
        state.pages.retain(|_, slot| slot.page.upgrade().is_some());
        let (began, survivors) = (state.tick(), state.survivors.clone());
        Claim { shared: self.clone(), began, next_page: 0, survivors }
    }
}

impl Claim {
    /// Graphs of one pool mostly run the same code at different sizes, so they keep the same allocations.
    pub fn is_likely_to_survive(&self, ordinal: usize) -> bool {
        self.survivors.get(ordinal) == Some(&true)
    }

    /// A buffer that was likely to survive shows that this capture runs other code than the last.
    pub fn note_drop(&mut self, ordinal: usize) {
        if self.is_likely_to_survive(ordinal) {
            self.survivors = Arc::default();
        }
    }

    pub fn take_page(
        &mut self,
        new_page: &dyn Fn() -> Result<Arc<PoolPage>>,
    ) -> Result<Arc<PoolPage>> {
        let (state, holder) = (&mut *self.shared.state.lock(), Holder::CaptureBegunAt(self.began));
        let is_mine = |slot: &Slot| match slot.holder {
            Holder::NoneSince(time) => time < self.began,
            other => other == holder,
        };
        let mut own = state.pages.range(self.next_page..).filter(|(_, slot)| is_mine(slot));
        let (key, page) = match own.find_map(|(&key, slot)| Some((key, slot.page.upgrade()?))) {
            Some(found) => found,
            None => (state.tick(), new_page()?),
        };
        state.pages.insert(key, Slot { page: Arc::downgrade(&page), holder });
        self.next_page = key + 1;
        Ok(page)
    }

    /// Gives the turn, if the graph needs it.
    pub fn finish(self, survivors: Vec<bool>) -> Option<Buffer> {
        self.shared.state.lock().survivors = survivors.into();
        (self.next_page > 0).then(|| self.shared.turn.clone())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !process::is_forked() {
            let state = &mut *self.shared.state.lock();
            let (own, now) = (Holder::CaptureBegunAt(self.began), state.tick());
            for slot in state.pages.values_mut().filter(|slot| slot.holder == own) {
                slot.holder = Holder::NoneSince(now);
            }
        }
    }
}

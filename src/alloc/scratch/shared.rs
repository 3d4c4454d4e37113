//! The pages that the graphs of one `ScratchPool` take turns in.
//!
//! Each graph maps them at addresses of its own. So no tracker can see that two graphs touch the same memory, and
//! instead every replay writes one region that has no memory, the *turn*.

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
    /// Each lasts as long as some graph has it mapped.
    pages: Vec<Weak<PoolPage>>,
    /// The captures under way, which have taken the pages before `next`. One may be the body of a loop in another,
    /// so they share none.
    captures: usize,
    next: usize,
    /// For each allocation of the last capture, whether its buffer outlived that capture.
    survivors: Arc<[bool]>,
}

/// One capture's use of the pages.
pub(super) struct Claim {
    shared: Arc<SharedPages>,
    survivors: Arc<[bool]>,
    has_pages: bool,
}

impl Default for SharedPages {
    fn default() -> Self {
        Self { turn: Region::token().into(), state: Mutex::new(Rank::Page, State::default()) }
    }
}

impl SharedPages {
    pub fn bytes(&self) -> usize {
        let pages = self.state.lock().pages.clone();
        pages.iter().filter_map(Weak::upgrade).map(|page| page.bytes).sum()
    }

    pub(super) fn claim(self: &Arc<Self>) -> Claim {
        let mut state = self.state.lock();
        if state.captures == 0 {
            state.pages.retain(|page| page.upgrade().is_some());
            state.next = 0;
        }
        state.captures += 1;
        Claim { shared: self.clone(), survivors: state.survivors.clone(), has_pages: false }
    }
}

impl Claim {
    /// Graphs of one pool mostly run the same code at different sizes, so they keep the same allocations.
    pub fn is_likely_to_survive(&self, ordinal: usize) -> bool {
        self.survivors.get(ordinal) == Some(&true)
    }

    /// A page that no capture under way has yet.
    pub fn next_page(
        &mut self,
        new_page: &dyn Fn() -> Result<Arc<PoolPage>>,
    ) -> Result<Arc<PoolPage>> {
        let state = &mut *self.shared.state.lock();
        self.has_pages = true;
        while let Some(page) = state.pages.get(state.next) {
            state.next += 1;
            if let Some(page) = page.upgrade() {
                return Ok(page);
            }
        }
        let page = new_page()?;
        state.pages.push(Arc::downgrade(&page));
        state.next += 1;
        Ok(page)
    }

    /// Gives the turn, if the graph needs it.
    pub fn finish(self, survivors: Vec<bool>) -> Option<Buffer> {
        self.shared.state.lock().survivors = survivors.into();
        self.has_pages.then(|| self.shared.turn.clone())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !process::is_forked() {
            self.shared.state.lock().captures -= 1;
        }
    }
}

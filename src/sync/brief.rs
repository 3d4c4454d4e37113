//! A stream that is being captured for one call of other code, whose work then joins the backlog.
//!
//! The stream is unlocked meanwhile, since the call is the user's, but nothing can be flushed. So another thread that
//! locks the stream waits. The capturing thread *interrupts* its capture: it ends it and flushes, and the rest of
//! the call's work runs directly. It does so before it waits for any other thread, which may be waiting for it.

use std::cell::RefCell;
use std::sync::Arc;

use super::{Cut, LockedClock, StreamClock};
use crate::driver::process::ThreadTag;

thread_local! {
    static ON_THIS_THREAD: RefCell<Vec<Arc<StreamClock>>> = const { RefCell::new(Vec::new()) };
}

/// Call before waiting for another thread.
pub(crate) fn interrupt_brief_captures() {
    // The list is gone only while the thread exits.
    while let Ok(Some(clock)) = ON_THIS_THREAD.try_with(|all| all.borrow_mut().pop()) {
        drop(clock.lock());
    }
}

impl StreamClock {
    /// For the end of other code's work. If this thread was capturing it, then it joins the backlog, and this gives true.
    pub fn lock_after_other_code(self: &Arc<Self>) -> (LockedClock<'_>, bool) {
        let mut locked = self.lock_as_it_is();
        let was_captured = locked.end_own_brief_capture();
        (locked.without_brief_capture(), was_captured)
    }
}

impl LockedClock<'_> {
    /// Keeps the host's waits and all other threads off the stream, unless a wait is under way. Then it gives false.
    pub fn try_reserve_for_brief_capture(&mut self) -> bool {
        let (own, context) = (&self.clock.captures, &self.clock.context.captures);
        if own.try_begin_brief() {
            if context.try_begin_brief() {
                self.step.brief_capturer = Some(ThreadTag::current());
                _ = ON_THIS_THREAD.try_with(|all| all.borrow_mut().push(self.clock.clone()));
            } else {
                own.end_brief();
            }
        }
        self.is_in_brief_capture()
    }

    /// Undoes [`try_reserve_for_brief_capture`](Self::try_reserve_for_brief_capture).
    pub fn release_from_brief_capture(&mut self) {
        self.step.brief_capturer = None;
        let is_other = |clock: &Arc<StreamClock>| !Arc::ptr_eq(clock, self.clock);
        _ = ON_THIS_THREAD.try_with(|all| all.borrow_mut().retain(is_other));
        self.clock.captures.end_brief();
        self.clock.context.captures.end_brief();
        self.wake_sleepers();
    }

    #[inline]
    pub(super) fn is_in_brief_capture(&self) -> bool {
        self.step.brief_capturer.is_some()
    }

    /// Ends the brief capture if it is this thread's, and tells whether it was.
    fn end_own_brief_capture(&mut self) -> bool {
        let is_own = self.step.brief_capturer == Some(ThreadTag::current());
        if is_own {
            self.with_backlog(|stream, backlog| backlog.end_brief_capture(stream));
        }
        is_own
    }

    /// Tells whether the capture was this thread's.
    #[cold]
    pub(super) fn interrupt_own_brief_capture(&mut self) -> bool {
        let is_own = self.end_own_brief_capture();
        if is_own {
            self.flush(Cut::OtherCode);
        }
        is_own
    }

    #[inline]
    pub(super) fn without_brief_capture(self) -> Self {
        if self.is_in_brief_capture() { self.see_out_brief_capture() } else { self }
    }

    #[cold]
    fn see_out_brief_capture(mut self) -> Self {
        if self.interrupt_own_brief_capture() {
            return self;
        }
        let clock = self.clock;
        drop(self);
        interrupt_brief_captures();
        clock.lock_as_it_is().sleep_while(|state| state.step.brief_capturer.is_some())
    }
}

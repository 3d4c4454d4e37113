//! Other code's work in a step: run between graphs, or captured into them.

use std::collections::HashMap;
use std::panic::Location;
use std::sync::Arc;

use super::{Step, with_step};
use crate::driver::process::ThreadTag;
use crate::op::{CapturedWork, Mode};
use crate::queue::Queue;
use crate::sync::{Backlog, Cut, LockedClock};

/// A call of `with_ptrs` in the user's source.
pub(crate) type CallSite = &'static Location<'static>;

const FIRST_BAN_STEPS: u64 = 8;

pub(super) struct OtherCode {
    may_be_captured: bool,
    /// The sites whose work could not join a graph. Capturing it again would most likely only cost time.
    direct_sites: HashMap<CallSite, Ban>,
    /// The site that was captured last.
    site: Option<CallSite>,
    pub is_paused: bool,
}

/// Each ban of a site is longer than its last.
#[derive(Default)]
struct Ban {
    until_step: u64,
    steps: u64,
}

impl OtherCode {
    pub fn new(may_be_captured: bool) -> Self {
        Self { may_be_captured, direct_sites: HashMap::new(), site: None, is_paused: false }
    }

    fn ban_site(&mut self, now: u64, steps: u64) {
        let site = self.site.expect("a brief capture has a site");
        let ban = self.direct_sites.entry(site).or_default();
        ban.steps = ban.steps.saturating_mul(4).max(steps);
        ban.until_step = now.saturating_add(ban.steps);
    }

    pub fn forget_sites(&mut self) {
        self.direct_sites.clear();
    }
}

/// Readies a stream for work that takes other code or many calls: flushes the backlog, or begins a brief capture.
///
/// Only work with a `site` is captured, and then the stream is [open to listing](Queue::is_open_to_listing).
/// `StreamClock::lock_after_other_code` must follow on this thread.
pub(in crate::queue) fn make_way_for_other_code(
    site: Option<CallSite>,
    stream: &mut LockedClock<'_>,
) {
    with_step(stream, |stream, step| {
        if step.thread != ThreadTag::current() {
            return step.flush(stream, Cut::OtherThread);
        }
        let OtherCode { may_be_captured, direct_sites, .. } = &step.other_code;
        let is_capturable = *may_be_captured && !stream.clock.is_legacy();
        let is_allowed =
            |site| direct_sites.get(site).is_none_or(|ban| ban.until_step < step.store.now);
        if is_capturable && site.is_some_and(is_allowed) && stream.try_reserve_for_brief_capture() {
            // Nothing could free these during the capture, and the other code or another thread may need the memory.
            if stream.held.bytes > 0 {
                step.flush(stream, Cut::Free);
            }
            // SAFETY: an open stream is in no capture. This thread's next lock of it ends this one.
            if unsafe { CapturedWork::begin(stream) }.is_ok() {
                step.other_code.site = site;
                step.keyed.note_capture_begun();
                return;
            }
            stream.release_from_brief_capture();
        }
        step.flush(stream, Cut::OtherCode);
        step.store.stats.direct += 1;
    });
}

/// A gap in a brief capture, in which an operation of the crate's can be listed. So a kernel that is launched inside
/// `with_ptrs`, for the sake of pointers in its data, stays in its chunk.
pub(in crate::queue) struct Pause<'a>(&'a Queue);

impl<'a> Pause<'a> {
    /// Gives None unless this thread has the stream in a brief capture.
    pub(super) fn begin(queue: &'a Queue) -> Option<Self> {
        let (mut stream, was_captured) = queue.clock.lock_after_other_code();
        let pause = |_: &mut LockedClock<'_>, step: &mut Step| step.other_code.is_paused = true;
        was_captured.then(|| with_step(&mut stream, pause)).map(|_| Self(queue))
    }
}

impl Drop for Pause<'_> {
    #[inline(never)]
    fn drop(&mut self) {
        let mut stream = self.0.clock.lock();
        let site = with_step(&mut stream, |_, step| {
            step.other_code.is_paused = false;
            step.other_code.site
        });
        let is_open = self.0.is_open_to_listing(Mode::Direct, &stream, 1);
        make_way_for_other_code(site.flatten().filter(|_| is_open), &mut stream);
    }
}

impl Step {
    pub(super) fn take_captured_work(&mut self, stream: &mut LockedClock<'_>) {
        let (captured, site) = (CapturedWork::end(stream), self.other_code.site);
        stream.release_from_brief_capture();
        match captured {
            Ok(work) if work.is_empty() => {}
            Ok(work) => {
                let (can_join, work) = (work.can_join(), Arc::new(work));
                if can_join {
                    self.keyed.note_captured(&work);
                } else {
                    self.other_code.ban_site(self.store.now, FIRST_BAN_STEPS);
                    self.flush(stream, Cut::OtherCode);
                }
                self.list.push_captured(work);
                stream.set_has_backlog(true);
                if !can_join || self.list.is_complete() {
                    self.flush(stream, Cut::Complete);
                }
            }
            Err(error) => {
                self.other_code.ban_site(self.store.now, u64::MAX);
                let site = site.expect("a brief capture has a site");
                self.fail(error.prefix(format_args!(
                    "the work of with_ptrs at {site} did not run, since it could not be captured: \
                     run it without GraphCacheOptions::capture_other_code"
                )));
            }
        }
    }
}

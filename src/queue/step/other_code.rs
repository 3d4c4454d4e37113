//! Other code's work in a step: run between graphs, or captured into them.

use std::collections::HashSet;
use std::panic::Location;

use super::{Step, with_step};
use crate::driver::process::ThreadTag;
use crate::op::{CapturedWork, Target};
use crate::queue::Queue;
use crate::sync::{Backlog, Cut, LockedClock};

/// A call of `with_ptrs` in the user's source.
pub(crate) type CallSite = &'static Location<'static>;

pub(super) struct OtherCode {
    may_be_captured: bool,
    /// The sites whose work could not join a graph. Capturing it again would only cost time.
    direct_sites: HashSet<CallSite>,
    /// The site that is being captured.
    site: Option<CallSite>,
}

impl OtherCode {
    pub fn new(may_be_captured: bool) -> Self {
        Self { may_be_captured, direct_sites: HashSet::new(), site: None }
    }

    pub fn forget_sites(&mut self) {
        self.direct_sites.clear();
    }
}

impl Queue {
    /// Readies the stream for work that takes other code or many calls: flushes the backlog, or begins a brief capture.
    /// Only work with a `site` can be captured. `StreamClock::lock_after_other_code` must follow on this thread.
    pub(in crate::queue) fn make_way_for(&self, site: Option<CallSite>, target: &mut Target<'_>) {
        let is_open = self.is_open_to_listing(target.mode, &target.stream);
        with_step(&mut target.stream, |stream, step| {
            if step.thread != ThreadTag::current() {
                return step.flush(stream, Cut::OtherThread);
            }
            let OtherCode { may_be_captured, direct_sites, .. } = &step.other_code;
            let is_capturable = is_open && *may_be_captured && !stream.clock.is_legacy();
            if site.is_some_and(|site| is_capturable && !direct_sites.contains(site))
                && stream.try_reserve_for_brief_capture()
            {
                // SAFETY: the work is direct, so the stream is in no capture. This thread's next lock of it ends this one.
                if unsafe { CapturedWork::begin(stream) }.is_ok() {
                    step.other_code.site = site;
                    return;
                }
                stream.release_from_brief_capture();
            }
            step.flush(stream, Cut::OtherCode);
            step.store.stats.direct += 1;
        });
    }
}

impl Step {
    pub(super) fn take_captured_work(&mut self, stream: &mut LockedClock<'_>) {
        let (captured, site) = (CapturedWork::end(stream), self.other_code.site.take());
        stream.release_from_brief_capture();
        match captured {
            Ok(work) if work.is_empty() => {}
            Ok(work) => {
                let can_join = work.can_join();
                if !can_join {
                    self.other_code.direct_sites.extend(site);
                    self.flush(stream, Cut::OtherCode);
                }
                self.list.push_captured(work);
                stream.set_has_backlog(true);
                if !can_join || self.list.is_complete() {
                    self.flush(stream, Cut::Complete);
                }
            }
            Err(error) => {
                self.other_code.direct_sites.extend(site);
                let site = site.expect("a brief capture has a site");
                self.fail(error.prefix(format_args!(
                    "the work of with_ptrs at {site} did not run, since it could not be captured: \
                     run it without GraphCacheOptions::capture_other_code"
                )));
            }
        }
    }
}

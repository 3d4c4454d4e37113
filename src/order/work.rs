//! What an operation is called, and whether a capture may take it.

use super::{Access, CaptureSession};
use crate::Result;
use crate::error::error;

/// Which captures an operation may be part of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Capturable {
    /// Also another library's, which owns none of the memory.
    Always,
    ByThisCrate,
    /// With what to do instead.
    Never(&'static str),
}

/// An operation's name, as in "cannot {name}", and how it goes with capture.
#[derive(Clone, Copy)]
pub(crate) struct Work(pub &'static str, pub Capturable);

impl Work {
    pub(super) fn check_captured_by(self, recording: &CaptureSession) -> Result<()> {
        let Self(name, capturable) = self;
        if !recording.is_on_this_thread() {
            Err(error!(RefusedInCapture, "cannot {name}: another thread is capturing the stream"))
        } else if let Capturable::Never(remedy) = capturable {
            Err(error!(RefusedInCapture, "cannot {name} during a capture: {remedy}"))
        } else {
            Ok(())
        }
    }

    pub(super) fn check_captured_by_others<'b>(
        self,
        mut all: impl Iterator<Item = Access<'b>>,
    ) -> Result<()> {
        // No host guard could hold off the replays of a graph that is not ours.
        if self.1 == Capturable::Always && !all.any(|access| access.allocation.is_on_host()) {
            return Ok(());
        }
        Err(error!(
            RefusedInCapture,
            "cannot {} while other code is capturing the stream: only launches, copies and fills \
             on device memory can be part of its graph",
            self.0
        ))
    }
}

//! Writing a word of 4 or 8 bytes, and waiting for one.

use std::sync::Arc;

use super::{CaptureSupport, Mode, Nodes, Op, OpInfo, Resources, Target};
use crate::alloc::Access;
use crate::base::{AccessKind, Error, ErrorKind, Result};
use crate::driver::call;
use crate::sync::{Cut, SyncPoint};

pub(crate) struct WriteValue<'a> {
    pub word: Access<'a>,
    pub value: u64,
}

impl Op for WriteValue<'_> {
    const CUT: Option<Cut> = Some(Cut::Synchronization);

    fn info(&self) -> OpInfo {
        OpInfo::new("write a value", CaptureSupport::AnyCapture, Nodes::One)
    }

    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        std::iter::once(self.word)
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        let (stream, address) = (target.raw(), self.word.address());
        // SAFETY: the word is live and aligned.
        unsafe {
            match self.word.bytes() {
                4 => {
                    call!(target.cu, cuStreamWriteValue32_v2(stream, address, self.value as u32, 0))
                }
                _ => call!(target.cu, cuStreamWriteValue64_v2(stream, address, self.value, 0)),
            }
        }
        .map_err(explain)
    }
}

/// The word is not among its accesses, since the write that ends the wait must not wait for it.
pub(crate) struct WaitValue<'a> {
    pub word: Access<'a>,
    pub value: u64,
    pub flags: u32,
    /// Gets the work that the word must outlast, unless the wait is captured.
    pub enqueued: &'a mut Option<SyncPoint>,
}

impl WaitValue<'_> {
    pub const INFO: OpInfo = OpInfo::new("wait on a value", CaptureSupport::OwnCapture, Nodes::One);
}

impl Op for WaitValue<'_> {
    const CUT: Option<Cut> = Some(Cut::Synchronization);

    fn info(&self) -> OpInfo {
        Self::INFO
    }

    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        self.word.region().presence.iter().map(|token| token.access(AccessKind::Read))
    }

    fn add_resources(&self, resources: &mut Resources) {
        resources.objects.push(Arc::new(self.word.to_buffer()));

        resources.waits_for_a_value = true;
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        let Self { value, flags, .. } = *self;
        if target.mode == Mode::Direct {
            target.stream.begin_wait_value()?;
            // The marker has ended the epoch that the accesses were noted in.
            self.accesses()
                .for_each(|token| token.as_use().note_unordered(&target.stream.clock.sync_point()));
            *self.enqueued = Some(target.stream.clock.sync_point());
        }
        let (stream, address) = (target.raw(), self.word.address());
        // SAFETY: the word is live and aligned, and is kept until the wait has ended.
        unsafe {
            match self.word.bytes() {
                4 => call!(target.cu, cuStreamWaitValue32_v2(stream, address, value as u32, flags)),
                _ => call!(target.cu, cuStreamWaitValue64_v2(stream, address, value, flags)),
            }
        }
        .map_err(explain)
    }
}

fn explain(error: Error) -> Error {
    match error.kind() {
        ErrorKind::InvalidInput => {
            error.prefix("cannot use the word: take it from alloc_plain or pinned memory")
        }
        _ => error,
    }
}

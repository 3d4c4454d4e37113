//! Mistakes that the emulator found.

use std::fmt;

/// The sort of a [`Report`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReportKind {
    /// Two operations, or two threads of a kernel, that nothing orders touch the same bytes, and one of
    /// them writes or frees.
    Race,
    /// Device or pinned memory was used, or freed again, after it was freed. Or a stream allocated
    /// behind a free from a pool that is destroyed, which can crash the driver.
    UseAfterFree,
    /// An access lies outside every allocation, or outside its view or its shared array.
    OutOfBounds,
    /// A kernel's access is not aligned to its size.
    Misaligned,
    /// A handle was destroyed, or never existed.
    StaleHandle,
    /// An object was used in a context that it does not belong to.
    WrongContext,
    /// A block's threads wait at barriers that can never fill.
    Deadlock,
    /// A kernel reached an instruction that the emulator lacks, and stopped there.
    Unsupported,
    /// A kernel used a value from memory that nothing has written, or from a lane that is absent.
    Uninitialized,
    /// A kernel wrote through an argument that was passed for reading.
    ReadOnly,
    /// The lanes of a warp did not meet as a mask, a barrier or a matrix instruction requires.
    Divergence,
    /// A stream's signal does not raise a timeline semaphore's count, or finds a binary semaphore signaled.
    InvalidSignal,
}

/// One mistake. It is also printed to standard error, and fails the next wait.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    pub(crate) kind: ReportKind,
    pub(crate) message: String,
}

impl Report {
    /// The sort of mistake.
    pub fn kind(&self) -> ReportKind {
        self.kind
    }
}

/// It names the operations involved.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

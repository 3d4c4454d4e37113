//! How cudrive tells an emulator what an operation may touch. NVIDIA's driver has nothing of the kind.

/// The symbol under which an emulator's shared library exports a [`Lookup`].
pub const SYMBOL: &str = "cudriveCheckerV1";

/// Returns None while the emulator's checks are off.
pub type Lookup = extern "C" fn() -> Option<Declare>;

/// Describes the launches, copies and fills in this thread's next driver calls. It copies the array.
pub type Declare = unsafe extern "C" fn(extents: *const Extent, count: usize);

/// Bytes that an operation has been given.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Extent {
    /// Where they start.
    pub address: u64,
    /// How many there are.
    pub bytes: usize,
    /// Tells apart the buffers that use the same memory in turn. It is zero for memory that has one buffer.
    pub tenant: u64,
    /// Whether the operation may write them.
    pub is_writable: bool,
}

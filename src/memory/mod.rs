//! Device and pinned memory, and the operations on it.

mod allocate;
mod allocation;
mod block;
mod copy;
mod fill;
mod pinned;
mod pool;
mod ptr;
mod slice;
mod staging;
mod transfer;
mod view;
mod with_ptrs;

pub(crate) use self::allocation::{Allocation, byte_count};
pub(crate) use self::copy::check_copy;
pub(crate) use self::fill::repeating_word;
pub use self::pinned::{PinnedReadGuard, PinnedSlice, PinnedWriteGuard};
pub(crate) use self::pool::Pool;
pub use self::pool::PoolStats;
pub use self::ptr::{DevicePtr, DeviceSpan};
pub use self::slice::DeviceSlice;
pub(crate) use self::staging::Staging;
pub use self::view::{AsView, AsViewMut, Chunks, ChunksMut, DeviceView, DeviceViewMut};
pub use self::with_ptrs::Buffers;

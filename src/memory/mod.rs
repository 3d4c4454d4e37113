//! Device and pinned memory, and the operations on it.

mod allocate;
mod allocation;
mod batch;
mod block;
mod copy;
mod fill;
mod growable;
mod guard;
mod managed;
mod mapping;
mod persisting;
mod pinned;
mod pitched;
mod pool;
mod ptr;
mod reach;
mod slice;
mod staging;
mod transfer;
mod value;
mod view;
mod with_ptrs;

pub(crate) use self::allocation::{Allocation, byte_count};
pub(crate) use self::copy::{check_apart, check_copy, check_lengths};
pub(crate) use self::fill::repeating_word;
pub use self::growable::GrowableSlice;
pub use self::guard::{ReadGuard, WriteGuard};
pub use self::managed::{Advice, Location, ManagedSlice};
#[cfg(unix)]
pub(crate) use self::mapping::Physical;
pub use self::mapping::{AddressRange, PhysicalMemory};
pub use self::pinned::PinnedSlice;
pub(crate) use self::pool::Pool;
pub use self::pool::{MemoryPool, PoolOptions, PoolStats};
pub use self::ptr::{DevicePtr, DeviceSpan};
pub(crate) use self::reach::{Grants, Reach};
pub use self::slice::DeviceSlice;
pub(crate) use self::staging::Staging;
pub use self::value::{Until, Word};
pub use self::view::{AsView, AsViewMut, Chunks, ChunksMut, DeviceView, DeviceViewMut};
pub use self::with_ptrs::Buffers;

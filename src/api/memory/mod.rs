//! Device and pinned memory, and the operations on it.

mod allocate;
mod batch;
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
mod slice;
mod transfer;
mod value;
mod view;
mod with_ptrs;

pub(crate) use self::copy::{check_lengths, linear_copy};
pub use self::growable::GrowableSlice;
pub use self::guard::{ReadGuard, WriteGuard};
pub use self::managed::{Advice, Location, ManagedSlice};
pub use self::mapping::{AddressRange, PhysicalMemory};
pub use self::pinned::PinnedSlice;
pub use self::pool::{MemoryPool, PoolOptions};
pub use self::ptr::{DevicePtr, DeviceSpan};
pub use self::slice::DeviceSlice;
pub use self::value::{Until, Word};
pub use self::view::{AsView, AsViewMut, Chunks, ChunksMut, DeviceView, DeviceViewMut};
pub use self::with_ptrs::Buffers;
pub use crate::alloc::PoolStats;

//! Device, pinned, managed and virtual memory, and the views that borrow it.
//!
//! Start with [`Stream::upload`](crate::Stream::upload), [`Stream::alloc`](crate::Stream::alloc) or
//! [`Stream::zeros`](crate::Stream::zeros), which return a [`DeviceSlice`]. Copies and memsets are
//! also methods of [`Stream`](crate::Stream).
//!
//! | Buffer | Memory | Host access |
//! |---|---|---|
//! | [`DeviceSlice`] | Device memory, usually from the context's pool or a [`MemoryPool`] | By copying |
//! | [`PinnedSlice`] | Page-locked host memory | Through a [`ReadGuard`] or [`WriteGuard`] |
//! | [`ManagedSlice`] | Managed memory, which migrates on demand | Through the same guards |
//! | [`GrowableSlice`] | An [`AddressRange`] that maps [`PhysicalMemory`] as it grows | By copying |
//!
//! A [`DeviceView`] or [`DeviceViewMut`] borrows part of a buffer, as `&[T]` and `&mut [T]` do.
//! Operations take any buffer or view through [`AsView`] and [`AsViewMut`], and cudrive orders
//! conflicting uses across streams.
//!
//! [`DevicePtr`] and [`DeviceSpan`] are plain addresses, which cudrive does not track. Declare the
//! buffers behind them with [`Stream::with_ptrs`](crate::Stream::with_ptrs).
//!
//! [`MemoryUsage`] tells what holds the device's memory. The manual's [memory page](crate::manual::memory) has more.

mod allocate;
mod batch;
mod copy;
mod file;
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
mod sleep;
mod slice;
mod transfer;
mod usage;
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
pub(crate) use self::with_ptrs::declared;
pub use self::with_ptrs::{Buffers, PtrGuard};
pub use crate::alloc::PoolStats;
pub use crate::queue::MemoryUsage;

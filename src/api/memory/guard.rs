//! The host's access to memory that the device uses too.

use std::fmt;
use std::ops::{Deref, DerefMut, RangeBounds};
use std::ptr::NonNull;

use bytemuck::Pod;

use super::{AsView, DeviceView, ManagedSlice, PinnedSlice};
use crate::alloc::{Access, host_ptr};
use crate::base::AccessKind;
use crate::driver::process;
use crate::queue::refuse_if_captured;
use crate::stream::await_points;
use crate::{Context, Result};

/// Lets the host read pinned or managed memory. While the guard lives, the device may read those
/// elements but not write them.
pub struct ReadGuard<'a, T: Pod>(Guard<'a, T>);

/// Lets the host write pinned or managed memory. While the guard lives, the device cannot use those
/// elements.
pub struct WriteGuard<'a, T: Pod>(Guard<'a, T>);

struct Guard<'a, T: Pod> {
    view: DeviceView<'a, T>,
    kind: AccessKind,
}

macro_rules! host_access {
    ($($slice:ident)*) => {$(
        impl<T: Pod> $slice<T> {
            /// Waits for device work that writes the buffer, and returns a guard for reading.
            pub fn read(&self) -> Result<ReadGuard<'_, T>> {
                self.read_range(..)
            }

            /// Returns a guard like [`read`](Self::read), but for `range` only. The device can
            /// still use the other elements.
            pub fn read_range(&self, range: impl RangeBounds<usize>) -> Result<ReadGuard<'_, T>> {
                Guard::new(self.try_slice(range)?, AccessKind::Read).map(ReadGuard)
            }

            /// Returns a guard like [`read`](Self::read), but awaits the device's work instead of
            /// blocking.
            pub async fn read_async(&self) -> Result<ReadGuard<'_, T>> {
                await_conflicts(self.context(), self.as_view().access(AccessKind::Read)).await?;
                self.read()
            }

            /// Waits for device work that uses the buffer, and returns a guard for writing.
            pub fn write(&mut self) -> Result<WriteGuard<'_, T>> {
                self.write_range(..)
            }

            /// Returns a guard like [`write`](Self::write), but for `range` only. The device can
            /// still use the other elements.
            pub fn write_range(&mut self, range: impl RangeBounds<usize>) -> Result<WriteGuard<'_, T>> {
                Guard::new(self.try_slice(range)?, AccessKind::Write).map(WriteGuard)
            }

            /// Returns a guard like [`write`](Self::write), but awaits the device's work instead of
            /// blocking.
            pub async fn write_async(&mut self) -> Result<WriteGuard<'_, T>> {
                await_conflicts(self.context(), self.as_view().access(AccessKind::Write)).await?;
                self.write()
            }
        }
    )*};
}

host_access!(ManagedSlice PinnedSlice);

async fn await_conflicts(context: &Context, access: Access<'_>) -> Result<()> {
    process::check_usable()?;
    await_points(context, access.as_use().conflicts_to_await()).await
}

impl<'a, T: Pod> Guard<'a, T> {
    fn new(view: DeviceView<'a, T>, kind: AccessKind) -> Result<Self> {
        let access = view.access(kind);
        process::check_usable()?;
        access.check_allowed()?;
        refuse_if_captured("access memory from the host", access)?;
        let guard = Self { view, kind };
        access.as_use().add_host_guard()?;
        // Nothing is released here: a free may wait for a stream that waits for this very write.
        Ok(guard)
    }

    fn elements(&self) -> NonNull<[T]> {
        let access = self.view.access(AccessKind::Read);
        let start = host_ptr(access.region().host_address + access.range.start as u64);
        let start = NonNull::new(start.cast()).unwrap_or(NonNull::dangling());
        NonNull::slice_from_raw_parts(start, self.view.len())
    }

    fn as_slice(&self) -> &[T] {
        // SAFETY: the elements are aligned and initialised, and any bytes are a `T`. The device's
        // writes have finished, and the tracker refuses new ones while this guard is registered.
        unsafe { self.elements().as_ref() }
    }
}

impl<T: Pod> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        if !process::is_forked() {
            self.view.access(self.kind).as_use().remove_host_guard();
        }
    }
}

impl<T: Pod> Deref for ReadGuard<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.0.as_slice()
    }
}

impl<T: Pod> Deref for WriteGuard<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.0.as_slice()
    }
}

impl<T: Pod> WriteGuard<'_, T> {
    pub(super) fn elements(&self) -> NonNull<[T]> {
        self.0.elements()
    }
}

impl<T: Pod> DerefMut for WriteGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `as_slice`. This guard also keeps device reads off, and it borrows the
        // slice mutably, so no other guard exists.
        unsafe { self.0.elements().as_mut() }
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for ReadGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for WriteGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

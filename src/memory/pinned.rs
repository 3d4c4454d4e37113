//! Host memory that the device can use while the host goes on.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, RangeBounds};
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;

use super::allocation::byte_count;
use super::block::{Block, Kind, host_ptr};
use super::slice::check_can_be_given_away;
use super::{Allocation, AsView, AsViewMut, DeviceView};
use crate::context::Owned;
use crate::driver::process;
use crate::order::refuse_if_captured;
use crate::sealed::Sealed;
use crate::stream::await_marks;
use crate::{Context, Result};

/// Elements in page-locked host memory.
///
/// To the device it is a buffer like any other: [`Stream::copy`](crate::Stream::copy) moves it or
/// its views at the link's full speed without blocking, and kernels can take it. The host gets at
/// it through a guard, which first waits for the device. While a guard lives, device work that
/// conflicts with it fails.
///
/// Pinning is slow and dropping waits for the device, so keep these and reuse them.
#[doc(alias = "PinnedHostSlice")]
pub struct PinnedSlice<T> {
    allocation: Arc<Allocation>,
    context: Context,
    len: usize,
    element: PhantomData<T>,
}

/// Lets the host read pinned memory. Meanwhile the device may read it, but not write.
pub struct PinnedReadGuard<'a, T: Pod>(Guard<'a, T>);

/// Lets the host write pinned memory. Meanwhile the device can't use it.
pub struct PinnedWriteGuard<'a, T: Pod>(Guard<'a, T>);

struct Guard<'a, T: Pod> {
    view: DeviceView<'a, T>,
    writes: bool,
}

impl Context {
    /// Allocates `len` elements of pinned host memory, whose bytes are all zero.
    #[doc(alias = "cuMemHostAlloc", alias = "cuMemAllocHost")]
    pub fn alloc_pinned<T: Pod>(&self, len: usize) -> Result<PinnedSlice<T>> {
        let bytes = byte_count::<T>(len)?;
        let pin = || self.make_room_for(bytes, "pinned", || Block::pinned(self.core(), bytes));
        let block = (bytes > 0).then(pin).transpose()?;
        if let Some(block) = &block {
            // SAFETY: the block has that many bytes, and nothing else knows of it yet.
            unsafe { host_ptr(block.address).write_bytes(0, bytes) };
        }
        Ok(PinnedSlice::new(self, block, bytes, len))
    }

    /// Allocates a pinned copy of `source`.
    pub fn alloc_pinned_from<T: Pod>(&self, source: &[T]) -> Result<PinnedSlice<T>> {
        let mut pinned = self.alloc_pinned(source.len())?;
        pinned.write()?.copy_from_slice(source);
        Ok(pinned)
    }
}

impl<T: Pod> PinnedSlice<T> {
    /// The context that made it. Every context's streams can use it.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Waits for device work that writes it, and lets the host read.
    pub fn read(&self) -> Result<PinnedReadGuard<'_, T>> {
        self.read_range(..)
    }

    /// As [`read`](Self::read), leaving the rest to the device.
    pub fn read_range(&self, range: impl RangeBounds<usize>) -> Result<PinnedReadGuard<'_, T>> {
        self.guard(range, false).map(PinnedReadGuard)
    }

    /// Waits for device work that uses it, and lets the host write.
    pub fn write(&mut self) -> Result<PinnedWriteGuard<'_, T>> {
        self.write_range(..)
    }

    /// As [`write`](Self::write), leaving the rest to the device.
    pub fn write_range(
        &mut self,
        range: impl RangeBounds<usize>,
    ) -> Result<PinnedWriteGuard<'_, T>> {
        self.guard(range, true).map(PinnedWriteGuard)
    }

    /// As [`read`](Self::read), but awaits the device's work in place of blocking.
    pub async fn read_async(&self) -> Result<PinnedReadGuard<'_, T>> {
        self.await_conflicts(false).await?;
        self.read()
    }

    /// As [`write`](Self::write), but awaits the device's work in place of blocking.
    pub async fn write_async(&mut self) -> Result<PinnedWriteGuard<'_, T>> {
        self.await_conflicts(true).await?;
        self.write()
    }

    async fn await_conflicts(&self, writes: bool) -> Result<()> {
        process::check_usable()?;
        let marks = self.as_view().access(writes).claim().conflicts();
        await_marks(&self.context, marks).await
    }

    /// Takes over `len` elements of pinned memory.
    ///
    /// # Safety
    /// `start` is the start of a live allocation by `cuMemHostAlloc` in `context`, portable, mapped and
    /// not write-combined, whose first `len` elements are initialised. Nothing else uses or frees it.
    pub unsafe fn from_raw(context: &Context, start: NonNull<T>, len: usize) -> Self {
        let (block, bytes) = (
            Block { address: start.as_ptr().expose_provenance() as u64, kind: Kind::Pinned },
            len * size_of::<T>(),
        );
        // SAFETY: as the caller promises. What `into_raw` gives for no bytes was never allocated.
        let block =
            (start != NonNull::dangling()).then(|| unsafe { Owned::new(context.core(), block) });
        Self::new(context, block, bytes, len)
    }

    /// Waits for its uses, and hands over the duty to free it, by `cuMemFreeHost` or
    /// [`from_raw`](Self::from_raw). With no bytes, the pointer is dangling. It is valid while its context lives.
    ///
    /// If a graph or an export shares it, it comes back with the error.
    pub fn into_raw(mut self) -> Result<NonNull<[T]>, (crate::Error, Self)> {
        match check_can_be_given_away(&self.allocation, &self.context)
            .and_then(|()| Ok(self.write()?.0.elements()))
        {
            Ok(elements) => {
                Arc::into_inner(self.allocation)
                    .expect("nothing shared it, and nothing can begin to")
                    .give_away();
                Ok(elements)
            }
            Err(error) => Err((error, self)),
        }
    }

    fn new(context: &Context, block: Option<Owned<Block>>, bytes: usize, len: usize) -> Self {
        let allocation =
            block.map_or_else(Allocation::empty, |block| Allocation::of_block(block, bytes, None));
        Self {
            allocation: Arc::new(allocation),
            context: context.clone(),
            len,
            element: PhantomData,
        }
    }

    fn guard(&self, range: impl RangeBounds<usize>, writes: bool) -> Result<Guard<'_, T>> {
        let view = self.try_slice(range)?;
        let access = view.access(writes);
        process::check_usable()?;
        refuse_if_captured("access pinned memory", [access].into_iter())?;
        let guard = Guard { view, writes };
        access.claim().add_host_guard()?;
        self.context.core().release_finished();
        Ok(guard)
    }
}

impl<T: Pod> Guard<'_, T> {
    fn elements(&self) -> NonNull<[T]> {
        let start = NonNull::new(host_ptr(self.view.as_ptr().as_raw()).cast());
        NonNull::slice_from_raw_parts(start.unwrap_or(NonNull::dangling()), self.view.len())
    }

    fn as_slice(&self) -> &[T] {
        // SAFETY: the elements are aligned and were zeroed, and any bytes are a `T`. The device's
        // writes have finished, and the tracker refuses new ones while this guard is registered.
        unsafe { self.elements().as_ref() }
    }
}

impl<T: Pod> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        if !process::is_forked() {
            self.view.access(self.writes).claim().remove_host_guard();
        }
    }
}

impl<T: Pod> Deref for PinnedReadGuard<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.0.as_slice()
    }
}

impl<T: Pod> Deref for PinnedWriteGuard<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.0.as_slice()
    }
}

impl<T: Pod> DerefMut for PinnedWriteGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `as_slice`. This guard also keeps device reads off, and it borrows the
        // slice mutably, so no other guard exists.
        unsafe { self.0.elements().as_mut() }
    }
}

impl<T> Sealed for PinnedSlice<T> {}

impl<T: Pod> AsView<T> for PinnedSlice<T> {
    #[inline]
    fn as_view(&self) -> DeviceView<'_, T> {
        DeviceView::whole(&self.allocation, self.len)
    }
}

impl<T: Pod> AsViewMut<T> for PinnedSlice<T> {}

impl<T: Pod> fmt::Debug for PinnedSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_view().debug("PinnedSlice", f)
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for PinnedReadGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for PinnedWriteGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

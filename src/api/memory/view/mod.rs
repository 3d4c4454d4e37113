//! Borrowed parts of a buffer.

mod chunks;
mod methods;

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

use bytemuck::Pod;

pub use self::chunks::{Chunks, ChunksMut};
use crate::alloc::{Access, Buffer};
use crate::base::{AccessKind, ByteRange, bail};
use crate::{Context, DevicePtr, Result};

/// Elements that device work may read, borrowed from a buffer: the device's `&[T]`.
#[doc(alias = "CudaView")]
pub struct DeviceView<'a, T> {
    buffer: &'a Buffer,
    context: &'a Context,
    /// In bytes, from the start of the region.
    offset: usize,
    len: usize,
    element: PhantomData<&'a [T]>,
}

/// Elements that device work may write, borrowed from a buffer: the device's `&mut [T]`.
#[doc(alias = "CudaViewMut")]
pub struct DeviceViewMut<'a, T>(DeviceView<'a, T>);

/// Memory that device work can read: any buffer, or a view of one.
///
/// Implement the trait for a type that wraps a buffer, and copies, fills and [`Arg`](crate::Arg)'s constructors
/// accept that type. To pass the type straight to a launch, also implement [`KernelArg`](crate::KernelArg).
pub trait AsView<T: Pod> {
    /// Returns a view of all the elements.
    fn as_view(&self) -> DeviceView<'_, T>;
}

/// Memory that device work can write: any buffer, or a mutable view of one.
///
/// Your own type needs only an empty `impl`. A write goes to the view that [`as_view`](AsView::as_view) returns.
pub trait AsViewMut<T: Pod>: AsView<T> {
    /// Returns a mutable view of all the elements.
    #[inline]
    fn as_view_mut(&mut self) -> DeviceViewMut<'_, T> {
        DeviceViewMut(self.as_view())
    }
}

impl<'a, T> DeviceView<'a, T> {
    /// Returns a view of the first `len` elements of `buffer`, which must have room for them.
    #[inline]
    pub(crate) fn whole(buffer: &'a Buffer, context: &'a Context, len: usize) -> Self {
        Self { buffer, context, offset: buffer.range().start, len, element: PhantomData }
    }

    #[inline]
    pub(crate) fn access(self, kind: AccessKind) -> Access<'a> {
        let range = ByteRange::new(self.offset, self.len * size_of::<T>());
        Access { buffer: self.buffer, range, kind }
    }

    #[inline]
    fn start(self) -> DevicePtr<T> {
        DevicePtr::from_raw(self.buffer.region().address() + self.offset as u64)
    }

    fn part(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        let Some(Range { start, end }) = resolve(bounds, self.len) else {
            let (start, end) = (describe(bounds.0, "", "1+"), describe(bounds.1, "=", ""));
            let len = self.len;
            bail!(InvalidInput, "range {start}..{end} is not within {len} elements");
        };
        Ok(Self { offset: self.offset + start * size_of::<T>(), len: end - start, ..self })
    }

    #[track_caller]
    fn part_or_panic(self, range: impl RangeBounds<usize>) -> Self {
        match self.part(range) {
            Ok(part) => part,
            Err(error) => panic!("{error}"),
        }
    }

    fn reinterpret<U: Pod>(self) -> Result<DeviceView<'a, U>> {
        let (bytes, size) = (self.byte_len(), size_of::<U>());
        let name = std::any::type_name::<U>();
        if size == 0 || !bytes.is_multiple_of(size) {
            bail!(InvalidInput, "{bytes} bytes are not a whole number of {name}");
        }
        if !self.start().as_raw().is_multiple_of(align_of::<U>() as u64) {
            let (offset, align) = (self.offset, align_of::<U>());
            bail!(InvalidInput, "byte {offset} of a buffer is not {align}-aligned for {name}");
        }
        let Self { buffer, context, offset, .. } = self;
        Ok(DeviceView { buffer, context, offset, len: bytes / size, element: PhantomData })
    }

    pub(crate) fn debug(self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = format!("{name}<{}>", std::any::type_name::<T>());
        f.debug_struct(&name).field("ptr", &self.start()).field("len", &self.len).finish()
    }
}

impl<'a, T> DeviceViewMut<'a, T> {
    pub(crate) fn into_view(self) -> DeviceView<'a, T> {
        self.0
    }
}

fn resolve((start, end): (Bound<usize>, Bound<usize>), len: usize) -> Option<Range<usize>> {
    let start = match start {
        Bound::Included(start) => start,
        Bound::Excluded(before) => before.checked_add(1)?,
        Bound::Unbounded => 0,
    };
    let end = match end {
        Bound::Included(last) => last.checked_add(1)?,
        Bound::Excluded(end) => end,
        Bound::Unbounded => len,
    };
    (start <= end && end <= len).then_some(start..end)
}

fn describe(bound: Bound<usize>, if_included: &str, if_excluded: &str) -> String {
    match bound {
        Bound::Included(index) => format!("{if_included}{index}"),
        Bound::Excluded(index) => format!("{if_excluded}{index}"),
        Bound::Unbounded => String::new(),
    }
}

impl<T> Clone for DeviceView<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for DeviceView<'_, T> {}

impl<T: Pod> AsView<T> for DeviceView<'_, T> {
    #[inline]
    fn as_view(&self) -> DeviceView<'_, T> {
        *self
    }
}

impl<T: Pod> AsView<T> for DeviceViewMut<'_, T> {
    #[inline]
    fn as_view(&self) -> DeviceView<'_, T> {
        self.0
    }
}

impl<T: Pod> AsViewMut<T> for DeviceViewMut<'_, T> {}

impl<T> fmt::Debug for DeviceView<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.debug("DeviceView", f)
    }
}

impl<T> fmt::Debug for DeviceViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.debug("DeviceViewMut", f)
    }
}

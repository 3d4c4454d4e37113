//! The slice-like methods that every buffer and view has, written once.

use std::ops::RangeBounds;

use bytemuck::Pod;

use super::{AsView, Chunks, ChunksMut, DeviceView, DeviceViewMut};
use crate::{DevicePtr, DeviceSpan, Result};

/// `$view` is all of `$this`, borrowed for `$life`.
macro_rules! reading_methods {
    ($life:lifetime, $this:ident => $view:expr) => {
        /// The number of elements.
        #[inline]
        pub fn len(&$this) -> usize {
            $view.len
        }

        /// Whether it has no elements.
        #[inline]
        pub fn is_empty(&$this) -> bool {
            $this.len() == 0
        }

        /// The number of bytes.
        #[inline]
        #[doc(alias = "num_bytes")]
        pub fn byte_len(&$this) -> usize {
            $this.len() * size_of::<T>()
        }

        /// Its address on the device. Work that uses it is not tracked: see
        /// [`Stream::with_ptrs`](crate::Stream::with_ptrs).
        #[inline]
        #[doc(alias = "device_ptr", alias = "as_raw")]
        pub fn as_ptr(&$this) -> DevicePtr<T> {
            $view.start()
        }

        /// Its address and length, as untracked as [`as_ptr`](Self::as_ptr).
        #[inline]
        pub fn as_span(&$this) -> DeviceSpan<T> {
            DeviceSpan::new($this.as_ptr(), $this.len())
        }

        /// A view of some elements.
        ///
        /// # Panics
        /// If the range is out of bounds.
        #[track_caller]
        pub fn slice(&$this, range: impl RangeBounds<usize>) -> DeviceView<$life, T> {
            $view.part_or_panic(range)
        }

        /// A view of some elements, or an error if the range is out of bounds.
        pub fn try_slice(&$this, range: impl RangeBounds<usize>) -> Result<DeviceView<$life, T>> {
            $view.part(range)
        }

        /// Views of the elements before `middle`, and of the rest.
        ///
        /// # Panics
        /// If `middle` is beyond the end.
        #[track_caller]
        pub fn split_at(&$this, middle: usize) -> (DeviceView<$life, T>, DeviceView<$life, T>) {
            ($this.slice(..middle), $this.slice(middle..))
        }

        /// Views of `size` elements each, but for a shorter last one.
        ///
        /// # Panics
        /// If `size` is zero.
        #[track_caller]
        pub fn chunks(&$this, size: usize) -> Chunks<$life, T> {
            Chunks::new($view, size)
        }

        /// The same bytes as elements of `U`, if their length and alignment allow it.
        #[doc(alias = "transmute")]
        pub fn cast<U: Pod>(&$this) -> Result<DeviceView<$life, U>> {
            $view.reinterpret()
        }

        /// A view for device work that writes, though `self` is shared.
        ///
        /// It is safe because the host never holds a reference into memory that the device is
        /// using. Conflicting operations still run in the order in which they were issued.
        #[inline]
        pub fn shared_mut(&$this) -> DeviceViewMut<$life, T> {
            DeviceViewMut($view)
        }
    };
}

macro_rules! writing_methods {
    () => {
        /// A mutable view of some elements.
        ///
        /// # Panics
        /// If the range is out of bounds.
        #[track_caller]
        pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> DeviceViewMut<'_, T> {
            DeviceViewMut(self.slice(range))
        }

        /// A mutable view of some elements, or an error if the range is out of bounds.
        pub fn try_slice_mut(
            &mut self,
            range: impl RangeBounds<usize>,
        ) -> Result<DeviceViewMut<'_, T>> {
            self.try_slice(range).map(DeviceViewMut)
        }

        /// Mutable views of the elements before `middle`, and of the rest.
        ///
        /// # Panics
        /// If `middle` is beyond the end.
        #[track_caller]
        pub fn split_at_mut(
            &mut self,
            middle: usize,
        ) -> (DeviceViewMut<'_, T>, DeviceViewMut<'_, T>) {
            let (head, tail) = self.split_at(middle);
            (DeviceViewMut(head), DeviceViewMut(tail))
        }

        /// Mutable views of `size` elements each, but for a shorter last one.
        ///
        /// # Panics
        /// If `size` is zero.
        #[track_caller]
        pub fn chunks_mut(&mut self, size: usize) -> ChunksMut<'_, T> {
            ChunksMut(self.chunks(size))
        }

        /// The same bytes as mutable elements of `U`, if their length and alignment allow it.
        pub fn cast_mut<U: Pod>(&mut self) -> Result<DeviceViewMut<'_, U>> {
            self.cast().map(DeviceViewMut)
        }
    };
}

impl<'a, T: Pod> DeviceView<'a, T> {
    reading_methods!('a, self => *self);
}

impl<'a, T: Pod> DeviceViewMut<'a, T> {
    reading_methods!('_, self => self.0);
    writing_methods!();

    /// As [`split_at_mut`](Self::split_at_mut), but the parts outlive this view.
    #[track_caller]
    pub fn into_split_at(self, middle: usize) -> (Self, Self) {
        let (head, tail) = self.0.split_at(middle);
        (Self(head), Self(tail))
    }

    /// As [`cast_mut`](Self::cast_mut), but the result outlives this view.
    pub fn into_cast<U: Pod>(self) -> Result<DeviceViewMut<'a, U>> {
        self.0.reinterpret().map(DeviceViewMut)
    }
}

macro_rules! owners {
    ($($name:ident)*) => {$(
        impl<T: Pod> crate::$name<T> {
            reading_methods!('_, self => self.as_view());
            writing_methods!();
        }
    )*};
}

owners!(DeviceSlice Global GrowableSlice ManagedSlice PinnedSlice);

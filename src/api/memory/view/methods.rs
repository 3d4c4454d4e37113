//! The slice-like methods that every buffer and view has, written once.

use std::ops::RangeBounds;

use bytemuck::Pod;

use super::{Chunks, ChunksMut, DeviceView, DeviceViewMut};
use crate::{Context, DevicePtr, DeviceSpan, Result};

/// `$view` is all of `$this`, borrowed for `$life`.
macro_rules! reading_methods {
    ($life:lifetime, $this:ident => $view:expr) => {
        /// Returns the number of elements.
        #[inline]
        pub fn len(&$this) -> usize {
            $view.len
        }

        /// Returns whether there are no elements.
        #[inline]
        pub fn is_empty(&$this) -> bool {
            $this.len() == 0
        }

        /// Returns the size in bytes.
        #[inline]
        #[doc(alias = "num_bytes")]
        pub fn byte_len(&$this) -> usize {
            $this.len() * size_of::<T>()
        }

        /// Returns the device address. Work that uses the address is not tracked: see
        /// [`Stream::with_ptrs`](crate::Stream::with_ptrs).
        #[inline]
        #[doc(alias = "device_ptr", alias = "as_raw")]
        pub fn as_ptr(&$this) -> DevicePtr<T> {
            $view.start()
        }

        /// Returns the device address and the length. As with [`as_ptr`](Self::as_ptr), uses are
        /// not tracked.
        #[inline]
        pub fn as_span(&$this) -> DeviceSpan<T> {
            DeviceSpan::new($this.as_ptr(), $this.len())
        }

        /// Returns a view of the elements in `range`.
        ///
        /// # Panics
        /// If the range is out of bounds.
        #[track_caller]
        pub fn slice(&$this, range: impl RangeBounds<usize>) -> DeviceView<$life, T> {
            $view.part_or_panic(range)
        }

        /// Returns a view of the elements in `range`, or an error if the range is out of bounds.
        pub fn try_slice(&$this, range: impl RangeBounds<usize>) -> Result<DeviceView<$life, T>> {
            $view.part(range)
        }

        /// Returns views of the elements before `middle`, and of the rest.
        ///
        /// # Panics
        /// If `middle` is beyond the end.
        #[track_caller]
        pub fn split_at(&$this, middle: usize) -> (DeviceView<$life, T>, DeviceView<$life, T>) {
            ($this.slice(..middle), $this.slice(middle..))
        }

        /// Returns an iterator over views of `size` elements. The last view may be shorter.
        ///
        /// # Panics
        /// If `size` is zero.
        #[track_caller]
        pub fn chunks(&$this, size: usize) -> Chunks<$life, T> where T: Pod {
            Chunks::new($view, size)
        }

        /// Returns a view of the same bytes as elements of `U`.
        ///
        /// # Errors
        /// Fails if the bytes are not a whole number of `U`, or are not aligned for `U`.
        #[doc(alias = "transmute")]
        pub fn cast<U: Pod>(&$this) -> Result<DeviceView<$life, U>> where T: Pod {
            $view.reinterpret()
        }

        /// Returns a view that device work can write, although `self` is a shared borrow.
        ///
        /// This method is safe because the host never holds a reference into memory that the device
        /// is using. Conflicting operations still run in the order in which they were issued.
        #[inline]
        pub fn shared_mut(&$this) -> DeviceViewMut<$life, T> {
            DeviceViewMut($view)
        }
    };
}

macro_rules! writing_methods {
    () => {
        /// Returns a mutable view of the elements in `range`.
        ///
        /// # Panics
        /// If the range is out of bounds.
        #[track_caller]
        pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> DeviceViewMut<'_, T> {
            DeviceViewMut(self.slice(range))
        }

        /// Returns a mutable view of the elements in `range`, or an error if the range is out of
        /// bounds.
        pub fn try_slice_mut(
            &mut self,
            range: impl RangeBounds<usize>,
        ) -> Result<DeviceViewMut<'_, T>> {
            self.try_slice(range).map(DeviceViewMut)
        }

        /// Returns mutable views of the elements before `middle`, and of the rest.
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

        /// Returns an iterator over mutable views of `size` elements. The last may be shorter.
        ///
        /// # Panics
        /// If `size` is zero.
        #[track_caller]
        pub fn chunks_mut(&mut self, size: usize) -> ChunksMut<'_, T>
        where
            T: Pod,
        {
            ChunksMut(self.chunks(size))
        }

        /// Returns a mutable view of the same bytes as elements of `U`. Fails where
        /// [`cast`](Self::cast) would.
        pub fn cast_mut<U: Pod>(&mut self) -> Result<DeviceViewMut<'_, U>>
        where
            T: Pod,
        {
            self.cast().map(DeviceViewMut)
        }
    };
}

impl<'a, T> DeviceView<'a, T> {
    /// Returns the context of the view's buffer.
    pub fn context(&self) -> &'a Context {
        self.context
    }

    reading_methods!('a, self => *self);
}

impl<'a, T> DeviceViewMut<'a, T> {
    /// Returns the context of the view's buffer.
    pub fn context(&self) -> &'a Context {
        self.0.context
    }

    reading_methods!('_, self => self.0);
    writing_methods!();

    /// Splits the view like [`split_at_mut`](Self::split_at_mut), but consumes it, so the parts
    /// keep its lifetime.
    #[track_caller]
    pub fn into_split_at(self, middle: usize) -> (Self, Self) {
        let (head, tail) = self.0.split_at(middle);
        (Self(head), Self(tail))
    }

    /// Casts the view like [`cast_mut`](Self::cast_mut), but consumes it, so the result keeps its
    /// lifetime.
    pub fn into_cast<U: Pod>(self) -> Result<DeviceViewMut<'a, U>>
    where
        T: Pod,
    {
        self.0.reinterpret().map(DeviceViewMut)
    }
}

macro_rules! owners {
    ($($name:ident)*) => {$(
        impl<T> crate::$name<T> {
            reading_methods!('_, self => self.whole());
            writing_methods!();
        }
    )*};
}

owners!(DeviceSlice Global GrowableSlice ManagedSlice PinnedSlice);

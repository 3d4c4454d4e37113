//! Buffers and views. cudarc's elements need not be `Pod`, so cudrive's buffers hold bytes.

use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use cudrive::DeviceView;

use super::{CudaStream, Result, SyncOnDrop};

/// A type that device code can take.
///
/// # Safety
/// The type has no padding, and any bytes are a value of it.
pub unsafe trait DeviceRepr {}

/// A type whose bytes may all be zero.
///
/// # Safety
/// That must be so.
pub unsafe trait ValidAsZeroBits {}

macro_rules! numbers {
    ($($ty:ty)*) => {$(
        // SAFETY: it is a number with no padding and no invalid values.
        unsafe impl DeviceRepr for $ty {}
        // SAFETY: as above.
        unsafe impl ValidAsZeroBits for $ty {}
    )*};
}

numbers!(u8 i8 u16 i16 u32 i32 u64 i64 usize isize f32 f64 half::f16 half::bf16 float8::F8E4M3 float8::F8E5M2);

pub(super) fn bytes_of<T: DeviceRepr>(elements: &[T]) -> &[u8] {
    // SAFETY: the elements have no padding.
    unsafe { std::slice::from_raw_parts(elements.as_ptr().cast(), size_of_val(elements)) }
}

pub(super) fn bytes_of_mut<T: DeviceRepr>(elements: &mut [T]) -> &mut [u8] {
    // SAFETY: the elements have no padding, and any bytes are valid for them.
    unsafe { std::slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), size_of_val(elements)) }
}

/// Host memory that copies take.
pub trait HostSlice<T>: AsRef<[T]> + AsMut<[T]> {
    /// Returns the number of elements.
    fn len(&self) -> usize {
        self.as_ref().len()
    }

    /// Returns whether there are no elements.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the elements. No copy is ever still using them.
    ///
    /// # Safety
    /// Nothing is required. It is `unsafe` as in cudarc.
    unsafe fn stream_synced_slice<'a>(&'a self, _: &'a CudaStream) -> (&'a [T], SyncOnDrop<'a>) {
        (self.as_ref(), SyncOnDrop::nothing())
    }
}

impl<T> HostSlice<T> for [T] {}
impl<T> HostSlice<T> for Vec<T> {}
impl<T, const N: usize> HostSlice<T> for [T; N] {}

/// It is shared only with this thread's record of the addresses that have been handed out.
pub(crate) type Bytes = Arc<cudrive::DeviceSlice<u8>>;

/// A buffer in device memory.
#[derive(Debug)]
pub struct CudaSlice<T> {
    bytes: Bytes,
    stream: Arc<CudaStream>,
    element: PhantomData<T>,
}

/// A part of a buffer.
#[derive(Debug)]
pub struct CudaView<'a, T> {
    pub(super) bytes: &'a Bytes,
    /// In bytes.
    pub(super) range: Range<usize>,
    stream: &'a Arc<CudaStream>,
    element: PhantomData<&'a T>,
}

/// A part of a buffer that may be written.
#[derive(Debug)]
pub struct CudaViewMut<'a, T>(CudaView<'a, T>);

/// A buffer or a view.
pub trait DeviceSlice<T> {
    /// Returns a view of all the elements.
    fn as_view(&self) -> CudaView<'_, T>;

    /// Returns the number of elements.
    fn len(&self) -> usize {
        self.as_view().len()
    }

    /// Returns whether there are no elements.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<T> CudaSlice<T> {
    pub(super) fn new(bytes: cudrive::DeviceSlice<u8>, stream: &Arc<CudaStream>) -> Self {
        Self { bytes: Arc::new(bytes), stream: stream.clone(), element: PhantomData }
    }

    /// Returns a view of all the elements.
    pub fn as_view(&self) -> CudaView<'_, T> {
        CudaView {
            bytes: &self.bytes,
            range: 0..self.bytes.len(),
            stream: &self.stream,
            element: PhantomData,
        }
    }

    /// Returns the number of elements.
    pub fn len(&self) -> usize {
        self.as_view().len()
    }

    /// Returns whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Returns the stream that allocated the buffer.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// Returns a view of the elements in `range`, and panics if that is out of bounds.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> CudaView<'_, T> {
        self.as_view().slice(range)
    }

    /// Returns a mutable view of the elements in `range`, and panics if that is out of bounds.
    #[track_caller]
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> CudaViewMut<'_, T> {
        CudaViewMut(self.slice(range))
    }

    /// Allocates a copy.
    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self::new(self.bytes.try_clone()?, &self.stream))
    }
}

/// Panics if the copy cannot be made, as in cudarc.
impl<T> Clone for CudaSlice<T> {
    fn clone(&self) -> Self {
        self.try_clone().unwrap_or_else(|error| panic!("cannot clone a buffer: {error}"))
    }
}

impl<'a, T> CudaView<'a, T> {
    /// Returns the number of elements.
    pub fn len(&self) -> usize {
        self.range.len() / size_of::<T>().max(1)
    }

    /// Returns whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// Returns the stream that allocated the buffer.
    pub fn stream(&self) -> &'a Arc<CudaStream> {
        self.stream
    }

    /// Returns a view of the elements in `range`, and panics if that is out of bounds.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        assert!(
            start <= end && end <= self.len(),
            "{start}..{end} is not within {} elements",
            self.len()
        );
        let [start, end] = [start, end].map(|index| self.range.start + index * size_of::<T>());
        Self { range: start..end, ..*self }
    }

    pub(crate) fn as_bytes(&self) -> DeviceView<'a, u8> {
        self.bytes.slice(self.range.clone())
    }
}

impl<T> DeviceSlice<T> for CudaSlice<T> {
    fn as_view(&self) -> CudaView<'_, T> {
        self.as_view()
    }
}

impl<T> DeviceSlice<T> for CudaView<'_, T> {
    fn as_view(&self) -> CudaView<'_, T> {
        self.slice(..)
    }
}

impl<T> DeviceSlice<T> for CudaViewMut<'_, T> {
    fn as_view(&self) -> CudaView<'_, T> {
        self.0.slice(..)
    }
}

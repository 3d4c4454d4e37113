//! Exchanging tensors with PyTorch, CuPy, JAX and others through DLPack, with no copy.
//!
//! ```
//! use cudrive::dlpack::{DataType, Tensor};
//!
//! # cudrive_emulator::install_if_no_gpu()?;
//! # let ctx = cudrive::Context::new(0)?;
//! let (producer, consumer) = (ctx.create_stream()?, ctx.create_stream()?);
//! let tensor = Tensor::new(producer.upload(&[1.0f32, 2.0, 3.0, 4.0])?, DataType::F32, &[2, 2])?;
//! let managed = tensor.to_versioned(&consumer)?;
//! drop(tensor);
//!
//! // SAFETY: the struct is valid, and was made ready on this stream.
//! let tensor = unsafe { Tensor::from_versioned(&consumer, managed)? };
//! assert_eq!(tensor.shape(), [2, 2]);
//! assert_eq!(consumer.download(&tensor.view::<f32>()?)?, [1.0, 2.0, 3.0, 4.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod abi;
mod dtype;
mod exchange;
mod layout;

use bytemuck::Pod;

pub use self::dtype::DataType;
use self::layout::Layout;
use crate::base::{bail, error};
use crate::{DeviceSlice, DeviceView, DeviceViewMut, Refused, Result, Stream};

/// Device memory with a type, a shape and strides.
#[derive(Debug)]
pub struct Tensor {
    storage: DeviceSlice<u8>,
    dtype: DataType,
    layout: Layout,
    offset: usize,
    device_type: i32,
    is_padded: bool,
}

/// Returns the `stream` argument for Python's `__dlpack__`, which tells the producer to make the
/// tensor ready on `stream`.
pub fn stream_code(stream: &Stream) -> i64 {
    // DLPack took the driver's number for the legacy stream.
    stream.as_raw().expose_provenance() as i64
}

impl Tensor {
    /// Creates a row-major tensor at the start of `buffer`.
    ///
    /// # Errors
    /// Fails, and gives the buffer back, if `dtype` and `T` differ in size, or if the shape is
    /// invalid or does not fit in the buffer.
    pub fn new<T: Pod>(
        buffer: DeviceSlice<T>,
        dtype: DataType,
        shape: &[i64],
    ) -> Result<Self, Refused<DeviceSlice<T>>> {
        Self::over(buffer, dtype, Layout::new(shape, None), 0)
    }

    /// Creates a tensor whose first element is `buffer[offset]`. The strides count elements.
    ///
    /// # Errors
    /// The same as for [`new`](Self::new). Also fails unless there is one stride for each
    /// dimension.
    pub fn with_strides<T: Pod>(
        buffer: DeviceSlice<T>,
        dtype: DataType,
        shape: &[i64],
        strides: &[i64],
        offset: usize,
    ) -> Result<Self, Refused<DeviceSlice<T>>> {
        Self::over(buffer, dtype, Layout::new(shape, Some(strides)), offset)
    }

    fn over<T: Pod>(
        buffer: DeviceSlice<T>,
        dtype: DataType,
        layout: Result<Layout>,
        offset: usize,
    ) -> Result<Self, Refused<DeviceSlice<T>>> {
        let fitting = |layout: Layout| layout.check_within(offset, buffer.len()).map(|()| layout);
        match check_size::<T>(dtype, false).and(layout).and_then(fitting) {
            Ok(layout) => Ok(Self {
                storage: buffer.into_cast()?,
                dtype,
                layout,
                offset,
                device_type: abi::DEVICE_CUDA,
                is_padded: false,
            }),
            Err(error) => Err(Refused::new(error, buffer)),
        }
    }

    /// Returns the type of the elements.
    pub fn dtype(&self) -> DataType {
        self.dtype
    }

    /// Returns the size of each dimension.
    pub fn shape(&self) -> &[i64] {
        &self.layout.shape
    }

    /// Returns the stride of each dimension, in elements.
    pub fn strides(&self) -> &[i64] {
        &self.layout.strides
    }

    /// Returns the index of the tensor's first element in a [`view`](Self::view).
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Returns whether the elements are in row-major order, with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.layout.is_contiguous()
    }

    /// Returns whether the producer marked the tensor as read-only.
    pub fn is_read_only(&self) -> bool {
        self.storage.is_read_only()
    }

    /// Returns whether the producer padded each sub-byte element to whole bytes, rather than
    /// packing the elements.
    pub fn is_padded(&self) -> bool {
        self.is_padded
    }

    /// Returns the device type and device ID of an export, as Python's `__dlpack_device__` reports
    /// them.
    ///
    /// The type is [`abi::DEVICE_CUDA`], unless the tensor was imported as pinned or managed memory.
    pub fn device(&self) -> (i32, i32) {
        let ordinal = self.storage.context().device().ordinal();
        match self.device_type {
            abi::DEVICE_CUDA => (abi::DEVICE_CUDA, ordinal as i32),
            other => (other, 0),
        }
    }

    /// Returns the stream that the tensor was created or imported on.
    pub fn stream(&self) -> &Stream {
        self.storage.stream()
    }

    /// Returns a view of the memory that holds the tensor. Only the size of `T` is checked, so
    /// check [`dtype`](Self::dtype) first.
    ///
    /// # Errors
    /// Fails if `T` and an element differ in size, or if the memory cannot be cast to `T`.
    pub fn view<T: Pod>(&self) -> Result<DeviceView<'_, T>> {
        check_size::<T>(self.dtype, self.is_padded).and_then(|()| self.storage.cast())
    }

    /// Returns a writable view of the memory that holds the tensor.
    ///
    /// # Errors
    /// The same as for [`view`](Self::view). Also fails if the tensor is read-only.
    pub fn view_mut<T: Pod>(&mut self) -> Result<DeviceViewMut<'_, T>> {
        if self.is_read_only() {
            bail!(ReadOnly, "the tensor is read-only");
        }
        check_size::<T>(self.dtype, self.is_padded).and_then(|()| self.storage.cast_mut())
    }

    /// Converts the tensor into the memory that holds it, as bytes.
    pub fn into_storage(self) -> DeviceSlice<u8> {
        self.storage
    }

    /// Returns the stream that a consumer names in the `stream` argument of `__dlpack__`. For -1,
    /// which asks for no synchronization, returns the tensor's own stream.
    ///
    /// # Errors
    /// Fails for 0 and for codes below -1, which DLPack does not allow.
    ///
    /// # Safety
    /// A `code` above 2 must be a stream that meets the contract of [`Stream::borrow_raw`]. A
    /// tensor exported on that stream holds a clone of the [`Stream`] until the tensor's deleter
    /// runs.
    pub unsafe fn consumer_stream(&self, code: Option<i64>) -> Result<Stream> {
        let context = self.storage.context();
        match code {
            Some(-1) => Ok(self.stream().clone()),
            // Each thread's own stream, which is 2, is in order with the legacy one.
            None | Some(1 | 2) => context.legacy_stream(),
            // SAFETY: as the caller promises.
            Some(raw @ 3..) => unsafe {
                Stream::borrow_raw(context, std::ptr::with_exposed_provenance_mut(raw as usize))
            },
            Some(other) => {
                Err(error!(InvalidInput, "DLPack allows no stream {other}: the legacy stream is 1"))
            }
        }
    }
}

fn check_size<T>(dtype: DataType, is_padded: bool) -> Result<()> {
    if dtype.bytes(is_padded)? == size_of::<T>() {
        return Ok(());
    }
    Err(error!(InvalidInput, "{} is not as large as {dtype:?}", std::any::type_name::<T>()))
}

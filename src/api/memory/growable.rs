//! A buffer that grows without moving.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::AddressRange;
use super::sleep::Sleep;
use crate::alloc::{Buffer, byte_count};
use crate::base::bail;
use crate::{Context, Refused, Result};

/// A device buffer that can grow in place and [sleep](Self::sleep), while its addresses and captured
/// graphs stay valid.
///
/// ```no_run
/// # let ctx = cudrive::Context::new(0)?;
/// # let stream = ctx.create_stream()?;
/// let mut cache = ctx.alloc_growable::<f32>(1 << 34)?; // only addresses so far
/// cache.grow_to(1000)?;
/// let start = cache.as_ptr();
/// cache.grow_to(1 << 20)?;
/// stream.zero(&mut cache)?;
/// assert_eq!(cache.as_ptr(), start);
/// # Ok::<(), cudrive::Error>(())
/// ```
pub struct GrowableSlice<T> {
    buffer: Buffer,
    pub(super) range: AddressRange,
    len: usize,
    capacity: usize,
    pub(super) mapped_bytes: usize,
    pub(super) sleep: Sleep,
    element: PhantomData<T>,
}

buffer_type!(GrowableSlice);

impl<T> GrowableSlice<T> {
    /// Returns the context that the buffer belongs to.
    pub fn context(&self) -> &Context {
        self.range.context()
    }
}

/// # Growable buffers
impl Context {
    /// Creates an empty buffer, and reserves addresses for `capacity` elements.
    pub fn alloc_growable<T: Pod>(&self, capacity: usize) -> Result<GrowableSlice<T>> {
        let range = self.reserve_addresses(byte_count::<T>(capacity)?)?;
        let buffer = range.buffer.clone();
        Ok(GrowableSlice {
            buffer,
            range,
            len: 0,
            capacity,
            mapped_bytes: 0,
            sleep: Sleep::default(),
            element: PhantomData,
        })
    }
}

impl<T: Pod> GrowableSlice<T> {
    /// Returns the number of elements that the buffer can grow to.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Grows the buffer to `len` elements. A longer buffer stays as it is. The values of the new
    /// elements are unspecified.
    ///
    /// # Errors
    /// Fails if `len` exceeds the capacity, if the buffer is asleep, or if the memory cannot be allocated or mapped.
    pub fn grow_to(&mut self, len: usize) -> Result<()> {
        if len > self.capacity {
            bail!(InvalidInput, "cannot grow to {len} elements: the capacity is {}", self.capacity);
        }
        if len > self.len {
            self.check_awake()?;
        }
        if let Some(missing @ 1..) = (len * size_of::<T>()).checked_sub(self.mapped_bytes) {
            let memory = self.context().alloc_physical(missing)?;
            let added = memory.byte_len();
            self.range.map(self.mapped_bytes, memory).map_err(Refused::into_error)?;
            self.mapped_bytes += added;
        }
        self.len = self.len.max(len);
        Ok(())
    }

    /// Lets `peer`'s work use the buffer from now on.
    pub fn grant_access(&mut self, peer: &Context) -> Result<()> {
        self.range.grant_access(peer)
    }
}

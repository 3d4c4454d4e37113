//! Device memory that the user owns.

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use bytemuck::Pod;

use super::allocate::offer_for_reuse;
use super::{Allocation, AsView, AsViewMut, DeviceView};
use crate::driver::process;
use crate::sealed::Sealed;
use crate::{Context, Result, Stream};

/// Elements in device memory: the device's `Box<[T]>`.
///
/// Any stream of its context can use it. Dropping it frees it on the stream that made it, after
/// all its uses and without blocking; a graph that touches it keeps the memory as long as it needs.
#[doc(alias = "CudaSlice", alias = "DeviceBuffer")]
pub struct DeviceSlice<T> {
    // Declared first, so that it is freed while its stream is still there.
    memory: Memory,
    stream: Stream,
    len: usize,
    element: PhantomData<T>,
}

/// The user's share of an allocation.
struct Memory(Arc<Allocation>);

impl Memory {
    /// The allocation, if no graph shares it, or else that share.
    fn into_sole(self) -> Result<Allocation, Arc<Allocation>> {
        offer_for_reuse(&self.0);
        // SAFETY: `self` is never dropped, so its field is moved out once.
        Arc::try_unwrap(unsafe { std::ptr::read(&ManuallyDrop::new(self).0) })
    }
}

impl Drop for Memory {
    #[inline]
    fn drop(&mut self) {
        offer_for_reuse(&self.0);
    }
}

impl<T: Pod> DeviceSlice<T> {
    pub(super) fn new(allocation: Arc<Allocation>, stream: Stream, len: usize) -> Self {
        Self { memory: Memory(allocation), stream, len, element: PhantomData }
    }

    /// The stream that made it, and that will free it.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The context that it belongs to.
    pub fn context(&self) -> &Context {
        self.stream.context()
    }

    /// The same memory as elements of `U`. If its length does not allow that, it comes back with
    /// the error.
    pub fn into_cast<U: Pod>(self) -> Result<DeviceSlice<U>, (crate::Error, Self)> {
        match self.cast::<U>().map(|view| view.len()) {
            Ok(len) => Ok(DeviceSlice {
                memory: self.memory,
                stream: self.stream,
                len,
                element: PhantomData,
            }),
            Err(error) => Err((error, self)),
        }
    }

    /// Frees it as dropping does, but returns the error.
    #[doc(alias = "cuMemFreeAsync")]
    pub fn free_async(self) -> Result<()> {
        process::check_usable()?;
        self.memory.into_sole().map_or(Ok(()), |mut allocation| allocation.free())
    }

    /// Blocks until its uses have finished, then frees it.
    ///
    /// If a graph touches it, this only waits, and the memory goes with the graph.
    #[doc(alias = "cuMemFree")]
    pub fn free_sync(self) -> Result<()> {
        process::check_usable()?;
        self.memory
            .into_sole()
            .map_or_else(|shared| shared.wait_for_uses(), Allocation::wait_and_free)
    }
}

impl<T> Sealed for DeviceSlice<T> {}

impl<T: Pod> AsView<T> for DeviceSlice<T> {
    #[inline]
    fn as_view(&self) -> DeviceView<'_, T> {
        DeviceView::whole(&self.memory.0, self.len)
    }
}

impl<T: Pod> AsViewMut<T> for DeviceSlice<T> {}

impl<T: Pod> fmt::Debug for DeviceSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_view().debug("DeviceSlice", f)
    }
}

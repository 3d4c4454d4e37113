//! Device memory that the user owns.

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use bytemuck::Pod;

use super::allocate::offer_for_reuse;
use super::{AsView, AsViewMut, DeviceView, Region};
use crate::driver::process;
use crate::error::{error, not_owned};
use crate::order::{Capturable, Work};
use crate::sealed::{Sealed, Writable};
use crate::{Context, DeviceSpan, Refused, Result, Stream};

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
struct Memory(Arc<Region>);

impl Memory {
    /// The allocation, if no graph shares it, or else that share.
    fn into_sole(self) -> Result<Region, Arc<Region>> {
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
    pub(crate) fn new(allocation: Arc<Region>, stream: Stream, len: usize) -> Self {
        Self { memory: Memory(allocation), stream, len, element: PhantomData }
    }

    #[cfg(unix)]
    pub(crate) fn allocation(&self) -> &Region {
        &self.memory.0
    }

    /// The stream that made it, and that will free it.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The context that it belongs to.
    pub fn context(&self) -> &Context {
        self.stream.context()
    }

    /// Whether it was [imported](Stream::import_read_only) as memory that no work may write.
    pub fn is_read_only(&self) -> bool {
        self.memory.0.is_read_only
    }

    /// A copy of it, on its stream.
    pub fn try_clone(&self) -> Result<Self> {
        self.stream.duplicate(self)
    }

    /// Hands over the duty to free it, by `cuMemFreeAsync` or [`from_raw`](Self::from_raw). Work on its
    /// stream from now on follows all of its uses. Keep its context, and any
    /// [`MemoryPool`](crate::MemoryPool) that it is from, until that free has finished.
    ///
    /// If it is imported, or a graph or an export shares it, it comes back with the error.
    #[doc(alias = "leak", alias = "into_raw_parts")]
    pub fn into_raw(self) -> Result<DeviceSpan<T>, Refused<Self>> {
        let work = Work("give memory away", Capturable::Never("the graph may need it"));
        let ordered = check_can_be_given_away(&self.memory.0, self.context())
            .and_then(|()| self.stream.clock().turn(work, [self.as_view().access(true)]).map(drop));
        if let Err(error) = ordered {
            return Err(Refused::new(error, self));
        }
        let span = self.as_span();
        self.memory
            .into_sole()
            .map(Region::give_away)
            .ok()
            .expect("nothing shared it, and nothing can begin to");
        Ok(span)
    }

    /// The same memory as elements of `U`. If its length does not allow that, it comes back with
    /// the error.
    pub fn into_cast<U: Pod>(self) -> Result<DeviceSlice<U>, Refused<Self>> {
        match self.cast::<U>().map(|view| view.len()) {
            Ok(len) => Ok(DeviceSlice {
                memory: self.memory,
                stream: self.stream,
                len,
                element: PhantomData,
            }),
            Err(error) => Err(Refused::new(error, self)),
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
        self.memory.into_sole().map_or_else(|shared| shared.wait_for_uses(), Region::wait_and_free)
    }
}

pub(super) fn check_can_be_given_away(allocation: &Arc<Region>, context: &Context) -> Result<()> {
    process::check_usable()?;
    context.raw_context().collect_deferred();
    if !allocation.can_be_given_away() {
        Err(not_owned("memory"))
    } else if Arc::strong_count(allocation) > 1 {
        Err(error!(
            Busy,
            "a graph or an export still shares the memory: drop it, and wait for its launches"
        ))
    } else {
        Ok(())
    }
}

impl<T> Sealed<T> for DeviceSlice<T> {}
impl<T> Writable for DeviceSlice<T> {}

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

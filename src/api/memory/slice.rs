//! Device memory that the user owns.

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::alloc::{Buffer, Region};
use crate::base::AccessKind;
use crate::driver::process;
use crate::op::{Declare, OpInfo};
use crate::{Context, DeviceSpan, Refused, Result, Stream};

/// Elements in device memory: the device's `Box<[T]>`.
///
/// Any stream of its context can use it. Dropping it frees it on the stream that made it, after
/// all its uses and without blocking; a graph that touches it keeps the memory as long as it needs.
#[doc(alias = "CudaSlice", alias = "DeviceBuffer")]
pub struct DeviceSlice<T> {
    // Declared first, so that it is freed while its stream is still there.
    buffer: Buffer,
    stream: Stream,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> DeviceSlice<T> {
    pub(crate) fn new(buffer: Buffer, stream: Stream, len: usize) -> Self {
        Self { buffer, stream, len, element: PhantomData }
    }

    #[cfg(unix)]
    pub(crate) fn region(&self) -> &Region {
        self.buffer.region()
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
        self.buffer.region().is_read_only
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
    pub fn into_raw(mut self) -> Result<DeviceSpan<T>, Refused<Self>> {
        let info = OpInfo::not_capturable("give memory away", "the graph may need it");
        let ordered =
            check_can_be_given_away(&mut self.buffer, self.stream.context()).and_then(|()| {
                self.stream.0.submit(Declare::new(info, [self.buffer.access(AccessKind::Write)]))
            });
        if let Err(error) = ordered {
            return Err(Refused::new(error, self));
        }
        let span = self.as_span();
        give_away(self.buffer);
        Ok(span)
    }

    /// The same memory as elements of `U`. If its length does not allow that, it comes back with
    /// the error.
    pub fn into_cast<U: Pod>(self) -> Result<DeviceSlice<U>, Refused<Self>> {
        match self.cast::<U>().map(|view| view.len()) {
            Ok(len) => Ok(DeviceSlice::new(self.buffer, self.stream, len)),
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    /// Frees it as dropping does, but returns the error.
    #[doc(alias = "cuMemFreeAsync")]
    pub fn free_async(self) -> Result<()> {
        process::check_usable()?;
        self.buffer.into_region().map_or(Ok(()), |mut region| region.free())
    }

    /// Blocks until its uses have finished, then frees it.
    ///
    /// If a graph touches it, this only waits, and the memory goes with the graph.
    #[doc(alias = "cuMemFree")]
    pub fn free_sync(self) -> Result<()> {
        process::check_usable()?;
        let region = self.buffer.into_region();
        region.map_or_else(|shared| shared.wait_for_uses(), Region::wait_and_free)
    }
}

pub(super) fn check_can_be_given_away(buffer: &mut Buffer, context: &Context) -> Result<()> {
    process::check_usable()?;
    context.raw_context().collect_deferred();
    buffer.check_can_be_given_away()
}

/// Gives up the memory without freeing it. The buffer has passed [`check_can_be_given_away`].
pub(super) fn give_away(buffer: Buffer) {
    buffer.into_region().ok().expect("nothing shared it, and nothing can begin to").give_away();
}

buffer_type!(DeviceSlice);

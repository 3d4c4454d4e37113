//! Device memory that the user owns.

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::alloc::{Access, Buffer};
use crate::base::{AccessKind, ByteRange};
use crate::driver::process;
use crate::op::{Declare, OpInfo};
use crate::{Context, DeviceSpan, Refused, Result, Stream};

/// A buffer in device memory: the device's `Box<[T]>`.
///
/// Any stream of the buffer's context can use the buffer. Dropping the buffer frees it after all its
/// uses, without blocking the host and without making one stream wait for another. A graph that
/// uses the buffer keeps the memory for as long as the graph needs it.
#[doc(alias = "CudaSlice", alias = "DeviceBuffer")]
pub struct DeviceSlice<T> {
    // Declared first, so that the buffer is freed before its stream is dropped.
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
    pub(crate) fn region(&self) -> &crate::alloc::Region {
        self.buffer.region()
    }

    /// Returns the stream that allocated the buffer and will free it.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Returns whether the buffer was [imported](Stream::import_read_only) as memory that no work
    /// may write.
    pub fn is_read_only(&self) -> bool {
        self.buffer.region().is_read_only
    }

    /// Allocates a copy of the buffer, on the buffer's stream.
    pub fn try_clone(&self) -> Result<Self> {
        self.stream.duplicate(self)
    }

    /// Gives up ownership. The caller must free the memory with `cuMemFreeAsync`, or pass it to
    /// [`from_raw`](Self::from_raw).
    ///
    /// Work enqueued on the buffer's stream from now on follows all of the buffer's uses. Keep the
    /// context, and any [`MemoryPool`](crate::MemoryPool) that the buffer came from, until the free
    /// has finished.
    ///
    /// A large buffer that was allocated during a capture is first copied to a new address.
    ///
    /// # Errors
    /// Fails, and gives the buffer back, if the buffer is imported or a graph or an export shares
    /// it.
    #[doc(alias = "leak", alias = "into_raw_parts")]
    pub fn into_raw(mut self) -> Result<DeviceSpan<T>, Refused<Self>> {
        let info = OpInfo::not_capturable("give memory away", "the graph may need it");
        let ordered =
            check_can_be_given_away(&mut self.buffer, self.stream.context()).and_then(|()| {
                if self.buffer.is_in_arena() {
                    // The driver can free only what it has allocated.
                    self.buffer = self.try_clone()?.buffer;
                }
                // Scratch may have had a longer buffer before, and the free takes all of it.
                let range = ByteRange::new(0, self.buffer.region().bytes());
                let whole = Access { buffer: &self.buffer, range, kind: AccessKind::Write };
                self.stream.0.submit(Declare::new(info, [whole]))
            });
        if let Err(error) = ordered {
            return Err(Refused::new(error, self));
        }
        let span = self.as_span();
        give_away(self.buffer);
        Ok(span)
    }

    /// Converts the buffer into a buffer of `U` over the same memory.
    ///
    /// # Errors
    /// Fails, and gives the buffer back, where [`cast`](Self::cast) would fail.
    pub fn into_cast<U: Pod>(self) -> Result<DeviceSlice<U>, Refused<Self>> {
        match self.cast::<U>().map(|view| view.len()) {
            Ok(len) => Ok(DeviceSlice::new(self.buffer, self.stream, len)),
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    /// Frees the buffer as dropping does, but returns any error.
    #[doc(alias = "cuMemFreeAsync")]
    pub fn free_async(self) -> Result<()> {
        process::check_usable()?;
        self.buffer.into_region().map_or(Ok(()), |mut region| region.free())
    }

    /// Blocks until the buffer's uses have finished, then frees the buffer.
    ///
    /// If a graph uses the buffer, this method only waits, and the memory is freed with the graph.
    #[doc(alias = "cuMemFree")]
    pub fn free_sync(self) -> Result<()> {
        process::check_usable()?;
        self.buffer.wait_and_free()
    }
}

pub(super) fn check_can_be_given_away(buffer: &mut Buffer, context: &Context) -> Result<()> {
    process::check_usable()?;
    context.raw_context().collect_all_deferred();
    buffer.check_can_be_given_away()
}

/// Gives up the memory without freeing it. The buffer has passed [`check_can_be_given_away`].
pub(super) fn give_away(buffer: Buffer) {
    buffer.into_region().ok().expect("nothing shared it, and nothing can begin to").give_away();
}

buffer_type!(DeviceSlice);

impl<T> DeviceSlice<T> {
    /// Returns the context that the buffer belongs to.
    pub fn context(&self) -> &Context {
        self.stream.context()
    }
}

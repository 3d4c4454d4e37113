//! Memory that moves between the host and the devices as they touch it.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::AsView;
use crate::alloc::{Buffer, RawMemory, Region, byte_count, host_ptr};
use crate::base::{AccessKind, bail};
use crate::driver::call;
use crate::op::Prefetch;
use crate::queue::Need;
use crate::sys::{CU_DEVICE_CPU, CUdevice, CUmem_advise as Raw};
use crate::{Context, Device, DeviceAttribute, Result, Stream};

/// A buffer in managed memory, whose pages migrate to the processor that accesses them.
///
/// Device work uses it like any other buffer. The host accesses the elements through a guard, as
/// with a [`PinnedSlice`](crate::PinnedSlice).
///
/// ```no_run
/// # let ctx = cudrive::Context::new(0)?;
/// # let stream = ctx.create_stream()?;
/// let mut shared = ctx.alloc_managed::<u32>(1000)?;
/// shared.write()?[0] = 7;
/// stream.prefetch(&shared, cudrive::Location::Device(ctx.device()))?;
/// stream.fill(&mut shared.slice_mut(1..), 8)?;
/// assert_eq!(shared.read()?[..2], [7, 8]);
/// # Ok::<(), cudrive::Error>(())
/// ```
#[doc(alias = "UnifiedSlice")]
pub struct ManagedSlice<T> {
    buffer: Buffer,
    context: Context,
    len: usize,
    element: PhantomData<T>,
}

buffer_type!(ManagedSlice);

impl<T> ManagedSlice<T> {
    /// Returns the context that allocated the buffer. Every context's streams can use the buffer.
    pub fn context(&self) -> &Context {
        &self.context
    }
}

/// A place where managed memory can reside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Location {
    /// The host's memory.
    Host,
    /// A GPU's memory.
    Device(Device),
}

/// A hint about how managed memory will be used. Advice affects only speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "CUmem_advise")]
pub enum Advice {
    /// Whether each processor that reads the memory gets its own copy, which makes writes slow.
    ReadMostly(bool),
    /// Where the memory should stay, or `None` for no preference.
    PreferredLocation(Option<Location>),
    /// Whether the memory stays mapped for this processor, wherever the pages reside.
    AccessedBy(Location, bool),
}

impl Location {
    fn as_raw(self) -> CUdevice {
        match self {
            Self::Host => CU_DEVICE_CPU,
            Self::Device(device) => device.as_raw(),
        }
    }
}

/// # Managed memory
impl Context {
    /// Allocates `len` elements of zeroed managed memory. Dropping the buffer synchronizes the
    /// device.
    ///
    /// Calls [`cuMemAllocManaged`](crate::sys::Driver::cuMemAllocManaged).
    ///
    /// # Errors
    /// Fails on systems where the host may not access any managed memory while a kernel runs, such
    /// as Windows.
    #[doc(alias = "cuMemAllocManaged")]
    pub fn alloc_managed<T: Pod>(&self, len: usize) -> Result<ManagedSlice<T>> {
        if self.device().attribute(DeviceAttribute::CONCURRENT_MANAGED_ACCESS)? == 0 {
            bail!(
                Unsupported,
                "this device or system has no managed memory that the host can use beside a kernel: use pinned memory"
            );
        }
        let region = match byte_count::<T>(len)? {
            0 => Region::empty(),
            bytes => {
                let allocate = || RawMemory::managed(self.raw_context(), bytes);
                let block = self.0.make_room_for(bytes, Need::Host("managed"), allocate)?;
                let address = block.address;
                // SAFETY: the block has that many bytes, and nothing else knows of it yet.
                unsafe { host_ptr(address).write_bytes(0, bytes) };
                Region::owning(block, bytes, None).on_host(address, address)
            }
        };
        Ok(ManagedSlice { buffer: region.into(), context: self.clone(), len, element: PhantomData })
    }
}

impl<T: Pod> ManagedSlice<T> {
    /// Tells the driver how the elements in `range` will be used. Advice applies to whole pages.
    ///
    /// Calls [`cuMemAdvise`](crate::sys::Driver::cuMemAdvise).
    ///
    /// # Errors
    /// Fails if the range is out of bounds.
    #[doc(alias = "cuMemAdvise")]
    pub fn advise(&self, range: impl std::ops::RangeBounds<usize>, advice: Advice) -> Result<()> {
        let (raw, location) = match advice {
            Advice::ReadMostly(true) => (Raw::CU_MEM_ADVISE_SET_READ_MOSTLY, Location::Host),
            Advice::ReadMostly(false) => (Raw::CU_MEM_ADVISE_UNSET_READ_MOSTLY, Location::Host),
            Advice::PreferredLocation(Some(at)) => (Raw::CU_MEM_ADVISE_SET_PREFERRED_LOCATION, at),
            Advice::PreferredLocation(None) => {
                (Raw::CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION, Location::Host)
            }
            Advice::AccessedBy(by, true) => (Raw::CU_MEM_ADVISE_SET_ACCESSED_BY, by),
            Advice::AccessedBy(by, false) => (Raw::CU_MEM_ADVISE_UNSET_ACCESSED_BY, by),
        };
        let cu = self.context.raw_context().enter()?;
        let part = self.try_slice(range)?.access(AccessKind::Read);
        if !part.has_bytes() {
            return Ok(());
        }
        // SAFETY: the bytes are live managed memory.
        unsafe { call!(cu, cuMemAdvise(part.address(), part.bytes(), raw, location.as_raw())) }
    }
}

/// # Prefetching managed memory
impl Stream {
    /// Enqueues a migration of managed memory ahead of its use, which is faster than migrating page
    /// by page.
    ///
    /// Calls [`cuMemPrefetchAsync`](crate::sys::Driver::cuMemPrefetchAsync).
    #[doc(alias = "cuMemPrefetchAsync")]
    pub fn prefetch<T: Pod>(&self, managed: &impl AsView<T>, to: Location) -> Result<()> {
        self.0.submit(Prefetch(managed.as_view().access(AccessKind::Read), to.as_raw()))
    }
}

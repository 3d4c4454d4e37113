//! Virtual memory: reserving addresses, allocating physical memory, and mapping one to the other.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use super::{DeviceView, DeviceViewMut};
use crate::alloc::{Buffer, Region, Visibility, full_access, handle_type, location};
use crate::base::{Mutex, bail, error};
use crate::driver::{Destroy, Owned, PeerSet, RawContext, call, out, process, report, retry_once};
use crate::sys::{self, CUmemAllocationProp, CUmemGenericAllocationHandle};
use crate::{Context, Device, DeviceAttribute, DevicePtr, Refused, Result};

/// Device memory that has no address until it is [mapped](AddressRange::map).
#[doc(alias = "CUmemGenericAllocationHandle")]
pub struct PhysicalMemory {
    pub(crate) handle: Owned<Physical>,
    bytes: usize,
}

pub(crate) struct Physical(pub CUmemGenericAllocationHandle);

impl Destroy for Physical {
    unsafe fn destroy(&self, context: &RawContext) -> Result<()> {
        // SAFETY: the handle is live. A mapping keeps the memory without it.
        unsafe { call!(context.driver, cuMemRelease(self.0)) }
    }
}

/// A reserved range of device addresses, parts of which are mapped to memory.
///
/// Nothing is unmapped until the range, the graphs that use it and their enqueued work are gone.
/// [`GrowableSlice`](crate::GrowableSlice) is the easy way to use a range.
///
/// ```no_run
/// # let ctx = cudrive::Context::new(0)?;
/// # let stream = ctx.create_stream()?;
/// let page = ctx.mapping_granularity()?;
/// let mut range = ctx.reserve_addresses(100 * page)?;
/// range.map(99 * page, ctx.alloc_physical(page)?)?;
/// stream.fill(&mut range.view_mut::<u8>(99 * page..100 * page)?, 1)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct AddressRange {
    pub(super) buffer: Buffer,
    reservation: Arc<Owned<Reservation>>,
    grants: Arc<PeerSet>,
    /// The devices that can access the range, starting with the range's own.
    devices: Vec<Device>,
    context: Context,
}

struct Reservation {
    start: u64,
    bytes: usize,
    /// Each mapping's length, by its offset.
    mappings: Mutex<BTreeMap<usize, usize>>,
}

impl Destroy for Reservation {
    unsafe fn destroy(&self, context: &RawContext) -> Result<()> {
        // SAFETY: these are its mappings and its addresses, and its owner has outlasted their uses.
        unsafe {
            let unmap = |(&offset, &bytes)| {
                call!(context.driver, cuMemUnmap(self.start + offset as u64, bytes))
            };
            self.mappings.lock().iter().map(unmap).fold(Ok(()), Result::and)?;
            call!(context.driver, cuMemAddressFree(self.start, self.bytes))
        }
    }
}

/// # Virtual memory
impl Context {
    /// Returns the granularity of mappings in bytes, usually 2 MiB. Every mapping's size and offset
    /// is a multiple of the granularity.
    ///
    /// Calls [`cuMemGetAllocationGranularity`](crate::sys::Driver::cuMemGetAllocationGranularity).
    ///
    /// # Errors
    /// Fails if the device has no virtual memory management.
    #[doc(alias = "cuMemGetAllocationGranularity")]
    pub fn mapping_granularity(&self) -> Result<usize> {
        let (cu, properties) = (self.raw_context().enter()?, self.physical_properties(false)?);
        let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: both pointers are to live values.
        out(|bytes| unsafe { call!(cu, cuMemGetAllocationGranularity(bytes, &properties, least)) })
    }

    /// Reserves at least `bytes` of addresses, without allocating memory.
    ///
    /// Calls [`cuMemAddressReserve`](crate::sys::Driver::cuMemAddressReserve).
    #[doc(alias = "cuMemAddressReserve")]
    pub fn reserve_addresses(&self, bytes: usize) -> Result<AddressRange> {
        let (cu, bytes) = (self.raw_context().enter()?, self.whole_pages(bytes)?);
        // SAFETY: the pointer is to a live integer.
        let start = out(|start| unsafe { call!(cu, cuMemAddressReserve(start, bytes, 0, 0, 0)) });
        let start = start.map_err(|error| {
            error.prefix(format_args!("cannot reserve {bytes} bytes of addresses"))
        })?;
        let reservation = Reservation { start, bytes, mappings: Mutex::default() };
        // SAFETY: the addresses were just reserved.
        let reservation = Arc::new(unsafe { Owned::new(self.raw_context(), reservation) });
        // SAFETY: the reservation keeps the addresses, and views are given only of what is mapped.
        let region = unsafe {
            Region::foreign(self.raw_context(), start, bytes, None, Some(reservation.clone()))
        };
        let grants = Arc::<PeerSet>::default();
        let buffer = region.visible_to(Visibility::Granted(grants.clone())).into();
        let devices = vec![self.device()];
        Ok(AddressRange { buffer, reservation, grants, devices, context: self.clone() })
    }

    /// Allocates at least `bytes` of physical memory, whose contents are unspecified.
    ///
    /// Calls [`cuMemCreate`](crate::sys::Driver::cuMemCreate).
    #[doc(alias = "cuMemCreate")]
    pub fn alloc_physical(&self, bytes: usize) -> Result<PhysicalMemory> {
        self.create_physical(bytes, false)
    }

    pub(crate) fn create_physical(&self, bytes: usize, shareable: bool) -> Result<PhysicalMemory> {
        let (bytes, properties) = (self.whole_pages(bytes)?, self.physical_properties(shareable)?);
        self.0.make_room_for(bytes, "device", || {
            let cu = self.raw_context().enter()?;
            // SAFETY: both pointers are to live values, and the handle that the call stores is new.
            unsafe {
                let handle = out(|handle| call!(cu, cuMemCreate(handle, bytes, &properties, 0)))?;
                Ok(PhysicalMemory::from_raw(self, handle, bytes))
            }
        })
    }

    fn whole_pages(&self, bytes: usize) -> Result<usize> {
        let rounded = bytes.max(1).checked_next_multiple_of(self.mapping_granularity()?);
        rounded
            .filter(|&bytes| isize::try_from(bytes).is_ok())
            .ok_or_else(|| error!(InvalidInput, "{bytes} bytes are more than can exist"))
    }

    fn physical_properties(&self, shareable: bool) -> Result<CUmemAllocationProp> {
        if self.device().attribute(DeviceAttribute::VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)? == 0 {
            bail!(Unsupported, "the device has no virtual memory management");
        }
        Ok(CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: handle_type(shareable),
            location: location(self.device()),
            ..Default::default()
        })
    }
}

impl PhysicalMemory {
    /// Returns the size in bytes, which is a multiple of the
    /// [granularity](Context::mapping_granularity).
    pub fn byte_len(&self) -> usize {
        self.bytes
    }

    /// Returns the driver's handle, which is valid while `self` lives.
    pub fn as_raw(&self) -> CUmemGenericAllocationHandle {
        self.handle.0
    }

    /// Takes ownership of a handle.
    ///
    /// # Safety
    /// `raw` must be a live handle to `bytes` of memory, and nothing else may release it. The
    /// caller must order any uses through other mappings of the memory.
    pub unsafe fn from_raw(
        context: &Context,
        raw: CUmemGenericAllocationHandle,
        bytes: usize,
    ) -> Self {
        // SAFETY: as the caller promises.
        Self { handle: unsafe { Owned::new(context.raw_context(), Physical(raw)) }, bytes }
    }

    /// Gives up ownership, so the caller must release the handle.
    pub fn into_raw(self) -> CUmemGenericAllocationHandle {
        self.handle.disown();
        self.as_raw()
    }
}

impl AddressRange {
    /// Returns the context that the range belongs to.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Returns the size of the range in bytes, including unmapped parts.
    pub fn byte_len(&self) -> usize {
        self.reservation.bytes
    }

    /// Returns the first address of the range.
    pub fn as_ptr(&self) -> DevicePtr<u8> {
        DevicePtr::from_raw(self.reservation.start)
    }

    /// Maps all of `memory` at byte `offset`, for reading and writing. The memory is consumed, so
    /// that no two addresses refer to the same bytes.
    ///
    /// Calls [`cuMemMap`](crate::sys::Driver::cuMemMap) and
    /// [`cuMemSetAccess`](crate::sys::Driver::cuMemSetAccess).
    ///
    /// # Errors
    /// Fails if `offset` is not a multiple of the granularity, or if the mapping would leave the
    /// range or overlap another mapping. Every failure gives the memory back.
    #[doc(alias = "cuMemMap")]
    pub fn map(
        &mut self,
        offset: usize,
        memory: PhysicalMemory,
    ) -> Result<(), Refused<PhysicalMemory>> {
        let bytes = memory.bytes;
        self.try_map(offset, &memory)
            .map_err(|error| {
                error.prefix(format_args!("cannot map {bytes} bytes at offset {offset}"))
            })
            .map_err(|error| Refused::new(error, memory))
    }

    fn try_map(&mut self, offset: usize, memory: &PhysicalMemory) -> Result<()> {
        let (cu, page) = (self.context.raw_context().enter()?, self.context.mapping_granularity()?);
        let bytes = memory.bytes;
        let end = offset.saturating_add(bytes);
        let mut mappings = self.reservation.mappings.lock();
        if !offset.is_multiple_of(page) || end > self.byte_len() {
            bail!(
                InvalidInput,
                "the offset must be a multiple of {page}, and the mapping must lie within {} bytes",
                self.byte_len()
            );
        }
        if mappings.range(..end).next_back().is_some_and(|(start, len)| start + len > offset) {
            bail!(InvalidInput, "some of those addresses are mapped already");
        }
        let address = self.reservation.start + offset as u64;
        let access = Vec::from_iter(self.devices.iter().copied().map(full_access));
        // SAFETY: the addresses are reserved and free, the handle is live, and nothing uses the mapping yet.
        unsafe {
            call!(cu, cuMemMap(address, bytes, 0, memory.as_raw(), 0))?;
            call!(cu, cuMemSetAccess(address, bytes, access.as_ptr(), access.len()))
                .inspect_err(|_| report(retry_once(|| call!(cu, cuMemUnmap(address, bytes)))))?;
        }
        mappings.insert(offset, bytes);
        Ok(())
    }

    /// Lets `peer`'s work use the range's current and future mappings.
    ///
    /// Calls [`cuMemSetAccess`](crate::sys::Driver::cuMemSetAccess).
    #[doc(alias = "cuMemSetAccess")]
    pub fn grant_access(&mut self, peer: &Context) -> Result<()> {
        if !self.devices.contains(&peer.device()) {
            let (cu, access) = (self.context.raw_context().enter()?, full_access(peer.device()));
            for (&offset, &bytes) in &*self.reservation.mappings.lock() {
                let address = self.reservation.start + offset as u64;
                // SAFETY: this is a mapping, and there is one description.
                unsafe { call!(cu, cuMemSetAccess(address, bytes, &access, 1)) }?;
            }
            self.devices.push(peer.device());
        }
        self.grants.add(peer.raw_context());
        Ok(())
    }

    /// Returns a view of `bytes` as elements of `T`.
    ///
    /// # Errors
    /// Fails if any of the bytes is out of bounds or unmapped, or if the bytes cannot be
    /// [cast](DeviceView::cast) to `T`.
    pub fn view<T: Pod>(&self, bytes: Range<usize>) -> Result<DeviceView<'_, T>> {
        process::check_usable()?;
        let view =
            DeviceView::<u8>::whole(&self.buffer, self.byte_len()).try_slice(bytes.clone())?;
        let (mappings, mut covered) = (self.reservation.mappings.lock(), bytes.start);
        while covered < bytes.end {
            let last = mappings.range(..=covered).next_back();
            let end = last.map(|(start, len)| start + len).filter(|&end| end > covered);
            covered = end
                .ok_or_else(|| error!(InvalidInput, "byte {covered} of the range is not mapped"))?;
        }
        view.cast()
    }

    /// Returns a mutable view of `bytes` as elements of `T`. See [`view`](Self::view).
    pub fn view_mut<T: Pod>(&mut self, bytes: Range<usize>) -> Result<DeviceViewMut<'_, T>> {
        self.view(bytes).map(|view| view.shared_mut())
    }
}

debug_fields!(PhysicalMemory, |it| { raw: it.as_raw(), bytes: it.bytes });

debug_fields!(AddressRange, |it| { ptr: it.as_ptr(), bytes: it.byte_len() });

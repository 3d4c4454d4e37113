//! Virtual memory: reserving addresses, allocating physical memory, and mapping one to the other.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use super::{DeviceView, DeviceViewMut};
use crate::alloc::{Addresses, Buffer, Mapped, Physical, Region, Visibility, page_bytes};
use crate::base::{Mutex, Rank, bail, error};
use crate::driver::{Account, Charge, Owned, PeerSet, process};
use crate::queue::Need;
use crate::sys::CUmemGenericAllocationHandle;
use crate::{Context, Device, DevicePtr, Refused, Result};

/// Device memory that has no address until it is [mapped](AddressRange::map).
#[doc(alias = "CUmemGenericAllocationHandle")]
pub struct PhysicalMemory {
    pub(crate) handle: Owned<Physical>,
    bytes: usize,
    /// None if other code or another process made the memory.
    charge: Option<Charge>,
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
    addresses: Arc<Owned<Addresses>>,
    mappings: Arc<Mappings>,
    grants: Arc<PeerSet>,
    /// The devices that can access the range, starting with the range's own.
    devices: Vec<Device>,
    context: Context,
}

/// By offset.
type Mappings = Mutex<BTreeMap<usize, (Owned<Mapped>, Option<Charge>)>>;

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
        page_bytes(self.raw_context())
    }

    /// Reserves at least `bytes` of addresses, without allocating memory.
    ///
    /// Calls [`cuMemAddressReserve`](crate::sys::Driver::cuMemAddressReserve).
    #[doc(alias = "cuMemAddressReserve")]
    pub fn reserve_addresses(&self, bytes: usize) -> Result<AddressRange> {
        let addresses = Arc::new(Addresses::reserve(self.raw_context(), self.whole_pages(bytes)?)?);
        let mappings = Arc::new(Mappings::new(Rank::Page, BTreeMap::new()));
        let owner = Arc::new((mappings.clone(), addresses.clone()));
        // SAFETY: the owner keeps the addresses and their mappings, and work is let use only what is mapped.
        let mut region = unsafe {
            Region::foreign(self.raw_context(), addresses.start, addresses.bytes, None, Some(owner))
        };
        region.presence = Some(Box::new(Region::token().into()));
        let grants = Arc::<PeerSet>::default();
        let buffer = region.visible_to(Visibility::Granted(grants.clone())).into();
        let devices = vec![self.device()];
        Ok(AddressRange { buffer, addresses, mappings, grants, devices, context: self.clone() })
    }

    /// Allocates at least `bytes` of physical memory, whose contents are unspecified.
    ///
    /// Calls [`cuMemCreate`](crate::sys::Driver::cuMemCreate).
    #[doc(alias = "cuMemCreate")]
    pub fn alloc_physical(&self, bytes: usize) -> Result<PhysicalMemory> {
        self.create_physical(bytes, false)
    }

    pub(crate) fn create_physical(&self, bytes: usize, shareable: bool) -> Result<PhysicalMemory> {
        let (context, bytes) = (self.raw_context(), self.whole_pages(bytes)?);
        let handle = self.0.make_room_for(bytes, Need::Device(None), || {
            Physical::create(context, bytes, shareable)
        })?;
        Ok(PhysicalMemory {
            handle,
            bytes,
            charge: Some(Charge::new(context, Account::Other, bytes)),
        })
    }

    fn whole_pages(&self, bytes: usize) -> Result<usize> {
        let rounded = bytes.max(1).checked_next_multiple_of(self.mapping_granularity()?);
        rounded
            .filter(|&bytes| isize::try_from(bytes).is_ok())
            .ok_or_else(|| error!(InvalidInput, "{bytes} bytes are more than can exist"))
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
        Self {
            // SAFETY: as the caller promises.
            handle: unsafe { Owned::new(context.raw_context(), Physical(raw)) },
            bytes,
            charge: None,
        }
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
        self.addresses.bytes
    }

    /// Returns the first address of the range.
    pub fn as_ptr(&self) -> DevicePtr<u8> {
        DevicePtr::from_raw(self.addresses.start)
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
        mut memory: PhysicalMemory,
    ) -> Result<(), Refused<PhysicalMemory>> {
        let bytes = memory.bytes;
        self.try_map(offset, &mut memory)
            .map_err(|error| {
                error.prefix(format_args!("cannot map {bytes} bytes at offset {offset}"))
            })
            .map_err(|error| Refused::new(error, memory))
    }

    pub(super) fn try_map(&self, offset: usize, memory: &mut PhysicalMemory) -> Result<()> {
        let page = self.context.mapping_granularity()?;
        let bytes = memory.bytes;
        let end = offset.saturating_add(bytes);
        let mut mappings = self.mappings.lock();
        if !offset.is_multiple_of(page) || end > self.byte_len() {
            bail!(
                InvalidInput,
                "the offset must be a multiple of {page}, and the mapping must lie within {} bytes",
                self.byte_len()
            );
        }
        if mappings
            .range(..end)
            .next_back()
            .is_some_and(|(start, (mapped, _))| start + mapped.bytes > offset)
        {
            bail!(InvalidInput, "some of those addresses are mapped already");
        }
        // SAFETY: the addresses are reserved and free, and the memory has that size.
        let mapped =
            unsafe { Mapped::new(&self.addresses, offset, &memory.handle, bytes, &self.devices) }?;
        mappings.insert(offset, (mapped, memory.charge.take()));
        Ok(())
    }

    /// Unmaps everything. The range is unmapped as far as it can be even after an error.
    ///
    /// # Safety
    /// No work uses the range, and none will until it is mapped again.
    pub(super) unsafe fn unmap_all(&self) -> Result<()> {
        let mappings = std::mem::take(&mut *self.mappings.lock());
        mappings
            .into_values()
            .map(|(mapped, _charge)| mapped.destroy_now())
            .fold(Ok(()), Result::and)
    }

    /// Lets `peer`'s work use the range's current and future mappings.
    ///
    /// Calls [`cuMemSetAccess`](crate::sys::Driver::cuMemSetAccess).
    #[doc(alias = "cuMemSetAccess")]
    pub fn grant_access(&mut self, peer: &Context) -> Result<()> {
        if !self.devices.contains(&peer.device()) {
            let cu = self.context.raw_context().enter()?;
            self.mappings
                .lock()
                .values()
                .try_for_each(|(mapped, _)| mapped.open_to(&cu, peer.device()))?;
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
        let view = DeviceView::<u8>::whole(&self.buffer, &self.context, self.byte_len())
            .try_slice(bytes.clone())?;
        let (mappings, mut covered) = (self.mappings.lock(), bytes.start);
        while covered < bytes.end {
            let last = mappings.range(..=covered).next_back();
            let end =
                last.map(|(start, (mapped, _))| start + mapped.bytes).filter(|&end| end > covered);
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

//! The driver's virtual memory: reserved addresses, physical memory, and mappings of one to the other.

use std::sync::Arc;

use super::{full_access, handle_type, location};
use crate::base::{Result, bail};
use crate::driver::{
    Destroy, Device, DeviceAttribute, Owned, RawContext, call, out, report, retry_once,
};
use crate::sys::{self, CUmemAllocationProp, CUmemGenericAllocationHandle, Driver};

pub(crate) struct Physical(pub CUmemGenericAllocationHandle);

impl Destroy for Physical {
    unsafe fn destroy(&self, context: &RawContext) -> Result<()> {
        // SAFETY: the handle is live. A mapping keeps the memory without it.
        unsafe { call!(context.driver, cuMemRelease(self.0)) }
    }
}

/// Reserved addresses. Whoever drops this has unmapped them all.
pub(crate) struct Addresses {
    pub start: u64,
    pub bytes: usize,
}

impl Destroy for Addresses {
    unsafe fn destroy(&self, context: &RawContext) -> Result<()> {
        // SAFETY: these are its addresses, and its owner has outlasted their mappings.
        unsafe { call!(context.driver, cuMemAddressFree(self.start, self.bytes)) }
    }
}

fn properties(device: Device, shareable: bool) -> Result<CUmemAllocationProp> {
    if device.attribute(DeviceAttribute::VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)? == 0 {
        bail!(Unsupported, "the device has no virtual memory management");
    }
    Ok(CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: handle_type(shareable),
        location: location(device),
        ..Default::default()
    })
}

pub(crate) fn page_bytes(context: &RawContext) -> Result<usize> {
    let (cu, properties) = (context.enter()?, properties(context.device, false)?);
    let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    // SAFETY: both pointers are to live values.
    out(|bytes| unsafe { call!(cu, cuMemGetAllocationGranularity(bytes, &properties, least)) })
}

impl Physical {
    /// `bytes` is a whole number of pages.
    pub fn create(context: &Arc<RawContext>, bytes: usize, shareable: bool) -> Result<Owned<Self>> {
        let (cu, properties) = (context.enter()?, properties(context.device, shareable)?);
        // SAFETY: both pointers are to live values, and the handle that the call stores is new.
        unsafe {
            let handle = out(|handle| call!(cu, cuMemCreate(handle, bytes, &properties, 0)))?;
            Ok(Owned::new(context, Self(handle)))
        }
    }

    /// Maps all of it, for `devices` to read and write. After an error, nothing is mapped.
    ///
    /// # Safety
    /// It has `bytes`, and that many addresses from `address` on are reserved and not mapped.
    pub unsafe fn map(
        &self,
        cu: &Driver,
        address: u64,
        bytes: usize,
        devices: &[Device],
    ) -> Result<()> {
        let access = Vec::from_iter(devices.iter().copied().map(full_access));
        // SAFETY: as the caller promises. Nothing uses the mapping yet.
        unsafe {
            call!(cu, cuMemMap(address, bytes, 0, self.0, 0))?;
            call!(cu, cuMemSetAccess(address, bytes, access.as_ptr(), access.len()))
                .inspect_err(|_| report(retry_once(|| call!(cu, cuMemUnmap(address, bytes)))))
        }
    }
}

impl Addresses {
    /// `bytes` is a whole number of pages.
    pub fn reserve(context: &Arc<RawContext>, bytes: usize) -> Result<Owned<Self>> {
        let cu = context.enter()?;
        // SAFETY: the pointer is to a live integer.
        let start = out(|start| unsafe { call!(cu, cuMemAddressReserve(start, bytes, 0, 0, 0)) });
        let start = start.map_err(|error| {
            error.prefix(format_args!("cannot reserve {bytes} bytes of addresses"))
        })?;
        // SAFETY: the addresses were just reserved.
        Ok(unsafe { Owned::new(context, Self { start, bytes }) })
    }
}

/// A mapping, which keeps its addresses reserved. Whoever drops it knows that the device is done with it.
pub(crate) struct Mapped {
    pub address: u64,
    pub bytes: usize,
    _addresses: Arc<Owned<Addresses>>,
}

impl Destroy for Mapped {
    unsafe fn destroy(&self, context: &RawContext) -> Result<()> {
        // SAFETY: this is a mapping, and its owner has outlasted its uses.
        retry_once(|| unsafe { call!(context.driver, cuMemUnmap(self.address, self.bytes)) })
    }
}

impl Mapped {
    /// # Safety
    /// `physical` has `bytes`. That many of `addresses` from `offset` on exist, and are not mapped.
    pub unsafe fn new(
        addresses: &Arc<Owned<Addresses>>,
        offset: usize,
        physical: &Physical,
        bytes: usize,
        devices: &[Device],
    ) -> Result<Owned<Self>> {
        let (context, address) = (addresses.context(), addresses.start + offset as u64);
        // SAFETY: as the caller promises.
        unsafe {
            physical.map(&*context.enter()?, address, bytes, devices)?;
            Ok(Owned::new(context, Self { address, bytes, _addresses: addresses.clone() }))
        }
    }

    pub fn open_to(&self, cu: &Driver, device: Device) -> Result<()> {
        // SAFETY: this is a mapping, and there is one description.
        unsafe { call!(cu, cuMemSetAccess(self.address, self.bytes, &full_access(device), 1)) }
    }
}

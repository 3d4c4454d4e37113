//! The GPUs of this machine.

mod attribute;
mod uuid;

use std::ffi::{CString, c_int};

pub use self::attribute::DeviceAttribute;
pub use self::uuid::Uuid;
use crate::base::{ErrorKind, Result, Version, bail, error};
use crate::driver::{self, call, out, text_of};
use crate::sys::{CUdevice, CUdevice_attribute};

/// Returns whether there is a driver and at least one GPU.
///
/// This function never panics. If it returns false, the error from [`Device::new`] gives the
/// reason.
pub fn is_available() -> bool {
    Device::count().is_ok_and(|count| count > 0)
}

/// A GPU. Querying a device needs no [`Context`](crate::Context).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "CUdevice")]
pub struct Device {
    ordinal: usize,
    raw: CUdevice,
}

impl Device {
    /// Returns the number of GPUs, which is zero if a driver is installed but finds none.
    ///
    /// Calls [`cuDeviceGetCount`](crate::sys::Driver::cuDeviceGetCount).
    ///
    /// # Errors
    /// [`ErrorKind::NoDriver`] if no driver can be loaded.
    #[doc(alias = "cuDeviceGetCount")]
    pub fn count() -> Result<usize> {
        let driver = match driver::get() {
            Err(error) if error.kind() == ErrorKind::NoDevice => return Ok(0),
            driver => driver?,
        };
        // SAFETY: the pointer is to a live integer.
        let count: c_int = out(|count| unsafe { call!(driver, cuDeviceGetCount(count)) })?;
        Ok(count as usize)
    }

    /// Returns the GPU with this ordinal, counted from zero.
    ///
    /// Calls [`cuDeviceGet`](crate::sys::Driver::cuDeviceGet).
    ///
    /// # Errors
    /// [`ErrorKind::NoDriver`] if no driver can be loaded, and [`ErrorKind::NoDevice`] if there is
    /// no such GPU.
    #[doc(alias = "cuDeviceGet")]
    pub fn new(ordinal: usize) -> Result<Self> {
        let count = Self::count()?;
        if ordinal >= count {
            bail!(NoDevice, "there is no GPU {ordinal}: the driver sees {count}");
        }
        let driver = driver::get()?;
        // SAFETY: the pointer is to a live integer.
        let raw = out(|raw| unsafe { call!(driver, cuDeviceGet(raw, ordinal as c_int)) })?;
        Ok(Self { ordinal, raw })
    }

    /// Returns the GPU that has this UUID, such as the `deviceUUID` of a Vulkan device.
    ///
    /// # Errors
    /// [`ErrorKind::NoDevice`] if the driver sees no such GPU.
    pub fn from_uuid(uuid: Uuid) -> Result<Self> {
        let all = Self::all()?;
        let uuids = all.iter().map(|device| device.uuid()).collect::<Result<Vec<_>>>()?;
        let found = uuids.iter().position(|&other| other == uuid).map(|index| all[index]);
        found.ok_or_else(|| {
            error!(NoDevice, "no GPU has the UUID {uuid}: the driver sees {uuids:?}")
        })
    }

    /// Returns the GPU at a PCI address such as `0000:1B:00.0`, as [`pci_bus_id`](Self::pci_bus_id),
    /// `nvidia-smi` and NVML give it.
    ///
    /// Calls [`cuDeviceGetByPCIBusId`](crate::sys::Driver::cuDeviceGetByPCIBusId).
    ///
    /// # Errors
    /// [`ErrorKind::NoDevice`] if the driver sees no GPU there, and [`ErrorKind::InvalidInput`] if
    /// the text is not such an address.
    #[doc(alias = "cuDeviceGetByPCIBusId")]
    pub fn from_pci_bus_id(id: &str) -> Result<Self> {
        let text = CString::new(id.trim()).map_err(|_| error!(InvalidInput, "{id:?} has a NUL"))?;
        let driver = driver::get()?;
        // SAFETY: the text ends in a NUL, and the pointer is to a live integer.
        out(|raw| unsafe { call!(driver, cuDeviceGetByPCIBusId(raw, text.as_ptr())) })
            .map_err(|error| {
                error.prefix(format_args!("cannot find a GPU at the PCI address {id:?}"))
            })
            .and_then(Self::from_raw)
    }

    /// Returns every GPU, ordered by ordinal.
    pub fn all() -> Result<Vec<Self>> {
        (0..Self::count()?).map(Self::new).collect()
    }

    /// Returns the device's index among the GPUs that this process sees.
    pub fn ordinal(self) -> usize {
        self.ordinal
    }

    /// Returns the product name, such as `NVIDIA H100 80GB HBM3`.
    ///
    /// Calls [`cuDeviceGetName`](crate::sys::Driver::cuDeviceGetName).
    #[doc(alias = "cuDeviceGetName")]
    pub fn name(self) -> Result<String> {
        let (driver, mut text) = (driver::get()?, [0u8; 256]);
        // SAFETY: the buffer is as long as stated.
        unsafe { call!(driver, cuDeviceGetName(text.as_mut_ptr().cast(), 256, self.raw)) }?;
        Ok(text_of(&text))
    }

    /// Returns the device's UUID, which is the same in every process. A MIG instance has its own
    /// UUID.
    ///
    /// Calls [`cuDeviceGetUuid`](crate::sys::Driver::cuDeviceGetUuid_v2).
    #[doc(alias = "cuDeviceGetUuid")]
    pub fn uuid(self) -> Result<Uuid> {
        let driver = driver::get()?;
        // SAFETY: the pointer is to a live struct.
        let uuid = out(|uuid| unsafe { call!(driver, cuDeviceGetUuid_v2(uuid, self.raw)) })?;
        Ok(Uuid::from_bytes(bytemuck::cast(uuid.bytes)))
    }

    /// Returns the device's PCI address, as `domain:bus:device.function`.
    ///
    /// Calls [`cuDeviceGetPCIBusId`](crate::sys::Driver::cuDeviceGetPCIBusId).
    #[doc(alias = "cuDeviceGetPCIBusId")]
    pub fn pci_bus_id(self) -> Result<String> {
        let (driver, mut text) = (driver::get()?, [0u8; 32]);
        // SAFETY: the buffer is as long as stated.
        unsafe { call!(driver, cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 32, self.raw)) }?;
        Ok(text_of(&text))
    }

    /// Returns the device's compute capability, such as 9.0 for `sm_90`.
    pub fn compute_capability(self) -> Result<Version> {
        let major = self.attribute(DeviceAttribute::COMPUTE_CAPABILITY_MAJOR)?;
        let minor = self.attribute(DeviceAttribute::COMPUTE_CAPABILITY_MINOR)?;
        Ok(Version::new(major.unsigned_abs(), minor.unsigned_abs()))
    }

    /// Returns the device's total memory in bytes. For the free memory, see
    /// [`Context::memory_info`](crate::Context::memory_info).
    ///
    /// Calls [`cuDeviceTotalMem`](crate::sys::Driver::cuDeviceTotalMem_v2).
    #[doc(alias = "cuDeviceTotalMem")]
    pub fn total_memory(self) -> Result<usize> {
        let driver = driver::get()?;
        // SAFETY: the pointer is to a live integer.
        out(|bytes| unsafe { call!(driver, cuDeviceTotalMem_v2(bytes, self.raw)) })
    }

    /// Returns the value of a limit or feature. A feature is 1 if present and 0 if not.
    ///
    /// Calls [`cuDeviceGetAttribute`](crate::sys::Driver::cuDeviceGetAttribute).
    #[doc(alias = "cuDeviceGetAttribute")]
    pub fn attribute(self, attribute: DeviceAttribute) -> Result<i32> {
        let (driver, raw) = (driver::get()?, CUdevice_attribute(attribute.as_raw()));
        // SAFETY: the pointer is to a live integer, and the driver rejects an unknown attribute.
        out(|value| unsafe { call!(driver, cuDeviceGetAttribute(value, raw, self.raw)) })
            .map_err(|error| error.prefix(format_args!("cannot read {attribute:?}")))
    }

    /// Returns whether kernels on this device can access `peer`'s memory after
    /// [`Context::enable_peer_access`](crate::Context::enable_peer_access).
    ///
    /// A device is not its own peer. Calls
    /// [`cuDeviceCanAccessPeer`](crate::sys::Driver::cuDeviceCanAccessPeer).
    #[doc(alias = "cuDeviceCanAccessPeer")]
    pub fn can_access_peer(self, peer: Self) -> Result<bool> {
        let driver = driver::get()?;
        // SAFETY: the pointer is to a live integer.
        let ask =
            |can: &mut _| unsafe { call!(driver, cuDeviceCanAccessPeer(can, self.raw, peer.raw)) };
        Ok(self != peer && out(ask)? != 0)
    }

    /// Returns the GPU that has this driver handle.
    ///
    /// # Errors
    /// [`ErrorKind::NoDevice`] if no GPU has the handle.
    pub fn from_raw(raw: CUdevice) -> Result<Self> {
        let found = Self::all()?.into_iter().find(|device| device.raw == raw);
        found.ok_or_else(|| error!(NoDevice, "no GPU has the handle {raw}"))
    }

    /// Returns the driver's handle.
    pub fn as_raw(self) -> CUdevice {
        self.raw
    }
}

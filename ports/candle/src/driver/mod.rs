//! Contexts, streams, buffers and launches.

mod context;
mod launch;
mod memory;
pub(crate) mod pointer;
mod step;
mod stream;

pub use self::context::{CudaContext, CudaFunction, CudaModule};
pub use self::launch::{LaunchArgs, LaunchConfig, PushKernelArg};
pub use self::memory::{
    CudaSlice, CudaView, CudaViewMut, DeviceRepr, DeviceSlice, HostSlice, ValidAsZeroBits,
};
pub use self::pointer::{DevicePtr, DevicePtrMut, SyncOnDrop};
pub use self::stream::CudaStream;

/// Another path to this module's items.
pub mod safe {
    pub use super::*;
}

/// The driver's own types.
pub mod sys {
    pub use cudrive::sys::{
        CUdevice, CUdevice_attribute, CUdeviceptr, CUstream, CUstreamCaptureStatus,
    };
}

/// Calls that take raw handles.
pub mod result {
    pub use super::DriverError;

    /// Queries of a device.
    pub mod device {
        use cudrive::{Device, DeviceAttribute};

        use crate::driver::{DriverError, sys};

        /// Returns an attribute of a device.
        ///
        /// # Safety
        /// Nothing is required. It is `unsafe` as in cudarc.
        pub unsafe fn get_attribute(
            device: sys::CUdevice,
            attribute: sys::CUdevice_attribute,
        ) -> Result<i32, DriverError> {
            Ok(Device::from_raw(device)?.attribute(DeviceAttribute::from_raw(attribute.0))?)
        }
    }
}

/// An error from cudrive. Two are equal if they have the same kind and code.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct DriverError(#[from] pub cudrive::Error);

impl PartialEq for DriverError {
    fn eq(&self, other: &Self) -> bool {
        (self.0.kind(), self.0.code()) == (other.0.kind(), other.0.code())
    }
}

type Result<T, E = DriverError> = std::result::Result<T, E>;

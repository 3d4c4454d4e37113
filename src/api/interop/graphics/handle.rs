//! The operating system's handle to another API's memory or semaphore.

#[cfg(unix)]
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
#[cfg(windows)]
use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::sync::Arc;

use crate::base::{Retained, bail};
use crate::driver::Current;
use crate::{Context, Error, ErrorKind, Result, Uuid};

/// Memory or a semaphore that another API has exported, and the GPU that it belongs to.
///
/// The descriptor or handle is closed exactly once, whether or not an import succeeds.
#[derive(Debug)]
pub struct ExternalHandle {
    #[cfg(unix)]
    fd: OwnedFd,
    #[cfg(windows)]
    handle: OwnedHandle,
    device: Uuid,
}

/// The member of the driver's descriptions that takes the handle.
#[cfg(unix)]
type RawHandle = std::ffi::c_int;
#[cfg(windows)]
type RawHandle = *mut std::ffi::c_void;

impl ExternalHandle {
    /// Takes a descriptor of the type that Vulkan calls `OPAQUE_FD`. `device` is the exporting
    /// device's `deviceUUID`.
    #[cfg(unix)]
    pub fn opaque_fd(fd: OwnedFd, device: Uuid) -> Self {
        Self { fd, device }
    }

    /// Takes a handle of the type that Vulkan calls `OPAQUE_WIN32`. `device` is the exporting
    /// device's `deviceUUID`.
    #[cfg(windows)]
    pub fn opaque_win32(handle: OwnedHandle, device: Uuid) -> Self {
        Self { handle, device }
    }

    /// Gives the handle to `import`, which calls the driver. `what` names the object in errors.
    pub(super) fn import<R>(
        self,
        context: &Context,
        what: &str,
        import: impl FnOnce(&Current, RawHandle) -> Result<R>,
    ) -> Result<R> {
        let (own, theirs) = (context.device().uuid()?, self.device);
        if own != theirs {
            bail!(
                WrongContext,
                "the handle is to {what} of another GPU, {theirs}, and the context is on GPU {own}: \
                 use Device::from_uuid to choose the context's GPU"
            );
        }
        let cu = context.raw_context().enter()?;
        context.raw_context().collect_all_deferred();
        // The driver owns a descriptor once it has imported it, and never owns a Windows handle.
        #[cfg(unix)]
        let imported = import(&cu, self.fd.as_raw_fd()).inspect(|_| _ = self.fd.into_raw_fd());
        #[cfg(windows)]
        let imported = import(&cu, self.handle.as_raw_handle());
        imported.map_err(|error| {
            as_invalid_input(error)
                .prefix(format_args!("cannot import the handle, which must be {what} on this GPU"))
        })
    }
}

/// Owns something imported. Releasing that may wait for the device, while a stream waits for a signal that this
/// thread has yet to submit.
pub(super) fn keep(context: &Context, object: impl Send + Sync + 'static) -> Retained {
    context.0.release_between_waits(Arc::new(object))
}

/// The driver answers a wrong handle or name with codes that say nothing, such as `CUDA_ERROR_UNKNOWN`.
pub(super) fn as_invalid_input(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Driver => error.with_kind(ErrorKind::InvalidInput),
        _ => error,
    }
}

//! Calling the driver: loading it, its errors, the current context, and when a destructor may run.

mod context;
mod current;
mod deferred;
mod device;
mod drops;
mod gate;
mod ledger;
mod log;
mod owned;
pub(crate) mod process;
mod relaxed;

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) use self::context::{Ownership, PeerSet, RawContext, destroy_pool};
pub(crate) use self::current::Current;
pub(crate) use self::deferred::{Holds, PendingWork, run_deferred_destructors};
pub use self::device::{Device, DeviceAttribute, Uuid, is_available};
pub use self::drops::set_error_handler;
pub(crate) use self::drops::{UserValue, report, retry_once, run_or_defer};
pub(crate) use self::gate::CaptureGate;
pub(crate) use self::ledger::{Account, Charge, Ledger};
pub(crate) use self::owned::{Destroy, Owned, OwnedEvent};
pub(crate) use self::relaxed::Relaxed;
use crate::base::{Error, ErrorKind, Result, Version, error};
use crate::sys::{self, CUresult, Driver, Function};

/// Calls a driver function and turns its status into a [`Result`]. The caller supplies `unsafe`.
macro_rules! call {
    ($driver:expr, $function:ident($($arg:expr),* $(,)?)) => {
        match $driver.$function($($arg),*) {
            $crate::sys::CUresult::CUDA_SUCCESS => Ok(()),
            code => Err($crate::driver::failure(code, $crate::sys::Function::$function)),
        }
    };
}
pub(crate) use call;

/// Runs a call that answers through an out-parameter, and returns the answer.
#[inline]
pub(crate) fn out<T: Default>(call: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

/// Turns the status of a query into "finished or not".
pub(crate) fn is_ready(code: CUresult, function: Function) -> Result<bool> {
    match code {
        CUresult::CUDA_SUCCESS => Ok(true),
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        code => Err(failure(code, function)),
    }
}

#[cold]
pub(crate) fn failure(code: CUresult, function: Function) -> Error {
    let error = Error::from_code(code, Some(function));
    if error.is_fatal() {
        process::note_fault();
    }
    let Ok(driver) = sys::driver() else { return error };
    let needed = Version::from_raw(function.since());
    match (error.kind(), raw_version(driver)) {
        (ErrorKind::DriverTooOld, Some(found)) if found < needed => error.prefix(format_args!(
            "this needs a driver for CUDA {needed}, and the one installed is for {found}: update it"
        )),
        _ => error.with_driver_log(log::reason(driver, code)),
    }
}

/// The driver, loaded and initialised.
pub(crate) fn get() -> Result<&'static Driver> {
    static READY: AtomicBool = AtomicBool::new(false);
    process::check_usable()?;
    let driver = load()?;
    if !READY.load(Ordering::Acquire) {
        require(Version::new(12, 0), "cudrive")?;
        process::watch_for_fork();
        // SAFETY: no pointers are involved, and any thread may repeat the call.
        unsafe { call!(driver, cuInit(0)) }
            .map_err(|e| e.prefix("cannot start the CUDA driver"))?;
        READY.store(true, Ordering::Release);
    }
    Ok(driver)
}

fn load() -> Result<&'static Driver> {
    sys::driver().map_err(|reason| Error::new(ErrorKind::NoDriver, reason))
}

fn raw_version(driver: &Driver) -> Option<Version> {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    let code = unsafe { driver.cuDriverGetVersion(&mut version) };
    (code == CUresult::CUDA_SUCCESS).then(|| Version::from_raw(version.unsigned_abs()))
}

/// The newest CUDA version that the installed driver supports.
#[doc(alias = "cuDriverGetVersion")]
pub fn driver_version() -> Result<Version> {
    process::check_usable()?;
    let driver = load()?;
    // SAFETY: the pointer is to a live integer.
    let version: c_int = out(|version| unsafe { call!(driver, cuDriverGetVersion(version)) })?;
    Ok(Version::from_raw(version.unsigned_abs()))
}

/// For a feature that came with no new function, so that only the version tells.
pub(crate) fn require(needed: Version, feature: &str) -> Result<()> {
    match driver_version()? {
        found if found < needed => Err(error!(
            DriverTooOld,
            "{feature} needs a driver for CUDA {needed}, and the one installed is for {found}: update it"
        )),
        _ => Ok(()),
    }
}

/// A driver handle, which is a pointer that Rust never follows.
#[derive(Debug)]
pub(crate) struct Raw<T>(pub *mut T);

impl<T> Clone for Raw<T> {
    fn clone(&self) -> Self {
        Self(self.0)
    }
}

impl<T> Default for Raw<T> {
    fn default() -> Self {
        Self(std::ptr::null_mut())
    }
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as above; where calls must not overlap, the handle's owner holds a lock.
unsafe impl<T> Sync for Raw<T> {}

/// The text before the first NUL of a buffer that the driver filled.
pub(crate) fn text_of(buffer: &[u8]) -> String {
    let text = buffer.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).trim_end().to_owned()
}

/// The start of a list for the driver, which wants null for an empty one.
pub(crate) fn first_of<T>(list: &[T]) -> *const T {
    if list.is_empty() { std::ptr::null() } else { list.as_ptr() }
}

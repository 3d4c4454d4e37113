//! The one place where the driver is loaded and its status codes become errors.

mod log;
pub(crate) mod process;
mod relaxed;
pub(crate) mod release;

use std::ffi::c_int;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use self::relaxed::Relaxed;
use crate::error::error;
use crate::sys::{self, CUresult, Driver, Function};
use crate::{Error, ErrorKind, Result};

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

/// A CUDA version or a compute capability, ordered as numbers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    major: u32,
    minor: u32,
}

impl Version {
    /// The version `major.minor`.
    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }

    /// The part before the dot.
    pub const fn major(self) -> u32 {
        self.major
    }

    /// The part after the dot.
    pub const fn minor(self) -> u32 {
        self.minor
    }

    const fn from_raw(version: u32) -> Self {
        Self::new(version / 1000, version % 1000 / 10)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// A driver handle, which is a pointer that Rust never follows.
#[derive(Debug)]
pub(crate) struct Raw<T>(pub *mut T);

impl<T> Default for Raw<T> {
    fn default() -> Self {
        Self(std::ptr::null_mut())
    }
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as above; where calls must not overlap, the handle's owner holds a lock.
unsafe impl<T> Sync for Raw<T> {}

/// Locks `mutex`. Poison is ignored: no state under the crate's locks is left half-changed.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The text before the first NUL of a buffer that the driver filled.
pub(crate) fn text_of(buffer: &[u8]) -> String {
    let text = buffer.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).trim_end().to_owned()
}

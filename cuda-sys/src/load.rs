//! Finding the process's one driver.

use std::error::Error;
use std::ffi::{OsStr, c_void};
use std::fmt;
use std::sync::OnceLock;

use crate::{CUresult, Driver, Function, checker};

/// The environment variable that names a file to load in place of the system's driver.
pub const DRIVER_VARIABLE: &str = "CUDRIVE_DRIVER";

/// The versioned name comes first because a toolkit's `libcuda.so` is only a stub to link against.
const SYSTEM_NAMES: &[&str] = if cfg!(windows) {
    &["nvcuda.dll"]
} else {
    &["libcuda.so.1", "/usr/lib/wsl/lib/libcuda.so.1", "libcuda.so"]
};

static DRIVER: OnceLock<Driver> = OnceLock::new();

/// Why there is no driver, or why another one can't be installed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadError {
    /// No candidate was usable.
    #[non_exhaustive]
    NotFound {
        /// Each name that was tried, with the reason that it failed.
        attempts: Vec<(String, String)>,
    },
    /// The process already uses another driver.
    #[non_exhaustive]
    AlreadyLoaded {
        /// That driver's [`origin`](Driver::origin).
        origin: String,
    },
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotFound { attempts } => {
                write!(f, "no CUDA driver could be loaded; install NVIDIA's driver, ")?;
                write!(f, "or name its library in {DRIVER_VARIABLE}. Tried:")?;
                attempts.iter().try_for_each(|(name, reason)| {
                    write!(f, "\n  {name:?}: {}", reason.replace(char::is_control, " "))
                })
            }
            Self::AlreadyLoaded { origin } => {
                write!(f, "this process already uses the CUDA driver {origin:?}")
            }
        }
    }
}

impl Error for LoadError {}

/// The process's driver, loaded on first use. It is not initialised: call `cuInit` next.
///
/// That is what [`install`] put there, or else the file named by `CUDRIVE_DRIVER`, or else the
/// system's. A failure is not remembered, so a driver can still be installed afterwards.
#[inline]
pub fn driver() -> Result<&'static Driver, LoadError> {
    DRIVER.get().map_or_else(|| find().map(|found| DRIVER.get_or_init(|| found)), Ok)
}

/// Makes `driver` the process's driver. Installing one with the same origin again does nothing.
pub fn install(driver: Driver) -> Result<(), LoadError> {
    let wanted = driver.origin().to_owned();
    match DRIVER.get_or_init(|| driver).origin() {
        origin if origin == wanted => Ok(()),
        origin => Err(LoadError::AlreadyLoaded { origin: origin.to_owned() }),
    }
}

/// Loads the file named by `CUDRIVE_DRIVER`, or else the system's driver, without making it the
/// process's. This lets a caller try it before choosing what to [`install`].
#[cold]
pub fn find() -> Result<Driver, LoadError> {
    let chosen = std::env::var_os(DRIVER_VARIABLE).filter(|name| !name.is_empty());
    let names = match &chosen {
        Some(name) => vec![name.as_os_str()],
        None => SYSTEM_NAMES.iter().map(OsStr::new).collect(),
    };
    let mut attempts = Vec::new();
    for name in names {
        match open(name) {
            Ok(driver) => return Ok(driver),
            Err(reason) => attempts.push((name.to_string_lossy().into_owned(), reason)),
        }
    }
    Err(LoadError::NotFound { attempts })
}

fn open(name: &OsStr) -> Result<Driver, String> {
    // SAFETY: the file is the system's driver or the one that the user named, and is trusted as such.
    let library = unsafe { libloading::Library::new(name) }
        .map_err(|error| error.source().map_or_else(|| error.to_string(), ToString::to_string))?;
    let lookup = |function: Function| {
        // SAFETY: the symbol is only read as an address.
        unsafe { library.get::<*const c_void>(function.name()) }
            .map_or(std::ptr::null(), |symbol| *symbol)
    };
    // SAFETY: a driver's exports have the header's signatures, and a table that is returned has
    // its library leaked below.
    let driver = unsafe {
        let checker = library.get::<checker::Lookup>(checker::SYMBOL).ok().and_then(|find| find());
        Driver::from_lookup(name.to_string_lossy(), lookup).with_checker(checker)
    };
    if !driver.has(Function::cuInit) {
        return Err("not a CUDA driver: it does not export cuInit".into());
    }
    // SAFETY: the pointer is to a live integer, and this call needs no `cuInit`.
    if unsafe { driver.cuDriverGetVersion(&mut 0) } == CUresult::CUDA_ERROR_STUB_LIBRARY {
        return Err("the toolkit's stub for linking, not a driver".into());
    }
    // The driver's threads and exit handlers run until the process ends.
    std::mem::forget(library);
    Ok(driver)
}

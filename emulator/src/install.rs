//! Making the emulator, or a GPU, the process's driver.

use std::fmt;
use std::sync::OnceLock;

use cudrive_sys::{CUresult, Driver, LoadError};

use crate::{DEVICE_NAME, api, machine};

/// The environment variable that forces [`install_if_no_gpu`]'s choice: `gpu` or `emulator`.
pub const BACKEND_VARIABLE: &str = "CUDRIVE_BACKEND";

const ORIGIN: &str = "cudrive-emulator";

/// What a process runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// A real driver and device.
    Gpu,
    /// This emulator, linked in or loaded as a shared library.
    Emulator,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Gpu { "a GPU" } else { "the emulator" })
    }
}

/// Why [`install_if_no_gpu`] could not do as the environment asks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChoiceError(String);

impl fmt::Display for ChoiceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ChoiceError {}

/// The emulator's function table, for a caller that installs or wraps it itself.
pub fn driver() -> Driver {
    let is_asked = || {
        std::env::var("CUDRIVE_CHECK").is_ok_and(|value| value.trim().eq_ignore_ascii_case("all"))
    };
    let (version, is_checked) = {
        let mut state = machine::lock();
        state.is_settled = true;
        state.memory.follows_definedness = *state.config.checks.get_or_insert_with(is_asked);
        (state.config.version, state.config.checks_kernels())
    };
    let lookup = |function: cudrive_sys::Function| match function.since() <= version {
        true => api::entry_point(function),
        false => std::ptr::null(),
    };
    // SAFETY: the entry points are generated from the same signatures as the table.
    unsafe {
        Driver::from_lookup(ORIGIN, lookup)
            .with_checker(is_checked.then_some(api::extents::declare))
    }
}

/// Makes the emulator the process's driver. Calling it again is fine.
///
/// It fails if the process already uses another driver.
pub fn install() -> Result<(), LoadError> {
    cudrive_sys::install(driver())
}

/// Installs the real driver if it finds a GPU, and the emulator otherwise. Tells which.
///
/// `CUDRIVE_BACKEND=gpu` or `=emulator` forces the choice. A driver named by `CUDRIVE_DRIVER` must
/// load. Later calls give the same answer.
pub fn install_if_no_gpu() -> Result<Backend, ChoiceError> {
    static CHOSEN: OnceLock<Result<Backend, ChoiceError>> = OnceLock::new();
    CHOSEN.get_or_init(|| choose().map_err(ChoiceError)).clone()
}

fn choose() -> Result<Backend, String> {
    let setting = |name| std::env::var_os(name).unwrap_or_default();
    let forced = match setting(BACKEND_VARIABLE).to_string_lossy().trim().to_lowercase().as_str() {
        "" => None,
        "gpu" => Some(Backend::Gpu),
        "emulator" => Some(Backend::Emulator),
        other => {
            return Err(format!("{BACKEND_VARIABLE} is {other:?}, and must be gpu or emulator"));
        }
    };
    let is_named = !setting(cudrive_sys::DRIVER_VARIABLE).is_empty();
    let found = || {
        let driver = cudrive_sys::find().map_err(|error| error.to_string())?;
        identify(&driver).map(|_| driver)
    };
    let driver = match forced {
        Some(Backend::Emulator) if !is_named => driver(),
        None if !is_named => found().unwrap_or_else(|_| driver()),
        _ => found()?,
    };
    // If the process has a driver already, that one is identified instead.
    _ = cudrive_sys::install(driver);
    let backend = identify(cudrive_sys::driver().map_err(|error| error.to_string())?)?;
    match forced {
        Some(wanted) if wanted != backend => {
            Err(format!("{BACKEND_VARIABLE} asks for {wanted}, but this is {backend}"))
        }
        _ => Ok(backend),
    }
}

fn identify(driver: &Driver) -> Result<Backend, String> {
    if driver.origin() == ORIGIN {
        return Ok(Backend::Emulator);
    }
    let mut name = [0u8; 256];
    // SAFETY: the buffer is as long as stated.
    let status = unsafe {
        match driver.cuInit(0) {
            CUresult::CUDA_SUCCESS => driver.cuDeviceGetName(name.as_mut_ptr().cast(), 256, 0),
            failure => failure,
        }
    };
    match status {
        CUresult::CUDA_SUCCESS if name.starts_with(DEVICE_NAME.as_bytes()) => Ok(Backend::Emulator),
        CUresult::CUDA_SUCCESS => Ok(Backend::Gpu),
        failure => Err(format!("the driver {:?} finds no GPU: {failure:?}", driver.origin())),
    }
}

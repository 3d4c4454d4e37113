//! Raw bindings to the CUDA driver API, loaded at run time.
//!
//! Every type, constant and export of the CUDA 13.5 header is here under its C name, as are the functions
//! for OpenGL and profilers. One build
//! serves any driver from CUDA 12.0 on, and building needs no toolkit.
//!
//! - Functions are methods of the process's one [`Driver`], which [`driver()`] loads. They carry
//!   their exact exported names: call `cuMemAlloc_v2`, since plain `cuMemAlloc` is an obsolete ABI.
//! - A function that the driver lacks returns `CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER`.
//!   [`Function`] tells the version that it first appeared in.
//! - Enums are integer newtypes, so a value that these bindings don't know is harmless.
//! - `Default` gives a struct of zeros, as the driver wants of reserved fields.
//!
//! ```no_run
//! use cudrive_sys::CUresult;
//!
//! let driver = cudrive_sys::driver()?;
//! let mut count = 0;
//! // SAFETY: `count` outlives the call that fills it.
//! unsafe {
//!     assert_eq!(driver.cuInit(0), CUresult::CUDA_SUCCESS);
//!     assert_eq!(driver.cuDeviceGetCount(&mut count), CUresult::CUDA_SUCCESS);
//! }
//! # Ok::<(), cudrive_sys::LoadError>(())
//! ```

#[cfg(not(target_pointer_width = "64"))]
compile_error!("the CUDA driver API is bound for 64-bit targets only");

#[macro_use]
mod macros;

#[doc(hidden)]
pub mod checker;
#[allow(missing_docs, missing_debug_implementations, nonstandard_style, clippy::unnecessary_cast)]
#[macro_use]
mod generated;
mod load;
mod table;

pub use generated::functions::table::Function;
pub use generated::types::*;
pub use load::{DRIVER_VARIABLE, LoadError, driver, find, install};
pub use table::Driver;

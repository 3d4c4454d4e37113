//! Sharing handles and memory with other code.

mod context;
#[cfg(feature = "dlpack")]
pub mod dlpack;
#[cfg(feature = "cuda-driver-sys")]
pub mod driver_sys;
mod export;
mod import;
#[cfg(unix)]
pub mod ipc;

pub use self::export::{Exported, KeepAlive};
pub use self::import::Deleter;

use crate::Error;
use crate::error::error;

/// The error of an `into_raw` that has nothing to hand over.
pub(crate) fn not_owned(what: &str) -> Error {
    error!(
        InvalidInput,
        "the {what} is borrowed or was given away already, so cudrive cannot give it away"
    )
}

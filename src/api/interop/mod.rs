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

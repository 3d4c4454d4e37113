//! The public types. Each method checks its arguments, makes an operation and submits it.

#[macro_use]
mod macros;

pub mod context;
pub mod graph;
pub mod interop;
pub mod launch;
pub mod library;
pub mod memory;
#[cfg(feature = "nvrtc")]
pub mod nvrtc;
pub(crate) mod refused;
pub mod stream;
pub mod texture;

mod sealed {
    pub trait Sealed {}
}

//! Sharing memory and handles with other libraries and processes.
//!
//! Start with [`Stream::with_ptrs`](crate::Stream::with_ptrs), which is enough to call a library
//! such as cuBLAS on cudrive's buffers. The rest of this module is for longer sharing.
//!
//! | Task | Use |
//! |---|---|
//! | Use memory that other code allocated | [`Stream::import`](crate::Stream::import), with a [`Deleter`] if a callback frees the memory |
//! | Let other code keep using a buffer | [`Stream::export`](crate::Stream::export), which returns an [`Exported`] |
//! | Give a graph to other code | Its `into_raw`, which also returns a [`KeepAlive`] |
//! | Exchange tensors with PyTorch, CuPy or JAX | The `dlpack` module, with the feature of that name |
//! | Convert `cuda-driver-sys` handles | The `driver_sys` module, with the `cuda-driver-sys` feature |
//! | Share memory and events between processes | The `ipc` module, on Unix |
//! | Share memory with Vulkan, wgpu or OpenGL | The [`graphics`] module |
//!
//! Raw handles follow one pattern. `as_raw` returns a handle, and `borrow_raw` wraps a handle that
//! other code still owns. `from_raw` takes ownership, and `into_raw` gives ownership up.
//!
//! The manual's [interop page](crate::manual::interop) has examples.

mod context;
#[cfg(feature = "dlpack")]
pub mod dlpack;
#[cfg(feature = "cuda-driver-sys")]
pub mod driver_sys;
mod export;
pub mod graphics;
mod import;
#[cfg(unix)]
pub mod ipc;

pub use self::export::{Exported, KeepAlive};
pub use self::import::Deleter;

//! What the tests and examples need of each graphics API, with no window. None of it is particular to
//! cudrive except the calls that export memory and semaphores, in [`vulkan::Exporter`].

pub mod egl;
mod frames;
pub mod vulkan;
pub mod webgpu;

pub use self::frames::{Kernels, check_frame, run_frames};

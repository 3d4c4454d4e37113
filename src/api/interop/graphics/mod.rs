//! Sharing memory with Vulkan, wgpu and OpenGL, with no copy and no wait on the host.
//!
//! | Task | Use |
//! |---|---|
//! | Find the GPU that the graphics API uses | [`Device::from_uuid`](crate::Device::from_uuid) |
//! | Take over a descriptor or handle that Vulkan has exported | [`ExternalHandle`] |
//! | Use Vulkan's memory as buffers or arrays | [`Context::import_memory`](crate::Context::import_memory), [`ExternalMemory`] |
//! | Order work with Vulkan's queues | [`BinarySemaphore`], [`TimelineSemaphore`], [`Stream::wait_semaphore`](crate::Stream::wait_semaphore), [`Stream::signal_semaphore`](crate::Stream::signal_semaphore) |
//! | Use an OpenGL buffer or texture | [`GlBuffer`], [`GlTexture`] |
//!
//! The manual's [graphics page](crate::manual::graphics) has examples.

mod gl_resource;
mod handle;
mod memory;
mod opengl;
mod semaphore;

pub use self::handle::ExternalHandle;
pub use self::memory::{ExternalMemory, ImageOptions};
pub use self::opengl::{GlBuffer, GlTexture};
pub use self::semaphore::{BinarySemaphore, SemaphoreState, TimelineSemaphore};

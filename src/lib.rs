//! A safe, thin layer over the CUDA driver API, for other GPU crates to build on.
//!
//! ```
//! use cudrive::{Context, LaunchConfig};
//!
//! # cudrive_emulator::install_if_no_gpu()?;
//! # let ptx = include_str!("../kernels/vector.ptx");
//! let ctx = Context::new(0)?;
//! let stream = ctx.create_stream()?;
//! let saxpy = ctx.load_library(ptx)?.kernel("saxpy")?;
//!
//! let x = stream.upload(&[1.0f32, 2.0, 3.0])?;
//! let mut y = stream.zeros::<f32>(3)?;
//! let graph = stream.capture(|| {
//!     // SAFETY: saxpy reads 3 floats of x and updates 3 floats of y.
//!     unsafe { stream.launch(&saxpy, LaunchConfig::for_elements(3), (2.0f32, &x, &mut y, 3u32)) }
//! })?;
//! // SAFETY: saxpy is right for any values.
//! unsafe { graph.instantiate()?.launch(&stream)? };
//! assert_eq!(stream.download(&y)?, [2.0, 4.0, 6.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | Task | Module | Start at |
//! |---|---|---|
//! | Find and open a GPU | [`context`] | [`Context`], [`Device`], [`is_available`], [`driver_version`] |
//! | Enqueue work and wait for it | [`stream`] | [`Stream`], [`Event`] |
//! | Allocate and copy memory | [`memory`] | [`DeviceSlice`], [`PinnedSlice`], [`DeviceView`] |
//! | Use pools, managed or virtual memory | [`memory`] | [`MemoryPool`], [`ManagedSlice`], [`GrowableSlice`] |
//! | Use textures and surfaces | [`texture`] | [`Array`], [`Texture`], [`Surface`] |
//! | Call the kernels of a `.cu` file | | [The manual](manual::bindings), and the `cudrive-build` crate |
//! | Load kernels and read their parameters | [`library`] | [`Library`], [`Kernel`] |
//! | Inspect PTX, cubins, fatbins and host libraries with no driver | [`library`] | [`ImageInfo`] |
//! | Launch kernels | [`launch`] | [`Stream::launch`], [`KernelArg`], [`TypedKernel`] |
//! | Speed up a step that changes from call to call | [`graph`] | [`GraphCache`] |
//! | Capture, build and launch graphs | [`graph`] | [`Stream::capture`], [`Context::create_graph`], [`Graph`], [`GraphExec`] |
//! | Call other libraries | [`interop`] | [`Stream::with_ptrs`], [`Context::enter`] |
//! | Share memory and handles with other libraries | [`interop`] | [`Stream::import`], [`Stream::export`], and each handle's `borrow_raw`, `from_raw` and `into_raw` |
//! | Share memory with Vulkan, wgpu and OpenGL | [`interop::graphics`] | [`Context::import_memory`], [`Stream::wait_semaphore`], [`Context::register_gl_buffer`] |
//! | Call the driver directly | [`sys`] | [`sys::Driver`], [`Error::check`] |
//!
//! The main types are also exported from the crate root. The `nvrtc` feature adds a module that
//! compiles CUDA C++ at run time. The [`manual`] has a page for each topic: start with the
//! [guide](manual::guide).
//!
//! The driver is loaded at run time, so one binary works with any driver from CUDA 12.0 on, and
//! building needs no CUDA toolkit. With no GPU, the `cudrive-emulator` crate runs the same
//! programs.

#![cfg_attr(docsrs, feature(doc_cfg))]

// The layers, from the lowest. Each imports only those before it.
#[macro_use]
mod base;

mod image;

mod driver;

mod sync;

mod alloc;

mod op;

mod queue;

mod api;

/// The traits that buffer elements and by-value arguments implement.
pub use bytemuck;
/// The raw driver API.
pub use cudrive_sys as sys;

#[cfg(feature = "nvrtc")]
pub use crate::api::nvrtc;
pub use crate::api::refused::Refused;
pub use crate::api::{context, graph, interop, launch, library, memory, stream, texture};
pub use crate::base::{Error, ErrorKind, Result};
pub use crate::context::{
    Context, ContextFlags, ContextGuard, Device, DeviceAttribute, Limit, MemoryInfo, Uuid, Version,
    driver_version, is_available,
};
pub use crate::driver::set_error_handler;
pub use crate::graph::{
    Capture, CaptureMode, CaptureOptions, CaptureStatus, ChunkCuts, ChunkMisses, Condition, Graph,
    GraphCache, GraphCacheOptions, GraphCacheStats, GraphExec, KernelNode, Node, NodeKind,
    ScratchPool,
};
#[cfg(feature = "dlpack")]
pub use crate::interop::dlpack;
#[cfg(feature = "cuda-driver-sys")]
pub use crate::interop::driver_sys;
#[cfg(unix)]
pub use crate::interop::ipc;
pub use crate::interop::{Deleter, Exported, KeepAlive};
pub use crate::launch::{
    Arg, ArgFor, Args, ArgsFor, Dim3, In, KernelArg, KernelSignature, LaunchArgs, LaunchConfig,
    OrNull, Out, TensorElement, TensorMap, TensorMapOptions, TypedKernel,
};
pub use crate::library::{
    BlockSize, CacheConfig, Global, GlobalInfo, GlobalKind, ImageFormat, ImageInfo, ImageVariant,
    JitOptions, Kernel, KernelAttribute, KernelInfo, Library, Param, ParamKind, ScanOptions,
};
pub use crate::memory::{
    AddressRange, Advice, AsView, AsViewMut, Buffers, Chunks, ChunksMut, DevicePtr, DeviceSlice,
    DeviceSpan, DeviceView, DeviceViewMut, GrowableSlice, Location, ManagedSlice, MemoryPool,
    MemoryUsage, PhysicalMemory, PinnedSlice, PoolOptions, PoolStats, PtrGuard, ReadGuard, Until,
    Word, WriteGuard,
};
pub use crate::stream::{Completion, Event, EventFlags, GreenContext, Stream, StreamOptions};
pub use crate::texture::{AddressMode, Array, Surface, Texel, Texture, TextureOptions};

#[cfg(doctest)]
#[doc = include_str!("../tests/misuse.md")]
mod misuse_does_not_compile {}

#[cfg(any(doc, doctest))]
pub mod manual;

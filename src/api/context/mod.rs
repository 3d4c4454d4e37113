//! Devices and contexts: finding a GPU and opening it.
//!
//! Start with [`Context::new`], which opens a GPU's primary context. Streams, events, buffers,
//! libraries and graphs all belong to a context. The [`Context`] page lists its methods by task.
//!
//! | Item | Purpose |
//! |---|---|
//! | [`is_available`], [`driver_version`] | Check for a driver and a GPU |
//! | [`Device`], [`DeviceAttribute`], [`Uuid`] | Query a GPU without creating a context |
//! | [`Context`] | Create streams, allocate memory and load kernels on one GPU |
//! | [`ContextFlags`], [`Limit`] | Configure a context |
//! | [`ContextGuard`] | Keep a context current while you call another library |
//! | [`MemoryInfo`] | The free and total memory of a device |
//! | [`Version`] | A CUDA version or a compute capability |
//!
//! You never need to make a context current for cudrive's own calls. The
//! [guide](crate::manual::guide) introduces contexts, and the
//! [interop page](crate::manual::interop) shows how to share one with other libraries.

mod guard;
mod profiler;
mod settings;

use std::hash::{Hash, Hasher};
use std::sync::Arc;

pub use self::guard::ContextGuard;
pub use self::settings::{ContextFlags, Limit};
use crate::Result;
pub use crate::base::Version;
pub use crate::driver::{Device, DeviceAttribute, Uuid, driver_version, is_available};
use crate::driver::{RawContext, run_deferred_destructors};
use crate::queue::ContextState;
use crate::sys::CUcontext;

/// A CUDA context: the driver's state for one GPU.
///
/// This is usually the device's primary context, which the CUDA runtime, cuBLAS and PyTorch also
/// use. A `Context` is cheap to clone, and every object keeps its context alive. No method needs
/// the context to be current, and each leaves the thread's current context as it was.
///
/// | Task | Methods |
/// |---|---|
/// | Open a GPU | [`new`](Self::new), [`new_private`](Self::new_private) |
/// | Query the context | [`device`](Self::device), [`is_primary`](Self::is_primary), [`memory_info`](Self::memory_info) |
/// | See where the memory is | [`memory_usage`](Self::memory_usage), [`reset_peak_memory`](Self::reset_peak_memory) |
/// | Wait for all work | [`synchronize`](Self::synchronize) |
/// | Create streams | [`create_stream`](Self::create_stream), [`create_stream_with`](Self::create_stream_with), [`stream_priorities`](Self::stream_priorities) |
/// | Get a default stream | [`legacy_stream`](Self::legacy_stream), [`thread_stream`](Self::thread_stream) |
/// | Create events | [`create_event`](Self::create_event), [`create_event_with`](Self::create_event_with) |
/// | Load kernels | [`load_library`](Self::load_library), [`load_library_with`](Self::load_library_with), [`load_library_file`](Self::load_library_file), [`load_library_file_with`](Self::load_library_file_with) |
/// | Link device code | [`link_library`](Self::link_library), [`link_library_with`](Self::link_library_with) |
/// | Compile CUDA C++ (feature `nvrtc`) | [`compile`](#method.compile), [`compile_with`](#method.compile_with), [`load_compiled`](#method.load_compiled) |
/// | Build a graph node by node | [`create_graph`](Self::create_graph) |
/// | Let graphs share their temporaries | [`create_scratch`](Self::create_scratch) |
/// | Allocate device memory | [`Stream::alloc`](crate::Stream::alloc) |
/// | Allocate pinned memory | [`alloc_pinned`](Self::alloc_pinned), [`alloc_pinned_from`](Self::alloc_pinned_from), [`alloc_write_combined`](Self::alloc_write_combined), [`register_pinned`](Self::register_pinned), [`register_owner`](Self::register_owner), [`register_owner_read_only`](Self::register_owner_read_only) |
/// | Allocate managed memory | [`alloc_managed`](Self::alloc_managed) |
/// | Use virtual memory | [`alloc_growable`](Self::alloc_growable), [`reserve_addresses`](Self::reserve_addresses), [`alloc_physical`](Self::alloc_physical), [`mapping_granularity`](Self::mapping_granularity) |
/// | Manage memory pools | [`has_pools`](Self::has_pools), [`pool`](Self::pool), [`create_pool`](Self::create_pool), [`pool_stats`](Self::pool_stats), [`trim_pool`](Self::trim_pool), [`set_block_cache_limit`](Self::set_block_cache_limit) |
/// | Create arrays, textures and tensor maps | [`alloc_array`](Self::alloc_array), [`create_texture`](Self::create_texture), [`create_tensor_map`](Self::create_tensor_map) |
/// | Tune pageable transfers | [`set_staging_limit`](Self::set_staging_limit), [`set_staging_threads`](Self::set_staging_threads) |
/// | Read and change settings | [`flags`](Self::flags), [`set_flags`](Self::set_flags), [`limit`](Self::limit), [`set_limit`](Self::set_limit) |
/// | Control the caches | [`set_cache_config`](Self::set_cache_config), [`reset_persisting`](Self::reset_persisting) |
/// | Access another GPU's memory | [`enable_peer_access`](Self::enable_peer_access) |
/// | Partition the GPU into green contexts | [`split`](Self::split) |
/// | Share with other processes (Unix) | [`alloc_physical_shareable`](#method.alloc_physical_shareable), [`open_ipc_physical`](#method.open_ipc_physical), [`open_ipc_pool`](#method.open_ipc_pool), [`open_ipc_event`](#method.open_ipc_event) |
/// | Work with other libraries | [`enter`](Self::enter), [`borrow_current`](Self::borrow_current), [`as_raw`](Self::as_raw), [`borrow_raw`](Self::borrow_raw), [`from_raw`](Self::from_raw), [`into_raw`](Self::into_raw) |
#[derive(Clone)]
#[doc(alias = "CUcontext", alias = "CudaContext")]
#[repr(transparent)]
pub struct Context(pub(crate) Arc<ContextState>);

/// # Opening, querying and synchronizing
impl Context {
    /// Returns the primary context of the GPU with this ordinal. Repeated calls return the same
    /// context.
    ///
    /// Calls [`cuDevicePrimaryCtxRetain`](crate::sys::Driver::cuDevicePrimaryCtxRetain).
    ///
    /// # Errors
    /// [`NoDriver`](crate::ErrorKind::NoDriver) if no driver can be loaded, and
    /// [`NoDevice`](crate::ErrorKind::NoDevice) if there is no such GPU.
    #[doc(alias = "cuDevicePrimaryCtxRetain")]
    pub fn new(ordinal: usize) -> Result<Self> {
        let device = Device::new(ordinal)?;
        if let Some(state) = ContextState::find(|raw| raw.device == device && raw.is_primary())? {
            state.raw.collect_deferred();
            return Ok(Self(state));
        }
        run_deferred_destructors();
        RawContext::retain_primary(device)
            .and_then(Self::share)
            .map_err(|e| e.prefix(format_args!("cannot open GPU {ordinal}")))
    }

    pub(crate) fn share(raw: RawContext) -> Result<Self> {
        ContextState::share(raw).map(Self)
    }

    #[inline]
    pub(crate) fn from_ref(state: &Arc<ContextState>) -> &Self {
        // SAFETY: `Context` is a transparent wrapper of that type.
        unsafe { &*std::ptr::from_ref(state).cast() }
    }

    /// Returns the GPU that the context runs on.
    pub fn device(&self) -> Device {
        self.raw_context().device
    }

    /// Blocks until all work in the context has finished, including the work of other libraries.
    ///
    /// Calls [`cuCtxSynchronize`](crate::sys::Driver::cuCtxSynchronize).
    ///
    /// # Errors
    /// [`RefusedInCapture`](crate::ErrorKind::RefusedInCapture) while a stream is being captured.
    #[doc(alias = "cuCtxSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    /// Returns the device's free and total memory. Memory that the pool retains counts as used.
    ///
    /// Calls [`cuMemGetInfo`](crate::sys::Driver::cuMemGetInfo_v2).
    #[doc(alias = "cuMemGetInfo", alias = "mem_get_info")]
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        self.0.memory_info().map(|(free, total)| MemoryInfo { free, total })
    }

    /// Returns the driver's handle, which is valid while this context lives.
    #[inline]
    pub fn as_raw(&self) -> CUcontext {
        self.raw_context().raw()
    }

    #[inline]
    pub(crate) fn raw_context(&self) -> &Arc<RawContext> {
        &self.0.raw
    }
}

impl PartialEq for Context {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.as_raw() == other.as_raw()
    }
}

impl Eq for Context {}

impl Hash for Context {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_raw().hash(state);
    }
}

debug_fields!(Context, |it| { device: it.device().ordinal() });

/// The free and total memory of a device, from [`Context::memory_info`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// The bytes that can still be allocated.
    pub free: usize,
    /// The device's total memory in bytes.
    pub total: usize,
}

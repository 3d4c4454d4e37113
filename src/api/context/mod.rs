//! The context, which every other object belongs to.

mod guard;
mod settings;

use std::hash::{Hash, Hasher};
use std::sync::Arc;

pub use self::guard::ContextGuard;
pub use self::settings::{ContextFlags, Limit};
use crate::Result;
pub use crate::base::Version;
pub use crate::driver::{Device, DeviceAttribute, Uuid, driver_version, is_available};
use crate::driver::{RawContext, call, run_deferred_destructors};
use crate::queue::ContextState;
use crate::sys::CUcontext;

/// The driver's state for one GPU. It is usually the device's primary context, which the CUDA runtime, cuBLAS and PyTorch use too.
///
/// It is cheap to clone, and every object keeps its own context alive. No call needs it to be
/// current, and each leaves the thread's current context as it was.
#[derive(Clone)]
#[doc(alias = "CUcontext", alias = "CudaContext")]
#[repr(transparent)]
pub struct Context(pub(crate) Arc<ContextState>);

impl Context {
    /// The primary context of the GPU with this ordinal. Asking again gives the same context.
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

    /// The GPU that it runs on.
    pub fn device(&self) -> Device {
        self.raw_context().device
    }

    /// Waits for all of its work, other libraries' too. Refused while a stream is being captured.
    #[doc(alias = "cuCtxSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the context is current.
        self.0.while_none_captured(|cu| unsafe { call!(cu, cuCtxSynchronize()) })?;
        self.raw_context().collect_deferred();
        Ok(())
    }

    /// How much of the device's memory is free. Memory that the pool keeps counts as used.
    #[doc(alias = "cuMemGetInfo", alias = "mem_get_info")]
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        self.0.memory_info().map(|(free, total)| MemoryInfo { free, total })
    }

    /// The driver's handle, valid while this context lives.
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

/// A device's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// What can still be allocated.
    pub free: usize,
    /// All of it.
    pub total: usize,
}

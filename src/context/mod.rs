//! The context, which every other object belongs to.

mod core;
mod current;
mod owned;
mod settings;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex, Weak};

pub(crate) use self::core::{Ownership, RawContext};
pub use self::current::ContextGuard;
pub(crate) use self::current::Current;
pub(crate) use self::owned::{Destroy, Owned};
pub use self::settings::{ContextFlags, Limit};
use crate::driver::release::{run_or_defer, run_put_off};
use crate::driver::{call, lock, process};
use crate::memory::{Pool, Staging};
use crate::stream::StreamRegistry;
use crate::sys::{CUcontext, Driver};
use crate::{Device, Result};

/// The driver's state for one GPU. It is usually the device's primary context, which the CUDA runtime, cuBLAS and PyTorch use too.
///
/// It is cheap to clone, and every object keeps its own context alive. No call needs it to be
/// current, and each leaves the thread's current context as it was.
#[derive(Clone)]
#[doc(alias = "CUcontext", alias = "CudaContext")]
pub struct Context(pub(crate) Arc<Shared>);

/// What all handles to one context share.
pub(crate) struct Shared {
    pub core: Arc<RawContext>,
    pub pool: Option<Arc<Pool>>,
    pub staging: Staging,
    pub streams: StreamRegistry,
}

/// Every context that has a handle, with its raw one, so that two handles to one share their state.
static KNOWN: Mutex<Vec<(Weak<Shared>, usize)>> = Mutex::new(Vec::new());

impl Context {
    /// The primary context of the GPU with this ordinal. Asking again gives the same context.
    #[doc(alias = "cuDevicePrimaryCtxRetain")]
    pub fn new(ordinal: usize) -> Result<Self> {
        let device = Device::new(ordinal)?;
        if let Some(context) = Self::find(|core| core.device == device && core.is_primary())? {
            context.raw_context().collect_deferred();
            return Ok(context);
        }
        run_put_off();
        RawContext::retain_primary(device)
            .and_then(Self::share_state)
            .map_err(|e| e.prefix(format_args!("cannot open GPU {ordinal}")))
    }

    pub(crate) fn find(is_wanted: impl Fn(&RawContext) -> bool) -> Result<Option<Self>> {
        process::check_usable()?;
        // The others are dropped after the lock, since one may have lost its last handle meanwhile.
        let all: Vec<Self> =
            lock(&KNOWN).iter().filter_map(|known| known.0.upgrade()).map(Self).collect();
        Ok(all.into_iter().find(|context| is_wanted(context.raw_context())))
    }

    /// Gives the handle that another thread made meanwhile, if there is one.
    pub(crate) fn share_state(core: RawContext) -> Result<Self> {
        let (raw, core) = (core.raw().addr(), Arc::new(core));
        let pool = Pool::create_if_supported(&core)?.map(Arc::new);
        let (staging, streams) = (Staging::default(), StreamRegistry::default());
        let fresh = Self(Arc::new(Shared { core, pool, staging, streams }));
        let mut all = lock(&KNOWN);
        all.retain(|known| known.0.strong_count() > 0);
        let existing =
            all.iter().filter(|known| known.1 == raw).find_map(|known| known.0.upgrade());
        Ok(existing.map(Self).unwrap_or_else(|| {
            all.push((Arc::downgrade(&fresh.0), raw));
            fresh.clone()
        }))
    }

    /// The GPU that it runs on.
    pub fn device(&self) -> Device {
        self.raw_context().device
    }

    /// Makes it current on this thread, for other libraries' calls, until the guard is dropped.
    ///
    /// Guards form a stack: drop them in the reverse order of their making.
    #[doc(alias = "cuCtxPushCurrent", alias = "bind_to_thread")]
    pub fn enter(&self) -> Result<ContextGuard<'_>> {
        ContextGuard::new(self.raw_context())
    }

    /// Waits for all of its work, other libraries' too. Refused while a stream is being captured.
    #[doc(alias = "cuCtxSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the context is current.
        self.while_none_captured(|cu| unsafe { call!(cu, cuCtxSynchronize()) })?;
        self.raw_context().collect_deferred();
        Ok(())
    }

    pub(crate) fn while_none_captured(
        &self,
        wait: impl FnOnce(&Driver) -> Result<()>,
    ) -> Result<()> {
        self.0.streams.check_none_captured()?;
        self.raw_context().while_none_captured(wait)
    }

    /// How much of the device's memory is free. Memory that the pool keeps counts as used.
    #[doc(alias = "cuMemGetInfo", alias = "mem_get_info")]
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        let (cu, mut free, mut total) = (self.raw_context().enter()?, 0, 0);
        // SAFETY: both pointers are to live integers.
        unsafe { call!(cu, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(MemoryInfo { free, total })
    }

    /// The driver's handle, valid while this context lives.
    #[inline]
    pub fn as_raw(&self) -> CUcontext {
        self.raw_context().raw()
    }

    #[inline]
    pub(crate) fn raw_context(&self) -> &Arc<RawContext> {
        &self.0.core
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let core = self.core.clone();
        run_or_defer(move || {
            core.retired.close();
            run_put_off();
            Ok(())
        });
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

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("device", &self.device().ordinal()).finish()
    }
}

/// A device's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// What can still be allocated.
    pub free: usize,
    /// All of it.
    pub total: usize,
}

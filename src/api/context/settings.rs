//! A context's limits, flags and peer access, and contexts that are not primary.

use crate::base::{bail, error};
use crate::driver::{self, Ownership, RawContext, Relaxed, call, out, retry_once};
use crate::sys::{CUcontext, CUlimit, CUresult};
use crate::{CacheConfig, Context, Device, Result};

open_enum! {
    /// A resource limit, for [`Context::limit`] and [`Context::set_limit`].
    #[doc(alias = "CUlimit")]
    Limit(CUlimit) {
        /// The stack size of each thread, in bytes.
        STACK_SIZE = CU_LIMIT_STACK_SIZE,
        /// The size of the `printf` buffer, in bytes. It cannot change once a kernel that prints
        /// has run.
        PRINTF_FIFO_SIZE = CU_LIMIT_PRINTF_FIFO_SIZE,
        /// The size of the `malloc` heap, in bytes. It cannot change once a kernel that allocates
        /// has run.
        MALLOC_HEAP_SIZE = CU_LIMIT_MALLOC_HEAP_SIZE,
        /// The maximum number of outstanding launches from device code.
        PENDING_LAUNCH_COUNT = CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT,
        /// The L2 cache's fetch granularity, in bytes. This is only a hint.
        MAX_L2_FETCH_GRANULARITY = CU_LIMIT_MAX_L2_FETCH_GRANULARITY,
        /// The bytes of L2 cache set aside for
        /// [persisting accesses](crate::Stream::set_persisting).
        PERSISTING_L2_CACHE_SIZE = CU_LIMIT_PERSISTING_L2_CACHE_SIZE,
    }
}

bitflags::bitflags! {
    /// The flags of a context.
    ///
    /// Without `SPIN`, `YIELD` or `BLOCKING_SYNC`, the driver chooses how a thread waits for the
    /// device.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    #[doc(alias = "CUctx_flags")]
    pub struct ContextFlags: u32 {
        /// A waiting thread spins, which gives the lowest latency.
        const SPIN = 1;
        /// A waiting thread yields to other threads.
        const YIELD = 2;
        /// A waiting thread sleeps.
        const BLOCKING_SYNC = 4;
        /// The driver keeps the local memory that a kernel needed, for later launches.
        const KEEP_LOCAL_MEMORY = 16;
    }
}

impl ContextFlags {
    fn checked(self) -> Result<u32> {
        match (self & (Self::SPIN | Self::YIELD | Self::BLOCKING_SYNC)).bits().count_ones() {
            0 | 1 => Ok(self.bits()),
            _ => Err(error!(InvalidInput, "{self:?} names more than one way to wait")),
        }
    }
}

/// # Private contexts, settings and peer access
impl Context {
    /// Creates a context that is not primary, on the GPU with this ordinal.
    ///
    /// The new context shares no memory or settings with the primary context, and the device is
    /// time-sliced between them. Calls [`cuCtxCreate`](crate::sys::Driver::cuCtxCreate_v2).
    ///
    /// ```no_run
    /// use cudrive::{Context, ContextFlags, Limit};
    ///
    /// let ctx = Context::new_private(0, ContextFlags::BLOCKING_SYNC)?;
    /// ctx.set_limit(Limit::STACK_SIZE, 8192)?;
    /// # Ok::<(), cudrive::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`NoDevice`](crate::ErrorKind::NoDevice) if there is no such GPU, and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `flags` names more than one way to wait.
    #[doc(alias = "cuCtxCreate", alias = "new_non_primary")]
    pub fn new_private(ordinal: usize, flags: ContextFlags) -> Result<Self> {
        let device = Device::new(ordinal)?;
        let driver = driver::get()?;
        let flags = flags.checked()?;
        let _relaxed = Relaxed::new(driver)?;
        // SAFETY: the pointers are to live handles. Creating pushes the new context, and the pop undoes that.
        let own = unsafe {
            let raw = out(|raw| call!(driver, cuCtxCreate_v2(raw, flags, device.as_raw())))?;
            let pop = || call!(driver, cuCtxPopCurrent_v2(&mut CUcontext::default()));
            retry_once(pop).and(RawContext::new(device, raw, Ownership::Created))
        };
        own.and_then(Self::share)
    }

    /// Returns whether this is the device's primary context.
    pub fn is_primary(&self) -> bool {
        self.raw_context().is_primary()
    }

    /// Returns the context's flags, leaving out any that [`ContextFlags`] does not name.
    ///
    /// Calls [`cuCtxGetFlags`](crate::sys::Driver::cuCtxGetFlags).
    #[doc(alias = "cuCtxGetFlags")]
    pub fn flags(&self) -> Result<ContextFlags> {
        self.raw_flags().map(ContextFlags::from_bits_truncate)
    }

    /// Sets the flags that [`ContextFlags`] names, and keeps the rest. The change also affects
    /// other libraries that use the context.
    ///
    /// Calls [`cuDevicePrimaryCtxSetFlags`](crate::sys::Driver::cuDevicePrimaryCtxSetFlags_v2) for
    /// a primary context. For any other context it calls
    /// [`cuCtxSetFlags`](crate::sys::Driver::cuCtxSetFlags), which needs CUDA 12.1.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `flags` names more than one way to wait.
    #[doc(alias = "cuCtxSetFlags", alias = "cuDevicePrimaryCtxSetFlags")]
    pub fn set_flags(&self, flags: ContextFlags) -> Result<()> {
        /// Every context reports `CU_CTX_MAP_HOST`, but that flag cannot be set.
        const MAP_HOST: u32 = 8;
        let flags = flags.checked()? | self.raw_flags()? & !(ContextFlags::all().bits() | MAP_HOST);
        let cu = self.raw_context().enter()?;
        // SAFETY: the context is current.
        unsafe {
            match self.is_primary() {
                true => call!(cu, cuDevicePrimaryCtxSetFlags_v2(self.device().as_raw(), flags)),
                false => call!(cu, cuCtxSetFlags(flags)),
            }
        }
    }

    fn raw_flags(&self) -> Result<u32> {
        let cu = self.raw_context().enter()?;
        // SAFETY: the pointer is to a live integer.
        out(|flags| unsafe { call!(cu, cuCtxGetFlags(flags)) })
    }

    /// Returns the current value of `limit`.
    ///
    /// Calls [`cuCtxGetLimit`](crate::sys::Driver::cuCtxGetLimit).
    #[doc(alias = "cuCtxGetLimit", alias = "get_limit")]
    pub fn limit(&self, limit: Limit) -> Result<usize> {
        let cu = self.raw_context().enter()?;
        // SAFETY: the pointer is to a live integer.
        out(|value| unsafe { call!(cu, cuCtxGetLimit(value, limit.0)) })
            .map_err(|error| error.prefix(format_args!("cannot read {limit:?}")))
    }

    /// Sets `limit` to `value`, which the driver may round.
    ///
    /// Calls [`cuCtxSetLimit`](crate::sys::Driver::cuCtxSetLimit).
    ///
    /// # Errors
    /// [`RefusedInCapture`](crate::ErrorKind::RefusedInCapture) while a stream is being captured,
    /// because the call may wait for the device.
    #[doc(alias = "cuCtxSetLimit")]
    pub fn set_limit(&self, limit: Limit, value: usize) -> Result<()> {
        // SAFETY: the context is current.
        self.0
            .while_none_captured(&|cu| unsafe { call!(cu, cuCtxSetLimit(limit.0, value)) })
            .map_err(|error| error.prefix(format_args!("cannot set {limit:?} to {value}")))
    }

    /// Sets the preference for L1 cache or shared memory, for kernels that have no
    /// [preference of their own](crate::Kernel::set_cache_config).
    ///
    /// Calls [`cuCtxSetCacheConfig`](crate::sys::Driver::cuCtxSetCacheConfig).
    #[doc(alias = "cuCtxSetCacheConfig")]
    pub fn set_cache_config(&self, config: CacheConfig) -> Result<()> {
        let cu = self.raw_context().enter()?;
        // SAFETY: the context is current.
        unsafe { call!(cu, cuCtxSetCacheConfig(config.as_raw())) }
    }

    /// Lets work in this context use `peer`'s buffers as if they were this context's own.
    ///
    /// This covers the buffers from `alloc`, `alloc_plain` and similar methods. Access is granted
    /// in one direction only, and enabling it again is not an error. Calls
    /// [`cuCtxEnablePeerAccess`](crate::sys::Driver::cuCtxEnablePeerAccess).
    ///
    /// ```
    /// # cudrive_emulator::install()?;
    /// let (near, far) = (cudrive::Context::new(0)?, cudrive::Context::new(1)?);
    /// near.enable_peer_access(&far)?;
    /// let mut buffer = far.create_stream()?.alloc::<u8>(64)?;
    /// near.create_stream()?.fill(&mut buffer, 7)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if [`Device::can_access_peer`] is false for
    /// the two GPUs.
    #[doc(alias = "cuCtxEnablePeerAccess")]
    pub fn enable_peer_access(&self, peer: &Self) -> Result<()> {
        let (own, other) = (self.device(), peer.device());
        if !own.can_access_peer(other)? {
            let (own, other) = (own.ordinal(), other.ordinal());
            let problem = format!("GPU {own} cannot address the memory of GPU {other} as a peer");
            bail!(Unsupported, "{problem}: copy instead");
        }
        let cu = self.raw_context().enter()?;
        // SAFETY: both contexts are live, and this one is current.
        match unsafe { call!(cu, cuCtxEnablePeerAccess(peer.as_raw(), 0)) } {
            Err(error) if error.has_code(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) => {}
            result => result?,
        }
        // Peer access does not cover memory pools.
        peer.0.pool.iter().try_for_each(|pool| pool.open_to(own))?;
        peer.raw_context().peers.add(self.raw_context());
        Ok(())
    }
}

//! A context's limits, flags and peers, and contexts of one's own.

use crate::base::error;
use crate::driver::{self, Ownership, RawContext, Relaxed, call, out, retry_once};
use crate::sys::{CUcontext, CUlimit, CUresult};
use crate::{CacheConfig, Context, Device, Result};

open_enum! {
    /// A size that [`Context::set_limit`] can change.
    #[doc(alias = "CUlimit")]
    Limit(CUlimit) {
        /// The bytes of stack for each thread.
        STACK_SIZE = CU_LIMIT_STACK_SIZE,
        /// The bytes of the buffer for `printf`. It is fixed once a kernel that prints has run.
        PRINTF_FIFO_SIZE = CU_LIMIT_PRINTF_FIFO_SIZE,
        /// The bytes of the heap for `malloc`. It is fixed once a kernel that allocates has run.
        MALLOC_HEAP_SIZE = CU_LIMIT_MALLOC_HEAP_SIZE,
        /// The launches from device code that can be outstanding.
        PENDING_LAUNCH_COUNT = CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT,
        /// The bytes that the L2 cache fetches at once, as a wish.
        MAX_L2_FETCH_GRANULARITY = CU_LIMIT_MAX_L2_FETCH_GRANULARITY,
        /// The bytes of L2 cache for what [persists](crate::Stream::set_persisting).
        PERSISTING_L2_CACHE_SIZE = CU_LIMIT_PERSISTING_L2_CACHE_SIZE,
    }
}

bitflags::bitflags! {
    /// Settings of a context. With none of the first three, the driver chooses how a thread waits.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    #[doc(alias = "CUctx_flags")]
    pub struct ContextFlags: u32 {
        /// A waiting thread spins, and wakes soonest.
        const SPIN = 1;
        /// A waiting thread gives way to others.
        const YIELD = 2;
        /// A waiting thread sleeps.
        const BLOCKING_SYNC = 4;
        /// Local memory that a kernel needed is kept for the next.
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

impl Context {
    /// A context of its own on the GPU with this ordinal. It shares no memory or settings with the
    /// primary one, and takes turns with that on the device.
    ///
    /// ```no_run
    /// use cudrive::{Context, ContextFlags, Limit};
    ///
    /// let ctx = Context::new_private(0, ContextFlags::BLOCKING_SYNC)?;
    /// ctx.set_limit(Limit::STACK_SIZE, 8192)?;
    /// # Ok::<(), cudrive::Error>(())
    /// ```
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

    /// Whether it is its device's primary context.
    pub fn is_primary(&self) -> bool {
        self.raw_context().is_primary()
    }

    /// Those of its settings that have a name here.
    #[doc(alias = "cuCtxGetFlags")]
    pub fn flags(&self) -> Result<ContextFlags> {
        self.raw_flags().map(ContextFlags::from_bits_truncate)
    }

    /// Changes those of its settings that have a name here, for other libraries too. For a context that
    /// is not primary, it needs a driver for CUDA 12.1.
    #[doc(alias = "cuCtxSetFlags", alias = "cuDevicePrimaryCtxSetFlags")]
    pub fn set_flags(&self, flags: ContextFlags) -> Result<()> {
        /// Every context reports that it maps host memory, which can't be set.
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

    /// One of its limits.
    #[doc(alias = "cuCtxGetLimit", alias = "get_limit")]
    pub fn limit(&self, limit: Limit) -> Result<usize> {
        let cu = self.raw_context().enter()?;
        // SAFETY: the pointer is to a live integer.
        out(|value| unsafe { call!(cu, cuCtxGetLimit(value, limit.0)) })
            .map_err(|error| error.prefix(format_args!("cannot read {limit:?}")))
    }

    /// Changes a limit, which the driver may round. It may wait for the device, and so is refused while a
    /// stream is being captured.
    #[doc(alias = "cuCtxSetLimit")]
    pub fn set_limit(&self, limit: Limit, value: usize) -> Result<()> {
        // SAFETY: the context is current.
        self.0
            .while_none_captured(|cu| unsafe { call!(cu, cuCtxSetLimit(limit.0, value)) })
            .map_err(|error| error.prefix(format_args!("cannot set {limit:?} to {value}")))
    }

    /// Asks for more cache or more shared memory, for kernels that have no [wish](crate::Kernel::set_cache_config).
    #[doc(alias = "cuCtxSetCacheConfig")]
    pub fn set_cache_config(&self, config: CacheConfig) -> Result<()> {
        let cu = self.raw_context().enter()?;
        // SAFETY: the context is current.
        unsafe { call!(cu, cuCtxSetCacheConfig(config.as_raw())) }
    }

    /// Lets this context's work use `peer`'s buffers from now on, as if they were its own: those from
    /// `alloc`, `alloc_plain` and the like. Doing it again is fine. It goes one way.
    ///
    /// ```
    /// # cudrive_emulator::install()?;
    /// let (near, far) = (cudrive::Context::new(0)?, cudrive::Context::new(1)?);
    /// near.enable_peer_access(&far)?;
    /// let mut buffer = far.create_stream()?.alloc::<u8>(64)?;
    /// near.create_stream()?.fill(&mut buffer, 7)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias = "cuCtxEnablePeerAccess")]
    pub fn enable_peer_access(&self, peer: &Self) -> Result<()> {
        let (own, other) = (self.device(), peer.device());
        if !own.can_access_peer(other)? {
            let (own, other) = (own.ordinal(), other.ordinal());
            let problem = format!("GPU {own} cannot address the memory of GPU {other} as a peer");
            return Err(error!(Unsupported, "{problem}: copy instead"));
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

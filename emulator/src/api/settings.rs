//! A context's flags and limits. They are checked and kept, and change nothing about how work runs.

use std::ffi::c_uint;

use cudrive_sys::{CUctx_flags, CUdevice, CUfunc_cache, CUlimit};

use super::Call;
use super::c_values::Out;
use super::device::PERSISTING_BYTES;
use crate::machine::{Settings, Status, fail};

const MOST_STACK_BYTES: usize = 512 << 10;
/// The driver sets this flag in every primary context.
const MAP_HOST: c_uint = CUctx_flags::CU_CTX_MAP_HOST.0;

pub(super) fn checked_flags(flags: c_uint) -> Status<c_uint> {
    let ways_to_wait = (flags & CUctx_flags::CU_CTX_SCHED_MASK.0).count_ones();
    match flags <= CUctx_flags::CU_CTX_FLAGS_MASK.0 && ways_to_wait <= 1 {
        true => Ok(flags),
        false => Err(fail!(CUDA_ERROR_INVALID_VALUE, "the flags {flags:#x} are not valid")),
    }
}

impl Call {
    fn settings(&mut self) -> Status<&mut Settings> {
        let slot = self.current()?.slot;
        Ok(&mut self.contexts[slot].settings)
    }

    pub(super) fn cuCtxGetFlags(&mut self, flags: Out<c_uint>) -> Status {
        let implied = if self.current()?.is_primary() { MAP_HOST } else { 0 };
        flags.set(self.settings()?.flags | implied)
    }

    pub(super) fn cuCtxSetFlags(&mut self, flags: c_uint) -> Status {
        self.settings()?.flags = checked_flags(flags)?;
        Ok(())
    }

    pub(super) fn cuDevicePrimaryCtxSetFlags_v2(
        &mut self,
        device: CUdevice,
        flags: c_uint,
    ) -> Status {
        let device = self.device(device)?;
        self.contexts[device].settings.flags = checked_flags(flags)?;
        Ok(())
    }

    pub(super) fn cuCtxGetCacheConfig(&mut self, config: Out<CUfunc_cache>) -> Status {
        config.set(CUfunc_cache(self.settings()?.cache_config))
    }

    pub(super) fn cuCtxSetCacheConfig(&mut self, config: CUfunc_cache) -> Status {
        config.name().ok_or_else(|| fail!(CUDA_ERROR_INVALID_VALUE))?;
        self.settings()?.cache_config = config.0;
        Ok(())
    }

    /// The limit's first value, and its largest.
    fn bounds(&self, limit: CUlimit) -> Status<(usize, usize)> {
        Ok(match limit {
            CUlimit::CU_LIMIT_STACK_SIZE => (1024, MOST_STACK_BYTES),
            CUlimit::CU_LIMIT_PRINTF_FIFO_SIZE => (1 << 20, usize::MAX),
            CUlimit::CU_LIMIT_MALLOC_HEAP_SIZE => (8 << 20, usize::MAX),
            CUlimit::CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT => (2048, usize::MAX),
            CUlimit::CU_LIMIT_MAX_L2_FETCH_GRANULARITY => (64, 128),
            CUlimit::CU_LIMIT_PERSISTING_L2_CACHE_SIZE if self.config.has_cache_policy() => {
                (0, PERSISTING_BYTES)
            }
            _ => return Err(fail!(CUDA_ERROR_UNSUPPORTED_LIMIT)),
        })
    }

    pub(super) fn cuCtxGetLimit(&mut self, value: Out<usize>, limit: CUlimit) -> Status {
        let (first, _) = self.bounds(limit)?;
        value.set(*self.settings()?.limits.get(&limit.0).unwrap_or(&first))
    }

    pub(super) fn cuCtxSetLimit(&mut self, limit: CUlimit, value: usize) -> Status {
        let (_, most) = self.bounds(limit)?;
        if value > most {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE, "{limit:?} is at most {most}"));
        }
        self.check_capture_modes()?;
        self.settings()?.limits.insert(limit.0, value);
        Ok(())
    }

    pub(super) fn cuCtxResetPersistingL2Cache(&mut self) -> Status {
        self.current().map(drop)
    }
}

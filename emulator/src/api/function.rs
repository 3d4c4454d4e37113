//! A function's attributes and occupancy. It uses no registers, so only threads and memory limit it.

use std::ffi::c_int;

use cudrive_sys::{CUfunc_cache, CUfunction_attribute, CUoccupancyB2DSize};

use super::Call;
use super::c_values::{Handle, Out};
use super::device::SHARED_BYTES_OPT_IN;
use super::launch::most_threads;
use crate::machine::{Id, LoadedFunction, Status, fail};
use crate::ptx::Function;

/// What a multiprocessor has, and what the driver takes of its shared memory for each block.
const RESIDENT_THREADS: usize = 2048;
const RESIDENT_BLOCKS: usize = 32;
const RESERVED_SHARED_BYTES: usize = 1024;
const RESIDENT_SHARED_BYTES: usize = SHARED_BYTES_OPT_IN + RESERVED_SHARED_BYTES;

fn name_of(attribute: CUfunction_attribute) -> Status<&'static str> {
    let name = attribute.name().and_then(|name| name.strip_prefix("CU_FUNC_ATTRIBUTE_"));
    name.filter(|&name| name != "MAX").ok_or_else(|| fail!(CUDA_ERROR_INVALID_VALUE))
}

impl Call {
    pub(super) fn code_of(&mut self, id: Id) -> Status<&Function> {
        let kernel = self.get::<LoadedFunction>(id)?.kernel;
        let kernel = &self.kernels[&kernel];
        Ok(&kernel.module.functions[kernel.index])
    }

    fn thread_limit(&mut self, id: Id) -> Status<usize> {
        Ok(most_threads(self.code_of(id)?) as usize)
    }

    pub(super) fn cuFuncGetAttribute(
        &mut self,
        value: Out<c_int>,
        attribute: CUfunction_attribute,
        Handle(id): Handle,
    ) -> Status {
        let threads = self.thread_limit(id)?;
        let code = self.code_of(id)?;
        let (cluster, needs_cluster) =
            (code.required_cluster.unwrap_or_default(), code.needs_cluster);
        let function = &self.functions[&id];
        value.set(match name_of(attribute)? {
            "MAX_THREADS_PER_BLOCK" => threads as c_int,
            "SHARED_SIZE_BYTES" => function.static_shared_bytes as c_int,
            "MAX_DYNAMIC_SHARED_SIZE_BYTES" => function.max_dynamic_shared_bytes as c_int,
            "PREFERRED_SHARED_MEMORY_CARVEOUT" => function.carveout,
            "PTX_VERSION" => self.kernels[&function.kernel].module.target as c_int,
            "BINARY_VERSION" => self.config.architecture as c_int,
            "CLUSTER_SIZE_MUST_BE_SET" => needs_cluster.into(),
            "REQUIRED_CLUSTER_WIDTH" => cluster[0] as c_int,
            "REQUIRED_CLUSTER_HEIGHT" => cluster[1] as c_int,
            "REQUIRED_CLUSTER_DEPTH" => cluster[2] as c_int,
            "NON_PORTABLE_CLUSTER_SIZE_ALLOWED" => function.allows_large_clusters.into(),
            "CLUSTER_SCHEDULING_POLICY_PREFERENCE" => function.cluster_scheduling_policy,
            // It has no such resource or feature.
            _ => 0,
        })
    }

    pub(super) fn cuFuncSetAttribute(
        &mut self,
        Handle(id): Handle,
        attribute: CUfunction_attribute,
        value: c_int,
    ) -> Status {
        let function = self.get::<LoadedFunction>(id)?;
        let most_shared = SHARED_BYTES_OPT_IN.saturating_sub(function.static_shared_bytes) as c_int;
        match name_of(attribute)? {
            "MAX_DYNAMIC_SHARED_SIZE_BYTES" if (0..=most_shared).contains(&value) => {
                function.max_dynamic_shared_bytes = value as usize
            }
            "PREFERRED_SHARED_MEMORY_CARVEOUT" if (-1..=100).contains(&value) => {
                function.carveout = value
            }
            "NON_PORTABLE_CLUSTER_SIZE_ALLOWED" => function.allows_large_clusters = value != 0,
            "CLUSTER_SCHEDULING_POLICY_PREFERENCE" if (0..=2).contains(&value) => {
                function.cluster_scheduling_policy = value
            }
            name if name.starts_with("REQUIRED_CLUSTER") => {
                return Err(fail!(
                    CUDA_ERROR_NOT_SUPPORTED,
                    "the emulator does not implement setting {name}"
                ));
            }
            _ => return Err(fail!(CUDA_ERROR_INVALID_VALUE)),
        }
        Ok(())
    }

    pub(super) fn cuFuncSetCacheConfig(
        &mut self,
        Handle(id): Handle,
        config: CUfunc_cache,
    ) -> Status {
        self.get::<LoadedFunction>(id)?;
        config.name().map(drop).ok_or_else(|| fail!(CUDA_ERROR_INVALID_VALUE))
    }

    pub(super) fn resident_blocks(
        &mut self,
        id: Id,
        threads: usize,
        shared_bytes: usize,
    ) -> Status<usize> {
        let (limit, function) = (self.thread_limit(id)?, &self.functions[&id]);
        if threads > limit || shared_bytes > function.max_dynamic_shared_bytes {
            return Ok(0);
        }
        let by_memory = RESIDENT_SHARED_BYTES
            / (shared_bytes + function.static_shared_bytes + RESERVED_SHARED_BYTES);
        Ok((RESIDENT_THREADS / threads.next_multiple_of(32)).min(by_memory).min(RESIDENT_BLOCKS))
    }

    pub(super) fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
        &mut self,
        blocks: Out<c_int>,
        Handle(id): Handle,
        threads: c_int,
        shared_bytes: usize,
    ) -> Status {
        blocks.set(self.resident_blocks(id, positive(threads)?, shared_bytes)? as c_int)
    }

    pub(super) fn cuOccupancyMaxPotentialBlockSize(
        &mut self,
        blocks: Out<c_int>,
        threads: Out<c_int>,
        Handle(id): Handle,
        sizer: CUoccupancyB2DSize,
        shared_bytes: usize,
        limit: c_int,
    ) -> Status {
        if sizer.is_some() {
            return Err(fail!(
                CUDA_ERROR_NOT_SUPPORTED,
                "the emulator does not implement a function for the memory"
            ));
        }
        let (largest, mut best) =
            (self.thread_limit(id)?.min(positive(limit).unwrap_or(usize::MAX)), (0, 0));
        for size in (1..=largest).rev().filter(|size| size % 32 == 0 || *size == largest) {
            let count = self.resident_blocks(id, size, shared_bytes)?;
            best = if count * size > best.0 * best.1 { (count, size) } else { best };
        }
        blocks.set(best.0 as c_int).and(threads.set(best.1 as c_int))
    }

    pub(super) fn cuOccupancyAvailableDynamicSMemPerBlock(
        &mut self,
        bytes: Out<usize>,
        Handle(id): Handle,
        blocks: c_int,
        threads: c_int,
    ) -> Status {
        if self.resident_blocks(id, positive(threads)?, 0)? < positive(blocks)? {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE));
        }
        let function = &self.functions[&id];
        let share = RESIDENT_SHARED_BYTES / blocks as usize
            - RESERVED_SHARED_BYTES
            - function.static_shared_bytes;
        bytes.set(share.min(function.max_dynamic_shared_bytes))
    }
}

fn positive(count: c_int) -> Status<usize> {
    usize::try_from(count)
        .ok()
        .filter(|&count| count > 0)
        .ok_or_else(|| fail!(CUDA_ERROR_INVALID_VALUE))
}

//! Launching kernels, and their limits.

use std::ffi::{c_uint, c_void};
use std::sync::Arc;

use cudrive_sys::{CUlaunchAttributeID, CUlaunchConfig, CUstream};

use super::Call;
use super::c_values::{Handle, required};
use super::device::{MAX_BLOCK, MAX_GRID, MAX_THREADS};
use crate::machine::{Action, Id, LoadedFunction, Status, fail};
use crate::ptx::{Function, Launch};

pub(super) fn most_threads(kernel: &Function) -> u32 {
    let required =
        kernel.required_block.map(|block| block.into_iter().fold(1, u32::saturating_mul));
    kernel.max_threads.or(required).unwrap_or(MAX_THREADS).min(MAX_THREADS)
}

impl Call {
    /// A priority and a programmatic dependency only allow other schedules, so they change nothing here.
    pub(super) unsafe fn cuLaunchKernelEx(
        &mut self,
        config: Option<&CUlaunchConfig>,
        function: Handle,
        params: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) -> Status {
        use CUlaunchAttributeID as A;
        let c = required(config)?;
        // SAFETY: the caller gives that many attributes, and a pointer to each of the kernel's arguments.
        unsafe {
            let harmless = [
                A::CU_LAUNCH_ATTRIBUTE_IGNORE,
                A::CU_LAUNCH_ATTRIBUTE_PRIORITY,
                A::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            ];
            if let Some(id) = (0..c.numAttrs as usize)
                .map(|index| (*c.attrs.add(index)).id)
                .find(|id| !harmless.contains(id))
            {
                return Err(fail!(
                    CUDA_ERROR_NOT_SUPPORTED,
                    "the emulator does not implement {id:?}"
                ));
            }
            self.cuLaunchKernel(
                function,
                c.gridDimX,
                c.gridDimY,
                c.gridDimZ,
                c.blockDimX,
                c.blockDimY,
                c.blockDimZ,
                c.sharedMemBytes,
                c.hStream,
                params,
                extra,
            )
        }
    }

    pub(super) unsafe fn cuLaunchKernel(
        &mut self,
        Handle(function): Handle,
        grid_x: c_uint,
        grid_y: c_uint,
        grid_z: c_uint,
        block_x: c_uint,
        block_y: c_uint,
        block_z: c_uint,
        shared_bytes: c_uint,
        stream: CUstream,
        params: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) -> Status {
        let stream = self.stream_for_work(stream)?;
        if !extra.is_null() {
            return Err(fail!(
                CUDA_ERROR_NOT_SUPPORTED,
                "the emulator does not implement the `extra` form of arguments"
            ));
        }
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        // SAFETY: the caller gives a pointer to each of the kernel's arguments.
        let prepared =
            unsafe { self.prepare(function, grid, block, shared_bytes as usize, params) };
        // A launch that fails takes its capture with it.
        let (name, action) = prepared.inspect_err(|_| _ = self.check_not_captured(stream))?;
        self.issue(stream, name, action)
    }

    /// # Safety
    /// `params` is null, or points to a pointer to each of the kernel's arguments.
    pub(super) unsafe fn prepare(
        &mut self,
        id: Id,
        grid: [u32; 3],
        block: [u32; 3],
        dynamic_shared_bytes: usize,
        params: *mut *mut c_void,
    ) -> Status<(String, Action)> {
        let id = if self.kernels.contains_key(&id) { self.function_of(id)? } else { id };
        let own = self.get::<LoadedFunction>(id)?.context;
        self.check_current("the function", own)?;
        let function = &self.functions[&id];
        let kernel = &self.kernels[&function.kernel];
        let code = &kernel.module.functions[kernel.index];

        let within = |size: [u32; 3], limit: [u32; 3]| {
            size.into_iter().zip(limit).all(|(size, limit)| (1..=limit).contains(&size))
        };
        let obstacle = if !within(grid, MAX_GRID) {
            format!("the grid {grid:?} is empty or exceeds {MAX_GRID:?}")
        } else if !within(block, MAX_BLOCK) || block.iter().product::<u32>() > most_threads(code) {
            format!(
                "the block {block:?} is empty, or exceeds {MAX_BLOCK:?} or {} threads",
                most_threads(code)
            )
        } else if let Some(required) = code.required_block.filter(|&required| required != block) {
            format!("the kernel requires the block {required:?}")
        } else if dynamic_shared_bytes > function.max_dynamic_shared_bytes {
            format!(
                "{dynamic_shared_bytes} bytes of dynamic shared memory exceed {}",
                function.max_dynamic_shared_bytes
            )
        } else if params.is_null() && !code.params.is_empty() {
            "the kernel has parameters, and got no arguments".to_owned()
        } else {
            String::new()
        };
        if !obstacle.is_empty() {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE, "{obstacle}"));
        }

        let mut block_of_params =
            vec![0; code.params.last().map_or(0, |last| last.offset + last.size)];
        for (index, param) in code.params.iter().enumerate() {
            let target = block_of_params[param.offset..].as_mut_ptr();
            // SAFETY: as the caller promises, and the block has room for each parameter.
            unsafe {
                target.copy_from_nonoverlapping((*params.add(index)).cast::<u8>(), param.size)
            };
        }
        let launch = Launch {
            module: kernel.module.clone(),
            kernel: kernel.index,
            addresses: function.addresses.clone(),
            grid,
            block,
            static_shared_bytes: function.static_shared_bytes,
            dynamic_shared_bytes,
            params: block_of_params,
        };
        Ok((
            format!("kernel `{}`", code.name),
            Action::Kernel { launch: Arc::new(launch), library: kernel.library, function: id },
        ))
    }
}

//! Launching kernels, and their limits.

use std::ffi::{c_uint, c_void};
use std::sync::Arc;

use cudrive_sys::{CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig, CUstream};

use super::Call;
use super::attributes::read_config;
use super::c_values::{Handle, required};
use super::device::{MAX_BLOCK, MAX_GRID, MAX_THREADS};
use crate::machine::{Action, Attributes, Id, LoadedFunction, Status, fail};
use crate::ptx::{Function, Launch};

pub(super) fn most_threads(kernel: &Function) -> u32 {
    let required =
        kernel.required_block.map(|block| block.into_iter().fold(1, u32::saturating_mul));
    kernel.max_threads.or(required).unwrap_or(MAX_THREADS).min(MAX_THREADS)
}

/// The pointers to arguments that a launch gives as one buffer, if it does.
///
/// # Safety
/// `extra` is null, or a list of keys and values that ends with a null key.
unsafe fn unpack(extra: *mut *mut c_void, kernel: &Function) -> Status<Option<Vec<*mut c_void>>> {
    const BUFFER: usize = 1;
    const SIZE: usize = 2;
    // SAFETY: as the caller promises. The size's value points to a size.
    let (buffer, size) = unsafe {
        let pairs =
            (0..).step_by(2).take_while(|&at| !extra.is_null() && !(*extra.add(at)).is_null());
        let value = |key: usize| {
            pairs.clone().find(|&at| (*extra.add(at)).addr() == key).map(|at| *extra.add(at + 1))
        };
        (value(BUFFER), value(SIZE).and_then(|size| size.cast::<usize>().as_ref().copied()))
    };
    let needed = kernel.params.last().map_or(0, |last| last.offset + last.size);
    if buffer.is_some() && size.is_none_or(|size| size < needed) {
        return Err(fail!(CUDA_ERROR_INVALID_VALUE, "the kernel has {needed} bytes of parameters"));
    }
    Ok(buffer.map(|buffer| {
        kernel.params.iter().map(|param| buffer.wrapping_byte_add(param.offset)).collect()
    }))
}

impl Call {
    /// A programmatic dependency only allows an earlier start, so the kernel waits as any other does.
    pub(super) unsafe fn cuLaunchKernelEx(
        &mut self,
        config: Option<&CUlaunchConfig>,
        Handle(function): Handle,
        params: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) -> Status {
        let config = required(config)?;
        let stream = self.stream_for_work(config.hStream)?;
        let mut attributes = self.streams[&stream].attributes;
        let grid = [config.gridDimX, config.gridDimY, config.gridDimZ];
        let block = [config.blockDimX, config.blockDimY, config.blockDimZ];
        // SAFETY: the caller gives that many attributes, and a pointer to each of the kernel's arguments.
        let prepared = unsafe {
            read_config(config, &mut attributes).and_then(|is_programmatic| {
                let function = self.loaded(function)?;
                let mut unpacked = unpack(extra, self.code_of(function)?)?;
                let params = unpacked.as_mut().map_or(params, |pointers| pointers.as_mut_ptr());
                // Unlike a node that is built, a captured one shows what the kernel and the driver chose.
                attributes.cluster =
                    attributes.cluster.or(self.code_of(function)?.required_cluster);
                attributes.scheduling_policy = attributes.scheduling_policy.max(1);
                let (name, action) = self.prepare(
                    function,
                    grid,
                    block,
                    config.sharedMemBytes as usize,
                    attributes,
                    params,
                )?;
                self.check_attributes(&action).map(|()| (name, action, is_programmatic))
            })
        };
        // A launch that fails takes its capture with it.
        let (name, action, is_programmatic) =
            prepared.inspect_err(|_| _ = self.check_not_captured(stream))?;
        self.issue(stream, name, action)?;
        if is_programmatic && let Some(member) = self.membership(stream)? {
            self.make_edges_programmatic(member.frontier[0]);
        }
        Ok(())
    }

    pub(super) unsafe fn cuLaunchKernel(
        &mut self,
        function: Handle,
        gridDimX: c_uint,
        gridDimY: c_uint,
        gridDimZ: c_uint,
        blockDimX: c_uint,
        blockDimY: c_uint,
        blockDimZ: c_uint,
        sharedMemBytes: c_uint,
        hStream: CUstream,
        params: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) -> Status {
        let config = CUlaunchConfig {
            gridDimX,
            gridDimY,
            gridDimZ,
            blockDimX,
            blockDimY,
            blockDimZ,
            sharedMemBytes,
            hStream,
            ..Default::default()
        };
        // SAFETY: the caller's promise is the same.
        unsafe { self.cuLaunchKernelEx(Some(&config), function, params, extra) }
    }

    pub(super) unsafe fn cuLaunchCooperativeKernel(
        &mut self,
        function: Handle,
        gridDimX: c_uint,
        gridDimY: c_uint,
        gridDimZ: c_uint,
        blockDimX: c_uint,
        blockDimY: c_uint,
        blockDimZ: c_uint,
        sharedMemBytes: c_uint,
        hStream: CUstream,
        params: *mut *mut c_void,
    ) -> Status {
        let mut cooperative = CUlaunchAttribute {
            id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
            ..Default::default()
        };
        cooperative.value.cooperative = 1;
        let config = CUlaunchConfig {
            gridDimX,
            gridDimY,
            gridDimZ,
            blockDimX,
            blockDimY,
            blockDimZ,
            sharedMemBytes,
            hStream,
            attrs: &raw mut cooperative,
            numAttrs: 1,
        };
        // SAFETY: the caller's promise is the same.
        unsafe { self.cuLaunchKernelEx(Some(&config), function, params, std::ptr::null_mut()) }
    }

    /// # Safety
    /// `params` is null, or points to a pointer to each of the kernel's arguments.
    pub(super) unsafe fn prepare(
        &mut self,
        id: Id,
        grid: [u32; 3],
        block: [u32; 3],
        dynamic_shared_bytes: usize,
        attributes: Attributes,
        params: *mut *mut c_void,
    ) -> Status<(String, Action)> {
        let id = self.loaded(id)?;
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
            extents: super::extents::declared(),
        };
        Ok((
            format!("kernel `{}`", code.name),
            Action::Kernel {
                launch: Arc::new(launch),
                library: kernel.library,
                function: id,
                attributes,
            },
        ))
    }
}

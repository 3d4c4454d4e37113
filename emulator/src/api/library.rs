//! Libraries, their kernels and their variables.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_uint, c_void};
use std::sync::Arc;

use cudrive_sys::*;

use super::c_values::{Handle, Out, Text, required, write_text};
use super::device::SHARED_BYTES;
use super::{Call, image};
use crate::machine::{Id, Kernel, Kind, Library, LoadedFunction, Status, fail};
use crate::ptx::{self, Initial, Module, Space, Variable};

/// The buffer for errors among JIT options, and its size.
///
/// # Safety
/// Both arrays have `count` entries.
pub(super) unsafe fn error_log(
    keys: *mut CUjit_option,
    values: *mut *mut c_void,
    count: c_uint,
) -> Option<(*mut c_char, usize)> {
    // SAFETY: as the caller promises.
    let option = |key| unsafe {
        (0..count as usize).find(|&at| *keys.add(at) == key).map(|at| *values.add(at))
    };
    let size = option(CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)?.addr() as u32 as usize;
    Some((option(CUjit_option::CU_JIT_ERROR_LOG_BUFFER)?.cast(), size))
}

impl Call {
    pub(super) unsafe fn cuLibraryLoadData(
        &mut self,
        library: Out<CUlibrary>,
        code: *const c_void,
        keys: *mut CUjit_option,
        values: *mut *mut c_void,
        count: c_uint,
        _library_keys: *mut CUlibraryOption,
        _library_values: *mut *mut c_void,
        _library_count: c_uint,
    ) -> Status {
        required(Some(()).filter(|()| !library.is_null()))?;
        // SAFETY: the caller's promise is the same.
        library.set_handle(unsafe { self.load_library(code, keys, values, count) }?)
    }

    /// # Safety
    /// `code` is null or a whole image, the arrays have `count` options, and a log has its stated size.
    pub(super) unsafe fn load_library(
        &mut self,
        code: *const c_void,
        keys: *mut CUjit_option,
        values: *mut *mut c_void,
        count: c_uint,
    ) -> Status<Id> {
        required(Some(()).filter(|()| !code.is_null()))?;
        // SAFETY: as the caller promises.
        let module = unsafe {
            let module = image::ptx_of(code.cast(), self.config.architecture)
                .and_then(|text| image::compile(&text, &self.config))
                .map(Arc::new);
            if let (Err(failure), Some((buffer, size))) = (&module, error_log(keys, values, count))
            {
                write_text(buffer, size, &failure.1)?;
            }
            module
        };
        let id = self.libraries.add(Library {
            module: module.clone(),
            instances: BTreeMap::new(),
            kernels: Vec::new(),
        });
        for module in module.iter() {
            for (index, kernel) in module.kernels() {
                let name = CString::new(&*kernel.name).unwrap_or_default();
                let kernel = self.kernels.add(Kernel {
                    library: id,
                    module: module.clone(),
                    index,
                    name,
                    functions: BTreeMap::new(),
                });
                self.get::<Library>(id)?.kernels.push(kernel);
            }
        }
        Ok(id)
    }

    pub(super) fn cuLibraryUnload(&mut self, Handle(id): Handle) -> Status {
        self.check_capture_modes().and_then(|()| self.unload(id))
    }

    pub(super) fn unload(&mut self, id: Id) -> Status {
        let contexts: Vec<_> = self.get::<Library>(id)?.instances.keys().copied().collect();
        contexts.into_iter().for_each(|context| self.drain(context));
        let library = self.take::<Library>(id)?;
        for kernel in library.kernels {
            for function in self.take::<Kernel>(kernel)?.functions.into_values() {
                self.functions.remove(&function);
            }
        }
        for address in library.instances.into_values().flatten() {
            self.memory.release(address);
            self.memory.remove(address, "cuLibraryUnload");
        }
        Ok(())
    }

    /// The library's module, and the addresses of its global variables in the current context.
    fn instance(&mut self, id: Id) -> Status<(Arc<Module>, Vec<u64>)> {
        let context = self.current()?;
        let library = self.get::<Library>(id)?;
        let module = library.module.clone()?;
        if let Some(addresses) = library.instances.get(&context) {
            return Ok((module, addresses.clone()));
        }
        let place = |variable: &Variable| match variable.space {
            Space::Global => self.allocate(variable.size, Kind::Variable),
            _ => Ok(0),
        };
        let addresses = module.variables.iter().map(place).collect::<Status<Vec<u64>>>()?;
        for (variable, address) in module.variables.iter().zip(&addresses) {
            let Some(block) = self.memory.blocks.get(address) else { continue };
            // SAFETY: the block was just made with this size, and nothing else knows of it.
            let bytes = unsafe { std::slice::from_raw_parts_mut(block.start(), variable.size) };
            bytes.fill(0);
            for (element, initial) in bytes.chunks_mut(variable.width).zip(&variable.initial) {
                let bits = match *initial {
                    Initial::Bits(bits) => bits,
                    Initial::Variable(index, offset) => addresses[index] + offset,
                    Initial::Function(index) => ptx::function_address(index),
                };
                element.copy_from_slice(&bits.to_le_bytes()[..element.len()]);
            }
        }
        self.get::<Library>(id)?.instances.insert(context, addresses.clone());
        Ok((module, addresses))
    }

    pub(super) fn cuLibraryGetModule(
        &mut self,
        module: Out<CUmodule>,
        Handle(id): Handle,
    ) -> Status {
        self.instance(id).and_then(|_| module.set_handle(id))
    }

    pub(super) fn cuLibraryGetGlobal(
        &mut self,
        address: Out<CUdeviceptr>,
        bytes: Out<usize>,
        Handle(id): Handle,
        Text(name): Text<'_>,
    ) -> Status {
        let (module, addresses) = self.instance(id)?;
        let is_wanted = |(variable, _): &(&Variable, u64)| {
            variable.space == Space::Global && variable.name.as_bytes() == name.to_bytes()
        };
        let (variable, start) = module
            .variables
            .iter()
            .zip(addresses)
            .find(is_wanted)
            .ok_or_else(|| fail!(CUDA_ERROR_NOT_FOUND))?;
        address.offer(start);
        bytes.offer(variable.size);
        Ok(())
    }

    /// A managed variable is an ordinary one here, so the host can't reach it.
    pub(super) fn cuLibraryGetManaged(
        &mut self,
        address: Out<CUdeviceptr>,
        bytes: Out<usize>,
        library: Handle,
        name: Text<'_>,
    ) -> Status {
        let is_it = |variable: &Variable| {
            variable.is_managed && variable.name.as_bytes() == name.0.to_bytes()
        };
        match self.instance(library.0)?.0.variables.iter().any(is_it) {
            true => self.cuLibraryGetGlobal(address, bytes, library, name),
            false => Err(fail!(CUDA_ERROR_NOT_FOUND)),
        }
    }

    pub(super) fn cuLibraryGetUnifiedFunction(
        &mut self,
        address: Out<*mut c_void>,
        Handle(id): Handle,
        Text(name): Text<'_>,
    ) -> Status {
        let module = self.instance(id)?.0;
        if !module.functions.iter().any(|function| function.is_unified) {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE, "the library has no unified functions"));
        }
        let index = module.functions.iter().position(|function| {
            function.is_unified && function.name.as_bytes() == name.to_bytes()
        });
        address.set_handle(
            ptx::function_address(index.ok_or_else(|| fail!(CUDA_ERROR_NOT_FOUND))?) as usize
        )
    }

    pub(super) fn kernels_of(&mut self, id: Id) -> Status<Vec<Id>> {
        let library = self.get::<Library>(id)?;
        library.module.clone().map(|_| library.kernels.clone())
    }

    pub(super) fn cuLibraryGetKernel(
        &mut self,
        kernel: Out<CUkernel>,
        Handle(id): Handle,
        Text(name): Text<'_>,
    ) -> Status {
        kernel.set_handle(self.kernel_named(id, name)?)
    }

    pub(super) fn kernel_named(&mut self, library: Id, name: &CStr) -> Status<Id> {
        let found = self
            .kernels_of(library)?
            .into_iter()
            .find(|kernel| *self.kernels[kernel].name == *name);
        found.ok_or_else(|| fail!(CUDA_ERROR_NOT_FOUND))
    }

    pub(super) fn cuLibraryGetKernelCount(
        &mut self,
        count: Out<c_uint>,
        Handle(id): Handle,
    ) -> Status {
        count.set(self.kernels_of(id)?.len() as c_uint)
    }

    pub(super) unsafe fn cuLibraryEnumerateKernels(
        &mut self,
        kernels: *mut CUkernel,
        room: c_uint,
        Handle(id): Handle,
    ) -> Status {
        for (index, kernel) in self.kernels_of(id)?.into_iter().take(room as usize).enumerate() {
            // SAFETY: the caller gives room for that many.
            unsafe { kernels.add(index).write(std::ptr::without_provenance_mut(kernel)) };
        }
        Ok(())
    }

    pub(super) fn cuKernelGetName(
        &mut self,
        name: Out<*const c_char>,
        Handle(id): Handle,
    ) -> Status {
        name.set(self.get::<Kernel>(id)?.name.as_ptr())
    }

    pub(super) fn cuFuncGetName(&mut self, name: Out<*const c_char>, Handle(id): Handle) -> Status {
        let kernel = self.get::<LoadedFunction>(id)?.kernel;
        self.cuKernelGetName(name, Handle(kernel))
    }

    pub(super) fn cuFuncGetParamInfo(
        &mut self,
        Handle(id): Handle,
        index: usize,
        offset: Out<usize>,
        size: Out<usize>,
    ) -> Status {
        let kernel = self.get::<LoadedFunction>(id)?.kernel;
        self.cuKernelGetParamInfo(Handle(kernel), index, offset, size)
    }

    pub(super) fn cuKernelGetFunction(
        &mut self,
        function: Out<CUfunction>,
        Handle(id): Handle,
    ) -> Status {
        function.set_handle(self.function_of(id)?)
    }

    /// The function that `id` names. A launch may name a kernel instead.
    pub(super) fn loaded(&mut self, id: Id) -> Status<Id> {
        if self.kernels.contains_key(&id) { self.function_of(id) } else { Ok(id) }
    }

    fn function_of(&mut self, id: Id) -> Status<Id> {
        let context = self.current()?;
        let &mut Kernel { library, index, ref functions, .. } = self.get::<Kernel>(id)?;
        if let Some(&function) = functions.get(&context) {
            return Ok(function);
        }
        let (module, mut addresses) = self.instance(library)?;
        let (offsets, static_shared_bytes) = module.shared_layout(index);
        offsets.into_iter().for_each(|(variable, offset)| addresses[variable] = offset);
        let max_dynamic_shared_bytes = SHARED_BYTES.saturating_sub(static_shared_bytes);
        let function = self.functions.add(LoadedFunction {
            context,
            kernel: id,
            addresses,
            static_shared_bytes,
            max_dynamic_shared_bytes,
            carveout: -1,
            allows_large_clusters: false,
            cluster_scheduling_policy: 0,
        });
        self.get::<Kernel>(id)?.functions.insert(context, function);
        Ok(function)
    }

    pub(super) fn cuKernelGetParamInfo(
        &mut self,
        Handle(id): Handle,
        index: usize,
        offset: Out<usize>,
        size: Out<usize>,
    ) -> Status {
        self.current()?;
        let kernel = self.get::<Kernel>(id)?;
        let param = kernel.module.functions[kernel.index].params.get(index);
        let param = param.ok_or_else(|| {
            fail!(CUDA_ERROR_INVALID_VALUE, "the kernel has no parameter {index}")
        })?;
        size.offer(param.size);
        offset.set(param.offset)
    }
}

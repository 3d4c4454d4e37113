//! Modules. Each is a library that is compiled and loaded at once, and has that library's handle.

use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;

use cudrive_sys::*;

use super::Call;
use super::c_values::{Handle, Out, Text};
use crate::machine::{Id, Kernel, LoadedFunction, Status, fail};

impl Call {
    pub(super) unsafe fn cuModuleLoadDataEx(
        &mut self,
        module: Out<CUmodule>,
        image: *const c_void,
        count: c_uint,
        keys: *mut CUjit_option,
        values: *mut *mut c_void,
    ) -> Status {
        self.current()?;
        // SAFETY: the caller gives a whole image, and arrays of `count` options.
        let id = unsafe { self.load_library(image, keys, values, count) }?;
        self.cuLibraryGetModule(module, Handle(id)).inspect_err(|_| _ = self.unload(id))
    }

    pub(super) unsafe fn cuModuleLoadData(
        &mut self,
        module: Out<CUmodule>,
        image: *const c_void,
    ) -> Status {
        // SAFETY: the caller gives a whole image.
        unsafe { self.cuModuleLoadDataEx(module, image, 0, null_mut(), null_mut()) }
    }

    pub(super) unsafe fn cuModuleLoadFatBinary(
        &mut self,
        module: Out<CUmodule>,
        image: *const c_void,
    ) -> Status {
        // SAFETY: the caller gives a whole image.
        unsafe { self.cuModuleLoadData(module, image) }
    }

    pub(super) fn cuModuleLoad(&mut self, module: Out<CUmodule>, Text(path): Text<'_>) -> Status {
        let path = path.to_string_lossy();
        let mut image = std::fs::read(&*path)
            .map_err(|reason| fail!(CUDA_ERROR_FILE_NOT_FOUND, "cannot read {path:?}: {reason}"))?;
        super::image::make_whole(&mut image)?;
        // SAFETY: it was just made whole.
        unsafe { self.cuModuleLoadData(module, image.as_ptr().cast()) }
    }

    pub(super) fn cuModuleUnload(&mut self, module: Handle) -> Status {
        self.cuLibraryUnload(module)
    }

    pub(super) fn cuModuleGetFunction(
        &mut self,
        function: Out<CUfunction>,
        Handle(id): Handle,
        Text(name): Text<'_>,
    ) -> Status {
        let kernel = self.kernel_named(id, name)?;
        function.set_handle(self.loaded(kernel)?)
    }

    pub(super) fn cuModuleGetGlobal_v2(
        &mut self,
        address: Out<CUdeviceptr>,
        bytes: Out<usize>,
        module: Handle,
        name: Text<'_>,
    ) -> Status {
        self.cuLibraryGetGlobal(address, bytes, module, name)
    }

    pub(super) fn cuModuleGetFunctionCount(
        &mut self,
        count: Out<c_uint>,
        module: Handle,
    ) -> Status {
        self.cuLibraryGetKernelCount(count, module)
    }

    pub(super) unsafe fn cuModuleEnumerateFunctions(
        &mut self,
        functions: *mut CUfunction,
        room: c_uint,
        Handle(id): Handle,
    ) -> Status {
        for (index, kernel) in self.kernels_of(id)?.into_iter().take(room as usize).enumerate() {
            let function = std::ptr::without_provenance_mut(self.loaded(kernel)?);
            // SAFETY: the caller gives room for that many.
            unsafe { functions.add(index).write(function) };
        }
        Ok(())
    }

    pub(super) fn cuModuleGetLoadingMode(&mut self, mode: Out<CUmoduleLoadingMode>) -> Status {
        mode.set(CUmoduleLoadingMode::CU_MODULE_LAZY_LOADING)
    }

    pub(super) fn cuFuncGetModule(&mut self, module: Out<CUmodule>, Handle(id): Handle) -> Status {
        let kernel: Id = self.get::<LoadedFunction>(id)?.kernel;
        module.set_handle(self.get::<Kernel>(kernel)?.library)
    }
}

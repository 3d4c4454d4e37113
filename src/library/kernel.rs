//! One entry point of a library.

use std::ffi::{CStr, CString, c_char, c_int};
use std::fmt;
use std::sync::Arc;

use super::{Library, Param, ValueClass, suggest};
use crate::driver::{Raw, call, failure, lock, out, process};
use crate::error::error;
use crate::order::Kept;
use crate::sys::{
    CUfunc_st, CUfunction, CUfunction_attribute, CUkern_st, CUkernel, CUresult, Driver, Function,
};
use crate::{Context, ErrorKind, Result};

/// A function that can be launched. It is cheap to clone, and keeps its library loaded.
#[derive(Clone)]
#[doc(alias = "CUkernel", alias = "CUfunction", alias = "CudaFunction")]
pub struct Kernel {
    signature: Arc<Signature>,
    library: Library,
}

/// What was looked up once about a kernel. It does not keep the library loaded.
pub(crate) struct Signature {
    pub name: String,
    raw: Raw<CUkern_st>,
    /// Launching through this, the kernel's form in its library's context, is faster.
    function: Raw<CUfunc_st>,
    pub params: Result<Vec<Param>>,
}

impl Library {
    /// The kernel with this name: the mangled one, unless it was declared `extern "C"`.
    ///
    /// The first request may wait for the device. Later ones are answered from a cache.
    #[doc(alias = "cuLibraryGetKernel", alias = "load_function")]
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        process::check_usable()?;
        let cached = lock(&self.shared.kernels).get(name).cloned();
        let signature = match cached {
            Some(signature) => signature,
            None => {
                let found = Arc::new(self.look_up(name)?);
                lock(&self.shared.kernels).entry(name.to_owned()).or_insert(found).clone()
            }
        };
        Ok(Kernel { signature, library: self.clone() })
    }

    fn look_up(&self, name: &str) -> Result<Signature> {
        let cu = self.context.core().enter_relaxed()?;
        let found = CString::new(name).map_err(|_| error!(NotFound, "")).and_then(|name| {
            // SAFETY: the library is live, the name is terminated, and the pointer is to a live handle.
            out(|raw| unsafe { call!(cu, cuLibraryGetKernel(raw, self.as_raw(), name.as_ptr())) })
        });
        let raw = found.map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::InvalidInput => {
                let advice = suggest::advice(name, &self.kernel_names(&cu));
                let error = error.with_kind(ErrorKind::NotFound);
                error.doing(format_args!("the library has no kernel {name:?}: {advice}"))
            }
            _ => error,
        })?;
        // SAFETY: the kernel is live, and the pointer is to a live handle.
        let function = out(|function| unsafe { call!(cu, cuKernelGetFunction(function, raw)) })
            .map_err(|error| error.doing(format_args!("cannot load kernel {name:?}")))?;

        let in_image = self.shared.contents.kernels.get(name).and_then(Option::as_ref);
        let asked = probe_params(Function::cuKernelGetParamInfo, |index, offset, size| {
            // SAFETY: the kernel is live, and both pointers are to live integers.
            unsafe { cu.cuKernelGetParamInfo(raw, index, offset, size) }
        });
        let params = match (asked, in_image) {
            (Ok(params), Some(typed)) => Ok(Param::merge(params.clone(), typed).unwrap_or(params)),
            (Ok(params), None) => Ok(params),
            (Err(error), _) if error.kind() != ErrorKind::DriverTooOld => return Err(error),
            (Err(_), Some(params)) => Ok(params.clone()),
            (Err(error), None) => Err(error.doing(format_args!(
                "the parameters of {name:?} cannot be read from its image, so its launches are unchecked"
            ))),
        };
        Ok(Signature { name: name.to_owned(), raw: Raw(raw), function: Raw(function), params })
    }

    fn kernel_names(&self, cu: &Driver) -> Vec<String> {
        // SAFETY: the library is live. The list has room for `count` handles, and each name is
        // terminated and lasts as long as the library.
        let ask = || unsafe {
            let count = out(|count| call!(cu, cuLibraryGetKernelCount(count, self.as_raw())))?;
            let mut kernels = vec![CUkernel::default(); count as usize];
            call!(cu, cuLibraryEnumerateKernels(kernels.as_mut_ptr(), count, self.as_raw()))?;
            let name_of = |kernel| {
                let name: *const c_char = out(|name| call!(cu, cuKernelGetName(name, kernel)))?;
                Ok(CStr::from_ptr(name).to_string_lossy().into_owned())
            };
            kernels.into_iter().map(name_of).collect::<Result<_>>()
        };
        ask().unwrap_or_else(|_| self.shared.contents.kernels.keys().cloned().collect())
    }
}

/// Asks `function` for each parameter's offset and size, until the list ends.
pub(crate) fn probe_params(
    function: Function,
    ask: impl Fn(usize, &mut usize, &mut usize) -> CUresult,
) -> Result<Vec<Param>> {
    let mut params = Vec::new();
    loop {
        let (mut offset, mut size) = (0, 0);
        match ask(params.len(), &mut offset, &mut size) {
            CUresult::CUDA_SUCCESS => params.push(Param::new(offset, size, ValueClass::Opaque)),
            CUresult::CUDA_ERROR_INVALID_VALUE => return Ok(params),
            code => return Err(failure(code, function)),
        }
    }
}

impl Kernel {
    /// The name that it was looked up by.
    pub fn name(&self) -> &str {
        &self.signature.name
    }

    /// The library that it is part of.
    pub fn library(&self) -> &Library {
        &self.library
    }

    /// The context that loaded it. Other contexts' streams can launch it too, a little more slowly.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.library.context
    }

    /// Its parameters, in order.
    ///
    /// Drivers before CUDA 12.4 don't tell, so the list is read from the image. There, a compressed
    /// fatbin gives an error, and PTX may give the wrong offset for a struct aligned beyond 16 bytes.
    #[doc(alias = "cuKernelGetParamInfo")]
    pub fn params(&self) -> Result<&[Param]> {
        self.signature.params.as_deref().map_err(Clone::clone)
    }

    /// Lets launches on its context's device ask for up to `bytes` of dynamic shared memory.
    /// Without this, a block gets 48 KiB in all.
    #[doc(alias = "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES")]
    pub fn set_max_dynamic_shared_memory(&self, bytes: usize) -> Result<()> {
        let cu = self.context().core().enter_relaxed()?;
        let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let value = c_int::try_from(bytes).unwrap_or(c_int::MAX);
        // SAFETY: the function is live.
        unsafe { call!(cu, cuFuncSetAttribute(self.signature.function.0, attribute, value)) }
            .map_err(|error| {
                let limit = self
                    .context()
                    .device()
                    .attribute(crate::DeviceAttribute::MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
                let limit = limit.map_or_else(
                    |_| String::new(),
                    |limit| format!(", of the {limit} that a block can have"),
                );
                error.doing(format_args!(
                    "cannot give {:?} {bytes} bytes of dynamic shared memory{limit}",
                    self.name()
                ))
            })
    }

    /// The driver's handle, valid while the library lives.
    pub fn as_raw(&self) -> CUkernel {
        self.signature.raw.0
    }

    /// The driver's handle to its form in its own context, valid while the library lives.
    #[inline]
    pub fn as_raw_function(&self) -> CUfunction {
        self.signature.function.0
    }

    #[inline]
    pub(crate) fn known_params(&self) -> Option<&[Param]> {
        self.signature.params.as_deref().ok()
    }

    /// Its form in `context`.
    #[inline]
    pub(crate) fn function_in(&self, context: &Context) -> Result<CUfunction> {
        if context == self.context() {
            return Ok(self.as_raw_function());
        }
        let cu = context.core().enter_relaxed()?;
        // SAFETY: the kernel is live, and the pointer is to a live handle.
        out(|function| unsafe { call!(cu, cuKernelGetFunction(function, self.as_raw())) })
    }

    pub(crate) fn signature(&self) -> Arc<Signature> {
        self.signature.clone()
    }

    /// What a graph that launches it must own.
    pub(crate) fn code(&self) -> Kept {
        self.library.shared.clone()
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel")
            .field("name", &self.name())
            .field("params", &self.known_params())
            .finish()
    }
}

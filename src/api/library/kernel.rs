//! One entry point of a library.

use std::sync::Arc;

use super::{Library, Param, names};
use crate::driver::{call, out, process};
use crate::image::{LaunchBounds, ParamList};
use crate::op::{self, Signature, probe_params};
use crate::sys::{CUfunction, CUkernel, Function};
use crate::{Context, ErrorKind, Result};

/// A device function that can be launched. A kernel is cheap to clone, and keeps its library
/// loaded.
#[derive(Clone)]
#[doc(alias = "CUkernel", alias = "CUfunction", alias = "CudaFunction")]
pub struct Kernel {
    pub(super) signature: Arc<Signature>,
    owner: Owner,
}

#[derive(Clone)]
enum Owner {
    Library(Library),
    /// Other code loaded the function in this context.
    Foreign(Context),
}

impl Library {
    /// Returns the kernel called `name`.
    ///
    /// Use the mangled name, unless the kernel was declared `extern "C"`. With the feature
    /// `demangle`, a template instance or an overload can be named as in C++, such as
    /// `ns::scale<float, 2>` or `fill(float *, int)`. A library that was compiled at run time also
    /// accepts its name expressions.
    ///
    /// The first request for a kernel calls
    /// [`cuLibraryGetKernel`](crate::sys::Driver::cuLibraryGetKernel), and may wait for the device.
    /// Later requests use a cache.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if the library has no such kernel. The message
    /// suggests similar names.
    #[doc(alias = "cuLibraryGetKernel", alias = "load_function")]
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        process::check_usable()?;
        let name = self.resolve(name);
        let cached = self.shared.kernels.lock().get(name).cloned();
        let signature = match cached {
            Some(signature) => signature,
            None => {
                let found = self.find(name)?;
                self.shared.kernels.lock().entry(name.to_owned()).or_insert(found).clone()
            }
        };
        Ok(Kernel { signature, owner: Owner::Library(self.clone()) })
    }

    fn find(&self, name: &str) -> Result<Arc<Signature>> {
        #[cfg(feature = "demangle")]
        if names::is_cpp(name)
            && let [mangled] = names::instances(name, &self.kernel_names()?)[..]
        {
            return Ok(self.kernel(mangled)?.signature);
        }
        self.look_up(name).map(Arc::new)
    }

    fn look_up(&self, name: &str) -> Result<Signature> {
        let cu = self.context.raw_context().enter()?;
        let found = self.symbol(name).and_then(|name| {
            // SAFETY: the library is live, the name is terminated, and the pointer is to a live handle.
            out(|raw| unsafe { call!(cu, cuLibraryGetKernel(raw, self.as_raw(), name.as_ptr())) })
        });
        let raw = found.map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::InvalidInput => {
                let advice = names::advice(name, &self.kernel_names().unwrap_or_default());
                let error = self.explain_missing(error.with_kind(ErrorKind::NotFound));
                error.prefix(format_args!("the library has no kernel {name:?}: {advice}"))
            }
            _ => error,
        })?;
        // SAFETY: the kernel is live, and the pointer is to a live handle.
        let function = out(|function| unsafe { call!(cu, cuKernelGetFunction(function, raw)) })
            .map_err(|error| error.prefix(format_args!("cannot load kernel {name:?}")))?;

        let in_image = self.shared.declared.get(name).and_then(Option::as_ref);
        let asked = probe_params(Function::cuKernelGetParamInfo, |index, offset, size| {
            // SAFETY: the kernel is live, and both pointers are to live integers.
            unsafe { cu.cuKernelGetParamInfo(raw, index, offset, size) }
        });
        let params = match (asked, in_image) {
            (Ok(layout), declared) => Ok(ParamList::confirmed(layout, declared)),
            (Err(error), _) if error.kind() != ErrorKind::DriverTooOld => return Err(error),
            (Err(_), Some(params)) => Ok(params.clone()),
            (Err(error), None) => Err(error.prefix(format_args!(
                "the parameters of {name:?} cannot be read from its image, so its launches are unchecked"
            ))),
        };
        Ok(Signature::new(name.to_owned(), raw, function, params))
    }
}

impl Kernel {
    /// Borrows a function that other code loaded, for example from a `CUmodule`.
    ///
    /// Needs CUDA 12.3. From CUDA 12.4 on, the function's launches are checked by argument size.
    ///
    /// # Safety
    /// `function` belongs to `context`, and stays loaded until this handle, its clones, the graphs that launch
    /// them and their queued work are gone.
    pub unsafe fn borrow_raw_function(context: &Context, function: CUfunction) -> Result<Self> {
        let cu = context.raw_context().enter()?;
        // SAFETY: as the caller promises.
        let signature = Arc::new(unsafe { Signature::of_function(&cu, function) }?);
        Ok(Self { signature, owner: Owner::Foreign(context.clone()) })
    }

    /// Returns the kernel's name in its library.
    pub fn name(&self) -> &str {
        &self.signature.name
    }

    /// Returns the kernel's C++ signature, or the plain name if the name is not mangled.
    #[cfg(feature = "demangle")]
    pub fn demangled_name(&self) -> String {
        crate::image::demangle(self.name())
    }

    /// Returns the kernel's library, or `None` if the kernel is
    /// [borrowed](Self::borrow_raw_function).
    pub fn library(&self) -> Option<&Library> {
        if let Owner::Library(library) = &self.owner { Some(library) } else { None }
    }

    /// Returns the context that loaded the kernel. Streams of other contexts can also launch a
    /// library's kernel, a little more slowly.
    #[inline]
    pub fn context(&self) -> &Context {
        match &self.owner {
            Owner::Library(Library { context, .. }) | Owner::Foreign(context) => context,
        }
    }

    /// Returns the kernel's parameters, in order.
    ///
    /// Drivers before CUDA 12.4 lack
    /// [`cuKernelGetParamInfo`](crate::sys::Driver::cuKernelGetParamInfo), so the list is then read
    /// from the image. In that case a compressed fatbin needs the feature `decompress`, and an
    /// offset from PTX may not be [exact](Param::is_offset_exact).
    ///
    /// The first call reads the kernel's PTX, for [`Param::is_written`].
    ///
    /// # Errors
    /// [`DriverTooOld`](crate::ErrorKind::DriverTooOld) if neither the driver nor the image gives
    /// the parameters. The kernel's launches are then unchecked.
    #[doc(alias = "cuKernelGetParamInfo")]
    pub fn params(&self) -> Result<&[Param]> {
        self.signature.params.as_ref().map(ParamList::traced).map_err(Clone::clone)
    }

    /// Returns the `CUkernel`, which is valid while the library lives. The handle is null for a
    /// borrowed function.
    pub fn as_raw(&self) -> CUkernel {
        self.signature.raw.0
    }

    /// Returns the kernel's `CUfunction` in its own context, which is valid while the library
    /// lives.
    #[inline]
    pub fn as_raw_function(&self) -> CUfunction {
        self.signature.function.0
    }

    #[inline]
    pub(crate) fn known_params(&self) -> Option<&[Param]> {
        self.signature.layout()
    }

    /// Returns the kernel's `CUfunction` in `context`.
    #[inline(always)]
    pub(crate) fn function_in(&self, context: &Context) -> Result<CUfunction> {
        if context == self.context() {
            return Ok(self.as_raw_function());
        }
        self.function_elsewhere(context)
    }

    #[cold]
    fn function_elsewhere(&self, context: &Context) -> Result<CUfunction> {
        if self.library().is_none() {
            let own = self.context().raw_context();
            own.check_same(context.raw_context(), "the borrowed function")?;
        }
        let cu = context.raw_context().enter()?;
        // SAFETY: the kernel is live, and the pointer is to a live handle.
        out(|function| unsafe { call!(cu, cuKernelGetFunction(function, self.as_raw())) })
    }

    /// Returns the launch bounds of the kernel's code for the GPU of `context`, or `None` if the
    /// image does not give them.
    pub(crate) fn launch_bounds(&self, context: &Context) -> Result<Option<LaunchBounds>> {
        let gpu = context.device().compute_capability()?;
        let image = self.library().and_then(Library::image);
        Ok(image.and_then(|image| image.launch_bounds(self.name(), 10 * gpu.major() + gpu.minor())))
    }

    pub(super) fn required_block(&self) -> Option<[u32; 3]> {
        let find = || self.launch_bounds(self.context()).ok()??.required_block;
        *self.signature.required_block.get_or_init(find)
    }

    /// Returns the function that a launch in `context` runs.
    #[inline(always)]
    pub(crate) fn function_for<'a>(&'a self, context: &'a Context) -> Result<op::Function<'a>> {
        let library = self.library().map(|Library { shared, context: own }| match own == context {
            true => (&shared.retained, &shared.loaded.launches),
            false => (&shared.retained, shared.loaded.launches_in(context)),
        });
        Ok(op::Function { raw: self.function_in(context)?, signature: &self.signature, library })
    }
}

debug_fields!(Kernel, |it| { name: it.name(), params: it.known_params() });

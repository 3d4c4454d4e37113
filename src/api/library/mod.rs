//! Loaded device code.

mod attribute;
mod global;
mod jit;
mod kernel;
mod link;
mod load;
mod occupancy;
mod suggest;

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char};
use std::fmt;
use std::sync::Arc;

pub use self::attribute::{CacheConfig, KernelAttribute};
pub use self::global::Global;
pub use self::jit::JitOptions;
pub use self::kernel::Kernel;
use self::load::Loaded;
#[cfg(feature = "nvrtc")]
pub(crate) use self::load::Origin;
pub use self::occupancy::BlockSize;
use crate::alloc::Buffer;
use crate::base::{Mutex, Retained, error};
use crate::driver::{Owned, Raw, call, out};
pub use crate::image::{
    GlobalInfo, GlobalKind, ImageFormat, ImageInfo, ImageVariant, KernelInfo, Param, ParamKind,
};
use crate::op::Signature;
use crate::sys::{CUkernel, CUlibrary, CUmod_st, CUmodule};
use crate::{Context, DevicePtr, Error, ErrorKind, Result};

/// Device code loaded from PTX, a cubin or a fatbin.
///
/// It is cheap to clone. Its kernels, its variables and the graphs that use them keep it loaded, and
/// unloading it waits for the device.
#[derive(Clone)]
#[doc(alias = "CUlibrary", alias = "CUmodule", alias = "CudaModule")]
pub struct Library {
    shared: Arc<Shared>,
    context: Context,
}

struct Shared {
    loaded: Arc<Owned<Loaded>>,
    /// The same, as a graph owns it.
    retained: Retained,
    module: Raw<CUmod_st>,
    image: Option<ImageInfo>,
    /// What the image says of each kernel, unless its variants disagree.
    declared: HashMap<String, Option<Vec<Param>>>,
    /// Mangled names by the expressions that they were compiled from.
    aliases: HashMap<String, String>,
    jit_log: String,
    kernels: Mutex<HashMap<String, Arc<Signature>>>,
    /// Kept here, so that every handle to a variable knows its earlier uses.
    globals: Mutex<HashMap<String, Buffer>>,
}

impl Library {
    /// The context that loaded it.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// What the compiler or the linker said. It is often empty, as when the driver had the result in
    /// its cache.
    pub fn jit_log(&self) -> &str {
        &self.shared.jit_log
    }

    /// What cudrive read of its image, such as its targets and variables, unless other code loaded it.
    pub fn image(&self) -> Option<&ImageInfo> {
        self.shared.image.as_ref()
    }

    /// The number of its kernels. It fails as [`kernel_names`](Self::kernel_names) does.
    #[doc(alias = "cuLibraryGetKernelCount")]
    pub fn kernel_count(&self) -> Result<usize> {
        self.kernel_names().map(|names| names.len())
    }

    /// The names of its kernels, sorted. Drivers before CUDA 12.4 don't tell, so there they are read
    /// from the image, which may be an error for a compressed fatbin.
    #[doc(alias = "cuLibraryEnumerateKernels")]
    pub fn kernel_names(&self) -> Result<Vec<String>> {
        let is_readable = || self.image().is_some_and(|image| image.kernels().is_ok());
        let mut names = match self.ask_for_kernel_names() {
            Err(error) if error.kind() == ErrorKind::DriverTooOld && is_readable() => {
                self.shared.declared.keys().cloned().collect()
            }
            names => names?,
        };
        names.sort_unstable();
        Ok(names)
    }

    /// All of its kernels, by name. This loads each of them.
    pub fn kernels(&self) -> Result<Vec<Kernel>> {
        self.kernel_names()?.iter().map(|name| self.kernel(name)).collect()
    }

    fn ask_for_kernel_names(&self) -> Result<Vec<String>> {
        let cu = self.context.raw_context().enter()?;
        // SAFETY: the library is live. The list has room for `count` handles, and each name is
        // terminated and lasts as long as the library.
        unsafe {
            let count = out(|count| call!(cu, cuLibraryGetKernelCount(count, self.as_raw())))?;
            let mut kernels = vec![CUkernel::default(); count as usize];
            if count > 0 {
                call!(cu, cuLibraryEnumerateKernels(kernels.as_mut_ptr(), count, self.as_raw()))?;
            }
            let name_of = |kernel| {
                let name: *const c_char = out(|name| call!(cu, cuKernelGetName(name, kernel)))?;
                Ok(CStr::from_ptr(name).to_string_lossy().into_owned())
            };
            kernels.into_iter().map(name_of).collect()
        }
    }

    /// The address of a device function that has the same one on every GPU, for a kernel to call.
    /// It is valid while this library lives.
    #[doc(alias = "cuLibraryGetUnifiedFunction")]
    pub fn unified_function(&self, name: &str) -> Result<DevicePtr<()>> {
        let cu = self.context.raw_context().enter()?;
        // SAFETY: the library is live, the name is terminated, and the pointer is to a live pointer.
        let found = self.symbol(name).and_then(|symbol| unsafe {
            out(|ptr| call!(cu, cuLibraryGetUnifiedFunction(ptr, self.as_raw(), symbol.as_ptr())))
        });
        let address: *mut _ = found.map_err(|mut error| {
            // That is the driver's answer for a library that has no unified functions at all.
            if error.kind() == ErrorKind::InvalidInput {
                error = error.with_kind(ErrorKind::NotFound);
            }
            let error = self.explain_missing(error);
            error.prefix(format_args!("cannot find the unified function {name:?}"))
        })?;
        Ok(DevicePtr::from_raw(address.addr() as u64))
    }

    /// The driver's handle, valid while this library lives.
    pub fn as_raw(&self) -> CUlibrary {
        self.shared.loaded.raw.0
    }

    /// The driver's handle to its form in its own context, valid while this library lives.
    #[doc(alias = "cuLibraryGetModule")]
    pub fn as_raw_module(&self) -> CUmodule {
        self.shared.module.0
    }

    /// Adds to the error for a missing symbol that part of the image was not loaded, if that is so.
    fn explain_missing(&self, error: Error) -> Error {
        match self.image() {
            Some(image) => image.explain_left_out(error),
            None => error,
        }
    }

    /// The name that the image has for `name`.
    fn resolve<'a>(&'a self, name: &'a str) -> &'a str {
        self.shared.aliases.get(name).map_or(name, String::as_str)
    }

    fn symbol(&self, name: &str) -> Result<CString> {
        CString::new(self.resolve(name)).map_err(|_| error!(NotFound, ""))
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let variants = self.image().into_iter().flat_map(ImageInfo::variants);
        let targets: Vec<String> = variants.map(ToString::to_string).collect();
        f.debug_struct("Library").field("raw", &self.as_raw()).field("targets", &targets).finish()
    }
}

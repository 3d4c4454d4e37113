//! Loading device code, and finding its kernels and variables.
//!
//! Start with [`Context::load_library`], which loads PTX, a cubin or a fatbin as a [`Library`].
//! [`Context::link_library`] links several images first, and [`JitOptions`] configures the driver's
//! PTX compiler.
//!
//! - [`Library::kernel`] returns a [`Kernel`], which [`Stream::launch`](crate::Stream::launch)
//!   runs. A kernel reports its [`Param`]s, its [`KernelAttribute`]s and its
//!   [occupancy](Kernel::max_active_blocks).
//! - [`Library::global`] returns a variable as a [`Global`], which works like any other buffer.
//! - [`ImageInfo`] reads an image with no driver and no GPU. It lists an [`ImageVariant`] for each
//!   target, a [`KernelInfo`] for each kernel and a [`GlobalInfo`] for each variable.
//!   [`ImageInfo::scan`] also finds the images in object files, libraries and executables.
//!
//! Kernels and variables keep their library loaded, so you can drop the `Library` once you have
//! them.
//!
//! The manual has pages on [kernels](crate::manual::kernels), [images](crate::manual::images) and
//! [compiling](crate::manual::compiling).

mod attribute;
mod global;
mod jit;
mod kernel;
mod link;
mod load;
mod names;
mod occupancy;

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
use crate::image::ParamList;
pub use crate::image::{
    GlobalInfo, GlobalKind, ImageFormat, ImageInfo, ImageVariant, KernelInfo, Param, ParamKind,
    ScanOptions,
};
use crate::op::Signature;
use crate::sys::{CUkernel, CUlibrary, CUmod_st, CUmodule};
use crate::{Context, DevicePtr, Error, ErrorKind, Result};

/// Device code loaded from PTX, a cubin or a fatbin.
///
/// A library is cheap to clone. Its kernels, its variables and the graphs that use them keep the
/// library loaded. Unloading waits for the device.
#[derive(Clone)]
#[doc(alias = "CUlibrary", alias = "CUmodule", alias = "CudaModule")]
pub struct Library {
    shared: Arc<Shared>,
    context: Context,
}

struct Shared {
    loaded: Arc<Owned<Loaded>>,
    /// `loaded` again, in the form that a graph retains.
    retained: Retained,
    module: Raw<CUmod_st>,
    image: Option<ImageInfo>,
    /// Each kernel's parameters according to the image, or `None` if they are unknown or the
    /// variants disagree.
    declared: HashMap<String, Option<ParamList>>,
    /// Maps each name expression to its mangled name.
    aliases: HashMap<String, String>,
    jit_log: String,
    kernels: Mutex<HashMap<String, Arc<Signature>>>,
    /// Cached so that all handles to a variable share one record of its uses.
    globals: Mutex<HashMap<String, Buffer>>,
}

impl Library {
    /// Returns the context that loaded the library.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Returns the log of the compiler or the linker. The log is often empty, for example when the
    /// driver found the result in its cache.
    pub fn jit_log(&self) -> &str {
        &self.shared.jit_log
    }

    /// Returns what cudrive read from the library's image, such as its targets and variables.
    /// Returns `None` if other code loaded the library.
    pub fn image(&self) -> Option<&ImageInfo> {
        self.shared.image.as_ref()
    }

    /// Returns the number of kernels in the library.
    ///
    /// # Errors
    /// The same as for [`kernel_names`](Self::kernel_names).
    #[doc(alias = "cuLibraryGetKernelCount")]
    pub fn kernel_count(&self) -> Result<usize> {
        self.kernel_names().map(|names| names.len())
    }

    /// Returns the names of the library's kernels, sorted.
    ///
    /// Calls [`cuLibraryEnumerateKernels`](crate::sys::Driver::cuLibraryEnumerateKernels). Drivers
    /// before CUDA 12.4 lack that function, so the names are then read from the image.
    ///
    /// # Errors
    /// [`DriverTooOld`](crate::ErrorKind::DriverTooOld) if the driver cannot list the kernels and
    /// the image cannot be read, which may happen with a compressed fatbin.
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

    /// Loads and returns all of the library's kernels, sorted by name.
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

    /// Returns the address of a unified function: a device function that has the same address on
    /// every GPU. A kernel can call that address while this library lives.
    ///
    /// Calls [`cuLibraryGetUnifiedFunction`](crate::sys::Driver::cuLibraryGetUnifiedFunction).
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if the library has no such function.
    #[doc(alias = "cuLibraryGetUnifiedFunction")]
    pub fn unified_function(&self, name: &str) -> Result<DevicePtr<()>> {
        let cu = self.context.raw_context().enter()?;
        // SAFETY: the library is live, the name is terminated, and the pointer is to a live pointer.
        let found = self.symbol(name).and_then(|symbol| unsafe {
            out(|ptr| call!(cu, cuLibraryGetUnifiedFunction(ptr, self.as_raw(), symbol.as_ptr())))
        });
        let address: *mut _ = found.map_err(|mut error| {
            // The driver reports an invalid value if the library has no unified functions at all.
            if error.kind() == ErrorKind::InvalidInput {
                error = error.with_kind(ErrorKind::NotFound);
            }
            let error = self.explain_missing(error);
            error.prefix(format_args!("cannot find the unified function {name:?}"))
        })?;
        Ok(DevicePtr::from_raw(address.addr() as u64))
    }

    /// Returns the `CUlibrary`, which is valid while this library lives.
    pub fn as_raw(&self) -> CUlibrary {
        self.shared.loaded.raw.0
    }

    /// Returns the library's `CUmodule` in its own context, which is valid while this library
    /// lives.
    #[doc(alias = "cuLibraryGetModule")]
    pub fn as_raw_module(&self) -> CUmodule {
        self.shared.module.0
    }

    /// If part of the image was not loaded, adds that fact to the error for a missing symbol.
    fn explain_missing(&self, error: Error) -> Error {
        match self.image() {
            Some(image) => image.explain_left_out(error),
            None => error,
        }
    }

    /// Returns the mangled name if `name` is a name expression, and otherwise `name`.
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

//! Loaded device code.

mod jit;
mod kernel;
mod param;
mod suggest;

use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use self::jit::JitArrays;
pub use self::jit::JitOptions;
pub use self::kernel::Kernel;
pub(crate) use self::kernel::{Signature, probe_params};
pub use self::param::Param;
pub(crate) use self::param::ValueClass;
use crate::context::{ContextCore, Destroy, Owned};
use crate::driver::{Raw, call, out};
use crate::error::error;
use crate::image::{Contents, Image};
use crate::sys::{CUlib_st, CUlibrary, CUmodule, CUresult};
use crate::{Context, Error, ErrorKind, Result};

/// Device code loaded from PTX, a cubin or a fatbin.
///
/// It is cheap to clone. Its kernels and the graphs that launch them keep it loaded, and unloading
/// it waits for the device.
#[derive(Clone)]
#[doc(alias = "CUlibrary", alias = "CUmodule", alias = "CudaModule")]
pub struct Library {
    shared: Arc<Shared>,
    context: Context,
}

struct Shared {
    loaded: Owned<Loaded>,
    contents: Contents,
    jit_log: String,
    kernels: Mutex<HashMap<String, Arc<Signature>>>,
}

struct Loaded {
    raw: Raw<CUlib_st>,
    jit: JitArrays,
}

impl Destroy for Loaded {
    unsafe fn destroy(&self, context: &ContextCore) -> Result<()> {
        // SAFETY: the library is live, no graph refers to it, and the driver waits for its kernels.
        unsafe { call!(context.driver, cuLibraryUnload(self.raw.0)) }
    }
}

impl Context {
    /// Loads PTX, a cubin or a fatbin. Code that can't run on this GPU fails here, not later.
    ///
    /// The image is copied. It needs no alignment or closing NUL, and PTX may be UTF-8 or UTF-16.
    #[doc(alias = "cuLibraryLoadData", alias = "load_module")]
    pub fn load_library(&self, image: impl AsRef<[u8]>) -> Result<Library> {
        self.load_library_with(&JitOptions::new(), image)
    }

    /// As [`load_library`](Self::load_library), with these settings for PTX.
    pub fn load_library_with(
        &self,
        options: &JitOptions,
        image: impl AsRef<[u8]>,
    ) -> Result<Library> {
        self.load(options, image.as_ref()).map_err(|error| error.doing("cannot load the library"))
    }

    /// As [`load_library`](Self::load_library), from a file.
    #[doc(alias = "cuLibraryLoadFromFile")]
    pub fn load_library_file(&self, path: impl AsRef<Path>) -> Result<Library> {
        self.load_library_file_with(&JitOptions::new(), path)
    }

    /// As [`load_library_with`](Self::load_library_with), from a file.
    pub fn load_library_file_with(
        &self,
        options: &JitOptions,
        path: impl AsRef<Path>,
    ) -> Result<Library> {
        let path = path.as_ref();
        std::fs::read(path)
            .map_err(|reason| error!(Io, "{reason}").with_source(reason))
            .and_then(|image| self.load(options, &image))
            .map_err(|error| error.doing(format_args!("cannot load {path:?}")))
    }

    fn load(&self, options: &JitOptions, image: &[u8]) -> Result<Library> {
        let (image, jit) = (Image::parse(image)?, JitArrays::new(options)?);
        let cu = self.core().enter_relaxed()?;
        let (keys, values, count) = jit.as_raw();
        let (no_keys, no_values) = (std::ptr::null_mut(), std::ptr::null_mut());
        // SAFETY: the image was checked to end within its buffer, and the driver copies it. The
        // arrays have `count` entries, and outlive the library.
        let raw = out(|raw| unsafe {
            call!(
                cu,
                cuLibraryLoadData(raw, image.as_ptr(), keys, values, count, no_keys, no_values, 0)
            )
        });
        let explain = |error, jit: &JitArrays| {
            // SAFETY: the driver has returned, and no other thread knows of the library.
            self.explain_bad_image(error, &image.contents).with_jit_log(unsafe { jit.log() })
        };
        let raw = Raw(raw.map_err(|error| explain(error, &jit))?);
        // SAFETY: it was just loaded.
        let loaded = unsafe { Owned::new(self.core(), Loaded { raw, jit }) };
        // The load succeeds even for garbage. This call tells.
        // SAFETY: the library is live, and the pointer is to a live handle.
        out::<CUmodule>(|module| unsafe { call!(cu, cuLibraryGetModule(module, loaded.raw.0)) })
            .map_err(|error| explain(error, &loaded.jit))?;
        // SAFETY: as in `explain`.
        let jit_log = unsafe { loaded.jit.log() };
        let shared =
            Shared { loaded, contents: image.contents, jit_log, kernels: Mutex::default() };
        Ok(Library { shared: Arc::new(shared), context: self.clone() })
    }

    #[cold]
    fn explain_bad_image(&self, error: Error, contents: &Contents) -> Error {
        let (ErrorKind::InvalidImage, Ok(gpu), Ok(driver)) =
            (error.kind(), self.device().compute_capability(), crate::driver_version())
        else {
            return error;
        };
        let gpu = format!("sm_{}{}", gpu.major(), gpu.minor());
        let remedy = if error.has_code(CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION) {
            format!("update the driver, or compile with CUDA {driver} or older")
        } else if error.has_code(CUresult::CUDA_ERROR_INVALID_PTX) {
            format!("mend what the compiler names; PTX must target {gpu} or older")
        } else {
            format!("compile for {gpu} with CUDA {driver} or older, or include PTX")
        };
        let holds = if contents.targets.is_empty() {
            "no known target".into()
        } else {
            contents.targets.join(", ")
        };
        error.doing(format_args!(
            "it holds {holds}, for a GPU that is {gpu} with a CUDA {driver} driver: {remedy}"
        ))
    }
}

impl Library {
    /// The context that loaded it.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// What the compiler said while loading PTX. It is often empty, as when the driver had the
    /// result in its cache.
    pub fn jit_log(&self) -> &str {
        &self.shared.jit_log
    }

    /// The driver's handle, valid while this library lives.
    pub fn as_raw(&self) -> CUlibrary {
        self.shared.loaded.raw.0
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let targets = &self.shared.contents.targets;
        f.debug_struct("Library").field("raw", &self.as_raw()).field("targets", targets).finish()
    }
}

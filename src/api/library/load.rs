//! Loads an image, and explains why an image does not load.

use std::collections::HashMap;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use super::jit::JitArrays;
use super::{JitOptions, Library, Shared};
use crate::base::{Mutex, Rank, not_owned};
use crate::driver::{Destroy, Owned, PendingWork, Raw, RawContext, call, out, process};
use crate::image::{Loadable, read_file};
use crate::sync::HazardTracker;
use crate::sys::{CUlib_st, CUlibrary, CUmodule, CUresult};
use crate::{Context, Error, ErrorKind, ImageInfo, Result, driver_version};

/// What the compiler or the linker that produced an image knows about it.
#[derive(Default)]
pub(crate) struct Origin {
    pub log: String,
    /// The images that were linked.
    pub inputs: Vec<ImageInfo>,
    pub aliases: HashMap<String, String>,
}

pub(super) struct Loaded {
    pub raw: Raw<CUlib_st>,
    /// `None` if other code loaded the library.
    jit: Option<Arc<JitArrays>>,
    /// Each launch counts as a read.
    pub launches: HazardTracker,
    /// The launches in other contexts. The library must not keep those contexts alive.
    pub foreign_launches: Mutex<Vec<Weak<HazardTracker>>>,
}

impl Loaded {
    fn new(raw: CUlibrary, jit: Option<JitArrays>) -> Self {
        let launches = HazardTracker::new(1, None);
        Self { raw: Raw(raw), jit: jit.map(Arc::new), launches, foreign_launches: Mutex::default() }
    }

    /// Returns the tracker for launches in a context other than the library's.
    #[cold]
    pub fn launches_in<'a>(&self, context: &'a Context) -> &'a HazardTracker {
        let (launches, mut known) = (&context.0.foreign_launches, self.foreign_launches.lock());
        if !known.iter().any(|known| known.as_ptr() == Arc::as_ptr(launches)) {
            known.push(Arc::downgrade(launches));
        }
        launches
    }
}

impl Destroy for Loaded {
    unsafe fn destroy(&self, context: &RawContext) -> Result<()> {
        // The driver waits too, but its header does not promise to.
        let foreign = Vec::from_iter(self.foreign_launches.lock().iter().filter_map(Weak::upgrade));
        let launches =
            foreign.iter().flat_map(|launches| launches.pending()).chain(self.launches.pending());
        launches.for_each(|launch| _ = launch.wait_in_drop());
        // SAFETY: the library is live, no graph refers to it, and its kernels have finished.
        unsafe { call!(context.driver, cuLibraryUnload(self.raw.0)) }
    }
}

/// # Loading libraries
impl Context {
    /// Loads PTX, a cubin or a fatbin.
    ///
    /// The image is copied, and needs no alignment or terminating NUL. PTX may be UTF-8 or UTF-16.
    /// If several fatbins are joined end to end, the driver loads only the first.
    ///
    /// Calls [`cuLibraryLoadData`](crate::sys::Driver::cuLibraryLoadData).
    ///
    /// # Errors
    /// [`InvalidImage`](crate::ErrorKind::InvalidImage) if the image is damaged or does not
    /// compile. Code that cannot run on this GPU also fails here, not at its first launch.
    #[doc(alias = "cuLibraryLoadData", alias = "load_module")]
    pub fn load_library(&self, image: impl AsRef<[u8]>) -> Result<Library> {
        self.load_library_with(&JitOptions::new(), image)
    }

    /// Loads an image like [`load_library`](Self::load_library), and compiles PTX with `options`.
    pub fn load_library_with(
        &self,
        options: &JitOptions,
        image: impl AsRef<[u8]>,
    ) -> Result<Library> {
        self.load(options, image.as_ref(), Origin::default())
            .map_err(|error| error.prefix("cannot load the library"))
    }

    /// Loads PTX, a cubin or a fatbin from a file.
    ///
    /// # Errors
    /// [`Io`](crate::ErrorKind::Io) if the file cannot be read, and the errors of
    /// [`load_library`](Self::load_library).
    #[doc(alias = "cuLibraryLoadFromFile")]
    pub fn load_library_file(&self, path: impl AsRef<Path>) -> Result<Library> {
        self.load_library_file_with(&JitOptions::new(), path)
    }

    /// Loads a file like [`load_library_file`](Self::load_library_file), and compiles PTX with
    /// `options`.
    pub fn load_library_file_with(
        &self,
        options: &JitOptions,
        path: impl AsRef<Path>,
    ) -> Result<Library> {
        let path = path.as_ref();
        read_file(path)
            .and_then(|image| self.load(options, &image, Origin::default()))
            .map_err(|error| error.prefix(format_args!("cannot load {path:?}")))
    }

    pub(crate) fn load(
        &self,
        options: &JitOptions,
        image: &[u8],
        origin: Origin,
    ) -> Result<Library> {
        let (image, jit) = (Loadable::new(image, driver_version()?)?, JitArrays::new(options)?);
        let cu = self.raw_context().enter()?;
        let (keys, values, count) = jit.as_raw();
        let code = image.bytes.as_ptr();
        // SAFETY: the image was checked to end within its buffer, and the driver copies it. The
        // arrays have `count` entries, and outlive the library.
        let raw = out(|raw| unsafe {
            call!(cu, cuLibraryLoadData(raw, code, keys, values, count, null_mut(), null_mut(), 0))
        });
        let explain = |error, jit: &JitArrays| {
            // SAFETY: the driver has returned, and no other thread knows of the library.
            self.explain_bad_image(error, &image.info).with_jit_log(unsafe { jit.log() })
        };
        let raw = raw.map_err(|error| explain(error, &jit))?;
        // SAFETY: it was just loaded.
        let loaded = unsafe { Owned::new(self.raw_context(), Loaded::new(raw, Some(jit))) };
        let jit = loaded.jit.as_ref().expect("it was just put there");
        let module = module_of(&loaded).map_err(|error| explain(error, jit))?;
        // SAFETY: as in `explain`.
        let log = [origin.log, unsafe { jit.log() }].join("\n").trim().to_owned();
        let image = ImageInfo::linked(origin.inputs, image.info);
        let origin = Origin { log, inputs: Vec::new(), ..origin };
        Ok(Library::new(self, loaded, module, Some(image), origin))
    }

    #[cold]
    fn explain_bad_image(&self, error: Error, image: &ImageInfo) -> Error {
        let (ErrorKind::InvalidImage, Ok(gpu), Ok(driver)) =
            (error.kind(), self.device().compute_capability(), driver_version())
        else {
            return error;
        };
        let gpu = format!("sm_{}{}", gpu.major(), gpu.minor());
        let remedy = if error.has_code(CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION) {
            format!("update the driver, or compile with CUDA {driver} or older")
        } else if error.has_code(CUresult::CUDA_ERROR_INVALID_PTX) {
            format!("fix the errors in the compiler's log; PTX must target {gpu} or older")
        } else {
            format!("compile for {gpu} with CUDA {driver} or older, or include PTX")
        };
        let holds = image.variants().iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        image.explain_left_out(error).prefix(format_args!(
            "the image holds {holds}, for a GPU that is {gpu} with a CUDA {driver} driver: {remedy}"
        ))
    }
}

/// Returns the library's module. `cuLibraryLoadData` succeeds even for a bad image, and this call
/// reports the error.
fn module_of(loaded: &Owned<Loaded>) -> Result<CUmodule> {
    let cu = loaded.context().enter()?;
    // SAFETY: the library is live, and the pointer is to a live handle.
    out(|module| unsafe { call!(cu, cuLibraryGetModule(module, loaded.raw.0)) })
}

impl Library {
    fn new(
        context: &Context,
        loaded: Owned<Loaded>,
        module: CUmodule,
        image: Option<ImageInfo>,
        origin: Origin,
    ) -> Self {
        let mut declared = HashMap::new();
        for kernel in image.iter().flat_map(ImageInfo::readable_kernels) {
            let entry = declared.entry(kernel.name().to_owned());
            entry.and_modify(|other| *other = None).or_insert(kernel.params);
        }
        let loaded = Arc::new(loaded);
        let shared = Shared {
            retained: loaded.clone(),
            loaded,
            module: Raw(module),
            image,
            declared,
            aliases: origin.aliases,
            jit_log: origin.log,
            kernels: Mutex::default(),
            globals: Mutex::default(),
        };
        Self { shared: Arc::new(shared), context: context.clone() }
    }

    /// Borrows a library that other code loaded. cudrive never unloads a borrowed library.
    ///
    /// With no image to read, cudrive checks launches only by argument size, and only from CUDA
    /// 12.4 on.
    ///
    /// # Safety
    /// `raw` stays loaded until this handle, its clones, kernels and variables, the graphs that use them
    /// and their queued work are gone.
    pub unsafe fn borrow_raw(context: &Context, raw: CUlibrary) -> Result<Self> {
        // SAFETY: as the caller promises.
        let loaded = unsafe { Owned::borrowed(context.raw_context(), Loaded::new(raw, None)) };
        let module = module_of(&loaded)?;
        Ok(Self::new(context, loaded, module, None, Origin::default()))
    }

    /// Takes ownership of a `CUlibrary`. After an error, the caller still owns the library.
    ///
    /// # Safety
    /// `raw` is a loaded library that nothing else unloads.
    pub unsafe fn from_raw(context: &Context, raw: CUlibrary) -> Result<Self> {
        // SAFETY: as the caller promises.
        unsafe { Self::borrow_raw(context, raw).inspect(|library| library.shared.loaded.own()) }
    }

    /// Gives up ownership and returns the `CUlibrary`, which the caller must unload.
    ///
    /// Clones, kernels and anything else that holds the library [borrow](Self::borrow_raw) it from
    /// now on. The 64 KiB of compiler logs are never freed, because the driver may still write to
    /// them.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the library is borrowed or was already
    /// given away.
    pub fn into_raw(self) -> Result<CUlibrary> {
        static GIVEN_AWAY: Mutex<Vec<Arc<JitArrays>>> = Mutex::new(Rank::Table, Vec::new());
        process::check_usable()?;
        if !self.shared.loaded.disown() {
            return Err(not_owned("library"));
        }
        GIVEN_AWAY.lock().extend(self.shared.loaded.jit.clone());
        Ok(self.as_raw())
    }
}

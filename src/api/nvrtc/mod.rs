//! Compiling CUDA C++ at run time, through NVIDIA's NVRTC. It is loaded on first use, and needs no GPU.
//!
//! [`Context::compile`] does it all in one call. [`compile`] only makes the image.
//!
//! NVRTC is the file named by `CUDRIVE_NVRTC`, or else the first that loads from:
//! 1. the toolkit in `CUDA_HOME`, `CUDA_PATH` or `CUDA_ROOT`, and the conda prefix in `CONDA_PREFIX`;
//! 2. NVIDIA's wheels in `VIRTUAL_ENV`, `CONDA_PREFIX` or `PYTHONPATH`;
//! 3. `/usr/local/cuda`, `/opt/cuda`, and the user's and the system's Python packages;
//! 4. the system's own search for libraries.
//!
//! A CUDA 12 driver cannot load what NVRTC 13 makes. With such a driver, NVRTC 12 in any of these places comes first.

mod cache;
mod find;
mod includes;
mod options;
mod program;

use std::collections::HashMap;
use std::path::Path;

pub use self::cache::Cache;
pub use self::options::CompileOptions;
use self::program::{Job, Nvrtc};
use crate::library::Origin;
use crate::{Context, JitOptions, Library, Result, Version};

/// The environment variable that names NVRTC's library, in place of the search.
pub const NVRTC_VARIABLE: &str = "CUDRIVE_NVRTC";

/// What [`compile`] makes. [`Context::load_compiled`] loads it.
#[derive(Clone, Debug)]
pub struct Compiled {
    image: Vec<u8>,
    log: String,
    lowered_names: HashMap<String, String>,
    is_from_cache: bool,
}

impl Compiled {
    /// The PTX or the cubin.
    pub fn image(&self) -> &[u8] {
        &self.image
    }

    /// The compiler's warnings.
    pub fn log(&self) -> &str {
        &self.log
    }

    /// The mangled name for one of the options' [name expressions](CompileOptions::name_expression).
    #[doc(alias = "nvrtcGetLoweredName")]
    pub fn lowered_name(&self, expression: &str) -> Option<&str> {
        self.lowered_names.get(expression).map(String::as_str)
    }

    /// Whether it came from the [`Cache`], with no compiling.
    pub fn is_from_cache(&self) -> bool {
        self.is_from_cache
    }
}

/// The version of NVRTC, or why none could be loaded.
#[doc(alias = "nvrtcVersion")]
pub fn version() -> Result<Version> {
    Nvrtc::get().map(|nvrtc| nvrtc.version)
}

/// The file that NVRTC was loaded from, or only its name if the system's search found it.
pub fn path() -> Result<&'static Path> {
    Nvrtc::get().map(|nvrtc| &*nvrtc.path)
}

/// Compiles `source` for the options' [target](CompileOptions::target), or else to PTX for NVRTC's
/// default. An error has the compiler's log.
#[doc(alias = "nvrtcCompileProgram", alias = "compile_ptx")]
pub fn compile(options: &CompileOptions, source: &str) -> Result<Compiled> {
    let compile = || {
        let job = Job::new(options, source)?;
        options.cache.as_ref().map_or_else(|| job.run(), |cache| cache.get_or_compile(&job))
    };
    compile().map_err(|error| error.prefix(format_args!("cannot compile {:?}", options.name())))
}

impl Context {
    /// Compiles CUDA C++ for this GPU, and loads it. An error has the compiler's log.
    pub fn compile(&self, source: &str) -> Result<Library> {
        self.compile_with(&CompileOptions::new(), source)
    }

    /// As [`compile`](Self::compile), with these options.
    ///
    /// Unless they give a target, this makes PTX, whose launches are checked more closely. If NVRTC is
    /// newer than the driver, which would refuse that, it makes a cubin.
    pub fn compile_with(&self, options: &CompileOptions, source: &str) -> Result<Library> {
        let compiled = match options.has_target() {
            true => compile(options, source),
            false => compile(&options.clone().target(self.best_target()?), source),
        };
        self.load_compiled(&compiled?)
    }

    /// Loads it, so that the library knows its name expressions and has its log.
    pub fn load_compiled(&self, compiled: &Compiled) -> Result<Library> {
        let aliases = compiled.lowered_names.clone();
        let origin = Origin { log: compiled.log.clone(), inputs: Vec::new(), aliases };
        self.load(&JitOptions::new(), &compiled.image, origin)
            .map_err(|error| error.prefix("cannot load the compiled code"))
    }

    fn best_target(&self) -> Result<String> {
        let (nvrtc, gpu) = (Nvrtc::get()?, self.device().compute_capability()?);
        let gpu = 10 * gpu.major() + gpu.minor();
        // If it knows no such architecture, its own error says so.
        let nearest =
            nvrtc.architectures.iter().copied().filter(|&known| known <= gpu).max().unwrap_or(gpu);
        let is_ptx_accepted = nvrtc.version <= crate::driver_version()?;
        Ok(format!("{}_{nearest}", if is_ptx_accepted { "compute" } else { "sm" }))
    }
}

//! Compiling CUDA C++ at run time with NVIDIA's NVRTC.
//!
//! Start with [`Context::compile`], which compiles source and loads the result as a [`Library`].
//! [`compile`] needs no GPU, and returns a [`Compiled`] image for [`Context::load_compiled`].
//! [`CompileOptions`] sets the target, flags and headers, and can name a [`Cache`] that keeps
//! results on disk. The manual's [compiling](crate::manual::compiling) page has an example.
//!
//! NVRTC is loaded on first use. cudrive takes the file that `CUDRIVE_NVRTC` names, or else the
//! first file that loads from:
//! 1. the toolkit in `CUDA_HOME`, `CUDA_PATH` or `CUDA_ROOT`, and the conda prefix in `CONDA_PREFIX`;
//! 2. NVIDIA's wheels in `VIRTUAL_ENV`, `CONDA_PREFIX` or `PYTHONPATH`;
//! 3. `/usr/local/cuda`, `/opt/cuda`, and the user's and the system's Python packages;
//! 4. the system's own search for libraries.
//!
//! A CUDA 12 driver cannot load the output of NVRTC 13. With such a driver, NVRTC 12 in any of
//! these places comes first.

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

/// The environment variable that names NVRTC's shared library. Setting the variable turns the
/// search off.
pub const NVRTC_VARIABLE: &str = "CUDRIVE_NVRTC";

/// The output of [`compile`]. Load it with [`Context::load_compiled`].
#[derive(Clone, Debug)]
pub struct Compiled {
    image: Vec<u8>,
    log: String,
    lowered_names: HashMap<String, String>,
    is_from_cache: bool,
}

impl Compiled {
    /// Returns the PTX or the cubin.
    pub fn image(&self) -> &[u8] {
        &self.image
    }

    /// Returns the compiler's warnings.
    pub fn log(&self) -> &str {
        &self.log
    }

    /// Returns the mangled name for one of the options' [name
    /// expressions](CompileOptions::name_expression).
    #[doc(alias = "nvrtcGetLoweredName")]
    pub fn lowered_name(&self, expression: &str) -> Option<&str> {
        self.lowered_names.get(expression).map(String::as_str)
    }

    /// Returns whether the result came from the [`Cache`] instead of the compiler.
    pub fn is_from_cache(&self) -> bool {
        self.is_from_cache
    }
}

/// Returns the version of NVRTC.
///
/// # Errors
/// [`NoCompiler`](crate::ErrorKind::NoCompiler) if NVRTC cannot be loaded. The message lists the
/// files that were tried.
#[doc(alias = "nvrtcVersion")]
pub fn version() -> Result<Version> {
    Nvrtc::get().map(|nvrtc| nvrtc.version)
}

/// Returns the path that NVRTC was loaded from. The path may be only a file name if the system's
/// library search found NVRTC.
///
/// # Errors
/// The same as for [`version`].
pub fn path() -> Result<&'static Path> {
    Nvrtc::get().map(|nvrtc| &*nvrtc.path)
}

/// Compiles `source` for the options' [target](CompileOptions::target). With no target, compiles to
/// PTX for NVRTC's default architecture.
///
/// # Errors
/// - [`NoCompiler`](crate::ErrorKind::NoCompiler) if NVRTC cannot be loaded.
/// - [`CompileFailed`](crate::ErrorKind::CompileFailed) if the source does not compile.
///   [`Error::jit_log`](crate::Error::jit_log) has the compiler's log.
#[doc(alias = "nvrtcCompileProgram", alias = "compile_ptx")]
pub fn compile(options: &CompileOptions, source: &str) -> Result<Compiled> {
    let compile = || {
        let job = Job::new(options, source)?;
        options.cache.as_ref().map_or_else(|| job.run(), |cache| cache.get_or_compile(&job))
    };
    compile().map_err(|error| error.prefix(format_args!("cannot compile {:?}", options.name())))
}

/// # Compiling at run time
impl Context {
    /// Compiles CUDA C++ for this context's GPU, and loads the result.
    ///
    /// # Errors
    /// The errors of [`nvrtc::compile`](compile), which include the compiler's log, and of
    /// [`load_library`](Self::load_library).
    pub fn compile(&self, source: &str) -> Result<Library> {
        self.compile_with(&CompileOptions::new(), source)
    }

    /// Compiles and loads `source` like [`compile`](Self::compile), with `options`.
    ///
    /// Unless the options set a target, the output is PTX, whose launches are checked more closely.
    /// If NVRTC is newer than the driver, the output is a cubin, because the driver would refuse
    /// the PTX.
    pub fn compile_with(&self, options: &CompileOptions, source: &str) -> Result<Library> {
        let compiled = match options.has_target() {
            true => compile(options, source),
            false => compile(&options.clone().target(self.best_target()?), source),
        };
        self.load_compiled(&compiled?)
    }

    /// Loads compiled code. The library accepts the code's name expressions, and keeps the
    /// compiler's log.
    pub fn load_compiled(&self, compiled: &Compiled) -> Result<Library> {
        let aliases = compiled.lowered_names.clone();
        let origin = Origin { log: compiled.log.clone(), inputs: Vec::new(), aliases };
        self.load(&JitOptions::new(), &compiled.image, origin)
            .map_err(|error| error.prefix("cannot load the compiled code"))
    }

    fn best_target(&self) -> Result<String> {
        let (nvrtc, gpu) = (Nvrtc::get()?, self.device().compute_capability()?);
        let gpu = 10 * gpu.major() + gpu.minor();
        // If NVRTC supports no such architecture, its own error says so.
        let nearest =
            nvrtc.architectures.iter().copied().filter(|&known| known <= gpu).max().unwrap_or(gpu);
        let is_ptx_accepted = nvrtc.version <= crate::driver_version()?;
        Ok(format!("{}_{nearest}", if is_ptx_accepted { "compute" } else { "sm" }))
    }
}

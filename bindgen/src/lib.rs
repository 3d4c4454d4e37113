//! Compiles CUDA C++ in a build script, and generates a typed Rust function for each kernel.
//!
//! ```no_run
//! // build.rs
//! fn main() -> cudrive_build::Result<()> {
//!     cudrive_build::Build::new().file("kernels/saxpy.cu").generate("saxpy")
//! }
//! ```
//!
//! ```text
//! mod saxpy {
//!     include!(concat!(env!("OUT_DIR"), "/saxpy.rs"));
//! }
//!
//! let kernels = saxpy::Kernels::load(&ctx)?;
//! // SAFETY: saxpy reads n floats of x and updates n floats of y.
//! unsafe { kernels.saxpy(&stream, config, 2.0, &x, &mut y, n)? };
//! ```
//!
//! The build needs nvcc and no GPU. The generated code needs the `cudrive` crate, whose manual has the
//! full example and the rules for names and types under `cudrive::manual::bindings`.

mod cpp;
mod error;
mod nvcc;
mod output;
mod rust;

use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Mutex;

use self::cpp::Unit;
use self::error::bail;
pub use self::error::{Error, Result};
use self::nvcc::Nvcc;

/// The source files and the options of one set of bindings.
#[derive(Clone, Debug)]
#[must_use]
pub struct Build {
    files: Vec<PathBuf>,
    architectures: Vec<String>,
    includes: Vec<PathBuf>,
    flags: Vec<String>,
    mapped_types: Vec<(String, String)>,
    nvcc: Option<PathBuf>,
    out_dir: Option<PathBuf>,
    tells_cargo: bool,
}

impl Build {
    /// Creates a build with no files.
    pub fn new() -> Self {
        let (files, architectures, includes, flags, mapped_types, nvcc, out_dir) =
            Default::default();
        Self {
            files,
            architectures,
            includes,
            flags,
            mapped_types,
            nvcc,
            out_dir,
            tells_cargo: true,
        }
    }

    /// Adds a source file. Each file is compiled by itself, to an image of its own.
    pub fn file(self, path: impl Into<PathBuf>) -> Self {
        self.files([path])
    }

    /// Adds several source files.
    pub fn files(mut self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.files.extend(paths.into_iter().map(Into::into));
        self
    }

    /// Adds an architecture, such as `sm_80` or `sm_90a`. The image gets machine code for the architecture, and
    /// PTX that the driver can compile for later GPUs.
    ///
    /// If neither this method nor a flag names an architecture, the architecture is `sm_75`.
    pub fn architecture(mut self, architecture: impl Into<String>) -> Self {
        self.architectures.push(architecture.into());
        self
    }

    /// Adds a folder in which to look for included files.
    pub fn include(mut self, dir: impl Into<PathBuf>) -> Self {
        self.includes.push(dir.into());
        self
    }

    /// Defines a macro.
    pub fn define(self, name: &str, value: impl std::fmt::Display) -> Self {
        // nvcc would split the value at a comma.
        self.flag(format!("-D{name}={}", value.to_string().replace(',', "\\,")))
    }

    /// Adds one argument to nvcc's command line, such as `--use_fast_math`.
    pub fn flag(self, flag: impl Into<String>) -> Self {
        self.flags([flag])
    }

    /// Adds several arguments to nvcc's command line.
    pub fn flags(mut self, flags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.flags.extend(flags.into_iter().map(Into::into));
        self
    }

    /// Uses a Rust type wherever the kernels have the C++ class, enum or typedef called `cpp`.
    ///
    /// `rust` is Rust source, with paths from a crate's root, such as `[f32; 4]` or `crate::Vertex`. The type must
    /// implement `bytemuck::Pod` and have the C++ type's size, or the bindings do not compile. The namespace of
    /// `cpp` is ignored.
    pub fn map_type(mut self, cpp: impl Into<String>, rust: impl Into<String>) -> Self {
        self.mapped_types.push((cpp.into(), rust.into()));
        self
    }

    /// Uses this nvcc, instead of searching for one.
    pub fn nvcc(mut self, path: impl Into<PathBuf>) -> Self {
        self.nvcc = Some(path.into());
        self
    }

    /// Writes to this folder, instead of cargo's `OUT_DIR`.
    pub fn out_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.out_dir = Some(dir.into());
        self
    }

    /// Sets whether to print instructions for cargo, which is the default. If not, warnings go to standard error.
    pub fn cargo_metadata(mut self, print: bool) -> Self {
        self.tells_cargo = print;
        self
    }

    /// Compiles the files in parallel, and writes the bindings to `{name}.rs`.
    ///
    /// The image goes to `{name}.fatbin` beside the bindings. With several files, the images are `{name}.0.fatbin`
    /// and so on. Cargo is told to run the build script again if a source file, an included file or nvcc changes.
    ///
    /// # Errors
    /// Fails if there is no nvcc, if a file does not compile, or if `{name}.rs` exists and was not generated.
    /// Nothing is written then.
    pub fn generate(&self, name: &str) -> Result<()> {
        if self.files.is_empty() {
            bail!("there is nothing to compile: add a source file with Build::file");
        }
        let Some(dir) =
            self.out_dir.clone().or_else(|| std::env::var_os("OUT_DIR").map(Into::into))
        else {
            bail!(
                "OUT_DIR is not set: call this from a build script, or give a folder with Build::out_dir"
            );
        };
        let place = output::Place::new(dir, name, self.files.len())?;
        let nvcc = Nvcc::new(self)?;
        let units = self.compile_all(&nvcc)?;
        let bindings = rust::bindings(&units, &place.image_names, &self.mapped_types);
        place.write(&bindings.source, units.iter().map(|unit| &unit.image[..]))?;

        let warnings = units.iter().map(|unit| &unit.warnings).chain(&bindings.warnings);
        warnings.for_each(|warning| output::warn(warning, self.tells_cargo));
        if self.tells_cargo {
            output::watch(&nvcc, units.iter().flat_map(|unit| &unit.inputs));
        }
        Ok(())
    }

    fn compile_all(&self, nvcc: &Nvcc) -> Result<Vec<Unit>> {
        let jobs = std::env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok());
        let jobs =
            jobs.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZero::get);
        let mut units = Vec::from_iter(self.files.iter().map(|_| None));
        let queue = Mutex::new(self.files.iter().zip(&mut units));
        let next = || queue.lock().ok()?.next();
        std::thread::scope(|scope| {
            for _ in 0..jobs.min(self.files.len()) {
                scope.spawn(|| {
                    while let Some((file, unit)) = next() {
                        *unit = Some(Unit::compile(nvcc, file));
                    }
                });
            }
        });
        units.into_iter().flatten().collect()
    }
}

impl Default for Build {
    fn default() -> Self {
        Self::new()
    }
}

//! The options of a compilation.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::Cache;

/// Settings for [`compile`](super::compile) and [`Context::compile_with`](crate::Context::compile_with).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CompileOptions {
    file_name: Option<String>,
    pub(super) target: Option<String>,
    pub(super) flags: Vec<String>,
    pub(super) include_dirs: Vec<PathBuf>,
    pub(super) headers: BTreeMap<String, String>,
    pub(super) name_expressions: Vec<String>,
    pub(super) cache: Option<Cache>,
}

impl CompileOptions {
    /// Creates options with the compiler's defaults and no cache. The source can include the
    /// headers that came with NVRTC.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the source's file name, which appears in the compiler's messages.
    pub fn file_name(mut self, name: impl Into<String>) -> Self {
        self.file_name = Some(name.into());
        self
    }

    /// Sets the target: a name such as `compute_90` for PTX, or `sm_90` for a cubin.
    pub fn target(mut self, target: impl Into<String>) -> Self {
        self.target = Some(target.into());
        self
    }

    /// Adds one of NVRTC's options, such as `--use_fast_math` or `-std=c++20`.
    pub fn flag(mut self, flag: impl Into<String>) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Defines a macro.
    pub fn define(self, name: &str, value: impl std::fmt::Display) -> Self {
        self.flag(format!("-D{name}={value}"))
    }

    /// Adds a folder to search for included files, after the folders that flags name.
    pub fn include_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.include_dirs.push(dir.into());
        self
    }

    /// Adds an in-memory header, so that `#include "name"` includes `text`.
    pub fn header(mut self, name: impl Into<String>, text: impl Into<String>) -> Self {
        self.headers.insert(name.into(), text.into());
        self
    }

    /// Instantiates a kernel or variable, such as `scale<float>` or `&table`.
    /// [`Library::kernel`](crate::Library::kernel) or [`Library::global`](crate::Library::global)
    /// then accepts the same text as a name.
    #[doc(alias = "nvrtcAddNameExpression")]
    pub fn name_expression(mut self, expression: impl Into<String>) -> Self {
        self.name_expressions.push(expression.into());
        self
    }

    /// Looks for the result in `cache` before compiling, and stores a new result there.
    pub fn cache(mut self, cache: Cache) -> Self {
        self.cache = Some(cache);
        self
    }

    pub(super) fn name(&self) -> &str {
        self.file_name.as_deref().unwrap_or("source.cu")
    }

    pub(super) fn has_target(&self) -> bool {
        let names_one =
            |flag: &String| flag.starts_with("-arch") || flag.starts_with("--gpu-architecture");
        self.target.is_some() || self.flags.iter().any(names_one)
    }
}

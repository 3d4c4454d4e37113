//! What to compile with.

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
    /// The compiler's defaults, and no cache. The headers that came with NVRTC can be included.
    pub fn new() -> Self {
        Self::default()
    }

    /// What messages call the source.
    pub fn file_name(mut self, name: impl Into<String>) -> Self {
        self.file_name = Some(name.into());
        self
    }

    /// `compute_90` or the like for PTX, and `sm_90` or the like for a cubin.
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

    /// Adds a folder to look for included files in, after those that flags name.
    pub fn include_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.include_dirs.push(dir.into());
        self
    }

    /// Makes `#include "name"` give `text`.
    pub fn header(mut self, name: impl Into<String>, text: impl Into<String>) -> Self {
        self.headers.insert(name.into(), text.into());
        self
    }

    /// Instantiates a kernel or variable such as `scale<float>` or `&table`, which
    /// [`Library::kernel`](crate::Library::kernel) or [`global`](crate::Library::global) then finds by the same text.
    #[doc(alias = "nvrtcAddNameExpression")]
    pub fn name_expression(mut self, expression: impl Into<String>) -> Self {
        self.name_expressions.push(expression.into());
        self
    }

    /// Looks there first, and stores the result there.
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

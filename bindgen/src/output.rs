//! Writing the generated files, and talking to cargo.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Result, bail, cannot, printable};
use crate::nvcc::{Nvcc, VARIABLES};
use crate::rust::MARK;

/// Where the bindings and their images go.
pub(crate) struct Place {
    dir: PathBuf,
    bindings: PathBuf,
    pub image_names: Vec<String>,
}

impl Place {
    pub fn new(dir: PathBuf, name: &str, images: usize) -> Result<Self> {
        if name.is_empty() || name.contains(std::path::is_separator) {
            bail!(
                "{name:?} is not a name for bindings: give a file's name without its folder and `.rs`"
            );
        }
        let bindings = dir.join(format!("{name}.rs"));
        let is_generated = |old: &[u8]| String::from_utf8_lossy(old).contains(MARK);
        if fs::read(&bindings).is_ok_and(|old| !old.is_empty() && !is_generated(&old)) {
            bail!(
                "{bindings:?} exists and was not generated: move that file, or choose another folder or name"
            );
        }
        let image_names = match images {
            1 => vec![format!("{name}.fatbin")],
            _ => (0..images).map(|index| format!("{name}.{index}.fatbin")).collect(),
        };
        Ok(Self { dir, bindings, image_names })
    }

    pub fn write<'a>(&self, source: &str, images: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        fs::create_dir_all(&self.dir).map_err(cannot("create", &self.dir))?;
        self.image_names
            .iter()
            .zip(images)
            .try_for_each(|(name, image)| update(&self.dir.join(name), image))?;
        update(&self.bindings, source.as_bytes())
    }
}

/// Leaves an unchanged file alone, so that cargo does not compile it again.
fn update(path: &Path, contents: &[u8]) -> Result<()> {
    match fs::read(path).is_ok_and(|old| old == contents) {
        true => Ok(()),
        false => fs::write(path, contents).map_err(cannot("write", path)),
    }
}

pub(crate) fn warn(warning: &str, tells_cargo: bool) {
    for line in printable(warning).lines().filter(|line| !line.trim().is_empty()) {
        if tells_cargo { println!("cargo::warning={line}") } else { eprintln!("{line}") }
    }
}

/// Tells cargo what the bindings depend on.
pub(crate) fn watch<'a>(nvcc: &'a Nvcc, inputs: impl Iterator<Item = &'a PathBuf>) {
    VARIABLES.iter().for_each(|name| println!("cargo::rerun-if-env-changed={name}"));
    for input in BTreeSet::from_iter(inputs.chain([&nvcc.path])) {
        // A line break would end the instruction and start another.
        println!("cargo::rerun-if-changed={}", input.to_string_lossy().replace(['\n', '\r'], " "));
    }
}

//! Compiles the CUDA C++ under `kernels/` into the images that are checked in beside it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::shell;

/// The oldest toolkit that cudrive supports and its default target, so that every driver accepts the output.
const OLDEST: (&str, &str) = ("12.0", "sm_75");

/// The sources that need more, each with the oldest toolkit and target that serve it.
const NEWER: [(&str, (&str, &str)); 2] =
    [("conditional.cu", ("12.4", "sm_75")), ("poisson.cu", ("12.4", "sm_75"))];

/// The other forms of `images.cu` that the loader's tests need.
const BINARY_IMAGES: [(&str, &[&str]); 4] = [
    ("images.sm_50.cubin", &["-cubin", "-arch=sm_50", "-Wno-deprecated-gpu-targets"]),
    ("images.sm_90.cubin", &["-cubin", "-arch=sm_90"]),
    ("images.fatbin", &["-fatbin", "-arch=sm_75", "--no-compress"]),
    ("images.compressed.fatbin", &["-fatbin", "-arch=sm_75", "-Xfatbin=-compress-all"]),
];

/// `given` is one compiler for everything, in place of the fetched ones.
pub fn compile(given: Option<&str>) -> Result<()> {
    let dir = shell::root().join("kernels");
    let nvcc = |toolkit| -> Result<Command> {
        let mut command = Command::new(
            given.map_or_else(|| fetch_nvcc(toolkit), |path| Ok(std::path::absolute(path)?))?,
        );
        command.current_dir(&dir);
        Ok(command)
    };
    for entry in fs::read_dir(&dir)? {
        let source = PathBuf::from(entry?.file_name());
        if source.extension().is_some_and(|extension| extension == "cu") {
            let (toolkit, target) = NEWER
                .iter()
                .find(|(name, _)| source.ends_with(name))
                .map_or(OLDEST, |entry| entry.1);
            let ptx = source.with_extension("ptx");
            shell::run(nvcc(toolkit)?.args(["-ptx", "-arch", target, "-o"]).arg(ptx).arg(source))?;
        }
    }
    for (name, flags) in BINARY_IMAGES {
        shell::run(nvcc(OLDEST.0)?.args(flags).args(["-o", name, "images.cu"]))?;
    }
    Ok(())
}

fn fetch_nvcc(toolkit: &str) -> Result<PathBuf> {
    let prefix = shell::tool_dir(&format!("nvcc-{toolkit}"));
    let nvcc = prefix.join("bin/nvcc");
    if !nvcc.exists() {
        let create = ["create", "--yes", "--quiet", "--channel=conda-forge", "--prefix"];
        let packages = ["cuda-nvcc-tools", "cuda-nvcc-impl", "cuda-cudart-dev"]
            .map(|name| format!("{name}={toolkit}"));
        shell::run(Command::new("micromamba").args(create).arg(&prefix).args(packages))?;
    }
    Ok(nvcc)
}

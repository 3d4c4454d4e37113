//! Compiles the CUDA C++ under `kernels/` into the images that are checked in beside it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::shell;

/// The oldest toolkit that cudrive supports, so that every driver accepts the output.
const TOOLKIT: [&str; 3] = ["cuda-nvcc-tools=12.0", "cuda-nvcc-impl=12.0", "cuda-cudart-dev=12.0"];

/// The other forms of `images.cu` that the loader's tests need.
const BINARY_IMAGES: [(&str, &[&str]); 4] = [
    ("images.sm_50.cubin", &["-cubin", "-arch=sm_50", "-Wno-deprecated-gpu-targets"]),
    ("images.sm_90.cubin", &["-cubin", "-arch=sm_90"]),
    ("images.fatbin", &["-fatbin", "-arch=sm_75", "--no-compress"]),
    ("images.compressed.fatbin", &["-fatbin", "-arch=sm_75", "-Xfatbin=-compress-all"]),
];

pub fn compile(nvcc: Option<&str>) -> Result<()> {
    let nvcc = match nvcc {
        Some(path) => std::path::absolute(path)?,
        None => fetch_nvcc()?,
    };
    let dir = shell::root().join("kernels");
    let nvcc = || {
        let mut command = Command::new(&nvcc);
        command.current_dir(&dir);
        command
    };
    for entry in fs::read_dir(&dir)? {
        let source = PathBuf::from(entry?.file_name());
        if source.extension().is_some_and(|extension| extension == "cu") {
            let ptx = source.with_extension("ptx");
            shell::run(nvcc().args(["-ptx", "-arch=sm_75", "-o"]).arg(ptx).arg(source))?;
        }
    }
    for (name, flags) in BINARY_IMAGES {
        shell::run(nvcc().args(flags).args(["-o", name, "images.cu"]))?;
    }
    Ok(())
}

fn fetch_nvcc() -> Result<PathBuf> {
    let prefix = shell::tool_dir("nvcc-12.0");
    let nvcc = prefix.join("bin/nvcc");
    if !nvcc.exists() {
        let create = ["create", "--yes", "--quiet", "--channel=conda-forge", "--prefix"];
        shell::run(Command::new("micromamba").args(create).arg(&prefix).args(TOOLKIT))?;
    }
    Ok(nvcc)
}

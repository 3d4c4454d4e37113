//! Compiles the CUDA C++ under `kernels/` into the images that are checked in beside it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::shell;

/// The oldest toolkit that cudrive supports, so that every driver accepts the output.
const OLDEST: &str = "12.0";

/// Sources become PTX for `sm_75`, but for these, each with the oldest toolkit and target that serve it.
const SPECIAL: [(&str, &str, &[&str]); 9] = [
    ("callee.cu", OLDEST, &["-arch=sm_75", "-rdc=true"]),
    ("caller.cu", OLDEST, &["-arch=sm_75", "-rdc=true"]),
    ("conditional.cu", "12.4", &["-arch=sm_75"]),
    ("debug.cu", OLDEST, &["-arch=sm_90", "-G"]),
    ("features.cu", OLDEST, &["-arch=sm_90"]),
    ("hopper.cu", OLDEST, &["-arch=sm_90"]),
    ("mistakes.cu", OLDEST, &["-arch=sm_90", "-lineinfo"]),
    ("ordinary.cu", OLDEST, &["-arch=sm_90"]),
    ("poisson.cu", "12.4", &["-arch=sm_75"]),
];

/// The other forms that tests need, each made from the source that its name starts with.
const OTHER_IMAGES: [(&str, &str, &[&str]); 8] = [
    ("images.sm_50.cubin", OLDEST, &["-cubin", "-arch=sm_50", "-Wno-deprecated-gpu-targets"]),
    ("images.sm_90.cubin", OLDEST, &["-cubin", "-arch=sm_90"]),
    ("images.fatbin", OLDEST, &["-fatbin", "-arch=sm_75", "--no-compress"]),
    ("images.compressed.fatbin", OLDEST, &["-fatbin", "-arch=sm_75", "-Xfatbin=-compress-all"]),
    (
        "images.zstd.fatbin",
        "12.8",
        &["-fatbin", "-arch=sm_75", "--compress-mode=size", "-Xfatbin=-compress-all"],
    ),
    ("library.sm_90.cubin", OLDEST, &["-cubin", "-arch=sm_90"]),
    (
        "testing.fatbin",
        OLDEST,
        &[
            "-fatbin",
            "-gencode=arch=compute_75,code=[sm_75,sm_90,compute_75]",
            "-Xfatbin=-compress-all",
        ],
    ),
    (
        "writes.fatbin",
        OLDEST,
        &[
            "-fatbin",
            "--no-compress",
            "-gencode=arch=compute_75,code=compute_75",
            "-gencode=arch=compute_90,code=sm_90",
        ],
    ),
];

/// These become a fatbin and Rust bindings instead, with these options of `cudrive bindgen`.
const BINDINGS: [(&str, &[&str]); 2] =
    [("bindings.cu", &["--map=float2=[f32; 2]"]), ("saxpy.cu", &[])];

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
        if let Some((_, options)) = BINDINGS.iter().find(|(name, _)| source.ends_with(name)) {
            let mut bindgen = shell::cargo();
            bindgen.current_dir(&dir).env("CUDRIVE_NVCC", nvcc(OLDEST)?.get_program());
            bindgen.args(["run", "--quiet", "--package=cudrive-cli", "--", "bindgen", "--out=."]);
            shell::run(bindgen.args(*options).arg(source))?;
        } else if source.extension().is_some_and(|extension| extension == "cu") {
            let special = SPECIAL.iter().find(|(name, ..)| source.ends_with(name));
            let (toolkit, flags) =
                special.map_or((OLDEST, &["-arch=sm_75"][..]), |entry| (entry.1, entry.2));
            let ptx = source.with_extension("ptx");
            shell::run(nvcc(toolkit)?.args(flags).args(["-ptx", "-o"]).arg(&ptx).arg(source))?;
            fs::write(dir.join(&ptx), without_paths(&fs::read_to_string(dir.join(&ptx))?))?;
        }
    }
    for (name, toolkit, flags) in OTHER_IMAGES {
        let source = format!("{}.cu", name.split('.').next().unwrap_or(name));
        shell::run(nvcc(toolkit)?.args(flags).args(["-o", name, &source]))?;
    }
    Ok(())
}

/// Leaves out the folders of the source files, and the DWARF of `-G`, which has them too.
fn without_paths(ptx: &str) -> String {
    let code = match ptx.contains(", debug") {
        true => &ptx.split("\t.section").next().unwrap_or(ptx).replace(", debug", ""),
        false => ptx,
    };
    let shorten = |line: &str| match (line.split_once('"'), line.rsplit_once('/')) {
        (Some((start, _)), Some((_, name))) if start.contains(".file") => {
            format!("{start}\"{name}")
        }
        _ => line.to_owned(),
    };
    code.split_inclusive('\n').map(shorten).collect()
}

fn fetch_nvcc(toolkit: &str) -> Result<PathBuf> {
    let packages = ["cuda-nvcc-tools", "cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cccl"]
        .map(|name| format!("{name}={toolkit}"));
    Ok(shell::conda_prefix(&format!("nvcc-{toolkit}"), "bin/nvcc", &packages)?.join("bin/nvcc"))
}

//! `cudrive bindgen`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use cudrive_build::Build;

#[derive(clap::Args)]
pub struct Arguments {
    /// The CUDA C++ source.
    file: PathBuf,
    /// The folder for FILE.rs and FILE.fatbin.
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The architectures to compile for, such as sm_90 or 80,90. The default is sm_75.
    #[arg(long, value_delimiter = ',')]
    arch: Vec<String>,
    /// Uses a Rust type for a C++ type, as in 'float4=[f32; 4]'.
    #[arg(long, value_name = "CPP=RUST", value_parser = mapping)]
    map: Vec<(String, String)>,
    /// Further arguments for nvcc.
    #[arg(last = true)]
    nvcc_flags: Vec<String>,
}

fn mapping(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(cpp, rust)| !cpp.is_empty() && !rust.is_empty());
    pair.map(|(cpp, rust)| (cpp.to_owned(), rust.to_owned())).ok_or("write a mapping as CPP=RUST")
}

pub fn run(Arguments { file, out, arch, map, nvcc_flags }: Arguments) -> Result<()> {
    let name = file.file_stem().and_then(|stem| stem.to_str());
    let name = name.with_context(|| format!("{file:?} does not end in a file's name in UTF-8"))?;
    let build = Build::new().file(&file).out_dir(out).flags(nvcc_flags).cargo_metadata(false);
    let build = arch.into_iter().fold(build, Build::architecture);
    Ok(map
        .into_iter()
        .fold(build, |build, (cpp, rust)| build.map_type(cpp, rust))
        .generate(name)?)
}

//! With the feature `cuda-driver-sys`, tells the linker where libcuda is. That crate looks only in
//! `CUDA_LIBRARY_PATH` and in the toolkit's usual folders.

use std::env;
use std::path::PathBuf;

const PREFIXES: [&str; 4] = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CONDA_PREFIX"];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA_DRIVER_SYS").is_none() {
        return;
    }
    PREFIXES.iter().for_each(|name| println!("cargo::rerun-if-env-changed={name}"));
    let target = match env::var("CARGO_CFG_TARGET_ARCH").as_deref() {
        Ok("aarch64") => "targets/sbsa-linux/lib/stubs",
        _ => "targets/x86_64-linux/lib/stubs",
    };
    let inner = ["lib64/stubs", "lib/stubs", target, "lib64", "lib", "lib/x64", "Library/lib"];
    let prefixes = PREFIXES.into_iter().filter_map(env::var_os).map(PathBuf::from);
    let dirs = prefixes
        .filter(|prefix| prefix.is_absolute())
        .flat_map(|prefix| inner.map(|dir| prefix.join(dir)));
    let mut dirs = dirs.chain(["/usr/lib/wsl/lib".into()]);
    let found =
        dirs.find(|dir| ["libcuda.so", "cuda.lib"].iter().any(|file| dir.join(file).exists()));
    // A line break would end the instruction and start another.
    if let Some(dir) = found.as_ref().and_then(|dir| dir.to_str()).filter(|dir| !dir.contains('\n'))
    {
        println!("cargo::rustc-link-search=native={dir}");
    }
}

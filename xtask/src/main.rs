//! Maintenance commands: `cargo xtask <command>`.

mod api;
#[cfg(feature = "generator")]
mod bindings;
mod bundle;
mod candle;
mod kernels;
mod outside;
mod release;
mod shell;
mod toolchains;
mod user_crate;

use anyhow::{Result, bail};

const USAGE: &str = "usage: cargo xtask <command>

  bindings [INCLUDE_DIR]  regenerate cuda-sys from cuda.h (needs libclang; pip fetches the header)
  kernels [NVCC]          recompile the test kernels (micromamba fetches nvcc)
  bundle                  build gpu-bundle/, which runs on a GPU machine without Rust
  graphics                build graphics-bundle/, which shares memory with ash, wgpu and EGL on a GPU machine
  candle                  build candle-bundle/, which checks and times candle on a GPU machine
  api [--check]           compare the API with the release, and list it in api/ (micromamba fetches Rust)
  release COMMIT          freeze that commit's API and examples in api/released/ (micromamba fetches Rust)
  released-examples       run the examples of every release against today's code
  outside-programs        run a C program and cudarc's driver tests on the emulator (pip fetches NVRTC)
  user-crate              test the crate that docs/bindings.md shows, outside the checkout (pip fetches nvcc)
  portability             type-check with the oldest Rust, and for Windows and aarch64 (micromamba fetches Rust)";

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    match args[..] {
        ["bindings"] => generate_bindings(None),
        ["bindings", include_dir] => generate_bindings(Some(include_dir)),
        ["kernels"] => kernels::compile(None),
        ["kernels", nvcc] => kernels::compile(Some(nvcc)),
        ["bundle"] => bundle::build(),
        ["graphics"] => bundle::build_graphics(),
        ["candle"] => candle::build(),
        ["api"] => api::list(api::Mode::Update),
        ["api", "--check"] => api::list(api::Mode::Check),
        ["release", commit] => release::freeze(commit),
        ["released-examples"] => release::run_examples(),
        ["outside-programs"] => outside::run(),
        ["user-crate"] => user_crate::test(),
        ["portability"] => toolchains::check_portability(),
        _ => bail!(USAGE),
    }
}

#[cfg(feature = "generator")]
use bindings::generate as generate_bindings;

#[cfg(not(feature = "generator"))]
fn generate_bindings(include_dir: Option<&str>) -> Result<()> {
    let rerun = ["run", "--quiet", "--package=xtask", "--features=generator", "--", "bindings"];
    shell::run(shell::cargo().args(rerun).args(include_dir.map(std::path::absolute).transpose()?))
}

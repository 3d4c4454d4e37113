//! Builds bundles of tests, examples and benchmarks, for a machine that has no Rust.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{shell, user_crate};

const FEATURES: &str =
    "--features=cudrive/decompress,cudrive/demangle,cudrive/dlpack,cudrive/nvrtc";
const MOST_BYTES: u64 = 40 << 20;

pub fn build() -> Result<()> {
    make("gpu-bundle", "xtask/run.sh", collect_workspace)
}

pub fn build_graphics() -> Result<()> {
    make("graphics-bundle", "graphics/run.sh", |programs| {
        let all = "--release --manifest-path=graphics/Cargo.toml --target-dir=target/graphics --examples --tests";
        collect(&mut cargo(all), programs)
    })
}

/// Fills the folder `name` with `script`, and an archive of the programs that `collect` gives.
fn make(name: &str, script: &str, collect: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let (bundle, programs) = (shell::root().join(name), shell::tool_dir("programs"));
    for dir in [&bundle, &programs] {
        shell::empty_dir(dir)?;
    }
    collect(&programs)?;
    let archive = bundle.join("programs.tar.gz");
    shell::run(Command::new("tar").arg("-czf").arg(&archive).arg("-C").arg(&programs).arg("."))?;
    let bytes = fs::metadata(archive)?.len();
    fs::copy(shell::root().join(script), bundle.join("run.sh"))?;
    ensure!(
        bytes <= MOST_BYTES,
        "the bundle has {bytes} bytes, and should have at most {MOST_BYTES}"
    );
    println!("{name}/ is ready ({:.1} MiB)", bytes as f64 / f64::from(1 << 20));
    Ok(())
}

fn cargo(arguments: &str) -> Command {
    let mut cargo = shell::cargo();
    cargo
        .args(["build", "--message-format=json-render-diagnostics"])
        .args(arguments.split_whitespace());
    cargo
}

fn collect_workspace(programs: &Path) -> Result<()> {
    // The other tests use no GPU.
    let tests = "--profile=bundle -p cudrive -p cudrive-emulator -p neighbours --test=suite --test=footprint --test=neighbours --lib";
    collect(cargo(tests).arg(FEATURES), programs)?;
    let linked = "--profile=bundle -p cudrive --features=cuda-driver-sys --test=driver_sys";
    collect(cargo(linked).env("CUDA_HOME", toolkit_stand_in()?), programs)?;
    collect(
        cargo("--release -p cudrive -p cudrive-cli -p bench --examples --bins").arg(FEATURES),
        programs,
    )?;
    let user = user_crate::create()?;
    let mut user_tests = user_crate::cargo_test(user.path())?;
    user_tests
        .env("CARGO_PROFILE_DEV_STRIP", "true")
        .args(["--no-run", "--message-format=json-render-diagnostics"]);
    collect(&mut user_tests, programs)
}

/// A folder that has the emulator as its libcuda, for `cuda-driver-sys` to link against.
fn toolkit_stand_in() -> Result<PathBuf> {
    shell::run(shell::cargo().args(["build", "--quiet", "--package=cudrive-emulator-shared"]))?;
    let home = shell::tool_dir("cuda-home");
    fs::create_dir_all(home.join("lib64"))?;
    fs::copy(
        shell::root().join("target/debug/libcuda_emulator.so"),
        home.join("lib64/libcuda.so"),
    )?;
    Ok(home)
}

/// Runs `cargo`, and copies the programs that it builds into `programs`.
fn collect(cargo: &mut Command, programs: &Path) -> Result<()> {
    for message in shell::output(cargo)?.lines() {
        let message: Value = serde_json::from_str(message)?;
        let (name, kind) = (
            message["target"]["name"].as_str().unwrap_or_default(),
            message["target"]["kind"][0].as_str(),
        );
        let in_emulator =
            message["package_id"].as_str().is_some_and(|id| id.contains("cudrive-emulator"));
        let place = match (kind, name) {
            (Some("test"), _) if in_emulator => format!("tests/emulator-{name}"),
            (Some("test"), _) => format!("tests/{name}"),
            (Some("lib"), "my_kernels") => "tests/user-crate".to_owned(),
            (Some("cdylib"), "torch_plugin") => format!("tests/lib{name}.so"),
            (Some("example"), _) => format!("examples/{name}"),
            (Some("bin"), _) => format!("bin/{name}"),
            _ => continue,
        };
        // Warnings name their target too.
        if let Some(file) = message["executable"].as_str().or(message["filenames"][0].as_str()) {
            let place = programs.join(place);
            fs::create_dir_all(place.parent().context("it has no folder")?)?;
            fs::copy(file, place)?;
        }
    }
    Ok(())
}

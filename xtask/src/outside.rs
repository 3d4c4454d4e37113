//! Runs programs that know nothing of cudrive on the emulator, as their `libcuda.so.1`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell;

const CUDARC_FEATURES: &str = "--features=std,driver,nvrtc,dynamic-loading,cuda-13000";
/// Three of cudarc's tests compare times, and two run ten billion instructions.
const SKIPPED: [&str; 3] = ["test_par_launch", "faster", "test_multi_stream"];

pub fn run() -> Result<()> {
    let (toolkit, dir) = (toolkit()?, shell::tool_dir("outside"));
    shell::empty_dir(&dir)?;
    shell::run(shell::cargo().args(["build", "--quiet", "--package=cudrive-emulator-shared"]))?;
    for name in ["libcuda.so", "libcuda.so.1"] {
        fs::copy(shell::root().join("target/debug/libcuda_emulator.so"), dir.join(name))?;
    }
    let libraries = std::env::join_paths([&dir, &toolkit.join("lib")])?;
    let on_emulator = |program: &Path| {
        let mut command = Command::new(program);
        command.current_dir(&dir).env("LD_LIBRARY_PATH", &libraries);
        command
    };

    let (program, mut cc) = (dir.join("program"), Command::new("cc"));
    cc.args(["-Wall", "-Werror", "-o"])
        .arg(&program)
        .arg(shell::root().join("tests/outside/program.c"));
    shell::run(cc.arg("-I").arg(toolkit.join("include")).arg("-L").arg(&dir).arg("-lcuda"))?;
    shell::run(
        on_emulator(&program)
            .env("CUDRIVE_CHECK", "all")
            .arg(shell::root().join("kernels/vector.ptx")),
    )?;

    let tests = build_cudarc_tests(&dir)?;
    let skips = SKIPPED.map(|name| format!("--skip={name}"));
    shell::run(
        on_emulator(&tests)
            .env("CUDA_HOME", &toolkit)
            .args(["--quiet", "--test-threads=1", "driver::"])
            .args(skips),
    )
}

/// A folder with NVRTC and the headers, from NVIDIA's wheels.
fn toolkit() -> Result<PathBuf> {
    let dir = shell::tool_dir("nvrtc");
    if !dir.join("nvidia").exists() {
        let mut pip = Command::new("python3");
        pip.args(["-m", "pip", "install", "--quiet", "--target"]).arg(&dir);
        shell::run(pip.args(["nvidia-cuda-nvrtc>=13,<13.6", "nvidia-cuda-runtime>=13,<13.6"]))?;
    }
    Ok(dir.join("nvidia/cu13"))
}

fn build_cudarc_tests(dir: &Path) -> Result<PathBuf> {
    let copy = dir.join("cudarc");
    shell::copy_as_workspace(&shell::source_of("cudarc", shell::root())?, &copy)?;
    let mut cargo = shell::cargo();
    cargo.current_dir(&copy).args([
        "test",
        "--lib",
        "--no-run",
        "--no-default-features",
        CUDARC_FEATURES,
    ]);
    cargo
        .args(["--quiet", "--message-format=json", "--target-dir"])
        .arg(shell::root().join("target/cudarc"));
    let messages = shell::output(cargo.env("CARGO_PROFILE_DEV_DEBUG", "false"))?;
    let executable = |line: &str| {
        serde_json::from_str::<Value>(line).ok()?["executable"].as_str().map(PathBuf::from)
    };
    messages.lines().rev().find_map(executable).context("cargo built no tests")
}

//! Freezes a release's API and examples, and runs the frozen examples against today's code.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{api, shell};

/// What the listings are made from.
const SOURCES: [&str; 6] = [
    "Cargo.toml",
    "src",
    "cuda-sys/Cargo.toml",
    "cuda-sys/src",
    "emulator/Cargo.toml",
    "emulator/src",
];
const ARCHIVED: [&str; 3] = ["examples", "kernels", "emulator/shared/src/lib.rs"];

/// Goes into each archive, and makes a user's crate of it once it lies in `target/released/`.
const MANIFEST: &str = r#"[package]
name = "released-examples"
edition = "2024"

# No example uses `cudrive_sys::for_each_function!`, and this file does.
[lib]
path = "emulator/shared/src/lib.rs"

[features]
default = ["demangle", "nvrtc"]
demangle = ["cudrive/demangle"]
nvrtc = ["cudrive/nvrtc"]

[dependencies]
bytemuck = { version = "1.20", features = ["derive", "min_const_generics"] }
cudrive = { path = "../../.." }
cudrive-emulator = { path = "../../../emulator" }
cudrive-sys = { path = "../../../cuda-sys" }
fastrand = "2"
half = { version = "2", features = ["bytemuck"] }

[profile.dev]
debug = "line-tables-only"

[profile.dev.package.cudrive-emulator]
opt-level = 1

[workspace]
"#;

/// Writes the listings and the examples of `commit` to `api/released/`.
pub fn freeze(commit: &str) -> Result<()> {
    let revision = format!("{commit}^{{commit}}");
    let resolve = ["rev-parse", "--verify", "--short=7", "--end-of-options", &revision];
    let commit = shell::output(git().args(resolve))?.trim().to_owned();
    let changed = shell::output(git().args(["diff", "--name-only", &commit, "--"]).args(SOURCES))?;
    ensure!(changed.is_empty(), "check out {commit} first, since these files differ:\n{changed}");
    api::list(api::Mode::Freeze)?;
    let archive = api::released_dir().join(format!("examples-{commit}.tar.gz"));
    let manifest = format!("--add-virtual-file=Cargo.toml:{MANIFEST}");
    shell::run(
        git().args(["archive", &manifest, "--output"]).arg(archive).arg(commit).args(ARCHIVED),
    )
}

/// Builds and runs the examples of every release on the emulator.
pub fn run_examples() -> Result<()> {
    let mut ran = 0;
    for entry in fs::read_dir(api::released_dir())? {
        let entry = entry?;
        if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".tar.gz") {
            let dir = shell::root().join("target/released").join(name);
            unpack(&entry.path(), &dir)?;
            ran += run_each_example(&dir).with_context(|| format!("{name} no longer works"))?;
        }
    }
    ensure!(ran > 0, "api/released/ has no archive of examples");
    println!("{ran} released examples work");
    Ok(())
}

fn unpack(archive: &Path, dir: &Path) -> Result<()> {
    if dir.exists() {
        fs::remove_dir_all(dir)?;
    }
    fs::create_dir_all(dir)?;
    shell::run(Command::new("tar").arg("-xzmf").arg(archive).arg("-C").arg(dir))?;
    // With the workspace's versions, the dependencies are already built.
    fs::copy(shell::root().join("Cargo.lock"), dir.join("Cargo.lock"))?;
    Ok(())
}

fn run_each_example(dir: &Path) -> Result<usize> {
    let cargo = |command: &str| {
        let mut cargo = shell::cargo();
        cargo.current_dir(dir).env("CUDRIVE_BACKEND", "emulator").env_remove("CUDRIVE_DRIVER");
        cargo.args([command, "--quiet", "--target-dir"]).arg(shell::root().join("target"));
        cargo
    };
    shell::run(cargo("build").arg("--examples"))?;
    let examples = fs::read_dir(dir.join("examples"))?.collect::<Result<Vec<_>, _>>()?;
    for example in &examples {
        let file = example.path();
        shell::output(cargo("run").arg("--example").args(file.file_stem()))?;
    }
    Ok(examples.len())
}

fn git() -> Command {
    let mut git = Command::new("git");
    git.current_dir(shell::root());
    git
}

//! Running other programs.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// The root of the repository.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies inside the repository")
}

/// Where a downloaded tool is kept between runs.
pub fn tool_dir(name: &str) -> PathBuf {
    root().join("target/tools").join(name)
}

/// A folder that has `program`, which micromamba makes from `packages` unless it is there.
pub fn conda_prefix(name: &str, program: &str, packages: &[String]) -> Result<PathBuf> {
    let prefix = tool_dir(name);
    if !prefix.join(program).exists() {
        let create = ["create", "--yes", "--quiet", "--channel=conda-forge", "--prefix"];
        run(Command::new("micromamba").args(create).arg(&prefix).args(packages))?;
    }
    Ok(prefix)
}

/// Creates a folder, or empties it.
pub fn empty_dir(dir: &Path) -> Result<()> {
    if dir.exists() {
        std::fs::remove_dir_all(dir)?;
    }
    Ok(std::fs::create_dir_all(dir)?)
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(root());
    cargo
}

/// The folder in which cargo has unpacked a dependency of the workspace in `dir`.
pub fn source_of(name: &str, dir: &Path) -> Result<PathBuf> {
    let metadata = output(cargo().current_dir(dir).args(["metadata", "--format-version=1"]))?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let find = || {
        let package =
            metadata["packages"].as_array()?.iter().find(|package| package["name"] == name)?;
        Some(Path::new(package["manifest_path"].as_str()?).parent()?.to_owned())
    };
    find().with_context(|| format!("cargo has no {name}"))
}

/// Copies a crate to a workspace of its own, since only there does cargo build its unit tests.
pub fn copy_as_workspace(source: &Path, copy: &Path) -> Result<()> {
    empty_dir(copy)?;
    run(Command::new("cp").arg("-pR").arg(source.join(".")).arg(copy))?;
    let manifest = copy.join("Cargo.toml");
    Ok(std::fs::write(&manifest, std::fs::read_to_string(&manifest)? + "\n[workspace]\n")?)
}

pub fn run(command: &mut Command) -> Result<()> {
    output(command.stdout(Stdio::inherit())).map(drop)
}

/// Runs `command` and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot start {:?}", command.get_program()))?;
    ensure!(output.status.success(), "{command:?} failed: {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

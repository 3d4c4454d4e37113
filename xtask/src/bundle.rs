//! Builds `gpu-bundle/`: the tests, examples and benchmark, for a machine that has no Rust.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell;

const MOST_BYTES: u64 = 40 << 20;

pub fn build() -> Result<()> {
    let bundle = shell::root().join("gpu-bundle");
    if bundle.exists() {
        fs::remove_dir_all(&bundle)?;
    }
    // The other tests use no GPU.
    let tests =
        ["--package=cudrive", "--package=cudrive-emulator", "--test=suite", "--test=footprint"];
    let mut bytes = collect(&[&["--profile=bundle"], &tests[..]].concat(), &bundle.join("tests"))?;
    bytes += collect(&["--release", "--package=cudrive", "--examples"], &bundle.join("examples"))?;
    bytes += collect(&["--release", "--package=bench"], &bundle.join("bench"))?;
    fs::copy(shell::root().join("xtask/run.sh"), bundle.join("run.sh"))?;
    ensure!(
        bytes <= MOST_BYTES,
        "the bundle has {bytes} bytes, and should have at most {MOST_BYTES}"
    );
    println!("gpu-bundle/ is ready ({:.1} MiB)", bytes as f64 / f64::from(1 << 20));
    Ok(())
}

/// Builds with these arguments and copies the executables into `dir`. Returns their size.
fn collect(arguments: &[&str], dir: &Path) -> Result<u64> {
    let messages = shell::output(
        shell::cargo().args(["build", "--message-format=json-render-diagnostics"]).args(arguments),
    )?;
    fs::create_dir_all(dir)?;
    let mut bytes = 0;
    for message in messages.lines() {
        let message: Value = serde_json::from_str(message)?;
        let Some(executable) = message["executable"].as_str() else { continue };
        let name = message["target"]["name"].as_str().context("a target has no name")?;
        let in_emulator =
            message["package_id"].as_str().is_some_and(|id| id.contains("cudrive-emulator"));
        bytes += fs::copy(
            executable,
            dir.join(if in_emulator { format!("emulator-{name}") } else { name.to_owned() }),
        )?;
    }
    Ok(bytes)
}

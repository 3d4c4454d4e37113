//! Other Rust toolchains than the one that is installed, from conda-forge.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::shell;

/// For the API listing and other systems.
pub const PINNED: &str = "1.94.0";
const OLDEST: &str = concat!(env!("CARGO_PKG_RUST_VERSION"), ".0");
pub const WINDOWS_TARGET: &str = "x86_64-pc-windows-msvc";
const OTHER_SYSTEMS: [&str; 2] = [WINDOWS_TARGET, "aarch64-unknown-linux-gnu"];
const PUBLISHED: [&str; 5] =
    ["-pcudrive", "-pcudrive-build", "-pcudrive-cli", "-pcudrive-emulator", "-pcudrive-sys"];

/// Type-checks the published crates with the oldest supported Rust, and for other systems.
pub fn check_portability() -> Result<()> {
    let check = |mut cargo: Command, more: &[&str]| {
        cargo.env("RUSTFLAGS", "-Dwarnings").args(["check", "--features=cudrive/dlpack"]);
        shell::run(cargo.args(PUBLISHED).args(more))
    };
    check(cargo(OLDEST)?, &[])?;
    OTHER_SYSTEMS.iter().try_for_each(|target| check(cargo(PINNED)?, &["--target", target]))
}

pub fn target_dir(version: &str) -> PathBuf {
    shell::root().join(format!("target/rust-{version}"))
}

pub fn cargo(version: &str) -> Result<Command> {
    let host = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    let targets = OTHER_SYSTEMS.into_iter().filter(|_| version == PINNED).chain([&*host]);
    let packages = targets
        .map(|target| format!("rust-std-{target}={version}"))
        .chain([format!("rust={version}")]);
    // Its dependencies are a C toolchain, for which the system's serves.
    let arguments: Vec<String> = packages.chain(["--no-deps".to_owned()]).collect();
    let bin = shell::conda_prefix(&format!("rust-{version}"), "bin/cargo", &arguments)?.join("bin");
    let mut cargo = Command::new(bin.join("cargo"));
    cargo.env("RUSTC", bin.join("rustc")).env("RUSTDOC", bin.join("rustdoc"));
    cargo.env("CARGO_TARGET_DIR", target_dir(version)).current_dir(shell::root());
    Ok(cargo)
}

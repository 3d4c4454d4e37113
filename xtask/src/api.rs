//! Lists the public API in `api/`, so that a change to it shows in review.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};

use crate::{shell, toolchains};

const CRATES: [&str; 3] = ["cudrive", "cudrive-emulator", "cudrive-sys"];

/// Rewrites the listings, or if `check` fails where they differ.
pub fn list(check: bool) -> Result<()> {
    for name in CRATES {
        let (path, found) = (shell::root().join(format!("api/{name}.txt")), listing(name)?);
        if !check {
            fs::write(&path, &found)?;
        }
        let known = fs::read_to_string(&path)?;
        let [known, found] = [&known, &found].map(|text| BTreeSet::from_iter(text.lines()));
        known.difference(&found).for_each(|line| println!("- {line}"));
        found.difference(&known).for_each(|line| println!("+ {line}"));
        ensure!(
            known == found,
            "the API of {name} has changed: if that is meant, run `cargo xtask api`"
        );
    }
    Ok(())
}

fn listing(name: &str) -> Result<String> {
    // Rustdoc's JSON is unstable, hence the flag and the pinned toolchain.
    let mut cargo = toolchains::cargo(toolchains::PINNED)?;
    cargo.env("RUSTC_BOOTSTRAP", "1").args([
        "rustdoc",
        "--quiet",
        "--lib",
        "--all-features",
        "--package",
        name,
    ]);
    shell::run(cargo.args(["--", "-Zunstable-options", "--output-format=json"]))?;
    let json = toolchains::target_dir(toolchains::PINNED)
        .join(format!("doc/{}.json", name.replace('-', "_")));
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    let lines = api.items().map(|item| format!("{item}\n"));
    Ok(lines
        .filter(|line| !(is_noise(line) || name == "cudrive-sys" && is_generated(line)))
        .collect())
}

/// Auto traits that are unstable, or that follow from the others.
fn is_noise(line: &str) -> bool {
    line.contains("Freeze for ") || line.contains("UnsafeUnpin for ")
}

/// What comes from the driver's header is listed in `cuda-sys/src/generated`.
fn is_generated(line: &str) -> bool {
    let first = line.split_once("cudrive_sys::").map_or("", |(_, path)| path);
    ["CU", "cu", "cl_", "RESOURCE_", "Driver::cu", "Function::cu"]
        .iter()
        .any(|start| first.starts_with(start))
}

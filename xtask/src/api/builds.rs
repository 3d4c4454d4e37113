//! Runs rustdoc on each build of a crate that users can choose.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result, ensure};
use rustdoc_types::{Crate, FORMAT_VERSION};
use serde_json::Value;

use super::listing::{Fact, Listing, WINDOWS};
use super::names::Names;
use super::{facts, values};
use crate::shell;
use crate::toolchains::{self, PINNED, WINDOWS_TARGET};

/// Lists a package with no features on Linux and Windows, with each feature alone, and with all.
pub fn list(package: &str, released: &Listing) -> Result<Listing> {
    let manifest = manifest(package)?;
    let features = manifest["features"].as_object().context("cargo lists no features")?;
    let mut builds = vec![(WINDOWS, Some(WINDOWS_TARGET), ""), ("linux", None, "")];
    builds.extend(features.keys().map(|name| (&**name, None, &**name)));
    let all_features = Vec::from_iter(features.keys().cloned()).join(",");
    if features.len() > 1 {
        builds.push(("all-features", None, &all_features));
    }

    let (values, released_paths) = (values::of(package)?, released.main_paths());
    let mut listed = Vec::new();
    for (name, target, features) in builds {
        let krate = rustdoc(package, target, features)?;
        let mut facts = facts::of(&Names::new(&krate, &released_paths)?, &values)?;
        facts.extend(feature_facts(&manifest));
        facts.extend(dependency_facts(&manifest, &facts));
        listed.push((name.to_owned(), facts));
    }
    Ok(Listing::of(&listed))
}

fn manifest(package: &str) -> Result<Value> {
    let json = shell::output(shell::cargo().args(["metadata", "--no-deps", "--format-version=1"]))?;
    let metadata: Value = serde_json::from_str(&json)?;
    let found = elements(&metadata["packages"]).find(|found| found["name"] == package);
    found.cloned().with_context(|| format!("the workspace has no package {package}"))
}

fn rustdoc(package: &str, target: Option<&str>, features: &str) -> Result<Crate> {
    let mut cargo = toolchains::cargo(PINNED)?;
    // Rustdoc's JSON is unstable, hence the variable and the pinned toolchain.
    cargo.env("RUSTC_BOOTSTRAP", "1").args(["rustdoc", "--quiet", "--lib", "--package", package]);
    cargo.args(["--no-default-features", "--features", features]);
    cargo.args(target.map(|target| format!("--target={target}")));
    cargo.args(["--", "-Zunstable-options", "--output-format=json", "--cap-lints=allow"]);
    // Private traits decide which types a sealed trait accepts, and a hidden item can be required.
    shell::run(cargo.args(["--document-private-items", "--document-hidden-items"]))?;

    let dir = toolchains::target_dir(PINNED).join(target.unwrap_or_default());
    let path = dir.join(format!("doc/{}.json", package.replace('-', "_")));
    let json = fs::read_to_string(&path)?;
    // Every build writes this file, and none may be mistaken for the next.
    fs::remove_file(path)?;
    let krate: Crate = serde_json::from_str(&json)?;
    ensure!(
        krate.format_version == FORMAT_VERSION,
        "Rust {PINNED} needs rustdoc-types 0.{} in xtask/Cargo.toml",
        krate.format_version
    );
    Ok(krate)
}

/// Each feature, and the other features that it turns on.
fn feature_facts(manifest: &Value) -> Vec<Fact> {
    let mut facts = Vec::new();
    for (name, enables) in manifest["features"].as_object().into_iter().flatten() {
        let enabled = elements(enables).filter_map(Value::as_str);
        let own = enabled.filter(|feature| !feature.contains([':', '/']));
        let claims = own.map(|feature| format!("enables {feature}")).chain(["exists".to_owned()]);
        facts.extend(claims.map(|claim| Fact { item: format!("feature {name}"), claim }));
    }
    facts
}

/// The compatible versions of each dependency that appears in the API.
fn dependency_facts(manifest: &Value, api: &BTreeSet<Fact>) -> Vec<Fact> {
    let normal = elements(&manifest["dependencies"]).filter(|found| found["kind"].is_null());
    let facts = normal.filter_map(|dependency| {
        let (name, requirement) = (dependency["name"].as_str()?, dependency["req"].as_str()?);
        let prefix = format!("{}::", name.replace('-', "_"));
        let numbers: Vec<&str> = requirement.trim_start_matches('^').split('.').collect();
        let significant = numbers.iter().position(|&number| number != "0")?;
        api.iter().any(|fact| fact.claim.contains(&prefix)).then(|| Fact {
            item: format!("dependency {name}"),
            claim: format!("version {}", numbers[..=significant].join(".")),
        })
    });
    facts.collect()
}

fn elements(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

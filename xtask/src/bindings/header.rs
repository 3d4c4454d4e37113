//! What bindgen cannot tell: first versions, and macros that hold a cast or an enumerator.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use regex::Regex;

/// The version in which each export first appeared.
///
/// A function's exports (plain, `_v2`, ...) pair up in order with its `PFN_name_vNNNN` typedefs.
pub fn first_versions(typedefs: &str, exports: &[&str]) -> Result<BTreeMap<String, u32>> {
    let mut versions: BTreeMap<String, Vec<u32>> = BTreeMap::new();
    for found in Regex::new(r"\*\s*PFN_(\w+?)_v(\d{4,5})\)")?.captures_iter(typedefs) {
        versions.entry(found[1].to_owned()).or_default().push(found[2].parse()?);
    }
    let suffix = Regex::new(r"_v\d$")?;
    let mut families: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for export in exports {
        families.entry(suffix.replace(export, "").into_owned()).or_default().push(export);
    }
    let mut first = BTreeMap::new();
    for (base, mut family) in families {
        let mut since = versions.remove(&base).unwrap_or_default();
        since.sort_unstable();
        since.dedup();
        family.sort_unstable();
        ensure!(since.len() == family.len(), "cannot pair {family:?} with versions {since:?}");
        first.extend(family.into_iter().map(str::to_owned).zip(since));
    }
    Ok(first)
}

/// Rust constants, by name, for every `CU*` macro that `is_declared` does not know yet.
pub fn remaining_macros(
    header: &str,
    is_declared: impl Fn(&str) -> bool,
) -> Result<Vec<(String, String)>> {
    let definition = Regex::new(r"(?m)^#define[ \t]+(CU(?:DA)?_\w+)[ \t]+(\S.*?)\s*$")?;
    let cast = Regex::new(r"^\(\((\w+\*?)\)(-?\w+)\)$")?;
    let mut constants = Vec::new();
    for found in definition.captures_iter(header) {
        let (name, body) = (&found[1], &found[2]);
        if is_declared(name) || name == "CUDA_CB" {
            continue;
        }
        let (ty, value) = match cast.captures(body).as_ref().map(|c| (&c[1], &c[2])) {
            Some(("CUdevice", value)) => ("CUdevice", value.to_owned()),
            Some((ty, value)) => (
                if ty == "void*" { "*mut c_void" } else { "CUstream" },
                format!("core::ptr::without_provenance_mut({value} as usize)"),
            ),
            None if body.starts_with("CU_LAUNCH_ATTRIBUTE_") => {
                ("CUlaunchAttributeID", format!("CUlaunchAttributeID::{body}"))
            }
            None if body == "(~0u)" => ("u32", "u32::MAX".to_owned()),
            None => bail!("cannot translate #define {name} {body}"),
        };
        constants.push((name.to_owned(), format!("pub const {name}: {ty} = {value};")));
    }
    Ok(constants)
}

//! Each folder of `src/` is a layer, and names only itself and the layers below it.

use std::path::{Path, PathBuf};

/// From the lowest. `sys` is the crate of raw bindings.
const LAYERS: [&str; 9] = ["sys", "base", "image", "driver", "sync", "alloc", "op", "queue", "api"];

fn src() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

fn files_in(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files_in(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

fn without_comments(text: &str) -> String {
    text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// The paths by which `code`, in a module `depth` levels below the root, reaches outside `allowed`.
///
/// A re-export at the root, as in `crate::Stream` or `crate::{…}`, hides its layer and so counts too.
fn violations(code: &str, depth: usize, allowed: &[&str]) -> Vec<String> {
    let code = without_comments(code);
    let to_root = "super::".repeat(depth);
    let rests = ["crate::", &to_root].map(|root| code.split(root).skip(1).collect::<Vec<_>>());
    let first_word =
        |rest: &str| rest.chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    rests
        .concat()
        .into_iter()
        .map(first_word)
        .filter(|word: &String| !allowed.contains(&&**word))
        .collect()
}

#[test]
fn each_layer_names_only_lower_ones() {
    // The top layer may name anything.
    for (index, layer) in LAYERS.iter().enumerate().take(LAYERS.len() - 1).skip(1) {
        for file in files_in(&src().join(layer)) {
            let depth = file.strip_prefix(src()).unwrap().iter().count()
                - usize::from(file.ends_with("mod.rs"));
            let text = std::fs::read_to_string(&file).unwrap();
            // A module of unit tests lies one level deeper.
            let (code, tests) = text.split_once("#[cfg(test)]").unwrap_or((&text, ""));
            let found = [
                violations(code, depth, &LAYERS[..=index]),
                violations(tests, depth + 1, &LAYERS[..=index]),
            ];
            assert!(found.concat().is_empty(), "{} names {found:?}", file.display());
        }
    }
}

#[test]
fn all_code_lies_in_a_layer() {
    for entry in src().read_dir().unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        assert!(LAYERS.contains(&&*name) || ["lib.rs", "manual.rs"].contains(&&*name), "{name}");
    }
}

#[test]
fn the_check_finds_each_way_up() {
    let code = "use crate::base::Error;\n/// [`crate::Graph`]\nuse crate::queue::Queue;\n\
                use crate::{Stream};\nfn f(_: crate::Event, _: super::Own, _: super::super::api::Kernel) {}";
    assert_eq!(violations(code, 2, &["base"]), ["queue", "", "Event", "api"]);
}

#[test]
fn no_code_counts_references_or_takes_an_unranked_lock() {
    for file in files_in(&src()).into_iter().filter(|file| !file.ends_with("base/mutex.rs")) {
        let code = without_comments(&std::fs::read_to_string(&file).unwrap());
        let imports = code
            .split("std::sync::")
            .skip(1)
            .map(|rest| rest.split([';', '<', '(']).next().unwrap());
        let has_std_lock =
            { imports }.any(|names| names.contains("Mutex") || names.contains("RwLock"));
        assert!(!code.contains("strong_count") && !has_std_lock, "{}", file.display());
    }
}

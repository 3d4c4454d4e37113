//! The manual's lists of driver functions and error kinds match the source, and its links work.

use std::collections::BTreeSet;
use std::path::Path;

use cudrive::sys::Function;

const PAGE: &str = include_str!("../docs/coverage.md");

fn unversioned(name: &str) -> &str {
    name.split("_v").next().unwrap()
}

fn all_functions() -> BTreeSet<&'static str> {
    Function::ALL.iter().map(|function| unversioned(function.name())).collect()
}

/// The Rust under `path`, less comments and strings.
fn code_in(path: &Path) -> String {
    if path.is_dir() {
        return path.read_dir().unwrap().map(|entry| code_in(&entry.unwrap().path())).collect();
    }
    let text = std::fs::read_to_string(path).unwrap();
    let lines = text.lines().filter(|line| !line.trim_start().starts_with("//"));
    lines.flat_map(|line| line.split('"').step_by(2)).flat_map(|code| [code, " "]).collect()
}

fn called() -> BTreeSet<&'static str> {
    let (all, code) =
        (all_functions(), code_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src")));
    let words = code.split(|c: char| !c.is_alphanumeric() && c != '_');
    words.filter_map(|word| all.get(unversioned(word)).copied()).collect()
}

/// The functions or patterns in the tables before and after the second heading.
fn listed() -> [Vec<&'static str>; 2] {
    let (wrapped, raw) = PAGE.split_once("## Only through").unwrap();
    [wrapped, raw].map(|part| {
        let rows = part.lines().filter(|line| line.starts_with('|'));
        rows.flat_map(|row| row.split('`').skip(1).step_by(2))
            .filter(|name| name.starts_with("cu"))
            .collect()
    })
}

fn fits(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    name.strip_prefix(start)
        .is_some_and(|name| (0..=name.len()).any(|skipped| fits(rest, &name[skipped..])))
}

#[test]
fn the_wrapped_functions_are_those_that_the_source_calls() {
    let (called, listed) = (called(), BTreeSet::from_iter(listed()[0].clone()));
    assert_eq!(Vec::from_iter(called.symmetric_difference(&listed)), [] as [&&str; 0]);
}

#[test]
fn every_other_function_has_a_reason_and_every_pattern_a_function() {
    let mut left = &all_functions() - &called();
    for pattern in &listed()[1] {
        let before = left.len();
        left.retain(|name| !fits(pattern, name));
        assert!(left.len() < before, "{pattern} stands for nothing");
    }
    assert_eq!(left, BTreeSet::new());
}

#[test]
fn the_guide_lists_every_error_kind() {
    let source = code_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    let variants = between(&source, "pub enum ErrorKind {", "}");
    let kinds: BTreeSet<&str> = variants.trim().split_terminator(',').map(str::trim).collect();

    let table = between(include_str!("../docs/guide.md"), "| `ErrorKind` |", "\n## ");
    let rows = table.lines().filter(|line| line.starts_with("| `"));
    let listed: BTreeSet<&str> = rows.map(|row| between(row, "`", "`")).collect();
    assert!(kinds.contains("NoDriver"));
    assert_eq!(listed, kinds);
}

/// rustdoc checks the page that a link names, but not the heading.
#[test]
fn every_link_in_the_manual_leads_to_a_file_and_a_heading() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let docs = root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.chain(["README.md", "CONTRIBUTING.md"].map(|name| root.join(name)));
    for page in pages.filter(|path| path.extension().is_some_and(|extension| extension == "md")) {
        let text = std::fs::read_to_string(&page).unwrap();
        let prose = text.split("```").step_by(2);
        let links = prose.flat_map(|prose| prose.split("](").skip(1));
        for link in links.map(|rest| between(rest, "", ")")).filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let works = target.exists() && (heading.is_empty() || has_heading(&target, heading));
            assert!(works, "{} has a broken link to {link}", page.display());
        }
    }
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    text.split_once(start).unwrap().1.split_once(end).unwrap().0
}

/// Derives each heading's anchor as rustdoc and git hosts do.
fn has_heading(page: &Path, anchor: &str) -> bool {
    let text = std::fs::read_to_string(page).unwrap();
    text.lines().filter(|line| line.starts_with('#')).any(|line| {
        let mut heading = line.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        heading.retain(|c| c.is_alphanumeric() || c == '-' || c == '_');
        heading == anchor
    })
}

//! Finds the files that a compilation may read. NVRTC does not report them, so this module errs
//! towards too many: it follows every branch of every `#if`, and looks in every include folder.

use std::collections::btree_map::{BTreeMap, Entry};
use std::path::{Path, PathBuf};

use super::program::Job;

/// Returns the path and contents of each file, or `None` if the files cannot be known, as when a
/// macro names a file.
pub(super) fn reachable(job: &Job<'_>) -> Option<BTreeMap<PathBuf, Vec<u8>>> {
    if job.flags.iter().any(|flag| reads_clock(flag)) {
        return None;
    }
    let beside = |name: &str| Path::new(name).parent().unwrap_or(Path::new("")).to_owned();
    let source_dir = beside(job.options.name());
    let mut dirs = vec![PathBuf::new(), source_dir.clone()];
    dirs.extend(values(&job.flags, &["--include-path", "-I"]).map(PathBuf::from));

    let mut wanted: Vec<(PathBuf, String)> = values(&job.flags, &["--pre-include", "-include"])
        .map(|name| (source_dir.clone(), name.to_owned()))
        .collect();
    let texts = job.options.headers.iter().map(|(name, text)| (beside(name), text.as_str()));
    for (dir, text) in texts.chain([(source_dir, job.source)]) {
        wanted.extend(named_in(text)?.into_iter().map(|name| (dir.clone(), name)));
    }
    let mut files = BTreeMap::new();
    while let Some((own_dir, name)) = wanted.pop() {
        let paths = dirs.iter().chain([&own_dir]).map(|dir| dir.join(&name));
        for path in paths.filter(|path| path.is_file()) {
            // Without this, `../x/a.h` could name itself by ever longer paths.
            let dir = Path::new(".").join(path.parent()?).canonicalize().ok()?;
            if let Entry::Vacant(entry) = files.entry(path) {
                let contents = std::fs::read(entry.key()).ok()?;
                let names = named_in(&String::from_utf8_lossy(&contents))?;
                wanted.extend(names.into_iter().map(|name| (dir.clone(), name)));
                entry.insert(contents);
            }
        }
    }
    Some(files)
}

/// Returns the values that `flags` give an option, as in `-Ix`, `-I=x`, `-I x`, or `-I` and then
/// `x`.
fn values<'a>(flags: &'a [String], spellings: &'a [&str]) -> impl Iterator<Item = &'a str> {
    flags.iter().enumerate().filter_map(|(index, flag)| {
        let rest = spellings.iter().find_map(|spelling| flag.trim().strip_prefix(spelling))?;
        let value = rest.trim_start_matches(['=', ' ']);
        if value.is_empty() { flags.get(index + 1).map(|next| next.trim()) } else { Some(value) }
    })
}

/// Returns the files that `text` names, or `None` if the text's meaning depends on more than those
/// files.
fn named_in(text: &str) -> Option<Vec<String>> {
    let code = without_comments(&text.replace("\r\n", "\n").replace("\\\n", "").replace("%:", "#"));
    if reads_clock(&code) {
        return None;
    }
    let mut names = Vec::new();
    for line in code.lines() {
        let start = line.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let directive = start.strip_prefix('#').map(str::trim_start);
        if directive.is_some_and(|word| word.starts_with("/*")) {
            return None;
        }
        if let Some(rest) = directive.and_then(|word| word.strip_prefix("include")) {
            names.push(file_name(rest)?);
        }
        for rest in line.split("__has_include").skip(1) {
            let rest = rest.trim_start_matches("_next").trim_start();
            let Some(rest) = rest.strip_prefix('(') else { continue };
            // Inside a macro, `__has_include` gets its file name where the macro is used.
            names.push(file_name(rest)?);
        }
    }
    Some(names)
}

fn reads_clock(code: &str) -> bool {
    ["__DATE__", "__TIME__", "__TIMESTAMP__"].iter().any(|word| code.contains(word))
}

fn file_name(text: &str) -> Option<String> {
    let name = text.trim_start_matches("_next").trim_start().strip_prefix(['"', '<'])?;
    Some(name.split(['"', '>']).next()?.to_owned())
}

/// Only a comment at the start of a line, or after a bare `#` or `#include`, can hide a directive.
/// Others stay, so that a string that looks like one hides nothing.
fn without_comments(text: &str) -> String {
    let strip = |line: &str| {
        let (mut kept, mut rest) = (String::new(), line);
        while let Some((before, inside)) = rest.split_once("/*") {
            let Some((_, after)) = inside.split_once("*/").filter(|_| !before.contains(['"', '<']))
            else {
                break;
            };
            (kept, rest) = (kept + before + " ", after);
        }
        kept + rest + "\n"
    };
    // The first `*/` may end a comment that began on an earlier line, so both readings count.
    let readings =
        |line| std::iter::once(line).chain(str::split_once(line, "*/").map(|(_, after)| after));
    text.lines().flat_map(readings).map(strip).collect()
}

#[cfg(test)]
mod tests {
    use super::named_in;

    #[test]
    fn every_way_to_name_a_file_is_found() {
        let text = "\u{feff}#include <a>\r\n  # /* x */ inc\\\nlude/**/\"b/c.h\" // d\n/* e\n*/ #include_next <f>\n\
                    #if __has_include (<g>) && defined(__has_include)\nint included;";
        assert_eq!(named_in(text).unwrap(), ["a", "b/c.h", "f", "g"]);
        for text in
            ["\x0c\x0b#include <a>", "/* see\n b/*.h */ #include <a>", "/*\n*/ /**/ #include <a>"]
        {
            assert_eq!(named_in(text).unwrap(), ["a"], "{text:?}");
        }
    }

    #[test]
    fn a_name_from_a_macro_and_the_clock_are_unknowable() {
        for text in ["#include NAME", "#if __has_include(NAME)", "auto when = __TIME__;"] {
            assert_eq!(named_in(text), None, "{text}");
        }
    }
}

//! Rust identifiers for C++ names.

use std::collections::HashSet;

/// Template arguments can make a name pages long.
const LONGEST: usize = 100;

/// The keywords that cannot be raw identifiers.
const FORBIDDEN: [&str; 5] = ["_", "crate", "self", "Self", "super"];
const KEYWORDS: &str = "abstract as async await become box break const continue do dyn else enum extern false final fn \
    for gen if impl in let loop macro match mod move mut override priv pub ref return static struct trait true try \
    type typeof unsafe unsized use virtual where while yield";

/// The names that are taken in one Rust namespace.
#[derive(Clone, Default)]
pub(super) struct Names(HashSet<String>);

impl Names {
    pub fn without<'a>(reserved: impl IntoIterator<Item = &'a str>) -> Self {
        Self(reserved.into_iter().map(str::to_owned).collect())
    }

    /// Returns an identifier for `wanted` that no earlier call returned: `name`, `name_`, `name_2` and so on.
    pub fn take(&mut self, wanted: &str) -> String {
        let base = identifier(wanted);
        let numbered = (2..).map(|number| format!("{base}_{number}"));
        let mut candidates = [base.clone(), format!("{base}_")].into_iter().chain(numbered);
        let is_free = |name: &String| !FORBIDDEN.contains(&&**name) && self.0.insert(name.clone());
        let name = candidates.find(is_free).expect("the numbers do not end");
        if KEYWORDS.split_whitespace().any(|keyword| keyword == name) {
            format!("r#{name}")
        } else {
            name
        }
    }

    /// Returns whether `wanted` is an identifier as it stands.
    pub fn is_plain(wanted: &str) -> bool {
        identifier(wanted) == wanted
    }
}

/// Joins the words of a C++ name with underscores: `ns::scale<float *, -2>` gives `ns_scale_float_ptr_minus_2`.
fn identifier(name: &str) -> String {
    let name = name.replace('*', " ptr ").replace('-', " minus ");
    let words = name
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| !word.is_empty());
    let mut joined = String::new();
    for word in words {
        match joined.is_empty() {
            true => joined += word,
            false => joined += &format!("_{}", word.trim_start_matches('_')),
        }
    }
    joined.truncate(LONGEST);
    if joined.starts_with(|c: char| !c.is_ascii_digit()) {
        joined
    } else {
        format!("unnamed{joined}")
    }
}

/// Returns `text` as inline code that stays within one line of a comment.
pub(super) fn quoted(text: &str) -> String {
    let is_safe = |c: char| matches!(c, ' '..='~') && c != '`';
    format!("`{}`", String::from_iter(text.chars().map(|c| if is_safe(c) { c } else { '?' })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_becomes_a_distinct_identifier() {
        let mut names = Names::without(["load"]);
        let wanted = [
            "type",
            "type",
            "self",
            "_",
            "load",
            "load",
            "ns::scale<__half *, -2>",
            "größe",
            "数",
            "3d",
        ];
        let taken = [
            "r#type",
            "type_",
            "self_",
            "__",
            "load_",
            "load_2",
            "ns_scale_half_ptr_minus_2",
            "gr_e",
            "unnamed",
            "unnamed3d",
        ];
        assert_eq!(wanted.map(|name| names.take(name)), taken);
        assert_eq!(quoted("a\n`b\u{202e}"), "`a??b?`");
    }
}

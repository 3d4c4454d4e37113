//! The declarations of variables in PTX, as `ptxas` reads them.

use std::collections::{HashMap, HashSet};

use super::tokens::{Tokens, is_name, number};
use super::{GlobalInfo, GlobalKind, ParamKind};

/// The variables that have been declared so far.
#[derive(Default)]
pub(super) struct Variables<'a> {
    named: Vec<GlobalInfo>,
    /// Declarations such as `a<4>`, keyed by the prefix `a`.
    numbered: HashMap<&'a str, Numbered>,
}

struct Numbered {
    count: usize,
    size: usize,
    kind: GlobalKind,
}

impl<'a> Variables<'a> {
    /// Records a declaration whose `tokens` start after the state space. Skips opaque types, such
    /// as texture references.
    pub fn declare(&mut self, tokens: Tokens<'a>, mut kind: GlobalKind) {
        let mut tokens = tokens.take_while(|&token| token != ";").peekable();
        let mut lanes = 1;
        let width = loop {
            let Some(token) = tokens.next() else { return };
            match (token, scalar(token)) {
                (_, Some((width, _))) => break width,
                (".f16x2", _) => break 4,
                (".managed", _) => kind = GlobalKind::Managed,
                _ => lanes = vector_lanes(token).unwrap_or(lanes),
            }
        };
        let Some(element) = width.checked_mul(lanes) else { return };
        while let Some(name) = tokens.next().filter(|name| is_name(name)) {
            let (mut sizes, mut count) = (Vec::new(), None);
            if tokens.next_if_eq(&"<").is_some() {
                count = tokens.next().and_then(number);
            }
            while tokens.next_if_eq(&"[").is_some() {
                sizes.push(tokens.next_if(|&token| token != "]").map_or(Some(0), number));
                tokens.next();
            }
            let values = skip_initializer(&mut tokens);
            // `name[]` and `name[0]` take their length from the initializer.
            if let Some(outermost @ Some(0)) = sizes.first_mut() {
                *outermost = Some(values);
            }
            let size = sizes.into_iter().try_fold(element, |bytes, len| bytes.checked_mul(len?));
            let Some(size) = size else { continue };
            match count {
                Some(count) => _ = self.numbered.insert(name, Numbered { count, size, kind }),
                None => self.named.push(GlobalInfo { name: name.into(), size, kind }),
            }
        }
    }

    /// Returns the variables. Of the names that `a<4>` declares, lists only those that appear in
    /// `text`, because `ptxas` creates no variable for an unused name.
    pub fn into_list(mut self, text: &str) -> Vec<GlobalInfo> {
        if self.numbered.is_empty() {
            return self.named;
        }
        let mut listed = HashSet::new();
        for token in Tokens::new(text) {
            let start = token.trim_end_matches(|c: char| c.is_ascii_digit());
            let Some(&Numbered { count, size, kind }) = self.numbered.get(start) else { continue };
            let Ok(index) = token[start.len()..].parse::<usize>() else { continue };
            if index < count && listed.insert(token) {
                self.named.push(GlobalInfo { name: token.into(), size, kind });
            }
        }
        self.named
    }
}

/// Skips past the comma before the next variable, and counts the values in the outermost braces.
fn skip_initializer<'a>(tokens: impl Iterator<Item = &'a str>) -> usize {
    let (mut depth, mut values) = (0usize, 0);
    for token in tokens {
        match (token, depth) {
            (",", 0) => break,
            ("{", 0) => (depth, values) = (1, 1),
            (",", 1) => values += 1,
            ("{", _) => depth += 1,
            ("}", _) => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    values
}

/// Returns the number of lanes in a vector qualifier, such as 4 for `.v4`.
pub(super) fn vector_lanes(token: &str) -> Option<usize> {
    token.strip_prefix(".v").and_then(number)
}

/// Returns the size and the kind of a type such as `.u32`.
pub(super) fn scalar(token: &str) -> Option<(usize, ParamKind)> {
    let (letter, bits) = token.strip_prefix('.')?.split_at_checked(1)?;
    let bits: usize = bits.parse().ok().filter(|bits| [8, 16, 32, 64, 128].contains(bits))?;
    let kind = match letter {
        // Rust has no 16-bit float yet, so its bits may well come as an integer.
        "f" if bits > 16 => ParamKind::Float,
        "u" | "s" => ParamKind::Integer,
        "b" | "f" => ParamKind::Unknown,
        _ => return None,
    };
    Some((bits / 8, kind))
}

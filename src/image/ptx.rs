//! The kernel signatures in PTX. What is malformed is left for the compiler to report.

use super::Contents;
use crate::Param;
use crate::library::ValueClass;

pub(super) fn read(text: &str, contents: &mut Contents) {
    let (mut tokens, mut version) = (Tokens::new(text), "?");
    while let Some(token) = tokens.next() {
        match token {
            ".version" => version = tokens.next().unwrap_or(version),
            ".target" => {
                contents.targets.extend(tokens.next().map(|t| format!("PTX {version} for {t}")))
            }
            ".entry" => {
                if let Some(name) = tokens.next() {
                    contents.add_kernel(name, params(&mut tokens));
                }
            }
            _ => {}
        }
    }
}

/// Offsets are exact up to 16-byte alignment. Beyond it they depend on the GPU.
fn params(tokens: &mut Tokens<'_>) -> Option<Vec<Param>> {
    let (mut params, mut end) = (Vec::new(), 0usize);
    if tokens.clone().next() != Some("(") {
        return Some(params);
    }
    tokens.next();
    loop {
        let mut declaration = Vec::new();
        let closer = loop {
            match tokens.next()? {
                closer @ ("," | ")") => break closer,
                token => declaration.push(token),
            }
        };
        if !declaration.is_empty() {
            let (size, align, class) = layout(&declaration)?;
            let offset = end.checked_next_multiple_of(align)?;
            end = offset.checked_add(size)?;
            params.push(Param::new(offset, size, class));
        }
        if closer == ")" {
            return Some(params);
        }
    }
}

/// The size, alignment and class of `.param [.align N] .type [.ptr ...] name [[count]]`.
fn layout(declaration: &[&str]) -> Option<(usize, usize, ValueClass)> {
    // An alignment after `.ptr` is the pointee's.
    let own = declaration.split(|&token| token == ".ptr").next()?;
    let (width, class) = own.iter().find_map(|token| scalar(token))?;
    let align = own
        .windows(2)
        .find(|pair| pair[0] == ".align")
        .map_or(Some(width), |pair| number(pair[1]))?;
    match declaration {
        [.., "[", count, "]"] => {
            Some((number(count)?.checked_mul(width)?, align, ValueClass::Opaque))
        }
        _ => Some((width, align, class)),
    }
}

fn scalar(token: &str) -> Option<(usize, ValueClass)> {
    let (letter, bits) = token.strip_prefix('.')?.split_at_checked(1)?;
    let class = match letter {
        "f" => ValueClass::Float,
        "u" | "s" => ValueClass::Integer,
        "b" => ValueClass::Opaque,
        _ => return None,
    };
    let bits = bits.parse().ok().filter(|bits| [8, 16, 32, 64, 128].contains(bits))?;
    // Rust has no 16-bit float yet, so its bits may well come as an integer.
    Some((
        bits / 8usize,
        if bits == 16 && class == ValueClass::Float { ValueClass::Opaque } else { class },
    ))
}

fn number(token: &str) -> Option<usize> {
    token
        .strip_prefix("0x")
        .map_or_else(|| token.parse(), |hex| usize::from_str_radix(hex, 16))
        .ok()
}

/// Words, directives and single punctuation marks, without comments and strings.
#[derive(Clone)]
pub(super) struct Tokens<'a>(&'a str);

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        Self(text)
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        const SKIPPED: [(&str, &str); 3] = [("//", "\n"), ("/*", "*/"), ("\"", "\"")];
        loop {
            self.0 = self.0.trim_start();
            let opened =
                SKIPPED.iter().find_map(|(open, close)| Some((self.0.strip_prefix(open)?, close)));
            let Some((inside, close)) = opened else { break };
            self.0 = inside.split_once(close).map_or("", |(_, rest)| rest);
        }
        let first = self.0.chars().next()?;
        let in_word = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '$' | '%');
        let continues = |c: char| in_word(c) || (c == '.' && first.is_ascii_digit());
        let rest = &self.0[first.len_utf8()..];
        let rest =
            if in_word(first) || first == '.' { rest.trim_start_matches(continues) } else { rest };
        let token = &self.0[..self.0.len() - rest.len()];
        self.0 = rest;
        Some(token)
    }
}

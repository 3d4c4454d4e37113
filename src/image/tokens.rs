//! PTX as tokens.

/// Words, directives and single punctuation marks, without comments and strings.
#[derive(Clone)]
pub(super) struct Tokens<'a> {
    rest: &'a str,
    ran_out_in_comment: bool,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { rest: text, ran_out_in_comment: false }
    }

    pub fn rest(&self) -> &'a str {
        self.rest
    }

    /// Skips to the next brace, comment, string or directive that starts with `.e`. Most of a module lies between those.
    pub fn skip_instructions(&mut self) {
        let stops = |pair: &[u8]| matches!(pair, [b'{' | b'}' | b'/' | b'"', _] | [b'.', b'e']);
        let stop = self.rest.as_bytes().windows(2).position(stops);
        let last = || self.rest.char_indices().next_back().map_or(0, |(at, _)| at);
        self.rest = &self.rest[stop.unwrap_or_else(last)..];
    }

    /// Returns whether the text ended inside a block comment or a string.
    pub fn ran_out_in_comment(&self) -> bool {
        self.ran_out_in_comment
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        loop {
            self.rest = self.rest.trim_ascii_start();
            let (opener, closer) = match self.rest.as_bytes() {
                [b'/', b'/', ..] => (2, "\n"),
                [b'/', b'*', ..] => (2, "*/"),
                [b'"', ..] => (1, "\""),
                _ => break,
            };
            let after = self.rest[opener..].split_once(closer).map(|(_, after)| after);
            self.ran_out_in_comment = after.is_none() && closer != "\n";
            self.rest = after.unwrap_or_default();
        }
        let first = self.rest.chars().next()?;
        let in_word = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%');
        let continues = |&byte: &u8| in_word(byte) || (byte == b'.' && first.is_ascii_digit());
        let is_word = first == '.' || u8::try_from(first).is_ok_and(in_word);
        let more =
            if is_word { self.rest.bytes().skip(1).take_while(continues).count() } else { 0 };
        let token;
        (token, self.rest) = self.rest.split_at(first.len_utf8() + more);
        Some(token)
    }
}

pub(super) fn is_name(token: &str) -> bool {
    token.starts_with(|c: char| c.is_ascii_alphabetic() || "_$%".contains(c))
}

/// Parses an integer literal or the predefined constant `WARP_SZ`.
pub(super) fn number(token: &str) -> Option<usize> {
    if token == "WARP_SZ" {
        return Some(32);
    }
    let digits = token.strip_suffix('U').unwrap_or(token).to_ascii_lowercase();
    let based = [("0x", 16), ("0b", 2), ("0", 8)].into_iter().find_map(|(prefix, radix)| {
        Some((digits.strip_prefix(prefix).filter(|rest| !rest.is_empty())?, radix))
    });
    let (digits, radix) = based.unwrap_or((&digits, 10));
    usize::from_str_radix(digits, radix).ok()
}

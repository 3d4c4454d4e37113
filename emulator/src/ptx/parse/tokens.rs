//! Splitting PTX into words and punctuation.

use super::super::module::Operand;

/// A message in the style of the real compiler's log.
pub(crate) type Parsed<T> = Result<T, String>;

pub(super) struct Tokens<'a> {
    /// Each token and its line.
    all: Vec<(&'a str, usize)>,
    next: usize,
}

impl<'a> Tokens<'a> {
    pub fn new(mut text: &'a str) -> Self {
        let (mut all, mut line) = (Vec::new(), 1);
        let in_word = |c: char| c.is_ascii_alphanumeric() || "_$%.".contains(c);
        while let Some(first) = text.chars().next() {
            let through = |start: usize, end: &str| {
                text[start..].find(end).map_or(text.len(), |at| start + at + end.len())
            };
            let (len, keep) = match first {
                '/' if text.starts_with("//") => (through(2, "\n"), false),
                '/' if text.starts_with("/*") => (through(2, "*/"), false),
                '"' => (through(1, "\""), true),
                _ if in_word(first) => (word_len(text, in_word), true),
                _ => (first.len_utf8(), !first.is_whitespace()),
            };
            let token;
            (token, text) = text.split_at(len);
            if keep {
                all.push((token, line));
            }
            line += token.matches('\n').count();
        }
        Self { all, next: 0 }
    }

    /// Empty at the end.
    pub fn peek(&self) -> &'a str {
        self.all.get(self.next).map_or("", |(token, _)| token)
    }

    pub fn take(&mut self) -> Parsed<&'a str> {
        let (token, _) =
            *self.all.get(self.next).ok_or_else(|| self.error("Unexpected end of input"))?;
        self.next += 1;
        Ok(token)
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let found = self.peek() == token;
        self.next += usize::from(found);
        found
    }

    pub fn expect(&mut self, token: &str) -> Parsed<()> {
        if self.eat(token) { Ok(()) } else { Err(self.unexpected()) }
    }

    pub fn skip_through(&mut self, token: &str) -> Parsed<()> {
        while self.take()? != token {}
        Ok(())
    }

    pub fn skip_rest_of_line(&mut self) {
        let line = self.line();
        self.next += self.all[self.next..].iter().take_while(|(_, at)| *at == line).count();
    }

    /// A size or count, small enough that sums of them can't overflow.
    pub fn count(&mut self) -> Parsed<usize> {
        match number(self.take()?) {
            Some(Operand::Integer(count)) if count <= u32::MAX.into() => Ok(count as usize),
            _ => Err(self.error("Expected a count")),
        }
    }

    /// The line of the token just taken.
    pub fn line(&self) -> usize {
        self.all.get(self.next.saturating_sub(1)).map_or(1, |(_, line)| *line)
    }

    pub fn error(&self, message: impl std::fmt::Display) -> String {
        format!("ptx input, line {}; error   : {message}", self.line())
    }

    pub fn unexpected(&mut self) -> String {
        match self.take() {
            Ok(token) => self.error(format_args!("Parsing error near '{token}': syntax error")),
            Err(error) => error,
        }
    }
}

fn word_len(text: &str, in_word: impl Fn(char) -> bool) -> usize {
    let mut len = 0;
    loop {
        len = text.len() - text[len..].trim_start_matches(&in_word).len();
        let is_decimal = text.starts_with(|c: char| c.is_ascii_digit())
            && !text[..len].contains(['x', 'f', 'F', 'd', 'D']);
        let in_exponent =
            is_decimal && text[..len].ends_with(['e', 'E']) && text[len..].starts_with(['+', '-']);
        match (text[len..].starts_with("::"), in_exponent) {
            (true, _) => len += 2,
            (_, true) => len += 1,
            _ => break,
        }
    }
    // Directives may be run together, as in `.ptr.global`, while mnemonics keep their modifiers.
    match text.strip_prefix('.') {
        Some(rest) => rest[..len - 1].find('.').map_or(len, |dot| dot + 1),
        None => len,
    }
}

pub(super) fn number(token: &str) -> Option<Operand> {
    let digits = token.strip_suffix('U').unwrap_or(token);
    let integer = |digits: &str, radix: u32| u64::from_str_radix(digits, radix).ok();
    match digits.split_at_checked(2) {
        Some(("0x" | "0X", hex)) => integer(hex, 16).map(Operand::Integer),
        Some(("0b" | "0B", binary)) => integer(binary, 2).map(Operand::Integer),
        Some(("0f" | "0F", hex)) => u32::from_str_radix(hex, 16).ok().map(Operand::Single),
        Some(("0d" | "0D", hex)) => integer(hex, 16).map(f64::from_bits).map(Operand::Float),
        _ if !token.starts_with(|c: char| c.is_ascii_digit()) => None,
        _ if token.contains(['.', 'e', 'E']) => token.parse().ok().map(Operand::Float),
        _ => integer(digits, if digits.starts_with('0') { 8 } else { 10 }).map(Operand::Integer),
    }
}

//! C++ signatures from mangled names.

use std::fmt;

/// Limits a signature to this multiple of the name's length, because a short name can expand
/// exponentially.
const MOST_GROWTH: usize = 64;
const LONGEST_NAME: usize = 16 << 10;

struct Bounded {
    text: String,
    limit: usize,
}

impl fmt::Write for Bounded {
    fn write_str(&mut self, more: &str) -> fmt::Result {
        self.text.push_str(more);
        if self.text.len() <= self.limit { Ok(()) } else { Err(fmt::Error) }
    }
}

/// Demangles a C++ name. Returns the name unchanged if it is not mangled or exceeds the limits.
pub(crate) fn demangle(name: &str) -> String {
    let mut output = Bounded { text: String::new(), limit: MOST_GROWTH * name.len() };
    // In relocatable code, a static kernel's name starts with its file's.
    let own =
        name.strip_prefix("__nv_static_").and_then(|rest| Some(&rest[rest.find("__Z")? + 1..]));
    let symbol =
        own.or(Some(name)).filter(|name| name.starts_with("_Z") && name.len() <= LONGEST_NAME);
    let symbol = symbol.and_then(|name| cpp_demangle::Symbol::new(name).ok());
    let done =
        symbol.and_then(|symbol| symbol.structured_demangle(&mut output, &Default::default()).ok());
    done.map_or_else(|| name.to_owned(), |()| output.text)
}

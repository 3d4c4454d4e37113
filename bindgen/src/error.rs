//! The error type.

use std::fmt;
use std::path::Path;

/// The result of generating bindings.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why bindings could not be generated, with the compiler's messages if it failed.
///
/// `Debug` prints the same text as `Display`, so a build script can return the error from `main`.
#[derive(Clone)]
pub struct Error(String);

impl Error {
    pub(crate) fn new(message: impl fmt::Display) -> Self {
        Self(printable(&message.to_string()))
    }
}

/// Spells out the control characters that a compiler may quote from a source file.
pub(crate) fn printable(text: &str) -> String {
    let spell = |c: char| match c {
        '\r' => String::new(),
        _ if c.is_control() && !matches!(c, '\n' | '\t') => c.escape_default().to_string(),
        _ => c.to_string(),
    };
    text.chars().map(spell).collect()
}

/// Returns a function that turns an I/O error into one that names the file.
pub(crate) fn cannot(verb: &str, path: &Path) -> impl FnOnce(std::io::Error) -> Error {
    move |reason| Error::new(format_args!("cannot {verb} {path:?}: {reason}"))
}

macro_rules! bail {
    ($($message:tt)+) => {
        return Err($crate::Error::new(format_args!($($message)+)))
    };
}
pub(crate) use bail;

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

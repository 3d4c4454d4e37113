//! PTX as text. candle compiles nothing at run time.

/// The text of a PTX module.
#[derive(Clone, Debug)]
pub struct Ptx(pub(crate) String);

impl<S: Into<String>> From<S> for Ptx {
    fn from(text: S) -> Self {
        Self(text.into())
    }
}

/// A failure to compile. candle's error type names it, and nothing here returns it.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CompileError {}

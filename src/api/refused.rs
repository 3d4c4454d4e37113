//! The error of a call that would have consumed a value.

use std::fmt;

use crate::Error;

/// An [`Error`] with the value that the failed call was given, so that nothing is lost.
///
/// `?` works on it where any error will do. Elsewhere, write `.map_err(Refused::into_error)?`.
///
/// ```
/// # cudrive_emulator::install_if_no_gpu()?;
/// # let stream = cudrive::Context::new(0)?.create_stream()?;
/// let refused = stream.upload(&[1u8, 2, 3])?.into_cast::<u16>().unwrap_err();
/// assert_eq!(refused.error().kind(), cudrive::ErrorKind::InvalidInput);
/// assert_eq!(stream.download(&refused.into_inner())?, [1, 2, 3]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct Refused<T> {
    error: Error,
    /// Boxed, so that a result that can hold it stays small.
    value: Box<T>,
}

impl<T> Refused<T> {
    pub(crate) fn new(error: Error, value: T) -> Self {
        Self { error, value: Box::new(value) }
    }

    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// Drops the value.
    // Not `From`: with a second way to make an `Error`, a capture's closure would need its type spelled out.
    pub fn into_error(self) -> Error {
        self.error
    }

    /// The value, as it was before the call.
    pub fn into_inner(self) -> T {
        *self.value
    }
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

//! The error of a call that would have consumed a value.

use std::fmt;

use crate::Error;

/// An [`Error`] together with the value that the failed call would have consumed, so that the
/// caller gets the value back.
///
/// `?` works in a function that accepts any error type, such as `Box<dyn Error>`. Elsewhere, write
/// `.map_err(Refused::into_error)?`.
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
    /// Boxed to keep `Result<_, Refused<T>>` small.
    value: Box<T>,
}

impl<T> Refused<T> {
    pub(crate) fn new(error: Error, value: T) -> Self {
        Self { error, value: Box::new(value) }
    }

    /// Returns the reason that the call failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// Returns the error and drops the value.
    // Not a `From` impl: a second conversion into `Error` would break type inference in a
    // capture's closure.
    pub fn into_error(self) -> Error {
        self.error
    }

    /// Returns the value, as it was before the call.
    pub fn into_inner(self) -> T {
        *self.value
    }
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

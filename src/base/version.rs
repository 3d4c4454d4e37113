//! Version numbers.

use std::fmt;

/// A CUDA version or a compute capability. Versions compare by major number, then by minor number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    major: u32,
    minor: u32,
}

impl Version {
    /// Creates the version `major.minor`.
    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }

    /// Returns the major number, which comes before the dot.
    pub const fn major(self) -> u32 {
        self.major
    }

    /// Returns the minor number, which comes after the dot.
    pub const fn minor(self) -> u32 {
        self.minor
    }

    pub(crate) const fn from_raw(version: u32) -> Self {
        Self::new(version / 1000, version % 1000 / 10)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

//! A GPU's UUID, and its text.

use std::fmt;
use std::str::FromStr;

use crate::base::{Error, Result, error};

/// A GPU's UUID. It is displayed as in `nvidia-smi`, without the `GPU-` prefix.
///
/// It is parsed from that text in either case, with or without the prefix `GPU-` or `MIG-`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Uuid([u8; 16]);

impl Uuid {
    /// Creates a UUID from its 16 bytes.
    pub const fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    /// Returns the UUID's 16 bytes.
    pub fn as_bytes(&self) -> &[u8; 16] {
        &self.0
    }
}

impl FromStr for Uuid {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let bare = ["gpu-", "mig-"].iter().find_map(|prefix| lower.strip_prefix(prefix));
        let digits = bare.unwrap_or(&lower).replace('-', "");
        let is_whole = digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        let number = u128::from_str_radix(&digits, 16).ok().filter(|_| is_whole);
        let number = number.ok_or_else(|| {
            error!(InvalidInput, "{text:?} is not a UUID, which has 32 hexadecimal digits")
        })?;
        Ok(Self(number.to_be_bytes()))
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(index, byte)| {
            write!(f, "{}{byte:02x}", if matches!(index, 4 | 6 | 8 | 10) { "-" } else { "" })
        })
    }
}

impl fmt::Debug for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Uuid({self})")
    }
}

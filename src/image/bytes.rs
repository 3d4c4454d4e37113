//! Bounds-checked reading of a binary image.

use crate::Result;
use crate::error::error;

#[derive(Clone, Copy)]
pub(super) struct Bytes<'a> {
    pub data: &'a [u8],
    /// The kind of image, for error messages.
    pub format: &'static str,
}

impl Bytes<'_> {
    /// The `len` bytes at `start`, which hold `what`.
    pub fn part(self, start: u64, len: u64, what: &str) -> Result<Self> {
        let data =
            start.checked_add(len).and_then(|end| self.data.get(start as usize..end as usize));
        data.map(|data| Self { data, ..self }).ok_or_else(|| {
            let (format, available) = (self.format, self.data.len());
            error!(
                InvalidImage,
                "the {format} is cut short or damaged: {what} needs {len} bytes at offset {start}, \
                 of {available} in all"
            )
        })
    }

    /// The little-endian integer of `width` bytes at `start`.
    pub fn number(self, start: u64, width: u64) -> Result<u64> {
        let field = self.part(start, width, "a field")?.data;
        Ok(field.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    pub fn len(self) -> u64 {
        self.data.len() as u64
    }
}

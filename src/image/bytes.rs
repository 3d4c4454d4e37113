//! Bounds-checked reading of a binary image.

use std::fmt::Display;

use crate::base::{Error, Result, error};

#[derive(Clone, Copy)]
pub(super) struct Bytes<'a> {
    pub data: &'a [u8],
    /// The kind of image, for error messages.
    pub format: &'static str,
}

impl Bytes<'_> {
    /// Returns the `len` bytes at `start`. `what` names them in an error.
    pub fn part(self, start: u64, len: u64, what: &str) -> Result<Self> {
        let data =
            start.checked_add(len).and_then(|end| self.data.get(start as usize..end as usize));
        data.map(|data| Self { data, ..self }).ok_or_else(|| {
            let why =
                format!("{what} needs {len} bytes at offset {start}, of {} in all", self.len());
            self.cut_short(why)
        })
    }

    /// Returns `count` records of `width` bytes each, from `start`. `what` names the table in an
    /// error.
    pub fn records(
        self,
        start: u64,
        count: u64,
        width: u64,
        what: &str,
    ) -> Result<impl Iterator<Item = Self>> {
        let table = self.part(start, count.saturating_mul(width), what)?;
        Ok(table.data.chunks(width as usize).map(move |data| Self { data, ..self }))
    }

    /// Reads the little-endian integer of `width` bytes at `start`.
    pub fn number(self, start: u64, width: u64) -> Result<u64> {
        let field = self.part(start, width, "a field")?.data;
        Ok(field.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    pub fn len(self) -> u64 {
        self.data.len() as u64
    }

    pub fn cut_short(self, why: impl Display) -> Error {
        error!(InvalidImage, "the {} is cut short or damaged: {why}", self.format)
    }

    pub fn damaged(self, why: impl Display) -> Error {
        error!(InvalidImage, "the {} is damaged: {why}", self.format)
    }
}

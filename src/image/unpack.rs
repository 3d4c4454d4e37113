//! Decompressing a fatbin's entries.

use super::ImageInfo;
use crate::base::{Result, error};

/// The bytes left for decompression. The variant decides what happens when a fatbin needs more.
#[derive(Clone, Copy)]
pub(super) enum Budget {
    Refusing(usize),
    /// Leaves the fatbin's compressed entries unread.
    Skipping(usize),
}

impl Budget {
    /// Takes `bytes` from the budget. Returns false if the entries should be skipped instead.
    pub fn spend(&mut self, bytes: usize) -> Result<bool> {
        match self {
            Self::Refusing(left) | Self::Skipping(left) if bytes <= *left => {
                *left -= bytes;
                Ok(true)
            }
            Self::Skipping(_) => Ok(false),
            Self::Refusing(left) => {
                let limit = ImageInfo::MAX_DECOMPRESSED_BYTES;
                let total = limit.saturating_sub(*left).saturating_add(bytes);
                Err(error!(
                    InvalidImage,
                    "the fatbin decompresses to {total} bytes, and the limit is {limit}"
                ))
            }
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Codec {
    Lz4,
    Zstd,
}

#[cfg(not(feature = "decompress"))]
pub(super) fn unpack(_: Codec, _: &[u8], _: usize) -> Result<Vec<u8>> {
    Err(error!(Unsupported, "the fatbin is compressed: turn on cudrive's feature `decompress`"))
}

/// Decompresses an entry. Time and memory are proportional to the smaller of `len` and the real
/// decompressed size.
#[cfg(feature = "decompress")]
pub(super) fn unpack(codec: Codec, packed: &[u8], len: usize) -> Result<Vec<u8>> {
    const LZ4_BEST_RATIO: usize = 255;
    let damaged = |why: &dyn std::fmt::Display| {
        error!(
            InvalidImage,
            "the fatbin is damaged: an entry does not decompress, and should give {len} bytes: {why}"
        )
    };
    let unpacked = match codec {
        Codec::Lz4 => lz4_flex::block::decompress(packed, len.min(LZ4_BEST_RATIO * packed.len()))
            .map_err(|why| damaged(&why))?,
        Codec::Zstd => {
            zrip_decode::decompress_with_limit(packed, len).map_err(|why| damaged(&why))?
        }
    };
    match unpacked.len() == len {
        true => Ok(unpacked),
        false => Err(damaged(&format_args!("it gives {}", unpacked.len()))),
    }
}

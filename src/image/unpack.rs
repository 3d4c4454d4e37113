//! Decompressing a fatbin's entries.

use super::ImageInfo;
use crate::Result;
use crate::error::error;

/// The bytes that an image may decompress to, and what happens if it says that it has more.
#[derive(Clone, Copy)]
pub(super) enum Budget {
    Refusing(usize),
    /// Its compressed entries stay unread.
    Skipping(usize),
}

impl Budget {
    /// Whether `bytes` more may be decompressed. If so, they are taken from the budget.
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

/// Time and memory are in proportion to the smaller of `len` and what `packed` really holds.
#[cfg(feature = "decompress")]
pub(super) fn unpack(codec: Codec, packed: &[u8], len: usize) -> Result<Vec<u8>> {
    use std::io::Read;
    const LZ4_BEST_RATIO: usize = 255;
    let damaged = |why: &dyn std::fmt::Display| {
        error!(InvalidImage, "the fatbin is damaged: an entry does not decompress: {why}")
    };
    let unpacked = match codec {
        Codec::Lz4 => lz4_flex::block::decompress(packed, len.min(LZ4_BEST_RATIO * packed.len()))
            .map_err(|why| damaged(&why))?,
        Codec::Zstd => {
            let (decoder, mut unpacked) =
                (ruzstd::decoding::StreamingDecoder::new(packed), Vec::new());
            let mut decoder = decoder.map_err(|why| damaged(&why))?.take(len as u64 + 1);
            decoder.read_to_end(&mut unpacked).map_err(|why| damaged(&why))?;
            unpacked
        }
    };
    match unpacked.len() == len {
        true => Ok(unpacked),
        false => Err(damaged(&format_args!("it should give {len} bytes"))),
    }
}

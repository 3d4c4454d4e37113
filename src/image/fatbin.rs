//! Fatbins: bundles of PTX and cubins. The layout was read off `nvcc`'s output.

use super::bytes::Bytes;
use super::symbols::Symbols;
use super::unpack::{Budget, Codec, unpack};
use super::{ImageFormat, ImageVariant, cubin, ptx};
use crate::Result;
use crate::error::error;

pub(super) const MAGIC: &[u8] = &0xBA55_ED50_u32.to_le_bytes();
pub(super) const WRAPPER_MAGIC: &[u8] = &0x4662_43B1_u32.to_le_bytes();
const ENTRY_HEADER_BYTES: u64 = 64;

struct Entry<'a> {
    format: ImageFormat,
    architecture: u64,
    payload: &'a [u8],
    /// How it is compressed, if in a known way, and its full size.
    packing: Option<(Option<Codec>, usize)>,
}

/// Also returns the fatbin without whatever follows it.
pub(super) fn read(data: &[u8], budget: Budget) -> Result<(Vec<ImageVariant>, &[u8])> {
    let file = Bytes { data, format: "fatbin" };
    let header = file.part(0, 16, "its header")?;
    let header_bytes = header.number(6, 2)?;
    let body = file.part(header_bytes, header.number(8, 8)?, "its body")?;
    if header_bytes < header.len() || body.len() == 0 {
        return Err(error!(InvalidImage, "the fatbin is damaged or holds no code"));
    }
    let entries = entries(body)?;
    let total = entries
        .iter()
        .filter_map(|entry| entry.packing)
        .fold(0usize, |sum, (_, len)| sum.saturating_add(len));
    let may_unpack = match budget {
        Budget::Refusing(limit) if total > limit => {
            return Err(error!(
                InvalidImage,
                "the fatbin decompresses to {total} bytes, and the limit is {limit}"
            ));
        }
        Budget::Refusing(limit) | Budget::Skipping(limit) => total <= limit,
    };
    let variants = entries.iter().map(|entry| entry.read(may_unpack)).collect::<Result<_>>()?;
    Ok((variants, &data[..(header_bytes + body.len()) as usize]))
}

fn entries(body: Bytes<'_>) -> Result<Vec<Entry<'_>>> {
    let (mut at, mut entries) = (0, Vec::new());
    while at < body.len() {
        let header = body.part(at, ENTRY_HEADER_BYTES, "an entry's header")?;
        let (header_bytes, packed_bytes) = (header.number(4, 4)?, header.number(16, 4)?);
        if header_bytes < ENTRY_HEADER_BYTES {
            return Err(error!(
                InvalidImage,
                "the fatbin is damaged: an entry has a {header_bytes}-byte header"
            ));
        }
        let payload = body.part(at + header_bytes, header.number(8, 8)?, "an entry")?;
        let packed = payload.part(0, packed_bytes, "a compressed entry")?;
        let codec = match header.number(40, 8)? {
            flags if flags & 0x2000 != 0 => Some(Codec::Lz4),
            flags if flags & 0x8000 != 0 => Some(Codec::Zstd),
            _ => None,
        };
        let packing = (codec.is_some() || packed_bytes > 0)
            .then_some((codec, header.number(56, 8)? as usize));
        entries.push(Entry {
            format: match header.number(0, 2)? {
                1 => ImageFormat::Ptx,
                2 => ImageFormat::Cubin,
                _ => ImageFormat::Other,
            },
            architecture: header.number(28, 4)?,
            payload: if packing.is_some() { packed.data } else { payload.data },
            packing,
        });
        at += header_bytes + payload.len();
    }
    Ok(entries)
}

impl Entry<'_> {
    fn read(&self, may_unpack: bool) -> Result<ImageVariant> {
        let read_plain = |data: &[u8]| match self.format {
            ImageFormat::Ptx => Ok(ptx::read(&String::from_utf8_lossy(data))),
            _ => cubin::read(data),
        };
        let outcome = match self.packing {
            _ if self.format == ImageFormat::Other => Ok(Symbols::default()),
            None => return read_plain(self.payload),
            Some((Some(codec), len)) if may_unpack => {
                match unpack(codec, self.payload, len).and_then(|data| read_plain(&data)) {
                    Ok(variant) => return Ok(ImageVariant { is_compressed: true, ..variant }),
                    Err(error) => Err(error),
                }
            }
            Some((Some(_), _)) => {
                Err(error!(Unsupported, "the fatbin is too large to decompress at load"))
            }
            Some((None, _)) => {
                Err(error!(Unsupported, "the fatbin is compressed in an unknown way"))
            }
        };
        Ok(ImageVariant {
            format: self.format,
            target: format!("sm_{}", self.architecture),
            ptx_version: None,
            is_compressed: self.packing.is_some(),
            symbols: outcome,
        })
    }
}

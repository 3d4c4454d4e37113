//! Fatbins: bundles of PTX and cubins. The layout was read off `nvcc`'s output.

use super::bytes::Bytes;
use super::{Contents, cubin, ptx};
use crate::Result;
use crate::error::error;

pub(super) const MAGIC: &[u8] = &0xBA55_ED50_u32.to_le_bytes();
pub(super) const WRAPPER_MAGIC: &[u8] = &0x4662_43B1_u32.to_le_bytes();
const KIND_PTX: u64 = 1;
const KIND_CUBIN: u64 = 2;
const ENTRY_HEADER_BYTES: u64 = 64;
/// LZ4 and zstd.
const COMPRESSED: u64 = 0x2000 | 0x8000;

/// Returns the fatbin without whatever follows it.
pub(super) fn read<'a>(data: &'a [u8], contents: &mut Contents) -> Result<&'a [u8]> {
    let file = Bytes { data, format: "fatbin" };
    let header = file.part(0, 16, "its header")?;
    let header_bytes = header.number(6, 2)?;
    let body = file.part(header_bytes, header.number(8, 8)?, "its body")?;
    if header_bytes < header.len() || body.len() == 0 {
        return Err(error!(InvalidImage, "the fatbin is damaged or holds no code"));
    }
    let mut at = 0;
    while at < body.len() {
        let entry = body.part(at, ENTRY_HEADER_BYTES, "an entry's header")?;
        let (entry_bytes, compressed_bytes) = (entry.number(4, 4)?, entry.number(16, 4)?);
        if entry_bytes < ENTRY_HEADER_BYTES {
            return Err(error!(
                InvalidImage,
                "the fatbin is damaged: an entry has a {entry_bytes}-byte header"
            ));
        }
        let payload = body.part(at + entry_bytes, entry.number(8, 8)?, "an entry")?;
        payload.part(0, compressed_bytes, "a compressed entry")?;
        let is_compressed = compressed_bytes > 0 || entry.number(40, 8)? & COMPRESSED != 0;
        let architecture = entry.number(28, 4)?;
        match (entry.number(0, 2)?, is_compressed) {
            (KIND_PTX, false) => ptx::read(&String::from_utf8_lossy(payload.data), contents),
            (KIND_CUBIN, false) => cubin::read(payload.data, contents)?,
            (KIND_PTX, true) => contents.targets.push(format!("PTX for sm_{architecture}")),
            (KIND_CUBIN, true) => contents.targets.push(format!("a cubin for sm_{architecture}")),
            _ => {}
        }
        at += entry_bytes + payload.len();
    }
    Ok(&data[..(header_bytes + body.len()) as usize])
}

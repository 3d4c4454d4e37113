//! Fatbins: bundles of PTX and cubins. The layout was read off `nvcc`'s output.

use std::collections::HashSet;

use super::bytes::Bytes;
use super::symbols::Symbols;
use super::unpack::{Budget, Codec, unpack};
use super::writes::{Code, Module};
use super::{ImageFormat, ImageVariant, cubin, ptx};
use crate::base::{ErrorKind, Result, error};

pub(super) const MAGIC: &[u8] = &0xBA55_ED50_u32.to_le_bytes();
pub(super) const WRAPPER_MAGIC: &[u8] = &0x4662_43B1_u32.to_le_bytes();
const ENTRY_HEADER_BYTES: u64 = 64;
/// The header field that holds the offset of the options record, which locates the compiler's
/// options.
const OPTIONS_FIELD: u64 = 20;
/// The header field that holds the payload's scrambling key, or 8 zeros if there is no key.
const KEY_FIELD: u64 = 48;
const LACKS_OPTIONS: &str = "a PTX entry has no record of its options";

struct Entry<'a> {
    /// The offset of the entry's header in the fatbin's body.
    offset: u64,
    has_options: bool,
    format: ImageFormat,
    architecture: u64,
    /// The letter after the architecture, as in `sm_90a`.
    suffix: &'static str,
    payload: &'a [u8],
    /// For a compressed entry, the codec (if known) and the decompressed size.
    packing: Option<(Option<Codec>, usize)>,
    /// Whether the payload is scrambled with a key, so that only NVIDIA's tools can read it.
    is_scrambled: bool,
}

/// Splits `data` into fatbins. A linker joins fatbins end to end, with zeros between them.
pub(super) fn split(mut data: &[u8]) -> impl Iterator<Item = Result<&[u8]>> {
    std::iter::from_fn(move || {
        let rest = std::mem::take(&mut data);
        let start = rest.iter().position(|&byte| byte != 0)?;
        let rest = Some(&rest[start..]).filter(|rest| rest.starts_with(MAGIC))?;
        Some(body(rest).map(|(_, len)| {
            data = &rest[len..];
            &rest[..len]
        }))
    })
}

/// Returns the body and the total length of the fatbin at the start of `data`.
pub(super) fn body(data: &[u8]) -> Result<(Bytes<'_>, usize)> {
    let file = Bytes { data, format: "fatbin" };
    let header = file.part(0, 16, "its header")?;
    let header_bytes = header.number(6, 2)?;
    let body = file.part(header_bytes, header.number(8, 8)?, "its body")?;
    if header_bytes < header.len() {
        return Err(file.damaged(format_args!("it has a {header_bytes}-byte header")));
    }
    Ok((body, (header_bytes + body.len()) as usize))
}

/// Reads the variants of every fatbin in `data`.
pub(super) fn read_joined(data: &[u8], budget: &mut Budget) -> Result<Vec<ImageVariant>> {
    let mut variants = Vec::new();
    for (index, fatbin) in split(data).enumerate() {
        let read = fatbin.and_then(|fatbin| read(fatbin, budget, &|_| true));
        variants.extend(read.map_err(|error| match index {
            0 => error,
            _ => error.prefix(format_args!("joined fatbin {index} (counted from 0)")),
        })?);
    }
    Ok(variants)
}

/// Returns the number of bytes that the fatbin's compressed entries claim to hold.
pub(super) fn unpacked_len(fatbin: &[u8]) -> Result<usize> {
    Ok(unpacked_total(&entries(body(fatbin)?.0)?))
}

fn unpacked_total(entries: &[Entry<'_>]) -> usize {
    let packings = entries.iter().filter_map(|entry| entry.packing);
    packings.fold(0, |sum, (_, len)| sum.saturating_add(len))
}

/// Reads the entries of one fatbin whose architectures are `wanted`.
pub(super) fn read(
    fatbin: &[u8],
    budget: &mut Budget,
    wanted: &dyn Fn(u64) -> bool,
) -> Result<Vec<ImageVariant>> {
    let mut entries = entries(body(fatbin)?.0)?;
    entries.retain(|entry| wanted(entry.architecture));
    let may_unpack = budget.spend(unpacked_total(&entries))?;
    let mut variants: Vec<_> =
        entries.iter().map(|entry| entry.read(may_unpack)).collect::<Result<_>>()?;
    // A cubin does what the PTX that it was compiled from does.
    let is_ptx = |variant: &&ImageVariant| variant.format == ImageFormat::Ptx;
    let sources =
        HashSet::<String>::from_iter(variants.iter().filter(is_ptx).map(|ptx| ptx.target.clone()));
    for (variant, Entry { suffix, .. }) in variants.iter_mut().zip(&entries) {
        let source = variant.source_architecture.map(|number| format!("sm_{number}{suffix}"));
        if source.is_some_and(|source| sources.contains(&source)) {
            variant.set_code(&Code::default());
        }
    }
    if variants.iter().all(|variant| variant.format == ImageFormat::Other) {
        let unlisted = error!(
            Unsupported,
            "a fatbin holds only LTO IR or other code that is neither PTX nor a cubin, so its kernels \
             and variables cannot be listed: device-link it with `nvcc -dlink -dlto`, or also compile \
             it to PTX or a cubin"
        );
        variants.iter_mut().for_each(|variant| variant.symbols = Err(unlisted.clone()));
    }
    Ok(variants)
}

/// Gives an empty options record to each PTX entry that has none. NVIDIA's linker follows the
/// record's offset even if the offset is zero, and crashes.
pub(super) fn supply_missing_options(fatbin: &mut [u8]) -> Result<()> {
    let (body, len) = body(fatbin)?;
    let body_start = len - body.data.len();
    let mut fields = Vec::new();
    for entry in entries(body)?.iter().filter(|entry| entry.lacks_options()) {
        if entry.is_scrambled {
            return Err(body.damaged(LACKS_OPTIONS));
        }
        fields.push(body_start + (entry.offset + OPTIONS_FIELD) as usize);
    }
    for field in fields {
        fatbin[field..field + 4].copy_from_slice(&(KEY_FIELD as u32).to_le_bytes());
    }
    Ok(())
}

/// Checks joined fatbins that the driver will get unchanged.
pub(super) fn check_embedded(data: &[u8], budget: &mut Budget) -> Result<()> {
    read_joined(data, budget)?;
    for fatbin in split(data) {
        let (body, _) = body(fatbin?)?;
        if entries(body)?.iter().any(Entry::lacks_options) {
            return Err(body.damaged(LACKS_OPTIONS));
        }
    }
    Ok(())
}

fn entries(body: Bytes<'_>) -> Result<Vec<Entry<'_>>> {
    let (mut at, mut entries) = (0, Vec::new());
    while at < body.len() {
        let header = body.part(at, ENTRY_HEADER_BYTES, "an entry's header")?;
        let (header_bytes, packed_bytes) = (header.number(4, 4)?, header.number(16, 4)?);
        if header_bytes < ENTRY_HEADER_BYTES {
            return Err(body.damaged(format_args!("an entry has a {header_bytes}-byte header")));
        }
        let payload = body.part(at + header_bytes, header.number(8, 8)?, "an entry")?;
        check_texts(body.part(at, body.len() - at, "")?)?;
        let packed = payload.part(0, packed_bytes, "a compressed entry")?;
        let codec = match header.number(40, 8)? {
            flags if flags & 0x2000 != 0 => Some(Codec::Lz4),
            flags if flags & 0x8000 != 0 => Some(Codec::Zstd),
            _ => None,
        };
        let packing = (codec.is_some() || packed_bytes > 0)
            .then_some((codec, header.number(56, 8)? as usize));
        entries.push(Entry {
            offset: at,
            has_options: header.number(OPTIONS_FIELD, 4)? != 0,
            format: match header.number(0, 2)? {
                1 => ImageFormat::Ptx,
                2 => ImageFormat::Cubin,
                _ => ImageFormat::Other,
            },
            architecture: header.number(28, 4)?,
            suffix: match header.number(40, 8)? {
                flags if flags & 0x10_0000 != 0 => "a",
                flags if flags & 0x20_0000 != 0 => "f",
                _ => "",
            },
            payload: if packing.is_some() { packed.data } else { payload.data },
            packing,
            is_scrambled: header.number(KEY_FIELD, 8)? != 0,
        });
        at += header_bytes + payload.len();
    }
    Ok(entries)
}

/// Checks the bounds of an entry's source name and compiler options. Their offsets count from the
/// start of the entry.
fn check_texts(entry: Bytes<'_>) -> Result<()> {
    let text = |at, what| entry.part(entry.number(at, 4)?, entry.number(at + 4, 4)?, what);
    text(32, "an entry's name")?;
    match entry.number(OPTIONS_FIELD, 4)? {
        0 => Ok(()),
        options => text(options, "an entry's options").map(drop),
    }
}

impl Entry<'_> {
    fn lacks_options(&self) -> bool {
        self.format == ImageFormat::Ptx && !self.has_options
    }

    /// Reads the entry. Fails on damage that could crash the driver, and records other damage in
    /// the variant.
    fn read(&self, may_unpack: bool) -> Result<ImageVariant> {
        let read_plain = |data: &[u8]| match self.format {
            ImageFormat::Ptx => {
                let packed = self
                    .packing
                    .and_then(|(codec, len)| Some(Module::packed(codec?, self.payload, len)));
                ptx::read(&String::from_utf8_lossy(data), packed)
            }
            _ => cubin::read(data),
        };
        let outcome = match self.packing {
            _ if self.format == ImageFormat::Other => Ok(Symbols::default()),
            None => return read_plain(self.payload),
            Some((Some(codec), len)) if may_unpack => {
                let unpacked = unpack(codec, self.payload, len);
                // A zstd decoder checks its own bounds, and may accept frames that ours does not.
                let is_left_to_driver =
                    self.is_scrambled || (unpacked.is_err() && matches!(codec, Codec::Zstd));
                match unpacked.and_then(|data| read_plain(&data)) {
                    Ok(variant) => return Ok(ImageVariant { is_compressed: true, ..variant }),
                    Err(error) if is_left_to_driver => Err(error),
                    Err(error) if error.kind() == ErrorKind::Unsupported => Err(error),
                    Err(error) => return Err(error),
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
            source_architecture: None,
            symbols: outcome,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ptx_entry_with_no_options_gets_an_empty_record() {
        let whole = include_bytes!("../../kernels/images.fatbin");
        let word = |bytes: &[u8], at: usize| {
            bytemuck::pod_read_unaligned::<u32>(&bytes[at..at + 4]) as usize
        };
        let ptx_entry = 16 + 64 + word(whole, 24);
        let mut image = whole.to_vec();
        supply_missing_options(&mut image).unwrap();
        assert_eq!(image, whole);

        image[ptx_entry + 20..][..4].fill(0);
        supply_missing_options(&mut image).unwrap();
        let record = ptx_entry + word(&image, ptx_entry + 20);
        assert_eq!(image[record..record + 8], [0; 8]);
    }
}

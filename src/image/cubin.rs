//! Cubins: ELF files with NVIDIA's own sections. The layouts were read off `nvcc`'s output.

use std::collections::HashSet;

use super::Contents;
use super::bytes::Bytes;
use crate::error::error;
use crate::library::ValueClass;
use crate::{Param, Result};

pub(super) const MAGIC: &[u8] = b"\x7fELF";
const MACHINE_CUDA: u64 = 190;
const SECTION_HEADER_BYTES: u64 = 64;
const PROGRAM_HEADER_BYTES: u64 = 56;
/// The null section, `NOBITS`, and a relocatable cubin's globals and shared memory.
const TYPES_WITHOUT_BYTES: [u64; 4] = [0, 8, 0x7000_0007, 0x7000_000a];

pub(super) fn read(data: &[u8], contents: &mut Contents) -> Result<()> {
    let file = Bytes { data, format: "cubin" };
    let header = file.part(0, 64, "its header")?;
    if header.number(18, 2)? != MACHINE_CUDA || header.number(4, 2)? != 0x0102 {
        return Err(error!(
            InvalidImage,
            "this is an ELF file but not a 64-bit cubin: if it is a host program or library, \
             extract its kernels with cuobjdump"
        ));
    }
    // The architecture moved when the ABI version went from 7 to 8.
    let architecture = header.number(if header.number(8, 1)? < 8 { 48 } else { 49 }, 1)?;
    contents.targets.push(format!("a cubin for sm_{architecture}"));

    let (start, stride, count) =
        (header.number(32, 8)?, header.number(54, 2)?, header.number(56, 2)?);
    for segment in table(file, start, stride, count, PROGRAM_HEADER_BYTES)? {
        file.part(segment.number(8, 8)?, segment.number(32, 8)?, "a segment")?;
    }
    let sections = sections(file, header)?;
    // Device functions have an info section too, but only kernels have a parameter bank.
    let kernels: HashSet<&str> =
        sections.iter().filter_map(|(name, _)| name.strip_prefix(".nv.constant0.")).collect();
    for (name, body) in &sections {
        if let Some(kernel) = name.strip_prefix(".nv.info.").filter(|name| kernels.contains(name)) {
            contents.add_kernel(kernel, params(*body));
        }
    }
    Ok(())
}

fn table(
    file: Bytes<'_>,
    start: u64,
    stride: u64,
    count: u64,
    entry_bytes: u64,
) -> Result<impl Iterator<Item = Bytes<'_>>> {
    if count > 0 && stride != entry_bytes {
        return Err(error!(
            InvalidImage,
            "the cubin is damaged: a header table has {stride}-byte entries"
        ));
    }
    let table = file.part(start, count.saturating_mul(entry_bytes), "a header table")?;
    Ok(table.data.chunks(entry_bytes as usize).map(move |data| Bytes { data, ..file }))
}

/// Each section's name and bytes.
fn sections<'a>(file: Bytes<'a>, header: Bytes<'_>) -> Result<Vec<(&'a str, Bytes<'a>)>> {
    let (start, stride) = (header.number(40, 8)?, header.number(58, 2)?);
    // Numbers too large for the header stand in the first section's.
    let first = file.part(start, SECTION_HEADER_BYTES, "a header table")?;
    let count =
        Some(header.number(60, 2)?).filter(|&count| count > 0).unwrap_or(first.number(32, 8)?);
    let names =
        Some(header.number(62, 2)?).filter(|&index| index < 0xffff).unwrap_or(first.number(40, 4)?);

    let mut sections = Vec::new();
    for section in table(file, start, stride, count, SECTION_HEADER_BYTES)? {
        let body = match TYPES_WITHOUT_BYTES.contains(&section.number(4, 4)?) {
            true => file.part(0, 0, "")?,
            false => file.part(section.number(24, 8)?, section.number(32, 8)?, "a section")?,
        };
        sections.push((section.number(0, 4)? as usize, body));
    }
    let damaged =
        || error!(InvalidImage, "the cubin is damaged: a section's name is out of bounds");
    let names = sections.get(names as usize).ok_or_else(damaged)?.1.data;
    // Found by search, so that many names in one long string take no more than linear time.
    let ends: Vec<usize> = (0..names.len()).filter(|&index| names[index] == 0).collect();
    let name_at = |start: usize| {
        let name = &names.get(start..*ends.get(ends.partition_point(|&end| end < start))?)?;
        Some(
            name.starts_with(b".nv.")
                .then(|| str::from_utf8(name).ok())
                .flatten()
                .unwrap_or_default(),
        )
    };
    sections
        .into_iter()
        .map(|(start, body)| Ok((name_at(start).ok_or_else(damaged)?, body)))
        .collect()
}

/// An info section holds records of `u8 format, u8 attribute, u16 value`. In format 4 the value is
/// the length of a payload, which for a parameter is `u32, u16 ordinal, u16 offset, u32 size`.
fn params(info: Bytes<'_>) -> Option<Vec<Param>> {
    let (mut at, mut found) = (0, Vec::new());
    while at < info.len() {
        let field = |offset, width| info.number(at + offset, width).ok();
        let (has_payload, attribute) = (field(0, 1)? == 4, field(1, 1)?);
        let size = match attribute {
            0x17 if has_payload => Some(field(12, 4)? >> 18),
            // Used throughout kernels with more than 4 KiB of parameters.
            0x45 if has_payload => Some(field(12, 2)?),
            _ => None,
        };
        if let Some(size) = size {
            found.push((
                field(8, 2)?,
                Param::new(field(10, 2)? as usize, size as usize, ValueClass::Opaque),
            ));
        }
        at += 4 + if has_payload { field(2, 2)? } else { 0 };
    }
    found.sort_by_key(|&(ordinal, _)| ordinal);
    found
        .into_iter()
        .zip(0..)
        .map(|((ordinal, param), index)| (ordinal == index).then_some(param))
        .collect()
}

//! Cubins: ELF files with NVIDIA's own sections. The layouts were read off `nvcc`'s output.

use std::collections::HashSet;
use std::ffi::CStr;

use super::bytes::Bytes;
use super::symbols::Symbols;
use super::{GlobalInfo, GlobalKind, ImageFormat, ImageVariant, KernelInfo};
use crate::error::error;
use crate::{Error, Param, ParamKind, Result};

pub(super) const MAGIC: &[u8] = b"\x7fELF";
const MACHINE_CUDA: u64 = 190;
const SECTION_HEADER_BYTES: u64 = 64;
const PROGRAM_HEADER_BYTES: u64 = 56;
/// The null section, `NOBITS`, and a relocatable cubin's globals and shared memory.
const TYPES_WITHOUT_BYTES: [u64; 4] = [0, 8, 0x7000_0007, 0x7000_000a];

const SYMBOL_TABLE: u64 = 2;
const SYMBOL_BYTES: usize = 24;

#[derive(Clone, Copy)]
struct Section<'a> {
    name: &'a [u8],
    header: Bytes<'a>,
    body: Bytes<'a>,
}

/// Bounds the names and records that are read, which a crafted file could have share their bytes.
struct Allowance(u64);

impl Allowance {
    fn spend(&mut self, bytes: u64) -> Result<()> {
        self.0 =
            self.0.checked_sub(bytes).ok_or_else(|| damaged("its sections or names overlap"))?;
        Ok(())
    }

    fn name<'a>(&mut self, strings: &Section<'a>, start: u64) -> Result<&'a [u8]> {
        let name = strings
            .body
            .data
            .get(start as usize..)
            .and_then(|rest| CStr::from_bytes_until_nul(rest).ok());
        let name = name.ok_or_else(|| damaged("a name is out of bounds"))?.to_bytes();
        self.spend(name.len() as u64).map(|()| name)
    }
}

fn damaged(what: &str) -> Error {
    error!(InvalidImage, "the cubin is damaged: {what}")
}

pub(super) fn read(data: &[u8]) -> Result<ImageVariant> {
    let file = Bytes { data, format: "cubin" };
    let header = file.part(0, 64, "its header")?;
    if !data.starts_with(MAGIC) {
        return Err(damaged("it does not start as an ELF file"));
    }
    if header.number(18, 2)? != MACHINE_CUDA || header.number(4, 2)? != 0x0102 {
        return Err(error!(
            InvalidImage,
            "this is an ELF file but not a 64-bit cubin: if it is a host program or library, \
             extract its kernels with cuobjdump"
        ));
    }
    // The architecture moved when the ABI version went from 7 to 8.
    let architecture = header.number(if header.number(8, 1)? < 8 { 48 } else { 49 }, 1)?;

    let (start, stride, count) =
        (header.number(32, 8)?, header.number(54, 2)?, header.number(56, 2)?);
    for segment in table(file, start, stride, count, PROGRAM_HEADER_BYTES)? {
        file.part(segment.number(8, 8)?, segment.number(32, 8)?, "a segment")?;
    }
    let mut allowance = Allowance(8 * file.len());
    let sections = sections(file, header, &mut allowance)?;
    let symbols = kernels(&sections, &mut allowance)
        .and_then(|kernels| Ok(Symbols { kernels, globals: globals(&sections, &mut allowance)? }));
    let target = format!("sm_{architecture}");
    Ok(ImageVariant {
        format: ImageFormat::Cubin,
        target,
        ptx_version: None,
        is_compressed: false,
        symbols,
    })
}

fn kernels(sections: &[Section<'_>], allowance: &mut Allowance) -> Result<Vec<KernelInfo>> {
    // Device functions have an info section too, but only kernels have a parameter bank.
    let mut names: HashSet<&[u8]> = sections
        .iter()
        .filter_map(|section| section.name.strip_prefix(b".nv.constant0."))
        .collect();
    let mut kernels = Vec::new();
    for section in sections {
        if let Some(name) =
            section.name.strip_prefix(b".nv.info.").filter(|name| names.remove(name))
        {
            allowance.spend(section.body.len())?;
            let name = String::from_utf8_lossy(name).into_owned();
            let params = params(section.body)
                .ok_or_else(|| damaged(&format!("the parameters of {name:?} are garbled")))?;
            kernels.push(KernelInfo { name, params: Some(params) });
        }
    }
    Ok(kernels)
}

fn globals(sections: &[Section<'_>], allowance: &mut Allowance) -> Result<Vec<GlobalInfo>> {
    /// A plain ELF object, and NVIDIA's own type for one in a relocatable cubin.
    const OBJECT_TYPES: [u64; 2] = [1, 13];
    const MANAGED: u64 = 4;
    let is_table =
        |section: &&Section<'_>| section.header.number(4, 4).is_ok_and(|kind| kind == SYMBOL_TABLE);
    let Some(table) = sections.iter().find(is_table) else { return Ok(Vec::new()) };
    let strings = sections
        .get(table.header.number(40, 4)? as usize)
        .ok_or_else(|| damaged("its symbols have no names"))?;
    let mut globals = Vec::new();
    for symbol in
        table.body.data.chunks_exact(SYMBOL_BYTES).map(|data| Bytes { data, ..table.body })
    {
        let kind = match sections.get(symbol.number(6, 2)? as usize).map(|section| section.name) {
            _ if !OBJECT_TYPES.contains(&(symbol.number(4, 1)? & 0xf)) => continue,
            Some(b".nv.constant3") => GlobalKind::Constant,
            Some(b".nv.global" | b".nv.global.init") if symbol.number(5, 1)? & MANAGED != 0 => {
                GlobalKind::Managed
            }
            Some(b".nv.global" | b".nv.global.init") => GlobalKind::Device,
            _ => continue,
        };
        let name =
            String::from_utf8_lossy(allowance.name(strings, symbol.number(0, 4)?)?).into_owned();
        globals.push(GlobalInfo { name, size: symbol.number(16, 8)? as usize, kind });
    }
    Ok(globals)
}

fn table(
    file: Bytes<'_>,
    start: u64,
    stride: u64,
    count: u64,
    entry_bytes: u64,
) -> Result<impl Iterator<Item = Bytes<'_>>> {
    if count > 0 && stride != entry_bytes {
        return Err(damaged(&format!("a header table has {stride}-byte entries")));
    }
    let table = file.part(start, count.saturating_mul(entry_bytes), "a header table")?;
    Ok(table.data.chunks(entry_bytes as usize).map(move |data| Bytes { data, ..file }))
}

fn sections<'a>(
    file: Bytes<'a>,
    header: Bytes<'_>,
    allowance: &mut Allowance,
) -> Result<Vec<Section<'a>>> {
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
        sections.push(Section { name: b"", header: section, body });
    }
    let strings =
        *sections.get(names as usize).ok_or_else(|| damaged("its sections have no names"))?;
    for section in &mut sections {
        section.name = allowance.name(&strings, section.header.number(0, 4)?)?;
    }
    Ok(sections)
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
                Param::new(field(10, 2)? as usize, size as usize, ParamKind::Unknown, true),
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

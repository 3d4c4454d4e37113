//! Cubins: ELF files with NVIDIA's own sections. The layouts were read off `nvcc`'s output.

use std::collections::HashSet;

use super::bytes::Bytes;
use super::elf::{self, Allowance, Header, Section, SymbolTable};
use super::symbols::{LaunchBounds, Symbols};
use super::{
    GlobalInfo, GlobalKind, ImageFormat, ImageVariant, KernelInfo, Param, ParamKind, ParamList,
};
use crate::base::{Result, bail};

/// Fails for an ELF file that is cut short within its header.
pub(super) fn is_cubin(data: &[u8]) -> Result<bool> {
    Ok(data.starts_with(elf::MAGIC)
        && Header::of(Bytes { data, format: "object file" })?.is_cubin())
}

pub(super) fn read(data: &[u8]) -> Result<ImageVariant> {
    let file = Bytes { data, format: "cubin" };
    let header = Header::of(file)?;
    if !header.is_cubin() {
        bail!(
            InvalidImage,
            "this is an ELF file but not a 64-bit cubin: if it is a host program or library, \
             list its kernels with ImageInfo::scan, or extract them with cuobjdump"
        );
    }
    // The architecture moved when the ABI version went from 7 to 8.
    let is_old = file.number(8, 1)? < 8;
    let architecture = file.number(if is_old { 48 } else { 49 }, 1)?;

    let mut allowance = Allowance::for_file(file);
    let sections = elf::sections(file, &mut allowance)?;
    let table = SymbolTable::among(&sections)?;
    let symbols = kernels(&sections, &mut allowance).and_then(|kernels| {
        let globals = table.map(|table| globals(&table, &sections, &mut allowance)).transpose()?;
        Ok(Symbols { kernels, globals: globals.unwrap_or_default() })
    });
    let target = format!("sm_{architecture}");
    let format = ImageFormat::Cubin;
    let note = sections.iter().find(|section| section.name == b".note.nv.cuinfo");
    let source_architecture = match is_old {
        true => file.number(50, 1).ok(),
        false => note.and_then(|note| note.body.number(26, 2).ok()),
    };
    Ok(ImageVariant {
        format,
        target,
        ptx_version: None,
        is_compressed: false,
        source_architecture,
        symbols,
    })
}

fn kernels(sections: &[Section<'_>], allowance: &mut Allowance<'_>) -> Result<Vec<KernelInfo>> {
    // Device functions have an info section too, but only kernels have a parameter bank.
    let banks = sections.iter().filter_map(|section| section.name.strip_prefix(b".nv.constant0."));
    let mut names: HashSet<&[u8]> = banks.collect();
    let mut kernels = Vec::new();
    for section in sections {
        let name = section.name.strip_prefix(b".nv.info.");
        if let Some(name) = name.filter(|name| names.remove(name)) {
            allowance.spend(section.body.len())?;
            let name = String::from_utf8_lossy(name).into_owned();
            let (params, bounds) = kernel_records(section.body).ok_or_else(|| {
                section.body.damaged(format_args!("the parameters of {name:?} are garbled"))
            })?;
            kernels.push(KernelInfo { name, params: Some(ParamList::new(params)), bounds });
        }
    }
    Ok(kernels)
}

fn globals(
    table: &SymbolTable<'_>,
    sections: &[Section<'_>],
    allowance: &mut Allowance<'_>,
) -> Result<Vec<GlobalInfo>> {
    /// A plain ELF object, and NVIDIA's own type for one in a relocatable cubin.
    const OBJECT_TYPES: [u64; 2] = [1, 13];
    const MANAGED: u64 = 4;
    let mut globals = Vec::new();
    for symbol in table.symbols() {
        let kind = match sections.get(symbol.number(6, 2)? as usize).map(|section| section.name) {
            _ if !OBJECT_TYPES.contains(&(symbol.number(4, 1)? & 0xf)) => continue,
            Some(b".nv.constant3") => GlobalKind::Constant,
            Some(b".nv.global" | b".nv.global.init") if symbol.number(5, 1)? & MANAGED != 0 => {
                GlobalKind::Managed
            }
            Some(b".nv.global" | b".nv.global.init") => GlobalKind::Device,
            _ => continue,
        };
        let name = allowance.name(table.strings, symbol.number(0, 4)?)?;
        let name = String::from_utf8_lossy(name).into_owned();
        globals.push(GlobalInfo { name, size: symbol.number(16, 8)? as usize, kind });
    }
    Ok(globals)
}

/// Reads a kernel's parameters and launch bounds from its info section.
///
/// The section holds records of `u8 format, u8 attribute, u16 value`. In format 4, the value is the
/// length of a payload. A parameter's payload is `u32, u16 ordinal, u16 offset, u32 size`.
fn kernel_records(info: Bytes<'_>) -> Option<(Vec<Param>, LaunchBounds)> {
    const MAX_BLOCK: u64 = 0x05;
    const REQUIRED_BLOCK: u64 = 0x10;
    const PARAM: u64 = 0x17;
    const MAX_CLUSTER_BLOCKS: u64 = 0x3f;
    /// Used throughout kernels with more than 4 KiB of parameters.
    const LARGE_PARAM: u64 = 0x45;

    let (mut at, mut found, mut bounds) = (0, Vec::new(), LaunchBounds::default());
    while at < info.len() {
        let field = |offset, width| info.number(at + offset, width).ok();
        let word = |offset| u32::try_from(field(offset, 4)?).ok();
        let shape = || Some([word(4)?, word(8)?, word(12)?]);
        let param = |size: u64| {
            let offset = field(10, 2)? as usize;
            Some((field(8, 2)?, Param::new(offset, size as usize, ParamKind::Unknown, true)))
        };
        let (has_payload, attribute) = (field(0, 1)? == 4, field(1, 1)?);
        match attribute {
            _ if !has_payload => {}
            PARAM => found.push(param(field(12, 4)? >> 18)?),
            LARGE_PARAM => found.push(param(field(12, 2)?)?),
            REQUIRED_BLOCK => bounds.required_block = shape(),
            MAX_BLOCK => bounds.max_block = shape(),
            MAX_CLUSTER_BLOCKS => bounds.max_cluster_blocks = word(4),
            _ => {}
        }
        at += 4 + if has_payload { field(2, 2)? } else { 0 };
    }
    found.sort_by_key(|&(ordinal, _)| ordinal);
    let in_order = found.into_iter().zip(0..);
    let params = in_order.map(|((ordinal, param), index)| (ordinal == index).then_some(param));
    Some((params.collect::<Option<_>>()?, bounds))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The records are those of `ptxas` 13.0 for `.reqntid 16, 4, 2`, `.maxntid 64, 2` and `.maxclusterrank 4`.
    #[test]
    fn launch_bounds_are_read_from_among_other_records() {
        let words: [u32; 13] = [
            0x0004_3704,
            0x82,
            0x0000_5003,
            0x000c_1004,
            16,
            4,
            2,
            0x000c_0504,
            64,
            2,
            1,
            0x0004_3f04,
            4,
        ];
        let info = Bytes { data: bytemuck::cast_slice(&words), format: "cubin" };
        let expected = LaunchBounds {
            required_block: Some([16, 4, 2]),
            max_block: Some([64, 2, 1]),
            max_cluster_blocks: Some(4),
        };
        assert_eq!(kernel_records(info), Some((Vec::new(), expected)));
    }
}

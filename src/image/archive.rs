//! Static libraries: `ar` archives of host objects, with the device code in fatbins inside those.
//!
//! The driver's linker follows their offsets whatever length it is given, so each is checked here.

use std::collections::HashSet;

use super::bytes::Bytes;
use super::elf::{self, Allowance, Header, SymbolTable};
use super::unpack::Budget;
use super::{cubin, fatbin};
use crate::base::Result;

pub(super) const MAGIC: &[u8] = b"!<arch>\n";
const MEMBER_HEADER_BYTES: u64 = 60;
/// The sections in which `nvcc` puts fatbins. On Windows, a name may be cut to these 8 letters.
const FATBIN_SECTIONS: [&[u8]; 2] = [b".nv_fatb", b"__nv_rel"];

struct Member<'a> {
    /// The offset of the member's header in the archive.
    offset: u64,
    name: &'a [u8],
    body: Bytes<'a>,
}

/// Checks that everything the archive points to lies within it.
pub(super) fn check(data: &[u8], mut budget: Budget) -> Result<()> {
    let members = members(Bytes { data, format: "static library" })?;
    let offsets: HashSet<u64> = members.iter().map(|member| member.offset).collect();
    let long_names = members.iter().find(|member| member.name == b"//");
    let long_names = long_names.map_or(&[][..], |member| member.body.data);
    let last_name_end = long_names.iter().rposition(|byte| matches!(byte, b'\n' | 0));
    for (index, Member { offset, name, body }) in members.iter().enumerate() {
        match *name {
            b"/" if index == 0 => check_symbol_table(*body, 4, &offsets)?,
            b"/SYM64/" => check_symbol_table(*body, 8, &offsets)?,
            // Windows repeats the symbol table in another form.
            b"/" | b"//" => {}
            _ => {
                let long_name = name.strip_prefix(b"/").and_then(decimal);
                if long_name.is_some_and(|start| last_name_end < Some(start as usize)) {
                    return Err(body.damaged("a member's name is not in the table of long names"));
                }
                // BSD's `ar` puts a long name in front of the contents.
                let name_bytes = name.strip_prefix(b"#1/").and_then(decimal).unwrap_or(0);
                body.part(0, name_bytes, "a member's name")?;
                check_object(&body.data[name_bytes as usize..], &mut budget).map_err(|error| {
                    error.prefix(format_args!("the static library's member at offset {offset}"))
                })?;
            }
        }
    }
    Ok(())
}

fn members(file: Bytes<'_>) -> Result<Vec<Member<'_>>> {
    let (mut offset, mut members) = (MAGIC.len() as u64, Vec::new());
    while offset < file.len() {
        let header = file.part(offset, MEMBER_HEADER_BYTES, "a member's header")?.data;
        let len = decimal(&header[48..58]).filter(|_| header.ends_with(b"`\n"));
        let len =
            len.ok_or_else(|| file.damaged(format_args!("no member starts at offset {offset}")))?;
        let body = file.part(offset + MEMBER_HEADER_BYTES, len, "a member")?;
        members.push(Member { offset, name: header[..16].trim_ascii_end(), body });
        offset = (offset + MEMBER_HEADER_BYTES + len).next_multiple_of(2);
    }
    Ok(members)
}

fn decimal(field: &[u8]) -> Option<u64> {
    str::from_utf8(field).ok()?.trim_ascii().parse().ok()
}

/// Checks the symbol table, which holds a count, the offset of each symbol's member, and then the
/// names. The numbers are big-endian and `width` bytes wide.
fn check_symbol_table(table: Bytes<'_>, width: u64, members: &HashSet<u64>) -> Result<()> {
    let big_endian =
        |field: Bytes<'_>| field.data.iter().fold(0, |value, &byte| value << 8 | u64::from(byte));
    let count = big_endian(table.part(0, width, "the symbol table")?);
    let mut offsets = table.records(width, count, width, "the symbol table")?.map(big_endian);
    if let Some(offset) = offsets.find(|offset| !members.contains(offset)) {
        return Err(table.cut_short(format_args!(
            "its symbol table names a member at offset {offset}, and there is none"
        )));
    }
    let names = &table.data[((count + 1) * width) as usize..];
    match names.iter().filter(|&&byte| byte == 0).count() as u64 >= count {
        true => Ok(()),
        false => Err(table.damaged("its symbol table has more symbols than names")),
    }
}

/// Checks one member. A member of an unknown format is left to the linker.
fn check_object(data: &[u8], budget: &mut Budget) -> Result<()> {
    const COFF_MACHINES: [&[u8]; 2] = [&0x8664_u16.to_le_bytes(), &0xaa64_u16.to_le_bytes()];
    let file = Bytes { data, format: "object file" };
    let sections = if data.starts_with(fatbin::MAGIC) {
        return fatbin::check_embedded(data, budget);
    } else if data.starts_with(elf::MAGIC) {
        match Header::of(file)? {
            header if header.is_cubin() => return cubin::read(data).map(drop),
            header if header.is_little_endian_64_bit() => elf_sections(file)?,
            _ => Vec::new(),
        }
    } else if COFF_MACHINES.iter().any(|machine| data.starts_with(machine)) {
        coff_sections(file)?
    } else {
        Vec::new()
    };
    let mut allowance = Allowance::for_file(file);
    for (name, body) in sections {
        let has_fatbins = FATBIN_SECTIONS.iter().any(|start| name.starts_with(start));
        if has_fatbins && body.data.starts_with(fatbin::MAGIC) {
            allowance.spend(body.len())?;
            fatbin::check_embedded(body.data, budget)?;
        }
    }
    Ok(())
}

/// Returns the name and contents of each section of an ELF object.
fn elf_sections(file: Bytes<'_>) -> Result<Vec<(&[u8], Bytes<'_>)>> {
    let sections = elf::sections(file, &mut Allowance::for_file(file))?;
    SymbolTable::among(&sections)?;
    Ok(sections.iter().map(|section| (section.name, section.body)).collect())
}

/// Returns the name and contents of each section of a Windows (COFF) object.
fn coff_sections(file: Bytes<'_>) -> Result<Vec<(&[u8], Bytes<'_>)>> {
    const HEADER_BYTES: u64 = 20;
    const SECTION_HEADER_BYTES: u64 = 40;
    const SYMBOL_BYTES: u64 = 18;
    let (symbols_start, symbols_len) = (file.number(8, 4)?, file.number(12, 4)? * SYMBOL_BYTES);
    // The strings follow the symbols, and start with their own length.
    let strings_start = symbols_start + symbols_len;
    let strings_len = if symbols_start == 0 { 0 } else { file.number(strings_start, 4)? };
    let strings = file.part(strings_start, strings_len, "the string table")?;
    let mut allowance = Allowance::for_file(file);
    let (start, count) = (HEADER_BYTES + file.number(16, 2)?, file.number(2, 2)?);
    let headers = file.records(start, count, SECTION_HEADER_BYTES, "the section table")?;
    let sections = headers.map(|header| {
        // A section of uninitialised data has a size, and no place in the file.
        let start = header.number(20, 4)?;
        let len = if start == 0 { 0 } else { header.number(16, 4)? };
        let name = header.data[..8].split(|&byte| byte == 0).next().unwrap_or_default();
        let name = match name.strip_prefix(b"/").and_then(decimal) {
            Some(long_name) => allowance.name(strings, long_name)?,
            None => name,
        };
        Ok((name, file.part(start, len, "a section")?))
    });
    sections.collect()
}

//! The host's object files, shared libraries and executables, which hold device code as fatbins.

use super::archive::decimal;
use super::bytes::Bytes;
use super::elf::{self, Allowance, Header, SymbolTable};
use crate::base::Result;

/// The sections in which `nvcc` puts fatbins. On Windows, a name may be cut to these 8 letters.
const FATBIN_SECTIONS: [&[u8]; 2] = [b".nv_fatb", b"__nv_rel"];
const COFF_MACHINES: [&[u8]; 2] = [&0x8664_u16.to_le_bytes(), &0xaa64_u16.to_le_bytes()];
const WINDOWS_EXECUTABLE: &[u8] = b"MZ";

/// Returns whether a file that begins with `start` is 64-bit host code.
pub(super) fn is_host_code(start: &[u8]) -> bool {
    let is_elf = |header: Header<'_>| header.is_little_endian_64_bit() && !header.is_cubin();
    Header::of(Bytes { data: start, format: "" }).is_ok_and(is_elf)
        || start.starts_with(WINDOWS_EXECUTABLE)
        || COFF_MACHINES.iter().any(|machine| start.starts_with(machine))
}

/// Returns the sections of host code that are meant for fatbins.
pub(super) fn fatbin_sections(data: &[u8]) -> Result<Vec<&[u8]>> {
    let file = Bytes { data, format: "object file" };
    let sections = if data.starts_with(elf::MAGIC) {
        elf_sections(file)?
    } else if data.starts_with(WINDOWS_EXECUTABLE) {
        let signature = file.number(60, 4)?;
        if file.part(signature, 4, "its signature")?.data != b"PE\0\0" {
            return Err(file.damaged(format_args!("it has no signature at offset {signature}")));
        }
        coff_sections(file, signature + 4)?
    } else {
        coff_sections(file, 0)?
    };
    let mut allowance = Allowance::for_file(file);
    let is_for_fatbins = |name: &[u8]| FATBIN_SECTIONS.iter().any(|start| name.starts_with(start));
    let found = sections.into_iter().filter(|(name, _)| is_for_fatbins(name));
    found.map(|(_, body)| allowance.spend(body.len()).map(|()| body.data)).collect()
}

/// Returns the name and contents of each section of an ELF object.
fn elf_sections(file: Bytes<'_>) -> Result<Vec<(&[u8], Bytes<'_>)>> {
    let sections = elf::sections(file, &mut Allowance::for_file(file))?;
    SymbolTable::among(&sections)?;
    Ok(sections.iter().map(|section| (section.name, section.body)).collect())
}

/// Returns the name and contents of each section of a Windows (COFF) file whose header is `at` that offset.
fn coff_sections(file: Bytes<'_>, at: u64) -> Result<Vec<(&[u8], Bytes<'_>)>> {
    const HEADER_BYTES: u64 = 20;
    const SECTION_HEADER_BYTES: u64 = 40;
    const SYMBOL_BYTES: u64 = 18;
    let (symbols_start, symbols_len) =
        (file.number(at + 8, 4)?, file.number(at + 12, 4)? * SYMBOL_BYTES);
    // The strings follow the symbols, and start with their own length.
    let strings_start = symbols_start + symbols_len;
    let strings_len = if symbols_start == 0 { 0 } else { file.number(strings_start, 4)? };
    let strings = file.part(strings_start, strings_len, "the string table")?;
    let mut allowance = Allowance::for_file(file);
    let (start, count) = (at + HEADER_BYTES + file.number(at + 16, 2)?, file.number(at + 2, 2)?);
    let headers = file.records(start, count, SECTION_HEADER_BYTES, "the section table")?;
    let sections = headers.map(|header| {
        // A section of uninitialised data has a size, and no place in the file.
        let start = header.number(20, 4)?;
        let len = if start == 0 { 0 } else { header.number(16, 4)? };
        // In an executable, that size is rounded up, and the exact one stands elsewhere.
        let len = if at == 0 { len } else { len.min(header.number(8, 4)?) };
        let name = header.data[..8].split(|&byte| byte == 0).next().unwrap_or_default();
        let name = match name.strip_prefix(b"/").and_then(decimal) {
            Some(long_name) => allowance.name(strings, long_name)?,
            None => name,
        };
        Ok((name, file.part(start, len, "a section")?))
    });
    sections.collect()
}

//! The structure that cubins share with the host's 64-bit ELF objects.

use std::ffi::CStr;

use super::bytes::Bytes;
use crate::base::Result;

pub(super) const MAGIC: &[u8] = b"\x7fELF";
const MACHINE_CUDA: u64 = 190;
/// The class and the byte order, read as one number.
const LITTLE_ENDIAN_64_BIT: u64 = 0x0102;
const SECTION_HEADER_BYTES: u64 = 64;
const PROGRAM_HEADER_BYTES: u64 = 56;
/// The null section and `NOBITS`.
const TYPES_WITHOUT_BYTES: [u64; 2] = [0, 8];
/// A relocatable cubin's globals and shared memory.
const CUDA_TYPES_WITHOUT_BYTES: [u64; 2] = [0x7000_0007, 0x7000_000a];
const SYMBOL_TABLE: u64 = 2;
const SYMBOL_BYTES: usize = 24;

#[derive(Clone, Copy)]
pub(super) struct Section<'a> {
    pub name: &'a [u8],
    header: Bytes<'a>,
    pub body: Bytes<'a>,
}

/// The first 64 bytes of a file.
#[derive(Clone, Copy)]
pub(super) struct Header<'a>(pub Bytes<'a>);

impl<'a> Header<'a> {
    pub fn of(file: Bytes<'a>) -> Result<Self> {
        let header = file.part(0, 64, "its header")?;
        match header.data.starts_with(MAGIC) {
            true => Ok(Self(header)),
            false => Err(file.damaged("it does not start as an ELF file")),
        }
    }

    pub fn is_little_endian_64_bit(self) -> bool {
        self.0.number(4, 2).is_ok_and(|form| form == LITTLE_ENDIAN_64_BIT)
    }

    pub fn is_cubin(self) -> bool {
        self.is_little_endian_64_bit()
            && self.0.number(18, 2).is_ok_and(|machine| machine == MACHINE_CUDA)
    }
}

/// Limits the total bytes read as names and records, which may overlap in a crafted file.
pub(super) struct Allowance<'a> {
    file: Bytes<'a>,
    bytes: u64,
}

impl<'a> Allowance<'a> {
    pub fn for_file(file: Bytes<'a>) -> Self {
        Self { file, bytes: 8 * file.len() }
    }

    pub fn spend(&mut self, bytes: u64) -> Result<()> {
        let left = self.bytes.checked_sub(bytes);
        self.bytes = left.ok_or_else(|| self.file.damaged("its sections or names overlap"))?;
        Ok(())
    }

    pub fn name<'s>(&mut self, strings: Bytes<'s>, start: u64) -> Result<&'s [u8]> {
        let name = strings.data.get(start as usize..).map(CStr::from_bytes_until_nul);
        let Some(Ok(name)) = name else { return Err(self.file.damaged("a name is out of bounds")) };
        self.spend(name.count_bytes() as u64).map(|()| name.to_bytes())
    }
}

/// A file's symbols, and the strings that name them.
pub(super) struct SymbolTable<'a> {
    records: Bytes<'a>,
    pub strings: Bytes<'a>,
}

impl<'a> SymbolTable<'a> {
    /// Finds the symbol table, and checks that every name ends within the string table.
    pub fn among(sections: &[Section<'a>]) -> Result<Option<Self>> {
        let is_table =
            |section: &&Section<'_>| section.header.number(4, 4).ok() == Some(SYMBOL_TABLE);
        let Some(table) = sections.iter().find(is_table) else { return Ok(None) };
        let strings = sections.get(table.header.number(40, 4)? as usize);
        let strings = strings.ok_or_else(|| table.body.damaged("its symbols have no names"))?;
        let table = Self { records: table.body, strings: strings.body };
        let last_nul = table.strings.data.iter().rposition(|&byte| byte == 0);
        for symbol in table.symbols() {
            if last_nul < Some(symbol.number(0, 4)? as usize) {
                return Err(symbol.damaged("a name is out of bounds"));
            }
        }
        Ok(Some(table))
    }

    pub fn symbols(&self) -> impl Iterator<Item = Bytes<'a>> {
        self.records.data.chunks_exact(SYMBOL_BYTES).map(|data| Bytes { data, ..self.records })
    }
}

/// Returns the sections, after checking that they and the segments lie within the file.
pub(super) fn sections<'a>(
    file: Bytes<'a>,
    allowance: &mut Allowance<'_>,
) -> Result<Vec<Section<'a>>> {
    let header = Header::of(file)?;
    let (is_cubin, Header(header)) = (header.is_cubin(), header);
    let (start, stride, count) =
        (header.number(32, 8)?, header.number(54, 2)?, header.number(56, 2)?);
    for segment in table(file, start, stride, count, PROGRAM_HEADER_BYTES)? {
        file.part(segment.number(8, 8)?, segment.number(32, 8)?, "a segment")?;
    }

    let (start, stride) = (header.number(40, 8)?, header.number(58, 2)?);
    // Numbers too large for the header stand in the first section's.
    let first = file.part(start, SECTION_HEADER_BYTES, "a header table")?;
    let count = Some(header.number(60, 2)?).filter(|&n| n > 0).unwrap_or(first.number(32, 8)?);
    let names = Some(header.number(62, 2)?).filter(|&n| n < 0xffff).unwrap_or(first.number(40, 4)?);

    let mut sections = Vec::new();
    for section in table(file, start, stride, count, SECTION_HEADER_BYTES)? {
        let kind = section.number(4, 4)?;
        let has_no_bytes = TYPES_WITHOUT_BYTES.contains(&kind)
            || (is_cubin && CUDA_TYPES_WITHOUT_BYTES.contains(&kind));
        let body = match has_no_bytes {
            true => file.part(0, 0, "")?,
            false => file.part(section.number(24, 8)?, section.number(32, 8)?, "a section")?,
        };
        sections.push(Section { name: b"", header: section, body });
    }
    let strings =
        *sections.get(names as usize).ok_or_else(|| file.damaged("its sections have no names"))?;
    for section in &mut sections {
        section.name = allowance.name(strings.body, section.header.number(0, 4)?)?;
    }
    Ok(sections)
}

fn table(
    file: Bytes<'_>,
    start: u64,
    stride: u64,
    count: u64,
    entry_bytes: u64,
) -> Result<impl Iterator<Item = Bytes<'_>>> {
    if count > 0 && stride != entry_bytes {
        return Err(file.damaged(format_args!("a header table has {stride}-byte entries")));
    }
    file.records(start, count, entry_bytes, "a header table")
}

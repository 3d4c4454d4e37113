//! Static libraries: `ar` archives of host objects, with the device code in fatbins inside those.
//!
//! The driver's linker follows their offsets whatever length it is given, so each is checked here.

use std::collections::HashSet;

use super::bytes::Bytes;
use super::unpack::Budget;
use super::{cubin, fatbin, host};
use crate::base::{Error, Result};

pub(super) const MAGIC: &[u8] = b"!<arch>\n";
const MEMBER_HEADER_BYTES: u64 = 60;

struct Member<'a> {
    /// The offset of the member's header in the archive.
    offset: u64,
    name: &'a [u8],
    body: Bytes<'a>,
}

/// Checks that everything the archive points to lies within it.
pub(super) fn check(data: &[u8], mut budget: Budget) -> Result<()> {
    objects(data)?.into_iter().try_for_each(|(offset, object)| {
        check_object(object, &mut budget).map_err(|error| in_member(error, offset))
    })
}

pub(super) fn in_member(error: Error, offset: u64) -> Error {
    error.prefix(format_args!("the static library's member at offset {offset}"))
}

/// Checks the archive's tables, and returns each other member's offset and contents.
pub(super) fn objects(data: &[u8]) -> Result<Vec<(u64, &[u8])>> {
    let mut objects = Vec::new();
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
                objects.push((*offset, &body.data[name_bytes as usize..]));
            }
        }
    }
    Ok(objects)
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

pub(super) fn decimal(field: &[u8]) -> Option<u64> {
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
    if data.starts_with(fatbin::MAGIC) {
        fatbin::check_embedded(data, budget)
    } else if host::is_host_code(data) {
        let sections = host::fatbin_sections(data)?.into_iter();
        let mut fatbins = sections.filter(|section| section.starts_with(fatbin::MAGIC));
        fatbins.try_for_each(|section| fatbin::check_embedded(section, budget))
    } else if cubin::is_cubin(data)? {
        cubin::read(data).map(drop)
    } else {
        Ok(())
    }
}

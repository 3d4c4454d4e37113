//! Reading functions and types from the debug information in PTX.

use std::collections::HashMap;

use gimli::{AttributeValue, DwAt, Dwarf, EndianSlice, LittleEndian, Result};

use super::ptx;
use super::types::{Kind, Member, Type, TypeId, Types};

type Reader<'a> = EndianSlice<'a, LittleEndian>;
type Node<'a, 'b, 'c> = gimli::EntriesTreeNode<'b, 'c, Reader<'a>>;
type Entry<'a> = gimli::DebuggingInformationEntry<Reader<'a>>;

/// A parameter's name and type.
pub(super) type Declared = (Option<String>, TypeId);
/// Each function's parameters, by its symbol.
type Functions = HashMap<String, Vec<Declared>>;

/// Adds the module's types to `types`, and returns its functions.
pub(super) fn read(module: &str, types: &mut Types) -> Result<Functions> {
    let sections = ptx::debug_sections(module);
    let section = |name| sections.get(name).map_or(&[][..], Vec::as_slice);
    let dwarf = Dwarf::load(|id| Result::Ok(Reader::new(section(id.name()), LittleEndian)))?;
    let (mut headers, mut functions) = (dwarf.units(), Functions::new());
    while let Some(header) = headers.next()? {
        // `Dwarf::unit` would read the table of lines, which only ptxas makes.
        let unit = Unit {
            abbreviations: dwarf.abbreviations(&header)?,
            dwarf: &dwarf,
            header,
            first_id: types.end,
        };
        unit.visit(
            unit.header.entries_tree(&unit.abbreviations, None)?.root()?,
            types,
            &mut functions,
        )?;
    }
    types.end += section(".debug_info").len();
    Ok(functions)
}

struct Unit<'a> {
    dwarf: &'a Dwarf<Reader<'a>>,
    header: gimli::UnitHeader<Reader<'a>>,
    abbreviations: std::sync::Arc<gimli::Abbreviations>,
    first_id: usize,
}

impl<'a> Unit<'a> {
    fn visit(
        &self,
        node: Node<'a, '_, '_>,
        types: &mut Types,
        functions: &mut Functions,
    ) -> Result<Entry<'a>> {
        let (entry, mut nodes, mut children) = (node.entry().clone(), node.children(), Vec::new());
        while let Some(child) = nodes.next()? {
            children.push(self.visit(child, types, functions)?);
        }
        let name = self.text(&entry, gimli::DW_AT_name);
        if entry.tag() == gimli::DW_TAG_subprogram {
            let symbols = [gimli::DW_AT_MIPS_linkage_name, gimli::DW_AT_linkage_name];
            let symbol =
                symbols.into_iter().find_map(|attribute| self.text(&entry, attribute)).or(name);
            let params = tagged(&children, gimli::DW_TAG_formal_parameter);
            let params = params
                .map(|param| (self.text(param, gimli::DW_AT_name), self.type_of(param)))
                .collect();
            functions.extend(symbol.map(|symbol| (symbol, params)));
        } else if let Some(kind) = self.kind(&entry, &children) {
            let size = number(&entry, gimli::DW_AT_byte_size).unwrap_or(0);
            types.all.insert(
                self.id(entry.offset()),
                Type { name: name.map(unqualified).filter(|name| !is_made_up(name)), size, kind },
            );
        }
        Ok(entry)
    }

    fn kind(&self, entry: &Entry<'a>, children: &[Entry<'a>]) -> Option<Kind> {
        let inner = self.type_of(entry);
        Some(match entry.tag() {
            gimli::DW_TAG_base_type => match entry.attr_value(gimli::DW_AT_encoding)? {
                AttributeValue::Encoding(gimli::DW_ATE_boolean) => Kind::Bool,
                AttributeValue::Encoding(gimli::DW_ATE_float) => Kind::Float,
                AttributeValue::Encoding(gimli::DW_ATE_signed | gimli::DW_ATE_signed_char) => {
                    Kind::Integer { is_signed: true }
                }
                AttributeValue::Encoding(
                    gimli::DW_ATE_unsigned | gimli::DW_ATE_unsigned_char | gimli::DW_ATE_UTF,
                ) => Kind::Integer { is_signed: false },
                _ => Kind::Other,
            },
            gimli::DW_TAG_pointer_type
            | gimli::DW_TAG_reference_type
            | gimli::DW_TAG_rvalue_reference_type => Kind::Pointer(inner),
            gimli::DW_TAG_const_type => Kind::Const(inner),
            gimli::DW_TAG_typedef | gimli::DW_TAG_volatile_type | gimli::DW_TAG_restrict_type => {
                Kind::Alias(inner)
            }
            gimli::DW_TAG_array_type => {
                let len = |range| {
                    let last = || number(range, gimli::DW_AT_upper_bound)?.checked_add(1);
                    number(range, gimli::DW_AT_count).or_else(last).unwrap_or(0)
                };
                Kind::Array(inner, tagged(children, gimli::DW_TAG_subrange_type).map(len).collect())
            }
            gimli::DW_TAG_enumeration_type => {
                let enumerator = |child: &Entry<'a>| {
                    let value = match child.attr_value(gimli::DW_AT_const_value)? {
                        AttributeValue::Sdata(signed) => signed.into(),
                        other => other.udata_value()?.into(),
                    };
                    Some((unqualified(self.text(child, gimli::DW_AT_name)?), value))
                };
                Kind::Enum(children.iter().filter_map(enumerator).collect())
            }
            gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type | gimli::DW_TAG_union_type => {
                let is_member = |child: &&Entry<'a>| {
                    [gimli::DW_TAG_member, gimli::DW_TAG_inheritance].contains(&child.tag())
                        && !child.has_attr(gimli::DW_AT_declaration)
                };
                Kind::Record(
                    children.iter().filter(is_member).map(|member| self.member(member)).collect(),
                )
            }
            gimli::DW_TAG_subroutine_type => Kind::Function,
            gimli::DW_TAG_unspecified_type => Kind::Void,
            gimli::DW_TAG_ptr_to_member_type => Kind::Other,
            _ => return None,
        })
    }

    fn member(&self, entry: &Entry<'a>) -> Member {
        let offset = match entry.attr_value(gimli::DW_AT_data_member_location) {
            _ if entry.has_attr(gimli::DW_AT_bit_size) => None,
            Some(AttributeValue::Exprloc(code)) => {
                match code.operations(self.header.encoding()).next() {
                    Ok(Some(gimli::Operation::PlusConstant { value })) => Some(value),
                    _ => None,
                }
            }
            Some(other) => other.udata_value(),
            None => Some(0),
        };
        Member { name: self.text(entry, gimli::DW_AT_name), ty: self.type_of(entry), offset }
    }

    fn text(&self, entry: &Entry<'a>, attribute: DwAt) -> Option<String> {
        let text = entry.attr_value(attribute)?.string_value(&self.dwarf.debug_str)?;
        Some(text.to_string_lossy().into_owned()).filter(|text| !text.is_empty())
    }

    fn type_of(&self, entry: &Entry<'a>) -> TypeId {
        match entry.attr_value(gimli::DW_AT_type) {
            Some(AttributeValue::UnitRef(offset)) => self.id(offset),
            Some(AttributeValue::DebugInfoRef(offset)) => TypeId(self.first_id + offset.0),
            _ => TypeId::VOID,
        }
    }

    fn id(&self, offset: gimli::UnitOffset) -> TypeId {
        TypeId(self.first_id + offset.to_unit_section_offset(&self.header).0)
    }
}

/// Returns a type's or an enumerator's own name. nvcc mangles some that lie in a scope, and older versions all.
fn unqualified(name: String) -> String {
    let symbol = Some(&name).filter(|name| name.starts_with("_Z"));
    let Some(whole) = symbol.and_then(|name| cpp_demangle::Symbol::new(name).ok()?.demangle().ok())
    else {
        return name;
    };
    let mut depth = 0;
    let is_last_scope = |c| {
        depth += i32::from(c == '>') - i32::from(c == '<');
        c == ':' && depth == 0
    };
    whole.rsplit(is_last_scope).next().unwrap_or_default().replace(", ", ",")
}

/// Returns whether the compiler has invented a type's name, such as `__C10`.
fn is_made_up(name: &str) -> bool {
    name.starts_with('{')
        || name.strip_prefix("__C").is_some_and(|number| number.parse::<u32>().is_ok())
}

fn tagged<'a, 'b>(
    entries: &'b [Entry<'a>],
    tag: gimli::DwTag,
) -> impl Iterator<Item = &'b Entry<'a>> {
    entries.iter().filter(move |entry| entry.tag() == tag)
}

fn number(entry: &Entry<'_>, attribute: DwAt) -> Option<u64> {
    entry.attr_value(attribute)?.udata_value()
}

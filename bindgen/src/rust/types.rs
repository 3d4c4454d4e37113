//! The Rust type for each C++ type, and the definitions of those that Rust lacks.

use std::collections::{BTreeMap, HashMap};

use super::names::{Names, quoted};
use crate::cpp::{Kind, Layout, Member, Type, TypeId, Types};

/// What the generated code itself names.
const RESERVED: &str = "Kernels Handles IMAGES core std cudrive half bool usize isize f32 f64 str \
    u8 u16 u32 u64 u128 i8 i16 i32 i64 i128 Ok Err Some None";

const USUAL_TYPES: [(&str, &str); 6] = [
    ("__half", "half::f16"),
    ("__nv_bfloat16", "half::bf16"),
    ("size_t", "usize"),
    ("uintptr_t", "usize"),
    ("ptrdiff_t", "isize"),
    ("intptr_t", "isize"),
];

pub(super) struct RustTypes<'a> {
    /// The user's choices, by the C++ name without its namespace and spaces.
    mapped: BTreeMap<String, &'a str>,
    /// The size of each of those that has been used.
    used: BTreeMap<String, u64>,
    /// Files that have the same type share one definition.
    by_fingerprint: HashMap<String, String>,
    pub names: Names,
    definitions: String,
}

/// Returns a C++ type's name in the form in which mappings are looked up.
fn key(name: &str) -> String {
    let (outer, arguments) = name.split_at(name.find('<').unwrap_or(name.len()));
    let outer = outer.trim().trim_start_matches("struct ").trim_start_matches("class ");
    [outer.rsplit("::").next().unwrap_or(outer), arguments].concat().replace(' ', "")
}

impl<'a> RustTypes<'a> {
    pub fn new(mapped: &'a [(String, String)]) -> Self {
        Self {
            mapped: mapped.iter().map(|(cpp, rust)| (key(cpp), rust.trim())).collect(),
            used: BTreeMap::new(),
            by_fingerprint: HashMap::new(),
            names: Names::without(RESERVED.split_whitespace()),
            definitions: String::new(),
        }
    }

    /// Returns the definitions with their checks, and the mapped C++ types that no kernel has.
    pub fn finish(mut self) -> (String, Vec<String>) {
        for (name, size) in &self.used {
            let rust = self.mapped[name];
            let message =
                format!("the Rust type for {name} must have {size} bytes").replace(['{', '}'], "");
            self.definitions += &format!(
                "\nconst _: () = {{\n    const fn size_of_pod<T: cudrive::bytemuck::Pod>() -> usize {{ core::mem::size_of::<T>() }}\n    \
                 assert!(size_of_pod::<{rust}>() == {size}, {message:?});\n}};\n"
            );
        }
        (
            self.definitions,
            self.mapped.into_keys().filter(|name| !self.used.contains_key(name)).collect(),
        )
    }

    /// Returns the user's choice for the type, or for a type that it is another name for.
    pub fn mapping(&self, types: &Types, id: TypeId) -> Option<String> {
        let keys = types.aliases(id).filter_map(|id| types[id].name.as_deref().map(key));
        keys.into_iter().find(|key| self.mapped.contains_key(key))
    }

    /// Returns the type of a value in memory, which is always `Pod`.
    pub fn of(&mut self, types: &Types, id: TypeId) -> String {
        self.of_or_called(types, id, "Anonymous")
    }

    /// As [`of`](Self::of). A type that has no name in C++ gets `fallback`.
    fn of_or_called(&mut self, types: &Types, id: TypeId, fallback: &str) -> String {
        let size = types.size(id);
        if let Some(key) = self.mapping(types, id).filter(|_| size > 0) {
            let rust = self.mapped[&key];
            self.used.insert(key, size);
            return rust.to_owned();
        }
        if let Some(rust) = types.look_up(id, &USUAL_TYPES) {
            return rust.to_owned();
        }
        let id = types.plain(id);
        match (&types[id].kind, size) {
            (Kind::Pointer(target), _) if types.size(*target) == 0 => {
                "cudrive::DevicePtr<()>".to_owned()
            }
            (Kind::Pointer(target), _) => {
                format!("cudrive::DevicePtr<{}>", self.of(types, *target))
            }
            (Kind::Array(element, lens), _) => {
                lens.iter().rfold(self.of_or_called(types, *element, fallback), |inner, len| {
                    format!("[{inner}; {len}]")
                })
            }
            // A kernel can store any byte in a bool.
            (Kind::Bool, 1) => "u8".to_owned(),
            (Kind::Integer { is_signed }, 1 | 2 | 4 | 8 | 16) => integer(*is_signed, size),
            (Kind::Float, 4 | 8) => format!("f{}", 8 * size),
            _ => self.define(types, id, fallback),
        }
    }

    /// Returns the type of a parameter of which only the layout is known.
    pub fn of_layout(&mut self, layout: Layout) -> String {
        let wanted = format!("Bytes{}Align{}", layout.size, layout.align);
        let (name, is_new) = self.name(wanted.clone(), &wanted);
        if is_new {
            self.definitions += &structure(
                &name,
                "The bytes of a value whose type is unknown.",
                layout,
                None,
                true,
            );
        }
        name
    }

    fn name(&mut self, fingerprint: String, wanted: &str) -> (String, bool) {
        let is_new = !self.by_fingerprint.contains_key(&fingerprint);
        (
            self.by_fingerprint
                .entry(fingerprint)
                .or_insert_with(|| self.names.take(wanted))
                .clone(),
            is_new,
        )
    }

    fn define(&mut self, types: &Types, id: TypeId, fallback: &str) -> String {
        let spelling = types[id].name.as_deref().unwrap_or(fallback).to_owned();
        let (name, is_new) = self.name(fingerprint(types, id), &spelling);
        if is_new {
            let layout = Layout { size: types.size(id), align: types.align(id) };
            let fields = match &types[id].kind {
                Kind::Enum(values) if layout.size.is_power_of_two() => {
                    self.definitions += &enumeration(&name, &spelling, layout.size, values);
                    return name;
                }
                Kind::Record(members) => self.fields(types, &name, members, layout),
                _ => None,
            };
            let doc = match fields {
                Some(_) => format!("{} in C++.", quoted(&spelling)),
                None => {
                    format!("The bytes of {}, whose layout Rust cannot express.", quoted(&spelling))
                }
            };
            let is_comparable = fields.is_none() || !self.holds_mapped(types, id);
            self.definitions += &structure(&name, &doc, layout, fields, is_comparable);
        }
        name
    }

    /// Returns a record's fields, with its padding made explicit. Returns `None` if they overlap or are packed.
    fn fields(
        &mut self,
        types: &Types,
        record: &str,
        members: &[Member],
        layout: Layout,
    ) -> Option<Vec<Field>> {
        let mut members = placed(types, members, 0)?;
        members.sort_by_key(|&(offset, _)| offset);
        let mut end = 0;
        for &(offset, member) in &members {
            let align = types.align(member.ty);
            if offset < end || offset % align != 0 || align > layout.align {
                return None;
            }
            end = offset + types.size(member.ty);
        }
        if end > layout.size {
            return None;
        }

        let (mut names, mut fields, mut end) = (Names::default(), Vec::new(), 0);
        let mut field_names =
            Vec::from_iter(members.iter().map(|(_, member)| match member.name.as_deref() {
                Some(name) if name.starts_with("__b_") => names.take("base"),
                name => names.take(name.unwrap_or("unnamed")),
            }))
            .into_iter();
        for (offset, member) in
            members.into_iter().map(|(at, member)| (at, Some(member))).chain([(layout.size, None)])
        {
            if offset > end {
                let name = names.take(&format!("_padding_at_{end}"));
                fields.push(Field { name, ty: format!("[u8; {}]", offset - end), offset: end });
            }
            if let Some(member) = member {
                let name = field_names.next()?;
                let ty = self.of_or_called(
                    types,
                    member.ty,
                    &format!("{record} {name}").replace("r#", ""),
                );
                fields.push(Field { name, ty, offset });
                end = offset + types.size(member.ty);
            }
        }
        Some(fields)
    }

    /// Returns whether the type holds one of the user's, which may lack `Debug` and `PartialEq`.
    fn holds_mapped(&self, types: &Types, id: TypeId) -> bool {
        self.mapping(types, id).is_some()
            || match &types[types.plain(id)].kind {
                Kind::Array(element, _) => self.holds_mapped(types, *element),
                Kind::Record(members) => {
                    members.iter().any(|member| self.holds_mapped(types, member.ty))
                }
                _ => false,
            }
    }
}

struct Field {
    name: String,
    ty: String,
    offset: u64,
}

/// Returns the members that take room, with their offsets from `start`. Returns `None` if there is a bit field.
fn placed<'a>(
    types: &'a Types,
    members: &'a [Member],
    start: u64,
) -> Option<Vec<(u64, &'a Member)>> {
    let mut all = Vec::new();
    for member in members {
        let offset = start + member.offset?;
        match &types[types.plain(member.ty)] {
            // An empty base class has no size here, and one without its last padding has a size that no Rust struct has.
            Type { kind: Kind::Record(inner), name, .. }
                if inner.is_empty()
                    || name.as_ref().is_some_and(|name| name.starts_with("__SO__")) =>
            {
                all.extend(placed(types, inner, offset)?);
            }
            _ => all.push((offset, member)),
        }
    }
    Some(all)
}

/// Returns text that is the same for two types only if they can share a definition.
fn fingerprint(types: &Types, id: TypeId) -> String {
    let id = types.plain(id);
    let contents = match &types[id] {
        Type { kind: Kind::Record(members), .. } => {
            let member = |Member { name, ty, offset }: &Member| {
                format!("{name:?} {offset:?} {};", fingerprint(types, *ty))
            };
            members.iter().map(member).collect()
        }
        Type { kind: Kind::Array(element, _), .. } => fingerprint(types, *element),
        Type { kind: Kind::Enum(values), .. } => format!("{values:?}"),
        _ => String::new(),
    };
    format!("{} {} {} ({contents})", types.spell(id), types.size(id), types.align(id))
}

fn integer(is_signed: bool, size: u64) -> String {
    format!("{}{}", if is_signed { 'i' } else { 'u' }, 8 * size)
}

/// Defines a struct. With no `fields`, it holds bytes.
fn structure(
    name: &str,
    doc: &str,
    layout: Layout,
    fields: Option<Vec<Field>>,
    is_comparable: bool,
) -> String {
    let Layout { size, align } = layout;
    let fields = fields.unwrap_or_else(|| {
        vec![Field { name: "bytes".into(), ty: format!("[u8; {size}]"), offset: 0 }]
    });
    let derives = if is_comparable { "Clone, Copy, Debug, PartialEq" } else { "Clone, Copy" };
    let declare = |Field { name, ty, .. }: &Field| format!("    pub {name}: {ty},\n");
    let check = |field: &Field| {
        format!("    assert!(core::mem::offset_of!({name}, {}) == {});\n", field.name, field.offset)
    };
    let (declarations, checks) = (
        String::from_iter(fields.iter().map(declare)),
        String::from_iter(fields.iter().map(check)),
    );
    let traits = plain_data(name);
    format!(
        "
/// {doc}
#[derive({derives})]
#[repr(C, align({align}))]
pub struct {name} {{
{declarations}}}

const _: () = {{
    assert!(core::mem::size_of::<{name}>() == {size} && core::mem::align_of::<{name}>() == {align});
{checks}}};
{traits}"
    )
}

/// Defines an enum as an integer with constants, since a kernel can store any value in it.
fn enumeration(name: &str, spelling: &str, size: u64, values: &[(String, i128)]) -> String {
    // Debug information lacks the underlying type. An enum is an `int` unless it says otherwise.
    let fits_int = size == 4 && values.iter().all(|&(_, value)| i32::try_from(value).is_ok());
    let integer = integer(fits_int || values.iter().any(|&(_, value)| value < 0), size);
    let mut names = Names::default();
    let constant = |(name, value): &(String, i128)| {
        format!("    pub const {}: Self = Self({value});\n", names.take(name))
    };
    let (doc, constants, traits) =
        (quoted(spelling), String::from_iter(values.iter().map(constant)), plain_data(name));
    format!(
        "
/// The enum {doc} in C++.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct {name}(pub {integer});

impl {name} {{
{constants}}}
{traits}"
    )
}

fn plain_data(name: &str) -> String {
    format!(
        "
// SAFETY: each field may be zero.
unsafe impl cudrive::bytemuck::Zeroable for {name} {{}}
// SAFETY: each field may have any bits, and the fields leave no gap.
unsafe impl cudrive::bytemuck::Pod for {name} {{}}

impl core::default::Default for {name} {{
    fn default() -> Self {{ cudrive::bytemuck::Zeroable::zeroed() }}
}}
"
    )
}

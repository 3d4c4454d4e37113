//! C++ types, as debug information gives them.

use std::collections::HashMap;
use std::ops::Index;

/// Where a type stands in the debug information, counted through all of a file's architectures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TypeId(pub(super) usize);

impl TypeId {
    pub const VOID: Self = Self(usize::MAX);
}

pub(crate) struct Type {
    /// Without its namespace, which nvcc does not record.
    pub name: Option<String>,
    /// Zero for a type whose size follows from another's, and for an incomplete one.
    pub size: u64,
    pub kind: Kind,
}

pub(crate) enum Kind {
    Void,
    Bool,
    Integer {
        is_signed: bool,
    },
    Float,
    /// A pointer or a reference.
    Pointer(TypeId),
    Const(TypeId),
    /// A typedef, or `volatile` or `restrict`.
    Alias(TypeId),
    /// With the outermost length first.
    Array(TypeId, Vec<u64>),
    Enum(Vec<(String, i128)>),
    /// A struct, a class or a union.
    Record(Vec<Member>),
    Function,
    Other,
}

pub(crate) struct Member {
    pub name: Option<String>,
    pub ty: TypeId,
    /// None for a bit field.
    pub offset: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Types {
    pub(super) all: HashMap<TypeId, Type>,
    /// The length of the debug information that has been read.
    pub(super) end: usize,
    /// The alignments of records. Debug information has none.
    pub(super) alignments: HashMap<TypeId, u64>,
}

impl Index<TypeId> for Types {
    type Output = Type;

    fn index(&self, id: TypeId) -> &Type {
        self.all.get(&id).unwrap_or(&Type { name: None, size: 0, kind: Kind::Void })
    }
}

impl Types {
    /// Returns the type, and then each type that it is another name for.
    pub fn aliases(&self, id: TypeId) -> impl Iterator<Item = TypeId> {
        std::iter::successors(Some(id), |&id| match self[id].kind {
            Kind::Const(inner) | Kind::Alias(inner) => Some(inner),
            _ => None,
        })
    }

    /// Returns what `table` has for the first of the type's names that it lists.
    pub fn look_up<'a>(&self, id: TypeId, table: &[(&str, &'a str)]) -> Option<&'a str> {
        let mut names = self.aliases(id).filter_map(|id| self[id].name.as_deref());
        names.find_map(|name| Some(table.iter().find(|&&(cpp, _)| cpp == name)?.1))
    }

    /// Returns the type without typedefs and qualifiers.
    pub fn plain(&self, id: TypeId) -> TypeId {
        self.aliases(id).last().unwrap_or(id)
    }

    pub fn is_const(&self, id: TypeId) -> bool {
        self.aliases(id).any(|id| match self[id].kind {
            Kind::Array(element, _) => self.is_const(element),
            ref other => matches!(other, Kind::Const(_)),
        })
    }

    pub fn size(&self, id: TypeId) -> u64 {
        match &self[self.plain(id)] {
            Type { kind: Kind::Pointer(_), .. } => 8,
            Type { kind: Kind::Array(element, lens), .. } => {
                self.size(*element) * lens.iter().product::<u64>()
            }
            other => other.size,
        }
    }

    pub fn align(&self, id: TypeId) -> u64 {
        let (id, size) = (self.plain(id), self.size(id));
        let largest_possible = 1 << size.max(1).trailing_zeros();
        match &self[id].kind {
            Kind::Array(element, _) => self.align(*element),
            Kind::Record(members) => self
                .alignments
                .get(&id)
                .copied()
                .unwrap_or_else(|| self.least_align(members, size).min(largest_possible)),
            _ => largest_possible,
        }
    }

    /// Returns the least alignment that explains a record's layout, for one that the compiler was not asked about.
    fn least_align(&self, members: &[Member], size: u64) -> u64 {
        let offset = |member: &Member| member.offset.unwrap_or(0);
        let aligns = members.iter().map(|member| (offset(member), self.align(member.ty)));
        let natural =
            aligns.map(|(offset, align)| if offset % align == 0 { align } else { 1 }).max();
        let has_bit_fields = members.iter().any(|member| member.offset.is_none());
        let end = members.iter().map(|member| offset(member) + self.size(member.ty)).max();
        let padding = size.saturating_sub(end.filter(|_| !has_bit_fields).unwrap_or(size));
        natural.unwrap_or(1).max((padding + 1).next_power_of_two())
    }

    /// Returns the type roughly as C++ spells it, for documentation and names.
    pub fn spell(&self, id: TypeId) -> String {
        match &self[id] {
            Type { name: Some(name), .. } => name.clone(),
            Type { kind: Kind::Void, .. } => "void".to_owned(),
            Type { kind: Kind::Pointer(target), .. } => {
                format!("{} *", self.spell(*target)).replace("* *", "**")
            }
            Type { kind: Kind::Const(inner), .. } => match self[*inner].kind {
                Kind::Pointer(_) => format!("{}const", self.spell(*inner)),
                _ => format!("const {}", self.spell(*inner)),
            },
            Type { kind: Kind::Alias(inner), .. } => self.spell(*inner),
            Type { kind: Kind::Array(element, lens), .. } => {
                self.spell(*element) + &String::from_iter(lens.iter().map(|len| format!("[{len}]")))
            }
            Type { kind: Kind::Function, .. } => "function".to_owned(),
            _ => "Anonymous".to_owned(),
        }
    }
}

//! The parameter types in a kernel's mangled name, as far as launches are checked against them.
//!
//! Device code follows the Itanium C++ ABI on every system. A name with expressions in it is not read.

/// Deeper types are not read, which bounds the stack.
const MOST_DEPTH: usize = 64;

/// A fundamental type of C++.
#[derive(Debug, PartialEq)]
pub(crate) struct Builtin {
    pub code: &'static str,
    pub name: &'static str,
    /// None if it depends on the system, or if a pointer to the type may point to anything.
    pub size: Option<usize>,
    pub is_float: bool,
}

macro_rules! builtins {
    ($($code:literal $name:literal $size:expr, $is_float:literal;)*) => {
        pub(crate) const BUILTINS: &[Builtin] =
            &[$(Builtin { code: $code, name: $name, size: $size, is_float: $is_float }),*];
    };
}

const LONG: Option<usize> = Some(size_of::<std::ffi::c_long>());

builtins! {
    "v" "void" None, false;
    "c" "char" None, false;
    "h" "unsigned char" None, false;
    "a" "signed char" Some(1), false;
    "b" "bool" Some(1), false;
    "w" "wchar_t" None, false;
    "s" "short" Some(2), false;
    "t" "unsigned short" Some(2), false;
    "i" "int" Some(4), false;
    "j" "unsigned int" Some(4), false;
    "l" "long" LONG, false;
    "m" "unsigned long" LONG, false;
    "x" "long long" Some(8), false;
    "y" "unsigned long long" Some(8), false;
    "n" "__int128" Some(16), false;
    "o" "unsigned __int128" Some(16), false;
    "f" "float" Some(4), true;
    "d" "double" Some(8), true;
    "Ds" "char16_t" Some(2), false;
    "Di" "char32_t" Some(4), false;
    "Dn" "nullptr_t" None, false;
}

/// A type without its qualifiers, behind a number of pointers or references.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Type<'a> {
    pub leaf: Leaf<'a>,
    pub pointers: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Leaf<'a> {
    Builtin(&'static Builtin),
    /// A class or an enum in the global namespace that is no template.
    Named(&'a str),
    /// The kernel's template argument with this index. The results of [`param_types`] have none.
    Argument(usize),
    Other,
}

const OTHER: Type<'_> = Type { leaf: Leaf::Other, pointers: 0 };

/// A template's arguments. Only a pack has more or less than one type.
type Arguments<'a> = Vec<Vec<Type<'a>>>;

/// Returns the types of a kernel's parameters, or `None` if its name does not give them.
pub(crate) fn param_types(name: &str) -> Option<Vec<Type<'_>>> {
    let mut parser = Parser { rest: name.strip_prefix("_Z")?, substitutions: Vec::new(), depth: 0 };
    let (_, arguments) = parser.name()?;
    // Only a template's name has the type of the result.
    if arguments.is_some() {
        parser.any_type()?;
    }
    let mut types = Vec::new();
    while !parser.rest.is_empty() && parser.rest != "v" {
        let is_pack = parser.rest.starts_with("Dp");
        match parser.any_type()? {
            Type { leaf: Leaf::Argument(index), pointers } => {
                let given = arguments.as_ref()?.get(index)?.iter();
                types.extend(
                    given.map(|&given| Type { pointers: given.pointers + pointers, ..given }),
                );
            }
            _ if is_pack => return None,
            other => types.push(other),
        }
        // Packs could make the list quadratic in the name, and no kernel has more parameters.
        if types.len() > 1 << 15 {
            return None;
        }
    }
    Some(types)
}

struct Parser<'a> {
    rest: &'a str,
    /// The types and prefixes so far, to which later ones refer by number.
    substitutions: Vec<Type<'a>>,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn eat(&mut self, start: &str) -> bool {
        self.rest.strip_prefix(start).map(|rest| self.rest = rest).is_some()
    }

    fn take_until(&mut self, end: char) -> Option<&'a str> {
        let taken;
        (taken, self.rest) = self.rest.split_once(end)?;
        Some(taken)
    }

    /// Reads an index in which nothing means the first, and 0 the second.
    fn index(&mut self, radix: u32) -> Option<usize> {
        match self.take_until('_')? {
            "" => Some(0),
            digits => usize::from_str_radix(digits, radix).ok()?.checked_add(1),
        }
    }

    fn identifier(&mut self) -> Option<&'a str> {
        let (digits, rest) = self.rest.split_at(self.rest.find(|c: char| !c.is_ascii_digit())?);
        let identifier;
        (identifier, self.rest) = rest.split_at_checked(digits.parse().ok()?)?;
        Some(identifier)
    }

    /// Reads a name, and the template arguments of its last part.
    fn name(&mut self) -> Option<(Type<'a>, Option<Arguments<'a>>)> {
        let is_nested = self.eat("N");
        let mut is_global = !self.eat("St") && !is_nested;
        loop {
            let (mut arguments, mut is_new) = (None, true);
            let leaf = if self.rest.starts_with('I') {
                arguments = Some(self.arguments()?);
                Leaf::Other
            } else if self.rest.starts_with('S') {
                is_new = false;
                self.substitution()?.leaf
            } else if self.eat("T") {
                Leaf::Argument(self.index(10)?)
            } else {
                self.eat("L");
                let identifier = self.identifier()?;
                if is_global { Leaf::Named(identifier) } else { Leaf::Other }
            };
            let so_far = Type { leaf, pointers: 0 };
            if if is_nested {
                self.eat("E")
            } else {
                !self.rest.starts_with('I') || arguments.is_some()
            } {
                return Some((so_far, arguments));
            }
            self.substitutions.extend(is_new.then_some(so_far));
            is_global = false;
        }
    }

    fn substitution(&mut self) -> Option<Type<'a>> {
        self.eat("S");
        let index = self.index(36)?;
        self.substitutions.get(index).copied()
    }

    fn arguments(&mut self) -> Option<Arguments<'a>> {
        self.eat("I");
        self.list(|parser| match parser.eat("J") {
            true => parser.list(Self::argument),
            false => Some(vec![parser.argument()?]),
        })
    }

    fn argument(&mut self) -> Option<Type<'a>> {
        if self.eat("L") {
            self.any_type()?;
            return self.take_until('E').map(|_| OTHER);
        } else if self.eat("XT") {
            // The one expression that is common: a parameter that is a value, passed on.
            self.index(10)?;
            return self.eat("E").then_some(OTHER);
        }
        self.any_type()
    }

    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat("E") {
            items.push(item(self)?);
        }
        Some(items)
    }

    fn any_type(&mut self) -> Option<Type<'a>> {
        if let Some(builtin) = BUILTINS.iter().find(|builtin| self.eat(builtin.code)) {
            return Some(Type { leaf: Leaf::Builtin(builtin), pointers: 0 });
        }
        if self.rest.starts_with('S') && !self.rest.starts_with("St") {
            let (before, known) = (self.rest, self.substitution()?);
            if !self.rest.starts_with('I') {
                return Some(known);
            }
            self.rest = before;
        }
        self.depth = Some(self.depth + 1).filter(|&depth| depth < MOST_DEPTH)?;
        let compound = self.compound_type()?;
        self.depth -= 1;
        self.substitutions.push(compound);
        Some(compound)
    }

    fn compound_type(&mut self) -> Option<Type<'a>> {
        if self.rest.starts_with(['r', 'V', 'K']) {
            self.rest = self.rest.trim_start_matches(['r', 'V', 'K']);
            self.any_type()
        } else if self.eat("P") || self.eat("R") || self.eat("O") {
            self.any_type().map(|target| Type { pointers: target.pointers + 1, ..target })
        } else if self.eat("Dp") {
            self.any_type()
        } else if self.eat("A") {
            self.take_until('_')?.parse::<u64>().ok()?;
            self.any_type().map(|_| OTHER)
        } else if self.eat("F") {
            self.list(Self::any_type).map(|_| OTHER)
        } else {
            self.name().map(|(named, _)| named)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spelled(name: &str) -> Option<String> {
        let spell = |Type { leaf, pointers }| {
            let leaf = match leaf {
                Leaf::Builtin(builtin) => builtin.name,
                Leaf::Named(name) => name,
                _ => "?",
            };
            format!("{leaf}{}", "*".repeat(pointers))
        };
        Some(Vec::from_iter(param_types(name)?.into_iter().map(spell)).join(", "))
    }

    #[test]
    fn substitutions_and_template_arguments_are_resolved() {
        for (name, types) in [
            ("_Z4nonev", ""),
            ("_Z4overPKdmlcab", "double*, unsigned long, long, char, signed char, bool"),
            ("_Z3addPKfS0_PfPS1_", "float*, float*, float*, float**"),
            ("_ZN2ns5scaleI6__halfLi3EEEvPT_NS_2InE", "__half*, ?"),
            ("_Z4packIJiPfEEvDpT_", "int, float*"),
            ("_Z4takeIfLi4EEv3ArrIT_XT0_EEPKS1_Pi", "?, float*, int*"),
            ("_Z4scalIfdLb0EEv6ParamsIT0_EPKT_PS3_PKS1_", "?, float*, float*, double*"),
            ("_Z4callPFiiEPA4_fPs", "?*, ?*, short*"),
        ] {
            assert_eq!(spelled(name).as_deref(), Some(types), "{name}");
        }
    }

    #[test]
    fn names_that_cannot_be_read_give_nothing() {
        let deep = format!("_Z1f{}i", "P".repeat(100_000));
        for name in
            ["saxpy", "_Z", "_Z9short", "_Z1fS0_", "_Z1fPT_", "_Z1fIiEvDTplfp_fp_E", "_Z1é", &deep]
        {
            assert_eq!(spelled(name), None, "{name}");
        }
    }
}

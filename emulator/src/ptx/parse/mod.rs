//! The module level of PTX: its header, variables and function signatures.

mod body;
mod lines;
mod tokens;

use std::collections::{HashMap, HashSet};

use self::lines::Lines;
use self::tokens::{Parsed, Tokens, number};
use super::isa::Type;
use super::module::{Function, Initial, Module, Operand, Slot, Space, Variable};
use super::run::{PARAM_BANK_START, float_bits};

struct Parser<'a> {
    tokens: Tokens<'a>,
    module: Module,
    /// The module's names, then those of each open block.
    scopes: Vec<HashMap<String, Operand>>,
    /// The one being parsed.
    function: Function,
    /// Its registers that are predicates.
    predicates: HashSet<usize>,
    lines: Lines,
}

/// `.align 4 .b8 name[16]`, whatever its state space.
struct Declaration<'a> {
    name: &'a str,
    ty: Type,
    align: usize,
    /// Zero for `name[]`.
    size: usize,
}

pub(crate) fn parse(text: &str) -> Parsed<Module> {
    if let Some(line) = text.lines().position(|line| !line.is_ascii()) {
        return Err(format!(
            "fatal   : Unexpected non-ASCII character encountered on line {}",
            line + 1
        ));
    }
    let (module, function, predicates, lines) = Default::default();
    let mut parser = Parser {
        tokens: Tokens::new(text),
        module,
        scopes: vec![HashMap::new()],
        function,
        predicates,
        lines,
    };
    parser.header()?;
    while !parser.tokens.peek().is_empty() {
        parser.item()?;
    }
    Ok(parser.module)
}

impl<'a> Parser<'a> {
    fn header(&mut self) -> Parsed<()> {
        self.tokens.expect(".version")?;
        let version = self.tokens.take()?.split_once('.');
        let version = version.and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
        self.module.version = version.ok_or_else(|| self.tokens.error("Malformed .version"))?;
        self.tokens.expect(".target")?;
        let target = self.tokens.take()?.strip_prefix("sm_");
        let target = target.and_then(|number| number.trim_end_matches(['a', 'f']).parse().ok());
        self.module.target = target.ok_or_else(|| self.tokens.error("Unsupported .target"))?;
        while self.tokens.eat(",") {
            self.tokens.take()?;
        }
        self.tokens.expect(".address_size")?;
        self.tokens.expect("64")
    }

    fn item(&mut self) -> Parsed<()> {
        let is_extern = self.tokens.eat(".extern");
        while [".visible", ".weak", ".common"].iter().any(|linkage| self.tokens.eat(linkage)) {}
        match self.tokens.take()? {
            ".file" => self.source_file()?,
            ".section" => self.tokens.skip_through("}")?,
            ".pragma" => self.tokens.skip_through(";")?,
            ".global" | ".const" => self.variable(Space::Global, is_extern)?,
            ".shared" => self.variable(
                if is_extern { Space::DynamicShared } else { Space::Shared },
                is_extern,
            )?,
            kind @ (".entry" | ".func") => self.function(kind == ".entry")?,
            other => {
                return Err(self
                    .tokens
                    .error(format_args!("Parsing error near '{other}': syntax error")));
            }
        }
        Ok(())
    }

    fn define(&mut self, name: &str, meaning: Operand) {
        self.scopes.last_mut().expect("the module's scope stays").insert(name.to_owned(), meaning);
    }

    fn look_up(&self, name: &str) -> Option<&Operand> {
        self.scopes.iter().rev().find_map(|scope| scope.get(name))
    }

    fn declaration(&mut self) -> Parsed<Declaration<'a>> {
        let (mut ty, mut align, mut count, mut is_pointer) = (None, None, 1usize, false);
        while self.tokens.peek().starts_with('.') {
            match self.tokens.take()? {
                // As in ptxas, one after the type does not align the declaration itself.
                ".align" if is_pointer || ty.is_some() => _ = self.tokens.count()?,
                ".align" => {
                    align = align
                        .max(Some(self.tokens.count()?).filter(|align| align.is_power_of_two()))
                }
                ".attribute" => self.tokens.skip_through(")")?,
                ".ptr" | ".global" | ".shared" | ".const" | ".local" => is_pointer = true,
                ".v2" => count = 2,
                ".v4" => count = 4,
                // No instruction of this type is supported, but declaring it is harmless.
                ".b128" => (ty, count) = (Some(Type::U64), 2),
                other => {
                    let unknown =
                        || self.tokens.error(format_args!("the emulator lacks the type {other}"));
                    ty = Some(Type::parse(&other[1..]).ok_or_else(unknown)?);
                }
            }
        }
        let (ty, name) = (ty.ok_or_else(|| self.tokens.unexpected())?, self.tokens.take()?);
        let align = align.unwrap_or(1).max(ty.bytes() * count);
        while self.tokens.eat("[") {
            count = if self.tokens.peek() == "]" {
                0
            } else {
                count.saturating_mul(self.tokens.count()?)
            };
            self.tokens.expect("]")?;
        }
        match count.checked_mul(ty.bytes()).filter(|&size| size <= u32::MAX as usize) {
            Some(size) => Ok(Declaration { name, ty, align, size }),
            None => Err(self.tokens.error(format_args!("'{name}' is too large"))),
        }
    }

    fn variable(&mut self, space: Space, is_extern: bool) -> Parsed<()> {
        let is_managed = self.tokens.peek() == ".attribute";
        let Declaration { name, ty, align, size } = self.declaration()?;
        // Linked modules declare one another's variables.
        let index = match self.look_up(name) {
            Some(&Operand::Variable(index))
                if is_extern || self.module.variables[index].is_extern =>
            {
                index
            }
            _ => self.module.variables.len(),
        };
        self.define(name, Operand::Variable(index));
        let mut initial = Vec::new();
        if self.tokens.eat("=") {
            while self.tokens.peek() != ";" {
                if !["{", "}", ","].iter().any(|mark| self.tokens.eat(mark)) {
                    initial.push(self.initial(ty)?);
                }
            }
        }
        let (name, width) = (name.to_owned(), ty.bytes());
        let size = size.max(initial.len() * width);
        let variable = Variable { name, space, is_extern, is_managed, size, align, initial, width };
        match self.module.variables.get_mut(index) {
            None => self.module.variables.push(variable),
            Some(declared) if !is_extern => *declared = variable,
            Some(_) => {}
        }
        self.tokens.expect(";")
    }

    fn initial(&mut self, ty: Type) -> Parsed<Initial> {
        let generic = self.tokens.eat("generic") && self.tokens.eat("(");
        let value = self.primary()?;
        if generic {
            self.tokens.expect(")")?;
        }
        let offset = if self.tokens.eat("+") { self.tokens.count()? as u64 } else { 0 };
        match value {
            Operand::Integer(bits) if self.tokens.peek() != "(" => Ok(Initial::Bits(bits)),
            Operand::Float(value) => Ok(Initial::Bits(float_bits(ty, value))),
            Operand::Single(bits) if ty.bits >= 32 => Ok(Initial::Bits(bits.into())),
            Operand::Single(bits) => Ok(Initial::Bits(float_bits(ty, f32::from_bits(bits).into()))),
            Operand::Variable(index) => Ok(Initial::Variable(index, offset)),
            Operand::Function(index) => Ok(Initial::Function(index)),
            _ => Err(self.tokens.error("the emulator lacks this form of initialiser")),
        }
    }

    /// A number or a name.
    fn primary(&mut self) -> Parsed<Operand> {
        let (negative, token) = (self.tokens.eat("-"), self.tokens.take()?);
        match (number(token), negative) {
            (Some(Operand::Integer(value)), true) => Ok(Operand::Integer(value.wrapping_neg())),
            (Some(Operand::Float(value)), true) => Ok(Operand::Float(-value)),
            (Some(number), false) => Ok(number),
            (None, false)
                if token.starts_with(|c: char| c.is_ascii_alphabetic() || "_$%".contains(c)) =>
            {
                Ok(self.look_up(token).cloned().unwrap_or_else(|| body::builtin(token)))
            }
            _ => Err(self.tokens.error(format_args!("Parsing error near '{token}': syntax error"))),
        }
    }

    fn function(&mut self, is_kernel: bool) -> Parsed<()> {
        let is_unified = self.tokens.eat(".attribute");
        if is_unified {
            self.tokens.skip_through(")").and(self.tokens.expect(")"))?;
        }
        self.function = Function { is_kernel, is_unified, ..Function::default() };
        (self.predicates, self.lines) = Default::default();
        self.scopes.push(HashMap::new());
        self.function.results = self.signature(false)?;
        let name = self.tokens.take()?;
        self.function.name = name.to_owned();
        // A function may be declared first, and may call itself.
        let fresh = Operand::Function(self.module.functions.len());
        let &mut Operand::Function(index) = self.scopes[0].entry(name.to_owned()).or_insert(fresh)
        else {
            return Err(self.tokens.error(format_args!("Duplicate definition of '{name}'")));
        };
        self.function.params = self.signature(is_kernel)?;
        self.tuning_directives()?;
        if !self.tokens.eat(";") {
            self.function.body = Some(self.body()?);
        }
        self.scopes.pop();
        let function = std::mem::take(&mut self.function);
        match self.module.functions.get_mut(index) {
            None => self.module.functions.push(function),
            Some(declared) if function.body.is_some() => *declared = function,
            Some(_) => {}
        }
        Ok(())
    }

    fn signature(&mut self, of_kernel: bool) -> Parsed<Vec<Slot>> {
        let mut slots: Vec<Slot> = Vec::new();
        if !self.tokens.eat("(") {
            return Ok(slots);
        }
        while !self.tokens.eat(")") {
            self.tokens.expect(".param")?;
            let declaration = self.declaration()?;
            slots.push(if of_kernel {
                // Alignment applies to the address in the constant bank, not to the offset.
                let end = PARAM_BANK_START + slots.last().map_or(0, |last| last.offset + last.size);
                let offset = end.next_multiple_of(declaration.align) - PARAM_BANK_START;
                let slot = Slot { offset, size: declaration.size };
                self.define(declaration.name, Operand::KernelParam(slot));
                slot
            } else {
                self.frame_variable(&declaration)
            });
            self.tokens.eat(",");
        }
        Ok(slots)
    }

    fn frame_variable(&mut self, declaration: &Declaration<'_>) -> Slot {
        let offset = self.function.frame_bytes.next_multiple_of(declaration.align);
        let slot = Slot { offset, size: declaration.size };
        self.function.frame_bytes = offset + slot.size;
        self.define(declaration.name, Operand::Frame(slot));
        slot
    }

    fn tuning_directives(&mut self) -> Parsed<()> {
        while self.tokens.peek().starts_with('.') {
            let (directive, mut sizes) = (self.tokens.take()?, [1; 3]);
            for size in &mut sizes {
                if number(self.tokens.peek()).is_some() {
                    *size = self.tokens.count()? as u32;
                    self.tokens.eat(",");
                }
            }
            match directive {
                ".maxntid" => {
                    self.function.max_threads = Some(sizes.into_iter().fold(1, u32::saturating_mul))
                }
                ".reqntid" => self.function.required_block = Some(sizes),
                ".reqnctapercluster" => self.function.required_cluster = Some(sizes),
                ".explicitcluster" => self.function.needs_cluster = true,
                ".pragma" => self.tokens.skip_through(";")?,
                _ => {}
            }
        }
        Ok(())
    }
}

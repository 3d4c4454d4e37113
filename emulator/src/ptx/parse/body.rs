//! A function's body: registers, labels and instructions.

use std::collections::HashMap;

use super::tokens::Parsed;
use super::{Declaration, Parser};
use crate::ptx::isa::{self, Mod, Opcode, Type};
use crate::ptx::module::{ClusterRegister, Instruction, Operand, RESERVED_SHARED, Space, Special};

const DEEPEST_NESTING: usize = 64;
const MOST_REGISTERS: usize = 1 << 20;

impl Parser<'_> {
    pub(super) fn body(&mut self) -> Parsed<Vec<Instruction>> {
        let mut code = Vec::new();
        self.tokens.expect("{")?;
        self.block(&mut code)?;
        for instruction in
            code.iter().filter(|instruction| instruction.opcode != Opcode::Unsupported)
        {
            if let Some(name) =
                instruction.operands.iter().chain(&instruction.guard).find_map(undefined)
            {
                return Err(format!(
                    "ptx input, line {}; error   : Unknown symbol '{name}'",
                    instruction.line
                ));
            }
        }
        self.drop_unused_old_values(&mut code);
        Ok(code)
    }

    /// nvcc gives every atomic a result, but only one that is used tells a thread of others' progress.
    fn drop_unused_old_values(&self, code: &mut [Instruction]) {
        let mut mentions = vec![0u32; self.function.registers];
        for operand in code.iter().flat_map(|instruction| &instruction.operands) {
            operand.for_each_register(&mut |index| mentions[index] += 1);
        }
        for atomic in code.iter_mut().filter(|instruction| instruction.opcode == Opcode::Atom) {
            if matches!(atomic.operands[0], Operand::Register(index) if mentions[index] == 1) {
                atomic.operands[0] = Operand::Sink;
            }
        }
    }

    /// Parses up to the closing brace. Labels may be used before they stand, so they are filled in last.
    fn block(&mut self, code: &mut Vec<Instruction>) -> Parsed<()> {
        if self.scopes.len() > DEEPEST_NESTING {
            return Err(self.tokens.error("Blocks are nested too deeply"));
        }
        self.scopes.push(HashMap::new());
        let (start, mut labels) = (code.len(), HashMap::new());
        loop {
            match self.tokens.take()? {
                "}" => break,
                "{" => self.block(code)?,
                ".loc" => self.source_line()?,
                ".pragma" => self.tokens.skip_through(";")?,
                ".reg" => self.registers()?,
                ".shared" => self.variable(Space::Shared, false)?,
                ".global" | ".const" => self.variable(Space::Global, false)?,
                ".local" | ".param" => {
                    let declaration = self.declaration()?;
                    self.frame_variable(&declaration);
                    self.tokens.expect(";")?;
                }
                "@" => {
                    let (guard, name) = (self.operand(0)?, self.tokens.take()?);
                    code.push(self.instruction(Some(guard), name)?);
                }
                name if !self.tokens.eat(":") => code.push(self.instruction(None, name)?),
                name if self.tokens.eat(".callprototype") => {
                    self.tokens.skip_through(";")?;
                    self.define(name, Operand::Sink);
                }
                name if self.tokens.eat(".branchtargets") => {
                    let targets = self.operands_until(";", 0)?;
                    self.define(name, Operand::List(targets));
                }
                name => _ = labels.insert(name, code.len()),
            }
        }
        code[start..]
            .iter_mut()
            .flat_map(|i| &mut i.operands)
            .for_each(|operand| bind(operand, &labels));
        self.scopes.pop();
        Ok(())
    }

    fn registers(&mut self) -> Parsed<()> {
        let Declaration { mut name, ty, .. } = self.declaration()?;
        loop {
            let count = if self.tokens.eat("<") { Some(self.tokens.count()?) } else { None };
            if self.function.registers + count.unwrap_or(1) > MOST_REGISTERS {
                return Err(self.tokens.error("Too many registers"));
            }
            for index in 0..count.unwrap_or(1) {
                let name = if count.is_some() { format!("{name}{index}") } else { name.to_owned() };
                self.define(&name, Operand::Register(self.function.registers));
                self.predicates.extend((ty == Type::PREDICATE).then_some(self.function.registers));
                self.function.registers += 1;
            }
            self.tokens.eat(">");
            if !self.tokens.eat(",") {
                return self.tokens.expect(";");
            }
            name = self.tokens.take()?;
        }
    }

    fn instruction(&mut self, guard: Option<Operand>, name: &str) -> Parsed<Instruction> {
        let line = self.tokens.line();
        let unknown =
            || self.tokens.error(format_args!("Not a name of any known instruction: '{name}'"));
        let isa::Decoded { opcode, mut mods, types, fewest_operands } =
            isa::decode(name).ok_or_else(unknown)?;
        let operands = match opcode {
            Opcode::Unsupported => self.tokens.skip_through(";").map(|()| Vec::new())?,
            _ => self.operands_until(";", 0)?,
        };
        if operands.len() < fewest_operands {
            return Err(self
                .tokens
                .error(format_args!("Arguments mismatch for instruction '{name}'")));
        }
        // Only its type tells a copy's predicate from its size.
        if opcode == Opcode::Cp
            && matches!(operands.get(3), Some(Operand::Register(index)) if self.predicates.contains(index))
        {
            mods = mods.with(Mod::IgnoreSource);
        }
        let (ty, source_ty) =
            (*types.first().unwrap_or(&Type::U32), *types.last().unwrap_or(&Type::U32));
        Ok(Instruction {
            guard,
            opcode,
            mods,
            ty,
            source_ty,
            operands,
            name: name.to_owned(),
            line,
            source: self.lines.current,
        })
    }

    fn operands_until(&mut self, end: &str, depth: usize) -> Parsed<Vec<Operand>> {
        let mut operands = Vec::new();
        while !self.tokens.eat(end) {
            if !operands.is_empty() {
                self.tokens.expect(",")?;
            }
            operands.push(self.operand(depth)?);
        }
        Ok(operands)
    }

    fn operand(&mut self, depth: usize) -> Parsed<Operand> {
        if depth > 2 {
            return Err(self.tokens.unexpected());
        }
        if let Some((_, end)) =
            [("{", "}"), ("(", ")")].iter().find(|(start, _)| self.tokens.eat(start))
        {
            return self.operands_until(end, depth + 1).map(Operand::List);
        }
        if self.tokens.eat("[") {
            let address = self.operand(depth + 1)?;
            return self.tokens.expect("]").map(|()| address);
        }
        if self.tokens.eat("!") {
            return Ok(Operand::Not(Box::new(self.primary()?)));
        }
        let first = self.primary()?;
        if self.tokens.eat("|") {
            Ok(Operand::List(vec![first, self.primary()?]))
        } else if self.tokens.eat("+") || self.tokens.peek() == "-" {
            match self.primary()? {
                Operand::Integer(offset) => Ok(Operand::Offset(Box::new(first), offset)),
                _ => Err(self.tokens.error("Expected an offset")),
            }
        } else {
            Ok(first)
        }
    }
}

/// What an undeclared name means. It may yet turn out to be a label.
pub(super) fn builtin(name: &str) -> Operand {
    let (base, axis) =
        name.split_once('.').map_or((name, None), |(base, axis)| (base, "xyz".find(axis)));
    Operand::Special(match (base, axis) {
        ("%tid", Some(axis)) => Special::Thread(axis),
        ("%ntid", Some(axis)) => Special::BlockSize(axis),
        ("%ctaid", Some(axis)) => Special::Block(axis),
        ("%nctaid", Some(axis)) => Special::GridSize(axis),
        ("%cluster_ctaid", Some(axis)) => Special::Cluster(ClusterRegister::Block(axis)),
        ("%cluster_nctaid", Some(axis)) => Special::Cluster(ClusterRegister::Size(axis)),
        ("%clusterid", Some(axis)) => Special::Cluster(ClusterRegister::Index(axis)),
        ("%nclusterid", Some(axis)) => Special::Cluster(ClusterRegister::Count(axis)),
        ("%cluster_ctarank", _) => Special::Cluster(ClusterRegister::Rank),
        ("%cluster_nctarank", _) => Special::Cluster(ClusterRegister::Blocks),
        ("%is_explicit_cluster", _) => Special::Cluster(ClusterRegister::IsExplicit),
        ("%smid", _) => Special::Multiprocessor,
        ("%envreg1", _) => Special::Workspace { shift: 32 },
        ("%envreg2", _) => Special::Workspace { shift: 0 },
        _ if base.strip_prefix("%envreg").is_some_and(|number| number.parse::<u8>().is_ok()) => {
            return Operand::Integer(0);
        }
        (
            "%reserved_smem_offset_begin" | "%reserved_smem_offset_0" | "%reserved_smem_offset0",
            _,
        ) => return Operand::Integer(RESERVED_SHARED.start.into()),
        ("%reserved_smem_offset_1" | "%reserved_smem_offset1", _) => {
            return Operand::Integer(u64::from(RESERVED_SHARED.start) + 64);
        }
        ("%reserved_smem_offset_end" | "%reserved_smem_offset_cap", _) => {
            return Operand::Integer(RESERVED_SHARED.end.into());
        }
        ("%total_smem_size", _) => Special::TotalSharedBytes,
        ("%nsmid", _) => Special::Multiprocessors,
        ("%nwarpid", _) => return Operand::Integer(64),
        ("%laneid", _) => Special::Lane,
        ("%warpid", _) => Special::Warp,
        ("%lanemask_lt", _) => Special::LaneMask([true, false, false]),
        ("%lanemask_le", _) => Special::LaneMask([true, true, false]),
        ("%lanemask_eq", _) => Special::LaneMask([false, true, false]),
        ("%lanemask_ge", _) => Special::LaneMask([false, true, true]),
        ("%lanemask_gt", _) => Special::LaneMask([false, false, true]),
        ("%dynamic_smem_size", _) => Special::DynamicSharedBytes,
        ("%globaltimer" | "%globaltimer_lo" | "%clock" | "%clock64", _) => Special::Nanoseconds,
        ("WARP_SZ", _) => return Operand::Integer(32),
        ("_", _) => return Operand::Sink,
        _ => return Operand::Unsupported(name.to_owned()),
    })
}

fn bind(operand: &mut Operand, labels: &HashMap<&str, usize>) {
    match operand {
        Operand::Unsupported(name) if labels.contains_key(name.as_str()) => {
            *operand = Operand::Label(labels[name.as_str()]);
        }
        Operand::List(items) => items.iter_mut().for_each(|item| bind(item, labels)),
        _ => {}
    }
}

/// A name that is neither declared nor one of PTX's special registers.
fn undefined(operand: &Operand) -> Option<&str> {
    const SPECIAL: [&str; 12] = [
        "%aggr",
        "%cl",
        "%current",
        "%envreg",
        "%globaltimer",
        "%gridid",
        "%is_",
        "%n",
        "%pm",
        "%reserved",
        "%smid",
        "%total",
    ];
    match operand {
        Operand::Unsupported(name) if !SPECIAL.iter().any(|start| name.starts_with(start)) => {
            Some(name)
        }
        Operand::Offset(inner, _) | Operand::Not(inner) => undefined(inner),
        Operand::List(items) => items.iter().find_map(undefined),
        _ => None,
    }
}

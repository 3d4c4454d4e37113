//! Parsed PTX.

use std::collections::HashMap;

use super::isa::{Mods, Opcode, Type};

#[derive(Default)]
pub(crate) struct Module {
    pub version: (u32, u32),
    pub target: u32,
    pub functions: Vec<Function>,
    pub variables: Vec<Variable>,
    /// The source files, by their numbers.
    pub(super) files: HashMap<usize, String>,
}

#[derive(Default)]
pub(crate) struct Function {
    pub name: String,
    pub is_kernel: bool,
    pub is_unified: bool,
    /// A kernel's lie in its parameter block, and a device function's in its frame.
    pub params: Vec<Slot>,
    pub(super) results: Vec<Slot>,
    pub max_threads: Option<u32>,
    pub required_block: Option<[u32; 3]>,
    pub required_cluster: Option<[u32; 3]>,
    /// It cannot be launched without a cluster.
    pub needs_cluster: bool,
    /// None if it is only declared.
    pub(super) body: Option<Vec<Instruction>>,
    pub(super) registers: usize,
    pub(super) frame_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    pub offset: usize,
    pub size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Space {
    /// Constant memory too.
    Global,
    Shared,
    /// `extern __shared__`, which starts where the rest ends.
    DynamicShared,
}

pub(crate) struct Variable {
    pub name: String,
    pub space: Space,
    pub is_extern: bool,
    pub is_managed: bool,
    pub size: usize,
    pub align: usize,
    /// The first elements, of `width` bytes each. The rest are zero.
    pub initial: Vec<Initial>,
    pub width: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Initial {
    Bits(u64),
    /// The address of this variable, plus an offset.
    Variable(usize, u64),
    Function(usize),
}

pub(super) struct Instruction {
    pub guard: Option<Operand>,
    pub opcode: Opcode,
    pub mods: Mods,
    /// The first and the last type named, which for most instructions are the same.
    pub ty: Type,
    pub source_ty: Type,
    pub operands: Vec<Operand>,
    /// The mnemonic with its modifiers.
    pub name: String,
    pub line: usize,
    /// Its line in the source, and the line of the function's own file that this was inlined into.
    pub source: Option<[SourceLine; 2]>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct SourceLine {
    pub file: usize,
    pub line: usize,
}

#[derive(Clone, Debug)]
pub(super) enum Operand {
    Register(usize),
    Integer(u64),
    /// Its bits depend on the instruction's type.
    Float(f64),
    /// The exact bits of a 32-bit float, so that a NaN keeps its payload.
    Single(u32),
    Special(Special),
    Variable(usize),
    Function(usize),
    KernelParam(Slot),
    /// A local variable, or a parameter of or for a device function.
    Frame(Slot),
    Label(usize),
    /// `[a + 4]` or `a + 4`.
    Offset(Box<Operand>, u64),
    Not(Box<Operand>),
    /// `{a, b}`, `(a, b)` or `a | b`.
    List(Vec<Operand>),
    Sink,
    /// A special register or other name that is not modelled.
    Unsupported(String),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Special {
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Cluster(ClusterRegister),
    Multiprocessor,
    /// Half of the address at which a cooperative launch keeps its barrier.
    Workspace {
        shift: u32,
    },
    Lane,
    Warp,
    /// The lanes below, at and above this one.
    LaneMask([bool; 3]),
    DynamicSharedBytes,
    TotalSharedBytes,
    Multiprocessors,
    Nanoseconds,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum ClusterRegister {
    /// The block's position in its cluster.
    Block(usize),
    Size(usize),
    /// The cluster's position in the grid.
    Index(usize),
    Count(usize),
    Rank,
    Blocks,
    IsExplicit,
}

/// A block's shared memory has this much more for the toolkit's own use. No variable lies near it.
pub(super) const RESERVED_SHARED: std::ops::Range<u32> = 0x40_0000..0x40_0400;

impl Module {
    /// Names an instruction and its place, in the source too if the PTX tells that.
    pub(super) fn describe(&self, instruction: &Instruction) -> String {
        let Instruction { name, line, source, .. } = instruction;
        let place = |at: SourceLine| {
            Some(format!("{}:{}", self.files.get(&at.file).filter(|_| at.line > 0)?, at.line))
        };
        match source.map_or([None, None], |both| both.map(place)) {
            [Some(own), Some(outer)] if own != outer => {
                format!("`{name}` at {outer}, inlined from {own}, on PTX line {line}")
            }
            [_, Some(outer)] => format!("`{name}` at {outer}, on PTX line {line}"),
            _ => format!("`{name}` on PTX line {line}"),
        }
    }

    pub fn kernels(&self) -> impl Iterator<Item = (usize, &Function)> {
        let all = self.functions.iter().enumerate();
        all.filter(|(_, function)| function.is_kernel && function.body.is_some())
    }

    /// A function or variable that is declared, and neither defined nor built in.
    pub fn undefined(&self) -> Option<&str> {
        let is_built_in = |name: &str| {
            name.starts_with("__")
                || name.starts_with("cuda")
                || ["vprintf", "malloc", "free"].contains(&name)
        };
        let functions = self
            .functions
            .iter()
            .filter(|function| function.body.is_none())
            .map(|function| &*function.name);
        let variables = self
            .variables
            .iter()
            .filter(|variable| variable.is_extern && variable.space == Space::Global);
        functions.chain(variables.map(|variable| &*variable.name)).find(|name| !is_built_in(name))
    }

    /// The offset of each shared variable that `kernel` can reach, and their bytes in all.
    pub fn shared_layout(&self, kernel: usize) -> (Vec<(usize, u64)>, usize) {
        let (mut functions, mut used, mut next) =
            (vec![kernel], vec![false; self.variables.len()], 0);
        while let Some(&function) = functions.get(next) {
            let body = self.functions[function].body.iter().flatten();
            for operand in body.flat_map(|instruction| &instruction.operands) {
                match *operand.base() {
                    Operand::Variable(index) => used[index] = true,
                    Operand::Function(callee) if !functions.contains(&callee) => {
                        functions.push(callee)
                    }
                    _ => {}
                }
            }
            next += 1;
        }
        let (mut offsets, mut end) = (Vec::new(), 0usize);
        for space in [Space::Shared, Space::DynamicShared] {
            for (index, variable) in self.variables.iter().enumerate() {
                if used[index] && variable.space == space {
                    let offset = end.next_multiple_of(variable.align);
                    offsets.push((index, offset as u64));
                    end = offset + variable.size;
                }
            }
        }
        (offsets, end)
    }
}

impl Operand {
    /// A list's elements, or else the operand alone.
    pub fn elements(&self) -> &[Self] {
        match self {
            Self::List(elements) => elements,
            single => std::slice::from_ref(single),
        }
    }

    /// Calls `visit` with each register that it names.
    pub fn for_each_register(&self, visit: &mut impl FnMut(usize)) {
        match self {
            Self::Register(index) => visit(*index),
            Self::Offset(inner, _) | Self::Not(inner) => inner.for_each_register(visit),
            Self::List(items) => items.iter().for_each(|item| item.for_each_register(visit)),
            _ => {}
        }
    }

    fn base(&self) -> &Self {
        match self {
            Self::Offset(base, _) => base.base(),
            _ => self,
        }
    }
}

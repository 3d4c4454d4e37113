//! What the compiler tells of a source file: its image, its kernels and their types.
//!
//! The kernels come from the PTX of the real build. Their types come from the debug information of a second
//! build, so macros, templates and overloads need no handling here.

mod alignment;
mod completion;
mod dwarf;
mod ptx;
mod spelling;
mod types;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

pub(crate) use self::ptx::Layout;
pub(crate) use self::types::{Kind, Member, Type, TypeId, Types};
use crate::error::{Result, bail};
use crate::nvcc::{Compiled, Nvcc};

/// One compiled source file.
pub(crate) struct Unit {
    pub file: PathBuf,
    pub image: Vec<u8>,
    pub inputs: BTreeSet<PathBuf>,
    pub warnings: String,
    pub kernels: Vec<Kernel>,
    pub types: Types,
}

pub(crate) struct Kernel {
    /// The name in the image.
    pub symbol: String,
    pub params: Vec<Param>,
}

pub(crate) struct Param {
    pub name: Option<String>,
    pub layout: Layout,
    /// None if the debug information has no type that agrees with the layout.
    pub ty: Option<TypeId>,
}

impl Unit {
    pub fn compile(nvcc: &Nvcc, file: &Path) -> Result<Self> {
        let Compiled { image, ptx, inputs, mut warnings } = nvcc.compile(file)?;
        let (mut kernels, mut types) = (Vec::new(), Types::default());
        let mut layouts = HashMap::new();
        // Some kernels may exist only for some architectures.
        for module in &ptx {
            let (target, mut entries) = (ptx::target(module), ptx::entries(module));
            for (symbol, own) in &entries {
                if layouts.get(symbol).is_some_and(|known| known != own) {
                    bail!(
                        "the kernel {symbol:?} in {file:?} has other parameters for {target}: give it one signature"
                    );
                }
            }
            entries.retain(|(symbol, own)| layouts.insert(*symbol, own.clone()).is_none());
            if entries.is_empty() {
                continue;
            }
            let debug = nvcc.debug_ptx(file, target)?;
            let mut functions = match dwarf::read(&debug, &mut types) {
                Ok(functions) => functions,
                Err(reason) => bail!("cannot read the debug information of {file:?}: {reason}"),
            };
            let (first, used) = (kernels.len(), ptx::used_params(&debug));
            for (symbol, layouts) in entries {
                let declared = functions.remove(symbol).unwrap_or_default();
                let is_used = |index| used.contains(&*format!("{symbol}_param_{index}"));
                let params = Param::match_up(&layouts, declared, &types, is_used);
                if params
                    .iter()
                    .enumerate()
                    .any(|(index, param)| param.ty.is_none() && is_used(index))
                {
                    warnings += &format!(
                        "\nnvcc does not tell all parameter types of {symbol:?}, so it takes bytes"
                    );
                }
                kernels.push(Kernel { symbol: symbol.to_owned(), params });
            }
            let compile = |code: &str| nvcc.debug_ptx_with(file, target, code);
            if completion::complete(&kernels[first..], &mut types, compile).is_err() {
                warnings += &format!(
                    "\nnvcc does not describe some structs that {file:?} points to, so those pointers take any buffer"
                );
            }
            alignment::find(&kernels[first..], &mut types, |code| {
                nvcc.errors_in(file, target, code)
            })?;
        }
        if kernels.is_empty() {
            bail!(
                "{file:?} has no kernels. A template needs an instance, as in \
                 `template __global__ void scale<float>(float *);`"
            );
        }
        Ok(Self { file: file.to_owned(), image, inputs, warnings, kernels, types })
    }
}

impl Param {
    /// Pairs a kernel's parameters with those that its debug information has `declared`.
    fn match_up(
        layouts: &[Layout],
        declared: Vec<dwarf::Declared>,
        types: &Types,
        is_used: impl Fn(usize) -> bool,
    ) -> Vec<Self> {
        let mut listed = Vec::from_iter(0..layouts.len());
        if declared.len() != listed.len() {
            // An unused `__grid_constant__` parameter is left out.
            listed.retain(|&index| is_used(index));
        }
        let mut params =
            Vec::from_iter(layouts.iter().map(|&layout| Self { name: None, layout, ty: None }));
        if declared.len() == listed.len() {
            for (index, (name, ty)) in listed.into_iter().zip(declared) {
                let layout = layouts[index];
                params[index] =
                    Self { name, layout, ty: (types.size(ty) == layout.size).then_some(ty) };
            }
        }
        params
    }
}

impl Kernel {
    /// Returns the kernel's qualified name in C++, and its parameter list if the name is mangled.
    pub fn demangled(&self) -> (String, Option<String>) {
        let options = cpp_demangle::DemangleOptions::new().no_return_type();
        let symbol = Some(&self.symbol).filter(|symbol| symbol.starts_with("_Z"));
        let demangle = |symbol: &String| {
            let symbol = cpp_demangle::Symbol::new(symbol).ok()?;
            let [whole, name] = [options, options.no_params()].map(|options| {
                symbol
                    .demangle_with_options(&options)
                    .map(|text| text.replace("(anonymous namespace)::", ""))
            });
            let name = name.ok()?;
            let params = whole.ok()?.strip_prefix(&name).map(str::to_owned);
            Some((name, params))
        };
        symbol.and_then(demangle).unwrap_or_else(|| (self.symbol.clone(), None))
    }
}

//! The methods that launch kernels.

use std::collections::HashMap;

use super::names::{Names, quoted};
use super::types::RustTypes;
use crate::cpp::{Kernel, Kind, Param, Types, Unit};

/// Beyond this many, arguments are passed as a slice.
const LONGEST_TUPLE: usize = 24;

/// The C++ types that a cudrive object stands for.
const OBJECTS: [(&str, &str); 7] = [
    ("cudaTextureObject_t", "Texture"),
    ("CUtexObject", "Texture"),
    ("cudaSurfaceObject_t", "Surface"),
    ("CUsurfObject", "Surface"),
    ("CUtensorMap", "TensorMap"),
    ("cudaGraphConditionalHandle", "Condition"),
    ("CUgraphConditionalHandle", "Condition"),
];

/// A kernel, with its place among all files.
pub(super) struct Method<'a> {
    name: String,
    kernel: &'a Kernel,
    types: &'a Types,
    image: usize,
    /// Each parameter's type in Rust.
    params: Vec<Signature>,
}

enum Signature {
    Exact(String),
    /// A pointer to `void` or to an incomplete type, as `In` or `Out`.
    AnyElements(&'static str),
}

/// Names each kernel of each file, and defines the types of its parameters.
pub(super) fn methods<'a>(units: &'a [Unit], rust: &mut RustTypes<'_>) -> Vec<Method<'a>> {
    let mut methods = Vec::new();
    for (image, Unit { kernels, types, .. }) in units.iter().enumerate() {
        for kernel in kernels {
            let params = kernel.params.iter().map(|param| signature(param, types, rust)).collect();
            methods.push(Method { name: kernel.demangled().0, kernel, types, image, params });
        }
    }
    // Overloads differ by their parameters, and kernels that are otherwise alike by their files.
    distinguish(&mut methods, |method| method.kernel.demangled().1.unwrap_or_default());
    distinguish(&mut methods, |method| {
        units[method.image].file.file_stem().unwrap_or_default().to_string_lossy().into()
    });
    // A kernel that is called `a_b` keeps its name, even if `a::b` comes before it.
    let mut by_claim = Vec::from_iter(&mut methods);
    by_claim.sort_by_key(|method| !Names::is_plain(&method.name));
    let mut names = Names::without(["load", "handles", "libraries"]);
    by_claim.into_iter().for_each(|method| method.name = names.take(&method.name));
    methods
}

/// Adds a `detail` to the names of kernels that have the same name and not all the same detail.
fn distinguish(methods: &mut [Method<'_>], detail: impl Fn(&Method<'_>) -> String) {
    let mut groups = HashMap::<String, Vec<(usize, String)>>::new();
    for (index, method) in methods.iter().enumerate() {
        groups.entry(method.name.clone()).or_default().push((index, detail(method)));
    }
    for group in groups.values().filter(|group| group.iter().any(|(_, own)| *own != group[0].1)) {
        let details = group.iter().filter(|(_, detail)| !detail.is_empty());
        details.for_each(|(index, detail)| methods[*index].name += &format!(" {detail}"));
    }
}

fn signature(param: &Param, types: &Types, rust: &mut RustTypes<'_>) -> Signature {
    let Some(id) = param.ty else { return Signature::Exact(rust.of_layout(param.layout)) };
    Signature::Exact(match (types.look_up(id, &OBJECTS), &types[types.plain(id)].kind) {
        _ if rust.mapping(types, id).is_some() => rust.of(types, id),
        (Some(object), _) => format!("impl cudrive::ArgFor<cudrive::{object}>"),
        (_, Kind::Bool) => "bool".to_owned(),
        (_, &Kind::Pointer(target))
            if !matches!(types[types.plain(target)].kind, Kind::Function) =>
        {
            let direction = if types.is_const(target) { "In" } else { "Out" };
            if types.size(target) == 0 {
                return Signature::AnyElements(direction);
            }
            format!("impl cudrive::ArgFor<cudrive::{direction}<{}>>", rust.of(types, target))
        }
        _ => rust.of(types, id),
    })
}

impl Method<'_> {
    /// Returns the method that launches the kernel. `outer` has the names that a parameter must not have.
    pub fn launcher(&self, outer: &Names) -> String {
        // The kernel's own parameters choose their names first.
        let mut names = outer.clone();
        let name_of = |(index, param): (usize, &Param)| {
            names.take(&param.name.clone().unwrap_or(format!("arg{index}")))
        };
        let args = Vec::from_iter(self.kernel.params.iter().enumerate().map(name_of));
        let (stream, config) = (names.take("stream"), names.take("config"));
        let (mut generics, mut params) = (Vec::new(), String::new());
        for (arg, signature) in args.iter().zip(&self.params) {
            params += &match signature {
                Signature::Exact(ty) => format!("        {arg}: {ty},\n"),
                Signature::AnyElements(direction) => {
                    let element = names.take(&format!("T{}", generics.len()));
                    generics.push(element.clone());
                    format!(
                        "        {arg}: impl cudrive::ArgFor<cudrive::{direction}<{element}>>,\n"
                    )
                }
            };
        }
        let generics =
            if generics.is_empty() { String::new() } else { format!("<{}>", generics.join(", ")) };
        let list = match args.len() {
            1 => format!("({},)", args[0]),
            ..=LONGEST_TUPLE => format!("({})", args.join(", ")),
            _ => {
                let each = args
                    .iter()
                    .map(|arg| format!("            cudrive::KernelArg::as_arg(&{arg}),\n"));
                format!("&[\n{}        ][..]", String::from_iter(each))
            }
        };
        let (name, declaration) = (&self.name, quoted(&self.declaration()));
        format!(
            "
    /// Launches {declaration}.
    ///
    /// # Safety
    /// As for `cudrive::Stream::launch`. The types do not tell how many elements the kernel touches.
    #[inline]
    pub unsafe fn {name}{generics}(
        &self,
        {stream}: &cudrive::Stream,
        {config}: cudrive::LaunchConfig,
{params}    ) -> cudrive::Result<()> {{
        // SAFETY: as the caller promises.
        unsafe {{ {stream}.launch(self.0.{name}()?, {config}, {list}) }}
    }}
"
        )
    }

    /// Returns the method that gives the kernel's handle, which is kept in slot number `index`.
    pub fn getter(&self, index: usize) -> String {
        let (Self { name, image, .. }, symbol) = (self, &self.kernel.symbol);
        format!(
            "
    /// Returns {}.
    #[inline]
    pub fn {name}(&self) -> cudrive::Result<&cudrive::Kernel> {{
        self::on_first_use(&self.kernels[{index}], &self.libraries[{image}], {symbol:?})
    }}
",
            quoted(&self.kernel.demangled().0)
        )
    }

    fn declaration(&self) -> String {
        let declare = |param: &Param| {
            let ty = param.ty.map_or_else(|| "?".to_owned(), |id| self.types.spell(id));
            format!("{ty} {}", param.name.as_deref().unwrap_or_default()).trim().replace("* ", "*")
        };
        format!(
            "{}({})",
            self.kernel.demangled().0,
            Vec::from_iter(self.kernel.params.iter().map(declare)).join(", ")
        )
    }
}

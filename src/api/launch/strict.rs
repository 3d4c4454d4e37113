//! The checks of a launch that `CUDRIVE_CHECK=all` adds. Each could refuse a program that works.

use super::Arg;
use crate::base::bail;
use crate::image::mangled::{self, Leaf, Type};
use crate::op::Element;
use crate::{Kernel, ParamKind, Result};

/// CUDA's classes that stand for a number, and their Rust types in the `half` crate.
const HALVES: [(&str, &str); 2] = [("__half", "::f16"), ("__nv_bfloat16", "::bf16")];

/// What these checks need of an argument.
struct Declared {
    is_read: bool,
    element: Option<fn() -> Element>,
}

/// Only copies leave this function, so that the compiler can still fold the arguments of an ordinary launch.
#[inline(always)]
pub(super) fn check(kernel: &Kernel, args: &[Arg<'_>]) -> Result<()> {
    let mut declared = Vec::with_capacity(args.len());
    for arg in args {
        declared.push(Declared { is_read: arg.declares_a_read(), element: arg.element });
    }
    check_declared(kernel, &declared)
}

#[cold]
fn check_declared(kernel: &Kernel, args: &[Declared]) -> Result<()> {
    for (index, (param, arg)) in kernel.params().unwrap_or_default().iter().zip(args).enumerate() {
        if arg.is_read && param.is_written() == Some(true) {
            bail!(
                ArgumentMismatch,
                "argument {index} (counted from 0) is declared as only read, and the kernel writes through \
                 it: pass `&mut buffer`, `buffer.shared_mut()` or `Arg::inferred(&buffer)`, and for generated \
                 bindings remove the parameter's `const`"
            );
        }
    }
    let types = mangled::param_types(kernel.name()).filter(|types| types.len() == args.len());
    for (index, (param, arg)) in types.into_iter().flatten().zip(args).enumerate() {
        let Some(element) = arg.element.map(|element| element()) else { continue };
        if let Some(wanted) = contradicted(param, &element) {
            bail!(
                ArgumentMismatch,
                "argument {index} (counted from 0) is a buffer of {}, and the kernel takes a pointer to \
                 {wanted}: use `cast` if that is meant",
                element.name
            );
        }
    }
    Ok(())
}

/// Returns the type that `param` points to, if a buffer of `element` cannot hold that type.
fn contradicted<'a>(param: Type<'a>, element: &Element) -> Option<&'a str> {
    use ParamKind::{Float, Integer, Unknown};
    let is_half = |&(_, rust): &(&str, &str)| {
        element.name.starts_with("half::") && element.name.ends_with(rust)
    };
    let half = HALVES.into_iter().find(is_half);
    let (name, size, kind) = match (param.pointers, param.leaf) {
        (0, _) => return None,
        (1, Leaf::Builtin(builtin)) => {
            (builtin.name, builtin.size?, if builtin.is_float { Float } else { Integer })
        }
        // Programs with no such type in Rust keep these as `u16`.
        (1, Leaf::Named(name)) if HALVES.iter().any(|&(cpp, _)| cpp == name) => (name, 2, Integer),
        (1, _) => return None,
        _ => ("a pointer", size_of::<u64>(), Integer),
    };
    let fits = match (element.shape.kind, half) {
        (_, Some((cpp, _))) => {
            cpp == name || (size, kind) == (2, Integer) && !name.starts_with("__")
        }
        // An array or a struct may consist of that type.
        (Unknown, _) => element.shape.size.is_multiple_of(size),
        (own, _) => (element.shape.size, own) == (size, kind),
    };
    (!fits).then_some(name)
}

//! Getting the definitions of structs that kernels take pointers to and never look into.
//!
//! nvcc describes those as if they were incomplete. A further kernel that steps such pointers makes it say more.

use super::types::{Kind, Type, Types};
use super::{Kernel, dwarf, spelling};
use crate::error::{Error, Result};

/// `cudrive_whole<T>::type` is `T` if that is complete, and otherwise `char`.
const WHOLE: &str = "
template <class T, class = void> struct cudrive_whole { using type = char; };
template <class T> struct cudrive_whole<T, decltype(void(sizeof(T)))> { using type = T; };
";

/// `debug_ptx_with` compiles code after the kernels' source.
pub(super) fn complete(
    kernels: &[Kernel],
    types: &mut Types,
    debug_ptx_with: impl FnOnce(&str) -> Result<String>,
) -> Result<()> {
    let (mut wanted, mut code) = (Vec::new(), [spelling::HELPERS, WHOLE].concat());
    for (_, mut id, spelling) in spelling::params(kernels) {
        while let Kind::Pointer(inner) | Kind::Array(inner, _) = types[types.plain(id)].kind {
            id = inner;
        }
        id = types.plain(id);
        if matches!(types[id], Type { kind: Kind::Record(_), size: 0, .. }) && !wanted.contains(&id)
        {
            let (number, whole) =
                (wanted.len(), format!("cudrive_whole<cudrive_leaf<{spelling}>::type>::type"));
            code += &format!(
                "extern \"C\" __global__ void cudrive_step_{number}({whole} *p, size_t *out) {{ *out = (size_t)(p + 1); }}\n"
            );
            wanted.push(id);
        }
    }
    if wanted.is_empty() {
        return Ok(());
    }
    let functions = dwarf::read(&debug_ptx_with(&code)?, types).map_err(Error::new)?;
    for (number, id) in wanted.into_iter().enumerate() {
        let param =
            functions.get(&format!("cudrive_step_{number}")).and_then(|params| params.first());
        if let Some(&Kind::Pointer(target)) = param.map(|&(_, ty)| &types[types.plain(ty)].kind)
            && let whole = types.plain(target)
            && matches!(types[whole].kind, Kind::Record(_))
        {
            types.all.insert(id, Type { name: None, size: 0, kind: Kind::Alias(whole) });
        }
    }
    Ok(())
}

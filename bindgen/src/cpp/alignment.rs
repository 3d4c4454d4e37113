//! Asking the compiler for the alignments of records, which its debug information lacks.
//!
//! Each question is a failing `static_assert` whose message holds the answer. So the compiler generates no code,
//! and a question that is not valid, such as one about a private member, costs only its own answer.

use std::collections::HashSet;

use super::types::{Kind, Type, TypeId, Types};
use super::{Kernel, spelling};
use crate::error::Result;

/// An answer is the question's number times this, plus the alignment.
const STRIDE: u64 = 1 << 32;

const TELL: &str = "
template <unsigned long long cudrive_answer> struct cudrive_tell { static_assert(cudrive_answer == ~0ull, \"\"); };
";

/// Finds the alignment of each record that `kernels` reach. `errors_in` compiles code after the kernels' source.
pub(super) fn find(
    kernels: &[Kernel],
    types: &mut Types,
    errors_in: impl FnOnce(&str) -> Result<String>,
) -> Result<()> {
    let mut questions = Questions {
        types,
        code: [spelling::HELPERS, TELL].concat(),
        asked: Vec::new(),
        seen: HashSet::new(),
    };
    let mut passed = Vec::new();
    for (param, ty, spelling) in spelling::params(kernels) {
        questions.reach(ty, &spelling);
        passed.push((types.plain(ty), param.layout.align));
    }
    let Questions { code, asked, .. } = questions;
    let errors = if asked.is_empty() { String::new() } else { errors_in(&code)? };
    let digits = errors
        .split("cudrive_answer=")
        .filter_map(|rest| rest.split(|c: char| !c.is_ascii_digit()).next());
    for answer in digits.filter_map(|digits| digits.parse::<u64>().ok()) {
        if let (Some(&id), align @ 1..) = (asked.get((answer / STRIDE) as usize), answer % STRIDE) {
            types.alignments.entry(id).or_insert(align);
        }
    }
    passed.into_iter().for_each(|(id, align)| _ = types.alignments.entry(id).or_insert(align));
    Ok(())
}

struct Questions<'a> {
    types: &'a Types,
    code: String,
    /// The record of each question.
    asked: Vec<TypeId>,
    seen: HashSet<TypeId>,
}

impl Questions<'_> {
    /// Asks about the records that a type leads to. `spelling` names the type in C++.
    fn reach(&mut self, id: TypeId, spelling: &str) {
        let (types, id) = (self.types, self.types.plain(id));
        match &types[id] {
            Type { kind: Kind::Pointer(inner) | Kind::Array(inner, _), .. } => {
                self.reach(*inner, spelling)
            }
            // Many files have no other records, and are spared a run of the compiler.
            Type { name: Some(name), .. } if ["__half", "__nv_bfloat16"].contains(&&**name) => {}
            Type { kind: Kind::Record(members), name, size: 1.. } if self.seen.insert(id) => {
                let alias = format!("cudrive_type_{}", self.asked.len());
                self.code += &format!("using {alias} = cudrive_leaf<{spelling}>::type;\n");
                self.ask(id, &alias);
                // The plain name serves for a base class, and for an `extern "C"` kernel in a namespace.
                name.iter().for_each(|name| self.ask(id, name));
                for member in members {
                    let name = member.name.as_deref().unwrap_or("cudrive_unnamed");
                    self.reach(member.ty, &format!("decltype({alias}::{name})"));
                }
            }
            _ => {}
        }
    }

    fn ask(&mut self, id: TypeId, spelling: &str) {
        let (number, size) = (self.asked.len() as u64, self.types.size(id));
        // The size guards against another type of the same name.
        let answer = format!(
            "{}ull + (sizeof({spelling}) == {size} ? alignof({spelling}) : 0)",
            number * STRIDE
        );
        self.code += &format!("cudrive_tell<{answer}> cudrive_question_{number};\n");
        self.asked.push(id);
    }
}

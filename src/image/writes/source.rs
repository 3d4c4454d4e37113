//! The PTX that is kept so that its kernels can be traced on request.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use super::flow::Role;
use super::{Summaries, Tracer};
use crate::base::Mutex;
use crate::image::unpack::{Codec, unpack};
use crate::image::{Param, ParamKind, ptx};

/// The roles of a kernel's parameters, or None if its code cannot be read.
type Roles = Option<Vec<Role>>;

/// One PTX module.
pub(crate) struct Module(Storage);

enum Storage {
    Text {
        text: Box<str>,
        functions: HashMap<String, usize>,
        summaries: Mutex<Summaries>,
    },
    /// The text is ten times the size, so it is not kept, and all kernels are traced at once.
    Packed {
        codec: Codec,
        packed: Box<[u8]>,
        len: usize,
        kernels: OnceLock<HashMap<usize, Roles>>,
    },
}

impl Module {
    /// `functions` tells where each device function starts in the text, just after its `.func`.
    pub(in crate::image) fn new(text: &str, functions: HashMap<String, usize>) -> Self {
        Self(Storage::Text { text: text.into(), functions, summaries: Mutex::default() })
    }

    pub(in crate::image) fn packed(codec: Codec, packed: &[u8], len: usize) -> Self {
        Self(Storage::Packed { codec, packed: packed.into(), len, kernels: OnceLock::new() })
    }

    /// `start` is just after the kernel's `.entry`.
    fn roles(&self, start: usize) -> Roles {
        match &self.0 {
            Storage::Text { text, functions, summaries } => {
                let summaries = &mut summaries.lock();
                let summary = Tracer { text, functions, summaries }.read_function(start, 0)?;
                Some(summary.params.iter().map(|&(role, _)| role).collect())
            }
            &Storage::Packed { codec, ref packed, len, ref kernels } => {
                let trace_all = || {
                    let text = unpack(codec, packed, len).ok()?;
                    let variant = ptx::read(&String::from_utf8_lossy(&text), None).ok()?;
                    let lists = variant.kernels().ok()?.iter().flat_map(|kernel| &kernel.params);
                    let places = lists.flat_map(|list| &list.code.places);
                    Some(places.map(|(module, start)| (*start, module.roles(*start))).collect())
                };
                kernels.get_or_init(|| trace_all().unwrap_or_default()).get(&start)?.clone()
            }
        }
    }
}

/// What is known of one kernel's code, for all of its targets.
#[derive(Clone, Default)]
pub(crate) struct Code {
    /// Each module that has the kernel, and where the kernel starts in it.
    places: Vec<(Arc<Module>, usize)>,
    /// Whether the kernel also has code that was not compiled from that PTX.
    pub has_other: bool,
}

impl Code {
    pub(in crate::image) fn in_ptx(module: Arc<Module>, start: usize) -> Self {
        Self { places: vec![(module, start)], has_other: false }
    }

    pub fn unknown() -> Self {
        Self { places: Vec::new(), has_other: true }
    }

    pub fn merge(&mut self, other: &Self) {
        self.places.extend_from_slice(&other.places);
        self.has_other |= other.has_other;
    }

    pub fn has_ptx(&self) -> bool {
        !self.places.is_empty()
    }

    /// Returns `params`, each with whether the kernel writes through it.
    pub fn trace(&self, params: &[Param]) -> Vec<Param> {
        let least = if self.has_other || !self.has_ptx() { Role::Part } else { Role::Unrelated };
        let mut roles = vec![least; params.len()];
        for (module, start) in &self.places {
            let found = module.roles(*start).filter(|found| found.len() == params.len());
            for (index, role) in roles.iter_mut().enumerate() {
                *role = (*role).max(found.as_ref().map_or(Role::Part, |found| found[index]));
            }
        }
        let judge = |(param, role): (&Param, Role)| {
            let may_be_pointer = param.size() >= 8 && param.kind() != ParamKind::Float;
            param.with_written(match role {
                Role::Base => may_be_pointer.then_some(true),
                Role::Holder | Role::Part if may_be_pointer => None,
                _ => Some(false),
            })
        };
        params.iter().zip(roles).map(judge).collect()
    }
}

impl fmt::Debug for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Code").finish_non_exhaustive()
    }
}

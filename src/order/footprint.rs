//! What a graph's work uses.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Access, Extent, Retained};
use crate::event::EventNode;
use crate::library::Signature;
use crate::memory::Region;
use crate::sys::CUfunction;
use crate::{Arg, Kernel};

/// What one piece of a graph's work uses, and so keeps alive.
#[derive(Default)]
pub(crate) struct Needs {
    accesses: Vec<(Arc<Region>, Extent)>,
    pub kernel: Option<KernelUse>,
    pub is_host_fn: bool,
    pub event: Option<EventNode>,
    /// The textures and surfaces of a node that was built or updated.
    pub objects: Vec<Retained>,
    /// Nothing is known to be missing from the accesses.
    pub is_complete: bool,
}

/// What the driver can't tell about a kernel node.
#[derive(Clone)]
pub(crate) struct KernelUse {
    pub signature: Arc<Signature>,
    /// The handle that was launched. Other code may have given the node another since.
    pub function: usize,
    /// The arguments that may have uninitialised bytes.
    pub padded: Vec<usize>,
}

impl KernelUse {
    pub fn new(kernel: &Kernel, function: CUfunction, args: &[Arg<'_>]) -> Self {
        let padded = (0..args.len()).filter(|&index| args[index].is_padded()).collect();
        Self { signature: kernel.signature(), function: function.addr(), padded }
    }
}

impl Needs {
    pub fn of<'a>(accesses: impl IntoIterator<Item = Access<'a>>) -> Self {
        let owned = |access: Access<'_>| (access.allocation.clone(), access.extent);
        let accesses = accesses.into_iter().filter(Access::has_bytes).map(owned).collect();
        Self { accesses, is_complete: true, ..Self::default() }
    }

    pub fn of_host_fn() -> Self {
        Self { is_host_fn: true, ..Self::default() }
    }

    pub fn of_event(event: EventNode) -> Self {
        Self { event: Some(event), ..Self::default() }
    }

    /// For a node that is built or updated, and so takes no turn.
    pub fn checked(self) -> crate::Result<Self> {
        self.accesses().try_for_each(Access::check_allowed)?;
        Ok(self)
    }

    pub fn accesses(&self) -> impl Iterator<Item = Access<'_>> {
        self.accesses.iter().map(|(allocation, extent)| Access { allocation, extent: *extent })
    }
}

/// The memory that a graph uses.
#[derive(Clone, Default)]
pub(crate) struct Footprint {
    /// By the node's handle. Updating the node replaces its entry.
    pub nodes: HashMap<usize, Arc<Needs>>,
    /// What belongs to no single node: scratch memory, and work that takes several nodes.
    pub loose: Vec<Arc<Needs>>,
}

impl Footprint {
    pub fn all(&self) -> impl Iterator<Item = &Arc<Needs>> {
        self.nodes.values().chain(&self.loose)
    }
}

/// The libraries, events, callbacks and user's values that a graph owns, each once.
#[derive(Clone, Default)]
pub(crate) struct KeptSet(HashMap<usize, Retained>);

impl KeptSet {
    pub fn add(&mut self, object: Retained) {
        self.0.entry(Arc::as_ptr(&object).addr()).or_insert(object);
    }

    pub fn add_all(&mut self, other: Self) {
        self.0.extend(other.0);
    }
}

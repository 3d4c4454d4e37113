//! What a graph keeps for its work.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::event::EventUse;
use super::{Op, Signature};
use crate::alloc::{Access, Buffer};
use crate::base::{AccessKind, Retained};

/// What one piece of a graph's work uses, and so keeps alive.
#[derive(Default)]
pub(crate) struct Resources {
    pub buffers: Vec<(Buffer, AccessKind)>,
    /// Textures, surfaces and pages of scratch, which go with their buffers.
    pub descriptions: Vec<Retained>,
    /// Libraries, events, host functions and users' values. The driver's graph goes on referring to these
    /// after an executable has replaced the work.
    pub objects: Vec<Retained>,
    /// The device memory that a capture allocated.
    pub scratch_bytes: usize,
    pub kernel: Option<KernelUse>,
    pub(super) event: Option<EventUse>,
    pub is_host_fn: bool,
    pub(super) waits_for_a_value: bool,
    /// The work does nothing but access `buffers`, so `parallelize` may move it.
    pub is_movable: bool,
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

impl Resources {
    pub fn of(op: &impl Op) -> Self {
        let mut resources = Self::accessing(op.accesses());
        op.add_resources(&mut resources);
        resources
    }

    pub fn accessing<'a>(accesses: impl IntoIterator<Item = Access<'a>>) -> Self {
        let accesses = accesses.into_iter().filter(Access::has_bytes);
        let buffers = accesses.map(|access| (access.to_buffer(), access.kind)).collect();
        Self { buffers, ..Self::default() }
    }

    pub fn keeping(objects: Vec<Retained>) -> Self {
        Self { objects, ..Self::default() }
    }

    /// For work that failed, and so may or may not be part of the graph.
    pub fn without_effects(self) -> Self {
        Self { event: None, is_host_fn: false, ..self }
    }

    /// For a semaphore's node: the accesses to the buffers that change hands.
    pub fn without_semaphore(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        self.accesses().take(self.buffers.len().saturating_sub(1))
    }

    pub fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        self.buffers.iter().map(|(buffer, kind)| buffer.access(*kind))
    }
}

/// The resources of a capture, a graph or an executable.
#[derive(Clone, Default)]
pub(crate) struct GraphResources {
    /// By the node's handle. Patching the node replaces its entry.
    pub nodes: HashMap<usize, Arc<Resources>>,
    /// What belongs to no single node, such as scratch and work that takes several nodes.
    pub unattributed: Vec<Arc<Resources>>,
}

impl GraphResources {
    pub fn all(&self) -> impl Iterator<Item = &Arc<Resources>> {
        self.nodes.values().chain(&self.unattributed)
    }

    pub fn scratch_bytes(&self) -> usize {
        // One child graph may be added many times.
        let mut seen = HashSet::new();
        let distinct = self
            .unattributed
            .iter()
            .filter(|one| one.scratch_bytes > 0 && seen.insert(Arc::as_ptr(one).addr()));
        distinct.map(|one| one.scratch_bytes).sum()
    }

    /// The same resources, for a graph whose nodes can't be matched with these.
    pub fn without_nodes(&self) -> Self {
        Self { nodes: HashMap::new(), unattributed: self.all().cloned().collect() }
    }
}

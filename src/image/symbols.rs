//! The kernels and variables that an image defines.

use crate::Param;

#[derive(Clone, Debug, Default)]
pub(super) struct Symbols {
    pub kernels: Vec<KernelInfo>,
    pub globals: Vec<GlobalInfo>,
}

/// A kernel in an image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelInfo {
    pub(super) name: String,
    pub(super) params: Option<Vec<Param>>,
    pub(super) bounds: LaunchBounds,
}

/// What a kernel declares about its launches, where the driver has no attribute that tells.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LaunchBounds {
    /// `.reqntid`.
    pub required_block: Option<[u32; 3]>,
    /// `.maxntid`, of which only the product counts.
    pub max_block: Option<[u32; 3]>,
    /// `.maxclusterrank`.
    pub max_cluster_blocks: Option<u32>,
}

impl KernelInfo {
    /// The name to look it up by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its C++ signature, or its name if that is not mangled.
    #[cfg(feature = "demangle")]
    pub fn demangled_name(&self) -> String {
        super::demangle(&self.name)
    }

    /// Its parameters, unless one has a type of no known size, such as a texture reference.
    pub fn params(&self) -> Option<&[Param]> {
        self.params.as_deref()
    }

    /// `other` is the same kernel for another target, with parameters of the same sizes.
    pub(super) fn merge(&mut self, other: &Self) {
        let pairs = self.params.iter_mut().flatten().zip(other.params.iter().flatten());
        pairs.for_each(|(own, other)| own.merge(other));
    }
}

/// A variable in an image.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GlobalInfo {
    pub(super) name: String,
    pub(super) size: usize,
    pub(super) kind: GlobalKind,
}

/// Where a variable lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GlobalKind {
    /// `__device__`.
    Device,
    /// `__constant__`.
    Constant,
    /// `__managed__`.
    Managed,
}

impl GlobalInfo {
    /// The name to look it up by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Where it lives.
    pub fn kind(&self) -> GlobalKind {
        self.kind
    }
}

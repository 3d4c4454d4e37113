//! The kernels and variables that an image defines.

use super::{Param, ParamList};

#[derive(Clone, Debug, Default)]
pub(super) struct Symbols {
    pub kernels: Vec<KernelInfo>,
    pub globals: Vec<GlobalInfo>,
}

/// A kernel in an image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelInfo {
    pub(super) name: String,
    pub(crate) params: Option<ParamList>,
    pub(super) bounds: LaunchBounds,
}

/// The launch limits that a kernel declares and that the driver has no attribute for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LaunchBounds {
    /// `.reqntid`.
    pub required_block: Option<[u32; 3]>,
    /// `.maxntid`. Only the product of the three sizes is a limit.
    pub max_block: Option<[u32; 3]>,
    /// `.maxclusterrank`.
    pub max_cluster_blocks: Option<u32>,
}

impl KernelInfo {
    /// Returns the name by which to look the kernel up. A C++ name is mangled.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the kernel's C++ signature, or the plain name if the name is not mangled.
    #[cfg(feature = "demangle")]
    pub fn demangled_name(&self) -> String {
        super::demangle(&self.name)
    }

    /// Returns the kernel's parameters, or `None` if a parameter has no known size, as with a
    /// texture reference.
    ///
    /// The first call reads the kernel's PTX, for [`Param::is_written`].
    pub fn params(&self) -> Option<&[Param]> {
        self.params.as_ref().map(ParamList::traced)
    }

    /// Merges in `other`, which is the same kernel for another target and has the same parameter
    /// sizes.
    pub(super) fn merge(&mut self, other: &Self) {
        if let (Some(own), Some(other)) = (&mut self.params, &other.params) {
            own.merge(other);
        }
    }
}

/// A variable in an image.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GlobalInfo {
    pub(super) name: String,
    pub(super) size: usize,
    pub(super) kind: GlobalKind,
}

/// The kind of memory that holds a variable.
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
    /// Returns the name by which to look the variable up.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the variable's size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns the kind of memory that holds the variable.
    pub fn kind(&self) -> GlobalKind {
        self.kind
    }
}

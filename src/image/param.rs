//! A kernel's parameters.

/// One parameter of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Param {
    offset: usize,
    size: usize,
    kind: ParamKind,
    is_offset_exact: bool,
    /// The offset is a compiler's or the driver's for some GPU, and no guess.
    is_offset_real: bool,
}

/// As much of a parameter's type as PTX tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ParamKind {
    /// A `float` or a `double`.
    Float,
    /// An integer, signed or not, or a pointer.
    Integer,
    /// A struct, or anything in a cubin.
    Unknown,
}

impl Param {
    pub(crate) fn new(offset: usize, size: usize, kind: ParamKind, is_offset_exact: bool) -> Self {
        Self { offset, size, kind, is_offset_exact, is_offset_real: is_offset_exact }
    }

    /// Returns the parameter's offset in the kernel's parameter block, in bytes.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Returns whether [`offset`](Self::offset) holds on every GPU that the code is for. PTX alone can't
    /// settle the offset of a parameter that is aligned beyond 16 bytes, nor of those after one.
    pub fn is_offset_exact(&self) -> bool {
        self.is_offset_exact
    }

    /// Returns the parameter's size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns whether the parameter is a float or an integer, if that is known.
    #[inline]
    pub fn kind(&self) -> ParamKind {
        self.kind
    }

    /// Takes in the same parameter as another target has it.
    pub(crate) fn merge(&mut self, other: &Self) {
        self.is_offset_exact &= other.is_offset_exact && self.offset == other.offset;
        if other.is_offset_real && !self.is_offset_real {
            (self.offset, self.is_offset_real) = (other.offset, true);
        }
        self.learn_kind(other);
    }

    pub(crate) fn learn_kind(&mut self, other: &Self) {
        if self.kind == ParamKind::Unknown {
            self.kind = other.kind;
        }
    }
}

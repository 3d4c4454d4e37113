//! A kernel's parameters.

/// One parameter of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Param {
    offset: usize,
    size: usize,
    pub(crate) class: ValueClass,
}

/// As much of a parameter's or an argument's type as can be checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ValueClass {
    Float,
    /// PTX does not tell pointers from integers, nor `int` from `unsigned`.
    Integer,
    Opaque,
}

impl Param {
    pub(crate) fn new(offset: usize, size: usize, class: ValueClass) -> Self {
        Self { offset, size, class }
    }

    /// Where it starts in the kernel's parameter block, in bytes.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// `params` with the classes that only `other` knows, if both are lists of the same sizes.
    pub(crate) fn merge(mut params: Vec<Self>, other: &[Self]) -> Option<Vec<Self>> {
        if !params.iter().map(Self::size).eq(other.iter().map(Self::size)) {
            return None;
        }
        for (param, other) in params.iter_mut().zip(other) {
            match (param.class, other.class) {
                (ValueClass::Opaque, class) => param.class = class,
                (own, other) if other != ValueClass::Opaque && own != other => return None,
                _ => {}
            }
        }
        Some(params)
    }
}

//! Ranges of bytes, and how they are accessed.

/// The bytes from `start` up to `end`. Unlike `Range`, it is `Copy`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct ByteRange {
    pub start: usize,
    pub end: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum AccessKind {
    #[default]
    Read,
    /// The work may read the bytes too.
    Write,
}

impl ByteRange {
    #[inline]
    pub fn new(start: usize, len: usize) -> Self {
        Self { start, end: start + len }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.end - self.start
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.start.max(other.start) < self.end.min(other.end)
    }

    #[inline]
    pub fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    /// Whether the two together are one range.
    pub fn touches(self, other: Self) -> bool {
        self.start <= other.end && other.start <= self.end
    }

    /// The smallest range that contains both.
    pub fn hull(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }
}

impl AccessKind {
    /// The kinds that this one conflicts with.
    pub fn conflicting(self) -> &'static [Self] {
        match self {
            Self::Read => &[Self::Write],
            Self::Write => &[Self::Write, Self::Read],
        }
    }

    /// Whether two such accesses to one byte must run in order.
    pub fn conflicts_with(self, other: Self) -> bool {
        self == Self::Write || other == Self::Write
    }
}

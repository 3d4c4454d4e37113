//! The bytes that an operation touches.

/// Some bytes of an allocation, and whether they are written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Extent {
    pub start: usize,
    pub end: usize,
    pub writes: bool,
}

impl Extent {
    pub fn conflicts(self, other: Self) -> bool {
        (self.writes || other.writes) && self.start.max(other.start) < self.end.min(other.end)
    }

    pub fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    pub fn adjoins(self, other: Self) -> bool {
        self.start <= other.end && other.start <= self.end
    }

    pub fn hull(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end), ..self }
    }
}

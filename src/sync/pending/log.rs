//! The uses of a region that only one stream is using. Nobody may ever ask about them, so adding one is cheap.

use super::MOST_RANGES;
use crate::base::{AccessKind, ByteRange};
use crate::sync::Use;

/// This many entries need no heap. A new use is compared with as many of the latest.
const FEW: usize = 3;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Entry {
    pub kind: AccessKind,
    pub range: ByteRange,
    pub epoch: u64,
}

/// The entries may overlap, and their order means nothing.
#[derive(Default)]
pub(super) enum UseLog {
    #[default]
    Empty,
    Short([Entry; FEW], u8),
    Long(Vec<Entry>),
}

impl Entry {
    pub fn conflicts_with(&self, range: ByteRange, kind: AccessKind) -> bool {
        self.kind.conflicts_with(kind) && self.range.overlaps(range)
    }

    /// Grows to stand for `other` too, if that loses nothing. Tells whether it does stand for it.
    fn absorb(&mut self, other: &Self) -> bool {
        if (self.kind, self.epoch) == (other.kind, other.epoch) && self.range.touches(other.range) {
            self.range = self.range.hull(other.range);
        }
        self.range.contains(other.range) && self.kind >= other.kind && self.epoch >= other.epoch
    }
}

impl UseLog {
    pub fn is_short(&self) -> bool {
        self.iter().len() <= FEW
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Entry> {
        match self {
            Self::Empty => [].iter(),
            Self::Short(entries, len) => entries[..usize::from(*len)].iter(),
            Self::Long(entries) => entries.iter(),
        }
    }

    /// `finished` is the stream's newest epoch that is known to have finished.
    pub fn add(&mut self, one: Use<'_>, epoch: u64, finished: u64) {
        let mut new = Entry { kind: one.kind, range: one.range, epoch };
        let all = self.iter().as_slice();
        let older = all.len().saturating_sub(FEW);
        let (mut latest, mut len) = ([new; FEW + 1], 0);
        for entry in &all[older..] {
            if entry.epoch > finished && !new.absorb(entry) {
                latest[len] = *entry;
                len += 1;
            }
        }
        if !latest[..len].iter_mut().any(|entry| entry.absorb(&new)) {
            latest[len] = new;
            len += 1;
        }
        match self {
            Self::Long(entries) => {
                entries.truncate(older);
                if entries.capacity() - older < len {
                    compact(entries, finished);
                }
                entries.extend_from_slice(&latest[..len]);
            }
            _ if len > FEW => *self = Self::Long(latest.to_vec()),
            _ => *self = Self::Short(std::array::from_fn(|index| latest[index]), len as u8),
        }
    }
}

/// Makes room in a full list, and grows the list only if most of it is still needed.
#[cold]
fn compact(entries: &mut Vec<Entry>, finished: u64) {
    entries.retain(|entry| entry.epoch > finished);
    entries.sort_unstable();
    // The entries for one range are now oldest first.
    entries.dedup_by(|next, kept| {
        let replaces = next.absorb(kept);
        *kept = if replaces { *next } else { *kept };
        replaces || kept.absorb(next)
    });
    if entries.len() > MOST_RANGES {
        entries.dedup_by(|next, kept| {
            if next.kind == kept.kind {
                (kept.range, kept.epoch) =
                    (kept.range.hull(next.range), kept.epoch.max(next.epoch));
            }
            next.kind == kept.kind
        });
    }
    entries.reserve(entries.len() + FEW + 1);
}

//! What each operation did to a block of memory, and whether that conflicts with another's doing.

use std::ops::Range;
use std::sync::Arc;

use super::queue::{Label, Op};
use crate::ptx::Touch;

/// Offsets within a block. They are sorted and apart once tidied.
#[derive(Clone, Default)]
pub(crate) struct Ranges {
    all: Vec<Range<usize>>,
    tidied_len: usize,
}

impl Ranges {
    pub fn add(&mut self, range: Range<usize>) {
        match self.all.last_mut() {
            Some(last) if range.start <= last.end && last.start <= range.end => {
                *last = last.start.min(range.start)..last.end.max(range.end);
            }
            _ => self.all.push(range),
        }
        if self.all.len() > 2 * self.tidied_len + 64 {
            self.tidy();
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        self.all.iter().cloned()
    }

    fn tidy(&mut self) {
        self.all.sort_unstable_by_key(|range| range.start);
        self.all.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            kept.end = if touches { kept.end.max(next.end) } else { kept.end };
            touches
        });
        self.tidied_len = self.all.len();
    }

    /// The first of its ranges that ends after `offset`.
    fn from(&self, offset: usize) -> Option<&Range<usize>> {
        self.all.get(self.all.partition_point(|range| range.end <= offset))
    }

    fn overlap(&self, other: &Self) -> Option<Range<usize>> {
        self.all.iter().find_map(|own| {
            let found = other.from(own.start).filter(|found| found.start < own.end)?;
            Some(own.start.max(found.start)..own.end.min(found.end))
        })
    }

    fn covers(&self, other: &Self) -> bool {
        let covers = |inner: &Range<usize>| {
            self.from(inner.start).is_some_and(|r| r.start <= inner.start && inner.end <= r.end)
        };
        other.all.iter().all(covers)
    }
}

struct Access {
    by: Arc<Label>,
    touch: Touch,
    ranges: Ranges,
}

/// The accesses to one block that a later operation might yet race with.
#[derive(Default)]
pub(crate) struct History(Vec<Access>);

impl History {
    /// Adds an access by `op`, and describes a race with an earlier one, if there is any.
    ///
    /// No operation older than `oldest_serial` will ever come here.
    pub fn add(
        &mut self,
        op: &Op,
        touch: Touch,
        mut ranges: Ranges,
        oldest_serial: u64,
    ) -> Option<String> {
        ranges.tidy();
        let mut race = None;
        self.0.retain(|earlier| {
            if Arc::ptr_eq(&earlier.by, &op.label) {
                return true;
            }
            if op.follows(&earlier.by) {
                let is_replaced = (touch == Touch::Write || touch == earlier.touch)
                    && ranges.covers(&earlier.ranges);
                return !is_replaced && !earlier.by.is_known_by(oldest_serial);
            }
            if (touch != earlier.touch || touch == Touch::Write) && race.is_none() {
                race = ranges.overlap(&earlier.ranges).map(|bytes| {
                    let (first, second) = (verb(earlier.touch), verb(touch));
                    format!(
                        "nothing orders {}, which {first}, and {}, which {second}, bytes {bytes:?}",
                        earlier.by, op.label
                    )
                });
            }
            true
        });
        self.0.push(Access { by: op.label.clone(), touch, ranges });
        race
    }

    /// An access that the host has not waited for.
    pub fn unknown_to_host(&self, next_serial: u64) -> Option<&Label> {
        self.0.iter().map(|access| &*access.by).find(|label| !label.is_known_by(next_serial))
    }
}

fn verb(touch: Touch) -> &'static str {
    match touch {
        Touch::Read => "reads",
        Touch::Write => "writes",
        Touch::Atomic => "atomically accesses",
    }
}

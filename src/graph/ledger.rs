//! The accesses of a whole replay: one read and one write for each allocation at most.

use std::collections::HashMap;
use std::sync::Arc;

use crate::memory::Region;
use crate::order::{Access, Extent, Needs};

/// Counts its entries' users, so that updating one node takes constant time.
#[derive(Default)]
pub(super) struct Ledger {
    entries: Vec<Entry>,
    positions: HashMap<usize, usize>,
}

struct Entry {
    allocation: Arc<Region>,
    /// The span that is written and its users, then the same for reading. The write comes first
    /// since its stamp may cover the read.
    spans: [Option<(Extent, usize)>; 2],
}

impl Ledger {
    pub fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        self.entries.iter().flat_map(|Entry { allocation, spans }| {
            spans.iter().flatten().map(move |&(extent, _)| Access { allocation, extent })
        })
    }

    pub fn add(&mut self, needs: &Needs) {
        for access in needs.accesses() {
            let position = *self.positions.entry(access.key()).or_insert_with(|| {
                self.entries
                    .push(Entry { allocation: access.allocation.clone(), spans: [None; 2] });
                self.entries.len() - 1
            });
            let span = &mut self.entries[position].spans[usize::from(!access.extent.writes)];
            let (extent, users) = span.unwrap_or((access.extent, 0));
            *span = Some((extent.hull(access.extent), users + 1));
        }
    }

    /// Undoes an `add`. A span that still has users stays as wide as it was.
    pub fn remove(&mut self, needs: &Needs) {
        for access in needs.accesses() {
            let position = self.positions[&access.key()];
            let spans = &mut self.entries[position].spans;
            let span = &mut spans[usize::from(!access.extent.writes)];
            *span = span.filter(|&(_, users)| users > 1).map(|(extent, users)| (extent, users - 1));
            if *spans == [None; 2] {
                self.positions.remove(&access.key());
                self.entries.swap_remove(position);
                if let Some(moved) = self.entries.get(position) {
                    self.positions.insert(Arc::as_ptr(&moved.allocation).addr(), position);
                }
            }
        }
    }
}

//! Which earlier nodes an access must follow.

use std::collections::BTreeMap;

use super::plan::Plan;
use crate::order::Extent;

/// An access to more pieces than this gets them joined, or many such accesses to many pieces would
/// need an edge for each pair.
const MOST_PIECES: usize = 16;
/// Likewise for readers, before a piece is split and each half inherits them.
const MOST_READERS: usize = 16;

/// All memory in pieces, each from its address to the next one's.
#[derive(Default)]
pub(super) struct History(BTreeMap<usize, Piece>);

#[derive(Clone, Default)]
struct Piece {
    writer: Option<usize>,
    /// Since the write, and so after it.
    readers: Vec<usize>,
}

impl History {
    /// Adds what an access to `extent` must follow to `earlier`.
    pub fn conflicts(&mut self, extent: Extent, plan: &mut Plan, earlier: &mut Vec<usize>) {
        self.split_at(extent.start, plan);
        self.split_at(extent.end, plan);
        if !extent.writes && self.0.range(extent.start..extent.end).nth(MOST_PIECES).is_some() {
            let pieces = self.take(extent);
            let writers: Vec<usize> = pieces.iter().filter_map(|piece| piece.writer).collect();
            let writer = (!writers.is_empty()).then(|| plan.join(writers));
            // These readers need not follow the join, but the one that comes now does.
            let readers = pieces.into_iter().flat_map(|piece| piece.readers).collect();
            self.0.insert(extent.start, Piece { writer, readers: super::plan::distinct(readers) });
        }
        for (_, piece) in self.0.range(extent.start..extent.end) {
            match extent.writes && !piece.readers.is_empty() {
                true => earlier.extend(&piece.readers),
                false => earlier.extend(piece.writer),
            }
        }
    }

    /// Notes an access whose conflicts have been asked for.
    pub fn add(&mut self, extent: Extent, node: usize) {
        // Another access of the same node may have merged the pieces at these offsets.
        for offset in [extent.start, extent.end] {
            if !self.0.contains_key(&offset) {
                let half = self.piece_at(offset).clone();
                self.0.insert(offset, half);
            }
        }
        if extent.writes {
            self.take(extent);
            self.0.insert(extent.start, Piece { writer: Some(node), readers: Vec::new() });
        } else {
            self.0
                .range_mut(extent.start..extent.end)
                .for_each(|(_, piece)| piece.readers.push(node));
        }
    }

    fn piece_at(&mut self, offset: usize) -> &mut Piece {
        self.0.entry(0).or_default();
        self.0.range_mut(..=offset).next_back().expect("a piece starts at zero").1
    }

    fn split_at(&mut self, offset: usize, plan: &mut Plan) {
        if !self.0.contains_key(&offset) {
            let piece = self.piece_at(offset);
            if piece.readers.len() > MOST_READERS {
                piece.readers = vec![plan.join(std::mem::take(&mut piece.readers))];
            }
            let half = piece.clone();
            self.0.insert(offset, half);
        }
    }

    fn take(&mut self, extent: Extent) -> Vec<Piece> {
        let offsets: Vec<usize> =
            self.0.range(extent.start..extent.end).map(|(&offset, _)| offset).collect();
        offsets.iter().filter_map(|offset| self.0.remove(offset)).collect()
    }
}

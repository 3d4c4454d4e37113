//! Which earlier nodes an access must follow.

use super::plan::{Plan, distinct};
use crate::base::{AccessKind, ByteRange, RangeMap};

/// A read of more pieces than this merges them behind one join. Otherwise many reads of many pieces
/// would need an edge for each pair.
const MOST_PIECES: usize = 16;
/// A piece with more readers than this has them joined before it is split, since each half inherits
/// them.
const MOST_READERS: usize = 16;

/// The last nodes to touch each piece of memory.
#[derive(Default)]
pub(super) struct History(RangeMap<Piece>);

#[derive(Clone, Default, PartialEq)]
struct Piece {
    writer: Option<usize>,
    /// The nodes that have read the piece since `writer`, and so follow `writer`.
    readers: Vec<usize>,
}

impl Piece {
    fn join_readers(&mut self, plan: &mut Plan) {
        self.readers = vec![plan.join(std::mem::take(&mut self.readers))];
    }
}

impl History {
    /// Appends to `earlier` the nodes that an access to `range` must follow.
    pub fn conflicts(
        &mut self,
        range: ByteRange,
        kind: AccessKind,
        plan: &mut Plan,
        earlier: &mut Vec<usize>,
    ) {
        let splits_many = |(at, piece): &(ByteRange, &Piece)| {
            !range.contains(*at) && piece.readers.len() > MOST_READERS
        };
        for at in Vec::from_iter(self.0.overlapping(range).filter(splits_many).map(|(at, _)| at)) {
            self.0.update(at, &mut |piece| {
                piece.iter_mut().for_each(|piece| piece.join_readers(plan))
            });
        }
        let pieces = || self.0.overlapping(range).map(|(_, piece)| piece);
        if kind == AccessKind::Read && pieces().nth(MOST_PIECES).is_some() {
            let writers = Vec::from_iter(pieces().filter_map(|piece| piece.writer));
            let writer = (!writers.is_empty()).then(|| plan.join(writers));
            // These readers need not follow the join, but the one that comes now does.
            let readers = distinct(pieces().flat_map(|piece| &piece.readers).copied().collect());
            self.0.set(range, None);
            self.0.set(range, Some(Piece { writer, readers }));
        }
        for (_, piece) in self.0.overlapping(range) {
            match kind == AccessKind::Write && !piece.readers.is_empty() {
                true => earlier.extend(&piece.readers),
                false => earlier.extend(piece.writer),
            }
        }
    }

    /// Records an access. Call `conflicts` for it first.
    pub fn add(&mut self, range: ByteRange, kind: AccessKind, node: usize) {
        if kind == AccessKind::Write {
            self.0.set(range, Some(Piece { writer: Some(node), readers: Vec::new() }));
        } else {
            self.0.update(range, &mut |piece| piece.get_or_insert_default().readers.push(node));
        }
    }
}

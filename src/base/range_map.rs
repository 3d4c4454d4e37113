//! A map from ranges of bytes to values.

use super::ByteRange;

/// A block that grows to twice this many pieces is split.
const BLOCK_PIECES: usize = if cfg!(test) { 2 } else { 32 };

type Piece<V> = (ByteRange, V);

/// Gives some bytes a value each. Neighbouring bytes with equal values form one *piece*.
///
/// One piece needs no heap. An operation takes a binary search, and constant time for each piece that it touches.
#[derive(Debug)]
pub(crate) enum RangeMap<V> {
    Inline(Option<Piece<V>>),
    /// The pieces in order, in blocks so that an insertion moves only a few. No block is empty.
    Blocks(Vec<Vec<Piece<V>>>),
}

impl<V> Default for RangeMap<V> {
    fn default() -> Self {
        Self::Inline(None)
    }
}

impl<V: Clone + PartialEq> RangeMap<V> {
    /// From the first byte that has a value to the last.
    pub fn hull(&self) -> Option<ByteRange> {
        match self {
            Self::Inline(only) => only.as_ref().map(|only| only.0),
            Self::Blocks(blocks) => Some(blocks[0][0].0.hull(blocks.last()?.last()?.0)),
        }
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.overlapping(ByteRange::new(0, usize::MAX)).map(|(_, value)| value)
    }

    /// The whole pieces that have a byte of `range`, in order.
    pub fn overlapping(&self, range: ByteRange) -> impl Iterator<Item = (ByteRange, &V)> {
        let is_before = move |piece: &Piece<V>| piece.0.end <= range.start;
        let (first, mut blocks) = match self {
            Self::Inline(only) => (only.as_slice(), [].iter()),
            Self::Blocks(blocks) => {
                let skipped = blocks.partition_point(|block| block.last().is_some_and(is_before));
                let mut blocks = blocks[skipped..].iter();
                (blocks.next().map_or(&[][..], Vec::as_slice), blocks)
            }
        };
        let mut pieces = first[first.partition_point(is_before)..].iter();
        std::iter::from_fn(move || {
            if pieces.len() == 0 {
                pieces = blocks.next()?.iter();
            }
            pieces.next().filter(|piece| piece.0.overlaps(range)).map(|piece| (piece.0, &piece.1))
        })
    }

    /// The value of the piece that is exactly `range`. A change to it merges no pieces.
    pub fn piece_mut(&mut self, range: ByteRange) -> Option<&mut V> {
        let pieces = match self {
            Self::Inline(only) => only.as_mut_slice(),
            Self::Blocks(blocks) => {
                let index = blocks.partition_point(|block| block[0].0.start <= range.start);
                &mut blocks[index.checked_sub(1)?]
            }
        };
        let index = pieces.partition_point(|piece| piece.0.start < range.start);
        pieces.get_mut(index).filter(|piece| piece.0 == range).map(|piece| &mut piece.1)
    }

    /// Gives all of `range` one value, or none.
    pub fn set(&mut self, range: ByteRange, value: Option<V>) {
        if range.len() > 0 && self.hull().is_none_or(|hull| range.contains(hull)) {
            *self = Self::Inline(value.map(|value| (range, value)));
        } else {
            self.update(range, &mut |old| old.clone_from(&value));
        }
    }

    /// Calls `change` for each piece and each gap within `range`.
    pub fn update(&mut self, range: ByteRange, change: &mut dyn FnMut(&mut Option<V>)) {
        let mut blocks = match std::mem::take(self) {
            unchanged if range.len() == 0 => return *self = unchanged,
            Self::Inline(only) if only.as_ref().is_none_or(|only| only.0 == range) => {
                let mut value = only.map(|only| only.1);
                change(&mut value);
                return *self = Self::Inline(value.map(|value| (range, value)));
            }
            Self::Inline(only) => vec![Vec::from_iter(only)],
            Self::Blocks(blocks) => blocks,
        };
        // The pieces that only touch the range are rewritten too, since they may merge with it.
        let last = blocks.partition_point(|block| block[0].0.start <= range.end).saturating_sub(1);
        let first =
            blocks[..last].partition_point(|block| block[block.len() - 1].0.end < range.start);
        let mut block = std::mem::take(&mut blocks[first]);
        if first < last {
            blocks.drain(first + 1..=last).for_each(|mut next| block.append(&mut next));
        }
        rewrite(&mut block, range, change);
        match block.len() {
            0 => _ = blocks.remove(first),
            len if len < 2 * BLOCK_PIECES => blocks[first] = block,
            _ => _ = blocks.splice(first..=first, block.chunks(BLOCK_PIECES).map(<[_]>::to_vec)),
        }
        *self = match &mut blocks[..] {
            [] => Self::Inline(None),
            [only] if only.len() == 1 => Self::Inline(only.pop()),
            _ => Self::Blocks(blocks),
        };
    }

    /// As [`update`](Self::update), for the whole map.
    pub fn update_all(&mut self, change: &mut dyn FnMut(&mut Option<V>)) {
        if let Some(hull) = self.hull() {
            self.update(hull, change);
        }
    }
}

/// Updates `range` in a block that has every piece which overlaps or touches it.
fn rewrite<V: Clone + PartialEq>(
    block: &mut Vec<Piece<V>>,
    range: ByteRange,
    change: &mut dyn FnMut(&mut Option<V>),
) {
    let first = block.partition_point(|piece| piece.0.end < range.start);
    let end = block.partition_point(|piece| piece.0.start <= range.end);
    let mut new: Vec<Piece<V>> = Vec::with_capacity(end - first + 2);
    let mut add = |start, end, mut value: Option<V>| {
        let part = ByteRange { start, end };
        if range.overlaps(part) {
            change(&mut value);
        }
        match (new.last_mut(), value.filter(|_| start < end)) {
            (Some(last), Some(value)) if last.0.end == start && last.1 == value => last.0.end = end,
            (_, value) => new.extend(value.map(|value| (part, value))),
        }
    };
    let mut at = range.start;
    for (ByteRange { mut start, end }, value) in block.drain(first..end) {
        add(at, start.max(at), None);
        for cut in [range.start, range.end] {
            if start < cut && cut < end {
                add(std::mem::replace(&mut start, cut), cut, Some(value.clone()));
            }
        }
        add(start, end, Some(value));
        at = end;
    }
    add(at, range.end.max(at), None);
    block.splice(first..first, new);
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 24;

    /// The longest runs of equal values.
    fn pieces(bytes: &[Option<u8>]) -> Vec<(ByteRange, u8)> {
        let mut start = 0;
        let piece = |run: &[Option<u8>]| {
            start += run.len();
            Some((ByteRange::new(start - run.len(), run.len()), run[0]?))
        };
        bytes.chunk_by(PartialEq::eq).filter_map(piece).collect()
    }

    #[test]
    fn it_agrees_with_an_array_of_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2_000 {
            let (mut map, mut bytes) = (RangeMap::default(), [None; LEN]);
            for _ in 0..20 {
                let [changed, asked] = [(); 2].map(|()| {
                    let (start, step) = (random.usize(..=LEN), [1, 8][random.usize(..2)]);
                    ByteRange {
                        start: start / step * step,
                        end: random.usize(start..=LEN).next_multiple_of(step),
                    }
                });
                let (value, choice) = (random.bool().then(|| random.u8(..3)), random.u8(..3));
                let change = |old: &mut Option<u8>| match choice {
                    0 => *old = value,
                    1 => *old = Some((old.unwrap_or(1) + 1) % 3),
                    _ => *old = old.filter(|&old| Some(old) != value).map(|old| old / 2),
                };
                match choice {
                    0 => map.set(changed, value),
                    1 => map.update(changed, &mut { change }),
                    _ => map.update_all(&mut { change }),
                }
                let changed = if choice == 2 { 0..LEN } else { changed.start..changed.end };
                bytes[changed].iter_mut().for_each(change);

                let mut expected = pieces(&bytes);

                assert_eq!(
                    map.hull(),
                    expected.iter().map(|piece| piece.0).reduce(ByteRange::hull)
                );
                assert!(map.values().eq(expected.iter().map(|piece| &piece.1)));
                assert_eq!(matches!(map, RangeMap::Inline(_)), expected.len() < 2);
                let exact = expected.iter().find(|piece| piece.0 == asked).map(|piece| piece.1);
                assert_eq!(map.piece_mut(asked).copied(), exact);
                expected.retain(|piece| piece.0.overlaps(asked));
                assert!(map.overlapping(asked).map(|(piece, &value)| (piece, value)).eq(expected));
            }
        }
    }
}

//! A map from ranges of bytes to values.

use std::collections::BTreeMap;

use super::ByteRange;

/// Gives some bytes a value each. Neighbouring bytes with equal values form one *piece*.
///
/// One piece needs no heap. An operation takes logarithmic time for each piece that it touches.
#[derive(Debug)]
pub(crate) enum RangeMap<V> {
    Inline(Option<(ByteRange, V)>),
    /// Each piece's end and value, by its start.
    Tree(Tree<V>),
}

/// The end and the value of each piece, by its start.
type Tree<V> = BTreeMap<usize, (usize, V)>;

impl<V> Default for RangeMap<V> {
    fn default() -> Self {
        Self::Inline(None)
    }
}

impl<V: Clone + PartialEq> RangeMap<V> {
    #[inline]
    pub fn single(range: ByteRange, value: V) -> Self {
        Self::Inline(Some((range, value)))
    }

    /// The number of pieces.
    pub fn len(&self) -> usize {
        match self {
            Self::Inline(only) => usize::from(only.is_some()),
            Self::Tree(tree) => tree.len(),
        }
    }

    /// From the first byte that has a value to the last.
    pub fn hull(&self) -> Option<ByteRange> {
        match self {
            Self::Inline(only) => only.as_ref().map(|only| only.0),
            Self::Tree(tree) => Some(ByteRange {
                start: *tree.first_key_value()?.0,
                end: tree.last_key_value()?.1.0,
            }),
        }
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.overlapping(ByteRange::new(0, usize::MAX)).map(|(_, value)| value)
    }

    /// The whole pieces that have a byte of `range`, in order.
    pub fn overlapping(&self, range: ByteRange) -> impl Iterator<Item = (ByteRange, &V)> {
        let (only, many) = match self {
            Self::Inline(only) => (only.as_ref().map(|(piece, value)| (*piece, value)), None),
            Self::Tree(tree) => {
                let first = tree.range(..=range.start).next_back().map_or(0, |(&start, _)| start);
                (None, Some(tree.range(first..range.end)))
            }
        };
        let many = many.into_iter().flatten();
        let many = many.map(|(&start, (end, value))| (ByteRange { start, end: *end }, value));
        only.into_iter().chain(many).filter(move |(piece, _)| piece.overlaps(range))
    }

    /// Empties a map of at most one piece, and gives that piece.
    pub fn take_only(&mut self) -> Option<(ByteRange, V)> {
        match self {
            Self::Inline(only) => only.take(),
            Self::Tree(_) => None,
        }
    }

    /// Gives all of `range` one value, or none.
    pub fn set(&mut self, range: ByteRange, value: Option<V>) {
        if range.len() > 0 && self.hull().is_none_or(|hull| range.contains(hull)) {
            *self = Self::Inline(value.map(|value| (range, value)));
        } else {
            self.update(range, |old| old.clone_from(&value));
        }
    }

    /// Calls `change` for each piece and each gap within `range`.
    pub fn update(&mut self, range: ByteRange, mut change: impl FnMut(&mut Option<V>)) {
        let mut tree = match std::mem::take(self) {
            unchanged if range.len() == 0 => return *self = unchanged,
            Self::Inline(only) if only.as_ref().is_none_or(|only| only.0 == range) => {
                let mut value = only.map(|only| only.1);
                change(&mut value);
                return *self = Self::Inline(value.map(|value| (range, value)));
            }
            Self::Inline(only) => {
                only.into_iter().map(|(piece, value)| (piece.start, (piece.end, value))).collect()
            }
            Self::Tree(tree) => tree,
        };
        split(&mut tree, range.start);
        split(&mut tree, range.end);
        let mut at = range.start;
        while at < range.end {
            let (end, mut value) = match tree.remove(&at) {
                Some((end, value)) => (end, Some(value)),
                None => {
                    (tree.range(at..range.end).next().map_or(range.end, |(&next, _)| next), None)
                }
            };
            change(&mut value);
            if let Some(value) = value {
                append(&mut tree, at, end, value);
            }
            at = end;
        }
        if let Some((end, value)) = tree.remove(&range.end) {
            append(&mut tree, range.end, end, value);
        }
        *self = match tree.len() {
            0 | 1 => Self::Inline(
                tree.pop_first().map(|(start, (end, value))| (ByteRange { start, end }, value)),
            ),
            _ => Self::Tree(tree),
        };
    }

    /// As [`update`](Self::update), for the whole map.
    pub fn update_all(&mut self, change: impl FnMut(&mut Option<V>)) {
        if let Some(hull) = self.hull() {
            self.update(hull, change);
        }
    }
}

/// Makes a piece that goes across `at` into two.
fn split<V: Clone>(tree: &mut Tree<V>, at: usize) {
    if let Some((_, (end, value))) = tree.range_mut(..at).next_back()
        && *end > at
    {
        let tail = (std::mem::replace(end, at), value.clone());
        tree.insert(at, tail);
    }
}

/// Fills a gap, and joins it to an equal piece that ends where it starts.
fn append<V: PartialEq>(tree: &mut Tree<V>, start: usize, end: usize, value: V) {
    match tree.range_mut(..start).next_back() {
        Some((_, before)) if before.0 == start && before.1 == value => before.0 = end,
        _ => _ = tree.insert(start, (end, value)),
    }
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
                    1 => map.update(changed, change),
                    _ => map.update_all(change),
                }
                let changed = if choice == 2 { 0..LEN } else { changed.start..changed.end };
                bytes[changed].iter_mut().for_each(change);

                let mut expected = pieces(&bytes);
                assert_eq!(map.len(), expected.len());
                assert_eq!(
                    map.hull(),
                    expected.iter().map(|piece| piece.0).reduce(ByteRange::hull)
                );
                assert!(map.values().eq(expected.iter().map(|piece| &piece.1)));
                assert_eq!(matches!(map, RangeMap::Inline(_)), expected.len() < 2);
                expected.retain(|piece| piece.0.overlaps(asked));
                assert!(map.overlapping(asked).map(|(piece, &value)| (piece, value)).eq(expected));
            }
        }
    }
}

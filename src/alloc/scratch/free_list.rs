//! Which bytes of an arena are free.

use std::collections::BTreeSet;

use crate::base::{ByteRange, RangeMap};

/// Everything from `top` on is free, and so are some holes below it.
#[derive(Default)]
pub(super) struct FreeList {
    top: usize,
    holes: RangeMap<()>,
    /// Each hole's length and start.
    by_size: BTreeSet<(usize, usize)>,
}

impl FreeList {
    /// Where `bytes` would go: in the smallest hole that has room, or else at the top.
    pub fn find(&self, bytes: usize) -> ByteRange {
        ByteRange::new(
            self.by_size.range((bytes, 0)..).next().map_or(self.top, |hole| hole.1),
            bytes,
        )
    }

    /// `range` is what [`find`](Self::find) has just given.
    pub fn take(&mut self, range: ByteRange) {
        self.top = self.top.max(range.end);
        self.change(range, None);
    }

    pub fn give_back(&mut self, range: ByteRange) {
        self.change(range, Some(()));
        let (hole, ()) = self.holes.overlapping(range).next().expect("it was just added");
        if hole.end == self.top {
            self.top = hole.start;
            self.change(hole, None);
        }
    }

    pub fn is_free(&self, range: ByteRange) -> bool {
        range.start >= self.top
            || self.holes.overlapping(range).any(|(hole, ())| hole.contains(range))
    }

    fn change(&mut self, range: ByteRange, hole: Option<()>) {
        let around = ByteRange { start: range.start.saturating_sub(1), end: range.end + 1 };
        self.holes
            .overlapping(around)
            .for_each(|(old, ())| _ = self.by_size.remove(&(old.len(), old.start)));
        self.holes.set(range, hole);
        self.holes
            .overlapping(around)
            .for_each(|(new, ())| _ = self.by_size.insert((new.len(), new.start)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_never_gives_out_a_byte_twice_and_merges_all_that_comes_back() {
        let (mut random, mut list, mut held) =
            (fastrand::Rng::with_seed(1), FreeList::default(), Vec::<ByteRange>::new());
        for _ in 0..20_000 {
            if held.len() > random.usize(..40) {
                let range = held.swap_remove(random.usize(..held.len()));
                assert!(!list.is_free(range));
                list.give_back(range);
                assert!(list.is_free(range));
            } else {
                let range = list.find(random.usize(1..100));
                assert!(list.is_free(range) && held.iter().all(|other| !other.overlaps(range)));
                list.take(range);
                held.push(range);
            }
        }
        held.into_iter().for_each(|range| list.give_back(range));
        assert!(list.top == 0 && list.by_size.is_empty() && list.holes.hull().is_none());
    }
}

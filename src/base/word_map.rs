//! A hash map for keys that are addresses or counters, which no user chooses.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

/// The standard hasher would cost more than the rest of a lookup, on paths that every wait takes.
pub(crate) type WordMap<V> = HashMap<usize, V, BuildHasherDefault<WordHasher>>;

#[derive(Default)]
pub(crate) struct WordHasher(u64);

impl Hasher for WordHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("the keys are words");
    }

    #[inline]
    fn write_usize(&mut self, word: usize) {
        self.0 = (word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(26);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

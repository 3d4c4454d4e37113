//! The accesses to each word that a later one could still race with.
//!
//! Of many unordered accesses of one kind, a word keeps those of the lowest and the highest thread. No others are
//! further apart, so a barrier or `__syncwarp` that orders both orders all. Memory thus grows with the data alone.

use std::collections::HashMap;

use super::order::{Signal, ThreadId};
use crate::ptx::run::memory::{Manner, Scope};
use crate::ptx::run::thread::Site;

const WORD_BYTES: u64 = 4;
const PAGE_WORDS: u64 = 64;

#[derive(Clone, Copy)]
pub struct Access {
    pub thread: ThreadId,
    pub time: u32,
    pub site: Site,
    pub manner: Manner,
    pub is_write: bool,
    /// It stores what was there already. Once it is listed, this means that an unordered store had put that there.
    pub is_repeat: bool,
    /// A bit for each byte of the word.
    pub bytes: u8,
}

/// Global memory, or the shared memory of the blocks that run together.
#[derive(Default)]
pub struct Words {
    pages: Vec<Box<[Vec<Access>]>>,
    page_numbers: HashMap<u64, usize>,
    /// The page that was used last, and its place.
    recent: Option<(u64, usize)>,
    pub signals: HashMap<u64, Signal>,
}

impl Access {
    fn is_store(&self) -> bool {
        self.is_write && !self.manner.is_update()
    }

    fn is_like(&self, other: &Self) -> bool {
        (self.is_write, self.manner) == (other.is_write, other.manner)
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        // A loop around `atomicCAS` starts from a plain read, and then checks what it has read.
        let is_guess =
            |read: &Self, swap: &Self| !read.is_write && matches!(swap.manner, Manner::Swap(_));
        let are_compatible = match (self.manner.scope(), other.manner.scope()) {
            (Some(Scope::Device), Some(Scope::Device)) => true,
            (Some(_), Some(_)) => self.thread.block() == other.thread.block(),
            _ => is_guess(self, other) || is_guess(other, self),
        };
        self.bytes & other.bytes != 0 && (self.is_write || other.is_write) && !are_compatible
    }

    /// Whether whatever would race with `earlier` races with this too.
    fn supersedes(&self, earlier: &Self, follows: impl FnOnce() -> bool) -> bool {
        // Reading a flag orders the thread after the writes to the flag itself, with no fence.
        let has_seen_it = !self.is_write
            && self.manner.observes()
            && earlier.is_write
            && earlier.manner != Manner::Plain;
        let is_stronger =
            self.is_write && (self.manner == Manner::Plain || self.manner == earlier.manner);
        has_seen_it || ((is_stronger || self.is_like(earlier)) && follows())
    }
}

impl Words {
    /// Lists an access of `size` aligned bytes, and gives an earlier one that it races with.
    pub fn add(
        &mut self,
        address: u64,
        size: usize,
        access: Access,
        follows: impl Fn(&Access) -> bool,
    ) -> Option<Access> {
        let bytes = ((1 << size.min(WORD_BYTES as usize)) - 1) << (address % WORD_BYTES);
        let words = address / WORD_BYTES..(address + size as u64).div_ceil(WORD_BYTES);
        words.fold(None, |race, word| {
            race.or(add_to_word(self.word(word), Access { bytes, ..access }, &follows))
        })
    }

    fn word(&mut self, word: u64) -> &mut Vec<Access> {
        let number = word / PAGE_WORDS;
        let place = match self.recent {
            Some((recent, place)) if recent == number => place,
            _ => *self.page_numbers.entry(number).or_insert_with(|| {
                self.pages.push(vec![Vec::new(); PAGE_WORDS as usize].into());
                self.pages.len() - 1
            }),
        };
        self.recent = Some((number, place));
        &mut self.pages[place][(word % PAGE_WORDS) as usize]
    }
}

fn add_to_word(
    earlier: &mut Vec<Access>,
    mut new: Access,
    follows: &impl Fn(&Access) -> bool,
) -> Option<Access> {
    let has_stored_it = |other: &Access| {
        other.is_store() && other.bytes & new.bytes == new.bytes && !follows(other)
    };
    new.is_repeat = new.is_repeat && new.is_store() && earlier.iter().any(has_stored_it);
    let races = |other: &&Access| {
        new.conflicts_with(other) && !follows(other) && !has_twin(earlier, other, &new, follows)
    };
    let race = earlier.iter().filter(|_| !new.is_repeat).find(races).copied();

    earlier.retain_mut(|other| {
        if other.bytes & new.bytes != 0 && new.supersedes(other, || follows(other)) {
            other.bytes &= !new.bytes;
        }
        other.bytes != 0
    });
    let mut peers = (0..earlier.len())
        .filter(|&index| earlier[index].is_like(&new) && earlier[index].bytes == new.bytes);
    match (peers.next(), peers.next()) {
        (Some(first), Some(second)) => {
            let mut three = [earlier[first], earlier[second], new];
            three.sort_by_key(|access| access.thread);
            (earlier[first], earlier[second]) = (three[0], three[2]);
        }
        _ => {
            earlier.reserve_exact(1);
            earlier.push(new);
        }
    }
    race
}

/// Whether `read` gets the value of `store` in any schedule, since another thread that it follows has stored the same.
/// A thread between the two that are listed is taken to have stored it too.
fn has_twin(
    all: &[Access],
    store: &Access,
    read: &Access,
    follows: &impl Fn(&Access) -> bool,
) -> bool {
    let bytes = store.bytes & read.bytes;
    let is_twin = |other: &&Access| {
        other.is_store() && other.bytes & bytes == bytes && (other.is_repeat || store.is_repeat)
    };
    let serves = |twin: &Access| {
        follows(twin) || (twin.thread < read.thread) != (store.thread < read.thread)
    };
    !read.is_write && store.is_store() && all.iter().filter(is_twin).any(serves)
}

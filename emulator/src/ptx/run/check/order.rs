//! Which accesses of other threads a thread is ordered after.
//!
//! A launch has one clock, which ticks whenever a thread makes its accesses known. *Knowledge* gives each thread a time,
//! before which that thread's accesses are ordered. It is a tree whose parts are shared, so that a join costs time
//! only where the two sides differ.

use std::rc::Rc;

const DIGIT_BITS: u32 = 5;
/// A block has at most this many bits' worth of threads.
const RANK_BITS: u32 = 10;

/// A thread's block and rank. Blocks that are four million apart share their numbers, which can only hide a race.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ThreadId(u32);

impl ThreadId {
    pub fn new(block: u64, rank: u32) -> Self {
        Self((block as u32) << RANK_BITS | rank)
    }

    pub fn block(self) -> u32 {
        self.0 >> RANK_BITS
    }

    pub fn rank(self) -> u32 {
        self.0 % (1 << RANK_BITS)
    }

    fn digit(self, shift: u32) -> usize {
        (self.0 >> shift) as usize % (1 << DIGIT_BITS)
    }
}

#[derive(Clone)]
pub enum Knowledge {
    Same(u32),
    /// By the next digit of the thread's id.
    Split(Rc<[Knowledge; 1 << DIGIT_BITS]>),
}

impl Default for Knowledge {
    fn default() -> Self {
        Self::Same(0)
    }
}

impl Knowledge {
    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Same(0))
    }

    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Same(own), Self::Same(other)) => own == other,
            (Self::Split(own), Self::Split(other)) => Rc::ptr_eq(own, other),
            _ => false,
        }
    }

    fn part(&self, digit: usize) -> &Self {
        if let Self::Split(parts) = self { &parts[digit] } else { self }
    }

    pub fn learn(&mut self, other: &Self) {
        if !self.is(other) && !other.is_empty() {
            *self = self.joined(other);
        }
    }

    fn joined(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Same(own), Self::Same(other)) => Self::Same(*own.max(other)),
            _ if self.is_empty() => other.clone(),
            _ if other.is_empty() || self.is(other) => self.clone(),
            _ => {
                let parts = std::array::from_fn(|digit| self.part(digit).joined(other.part(digit)));
                let is_all_of = |side: &&Self| {
                    parts.iter().enumerate().all(|(digit, part)| part.is(side.part(digit)))
                };
                // A time that covers a whole subtree replaces it, which keeps the trees small.
                let whole = [&parts[0]].into_iter().filter(|first| matches!(first, Self::Same(_)));
                let known = whole.chain([self, other]).find(is_all_of).cloned();
                known.unwrap_or_else(|| Self::Split(Rc::new(parts)))
            }
        }
    }
}

/// What a thread is ordered after, and the parts of that which its flags pass on, since a fence has come between.
#[derive(Clone, Default)]
pub struct Order {
    pub known: Knowledge,
    pub for_block: Knowledge,
    pub for_device: Knowledge,
}

impl Order {
    pub fn learn(&mut self, other: &Self) {
        self.known.learn(&other.known);
        self.for_block.learn(&other.for_block);
        self.for_device.learn(&other.for_device);
    }
}

/// What the threads that have written one flag or counter pass on to those that read it.
#[derive(Default)]
pub struct Signal {
    to_anyone: Knowledge,
    /// The block of the last writer, and what only that block gets.
    block: u32,
    to_block: Knowledge,
}

impl Signal {
    pub fn send(&mut self, from: ThreadId, order: &Order) {
        if std::mem::replace(&mut self.block, from.block()) != from.block() {
            self.to_block = Knowledge::default();
        }
        self.to_anyone.learn(&order.for_device);
        self.to_block.learn(&order.for_block);
    }

    pub fn receive(&self, by: ThreadId, order: &mut Order) {
        let own_block = (self.block == by.block()).then_some(&self.to_block);
        for knowledge in own_block.into_iter().chain([&self.to_anyone]) {
            order.known.learn(knowledge);
            order.for_block.learn(knowledge);
        }
        order.for_device.learn(&self.to_anyone);
    }
}

pub struct Clock {
    pub now: u32,
    /// Of the first digit of a thread's id.
    top_shift: u32,
}

impl Clock {
    pub fn new(blocks: u64) -> Self {
        let bits = (RANK_BITS + blocks.saturating_sub(1).checked_ilog2().map_or(0, |top| top + 1))
            .min(u32::BITS);
        Self { now: 0, top_shift: bits.next_multiple_of(DIGIT_BITS) - DIGIT_BITS }
    }

    /// Whether `knowledge` has what `thread` did at `time`.
    pub fn covers(&self, mut knowledge: &Knowledge, thread: ThreadId, time: u32) -> bool {
        let mut shift = self.top_shift;
        loop {
            match knowledge {
                Knowledge::Same(until) => return time < *until,
                Knowledge::Split(parts) => knowledge = &parts[thread.digit(shift)],
            }
            shift = shift.saturating_sub(DIGIT_BITS);
        }
    }

    /// All that the threads of `member`'s block have done so far.
    pub fn past_of_block(&mut self, member: ThreadId) -> Knowledge {
        let now = self.tick();
        self.place(now, member, RANK_BITS)
    }

    /// All that these lanes of `member`'s warp have done so far.
    pub fn past_of_lanes(&mut self, member: ThreadId, lanes: u32) -> Knowledge {
        let now = self.tick();
        let of_lane =
            |lane: usize| if lanes >> lane & 1 == 1 { now.clone() } else { Knowledge::default() };
        let warp = if lanes == u32::MAX {
            now.clone()
        } else {
            Knowledge::Split(Rc::new(std::array::from_fn(of_lane)))
        };
        self.place(warp, member, DIGIT_BITS)
    }

    fn tick(&mut self) -> Knowledge {
        self.now = self.now.saturating_add(1);
        Knowledge::Same(self.now)
    }

    /// A tree with nothing but `part`, which is for the threads whose ids differ from `member`'s in the low `bits`.
    fn place(&self, part: Knowledge, member: ThreadId, bits: u32) -> Knowledge {
        (bits..=self.top_shift).step_by(DIGIT_BITS as usize).fold(part, |part, shift| {
            let mut parts: [Knowledge; 1 << DIGIT_BITS] = Default::default();
            parts[member.digit(shift)] = part;
            Knowledge::Split(Rc::new(parts))
        })
    }
}

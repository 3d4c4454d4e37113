//! The sequential model: memory as vectors, and steps that apply at once.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering};

/// A buffer's contents. A graph's steps keep them, as the graph keeps the buffer.
pub type Words = Rc<RefCell<Vec<u32>>>;

#[derive(Clone)]
pub struct Part(pub Words, pub Range<usize>);

pub enum Step {
    Write(Part, Vec<u32>),
    Copy { to: Part, from: Part },
    Mix { out: Part, input: Part, k: u32 },
    Count(Range<usize>, u32),
}

impl Part {
    pub fn read(&self) -> Vec<u32> {
        self.0.borrow()[self.1.clone()].to_vec()
    }

    fn write(&self, words: &[u32]) {
        self.0.borrow_mut()[self.1.clone()].copy_from_slice(words);
    }
}

impl Step {
    pub fn apply(&self, sums: &[AtomicU32]) {
        match self {
            Self::Write(part, words) => part.write(words),
            Self::Copy { to, from } => to.write(&from.read()),
            Self::Mix { out, input, k } => {
                let mix = |(old, input): (u32, u32)| {
                    old.wrapping_mul(3).wrapping_add(input).wrapping_add(*k)
                };
                out.write(&out.read().into_iter().zip(input.read()).map(mix).collect::<Vec<_>>());
            }
            Self::Count(range, k) => {
                sums[range.clone()].iter().for_each(|sum| _ = sum.fetch_add(*k, Ordering::Relaxed))
            }
        }
    }
}

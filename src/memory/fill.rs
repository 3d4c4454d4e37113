//! Setting every element of a buffer.

use bytemuck::Pod;

use super::AsViewMut;
use crate::driver::call;
use crate::order::{Access, Capturable, Turn, Work};
use crate::{Result, Stream};

impl Stream {
    /// Sets every byte of `destination` to zero.
    #[doc(alias = "memset_zeros")]
    pub fn zero<T: Pod>(&self, destination: &mut impl AsViewMut<T>) -> Result<()> {
        self.fill_bytes(destination.as_view().access(true), &[0])
    }

    /// Sets every element of `destination` to `value`.
    ///
    /// A value whose bytes repeat every 1, 2 or 4 takes one driver call. Any other is written once
    /// and then doubled by copies.
    #[doc(alias = "cuMemsetD8Async", alias = "cuMemsetD32Async", alias = "memset")]
    pub fn fill<T: Pod>(&self, destination: &mut impl AsViewMut<T>, value: T) -> Result<()> {
        self.fill_bytes(destination.as_view().access(true), bytemuck::bytes_of(&value))
    }

    /// `destination` is a whole number of `pattern`s.
    fn fill_bytes(&self, destination: Access<'_>, pattern: &[u8]) -> Result<()> {
        let (start, bytes) = (destination.address(), destination.bytes());
        if bytes == 0 {
            return self.clock().skip();
        }
        destination.allocation.check_visible(self.raw_context(), "the buffer")?;
        let turn = self.clock().turn(Work("fill", Capturable::Always), [destination])?;

        if let Some(word) = repeating_word(start, pattern) {
            // SAFETY: these words are the destination.
            unsafe { set(&turn, start, word, bytes / word.len()) }?;
            turn.note_single_node(|| None);
            return Ok(());
        }
        let width = word_widths(start, pattern).next_back().unwrap_or(1);
        for (word, address) in pattern.chunks(width).zip((start..).step_by(width)) {
            // SAFETY: this word is in the destination's first element.
            unsafe { set(&turn, address, word, 1) }?;
        }
        let mut filled = pattern.len();
        while filled < bytes {
            let more = filled.min(bytes - filled);
            // SAFETY: both ranges lie in the destination, and do not overlap.
            unsafe {
                call!(turn, cuMemcpyAsync(start + filled as u64, start, more, turn.stream()))
            }?;
            filled += more;
        }
        turn.note_no_single_node();
        Ok(())
    }
}

/// The sizes of word, of those that the driver fills with, that elements from `start` on consist of.
fn word_widths(start: u64, element: &[u8]) -> impl DoubleEndedIterator<Item = usize> {
    [1, 2, 4].into_iter().filter(move |&width| {
        element.len().is_multiple_of(width) && start.is_multiple_of(width as u64)
    })
}

/// The word that fills memory from `start` on with copies of `element`, if there is one.
pub(crate) fn repeating_word(start: u64, element: &[u8]) -> Option<&[u8]> {
    // The widest, so that a node keeps its shape when only its value changes.
    let mut words = word_widths(start, element).rev().map(|width| &element[..width]);
    words.find(|word| element.chunks(word.len()).all(|other| other == *word))
}

/// # Safety
/// `count` words at `address`, which is aligned for them, are the turn's to write.
unsafe fn set(turn: &Turn<'_>, address: u64, word: &[u8], count: usize) -> Result<()> {
    let stream = turn.stream();
    // SAFETY: as the caller promises.
    unsafe {
        match *word {
            [a, b, c, d] => call!(
                turn,
                cuMemsetD32Async(address, u32::from_le_bytes([a, b, c, d]), count, stream)
            ),
            [a, b] => {
                call!(turn, cuMemsetD16Async(address, u16::from_le_bytes([a, b]), count, stream))
            }
            _ => call!(turn, cuMemsetD8Async(address, word[0], count, stream)),
        }
    }
}

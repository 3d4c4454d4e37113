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
            return Ok(());
        }
        destination.allocation.check_reachable(self.context().core(), "the buffer")?;
        let turn = self.timeline().turn(Work("fill", Capturable::Always), [destination])?;

        let fits = |width: &usize| {
            pattern.len().is_multiple_of(*width) && start.is_multiple_of(*width as u64)
        };
        let repeats = |width: &usize| pattern.chunks(*width).all(|word| word == &pattern[..*width]);
        if let Some(width) = [1, 2, 4].into_iter().filter(fits).find(repeats) {
            // SAFETY: these words are the destination.
            return unsafe { set(&turn, start, &pattern[..width], bytes / width) };
        }
        let width = [4, 2].into_iter().find(fits).unwrap_or(1);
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
        Ok(())
    }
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

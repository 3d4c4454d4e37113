//! Setting every element of a buffer.

use bytemuck::Pod;

use super::AsViewMut;
use crate::base::AccessKind;
use crate::op::Fill;
use crate::{Result, Stream};

impl Stream {
    /// Sets every byte of `destination` to zero.
    #[doc(alias = "memset_zeros")]
    pub fn zero<T: Pod>(&self, destination: &mut impl AsViewMut<T>) -> Result<()> {
        self.0.submit(Fill::new(destination.as_view().access(AccessKind::Write), &[0]))
    }

    /// Sets every element of `destination` to `value`.
    ///
    /// A value whose bytes repeat every 1, 2 or 4 takes one driver call. Any other is written once
    /// and then doubled by copies.
    #[doc(alias = "cuMemsetD8Async", alias = "cuMemsetD32Async", alias = "memset")]
    pub fn fill<T: Pod>(&self, destination: &mut impl AsViewMut<T>, value: T) -> Result<()> {
        let destination = destination.as_view().access(AccessKind::Write);
        self.0.submit(Fill::new(destination, bytemuck::bytes_of(&value)))
    }
}

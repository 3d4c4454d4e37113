//! Many copies in one call.

use bytemuck::Pod;

use super::{DeviceView, DeviceViewMut, linear_copy};
use crate::op::{CopyBatch, Op};
use crate::{Result, Stream};

/// # Batched copies
impl Stream {
    /// Enqueues a copy from each source to its destination, without blocking. The copies run in no
    /// particular order.
    ///
    /// Calls [`cuMemcpyBatchAsync`](crate::sys::Driver::cuMemcpyBatchAsync) once from CUDA 12.8 on.
    /// With an older driver or during a capture, makes one driver call for each pair.
    ///
    /// # Errors
    /// Fails if a destination overlaps any other view, or if a pair is invalid. Nothing is copied
    /// in either case.
    ///
    /// # Examples
    /// ```
    /// # cudrive_emulator::install_if_no_gpu()?;
    /// # let stream = cudrive::Context::new(0)?.create_stream()?;
    /// let (pages, mut gathered) = (stream.upload(&[1, 2, 3, 4, 5, 6])?, stream.alloc::<i32>(4)?);
    /// stream.copy_batch([pages.slice(4..), pages.slice(..2)].into_iter().zip(gathered.chunks_mut(2)))?;
    /// assert_eq!(stream.download(&gathered)?, [5, 6, 1, 2]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias = "cuMemcpyBatchAsync")]
    pub fn copy_batch<'a, T: Pod>(
        &self,
        pairs: impl IntoIterator<Item = (DeviceView<'a, T>, DeviceViewMut<'a, T>)>,
    ) -> Result<()> {
        let check = |(index, (from, to)): (usize, (_, DeviceViewMut<'a, T>))| {
            linear_copy(from, to.into_view())
                .and_then(|copy| copy.check(self.raw_context()).map(|()| copy))
                .map_err(|error| error.prefix(format_args!("pair {index} (counted from 0)")))
        };
        let copies = pairs.into_iter().enumerate().map(check).collect::<Result<_>>()?;
        self.0.submit(CopyBatch::new(copies)?)
    }
}

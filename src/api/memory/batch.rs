//! Many copies in one call.

use bytemuck::Pod;

use super::{DeviceView, DeviceViewMut, linear_copy};
use crate::op::{CopyBatch, Op};
use crate::{Result, Stream};

impl Stream {
    /// Copies each source to its destination, in no order and without blocking. No destination may overlap
    /// any other view. If one pair is wrong, nothing is copied.
    ///
    /// It is one driver call from CUDA 12.8 on, outside captures, and else one for each pair.
    ///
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

//! Copies of rectangles and boxes.

use bytemuck::Pod;

use super::{AsView, AsViewMut, DeviceView};
use crate::base::{AccessKind, bail, error};
use crate::op::BoxCopy;
use crate::sys::{CUDA_MEMCPY3D, CUmemorytype};
use crate::{Result, Stream};

/// # 2D and 3D copies
impl Stream {
    /// Enqueues a copy of a rectangle of `[width, height]` elements, without blocking.
    ///
    /// In each buffer, the rectangle starts at the first element, and the pitch is the number of
    /// elements from the start of one row to the next. See [`copy_3d`](Self::copy_3d) for the
    /// errors.
    ///
    /// ```
    /// # cudrive_emulator::install_if_no_gpu()?;
    /// # let stream = cudrive::Context::new(0)?.create_stream()?;
    /// let (matrix, mut corner) = (stream.upload(&[1, 2, 3, 4, 5, 6])?, stream.alloc::<i32>(4)?);
    /// stream.copy_2d(&matrix.slice(1..), 3, &mut corner, 2, [2, 2])?;
    /// assert_eq!(stream.download(&corner)?, [2, 3, 5, 6]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias = "cuMemcpy2DAsync")]
    pub fn copy_2d<T: Pod>(
        &self,
        source: &impl AsView<T>,
        source_pitch: usize,
        destination: &mut impl AsViewMut<T>,
        destination_pitch: usize,
        [width, height]: [usize; 2],
    ) -> Result<()> {
        let source_layout = [source_pitch, height];
        let destination_layout = [destination_pitch, height];
        self.copy_3d(source, source_layout, destination, destination_layout, [width, height, 1])
    }

    /// Enqueues a copy of a box of `[width, height, depth]` elements, without blocking.
    ///
    /// Each layout is `[elements per row, rows per layer]`. In each buffer, the whole span from the
    /// box's first element to its last counts as used. Calls
    /// [`cuMemcpy3DAsync`](crate::sys::Driver::cuMemcpy3DAsync_v2).
    ///
    /// # Errors
    /// Fails if the box does not fit a layout or a buffer, or if the two spans overlap.
    #[doc(alias = "cuMemcpy3DAsync")]
    pub fn copy_3d<T: Pod>(
        &self,
        source: &impl AsView<T>,
        source_layout: [usize; 2],
        destination: &mut impl AsViewMut<T>,
        destination_layout: [usize; 2],
        size: [usize; 3],
    ) -> Result<()> {
        if size.contains(&0) || size_of::<T>() == 0 {
            return self.0.skip();
        }
        let from = spanned(source.as_view(), source_layout, size, "source")?;
        let to = spanned(destination.as_view(), destination_layout, size, "destination")?;
        let (from, to) = (from.access(AccessKind::Read), to.access(AccessKind::Write));
        let params = CUDA_MEMCPY3D {
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            srcDevice: from.address(),
            srcPitch: source_layout[0].saturating_mul(size_of::<T>()),
            srcHeight: source_layout[1],
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            dstDevice: to.address(),
            dstPitch: destination_layout[0].saturating_mul(size_of::<T>()),
            dstHeight: destination_layout[1],
            WidthInBytes: size[0] * size_of::<T>(),
            Height: size[1],
            Depth: size[2],
            ..Default::default()
        };
        // SAFETY: both boxes lie within their spans.
        self.0.submit(unsafe { BoxCopy::new(from, to, &params) }?)
    }
}

/// Returns the elements of `view` from the box's first to its last. The box must not be empty.
fn spanned<'a, T: Pod>(
    view: DeviceView<'a, T>,
    [pitch, rows]: [usize; 2],
    [width, height, depth]: [usize; 3],
    side: &str,
) -> Result<DeviceView<'a, T>> {
    if width > pitch || height > rows {
        bail!(
            InvalidInput,
            "{width} by {height} elements do not fit the {side}'s layers of {pitch} by {rows}"
        );
    }
    let last_row = (depth - 1).saturating_mul(rows).saturating_add(height - 1);
    let needed = last_row.saturating_mul(pitch).saturating_add(width);
    let len = view.len();
    view.try_slice(..needed).map_err(|_| {
        error!(InvalidInput, "the copy needs {needed} elements of the {side}, which has {len}")
    })
}

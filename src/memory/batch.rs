//! Many copies in one call.

use bytemuck::Pod;

use super::{DeviceView, DeviceViewMut, check_copy};
use crate::driver::call;
use crate::error::error;
use crate::order::{Access, Capturable, Turn, Work};
use crate::sys::{CUmemcpyAttributes, CUmemcpySrcAccessOrder};
use crate::{ErrorKind, Result, Stream};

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
            let checked = check_copy(from, to.into_view()).and_then(|(from, to)| {
                [from, to]
                    .iter()
                    .try_for_each(|side| {
                        side.allocation.check_visible(self.raw_context(), "a buffer")
                    })
                    .map(|()| [from, to])
            });
            checked.map_err(|error| error.prefix(format_args!("pair {index} (counted from 0)")))
        };
        let mut pairs = pairs.into_iter().enumerate().map(check).collect::<Result<Vec<_>>>()?;
        pairs.retain(|[from, _]| from.has_bytes());
        check_independent(pairs.as_flattened().to_vec())?;
        if pairs.is_empty() {
            return self.clock().skip();
        }
        let turn = self
            .clock()
            .turn(Work("copy", Capturable::Always), pairs.as_flattened().iter().copied())?;
        if turn.runs_now() && !self.is_legacy() {
            match copy_at_once(&turn, &pairs) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::DriverTooOld | ErrorKind::Unsupported) => {
                }
                result => return result,
            }
        }
        pairs.iter().try_for_each(|[from, to]| {
            // SAFETY: both ranges lie in live allocations, tracked by the turn, and do not overlap.
            unsafe {
                call!(
                    turn,
                    cuMemcpyAsync(to.address(), from.address(), from.bytes(), turn.stream())
                )
            }
        })?;
        turn.note_no_single_node();
        Ok(())
    }
}

fn check_independent(mut all: Vec<Access<'_>>) -> Result<()> {
    all.sort_unstable_by_key(|access| (access.key(), access.extent.start));
    for of_one_allocation in all.chunk_by(|a, b| a.key() == b.key()) {
        let (mut touched_to, mut written_to) = (0, 0);
        for Access { extent, .. } in of_one_allocation {
            if extent.start < if extent.writes { touched_to } else { written_to } {
                return Err(error!(
                    InvalidInput,
                    "a destination of the batch overlaps another of its views"
                ));
            }
            touched_to = extent.end.max(touched_to);
            written_to = if extent.writes { extent.end } else { written_to };
        }
    }
    Ok(())
}

/// The turn was taken for these pairs, which are independent.
fn copy_at_once(turn: &Turn<'_>, pairs: &[[Access<'_>; 2]]) -> Result<()> {
    let [mut from, mut to] =
        [0, 1].map(|side| Vec::from_iter(pairs.iter().map(|pair| pair[side].address())));
    let mut sizes: Vec<usize> = pairs.iter().map(|pair| pair[0].bytes()).collect();
    let mut in_order = CUmemcpyAttributes {
        srcAccessOrder: CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
        ..Default::default()
    };
    // SAFETY: each array has an entry for each pair, and the one set of attributes is for them all.
    unsafe {
        call!(
            turn,
            cuMemcpyBatchAsync(
                to.as_mut_ptr(),
                from.as_mut_ptr(),
                sizes.as_mut_ptr(),
                pairs.len(),
                &mut in_order,
                &mut 0,
                1,
                &mut 0,
                turn.stream()
            )
        )
    }
}

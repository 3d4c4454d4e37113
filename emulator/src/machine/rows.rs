//! The shape of a copy.

use cudrive_sys::{CUDA_MEMCPY3D, CUmemorytype};

use super::{Status, fail};

/// Layers of rows of `bytes`.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub bytes: usize,
    counts: [usize; 2],
    /// The bytes from one row to the next, and from one layer to the next.
    to: [usize; 2],
    from: [usize; 2],
}

impl Rows {
    pub fn one(bytes: usize) -> Self {
        Self { bytes, counts: [1, 1], to: [0, 0], from: [0, 0] }
    }

    /// Also gives the destination's address and the source's.
    pub fn of(params: &CUDA_MEMCPY3D) -> Status<(u64, u64, Self)> {
        let p = params;
        let side =
            |kind, host: usize, device, pitch: usize, height: usize, [x, y, z]: [usize; 3]| {
                let start = match kind {
                    CUmemorytype::CU_MEMORYTYPE_HOST => host as u64,
                    CUmemorytype::CU_MEMORYTYPE_ARRAY => {
                        return Err(fail!(CUDA_ERROR_NOT_SUPPORTED, "the emulator has no arrays"));
                    }
                    _ => device,
                };
                if (p.Height > 1 && pitch < x.saturating_add(p.WidthInBytes))
                    || (p.Depth > 1 && height < y.saturating_add(p.Height))
                {
                    return Err(fail!(
                        CUDA_ERROR_INVALID_VALUE,
                        "the rows or layers of the copy overlap"
                    ));
                }
                let strides = [pitch, pitch.saturating_mul(height)];
                Ok((
                    start.saturating_add(offset([y, z], strides).saturating_add(x) as u64),
                    strides,
                ))
            };
        let to = side(
            p.dstMemoryType,
            p.dstHost.expose_provenance(),
            p.dstDevice,
            p.dstPitch,
            p.dstHeight,
            [p.dstXInBytes, p.dstY, p.dstZ],
        )?;
        let from = side(
            p.srcMemoryType,
            p.srcHost.expose_provenance(),
            p.srcDevice,
            p.srcPitch,
            p.srcHeight,
            [p.srcXInBytes, p.srcY, p.srcZ],
        )?;
        Ok((
            to.0,
            from.0,
            Self { bytes: p.WidthInBytes, counts: [p.Height, p.Depth], to: to.1, from: from.1 },
        ))
    }

    /// The bytes from the first to the last, in the destination and in the source. None if it is empty.
    pub fn spans(&self) -> Option<[usize; 2]> {
        let last = [self.counts[0].checked_sub(1)?, self.counts[1].checked_sub(1)?];
        (self.bytes > 0).then(|| {
            [self.to, self.from].map(|strides| offset(last, strides).saturating_add(self.bytes))
        })
    }

    /// Where each row starts, in the destination and in the source.
    pub fn offsets(&self) -> impl Iterator<Item = (usize, usize)> {
        let rows =
            (0..self.counts[1]).flat_map(|layer| (0..self.counts[0]).map(move |row| [row, layer]));
        rows.map(|at| (offset(at, self.to), offset(at, self.from)))
    }
}

fn offset([row, layer]: [usize; 2], strides: [usize; 2]) -> usize {
    row.saturating_mul(strides[0]).saturating_add(layer.saturating_mul(strides[1]))
}

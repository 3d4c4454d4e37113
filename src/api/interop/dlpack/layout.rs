//! Shapes and strides, and the memory that they reach.

use crate::Result;
use crate::base::error;

#[derive(Clone, Debug)]
pub(super) struct Layout {
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
    /// How many elements the negative strides reach below the first element.
    pub before: usize,
    /// The number of elements from the lowest address to the highest, or zero for an empty tensor.
    pub span: usize,
}

/// Returns the row-major strides for `shape`.
fn contiguous(shape: &[i64]) -> Option<Vec<i64>> {
    let (mut strides, mut next) = (vec![0; shape.len()], Some(1i64));
    for (stride, &size) in strides.iter_mut().zip(shape).rev() {
        *stride = next?;
        next = stride.checked_mul(size.max(1));
    }
    Some(strides)
}

impl Layout {
    /// Creates a layout, which is row-major if `strides` is `None`.
    pub fn new(shape: &[i64], strides: Option<&[i64]>) -> Result<Self> {
        let measure = || {
            let strides = strides.map(<[i64]>::to_vec).or_else(|| contiguous(shape))?;
            let (mut before, mut span) = (0usize, 1usize);
            if strides.len() != shape.len() || shape.iter().any(|&size| size < 0) {
                return None;
            } else if shape.contains(&0) {
                return Some(Self { shape: shape.to_vec(), strides, before, span: 0 });
            }
            for (&size, &stride) in shape.iter().zip(&strides) {
                let reach = (size as usize - 1).checked_mul(stride.unsigned_abs() as usize)?;
                span = span.checked_add(reach)?;
                before += if stride < 0 { reach } else { 0 };
            }
            Some(Self { shape: shape.to_vec(), strides, before, span })
        };
        measure().ok_or_else(|| {
            error!(InvalidInput, "no tensor has the shape {shape:?} and the strides {strides:?}")
        })
    }

    /// Checks that the tensor stays within `len` elements when its first element is at `offset`.
    pub fn check_within(&self, offset: usize, len: usize) -> Result<()> {
        let Self { shape, strides, before, span } = self;
        match offset.checked_sub(*before).and_then(|start| start.checked_add(*span)) {
            Some(end) if end <= len => Ok(()),
            _ => Err(error!(
                InvalidInput,
                "the shape {shape:?} with the strides {strides:?}, from element {offset}, is not within {len} elements"
            )),
        }
    }

    pub fn is_contiguous(&self) -> bool {
        let matches = |dense: Vec<i64>| {
            (0..dense.len()).all(|axis| self.shape[axis] == 1 || self.strides[axis] == dense[axis])
        };
        self.span == 0 || contiguous(&self.shape).is_some_and(matches)
    }
}

//! The settings of a tensor map, and the rules that they must follow.

use crate::Result;
use crate::sys::CUtensorMapDataType;

open_enum! {
    /// The element type of a tensor map.
    #[doc(alias = "CUtensorMapDataType")]
    TensorElement(CUtensorMapDataType) {
        /// Any one-byte type.
        U8 = CU_TENSOR_MAP_DATA_TYPE_UINT8,
        /// `u16`.
        U16 = CU_TENSOR_MAP_DATA_TYPE_UINT16,
        /// `u32`.
        U32 = CU_TENSOR_MAP_DATA_TYPE_UINT32,
        /// `i32`.
        I32 = CU_TENSOR_MAP_DATA_TYPE_INT32,
        /// `u64`.
        U64 = CU_TENSOR_MAP_DATA_TYPE_UINT64,
        /// `i64`.
        I64 = CU_TENSOR_MAP_DATA_TYPE_INT64,
        /// A half-precision float.
        F16 = CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        /// A `bfloat16`.
        BF16 = CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        /// `f32`.
        F32 = CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        /// `f32`, rounded for tensor cores.
        TF32 = CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
        /// `f64`.
        F64 = CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
    }
}

impl TensorElement {
    /// Returns the size in bytes and whether the type is a float, or `None` for a packed type.
    fn traits(self) -> Option<(usize, bool)> {
        let bytes = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4].get(self.as_raw() as usize)?;
        Some((*bytes, self.as_raw() >= Self::F16.as_raw()))
    }
}

/// Settings for [`Context::create_tensor_map`](crate::Context::create_tensor_map). Dimensions are
/// listed innermost first, in the order that kernels use.
#[derive(Clone, Debug)]
#[must_use]
pub struct TensorMapOptions {
    pub(super) element: TensorElement,
    pub(super) shape: Vec<usize>,
    pub(super) tile: Vec<u32>,
    strides: Option<Vec<usize>>,
    pub(super) steps: Option<Vec<u32>>,
    pub(super) swizzle_bytes: usize,
    pub(super) promotion_bytes: usize,
    pub(super) fills_with_nan: bool,
}

/// Returns `Err` with the rule's text unless the condition holds. The text is formatted only on
/// failure.
macro_rules! ensure {
    ($holds:expr, $($rule:tt)+) => {
        if !$holds {
            return Err(format!($($rule)+));
        }
    };
}

impl TensorMapOptions {
    /// Describes a contiguous tensor of `shape` that is copied in boxes of size `tile`. Elements
    /// outside the tensor read as zero.
    pub fn new(element: TensorElement, shape: &[usize], tile: &[u32]) -> Self {
        Self {
            element,
            shape: shape.to_vec(),
            tile: tile.to_vec(),
            strides: None,
            steps: None,
            swizzle_bytes: 0,
            promotion_bytes: 0,
            fills_with_nan: false,
        }
    }

    /// Sets the stride, in elements, of each dimension but the innermost.
    pub fn strides(mut self, strides: &[usize]) -> Self {
        self.strides = Some(strides.to_vec());
        self
    }

    /// Sets a step from 1 to 8 for each dimension. With a step of n, only every nth element is
    /// copied.
    pub fn steps(mut self, steps: &[u32]) -> Self {
        self.steps = Some(steps.to_vec());
        self
    }

    /// Swizzles rows of up to 32, 64 or 128 bytes across the banks of shared memory. 0 disables
    /// swizzling.
    pub fn swizzle(mut self, bytes: usize) -> Self {
        self.swizzle_bytes = bytes;
        self
    }

    /// Fetches 64, 128 or 256 bytes into the L2 cache at a time. 0 disables L2 promotion.
    pub fn l2_promotion(mut self, bytes: usize) -> Self {
        self.promotion_bytes = bytes;
        self
    }

    /// Fills elements outside the tensor with NaN instead of zero.
    pub fn fill_with_nan(mut self, on: bool) -> Self {
        self.fills_with_nan = on;
        self
    }

    /// Checks the rules for elements of `size` bytes. Returns the strides in bytes, and the number
    /// of elements that the tensor spans.
    pub(super) fn check(&self, size: usize) -> Result<(Vec<u64>, usize), String> {
        let Self { element, shape, tile, swizzle_bytes, promotion_bytes, .. } = self;
        let (rank, traits) = (shape.len(), element.traits());
        let has_size = traits.is_some_and(|traits| traits.0 == size);
        ensure!(has_size, "{element:?} is not of {size} bytes, as the buffer's elements are");
        let is_float = traits.is_some_and(|traits| traits.1);
        ensure!(is_float || !self.fills_with_nan, "{element:?} has no NaN");
        ensure!((1..=5).contains(&rank), "the tensor has {rank} dimensions, and may have 1 to 5");
        let sizes_fit = shape.iter().all(|len| (1..=1 << 31).contains(len));
        ensure!(sizes_fit, "each size in {shape:?} must be from 1 to 2^31");
        let tile_fits = tile.len() == rank && tile.iter().all(|len| (1..=256).contains(len));
        ensure!(tile_fits, "the tile {tile:?} needs {rank} sizes from 1 to 256");
        if let Some(steps) = &self.steps {
            let steps_fit = steps.len() == rank && steps.iter().all(|step| (1..=8).contains(step));
            ensure!(steps_fit, "the tensor needs {rank} steps from 1 to 8");
        }
        let row = tile[0] as usize * size;
        let is_aligned = row.is_multiple_of(16);
        ensure!(is_aligned, "a row of the tile has {row} bytes, and needs a multiple of 16");
        ensure!(
            SWIZZLES.contains(swizzle_bytes),
            "the swizzle is {swizzle_bytes} bytes, and must be one of {SWIZZLES:?}"
        );
        ensure!(
            *swizzle_bytes == 0 || row <= *swizzle_bytes,
            "a row of the tile has {row} bytes, more than the swizzle's {swizzle_bytes}"
        );
        ensure!(
            PROMOTIONS.contains(promotion_bytes),
            "the promotion is {promotion_bytes} bytes, and must be one of {PROMOTIONS:?}"
        );

        let outer = rank - 1;
        let dense = |dimension| shape[..dimension].iter().copied().fold(1, usize::saturating_mul);
        let strides = self.strides.clone().unwrap_or_else(|| (1..rank).map(dense).collect());
        ensure!(strides.len() == outer, "it needs {outer} strides, one for each outer dimension");
        let bytes: Vec<u64> =
            strides.iter().map(|stride| stride.saturating_mul(size) as u64).collect();
        ensure!(
            bytes.iter().all(|&stride| stride.is_multiple_of(16) && stride < 1 << 40),
            "the strides are {bytes:?} bytes, and must be multiples of 16 below 2^40"
        );
        // A store may write up to the next multiple of 16 bytes after a row's end.
        let padded_row = shape[0].next_multiple_of(16 / size);
        let reached = strides.iter().zip(&shape[1..]).fold(padded_row, |end, (stride, len)| {
            end.saturating_add(stride.saturating_mul(len - 1))
        });
        Ok((bytes, reached))
    }
}

/// The index of each size is the value of the driver's enum.
pub(super) const SWIZZLES: [usize; 4] = [0, 32, 64, 128];
pub(super) const PROMOTIONS: [usize; 4] = [0, 64, 128, 256];

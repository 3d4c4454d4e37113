//! Descriptions of tensors for the copy engine of compute capability 9.0 and later.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use super::{Arg, ArgFor, KernelArg};
use crate::driver::{call, out};
use crate::error::error;
use crate::memory::Allocation;
use crate::order::{Access, Extent};
use crate::sys::{
    CUtensorMap, CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave,
    CUtensorMapL2promotion, CUtensorMapSwizzle,
};
use crate::{AsView, Context, DeviceAttribute, Result};

open_enum! {
    /// What the copy engine takes a tensor's elements for.
    #[doc(alias = "CUtensorMapDataType")]
    TensorElement(CUtensorMapDataType) {
        /// Any one byte.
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
    /// Its bytes and whether it is a float, unless it is a packed type.
    fn traits(self) -> Option<(usize, bool)> {
        let bytes = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4].get(self.as_raw() as usize)?;
        Some((*bytes, self.as_raw() >= Self::F16.as_raw()))
    }
}

/// Settings for [`Context::create_tensor_map`]. Dimensions are listed innermost first, as kernels give them.
#[derive(Clone, Debug)]
#[must_use]
pub struct TensorMapOptions {
    element: TensorElement,
    shape: Vec<usize>,
    tile: Vec<u32>,
    strides: Option<Vec<usize>>,
    steps: Option<Vec<u32>>,
    swizzle_bytes: usize,
    promotion_bytes: usize,
    fills_with_nan: bool,
}

impl TensorMapOptions {
    /// A contiguous tensor of `shape` that is moved in boxes of `tile`, with zeros beyond its edges.
    pub fn new(element: TensorElement, shape: &[usize], tile: &[u32]) -> Self {
        let (shape, tile) = (shape.to_vec(), tile.to_vec());
        Self {
            element,
            shape,
            tile,
            strides: None,
            steps: None,
            swizzle_bytes: 0,
            promotion_bytes: 0,
            fills_with_nan: false,
        }
    }

    /// The elements between neighbours in each dimension but the innermost.
    pub fn strides(mut self, strides: &[usize]) -> Self {
        self.strides = Some(strides.to_vec());
        self
    }

    /// Moves only every so many elements of each dimension, from 1 to 8.
    pub fn steps(mut self, steps: &[u32]) -> Self {
        self.steps = Some(steps.to_vec());
        self
    }

    /// Spreads rows of up to 32, 64 or 128 bytes over the banks of shared memory, or for 0 does not.
    pub fn swizzle(mut self, bytes: usize) -> Self {
        self.swizzle_bytes = bytes;
        self
    }

    /// Fetches 64, 128 or 256 bytes into the L2 cache at once, or for 0 as needed.
    pub fn l2_promotion(mut self, bytes: usize) -> Self {
        self.promotion_bytes = bytes;
        self
    }

    /// Fills what lies beyond the edges with NaN in place of zero.
    pub fn fill_with_nan(mut self, on: bool) -> Self {
        self.fills_with_nan = on;
        self
    }

    /// Checks the engine's rules for elements of `size` bytes. Gives the strides in bytes, and the elements reached.
    fn check(&self, size: usize) -> Result<(Vec<u64>, usize), String> {
        let Self { element, shape, tile, swizzle_bytes, promotion_bytes, .. } = self;
        let ensure = |holds: bool, rule: String| if holds { Ok(()) } else { Err(rule) };
        let (rank, traits) = (shape.len(), element.traits());
        ensure(
            traits.is_some_and(|traits| traits.0 == size),
            format!("{element:?} is not of {size} bytes, as the buffer's elements are"),
        )?;
        ensure(
            traits.is_some_and(|traits| traits.1) || !self.fills_with_nan,
            format!("{element:?} has no NaN"),
        )?;
        ensure((1..=5).contains(&rank), format!("it has {rank} dimensions, and may have 1 to 5"))?;
        ensure(
            shape.iter().all(|len| (1..=1 << 31).contains(len)),
            format!("each size in {shape:?} must be from 1 to 2^31"),
        )?;
        ensure(
            tile.len() == rank && tile.iter().all(|len| (1..=256).contains(len)),
            format!("the tile {tile:?} needs {rank} sizes from 1 to 256"),
        )?;
        let steps_are_sound = self
            .steps
            .iter()
            .all(|steps| steps.len() == rank && steps.iter().all(|step| (1..=8).contains(step)));
        ensure(steps_are_sound, format!("it needs {rank} steps from 1 to 8"))?;
        let row = tile[0] as usize * size;
        ensure(
            row.is_multiple_of(16),
            format!("a row of the tile has {row} bytes, and needs a multiple of 16"),
        )?;
        ensure(
            SWIZZLES.contains(swizzle_bytes),
            format!("the swizzle is {swizzle_bytes} bytes, and must be one of {SWIZZLES:?}"),
        )?;
        ensure(
            *swizzle_bytes == 0 || row <= *swizzle_bytes,
            format!("a row of the tile has {row} bytes, more than the swizzle's {swizzle_bytes}"),
        )?;
        ensure(
            PROMOTIONS.contains(promotion_bytes),
            format!("the promotion is {promotion_bytes} bytes, and must be one of {PROMOTIONS:?}"),
        )?;

        let dense = || {
            (1..rank)
                .map(|outer| {
                    shape[..outer].iter().fold(1usize, |all, &len| all.saturating_mul(len))
                })
                .collect()
        };
        let strides: Vec<usize> = self.strides.clone().unwrap_or_else(dense);
        ensure(
            strides.len() == rank - 1,
            format!("it needs {} strides, one for each outer dimension", rank - 1),
        )?;
        let bytes: Vec<u64> =
            strides.iter().map(|stride| stride.saturating_mul(size) as u64).collect();
        ensure(
            bytes.iter().all(|&stride| stride.is_multiple_of(16) && stride < 1 << 40),
            format!("the strides are {bytes:?} bytes, and must be multiples of 16 below 2^40"),
        )?;
        let reached = strides.iter().zip(&shape[1..]).fold(shape[0], |end, (stride, len)| {
            end.saturating_add(stride.saturating_mul(len - 1))
        });
        Ok((bytes, reached))
    }
}

/// In the order of the driver's numbers.
const SWIZZLES: [usize; 4] = [0, 32, 64, 128];
const PROMOTIONS: [usize; 4] = [0, 64, 128, 256];

/// A tensor as the copy engine reads it, which keeps its buffer alive.
///
/// Pass `&map` for a `const __grid_constant__ CUtensorMap` that the kernel loads through, and `&mut map` for
/// one that it stores through. Either counts as that use of the buffer.
///
/// ```no_run
/// use cudrive::{TensorElement, TensorMapOptions};
///
/// # let ctx = cudrive::Context::new(0)?;
/// # let stream = ctx.create_stream()?;
/// let matrix = stream.zeros::<f32>(512 * 100)?;
/// let map = ctx.create_tensor_map(&TensorMapOptions::new(TensorElement::F32, &[512, 100], &[32, 8]), &matrix)?;
/// # Ok::<(), cudrive::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "CUtensorMap", alias = "TMA")]
pub struct TensorMap {
    raw: Box<CUtensorMap>,
    allocation: Arc<Allocation>,
    extent: Extent,
    context: Context,
}

impl Context {
    /// Describes a tensor at the start of `buffer`. A rule that it breaks is named in the error.
    #[doc(alias = "cuTensorMapEncodeTiled")]
    pub fn create_tensor_map<T: Pod>(
        &self,
        options: &TensorMapOptions,
        buffer: &impl AsView<T>,
    ) -> Result<TensorMap> {
        let (buffer, broken) =
            (buffer.as_view(), |rule| error!(InvalidInput, "cannot make the tensor map: {rule}"));
        let (mut strides, reached) = options.check(size_of::<T>()).map_err(broken)?;
        let too_short = |_| {
            broken(format!("it reaches {reached} elements, and the buffer has {}", buffer.len()))
        };
        let access = buffer.try_slice(..reached).map_err(too_short)?.access(false);
        if !access.address().is_multiple_of(16) {
            return Err(broken(format!(
                "the view starts at byte {} of its buffer, and needs a multiple of 16",
                access.extent.start
            )));
        }
        access.allocation.check_reachable(self.core(), "the buffer")?;
        if self.device().attribute(DeviceAttribute::TENSOR_MAP_ACCESS_SUPPORTED)? == 0 {
            return Err(error!(Unsupported, "tensor maps need compute capability 9.0"));
        }
        let (cu, rank) = (self.core().enter_relaxed()?, options.shape.len());
        let (shape, steps) = (
            Vec::from_iter(options.shape.iter().map(|&len| len as u64)),
            options.steps.clone().unwrap_or(vec![1; rank]),
        );
        let number = |all: [usize; 4], bytes| {
            all.iter().position(|&other| other == bytes).unwrap_or(0) as u32
        };
        // The driver wants an array even where there is no stride.
        strides.push(0);
        // SAFETY: each array is long enough for the rank, and the map is aligned as its type is.
        let raw = out(|raw| unsafe {
            call!(
                cu,
                cuTensorMapEncodeTiled(
                    raw,
                    options.element.0,
                    rank as u32,
                    access.address() as _,
                    shape.as_ptr(),
                    strides.as_ptr(),
                    options.tile.as_ptr(),
                    steps.as_ptr(),
                    CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                    CUtensorMapSwizzle(number(SWIZZLES, options.swizzle_bytes)),
                    CUtensorMapL2promotion(number(PROMOTIONS, options.promotion_bytes)),
                    CUtensorMapFloatOOBfill(options.fills_with_nan.into())
                )
            )
        })?;
        Ok(TensorMap {
            raw: Box::new(raw),
            allocation: access.allocation.clone(),
            extent: access.extent,
            context: self.clone(),
        })
    }
}

impl TensorMap {
    /// The context that made it.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The driver's bytes, valid while this map lives.
    pub fn as_raw(&self) -> &CUtensorMap {
        &self.raw
    }

    fn arg(&self, writes: bool) -> Arg<'_> {
        Arg::describing(
            &*self.raw,
            Access { allocation: &self.allocation, extent: Extent { writes, ..self.extent } },
            None,
        )
    }
}

impl KernelArg for &TensorMap {
    fn as_arg(&self) -> Arg<'_> {
        self.arg(false)
    }
}

impl KernelArg for &mut TensorMap {
    fn as_arg(&self) -> Arg<'_> {
        self.arg(true)
    }
}

impl ArgFor<TensorMap> for &TensorMap {}
impl ArgFor<TensorMap> for &mut TensorMap {}

impl fmt::Debug for TensorMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TensorMap")
            .field("bytes", &(self.extent.end - self.extent.start))
            .field("context", &self.context)
            .finish()
    }
}

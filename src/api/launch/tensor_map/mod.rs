//! Tensor maps, for the Tensor Memory Accelerator (TMA) of compute capability 9.0 and later.

mod options;

use bytemuck::Pod;

use self::options::{PROMOTIONS, SWIZZLES};
pub use self::options::{TensorElement, TensorMapOptions};
use super::{Arg, ArgFor, KernelArg};
use crate::alloc::Buffer;
use crate::base::{AccessKind, bail, error};
use crate::driver::{call, out};
use crate::sys::{self, CUtensorMap};
use crate::{AsView, Context, DeviceAttribute, Result};

/// A description of a tensor for the Tensor Memory Accelerator (TMA). The map keeps its buffer
/// alive.
///
/// For a `const __grid_constant__ CUtensorMap` parameter, pass `&map` if the kernel loads through
/// the map, and `&mut map` if the kernel stores through it. The launch then counts as a read or a
/// write of the buffer.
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
    buffer: Buffer,
    context: Context,
}

/// # Tensor maps
impl Context {
    /// Creates a tensor map for a tensor at the start of `buffer`.
    ///
    /// The buffer must have room for each row rounded up to a multiple of 16 bytes, because a store
    /// may overwrite that padding.
    ///
    /// Calls [`cuTensorMapEncodeTiled`](crate::sys::Driver::cuTensorMapEncodeTiled).
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the options or the buffer break a rule
    ///   of tensor maps. The message names the rule.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) below compute capability 9.0.
    #[doc(alias = "cuTensorMapEncodeTiled")]
    pub fn create_tensor_map<T: Pod>(
        &self,
        options: &TensorMapOptions,
        buffer: &impl AsView<T>,
    ) -> Result<TensorMap> {
        let buffer = buffer.as_view();
        let broken = |rule| error!(InvalidInput, "cannot make the tensor map: {rule}");
        let (mut strides, reached) = options.check(size_of::<T>()).map_err(broken)?;
        let too_short = |_| {
            let len = buffer.len();
            broken(format!("the tensor reaches {reached} elements, and the buffer has {len}"))
        };
        let access = buffer.try_slice(..reached).map_err(too_short)?.access(AccessKind::Read);
        if !access.address().is_multiple_of(16) {
            let at = access.range.start;
            let rule =
                format!("the view starts at byte {at} of its buffer, and needs a multiple of 16");
            return Err(broken(rule));
        }
        access.region().check_visible(self.raw_context(), "the buffer")?;
        if self.device().attribute(DeviceAttribute::TENSOR_MAP_ACCESS_SUPPORTED)? == 0 {
            bail!(Unsupported, "tensor maps need compute capability 9.0");
        }
        let cu = self.raw_context().enter()?;
        let rank = options.shape.len();
        let shape = Vec::from_iter(options.shape.iter().map(|&len| len as u64));
        let steps = options.steps.clone().unwrap_or(vec![1; rank]);
        let number =
            |all: [usize; 4], bytes| all.iter().position(|&n| n == bytes).unwrap_or(0) as u32;
        // The driver wants an array even where there is no stride.
        strides.push(0);
        // SAFETY: each array is long enough for the rank, and the map is aligned as its type is.
        let raw = out(|raw| unsafe {
            call!(
                cu,
                cuTensorMapEncodeTiled(
                    raw,
                    sys::CUtensorMapDataType(options.element.as_raw()),
                    rank as u32,
                    access.address() as _,
                    shape.as_ptr(),
                    strides.as_ptr(),
                    options.tile.as_ptr(),
                    steps.as_ptr(),
                    sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                    sys::CUtensorMapSwizzle(number(SWIZZLES, options.swizzle_bytes)),
                    sys::CUtensorMapL2promotion(number(PROMOTIONS, options.promotion_bytes)),
                    sys::CUtensorMapFloatOOBfill(options.fills_with_nan.into())
                )
            )
        })?;
        Ok(TensorMap { raw: Box::new(raw), buffer: access.to_buffer(), context: self.clone() })
    }
}

impl TensorMap {
    /// Returns the context that created the map.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Returns the encoded `CUtensorMap`, which is valid while this map lives.
    pub fn as_raw(&self) -> &CUtensorMap {
        &self.raw
    }

    fn arg(&self, kind: AccessKind) -> Arg<'_> {
        Arg::describing(&*self.raw, self.buffer.access(kind), None)
    }
}

impl KernelArg for &TensorMap {
    fn as_arg(&self) -> Arg<'_> {
        self.arg(AccessKind::Read)
    }
}

impl KernelArg for &mut TensorMap {
    fn as_arg(&self) -> Arg<'_> {
        self.arg(AccessKind::Write)
    }
}

impl ArgFor<TensorMap> for &TensorMap {}
impl ArgFor<TensorMap> for &mut TensorMap {}

debug_fields!(TensorMap, |it| { bytes: it.buffer.range().len(), context: it.context });

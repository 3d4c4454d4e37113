//! CUDA arrays: device memory that the GPU lays out for spatial locality.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::{Texel, limits};
use crate::alloc::{Access, Buffer, Region, byte_count};
use crate::base::{AccessKind, Retained, bail};
use crate::driver::{Account, Charge, Owned, Raw, call, out};
use crate::memory::check_lengths;
use crate::op::BoxCopy;
use crate::queue::Need;
use crate::sys::{
    self, CUDA_ARRAY3D_DESCRIPTOR, CUDA_MEMCPY3D, CUarray, CUarray_format, CUarray_st, CUmemorytype,
};
use crate::{AsView, AsViewMut, Context, ErrorKind, Result, Stream};

/// A CUDA array: elements in one to three dimensions, with no device address.
///
/// Kernels read an array through a [`Texture`](crate::Texture), and write it through a
/// [`Surface`](crate::Surface). Accesses to an array are ordered across streams, like accesses to a
/// buffer.
///
/// ```no_run
/// # let ctx = cudrive::Context::new(0)?;
/// # let stream = ctx.create_stream()?;
/// let mut image = ctx.alloc_array::<f32>(&[2, 2])?;
/// stream.copy_to_array(&stream.upload(&[0.0, 1.0, 2.0, 3.0])?, &mut image)?;
/// let texture = image.create_texture(&cudrive::TextureOptions::new().interpolate(true))?;
/// # Ok::<(), cudrive::Error>(())
/// ```
#[doc(alias = "CUarray")]
pub struct Array<T> {
    buffer: Buffer,
    raw: Raw<CUarray_st>,
    shape: Vec<usize>,
    context: Context,
    element: PhantomData<T>,
}

/// # CUDA arrays
impl Context {
    /// Allocates an array of `[width]`, `[width, height]` or `[width, height, depth]` elements,
    /// whose values are unspecified.
    ///
    /// Calls [`cuArray3DCreate`](crate::sys::Driver::cuArray3DCreate_v2).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `shape` has one to three nonzero
    /// sizes within the device's limits. If a limit is exceeded, the message states the limits.
    #[doc(alias = "cuArrayCreate", alias = "cuArray3DCreate")]
    pub fn alloc_array<T: Texel>(&self, shape: &[usize]) -> Result<Array<T>> {
        let (description, bytes) = Array::<T>::describe(self, shape)?;
        let created = self.0.make_room_for(bytes, Need::Device(None), || {
            let cu = self.raw_context().enter()?;
            // SAFETY: both pointers are to live values.
            let raw = out(|raw| unsafe { call!(cu, cuArray3DCreate_v2(raw, &description)) })?;
            // SAFETY: the array is new, so nothing else destroys it.
            Ok(unsafe { Owned::new(self.raw_context(), Raw(raw)) })
        });
        let owned = created.map_err(|error| match error.kind() {
            ErrorKind::InvalidInput => {
                error.prefix(format_args!("the device has no arrays as large as {shape:?}"))
            }
            _ => error,
        })?;
        // SAFETY: the array was just created with this shape and format.
        Ok(unsafe { Array::owning(self, owned, shape) })
    }
}

impl<T: Texel> Array<T> {
    /// Checks `shape`. Returns the driver's description of such an array, and the size of its elements in bytes.
    pub(crate) fn describe(
        context: &Context,
        shape: &[usize],
    ) -> Result<(CUDA_ARRAY3D_DESCRIPTOR, usize)> {
        if !(1..=3).contains(&shape.len()) || shape.contains(&0) {
            bail!(InvalidInput, "shape {shape:?} must have 1 to 3 sizes, all nonzero");
        }
        let bytes = byte_count::<T>(shape.iter().fold(1, |len, &size| size.saturating_mul(len)))?;
        limits::check_array(context.device(), shape)?;
        let size = |axis: usize| shape.get(axis).copied().unwrap_or(0);
        let description = CUDA_ARRAY3D_DESCRIPTOR {
            Width: size(0),
            Height: size(1),
            Depth: size(2),
            Format: T::FORMAT,
            NumChannels: T::CHANNELS,
            Flags: sys::CUDA_ARRAY3D_SURFACE_LDST,
        };
        Ok((description, bytes))
    }

    /// # Safety
    /// `raw` has this shape, and elements of `T`. It lasts as long as `owner` or, with none, as its uses.
    pub(crate) unsafe fn new(
        context: &Context,
        raw: CUarray,
        shape: &[usize],
        owner: Option<Retained>,
    ) -> Self {
        let bytes = shape.iter().product::<usize>() * size_of::<T>();
        // SAFETY: no view of the region exists, so its null address is never used.
        let buffer =
            unsafe { Region::foreign(context.raw_context(), 0, bytes, None, owner) }.into();
        let (raw, shape) = (Raw(raw), shape.to_vec());
        Self { buffer, raw, shape, context: context.clone(), element: PhantomData }
    }

    /// # Safety
    /// `owned` has this shape, and elements of `T`.
    unsafe fn owning(context: &Context, owned: Owned<Raw<CUarray_st>>, shape: &[usize]) -> Self {
        let bytes = shape.iter().product::<usize>() * size_of::<T>();
        let charge = Charge::new(context.raw_context(), Account::Other, bytes);
        // SAFETY: as the caller promises.
        unsafe { Self::new(context, owned.raw(), shape, Some(Arc::new((owned, charge)))) }
    }

    /// Borrows an array whose shape and format the driver tells.
    ///
    /// # Safety
    /// `raw` is an array of `context`, which is live whenever the result can be used.
    pub(crate) unsafe fn borrow_checked(context: &Context, raw: CUarray) -> Result<Self> {
        let cu = context.raw_context().enter()?;
        // SAFETY: the array is live, and the pointer is to a live struct.
        let found: CUDA_ARRAY3D_DESCRIPTOR =
            out(|found| unsafe { call!(cu, cuArray3DGetDescriptor_v2(found, raw)) })?;
        let format = match found.Format {
            CUarray_format::CU_AD_FORMAT_HALF => CUarray_format::CU_AD_FORMAT_UNSIGNED_INT16,
            format => format,
        };
        let (channels, name) = (found.NumChannels, std::any::type_name::<T>());
        if (format, channels) != (T::FORMAT, T::CHANNELS) {
            bail!(
                InvalidInput,
                "the texels have {channels} channels of {format:?}, which is not {name}"
            );
        }
        let shape = [found.Width, found.Height, found.Depth];
        let shape = Vec::from_iter(shape.into_iter().take_while(|&size| size > 0));
        // SAFETY: as the caller promises, and as the driver has told.
        Ok(unsafe { Self::new(context, raw, &shape, None) })
    }

    /// Borrows another library's array, which cudrive never destroys.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw), except that other code destroys the array. It may do so
    /// only after this handle, its textures and surfaces, and the graphs and enqueued work that use
    /// them are gone.
    pub unsafe fn borrow_raw(context: &Context, raw: CUarray, shape: &[usize]) -> Self {
        // SAFETY: as the caller promises.
        unsafe { Self::new(context, raw, shape, None) }
    }

    /// Takes ownership of an array.
    ///
    /// # Safety
    /// `raw` must be a live array of `context`, with this shape and elements of `T`, that nothing
    /// else destroys. The caller must order other code's accesses to the array.
    pub unsafe fn from_raw(context: &Context, raw: CUarray, shape: &[usize]) -> Self {
        // SAFETY: as the caller promises.
        unsafe { Self::owning(context, Owned::new(context.raw_context(), Raw(raw)), shape) }
    }

    /// Returns the context that the array belongs to.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Returns the array's width, followed by its height and depth if it has them.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Returns the driver's handle, which is valid while this array lives. Work that uses the
    /// handle is not tracked.
    pub fn as_raw(&self) -> CUarray {
        self.raw.0
    }

    pub(crate) fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    pub(crate) fn access(&self, kind: AccessKind) -> Access<'_> {
        self.buffer.access(kind)
    }

    fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Describes a copy between the whole array and a dense buffer. The caller sets the source and
    /// destination.
    fn whole_copy(&self) -> CUDA_MEMCPY3D {
        let size = |axis: usize| self.shape.get(axis).copied().unwrap_or(1);
        let (row, rows) = (size(0) * size_of::<T>(), size(1));
        CUDA_MEMCPY3D {
            srcPitch: row,
            dstPitch: row,
            srcHeight: rows,
            dstHeight: rows,
            WidthInBytes: row,
            Height: rows,
            Depth: size(2),
            ..Default::default()
        }
    }
}

/// # Copies to and from CUDA arrays
impl Stream {
    /// Enqueues a copy of `source` into the whole array, row by row, without blocking.
    ///
    /// Calls [`cuMemcpy3DAsync`](crate::sys::Driver::cuMemcpy3DAsync_v2).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the two sides have different numbers of
    /// elements.
    #[doc(alias = "cuMemcpyHtoAAsync", alias = "cuMemcpyDtoA")]
    pub fn copy_to_array<T: Texel>(
        &self,
        source: &impl AsView<T>,
        destination: &mut Array<T>,
    ) -> Result<()> {
        let source = source.as_view();
        check_lengths(source.len(), destination.len())?;
        let params = CUDA_MEMCPY3D {
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            srcDevice: source.as_ptr().as_raw(),
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_ARRAY,
            dstArray: destination.as_raw(),
            ..destination.whole_copy()
        };
        let (from, to) = (source.access(AccessKind::Read), destination.access(AccessKind::Write));
        // SAFETY: `params` covers exactly the source and the destination.
        self.0.submit(unsafe { BoxCopy::new(from, to, &params) }?)
    }

    /// Enqueues a copy of the whole array into `destination`, row by row, without blocking.
    ///
    /// Calls [`cuMemcpy3DAsync`](crate::sys::Driver::cuMemcpy3DAsync_v2).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the two sides have different numbers of
    /// elements.
    #[doc(alias = "cuMemcpyAtoHAsync", alias = "cuMemcpyAtoD")]
    pub fn copy_from_array<T: Texel>(
        &self,
        source: &Array<T>,
        destination: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        let destination = destination.as_view();
        check_lengths(source.len(), destination.len())?;
        let params = CUDA_MEMCPY3D {
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_ARRAY,
            srcArray: source.as_raw(),
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            dstDevice: destination.as_ptr().as_raw(),
            ..source.whole_copy()
        };
        let (from, to) = (source.access(AccessKind::Read), destination.access(AccessKind::Write));
        // SAFETY: `params` covers exactly the source and the destination.
        self.0.submit(unsafe { BoxCopy::new(from, to, &params) }?)
    }
}

impl<T> fmt::Debug for Array<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = format!("Array<{}>", std::any::type_name::<T>());
        f.debug_struct(&name).field("shape", &self.shape).finish()
    }
}

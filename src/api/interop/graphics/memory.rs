//! Memory that another API has allocated.

use std::sync::OnceLock;

use bytemuck::Pod;

use super::ExternalHandle;
use super::handle::keep;
use crate::alloc::{Access, Buffer, Kind, RawMemory, Region, byte_count};
use crate::base::{AccessKind, ByteRange, Retained, bail};
use crate::driver::{Owned, Raw, call, out};
use crate::sys::{self, CUextMemory_st, CUexternalMemory, CUexternalMemoryHandleType as Type};
use crate::{Array, Context, DeviceSlice, Error, ErrorKind, Result, Stream, Texel};

/// An allocation of another API's, such as a `VkDeviceMemory`, from which buffers and arrays are mapped.
///
/// Once this handle, its buffers and arrays, and their last uses are gone, a later import, semaphore wait,
/// allocation, replay or synchronization releases the import.
#[doc(alias = "CUexternalMemory")]
pub struct ExternalMemory {
    raw: Raw<CUextMemory_st>,
    owner: Retained,
    bytes: u64,
    /// Every buffer is a range of one mapping, so that buffers which overlap are ordered.
    mapping: OnceLock<Buffer>,
    context: Context,
}

/// How the other API created the image that [`ExternalMemory::map_array`] maps.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ImageOptions {
    is_color_attachment: bool,
}

impl ImageOptions {
    /// Returns the options of an image that has one layer and one mip level, and is not rendered to.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets whether the image's usage includes that of a color attachment.
    pub fn color_attachment(mut self, is_color_attachment: bool) -> Self {
        self.is_color_attachment = is_color_attachment;
        self
    }
}

/// # Importing a graphics API's memory
impl Context {
    /// Imports an allocation of `bytes` bytes. For Vulkan, that is its `allocationSize`.
    ///
    /// Calls [`cuImportExternalMemory`](crate::sys::Driver::cuImportExternalMemory).
    ///
    /// # Errors
    /// [`WrongContext`](crate::ErrorKind::WrongContext) if the memory belongs to another GPU. The
    /// driver notices a size that is too large only when the memory is mapped.
    ///
    /// # Safety
    /// The allocation must have that size, and must not be dedicated to one buffer or image. The
    /// caller must order the other API's uses of the memory with cudrive's, for example with
    /// [semaphores](Stream::wait_semaphore). The same holds for uses through two imports, and for
    /// uses of an array and of anything else that is mapped from the same bytes.
    #[doc(alias = "cuImportExternalMemory")]
    pub unsafe fn import_memory(
        &self,
        handle: ExternalHandle,
        bytes: u64,
    ) -> Result<ExternalMemory> {
        // SAFETY: as the caller promises.
        unsafe { ExternalMemory::import(self, handle, bytes, 0) }
    }

    /// As [`import_memory`](Self::import_memory), for an allocation that is dedicated to one buffer
    /// or image, as by `VkMemoryDedicatedAllocateInfo`.
    ///
    /// # Safety
    /// As for `import_memory`, except that the allocation must be dedicated.
    pub unsafe fn import_dedicated_memory(
        &self,
        handle: ExternalHandle,
        bytes: u64,
    ) -> Result<ExternalMemory> {
        // SAFETY: as the caller promises.
        unsafe { ExternalMemory::import(self, handle, bytes, sys::CUDA_EXTERNAL_MEMORY_DEDICATED) }
    }
}

impl ExternalMemory {
    /// # Safety
    /// `bytes` and `flags` describe the allocation, and the caller orders its other uses.
    unsafe fn import(
        context: &Context,
        handle: ExternalHandle,
        bytes: u64,
        flags: u32,
    ) -> Result<Self> {
        if bytes == 0 {
            bail!(InvalidInput, "cannot import no bytes: give the size of the whole allocation");
        }
        let raw = handle.import(context, "an allocation", |cu, handle| {
            let mut description =
                sys::CUDA_EXTERNAL_MEMORY_HANDLE_DESC { size: bytes, flags, ..Default::default() };
            #[cfg(unix)]
            {
                description.type_ = Type::CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD;
                description.handle.fd = handle;
            }
            #[cfg(windows)]
            {
                description.type_ = Type::CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_WIN32;
                description.handle.win32.handle = handle;
            }
            // SAFETY: as the caller promises, and the pointers are to live values.
            out(|raw| unsafe { call!(cu, cuImportExternalMemory(raw, &description)) })
        })?;
        // SAFETY: as the caller promises, and the object is new.
        Ok(unsafe { Self::from_raw(context, raw, bytes) })
    }

    /// Takes ownership of an import of `bytes` bytes, which may be of any kind of handle.
    ///
    /// # Safety
    /// `raw` must be a live import of `context`, of that size, that nothing else destroys. The caller
    /// must order its other uses, as for [`Context::import_memory`].
    pub unsafe fn from_raw(context: &Context, raw: CUexternalMemory, bytes: u64) -> Self {
        // SAFETY: as the caller promises.
        let owner = keep(context, unsafe { Owned::new(context.raw_context(), Raw(raw)) });
        Self { raw: Raw(raw), owner, bytes, mapping: OnceLock::new(), context: context.clone() }
    }

    /// Returns a buffer of `len` elements, which start `offset` bytes into the allocation.
    ///
    /// The first call maps the whole allocation with
    /// [`cuExternalMemoryGetMappedBuffer`](crate::sys::Driver::cuExternalMemoryGetMappedBuffer).
    /// Buffers may overlap, and their uses are then ordered like uses of one buffer.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the elements are misaligned or lie
    /// beyond the allocation.
    #[doc(alias = "cuExternalMemoryGetMappedBuffer")]
    pub fn map_buffer<T: Pod>(
        &self,
        stream: &Stream,
        offset: u64,
        len: usize,
    ) -> Result<DeviceSlice<T>> {
        self.context.raw_context().check_same(stream.raw_context(), "the memory")?;
        let range = self.range(offset, byte_count::<T>(len)?)?;
        let buffer = self.mapping()?;
        if !(buffer.region().address() + offset).is_multiple_of(align_of::<T>() as u64) {
            bail!(
                InvalidInput,
                "offset {offset} is not aligned for {}",
                std::any::type_name::<T>()
            );
        }
        let part = Access { buffer, range, kind: AccessKind::Write }.to_buffer();
        Ok(DeviceSlice::new(part, stream.clone(), len))
    }

    /// Returns an array over the image that the other API has bound `offset` bytes into the allocation.
    ///
    /// `shape` is as for [`Context::alloc_array`]. The image must have that shape, optimal tiling,
    /// and texels of the size of `T`. Otherwise the two APIs see different values.
    ///
    /// Calls [`cuExternalMemoryGetMappedMipmappedArray`](crate::sys::Driver::cuExternalMemoryGetMappedMipmappedArray).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the image would lie beyond the allocation.
    #[doc(alias = "cuExternalMemoryGetMappedMipmappedArray")]
    pub fn map_array<T: Texel>(
        &self,
        offset: u64,
        shape: &[usize],
        options: &ImageOptions,
    ) -> Result<Array<T>> {
        let (mut array, bytes) = Array::<T>::describe(&self.context, shape)?;
        self.range(offset, bytes)?;
        if options.is_color_attachment {
            array.Flags |= sys::CUDA_ARRAY3D_COLOR_ATTACHMENT;
        }
        let description = sys::CUDA_EXTERNAL_MEMORY_MIPMAPPED_ARRAY_DESC {
            offset,
            arrayDesc: array,
            numLevels: 1,
            ..Default::default()
        };
        let (context, memory) = (self.context.raw_context(), self.as_raw());
        let cu = context.enter()?;
        // SAFETY: the memory is live, and the call stores a new object.
        let levels = unsafe {
            Owned::create(context, |raw| {
                call!(cu, cuExternalMemoryGetMappedMipmappedArray(raw, memory, &description))
            })
        }
        .map_err(|error| {
            self.explain(error, &format!("an image of {shape:?} at offset {offset}"))
        })?;
        // SAFETY: the mipmapped array is live, and has this level.
        let raw = out(|raw| unsafe { call!(cu, cuMipmappedArrayGetLevel(raw, levels.raw(), 0)) })?;
        let owner = keep(&self.context, (levels, self.owner.clone()));
        // SAFETY: the level has this shape and format, and lasts as long as `owner`.
        Ok(unsafe { Array::new(&self.context, raw, shape, Some(owner)) })
    }

    /// Returns the size of the allocation in bytes.
    pub fn byte_len(&self) -> u64 {
        self.bytes
    }

    /// Returns the context that the memory was imported into.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Returns the driver's handle, which is valid while this value lives.
    pub fn as_raw(&self) -> CUexternalMemory {
        self.raw.0
    }

    fn range(&self, offset: u64, bytes: usize) -> Result<ByteRange> {
        if offset.checked_add(bytes as u64).is_none_or(|end| end > self.bytes) {
            bail!(
                InvalidInput,
                "{bytes} bytes at offset {offset} lie beyond the allocation, which has {} bytes",
                self.bytes
            );
        }
        Ok(ByteRange::new(offset as usize, bytes))
    }

    /// The driver takes any size at the import, and compares it with the true one only when it maps.
    fn explain(&self, error: Error, what: &str) -> Error {
        match error.kind() {
            ErrorKind::InvalidInput => error.prefix(format_args!(
                "cannot map {what}: it is misaligned or lies beyond the allocation, which was imported as {} bytes",
                self.bytes
            )),
            _ => error,
        }
    }

    fn mapping(&self) -> Result<&Buffer> {
        if let Some(buffer) = self.mapping.get() {
            return Ok(buffer);
        }
        let (context, memory) = (self.context.raw_context(), self.as_raw());
        let cu = context.enter()?;
        let all = sys::CUDA_EXTERNAL_MEMORY_BUFFER_DESC { size: self.bytes, ..Default::default() };
        // SAFETY: the memory is live. The mapping is new, is freed as plain memory is, and lasts as long as `owner`.
        let region = unsafe {
            let address =
                out(|address| call!(cu, cuExternalMemoryGetMappedBuffer(address, memory, &all)))
                    .map_err(|error| self.explain(error, "the memory"))?;
            let mapped = Owned::new(context, RawMemory { address, kind: Kind::Plain });
            let owner = keep(&self.context, (mapped, self.owner.clone()));
            Region::foreign(context, address, self.bytes as usize, None, Some(owner))
        };
        Ok(self.mapping.get_or_init(|| region.into()))
    }
}

debug_fields!(ExternalMemory, |it| { raw: it.as_raw(), bytes: it.bytes, context: it.context });

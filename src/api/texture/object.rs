//! Texture and surface objects.

use std::sync::Arc;

use super::{Array, Texel, TextureOptions, limits};
use crate::alloc::{Access, Buffer};
use crate::base::{AccessKind, Retained, bail};
use crate::driver::{Destroy, Holds, Owned, RawContext, call, out, run_or_defer};
use crate::sys::{CUDA_RESOURCE_DESC, CUresourcetype};
use crate::{Arg, ArgFor, AsView, Context, DeviceAttribute, KernelArg, Result};

/// A texture object, through which kernels read an array or a buffer. A texture keeps that memory
/// alive, and is cheap to clone.
///
/// Pass `&texture` for a `cudaTextureObject_t` parameter. The launch counts as a read of the
/// memory.
#[derive(Clone)]
#[doc(alias = "CUtexObject")]
pub struct Texture(Object);

/// A surface object, through which kernels read and write an array. A surface keeps the array
/// alive, and is cheap to clone.
///
/// For a `cudaSurfaceObject_t` parameter, pass `&surface` if the kernel only reads, and
/// `&mut surface` if the kernel writes.
#[derive(Clone)]
#[doc(alias = "CUsurfObject")]
pub struct Surface(Object);

#[derive(Clone)]
struct Object {
    raw: u64,
    buffer: Buffer,
    /// A [`Lifetime`], which a graph that uses the object shares.
    lifetime: Retained,
    context: Context,
}

enum Handle {
    Texture(u64),
    Surface(u64),
}

impl Destroy for Handle {
    unsafe fn destroy(&self, context: &RawContext) -> Result<()> {
        // SAFETY: the object is live, and its owner has outlasted its uses.
        unsafe {
            match *self {
                Self::Texture(raw) => call!(context.driver, cuTexObjectDestroy(raw)),
                Self::Surface(raw) => call!(context.driver, cuSurfObjectDestroy(raw)),
            }
        }
    }
}

/// Destroys a texture or surface after the enqueued accesses to its memory, and before that memory
/// is freed.
struct Lifetime(Option<(Owned<Handle>, Buffer)>);

impl Drop for Lifetime {
    fn drop(&mut self) {
        let Some((handle, buffer)) = self.0.take() else { return };
        run_or_defer(move || {
            let context = handle.context().clone();
            context.drop_after(
                buffer.region().hazards.pending(),
                Arc::new((handle, buffer)),
                Holds::PerhapsMemory,
            );
            Ok(())
        });
    }
}

impl Object {
    /// Creates a texture, or a surface if `sampling` is `None`.
    ///
    /// # Safety
    /// `resource` describes `memory`, with elements of `T`.
    unsafe fn new<T: Texel>(
        context: &Context,
        memory: Access<'_>,
        resource: &CUDA_RESOURCE_DESC,
        sampling: Option<&TextureOptions>,
    ) -> Result<Self> {
        let cu = context.raw_context().enter()?;
        memory.check_mapped()?;
        let sampling = sampling.map(TextureOptions::to_raw::<T>).transpose()?;
        let no_view = std::ptr::null();
        // SAFETY: as the caller promises. The pointers are null or to live values.
        let raw = out(|raw| unsafe {
            match &sampling {
                Some(sampling) => call!(cu, cuTexObjectCreate(raw, resource, sampling, no_view)),
                None => call!(cu, cuSurfObjectCreate(raw, resource)),
            }
        })?;
        let handle = if sampling.is_some() { Handle::Texture(raw) } else { Handle::Surface(raw) };
        // SAFETY: the object is new, so nothing else destroys it.
        let handle = unsafe { Owned::new(context.raw_context(), handle) };
        let lifetime = Arc::new(Lifetime(Some((handle, memory.to_buffer()))));
        Ok(Self { raw, buffer: memory.to_buffer(), lifetime, context: context.clone() })
    }

    fn arg(&self, kind: AccessKind) -> Arg<'_> {
        let context = self.context.raw_context();
        Arg::describing(&self.raw, self.buffer.access(kind), Some((&self.lifetime, context)))
    }
}

fn empty_resource(kind: CUresourcetype) -> CUDA_RESOURCE_DESC {
    CUDA_RESOURCE_DESC { resType: kind, ..Default::default() }
}

impl<T: Texel> Array<T> {
    /// Creates a texture that reads this array.
    ///
    /// Calls [`cuTexObjectCreate`](crate::sys::Driver::cuTexObjectCreate).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the options conflict with each other or
    /// with the element type.
    #[doc(alias = "cuTexObjectCreate")]
    pub fn create_texture(&self, options: &TextureOptions) -> Result<Texture> {
        self.create_object(Some(options)).map(Texture)
    }

    /// Creates a surface that reads and writes this array.
    ///
    /// Calls [`cuSurfObjectCreate`](crate::sys::Driver::cuSurfObjectCreate).
    #[doc(alias = "cuSurfObjectCreate")]
    pub fn create_surface(&self) -> Result<Surface> {
        self.create_object(None).map(Surface)
    }

    fn create_object(&self, sampling: Option<&TextureOptions>) -> Result<Object> {
        let mut resource = empty_resource(CUresourcetype::CU_RESOURCE_TYPE_ARRAY);
        resource.res.array.hArray = self.as_raw();
        let memory = self.access(AccessKind::Read);
        // SAFETY: the resource is this array.
        unsafe { Object::new::<T>(self.context(), memory, &resource, sampling) }
    }
}

/// # Textures over buffers
impl Context {
    /// Creates a texture that reads `buffer` by index, through `tex1Dfetch`.
    ///
    /// Calls [`cuTexObjectCreate`](crate::sys::Driver::cuTexObjectCreate).
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the buffer is empty, does not start at
    ///   a multiple of [`DeviceAttribute::TEXTURE_ALIGNMENT`] bytes, or has more elements than the
    ///   device allows. In the last case, the message states the limit.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the device has no textures.
    pub fn create_texture<T: Texel>(&self, buffer: &impl AsView<T>) -> Result<Texture> {
        let memory = buffer.as_view().access(AccessKind::Read);
        let alignment = self.device().attribute(DeviceAttribute::TEXTURE_ALIGNMENT)?;
        if alignment == 0 {
            bail!(Unsupported, "the device has no textures");
        } else if !memory.has_bytes() || !memory.address().is_multiple_of(alignment as u64) {
            bail!(
                InvalidInput,
                "a texture needs a buffer that is not empty, at an address that is a multiple of {alignment}"
            );
        }
        limits::check_linear::<T>(self, memory.bytes() / size_of::<T>())?;
        memory.region().check_visible(self.raw_context(), "the buffer")?;
        let mut resource = empty_resource(CUresourcetype::CU_RESOURCE_TYPE_LINEAR);
        resource.res.linear.devPtr = memory.address();
        resource.res.linear.sizeInBytes = memory.bytes();
        resource.res.linear.format = T::FORMAT;
        resource.res.linear.numChannels = T::CHANNELS;
        // SAFETY: the resource is these elements.
        unsafe { Object::new::<T>(self, memory, &resource, Some(&TextureOptions::new())) }
            .map(Texture)
    }
}

macro_rules! objects {
    ($($name:ident: $($reference:ty = $kind:ident),*;)*) => {$(
        impl $name {
            /// Returns the context that this object belongs to.
            pub fn context(&self) -> &Context {
                &self.0.context
            }

            /// Returns the driver's handle, which is valid while this object lives. Work that uses
            /// the handle is not tracked.
            pub fn as_raw(&self) -> u64 {
                self.0.raw
            }
        }

        $(
            impl KernelArg for $reference {
                fn as_arg(&self) -> Arg<'_> {
                    self.0.arg(AccessKind::$kind)
                }
            }

            impl ArgFor<$name> for $reference {}
        )*

        debug_fields!($name, |it| { raw: it.0.raw, context: it.0.context });
    )*};
}

objects! {
    Texture: &Texture = Read;
    Surface: &Surface = Read, &mut Surface = Write;
}

//! OpenGL's buffers and textures, mapped for a scope.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::gl_resource::Resource;
use crate::alloc::Region;
use crate::base::{bail, error};
use crate::driver::{call, out};
use crate::sys::{CUgraphicsRegisterFlags, CUgraphicsResource};
use crate::{Array, AsViewMut, Context, DeviceSlice, DeviceViewMut, Error, Result, Stream, Texel};

/// `GL_TEXTURE_2D`, `GL_TEXTURE_3D`, `GL_TEXTURE_RECTANGLE` and `GL_RENDERBUFFER`.
const TARGETS: [u32; 4] = [0x0de1, 0x806f, 0x84f5, 0x8d41];

/// An OpenGL buffer that is registered with CUDA, as elements of `T`.
///
/// Like its OpenGL context, it stays on one thread. Dropping it waits for its enqueued uses.
#[doc(alias = "CUgraphicsResource")]
pub struct GlBuffer<T>(Resource, PhantomData<T>);

/// An OpenGL texture or renderbuffer that is registered with CUDA, as texels of `T`.
///
/// Like its OpenGL context, it stays on one thread. Dropping it waits for its enqueued uses.
#[doc(alias = "CUgraphicsResource")]
pub struct GlTexture<T>(Resource, PhantomData<T>);

/// # Registering OpenGL's objects
impl Context {
    /// Registers the buffer that has this `name` in the thread's current OpenGL context.
    /// Registering is slow, so do it once for many frames.
    ///
    /// Calls [`cuGraphicsGLRegisterBuffer`](crate::sys::Driver::cuGraphicsGLRegisterBuffer).
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if no OpenGL context is current, or it has
    ///   no such buffer.
    /// - [`WrongContext`](crate::ErrorKind::WrongContext) if the OpenGL context is on another GPU.
    ///
    /// # Safety
    /// Until the result is dropped, the OpenGL context and the buffer must live, and the buffer
    /// must keep its storage. OpenGL must not use the buffer while it is mapped.
    #[doc(alias = "cuGraphicsGLRegisterBuffer")]
    pub unsafe fn register_gl_buffer<T: Pod>(&self, name: u32) -> Result<GlBuffer<T>> {
        // SAFETY: as the caller promises, and the call stores a new resource.
        let resource = unsafe {
            Resource::register(
                self,
                format_args!("buffer {name}, which must exist and have storage"),
                |cu, raw| call!(cu, cuGraphicsGLRegisterBuffer(raw, name, 0)),
            )
        };
        Ok(GlBuffer(resource?, PhantomData))
    }

    /// As [`register_gl_buffer`](Self::register_gl_buffer), for a texture or a renderbuffer. `target` is
    /// `GL_TEXTURE_2D`, `GL_TEXTURE_3D`, `GL_TEXTURE_RECTANGLE` or `GL_RENDERBUFFER`.
    ///
    /// Calls [`cuGraphicsGLRegisterImage`](crate::sys::Driver::cuGraphicsGLRegisterImage).
    ///
    /// # Safety
    /// As for `register_gl_buffer`.
    #[doc(alias = "cuGraphicsGLRegisterImage")]
    pub unsafe fn register_gl_texture<T: Texel>(
        &self,
        name: u32,
        target: u32,
    ) -> Result<GlTexture<T>> {
        if !TARGETS.contains(&target) {
            bail!(
                InvalidInput,
                "the target is {target:#x}, and must be GL_TEXTURE_2D, GL_TEXTURE_3D, GL_TEXTURE_RECTANGLE \
                 or GL_RENDERBUFFER"
            );
        }
        let flags = CUgraphicsRegisterFlags::CU_GRAPHICS_REGISTER_FLAGS_SURFACE_LDST.0;
        let what = format!(
            "texture {name}, which must exist with target {target:#x}, and have 1, 2 or 4 channels"
        );
        // SAFETY: as the caller promises, and the call stores a new resource.
        let resource = unsafe {
            Resource::register(self, what, |cu, raw| {
                call!(cu, cuGraphicsGLRegisterImage(raw, name, target, flags))
            })
        };
        Ok(GlTexture(resource?, PhantomData))
    }
}

impl<T: Pod> GlBuffer<T> {
    /// Maps the buffer on `stream`, calls `work` with all of its whole elements, and unmaps it. The host
    /// does not wait.
    ///
    /// Uses on any stream follow the OpenGL commands so far, and later OpenGL commands follow
    /// those uses. The address may differ each time, so whatever keeps the mapping for longer, such
    /// as a graph, fails with [`Busy`](crate::ErrorKind::Busy) when it is used. To use graphs, call
    /// this method in a [`GraphCache`](crate::GraphCache)'s step, or run a step in `work`.
    ///
    /// Driver 580 lets a later `glBufferSubData` overtake those uses, so synchronize `stream` before such a write.
    ///
    /// Calls [`cuGraphicsMapResources`](crate::sys::Driver::cuGraphicsMapResources) and
    /// [`cuGraphicsUnmapResources`](crate::sys::Driver::cuGraphicsUnmapResources).
    ///
    /// # Errors
    /// Fails if no OpenGL context is current, or `stream` is being captured.
    #[doc(alias = "cuGraphicsMapResources", alias = "cuGraphicsUnmapResources")]
    pub fn map<R, E: From<Error>>(
        &mut self,
        stream: &Stream,
        work: impl FnOnce(DeviceViewMut<'_, T>) -> Result<R, E>,
    ) -> Result<R, E> {
        let raw = self.as_raw();
        let mut scope = self.0.map(stream)?;
        let (context, mut address, mut bytes) = (stream.raw_context(), 0, 0);
        // SAFETY: the resource is mapped, and the scope bars the region when it unmaps it.
        let region = unsafe {
            let cu = context.enter()?;
            call!(cu, cuGraphicsResourceGetMappedPointer_v2(&mut address, &mut bytes, raw))?;
            Region::foreign(context, address, bytes, None, None)
        };
        let len = bytes.checked_div(size_of::<T>()).unwrap_or(0);
        if !address.is_multiple_of(align_of::<T>() as u64) {
            let name = std::any::type_name::<T>();
            return Err(error!(InvalidInput, "the buffer is not aligned for {name}").into());
        }
        let buffer = region.into();
        scope.cover(&buffer);
        let mut slice = DeviceSlice::new(buffer, stream.clone(), len);
        scope.end_after(work(slice.as_view_mut()))
    }
}

impl<T: Texel> GlTexture<T> {
    /// As [`GlBuffer::map`], with the texture's first mip level as an array.
    ///
    /// Create textures and surfaces of the array in `work`. Using them afterwards is an error.
    ///
    /// # Errors
    /// Also fails if the texels are not of `T`. Normalized formats such as `GL_RGBA8` count as
    /// integers, and 16-bit floats as `u16`.
    #[doc(alias = "cuGraphicsSubResourceGetMappedArray")]
    pub fn map<R, E: From<Error>>(
        &mut self,
        stream: &Stream,
        work: impl FnOnce(&mut Array<T>) -> Result<R, E>,
    ) -> Result<R, E> {
        let raw = self.as_raw();
        let mut scope = self.0.map(stream)?;
        // SAFETY: the resource is mapped, and the scope bars the array when it unmaps it.
        let mut array = unsafe {
            let cu = stream.raw_context().enter()?;
            let level =
                out(|level| call!(cu, cuGraphicsSubResourceGetMappedArray(level, raw, 0, 0)))?;
            Array::borrow_checked(stream.context(), level)?
        };
        scope.cover(array.buffer());
        scope.end_after(work(&mut array))
    }
}

macro_rules! registered {
    ($($name:ident)*) => {$(
        impl<T> $name<T> {
            /// Takes ownership of a registered object.
            ///
            /// # Safety
            /// `raw` must be a resource of `context` that is not mapped, that may be written, and that
            /// nothing else unregisters. The conditions of [`Context::register_gl_buffer`] must hold.
            pub unsafe fn from_raw(context: &Context, raw: CUgraphicsResource) -> Self {
                // SAFETY: as the caller promises.
                Self(unsafe { Resource::new(context, raw) }, PhantomData)
            }

            /// Returns the context that the object is registered with.
            pub fn context(&self) -> &Context {
                &self.0.context
            }

            /// Returns the driver's handle, which is valid while this value lives.
            pub fn as_raw(&self) -> CUgraphicsResource {
                self.0.raw()
            }
        }

        impl<T> fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let name = format!("{}<{}>", stringify!($name), std::any::type_name::<T>());
                f.debug_struct(&name).field("raw", &self.as_raw()).finish()
            }
        }
    )*};
}

registered!(GlBuffer GlTexture);

//! An OpenGL context with no window, through EGL's device platform.

use std::ffi::c_void;
use std::ops::Deref;

use anyhow::{Context, Result};
use glow::HasContext;
use khronos_egl as egl;

const PLATFORM_DEVICE: egl::Enum = 0x313f;
const MOST_DEVICES: usize = 16;

type QueryDevices =
    unsafe extern "system" fn(egl::Int, *mut *mut c_void, *mut egl::Int) -> egl::Boolean;

/// It is current on the thread that created it.
pub struct OpenGl {
    gl: glow::Context,
    egl: egl::DynamicInstance<egl::EGL1_5>,
    display: egl::Display,
    context: egl::Context,
}

impl OpenGl {
    /// Opens EGL's first device.
    pub fn new() -> Result<Self> {
        let (mut devices, mut count) = ([std::ptr::null_mut(); MOST_DEVICES], 0);
        // SAFETY: the function has this signature, the array has that much room, and the context is current when
        // OpenGL is loaded.
        unsafe {
            let egl =
                egl::DynamicInstance::<egl::EGL1_5>::load_required().context("cannot load EGL")?;
            let query =
                egl.get_proc_address("eglQueryDevicesEXT").context("EGL cannot list devices")?;
            std::mem::transmute::<extern "system" fn(), QueryDevices>(query)(
                MOST_DEVICES as egl::Int,
                devices.as_mut_ptr(),
                &mut count,
            );
            anyhow::ensure!(count > 0, "EGL sees no device");
            let display =
                egl.get_platform_display(PLATFORM_DEVICE, devices[0], &[egl::ATTRIB_NONE])?;
            egl.initialize(display)?;
            egl.bind_api(egl::OPENGL_API)?;
            let wanted = [
                egl::SURFACE_TYPE,
                egl::PBUFFER_BIT,
                egl::RENDERABLE_TYPE,
                egl::OPENGL_BIT,
                egl::NONE,
            ];
            let config = egl
                .choose_first_config(display, &wanted)?
                .context("EGL has no configuration for OpenGL")?;
            let context = egl.create_context(display, config, None, &[egl::NONE])?;
            egl.make_current(display, None, None, Some(context))?;
            let gl = glow::Context::from_loader_function(|name| {
                egl.get_proc_address(name).map_or(std::ptr::null(), |function| function as _)
            });
            Ok(Self { gl, egl, display, context })
        }
    }

    pub fn set_current(&self, is_current: bool) -> Result<()> {
        Ok(self.egl.make_current(self.display, None, None, is_current.then_some(self.context))?)
    }

    /// Creates a buffer of `len` words, binds it to `ARRAY_BUFFER`, and returns its name.
    pub fn bind_new_buffer(&self, len: usize) -> Result<u32> {
        // SAFETY: the context is current.
        unsafe {
            let buffer = self.create_buffer().map_err(anyhow::Error::msg)?;
            self.bind_buffer(glow::ARRAY_BUFFER, Some(buffer));
            self.buffer_data_size(glow::ARRAY_BUFFER, 4 * len as i32, glow::DYNAMIC_DRAW);
            Ok(buffer.0.get())
        }
    }

    pub fn write_buffer(&self, words: &[u32]) {
        // SAFETY: OpenGL checks the size.
        unsafe { self.buffer_sub_data_u8_slice(glow::ARRAY_BUFFER, 0, bytemuck::cast_slice(words)) }
    }

    pub fn read_buffer(&self, len: usize) -> Vec<u32> {
        let mut words = vec![0; len];
        // SAFETY: OpenGL checks the size.
        unsafe {
            self.get_buffer_sub_data(glow::ARRAY_BUFFER, 0, bytemuck::cast_slice_mut(&mut words))
        };
        words
    }

    /// Creates a texture of `RGBA8` to draw into and read from, and returns its name.
    pub fn bind_new_texture(&self, [width, height]: [u32; 2]) -> Result<u32> {
        // SAFETY: the context is current.
        unsafe {
            let texture = self.create_texture().map_err(anyhow::Error::msg)?;
            self.bind_texture(glow::TEXTURE_2D, Some(texture));
            self.tex_storage_2d(glow::TEXTURE_2D, 1, glow::RGBA8, width as i32, height as i32);
            self.bind_framebuffer(
                glow::FRAMEBUFFER,
                Some(self.create_framebuffer().map_err(anyhow::Error::msg)?),
            );
            self.framebuffer_texture(glow::FRAMEBUFFER, glow::COLOR_ATTACHMENT0, Some(texture), 0);
            Ok(texture.0.get())
        }
    }

    pub fn clear_texture(&self, word: u32) {
        let color = word.to_le_bytes().map(|byte| f32::from(byte) / 255.0);
        // SAFETY: the color has four channels.
        unsafe { self.clear_buffer_f32_slice(glow::COLOR, 0, &color) }
    }

    pub fn read_texture(&self, [width, height]: [u32; 2]) -> Vec<u32> {
        let mut words = vec![0; (width * height) as usize];
        let pixels = glow::PixelPackData::Slice(Some(bytemuck::cast_slice_mut(&mut words)));
        // SAFETY: the slice has room for these texels.
        unsafe {
            self.read_pixels(
                0,
                0,
                width as i32,
                height as i32,
                glow::RGBA,
                glow::UNSIGNED_BYTE,
                pixels,
            )
        };
        words
    }
}

impl Deref for OpenGl {
    type Target = glow::Context;

    fn deref(&self) -> &glow::Context {
        &self.gl
    }
}

impl Drop for OpenGl {
    fn drop(&mut self) {
        _ = self.set_current(false);
        _ = self.egl.destroy_context(self.display, self.context);
    }
}

//! Sharing with the emulator's stand-ins for Vulkan and OpenGL. The crate in `graphics/` tests the real ones.
#![cfg(unix)]

mod memory;
mod opengl;
mod semaphores;

use std::os::fd::OwnedFd;

use cudrive::interop::graphics::*;
use cudrive_emulator::graphics::{GlContext, Memory, Semaphore};
use cudrive_emulator::{hold, live_objects};

use crate::support::*;

const TEXTURE_2D: u32 = 0x0de1;

pub fn handle(ctx: &Context, fd: OwnedFd) -> Result<ExternalHandle> {
    Ok(ExternalHandle::opaque_fd(fd, ctx.device().uuid()?))
}

pub fn import(ctx: &Context, memory: &Memory) -> Result<ExternalMemory> {
    // SAFETY: that is its size, and the tests order its uses.
    unsafe { ctx.import_memory(handle(ctx, memory.export())?, memory.read().len() as u64) }
}

pub fn timeline(ctx: &Context, semaphore: &Semaphore) -> Result<TimelineSemaphore> {
    // SAFETY: the tests' values grow.
    unsafe { ctx.import_timeline_semaphore(handle(ctx, semaphore.export())?) }
}

pub fn words(memory: &Memory) -> Vec<u32> {
    memory.read().chunks(4).map(bytemuck::pod_read_unaligned).collect()
}

pub fn gl_buffer(ctx: &Context, gl: &GlContext, memory: &Memory) -> Result<GlBuffer<u32>> {
    // SAFETY: the tests drop it before the context, and leave the memory alone while it is mapped.
    unsafe { ctx.register_gl_buffer(gl.create_buffer(memory)) }
}

/// It has two rows.
pub fn gl_texture<T: Texel>(
    ctx: &Context,
    gl: &GlContext,
    memory: &Memory,
) -> Result<GlTexture<T>> {
    let description = sys::CUDA_ARRAY3D_DESCRIPTOR {
        Width: memory.read().len() / 8,
        Height: 2,
        Format: sys::CUarray_format::CU_AD_FORMAT_UNSIGNED_INT32,
        NumChannels: 1,
        ..Default::default()
    };
    // SAFETY: as for a buffer.
    unsafe { ctx.register_gl_texture(gl.create_texture(memory, description), TEXTURE_2D) }
}

fn is_live(object: &str) -> bool {
    live_objects().iter().any(|one| one.starts_with(object))
}

#[test]
fn what_is_imported_into_one_context_is_refused_in_another() {
    emulated_as(Config::new().devices(2), |gpu| {
        let (theirs, stream) = (Memory::new(0, 4), Context::new(1)?.create_stream()?);
        let (timeline, gl) = (timeline(&gpu.ctx, &Semaphore::timeline(0))?, GlContext::new(0));
        let wrong = |result: Result<()>, what| fails(result, ErrorKind::WrongContext, &[what]);
        wrong(import(&gpu.ctx, &theirs)?.map_buffer::<u8>(&stream, 0, 1).map(drop), "the memory");
        wrong(stream.signal_semaphore(timeline.at(1), ()), "the semaphore");
        wrong(gl_buffer(&gpu.ctx, &gl, &theirs)?.map(&stream, |_| Ok(())), "the OpenGL object");
        wrong(gl_buffer(stream.context(), &gl, &theirs).map(drop), "another GPU");
        Ok(())
    });
}

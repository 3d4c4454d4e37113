use std::time::Duration;

use anyhow::Result;
use cudrive::interop::graphics::{GlBuffer, GlTexture};
use cudrive::{Context, ErrorKind, GraphCache, Stream, Until};
use graphics::egl::OpenGl;
use graphics::{Kernels, check_frame, run_frames};

use crate::{SIZE, WORDS, fails, on_gpu};

/// The fields are in the order in which they must be dropped.
struct Both {
    ctx: Context,
    stream: Stream,
    kernels: Kernels,
    gl: OpenGl,
}

fn with_both(test: impl FnOnce(&Both) -> Result<()>) {
    on_gpu(|| {
        let (gl, ctx) = (OpenGl::new()?, Context::new(0)?);
        test(&Both { stream: ctx.create_stream()?, kernels: Kernels::load(&ctx)?, ctx, gl })
    });
}

impl Both {
    fn buffer(&self) -> Result<GlBuffer<u32>> {
        // SAFETY: the tests drop it first, and use OpenGL only while it is unmapped.
        Ok(unsafe { self.ctx.register_gl_buffer(self.gl.bind_new_buffer(WORDS)?)? })
    }

    fn texture<T: cudrive::Texel>(&self) -> Result<GlTexture<T>> {
        // SAFETY: as above.
        Ok(unsafe {
            self.ctx.register_gl_texture(self.gl.bind_new_texture(SIZE)?, glow::TEXTURE_2D)?
        })
    }
}

#[test]
fn a_texture_is_mapped_on_one_stream_and_changed_on_another() {
    with_both(|it| {
        let (mut texture, other) = (it.texture::<[u8; 4]>()?, it.ctx.create_stream()?);
        run_frames(&it.ctx, |frame| {
            it.gl.clear_texture(frame);
            texture.map(&it.stream, |array| {
                assert_eq!(array.shape(), SIZE.map(|side| side as usize));
                // SAFETY: the surface has that size, and texels of 4 bytes.
                unsafe { it.kernels.change_texels(&other, &mut array.create_surface()?, SIZE) }
            })?;
            Ok(it.gl.read_texture(SIZE))
        })
    });
}

#[test]
fn a_buffer_is_mapped_in_a_step() {
    with_both(|it| {
        let (mut buffer, mut other, mut cache) =
            (it.buffer()?, it.stream.zeros::<u32>(1)?, GraphCache::new());
        run_frames(&it.ctx, |frame| {
            it.gl.write_buffer(&[frame; WORDS]);
            let step = || {
                buffer.map(&it.stream, |mut words| {
                    (0..20).try_for_each(|_| it.kernels.change_words(&it.stream, &mut other))?;
                    it.kernels.change_words(&it.stream, &mut words)
                })
            };
            // SAFETY: no other code uses the stream.
            unsafe { cache.run(&it.stream, step)? };
            Ok(it.gl.read_buffer(WORDS))
        })?;
        assert!(cache.stats().replayed > 9000, "{:?}", cache.stats());
        Ok(())
    });
}

#[test]
fn later_commands_wait_for_the_stream_and_the_host_does_not() {
    with_both(|it| {
        let (mut buffer, mut flag) = (it.buffer()?, it.ctx.alloc_pinned::<u32>(1)?);
        it.gl.write_buffer(&[7; WORDS]);
        let (returned, has_returned) = std::sync::mpsc::channel();
        it.stream.wait_value(&flag, Until::Equal(1))?;
        std::thread::scope(|scope| {
            let opener = scope.spawn(move || {
                let in_time = has_returned.recv_timeout(Duration::from_secs(3)).is_ok();
                std::thread::sleep(Duration::from_millis(50));
                flag.write().map(|mut flag| flag[0] = 1).map(|()| in_time)
            });
            buffer.map(&it.stream, |mut words| it.kernels.change_words(&it.stream, &mut words))?;
            _ = returned.send(());
            let words = it.gl.read_buffer(WORDS);
            assert!(opener.join().unwrap()?, "the host waited");
            check_frame(7, &words)
        })
    });
}

#[test]
fn what_outlives_a_mapping_is_refused() {
    with_both(|it| {
        let (mut buffer, mut texture) = (it.buffer()?, it.texture::<[u8; 4]>()?);
        let graph = buffer.map(&it.stream, |mut words| {
            it.stream.capture(|| it.kernels.change_words(&it.stream, &mut words))
        })?;
        let mut surface = texture.map(&it.stream, |array| array.create_surface())?;
        // SAFETY: both are refused.
        unsafe {
            fails(graph.instantiate()?.launch(&it.stream), ErrorKind::Busy, "unmapped");
            fails(
                it.kernels.change_texels(&it.stream, &mut surface, SIZE),
                ErrorKind::Busy,
                "unmapped",
            );
        }
        Ok(())
    });
}

#[test]
fn a_capture_refuses_a_mapping_and_survives_a_drop() {
    with_both(|it| {
        let (mut buffer, mut words) = (it.buffer()?, it.stream.zeros::<u32>(1)?);
        buffer.map(&it.stream, |mut words| it.kernels.change_words(&it.stream, &mut words))?;
        let graph = it.stream.capture(|| {
            fails(buffer.map(&it.stream, |_| Ok(())), ErrorKind::RefusedInCapture, "OpenGL");
            drop(buffer);
            it.kernels.change_words(&it.stream, &mut words)
        })?;
        assert_eq!(graph.nodes()?.len(), 1);
        Ok(())
    });
}

#[test]
fn a_wrong_name_or_type_is_an_error() {
    with_both(|it| {
        fails(
            it.texture::<f32>()?.map(&it.stream, |_| Ok(())),
            ErrorKind::InvalidInput,
            "4 channels",
        );
        // SAFETY: each is refused.
        unsafe {
            fails(it.ctx.register_gl_buffer::<u8>(99), ErrorKind::InvalidInput, "buffer 99");
            fails(
                it.ctx.register_gl_texture::<u8>(99, glow::TEXTURE_2D),
                ErrorKind::InvalidInput,
                "texture 99",
            );
        }
        Ok(it.stream.synchronize()?)
    });
}

#[test]
fn with_no_current_context_the_error_says_so() {
    with_both(|it| {
        let (mut buffer, name) = (it.buffer()?, it.gl.bind_new_buffer(1)?);
        it.gl.set_current(false)?;
        // SAFETY: it is refused.
        fails(
            unsafe { it.ctx.register_gl_buffer::<u8>(name) },
            ErrorKind::InvalidInput,
            "no OpenGL context",
        );
        fails(buffer.map(&it.stream, |_| Ok(())), ErrorKind::InvalidInput, "no OpenGL context");
        it.gl.set_current(true)?;
        buffer.map(&it.stream, |_| anyhow::Ok(()))
    });
}

#[test]
fn so_it_does_in_a_process_that_has_not_loaded_opengl() {
    on_gpu(|| {
        // SAFETY: it is refused.
        let registered = unsafe { Context::new(0)?.register_gl_buffer::<u8>(1) };
        fails(registered, ErrorKind::InvalidInput, "no OpenGL context");
        Ok(())
    });
}

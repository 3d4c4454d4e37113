//! OpenGL and a kernel take turns on one buffer. Mapping the buffer orders the turns.

use anyhow::Result;
use cudrive::Context;
use graphics::egl::OpenGl;
use graphics::{Kernels, run_frames};

const WORDS: usize = 1 << 16;

fn main() -> Result<()> {
    let gl = OpenGl::new()?;
    let name = gl.bind_new_buffer(WORDS)?;

    let ctx = Context::new(0)?;
    let (stream, kernels) = (ctx.create_stream()?, Kernels::load(&ctx)?);
    // SAFETY: `gl` is dropped last, keeps the buffer as it is, and is not used while the buffer is mapped.
    let mut buffer = unsafe { ctx.register_gl_buffer::<u32>(name)? };

    run_frames(&ctx, |frame| {
        gl.write_buffer(&vec![frame; WORDS]);
        buffer.map(&stream, |mut words| kernels.change_words(&stream, &mut words))?;
        Ok(gl.read_buffer(WORDS))
    })
}

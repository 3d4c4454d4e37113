//! wgpu and a kernel take turns on one buffer. The host waits for neither between the turns.

use anyhow::Result;
use graphics::webgpu::WebGpu;
use graphics::{Kernels, run_frames};

const WORDS: usize = 1 << 16;

fn main() -> Result<()> {
    let gpu = WebGpu::new()?;
    let ctx = gpu.exporter.open_context()?;
    let (stream, kernels) = (ctx.create_stream()?, Kernels::load(&ctx)?);
    // SAFETY: the timeline orders the two APIs' uses, its values grow, and `gpu` is dropped last.
    let ((buffer, mut words), timeline) =
        unsafe { (gpu.shared_buffer::<u32>(&stream, WORDS)?, gpu.share_timeline(&ctx)?) };
    let result = gpu.host_buffer(buffer.size());

    run_frames(&ctx, |frame| {
        let start = 3 * u64::from(frame - 1);
        gpu.queue.write_buffer(&buffer, 0, bytemuck::cast_slice(&vec![frame; WORDS]));
        gpu.submit(start, start + 1, |_| ())?;

        stream.wait_semaphore(timeline.at(start + 1), &mut words)?;
        kernels.change_words(&stream, &mut words)?;
        stream.signal_semaphore(timeline.at(start + 2), &mut words)?;

        gpu.submit(start + 2, start + 3, |encoder| {
            encoder.copy_buffer_to_buffer(&buffer, 0, &result, 0, None)
        })?;
        gpu.read(&result)
    })
}

//! Vulkan and a kernel take turns on one buffer. The host waits for neither between the turns.

use anyhow::Result;
use ash::vk;
use graphics::vulkan::{Shared, Vulkan};
use graphics::{Kernels, run_frames};

const WORDS: usize = 1 << 16;
const BYTES: u64 = 4 * WORDS as u64;

fn main() -> Result<()> {
    let vulkan = Vulkan::new()?;
    let (buffer, result) = (vulkan.shared_buffer(BYTES, false)?, vulkan.host_buffer(BYTES)?);
    let semaphore = vulkan.shared_semaphore(vk::SemaphoreType::TIMELINE)?;
    let shared = Shared::Buffer(buffer.raw, BYTES);

    let ctx = vulkan.open_context()?;
    let (stream, kernels) = (ctx.create_stream()?, Kernels::load(&ctx)?);
    // SAFETY: the timeline orders the two APIs' uses, and its values grow.
    let (memory, timeline) = unsafe {
        (
            vulkan.share(&ctx, &buffer)?,
            ctx.import_timeline_semaphore(vulkan.export_semaphore(semaphore)?)?,
        )
    };
    let mut words = memory.map_buffer::<u32>(&stream, 0, WORDS)?;

    run_frames(&ctx, |frame| {
        let (written, changed) = (2 * u64::from(frame), 2 * u64::from(frame) + 1);
        vulkan.submit(None, Some((semaphore, written)), |commands| {
            commands.fill(shared, frame).release(shared);
        })?;

        stream.wait_semaphore(timeline.at(written), &mut words)?;
        kernels.change_words(&stream, &mut words)?;
        stream.signal_semaphore(timeline.at(changed), &mut words)?;

        vulkan.submit(Some((semaphore, changed)), None, |commands| {
            commands.acquire(shared).copy_out(shared, result.raw);
        })?;
        vulkan.read(&result)
    })
}

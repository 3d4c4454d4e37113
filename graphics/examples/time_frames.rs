//! Times a frame that Vulkan writes, a kernel changes and Vulkan reads: shared, and with a trip through the host.

use std::time::Instant;

use anyhow::Result;
use ash::vk;
use cudrive::graphics::ImageOptions;
use graphics::vulkan::{Shared, Vulkan};
use graphics::{Kernels, check_frame};

const ROUNDS: u32 = 101;

fn main() -> Result<()> {
    // 4K, and ten times as many pixels.
    [[3840, 2160], [12_288, 6750]].into_iter().try_for_each(compare)
}

fn compare(size: [u32; 2]) -> Result<()> {
    let vulkan = Vulkan::new()?;
    let (shape, len) = (size.map(|side| side as usize), (size[0] * size[1]) as usize);
    let bytes = 4 * len as u64;
    let (image, screen) = (vulkan.shared_image(size, true)?, vulkan.shared_buffer(bytes, true)?);
    let (trip, result) = (vulkan.host_buffer(bytes)?, vulkan.host_buffer(bytes)?);
    let (semaphore, frame) =
        (vulkan.shared_semaphore(vk::SemaphoreType::TIMELINE)?, Shared::Image(image.raw, size));

    let ctx = vulkan.open_context()?;
    let (stream, kernels) = (ctx.create_stream()?, Kernels::load(&ctx)?);
    // SAFETY: the timeline orders the two APIs' uses, and its values grow.
    let (memory, timeline) = unsafe {
        (
            vulkan.share(&ctx, &image)?,
            ctx.import_timeline_semaphore(vulkan.export_semaphore(semaphore)?)?,
        )
    };
    let array =
        memory.map_array::<[u8; 4]>(0, &shape, &ImageOptions::new().color_attachment(true))?;
    let (mut surface, mut words) = (array.create_surface()?, stream.alloc::<u32>(len)?);
    // At its best, the trip has no copy on the host: Vulkan's own host memory is pinned for CUDA.
    // SAFETY: the mapping has that many words and lasts as long as `vulkan`, and the host waits between the APIs' uses.
    let mut pinned = unsafe {
        let start = vulkan.device.map_memory(trip.memory, 0, bytes, Default::default())?;
        ctx.register_owner(std::slice::from_raw_parts_mut(start.cast::<u32>(), len))
            .map_err(|refused| refused.error().clone())?
    };

    let median = |run: &mut dyn FnMut(u32) -> Result<()>| {
        let mut time = |number| {
            let start = Instant::now();
            run(number).and_then(|()| vulkan.finish()).map(|()| start.elapsed().as_secs_f64() * 1e3)
        };
        let mut times = (1..=ROUNDS).map(&mut time).collect::<Result<Vec<_>>>()?;
        vulkan.submit(None, None, |commands| {
            _ = commands.copy_out(Shared::Buffer(screen.raw, bytes), result.raw)
        })?;
        check_frame(ROUNDS, &vulkan.read(&result)?)?;
        times.sort_by(f64::total_cmp);
        anyhow::Ok(times[times.len() / 2])
    };
    let shared = median(&mut |number| {
        let (written, changed) = (2 * u64::from(number), 2 * u64::from(number) + 1);
        vulkan.submit(None, Some((semaphore, written)), |commands| {
            _ = commands.fill(frame, number).release(frame)
        })?;
        stream.wait_semaphore(timeline.at(written), &array)?;
        // SAFETY: the surface has that size, and texels of 4 bytes.
        unsafe { kernels.change_texels(&stream, &mut surface, size)? };
        stream.signal_semaphore(timeline.at(changed), &array)?;
        vulkan.submit(Some((semaphore, changed)), None, |commands| {
            _ = commands.acquire(frame).copy_out(frame, screen.raw)
        })
    })?;
    let through_host = median(&mut |number| {
        vulkan.submit(None, None, |commands| {
            _ = commands.fill(frame, number).copy_out(frame, trip.raw)
        })?;
        vulkan.finish()?;
        stream.copy(&pinned, &mut words)?;
        kernels.change_words(&stream, &mut words)?;
        stream.copy(&words, &mut pinned)?;
        stream.synchronize()?;
        vulkan.submit(None, None, |commands| {
            _ = commands.copy_in(trip.raw, image.raw, size).copy_out(frame, screen.raw)
        })
    })?;
    let (name, ratio) = (ctx.device().name()?, through_host / shared);
    println!(
        "{size:?} on {name}: shared {shared:.3} ms, through the host {through_host:.3} ms, {ratio:.1} times as long"
    );
    Ok(())
}

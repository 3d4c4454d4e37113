//! Times a frame that Vulkan writes, a kernel changes and Vulkan reads: shared, and with a trip through the host.

use std::time::Instant;

use anyhow::Result;
use ash::vk;
use cudrive::interop::graphics::{ImageOptions, SemaphoreState};
use cudrive::{Context, Refused, Stream};
use graphics::vulkan::{Shared, Vulkan};
use graphics::{Kernels, check_frame};

const ROUNDS: u32 = 101;
/// 4K, and ten times as many pixels.
const SIZES: [[u32; 2]; 2] = [[3840, 2160], [12_288, 6750]];

/// Waits for the first state, changes the frame, and signals the second.
type Change<'a> = &'a mut dyn FnMut([SemaphoreState<'_>; 2]) -> cudrive::Result<()>;

fn main() -> Result<()> {
    for size in SIZES {
        let vulkan = Vulkan::new()?;
        let ctx = vulkan.open_context()?;
        let (stream, kernels) = (ctx.create_stream()?, Kernels::load(&ctx)?);
        let (shape, len) = (size.map(|side| side as usize), (size[0] * size[1]) as usize);
        let bench = Bench { vulkan: &vulkan, ctx: &ctx, stream: &stream, kernels: &kernels, len };
        let (buffer, image) =
            (vulkan.shared_buffer(4 * len as u64, true)?, vulkan.shared_image(size, true)?);
        // SAFETY: a timeline orders the two APIs' uses.
        let memories = unsafe { [vulkan.share(&ctx, &buffer)?, vulkan.share(&ctx, &image)?] };
        println!("{size:?} on {}, medians in ms", ctx.device().name()?);

        let mut words = memories[0].map_buffer::<u32>(&stream, 0, len)?;
        bench.compare("buffer", Shared::Buffer(buffer.raw, 4 * len as u64), &mut |[
            written,
            changed,
        ]| {
            stream.wait_semaphore(written, &mut words)?;
            kernels.change_words(&stream, &mut words)?;
            stream.signal_semaphore(changed, &mut words)
        })?;

        let array = memories[1].map_array::<[u8; 4]>(
            0,
            &shape,
            &ImageOptions::new().color_attachment(true),
        )?;
        let mut surface = array.create_surface()?;
        bench.compare("image", Shared::Image(image.raw, size), &mut |[written, changed]| {
            stream.wait_semaphore(written, &array)?;
            // SAFETY: the surface has that size, and texels of 4 bytes.
            unsafe { kernels.change_texels(&stream, &mut surface, size)? };
            stream.signal_semaphore(changed, &array)
        })?;
    }
    Ok(())
}

struct Bench<'a> {
    vulkan: &'a Vulkan,
    ctx: &'a Context,
    stream: &'a Stream,
    kernels: &'a Kernels,
    len: usize,
}

impl Bench<'_> {
    fn compare(&self, name: &str, frame: Shared, change: Change<'_>) -> Result<()> {
        let (Self { vulkan, ctx, stream, kernels, len }, bytes) = (self, 4 * self.len as u64);
        let (screen, trip) = (vulkan.shared_buffer(bytes, true)?.raw, vulkan.host_buffer(bytes)?);
        let (semaphore, result) =
            (vulkan.shared_semaphore(vk::SemaphoreType::TIMELINE)?, vulkan.host_buffer(bytes)?);
        // SAFETY: the timeline's values grow. The mapping has that many words and lasts as long as `vulkan`, and the
        // host waits between the two APIs' uses of it.
        let (timeline, mut pinned) = unsafe {
            let start = vulkan.device.map_memory(trip.memory, 0, bytes, Default::default())?;
            // At its best, the trip has no copy on the host: Vulkan's own host memory is pinned for CUDA.
            let pinned =
                ctx.register_owner(std::slice::from_raw_parts_mut(start.cast::<u32>(), *len));
            (
                ctx.import_timeline_semaphore(vulkan.export_semaphore(semaphore)?)?,
                pinned.map_err(Refused::into_error)?,
            )
        };
        let mut words = stream.alloc::<u32>(*len)?;
        let check = || {
            vulkan.submit(None, None, |commands| {
                _ = commands.copy_out(Shared::Buffer(screen, bytes), result.raw)
            })?;
            check_frame(ROUNDS, &vulkan.read(&result)?)
        };

        let shared = self.median(|number| {
            let values @ [written, changed] = [0, 1].map(|turn| 2 * u64::from(number) + turn);
            vulkan.submit(None, Some((semaphore, written)), |commands| {
                _ = commands.fill(frame, number).release(frame)
            })?;
            change(values.map(|value| timeline.at(value)))?;
            vulkan.submit(Some((semaphore, changed)), None, |commands| {
                _ = commands.acquire(frame).copy_out(frame, screen)
            })
        })?;
        check()?;
        let alone = self.median(|number| {
            vulkan.submit(None, None, |commands| {
                _ = commands.fill(frame, number).copy_out(frame, screen)
            })
        })?;
        let through_host = self.median(|number| {
            vulkan.submit(None, None, |commands| {
                _ = commands.fill(frame, number).copy_out(frame, trip.raw)
            })?;
            vulkan.finish()?;
            stream.copy(&pinned, &mut words)?;
            kernels.change_words(stream, &mut words)?;
            stream.copy(&words, &mut pinned)?;
            stream.synchronize()?;
            vulkan.submit(None, None, |commands| {
                _ = commands.copy_in(trip.raw, frame).copy_out(frame, screen)
            })
        })?;
        check()?;
        let ratio = through_host / shared;
        println!(
            "  {name:6} Vulkan alone {alone:.3}, shared {shared:.3}, through the host {through_host:.3} ({ratio:.1}x)"
        );
        Ok(())
    }

    /// Times each frame until Vulkan has finished it.
    fn median(&self, mut run: impl FnMut(u32) -> Result<()>) -> Result<f64> {
        let time = |number| {
            let start = Instant::now();
            run(number)
                .and_then(|()| self.vulkan.finish())
                .map(|()| start.elapsed().as_secs_f64() * 1e3)
        };
        let mut times = (1..=ROUNDS).map(time).collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        Ok(times[times.len() / 2])
    }
}

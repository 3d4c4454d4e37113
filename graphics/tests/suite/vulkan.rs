use std::os::fd::OwnedFd;

use anyhow::Result;
use ash::vk;
use cudrive::interop::graphics::{ExternalHandle, ImageOptions, TimelineSemaphore};
use cudrive::{Context, DeviceSlice, ErrorKind, GraphCache, NodeKind, Stream, Uuid};
use graphics::vulkan::{Allocated, Shared, Vulkan};
use graphics::{Kernels, check_frame, run_frames};

use crate::{SIZE, WORDS, fails, on_gpu};

const BYTES: u64 = 4 * WORDS as u64;

/// The fields are in the order in which they must be dropped.
struct Both {
    ctx: Context,
    stream: Stream,
    kernels: Kernels,
    timeline: TimelineSemaphore,
    semaphore: vk::Semaphore,
    result: Allocated<vk::Buffer>,
    vulkan: Vulkan,
}

fn with_both(test: impl FnOnce(&Both) -> Result<()>) {
    on_gpu(|| {
        let vulkan = Vulkan::new()?;
        let (ctx, semaphore) =
            (vulkan.open_context()?, vulkan.shared_semaphore(vk::SemaphoreType::TIMELINE)?);
        // SAFETY: the tests' values grow.
        let timeline =
            unsafe { ctx.import_timeline_semaphore(vulkan.export_semaphore(semaphore)?)? };
        let (stream, kernels, result) =
            (ctx.create_stream()?, Kernels::load(&ctx)?, vulkan.host_buffer(BYTES)?);
        test(&Both { ctx, stream, kernels, timeline, semaphore, result, vulkan })
    });
}

impl Both {
    fn buffer(&self, is_dedicated: bool) -> Result<(Shared, DeviceSlice<u32>)> {
        let buffer = self.vulkan.shared_buffer(BYTES, is_dedicated)?;
        // SAFETY: the tests order the uses.
        let memory = unsafe { self.vulkan.share(&self.ctx, &buffer)? };
        Ok((Shared::Buffer(buffer.raw, BYTES), memory.map_buffer(&self.stream, 0, WORDS)?))
    }

    /// One frame, in which `change` must wait for the first point and signal the second.
    fn frame(
        &self,
        shared: Shared,
        frame: u32,
        [written, changed]: [(vk::Semaphore, u64); 2],
        change: impl FnOnce() -> cudrive::Result<()>,
    ) -> Result<Vec<u32>> {
        self.vulkan.submit(None, Some(written), |commands| {
            _ = commands.fill(shared, frame).release(shared)
        })?;
        change()?;
        self.vulkan.submit(Some(changed), None, |commands| {
            _ = commands.acquire(shared).copy_out(shared, self.result.raw)
        })?;
        self.vulkan.read(&self.result)
    }

    /// `change` gets the timeline's values to wait for and to signal.
    fn run_frames(
        &self,
        shared: Shared,
        mut change: impl FnMut(u64, u64) -> cudrive::Result<()>,
    ) -> Result<()> {
        run_frames(&self.ctx, |frame| {
            let values = [0, 1].map(|turn| 2 * u64::from(frame) + turn);
            self.frame(shared, frame, values.map(|value| (self.semaphore, value)), || {
                change(values[0], values[1])
            })
        })
    }
}

#[test]
fn a_dedicated_buffer_is_waited_for_changed_and_signaled_on_three_streams() {
    with_both(|it| {
        let ((shared, mut words), [second, third]) =
            (it.buffer(true)?, [it.ctx.create_stream()?, it.ctx.create_stream()?]);
        it.run_frames(shared, |written, changed| {
            it.stream.wait_semaphore(it.timeline.at(written), &words)?;
            it.kernels.change_words(&second, &mut words)?;
            third.signal_semaphore(it.timeline.at(changed), &words)
        })
    });
}

fn change_an_image(is_dedicated: bool) {
    with_both(|it| {
        let image = it.vulkan.shared_image(SIZE, is_dedicated)?;
        // SAFETY: the timeline orders the uses.
        let memory = unsafe { it.vulkan.share(&it.ctx, &image)? };
        let options = ImageOptions::new().color_attachment(true);
        let array = memory.map_array::<[u8; 4]>(0, &SIZE.map(|side| side as usize), &options)?;
        let mut surface = array.create_surface()?;
        drop(memory);
        it.run_frames(Shared::Image(image.raw, SIZE), |written, changed| {
            it.stream.wait_semaphore(it.timeline.at(written), &array)?;
            // SAFETY: the surface has that size, and texels of 4 bytes.
            unsafe { it.kernels.change_texels(&it.stream, &mut surface, SIZE)? };
            it.stream.signal_semaphore(it.timeline.at(changed), &array)
        })
    });
}

#[test]
fn an_image_is_an_array() {
    change_an_image(false);
}

#[test]
fn a_dedicated_image_is_an_array() {
    change_an_image(true);
}

#[test]
fn binary_semaphores_order_direct_work_and_replays() {
    with_both(|it| {
        let (shared, mut words) = it.buffer(false)?;
        let raw = [
            it.vulkan.shared_semaphore(vk::SemaphoreType::BINARY)?,
            it.vulkan.shared_semaphore(vk::SemaphoreType::BINARY)?,
        ];
        let import = |raw| {
            // SAFETY: each signal is submitted before its wait.
            anyhow::Ok(unsafe { it.ctx.import_binary_semaphore(it.vulkan.export_semaphore(raw)?)? })
        };
        let (written, changed) = (import(raw[0])?, import(raw[1])?);
        let mut change = || {
            it.stream.wait_semaphore(&written, &mut words)?;
            it.kernels.change_words(&it.stream, &mut words)?;
            it.stream.signal_semaphore(&changed, &mut words)
        };
        let mut exec = it.stream.capture(&mut change)?.instantiate()?;
        run_frames(&it.ctx, |frame| {
            let change = || match frame % 3 {
                0 => change(),
                // SAFETY: the kernel is right for any values.
                _ => unsafe { exec.launch(&it.stream) },
            };
            it.frame(shared, frame, raw.map(|raw| (raw, 0)), change)
        })
    });
}

#[test]
fn a_replay_takes_new_values_of_a_timeline() {
    with_both(|it| {
        let ((shared, mut words), mut nodes) = (it.buffer(false)?, Vec::new());
        let graph = it.stream.capture(|| {
            it.stream.wait_semaphore(it.timeline.at(0), &mut words)?;
            nodes.push(it.stream.last_captured_node()?);
            it.kernels.change_words(&it.stream, &mut words)?;
            it.stream.signal_semaphore(it.timeline.at(0), &mut words)?;
            it.stream.last_captured_node().map(|node| nodes.push(node))
        })?;
        assert_eq!(
            [graph.node_kind(nodes[0])?, graph.node_kind(nodes[1])?],
            [NodeKind::SemaphoreWait, NodeKind::SemaphoreSignal]
        );
        let mut exec = graph.instantiate()?;
        drop((graph, words));
        it.run_frames(shared, |written, changed| {
            exec.set_semaphore(nodes[0], it.timeline.at(written))?;
            exec.set_semaphore(nodes[1], it.timeline.at(changed))?;
            // SAFETY: the kernel is right for any values.
            unsafe { exec.launch(&it.stream) }
        })
    });
}

#[test]
fn an_update_takes_the_values_of_a_new_capture() {
    with_both(|it| {
        let (shared, mut words) = it.buffer(false)?;
        let mut capture = |written, changed| {
            it.stream.capture(|| {
                it.stream.wait_semaphore(it.timeline.at(written), &mut words)?;
                it.kernels.change_words(&it.stream, &mut words)?;
                it.stream.signal_semaphore(it.timeline.at(changed), &mut words)
            })
        };
        let mut exec = capture(0, 0)?.instantiate()?;
        it.run_frames(shared, |written, changed| {
            exec.update(&capture(written, changed)?)?;
            // SAFETY: the kernel is right for any values.
            unsafe { exec.launch(&it.stream) }
        })
    });
}

#[test]
fn a_step_runs_its_graphs_between_the_semaphores() {
    with_both(|it| {
        let ((shared, mut words), mut cache) = (it.buffer(false)?, GraphCache::new());
        let mut other = it.stream.zeros::<u32>(1)?;
        it.run_frames(shared, |written, changed| {
            let step = || {
                it.stream.wait_semaphore(it.timeline.at(written), &mut words)?;
                (0..20).try_for_each(|_| it.kernels.change_words(&it.stream, &mut other))?;
                it.kernels.change_words(&it.stream, &mut words)?;
                it.stream.signal_semaphore(it.timeline.at(changed), &mut words)
            };
            // SAFETY: no other code uses the stream.
            unsafe { cache.run(&it.stream, step) }
        })?;
        assert!(cache.stats().replayed > 9000, "{:?}", cache.stats());
        Ok(())
    });
}

#[test]
fn nothing_waits_on_the_host_and_enqueued_work_keeps_what_is_dropped() {
    with_both(|it| {
        let (shared, mut words) = it.buffer(false)?;
        // SAFETY: the values grow.
        let timeline =
            unsafe { it.ctx.import_timeline_semaphore(it.vulkan.export_semaphore(it.semaphore)?)? };
        let idle = it.buffer(true)?;
        it.stream.wait_semaphore(timeline.at(1), &mut words)?;
        it.kernels.change_words(&it.stream, &mut words)?;
        it.stream.signal_semaphore(timeline.at(2), &mut words)?;
        drop((words, timeline, idle));
        std::thread::sleep(std::time::Duration::from_millis(50));
        let was_done = it.stream.is_done()?;
        check_frame(7, &it.frame(shared, 7, [(it.semaphore, 1), (it.semaphore, 2)], || Ok(()))?)?;
        assert!(!was_done);
        Ok(it.stream.synchronize()?)
    });
}

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn imports_leave_no_descriptor_and_no_memory_even_if_dropped_in_a_capture() {
    with_both(|it| {
        let (image, mut words) = (it.vulkan.shared_image(SIZE, false)?, it.stream.zeros::<u32>(1)?);
        let mut round = || {
            // SAFETY: nothing uses the memory or the semaphore.
            let (memory, timeline) = unsafe {
                (
                    it.vulkan.share(&it.ctx, &image)?,
                    it.ctx.import_timeline_semaphore(it.vulkan.export_semaphore(it.semaphore)?)?,
                )
            };
            let array = memory.map_array::<u32>(0, &[8, 8], &ImageOptions::new())?;
            let all = (memory.map_buffer::<u8>(&it.stream, 1, 1)?, array, memory, timeline);
            let graph = it.stream.capture(|| {
                drop(all);
                it.kernels.change_words(&it.stream, &mut words)
            })?;
            assert_eq!(graph.nodes()?.len(), 1);
            it.ctx.synchronize()?;
            anyhow::Ok((open_descriptors(), it.ctx.memory_info()?.free))
        };
        let first = round()?;
        (0..50).try_for_each(|_| round().map(|found| assert_eq!(found, first)))
    });
}

#[test]
fn a_failed_import_says_why_and_closes_its_descriptor() {
    with_both(|it| {
        let (buffer, uuid) = (it.vulkan.shared_buffer(4 << 20, false)?, it.vulkan.uuid());
        let memory =
            |uuid| ExternalHandle::opaque_fd(it.vulkan.memory_fd(buffer.memory).unwrap(), uuid);
        let file = || {
            ExternalHandle::opaque_fd(
                OwnedFd::from(std::fs::File::open("/dev/null").unwrap()),
                uuid,
            )
        };
        drop(memory(uuid));
        let before = open_descriptors();
        // SAFETY: each is refused.
        unsafe {
            fails(
                it.ctx.import_memory(memory(Uuid::from_bytes([1; 16])), 4 << 20),
                ErrorKind::WrongContext,
                "another GPU",
            );
            fails(
                it.ctx.import_memory(file(), 4 << 20),
                ErrorKind::InvalidInput,
                "must be an allocation",
            );
            fails(
                it.ctx.import_timeline_semaphore(file()),
                ErrorKind::InvalidInput,
                "must be a semaphore",
            );
        }
        assert_eq!(open_descriptors(), before);
        Ok(())
    });
}

#[test]
fn nothing_is_mapped_beyond_the_allocation() {
    with_both(|it| {
        let buffer = it.vulkan.shared_buffer(4 << 20, false)?;
        // SAFETY: nothing uses the memory.
        let memory = unsafe { it.vulkan.share(&it.ctx, &buffer)? };
        let options = &ImageOptions::new();
        let handle =
            ExternalHandle::opaque_fd(it.vulkan.memory_fd(buffer.memory)?, it.vulkan.uuid());
        // SAFETY: nothing of it can be mapped.
        let too_large = unsafe { it.ctx.import_memory(handle, 8 << 20)? };
        fails(
            too_large.map_buffer::<u8>(&it.stream, 0, 1),
            ErrorKind::InvalidInput,
            "imported as 8388608",
        );
        fails(memory.map_buffer::<u32>(&it.stream, 4, 1 << 20), ErrorKind::InvalidInput, "beyond");
        fails(
            memory.map_array::<u32>(0, &[1025, 1024], options),
            ErrorKind::InvalidInput,
            "beyond",
        );
        // Its texels would fit, but not with the padding of its tiles.
        fails(
            memory.map_array::<u32>(0, &[1025, 1023], options),
            ErrorKind::InvalidInput,
            "allocation",
        );
        Ok(())
    });
}

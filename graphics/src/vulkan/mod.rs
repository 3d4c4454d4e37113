//! A Vulkan device through ash, with one queue.

mod commands;
mod export;

use std::cell::RefCell;
use std::ops::Deref;

use anyhow::{Context, Result};
use ash::vk;

pub use self::commands::{Commands, Shared};
pub use self::export::{Allocated, EXTENSIONS, Exporter};

pub(crate) const NVIDIA: u32 = 0x10de;
/// NVIDIA's first queue family does everything.
const FAMILY: u32 = 0;
const LONGEST_WAIT_NS: u64 = 10_000_000_000;

/// A semaphore and its value, which a binary semaphore ignores.
pub type Point = (vk::Semaphore, u64);

/// The fields are in the order in which they must be dropped.
pub struct Vulkan {
    exporter: Exporter,
    queue: vk::Queue,
    pool: vk::CommandPool,
    fence: vk::Fence,
    submitted: RefCell<Vec<vk::CommandBuffer>>,
    _device: Handles,
}

struct Handles(
    ash::Device,
    ash::Instance,
    #[allow(dead_code, reason = "it keeps the loader")] ash::Entry,
);

impl Vulkan {
    /// Opens the first of NVIDIA's GPUs.
    pub fn new() -> Result<Self> {
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(FAMILY)
            .queue_priorities(&[1.0])];
        let extensions = EXTENSIONS.map(|name| name.as_ptr());
        let mut features = vk::PhysicalDeviceVulkan12Features::default().timeline_semaphore(true);
        let info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions)
            .push_next(&mut features);
        // SAFETY: the descriptions are valid, and the fields' order keeps the device for its objects.
        unsafe {
            let entry = ash::Entry::load().context("cannot load Vulkan")?;
            let instance = entry.create_instance(
                &vk::InstanceCreateInfo::default().application_info(&application),
                None,
            )?;
            let is_nvidia =
                |&one: &_| instance.get_physical_device_properties(one).vendor_id == NVIDIA;
            let physical = instance.enumerate_physical_devices()?.into_iter().find(is_nvidia);
            let physical = physical.context("Vulkan sees no GPU of NVIDIA's")?;
            let device = instance.create_device(physical, &info, None)?;
            let exporter = Exporter::new(&instance, physical, &device);
            let pool = device.create_command_pool(
                &vk::CommandPoolCreateInfo::default().queue_family_index(FAMILY),
                None,
            )?;
            exporter.on_drop(move |device| device.destroy_command_pool(pool, None));
            let fence = device.create_fence(&vk::FenceCreateInfo::default(), None)?;
            exporter.on_drop(move |device| device.destroy_fence(fence, None));
            let (queue, submitted) = (device.get_device_queue(FAMILY, 0), RefCell::default());
            Ok(Self {
                exporter,
                queue,
                pool,
                fence,
                submitted,
                _device: Handles(device, instance, entry),
            })
        }
    }

    /// Submits the commands that `record` records. The host does not wait.
    pub fn submit(
        &self,
        wait: Option<Point>,
        signal: Option<Point>,
        record: impl FnOnce(&Commands<'_>),
    ) -> Result<()> {
        let [(waits, waited), (signals, signaled)]: [(Vec<_>, Vec<_>); 2] =
            [wait, signal].map(|point| point.into_iter().unzip());
        let mut values = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(&waited)
            .signal_semaphore_values(&signaled);
        let stages = vec![vk::PipelineStageFlags::ALL_COMMANDS; waits.len()];
        let one = vk::CommandBufferAllocateInfo::default()
            .command_pool(self.pool)
            .command_buffer_count(1);
        // SAFETY: the buffer is new, and is freed only once the queue is idle.
        unsafe {
            let buffers = self.device.allocate_command_buffers(&one)?;
            self.device.begin_command_buffer(buffers[0], &vk::CommandBufferBeginInfo::default())?;
            record(&Commands { device: &self.device, raw: buffers[0] });
            self.device.end_command_buffer(buffers[0])?;
            self.submitted.borrow_mut().push(buffers[0]);
            let info = vk::SubmitInfo::default()
                .push_next(&mut values)
                .wait_semaphores(&waits)
                .wait_dst_stage_mask(&stages)
                .signal_semaphores(&signals)
                .command_buffers(&buffers);
            Ok(self.device.queue_submit(self.queue, &[info], vk::Fence::null())?)
        }
    }

    /// Blocks until all that was submitted has finished, for at most ten seconds.
    pub fn finish(&self) -> Result<()> {
        // SAFETY: the fence is not in use, and follows all of the command buffers.
        unsafe {
            self.device.queue_submit(self.queue, &[], self.fence)?;
            self.device.wait_for_fences(&[self.fence], true, LONGEST_WAIT_NS)?;
            self.device.reset_fences(&[self.fence])?;
            let finished = self.submitted.take();
            if !finished.is_empty() {
                self.device.free_command_buffers(self.pool, &finished);
            }
        }
        Ok(())
    }

    /// Waits, and returns the words of a [`host_buffer`](Exporter::host_buffer).
    pub fn read(&self, buffer: &Allocated<vk::Buffer>) -> Result<Vec<u32>> {
        self.finish()?;
        // SAFETY: the memory is coherent and has that many bytes, and the device has finished with it.
        unsafe {
            let start =
                self.device.map_memory(buffer.memory, 0, buffer.bytes, Default::default())?;
            let words =
                std::slice::from_raw_parts(start.cast(), buffer.bytes as usize / 4).to_vec();
            self.device.unmap_memory(buffer.memory);
            Ok(words)
        }
    }
}

impl Deref for Vulkan {
    type Target = Exporter;

    fn deref(&self) -> &Exporter {
        &self.exporter
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        // SAFETY: the exporter has destroyed the device's objects.
        unsafe {
            self.0.destroy_device(None);
            self.1.destroy_instance(None);
        }
    }
}

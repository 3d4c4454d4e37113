//! A wgpu device on Vulkan. wgpu cannot export, so shared objects are made with ash and handed to it.

use anyhow::{Context, Result};
use ash::vk;
use cudrive::DeviceSlice;
use cudrive::interop::graphics::TimelineSemaphore;
use wgpu::hal::api::Vulkan;

use crate::vulkan::{EXTENSIONS, Exporter, NVIDIA};

/// The fields are in the order in which they must be dropped.
pub struct WebGpu {
    pub exporter: Exporter,
    pub queue: wgpu::Queue,
    pub device: wgpu::Device,
    timeline: vk::Semaphore,
}

impl WebGpu {
    /// Opens the first of NVIDIA's GPUs, with one timeline semaphore.
    pub fn new() -> Result<Self> {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
        let adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::VULKAN));
        let adapter = adapters.iter().find(|adapter| adapter.get_info().vendor == NVIDIA);
        let adapter = adapter.context("wgpu sees no GPU of NVIDIA's")?;
        let wanted = wgpu::DeviceDescriptor::default();
        // SAFETY: the device is this adapter's, has more extensions than wgpu asked for, and outlives the exporter.
        let (exporter, (device, queue)) = unsafe {
            let raw = adapter.as_hal::<Vulkan>().context("the adapter is not Vulkan's")?;
            let open = raw.open_with_callback(
                wanted.required_features,
                &wanted.required_limits,
                &wanted.memory_hints,
                Some(Box::new(|args| {
                    args.extensions.retain(|name| !EXTENSIONS.contains(name));
                    args.extensions.extend(EXTENSIONS);
                })),
            )?;
            let instance = raw.shared_instance().raw_instance();
            let exporter =
                Exporter::new(instance, raw.raw_physical_device(), open.device.raw_device());
            (exporter, adapter.create_device_from_hal(open, &wanted)?)
        };
        let timeline = exporter.shared_semaphore(vk::SemaphoreType::TIMELINE)?;
        Ok(Self { exporter, queue, device, timeline })
    }

    /// Returns the semaphore that [`submit`](Self::submit) waits for and signals.
    ///
    /// # Safety
    /// Each signal raises the count.
    pub unsafe fn share_timeline(&self, ctx: &cudrive::Context) -> Result<TimelineSemaphore> {
        // SAFETY: it is a timeline semaphore, and the caller vouches for the signals.
        Ok(unsafe {
            ctx.import_timeline_semaphore(self.exporter.export_semaphore(self.timeline)?)
        }?)
    }

    /// Returns one buffer of `len` elements, as wgpu sees it and as cudrive does.
    ///
    /// # Safety
    /// The caller orders the two APIs' uses, and drops wgpu's buffer before `self`.
    pub unsafe fn shared_buffer<T: bytemuck::Pod>(
        &self,
        stream: &cudrive::Stream,
        len: usize,
    ) -> Result<(wgpu::Buffer, DeviceSlice<T>)> {
        let size = (len * size_of::<T>()) as u64;
        let buffer = self.exporter.shared_buffer(size, true)?;
        let usage = wgpu::BufferUsages::COPY_SRC
            | wgpu::BufferUsages::COPY_DST
            | wgpu::BufferUsages::STORAGE;
        let description =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        // SAFETY: the description fits the buffer, which the exporter destroys. The caller orders its uses.
        unsafe {
            let raw =
                wgpu::hal::vulkan::Buffer::from_raw_externally_owned(buffer.raw, Box::new(|| ()));
            let slice =
                self.exporter.share(stream.context(), &buffer)?.map_buffer(stream, 0, len)?;
            Ok((self.device.create_buffer_from_hal::<Vulkan>(raw, &description), slice))
        }
    }

    /// Submits commands that start once the timeline has reached `wait`, and then raise it to `signal`.
    pub fn submit(
        &self,
        wait: u64,
        signal: u64,
        record: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<()> {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        record(&mut encoder);
        // SAFETY: the semaphore outlives the submission.
        let raw = unsafe { self.queue.as_hal::<Vulkan>() }.context("the queue is not Vulkan's")?;
        raw.add_wait_semaphore(self.timeline, Some(wait), vk::PipelineStageFlags::ALL_COMMANDS);
        raw.add_signal_semaphore(self.timeline, Some(signal));
        drop(raw);
        self.queue.submit([encoder.finish()]);
        Ok(())
    }

    /// Creates a buffer for [`read`](Self::read).
    pub fn host_buffer(&self, size: u64) -> wgpu::Buffer {
        let usage = wgpu::BufferUsages::COPY_DST | wgpu::BufferUsages::MAP_READ;
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: false,
        })
    }

    /// Waits for the queue, and returns the buffer's words.
    pub fn read(&self, buffer: &wgpu::Buffer) -> Result<Vec<u32>> {
        buffer.map_async(wgpu::MapMode::Read, .., drop);
        self.device.poll(wgpu::PollType::wait_indefinitely())?;
        let words = bytemuck::cast_slice(&buffer.get_mapped_range(..)?).to_vec();
        buffer.unmap();
        Ok(words)
    }
}

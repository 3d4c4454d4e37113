//! The commands that write and read a frame.

use ash::vk;

use super::FAMILY;

const WHOLE_IMAGE: vk::ImageSubresourceRange = vk::ImageSubresourceRange {
    aspect_mask: vk::ImageAspectFlags::COLOR,
    base_mip_level: 0,
    level_count: 1,
    base_array_layer: 0,
    layer_count: 1,
};
const GENERAL: vk::ImageLayout = vk::ImageLayout::GENERAL;

/// A command buffer that is being recorded. The objects in its commands must be live, and large enough.
pub struct Commands<'a> {
    pub(super) device: &'a ash::Device,
    pub(super) raw: vk::CommandBuffer,
}

/// A buffer and the bytes to use of it, or an image and its size.
#[derive(Clone, Copy)]
pub enum Shared {
    Buffer(vk::Buffer, u64),
    Image(vk::Image, [u32; 2]),
}

impl Commands<'_> {
    /// Discards the contents, and sets every word to `word`.
    pub fn fill(&self, target: Shared, word: u32) -> &Self {
        self.barrier(target, vk::ImageLayout::UNDEFINED, [FAMILY; 2]);
        let color = vk::ClearColorValue { uint32: word.to_le_bytes().map(u32::from) };
        // SAFETY: the buffer is recording.
        unsafe {
            match target {
                Shared::Buffer(raw, bytes) => {
                    self.device.cmd_fill_buffer(self.raw, raw, 0, bytes, word)
                }
                Shared::Image(raw, _) => self.device.cmd_clear_color_image(
                    self.raw,
                    raw,
                    GENERAL,
                    &color,
                    &[WHOLE_IMAGE],
                ),
            }
        }
        self.barrier(target, GENERAL, [FAMILY; 2])
    }

    pub fn copy_out(&self, source: Shared, to: vk::Buffer) -> &Self {
        // SAFETY: the buffer is recording.
        unsafe {
            match source {
                Shared::Buffer(raw, bytes) => self.device.cmd_copy_buffer(
                    self.raw,
                    raw,
                    to,
                    &[vk::BufferCopy::default().size(bytes)],
                ),
                Shared::Image(raw, size) => self.device.cmd_copy_image_to_buffer(
                    self.raw,
                    raw,
                    GENERAL,
                    to,
                    &[all_texels(size)],
                ),
            }
        }
        self.barrier(Shared::Buffer(to, vk::WHOLE_SIZE), GENERAL, [FAMILY; 2])
    }

    pub fn copy_in(&self, from: vk::Buffer, target: Shared) -> &Self {
        // SAFETY: the buffer is recording.
        unsafe {
            match target {
                Shared::Buffer(raw, bytes) => self.device.cmd_copy_buffer(
                    self.raw,
                    from,
                    raw,
                    &[vk::BufferCopy::default().size(bytes)],
                ),
                Shared::Image(raw, size) => self.device.cmd_copy_buffer_to_image(
                    self.raw,
                    from,
                    raw,
                    GENERAL,
                    &[all_texels(size)],
                ),
            }
        }
        self.barrier(target, GENERAL, [FAMILY; 2])
    }

    /// Hands `object` to CUDA. The submission must signal a semaphore.
    pub fn release(&self, object: Shared) -> &Self {
        self.barrier(object, GENERAL, [FAMILY, vk::QUEUE_FAMILY_EXTERNAL])
    }

    /// Takes `object` back from CUDA. The submission must wait for a semaphore.
    pub fn acquire(&self, object: Shared) -> &Self {
        self.barrier(object, GENERAL, [vk::QUEUE_FAMILY_EXTERNAL, FAMILY])
    }

    fn barrier(&self, object: Shared, layout: vk::ImageLayout, [from, to]: [u32; 2]) -> &Self {
        let (before, after) = (
            vk::AccessFlags::MEMORY_WRITE,
            vk::AccessFlags::MEMORY_READ | vk::AccessFlags::MEMORY_WRITE,
        );
        let (mut buffers, mut images) = (Vec::new(), Vec::new());
        match object {
            Shared::Buffer(buffer, size) => buffers.push(vk::BufferMemoryBarrier {
                src_access_mask: before,
                dst_access_mask: after,
                src_queue_family_index: from,
                dst_queue_family_index: to,
                buffer,
                size,
                ..Default::default()
            }),
            Shared::Image(image, _) => images.push(vk::ImageMemoryBarrier {
                src_access_mask: before,
                dst_access_mask: after,
                old_layout: layout,
                new_layout: GENERAL,
                src_queue_family_index: from,
                dst_queue_family_index: to,
                image,
                subresource_range: WHOLE_IMAGE,
                ..Default::default()
            }),
        }
        let (all, host) = (vk::PipelineStageFlags::ALL_COMMANDS, vk::PipelineStageFlags::HOST);
        let later = if from == to { all | host } else { all };
        // SAFETY: the buffer is recording.
        unsafe {
            self.device.cmd_pipeline_barrier(
                self.raw,
                all,
                later,
                Default::default(),
                &[],
                &buffers,
                &images,
            )
        };
        self
    }
}

fn all_texels([width, height]: [u32; 2]) -> vk::BufferImageCopy {
    let layers = vk::ImageSubresourceLayers::default()
        .aspect_mask(vk::ImageAspectFlags::COLOR)
        .layer_count(1);
    vk::BufferImageCopy::default().image_subresource(layers).image_extent(vk::Extent3D {
        width,
        height,
        depth: 1,
    })
}

//! Creating Vulkan's objects so that they can be exported, and exporting them.

use std::cell::RefCell;
use std::os::fd::{FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use ash::{khr, vk};
use cudrive::Uuid;
use cudrive::interop::graphics::{ExternalHandle, ExternalMemory};

const MEMORY_FD: vk::ExternalMemoryHandleTypeFlags = vk::ExternalMemoryHandleTypeFlags::OPAQUE_FD;
const SEMAPHORE_FD: vk::ExternalSemaphoreHandleTypeFlags =
    vk::ExternalSemaphoreHandleTypeFlags::OPAQUE_FD;

/// The device extensions that an [`Exporter`] needs.
pub const EXTENSIONS: [&std::ffi::CStr; 2] =
    [khr::external_memory_fd::NAME, khr::external_semaphore_fd::NAME];

type Destroy = Box<dyn FnOnce(&ash::Device)>;

/// It destroys all that it has created when it is dropped.
pub struct Exporter {
    instance: ash::Instance,
    physical: vk::PhysicalDevice,
    pub device: ash::Device,
    created: RefCell<Vec<Destroy>>,
}

/// A buffer or an image, at the start of its own allocation.
#[derive(Clone, Copy)]
pub struct Allocated<T> {
    pub raw: T,
    pub memory: vk::DeviceMemory,
    pub bytes: u64,
    is_dedicated: bool,
}

impl Exporter {
    /// # Safety
    /// The device has the [`EXTENSIONS`] and timeline semaphores, and outlives the result.
    pub unsafe fn new(
        instance: &ash::Instance,
        physical: vk::PhysicalDevice,
        device: &ash::Device,
    ) -> Self {
        Self {
            instance: instance.clone(),
            physical,
            device: device.clone(),
            created: RefCell::default(),
        }
    }

    pub fn uuid(&self) -> Uuid {
        let mut id = vk::PhysicalDeviceIDProperties::default();
        let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut id);
        // SAFETY: the device is live.
        unsafe { self.instance.get_physical_device_properties2(self.physical, &mut properties) };
        Uuid::from_bytes(id.device_uuid)
    }

    /// Opens the GPU that the Vulkan device is on.
    pub fn open_context(&self) -> cudrive::Result<cudrive::Context> {
        cudrive::Context::new(cudrive::Device::from_uuid(self.uuid())?.ordinal())
    }

    pub fn shared_buffer(&self, bytes: u64, is_dedicated: bool) -> Result<Allocated<vk::Buffer>> {
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(MEMORY_FD);
        let (raw, needs) =
            self.create_buffer(bytes, vk::BufferCreateInfo::default().push_next(&mut external))?;
        let owner = is_dedicated.then(|| vk::MemoryDedicatedAllocateInfo::default().buffer(raw));
        let memory = self.allocate_shared(needs, owner)?;
        // SAFETY: both are new, and the memory meets the buffer's needs.
        unsafe { self.device.bind_buffer_memory(raw, memory, 0) }?;
        Ok(Allocated { raw, memory, bytes: needs.size, is_dedicated })
    }

    /// An image of `R8G8B8A8_UINT`, which can be a color attachment.
    pub fn shared_image(
        &self,
        [width, height]: [u32; 2],
        is_dedicated: bool,
    ) -> Result<Allocated<vk::Image>> {
        use vk::ImageUsageFlags as Usage;
        let mut external = vk::ExternalMemoryImageCreateInfo::default().handle_types(MEMORY_FD);
        let info = vk::ImageCreateInfo::default()
            .push_next(&mut external)
            .image_type(vk::ImageType::TYPE_2D)
            .format(vk::Format::R8G8B8A8_UINT)
            .extent(vk::Extent3D { width, height, depth: 1 })
            .mip_levels(1)
            .array_layers(1)
            .samples(vk::SampleCountFlags::TYPE_1)
            .usage(Usage::TRANSFER_SRC | Usage::TRANSFER_DST | Usage::COLOR_ATTACHMENT);
        // SAFETY: the description is valid, and the new memory meets the new image's needs.
        unsafe {
            let raw = self.device.create_image(&info, None)?;
            self.on_drop(move |device| device.destroy_image(raw, None));
            let needs = self.device.get_image_memory_requirements(raw);
            let owner = is_dedicated.then(|| vk::MemoryDedicatedAllocateInfo::default().image(raw));
            let memory = self.allocate_shared(needs, owner)?;
            self.device.bind_image_memory(raw, memory, 0)?;
            Ok(Allocated { raw, memory, bytes: needs.size, is_dedicated })
        }
    }

    /// A buffer in cached host memory, which is not exported.
    pub fn host_buffer(&self, bytes: u64) -> Result<Allocated<vk::Buffer>> {
        use vk::MemoryPropertyFlags as Flags;
        let (raw, needs) = self.create_buffer(bytes, vk::BufferCreateInfo::default())?;
        let flags = Flags::HOST_VISIBLE | Flags::HOST_COHERENT | Flags::HOST_CACHED;
        let memory = self.allocate(needs, flags, vk::MemoryAllocateInfo::default())?;
        // SAFETY: both are new, and the memory meets the buffer's needs.
        unsafe { self.device.bind_buffer_memory(raw, memory, 0) }?;
        Ok(Allocated { raw, memory, bytes, is_dedicated: false })
    }

    pub fn shared_semaphore(&self, kind: vk::SemaphoreType) -> Result<vk::Semaphore> {
        let mut export = vk::ExportSemaphoreCreateInfo::default().handle_types(SEMAPHORE_FD);
        let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(kind);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut export).push_next(&mut kind);
        // SAFETY: the description is valid.
        unsafe {
            let raw = self.device.create_semaphore(&info, None)?;
            self.on_drop(move |device| device.destroy_semaphore(raw, None));
            Ok(raw)
        }
    }

    pub fn memory_fd(&self, memory: vk::DeviceMemory) -> Result<OwnedFd> {
        let info = vk::MemoryGetFdInfoKHR::default().memory(memory).handle_type(MEMORY_FD);
        let extension = khr::external_memory_fd::Device::new(&self.instance, &self.device);
        // SAFETY: the memory can be exported, and the descriptor is new.
        Ok(unsafe { OwnedFd::from_raw_fd(extension.get_memory_fd(&info)?) })
    }

    /// # Safety
    /// The caller orders Vulkan's uses of the memory with cudrive's.
    pub unsafe fn share<T>(
        &self,
        ctx: &cudrive::Context,
        object: &Allocated<T>,
    ) -> Result<ExternalMemory> {
        let handle = ExternalHandle::opaque_fd(self.memory_fd(object.memory)?, self.uuid());
        // SAFETY: this is how the memory was allocated, and the caller orders its uses.
        Ok(unsafe {
            match object.is_dedicated {
                true => ctx.import_dedicated_memory(handle, object.bytes),
                false => ctx.import_memory(handle, object.bytes),
            }
        }?)
    }

    pub fn export_semaphore(&self, semaphore: vk::Semaphore) -> Result<ExternalHandle> {
        let info =
            vk::SemaphoreGetFdInfoKHR::default().semaphore(semaphore).handle_type(SEMAPHORE_FD);
        let extension = khr::external_semaphore_fd::Device::new(&self.instance, &self.device);
        // SAFETY: the semaphore can be exported, and the descriptor is new.
        let fd = unsafe { OwnedFd::from_raw_fd(extension.get_semaphore_fd(&info)?) };
        Ok(ExternalHandle::opaque_fd(fd, self.uuid()))
    }

    pub(super) fn on_drop(&self, destroy: impl FnOnce(&ash::Device) + 'static) {
        self.created.borrow_mut().push(Box::new(destroy));
    }

    fn create_buffer(
        &self,
        bytes: u64,
        info: vk::BufferCreateInfo<'_>,
    ) -> Result<(vk::Buffer, vk::MemoryRequirements)> {
        use vk::BufferUsageFlags as Usage;
        let info = info
            .size(bytes)
            .usage(Usage::TRANSFER_SRC | Usage::TRANSFER_DST | Usage::STORAGE_BUFFER);
        // SAFETY: the description is valid.
        unsafe {
            let raw = self.device.create_buffer(&info, None)?;
            self.on_drop(move |device| device.destroy_buffer(raw, None));
            Ok((raw, self.device.get_buffer_memory_requirements(raw)))
        }
    }

    fn allocate_shared(
        &self,
        needs: vk::MemoryRequirements,
        mut owner: Option<vk::MemoryDedicatedAllocateInfo<'_>>,
    ) -> Result<vk::DeviceMemory> {
        let mut export = vk::ExportMemoryAllocateInfo::default().handle_types(MEMORY_FD);
        let info = vk::MemoryAllocateInfo::default().push_next(&mut export);
        let info = owner.iter_mut().fold(info, |info, owner| info.push_next(owner));
        self.allocate(needs, vk::MemoryPropertyFlags::DEVICE_LOCAL, info)
    }

    fn allocate(
        &self,
        needs: vk::MemoryRequirements,
        flags: vk::MemoryPropertyFlags,
        info: vk::MemoryAllocateInfo<'_>,
    ) -> Result<vk::DeviceMemory> {
        // SAFETY: the device is live, and the type is one that `needs` allows.
        unsafe {
            let all = self.instance.get_physical_device_memory_properties(self.physical);
            let suits = |&index: &u32| {
                needs.memory_type_bits >> index & 1 == 1
                    && all.memory_types[index as usize].property_flags.contains(flags)
            };
            let index =
                (0..all.memory_type_count).find(suits).context("no type of memory suits")?;
            let memory = self.device.allocate_memory(
                &info.allocation_size(needs.size).memory_type_index(index),
                None,
            )?;
            self.on_drop(move |device| device.free_memory(memory, None));
            Ok(memory)
        }
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        // SAFETY: the device is live. If the wait fails, the device is lost and uses nothing.
        _ = unsafe { self.device.device_wait_idle() };
        self.created.take().into_iter().for_each(|destroy| destroy(&self.device));
    }
}

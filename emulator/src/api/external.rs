//! Importing a graphics API's memory and semaphores, and the arrays that are mapped from that memory.

use std::ffi::{c_int, c_uint};
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};

use cudrive_sys::*;

use super::Call;
use super::c_values::{Handle, Out, required};
use crate::machine::{
    ExternalMemory, Id, Image, Semaphore, Shared, Status, array_bytes, array_rows, fail,
};

impl Call {
    /// Passes on the object that `fd` stands for. The descriptor is closed if `import` succeeds.
    ///
    /// # Safety
    /// `fd` is negative, or the caller gives it up on success.
    unsafe fn import(
        &mut self,
        fd: c_int,
        import: impl FnOnce(&mut Self, Shared) -> Status,
    ) -> Status {
        // SAFETY: as the caller promises.
        let borrowed = (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) });
        let object = borrowed.and_then(|fd| self.graphics.exported_as(fd));
        import(self, object.ok_or_else(not_importable)?)?;
        // SAFETY: as the caller promises.
        drop(unsafe { OwnedFd::from_raw_fd(fd) });
        Ok(())
    }

    pub(super) unsafe fn cuImportExternalMemory(
        &mut self,
        memory: Out<CUexternalMemory>,
        description: Option<&CUDA_EXTERNAL_MEMORY_HANDLE_DESC>,
    ) -> Status {
        let (context, description) = (self.current()?, required(description)?);
        let size = description.size as usize;
        if description.type_ != CUexternalMemoryHandleType::CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD
        {
            return Err(only_descriptors());
        }
        let import = |call: &mut Self, object| match object {
            Shared::Memory(bytes) if bytes.device == context.device && size > 0 => {
                let imported = ExternalMemory { context, bytes, size };
                memory.set_handle(call.graphics.memories.add(imported))
            }
            _ => Err(not_importable()),
        };
        // SAFETY: the type says that this member is set, and the caller gives the descriptor up.
        unsafe { self.import(description.handle.fd, import) }
    }

    pub(super) unsafe fn cuImportExternalSemaphore(
        &mut self,
        semaphore: Out<CUexternalSemaphore>,
        description: Option<&CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC>,
    ) -> Status {
        use CUexternalSemaphoreHandleType as Type;
        let (context, description) = (self.current()?, required(description)?);
        let is_timeline = match description.type_ {
            Type::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD => false,
            Type::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_TIMELINE_SEMAPHORE_FD => true,
            _ => return Err(only_descriptors()),
        };
        let import = |call: &mut Self, object| match object {
            Shared::Semaphore(payload)
                if (payload.device, payload.is_timeline) == (context.device, is_timeline) =>
            {
                semaphore.set_handle(call.semaphores.add(Semaphore { context, payload }))
            }
            _ => Err(not_importable()),
        };
        // SAFETY: the type says that this member is set, and the caller gives the descriptor up.
        unsafe { self.import(description.handle.fd, import) }
    }

    pub(super) fn cuDestroyExternalMemory(&mut self, Handle(id): Handle) -> Status {
        self.take::<ExternalMemory>(id).map(drop)
    }

    fn map_external(&mut self, id: Id, offset: u64, bytes: usize) -> Status<u64> {
        self.check_capture_modes()?;
        let memory = self.get::<ExternalMemory>(id)?;
        let (context, lender, offset) = (memory.context, memory.bytes.clone(), offset as usize);
        if offset.saturating_add(bytes) > memory.size {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE, "the bytes lie beyond the imported size"));
        }
        self.memory.borrow(&lender, offset, bytes, context)
    }

    pub(super) fn cuExternalMemoryGetMappedBuffer(
        &mut self,
        address: Out<CUdeviceptr>,
        Handle(memory): Handle,
        description: Option<&CUDA_EXTERNAL_MEMORY_BUFFER_DESC>,
    ) -> Status {
        let description = required(description)?;
        address.set(self.map_external(memory, description.offset, description.size as usize)?)
    }

    pub(super) fn cuExternalMemoryGetMappedMipmappedArray(
        &mut self,
        levels: Out<CUmipmappedArray>,
        Handle(memory): Handle,
        description: Option<&CUDA_EXTERNAL_MEMORY_MIPMAPPED_ARRAY_DESC>,
    ) -> Status {
        let (context, all) = (self.current()?, required(description)?);
        if all.numLevels != 1 {
            return Err(fail!(CUDA_ERROR_NOT_SUPPORTED, "the emulator's arrays have one level"));
        }
        let address = self.map_external(memory, all.offset, array_bytes(&all.arrayDesc)?)?;
        levels.set_handle(self.graphics.images.add(Image {
            context,
            address,
            description: all.arrayDesc,
        }))
    }

    pub(super) fn cuMipmappedArrayGetLevel(
        &mut self,
        array: Out<CUarray>,
        Handle(id): Handle,
        level: c_uint,
    ) -> Status {
        self.get::<Image>(id)?;
        if level == 0 { array.set_handle(id) } else { Err(fail!(CUDA_ERROR_INVALID_VALUE)) }
    }

    pub(super) fn cuMipmappedArrayDestroy(&mut self, Handle(id): Handle) -> Status {
        let address = self.get::<Image>(id)?.address;
        self.cuMemFree_v2(address)?;
        self.graphics.images.remove(&id);
        Ok(())
    }

    pub(super) fn cuArray3DGetDescriptor_v2(
        &mut self,
        description: Out<CUDA_ARRAY3D_DESCRIPTOR>,
        Handle(id): Handle,
    ) -> Status {
        description.set(self.get::<Image>(id)?.description)
    }

    /// The same copy, with each array replaced by its block.
    pub(super) fn without_arrays(&mut self, mut copy: CUDA_MEMCPY3D) -> Status<CUDA_MEMCPY3D> {
        let p = &mut copy;
        for (kind, array, address, pitch, height) in [
            (&mut p.srcMemoryType, p.srcArray, &mut p.srcDevice, &mut p.srcPitch, &mut p.srcHeight),
            (&mut p.dstMemoryType, p.dstArray, &mut p.dstDevice, &mut p.dstPitch, &mut p.dstHeight),
        ] {
            if *kind == CUmemorytype::CU_MEMORYTYPE_ARRAY {
                let image = self.get::<Image>(array.addr())?;
                (*kind, *address) = (CUmemorytype::CU_MEMORYTYPE_DEVICE, image.address);
                (*pitch, *height) = array_rows(&image.description)?;
            }
        }
        Ok(copy)
    }
}

fn not_importable() -> crate::machine::Failure {
    fail!(CUDA_ERROR_UNKNOWN, "the descriptor is not such an object of this device")
}

fn only_descriptors() -> crate::machine::Failure {
    fail!(CUDA_ERROR_NOT_SUPPORTED, "the emulator imports only opaque descriptors")
}

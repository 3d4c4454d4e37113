//! Asking what an address belongs to.

use std::ffi::{c_uint, c_void};

use cudrive_sys::{CUdeviceptr, CUmemorytype, CUpointer_attribute as Attribute};

use super::Call;
use crate::machine::{Kind, Status, fail};

impl Call {
    /// An address that is not the driver's gives zeros.
    pub(super) unsafe fn cuPointerGetAttributes(
        &mut self,
        count: c_uint,
        attributes: *mut Attribute,
        values: *mut *mut c_void,
        address: CUdeviceptr,
    ) -> Status {
        let physical = self.memory.space.find(address).ok().map(|(mapping, _)| mapping.block);
        let block = self.memory.find(physical.unwrap_or(address), 1).ok().map(|(block, _)| &*block);
        // Physical memory outlasts its handle.
        let block = block.filter(|block| !block.is_released || physical.is_some());
        let memory_type = block.map_or(0, |block| match block.kind {
            Kind::Pinned => CUmemorytype::CU_MEMORYTYPE_HOST.0,
            _ => CUmemorytype::CU_MEMORYTYPE_DEVICE.0,
        });
        let pool =
            if let Some(Kind::Pooled(pool)) = block.map(|block| block.kind) { pool } else { 0 };
        for index in 0..count as usize {
            // SAFETY: the caller gives that many attributes, and room for each one's value.
            unsafe {
                let value = *values.add(index);
                match *attributes.add(index) {
                    Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE => {
                        value.cast::<u32>().write(memory_type)
                    }
                    Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => value
                        .cast::<i32>()
                        .write(block.map_or(-2, |block| block.context.device as i32)),
                    Attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE => {
                        value.cast::<usize>().write(pool)
                    }
                    Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED => value
                        .cast::<u32>()
                        .write(block.is_some_and(|block| block.kind == Kind::Managed).into()),
                    other => {
                        return Err(fail!(
                            CUDA_ERROR_NOT_SUPPORTED,
                            "the emulator does not implement {other:?}"
                        ));
                    }
                }
            }
        }
        Ok(())
    }
}

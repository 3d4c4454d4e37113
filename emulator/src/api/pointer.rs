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
        let block = self.memory.find(address, 1).ok().map(|(block, _)| &*block);
        let block = block.filter(|block| !block.is_released);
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

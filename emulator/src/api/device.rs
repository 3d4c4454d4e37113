//! The driver's start, and the devices' properties. Their limits are an H100's.

use std::ffi::{c_char, c_int, c_uint};

use cudrive_sys::{CUdevice, CUdevice_attribute, CUuuid};

use super::Call;
use super::c_values::{Out, Text, write_text};
use crate::DEVICE_NAME;
use crate::machine::{ContextSlot, MOST_WINDOW_BYTES, Pool, Status, fail};

pub(super) const MAX_THREADS: u32 = 1024;
pub(super) const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub(super) const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
pub(super) const SHARED_BYTES: usize = 48 << 10;
pub(super) const SHARED_BYTES_OPT_IN: usize = 227 << 10;
pub(super) const PERSISTING_BYTES: usize = 32_768_000;

impl Call {
    pub(super) fn device(&self, device: CUdevice) -> Status<usize> {
        let index = usize::try_from(device).ok().filter(|&index| index < self.config.devices);
        index.ok_or_else(|| fail!(CUDA_ERROR_INVALID_DEVICE))
    }

    pub(super) fn cuInit(&mut self, flags: c_uint) -> Status {
        match self.config.devices {
            _ if flags != 0 => return Err(fail!(CUDA_ERROR_INVALID_VALUE)),
            0 => return Err(fail!(CUDA_ERROR_NO_DEVICE)),
            _ => {}
        }
        for device in self.contexts.len()..self.config.devices {
            self.contexts.push(ContextSlot { device, ..ContextSlot::default() });
            self.memory.pools.add(Pool::new(device, true));
        }
        Ok(())
    }

    pub(super) fn cuDriverGetVersion(&mut self, version: Out<c_int>) -> Status {
        version.set(self.config.version as c_int)
    }

    pub(super) fn cuDeviceGetCount(&mut self, count: Out<c_int>) -> Status {
        count.set(self.config.devices as c_int)
    }

    pub(super) fn cuDeviceGet(&mut self, device: Out<CUdevice>, ordinal: c_int) -> Status {
        self.device(ordinal).and_then(|_| device.set(ordinal))
    }

    pub(super) unsafe fn cuDeviceGetName(
        &mut self,
        name: *mut c_char,
        len: c_int,
        device: CUdevice,
    ) -> Status {
        self.device(device)?;
        // SAFETY: the caller gives a buffer of `len` bytes.
        unsafe { write_text(name, len.max(0) as usize, DEVICE_NAME) }.map(drop)
    }

    pub(super) unsafe fn cuDeviceGetPCIBusId(
        &mut self,
        id: *mut c_char,
        len: c_int,
        device: CUdevice,
    ) -> Status {
        let text = format!("0000:{:02X}:00.0", self.device(device)? + 1);
        // SAFETY: the caller gives a buffer of `len` bytes.
        unsafe { write_text(id, len.max(0) as usize, &text) }.map(drop)
    }

    pub(super) fn cuDeviceGetByPCIBusId(
        &mut self,
        device: Out<CUdevice>,
        Text(id): Text<'_>,
    ) -> Status {
        let id = id.to_string_lossy();
        let (place, function) = id.split_once('.').unwrap_or((&id, "0"));
        let numbers =
            place.split(':').chain([function]).map(|part| c_int::from_str_radix(part, 16).ok());
        match numbers.collect::<Option<Vec<_>>>().as_deref() {
            Some(&[0, bus, 0, 0] | &[bus, 0, 0]) => self.cuDeviceGet(device, bus.saturating_sub(1)),
            Some([_, _, _] | [_, _, _, _]) => Err(fail!(CUDA_ERROR_INVALID_DEVICE)),
            _ => Err(fail!(CUDA_ERROR_INVALID_VALUE)),
        }
    }

    pub(super) fn cuProfilerStart(&mut self) -> Status {
        self.current().map(drop)
    }

    pub(super) fn cuProfilerStop(&mut self) -> Status {
        self.current().map(drop)
    }

    pub(super) fn cuDeviceGetUuid_v2(&mut self, uuid: Out<CUuuid>, device: CUdevice) -> Status {
        let mut bytes = *b"cudrive-emulated";
        bytes[15] = self.device(device)? as u8;
        uuid.set(CUuuid { bytes: bytes.map(|byte| byte as c_char) })
    }

    pub(super) fn cuDeviceTotalMem_v2(&mut self, bytes: Out<usize>, device: CUdevice) -> Status {
        self.device(device).and_then(|_| bytes.set(self.config.memory))
    }

    pub(super) fn cuDeviceGetAttribute(
        &mut self,
        value: Out<c_int>,
        attribute: CUdevice_attribute,
        device: CUdevice,
    ) -> Status {
        let index = self.device(device)?;
        let name = attribute.name().and_then(|name| name.strip_prefix("CU_DEVICE_ATTRIBUTE_"));
        let number = match name
            .filter(|&name| name != "MAX")
            .ok_or_else(|| fail!(CUDA_ERROR_INVALID_VALUE))?
        {
            "MAX_THREADS_PER_BLOCK" => MAX_THREADS,
            "MAX_BLOCK_DIM_X" => MAX_BLOCK[0],
            "MAX_BLOCK_DIM_Y" => MAX_BLOCK[1],
            "MAX_BLOCK_DIM_Z" => MAX_BLOCK[2],
            "MAX_GRID_DIM_X" => MAX_GRID[0],
            "MAX_GRID_DIM_Y" => MAX_GRID[1],
            "MAX_GRID_DIM_Z" => MAX_GRID[2],
            "MAX_SHARED_MEMORY_PER_BLOCK" => SHARED_BYTES as u32,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN" => SHARED_BYTES_OPT_IN as u32,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR" => 228 << 10,
            "TOTAL_CONSTANT_MEMORY"
            | "MAX_REGISTERS_PER_BLOCK"
            | "MAX_REGISTERS_PER_MULTIPROCESSOR" => 65_536,
            "MAX_THREADS_PER_MULTIPROCESSOR" => 2048,
            "WARP_SIZE" | "MAX_BLOCKS_PER_MULTIPROCESSOR" => 32,
            "COMPUTE_CAPABILITY_MAJOR" => self.config.architecture / 10,
            "COMPUTE_CAPABILITY_MINOR" => self.config.architecture % 10,
            "PCI_BUS_ID" => index as u32 + 1,
            "MEMORY_POOLS_SUPPORTED" => self.config.pools.into(),
            "MULTIPROCESSOR_COUNT" => self.config.multiprocessors,
            "MANAGED_MEMORY" | "CONCURRENT_MANAGED_ACCESS" => self.config.managed_memory.into(),
            "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED" | "VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED" => {
                self.config.virtual_memory.into()
            }
            "MAX_ACCESS_POLICY_WINDOW_SIZE" if self.config.has_cache_policy() => {
                MOST_WINDOW_BYTES as u32
            }
            "MAX_PERSISTING_L2_CACHE_SIZE" if self.config.has_cache_policy() => {
                PERSISTING_BYTES as u32
            }
            "CAN_USE_64_BIT_STREAM_MEM_OPS" | "CAN_USE_STREAM_WAIT_VALUE_NOR" => 1,
            "CLUSTER_LAUNCH" => self.config.has_clusters().into(),
            "COOPERATIVE_LAUNCH" | "ASYNC_ENGINE_COUNT" | "CONCURRENT_KERNELS"
            | "UNIFIED_ADDRESSING" => 1,
            "CAN_MAP_HOST_MEMORY" | "HOST_REGISTER_SUPPORTED" | "STREAM_PRIORITIES_SUPPORTED" => 1,
            // It has no such feature, clock or cache.
            _ => 0,
        };
        value.set(number as c_int)
    }
}

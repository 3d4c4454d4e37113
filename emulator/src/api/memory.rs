//! Allocating and freeing.

use std::ffi::{c_uint, c_void};

use cudrive_sys::*;

use super::Call;
use super::c_values::{Handle, Out, required};
use crate::ReportKind;
use crate::machine::{Action, Id, Kind, Pool, Status, fail};

impl Call {
    pub(super) fn allocate(&mut self, bytes: usize, kind: Kind) -> Status<u64> {
        let (context, limit) = (self.current()?, self.config.memory);
        self.memory.allocate(bytes, kind, context, limit)
    }

    /// The kind of the allocation that starts at `address`, which has not been freed.
    fn check_freeable(&mut self, address: u64, pinned: bool) -> Status<Kind> {
        let message = match self.memory.find(address, 0) {
            Ok((block, 0)) if block.is_released => format!("{block} is freed twice"),
            Ok((block, 0))
                if block.kind != Kind::Variable && (block.kind == Kind::Pinned) == pinned =>
            {
                return Ok(block.kind);
            }
            Ok((block, _)) => {
                return Err(fail!(
                    CUDA_ERROR_INVALID_VALUE,
                    "this call cannot free {address:#x}, in {block}"
                ));
            }
            Err(trap) => return Err(self.refuse_access(trap)),
        };
        Err(self.refuse(ReportKind::UseAfterFree, CUresult::CUDA_ERROR_INVALID_VALUE, message))
    }

    fn free_now(&mut self, address: u64, pinned: bool) -> Status {
        self.current()?;
        self.check_capture_modes()?;
        if address == 0 {
            return Ok(());
        }
        let kind = self.check_freeable(address, pinned)?;
        self.memory.release(address);
        if let Kind::Pooled(pool) = kind {
            let size = self.memory.blocks[&address].size;
            self.memory.pools.entry(pool).and_modify(|pool| pool.miscounted += size);
        }
        // The driver waits for running work, except before freeing a pool's block.
        if !matches!(kind, Kind::Pooled(_)) {
            self.drain(self.memory.blocks[&address].context);
        }
        let block = &self.memory.blocks[&address];
        if let Some(user) = block.history.unknown_to_host(self.queues.next_serial()) {
            let message = format!(
                "nothing orders {user} and {}, which frees {block}",
                super::current_function()
            );
            self.report(ReportKind::Race, message);
        }
        self.memory.remove(address, super::current_function());
        Ok(())
    }

    pub(super) fn cuMemGetInfo_v2(&mut self, free: Out<usize>, total: Out<usize>) -> Status {
        let device = self.current()?.device;
        free.offer(self.config.memory.saturating_sub(self.memory.in_use(device)));
        total.offer(self.config.memory);
        Ok(())
    }

    pub(super) fn cuMemAlloc_v2(&mut self, address: Out<CUdeviceptr>, bytes: usize) -> Status {
        self.check_capture_modes()?;
        if bytes == 0 {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE));
        }
        address.set(self.allocate(bytes, Kind::Plain)?)
    }

    pub(super) fn cuMemFree_v2(&mut self, address: CUdeviceptr) -> Status {
        self.free_now(address, false)
    }

    pub(super) fn cuMemHostAlloc(
        &mut self,
        start: Out<*mut c_void>,
        bytes: usize,
        _flags: c_uint,
    ) -> Status {
        self.check_capture_modes()?;
        let address = if bytes == 0 { 0 } else { self.allocate(bytes, Kind::Pinned)? };
        start.set(std::ptr::with_exposed_provenance_mut(address as usize))
    }

    pub(super) fn cuMemAllocHost_v2(&mut self, start: Out<*mut c_void>, bytes: usize) -> Status {
        self.cuMemHostAlloc(start, bytes, 0)
    }

    pub(super) fn cuMemFreeHost(&mut self, start: *mut c_void) -> Status {
        self.free_now(start.addr() as u64, true)
    }

    fn check_pools(&self) -> Status {
        self.config
            .pools
            .then_some(())
            .ok_or_else(|| fail!(CUDA_ERROR_NOT_SUPPORTED, "the device has no memory pools"))
    }

    fn default_pool(&self, device: usize) -> Status<Id> {
        self.check_pools()?;
        let found =
            self.memory.pools.iter().find(|(_, pool)| pool.is_default && pool.device == device);
        Ok(*found.expect("each device has one").0)
    }

    pub(super) fn cuDeviceGetDefaultMemPool(
        &mut self,
        pool: Out<CUmemoryPool>,
        device: CUdevice,
    ) -> Status {
        pool.set_handle(self.default_pool(self.device(device)?)?)
    }

    pub(super) fn cuMemPoolCreate(
        &mut self,
        pool: Out<CUmemoryPool>,
        properties: Option<&CUmemPoolProps>,
    ) -> Status {
        self.check_pools()?;
        self.check_capture_modes()?;
        let location = required(properties)?.location;
        if location.type_ != CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE {
            return Err(fail!(
                CUDA_ERROR_NOT_SUPPORTED,
                "the emulator implements pools on devices only"
            ));
        }
        // SAFETY: for a device, this is the member in use.
        let device = self.device(unsafe { location.__bindgen_anon_1.id })?;
        pool.set_handle(self.memory.pools.add(Pool::new(device, false)))
    }

    pub(super) fn cuMemPoolDestroy(&mut self, Handle(id): Handle) -> Status {
        self.check_capture_modes()?;
        if self.get::<Pool>(id)?.is_default {
            return Err(fail!(
                CUDA_ERROR_INVALID_VALUE,
                "a device's default pool cannot be destroyed"
            ));
        }
        self.take::<Pool>(id).map(drop)
    }

    pub(super) fn cuMemPoolTrimTo(&mut self, Handle(id): Handle, keep: usize) -> Status {
        self.check_capture_modes()?;
        self.get::<Pool>(id).map(|pool| pool.trim(keep))
    }

    pub(super) unsafe fn cuMemPoolSetAttribute(
        &mut self,
        Handle(id): Handle,
        attribute: CUmemPool_attribute,
        value: *mut c_void,
    ) -> Status {
        if attribute != CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD {
            return Err(fail!(
                CUDA_ERROR_NOT_SUPPORTED,
                "the emulator does not implement setting {attribute:?}"
            ));
        }
        // SAFETY: for this attribute the caller gives a 64-bit integer.
        self.get::<Pool>(id)?.release_threshold =
            *required(unsafe { value.cast::<u64>().as_ref() })?;
        Ok(())
    }

    pub(super) unsafe fn cuMemPoolGetAttribute(
        &mut self,
        Handle(id): Handle,
        attribute: CUmemPool_attribute,
        value: *mut c_void,
    ) -> Status {
        let pool = self.get::<Pool>(id)?;
        let number = match attribute {
            CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => {
                pool.release_threshold as usize
            }
            CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT => pool.used + pool.miscounted,
            CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH => pool.peak_used,
            CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT => pool.reserved,
            CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => pool.peak_reserved,
            _ => {
                return Err(fail!(
                    CUDA_ERROR_NOT_SUPPORTED,
                    "the emulator does not implement {attribute:?}"
                ));
            }
        };
        // SAFETY: for these attributes the caller gives a 64-bit integer.
        *required(unsafe { value.cast::<u64>().as_mut() })? = number as u64;
        Ok(())
    }

    pub(super) fn cuMemAllocAsync(
        &mut self,
        address: Out<CUdeviceptr>,
        bytes: usize,
        stream: CUstream,
    ) -> Status {
        let device = self.current()?.device;
        self.cuMemAllocFromPoolAsync(address, bytes, Handle(self.default_pool(device)?), stream)
    }

    pub(super) fn cuMemAllocFromPoolAsync(
        &mut self,
        address: Out<CUdeviceptr>,
        bytes: usize,
        Handle(pool): Handle,
        stream: CUstream,
    ) -> Status {
        let stream = self.stream_for_work(stream)?;
        let device = self.get::<Pool>(pool)?.device;
        let own = self.context_of(device);
        self.check_current("the pool", own)?;
        if self.membership(stream)?.is_some() {
            return Err(fail!(
                CUDA_ERROR_NOT_SUPPORTED,
                "the emulator does not implement allocation nodes"
            ));
        }
        self.check_capture_modes()?;
        if bytes == 0 {
            return address.set(0);
        }
        let start = self.allocate(bytes, Kind::Pooled(pool))?;
        self.enqueue(stream, &[], "an allocation", Action::Allocate(start));
        address.set(start)
    }

    pub(super) fn cuMemFreeAsync(&mut self, address: CUdeviceptr, stream: CUstream) -> Status {
        self.check_pools()?;
        let stream = self.stream_for_work(stream)?;
        if self.membership(stream)?.is_some() {
            return Err(fail!(
                CUDA_ERROR_INVALID_VALUE,
                "a capture can free only what it allocated"
            ));
        }
        self.check_capture_modes()?;
        if address != 0 {
            self.check_freeable(address, false)?;
            self.memory.release(address);
            self.enqueue(stream, &[], "a free", Action::Free(address));
        }
        Ok(())
    }
}

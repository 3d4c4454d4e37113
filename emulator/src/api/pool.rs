//! Pools, and allocating and freeing in a stream's order.

use std::ffi::c_void;

use cudrive_sys::*;

use super::Call;
use super::c_values::{Handle, Out, required};
use crate::ReportKind;
use crate::machine::{Action, Id, Kind, Pool, Status, Stream, TOO_MANY_ADDRESSES, fail};

/// What the driver rounds a pool's limit up to.
const LIMIT_GRANULARITY: usize = 32 << 20;

impl Call {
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
        let CUmemPoolProps { location, maxSize, .. } = *required(properties)?;
        let mut created = Pool::new(self.device_at(location)?, false);
        if maxSize >= TOO_MANY_ADDRESSES {
            return Err(fail!(CUDA_ERROR_OUT_OF_MEMORY, "no pool can have {maxSize} bytes"));
        } else if maxSize > 0 {
            created.limit = maxSize.next_multiple_of(LIMIT_GRANULARITY);
        }
        pool.set_handle(self.memory.pools.add(created))
    }

    pub(super) fn device_at(&self, location: CUmemLocation) -> Status<usize> {
        if location.type_ != CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE {
            return Err(fail!(
                CUDA_ERROR_NOT_SUPPORTED,
                "the emulator implements this for devices only"
            ));
        }
        // SAFETY: for a device, this is the member in use.
        self.device(unsafe { location.__bindgen_anon_1.id })
    }

    /// The device at `location`, which is to get access to the memory of `owner`.
    pub(super) fn accessor(&self, location: CUmemLocation, owner: usize) -> Status<usize> {
        let device = self.device_at(location)?;
        if device != owner && !self.config.peers {
            return Err(fail!(CUDA_ERROR_INVALID_DEVICE, "the devices are not peers"));
        }
        Ok(device)
    }

    pub(super) unsafe fn cuMemPoolSetAccess(
        &mut self,
        Handle(id): Handle,
        all: *const CUmemAccessDesc,
        count: usize,
    ) -> Status {
        let own = self.get::<Pool>(id)?.device;
        for index in 0..count {
            // SAFETY: the caller gives that many descriptions.
            let CUmemAccessDesc { location, flags } = unsafe { *all.add(index) };
            let device = self.accessor(location, own)?;
            match flags {
                CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE => {
                    self.memory.pool_peers.insert((device, id))
                }
                CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE => {
                    self.memory.pool_peers.remove(&(device, id))
                }
                _ => return Err(fail!(CUDA_ERROR_INVALID_VALUE)),
            };
        }
        Ok(())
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
        let now = self.queues.next_serial();
        self.get::<Pool>(id).map(|pool| pool.trim(keep, now))
    }

    pub(super) unsafe fn cuMemPoolSetAttribute(
        &mut self,
        Handle(id): Handle,
        attribute: CUmemPool_attribute,
        value: *mut c_void,
    ) -> Status {
        let pool = self.get::<Pool>(id)?;
        // SAFETY: this is called only for attributes that are 64-bit integers.
        let number = || required(unsafe { value.cast::<u64>().as_ref() }).copied();
        match attribute {
            CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => {
                pool.release_threshold = number()?
            }
            CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH if number()? == 0 => {
                pool.peak_used = pool.used
            }
            CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH if number()? == 0 => {
                pool.peak_reserved = pool.reserved
            }
            CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH
            | CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => {
                return Err(fail!(
                    CUDA_ERROR_INVALID_VALUE,
                    "a high mark can only be reset, with 0"
                ));
            }
            _ => {
                return Err(fail!(
                    CUDA_ERROR_NOT_SUPPORTED,
                    "the emulator does not implement setting {attribute:?}"
                ));
            }
        }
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
        // A pool serves every context of its device.
        if device != self.streams[&stream].context.device {
            let own = self.context_at(device);
            self.check_current("the pool", own)?;
        }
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
        self.check_earlier_frees(stream)?;
        let start = self.allocate_from(pool, stream, bytes)?;
        self.enqueue(stream, &[], "an allocation", Action::Allocate(start));
        address.set(start)
    }

    /// The header lets a pool go before its frees. But if their stream then allocates, driver 580 reads
    /// the destroyed pool in a later wait, and may crash.
    fn check_earlier_frees(&mut self, stream: Id) -> Status {
        let mut frees = std::mem::take(&mut self.get::<Stream>(stream)?.frees);
        frees.retain(|_, free| !free.is_known_by(self.queues.next_serial()));
        let (live, orphaned) =
            frees.into_iter().partition(|(pool, _)| self.memory.pools.contains_key(pool));
        self.get::<Stream>(stream)?.frees = live;
        for (pool, free) in orphaned {
            let message = format!(
                "an allocation follows {free} from the destroyed pool {pool:#x}: \
                 wait for a pool's frees before destroying it"
            );
            self.report(ReportKind::UseAfterFree, message);
        }
        Ok(())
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
            let kind = self.check_freeable(address, false)?;
            if kind == Kind::Managed {
                return Err(fail!(
                    CUDA_ERROR_NOT_SUPPORTED,
                    "managed memory is freed by cuMemFree"
                ));
            }
            let bytes = self.memory.blocks[&address].size;
            self.memory.release(address);
            self.enqueue(stream, &[], "a free", Action::Free(address));
            if let (Kind::Pooled(pool), Some(free)) = (kind, self.queues.newest(stream)) {
                self.memory
                    .pools
                    .entry(pool)
                    .and_modify(|pool| pool.add_free(stream, free.clone(), bytes));
                self.get::<Stream>(stream)?.frees.insert(pool, free);
            }
        }
        Ok(())
    }
}

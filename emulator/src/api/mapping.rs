//! Virtual memory.

use std::collections::BTreeMap;
use std::ffi::c_ulonglong;

use cudrive_sys::*;

use super::Call;
use super::c_values::{Out, required};
use crate::ReportKind;
use crate::machine::{Kind, Mapping, Memory, PAGE_BYTES, Status, fail};

fn check_pages(what: &str, number: u64) -> Status {
    match number > 0 && number.is_multiple_of(PAGE_BYTES as u64) {
        true => Ok(()),
        false => Err(fail!(
            CUDA_ERROR_INVALID_VALUE,
            "the {what} is not a positive multiple of {PAGE_BYTES}"
        )),
    }
}

fn check_no_flags(flags: c_ulonglong) -> Status {
    (flags == 0).then_some(()).ok_or_else(|| fail!(CUDA_ERROR_INVALID_VALUE, "the flags must be 0"))
}

impl Call {
    fn check_virtual_memory(&self) -> Status {
        let lacking =
            || fail!(CUDA_ERROR_NOT_SUPPORTED, "the device has no virtual memory management");
        self.config.virtual_memory.then_some(()).ok_or_else(lacking)
    }

    fn device_for(&self, properties: Option<&CUmemAllocationProp>) -> Status<usize> {
        self.check_virtual_memory()?;
        let properties = required(properties)?;
        if properties.type_ != CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE, "the allocation type must be PINNED"));
        }
        self.device_at(properties.location)
    }

    pub(super) fn cuMemGetAllocationGranularity(
        &mut self,
        bytes: Out<usize>,
        properties: Option<&CUmemAllocationProp>,
        _option: CUmemAllocationGranularity_flags,
    ) -> Status {
        self.device_for(properties).and_then(|_| bytes.set(PAGE_BYTES))
    }

    /// The driver is free to ignore the wanted address, and the emulator always does.
    pub(super) fn cuMemAddressReserve(
        &mut self,
        address: Out<CUdeviceptr>,
        bytes: usize,
        alignment: usize,
        _wanted: CUdeviceptr,
        flags: c_ulonglong,
    ) -> Status {
        self.check_virtual_memory()
            .and(check_pages("size", bytes as u64))
            .and(check_no_flags(flags))?;
        if address.is_null() || alignment.count_ones() > 1 {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE));
        }
        address.set(self.memory.space.reserve(bytes, alignment)?)
    }

    pub(super) fn cuMemAddressFree(&mut self, address: CUdeviceptr, bytes: usize) -> Status {
        let space = &mut self.memory.space;
        if space.reservations.get(&address) != Some(&bytes) || space.has_mapping_in(address, bytes)
        {
            return Err(fail!(
                CUDA_ERROR_INVALID_VALUE,
                "{bytes} bytes at {address:#x} are not one reservation, or some are still mapped"
            ));
        }
        space.reservations.remove(&address);
        Ok(())
    }

    pub(super) fn cuMemCreate(
        &mut self,
        handle: Out<CUmemGenericAllocationHandle>,
        bytes: usize,
        properties: Option<&CUmemAllocationProp>,
        flags: c_ulonglong,
    ) -> Status {
        let owner = self.context_at(self.device_for(properties)?);
        check_pages("size", bytes as u64).and(check_no_flags(flags))?;
        required(Some(()).filter(|()| !handle.is_null()))?;
        handle.set(Memory::handle_of(self.allocate_in(owner, bytes, Kind::Physical)?))
    }

    /// The address of the block that `handle` names.
    fn physical(&mut self, handle: CUmemGenericAllocationHandle) -> Status<u64> {
        self.memory.physical(handle).ok_or_else(|| {
            let message = format!("{handle:#x} is not live physical memory");
            self.refuse(ReportKind::StaleHandle, CUresult::CUDA_ERROR_INVALID_VALUE, message)
        })
    }

    pub(super) fn cuMemRelease(&mut self, handle: CUmemGenericAllocationHandle) -> Status {
        let block = self.physical(handle)?;
        self.memory.blocks.entry(block).and_modify(|block| block.is_released = true);
        self.free_if_unreachable(block);
        Ok(())
    }

    /// Physical memory lasts as long as its handle or any mapping of it.
    fn free_if_unreachable(&mut self, block: u64) {
        if self.memory.blocks[&block].is_released && self.memory.space.mappings_of(block) == 0 {
            self.memory.release(block);
            self.memory.remove(block, super::current_function());
        }
    }

    pub(super) fn cuMemMap(
        &mut self,
        address: CUdeviceptr,
        bytes: usize,
        offset: usize,
        handle: CUmemGenericAllocationHandle,
        flags: c_ulonglong,
    ) -> Status {
        let block = self.physical(handle)?;
        check_pages("address", address)
            .and(check_pages("size", bytes as u64))
            .and(check_no_flags(flags))?;
        if offset != 0 || bytes != self.memory.blocks[&block].size {
            return Err(fail!(CUDA_ERROR_NOT_SUPPORTED, "physical memory is mapped as a whole"));
        }
        let space = &mut self.memory.space;
        if !space.is_reserved(address, bytes) || space.has_mapping_in(address, bytes) {
            return Err(fail!(
                CUDA_ERROR_INVALID_VALUE,
                "{bytes} bytes at {address:#x} are not reserved, or some are mapped already"
            ));
        }
        space.mappings.insert(address, Mapping { bytes, block, access: BTreeMap::new() });
        Ok(())
    }

    /// The driver does not wait for work that uses the mapping.
    pub(super) fn cuMemUnmap(&mut self, address: CUdeviceptr, bytes: usize) -> Status {
        for start in self.memory.space.mappings_within(address, bytes)? {
            let block = self.memory.space.mappings.remove(&start).expect("it was just found").block;
            // While another mapping is left, the accesses may have gone through that one.
            if self.memory.space.mappings_of(block) == 0 {
                self.check_host_waited_for(block, "unmaps");
            }
            self.free_if_unreachable(block);
        }
        Ok(())
    }

    pub(super) unsafe fn cuMemSetAccess(
        &mut self,
        address: CUdeviceptr,
        bytes: usize,
        all: *const CUmemAccessDesc,
        count: usize,
    ) -> Status {
        required(Some(()).filter(|()| count > 0 && !all.is_null()))?;
        let space = &self.memory.space;
        let starts = space.mappings_within(address, bytes)?;
        if starts.iter().map(|start| space.mappings[start].bytes).sum::<usize>() < bytes {
            return Err(fail!(
                CUDA_ERROR_INVALID_VALUE,
                "some of the {bytes} bytes at {address:#x} are not mapped"
            ));
        }
        for start in starts {
            let own = self.memory.blocks[&self.memory.space.mappings[&start].block].context.device;
            // SAFETY: the caller gives that many descriptions.
            for description in unsafe { std::slice::from_raw_parts(all, count) } {
                let device = self.accessor(description.location, own)?;
                if ![0, 1, 3].contains(&description.flags.0) {
                    return Err(fail!(CUDA_ERROR_INVALID_VALUE, "the access flags are not valid"));
                }
                let mapping = self.memory.space.mappings.entry(start);
                mapping.and_modify(|mapping| _ = mapping.access.insert(device, description.flags));
            }
        }
        Ok(())
    }

    pub(super) fn cuMemGetAccess(
        &mut self,
        flags: Out<c_ulonglong>,
        location: Option<&CUmemLocation>,
        address: CUdeviceptr,
    ) -> Status {
        let device = self.device_at(*required(location)?)?;
        let unmapped = |_| fail!(CUDA_ERROR_INVALID_VALUE, "{address:#x} is not mapped");
        let (mapping, _) = self.memory.space.find(address).map_err(unmapped)?;
        flags.set(mapping.access.get(&device).map_or(0, |access| access.0.into()))
    }
}

//! Managed memory. It never moves, so advice and prefetches are only kept to be read back.

use std::ffi::{c_int, c_uint, c_void};

use cudrive_sys::{CUmem_advise as Raw, CUmem_range_attribute as Attribute, *};

use super::Call;
use super::c_values::Out;
use crate::machine::{Action, Advice, HOST_PAGE_BYTES, Kind, Status, fail};

fn ordinal_of(location: CUmemLocation) -> Status<CUdevice> {
    match location.type_ {
        CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE => {
            // SAFETY: for a device, this is the member in use.
            Ok(unsafe { location.__bindgen_anon_1.id })
        }
        CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST => Ok(CU_DEVICE_CPU),
        other => Err(fail!(CUDA_ERROR_NOT_SUPPORTED, "the emulator does not implement {other:?}")),
    }
}

impl Call {
    pub(super) fn cuMemAllocManaged(
        &mut self,
        address: Out<CUdeviceptr>,
        bytes: usize,
        flags: c_uint,
    ) -> Status {
        if !self.config.managed_memory {
            return Err(fail!(CUDA_ERROR_NOT_SUPPORTED, "the device has no managed memory"));
        }
        self.check_capture_modes()?;
        if address.is_null() || bytes == 0 || !(1..=2).contains(&flags) {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE));
        }
        address.set(self.allocate(bytes, Kind::Managed)?)
    }

    /// The advice for each page that holds some of `bytes` at `address`.
    fn pages(&mut self, address: u64, bytes: usize) -> Status<&mut [Advice]> {
        self.current()?;
        match self.memory.find(address, bytes) {
            Ok((block, offset)) if block.kind == Kind::Managed && bytes > 0 => Ok(&mut block
                .advice[offset / HOST_PAGE_BYTES..(offset + bytes).div_ceil(HOST_PAGE_BYTES)]),
            _ => Err(fail!(
                CUDA_ERROR_INVALID_VALUE,
                "{bytes} bytes at {address:#x} are not managed memory"
            )),
        }
    }

    fn host_or_device(&self, place: CUdevice) -> Status<CUdevice> {
        if place == CU_DEVICE_CPU { Ok(place) } else { self.device(place).map(|_| place) }
    }

    pub(super) fn cuMemAdvise(
        &mut self,
        address: CUdeviceptr,
        bytes: usize,
        advice: Raw,
        place: CUdevice,
    ) -> Status {
        let place = self.host_or_device(place);
        for page in self.pages(address, bytes)? {
            match advice {
                Raw::CU_MEM_ADVISE_SET_READ_MOSTLY => page.is_read_mostly = true,
                Raw::CU_MEM_ADVISE_UNSET_READ_MOSTLY => page.is_read_mostly = false,
                Raw::CU_MEM_ADVISE_SET_PREFERRED_LOCATION => page.preferred = Some(place.clone()?),
                Raw::CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION => page.preferred = None,
                Raw::CU_MEM_ADVISE_SET_ACCESSED_BY => _ = page.accessed_by.insert(place.clone()?),
                Raw::CU_MEM_ADVISE_UNSET_ACCESSED_BY => {
                    _ = page.accessed_by.remove(&place.clone()?)
                }
                _ => return Err(fail!(CUDA_ERROR_INVALID_VALUE, "the advice is not valid")),
            }
        }
        Ok(())
    }

    pub(super) fn cuMemAdvise_v2(
        &mut self,
        address: CUdeviceptr,
        bytes: usize,
        advice: Raw,
        location: CUmemLocation,
    ) -> Status {
        // Some advice ignores the location, which then need not be valid.
        self.cuMemAdvise(address, bytes, advice, ordinal_of(location).unwrap_or(CU_DEVICE_INVALID))
    }

    /// The devices can all reach managed memory at any time, so this is only a hint.
    pub(super) fn cuStreamAttachMemAsync(
        &mut self,
        stream: CUstream,
        address: CUdeviceptr,
        bytes: usize,
        flags: c_uint,
    ) -> Status {
        self.stream_for_work(stream)?;
        self.pages(address, bytes.max(1))?;
        CUmemAttach_flags(flags).name().map(drop).ok_or_else(|| fail!(CUDA_ERROR_INVALID_VALUE))
    }

    pub(super) fn cuMemPrefetchAsync(
        &mut self,
        address: CUdeviceptr,
        bytes: usize,
        place: CUdevice,
        stream: CUstream,
    ) -> Status {
        let (stream, place) = (self.stream_for_work(stream)?, self.host_or_device(place)?);
        self.check_not_captured(stream)?;
        self.pages(address, bytes)?.iter_mut().for_each(|page| page.prefetched = Some(place));
        self.issue(stream, "a prefetch", Action::Nothing)
    }

    pub(super) fn cuMemPrefetchAsync_v2(
        &mut self,
        address: CUdeviceptr,
        bytes: usize,
        location: CUmemLocation,
        _flags: c_uint,
        stream: CUstream,
    ) -> Status {
        self.cuMemPrefetchAsync(address, bytes, ordinal_of(location)?, stream)
    }

    /// An attribute has a value only if all the pages agree on it.
    pub(super) unsafe fn cuMemRangeGetAttribute(
        &mut self,
        data: *mut c_void,
        data_bytes: usize,
        attribute: Attribute,
        address: CUdeviceptr,
        bytes: usize,
    ) -> Status {
        let pages = &*self.pages(address, bytes)?;
        let common = |read: fn(&Advice) -> Option<CUdevice>| {
            Vec::from_iter(
                read(&pages[0]).filter(|&first| pages.iter().all(|page| read(page) == Some(first))),
            )
        };
        let answers: Vec<c_int> = match attribute {
            Attribute::CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY => {
                vec![pages.iter().all(|page| page.is_read_mostly).into()]
            }
            Attribute::CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION => common(|page| page.preferred),
            Attribute::CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION => {
                common(|page| page.prefetched)
            }
            Attribute::CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY => {
                let is_common =
                    |place: &CUdevice| pages.iter().all(|page| page.accessed_by.contains(place));
                pages[0].accessed_by.iter().copied().filter(is_common).collect()
            }
            _ => {
                return Err(fail!(
                    CUDA_ERROR_NOT_SUPPORTED,
                    "the emulator does not implement {attribute:?}"
                ));
            }
        };
        let is_list = attribute == Attribute::CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY;
        if data.is_null()
            || data_bytes == 0
            || !data_bytes.is_multiple_of(4)
            || (!is_list && data_bytes != 4)
        {
            return Err(fail!(
                CUDA_ERROR_INVALID_VALUE,
                "the room for the answer has the wrong size"
            ));
        }
        for index in 0..data_bytes / 4 {
            // SAFETY: the caller gives that much room.
            unsafe {
                data.cast::<c_int>()
                    .add(index)
                    .write_unaligned(*answers.get(index).unwrap_or(&CU_DEVICE_INVALID))
            };
        }
        Ok(())
    }
}

//! Virtual memory: reserved addresses, and what is mapped at them.
//!
//! Physical memory is a block like any other, so two mappings of one page share its history of accesses.

use std::collections::BTreeMap;

use cudrive_sys::{CUmemAccess_flags as Access, CUresult};

use super::{Status, fail};
use crate::ReportKind;
use crate::ptx::{Touch, Trap};

pub(crate) const PAGE_BYTES: usize = 2 << 20;
/// As with other device memory, no host pointer looks like these, and none is used twice.
const ADDRESSES: std::ops::Range<u64> = 0x00d1 << 48..0x00e0 << 48;
/// No range of addresses is this large, whether a program reserves it or a pool does.
pub(crate) const TOO_MANY_ADDRESSES: usize = 1 << 47;

pub(crate) struct Mapping {
    pub bytes: usize,
    /// The address of the physical block, whose start is mapped.
    pub block: u64,
    /// By device.
    pub access: BTreeMap<usize, Access>,
}

#[derive(Default)]
pub(crate) struct AddressSpace {
    /// Each one's size, by its start.
    pub reservations: BTreeMap<u64, usize>,
    pub mappings: BTreeMap<u64, Mapping>,
    handed_out: u64,
}

impl AddressSpace {
    pub fn covers(address: u64) -> bool {
        ADDRESSES.contains(&address)
    }

    pub fn reserve(&mut self, bytes: usize, alignment: usize) -> Status<u64> {
        let start =
            (ADDRESSES.start + self.handed_out).next_multiple_of(alignment.max(PAGE_BYTES) as u64);
        if bytes >= TOO_MANY_ADDRESSES || !Self::covers(start + bytes as u64) {
            return Err(fail!(CUDA_ERROR_OUT_OF_MEMORY, "there are not that many addresses"));
        }
        // The gap catches overruns.
        self.handed_out = start + (bytes + PAGE_BYTES) as u64 - ADDRESSES.start;
        self.reservations.insert(start, bytes);
        Ok(start)
    }

    pub fn is_reserved(&self, address: u64, bytes: usize) -> bool {
        let nearest = self.reservations.range(..=address).next_back();
        nearest.is_some_and(|(start, &size)| {
            ((address - start) as usize).saturating_add(bytes) <= size
        })
    }

    pub fn has_mapping_in(&self, address: u64, bytes: usize) -> bool {
        let last = self.mappings.range(..address.saturating_add(bytes as u64)).next_back();
        last.is_some_and(|(start, mapping)| start + mapping.bytes as u64 > address)
    }

    /// The starts of the mappings in these reserved bytes, which must not cut through one.
    pub fn mappings_within(&self, address: u64, bytes: usize) -> Status<Vec<u64>> {
        let end = address.saturating_add(bytes as u64);
        let cuts = |at| self.find(at).is_ok_and(|(_, offset)| offset > 0);
        if bytes == 0
            || !self.is_reserved(address, 1)
            || !self.is_reserved(end - 1, 1)
            || cuts(address)
            || cuts(end)
        {
            return Err(fail!(
                CUDA_ERROR_INVALID_VALUE,
                "{bytes} bytes at {address:#x} are not reserved, or cut through a mapping"
            ));
        }
        Ok(self.mappings.range(address..end).map(|(&start, _)| start).collect())
    }

    /// The mapping that holds `address`, and the offset in it.
    pub fn find(&self, address: u64) -> Result<(&Mapping, usize), Trap> {
        let nearest = self.mappings.range(..=address).next_back();
        let nearest = nearest.map(|(start, mapping)| (mapping, (address - start) as usize));
        nearest.filter(|(mapping, offset)| *offset < mapping.bytes).ok_or_else(|| {
            let (kind, place) = match self.is_reserved(address, 1) {
                true => (ReportKind::UseAfterFree, "is reserved, but not mapped"),
                false => (
                    ReportKind::OutOfBounds,
                    "lies in no range of addresses that is still reserved",
                ),
            };
            Trap::Mistake(
                kind,
                CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
                format!("{address:#x} {place}"),
            )
        })
    }

    /// The physical address for an access by `device`, and how many bytes from there are in the same mapping.
    pub fn translate(
        &self,
        address: u64,
        device: usize,
        touch: Touch,
    ) -> Result<(u64, usize), Trap> {
        let (mapping, offset) = self.find(address)?;
        let lacking = match mapping
            .access
            .get(&device)
            .copied()
            .unwrap_or(Access::CU_MEM_ACCESS_FLAGS_PROT_NONE)
        {
            Access::CU_MEM_ACCESS_FLAGS_PROT_NONE => "access",
            Access::CU_MEM_ACCESS_FLAGS_PROT_READ if touch == Touch::Write => "write access",
            _ => return Ok((mapping.block + offset as u64, mapping.bytes - offset)),
        };
        let what = format!("cuMemSetAccess gave device {device} no {lacking} to {address:#x}");
        Err(Trap::Mistake(ReportKind::WrongContext, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS, what))
    }

    /// Checks that `device` can read all of `bytes` at `address`.
    pub fn check_readable(&self, address: u64, bytes: usize, device: usize) -> Result<(), Trap> {
        let mut covered = 0;
        while covered < bytes {
            covered += self.translate(address + covered as u64, device, Touch::Read)?.1;
        }
        Ok(())
    }

    pub fn mappings_of(&self, block: u64) -> usize {
        self.mappings.values().filter(|mapping| mapping.block == block).count()
    }

    pub fn describe(&self) -> impl Iterator<Item = String> {
        let reserved = self.reservations.iter();
        let reserved =
            reserved.map(|(start, bytes)| format!("the {bytes} addresses reserved at {start:#x}"));
        reserved.chain(self.mappings.keys().map(|start| format!("the mapping at {start:#x}")))
    }
}

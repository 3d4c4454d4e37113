//! Which other contexts can address a piece of memory.

use std::sync::Arc;

use crate::driver::{Device, PeerSet};
use crate::sys::{CUmemAccess_flags, CUmemAccessDesc, CUmemLocation, CUmemLocationType};

pub(crate) enum Visibility {
    Everyone,
    /// Those with peer access to its context, or to the user's pool that it is from.
    Peers,
    Granted(Arc<PeerSet>),
    Nobody,
}

pub(crate) fn location(device: Device) -> CUmemLocation {
    let type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    let mut location = CUmemLocation { type_, ..Default::default() };
    location.__bindgen_anon_1.id = device.as_raw();
    location
}

pub(crate) fn full_access(device: Device) -> CUmemAccessDesc {
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    CUmemAccessDesc { location: location(device), flags }
}

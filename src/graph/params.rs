//! Checked work in the form that the driver takes for a node, whether to add or to update one.
//!
//! Each function gives `None` for work that does nothing, which the driver has no node for.

use bytemuck::Pod;

use crate::error::error;
use crate::memory::{check_both_reachable, check_copy, repeating_word};
use crate::order::Needs;
use crate::sys::{CUDA_MEMCPY3D, CUDA_MEMSET_NODE_PARAMS, CUmemorytype};
use crate::{Context, DeviceView, Result};

pub(super) fn copy<T: Pod>(
    context: &Context,
    source: DeviceView<'_, T>,
    destination: DeviceView<'_, T>,
) -> Result<Option<(CUDA_MEMCPY3D, Needs)>> {
    let (source, destination) = check_copy(source, destination)?;
    check_both_reachable(context.raw_context(), source, destination)?;
    let params = CUDA_MEMCPY3D {
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        srcDevice: source.address(),
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        dstDevice: destination.address(),
        WidthInBytes: source.bytes(),
        Height: 1,
        Depth: 1,
        ..Default::default()
    };
    let needs = Needs::of([source, destination]).checked()?;
    Ok(source.has_bytes().then_some((params, needs)))
}

pub(super) fn fill<T: Pod>(
    context: &Context,
    destination: DeviceView<'_, T>,
    value: T,
) -> Result<Option<(CUDA_MEMSET_NODE_PARAMS, Needs)>> {
    let destination = destination.access(true);
    if !destination.has_bytes() {
        return Ok(None);
    }
    destination.allocation.check_visible(context.raw_context(), "the buffer")?;
    let word = repeating_word(destination.address(), bytemuck::bytes_of(&value)).ok_or_else(|| {
        error!(InvalidInput, "one node can only fill with a value whose bytes repeat every 1, 2 or 4: launch a kernel, or copy from a filled buffer")
    })?;
    let params = CUDA_MEMSET_NODE_PARAMS {
        dst: destination.address(),
        pitch: 0,
        value: word.iter().rev().fold(0, |value, &byte| value << 8 | u32::from(byte)),
        elementSize: word.len() as u32,
        width: destination.bytes() / word.len(),
        height: 1,
    };
    Ok(Some((params, Needs::of([destination]).checked()?)))
}

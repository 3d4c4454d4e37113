//! Green contexts: parts of a device's multiprocessors, within its primary context.

use std::ffi::{c_int, c_uint};

use cudrive_sys::*;

use super::Call;
use super::c_values::{Handle, Out, required};
use crate::machine::{GreenContext, Share, Status, Stream, fail};

const MULTIPROCESSORS: CUdevResourceType = CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
/// On compute capability 9.0, a part has a multiple of this many multiprocessors.
const GRANULARITY: u32 = 8;

/// The number of the first multiprocessor goes into the bytes that are the driver's own.
fn to_resource(share: Share) -> CUdevResource {
    let mut resource = CUdevResource { type_: MULTIPROCESSORS, ..Default::default() };
    resource._internal_padding[..4].copy_from_slice(&share.first.to_le_bytes());
    resource.__bindgen_anon_1.sm = CUdevSmResource {
        smCount: share.count,
        minSmPartitionSize: GRANULARITY,
        smCoscheduledAlignment: GRANULARITY,
        ..Default::default()
    };
    resource
}

fn to_share(resource: &CUdevResource) -> Status<Share> {
    check_type(resource.type_)?;
    let first = u32::from_le_bytes(std::array::from_fn(|index| resource._internal_padding[index]));
    // SAFETY: for this type, this is the member in use.
    Ok(Share { first, count: unsafe { resource.__bindgen_anon_1.sm.smCount } })
}

fn check_type(kind: CUdevResourceType) -> Status {
    (kind == MULTIPROCESSORS).then_some(()).ok_or_else(|| fail!(CUDA_ERROR_INVALID_RESOURCE_TYPE))
}

impl Call {
    pub(super) fn cuDeviceGetDevResource(
        &mut self,
        device: CUdevice,
        resource: Out<CUdevResource>,
        kind: CUdevResourceType,
    ) -> Status {
        self.device(device).and(check_type(kind))?;
        resource.set(to_resource(self.whole_device()))
    }

    pub(super) unsafe fn cuDevSmResourceSplitByCount(
        &mut self,
        parts: *mut CUdevResource,
        count: Option<&mut c_uint>,
        whole: Option<&CUdevResource>,
        rest: Out<CUdevResource>,
        _flags: c_uint,
        fewest: c_uint,
    ) -> Status {
        let (count, whole) = (required(count)?, to_share(required(whole)?)?);
        if fewest > whole.count {
            return Err(fail!(
                CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION,
                "there are {} multiprocessors",
                whole.count
            ));
        }
        let each = fewest.max(1).next_multiple_of(GRANULARITY).min(whole.count).max(1);
        if parts.is_null() {
            *count = whole.count / each;
            return Ok(());
        }
        *count = (whole.count / each).min(*count);
        for index in 0..*count {
            let part = to_resource(Share { first: whole.first + index * each, count: each });
            // SAFETY: the caller gives room for that many.
            unsafe { parts.add(index as usize).write(part) };
        }
        let taken = *count * each;
        rest.offer(match whole.count - taken {
            0 => CUdevResource::default(),
            count => to_resource(Share { first: whole.first + taken, count }),
        });
        Ok(())
    }

    /// The driver has no call that destroys a description, so its handle holds all of it.
    pub(super) unsafe fn cuDevResourceGenerateDesc(
        &mut self,
        description: Out<CUdevResourceDesc>,
        resource: *mut CUdevResource,
        count: c_uint,
    ) -> Status {
        if count > 1 {
            return Err(fail!(
                CUDA_ERROR_NOT_SUPPORTED,
                "the emulator does not implement joining resources"
            ));
        }
        // SAFETY: the caller gives that many resources.
        let share = to_share(required(unsafe { resource.as_ref() }.filter(|_| count == 1))?)?;
        description.set_handle((share.first as usize) << 16 | share.count as usize)
    }

    pub(super) fn cuGreenCtxCreate(
        &mut self,
        green: Out<CUgreenCtx>,
        Handle(description): Handle,
        device: CUdevice,
        flags: c_uint,
    ) -> Status {
        let share = Share { first: (description >> 16) as u32, count: (description as u16).into() };
        let is_part = share.count > 0
            && share.first.saturating_add(share.count) <= self.config.multiprocessors;
        if green.is_null()
            || !is_part
            || flags > CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM.0
        {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE));
        }
        // It retains the primary context.
        let context = self.context_at(self.device(device)?);
        self.contexts[context.slot].retains += 1;
        green.set_handle(self.greens.add(GreenContext { context, share }))
    }

    pub(super) fn cuGreenCtxDestroy(&mut self, Handle(id): Handle) -> Status {
        let context = self.take::<GreenContext>(id)?.context;
        self.release_context(context)
    }

    pub(super) fn cuGreenCtxGetDevResource(
        &mut self,
        Handle(id): Handle,
        resource: Out<CUdevResource>,
        kind: CUdevResourceType,
    ) -> Status {
        check_type(kind)?;
        resource.set(to_resource(self.get::<GreenContext>(id)?.share))
    }

    pub(super) fn cuGreenCtxStreamCreate(
        &mut self,
        stream: Out<CUstream>,
        Handle(id): Handle,
        flags: c_uint,
        priority: c_int,
    ) -> Status {
        let &mut GreenContext { context, share } = self.get(id)?;
        if flags != CUstream_flags::CU_STREAM_NON_BLOCKING.0 || stream.is_null() {
            return Err(fail!(
                CUDA_ERROR_INVALID_VALUE,
                "a green context's stream must be non-blocking"
            ));
        }
        let mut created = Stream { green: Some(id), ..Stream::new(context, priority) };
        created.attributes.share = Some(share);
        stream.set_handle(self.add_stream(created))
    }
}

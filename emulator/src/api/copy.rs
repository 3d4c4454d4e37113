//! Copies and fills.

use std::ffi::{c_uchar, c_uint, c_ushort, c_void};

use cudrive_sys::{CU_STREAM_LEGACY, CUDA_MEMCPY3D, CUcontext, CUdeviceptr, CUresult, CUstream};

use super::c_values::required;
use super::{Call, extents};
use crate::ReportKind;
use crate::machine::{Action, AddressSpace, Context, Failure, Kind, Place, Rows, Status, fail};
use crate::ptx::Trap;

/// The same function under the other names that C gives it.
macro_rules! copies {
    ($($name:ident($to:ty, $from:ty $(, $stream:ident)?);)*) => {$(
        pub(super) unsafe fn $name(&mut self, to: $to, from: $from, bytes: usize $(, $stream: CUstream)?) -> Status {
            let stream: Option<CUstream> = None$(.or(Some($stream)))?;
            // SAFETY: the caller vouches for any host memory.
            unsafe { self.copy(to as u64, from as u64, Rows::one(bytes), stream, None) }
        }
    )*};
}

macro_rules! fills {
    ($($name:ident($word:ty $(, $stream:ident)?);)*) => {$(
        pub(super) fn $name(&mut self, to: CUdeviceptr, word: $word, count: usize $(, $stream: CUstream)?) -> Status {
            self.fill(to, &word.to_le_bytes(), count, None$(.or(Some($stream)))?.unwrap_or(CU_STREAM_LEGACY))
        }
    )*};
}

impl Call {
    copies! {
        cuMemcpy(CUdeviceptr, CUdeviceptr);
        cuMemcpyAsync(CUdeviceptr, CUdeviceptr, stream);
        cuMemcpyDtoD_v2(CUdeviceptr, CUdeviceptr);
        cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, stream);
        cuMemcpyHtoD_v2(CUdeviceptr, *const c_void);
        cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, stream);
        cuMemcpyDtoH_v2(*mut c_void, CUdeviceptr);
        cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, stream);
    }

    fills! {
        cuMemsetD8_v2(c_uchar);
        cuMemsetD8Async(c_uchar, stream);
        cuMemsetD16_v2(c_ushort);
        cuMemsetD16Async(c_ushort, stream);
        cuMemsetD32_v2(c_uint);
        cuMemsetD32Async(c_uint, stream);
    }

    pub(super) unsafe fn cuMemcpyPeerAsync(
        &mut self,
        to: CUdeviceptr,
        receiver: CUcontext,
        from: CUdeviceptr,
        sender: CUcontext,
        bytes: usize,
        stream: CUstream,
    ) -> Status {
        let (contexts, id) =
            ((self.context_named(receiver)?, self.context_named(sender)?), self.stream(stream)?);
        self.check_not_captured(id)?;
        // SAFETY: the caller vouches for any host memory.
        unsafe { self.copy(to, from, Rows::one(bytes), Some(stream), Some(contexts)) }
    }

    pub(super) unsafe fn cuMemcpy3DAsync_v2(
        &mut self,
        params: Option<&CUDA_MEMCPY3D>,
        stream: CUstream,
    ) -> Status {
        let params = required(params)?;
        #[cfg(unix)]
        let params = &self.without_arrays(*params)?;
        let (to, from, rows) = Rows::of(params)?;
        // SAFETY: the caller vouches for any host memory.
        unsafe { self.copy(to, from, rows, Some(stream), None) }
    }

    pub(super) fn refuse_access(&mut self, trap: Trap) -> Failure {
        match trap {
            Trap::Mistake(kind, _, what) => {
                self.refuse(kind, CUresult::CUDA_ERROR_INVALID_VALUE, what)
            }
            _ => fail!(CUDA_ERROR_INVALID_VALUE),
        }
    }

    /// Where `bytes` at `address` lie, and whether that is on the host. `context` must reach them.
    pub(super) fn locate(
        &mut self,
        address: u64,
        bytes: usize,
        context: Context,
    ) -> Status<(Place, bool)> {
        if self.memory.is_pageable(address) {
            return Ok((Place::Pageable(address as usize), true));
        }
        if AddressSpace::covers(address) {
            let readable = self.memory.space.check_readable(address, bytes, context.device);
            readable.map_err(|trap| self.refuse_access(trap))?;
            return Ok((Place::Mapped(address, context.device), false));
        }
        let found = self
            .memory
            .find(address, bytes)
            .map(|(block, _)| (block.address, block.serial, block.kind));
        let (start, serial, kind) = found.map_err(|trap| self.refuse_access(trap))?;
        self.memory.check_reachable(start, context).map_err(|message| {
            self.refuse(ReportKind::WrongContext, CUresult::CUDA_ERROR_INVALID_VALUE, message)
        })?;
        Ok((Place::Block(address, serial), kind == Kind::Pinned))
    }

    /// With no stream, this is one of the synchronous copies.
    ///
    /// # Safety
    /// An address that is not the driver's is valid host memory: until this returns or, if the copy
    /// is captured, whenever the graph runs.
    unsafe fn copy(
        &mut self,
        to: u64,
        from: u64,
        rows: Rows,
        stream: Option<CUstream>,
        peers: Option<(Context, Context)>,
    ) -> Status {
        let id = self.stream_for_work(stream.unwrap_or(CU_STREAM_LEGACY))?;
        let context = self.streams[&id].context;
        if stream.is_none() {
            self.check_capture_modes()?;
        }
        let Some([written, read]) = rows.spans() else { return Ok(()) };
        let (receiver, sender) = peers.unwrap_or((context, context));
        let ((to, to_host), (mut from, from_host)) =
            (self.locate(to, written, receiver)?, self.locate(from, read, sender)?);
        let is_captured = self.membership(id)?.is_some();
        let blocks = matches!(to, Place::Pageable(_))
            || (to_host && from_host)
            || (stream.is_none() && (to_host || from_host));
        if let (Place::Pageable(address), false, false) = (&from, is_captured, blocks) {
            // SAFETY: as the caller promises.
            from = Place::Snapshot(
                unsafe {
                    std::slice::from_raw_parts(std::ptr::with_exposed_provenance(*address), read)
                }
                .into(),
            );
        }
        self.issue(id, "a copy", Action::Copy { to, from, rows, extents: extents::declared() })?;
        if is_captured || !blocks {
            return Ok(());
        }
        self.reach(&self.queues.tail(id));
        self.wait_status(context)
    }

    fn fill(&mut self, address: u64, pattern: &[u8], count: usize, stream: CUstream) -> Status {
        let (id, bytes) = (self.stream_for_work(stream)?, count.saturating_mul(pattern.len()));
        if bytes == 0 {
            return Ok(());
        }
        let action = self.prepare_fill(address, pattern, bytes, self.streams[&id].context)?;
        self.issue(id, "a fill", action)
    }

    pub(super) fn prepare_fill(
        &mut self,
        address: u64,
        pattern: &[u8],
        bytes: usize,
        context: Context,
    ) -> Status<Action> {
        let (to, _) = self.locate(address, bytes, context)?;
        if matches!(to, Place::Pageable(_)) || !address.is_multiple_of(pattern.len() as u64) {
            return Err(fail!(
                CUDA_ERROR_INVALID_VALUE,
                "{address:#x} is not aligned memory of the driver's"
            ));
        }
        Ok(Action::Fill { to, pattern: pattern.to_vec(), bytes, extents: extents::declared() })
    }
}

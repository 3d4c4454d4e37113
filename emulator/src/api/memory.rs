//! Plain and pinned memory.

use std::ffi::{c_uint, c_void};
use std::ptr::NonNull;

use cudrive_sys::*;

use super::Call;
use super::c_values::{Out, required};
use crate::ReportKind;
use crate::machine::{AddressSpace, Kind, Status, fail};

impl Call {
    pub(super) fn allocate(&mut self, bytes: usize, kind: Kind) -> Status<u64> {
        let context = self.current()?;
        self.allocate_in(context, bytes, kind)
    }

    /// The kind of the allocation that starts at `address`, which has not been freed.
    pub(super) fn check_freeable(&mut self, address: u64, pinned: bool) -> Status<Kind> {
        if AddressSpace::covers(address) {
            return Err(fail!(
                CUDA_ERROR_INVALID_VALUE,
                "{address:#x} is virtual memory, which is unmapped instead"
            ));
        }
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
            let (size, now) = (self.memory.blocks[&address].size, self.queues.next_serial());
            self.memory.pools.entry(pool).and_modify(|pool| {
                pool.miscounted += size;
                pool.trim(pool.release_threshold as usize, now);
            });
        }
        // The driver waits for running work, except before freeing a pool's block.
        if !matches!(kind, Kind::Pooled(_)) {
            self.drain(self.memory.blocks[&address].context);
        }
        self.check_host_waited_for(address, "frees");
        self.memory.remove(address, super::current_function());
        Ok(())
    }

    /// Reports a race if the host has not waited for every access to the block that this call takes away.
    pub(super) fn check_host_waited_for(&mut self, address: u64, verb: &str) {
        let block = &self.memory.blocks[&address];
        if let Some(user) = block.history.unknown_to_host(self.queues.next_serial()) {
            let message = format!(
                "nothing orders {user} and {}, which {verb} {block}",
                super::current_function()
            );
            self.report(ReportKind::Race, message);
        }
    }

    pub(super) fn cuMemGetInfo_v2(&mut self, free: Out<usize>, total: Out<usize>) -> Status {
        let device = self.current()?.device;
        free.offer(self.free_bytes(device));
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
        if self.is_registered(start.addr() as u64) {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE, "the memory is registered"));
        }
        self.free_now(start.addr() as u64, true)
    }

    pub(super) unsafe fn cuMemHostRegister_v2(
        &mut self,
        start: *mut c_void,
        bytes: usize,
        flags: c_uint,
    ) -> Status {
        self.check_capture_modes()?;
        let is_read_only = flags & cudrive_sys::CU_MEMHOSTREGISTER_READ_ONLY != 0;
        let (context, start) =
            (self.current()?, required(NonNull::new(start).filter(|_| bytes > 0))?);
        // SAFETY: the caller keeps the bytes until it unregisters them.
        unsafe { self.memory.register(start.cast(), bytes, is_read_only, context) }
    }

    pub(super) fn cuMemHostUnregister(&mut self, start: *mut c_void) -> Status {
        let address = start.addr() as u64;
        if !self.is_registered(address) {
            return Err(fail!(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED));
        }
        self.free_now(address, true)
    }

    fn is_registered(&self, address: u64) -> bool {
        self.memory.blocks.get(&address).is_some_and(|block| block.is_registered())
    }

    pub(super) fn cuMemHostGetDevicePointer_v2(
        &mut self,
        device: Out<CUdeviceptr>,
        host: *mut c_void,
        _flags: c_uint,
    ) -> Status {
        let address = host.addr() as u64;
        match self.memory.find(address, 1) {
            Ok((block, _)) if block.kind == Kind::Pinned => device.set(address),
            _ => Err(fail!(CUDA_ERROR_INVALID_VALUE, "{address:#x} is not pinned")),
        }
    }
}

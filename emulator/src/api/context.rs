//! Primary contexts, and each thread's stack of them.

use std::ffi::{c_int, c_uint};

use cudrive_sys::{CUcontext, CUdevice};

use super::Call;
use super::c_values::Out;
use crate::machine::{CONTEXT_STACK, Context, MOST_URGENT_PRIORITY, Status, fail};

impl Call {
    pub(super) fn cuDevicePrimaryCtxRetain(
        &mut self,
        context: Out<CUcontext>,
        device: CUdevice,
    ) -> Status {
        let device = self.device(device)?;
        context.set(self.context_of(device).handle())?;
        self.primaries[device].retains += 1;
        Ok(())
    }

    pub(super) fn cuDevicePrimaryCtxRelease_v2(&mut self, device: CUdevice) -> Status {
        let context = self.context_of(self.device(device)?);
        if self.primaries[context.device].retains == 1 {
            self.drain(context);
        }
        self.context_named(context.handle())?;
        let primary = &mut self.primaries[context.device];
        primary.retains -= 1;
        if primary.retains == 0 {
            // Its objects go stale, and are still listed as leaks. A fault stays.
            primary.generation += 1;
            for (_, id) in std::mem::take(&mut primary.default_streams) {
                self.streams.remove(&id);
                self.queues.close(id);
            }
        }
        Ok(())
    }

    pub(super) fn cuDevicePrimaryCtxGetState(
        &mut self,
        device: CUdevice,
        flags: Out<c_uint>,
        active: Out<c_int>,
    ) -> Status {
        active.set((self.primaries[self.device(device)?].retains > 0).into())?;
        flags.set(0)
    }

    pub(super) fn cuCtxGetCurrent(&mut self, context: Out<CUcontext>) -> Status {
        context.set(self.top_of_stack().map_or(std::ptr::null_mut(), Context::handle))
    }

    pub(super) fn cuCtxPushCurrent_v2(&mut self, context: CUcontext) -> Status {
        let device = self.context_named(context)?.device;
        CONTEXT_STACK.with_borrow_mut(|stack| {
            let full =
                || fail!(CUDA_ERROR_NOT_SUPPORTED, "the emulator's stack of contexts is full");
            *stack.devices.get_mut(stack.depth).ok_or_else(full)? = device;
            stack.depth += 1;
            Ok(())
        })
    }

    pub(super) fn cuCtxPopCurrent_v2(&mut self, context: Out<CUcontext>) -> Status {
        context
            .offer(self.top_of_stack().ok_or_else(|| fail!(CUDA_ERROR_INVALID_CONTEXT))?.handle());
        CONTEXT_STACK.with_borrow_mut(|stack| stack.depth -= 1);
        Ok(())
    }

    pub(super) fn cuCtxSetCurrent(&mut self, context: CUcontext) -> Status {
        let wanted = (!context.is_null()).then(|| self.context_named(context)).transpose()?;
        CONTEXT_STACK.with_borrow_mut(|stack| stack.depth = stack.depth.saturating_sub(1));
        wanted.map_or(Ok(()), |_| self.cuCtxPushCurrent_v2(context))
    }

    pub(super) fn cuCtxGetDevice(&mut self, device: Out<CUdevice>) -> Status {
        device.set(self.current()?.device as CUdevice)
    }

    pub(super) fn cuCtxGetStreamPriorityRange(
        &mut self,
        least: Out<c_int>,
        greatest: Out<c_int>,
    ) -> Status {
        self.current()?;
        least.offer(0);
        greatest.offer(MOST_URGENT_PRIORITY);
        Ok(())
    }

    pub(super) fn cuDeviceCanAccessPeer(
        &mut self,
        can: Out<c_int>,
        user: CUdevice,
        owner: CUdevice,
    ) -> Status {
        can.set((self.device(user)? != self.device(owner)? && self.config.peers).into())
    }

    pub(super) fn cuCtxEnablePeerAccess(&mut self, owner: CUcontext, _flags: c_uint) -> Status {
        let (user, owner) = (self.current()?, self.context_named(owner)?);
        if user == owner || !self.config.peers {
            return Err(fail!(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED));
        }
        let is_new = self.memory.peers.insert((user, owner));
        is_new.then_some(()).ok_or_else(|| fail!(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED))
    }

    pub(super) fn cuCtxSynchronize(&mut self) -> Status {
        let context = self.current()?;
        self.check_none_captured_in(context)?;
        self.drain(context);
        self.wait_status(context)
    }
}

//! Primary and private contexts, and each thread's stack of them.

use std::ffi::{c_int, c_uint};

use cudrive_sys::{CUcontext, CUctxCreateParams, CUdevice, CUexecAffinityParam};

use super::Call;
use super::c_values::{Out, required};
use super::settings::checked_flags;
use crate::machine::{CONTEXT_STACK, Context, ContextSlot, MOST_URGENT_PRIORITY, Status, fail};

impl Call {
    pub(super) fn cuDevicePrimaryCtxRetain(
        &mut self,
        context: Out<CUcontext>,
        device: CUdevice,
    ) -> Status {
        let device = self.device(device)?;
        context.set(self.context_at(device).handle())?;
        self.contexts[device].retains += 1;
        Ok(())
    }

    pub(super) fn cuDevicePrimaryCtxRelease_v2(&mut self, device: CUdevice) -> Status {
        let context = self.context_at(self.device(device)?);
        self.release_context(context)
    }

    pub(super) fn cuCtxCreate_v2(
        &mut self,
        context: Out<CUcontext>,
        flags: c_uint,
        device: CUdevice,
    ) -> Status {
        let mut created =
            ContextSlot { device: self.device(device)?, retains: 1, ..ContextSlot::default() };
        created.settings.flags = checked_flags(flags)?;
        required(Some(()).filter(|()| !context.is_null()))?;
        self.check_capture_modes()?;
        self.contexts.push(created);
        let handle = self.context_at(self.contexts.len() - 1).handle();
        self.cuCtxPushCurrent_v2(handle).inspect_err(|_| _ = self.contexts.pop())?;
        context.set(handle)
    }

    pub(super) fn cuCtxCreate_v3(
        &mut self,
        context: Out<CUcontext>,
        _limits: *mut CUexecAffinityParam,
        count: c_int,
        flags: c_uint,
        device: CUdevice,
    ) -> Status {
        if count != 0 {
            return Err(fail!(CUDA_ERROR_UNSUPPORTED_EXEC_AFFINITY));
        }
        self.cuCtxCreate_v2(context, flags, device)
    }

    pub(super) fn cuCtxCreate_v4(
        &mut self,
        context: Out<CUcontext>,
        params: Option<&mut CUctxCreateParams>,
        flags: c_uint,
        device: CUdevice,
    ) -> Status {
        let params = params.map_or_else(CUctxCreateParams::default, |params| *params);
        if !params.cigParams.is_null() {
            return Err(fail!(
                CUDA_ERROR_NOT_SUPPORTED,
                "the emulator shares no context with graphics"
            ));
        }
        self.cuCtxCreate_v3(
            context,
            params.execAffinityParams,
            params.numExecAffinityParams,
            flags,
            device,
        )
    }

    pub(super) fn cuCtxDestroy_v2(&mut self, handle: CUcontext) -> Status {
        let context = self.context_named(handle)?;
        if context.is_primary() {
            return Err(fail!(
                CUDA_ERROR_INVALID_CONTEXT,
                "a primary context is released, not destroyed"
            ));
        }
        self.check_capture_modes()?;
        if self.top_of_stack() == Some(context) {
            CONTEXT_STACK.with_borrow_mut(|stack| stack.depth -= 1);
        }
        self.release_context(context)
    }

    pub(super) fn release_context(&mut self, context: Context) -> Status {
        if self.contexts[context.slot].retains == 1 {
            self.drain(context);
        }
        self.context_named(context.handle())?;
        let own = &mut self.contexts[context.slot];
        own.retains -= 1;
        if own.retains == 0 {
            // Its objects go stale, and are still listed as leaks. A fault stays.
            own.generation += 1;
            own.settings = Default::default();
            for (_, id) in std::mem::take(&mut own.default_streams) {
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
        let primary = &self.contexts[self.device(device)?];
        active.set((primary.retains > 0).into())?;
        flags.set(primary.settings.flags)
    }

    pub(super) fn cuCtxGetCurrent(&mut self, context: Out<CUcontext>) -> Status {
        context.set(self.top_of_stack().map_or(std::ptr::null_mut(), Context::handle))
    }

    pub(super) fn cuCtxPushCurrent_v2(&mut self, context: CUcontext) -> Status {
        let slot = self.context_named(context)?.slot;
        CONTEXT_STACK.with_borrow_mut(|stack| {
            let full =
                || fail!(CUDA_ERROR_NOT_SUPPORTED, "the emulator's stack of contexts is full");
            *stack.slots.get_mut(stack.depth).ok_or_else(full)? = slot;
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
        if user.device == owner.device || !self.config.peers {
            return Err(fail!(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED));
        }
        let is_new = self.memory.peers.insert((user, owner));
        is_new.then_some(()).ok_or_else(|| fail!(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED))
    }

    /// Null names the current one.
    fn named_or_current(&mut self, handle: CUcontext) -> Status<Context> {
        if handle.is_null() { self.current() } else { self.context_named(handle) }
    }

    pub(super) fn cuCtxGetDevice_v2(
        &mut self,
        device: Out<CUdevice>,
        context: CUcontext,
    ) -> Status {
        device.set(self.named_or_current(context)?.device as CUdevice)
    }

    pub(super) fn cuCtxSynchronize(&mut self) -> Status {
        self.cuCtxSynchronize_v2(std::ptr::null_mut())
    }

    pub(super) fn cuCtxSynchronize_v2(&mut self, context: CUcontext) -> Status {
        let context = self.named_or_current(context)?;
        self.check_none_captured_in(context)?;
        self.synchronize(&self.queues.tails(|other| other == context), context)
    }
}

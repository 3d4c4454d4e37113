//! Streams and callbacks.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;

use cudrive_sys::{CUcontext, CUhostFn, CUresult, CUstream, CUstreamCallback};

use super::Call;
use super::c_values::{Handle, Out, required};
use crate::machine::{Action, AfterFault, Callback, Clock, Context, Status, Stream, fail};

/// # Safety
/// `function` takes `data`, whenever the stream or graph gets there.
pub(super) unsafe fn host_function(function: CUhostFn, data: *mut c_void) -> Status<Action> {
    let (function, data) = (required(function)?, data.expose_provenance());
    // SAFETY: as the caller promises.
    let run = Arc::new(move |_| unsafe { function(std::ptr::with_exposed_provenance_mut(data)) });
    Ok(Action::Callback(Callback { run, after_fault: AfterFault::Skipped }))
}

impl Call {
    pub(super) fn cuStreamCreate(&mut self, stream: Out<CUstream>, flags: c_uint) -> Status {
        self.cuStreamCreateWithPriority(stream, flags, 0)
    }

    pub(super) fn cuStreamCreateWithPriority(
        &mut self,
        stream: Out<CUstream>,
        flags: c_uint,
        priority: c_int,
    ) -> Status {
        self.wait_for_blocked(None);
        let context = self.current()?;
        if flags > 1 || stream.is_null() {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE));
        }
        let created = Stream { is_blocking: flags == 0, ..Stream::new(context, priority) };
        stream.set_handle(self.add_stream(created))
    }

    pub(super) fn cuStreamDestroy_v2(&mut self, Handle(id): Handle) -> Status {
        if let Some(member) = self.take::<Stream>(id)?.capture {
            self.kill(member.capture, CUresult::CUDA_SUCCESS);
        }
        self.queues.close(id);
        Ok(())
    }

    pub(super) fn cuStreamGetPriority(&mut self, stream: CUstream, priority: Out<c_int>) -> Status {
        let id = self.stream(stream)?;
        priority.set(self.streams[&id].attributes.priority)
    }

    pub(super) fn cuStreamGetFlags(&mut self, stream: CUstream, flags: Out<c_uint>) -> Status {
        let id = self.stream(stream)?;
        flags.set((!self.streams[&id].is_blocking && !self.streams[&id].is_legacy).into())
    }

    pub(super) fn cuStreamGetCtx(&mut self, stream: CUstream, context: Out<CUcontext>) -> Status {
        let id = self.stream(stream)?;
        context.set(self.streams[&id].context.handle())
    }

    pub(super) fn cuStreamSynchronize(&mut self, stream: CUstream) -> Status {
        let (clock, context) = self.awaited(stream)?;
        self.synchronize(&clock, context)
    }

    pub(super) fn cuStreamQuery(&mut self, stream: CUstream) -> Status {
        let id = self.stream(stream)?;
        self.wait_for_blocked(Some(id));
        let (clock, context) = self.awaited(stream)?;
        self.query(&clock, context)
    }

    fn awaited(&mut self, stream: CUstream) -> Status<(Clock, Context)> {
        let id = self.stream(stream)?;
        self.check_not_captured(id)?;
        self.check_capture_modes()?;
        let mut clock = self.implicit_order(id);
        clock.join(&self.queues.tail(id));
        Ok((clock, self.streams[&id].context))
    }

    pub(super) unsafe fn cuLaunchHostFunc(
        &mut self,
        stream: CUstream,
        function: CUhostFn,
        data: *mut c_void,
    ) -> Status {
        let id = self.stream_for_work(stream)?;
        // SAFETY: as the caller promises.
        self.issue(id, "a host function", unsafe { host_function(function, data) }?)
    }

    pub(super) unsafe fn cuStreamAddCallback(
        &mut self,
        stream: CUstream,
        function: CUstreamCallback,
        data: *mut c_void,
        _flags: c_uint,
    ) -> Status {
        let (id, function) = (self.stream_for_work(stream)?, required(function)?);
        self.check_not_captured(id)?;
        let (stream, data) = (stream.addr(), data.expose_provenance());
        // SAFETY: the caller gives a function that takes `data`, whenever the stream gets there.
        let run = Arc::new(move |status| unsafe {
            function(
                std::ptr::without_provenance_mut(stream),
                status,
                std::ptr::with_exposed_provenance_mut(data),
            );
        });
        self.issue(
            id,
            "a callback",
            Action::Callback(Callback { run, after_fault: AfterFault::Called }),
        )
    }
}

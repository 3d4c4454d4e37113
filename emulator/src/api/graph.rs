//! Capturing, instantiating and launching graphs.

use std::ffi::c_ulonglong;

use cudrive_sys::*;

use super::Call;
use super::c_values::{Handle, Out, required};
use crate::machine::{Exec, Graph, Id, Status, THREAD_MODE, fail};

fn checked(mode: CUstreamCaptureMode) -> Status<CUstreamCaptureMode> {
    mode.name().map(|_| mode).ok_or_else(|| fail!(CUDA_ERROR_INVALID_VALUE))
}

impl Call {
    pub(super) fn cuThreadExchangeStreamCaptureMode(
        &mut self,
        mode: Option<&mut CUstreamCaptureMode>,
    ) -> Status {
        let mode = required(mode)?;
        *mode = THREAD_MODE.replace(checked(*mode)?);
        Ok(())
    }

    pub(super) fn cuStreamBeginCapture_v2(
        &mut self,
        stream: CUstream,
        mode: CUstreamCaptureMode,
    ) -> Status {
        let id = self.stream(stream)?;
        self.begin_capture(id, checked(mode)?)
    }

    pub(super) fn cuStreamEndCapture(&mut self, stream: CUstream, graph: Out<CUgraph>) -> Status {
        graph.set(std::ptr::null_mut())?;
        let id = self.stream(stream)?;
        let captured = self.end_capture(id)?;
        graph.set_handle(self.graphs.add(captured))
    }

    pub(super) fn cuStreamIsCapturing(
        &mut self,
        stream: CUstream,
        status: Out<CUstreamCaptureStatus>,
    ) -> Status {
        let id = self.stream(stream)?;
        status.set(match self.membership(id) {
            Ok(None) => CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE,
            Ok(Some(_)) => CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE,
            Err(_) => CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_INVALIDATED,
        })
    }

    pub(super) fn cuGraphGetNodes(
        &mut self,
        Handle(id): Handle,
        nodes: Out<CUgraphNode>,
        count: Out<usize>,
    ) -> Status {
        if !nodes.is_null() {
            return Err(fail!(
                CUDA_ERROR_NOT_SUPPORTED,
                "the emulator counts nodes, but has no handles for them"
            ));
        }
        count.set(self.get::<Graph>(id)?.nodes.len())
    }

    pub(super) fn cuGraphDestroy(&mut self, Handle(id): Handle) -> Status {
        self.take::<Graph>(id).map(drop)
    }

    pub(super) fn cuGraphInstantiateWithFlags(
        &mut self,
        exec: Out<CUgraphExec>,
        Handle(id): Handle,
        flags: c_ulonglong,
    ) -> Status {
        let context = self.current()?;
        self.check_capture_modes()?;
        if flags != 0 {
            return Err(fail!(
                CUDA_ERROR_NOT_SUPPORTED,
                "the emulator does not implement instantiation flags"
            ));
        }
        let nodes = self.get::<Graph>(id)?.nodes.clone();
        let instantiated = self.instantiate(nodes, context);
        exec.set_handle(self.execs.add(instantiated))
    }

    pub(super) fn cuGraphExecDestroy(&mut self, Handle(id): Handle) -> Status {
        self.check_capture_modes()?;
        self.take::<Exec>(id)?.side_queues.into_iter().for_each(|queue| self.queues.close(queue));
        Ok(())
    }

    pub(super) fn cuGraphUpload(&mut self, Handle(id): Handle, stream: CUstream) -> Status {
        self.stream_for_graph(id, stream).map(drop)
    }

    pub(super) fn cuGraphLaunch(&mut self, Handle(id): Handle, stream: CUstream) -> Status {
        self.stream_for_graph(id, stream).map(|stream| self.launch_graph(id, stream))
    }

    fn stream_for_graph(&mut self, id: Id, stream: CUstream) -> Status<Id> {
        let stream = self.stream_for_work(stream)?;
        let own = self.get::<Exec>(id)?.context;
        self.check_current("the graph", own)?;
        self.check_not_captured(stream).map(|()| stream)
    }
}

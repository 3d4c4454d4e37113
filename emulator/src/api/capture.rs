//! Stream capture.

use cudrive_sys::*;

use super::Call;
use super::c_values::{Handle, Out, ids, required};
use super::graph::check_no_edge_data;
use crate::machine::{Status, THREAD_MODE, fail};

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
        self.begin_capture(id, checked(mode)?, None)
    }

    pub(super) fn cuStreamEndCapture(&mut self, stream: CUstream, graph: Out<CUgraph>) -> Status {
        graph.set(std::ptr::null_mut())?;
        let id = self.stream(stream)?;
        graph.set_handle(self.end_capture(id)?)
    }

    pub(super) fn cuStreamIsCapturing(
        &mut self,
        stream: CUstream,
        status: Out<CUstreamCaptureStatus>,
    ) -> Status {
        let id = self.stream(stream)?;
        if self.implicit_capture(id).is_some() {
            return Err(fail!(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT));
        }
        status.set(match self.membership(id) {
            Ok(None) => CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE,
            Ok(Some(_)) => CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE,
            Err(_) => CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_INVALIDATED,
        })
    }

    pub(super) unsafe fn cuStreamBeginCaptureToGraph(
        &mut self,
        stream: CUstream,
        Handle(graph): Handle,
        after: *const CUgraphNode,
        data: *const CUgraphEdgeData,
        count: usize,
        mode: CUstreamCaptureMode,
    ) -> Status {
        // SAFETY: the caller gives that many nodes.
        let (id, after) = (self.stream(stream)?, unsafe { ids(after, count) }?);
        check_no_edge_data(data)?;
        self.check_nodes_in(graph, &after)?;
        self.begin_capture(id, checked(mode)?, Some((graph, after)))
    }

    pub(super) fn cuStreamGetCaptureInfo_v2(
        &mut self,
        stream: CUstream,
        status: Out<CUstreamCaptureStatus>,
        capture: Out<u64>,
        graph: Out<CUgraph>,
        frontier: Out<*const CUgraphNode>,
        count: Out<usize>,
    ) -> Status {
        self.cuStreamIsCapturing(stream, status)?;
        let id = self.stream(stream)?;
        if let Some(member) = &self.streams[&id].capture {
            capture.offer(member.capture as u64);
            graph.offer(std::ptr::without_provenance_mut(self.captures[&member.capture].graph));
            frontier.offer(member.frontier.as_ptr().cast());
            count.offer(member.frontier.len());
        }
        Ok(())
    }
}

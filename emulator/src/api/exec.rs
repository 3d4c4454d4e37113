//! Instantiating, updating and launching graphs.

use std::ffi::{c_uint, c_ulonglong};
use std::sync::Arc;

use cudrive_sys::*;

use super::Call;
use super::c_values::{Handle, Out, required};
use crate::machine::{Exec, Graph, Id, Node, Program, Status, Step, UpdateRules, Work, fail};

const USE_NODE_PRIORITY: u64 =
    CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY.0 as u64;
/// No graph has allocation nodes here, so this has nothing to free.
const AUTO_FREE: u64 =
    CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH.0 as u64;

/// Only `cuGraphInstantiateWithParams` takes this.
const UPLOAD: u64 = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD.0 as u64;
/// The host can launch such a graph too. A kernel that tries to is reported.
const DEVICE_LAUNCH: u64 =
    CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH.0 as u64;

impl Exec {
    fn update_rules(&self) -> UpdateRules {
        let uses_priorities = self.flags & USE_NODE_PRIORITY != 0;
        UpdateRules { uses_priorities, was_launched: self.last_launch.is_some() }
    }
}

impl Call {
    pub(super) fn cuGraphInstantiateWithFlags(
        &mut self,
        exec: Out<CUgraphExec>,
        Handle(source): Handle,
        flags: c_ulonglong,
    ) -> Status {
        let context = self.current()?;
        self.check_capture_modes()?;
        if flags & !(USE_NODE_PRIORITY | AUTO_FREE | DEVICE_LAUNCH) != 0
            || flags & (AUTO_FREE | DEVICE_LAUNCH) == AUTO_FREE | DEVICE_LAUNCH
        {
            return Err(fail!(
                CUDA_ERROR_INVALID_VALUE,
                "the instantiation flags {flags:#x} are not allowed"
            ));
        }
        let has_executable = self.execs.values().any(|exec| exec.source == source);
        if self.get::<Graph>(source)?.is_body
            || (has_executable && self.has_conditionals(source)?)
        {
            return Err(fail!(
                CUDA_ERROR_NOT_SUPPORTED,
                "a body has no executable, and a graph with one has one at most"
            ));
        }
        let program = Arc::new(self.compile(source)?);
        exec.set_handle(self.execs.add(Exec { context, source, program, flags, last_launch: None }))
    }

    pub(super) fn cuGraphInstantiateWithParams(
        &mut self,
        exec: Out<CUgraphExec>,
        source: Handle,
        params: Option<&mut CUDA_GRAPH_INSTANTIATE_PARAMS>,
    ) -> Status {
        let params = required(params)?;
        (params.hErrNode_out, params.result_out) =
            (std::ptr::null_mut(), CUgraphInstantiateResult::CUDA_GRAPH_INSTANTIATE_ERROR);
        if params.flags & UPLOAD != 0 {
            self.stream_for_work(params.hUploadStream)?;
        }
        self.cuGraphInstantiateWithFlags(exec, source, params.flags & !UPLOAD)?;
        params.result_out = CUgraphInstantiateResult::CUDA_GRAPH_INSTANTIATE_SUCCESS;
        Ok(())
    }

    pub(super) fn cuGraphExecGetFlags(&mut self, Handle(id): Handle, flags: Out<u64>) -> Status {
        // The header promises this flag too, but the driver leaves it out.
        flags.set(self.get::<Exec>(id)?.flags & !USE_NODE_PRIORITY)
    }

    pub(super) fn cuGraphExecDestroy(&mut self, Handle(id): Handle) -> Status {
        self.check_capture_modes()?;
        self.take::<Exec>(id).map(drop)
    }

    pub(super) fn cuGraphUpload(&mut self, Handle(id): Handle, stream: CUstream) -> Status {
        self.stream_for_graph(id, stream).map(drop)
    }

    pub(super) fn cuGraphLaunch(&mut self, Handle(id): Handle, stream: CUstream) -> Status {
        let stream = self.stream_for_graph(id, stream)?;
        self.launch_graph(id, stream)
    }

    fn stream_for_graph(&mut self, id: Id, stream: CUstream) -> Status<Id> {
        let stream = self.stream_for_work(stream)?;
        let own = self.get::<Exec>(id)?.context;
        self.check_current("the graph", own)?;
        self.check_not_captured(stream).map(|()| stream)
    }

    pub(super) fn cuGraphExecUpdate_v2(
        &mut self,
        Handle(id): Handle,
        Handle(graph): Handle,
        info: Out<CUgraphExecUpdateResultInfo>,
    ) -> Status {
        let (mut new, exec) = (self.compile(graph)?, self.get::<Exec>(id)?);
        if let Err((result, node)) = new.succeed(&exec.program, exec.update_rules()) {
            let errorNode = std::ptr::without_provenance_mut(node);
            info.set(CUgraphExecUpdateResultInfo { result, errorNode, ..Default::default() })?;
            return Err(fail!(CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE));
        }
        exec.program = Arc::new(new);
        info.set(CUgraphExecUpdateResultInfo::default())
    }

    pub(super) unsafe fn cuGraphExecKernelNodeSetParams_v2(
        &mut self,
        exec: Handle,
        node: Handle,
        params: Option<&CUDA_KERNEL_NODE_PARAMS>,
    ) -> Status {
        // SAFETY: the caller gives a pointer to each of the kernel's arguments.
        let work = unsafe { self.kernel_work(required(params)?) }?;
        self.replace_work(exec, node, work)
    }

    pub(super) unsafe fn cuGraphExecMemcpyNodeSetParams(
        &mut self,
        exec: Handle,
        node: Handle,
        params: Option<&CUDA_MEMCPY3D>,
        context: CUcontext,
    ) -> Status {
        // SAFETY: the caller vouches for any host memory.
        let work = unsafe { self.copy_work(required(params)?, context) }?;
        self.replace_work(exec, node, work)
    }

    pub(super) fn cuGraphExecMemsetNodeSetParams(
        &mut self,
        exec: Handle,
        node: Handle,
        params: Option<&CUDA_MEMSET_NODE_PARAMS>,
        context: CUcontext,
    ) -> Status {
        let work = self.fill_work(required(params)?, context)?;
        self.replace_work(exec, node, work)
    }

    pub(super) fn cuGraphExecChildGraphNodeSetParams(
        &mut self,
        Handle(id): Handle,
        Handle(node): Handle,
        Handle(graph): Handle,
    ) -> Status {
        self.get::<Node>(node)?;
        let (mut new, exec) = (self.compile(graph)?, self.get::<Exec>(id)?);
        let rules = exec.update_rules();
        let child = Arc::make_mut(&mut exec.program).child_mut(node).ok_or_else(|| {
            fail!(CUDA_ERROR_INVALID_VALUE, "the executable has no such child graph node")
        })?;
        new.succeed(child, rules).map_err(|(why, _)| fail!(CUDA_ERROR_INVALID_VALUE, "{why:?}"))?;
        *child = Arc::new(new);
        Ok(())
    }

    pub(super) fn cuGraphNodeSetEnabled(
        &mut self,
        exec: Handle,
        node: Handle,
        enabled: c_uint,
    ) -> Status {
        self.step(exec, node).map(|step| step.is_enabled = enabled != 0)
    }

    pub(super) fn replace_work(
        &mut self,
        exec: Handle,
        node: Handle,
        mut work: Work<Arc<Program>>,
    ) -> Status {
        let step = self.step(exec, node)?;
        step.check_replaceable_by(&work)
            .map_err(|why| fail!(CUDA_ERROR_INVALID_VALUE, "{why:?}"))?;
        if let (Work::Plain(_, old), Work::Plain(_, new)) = (&mut step.work, &mut work)
            && let (Some(kept), Some(attributes)) = (old.attributes_mut(), new.attributes_mut())
        {
            *attributes = *kept;
            self.check_attributes(new)?;
            new.adopt_fixed_cluster();
        }
        self.step(exec, node)?.work = work;
        Ok(())
    }

    fn step(&mut self, Handle(exec): Handle, Handle(node): Handle) -> Status<&mut Step> {
        // The node must still be in its graph.
        self.get::<Node>(node)?;
        Arc::make_mut(&mut self.get::<Exec>(exec)?.program).step_mut(node).ok_or_else(|| {
            fail!(CUDA_ERROR_INVALID_VALUE, "the executable has no such kernel, copy or fill node")
        })
    }
}

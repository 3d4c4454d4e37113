//! Adding nodes, and reading them.

use std::ffi::c_uint;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use cudrive_sys::*;

use super::Call;
use super::c_values::{Handle, Out, ids, required};
use super::stream::host_function;
use crate::machine::{
    Action, Attributes, Branch, Condition, Event, Graph, Id, Node, Rows, Status, Work, fail,
    fresh_id,
};

/// The functions that add a node, which differ only in their last parameters and in its work.
macro_rules! adders {
    ($this:ident, $graph:ident; $($name:ident($($param:tt: $ty:ty),*) => $work:expr;)*) => {$(
        pub(super) unsafe fn $name(
            &mut $this,
            node: Out<CUgraphNode>,
            Handle($graph): Handle,
            after: *const CUgraphNode,
            count: usize,
            $($param: $ty),*
        ) -> Status {
            // SAFETY: the caller gives that many nodes, and parameters that are valid for the node.
            let (after, work) = unsafe {
                let after = ids(after, count)?;
                // First, since the work may own graphs, which a refusal would leak.
                $this.check_dependencies($graph, &after)?;
                (after, $work)
            };
            node.set_handle($this.add_node($graph, &after, work)?)
        }
    )*};
}

impl Call {
    adders! {
        self, graph;
        cuGraphAddEmptyNode() => Work::empty();
        cuGraphAddKernelNode_v2(params: Option<&CUDA_KERNEL_NODE_PARAMS>) => self.kernel_work(required(params)?)?;
        cuGraphAddMemcpyNode(params: Option<&CUDA_MEMCPY3D>, context: CUcontext) => self.copy_work(required(params)?, context)?;
        cuGraphAddMemsetNode(params: Option<&CUDA_MEMSET_NODE_PARAMS>, context: CUcontext) => self.fill_work(required(params)?, context)?;
        cuGraphAddHostNode(params: Option<&CUDA_HOST_NODE_PARAMS>) => {
            let params = required(params)?;
            Work::Plain("a host function".into(), host_function(params.fn_, params.userData)?)
        };
        cuGraphAddEventRecordNode(event: Handle) => self.get::<Event>(event.0).map(|_| Work::Record(event.0))?;
        cuGraphAddEventWaitNode(event: Handle) => self.get::<Event>(event.0).map(|_| Work::Wait(event.0))?;
        cuGraphAddChildGraphNode(child: Handle) => self.child_work(child.0)?;
        cuGraphAddNode(params: Option<&mut CUgraphNodeParams>) => self.conditional_work(graph, required(params)?)?;
    }

    /// # Safety
    /// `params` points to each of the kernel's arguments.
    pub(super) unsafe fn kernel_work<B>(
        &mut self,
        params: &CUDA_KERNEL_NODE_PARAMS,
    ) -> Status<Work<B>> {
        let function = if params.func.is_null() { params.kern.addr() } else { params.func.addr() };
        let grid = [params.gridDimX, params.gridDimY, params.gridDimZ];
        let block = [params.blockDimX, params.blockDimY, params.blockDimZ];
        let shared_bytes = params.sharedMemBytes as usize;
        // SAFETY: as the caller promises.
        let prepared = unsafe {
            self.prepare(
                function,
                grid,
                block,
                shared_bytes,
                Attributes::default(),
                params.kernelParams,
            )
        };
        prepared.map(|(name, action)| Work::Plain(name, action))
    }

    /// # Safety
    /// An address that is not the driver's is valid host memory whenever the graph runs.
    pub(super) unsafe fn copy_work<B>(
        &mut self,
        params: &CUDA_MEMCPY3D,
        context: CUcontext,
    ) -> Status<Work<B>> {
        let (context, (to, from, rows)) = (self.context_named(context)?, Rows::of(params)?);
        let [written, read] = required(rows.spans())?;
        let (to, from) =
            (self.locate(to, written, context)?.0, self.locate(from, read, context)?.0);
        Ok(Work::Plain(
            "a copy".into(),
            Action::Copy { to, from, rows, extents: super::extents::declared() },
        ))
    }

    pub(super) fn fill_work<B>(
        &mut self,
        params: &CUDA_MEMSET_NODE_PARAMS,
        context: CUcontext,
    ) -> Status<Work<B>> {
        let (context, word) = (self.context_named(context)?, params.value.to_le_bytes());
        check_one_row(params.width, params.height)?;
        let pattern =
            word.get(..params.elementSize as usize).filter(|word| word.len().is_power_of_two());
        let pattern = pattern.ok_or_else(|| fail!(CUDA_ERROR_INVALID_VALUE))?;
        let bytes = params.width.saturating_mul(pattern.len());
        Ok(Work::Plain("a fill".into(), self.prepare_fill(params.dst, pattern, bytes, context)?))
    }

    fn child_work(&mut self, child: Id) -> Status<Work<Id>> {
        if self.has_conditionals(child)? {
            return Err(fail!(CUDA_ERROR_NOT_SUPPORTED, "conditional nodes cannot be in a child"));
        }
        self.compile(child)?;
        self.embed(child)
    }

    fn conditional_work(&mut self, graph: Id, params: &mut CUgraphNodeParams) -> Status<Work<Id>> {
        use CUgraphConditionalNodeType as Kind;
        if params.type_ != CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL {
            return Err(fail!(
                CUDA_ERROR_NOT_SUPPORTED,
                "the emulator adds only conditional nodes this way"
            ));
        }
        // SAFETY: for this type, this is the member in use.
        let params = unsafe { &mut params.__bindgen_anon_1.conditional };
        let most_bodies = match (params.type_, self.config.version >= 12_080) {
            (Kind::CU_GRAPH_COND_TYPE_SWITCH, true) => u32::MAX,
            (Kind::CU_GRAPH_COND_TYPE_IF, true) => 2,
            (Kind::CU_GRAPH_COND_TYPE_IF | Kind::CU_GRAPH_COND_TYPE_WHILE, _) => 1,
            _ => 0,
        };
        let Graph { conditions, nodes, .. } = &*self.get::<Graph>(graph)?;
        let (condition, nodes) =
            (conditions.iter().find(|c| c.handle == params.handle).cloned(), nodes.clone());
        let uses_it = |node| matches!(&self.nodes[node].work, Work::Conditional(other) if other.condition.handle == params.handle);
        let is_valid = (1..=most_bodies).contains(&params.size) && !nodes.iter().any(uses_it);
        let condition = condition.filter(|_| is_valid).ok_or_else(|| {
            fail!(
                CUDA_ERROR_INVALID_VALUE,
                "the number of bodies is wrong, or the handle is not free"
            )
        })?;
        let body = |_| self.graphs.add(Graph { is_body: true, ..Graph::default() });
        let bodies: Vec<Id> = (0..params.size).map(body).collect();
        params.phGraph_out = bodies.as_ptr().cast_mut().cast();
        Ok(Work::Conditional(Branch { condition, kind: params.type_, bodies }))
    }

    pub(super) fn cuGraphConditionalHandleCreate(
        &mut self,
        result: Out<CUgraphConditionalHandle>,
        Handle(graph): Handle,
        context: CUcontext,
        initial: c_uint,
        flags: c_uint,
    ) -> Status {
        self.context_named(context)?;
        let (handle, initial) =
            (fresh_id() as u64, (flags == CU_GRAPH_COND_ASSIGN_DEFAULT).then_some(initial));
        let condition = Arc::new(Condition { handle, initial, value: AtomicU32::new(0) });
        self.get::<Graph>(graph)?.conditions.push(condition.clone());
        self.memory.conditions.retain(|_, condition| condition.strong_count() > 0);
        self.memory.conditions.insert(handle, Arc::downgrade(&condition));
        result.set(handle)
    }

    pub(super) fn cuGraphDestroyNode(&mut self, Handle(id): Handle) -> Status {
        let graph = self.destroy_node(id)?;
        self.get::<Graph>(graph)?.nodes.retain(|&other| other != id);
        self.nodes.values_mut().for_each(|other| other.dependencies.retain(|edge| edge.0 != id));
        Ok(())
    }

    pub(super) fn cuGraphNodeGetType(
        &mut self,
        Handle(id): Handle,
        kind: Out<CUgraphNodeType>,
    ) -> Status {
        kind.set(self.get::<Node>(id)?.work.node_type())
    }

    pub(super) fn cuGraphChildGraphNodeGetGraph(
        &mut self,
        Handle(id): Handle,
        graph: Out<CUgraph>,
    ) -> Status {
        match self.get::<Node>(id)?.work {
            Work::Child(own) => graph.set_handle(own),
            _ => Err(fail!(CUDA_ERROR_INVALID_VALUE, "it is not a child-graph node")),
        }
    }

    pub(super) fn cuGraphEventRecordNodeGetEvent(
        &mut self,
        Handle(id): Handle,
        event: Out<CUevent>,
    ) -> Status {
        match self.get::<Node>(id)?.work {
            Work::Record(own) => event.set_handle(own),
            _ => Err(fail!(CUDA_ERROR_INVALID_VALUE, "it is not an event-record node")),
        }
    }

    pub(super) fn cuGraphEventWaitNodeGetEvent(
        &mut self,
        Handle(id): Handle,
        event: Out<CUevent>,
    ) -> Status {
        match self.get::<Node>(id)?.work {
            Work::Wait(own) => event.set_handle(own),
            _ => Err(fail!(CUDA_ERROR_INVALID_VALUE, "it is not an event-wait node")),
        }
    }

    pub(super) fn cuGraphKernelNodeGetParams_v2(
        &mut self,
        Handle(id): Handle,
        params: Out<CUDA_KERNEL_NODE_PARAMS>,
    ) -> Status {
        let Node {
            work: Work::Plain(_, Action::Kernel { launch, function, .. }), arguments, ..
        } = self.get(id)?
        else {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE, "it is not a kernel node"));
        };
        if arguments.is_empty() {
            let slots = launch.module.functions[launch.kernel].params.iter();
            arguments.extend(
                slots.map(|slot| launch.params[slot.offset..].as_ptr().expose_provenance()),
            );
        }
        let ([gridDimX, gridDimY, gridDimZ], [blockDimX, blockDimY, blockDimZ]) =
            (launch.grid, launch.block);
        params.set(CUDA_KERNEL_NODE_PARAMS {
            func: std::ptr::without_provenance_mut(*function),
            gridDimX,
            gridDimY,
            gridDimZ,
            blockDimX,
            blockDimY,
            blockDimZ,
            sharedMemBytes: launch.dynamic_shared_bytes as c_uint,
            kernelParams: arguments.as_mut_ptr().cast(),
            ..Default::default()
        })
    }
}

fn check_one_row(width: usize, rows: usize) -> Status {
    match (width, rows) {
        (1.., 1) => Ok(()),
        (0, _) | (_, 0) => Err(fail!(CUDA_ERROR_INVALID_VALUE, "a node cannot be empty")),
        _ => Err(fail!(CUDA_ERROR_NOT_SUPPORTED, "the emulator does not implement pitched nodes")),
    }
}

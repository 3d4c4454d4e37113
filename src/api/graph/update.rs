//! Changing an executable, which is far cheaper than instantiating a new one.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use bytemuck::Pod;

use super::build::only_captured;
use super::inspect::kind_of;
use super::outline::{NodeOutline, Outline, fixed_cluster};
use super::{Graph, GraphExec, GraphGuard, Node, NodeKind};
use crate::base::{AccessKind, Retained, bail, error};
use crate::driver::call;
use crate::interop::graphics::SemaphoreState;
use crate::launch::with_node;
use crate::memory::linear_copy;
use crate::op::{Fill, NodeParams, Op, OwnedOp, Resources, SemaphoreOp, SemaphoreVerb};
use crate::sys::{CUgraphExecUpdateResult as Why, CUgraphExecUpdateResultInfo, CUresult};
use crate::{AsView, AsViewMut, Dim3, Error, ErrorKind, Kernel, LaunchArgs, LaunchConfig, Result};

/// # Updating
///
/// A change applies to later launches. Launches that are already enqueued keep their old work, and
/// the resources that the change replaces are released once those launches have finished.
///
/// Each `node` is a node of the graph that was instantiated. That graph's edges stay as they are,
/// so the new work must need no other edges.
impl GraphExec {
    /// Sets the kernel, shape and arguments of a kernel node, with the same checks as a launch.
    ///
    /// The node's cluster, and whether the node is cooperative, must stay as they are. The node
    /// keeps its priority, whatever `config` says. A node that was captured with a programmatic
    /// dependency keeps that too, so for any other kernel `config` must have such a dependency.
    ///
    /// Calls
    /// [`cuGraphExecKernelNodeSetParams_v2`](crate::sys::Driver::cuGraphExecKernelNodeSetParams_v2).
    ///
    /// # Safety
    /// The conditions of [`Stream::launch`](crate::Stream::launch) must hold whenever the graph
    /// runs.
    #[doc(alias = "cuGraphExecKernelNodeSetParams")]
    pub unsafe fn set_kernel(
        &mut self,
        node: Node,
        kernel: &Kernel,
        config: LaunchConfig,
        args: impl LaunchArgs,
    ) -> Result<()> {
        let context = self.context.clone();
        let set = |op: OwnedOp| {
            let NodeParams::Kernel(launch) = &op.params else { return Err(does_nothing()) };
            let (guard, target) = self.lock_at(node, &[NodeKind::Kernel])?;
            let cluster = match config.attributes.cluster {
                None => fixed_cluster(&guard, with_exposed_provenance_mut(launch.function))?,
                asked => asked,
            };
            check_attributes_stay(target, cluster, launch.function, config)?;
            drop(guard);
            self.patch(node, NodeKind::Kernel, op).map(|target| target.attributes.cluster = cluster)
        };
        // SAFETY: as the caller promises.
        unsafe { with_node(&context, kernel, config, args, set) }
    }

    /// Sets the buffers and length of a copy node. Each side must keep its kind of memory, device
    /// or pinned.
    ///
    /// Calls
    /// [`cuGraphExecMemcpyNodeSetParams`](crate::sys::Driver::cuGraphExecMemcpyNodeSetParams).
    #[doc(alias = "cuGraphExecMemcpyNodeSetParams")]
    pub fn set_copy<T: Pod>(
        &mut self,
        node: Node,
        source: &impl AsView<T>,
        destination: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        let copy = linear_copy(source.as_view(), destination.as_view())?;
        let op = OwnedOp::new(&copy, self.context.raw_context())?;
        self.patch(node, NodeKind::Copy, op).map(drop)
    }

    /// Sets the buffer and value of a fill node. The driver may refuse a different length.
    ///
    /// Calls
    /// [`cuGraphExecMemsetNodeSetParams`](crate::sys::Driver::cuGraphExecMemsetNodeSetParams).
    #[doc(alias = "cuGraphExecMemsetNodeSetParams")]
    pub fn set_fill<T: Pod>(
        &mut self,
        node: Node,
        destination: &mut impl AsViewMut<T>,
        value: T,
    ) -> Result<()> {
        let destination = destination.as_view().access(AccessKind::Write);
        let fill = Fill::new(destination, bytemuck::bytes_of(&value));
        let op = OwnedOp::new(&fill, self.context.raw_context())?;
        let NodeParams::Fill(memset) = op.params else { return Err(does_nothing()) };
        self.patch(node, NodeKind::Fill, op)?.fill = Some(memset.to_raw());
        self.pending_switches.push(self.positions[&node.key()]);
        self.apply_pending_switches()
    }

    /// Sets the state that a captured [wait](crate::Stream::wait_semaphore) waits for, or that a
    /// captured [signal](crate::Stream::signal_semaphore) signals. The node keeps its buffers.
    ///
    /// A timeline's values grow, so call this method for both of its nodes before each replay.
    #[doc(alias = "cuGraphExecExternalSemaphoresWaitNodeSetParams")]
    #[doc(alias = "cuGraphExecExternalSemaphoresSignalNodeSetParams")]
    pub fn set_semaphore<'a>(
        &mut self,
        node: Node,
        state: impl Into<SemaphoreState<'a>>,
    ) -> Result<()> {
        let SemaphoreState { semaphore, value } = state.into();
        let (guard, target) =
            self.lock_at(node, &[NodeKind::SemaphoreWait, NodeKind::SemaphoreSignal])?;
        let is_wait = target.kind == NodeKind::SemaphoreWait;
        let verb = if is_wait { SemaphoreVerb::Wait } else { SemaphoreVerb::Signal };
        let old = self.resources.nodes.get(&node.key());
        let buffers = old.into_iter().flat_map(|old| old.without_semaphore());
        let op = SemaphoreOp { verb, semaphore, value, buffers };
        op.check(self.context.raw_context())?;
        // SAFETY: the node has that verb, `&mut self` keeps other calls off, and the executable will own the semaphore.
        unsafe { op.patch(&guard.cu, self.raw.raw(), target.as_raw()) }?;
        let resources = Resources::of(&op);
        drop((op, guard));
        self.replace_resources(node, resources);
        Ok(())
    }

    /// Replaces all of the executable's work with that of `graph`.
    ///
    /// `graph` must have the same nodes and edges in the same order, as a new capture of the same
    /// code does. The executable holds the resources of `graph` until the next such update. Other
    /// methods still take the nodes of the graph that was instantiated.
    ///
    /// The driver can't change a kernel's cluster or priority in place. Where either may differ,
    /// the update takes as long as [`Graph::instantiate`]. Such an update is refused if the graph
    /// has conditional nodes, or after a call to [`as_raw`](Self::as_raw). cudrive can't check the
    /// kernels inside a conditional node that other code added.
    ///
    /// Calls [`cuGraphExecUpdate_v2`](crate::sys::Driver::cuGraphExecUpdate_v2).
    ///
    /// # Errors
    /// [`ErrorKind::UpdateRefused`] gives the reason, and the [`node`](Error::node) if one is
    /// known. After that error, the executable is unchanged.
    #[doc(alias = "cuGraphExecUpdate")]
    pub fn update(&mut self, graph: &Graph) -> Result<()> {
        graph.context.raw_context().check_same(self.context().raw_context(), "the new graph")?;
        if !self.disabled.is_empty() {
            // Switching the nodes off again will need their graph.
            drop(self.lock_source()?);
        }
        let guard = graph.lock_root("update from")?;
        let mut outline = Outline::of_nodes(graph, &guard)?;
        let is_known = self.root.is_some();
        let has_attributes = outline.has_attributes() || self.outline.has_attributes();
        let has_fills = outline.nodes.iter().any(|node| node.fill.is_some());
        if is_known && (has_attributes || has_fills) {
            outline.read_edges(&guard)?;
        }
        let fills = (is_known && has_fills).then(|| self.outline.fills_after_update(&outline));
        let loses_switch = |fills: &Vec<Option<_>>| {
            let is_lost =
                |&at: &usize| self.outline.nodes[at].kind == NodeKind::Fill && fills[at].is_none();
            self.disabled.iter().any(is_lost)
        };
        let fits = !is_known
            || (outline.has_priorities == self.outline.has_priorities
                && (!has_attributes || outline.keeps_attributes_of(&self.outline))
                && !fills.as_ref().is_some_and(loses_switch));
        self.outline.has_foreign_host_nodes |= outline.has_foreign_host_nodes;
        // The driver does not say which node it pairs with which.
        let mut added = graph.resources.lock().without_nodes();
        added.unattributed.push(Arc::new(Resources::keeping(vec![graph.root.clone()])));
        let refusal = match fits {
            true => self.try_in_place(graph, &guard),
            false => Ok(Some(Refusal::for_attributes())),
        };
        let replaced = match refusal {
            Ok(None) => {
                drop(guard);
                let nodes = self.outline.nodes.iter_mut();
                nodes.zip(fills.into_iter().flatten()).for_each(|(node, fill)| node.fill = fill);
                None
            }
            Ok(Some(refusal)) => Some(self.instantiate_anew(graph, guard, outline, refusal)?),
            Err(error) => {
                // Some nodes may have changed.
                self.adopt(added);
                self.pending_switches.extend(&self.disabled);
                return Err(error);
            }
        };
        let old = self.take_resources();
        self.adopt(added);
        self.retire((replaced, old));
        self.pending_switches.extend(&self.disabled);
        self.apply_pending_switches()
    }

    fn try_in_place(&mut self, graph: &Graph, guard: &GraphGuard<'_>) -> Result<Option<Refusal>> {
        let mut info = CUgraphExecUpdateResultInfo::default();
        let exec = self.raw.raw();
        // SAFETY: both are live, the graph is locked, and the executable will own what it uses.
        match unsafe { call!(guard, cuGraphExecUpdate_v2(exec, graph.as_raw(), &mut info)) } {
            Ok(()) => Ok(None),
            // By the header, this code means that the update was not performed.
            Err(error) if error.has_code(CUresult::CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE) => {
                Ok(Some(Refusal { error, info }))
            }
            Err(error) => Err(error),
        }
    }

    /// Replaces the driver's executable, if only attributes prevent the update. Returns what must
    /// outlive the old executable's launches.
    #[cold]
    fn instantiate_anew(
        &mut self,
        graph: &Graph,
        guard: GraphGuard<'_>,
        mut outline: Outline,
        mut refusal: Refusal,
    ) -> Result<Retained> {
        if refusal.info.result != Why::CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED {
            return Err(refusal.explain(graph, &guard));
        }
        outline.read_edges(&guard)?;
        if refusal.info.errorNode.is_null() {
            refusal.info = outline.first_difference(&self.outline);
        }
        let has_conditionals = outline.nodes.iter().any(|node| node.kind == NodeKind::Conditional);
        let is_replaceable = !*self.is_raw_handle_shared.get_mut() && !has_conditionals;
        if !is_replaceable || !outline.has_shape_of(&self.outline) {
            return Err(refusal.explain(graph, &guard));
        }
        // Later changes name the nodes of this copy, whatever becomes of the user's graph.
        let copy = graph.clone_locked(&guard).or_else(|error| match error.kind() {
            // The driver can't clone a graph that other code has put an allocation in.
            ErrorKind::Unsupported | ErrorKind::InvalidInput => Ok(graph.handle_to(graph.subgraph)),
            _ => Err(error),
        })?;
        drop(guard);
        let guard = copy.lock()?;
        let mut outline = Outline::of_nodes(&copy, &guard)?;
        outline.read_edges(&guard)?;
        if !outline.has_shape_of(&self.outline) {
            return Err(Refusal::for_attributes().explain(&copy, &guard));
        }
        let raw = copy.make_exec(&guard, &outline)?;
        outline.has_foreign_host_nodes = self.outline.has_foreign_host_nodes;
        self.outline = outline;
        self.predecessor = self.last_launch.clone();
        let old_raw = std::mem::replace(&mut self.raw, Arc::new(raw));
        Ok(Arc::new((old_raw, self.root.replace(copy.root.clone()))))
    }

    /// Locks the graph that has the executable's nodes.
    pub(super) fn lock_source(&self) -> Result<GraphGuard<'_>> {
        self.root.as_ref().expect("an executable with nodes has their graph").lock(self.context())
    }

    /// As `lock_source`, and also finds the outline of `node`, which must be one of `kinds`.
    pub(super) fn lock_at(
        &self,
        node: Node,
        kinds: &[NodeKind],
    ) -> Result<(GraphGuard<'_>, &NodeOutline)> {
        node.check_in(|graph| self.subgraphs.contains(&graph))?;
        let guard = self.lock_source()?;
        let position = self.positions.get(&node.key()).ok_or_else(|| {
            error!(InvalidInput, "the node was added after the graph was instantiated")
        })?;
        let target = &self.outline.nodes[*position];
        if kinds.contains(&target.kind) {
            return Ok((guard, target));
        }
        let found = target.kind;
        let wanted = Vec::from_iter(kinds.iter().map(|kind| format!("{kind:?}"))).join(" or ");
        Err(error!(InvalidInput, "this is a {found:?} node, and the update is for a {wanted} node"))
    }

    /// Makes `node` do `op` from the next launch on. Returns its outline, for the caller to update.
    fn patch(&mut self, node: Node, kind: NodeKind, op: OwnedOp) -> Result<&mut NodeOutline> {
        if op.params == NodeParams::Empty {
            return Err(does_nothing());
        }
        let (guard, target) = self.lock_at(node, &[kind])?;
        let (context, exec) = (self.context.as_raw(), self.raw.raw());
        // SAFETY: both handles are live, `&mut self` keeps other calls off, and the executable will own what `op` uses.
        unsafe { op.params.patch(&guard.cu, context, exec, target.as_raw()) }?;
        drop(guard);
        self.replace_resources(node, op.resources);
        Ok(&mut self.outline.nodes[self.positions[&node.key()]])
    }

    fn replace_resources(&mut self, node: Node, new: Resources) {
        self.summary.add(&new);
        let old = self.resources.nodes.insert(node.key(), Arc::new(new));
        old.iter().for_each(|old| self.summary.remove(old));
        // What was never launched has nothing to wait for.
        if self.unlaunched.insert(node.key()) {
            self.retire(old);
        }
    }
}

fn does_nothing() -> Error {
    error!(InvalidInput, "a node cannot be updated to do nothing: use set_enabled")
}

/// The driver keeps a node's attributes, and reports success whatever the new kernel needs.
fn check_attributes_stay(
    node: &NodeOutline,
    cluster: Option<Dim3>,
    function: usize,
    config: LaunchConfig,
) -> Result<()> {
    let (has, asked) = (node.attributes, config.attributes);
    // A node that has no cluster takes that of a kernel's code, and then keeps it.
    let keeps_cluster =
        has.cluster == cluster || (has.cluster.is_none() && asked.cluster.is_none());
    if !keeps_cluster || has.is_cooperative != asked.is_cooperative {
        bail!(
            InvalidInput,
            "a node's cluster, and whether it is cooperative, cannot change: use GraphExec::update or instantiate again"
        );
    }
    match (node.starts_early, asked.overlaps_previous) {
        (None, true) => Err(only_captured()),
        (Some(captured), false) if captured != function => Err(error!(
            InvalidInput,
            "the node was captured with a programmatic dependency, so another kernel must have one too"
        )),
        _ => Ok(()),
    }
}

/// Why an executable can't be updated in place.
struct Refusal {
    error: Error,
    info: CUgraphExecUpdateResultInfo,
}

impl Refusal {
    fn for_attributes() -> Self {
        let result = Why::CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED;
        let info = CUgraphExecUpdateResultInfo { result, ..Default::default() };
        Self { error: error!(UpdateRefused, ""), info }
    }

    #[cold]
    fn explain(self, graph: &Graph, guard: &GraphGuard<'_>) -> Error {
        let Self { error, info } = self;
        let reason = match info.result {
            Why::CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED => "the nodes or edges differ",
            Why::CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED => "a node is of another kind",
            Why::CU_GRAPH_EXEC_UPDATE_ERROR_FUNCTION_CHANGED
            | Why::CU_GRAPH_EXEC_UPDATE_ERROR_UNSUPPORTED_FUNCTION_CHANGE => {
                "a node's kernel cannot be replaced by the new one"
            }
            Why::CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED => {
                "a node's memory or size cannot change in this way"
            }
            Why::CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED => {
                "a node's attributes differ, such as its cluster"
            }
            _ => "the driver does not support the change",
        };
        // A node inside a child or a body is not among these.
        let nodes = graph.read_nodes(guard).unwrap_or_default();
        let culprit =
            nodes.into_iter().enumerate().find(|(_, node)| node.as_raw() == info.errorNode);
        let place = culprit.map_or_else(String::new, |(position, node)| {
            let name =
                graph.read_kernel(guard, node).map(|kernel| format!("kernel {:?}", kernel.name));
            let kind = |_| kind_of(guard, node.as_raw()).map(|kind| format!("{kind:?}"));
            format!(", at node {position} ({})", name.or_else(kind).unwrap_or_default())
        });
        let error =
            error.with_kind(ErrorKind::UpdateRefused).with_node(culprit.map(|(_, node)| node));
        error.prefix(format_args!(
            "cannot update the executable, because {reason}{place}: instantiate the new graph"
        ))
    }
}

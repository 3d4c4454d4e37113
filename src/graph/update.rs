//! Changing an executable, which is far cheaper than making it anew.

use std::sync::Arc;

use bytemuck::Pod;

use super::build::only_captured;
use super::exec::{Held, Holdings};
use super::inspect::kind_of;
use super::outline::{NodeOutline, Outline, fixed_cluster};
use super::{Graph, GraphExec, GraphGuard, Node, NodeKind, params};
use crate::driver::call;
use crate::error::error;
use crate::launch::with_node_params;
use crate::order::{Needs, Retained};
use crate::sys::{
    CUfunction, CUgraphExecUpdateResult as Why, CUgraphExecUpdateResultInfo, CUresult,
};
use crate::{AsView, AsViewMut, Dim3, Error, ErrorKind, Kernel, LaunchArgs, LaunchConfig, Result};

const COPY_RULES: &str =
    "each side of a copy must stay device or pinned memory, and not be captured on a green context";
const FILL_RULES: &str =
    "the driver may refuse a fill of another size, or one captured on a green context";

/// A change applies to later launches; those that are queued keep what they had. What it replaces
/// is released once they have finished. Nodes are those of the graph that was instantiated, whose
/// edges stay as they are: the new work must need no others.
impl GraphExec {
    /// Gives a kernel node another kernel, shape or arguments, checked as in a launch.
    ///
    /// The node's cluster, and whether it is cooperative, must stay as they are. It keeps its priority,
    /// whatever `config` says. If it was captured with a programmatic dependency, it keeps that too, so
    /// `config` must have one for any other kernel.
    ///
    /// # Safety
    /// As for [`Stream::launch`](crate::Stream::launch), whenever the graph runs.
    #[doc(alias = "cuGraphExecKernelNodeSetParams")]
    pub unsafe fn set_kernel(
        &mut self,
        node: Node,
        kernel: &Kernel,
        config: LaunchConfig,
        args: impl LaunchArgs,
    ) -> Result<()> {
        let (needs, cluster) = with_node_params(self.context(), kernel, config, args, |launch| {
            let (params, needs) = launch.ok_or_else(does_nothing)?;
            let (guard, target) = self.lock_at(node, &[NodeKind::Kernel])?;
            let cluster = match config.attributes.cluster {
                None => fixed_cluster(&guard, params.func)?,
                asked => asked,
            };
            check_attributes_stay(target, cluster, params.func, config)?;
            // SAFETY: the driver copies the arguments, and the executable will own what they point to.
            unsafe {
                call!(
                    guard,
                    cuGraphExecKernelNodeSetParams_v2(self.raw.raw(), target.as_raw(), params)
                )
            }
            .map(|()| (needs, cluster))
        })?;
        self.outline.nodes[self.positions[&node.key()]].attributes.cluster = cluster;
        self.replace(node, needs, Some(kernel.code()));
        Ok(())
    }

    /// Gives a copy node other buffers or another length. Each side stays device or pinned memory.
    #[doc(alias = "cuGraphExecMemcpyNodeSetParams")]
    pub fn set_copy<T: Pod>(
        &mut self,
        node: Node,
        source: &impl AsView<T>,
        destination: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        let (params, needs) =
            params::copy(self.context(), source.as_view(), destination.as_view())?
                .ok_or_else(does_nothing)?;
        let ((guard, target), context) =
            (self.lock_at(node, &[NodeKind::Copy])?, self.context().as_raw());
        // SAFETY: both ranges lie in allocations that the executable will own.
        unsafe {
            call!(
                guard,
                cuGraphExecMemcpyNodeSetParams(self.raw.raw(), target.as_raw(), &params, context)
            )
        }
        .map_err(|error| error.prefix(COPY_RULES))?;
        drop(guard);
        self.replace(node, needs, None);
        Ok(())
    }

    /// Gives a fill node another buffer or value. The driver may refuse another length.
    #[doc(alias = "cuGraphExecMemsetNodeSetParams")]
    pub fn set_fill<T: Pod>(
        &mut self,
        node: Node,
        destination: &mut impl AsViewMut<T>,
        value: T,
    ) -> Result<()> {
        let (params, needs) =
            params::fill(self.context(), destination.as_view(), value)?.ok_or_else(does_nothing)?;
        let ((guard, target), context) =
            (self.lock_at(node, &[NodeKind::Fill])?, self.context().as_raw());
        // SAFETY: the range lies in an allocation that the executable will own.
        unsafe {
            call!(
                guard,
                cuGraphExecMemsetNodeSetParams(self.raw.raw(), target.as_raw(), &params, context)
            )
        }
        .map_err(|error| error.prefix(FILL_RULES))?;
        drop(guard);
        self.replace(node, needs, None);
        let position = self.positions[&node.key()];
        self.outline.nodes[position].fill = Some(params);
        self.reapply_switch(position)
    }

    /// Takes all its work from `graph`, which has the same nodes and edges in the same order, as a
    /// new capture of the same code does. What `graph` brings in is held until the next such update.
    /// Nodes are still named by the graph that was instantiated.
    ///
    /// The driver can't change a kernel's cluster or priority in place. Where one may differ, this takes
    /// as long as [`Graph::instantiate`]. That is refused if the graph has conditional nodes, or after a call to
    /// [`as_raw`](Self::as_raw).
    ///
    /// # Errors
    /// [`ErrorKind::UpdateRefused`] has the reason and any [`node`](Error::node). The executable is then as it was.
    #[doc(alias = "cuGraphExecUpdate")]
    pub fn update(&mut self, graph: &Graph) -> Result<()> {
        graph.context.raw_context().check_same(self.context().raw_context(), "the new graph")?;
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
        let refusal = match fits {
            true => self.update_in_place(graph, &guard)?,
            false => Some(Refusal::for_attributes()),
        };
        let replaced = match refusal {
            None => {
                let nodes = self.outline.nodes.iter_mut();
                nodes.zip(fills.into_iter().flatten()).for_each(|(node, fill)| node.fill = fill);
                None
            }
            Some(refusal) => Some(self.instantiate_anew(graph, &guard, outline, refusal)?),
        };
        // The driver does not say which node it paired with which.
        let mut holdings = Holdings::default();
        holdings.add_graph(graph);
        drop(guard);
        let old = std::mem::replace(&mut self.holdings, holdings);
        self.retire((replaced, old));
        Vec::from_iter(self.disabled.iter().copied())
            .into_iter()
            .try_for_each(|at| self.reapply_switch(at))
    }

    fn update_in_place(
        &mut self,
        graph: &Graph,
        guard: &GraphGuard<'_>,
    ) -> Result<Option<Refusal>> {
        let mut info = CUgraphExecUpdateResultInfo::default();
        // SAFETY: both are live, the graph is locked, and the executable will own what it uses.
        match unsafe {
            call!(guard, cuGraphExecUpdate_v2(self.raw.raw(), graph.as_raw(), &mut info))
        } {
            Ok(()) => Ok(None),
            // By the header, this code means that the update was not performed.
            Err(error) if error.has_code(CUresult::CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE) => {
                Ok(Some(Refusal { error, info }))
            }
            Err(error) => {
                // Some nodes may have changed.
                self.holdings.add_graph(graph);
                Err(error)
            }
        }
    }

    /// Replaces the driver's executable, if only attributes stand in an update's way. Gives what must
    /// outlast the old one's launches.
    #[cold]
    fn instantiate_anew(
        &mut self,
        graph: &Graph,
        guard: &GraphGuard<'_>,
        mut outline: Outline,
        mut refusal: Refusal,
    ) -> Result<Retained> {
        if refusal.info.result != Why::CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED {
            return Err(refusal.explain(graph, guard));
        }
        outline.read_edges(guard)?;
        if refusal.info.errorNode.is_null() {
            refusal.info = outline.first_difference(&self.outline);
        }
        let has_conditionals = outline.nodes.iter().any(|node| node.kind == NodeKind::Conditional);
        if *self.is_exposed.get_mut() || has_conditionals || !outline.has_shape_of(&self.outline) {
            return Err(refusal.explain(graph, guard));
        }
        let raw = graph.instantiate_raw(guard, &outline)?;
        outline.has_foreign_host_nodes = self.outline.has_foreign_host_nodes;
        self.outline = outline;
        self.predecessor = self.last_launch.clone();
        let old_raw = std::mem::replace(&mut self.raw, Arc::new(raw));
        Ok(Arc::new((old_raw, self.root.replace(graph.root.clone()))))
    }

    /// Locks the graph that has the executable's nodes.
    pub(super) fn lock_source(&self) -> Result<GraphGuard<'_>> {
        self.root.as_ref().expect("an executable with nodes has their graph").lock(self.context())
    }

    /// As `lock_source`, and finds the node that `node` names.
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
        match &self.outline.nodes[*position] {
            target if kinds.contains(&target.kind) => Ok((guard, target)),
            NodeOutline { kind, .. } => {
                let wanted: Vec<String> = kinds.iter().map(|kind| format!("{kind:?}")).collect();
                Err(error!(
                    InvalidInput,
                    "this is a {kind:?} node, and the update is for a {} node",
                    wanted.join(" or ")
                ))
            }
        }
    }

    fn replace(&mut self, node: Node, needs: Needs, code: Option<Retained>) {
        // The old goes first, so that a node that moves along a buffer does not widen its span.
        let old = self.holdings.nodes.remove(&node.key());
        old.iter().for_each(|old| self.holdings.ledger.remove(&old.needs));
        self.holdings.ledger.add(&needs);
        let held = Held { needs: Arc::new(needs), _code: code, since: self.launches };
        self.holdings.nodes.insert(node.key(), held);
        // What was never launched has nothing to wait for.
        if let Some(old) = old.filter(|old| old.since < self.launches) {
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
    function: CUfunction,
    config: LaunchConfig,
) -> Result<()> {
    let (has, asked) = (node.attributes, config.attributes);
    // A node that has no cluster takes that of a kernel's code, and then keeps it.
    let keeps_cluster =
        has.cluster == cluster || (has.cluster.is_none() && asked.cluster.is_none());
    if !keeps_cluster || has.is_cooperative != asked.is_cooperative {
        return Err(error!(
            InvalidInput,
            "a node's cluster, and whether it is cooperative, cannot change: use GraphExec::update or instantiate anew"
        ));
    }
    match (node.starts_early, asked.overlaps_previous) {
        (None, true) => Err(only_captured()),
        (Some(captured), false) if captured != function.addr() => Err(error!(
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
                "a kernel cannot replace the one before"
            }
            Why::CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED => {
                "a node's memory or size cannot change so"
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
            let what = name.or_else(|_| kind_of(guard, node).map(|kind| format!("{kind:?}")));
            format!(", at node {position} ({})", what.unwrap_or_default())
        });
        let error =
            error.with_kind(ErrorKind::UpdateRefused).with_node(culprit.map(|(_, node)| node));
        error.prefix(format_args!(
            "cannot update the executable, because {reason}{place}: instantiate the new graph"
        ))
    }
}

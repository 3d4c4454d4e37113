//! Changing an executable, which is far cheaper than making it anew.

use std::sync::Arc;

use bytemuck::Pod;

use super::exec::{Held, Holdings};
use super::inspect::kind_of;
use super::{Graph, GraphExec, Node, NodeKind, Open, params};
use crate::driver::{call, lock};
use crate::error::error;
use crate::launch::with_node_params;
use crate::order::{Footprint, Kept, KernelUse, Needs};
use crate::sys::{CUgraphExecUpdateResult, CUgraphExecUpdateResultInfo, CUresult};
use crate::{AsView, AsViewMut, Error, ErrorKind, Kernel, LaunchArgs, LaunchConfig, Result};

const COPY_RULES: &str = "each side of a copy must stay device or pinned memory";
const FILL_RULES: &str = "the driver may refuse a fill of another size";

/// A change applies to later launches; those that are queued keep what they had. What it replaces
/// is released once they have finished. Nodes are those of the graph that was instantiated, whose
/// edges stay as they are: the new work must need no others.
impl GraphExec {
    /// Gives a kernel node another kernel, shape or arguments, checked as in a launch. Its cluster, and
    /// whether it is cooperative, must stay as they are.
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
        let exec = self.as_raw();
        let needs = with_node_params(self.context(), kernel, config, args, |launch| {
            let (params, needs) = launch.ok_or_else(does_nothing)?;
            let open = self.open_at(node, &[NodeKind::Kernel])?;
            let old = self.attributes.get(&node.key()).copied().unwrap_or_default();
            if old != KernelUse::new(kernel, config).attributes {
                return Err(error!(
                    InvalidInput,
                    "a node's cluster, and whether it is cooperative, cannot change"
                ));
            }
            // SAFETY: the driver copies the arguments, and the executable will own what they point to.
            unsafe { call!(open, cuGraphExecKernelNodeSetParams_v2(exec, node.as_raw(), params)) }
                .map(|()| needs)
        })?;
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
        let (open, context) = (self.open_at(node, &[NodeKind::Copy])?, self.context().as_raw());
        // SAFETY: both ranges lie in allocations that the executable will own.
        unsafe {
            call!(
                open,
                cuGraphExecMemcpyNodeSetParams(self.as_raw(), node.as_raw(), &params, context)
            )
        }
        .map_err(|error| error.doing(COPY_RULES))?;
        drop(open);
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
        let (open, context) = (self.open_at(node, &[NodeKind::Fill])?, self.context().as_raw());
        // SAFETY: the range lies in an allocation that the executable will own.
        unsafe {
            call!(
                open,
                cuGraphExecMemsetNodeSetParams(self.as_raw(), node.as_raw(), &params, context)
            )
        }
        .map_err(|error| error.doing(FILL_RULES))?;
        drop(open);
        self.replace(node, needs, None);
        Ok(())
    }

    /// Switches a kernel, copy or fill node off, or on again. It keeps its buffers meanwhile.
    #[doc(alias = "cuGraphNodeSetEnabled")]
    pub fn set_enabled(&mut self, node: Node, enabled: bool) -> Result<()> {
        let open = self.open_at(node, &[NodeKind::Kernel, NodeKind::Copy, NodeKind::Fill])?;
        // SAFETY: the executable and the node are live.
        unsafe { call!(open, cuGraphNodeSetEnabled(self.as_raw(), node.as_raw(), enabled.into())) }
    }

    /// Takes all its work from `graph`, which has the same nodes and edges in the same order, as a
    /// new capture of the same code does.
    ///
    /// If the driver refuses, the error is [`ErrorKind::UpdateRefused`] with the reason and any
    /// [`node`](Error::node), and the executable is as it was. What `graph` brings in is held until
    /// the next such update. Nodes are still named by the graph that was instantiated.
    #[doc(alias = "cuGraphExecUpdate")]
    pub fn update(&mut self, graph: &Graph) -> Result<()> {
        graph.context.core().check_same(self.context().core(), "the new graph")?;
        let (open, mut info) =
            (graph.open_root("update from")?, CUgraphExecUpdateResultInfo::default());
        // SAFETY: both are live, the graph is locked, and the executable will own what it uses.
        unsafe { call!(open, cuGraphExecUpdate_v2(self.as_raw(), graph.as_raw(), &mut info)) }
            .map_err(|error| explain_refusal(error, &info, graph, &open))?;
        // The driver does not say which node it paired with which.
        let loose = lock(&graph.footprint).all().cloned().collect();
        drop(open);
        let mut holdings = Holdings::of(Footprint { loose, ..Footprint::default() });
        holdings.loose.push(graph.root.clone());
        let old = std::mem::replace(&mut self.holdings, holdings);
        self.retire(old);
        Ok(())
    }

    fn open_at(&self, node: Node, kinds: &[NodeKind]) -> Result<Open<'_>> {
        node.check_in(|graph| self.parts.contains(&graph))?;
        let open = self
            .root
            .as_ref()
            .expect("an executable with parts has their root")
            .open(self.context())?;
        match kind_of(&open, node)? {
            kind if kinds.contains(&kind) => Ok(open),
            kind => {
                let wanted: Vec<String> = kinds.iter().map(|kind| format!("{kind:?}")).collect();
                Err(error!(
                    InvalidInput,
                    "this is a {kind:?} node, and the update is for a {} node",
                    wanted.join(" or ")
                ))
            }
        }
    }

    fn replace(&mut self, node: Node, needs: Needs, code: Option<Kept>) {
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

#[cold]
fn explain_refusal(
    error: Error,
    info: &CUgraphExecUpdateResultInfo,
    graph: &Graph,
    open: &Open<'_>,
) -> Error {
    use CUgraphExecUpdateResult as Why;
    if !error.has_code(CUresult::CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE) {
        return error;
    }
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
        Why::CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED => "a node's attributes differ",
        _ => "the driver does not support the change",
    };
    // A node inside a child or a body is not among these.
    let nodes = graph.read_nodes(open).unwrap_or_default();
    let culprit = nodes.into_iter().enumerate().find(|(_, node)| node.as_raw() == info.errorNode);
    let place = culprit.map_or_else(String::new, |(position, node)| {
        let name = graph.read_kernel(open, node).map(|kernel| format!("kernel {:?}", kernel.name));
        let what = name.or_else(|_| kind_of(open, node).map(|kind| format!("{kind:?}")));
        format!(", at node {position} ({})", what.unwrap_or_default())
    });
    let error = error.with_kind(ErrorKind::UpdateRefused).with_node(culprit.map(|(_, node)| node));
    error.doing(format_args!(
        "cannot update the executable, because {reason}{place}: instantiate the new graph"
    ))
}

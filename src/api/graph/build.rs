//! Adding nodes with explicit dependencies.

use std::sync::Arc;

use bytemuck::Pod;

use super::{Graph, GraphGuard, Node};
use crate::base::{AccessKind, bail, error};
use crate::driver::{call, first_of, out};
use crate::launch::with_node;
use crate::memory::linear_copy;
use crate::op::{Fill, HostFn, NodeOp, OwnedOp, RecordNode, Resources, wait_node};
use crate::sys::CUgraphNode;
use crate::{AsView, AsViewMut, Error, Event, Kernel, LaunchArgs, LaunchConfig, Result};

/// # Adding nodes
///
/// Each new node runs after the nodes in `after`. Only edges order two nodes, even if both access
/// the same bytes. Work that does nothing, such as an empty copy, adds an empty node. Existing
/// executables do not change.
impl Graph {
    /// Adds a kernel launch, with the same checks as [`Stream::launch`](crate::Stream::launch).
    ///
    /// Calls [`cuGraphAddKernelNode_v2`](crate::sys::Driver::cuGraphAddKernelNode_v2).
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if `config` has a programmatic dependency,
    /// which can only be captured.
    ///
    /// # Safety
    /// The conditions of `Stream::launch` must hold whenever the graph runs.
    #[doc(alias = "cuGraphAddKernelNode")]
    pub unsafe fn add_kernel(
        &self,
        after: &[Node],
        kernel: &Kernel,
        config: LaunchConfig,
        args: impl LaunchArgs,
    ) -> Result<Node> {
        let add = |node| match config.attributes.overlaps_previous && !config.is_empty() {
            true => Err(only_captured()),
            false => self.add(after, node),
        };
        // SAFETY: as the caller promises.
        unsafe { with_node(&self.context, kernel, config, args, add) }
    }

    /// Adds a copy from `source` to `destination`, which must have the same length. Either may be
    /// pinned memory.
    ///
    /// Calls [`cuGraphAddMemcpyNode`](crate::sys::Driver::cuGraphAddMemcpyNode).
    #[doc(alias = "cuGraphAddMemcpyNode")]
    pub fn add_copy<T: Pod>(
        &self,
        after: &[Node],
        source: &impl AsView<T>,
        destination: &mut impl AsViewMut<T>,
    ) -> Result<Node> {
        self.add_op(after, &linear_copy(source.as_view(), destination.as_view())?)
    }

    /// Adds a node that fills `destination` with `value`. The bytes of `value` must repeat every 1,
    /// 2 or 4 bytes.
    ///
    /// Calls [`cuGraphAddMemsetNode`](crate::sys::Driver::cuGraphAddMemsetNode).
    #[doc(alias = "cuGraphAddMemsetNode")]
    pub fn add_fill<T: Pod>(
        &self,
        after: &[Node],
        destination: &mut impl AsViewMut<T>,
        value: T,
    ) -> Result<Node> {
        let destination = destination.as_view().access(AccessKind::Write);
        self.add_op(after, &Fill::new(destination, bytemuck::bytes_of(&value)))
    }

    /// Adds a node that runs `function` on the host, under the rules of
    /// [`Stream::launch_host_fn`](crate::Stream::launch_host_fn).
    ///
    /// Calls [`cuGraphAddHostNode`](crate::sys::Driver::cuGraphAddHostNode).
    #[doc(alias = "cuGraphAddHostNode")]
    pub fn add_host_fn(
        &self,
        after: &[Node],
        function: impl FnMut() + Send + 'static,
    ) -> Result<Node> {
        self.add_op(after, &HostFn::new(function)?)
    }

    /// Adds a node that records `event`, for streams, other graphs or the host to wait for.
    ///
    /// Calls [`cuGraphAddEventRecordNode`](crate::sys::Driver::cuGraphAddEventRecordNode).
    #[doc(alias = "cuGraphAddEventRecordNode")]
    pub fn add_event_record(&self, after: &[Node], event: &Event) -> Result<Node> {
        self.add_op(after, &RecordNode(&event.state))
    }

    /// Adds a node that waits for `event`. Each launch of the graph waits for the latest record of
    /// `event` at the time of that launch.
    ///
    /// Calls [`cuGraphAddEventWaitNode`](crate::sys::Driver::cuGraphAddEventWaitNode).
    #[doc(alias = "cuGraphAddEventWaitNode")]
    pub fn add_event_wait(&self, after: &[Node], event: &Event) -> Result<Node> {
        self.add(after, wait_node(&event.state))
    }

    /// Adds a node that does nothing. Later nodes can depend on that node in place of all of
    /// `after`.
    ///
    /// Calls [`cuGraphAddEmptyNode`](crate::sys::Driver::cuGraphAddEmptyNode).
    #[doc(alias = "cuGraphAddEmptyNode")]
    pub fn add_empty(&self, after: &[Node]) -> Result<Node> {
        self.add(after, OwnedOp::empty())
    }

    /// Adds a node that runs a copy of `child` as it is now.
    ///
    /// Calls [`cuGraphAddChildGraphNode`](crate::sys::Driver::cuGraphAddChildGraphNode).
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if `child` has conditional nodes.
    #[doc(alias = "cuGraphAddChildGraphNode")]
    pub fn add_child(&self, after: &[Node], child: &Self) -> Result<Node> {
        child.context.raw_context().check_same(self.context.raw_context(), "the child graph")?;
        // A private copy avoids holding two graphs' locks, and lets a graph embed itself.
        let child = child.clone_locked(&child.lock_without_conditionals("embed")?)?;
        let mut added = child.resources.lock().without_nodes();
        let objects = child.root.state.lock().objects.values().cloned().collect();
        added.unattributed.push(Arc::new(Resources::keeping(objects)));
        let (graph, copy) = (self.as_raw(), child.as_raw());
        let (mut guard, node) = self.add_raw(after, |cu, after| {
            let (first, count) = (first_of(after), after.len());
            // SAFETY: the copy is live and this thread's alone, and this graph will own what it uses.
            out(|to| unsafe { call!(cu, cuGraphAddChildGraphNode(to, graph, first, count, copy)) })
        })?;
        self.adopt(&mut guard.state, added);
        Ok(node)
    }

    /// Makes `later` run after `earlier`. A cycle is reported when the graph is instantiated.
    ///
    /// Calls [`cuGraphAddDependencies`](crate::sys::Driver::cuGraphAddDependencies).
    ///
    /// # Errors
    /// Fails if the edge already exists, if both nodes are the same, or if either belongs to
    /// another graph.
    #[doc(alias = "cuGraphAddDependencies")]
    pub fn add_edge(&self, earlier: Node, later: Node) -> Result<()> {
        let [from, to] = self.raw_nodes(&[earlier, later])?[..] else {
            bail!(InvalidInput, "a node cannot come after itself");
        };
        let guard = self.lock()?;
        // SAFETY: the graph is live and locked, and both nodes are its own.
        unsafe { call!(guard, cuGraphAddDependencies(self.as_raw(), &from, &to, 1)) }
            .map_err(|error| error.prefix("cannot add the edge, which may already exist"))
    }

    fn add_op(&self, after: &[Node], op: &impl NodeOp) -> Result<Node> {
        self.add(after, OwnedOp::new(op, self.context.raw_context())?)
    }

    fn add(&self, after: &[Node], OwnedOp { params, resources }: OwnedOp) -> Result<Node> {
        // SAFETY: the graph is live and locked, the nodes are its own, and it will own what the new one uses.
        let (mut guard, node) = self.add_raw(after, |guard, after| unsafe {
            params.add_to(&guard.cu, self.context.as_raw(), self.as_raw(), after)
        })?;
        guard.state.keep(&resources.objects);
        self.resources.lock().nodes.insert(node.key(), Arc::new(resources));
        Ok(node)
    }

    /// Locks the graph and calls `create` with the handles of `after`, which are checked to be this
    /// graph's.
    pub(super) fn add_raw(
        &self,
        after: &[Node],
        create: impl FnOnce(&GraphGuard<'_>, &[CUgraphNode]) -> Result<CUgraphNode>,
    ) -> Result<(GraphGuard<'_>, Node)> {
        let (after, guard) = (self.raw_nodes(after)?, self.lock()?);
        create(&guard, &after).map(|raw| (guard, self.subgraph.node(raw)))
    }
}

pub(super) fn only_captured() -> Error {
    error!(Unsupported, "a programmatic dependency can only be captured")
}

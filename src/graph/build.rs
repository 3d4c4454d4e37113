//! Adding nodes with explicit dependencies.

use std::sync::Arc;

use bytemuck::Pod;

use super::{Graph, GraphGuard, Node, params};
use crate::driver::release::{report, retry_once};
use crate::driver::{call, lock, process};
use crate::error::error;
use crate::launch::with_node_params;
use crate::order::{Needs, Retained};
use crate::stream::repeatable;
use crate::sys::{CUDA_HOST_NODE_PARAMS, CUgraph, CUgraphNode, CUlaunchAttribute};
use crate::{AsView, AsViewMut, Error, Event, Kernel, LaunchArgs, LaunchConfig, Result};

/// The leading arguments of every call that adds a node.
type Place<'a> = (&'a mut CUgraphNode, CUgraph, *const CUgraphNode, usize);

/// Each of these adds a node that runs after the nodes in `after`. Nothing else orders two nodes,
/// even if they touch the same bytes. Work that does nothing, such as an empty copy, gives an empty
/// node. Executables that exist already do not change.
impl Graph {
    /// Adds a launch, checked as by [`Stream::launch`](crate::Stream::launch).
    ///
    /// # Safety
    /// As for `Stream::launch`, whenever the graph runs.
    #[doc(alias = "cuGraphAddKernelNode")]
    pub unsafe fn add_kernel(
        &self,
        after: &[Node],
        kernel: &Kernel,
        config: LaunchConfig,
        args: impl LaunchArgs,
    ) -> Result<Node> {
        with_node_params(&self.context, kernel, config, args, |launch| {
            let Some((params, needs)) = launch else { return self.add_empty(after) };
            if config.attributes.overlaps_previous {
                return Err(only_captured());
            }
            let attributes = config.attributes.to_raw();
            self.add(after, Some(needs), Some(kernel.code()), |cu, (node, graph, after, count)| {
                // SAFETY: the driver copies the arguments, and the graph owns what they point to. A node
                // that is destroyed again was never handed out.
                unsafe {
                    call!(cu, cuGraphAddKernelNode_v2(node, graph, after, count, params))?;
                    let set = |one: CUlaunchAttribute| {
                        call!(cu, cuGraphKernelNodeSetAttribute(*node, one.id, &one.value))
                    };
                    { attributes }.try_for_each(set).inspect_err(|_| {
                        report(retry_once(|| call!(cu, cuGraphDestroyNode(*node))))
                    })
                }
            })
        })
    }

    /// Adds a copy from `source` to `destination`, which is as long. Either may be pinned memory.
    #[doc(alias = "cuGraphAddMemcpyNode")]
    pub fn add_copy<T: Pod>(
        &self,
        after: &[Node],
        source: &impl AsView<T>,
        destination: &mut impl AsViewMut<T>,
    ) -> Result<Node> {
        let copy = params::copy(&self.context, source.as_view(), destination.as_view())?;
        let Some((params, needs)) = copy else { return self.add_empty(after) };
        self.add(after, Some(needs), None, |cu, (node, graph, after, count)| {
            // SAFETY: both ranges lie in allocations that the graph owns.
            unsafe {
                call!(
                    cu,
                    cuGraphAddMemcpyNode(node, graph, after, count, &params, self.context.as_raw())
                )
            }
        })
    }

    /// Adds a fill with `value`, whose bytes must repeat every 1, 2 or 4.
    #[doc(alias = "cuGraphAddMemsetNode")]
    pub fn add_fill<T: Pod>(
        &self,
        after: &[Node],
        destination: &mut impl AsViewMut<T>,
        value: T,
    ) -> Result<Node> {
        let fill = params::fill(&self.context, destination.as_view(), value)?;
        let Some((params, needs)) = fill else { return self.add_empty(after) };
        self.add(after, Some(needs), None, |cu, (node, graph, after, count)| {
            // SAFETY: the range lies in an allocation that the graph owns.
            unsafe {
                call!(
                    cu,
                    cuGraphAddMemsetNode(node, graph, after, count, &params, self.context.as_raw())
                )
            }
        })
    }

    /// Adds host code, under the rules of [`Stream::launch_host_fn`](crate::Stream::launch_host_fn).
    #[doc(alias = "cuGraphAddHostNode")]
    pub fn add_host_fn(
        &self,
        after: &[Node],
        function: impl FnMut() + Send + 'static,
    ) -> Result<Node> {
        process::check_usable()?;
        let (function, run, data) = repeatable(function);
        let params = CUDA_HOST_NODE_PARAMS { fn_: run, userData: data };
        self.add(
            after,
            Some(Needs::of_host_fn()),
            Some(function),
            |cu, (node, graph, after, count)| {
                // SAFETY: the place is valid, and the function never follows its data.
                unsafe { call!(cu, cuGraphAddHostNode(node, graph, after, count, &params)) }
            },
        )
    }

    /// Adds a node that records `event`, for streams, other graphs or the host to wait for.
    #[doc(alias = "cuGraphAddEventRecordNode")]
    pub fn add_event_record(&self, after: &[Node], event: &Event) -> Result<Node> {
        event.context().raw_context().check_same(self.context.raw_context(), "the event")?;
        self.add(
            after,
            Some(Needs::of_event(event.node(true))),
            None,
            |cu, (node, graph, after, count)| {
                // SAFETY: the graph owns the event. `as_raw` notes that others now record it.
                unsafe {
                    call!(cu, cuGraphAddEventRecordNode(node, graph, after, count, event.as_raw()))
                }
            },
        )
    }

    /// Adds a node that waits for `event`, as last recorded when the graph is launched.
    #[doc(alias = "cuGraphAddEventWaitNode")]
    pub fn add_event_wait(&self, after: &[Node], event: &Event) -> Result<Node> {
        self.add(
            after,
            Some(Needs::of_event(event.node(false))),
            None,
            |cu, (node, graph, after, count)| {
                // SAFETY: the graph owns the event.
                unsafe {
                    call!(cu, cuGraphAddEventWaitNode(node, graph, after, count, event.as_raw()))
                }
            },
        )
    }

    /// Adds a node that does nothing, to stand for all of `after`.
    #[doc(alias = "cuGraphAddEmptyNode")]
    pub fn add_empty(&self, after: &[Node]) -> Result<Node> {
        self.add(after, Some(Needs::of([])), None, |cu, (node, graph, after, count)| {
            // SAFETY: the place is valid.
            unsafe { call!(cu, cuGraphAddEmptyNode(node, graph, after, count)) }
        })
    }

    /// Adds a node that runs a copy of `child` as it is now. That can have no conditional nodes.
    #[doc(alias = "cuGraphAddChildGraphNode")]
    pub fn add_child(&self, after: &[Node], child: &Self) -> Result<Node> {
        child.context.raw_context().check_same(self.context.raw_context(), "the child graph")?;
        drop(child.lock_without_conditionals("embed")?);
        // A private copy spares holding two graphs' locks, and lets a graph embed itself.
        let child = child.try_clone()?;
        lock(&self.footprint).loose.extend(lock(&child.footprint).all().cloned());
        let kept = Arc::new(lock(&child.root.state).kept.clone());
        self.add(after, None, Some(kept), |cu, (node, graph, after, count)| {
            // SAFETY: the copy is live and this thread's alone, and this graph owns what it uses.
            unsafe {
                call!(cu, cuGraphAddChildGraphNode(node, graph, after, count, child.as_raw()))
            }
        })
    }

    /// Makes `later` run after `earlier`. A cycle fails when the graph is instantiated.
    #[doc(alias = "cuGraphAddDependencies")]
    pub fn add_edge(&self, earlier: Node, later: Node) -> Result<()> {
        let [from, to] = self.raw_nodes(&[earlier, later])?[..] else {
            return Err(error!(InvalidInput, "a node cannot come after itself"));
        };
        let guard = self.lock()?;
        // SAFETY: the graph is live and locked, and both nodes are its own.
        unsafe { call!(guard, cuGraphAddDependencies(self.as_raw(), &from, &to, 1)) }
            .map_err(|error| error.prefix("cannot add the edge, which may be there already"))
    }

    /// `create` gets a live, locked graph and its own nodes. A node with no `needs` is one that
    /// cudrive can't see into.
    pub(super) fn add(
        &self,
        after: &[Node],
        needs: Option<Needs>,
        kept: Option<Retained>,
        create: impl FnOnce(&GraphGuard<'_>, Place<'_>) -> Result<()>,
    ) -> Result<Node> {
        let (after, mut guard) = (self.raw_nodes(after)?, self.lock()?);
        let first = if after.is_empty() { std::ptr::null() } else { after.as_ptr() };
        let node =
            self.new_node(|node| create(&guard, (node, self.as_raw(), first, after.len())))?;
        kept.into_iter().for_each(|object| guard.state.kept.add(object));
        lock(&self.footprint).nodes.extend(needs.map(|needs| (node.key(), Arc::new(needs))));
        Ok(node)
    }
}

pub(super) fn only_captured() -> Error {
    error!(Unsupported, "a programmatic dependency can only be captured")
}

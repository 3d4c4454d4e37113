//! An executable for lists of one shape, and the list that it does now.

use std::sync::Arc;

use super::list::{Item, OpList};
use crate::base::Result;
use crate::driver::{Current, Holds, Owned, Raw, call, first_of, out};
use crate::op::launch::Attributes;
use crate::op::{OwnedExec, instantiate};
use crate::sync::{StreamClock, SyncPoint};
use crate::sys::{CUgraph_st, CUgraphNode, CUgraphNode_st};

/// An executable's 6 KiB of device memory for each node, and an allowance for the host's.
const BYTES_PER_NODE: usize = 8 << 10;

pub(crate) struct ChunkGraph {
    exec: OwnedExec,
    /// Patches name its nodes.
    source: Owned<Raw<CUgraph_st>>,
    nodes: Vec<Raw<CUgraphNode_st>>,
    list: OpList,
    /// The driver runs an executable's launches in order, so one that two streams shared would tie them together.
    last_launch: SyncPoint,
    pub bytes: usize,
}

impl ChunkGraph {
    /// An estimate. The driver's two graphs and the list each have a copy of the arguments.
    pub fn bytes_for(list: &OpList) -> usize {
        let (nodes, argument_bytes) = list.size();
        nodes * BYTES_PER_NODE + 3 * argument_bytes
    }

    /// Call [`launch`](Self::launch) with the same list next.
    ///
    /// # Safety
    /// The list is the stream's backlog, and `cu` has the stream's context in the relaxed capture mode.
    pub unsafe fn new(cu: &Current, stream: &Arc<StreamClock>, list: &OpList) -> Result<Self> {
        // SAFETY: the stream is live, and the second call stores a new graph.
        let (priority, source) = unsafe {
            let priority = out(|priority| call!(cu, cuStreamGetPriority(stream.raw(), priority)))?;
            (priority, Owned::create(&stream.context, |raw| call!(cu, cuGraphCreate(raw, 0)))?)
        };
        let has_priorities = list.items.iter().any(|item| match item {
            Item::Launch(launch) => launch.config.attributes.priority.is_some(),
            Item::Captured(work) => work.priorities().any(|own| own != priority),
        });
        let (graph, params) = (source.raw(), list.params());
        let mut nodes = Vec::<CUgraphNode>::with_capacity(list.len());
        for item in &list.items {
            let last = &nodes[nodes.len().saturating_sub(1)..];
            let (after, count) = (first_of(last), last.len());
            // SAFETY: no other thread knows of the graph, and the backlog's functions are live. The driver copies
            // the parameters.
            let node = out(|node| unsafe {
                match item {
                    Item::Launch(launch) => {
                        let _told = launch.extents.tell();
                        let raw = launch.config.to_node(launch.function(), params.of(launch));
                        call!(cu, cuGraphAddKernelNode_v2(node, graph, after, count, &raw))?;
                        let own = launch.config.attributes;
                        let priority = own.priority.or(has_priorities.then_some(priority));
                        // A programmatic dependency only allows an earlier start, and is no attribute of a node.
                        Attributes { priority, overlaps_previous: false, ..own }.set_on(cu, *node)
                    }
                    Item::Captured(work) => {
                        call!(cu, cuGraphAddChildGraphNode(node, graph, after, count, work.raw()))
                    }
                }
            })?;
            nodes.push(node);
        }
        Ok(Self {
            // SAFETY: as above.
            exec: unsafe { instantiate(cu, &stream.context, graph, has_priorities) }?,
            source,
            nodes: nodes.into_iter().map(Raw).collect(),
            list: OpList::default(),
            last_launch: stream.sync_point(),
            bytes: Self::bytes_for(list),
        })
    }

    /// The places of the operations that `list` needs patched. None if it can't do that list on `stream`.
    pub fn differences(&self, list: &OpList, stream: &StreamClock) -> Option<Vec<usize>> {
        let mut changed = Vec::new();
        for index in 0..list.len() {
            if !list.is_same_at(index, &self.list)? {
                changed.push(index);
            }
        }
        (list.len() == self.list.len() && self.last_launch.is_on(stream)).then_some(changed)
    }

    /// Patches the operations at `changed`, and launches. It takes `list`'s operations, and leaves it some others.
    /// After an error nothing was launched, `list` is as it was, and this is of no more use.
    ///
    /// # Safety
    /// As for [`new`](Self::new), and `changed` are its [`differences`](Self::differences) from `list`.
    pub unsafe fn launch(
        &mut self,
        cu: &Current,
        list: &mut OpList,
        changed: &[usize],
    ) -> Result<()> {
        if !changed.is_empty() {
            // SAFETY: as the caller promises.
            unsafe { self.patch(cu, list, changed) }?;
        }
        let stream = &self.last_launch.clock;
        // SAFETY: both handles are live, and the executable now does the backlog.
        unsafe { call!(cu, cuGraphLaunch(self.exec.raw(), stream.raw())) }?;
        self.last_launch.epoch = stream.epoch();
        std::mem::swap(&mut self.list, list);
        Ok(())
    }

    /// # Safety
    /// As for [`launch`](Self::launch).
    unsafe fn patch(&mut self, cu: &Current, list: &OpList, changed: &[usize]) -> Result<()> {
        let (exec, params) = (self.exec.raw(), list.params());
        changed.iter().try_for_each(|&index| {
            let node = self.nodes[index].0;
            // SAFETY: the handles are live, and the driver copies the parameters.
            unsafe {
                match &list.items[index] {
                    Item::Launch(launch) => {
                        let _told = launch.extents.tell();
                        let raw = launch.config.to_node(launch.function(), params.of(launch));
                        call!(cu, cuGraphExecKernelNodeSetParams_v2(exec, node, &raw))
                    }
                    Item::Captured(work) => {
                        call!(cu, cuGraphExecChildGraphNodeSetParams(exec, node, work.raw()))
                    }
                }
            }
        })
    }

    /// Destroys it after its last launch. The driver would not wait, but `compute-sanitizer` loses track then.
    pub fn retire(self) {
        let context = self.exec.context().clone();
        let handles = Arc::new((self.exec, self.source));
        context.drop_after(vec![self.last_launch], handles, Holds::PerhapsMemory);
    }
}

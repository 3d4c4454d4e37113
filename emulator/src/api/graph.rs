//! Graphs and their edges.

use std::ffi::c_uint;

use cudrive_sys::*;

use super::Call;
use super::c_values::{Handle, Out, ids, required, write_ids};
use crate::machine::{Graph, Id, Node, Status, fail};

pub(super) fn check_no_edge_data(data: *const CUgraphEdgeData) -> Status {
    match data.is_null() {
        true => Ok(()),
        false => Err(fail!(CUDA_ERROR_NOT_SUPPORTED, "the emulator does not implement edge data")),
    }
}

impl Call {
    pub(super) fn cuGraphCreate(&mut self, graph: Out<CUgraph>, flags: c_uint) -> Status {
        required(Some(()).filter(|()| flags == 0 && !graph.is_null()))?;
        graph.set_handle(self.graphs.add(Graph::default()))
    }

    pub(super) fn cuGraphDestroy(&mut self, Handle(id): Handle) -> Status {
        if self.get::<Graph>(id)?.is_body || self.captures.values().any(|c| c.graph == id) {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE, "a node or a capture owns the graph"));
        }
        self.destroy_graph(id)
    }

    pub(super) fn cuGraphClone(&mut self, clone: Out<CUgraph>, Handle(id): Handle) -> Status {
        clone.set_handle(self.clone_graph(id)?)
    }

    pub(super) fn cuGraphNodeFindInClone(
        &mut self,
        node: Out<CUgraphNode>,
        Handle(original): Handle,
        Handle(clone): Handle,
    ) -> Status {
        let found = self.get::<Graph>(clone)?.clones.get(&original);
        node.set_handle(*found.ok_or_else(|| fail!(CUDA_ERROR_INVALID_VALUE))?)
    }

    pub(super) unsafe fn cuGraphGetNodes(
        &mut self,
        Handle(id): Handle,
        nodes: *mut CUgraphNode,
        count: Option<&mut usize>,
    ) -> Status {
        // SAFETY: the caller gives room for that many.
        unsafe { write_ids(nodes, required(count)?, &self.get::<Graph>(id)?.nodes) };
        Ok(())
    }

    pub(super) unsafe fn cuGraphGetEdges(
        &mut self,
        graph: Handle,
        from: *mut CUgraphNode,
        to: *mut CUgraphNode,
        count: Option<&mut usize>,
    ) -> Status {
        // SAFETY: the caller's promise is the same.
        unsafe { self.cuGraphGetEdges_v2(graph, from, to, std::ptr::null_mut(), count) }
    }

    pub(super) unsafe fn cuGraphGetEdges_v2(
        &mut self,
        Handle(id): Handle,
        from: *mut CUgraphNode,
        to: *mut CUgraphNode,
        data: *mut CUgraphEdgeData,
        count: Option<&mut usize>,
    ) -> Status {
        let (count, nodes) = (required(count)?, self.get::<Graph>(id)?.nodes.clone());
        let edges_to =
            |later: Id| self.nodes[&later].dependencies.iter().map(move |&at| (at, later));
        let (earlier, later): (Vec<Id>, Vec<Id>) = nodes.into_iter().flat_map(edges_to).unzip();
        // SAFETY: each array is null, or has room for that many.
        unsafe {
            if !data.is_null() {
                data.write_bytes(0, *count);
            }
            write_ids(from, &mut count.clone(), &earlier);
            write_ids(to, count, &later);
        }
        Ok(())
    }

    pub(super) unsafe fn cuGraphNodeGetDependencies(
        &mut self,
        node: Handle,
        earlier: *mut CUgraphNode,
        count: Option<&mut usize>,
    ) -> Status {
        // SAFETY: the caller's promise is the same.
        unsafe { self.cuGraphNodeGetDependencies_v2(node, earlier, std::ptr::null_mut(), count) }
    }

    pub(super) unsafe fn cuGraphNodeGetDependencies_v2(
        &mut self,
        Handle(id): Handle,
        earlier: *mut CUgraphNode,
        data: *mut CUgraphEdgeData,
        count: Option<&mut usize>,
    ) -> Status {
        let (count, all) =
            (required(count)?, Vec::from_iter(self.get::<Node>(id)?.dependencies.iter().copied()));
        // SAFETY: each array is null, or has room for that many.
        unsafe {
            if !data.is_null() {
                data.write_bytes(0, *count);
            }
            write_ids(earlier, count, &all);
        }
        Ok(())
    }

    pub(super) unsafe fn cuGraphAddDependencies(
        &mut self,
        Handle(id): Handle,
        from: *const CUgraphNode,
        to: *const CUgraphNode,
        count: usize,
    ) -> Status {
        // SAFETY: the caller gives that many nodes in each array.
        let (from, to) = unsafe { (ids(from, count)?, ids(to, count)?) };
        self.change_edges(id, from, to, |node, earlier| node.dependencies.insert(earlier))
    }

    pub(super) unsafe fn cuGraphRemoveDependencies(
        &mut self,
        Handle(id): Handle,
        from: *const CUgraphNode,
        to: *const CUgraphNode,
        count: usize,
    ) -> Status {
        // SAFETY: the caller gives that many nodes in each array.
        let (from, to) = unsafe { (ids(from, count)?, ids(to, count)?) };
        self.change_edges(id, from, to, |node, earlier| node.dependencies.remove(&earlier))
    }

    /// `change` tells whether it had anything to do.
    fn change_edges(
        &mut self,
        graph: Id,
        from: Vec<Id>,
        to: Vec<Id>,
        change: fn(&mut Node, Id) -> bool,
    ) -> Status {
        self.check_nodes_in(graph, &from)?;
        self.check_nodes_in(graph, &to)?;
        from.into_iter().zip(to).try_for_each(|(earlier, later)| {
            match earlier != later && change(self.get(later)?, earlier) {
                true => Ok(()),
                false => Err(fail!(
                    CUDA_ERROR_INVALID_VALUE,
                    "the edge is a loop, is there already, or is missing"
                )),
            }
        })
    }
}

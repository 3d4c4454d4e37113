//! Graphs and their edges.

use std::ffi::c_uint;

use cudrive_sys::*;

use super::Call;
use super::c_values::{Handle, Out, ids, required, write_ids};
use crate::machine::{EdgeData, Graph, Id, Node, Status, fail};

pub(super) fn check_no_edge_data(data: *const CUgraphEdgeData) -> Status {
    match data.is_null() {
        true => Ok(()),
        false => {
            Err(fail!(CUDA_ERROR_NOT_SUPPORTED, "the emulator does not implement edge data here"))
        }
    }
}

/// Answers the part of a query for edges that is about their data. The query must not hide any.
///
/// # Safety
/// `array` is null, or has room for `count` entries.
unsafe fn write_edge_data(array: *mut CUgraphEdgeData, count: usize, all: &[EdgeData]) -> Status {
    for index in 0..count {
        let data = all.get(index).copied().unwrap_or_default();
        if !array.is_null() {
            // SAFETY: as the caller promises.
            unsafe { array.add(index).write(data.to_raw()) };
        } else if data != EdgeData::default() {
            return Err(fail!(CUDA_ERROR_LOSSY_QUERY, "an edge has data"));
        }
    }
    Ok(())
}

impl Call {
    pub(super) fn cuGraphCreate(&mut self, graph: Out<CUgraph>, flags: c_uint) -> Status {
        required(Some(()).filter(|()| flags == 0 && !graph.is_null()))?;
        graph.set_handle(self.graphs.add(Graph::default()))
    }

    pub(super) fn cuGraphDestroy(&mut self, Handle(id): Handle) -> Status {
        if self.get::<Graph>(id)?.is_owned() || self.captures.values().any(|c| c.graph == id) {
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
        let edges_to = |later: Id| {
            self.nodes[&later].dependencies.iter().map(move |&(at, data)| (at, later, data))
        };
        let (earlier, later, all): (Vec<_>, Vec<_>, Vec<_>) =
            nodes.into_iter().flat_map(edges_to).collect();
        // SAFETY: each array is null, or has room for that many.
        unsafe {
            if !from.is_null() {
                write_edge_data(data, *count, &all)?;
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
        let count = required(count)?;
        let (nodes, all): (Vec<Id>, Vec<EdgeData>) =
            self.get::<Node>(id)?.dependencies.iter().copied().unzip();
        // SAFETY: each array is null, or has room for that many.
        unsafe {
            if !earlier.is_null() {
                write_edge_data(data, *count, &all)?;
            }
            write_ids(earlier, count, &nodes);
        }
        Ok(())
    }

    pub(super) unsafe fn cuGraphAddDependencies(
        &mut self,
        graph: Handle,
        from: *const CUgraphNode,
        to: *const CUgraphNode,
        count: usize,
    ) -> Status {
        // SAFETY: the caller's promise is the same.
        unsafe { self.cuGraphAddDependencies_v2(graph, from, to, std::ptr::null(), count) }
    }

    pub(super) unsafe fn cuGraphAddDependencies_v2(
        &mut self,
        Handle(id): Handle,
        from: *const CUgraphNode,
        to: *const CUgraphNode,
        data: *const CUgraphEdgeData,
        count: usize,
    ) -> Status {
        // SAFETY: the caller gives that many entries in each array.
        for (earlier, later, data) in unsafe { self.edges_in(id, from, to, data, count) }? {
            let edges = &mut self.get::<Node>(later)?.dependencies;
            if earlier == later || edges.iter().any(|edge| edge.0 == earlier) {
                return Err(fail!(
                    CUDA_ERROR_INVALID_VALUE,
                    "the edge is a loop, or is there already"
                ));
            }
            edges.push((earlier, data));
        }
        Ok(())
    }

    pub(super) unsafe fn cuGraphRemoveDependencies(
        &mut self,
        graph: Handle,
        from: *const CUgraphNode,
        to: *const CUgraphNode,
        count: usize,
    ) -> Status {
        // SAFETY: the caller's promise is the same.
        unsafe { self.cuGraphRemoveDependencies_v2(graph, from, to, std::ptr::null(), count) }
    }

    pub(super) unsafe fn cuGraphRemoveDependencies_v2(
        &mut self,
        Handle(id): Handle,
        from: *const CUgraphNode,
        to: *const CUgraphNode,
        data: *const CUgraphEdgeData,
        count: usize,
    ) -> Status {
        // SAFETY: the caller gives that many entries in each array.
        for (earlier, later, data) in unsafe { self.edges_in(id, from, to, data, count) }? {
            let edges = &mut self.get::<Node>(later)?.dependencies;
            let missing =
                || fail!(CUDA_ERROR_INVALID_VALUE, "the edge is missing, or has other data");
            edges.remove(
                edges.iter().position(|&edge| edge == (earlier, data)).ok_or_else(missing)?,
            );
        }
        Ok(())
    }

    /// # Safety
    /// Each array has `count` entries, though `data` may be null.
    unsafe fn edges_in(
        &mut self,
        graph: Id,
        from: *const CUgraphNode,
        to: *const CUgraphNode,
        data: *const CUgraphEdgeData,
        count: usize,
    ) -> Status<Vec<(Id, Id, EdgeData)>> {
        // SAFETY: as the caller promises.
        let (from, to) = unsafe { (ids(from, count)?, ids(to, count)?) };
        self.check_nodes_in(graph, &from)?;
        self.check_nodes_in(graph, &to)?;
        let data_at = |index| match data.is_null() {
            true => EdgeData::default(),
            // SAFETY: as the caller promises.
            false => EdgeData::from_raw(unsafe { *data.add(index) }),
        };
        Ok((0..count).map(|index| (from[index], to[index], data_at(index))).collect())
    }
}

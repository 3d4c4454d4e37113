//! Replacing a graph's edges with the dependencies that its memory accesses need.

mod conflicts;
mod lanes;
mod plan;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use self::plan::Step;
use super::{Graph, GraphGuard, Node};
use crate::Result;
use crate::base::error;
use crate::driver::call;
use crate::op::{OwnedOp, Resources};
use crate::sys::CUpointer_attribute;

impl Graph {
    /// Replaces the graph's edges with its true dependencies, so that independent work runs
    /// concurrently.
    ///
    /// Two nodes stay in order if they access the same bytes and one of them writes. A node whose
    /// accesses cudrive can't see stays after every node that came before it, and before every node
    /// that came after it. These nodes are:
    ///
    /// - other libraries' work;
    /// - a launch inside [`with_ptrs`](crate::Stream::with_ptrs);
    /// - a launch with a raw address, a padded struct or a condition among its arguments;
    /// - a node on an edge that carries data;
    /// - any host, event, child or conditional node.
    ///
    /// Work that ran in one sequence is spread over at most 16 parallel branches, because the driver
    /// instantiates and replays wider graphs more slowly.
    ///
    /// To rewrite a conditional body, call this method on the body. The method may add empty nodes,
    /// to reduce the number of edges.
    ///
    /// # Safety
    /// Each launch must have declared all the memory that it accesses, and must have declared as
    /// mutable all the memory that it writes. A kernel that uses a `__device__` variable, or a
    /// pointer that it reads from memory, breaks this rule unless it was launched inside
    /// `with_ptrs`.
    pub unsafe fn parallelize(&self) -> Result<()> {
        let guard = self.lock()?;
        let mut nodes = self.read_nodes(&guard)?;
        let edges = self.read_edges(&guard, &nodes)?;
        let positions: HashMap<Node, usize> = nodes.iter().copied().zip(0..).collect();
        let mut steps = Vec::new();
        for &node in &nodes {
            steps.push(Step { after: Vec::new(), resources: self.movable(&guard, node)? });
        }
        let (mut present, mut fixed) = (HashSet::new(), HashSet::new());
        for edge in &edges {
            let (earlier, later) = (positions[&edge.earlier], positions[&edge.later]);
            steps[later].after.push(earlier);
            present.insert((earlier, later));
            if edge.has_data {
                fixed.insert((earlier, later));
                (steps[earlier].resources, steps[later].resources) = (None, None);
            }
        }
        let plan =
            plan::make(&steps).ok_or_else(|| error!(InvalidInput, "the graph has a cycle"))?;

        // Edges are added before any is removed, so a failure leaves the graph correct.
        for _ in 0..plan.joins {
            // SAFETY: the graph is live and locked.
            let join = self.new_node(|node| unsafe {
                call!(guard, cuGraphAddEmptyNode(node, self.as_raw(), std::ptr::null(), 0))
            })?;
            self.resources.lock().nodes.insert(join.key(), Arc::new(OwnedOp::empty().resources));
            nodes.push(join);
        }
        let wanted: HashSet<(usize, usize)> = plan.edges.iter().copied().chain(fixed).collect();
        let handles =
            |(earlier, later): (usize, usize)| (nodes[earlier].as_raw(), nodes[later].as_raw());
        let added = plan.edges.iter().copied().filter(|edge| !present.contains(edge));
        let old = edges.iter().map(|edge| (positions[&edge.earlier], positions[&edge.later]));
        let graph = self.as_raw();
        let (from, to): (Vec<_>, Vec<_>) = added.map(handles).unzip();
        if !from.is_empty() {
            let (count, from, to) = (from.len(), from.as_ptr(), to.as_ptr());
            // SAFETY: the graph is live and locked, and both arrays hold `count` of its nodes.
            unsafe { call!(guard, cuGraphAddDependencies(graph, from, to, count)) }?;
        }
        let removed = old.filter(|edge| !wanted.contains(edge));
        let (from, to): (Vec<_>, Vec<_>) = removed.map(handles).unzip();
        if !from.is_empty() {
            let (count, from, to) = (from.len(), from.as_ptr(), to.as_ptr());
            // SAFETY: as above. The caller vouches that the remaining edges are enough.
            unsafe { call!(guard, cuGraphRemoveDependencies(graph, from, to, count)) }?;
        }
        Ok(())
    }

    /// Returns all that `node` accesses, or None if cudrive can't see all of it.
    fn movable(&self, guard: &GraphGuard<'_>, node: Node) -> Result<Option<Arc<Resources>>> {
        let is_movable = |resources: &&Arc<Resources>| resources.is_movable;
        let resources = self.resources.lock().nodes.get(&node.key()).filter(is_movable).cloned();
        let Some(launch) = resources.as_ref().filter(|resources| resources.kernel.is_some()) else {
            return Ok(resources);
        };
        // An argument with padding can't be read.
        let args =
            self.read_kernel(guard, node)?.args.filter(|args| !args.iter().any(Vec::is_empty));
        let Some(args) = args else { return Ok(None) };
        // Any argument may hold an address, so query each word that no buffer accounts for.
        let mut declared: Vec<u64> = launch.accesses().map(|access| access.address()).collect();
        for &word in args.iter().flat_map(|bytes| bytes.as_chunks().0) {
            let word = u64::from_ne_bytes(word);
            match declared.iter().position(|&address| address == word) {
                Some(position) => _ = declared.swap_remove(position),
                None if guard.state.conditions.contains(&word) => return Ok(None),
                None if word != 0 && is_driver_memory(guard, word)? => return Ok(None),
                None => {}
            }
        }
        Ok(resources)
    }
}

fn is_driver_memory(guard: &GraphGuard<'_>, address: u64) -> Result<bool> {
    let mut attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    let mut kind = 0u32;
    let mut value = (&raw mut kind).cast();
    // SAFETY: there is one attribute, and its value is a 32-bit integer. Any address may be queried.
    unsafe { call!(guard, cuPointerGetAttributes(1, &mut attribute, &mut value, address)) }?;
    Ok(kind != 0)
}

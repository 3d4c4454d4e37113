//! Exchanging graphs and executables with other code, as raw handles.

use std::sync::Arc;

use super::{Graph, GraphExec, State};
use crate::alloc::Access;
use crate::base::{GraphId, not_owned};
use crate::driver::{Owned, Raw, process};
use crate::sys::{CUgraph, CUgraphExec};
use crate::{Context, KeepAlive, Refused, Result};

/// # Raw handles
impl Graph {
    /// Wraps another library's graph, which cudrive never destroys.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw), except that other code destroys the graph, and only
    /// after this handle and its executables are gone. Nodes added through this handle must not run
    /// once the handle and its executables are gone.
    pub unsafe fn borrow_raw(context: &Context, raw: CUgraph) -> Self {
        // SAFETY: as the caller promises.
        let graph = unsafe { Owned::borrowed(context.raw_context(), Raw(raw)) };
        Self::new(context, GraphId::fresh(), State::new(graph))
    }

    /// Takes ownership of a raw graph.
    ///
    /// cudrive can't see what the existing nodes use. Pass what they use to
    /// [`keep_alive`](Self::keep_alive), and replay the graph inside
    /// [`with_ptrs`](crate::Stream::with_ptrs).
    ///
    /// # Safety
    /// - `raw` must be a live graph for `context`. Nothing else may destroy it, and no other call
    ///   or handle may use it meanwhile.
    /// - Everything that its nodes use must stay alive.
    /// - A kernel node that [`kernel_node`](Self::kernel_node) or
    ///   [`parallelize`](Self::parallelize) reads must have no argument with uninitialised bytes.
    /// - An [update](GraphExec::update) must not change the cluster of any kernel inside the
    ///   conditional nodes that the graph already has.
    pub unsafe fn from_raw(context: &Context, raw: CUgraph) -> Self {
        // SAFETY: as the caller promises.
        let graph = unsafe { Owned::new(context.raw_context(), Raw(raw)) };
        Self::new(context, GraphId::fresh(), State::new(graph))
    }

    /// Returns the raw graph, which the caller must destroy, and everything that the graph owns.
    /// The graph's executables still need the raw graph for updates.
    ///
    /// cudrive does not track launches by other code, so this call first waits for the work that is
    /// enqueued on the graph's memory.
    ///
    /// # Errors
    /// Refuses a conditional body, and a graph that is borrowed.
    pub fn into_raw(self) -> Result<(CUgraph, KeepAlive), Refused<Self>> {
        let parts = self.give_away().map(|owned| (self.as_raw(), owned));
        parts.map_err(|error| Refused::new(error, self))
    }

    fn give_away(&self) -> Result<KeepAlive> {
        drop(self.lock_root("give away")?);
        let resources = self.resources.lock().clone();
        wait_for_conflicts(resources.all().flat_map(|resources| resources.accesses()))?;
        if !self.lock()?.state.graph.disown() {
            return Err(not_owned("graph"));
        }
        Ok(KeepAlive(Arc::new((resources, self.root.clone()))))
    }
}

/// # Raw handles
impl GraphExec {
    /// Wraps another library's executable, which cudrive never destroys.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw), except that other code destroys the executable, and
    /// only after this handle is gone. If this handle updates the executable, other code must not
    /// launch the executable again.
    pub unsafe fn borrow_raw(context: &Context, raw: CUgraphExec) -> Self {
        // SAFETY: as the caller promises.
        let exec = unsafe { Self::from_raw(context, raw) };
        exec.raw.disown();
        exec
    }

    /// Takes ownership of a raw executable.
    ///
    /// cudrive knows none of its nodes or buffers, so replay the executable inside
    /// [`with_ptrs`](crate::Stream::with_ptrs).
    ///
    /// # Safety
    /// - `raw` must be a live executable of `context`. Nothing else may destroy it, and no other
    ///   call or handle may use it meanwhile.
    /// - Everything that the executable uses must stay alive until its launches have finished.
    /// - A graph passed to [`update`](Self::update) must give each kernel node the cluster that the
    ///   node already has, since cudrive can't check that.
    pub unsafe fn from_raw(context: &Context, raw: CUgraphExec) -> Self {
        // SAFETY: as the caller promises.
        Self::new(context, unsafe { Owned::new(context.raw_context(), Raw(raw)) })
    }

    /// Returns the raw executable, which the caller must destroy, and everything that the
    /// executable owns. Waits first, as [`Graph::into_raw`] does.
    ///
    /// # Errors
    /// Refuses an executable that is borrowed.
    pub fn into_raw(mut self) -> Result<(CUgraphExec, KeepAlive), Refused<Self>> {
        let parts = self.give_away().map(|owned| (self.as_raw(), owned));
        parts.map_err(|error| Refused::new(error, self))
    }

    fn give_away(&mut self) -> Result<KeepAlive> {
        process::check_usable()?;
        wait_for_conflicts(self.resources.all().flat_map(|resources| resources.accesses()))?;
        if !self.raw.disown() {
            return Err(not_owned("executable"));
        }
        let owned = Arc::new((self.take_resources(), self.root.clone(), self.sinks.clone()));
        self.retire(owned.clone());
        Ok(KeepAlive(owned))
    }
}

fn wait_for_conflicts<'a>(accesses: impl Iterator<Item = Access<'a>>) -> Result<()> {
    accesses.flat_map(|access| access.as_use().conflicts()).try_for_each(|point| point.wait())
}

//! Graphs and executables that other code made, or gets.

use std::sync::Arc;

use super::{Graph, GraphExec, State};
use crate::alloc::Access;
use crate::base::{GraphId, not_owned};
use crate::driver::{Owned, Raw, process};
use crate::sys::{CUgraph, CUgraphExec};
use crate::{Context, KeepAlive, Refused, Result};

impl Graph {
    /// A handle to another library's graph, which it never destroys.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw), except that other code destroys the graph, after this handle and
    /// its executables are gone. What is added through this handle is not run after that.
    pub unsafe fn borrow_raw(context: &Context, raw: CUgraph) -> Self {
        // SAFETY: as the caller promises.
        let graph = unsafe { Owned::borrowed(context.raw_context(), Raw(raw)) };
        Self::new(context, GraphId::fresh(), State::new(graph))
    }

    /// Takes over a graph. cudrive can't see into the nodes that it has: give what they use to
    /// [`keep_alive`](Self::keep_alive), and replay inside [`with_ptrs`](crate::Stream::with_ptrs).
    ///
    /// # Safety
    /// `raw` is a live graph for `context`, which nothing else destroys, and which no other call or
    /// handle uses meanwhile. What its nodes use stays alive. No kernel node has an argument with
    /// uninitialised bytes, if [`kernel_node`](Self::kernel_node) or [`parallelize`](Self::parallelize) reads it. Inside
    /// conditional nodes that it already has, an [update](GraphExec::update) changes no kernel's cluster.
    pub unsafe fn from_raw(context: &Context, raw: CUgraph) -> Self {
        // SAFETY: as the caller promises.
        let graph = unsafe { Owned::new(context.raw_context(), Raw(raw)) };
        Self::new(context, GraphId::fresh(), State::new(graph))
    }

    /// Hands over the duty to destroy it, and what it owns. Its executables still need it for updates.
    ///
    /// Launches by other code are not tracked, so this first waits for the work that is queued on its memory.
    pub fn into_raw(self) -> Result<(CUgraph, KeepAlive), Refused<Self>> {
        self.give_away()
            .map(|owned| (self.as_raw(), owned))
            .map_err(|error| Refused::new(error, self))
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

impl GraphExec {
    /// A handle to another library's executable, which it never destroys.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw), except that other code destroys it, after this handle is gone.
    /// If this handle updates it, other code does not launch it again.
    pub unsafe fn borrow_raw(context: &Context, raw: CUgraphExec) -> Self {
        // SAFETY: as the caller promises.
        let exec = unsafe { Self::from_raw(context, raw) };
        exec.raw.disown();
        exec
    }

    /// Takes over an executable. cudrive knows none of its nodes or buffers, so replay it inside
    /// [`with_ptrs`](crate::Stream::with_ptrs).
    ///
    /// # Safety
    /// `raw` is a live executable of `context`, which nothing else destroys, and which no other call or
    /// handle uses meanwhile. What it uses stays alive until its launches have finished. A graph that it is
    /// [updated](Self::update) from gives each kernel node the cluster that it has, since cudrive can't check that.
    pub unsafe fn from_raw(context: &Context, raw: CUgraphExec) -> Self {
        // SAFETY: as the caller promises.
        Self::new(context, unsafe { Owned::new(context.raw_context(), Raw(raw)) })
    }

    /// Hands over the duty to destroy it, and what it owns, as [`Graph::into_raw`] does.
    pub fn into_raw(mut self) -> Result<(CUgraphExec, KeepAlive), Refused<Self>> {
        self.give_away()
            .map(|owned| (self.as_raw(), owned))
            .map_err(|error| Refused::new(error, self))
    }

    fn give_away(&mut self) -> Result<KeepAlive> {
        process::check_usable()?;
        wait_for_conflicts(self.summary.accesses())?;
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

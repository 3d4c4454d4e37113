//! A graph that is ready to run.

use std::fmt;
use std::sync::Arc;

use super::Graph;
use crate::context::Owned;
use crate::driver::{Raw, call, lock, process};
use crate::order::{Capturable, Mark, Touched, Work};
use crate::sys::{CUgraphExec, CUgraphExec_st};
use crate::{Context, Result, Stream};

const NOT_CAPTURABLE: Capturable = Capturable::Never("capture the work itself");

/// A graph that is ready to run. It keeps its [`Graph`], and can be dropped while it runs.
#[doc(alias = "CUgraphExec", alias = "CudaGraph")]
pub struct GraphExec {
    raw: Owned<Raw<CUgraphExec_st>>,
    graph: Graph,
    /// The driver runs one executable's launches in order, so this follows them all.
    last_launch: Option<Mark>,
}

impl Graph {
    /// Makes an executable. A graph can have several, which share its buffers.
    #[doc(alias = "cuGraphInstantiate")]
    pub fn instantiate(&self) -> Result<GraphExec> {
        let cu = self.context.core().enter_relaxed()?;
        let _in_use = lock(&self.shared.in_use);
        // SAFETY: the graph is live and locked, and the call stores a new executable.
        let raw = unsafe {
            Owned::create(self.context.core(), |raw| {
                call!(cu, cuGraphInstantiateWithFlags(raw, self.as_raw(), 0))
            })
        }?;
        let graph = Graph { shared: self.shared.clone(), context: self.context.clone() };
        Ok(GraphExec { raw, graph, last_launch: None })
    }
}

impl GraphExec {
    /// The graph that it was made from.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The context that it runs in.
    pub fn context(&self) -> &Context {
        &self.graph.context
    }

    /// Sends it to the device ahead of time, so that the first launch is as quick as the later ones.
    #[doc(alias = "cuGraphUpload")]
    pub fn upload(&mut self, stream: &Stream) -> Result<()> {
        self.context().core().check_same(stream.context().core(), "the graph")?;
        let turn = stream.timeline().turn(Work("upload a graph", NOT_CAPTURABLE), [])?;
        // SAFETY: both handles are live, and `&mut self` keeps other calls off the executable.
        unsafe { call!(turn, cuGraphUpload(self.raw.raw(), turn.stream())) }
    }

    /// Queues one replay on `stream`, in order with all other uses of its buffers.
    ///
    /// # Safety
    /// What each captured launch needed of its arguments must hold for the data that it meets now.
    #[doc(alias = "cuGraphLaunch", alias = "replay")]
    pub unsafe fn launch(&mut self, stream: &Stream) -> Result<()> {
        let context = self.graph.context.core();
        context.check_same(stream.context().core(), "the graph")?;
        process::check_usable()?;
        context.release_finished();
        let accesses = self.graph.shared.footprint.touched.iter().flat_map(Touched::accesses);
        let turn = stream.timeline().turn(Work("replay a graph", NOT_CAPTURABLE), accesses)?;
        // SAFETY: both handles are live, `&mut self` keeps other calls off the executable, and the
        // graph owns what it touches until `last_launch` ends. The caller vouches for the kernels.
        unsafe { call!(turn, cuGraphLaunch(self.raw.raw(), turn.stream())) }?;
        self.last_launch = Some(turn.mark());
        Ok(())
    }

    /// The driver's handle, valid while this executable lives. Launches through it are not tracked.
    pub fn as_raw(&self) -> CUgraphExec {
        self.raw.raw()
    }
}

impl Drop for GraphExec {
    fn drop(&mut self) {
        if let Some(last_launch) = self.last_launch.take() {
            self.context().core().retire(last_launch, Arc::clone(&self.graph.shared) as _);
        }
    }
}

impl fmt::Debug for GraphExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphExec")
            .field("raw", &self.as_raw())
            .field("graph", &self.graph)
            .finish()
    }
}

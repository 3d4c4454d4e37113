//! A graph that is ready to run.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use super::ledger::Ledger;
use super::{Graph, GraphId, Root};
use crate::context::Owned;
use crate::driver::{Raw, call, lock, process};
use crate::launch::Attributes;
use crate::order::{Capturable, Footprint, Kept, Mark, Needs, Work};
use crate::sys::{CUgraphExec, CUgraphExec_st};
use crate::{Context, ErrorKind, Result, Stream};

const NOT_CAPTURABLE: Capturable = Capturable::Never("capture the work itself");

/// A graph that is ready to run. It needs no [`Graph`] handle, and can be dropped while it runs.
#[doc(alias = "CUgraphExec", alias = "CudaGraph")]
pub struct GraphExec {
    pub(super) raw: Arc<Owned<Raw<CUgraphExec_st>>>,
    pub(super) holdings: Holdings,
    /// Updates name nodes by their handles in this graph, so it must stay. None if other code instantiated it.
    pub(super) root: Option<Arc<Root>>,
    /// That graph and its conditional bodies.
    pub(super) parts: HashSet<GraphId>,
    /// Of its kernel nodes that have any. No update changes them.
    pub(super) attributes: HashMap<usize, Attributes>,
    /// The driver runs one executable's launches in order, so this follows them all.
    pub(super) last_launch: Option<Mark>,
    pub(super) launches: u64,
    pub(super) context: Context,
}

/// What the next launch uses.
#[derive(Default)]
pub(super) struct Holdings {
    pub nodes: HashMap<usize, Held>,
    pub loose: Vec<Kept>,
    pub ledger: Ledger,
}

pub(super) struct Held {
    pub needs: Arc<Needs>,
    /// The library of a kernel that an update brought in.
    pub _code: Option<Kept>,
    /// The number of launches before it came.
    pub since: u64,
}

impl Holdings {
    pub fn of(footprint: Footprint) -> Self {
        let mut ledger = Ledger::default();
        footprint.all().for_each(|needs| ledger.add(needs));
        let nodes = footprint
            .nodes
            .into_iter()
            .map(|(node, needs)| (node, Held { needs, _code: None, since: 0 }));
        Self { nodes: nodes.collect(), loose: vec![Arc::new(footprint.loose)], ledger }
    }
}

impl Graph {
    /// Makes an executable of it as it is now. A graph can have several, which share its buffers,
    /// unless it has conditional nodes.
    #[doc(alias = "cuGraphInstantiate")]
    pub fn instantiate(&self) -> Result<GraphExec> {
        let open = self.open_root("instantiate")?;
        // SAFETY: the graph is live and locked, and the call stores a new executable.
        let raw = unsafe {
            Owned::create(self.context.core(), |raw| {
                call!(open, cuGraphInstantiateWithFlags(raw, self.as_raw(), 0))
            })
        };
        let raw = raw.map_err(|error| match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::Unsupported => error.doing(
                "cannot instantiate the graph: look for a cycle, a condition that no node uses, a host or \
                 event node in a conditional body, or another executable of a graph with conditional nodes",
            ),
            _ => error,
        })?;
        let parts = open
            .state
            .bodies
            .values()
            .flatten()
            .map(|part| part.id)
            .chain([self.part.id])
            .collect();
        let (holdings, root) =
            (Holdings::of(lock(&self.footprint).clone()), Some(self.root.clone()));
        let kernels = holdings
            .nodes
            .iter()
            .filter_map(|(&node, held)| Some((node, held.needs.kernel.as_ref()?.attributes)));
        Ok(GraphExec {
            attributes: kernels.filter(|(_, attributes)| !attributes.is_empty()).collect(),
            raw: Arc::new(raw),
            holdings,
            root,
            parts,
            last_launch: None,
            launches: 0,
            context: self.context.clone(),
        })
    }
}

impl GraphExec {
    /// The context that it runs in.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Sends it to the device ahead of time, so that the first launch is as quick as the later ones.
    #[doc(alias = "cuGraphUpload")]
    pub fn preload(&mut self, stream: &Stream) -> Result<()> {
        self.context.core().check_same(stream.context().core(), "the graph")?;
        let turn = stream.timeline().turn(Work("preload a graph", NOT_CAPTURABLE), [])?;
        // SAFETY: both handles are live, and `&mut self` keeps other calls off the executable.
        unsafe { call!(turn, cuGraphUpload(self.raw.raw(), turn.stream())) }
    }

    /// Queues one replay on `stream`, in order with all other uses of its buffers.
    ///
    /// # Safety
    /// What each launch in it needs of its arguments must hold for the data that it meets now.
    #[doc(alias = "cuGraphLaunch", alias = "replay")]
    pub unsafe fn launch(&mut self, stream: &Stream) -> Result<()> {
        self.context.core().check_same(stream.context().core(), "the graph")?;
        process::check_usable()?;
        self.context.core().release_finished();
        let turn = stream
            .timeline()
            .turn(Work("replay a graph", NOT_CAPTURABLE), self.holdings.ledger.accesses())?;
        // SAFETY: both handles are live, `&mut self` keeps other calls off the executable, and what it
        // touches is owned until `last_launch` ends. The caller vouches for the kernels.
        unsafe { call!(turn, cuGraphLaunch(self.raw.raw(), turn.stream())) }?;
        (self.last_launch, self.launches) = (Some(turn.mark()), self.launches + 1);
        Ok(())
    }

    /// The driver's handle, valid while this executable lives. Launches through it are not tracked.
    pub fn as_raw(&self) -> CUgraphExec {
        self.raw.raw()
    }

    /// Drops `objects` once the launches queued so far have finished.
    pub(super) fn retire(&self, objects: impl Send + Sync + 'static) {
        if let Some(last_launch) = &self.last_launch {
            self.context.core().retire(last_launch.clone(), Arc::new(objects));
        }
    }
}

impl Drop for GraphExec {
    fn drop(&mut self) {
        let holdings = std::mem::take(&mut self.holdings);
        // The driver can destroy one that is running, but `compute-sanitizer` loses track of it.
        self.retire((self.raw.clone(), holdings, self.root.clone()));
    }
}

impl fmt::Debug for GraphExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphExec")
            .field("raw", &self.as_raw())
            .field("context", &self.context)
            .finish()
    }
}

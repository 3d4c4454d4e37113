//! A graph that is ready to run.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::ledger::Ledger;
use super::outline::Outline;
use super::{Graph, GraphGuard, GraphId, Root};
use crate::context::Owned;
use crate::driver::{Raw, call, lock, process};
use crate::event::ReplayedEvents;
use crate::memory::Region;
use crate::order::{Capturable, Footprint, Needs, Retained, SyncPoint, Work};
use crate::sys::{CUgraphExec, CUgraphExec_st, CUgraphInstantiate_flags};
use crate::{Context, ErrorKind, Result, Stream};

pub(super) type OwnedExec = Owned<Raw<CUgraphExec_st>>;

const NOT_CAPTURABLE: Capturable = Capturable::Never("capture the work itself");

/// A graph that is ready to run. It needs no [`Graph`] handle, and can be dropped while it runs.
#[doc(alias = "CUgraphExec", alias = "CudaGraph")]
pub struct GraphExec {
    pub(super) raw: Arc<OwnedExec>,
    pub(super) holdings: Holdings,
    /// Updates name nodes by their handles in this graph, so it must stay. None if other code instantiated it.
    pub(super) root: Option<Arc<Root>>,
    /// That graph and its conditional bodies.
    pub(super) subgraphs: HashSet<GraphId>,
    /// Of the graph that the driver's executable was made from.
    pub(super) outline: Outline,
    /// Where each node of the first graph is in `outline`.
    pub(super) positions: HashMap<usize, usize>,
    /// The positions of the nodes that are switched off.
    pub(super) disabled: HashSet<usize>,
    /// What a fill writes while it is switched off, by its position.
    pub(super) sinks: HashMap<usize, Arc<Region>>,
    /// Other code has the handle, which therefore can't be replaced.
    pub(super) is_exposed: AtomicBool,
    /// The last launch of a handle that an update has replaced, which the next launch must follow.
    pub(super) predecessor: Option<SyncPoint>,
    /// The driver runs one executable's launches in order, so this follows them all.
    pub(super) last_launch: Option<SyncPoint>,
    pub(super) launches: u64,
    pub(super) context: Context,
}

/// What the next launch uses.
#[derive(Default)]
pub(super) struct Holdings {
    pub nodes: HashMap<usize, Held>,
    pub loose: Vec<Retained>,
    pub ledger: Ledger,
    pub events: ReplayedEvents,
}

pub(super) struct Held {
    pub needs: Arc<Needs>,
    /// The library of a kernel that an update brought in.
    pub _code: Option<Retained>,
    /// The number of launches before it came.
    pub since: u64,
}

impl Holdings {
    pub fn of(footprint: Footprint) -> Self {
        let mut holdings = Self::default();
        footprint.all().for_each(|needs| holdings.track(needs));
        let nodes = footprint
            .nodes
            .into_iter()
            .map(|(node, needs)| (node, Held { needs, _code: None, since: 0 }));
        Self { nodes: nodes.collect(), loose: vec![Arc::new(footprint.loose)], ..holdings }
    }

    /// Adds all that `graph` uses, for no node in particular.
    pub fn add_graph(&mut self, graph: &Graph) {
        let all: Vec<Arc<Needs>> = lock(&graph.footprint).all().cloned().collect();
        all.iter().for_each(|needs| self.track(needs));
        self.loose.push(Arc::new((all, graph.root.clone())));
    }

    fn track(&mut self, needs: &Needs) {
        self.ledger.add(needs);
        if let Some(event) = &needs.event {
            self.events.add(event);
        }
    }
}

impl Graph {
    /// Makes an executable of it as it is now. A graph can have several, which share its buffers,
    /// unless it has conditional nodes.
    ///
    /// If any kernel has a [priority](crate::LaunchConfig::priority), its own or that of the stream that it was
    /// captured on, each kernel replays with the priority that it has. Otherwise all take that of the
    /// replay's stream.
    #[doc(alias = "cuGraphInstantiate")]
    pub fn instantiate(&self) -> Result<GraphExec> {
        let guard = self.lock_root("instantiate")?;
        let mut outline = Outline::of_nodes(self, &guard)?;
        outline.read_edges(&guard)?;
        let mut exec = GraphExec::new(&self.context, self.instantiate_raw(&guard, &outline)?);
        let bodies = guard.state.bodies.values().flatten();
        exec.subgraphs = bodies.map(|subgraph| subgraph.id).chain([self.subgraph.id]).collect();
        exec.holdings = Holdings::of(lock(&self.footprint).clone());
        exec.root = Some(self.root.clone());
        exec.positions = outline.positions();
        exec.outline = outline;
        Ok(exec)
    }

    pub(super) fn instantiate_raw(
        &self,
        guard: &GraphGuard<'_>,
        outline: &Outline,
    ) -> Result<OwnedExec> {
        // With this flag, the priority of the replay's stream no longer counts.
        let flags = match outline.has_priorities {
            true => CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY.0,
            false => 0,
        };
        // SAFETY: the graph is live and locked, and the call stores a new executable.
        let raw = unsafe {
            Owned::create(self.context.raw_context(), |raw| {
                call!(guard, cuGraphInstantiateWithFlags(raw, self.as_raw(), flags.into()))
            })
        };
        raw.map_err(|error| match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::Unsupported => error.prefix(
                "cannot instantiate the graph: look for a cycle, a condition that no node uses, a host or \
                 event node in a conditional body, or another executable of a graph with conditional nodes",
            ),
            _ => error,
        })
    }
}

impl GraphExec {
    /// An executable that cudrive knows nothing about yet.
    pub(super) fn new(context: &Context, raw: OwnedExec) -> Self {
        Self {
            raw: Arc::new(raw),
            holdings: Holdings::default(),
            root: None,
            subgraphs: HashSet::new(),
            outline: Outline::default(),
            positions: HashMap::new(),
            disabled: HashSet::new(),
            sinks: HashMap::new(),
            is_exposed: AtomicBool::new(false),
            predecessor: None,
            last_launch: None,
            launches: 0,
            context: context.clone(),
        }
    }

    /// The context that it runs in.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Sends it to the device ahead of time, so that the first launch is as quick as the later ones.
    #[doc(alias = "cuGraphUpload")]
    pub fn preload(&mut self, stream: &Stream) -> Result<()> {
        self.context.raw_context().check_same(stream.raw_context(), "the graph")?;
        let turn = stream.clock().turn(Work("preload a graph", NOT_CAPTURABLE), [])?;
        // SAFETY: both handles are live, and `&mut self` keeps other calls off the executable.
        unsafe { call!(turn, cuGraphUpload(self.raw.raw(), turn.stream())) }
    }

    /// Queues one replay on `stream`, in order with all other uses of its buffers.
    ///
    /// # Safety
    /// What each launch in it needs of its arguments must hold for the data that it meets now.
    #[doc(alias = "cuGraphLaunch", alias = "replay")]
    pub unsafe fn launch(&mut self, stream: &Stream) -> Result<()> {
        self.context.raw_context().check_same(stream.raw_context(), "the graph")?;
        process::check_usable()?;
        self.context.raw_context().collect_deferred();
        let work = Work("replay a graph", NOT_CAPTURABLE);
        if let Some(predecessor) = &self.predecessor {
            drop(stream.clock().turn(work, [])?);
            stream.clock().follow(std::slice::from_ref(predecessor))?;
        }
        let turn = stream.clock().turn(work, self.holdings.ledger.accesses())?;
        let launched = self.holdings.events.around(&turn, || {
            // SAFETY: both handles are live, `&mut self` keeps other calls off the executable, and what it
            // touches is owned until `last_launch` ends. The caller vouches for the kernels.
            unsafe { call!(turn, cuGraphLaunch(self.raw.raw(), turn.stream())) }?;
            self.predecessor = None;
            (self.last_launch, self.launches) = (Some(turn.mark()), self.launches + 1);
            Ok(())
        });
        drop(turn);
        launched
    }

    /// The driver's handle, valid while this executable lives. Launches through it are not tracked.
    ///
    /// From now on, an [`update`](Self::update) that needs a new handle is refused.
    pub fn as_raw(&self) -> CUgraphExec {
        self.is_exposed.store(true, Ordering::Relaxed);
        self.raw.raw()
    }

    /// Drops `objects` once the launches queued so far have finished.
    pub(super) fn retire(&self, objects: impl Send + Sync + 'static) {
        if let Some(last_launch) = &self.last_launch {
            let objects: Retained = match self.outline.has_foreign_host_nodes {
                true => Arc::new(LeakedAfterFault(Arc::new(objects))),
                false => Arc::new(objects),
            };
            self.context.raw_context().retire(last_launch.clone(), objects);
        }
    }
}

/// After a fault the driver goes on calling a running graph's host nodes, and no call waits for that.
struct LeakedAfterFault(Retained);

impl Drop for LeakedAfterFault {
    fn drop(&mut self) {
        static LEAKED: Mutex<Vec<Retained>> = Mutex::new(Vec::new());
        if process::has_faulted() && !process::is_forked() {
            lock(&LEAKED).push(self.0.clone());
        }
    }
}

impl Drop for GraphExec {
    fn drop(&mut self) {
        let holdings = std::mem::take(&mut self.holdings);
        // The driver can destroy one that is running, but `compute-sanitizer` loses track of it.
        self.retire((self.raw.clone(), holdings, self.root.clone(), self.sinks.clone()));
    }
}

impl fmt::Debug for GraphExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphExec")
            .field("raw", &self.raw.raw())
            .field("context", &self.context)
            .finish()
    }
}

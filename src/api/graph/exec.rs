//! A graph that is ready to run.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::outline::Outline;
use super::{Graph, GraphGuard, Root};
use crate::alloc::Buffer;
use crate::base::{GraphId, Mutex, Rank, Retained};
use crate::driver::{Holds, process};
use crate::op::{GraphResources, OwnedExec, Preload, Replay, ReplaySummary, instantiate};
use crate::sync::SyncPoint;
use crate::sys::CUgraphExec;
use crate::{Context, ErrorKind, Result, Stream};

/// An executable graph, made by [`Graph::instantiate`].
///
/// An executable can outlive its [`Graph`], and can be dropped while it runs.
#[doc(alias = "CUgraphExec", alias = "CudaGraph")]
pub struct GraphExec {
    pub(super) raw: Arc<OwnedExec>,
    /// What the next launch uses.
    pub(super) resources: GraphResources,
    pub(super) summary: ReplaySummary,
    /// The nodes that were changed since the last launch.
    pub(super) unlaunched: HashSet<usize>,
    /// Kept because updates name nodes by their handles in this graph. None if other code
    /// instantiated the executable.
    pub(super) root: Option<Arc<Root>>,
    /// That graph and its conditional bodies.
    pub(super) subgraphs: HashSet<GraphId>,
    /// The outline of the graph that the driver's executable was made from.
    pub(super) outline: Outline,
    /// The position in `outline` of each node of the graph that the user instantiated.
    pub(super) positions: HashMap<usize, usize>,
    /// The positions of the nodes that are switched off.
    pub(super) disabled: HashSet<usize>,
    /// The disabled nodes that a change may have switched on again in the driver.
    pub(super) pending_switches: Vec<usize>,
    /// The word that each switched-off fill writes to, by the position of the fill.
    pub(super) sinks: HashMap<usize, Buffer>,
    /// Other code has the handle, which therefore can't be replaced.
    pub(super) is_raw_handle_shared: AtomicBool,
    /// The last launch of a handle that an update has replaced, which the next launch must follow.
    pub(super) predecessor: Option<SyncPoint>,
    /// The driver runs one executable's launches in order, so this follows them all.
    pub(super) last_launch: Option<SyncPoint>,
    pub(super) context: Context,
}

impl Graph {
    /// Creates an executable from the graph as it is now.
    ///
    /// A graph without conditional nodes can have several executables, which share its buffers.
    ///
    /// If any kernel has a [priority](crate::LaunchConfig::priority) other than 0, whether its own
    /// or that of the stream that it was captured on, then every kernel replays with the priority
    /// that it has. Otherwise all kernels take the priority of the stream that replays them.
    ///
    /// Calls [`cuGraphInstantiateWithFlags`](crate::sys::Driver::cuGraphInstantiateWithFlags).
    ///
    /// # Errors
    /// Fails on a cycle, a condition that no node uses, or a host, event or semaphore node in a
    /// conditional body. Also fails on a graph with conditional nodes that already has an executable, and on a
    /// conditional body itself.
    #[doc(alias = "cuGraphInstantiate")]
    pub fn instantiate(&self) -> Result<GraphExec> {
        let guard = self.lock_root("instantiate")?;
        let mut outline = Outline::of_nodes(self, &guard)?;
        outline.read_edges(&guard)?;
        let mut exec = GraphExec::new(&self.context, self.make_exec(&guard, &outline)?);
        let bodies = guard.state.bodies.values().flatten();
        exec.subgraphs = bodies.map(|subgraph| subgraph.id).chain([self.subgraph.id]).collect();
        exec.adopt(self.resources.lock().clone());
        exec.root = Some(self.root.clone());
        exec.positions = outline.positions();
        exec.outline = outline;
        Ok(exec)
    }

    pub(super) fn make_exec(&self, guard: &GraphGuard<'_>, outline: &Outline) -> Result<OwnedExec> {
        let context = self.context.raw_context();
        // SAFETY: the graph is live and locked.
        let raw = unsafe { instantiate(guard, context, self.as_raw(), outline.has_priorities) };
        raw.map_err(|error| match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::Unsupported => error.prefix(
                "cannot instantiate the graph: look for a cycle, a condition that no node uses, a host, \
                 event or semaphore node in a conditional body, or another executable of a graph with conditional nodes",
            ),
            _ => error,
        })
    }
}

impl GraphExec {
    /// Wraps an executable whose nodes and resources are not yet known.
    pub(super) fn new(context: &Context, raw: OwnedExec) -> Self {
        Self {
            raw: Arc::new(raw),
            resources: GraphResources::default(),
            summary: ReplaySummary::default(),
            unlaunched: HashSet::new(),
            pending_switches: Vec::new(),
            root: None,
            subgraphs: HashSet::new(),
            outline: Outline::default(),
            positions: HashMap::new(),
            disabled: HashSet::new(),
            sinks: HashMap::new(),
            is_raw_handle_shared: AtomicBool::new(false),
            predecessor: None,
            last_launch: None,
            context: context.clone(),
        }
    }

    /// Returns the context that the executable runs in.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Uploads the executable to the device ahead of time, so that the first launch is as quick as
    /// later ones.
    ///
    /// Calls [`cuGraphUpload`](crate::sys::Driver::cuGraphUpload).
    #[doc(alias = "cuGraphUpload")]
    pub fn preload(&mut self, stream: &Stream) -> Result<()> {
        self.context.raw_context().check_same(stream.raw_context(), "the graph")?;
        // SAFETY: the executable is live, and `&mut self` keeps other calls off it.
        stream.0.submit(unsafe { Preload::new(self.raw.raw()) })
    }

    /// Enqueues one replay on `stream`, ordered with all other uses of the graph's buffers.
    ///
    /// Calls [`cuGraphLaunch`](crate::sys::Driver::cuGraphLaunch).
    ///
    /// # Safety
    /// Whatever each kernel launch in the graph requires of its arguments must hold for the data
    /// that this replay meets.
    #[doc(alias = "cuGraphLaunch", alias = "replay")]
    pub unsafe fn launch(&mut self, stream: &Stream) -> Result<()> {
        self.context.raw_context().check_same(stream.raw_context(), "the graph")?;
        process::check_usable()?;
        self.context.raw_context().collect_deferred();
        self.apply_pending_switches()?;
        if let Some(predecessor) = &self.predecessor {
            stream.0.follow(Replay::INFO, std::slice::from_ref(predecessor))?;
        }
        if self.summary.waits_for_a_value {
            stream.0.mark_before_wait_value(Replay::INFO)?;
        }
        loop {
            self.summary.refresh();
            let mut launched = None;
            // SAFETY: the executable is live, `&mut self` keeps other calls off it, and what it touches is owned until
            // `last_launch` ends. The caller vouches for the kernels.
            let replay = unsafe { Replay::new(self.raw.raw(), &mut self.summary, &mut launched) };
            let outcome = stream.0.submit(replay);
            if launched.is_some() {
                (self.last_launch, self.predecessor) = (launched, None);
                self.unlaunched.clear();
                return outcome;
            }
            outcome?;
        }
    }

    /// Returns the driver's handle, which is valid while this executable lives. cudrive does not
    /// track launches through the handle.
    ///
    /// After this call, an [`update`](Self::update) that needs a new handle is refused.
    pub fn as_raw(&self) -> CUgraphExec {
        self.is_raw_handle_shared.store(true, Ordering::Relaxed);
        self.raw.raw()
    }

    pub(super) fn adopt(&mut self, added: GraphResources) {
        added.all().for_each(|resources| self.summary.add(resources));
        self.summary.refresh();
        self.resources.nodes.extend(added.nodes);
        self.resources.unattributed.extend(added.unattributed);
    }

    pub(super) fn take_resources(&mut self) -> GraphResources {
        self.summary = ReplaySummary::default();
        std::mem::take(&mut self.resources)
    }

    /// Drops `objects` once the launches enqueued so far have finished.
    pub(super) fn retire(&self, objects: impl Send + Sync + 'static) {
        if let Some(last_launch) = &self.last_launch {
            let objects: Retained = match self.outline.has_foreign_host_nodes {
                true => Arc::new(LeakedAfterFault(Arc::new(objects))),
                false => Arc::new(objects),
            };
            self.context.raw_context().drop_after(
                vec![last_launch.clone()],
                objects,
                Holds::PerhapsMemory,
            );
        }
    }
}

/// Leaks its value if dropped after a fault. The driver then goes on calling a running graph's host
/// nodes, and no call waits for them.
struct LeakedAfterFault(Retained);

impl Drop for LeakedAfterFault {
    fn drop(&mut self) {
        static LEAKED: Mutex<Vec<Retained>> = Mutex::new(Rank::Table, Vec::new());
        if process::has_faulted() && !process::is_forked() {
            LEAKED.lock().push(self.0.clone());
        }
    }
}

impl Drop for GraphExec {
    fn drop(&mut self) {
        let resources = self.take_resources();
        // The driver can destroy a running executable, but `compute-sanitizer` loses track of it.
        self.retire((self.raw.clone(), resources, self.root.clone(), self.sinks.clone()));
    }
}

debug_fields!(GraphExec, |it| { raw: it.raw.raw(), context: it.context });

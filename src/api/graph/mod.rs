//! CUDA graphs: work that is captured or built once, and replayed with one call.
//!
//! For a step whose arguments, lengths or kernels change, use a [`GraphCache`]. It makes and patches
//! graphs by itself, and the step's code stays as it is. The rest of this module is for fixed work.
//!
//! A [`Graph`] holds [`Node`]s and the edges between them, and keeps alive the buffers that its
//! nodes use. There are two ways to make one:
//!
//! - [`Stream::capture`](crate::Stream::capture) records the work that ordinary code enqueues on a
//!   stream. Start here. [`CaptureOptions`] has the settings, and [`Capture`] serves work that does
//!   not fit in a closure.
//! - [`Context::create_graph`] creates an empty graph, to which methods such as
//!   [`Graph::add_kernel`] add nodes with explicit dependencies.
//!
//! [`Graph::instantiate`] makes a [`GraphExec`], and [`GraphExec::launch`] replays that on a
//! stream. To change the work between replays, set one node, as [`GraphExec::set_kernel`] does, or
//! pass a new graph of the same shape to [`GraphExec::update`].
//!
//! Graphs that are captured with one [`ScratchPool`] share the memory of their temporaries.
//!
//! A [`Condition`] lets a graph branch or loop on the device. [`Graph::parallelize`] removes the
//! edges that no memory access needs. To inspect a graph, see [`Graph::nodes`], [`NodeKind`],
//! [`KernelNode`] and [`Graph::to_dot`].
//!
//! The manual's [graphs page](crate::manual::graphs) has examples.

mod build;
mod cache;
mod capture;
mod conditional;
mod dot;
mod exec;
mod inspect;
mod kind;
mod outline;
mod parallelize;
mod raw;
mod scratch;
mod switch;
mod update;

use std::collections::{HashMap, HashSet};
use std::ops::Deref;
use std::sync::Arc;

pub use self::cache::{GraphCache, GraphCacheOptions};
pub use self::capture::{Capture, CaptureMode, CaptureOptions, CaptureStatus};
pub use self::conditional::Condition;
pub use self::exec::GraphExec;
pub use self::inspect::KernelNode;
pub use self::kind::NodeKind;
pub use self::scratch::ScratchPool;
pub use crate::base::Node;
use crate::base::{GraphId, Mutex, MutexGuard, Rank, Retained, bail, error};
use crate::driver::{Owned, Raw, UserValue, call, out, process};
use crate::op::GraphResources;
use crate::op::inspect::GraphAccess;
pub use crate::queue::{ChunkCuts, ChunkMisses, GraphCacheStats};
use crate::sys::{CUgraph, CUgraph_st, CUgraphNode, Driver};
use crate::{Context, Result};

/// Nodes of work and the dependencies between them.
///
/// [Capture](crate::Stream::capture) or [build](Context::create_graph) a graph, then
/// [`instantiate`](Self::instantiate) it to run it.
///
/// A graph owns the buffers, pinned memory, libraries, events and callbacks that its nodes use.
/// Even if the program drops them, they live until the graph, its executables and their enqueued
/// launches are gone.
#[doc(alias = "CUgraph")]
pub struct Graph {
    /// This graph, which is the root or the body of one of its conditional nodes.
    subgraph: Subgraph,
    root: Arc<Root>,
    /// Separate from `root`, so that an executable does not keep buffers that it has replaced.
    resources: Arc<Mutex<GraphResources>>,
    context: Context,
}

#[derive(Clone, Copy)]
struct Subgraph {
    id: GraphId,
    raw: usize,
}

impl Subgraph {
    fn new(id: GraphId, raw: CUgraph) -> Self {
        Self { id, raw: raw.expose_provenance() }
    }

    fn as_raw(self) -> CUgraph {
        std::ptr::with_exposed_provenance_mut(self.raw)
    }

    fn node(self, raw: CUgraphNode) -> Node {
        Node::new(self.id, raw.expose_provenance())
    }
}

struct Root {
    id: GraphId,
    /// The driver forbids overlapping calls on one graph.
    state: Mutex<State>,
}

struct State {
    graph: Owned<Raw<CUgraph_st>>,
    status: Status,
    /// What the nodes refer to besides memory, and the values given to `keep_alive`.
    objects: HashMap<usize, Retained>,
    /// The bodies of each conditional node.
    bodies: HashMap<Node, Vec<Subgraph>>,
    /// The handles of the conditions of the graph and of its bodies.
    conditions: HashSet<u64>,
    /// The graph that this is a clone of.
    original: Option<GraphId>,
}

impl State {
    fn new(graph: Owned<Raw<CUgraph_st>>) -> Self {
        let (objects, bodies, conditions) = Default::default();
        Self { graph, status: Status::Whole, objects, bodies, conditions, original: None }
    }

    fn keep(&mut self, objects: &[Retained]) {
        self.objects
            .extend(objects.iter().map(|object| (Arc::as_ptr(object).addr(), object.clone())));
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Whole,
    BeingCapturedInto,
    /// A change failed halfway.
    Broken,
}

/// A graph's lock and its current context, which every driver call on the graph needs.
struct GraphGuard<'a> {
    state: MutexGuard<'a, State>,
    cu: GraphAccess,
}

impl Deref for GraphGuard<'_> {
    type Target = GraphAccess;

    fn deref(&self) -> &GraphAccess {
        &self.cu
    }
}

impl Root {
    fn lock(&self, context: &Context) -> Result<GraphGuard<'_>> {
        let cu = context.raw_context().enter()?;
        let state = self.state.lock();
        match state.status {
            Status::Whole => {
                // SAFETY: the guard has the lock, under which the graph lies.
                Ok(GraphGuard { state, cu: unsafe { GraphAccess::new(cu, context.raw_context()) } })
            }
            Status::BeingCapturedInto => {
                Err(error!(Busy, "a stream is being captured into the graph"))
            }
            Status::Broken => Err(error!(
                InvalidInput,
                "an earlier change to the graph failed halfway: create a new graph"
            )),
        }
    }
}

/// # Graphs
impl Context {
    /// Creates an empty graph, to add nodes to.
    ///
    /// Calls [`cuGraphCreate`](crate::sys::Driver::cuGraphCreate).
    #[doc(alias = "cuGraphCreate")]
    pub fn create_graph(&self) -> Result<Graph> {
        let cu = self.raw_context().enter()?;
        let context = self.raw_context();
        // SAFETY: the call stores a new graph.
        let graph = unsafe { Owned::create(context, |raw| call!(cu, cuGraphCreate(raw, 0))) }?;
        Ok(Graph::new(self, GraphId::fresh(), State::new(graph)))
    }
}

impl Graph {
    fn new(context: &Context, id: GraphId, state: State) -> Self {
        Self {
            subgraph: Subgraph::new(id, state.graph.raw()),
            root: Arc::new(Root { id, state: Mutex::new(Rank::Graph, state) }),
            resources: Arc::new(Mutex::new(Rank::GraphResources, GraphResources::default())),
            context: context.clone(),
        }
    }

    /// Makes the graph own the resources of some new nodes.
    fn adopt(&self, state: &mut State, added: GraphResources) {
        added.all().for_each(|resources| state.keep(&resources.objects));
        let mut own = self.resources.lock();
        own.nodes.extend(added.nodes);
        own.unattributed.extend(added.unattributed);
    }

    /// Returns the context that the graph runs in.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Makes the graph own `value` too. Use this for anything that the graph's work needs and
    /// cudrive can't see.
    pub fn keep_alive(&self, value: impl Send + 'static) {
        let value = Arc::new(UserValue::new(value));
        if !process::is_forked() {
            self.root.state.lock().keep(&[value]);
        }
    }

    /// Creates a copy of the graph that can be changed separately. Both graphs share the same
    /// buffers.
    ///
    /// Calls [`cuGraphClone`](crate::sys::Driver::cuGraphClone).
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the graph has conditional nodes, which the
    /// driver can't copy.
    #[doc(alias = "cuGraphClone")]
    pub fn try_clone(&self) -> Result<Self> {
        self.clone_locked(&self.lock_without_conditionals("clone")?)
    }

    fn clone_locked(&self, guard: &GraphGuard<'_>) -> Result<Self> {
        let context = self.context.raw_context();
        // SAFETY: the graph is live and locked, and the call stores a new one.
        let graph = unsafe {
            Owned::create(context, |raw| call!(guard, cuGraphClone(raw, self.as_raw())))
        }?;
        let objects = guard.state.objects.clone();
        let state = State { objects, original: Some(self.subgraph.id), ..State::new(graph) };
        let clone = Self::new(&self.context, GraphId::fresh(), state);
        let mut copy = self.resources.lock().clone();
        for (node, resources) in std::mem::take(&mut copy.nodes) {
            let cloned = clone.find_in_clone(guard, Node::new(self.subgraph.id, node))?;
            copy.nodes.insert(cloned.key(), resources);
        }
        *clone.resources.lock() = copy;
        Ok(clone)
    }

    /// Returns this clone's copy of `node`, which is a node of `original`.
    ///
    /// Calls [`cuGraphNodeFindInClone`](crate::sys::Driver::cuGraphNodeFindInClone).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if this graph was not cloned from
    /// `original`, or `node` belongs to another graph.
    #[doc(alias = "cuGraphNodeFindInClone")]
    pub fn find_cloned_node(&self, original: &Self, node: Node) -> Result<Node> {
        original.check_owns(node)?;
        let guard = self.lock()?;
        if guard.state.original != Some(original.subgraph.id) {
            bail!(InvalidInput, "this graph was not cloned from `original`");
        }
        self.find_in_clone(&guard, node)
    }

    fn find_in_clone(&self, cu: &Driver, original: Node) -> Result<Node> {
        // SAFETY: the node and this graph are live, and no other thread uses this graph.
        self.new_node(|raw| unsafe {
            call!(cu, cuGraphNodeFindInClone(raw, original.as_raw(), self.as_raw()))
        })
    }

    /// Returns the driver's handle, which is valid while this graph lives.
    ///
    /// Calls on the handle must not overlap with any other use of the graph, and must not destroy a
    /// node.
    pub fn as_raw(&self) -> CUgraph {
        self.subgraph.as_raw()
    }

    fn lock(&self) -> Result<GraphGuard<'_>> {
        self.root.lock(&self.context)
    }

    /// Locks the graph, unless it is a conditional node's body. `verb` goes in the error.
    fn lock_root(&self, verb: &str) -> Result<GraphGuard<'_>> {
        if self.subgraph.id != self.root.id {
            bail!(
                InvalidInput,
                "cannot {verb} the body of a conditional node: use the outer graph"
            );
        }
        self.lock()
    }

    /// As `lock_root`, and also refuses a graph that has conditional nodes.
    fn lock_without_conditionals(&self, verb: &str) -> Result<GraphGuard<'_>> {
        let guard = self.lock_root(verb)?;
        if !guard.state.bodies.is_empty() {
            bail!(Unsupported, "the driver cannot {verb} a graph that has conditional nodes");
        }
        Ok(guard)
    }

    fn check_owns(&self, node: Node) -> Result<()> {
        node.check_in(|graph| graph == self.subgraph.id)
    }

    /// Returns the handles of `nodes` without duplicates. Fails on another graph's node.
    fn raw_nodes(&self, nodes: &[Node]) -> Result<Vec<CUgraphNode>> {
        let mut seen = HashSet::new();
        let distinct = nodes.iter().filter(|node| seen.insert(**node));
        distinct.map(|&node| self.check_owns(node).map(|()| node.as_raw())).collect()
    }

    fn new_node(&self, create: impl FnOnce(&mut CUgraphNode) -> Result<()>) -> Result<Node> {
        out(create).map(|raw| self.subgraph.node(raw))
    }

    /// Returns another handle to this graph, or to another part of its root.
    fn handle_to(&self, subgraph: Subgraph) -> Self {
        let (root, resources) = (self.root.clone(), self.resources.clone());
        Self { subgraph, root, resources, context: self.context.clone() }
    }
}

debug_fields!(Graph, |it| { raw: it.as_raw(), context: it.context });

//! Work that is recorded or built once, and replayed with one call.

mod build;
mod capture;
mod conditional;
mod dot;
mod exec;
mod inspect;
mod kind;
mod outline;
mod parallelize;
mod raw;
mod switch;
mod update;

use std::collections::{HashMap, HashSet};
use std::ops::Deref;
use std::sync::Arc;

pub use self::capture::{Capture, CaptureMode, CaptureOptions, CaptureStatus};
pub use self::conditional::Condition;
pub use self::exec::GraphExec;
pub use self::inspect::KernelNode;
pub use self::kind::NodeKind;
pub use crate::base::Node;
use crate::base::{GraphId, Mutex, MutexGuard, Rank, Retained, error};
use crate::driver::{Current, Owned, Raw, UserValue, call, out, process};
use crate::op::GraphResources;
use crate::sys::{CUgraph, CUgraph_st, CUgraphNode, Driver};
use crate::{Context, Result};

/// Nodes of work and the order between them, which [`instantiate`](Self::instantiate) makes ready
/// to run. It comes from a [capture](crate::Stream::capture), or is [built](Context::create_graph).
///
/// It owns the buffers, pinned memory, libraries, events and callbacks that it touches. They live
/// until it, its executables and their queued launches are gone, whatever the program drops.
#[doc(alias = "CUgraph")]
pub struct Graph {
    /// This graph, which is the root or the body of one of its conditional nodes.
    subgraph: Subgraph,
    root: Arc<Root>,
    /// Apart from `root`, so that an executable does not keep the buffers that it has replaced.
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
    /// What its nodes refer to besides memory, and what the user has given it.
    objects: Vec<Retained>,
    /// By conditional node.
    bodies: HashMap<Node, Vec<Subgraph>>,
    /// The handles of its conditions, and its bodies'.
    conditions: HashSet<u64>,
    /// The graph that this is a clone of.
    original: Option<GraphId>,
}

impl State {
    fn new(graph: Owned<Raw<CUgraph_st>>) -> Self {
        let (objects, bodies, conditions) = Default::default();
        Self { graph, status: Status::Whole, objects, bodies, conditions, original: None }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Whole,
    BeingCapturedInto,
    /// A change failed halfway.
    Broken,
}

/// The right to call the driver on a graph.
struct GraphGuard<'a> {
    state: MutexGuard<'a, State>,
    cu: Current,
}

impl Deref for GraphGuard<'_> {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        &self.cu
    }
}

impl Root {
    fn lock(&self, context: &Context) -> Result<GraphGuard<'_>> {
        let cu = context.raw_context().enter()?;
        let state = self.state.lock();
        match state.status {
            Status::Whole => Ok(GraphGuard { state, cu }),
            Status::BeingCapturedInto => {
                Err(error!(Busy, "a stream is being captured into the graph"))
            }
            Status::Broken => Err(error!(
                InvalidInput,
                "an earlier change to the graph failed halfway: make it anew"
            )),
        }
    }
}

impl Context {
    /// An empty graph, to add nodes to.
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

    /// Makes it own what some new nodes use.
    fn adopt(&self, state: &mut State, added: GraphResources) {
        state.objects.extend(added.all().flat_map(|resources| &resources.objects).cloned());
        let mut own = self.resources.lock();
        own.nodes.extend(added.nodes);
        own.unattributed.extend(added.unattributed);
    }

    /// The context that it runs in.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Makes it own `value` too: something that its work needs and cudrive can't see.
    pub fn keep_alive(&self, value: impl Send + 'static) {
        let value = Arc::new(UserValue::new(value));
        if !process::is_forked() {
            self.root.state.lock().objects.push(value);
        }
    }

    /// A copy that can be changed apart, and shares the buffers. The driver can't copy a graph that
    /// has conditional nodes.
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

    /// This clone's copy of a node of the graph that it was cloned from.
    #[doc(alias = "cuGraphNodeFindInClone")]
    pub fn find_cloned_node(&self, original: &Self, node: Node) -> Result<Node> {
        original.check_owns(node)?;
        let guard = self.lock()?;
        if guard.state.original != Some(original.subgraph.id) {
            return Err(error!(InvalidInput, "this graph was not cloned from that one"));
        }
        self.find_in_clone(&guard, node)
    }

    fn find_in_clone(&self, cu: &Driver, original: Node) -> Result<Node> {
        // SAFETY: the node and this graph are live, and no other thread uses this graph.
        self.new_node(|raw| unsafe {
            call!(cu, cuGraphNodeFindInClone(raw, original.as_raw(), self.as_raw()))
        })
    }

    /// The driver's handle, valid while this graph lives. Calls on it must not overlap with any other
    /// use of the graph, nor destroy a node.
    pub fn as_raw(&self) -> CUgraph {
        self.subgraph.as_raw()
    }

    fn lock(&self) -> Result<GraphGuard<'_>> {
        self.root.lock(&self.context)
    }

    /// For what only a whole graph can do, and not a conditional node's body.
    fn lock_root(&self, verb: &str) -> Result<GraphGuard<'_>> {
        if self.subgraph.id != self.root.id {
            return Err(error!(
                InvalidInput,
                "cannot {verb} the body of a conditional node: use the outer graph"
            ));
        }
        self.lock()
    }

    /// For what the driver can't do with conditional nodes.
    fn lock_without_conditionals(&self, verb: &str) -> Result<GraphGuard<'_>> {
        let guard = self.lock_root(verb)?;
        if !guard.state.bodies.is_empty() {
            return Err(error!(
                Unsupported,
                "the driver cannot {verb} a graph that has conditional nodes"
            ));
        }
        Ok(guard)
    }

    fn check_owns(&self, node: Node) -> Result<()> {
        node.check_in(|graph| graph == self.subgraph.id)
    }

    /// The handles of `nodes`, which must be this graph's, each once.
    fn raw_nodes(&self, nodes: &[Node]) -> Result<Vec<CUgraphNode>> {
        let mut seen = HashSet::new();
        let distinct = nodes.iter().filter(|node| seen.insert(**node));
        distinct.map(|&node| self.check_owns(node).map(|()| node.as_raw())).collect()
    }

    fn new_node(&self, create: impl FnOnce(&mut CUgraphNode) -> Result<()>) -> Result<Node> {
        out(create).map(|raw| self.subgraph.node(raw))
    }

    /// Another handle to this graph, or to another part of its root.
    fn handle_to(&self, subgraph: Subgraph) -> Self {
        let (root, resources) = (self.root.clone(), self.resources.clone());
        Self { subgraph, root, resources, context: self.context.clone() }
    }
}

debug_fields!(Graph, |it| { raw: it.as_raw(), context: it.context });

//! The objects that handles name, and the checks on every use of one.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::ThreadId;
use std::time::Instant;

use cudrive_sys::{CU_STREAM_PER_THREAD, CUcontext, CUresult, CUstream};

use super::queue::Label;
use super::{
    Attributes, Clock, Failure, MOST_URGENT_PRIORITY, Membership, Share, State, Status, fail,
};
use crate::ReportKind;
use crate::ptx::Module;

/// A handle's value. None is ever used twice, so a stale one is always noticed.
pub(crate) type Id = usize;

pub(crate) fn fresh_id() -> Id {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(0x10, Ordering::Relaxed)
}

/// A fixed array, since a thread-local with a destructor is gone while its thread exits.
#[derive(Default)]
pub(crate) struct ContextStack {
    pub slots: [usize; 32],
    pub depth: usize,
}

thread_local! {
    pub(crate) static CONTEXT_STACK: RefCell<ContextStack> = RefCell::default();
}

/// A device's primary context, through all of its lives, or a private context.
#[derive(Default)]
pub(crate) struct ContextSlot {
    pub device: usize,
    pub settings: Settings,
    pub retains: usize,
    /// Counts the times that its last user released it.
    pub generation: usize,
    /// What every call gives once device code has faulted.
    pub fault: Option<Failure>,
    /// On each queue, the first device work that the fault stopped or skipped.
    pub lost_work: BTreeMap<Id, Arc<Label>>,
    /// The legacy stream, and each thread's own.
    pub default_streams: Vec<(Option<ThreadId>, Id)>,
}

#[derive(Default)]
pub(crate) struct Settings {
    pub flags: u32,
    pub cache_config: u32,
    /// Those that were set.
    pub limits: BTreeMap<u32, usize>,
}

pub(crate) struct GreenContext {
    pub context: Context,
    pub share: Share,
}

/// One life of a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Context {
    pub device: usize,
    pub slot: usize,
    pub generation: usize,
}

impl Context {
    const FIRST_HANDLE: usize = 0x100;

    pub fn handle(self) -> CUcontext {
        std::ptr::without_provenance_mut(Self::FIRST_HANDLE + self.slot)
    }

    pub fn is_primary(self) -> bool {
        self.slot == self.device
    }
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_primary() {
            true => write!(f, "the context of device {}", self.device),
            false => write!(f, "the private context {:?} of device {}", self.handle(), self.device),
        }
    }
}

/// Its queue has the same id.
pub(crate) struct Stream {
    pub context: Context,
    /// What its launches have, unless they say otherwise.
    pub attributes: Attributes,
    /// It synchronises with the legacy stream.
    pub is_blocking: bool,
    pub is_default: bool,
    pub is_legacy: bool,
    pub capture: Option<Membership>,
    /// The last free on it from each pool.
    pub frees: BTreeMap<Id, Arc<Label>>,
    pub green: Option<Id>,
}

impl Stream {
    /// A non-blocking stream.
    pub fn new(context: Context, priority: i32) -> Self {
        let mut attributes = Attributes::default();
        attributes.priority = priority.clamp(MOST_URGENT_PRIORITY, 0);
        Self {
            context,
            attributes,
            is_blocking: false,
            is_default: false,
            is_legacy: false,
            capture: None,
            frees: BTreeMap::new(),
            green: None,
        }
    }
}

pub(crate) struct Event {
    pub context: Context,
    pub has_timing: bool,
    pub recorded: Recorded,
}

#[derive(Clone)]
pub(crate) enum Recorded {
    Never,
    /// With the time at which the device reached it.
    At(Clock, Arc<OnceLock<Instant>>),
    InCapture(Membership),
}

pub(crate) struct Library {
    /// The driver loads anything, and complains when the library is first used.
    pub module: Status<Arc<Module>>,
    /// The address of each of the module's variables, in each context that has used it.
    pub instances: BTreeMap<Context, Vec<u64>>,
    pub kernels: Vec<Id>,
}

pub(crate) struct Kernel {
    pub library: Id,
    pub module: Arc<Module>,
    pub index: usize,
    pub name: std::ffi::CString,
    pub functions: BTreeMap<Context, Id>,
}

/// A kernel in one context.
pub(crate) struct LoadedFunction {
    pub context: Context,
    pub kernel: Id,
    pub addresses: Vec<u64>,
    pub static_shared_bytes: usize,
    pub max_dynamic_shared_bytes: usize,
    pub carveout: i32,
    pub allows_large_clusters: bool,
    pub cluster_scheduling_policy: i32,
}

pub(crate) struct Linker {
    pub text: String,
    /// The address and size of the caller's buffer for errors.
    pub log: Option<(usize, usize)>,
}

pub(crate) trait Object: Sized {
    const NAME: &str;
    fn table(state: &mut State) -> &mut Table<Self>;
    fn context(&self) -> Option<Context>;
}

macro_rules! objects {
    ($($object:ty, $name:literal, $($table:ident).+, $this:pat => $context:expr;)*) => {$(
        impl Object for $object {
            const NAME: &str = $name;

            fn table(state: &mut State) -> &mut Table<Self> {
                &mut state.$($table).+
            }

            fn context(&self) -> Option<Context> {
                let $this = self;
                $context
            }
        }
    )*};
}

objects! {
    Stream, "stream", streams, stream => Some(stream.context);
    Event, "event", events, event => Some(event.context);
    GreenContext, "green context", greens, green => Some(green.context);
    Library, "library", libraries, _ => None;
    Linker, "linker", linkers, _ => None;
    Kernel, "kernel", kernels, _ => None;
    LoadedFunction, "function", functions, function => Some(function.context);
    super::Graph, "graph", graphs, _ => None;
    super::Node, "node", nodes, _ => None;
    super::Exec, "executable graph", execs, exec => Some(exec.context);
    super::Pool, "pool", memory.pools, _ => None;
    super::Semaphore, "semaphore", semaphores, semaphore => Some(semaphore.context);
}

#[cfg(unix)]
objects! {
    super::ExternalMemory, "external memory", graphics.memories, memory => Some(memory.context);
    super::Image, "array", graphics.images, image => Some(image.context);
    super::Resource, "graphics resource", graphics.resources, resource => Some(resource.context);
}

pub(crate) struct Table<T>(BTreeMap<Id, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Object> Table<T> {
    pub fn add(&mut self, object: T) -> Id {
        let id = fresh_id();
        self.0.insert(id, object);
        id
    }

    pub fn describe(&self) -> impl Iterator<Item = String> {
        self.0.keys().map(|id| format!("{} {id:#x}", T::NAME))
    }
}

impl<T> std::ops::Deref for Table<T> {
    type Target = BTreeMap<Id, T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> std::ops::DerefMut for Table<T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl State {
    /// The live object that `id` names, in a context that has not faulted.
    pub fn get<T: Object>(&mut self, id: Id) -> Status<&mut T> {
        match T::table(self).get(&id).map(T::context) {
            Some(None) => {}
            Some(Some(context)) if self.is_alive(context) => self.check_healthy(context)?,
            _ => {
                let message = format!("{id:#x} is not a live {}", T::NAME);
                return Err(self.refuse(
                    ReportKind::StaleHandle,
                    CUresult::CUDA_ERROR_INVALID_HANDLE,
                    message,
                ));
            }
        }
        Ok(T::table(self).get_mut(&id).expect("it was just found"))
    }

    pub fn take<T: Object>(&mut self, id: Id) -> Status<T> {
        self.get::<T>(id)?;
        Ok(T::table(self).remove(&id).expect("it was just found"))
    }

    fn is_alive(&self, context: Context) -> bool {
        self.contexts[context.slot].generation == context.generation
    }

    pub fn check_healthy(&self, context: Context) -> Status {
        self.contexts[context.slot].fault.clone().map_or(Ok(()), Err)
    }

    pub fn context_at(&self, slot: usize) -> Context {
        let ContextSlot { device, generation, .. } = self.contexts[slot];
        Context { device, slot, generation }
    }

    pub fn context_named(&mut self, handle: CUcontext) -> Status<Context> {
        let slot = handle.addr().wrapping_sub(Context::FIRST_HANDLE);
        if self.contexts.get(slot).is_some_and(|own| own.retains > 0) {
            return Ok(self.context_at(slot));
        }
        let message = format!("{handle:?} is not a live context");
        Err(self.refuse(ReportKind::StaleHandle, CUresult::CUDA_ERROR_INVALID_CONTEXT, message))
    }

    pub fn top_of_stack(&self) -> Option<Context> {
        let slot = CONTEXT_STACK.with_borrow(|stack| stack.slots[..stack.depth].last().copied());
        slot.map(|slot| self.context_at(slot))
    }

    /// The thread's context, which is live and has not faulted.
    pub fn current(&mut self) -> Status<Context> {
        let context = self
            .top_of_stack()
            .ok_or_else(|| fail!(CUDA_ERROR_INVALID_CONTEXT, "no context is current"))?;
        self.context_named(context.handle())?;
        self.check_healthy(context).map(|()| context)
    }

    /// Refuses `what`, which belongs to `own`, unless that context is current.
    pub fn check_current(&mut self, what: &str, own: Context) -> Status {
        let current = self.current()?;
        if own == current {
            return Ok(());
        }
        let message = match own.device == current.device {
            true => format!("{what} belongs to {own}, and {current} is current"),
            false => format!(
                "{what} belongs to device {}, and the current context to device {}",
                own.device, current.device
            ),
        };
        Err(self.refuse(ReportKind::WrongContext, CUresult::CUDA_ERROR_INVALID_HANDLE, message))
    }

    pub fn add_stream(&mut self, stream: Stream) -> Id {
        let context = stream.context;
        let id = self.streams.add(stream);
        self.queues.open(id, context);
        id
    }

    /// The stream that `handle` names, which for a default stream depends on the current context.
    pub fn stream(&mut self, handle: CUstream) -> Status<Id> {
        if handle.addr() > CU_STREAM_PER_THREAD.addr() {
            return self.get::<Stream>(handle.addr()).map(|_| handle.addr());
        }
        let context = self.current()?;
        let owner = (handle == CU_STREAM_PER_THREAD).then(|| std::thread::current().id());
        let known =
            self.contexts[context.slot].default_streams.iter().find(|(thread, _)| *thread == owner);
        if let Some(&(_, id)) = known {
            return Ok(id);
        }
        let is_legacy = owner.is_none();
        let stream = Stream {
            is_blocking: !is_legacy,
            is_default: true,
            is_legacy,
            ..Stream::new(context, 0)
        };
        let id = self.add_stream(stream);
        self.contexts[context.slot].default_streams.push((owner, id));
        Ok(id)
    }
}

//! The emulated driver's state, all behind one lock, and the thread that plays the devices.

mod attributes;
mod capture;
mod definedness;
mod device;
mod graph;
#[cfg(unix)]
mod graphics;
mod lock;
mod mapping;
mod memory;
mod objects;
mod pool;
mod program;
mod queue;
mod race;
mod reach;
mod replay;
mod rows;
mod semaphore;
mod value;

use std::collections::{BTreeMap, VecDeque};
use std::io::Write;
use std::sync::Arc;

use cudrive_sys::{CUresult, Function};

pub(crate) use self::attributes::{Attributes, MOST_URGENT_PRIORITY, MOST_WINDOW_BYTES};
pub(crate) use self::capture::{Capture, Membership, THREAD_MODE};
pub(crate) use self::device::{Action, AfterFault, Callback, IN_CALLBACK, Place};
pub(crate) use self::graph::{EdgeData, Graph, Node, Work};
#[cfg(unix)]
pub(crate) use self::graphics::{
    CURRENT_OPENGL, Export, ExternalMemory, GlObject, Image, Resource, Shared, array_bytes,
    array_rows,
};
pub(crate) use self::lock::{Locked, lock};
pub(crate) use self::mapping::{AddressSpace, Mapping, PAGE_BYTES, TOO_MANY_ADDRESSES};
#[cfg(unix)]
pub(crate) use self::memory::SharedBytes;
pub(crate) use self::memory::{Advice, HOST_PAGE_BYTES, Kind, Memory};
pub(crate) use self::objects::{
    CONTEXT_STACK, Context, ContextSlot, Event, GreenContext, Id, Kernel, Library, Linker,
    LoadedFunction, Recorded, Settings, Stream, Table, fresh_id,
};
pub(crate) use self::pool::Pool;
pub(crate) use self::program::{Branch, Condition, Program, Step, UpdateRules};
pub(crate) use self::queue::{Clock, Queues};
pub(crate) use self::replay::Exec;
pub(crate) use self::rows::Rows;
#[cfg(unix)]
pub(crate) use self::semaphore::Payload;
pub(crate) use self::semaphore::{Semaphore, SemaphoreUse};
pub(crate) use self::value::Word;
pub(crate) use crate::ptx::Share;
use crate::{Config, Report, ReportKind};

/// Reports beyond this many are dropped, since one mistake in a loop can make millions.
const MOST_REPORTS: usize = 100;

/// A call's status other than success, with the reason that goes into the driver's log.
#[derive(Clone, Debug)]
pub(crate) struct Failure(pub CUresult, pub String);

pub(crate) type Status<T = ()> = Result<T, Failure>;

/// `fail!(CUDA_ERROR_X, "reason {}", ...)` makes a [`Failure`].
macro_rules! fail {
    ($code:ident) => {
        $crate::machine::Failure(cudrive_sys::CUresult::$code, String::new())
    };
    ($code:ident, $($reason:tt)+) => {
        $crate::machine::Failure(cudrive_sys::CUresult::$code, format!($($reason)+))
    };
}
pub(crate) use fail;

#[derive(Default)]
pub(crate) struct State {
    pub config: Config,
    pub is_settled: bool,
    pub calls: Calls,
    pub log: VecDeque<String>,
    /// What kernels have printed, until the end of the next call.
    pub printed: Vec<u8>,
    pub reports: Vec<Report>,
    /// How many of `reports` have failed a wait.
    pub reports_raised: usize,
    /// Each device's primary context, and then the private ones. Empty until `cuInit`.
    pub contexts: Vec<ContextSlot>,
    pub greens: Table<GreenContext>,
    pub queues: Queues,
    pub memory: Memory,
    pub streams: Table<Stream>,
    /// One for each thread that waits for room in a stream's queue.
    pub blocked_streams: Vec<Id>,
    pub events: Table<Event>,
    pub libraries: Table<Library>,
    pub linkers: Table<Linker>,
    pub kernels: Table<Kernel>,
    pub functions: Table<LoadedFunction>,
    pub captures: BTreeMap<Id, Capture>,
    pub graphs: Table<Graph>,
    pub nodes: Table<Node>,
    pub execs: Table<Exec>,
    pub semaphores: Table<Semaphore>,
    #[cfg(unix)]
    pub graphics: graphics::Graphics,
    /// For each semaphore's payload.
    last_signals: BTreeMap<Id, value::Signal>,
    handovers: Vec<value::Handover>,
    threads: lock::Threads,
}

pub(crate) struct Calls {
    pub total: u64,
    pub by_function: [u64; Function::ALL.len()],
    /// The value of `total` at which to fail, and how.
    pub failure: Option<(u64, CUresult)>,
    pub before: Option<Hook>,
    pub after: Option<Hook>,
}

type Hook = Arc<dyn Fn(Function) + Send + Sync>;

impl Default for Calls {
    fn default() -> Self {
        Self {
            total: 0,
            by_function: [0; Function::ALL.len()],
            failure: None,
            before: None,
            after: None,
        }
    }
}

impl State {
    pub fn report(&mut self, kind: ReportKind, message: String) {
        if self.reports.len() < MOST_REPORTS {
            let report = Report { kind, message: message.replace(char::is_control, " ") };
            _ = writeln!(std::io::stderr(), "cudrive-emulator: {report}");
            self.reports.push(report);
        }
    }

    /// Reports a mistake in the current call, which fails with `code`.
    pub fn refuse(&mut self, kind: ReportKind, code: CUresult, message: String) -> Failure {
        let message = format!("{}: {message}", crate::api::current_function());
        self.report(kind, message.clone());
        Failure(code, message)
    }

    /// The status of a wait in `context` that has just ended.
    pub fn wait_status(&mut self, context: Context) -> Status {
        self.check_healthy(context)?;
        let fresh = &self.reports[self.reports_raised..];
        let reasons: Vec<_> =
            fresh.iter().map(|report| format!("the emulator found: {report}")).collect();
        self.reports_raised = self.reports.len();
        if reasons.is_empty() {
            Ok(())
        } else {
            Err(Failure(CUresult::CUDA_ERROR_ILLEGAL_STATE, reasons.join("\n")))
        }
    }

    pub fn whole_device(&self) -> Share {
        Share { first: 0, count: self.config.multiprocessors }
    }

    pub fn live_objects(&self) -> Vec<String> {
        let retained = self.contexts.iter().enumerate().filter(|(_, own)| own.retains > 0);
        let contexts = retained
            .map(|(slot, _)| self.context_at(slot).to_string())
            .chain(self.greens.describe());
        let graphs = self.graphs.iter().filter(|(_, graph)| !graph.is_owned());
        let graphs = graphs.map(|(id, _)| format!("graph {id:#x}"));
        let libraries = self
            .libraries
            .describe()
            .chain(self.linkers.describe())
            .chain(graphs)
            .chain(self.execs.describe());
        let captures = self
            .captures
            .values()
            .map(|capture| format!("a capture on stream {:#x}", capture.origin));
        let created = self.streams.iter().filter(|(_, stream)| !stream.is_default);
        let streams = created.map(|(id, _)| format!("stream {id:#x}"));
        let rest = streams.chain(self.events.describe()).chain(self.memory.describe());
        let rest = rest.chain(self.semaphores.describe());
        #[cfg(unix)]
        let rest = rest.chain(self.graphics.describe());
        contexts.chain(rest).chain(libraries).chain(captures).collect()
    }
}

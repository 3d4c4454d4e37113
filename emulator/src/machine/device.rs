//! The thread that plays the devices: it runs whichever operation is ready, in no fixed order.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use cudrive_sys::checker::Extent;
use cudrive_sys::{CUresult, CUstreamWaitValue_flags};

use super::queue::Op;
use super::reach::{Footprint, Reach};
use super::replay::Branching;
use super::{
    Attributes, Branch, Condition, Failure, Id, Memory, Program, Rows, SemaphoreUse, State, Word,
    lock,
};
use crate::ReportKind;
use crate::ptx::{Grid, Launch, Placement, Progress, Touch, Trap};

/// The instructions that a kernel runs before the host and other queues get a turn.
const SLICE: usize = 20_000;
/// The host writes a word without telling the driver, so a wait for one looks again this often.
const POLLING_PERIOD: Duration = Duration::from_micros(200);

/// Kernels' output beyond this is lost until the host next calls the driver.
const MOST_PRINTED_BYTES: usize = 64 << 20;

thread_local! {
    pub(crate) static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

#[derive(Clone)]
pub(crate) enum Action {
    Nothing,
    Gate(Arc<AtomicBool>),
    TakeTime(Arc<OnceLock<Instant>>),
    Allocate(u64),
    Free(u64),
    Copy { to: Place, from: Place, rows: Rows, extents: Arc<[Extent]> },
    Fill { to: Place, pattern: Vec<u8>, bytes: usize, extents: Arc<[Extent]> },
    Kernel { launch: Arc<Launch>, library: Id, function: Id, attributes: Attributes },
    WriteValue(Word),
    WaitValue(Word, CUstreamWaitValue_flags),
    SignalSemaphore(SemaphoreUse),
    WaitSemaphore(SemaphoreUse),
    Callback(Callback),
    ResetConditions(Vec<Arc<Condition>>),
    Branch(Branch<Arc<Program>>),
}

impl Action {
    /// An executable's node takes the cluster that its kernel's code fixes, and keeps it for other kernels.
    pub fn adopt_fixed_cluster(&mut self) {
        if let Self::Kernel { launch, attributes, .. } = self {
            attributes.cluster = attributes.cluster.or(launch.fixed_cluster());
        }
    }

    fn is_device_work(&self) -> bool {
        matches!(
            self,
            Self::Kernel { .. }
                | Self::Copy { .. }
                | Self::Fill { .. }
                | Self::WriteValue(_)
                | Self::WaitValue(..)
                | Self::SignalSemaphore(_)
                | Self::WaitSemaphore(_)
        )
    }

    /// The bytes that its launcher has given it, if it has told of them.
    fn extents(&self) -> &[Extent] {
        match self {
            Self::Copy { extents, .. } | Self::Fill { extents, .. } => extents,
            Self::Kernel { launch, .. } => &launch.extents,
            _ => &[],
        }
    }

    pub fn attributes_mut(&mut self) -> Option<&mut Attributes> {
        if let Self::Kernel { attributes, .. } = self { Some(attributes) } else { None }
    }
}

/// One end of a copy.
#[derive(Clone)]
pub(crate) enum Place {
    /// An address in the block with this serial.
    Block(u64, u64),
    /// A virtual address, and the device that uses it. What is mapped there is looked up at each use.
    Mapped(u64, usize),
    /// The address of ordinary host memory, which the caller vouches for.
    Pageable(usize),
    Snapshot(Arc<[u8]>),
}

impl Place {
    pub fn is_on_host(&self) -> bool {
        !matches!(self, &(Self::Block(address, _) | Self::Mapped(address, _)) if Memory::is_on_device(address))
    }
}

#[derive(Clone)]
pub(crate) struct Callback {
    pub run: Arc<dyn Fn(CUresult) + Send + Sync>,
    pub after_fault: AfterFault,
}

/// Whether a callback is still called once its context has faulted.
#[derive(Clone, Copy)]
pub(crate) enum AfterFault {
    Skipped,
    Called,
    /// Called, unless it follows device work that never finished.
    CalledIfUnblocked,
}

/// An operation that has begun and not finished.
#[derive(Default)]
struct Running {
    grid: Option<Grid>,
    branching: Option<Branching>,
    footprint: Footprint,
    /// The block and offset of the word that it wrote or waited for, and the value there.
    word: Option<((u64, usize), u64)>,
    resumes_at: Option<Instant>,
    /// A callback's thread has it, and sets this when done.
    returned: Option<Arc<AtomicBool>>,
}

impl State {
    pub(super) fn start_device(&mut self) {
        if !std::mem::replace(&mut self.threads.device_started, true) {
            spawn(play_device);
        }
        self.wake_device();
    }

    /// Works on the head of `queue`, and tells whether it has finished.
    fn advance(&mut self, queue: Id, running: &mut Running) -> Result<bool, Trap> {
        let (whole_device, is_checked) = (self.whole_device(), self.config.checks_kernels());
        let op @ Op { action, context, clock, .. } = &*self.queues.head_mut(queue);
        let fault = self.contexts[context.slot].fault.as_ref().map(|failure| failure.0);
        let is_called = |callback: &Callback| match callback.after_fault {
            AfterFault::Skipped => fault.is_none(),
            AfterFault::Called => true,
            AfterFault::CalledIfUnblocked => {
                !self.contexts[context.slot].lost_work.values().any(|lost| op.follows(lost))
            }
        };
        let mut reach = Reach {
            memory: &mut self.memory,
            footprint: &mut running.footprint,
            context: *context,
        };
        if is_checked && running.grid.is_none() {
            reach.hand_over(action.extents());
        }
        match action {
            Action::Callback(callback) if running.returned.is_none() && is_called(callback) => {
                running.returned = Some(start_callback(callback.clone(), fault));
                // Host code can tell the rest of the program that it runs.
                let clock = clock.clone();
                self.learn(&clock);
                return Ok(false);
            }
            Action::Branch(branch) => {
                let branch = branch.clone();
                return Ok(self.advance_branch(queue, &branch, &mut running.branching));
            }
            _ if fault.is_some() => {}
            Action::ResetConditions(conditions) => {
                for Condition { initial, value, .. } in conditions.iter().map(Arc::as_ref) {
                    initial.inspect(|&initial| value.store(initial, Ordering::Relaxed));
                }
            }
            Action::Nothing | Action::Gate(_) | Action::Callback(_) => {}
            Action::TakeTime(time) => _ = time.set(Instant::now()),
            &Action::Allocate(address) | &Action::Free(address) => {
                let size = reach.memory.find(address, 0)?.0.size;
                reach.touch(address, size, Touch::Write)?;
            }
            Action::Copy { to, from, rows, .. } => reach.copy(to, from, rows)?,
            Action::Fill { to, pattern, bytes, .. } => reach.fill(to, pattern, *bytes)?,
            Action::WriteValue(word) => running.word = Some(reach.access_word(word, true)?),
            Action::WaitValue(word, comparison) => {
                // A wait is there to race with whatever writes the word, so it leaves no footprint.
                let (place, found) = Reach {
                    memory: reach.memory,
                    footprint: &mut Footprint::new(),
                    context: *context,
                }
                .access_word(word, false)?;
                if !word.is_met_by(found, *comparison) {
                    running.resumes_at = Some(Instant::now() + POLLING_PERIOD);
                    return Ok(false);
                }
                running.word = Some((place, found));
            }
            Action::SignalSemaphore(one) | Action::WaitSemaphore(one)
                if !self.semaphores.contains_key(&one.semaphore) =>
            {
                let what = format!("its semaphore {:#x} was destroyed", one.semaphore);
                return Err(Trap::Mistake(
                    ReportKind::StaleHandle,
                    CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
                    what,
                ));
            }
            Action::WaitSemaphore(wait) if !wait.payload.has_reached(wait.value) => {
                running.resumes_at = Some(Instant::now() + POLLING_PERIOD);
                return Ok(false);
            }
            Action::SignalSemaphore(_) | Action::WaitSemaphore(_) => {}
            Action::Kernel { library, .. } if !self.libraries.contains_key(library) => {
                let what = format!("its library {library:#x} was unloaded");
                return Err(Trap::Mistake(
                    ReportKind::StaleHandle,
                    CUresult::CUDA_ERROR_INVALID_PC,
                    what,
                ));
            }
            Action::Kernel { launch, attributes, .. } => {
                let placement = Placement {
                    cluster: attributes.cluster,
                    is_cooperative: attributes.is_cooperative,
                    multiprocessors: attributes.share.unwrap_or(whole_device),
                };
                let grid = running
                    .grid
                    .get_or_insert_with(|| Grid::new(launch.clone(), placement, is_checked));
                if let Progress::Paused(nap) = grid.run(&mut reach, SLICE).map_err(|trap| *trap)? {
                    running.resumes_at = Some(Instant::now() + nap);
                    return Ok(false);
                }
            }
        }
        if is_checked && action.is_device_work() {
            reach.settle_tenants(action.extents());
        }
        Ok(true)
    }

    /// Takes what the kernel at the head of `queue` has printed, and what its checks have found.
    fn hear_from(&mut self, queue: Id, grid: &mut Grid) {
        let room = MOST_PRINTED_BYTES.saturating_sub(self.printed.len());
        self.printed.extend(grid.take_printed().into_iter().take(room));
        for (kind, what) in grid.take_findings() {
            let message = self.queues.head_mut(queue).label.blame(&what);
            self.report(kind, message);
        }
    }

    fn finish(&mut self, queue: Id, running: Running, trap: Option<Trap>) {
        let oldest_serial = self.queues.oldest_serial();
        let mut op = self.queues.finish_head(queue);
        self.apply_handovers(&mut op, oldest_serial);
        for ((address, touch), ranges) in running.footprint {
            let Some(block) = self.memory.blocks.get_mut(&address) else {
                self.report(
                    ReportKind::UseAfterFree,
                    format!("{address:#x} was freed while {} used it", op.label),
                );
                continue;
            };
            if let Some(race) = block.history.add(&op, touch, ranges, oldest_serial) {
                let message = format!("{race} of {block}{}", op.label.issuer());
                self.report(ReportKind::Race, message);
            }
        }
        match (&op.action, running.word) {
            (&Action::Free(address), _) => self.memory.remove(address, &op.label),
            (Action::WriteValue(_), Some((place, value))) => self.note_signal(&op, place, value),
            (_, Some((place, value))) => self.note_handover(&op, place, value),
            _ if self.contexts[op.context.slot].fault.is_some() => {}
            (Action::SignalSemaphore(signal), _) => self.signal_from(&op, signal),
            (Action::WaitSemaphore(wait), _) => self.end_wait(&op, wait),
            _ => {}
        }
        match trap {
            Some(Trap::Unsupported(what)) => {
                self.report(
                    ReportKind::Unsupported,
                    op.label.blame(&format!("the emulator lacks {what}")),
                );
            }
            Some(Trap::Mistake(kind, code, what)) => {
                let message = op.label.blame(&what);
                self.contexts[op.context.slot].fault = Some(Failure(code, message.clone()));
                self.report(kind, message);
            }
            Some(Trap::Requested(code)) => {
                let message = format!("{} stopped{}", op.label, op.label.issuer());
                self.contexts[op.context.slot].fault = Some(Failure(code, message));
            }
            Some(Trap::Assertion(text)) => {
                let text = text.replace(char::is_control, " ");
                _ = writeln!(std::io::stderr(), "{text}");
                self.contexts[op.context.slot].fault =
                    Some(Failure(CUresult::CUDA_ERROR_ASSERT, op.label.blame(&text)));
            }
            None => {}
        }
        let own = &mut self.contexts[op.context.slot];
        if own.fault.is_some() && op.action.is_device_work() {
            own.lost_work.entry(queue).or_insert(op.label);
        }
        self.wake_hosts();
    }
}

fn play_device() {
    let (mut state, mut running, mut dice) = (lock(), BTreeMap::<Id, Running>::new(), 0u64);
    loop {
        let now = Instant::now();
        let is_ready = |&(queue, op): &(Id, &Op)| {
            let begun = running.get(&queue);
            let flag = if let Action::Gate(open) = &op.action {
                Some(open)
            } else {
                begun.and_then(|r| r.returned.as_ref())
            };
            flag.is_none_or(|flag| flag.load(Ordering::Relaxed))
                && begun.and_then(|begun| begun.resumes_at).is_none_or(|at| at <= now)
                && state.queues.has_reached(
                    begun.and_then(|r| r.branching.as_ref()).map_or(&op.clock, |body| &body.end),
                )
        };
        let ready: Vec<Id> =
            state.queues.heads().filter(is_ready).map(|(queue, _)| queue).collect();
        if ready.is_empty() {
            let next = running.values().filter_map(|begun| begun.resumes_at).min();
            state.sleep_as_device(next.map_or(Duration::from_secs(3600), |at| at - now));
            continue;
        }
        dice = dice.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let queue = ready[(dice >> 33) as usize % ready.len()];
        let mut begun = running.remove(&queue).unwrap_or_default();
        let outcome = state.advance(queue, &mut begun);
        begun.grid.iter_mut().for_each(|grid| state.hear_from(queue, grid));
        match outcome {
            Ok(false) => {
                running.insert(queue, begun);
                state.give_way();
            }
            outcome => state.finish(queue, begun, outcome.err()),
        }
    }
}

/// Each callback gets a thread, since it may block.
fn start_callback(callback: Callback, fault: Option<CUresult>) -> Arc<AtomicBool> {
    let returned = Arc::new(AtomicBool::new(false));
    let flag = returned.clone();
    spawn(move || {
        IN_CALLBACK.set(true);
        (callback.run)(fault.unwrap_or(CUresult::CUDA_SUCCESS));
        let state = lock();
        flag.store(true, Ordering::Relaxed);
        state.wake_device();
    });
    returned
}

fn spawn(work: impl FnOnce() + Send + 'static) {
    // If one of these threads died, every wait would hang.
    let run = || {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
            .unwrap_or_else(|_| std::process::abort())
    };
    std::thread::Builder::new()
        .name("cudrive-emulator".into())
        .spawn(run)
        .expect("the emulator can start a thread");
}

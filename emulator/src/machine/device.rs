//! The thread that plays the devices: it runs whichever operation is ready, in no fixed order.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use cudrive_sys::CUresult;

use super::queue::Op;
use super::race::Ranges;
use super::replay::Branching;
use super::{
    Attributes, Branch, Condition, Context, Failure, Id, Memory, Program, Rows, State, lock,
};
use crate::ReportKind;
use crate::ptx::{GlobalMemory, Grid, Launch, Progress, Touch, Trap};

/// The instructions that a kernel runs before the host and other queues get a turn.
const SLICE: usize = 20_000;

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
    Copy { to: Place, from: Place, rows: Rows },
    Fill { to: Place, pattern: Vec<u8>, bytes: usize },
    Kernel { launch: Arc<Launch>, library: Id, function: Id, attributes: Attributes },
    Callback(Callback),
    ResetConditions(Vec<Arc<Condition>>),
    Branch(Branch<Arc<Program>>),
}

impl Action {
    pub fn attributes_mut(&mut self) -> Option<&mut Attributes> {
        if let Self::Kernel { attributes, .. } = self { Some(attributes) } else { None }
    }
}

/// One end of a copy.
#[derive(Clone)]
pub(crate) enum Place {
    /// An address in the block with this serial.
    Block(u64, u64),
    /// The address of ordinary host memory, which the caller vouches for.
    Pageable(usize),
    Snapshot(Arc<[u8]>),
}

impl Place {
    pub fn is_on_host(&self) -> bool {
        !matches!(self, &Self::Block(address, _) if Memory::is_on_device(address))
    }
}

#[derive(Clone)]
pub(crate) struct Callback {
    pub run: Arc<dyn Fn(CUresult) + Send + Sync>,
    pub survives_fault: bool,
}

/// What an operation has touched, by the block's address.
type Footprint = BTreeMap<(u64, Touch), Ranges>;

/// An operation that has begun and not finished.
#[derive(Default)]
struct Running {
    grid: Option<Grid>,
    branching: Option<Branching>,
    footprint: Footprint,
    resumes_at: Option<Instant>,
    /// A callback's thread has it, and sets this when done.
    returned: Option<Arc<AtomicBool>>,
}

/// Memory as one operation sees it.
struct Reach<'a> {
    memory: &'a mut Memory,
    footprint: &'a mut Footprint,
    context: Context,
}

impl Reach<'_> {
    fn touch(
        &mut self,
        address: u64,
        size: usize,
        touch: Touch,
    ) -> Result<(*mut u8, &super::memory::Block), Trap> {
        let (block, offset) = self.memory.find(address, size)?;
        self.footprint.entry((block.address, touch)).or_default().add(offset..offset + size);
        Ok((block.start().wrapping_add(offset), block))
    }

    fn place(
        &mut self,
        place: &Place,
        offset: usize,
        size: usize,
        touch: Touch,
    ) -> Result<*mut u8, Trap> {
        match *place {
            Place::Pageable(address) => Ok(std::ptr::with_exposed_provenance_mut(address + offset)),
            Place::Snapshot(ref bytes) => Ok(bytes[offset..].as_ptr().cast_mut()),
            Place::Block(address, serial) => {
                match self.touch(address + offset as u64, size, touch)? {
                    (start, block) if block.serial == serial => Ok(start),
                    _ => {
                        let what = format!("the pinned memory at {address:#x} was freed");
                        Err(Trap::Mistake(
                            ReportKind::UseAfterFree,
                            CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
                            what,
                        ))
                    }
                }
            }
        }
    }
}

impl GlobalMemory for Reach<'_> {
    fn bytes(&mut self, address: u64, size: usize, touch: Touch) -> Result<&mut [u8], Trap> {
        let context = self.context;
        let (start, block) = self.touch(address, size, touch)?;
        if block.context != context {
            let block_start = block.address;
            self.memory.check_reachable(block_start, context).map_err(|what| {
                Trap::Mistake(ReportKind::WrongContext, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS, what)
            })?;
        }
        // SAFETY: the bytes lie in a live block, and only this thread plays the device.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, size) })
    }

    fn set_condition(&mut self, handle: u64, value: u32) -> Result<(), Trap> {
        let condition = self.memory.conditions.get(&handle).and_then(Weak::upgrade);
        condition.map(|condition| condition.value.store(value, Ordering::Relaxed)).ok_or_else(
            || {
                let what = format!("{handle:#x} is not a live conditional handle");
                Trap::Mistake(ReportKind::StaleHandle, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS, what)
            },
        )
    }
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
        let Op { action, context, clock, .. } = &*self.queues.head_mut(queue);
        let fault = self.primaries[context.device].fault.as_ref().map(|failure| failure.0);
        let mut reach = Reach {
            memory: &mut self.memory,
            footprint: &mut running.footprint,
            context: *context,
        };
        match action {
            Action::Callback(callback)
                if running.returned.is_none() && (fault.is_none() || callback.survives_fault) =>
            {
                running.returned = Some(start_callback(callback.clone(), fault));
                // Host code can tell the rest of the program that it runs.
                let clock = clock.clone();
                self.queues.learn(&clock);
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
            Action::Copy { to, from, rows } => {
                for (to_offset, from_offset) in rows.offsets() {
                    let from = reach.place(from, from_offset, rows.bytes, Touch::Read)?;
                    let to = reach.place(to, to_offset, rows.bytes, Touch::Write)?;
                    // SAFETY: each end lies in a live block or snapshot, or in memory that the caller vouched for.
                    unsafe { to.copy_from(from, rows.bytes) };
                }
            }
            &Action::Fill { ref to, ref pattern, bytes } => {
                // SAFETY: as for a copy.
                let target = unsafe {
                    std::slice::from_raw_parts_mut(reach.place(to, 0, bytes, Touch::Write)?, bytes)
                };
                match pattern[..] {
                    [byte] => target.fill(byte),
                    _ => target
                        .chunks_mut(pattern.len())
                        .for_each(|word| word.copy_from_slice(pattern)),
                }
            }
            Action::Kernel { library, .. } if !self.libraries.contains_key(library) => {
                let what = format!("its library {library:#x} was unloaded");
                return Err(Trap::Mistake(
                    ReportKind::StaleHandle,
                    CUresult::CUDA_ERROR_INVALID_PC,
                    what,
                ));
            }
            Action::Kernel { launch, attributes, .. } => {
                let grid = running
                    .grid
                    .get_or_insert_with(|| Grid::new(launch.clone(), attributes.cluster));
                if let Progress::Paused(nap) = grid.run(&mut reach, SLICE)? {
                    running.resumes_at = Some(Instant::now() + nap);
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    fn finish(&mut self, queue: Id, footprint: Footprint, trap: Option<Trap>) {
        let oldest_serial = self.queues.oldest_serial();
        let op = self.queues.finish_head(queue);
        for ((address, touch), ranges) in footprint {
            let Some(block) = self.memory.blocks.get_mut(&address) else {
                self.report(
                    ReportKind::UseAfterFree,
                    format!("{address:#x} was freed while {} used it", op.label),
                );
                continue;
            };
            if let Some(race) = block.history.add(&op, touch, ranges, oldest_serial) {
                let message = format!("{race} of {block}");
                self.report(ReportKind::Race, message);
            }
        }
        if let Action::Free(address) = op.action {
            self.memory.remove(address, &op.label);
        }
        match trap {
            Some(Trap::Unsupported(what)) => {
                self.report(
                    ReportKind::Unsupported,
                    format!("{}: the emulator lacks {what}", op.label),
                );
            }
            Some(Trap::Mistake(kind, code, what)) => {
                let message = format!("{}: {what}", op.label);
                self.primaries[op.context.device].fault = Some(Failure(code, message.clone()));
                self.report(kind, message);
            }
            Some(Trap::Requested(code)) => {
                self.primaries[op.context.device].fault =
                    Some(Failure(code, format!("{} stopped", op.label)))
            }
            None => {}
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
        match state.advance(queue, &mut begun) {
            Ok(false) => {
                running.insert(queue, begun);
                state.give_way();
            }
            outcome => state.finish(queue, begun.footprint, outcome.err()),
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

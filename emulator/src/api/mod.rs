//! The driver's C functions. Each is a method of [`Call`] with the same name.
#![allow(non_snake_case, clippy::too_many_arguments, reason = "these mirror the C interface")]

mod attributes;
mod c_values;
mod capture;
mod context;
mod copy;
mod device;
mod event;
mod exec;
pub(crate) mod extents;
#[cfg(unix)]
mod external;
mod function;
mod graph;
mod green;
mod image;
mod launch;
mod library;
mod link;
mod log;
mod lookup;
mod managed;
mod mapping;
mod memory;
mod memset_node;
mod module;
mod node;
#[cfg(unix)]
mod opengl;
mod pointer;
mod pool;
mod semaphore;
mod settings;
mod stream;
mod value;

use std::cell::Cell;
use std::ffi::*;
use std::io::Write;
use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;

use cudrive_sys::*;

use self::c_values::FromC;
use crate::machine::{self, Clock, Context, Failure, IN_CALLBACK, Id, Locked, State, Status, fail};

/// The driver blocks a caller whose stream has about this much work pending.
const QUEUE_DEPTH: usize = 2048;

thread_local! {
    static CURRENT_FUNCTION: Cell<Option<Function>> = const { Cell::new(None) };
}

pub(crate) fn current_function() -> &'static str {
    CURRENT_FUNCTION.get().map_or("the emulator", Function::name)
}

/// One driver call under way.
struct Call(Locked);

impl Deref for Call {
    type Target = State;

    fn deref(&self) -> &State {
        &self.0
    }
}

impl DerefMut for Call {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.0
    }
}

impl Call {
    /// A stream that is about to get work, which must be of the current context.
    fn stream_for_work(&mut self, handle: CUstream) -> Status<Id> {
        let id = self.stream(handle)?;
        self.blocked_streams.push(id);
        self.0.wait_until(|state| state.queues.backlog(id) < QUEUE_DEPTH);
        let place = self.blocked_streams.iter().position(|&other| other == id);
        self.blocked_streams.swap_remove(place.expect("it was listed"));
        let &mut machine::Stream { context: own, green, .. } = self.get(id)?;
        green.map(|green| self.get::<machine::GreenContext>(green)).transpose()?;
        self.check_current("the stream", own).map(|()| id)
    }

    /// Waits for the threads that the full queue of `stream`, or of any stream, has blocked.
    fn wait_for_blocked(&mut self, stream: Option<Id>) {
        self.0.wait_until(|state| {
            let mut blocked =
                state.blocked_streams.iter().filter(|&&id| stream.is_none_or(|own| own == id));
            blocked.all(|&id| state.queues.backlog(id) < QUEUE_DEPTH)
        });
    }

    /// Blocks until the device reaches `clock`.
    fn reach(&mut self, clock: &Clock) {
        self.0.wait_until(|state| state.queues.has_reached(clock));
        self.learn(clock);
    }

    /// Blocks until the work queued in `context` so far has finished.
    fn drain(&mut self, context: Context) {
        self.reach(&self.queues.tails(|other| other == context));
    }

    /// Ends a call that waits for a stream, an event or a context.
    fn synchronize(&mut self, clock: &Clock, context: Context) -> Status {
        self.reach(clock);
        self.apply_release_thresholds(context.device);
        self.wait_status(context)
    }

    fn query(&mut self, clock: &Clock, context: Context) -> Status {
        if !self.queues.has_reached(clock) {
            return Err(fail!(CUDA_ERROR_NOT_READY));
        }
        self.learn(clock);
        // A library may poll on its own account, so the reports are left to fail a wait too.
        let raised = self.reports_raised;
        let status = self.wait_status(context);
        self.reports_raised = raised;
        status
    }
}

/// What every call goes through. It is not generic, or there would be hundreds of copies.
fn dispatch(function: Function, body: &dyn Fn(&mut Call) -> Status) -> CUresult {
    // Before the lock, which in a forked child may be held forever.
    static PROCESS: OnceLock<u32> = OnceLock::new();
    if *PROCESS.get_or_init(std::process::id) != std::process::id() {
        return CUresult::CUDA_ERROR_NOT_INITIALIZED;
    }
    let mut call = Call(machine::lock());
    if let Some(hook) = call.calls.before.clone() {
        call.0.unlocked(move || hook(function));
    }
    CURRENT_FUNCTION.set(Some(function));
    call.calls.total += 1;
    call.calls.by_function[function as usize] += 1;
    use Function::{
        cuDriverGetVersion, cuGetErrorName, cuGetErrorString, cuGetProcAddress,
        cuGetProcAddress_v2, cuInit, cuLogsDumpToMemory,
    };
    let result = match call.calls.failure {
        Some((at, code)) if at == call.calls.total => {
            Err(Failure(code, "the test made this call fail".into()))
        }
        _ if matches!(
            function,
            cuDriverGetVersion
                | cuGetErrorName
                | cuGetErrorString
                | cuGetProcAddress
                | cuGetProcAddress_v2
                | cuInit
                | cuLogsDumpToMemory
        ) =>
        {
            body(&mut call)
        }
        _ if IN_CALLBACK.get() => {
            Err(fail!(CUDA_ERROR_NOT_PERMITTED, "a callback may not call the driver"))
        }
        _ if call.contexts.is_empty() => Err(fail!(CUDA_ERROR_NOT_INITIALIZED)),
        _ => body(&mut call),
    };
    let status = result
        .map_or_else(|failure| call.log_failure(function, failure), |()| CUresult::CUDA_SUCCESS);
    let (printed, hook) = (std::mem::take(&mut call.printed), call.calls.after.clone());
    drop(call);
    if !printed.is_empty() {
        let mut stdout = std::io::stdout().lock();
        _ = stdout.write_all(&printed).and(stdout.flush());
    }
    hook.inspect(|hook| hook(function));
    status
}

#[inline(never)]
fn not_implemented() -> Status {
    Err(fail!(CUDA_ERROR_NOT_SUPPORTED, "the emulator does not implement {}", current_function()))
}

macro_rules! lacking {
    ($(fn $name:ident($($param:ident: $ty:ty),*);)*) => {$(
        fn $name(&mut self, $(_: $ty),*) -> Status {
            not_implemented()
        }
    )*};
}

/// What a function does unless `Call` has a method of its own by that name, which takes precedence.
#[allow(dead_code, reason = "those that are implemented")]
trait Lacking {
    for_each_function!(lacking);
}

impl Lacking for Call {}

macro_rules! entry_points {
    ($(fn $name:ident($($param:ident: $ty:ty),*);)*) => {$(
        unsafe extern "system" fn $name($($param: $ty),*) -> CUresult {
            #[allow(unused_unsafe, reason = "some functions have no parameters")]
            // SAFETY: the caller keeps the C function's contract, which is what the conversions need.
            dispatch(Function::$name, &|call| unsafe { call.$name($(FromC::from_c($param)),*) })
        }
    )*};
}

for_each_function!(entry_points);

pub(crate) fn entry_point(function: Function) -> *const c_void {
    let mut found = std::ptr::null();
    macro_rules! search {
        ($(fn $name:ident($($param:ident: $ty:ty),*);)*) => {
            match function {
                $(Function::$name => found = $name as *const c_void,)*
                _ => {}
            }
        };
    }
    for_each_function!(search);
    found
}

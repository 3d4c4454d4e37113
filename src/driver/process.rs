//! What the process and the thread are in the middle of: a fork, a callback or a capture.

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::base::{Result, error, unranked};

static FORKED: AtomicBool = AtomicBool::new(false);
static FAULTED: AtomicBool = AtomicBool::new(false);

thread_local! {
    // None has a destructor, so each can be read while the thread or the process exits.
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
    static CAPTURES: Cell<usize> = const { Cell::new(0) };
    static THIS_THREAD: Cell<Option<NonZeroUsize>> = const { Cell::new(None) };
}

/// Comes before any lock: in a child, a lock may be held by a thread that no longer exists.
#[inline]
pub(crate) fn check_usable() -> Result<()> {
    if is_forked() {
        Err(error!(
            Forked,
            "CUDA cannot be used after fork(): start the child with exec, or fork before using CUDA"
        ))
    } else if in_callback() {
        Err(error!(InCallback, "CUDA cannot be used inside a callback: hand the work to a thread"))
    } else {
        Ok(())
    }
}

#[inline]
pub(crate) fn may_call_driver() -> bool {
    !is_forked() && !in_callback()
}

#[inline]
pub(crate) fn is_forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

/// Whether any call has reported that device code faulted.
pub(crate) fn has_faulted() -> bool {
    FAULTED.load(Ordering::Relaxed)
}

pub(super) fn note_fault() {
    FAULTED.store(true, Ordering::Relaxed);
}

#[inline]
pub(crate) fn in_callback() -> bool {
    IN_CALLBACK.get()
}

#[inline]
pub(crate) fn is_capturing() -> bool {
    CAPTURES.get() > 0
}

/// Counts a capture that this thread begins (1) or ends (-1).
pub(crate) fn count_captures(change: isize) {
    CAPTURES.set(CAPTURES.get().saturating_add_signed(change));
}

pub(super) fn watch_for_fork() {
    #[cfg(unix)]
    {
        type Hook = Option<extern "C" fn()>;
        unsafe extern "C" {
            safe fn pthread_atfork(prepare: Hook, parent: Hook, child: Hook) -> std::ffi::c_int;
        }
        extern "C" fn in_child() {
            FORKED.store(true, Ordering::Relaxed);
        }
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(|| _ = pthread_atfork(None, None, Some(in_child)));
    }
}

/// Runs user code where the driver is off limits and nothing may unwind.
pub(crate) fn run_as_callback(code: impl FnOnce()) -> Result<()> {
    let outer = IN_CALLBACK.replace(true);
    let result = catch_panic("a callback", code);
    IN_CALLBACK.set(outer);
    result
}

pub(crate) fn catch_panic(what: &str, code: impl FnOnce()) -> Result<()> {
    unranked(|| catch_unwind(AssertUnwindSafe(code))).map_err(|payload| {
        let text = payload.downcast_ref::<&str>().copied();
        let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
        let error = error!(Panicked, "{what} panicked: {}", text.unwrap_or("no message"));
        // Even the payload's destructor is user code.
        _ = catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(std::mem::forget);
        error
    })
}

/// Names a thread. Unlike `std::thread::current`, it works in a thread-local's destructor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ThreadTag(NonZeroUsize);

impl ThreadTag {
    pub fn current() -> Self {
        static ISSUED: AtomicUsize = AtomicUsize::new(0);
        let fresh = || NonZeroUsize::MIN.saturating_add(ISSUED.fetch_add(1, Ordering::Relaxed));
        let tag = THIS_THREAD.get().unwrap_or_else(fresh);
        THIS_THREAD.set(Some(tag));
        Self(tag)
    }
}

//! The one lock, and sleeping on it.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::State;

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
static WORK_QUEUED: Condvar = Condvar::new();
static WORK_DONE: Condvar = Condvar::new();
/// Threads that want the lock. The device's thread gives way to them.
static CONTENDERS: AtomicUsize = AtomicUsize::new(0);

/// Who is asleep, so that nobody is woken in vain.
#[derive(Default)]
pub(super) struct Threads {
    pub device_started: bool,
    device_asleep: bool,
    hosts_asleep: usize,
}

/// The state, locked. It is empty only while its thread sleeps.
pub(crate) struct Locked(Option<MutexGuard<'static, State>>);

pub(crate) fn lock() -> Locked {
    CONTENDERS.fetch_add(1, Ordering::Relaxed);
    let guard = STATE.lock().unwrap_or_else(PoisonError::into_inner);
    CONTENDERS.fetch_sub(1, Ordering::Relaxed);
    Locked(Some(guard))
}

impl Locked {
    /// Lets the device work until `ready`.
    pub fn wait_until(&mut self, ready: impl Fn(&State) -> bool) {
        self.threads.hosts_asleep += 1;
        let woken = self.0.take().map(|guard| WORK_DONE.wait_while(guard, |state| !ready(state)));
        self.0 = woken.map(|guard| guard.unwrap_or_else(PoisonError::into_inner));
        self.threads.hosts_asleep -= 1;
    }

    pub(super) fn sleep_as_device(&mut self, at_most: Duration) {
        self.threads.device_asleep = true;
        let woken = self.0.take().map(|guard| WORK_QUEUED.wait_timeout(guard, at_most));
        self.0 = woken.map(|result| result.unwrap_or_else(PoisonError::into_inner).0);
        self.threads.device_asleep = false;
    }

    /// The mutex is not fair, so a long kernel would otherwise keep the host out.
    pub(super) fn give_way(&mut self) {
        if CONTENDERS.load(Ordering::Relaxed) + self.threads.hosts_asleep > 0 {
            self.unlocked(std::thread::yield_now);
        }
    }

    pub fn unlocked(&mut self, action: impl FnOnce()) {
        self.0 = None;
        action();
        *self = lock();
    }
}

impl State {
    pub fn wake_device(&self) {
        if self.threads.device_asleep {
            WORK_QUEUED.notify_one();
        }
    }

    pub fn wake_hosts(&self) {
        if self.threads.hosts_asleep > 0 {
            WORK_DONE.notify_all();
        }
    }
}

impl Deref for Locked {
    type Target = State;

    fn deref(&self) -> &State {
        self.0.as_ref().expect("its thread is awake")
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut State {
        self.0.as_mut().expect("its thread is awake")
    }
}

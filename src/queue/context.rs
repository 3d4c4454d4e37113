//! What all handles to one context share, and its streams.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};

use super::Queue;
use crate::alloc::{Pool, Staging, set_cache_limit};
use crate::base::{Mutex, Rank, Result, Retained, WeakList, bail, error};
use crate::driver::{
    Owned, PendingWork, RawContext, call, out, process, run_deferred_destructors, run_or_defer,
};
use crate::op::Movers;
use crate::sync::{Cut, HazardTracker, StreamClock, SyncPoint};
use crate::sys::{CUstream, CUstream_flags, Driver};

pub(crate) struct ContextState {
    pub raw: Arc<RawContext>,
    pub pool: Option<Arc<Pool>>,
    pub created_pools: WeakList<Pool>,
    pub staging: Staging,
    /// Loaded when a step first needs them.
    pub(super) movers: OnceLock<Movers>,
    /// The operations that have found no movers.
    pub(super) calls_for_movers: AtomicU64,
    /// The launches here of other contexts' libraries. A library that held them itself would keep this context alive.
    pub foreign_launches: Arc<HazardTracker>,
    /// By raw handle, so that two handles to one stream share their state.
    streams: Mutex<HashMap<usize, KnownStream>>,
    /// The clocks of streams whose last handle is gone. Some memory may still wait for their work.
    dropped_streams: WeakList<StreamClock>,
}

type KnownStream = (Weak<Queue>, Arc<StreamClock>);

/// Every context that has a handle, with its raw one, so that two handles to one share their state.
static KNOWN: Mutex<Vec<(Weak<ContextState>, usize)>> = Mutex::new(Rank::Table, Vec::new());

impl ContextState {
    pub fn find(is_wanted: impl Fn(&RawContext) -> bool) -> Result<Option<Arc<Self>>> {
        process::check_usable()?;
        Ok(Self::all().into_iter().find(|context| is_wanted(&context.raw)))
    }

    /// They are dropped after the lock, since one may have lost its last handle meanwhile.
    pub(super) fn all() -> Vec<Arc<Self>> {
        Vec::from_iter(KNOWN.lock().iter().filter_map(|known| known.0.upgrade()))
    }

    /// Gives the state that another thread made meanwhile, if there is one.
    pub fn share(raw: RawContext) -> Result<Arc<Self>> {
        let (address, raw) = (raw.raw().addr(), Arc::new(raw));
        set_cache_limit(&raw, None);
        let fresh = Arc::new(Self {
            pool: Pool::create_if_supported(&raw)?.map(Arc::new),
            raw,
            created_pools: WeakList::default(),
            staging: Staging::default(),
            movers: OnceLock::new(),
            calls_for_movers: AtomicU64::new(0),
            foreign_launches: Arc::new(HazardTracker::new(1, None)),
            streams: Mutex::default(),
            dropped_streams: WeakList::default(),
        });
        let mut all = KNOWN.lock();
        let existing =
            all.iter().filter(|known| known.1 == address).find_map(|known| known.0.upgrade());
        Ok(existing.unwrap_or_else(|| {
            all.push((Arc::downgrade(&fresh), address));
            fresh.clone()
        }))
    }

    pub fn create_queue(self: &Arc<Self>, priority: i32, is_blocking: bool) -> Result<Arc<Queue>> {
        // SAFETY: the call stores a new stream of the current context.
        unsafe {
            self.create_queue_by(None, is_blocking, |cu, raw, flags| {
                call!(cu, cuStreamCreateWithPriority(raw, flags, priority))
            })
        }
    }

    /// # Safety
    /// If `create` succeeds, it has stored a new stream with those flags, of this context or of `green`.
    pub unsafe fn create_queue_by(
        self: &Arc<Self>,
        green: Option<Retained>,
        is_blocking: bool,
        create: impl FnOnce(&Driver, &mut CUstream, u32) -> Result<()>,
    ) -> Result<Arc<Queue>> {
        let cu = self.raw.enter()?;
        let flags = if is_blocking {
            CUstream_flags::CU_STREAM_DEFAULT
        } else {
            CUstream_flags::CU_STREAM_NON_BLOCKING
        };
        // SAFETY: as the caller promises.
        let owned = unsafe { Owned::create(&self.raw, |raw| create(&cu, raw, flags.0)) }?;
        // SAFETY: it was just made, and the context is current.
        unsafe { self.raw.sync_for_sanitizer(owned.raw()) }?;
        Ok(self.queue_of(
            StreamClock::new(&self.raw, owned.raw(), Some(owned)),
            green,
            Some(is_blocking),
        ))
    }

    /// The queue of a stream whose handle other code has.
    pub fn borrow_queue(self: &Arc<Self>, raw: CUstream) -> Arc<Queue> {
        let queue = self.queue_of(StreamClock::new(&self.raw, raw, None), None, None);
        queue.clock.share_raw_handle();
        queue
    }

    /// Only of a stream that cudrive has created is it known whether it `is_blocking`.
    fn queue_of(
        self: &Arc<Self>,
        clock: Arc<StreamClock>,
        green: Option<Retained>,
        is_blocking: Option<bool>,
    ) -> Arc<Queue> {
        let mut all = self.streams.lock();
        all.get(&clock.raw().addr()).and_then(|(queue, _)| queue.upgrade()).unwrap_or_else(|| {
            let queue = Arc::new(Queue {
                clock: clock.clone(),
                context: self.clone(),
                green,
                is_borrowed: is_blocking.is_none(),
                may_be_blocking: is_blocking != Some(false),
                capture: Mutex::default(),
            });
            all.insert(clock.raw().addr(), (Arc::downgrade(&queue), clock));
            queue
        })
    }

    pub fn has_stream(&self, raw: CUstream) -> bool {
        self.streams.lock().contains_key(&raw.addr())
    }

    pub(super) fn forget_stream(&self, clock: &Arc<StreamClock>) {
        let mut all = self.streams.lock();
        if all.get(&clock.raw().addr()).is_some_and(|(_, known)| Arc::ptr_eq(known, clock)) {
            all.remove(&clock.raw().addr());
        }
        drop(all);
        self.dropped_streams.push(clock);
    }

    /// Runs a call that may wait for the whole context, which would kill any capture in it.
    pub fn while_none_captured(&self, wait: &dyn Fn(&Driver) -> Result<()>) -> Result<()> {
        let cu = self.raw.enter()?;
        self.flush_steps(Cut::Synchronization);
        let outcome = self.raw.captures.while_none(|| {
            for queue in self.queues().iter().filter(|queue| queue.clock.is_raw_handle_shared()) {
                // SAFETY: the queue keeps the stream live.
                if unsafe { queue.clock.ask_if_captured() }? {
                    bail!(
                        RefusedInCapture,
                        "cannot wait for a context while other code is capturing one of its streams"
                    );
                }
            }
            wait(&cu)
        });
        outcome.unwrap_or_else(|| {
            Err(error!(
                RefusedInCapture,
                "cannot wait for a context while one of its streams is being captured: \
                 wait for another stream or an event"
            ))
        })
    }

    /// Waits for all work in the context, and notes that it has finished.
    pub fn synchronize(&self) -> Result<()> {
        process::check_usable()?;
        // Older headers do not promise that the wait covers a green context, and a borrowed stream may be in one.
        let (mut covered, mut doubtful) = (Vec::new(), Vec::new());
        for queue in self.queues() {
            let is_covered = queue.green.is_none() && !queue.is_borrowed;
            let points = if is_covered { &mut covered } else { &mut doubtful };
            points.push(queue.clock.end_epoch_unless_blocked());
        }

        // SAFETY: the context is current.
        self.while_none_captured(&|cu| unsafe { call!(cu, cuCtxSynchronize()) })?;
        covered.iter().for_each(SyncPoint::note_finished);
        doubtful.iter().for_each(|point| _ = point.poll());
        self.dropped_streams
            .live()
            .iter()
            .for_each(|clock| _ = clock.last_work_if_dropped().poll());
        self.raw.collect_all_deferred();
        Ok(())
    }

    /// The pools that the crate has created in this context.
    pub(super) fn pools(&self) -> Vec<Arc<Pool>> {
        self.pool.iter().cloned().chain(self.created_pools.live()).collect()
    }

    pub(super) fn queues(&self) -> Vec<Arc<Queue>> {
        Vec::from_iter(self.streams.lock().values().filter_map(|(queue, _)| queue.upgrade()))
    }

    /// The device's free and total bytes.
    pub fn memory_info(&self) -> Result<(usize, usize)> {
        let cu = self.raw.enter()?;
        // SAFETY: both pointers are to live integers.
        out(|(free, total)| unsafe { call!(cu, cuMemGetInfo_v2(free, total)) })
    }
}

impl Drop for ContextState {
    fn drop(&mut self) {
        if !process::is_forked() {
            KNOWN.lock().retain(|known| !std::ptr::eq(known.0.as_ptr(), self));
        }
        let (raw, launches) = (self.raw.clone(), self.foreign_launches.clone());
        run_or_defer(move || {
            // Their libraries can no longer wait for these.
            launches.pending().iter().for_each(|launch| _ = launch.wait_in_drop());
            raw.close_deferred();
            run_deferred_destructors();
            Ok(())
        });
    }
}

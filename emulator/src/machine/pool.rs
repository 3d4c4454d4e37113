//! What a pool holds of its device's memory.
//!
//! A freed block's bytes are used again, though never its address, so that a stale pointer is always noticed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::queue::Label;
use super::{Clock, Context, Id, Kind, Memory, State, Status};

#[derive(Default)]
pub(crate) struct Pool {
    pub device: usize,
    pub is_default: bool,
    pub release_threshold: u64,
    pub limit: usize,
    pub used: usize,
    /// Bytes that `cuMemFree` freed, which the driver goes on reporting as used.
    pub miscounted: usize,
    /// The bytes in use, the bytes in `frees`, and the idle ones.
    pub reserved: usize,
    pub peak_used: usize,
    pub peak_reserved: usize,
    /// By stream, the frees that the host has not waited for, and their bytes that are not reused yet.
    frees: BTreeMap<Id, VecDeque<(Arc<Label>, usize)>>,
    bytes_in_frees: usize,
}

impl Pool {
    pub fn new(device: usize, is_default: bool) -> Self {
        Self { device, is_default, limit: usize::MAX, ..Self::default() }
    }

    /// Gives back idle memory until `keep` bytes are reserved. `now` is the next operation's serial.
    pub fn trim(&mut self, keep: usize, now: u64) {
        self.settle(now);
        self.reserved = self.reserved.min(keep).max(self.used + self.bytes_in_frees);
    }

    pub fn add_free(&mut self, stream: Id, free: Arc<Label>, bytes: usize) {
        self.frees.entry(stream).or_default().push_back((free, bytes));
        self.bytes_in_frees += bytes;
    }

    /// Makes idle the bytes of the frees that the host has waited for.
    fn settle(&mut self, now: u64) {
        self.take_from_frees(usize::MAX, |free| free.is_known_by(now));
    }

    /// Takes up to `wanted` bytes from the frees that are `usable`, each stream's oldest first.
    fn take_from_frees(&mut self, mut wanted: usize, usable: impl Fn(&Label) -> bool) {
        self.frees.retain(|_, frees| {
            while let Some((_, bytes)) =
                frees.front_mut().filter(|(free, _)| wanted > 0 && usable(free))
            {
                let taken = wanted.min(*bytes);
                (*bytes, wanted) = (*bytes - taken, wanted - taken);
                self.bytes_in_frees -= taken;
                if *bytes == 0 {
                    frees.pop_front();
                }
            }
            !frees.is_empty()
        });
    }

    /// Finds `bytes` for an allocation at the point `after`. The device has `room` for the pool to grow by.
    fn hand_out(&mut self, bytes: usize, after: &Clock, room: usize) {
        self.used += bytes;
        self.take_from_frees(bytes, |free| after.includes(free));
        // With no room to grow, the driver makes the allocation wait for another stream's free.
        let most = self.limit.min(self.reserved + room);
        self.take_from_frees((self.used + self.bytes_in_frees).saturating_sub(most), |_| true);
        self.reserve(self.used + self.bytes_in_frees);
        self.peak_used = self.peak_used.max(self.used);
    }

    fn reserve(&mut self, bytes: usize) {
        self.reserved = self.reserved.max(bytes);
        self.peak_reserved = self.peak_reserved.max(self.reserved);
    }
}

impl Memory {
    fn pools_of(&mut self, device: usize) -> impl Iterator<Item = &mut Pool> {
        self.pools.values_mut().filter(move |pool| pool.device == device)
    }
}

impl State {
    pub fn free_bytes(&self, device: usize) -> usize {
        self.config.memory.saturating_sub(self.memory.in_use(device))
    }

    /// Allocates outside any pool.
    pub fn allocate_in(&mut self, context: Context, bytes: usize, kind: Kind) -> Status<u64> {
        let address = self.memory.allocate(bytes, kind, context, self.config.memory)?;
        self.take_back_from_pools(context.device);
        Ok(address)
    }

    pub fn allocate_from(&mut self, id: Id, stream: Id, bytes: usize) -> Status<u64> {
        let context = self.streams[&stream].context;
        let (room, now) = (self.free_bytes(context.device), self.queues.next_serial());
        let mut after = self.implicit_order(stream);
        after.join(&self.queues.tail(stream));
        let total = self.config.memory;
        let allocated = self.memory.allocate(bytes, Kind::Pooled(id), context, total);
        let pool = self.get::<Pool>(id)?;
        pool.settle(now);
        match allocated {
            Ok(_) => pool.hand_out(bytes, &after, room),
            // The driver refuses at once a request that is far beyond the device's memory.
            Err(_) if bytes / 2 > total => {}
            // Otherwise it grows the pool as far as it can, and keeps what the release threshold allows.
            Err(_) => {
                let kept = pool.reserved.max(pool.release_threshold as usize);
                pool.reserve(pool.limit.min(pool.reserved + room));
                pool.trim(kept, now);
            }
        }
        self.take_back_from_pools(context.device);
        allocated
    }

    /// If the latest allocation overfilled `device`, its pools give up their idle memory, and then what is
    /// still being freed.
    fn take_back_from_pools(&mut self, device: usize) {
        let now = self.queues.next_serial();
        for takes_frees in [false, true] {
            if self.memory.in_use(device) > self.config.memory {
                for pool in self.memory.pools_of(device) {
                    pool.take_from_frees(usize::MAX, |_| takes_frees);
                    pool.trim(0, now);
                }
            }
        }
    }

    /// What a wait for a stream, an event or a context does to the device's pools.
    pub fn apply_release_thresholds(&mut self, device: usize) {
        let now = self.queues.next_serial();
        self.memory
            .pools_of(device)
            .for_each(|pool| pool.trim(pool.release_threshold as usize, now));
    }
}

//! Blocks of device and pinned memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::ptr::NonNull;
use std::sync::Weak;

use cudrive_sys::CUresult;

use super::race::History;
use super::{Condition, Context, Id, Status, Table, fail};
use crate::ptx::Trap;
use crate::{ReportKind, UNINITIALIZED};

/// No host pointer looks like this. Addresses are never used twice, so a stale one is always noticed.
const DEVICE_ADDRESSES: u64 = 0x00d0 << 48;
const ALIGNMENT: usize = 512;
/// Freed blocks are remembered by name, and pinned ones keep their address, up to these limits.
const MOST_GRAVES: usize = 256;
const MOST_GRAVE_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Plain,
    Pooled(Id),
    Pinned,
    /// A library's variable.
    Variable,
}

pub(crate) struct Pool {
    pub device: usize,
    pub is_default: bool,
    pub release_threshold: u64,
    pub limit: usize,
    pub used: usize,
    /// Bytes that `cuMemFree` freed, which the driver goes on reporting as used.
    pub miscounted: usize,
    pub reserved: usize,
    pub peak_used: usize,
    pub peak_reserved: usize,
}

impl Pool {
    pub fn new(device: usize, is_default: bool) -> Self {
        Self {
            device,
            is_default,
            release_threshold: 0,
            limit: usize::MAX,
            used: 0,
            miscounted: 0,
            reserved: 0,
            peak_used: 0,
            peak_reserved: 0,
        }
    }

    pub fn trim(&mut self, keep: usize) {
        self.reserved = self.reserved.min(keep).max(self.used);
    }
}

pub(crate) struct Block {
    pub address: u64,
    pub size: usize,
    pub kind: Kind,
    pub context: Context,
    /// Tells apart pinned blocks that had the same address.
    pub serial: u64,
    /// It has been freed as far as the host is concerned, though the device may not be there yet.
    pub is_released: bool,
    pub history: History,
    storage: Storage,
}

/// From the system's allocator, so that a test which counts the program's allocations sees none. With no
/// layout it is the program's own memory, which that has registered.
struct Storage(NonNull<u8>, Option<Layout>);

// SAFETY: it owns its bytes, or the program has lent them to the driver.
unsafe impl Send for Storage {}

impl Drop for Storage {
    fn drop(&mut self) {
        if let Some(layout) = self.1 {
            // SAFETY: it came from this allocator with this layout.
            unsafe { System.dealloc(self.0.as_ptr(), layout) }
        }
    }
}

impl Block {
    pub fn start(&self) -> *mut u8 {
        self.storage.0.as_ptr()
    }

    pub fn is_registered(&self) -> bool {
        self.storage.1.is_none()
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.kind == Kind::Pinned { "pinned" } else { "device" };
        write!(f, "the {}-byte {kind} allocation at {:#x}", self.size, self.address)
    }
}

struct Grave {
    addresses: std::ops::Range<u64>,
    epitaph: String,
    storage: Option<Storage>,
}

#[derive(Default)]
pub(crate) struct Memory {
    pub blocks: BTreeMap<u64, Block>,
    pub pools: Table<Pool>,
    /// By handle. Graphs and executables own them.
    pub conditions: BTreeMap<u64, Weak<Condition>>,
    /// Each context that can address another's plain memory, and that other.
    pub peers: BTreeSet<(Context, Context)>,
    /// Each device that can address a pool of another's, and that pool.
    pub pool_peers: BTreeSet<(usize, Id)>,
    graves: VecDeque<Grave>,
    handed_out: u64,
    /// Bytes in blocks that are not released, by device. Pinned memory has no device.
    used: BTreeMap<Option<usize>, usize>,
}

fn account(kind: Kind, context: Context) -> Option<usize> {
    (kind != Kind::Pinned).then_some(context.device)
}

impl Memory {
    /// What `device` has in use, counting what its pools keep.
    pub fn in_use(&self, device: usize) -> usize {
        let kept = self
            .pools
            .values()
            .filter(|pool| pool.device == device)
            .map(|pool| pool.reserved - pool.used);
        self.used.get(&Some(device)).unwrap_or(&0) + kept.sum::<usize>()
    }

    pub fn allocate(
        &mut self,
        size: usize,
        kind: Kind,
        context: Context,
        limit: usize,
    ) -> Status<u64> {
        let mut room = limit.saturating_sub(*self.used.entry(account(kind, context)).or_default());
        if let Kind::Pooled(id) = kind {
            room = room.min(self.pools[&id].limit - self.pools[&id].used);
        }
        let layout = Layout::from_size_align(size.max(1), ALIGNMENT).ok().filter(|_| size <= room);
        let storage = layout.and_then(|layout| {
            // SAFETY: the size is not zero.
            Some(Storage(NonNull::new(unsafe { System.alloc(layout) })?, Some(layout)))
        });
        let storage = storage.ok_or_else(|| fail!(CUDA_ERROR_OUT_OF_MEMORY))?;
        // SAFETY: it has that many bytes.
        unsafe { storage.0.write_bytes(UNINITIALIZED, size) };
        let address = self.add(storage, size, kind, context);

        if let Kind::Pooled(id) = kind {
            let pool = self.pools.get_mut(&id).expect("the caller checked the pool");
            pool.used += size;
            pool.reserved = pool.reserved.max(pool.used);
            (pool.peak_used, pool.peak_reserved) =
                (pool.peak_used.max(pool.used), pool.peak_reserved.max(pool.reserved));
        }
        if self.in_use(context.device) > limit {
            self.pools
                .values_mut()
                .filter(|pool| pool.device == context.device)
                .for_each(|pool| pool.trim(0));
        }
        Ok(address)
    }

    /// # Safety
    /// The bytes are valid until the block is removed.
    pub unsafe fn register(&mut self, start: NonNull<u8>, size: usize, context: Context) -> Status {
        let address = start.addr().get() as u64;
        let last = self.blocks.range(..address.saturating_add(size as u64)).next_back();
        if last.is_some_and(|(_, block)| block.address + block.size as u64 > address) {
            return Err(fail!(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED));
        }
        self.add(Storage(start, None), size, Kind::Pinned, context);
        Ok(())
    }

    fn add(&mut self, storage: Storage, size: usize, kind: Kind, context: Context) -> u64 {
        *self.used.entry(account(kind, context)).or_default() += size;
        let serial = self.handed_out;
        // The gap catches overruns.
        self.handed_out += (size.next_multiple_of(ALIGNMENT) + (64 << 10)) as u64;
        let address = match kind {
            Kind::Pinned => storage.0.as_ptr().expose_provenance() as u64,
            _ => DEVICE_ADDRESSES + serial,
        };
        let history = History::default();
        self.blocks.insert(
            address,
            Block { address, size, kind, context, serial, is_released: false, history, storage },
        );
        address
    }

    /// Says so if `user` can't address the block that starts at `address`.
    pub fn check_reachable(&self, address: u64, user: Context) -> Result<(), String> {
        let block = &self.blocks[&address];
        let is_reachable = block.context == user
            || match block.kind {
                Kind::Pinned => true,
                Kind::Pooled(pool) => self.pool_peers.contains(&(user.device, pool)),
                Kind::Plain | Kind::Variable => self.peers.contains(&(user, block.context)),
            };
        is_reachable.then_some(()).ok_or_else(|| {
            format!("{block} belongs to another context, on device {}", block.context.device)
        })
    }

    /// The host's half of a free.
    pub fn release(&mut self, address: u64) {
        let Some(block) = self.blocks.get_mut(&address) else { return };
        block.is_released = true;
        *self.used.entry(account(block.kind, block.context)).or_default() -= block.size;
        if let Kind::Pooled(id) = block.kind
            && let Some(pool) = self.pools.get_mut(&id)
        {
            pool.used -= block.size;
            pool.trim(pool.release_threshold as usize);
        }
    }

    /// The device's half of a free.
    pub fn remove(&mut self, address: u64, freed_by: impl fmt::Display) {
        // Registered memory is ordinary memory again.
        let Some(block) = self.blocks.remove(&address).filter(|block| !block.is_registered())
        else {
            return;
        };
        let epitaph = format!("{block}, which was freed by {freed_by}");
        let storage = (block.kind == Kind::Pinned).then_some(block.storage);
        self.graves.push_back(Grave {
            addresses: address..address + block.size as u64,
            epitaph,
            storage,
        });
        let bytes = |graves: &VecDeque<Grave>| {
            graves
                .iter()
                .filter_map(|grave| grave.storage.as_ref()?.1)
                .map(|layout| layout.size())
                .sum::<usize>()
        };
        while self.graves.len() > MOST_GRAVES
            || (block.kind == Kind::Pinned && bytes(&self.graves) > MOST_GRAVE_BYTES)
        {
            self.graves.pop_front();
        }
    }

    pub fn is_on_device(address: u64) -> bool {
        address >> 48 == DEVICE_ADDRESSES >> 48
    }

    /// Whether `address` is none of the driver's, and so ordinary host memory.
    pub fn is_pageable(&self, address: u64) -> bool {
        let in_block = self
            .blocks
            .range(..=address)
            .next_back()
            .is_some_and(|(start, b)| address - start < b.size as u64);
        let is_host = !Self::is_on_device(address) && address >= 4096;
        is_host && !in_block && !self.graves.iter().any(|grave| grave.addresses.contains(&address))
    }

    /// The block that holds `size` bytes at `address`, and their offset in it.
    pub fn find(&mut self, address: u64, size: usize) -> Result<(&mut Block, usize), Trap> {
        let mistake = |kind, place: &dyn fmt::Display| {
            let what = format!("{size} bytes at {address:#x} lie {place}");
            Err(Trap::Mistake(kind, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS, what))
        };
        let nearest = self
            .blocks
            .range_mut(..=address)
            .next_back()
            .map(|(start, block)| (block, (address - start) as usize));
        let overrun = match nearest {
            Some((block, offset)) if offset.saturating_add(size) <= block.size => {
                return Ok((block, offset));
            }
            nearest => nearest.filter(|(block, offset)| *offset < block.size + ALIGNMENT),
        };
        match (self.graves.iter().find(|grave| grave.addresses.contains(&address)), overrun) {
            (Some(grave), _) => {
                mistake(ReportKind::UseAfterFree, &format_args!("in {}", grave.epitaph))
            }
            (_, Some((block, _))) => {
                mistake(ReportKind::OutOfBounds, &format_args!("past the end of {block}"))
            }
            _ if (DEVICE_ADDRESSES..DEVICE_ADDRESSES + self.handed_out).contains(&address) => {
                mistake(
                    ReportKind::UseAfterFree,
                    &"in device memory that is not allocated any more",
                )
            }
            _ => mistake(ReportKind::OutOfBounds, &"in no allocation"),
        }
    }

    pub fn describe(&self) -> impl Iterator<Item = String> {
        let blocks =
            self.blocks.values().filter(|block| !block.is_released && block.kind != Kind::Variable);
        let pools = self
            .pools
            .iter()
            .filter(|(_, pool)| !pool.is_default)
            .map(|(id, _)| format!("pool {id:#x}"));
        blocks.map(Block::to_string).chain(pools)
    }
}

//! Blocks of device, pinned, managed and physical memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use cudrive_sys::CUresult;

use super::definedness::Definedness;
use super::race::History;
use super::value::Signals;
use super::{AddressSpace, Condition, Context, Id, PAGE_BYTES, Pool, Status, Table, fail};
use crate::ptx::Trap;
use crate::{ReportKind, UNINITIALIZED};

/// No host pointer looks like this. Addresses are never used twice, so a stale one is always noticed.
const DEVICE_ADDRESSES: u64 = 0x00d0 << 48;
const ALIGNMENT: usize = 512;
pub(crate) const HOST_PAGE_BYTES: usize = 4096;
/// Freed blocks are remembered by name, and pinned ones keep their address, up to these limits.
const MOST_GRAVES: usize = 256;
const MOST_GRAVE_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Plain,
    Pooled(Id),
    Pinned,
    Managed,
    /// Made by `cuMemCreate`. Programs reach it only through mappings.
    Physical,
    /// A library's variable.
    Variable,
}

impl Kind {
    /// The host can use the same address as the device.
    fn is_in_host_memory(self) -> bool {
        matches!(self, Self::Pinned | Self::Managed)
    }
}

/// What the program has said about one page of managed memory. A place is a device's ordinal, or the host's.
#[derive(Clone, Default)]
pub(crate) struct Advice {
    pub is_read_mostly: bool,
    pub preferred: Option<i32>,
    pub prefetched: Option<i32>,
    pub accessed_by: BTreeSet<i32>,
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
    is_read_only: bool,
    pub history: History,
    /// None unless kernels are checked. The host's writes cannot be seen, so what it can reach has none either.
    pub(super) definedness: Option<Definedness>,
    /// For each page, if it is managed memory.
    pub advice: Vec<Advice>,
    pub(super) signals: Signals,
    /// For each page of physical memory, whether it has yet to be filled. Most of a large block is never touched.
    is_blank: Vec<bool>,
    storage: Storage,
    /// It keeps the storage, if that is a graphics API's.
    lender: Option<Arc<SharedBytes>>,
}

/// A graphics API's allocation. Its bytes are used only under the emulator's lock.
#[derive(Debug)]
#[cfg_attr(not(unix), allow(dead_code, reason = "only descriptors can be imported"))]
pub(crate) struct SharedBytes {
    pub device: usize,
    pub len: usize,
    storage: Storage,
}

// SAFETY: the lock keeps threads apart.
unsafe impl Sync for SharedBytes {}

/// From the system's allocator, so that a test which counts the program's allocations sees none. With no
/// layout it is the program's own memory, which that has registered.
#[derive(Debug)]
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

#[cfg(unix)]
impl SharedBytes {
    pub fn new(device: usize, len: usize) -> Self {
        let layout = Layout::from_size_align(len.max(1), ALIGNMENT).expect("the size is possible");
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { System.alloc_zeroed(layout) });
        let start = start.unwrap_or_else(|| std::alloc::handle_alloc_error(layout));
        Self { device, len, storage: Storage(start, Some(layout)) }
    }

    pub fn with<R>(&self, _: &mut super::Locked, action: impl FnOnce(&mut [u8]) -> R) -> R {
        // SAFETY: it has that many initialised bytes, which nothing else uses while the lock is held.
        action(unsafe { std::slice::from_raw_parts_mut(self.storage.0.as_ptr(), self.len) })
    }
}

impl Block {
    pub fn start(&self) -> *mut u8 {
        self.storage.0.as_ptr()
    }

    /// Fills the pages of physical memory that these bytes are the first to touch.
    pub fn initialise(&mut self, bytes: std::ops::Range<usize>) {
        for page in
            bytes.start / PAGE_BYTES..bytes.end.div_ceil(PAGE_BYTES).min(self.is_blank.len())
        {
            if std::mem::take(&mut self.is_blank[page]) {
                // SAFETY: physical memory is whole pages, and this is one of them.
                unsafe {
                    self.start().add(page * PAGE_BYTES).write_bytes(UNINITIALIZED, PAGE_BYTES)
                };
            }
        }
    }

    pub fn is_registered(&self) -> bool {
        self.storage.1.is_none() && self.lender.is_none()
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            Kind::Pinned => "pinned",
            Kind::Managed => "managed",
            Kind::Physical => {
                let handle = Memory::handle_of(self.address);
                return write!(f, "the {}-byte physical allocation {handle:#x}", self.size);
            }
            _ => "device",
        };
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
    pub space: AddressSpace,
    /// By handle. Graphs and executables own them.
    pub conditions: BTreeMap<u64, Weak<Condition>>,
    /// Each context that can address another's plain memory, and that other.
    pub peers: BTreeSet<(Context, Context)>,
    /// Each device that can address a pool of another's, and that pool.
    pub pool_peers: BTreeSet<(usize, Id)>,
    pub follows_definedness: bool,
    graves: VecDeque<Grave>,
    handed_out: u64,
    /// Bytes in blocks that are not released, by device. Pinned and managed memory have no device.
    used: BTreeMap<Option<usize>, usize>,
}

fn account(kind: Kind, context: Context) -> Option<usize> {
    (!kind.is_in_host_memory()).then_some(context.device)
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

    /// What pools only keep is no obstacle. The caller takes it back, and does a pool's accounts.
    pub(super) fn allocate(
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
        let alignment = if kind == Kind::Managed { HOST_PAGE_BYTES } else { ALIGNMENT };
        let layout = Layout::from_size_align(size.max(1), alignment).ok().filter(|_| size <= room);
        let storage = layout.and_then(|layout| {
            // SAFETY: the size is not zero.
            Some(Storage(NonNull::new(unsafe { System.alloc(layout) })?, Some(layout)))
        });
        let storage = storage.ok_or_else(|| fail!(CUDA_ERROR_OUT_OF_MEMORY))?;
        if kind != Kind::Physical {
            // SAFETY: it has that many bytes.
            unsafe { storage.0.write_bytes(UNINITIALIZED, size) };
        }
        Ok(self.add(storage, size, kind, context))
    }

    /// # Safety
    /// The bytes are valid until the block is removed.
    pub unsafe fn register(
        &mut self,
        start: NonNull<u8>,
        size: usize,
        is_read_only: bool,
        context: Context,
    ) -> Status {
        let address = start.addr().get() as u64;
        let last = self.blocks.range(..address.saturating_add(size as u64)).next_back();
        if last.is_some_and(|(_, block)| block.address + block.size as u64 > address) {
            return Err(fail!(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED));
        }
        let page = HOST_PAGE_BYTES as u64;
        let before_end = self.blocks.range(..(address + size as u64).next_multiple_of(page)).rev();
        let mut in_its_pages = before_end
            .take_while(|(start, block)| *start + block.size as u64 > address / page * page);
        if in_its_pages
            .any(|(_, block)| block.is_registered() && block.is_read_only != is_read_only)
        {
            return Err(fail!(
                CUDA_ERROR_INVALID_VALUE,
                "the memory shares a page with memory that has other flags"
            ));
        }
        self.add(Storage(start, None), size, Kind::Pinned, context);
        self.blocks.entry(address).and_modify(|block| block.is_read_only = is_read_only);
        Ok(())
    }

    /// Adds a block over some of a graphics API's bytes.
    #[cfg(unix)]
    pub fn borrow(
        &mut self,
        lender: &Arc<SharedBytes>,
        offset: usize,
        size: usize,
        context: Context,
    ) -> Status<u64> {
        if size == 0 || offset.checked_add(size).is_none_or(|end| end > lender.len) {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE, "the bytes lie beyond the allocation"));
        }
        // SAFETY: the offset is within the allocation.
        let start = unsafe { lender.storage.0.add(offset) };
        let address = self.add(Storage(start, None), size, Kind::Plain, context);
        let block = self.blocks.get_mut(&address).expect("it was just added");
        // The graphics API's writes cannot be seen.
        (block.definedness, block.lender) = (None, Some(lender.clone()));
        Ok(address)
    }

    fn add(&mut self, storage: Storage, size: usize, kind: Kind, context: Context) -> u64 {
        *self.used.entry(account(kind, context)).or_default() += size;
        let serial = self.handed_out;
        // The gap catches overruns.
        self.handed_out += (size.next_multiple_of(ALIGNMENT) + (64 << 10)) as u64;
        let address = match kind {
            Kind::Pinned | Kind::Managed => storage.0.as_ptr().expose_provenance() as u64,
            _ => DEVICE_ADDRESSES + serial,
        };
        let is_followed = self.follows_definedness
            && matches!(kind, Kind::Plain | Kind::Pooled(_) | Kind::Physical);
        let definedness = is_followed.then(|| Definedness::new(size));
        let (history, signals) = Default::default();
        let pages = |wanted, bytes| if kind == wanted { size.div_ceil(bytes) } else { 0 };
        let advice = vec![Advice::default(); pages(Kind::Managed, HOST_PAGE_BYTES)];
        let is_blank = vec![true; pages(Kind::Physical, PAGE_BYTES)];
        self.blocks.insert(
            address,
            Block {
                address,
                size,
                kind,
                context,
                serial,
                is_released: false,
                is_read_only: false,
                history,
                definedness,
                advice,
                signals,
                is_blank,
                storage,
                lender: None,
            },
        );
        address
    }

    /// Says so if `user` can't address the block that starts at `address`.
    pub fn check_reachable(&self, address: u64, user: Context) -> Result<(), String> {
        let block = &self.blocks[&address];
        let is_reachable = block.context == user
            || match block.kind {
                // A mapping has access rights of its own.
                Kind::Pinned | Kind::Managed | Kind::Physical => true,
                Kind::Pooled(pool) => {
                    user.device == block.context.device
                        || self.pool_peers.contains(&(user.device, pool))
                }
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
        let storage = block.kind.is_in_host_memory().then_some(block.storage);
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
            || (block.kind.is_in_host_memory() && bytes(&self.graves) > MOST_GRAVE_BYTES)
        {
            self.graves.pop_front();
        }
    }

    pub fn is_on_device(address: u64) -> bool {
        address >> 48 == DEVICE_ADDRESSES >> 48 || AddressSpace::covers(address)
    }

    /// The handle of the physical block at `address`.
    pub fn handle_of(address: u64) -> u64 {
        address - DEVICE_ADDRESSES + 1
    }

    /// The address of the physical block that `handle` names, unless that was released.
    pub fn physical(&self, handle: u64) -> Option<u64> {
        let block = self.blocks.get(&handle.wrapping_add(DEVICE_ADDRESSES - 1))?;
        (block.kind == Kind::Physical && !block.is_released).then_some(block.address)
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
        blocks.map(Block::to_string).chain(pools).chain(self.space.describe())
    }
}

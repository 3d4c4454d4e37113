//! A range of addresses for a capture's buffers, and the pages behind it.

use std::sync::{Arc, Weak};

use super::MakeRoom;
use super::free_list::FreeList;
use super::shared::Claim;
use crate::alloc::pages::{Addresses, Mapped, page_bytes};
use crate::alloc::{Pool, PoolPage, Region};
use crate::base::{ByteRange, ErrorKind, Mutex, Rank, Result, Retained};
use crate::driver::{Device, Holds, Owned, run_or_defer};
use crate::sync::{Barred, StreamClock};

/// What the driver aligns its own allocations to, and a texture needs.
const ALIGNMENT: usize = 512;
/// An arena has this many addresses, or 64 times its first request. A capture that needs more gets another arena.
const FEWEST_ADDRESSES: usize = 16 << 30;

/// Until the capture ends, a buffer may lie in pages that other graphs are using.
static NOT_SETTLED: Barred = Barred {
    reason: "the buffer is in a ScratchPool, and has memory of its own only once its capture has ended \
             with room for it",
    is_unmapped: false,
};

pub(super) struct Arena {
    pub region: Arc<Region>,
    pub free: FreeList,
    addresses: Arc<Owned<Addresses>>,
    pool: Arc<Pool>,
    page_bytes: usize,
    /// From the first address on, with no gap.
    pages: Vec<Arc<Page>>,
    is_shared: bool,
    /// Lives as long as the capture or a graph has the arena.
    graph: Arc<()>,
}

/// One page of an arena. It is unmapped after its last use, once no graph and no buffer needs it.
pub(crate) struct Page {
    region: Arc<Region>,
    range: ByteRange,
    /// None after a failure to map it again.
    mapping: Mutex<Option<Mapping>>,
}

/// The mapping goes before the memory.
type Mapping = (Owned<Mapped>, Arc<PoolPage>);

impl Arena {
    /// For buffers of `stream`'s that count to `pool`. Gives None if there are no addresses to be had.
    pub fn new(
        stream: &Arc<StreamClock>,
        pool: &Arc<Pool>,
        first_bytes: usize,
        is_shared: bool,
    ) -> Result<Option<Self>> {
        let context = &stream.context;
        let reserved = page_bytes(context).and_then(|page| {
            let bytes =
                first_bytes.saturating_mul(64).min(4 * context.total_bytes).max(FEWEST_ADDRESSES);
            Ok((page, Arc::new(Addresses::reserve(context, bytes.next_multiple_of(page))?)))
        });
        let (page_bytes, addresses) = match reserved {
            Err(error)
                if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::OutOfMemory) =>
            {
                return Ok(None);
            }
            reserved => reserved?,
        };
        // SAFETY: buffers are made only of mapped bytes, whose pages they and their graphs keep until their last use.
        let region = unsafe {
            Region::foreign(context, addresses.start, addresses.bytes, Some(stream), None)
        };
        let mut region = region.standing_in_for(pool);
        region.presence = is_shared.then(|| Box::new(Region::token().into()));
        let region = Arc::new(region);
        if is_shared {
            region.bar(&NOT_SETTLED)?;
        }
        let (free, pages, graph) = Default::default();
        Ok(Some(Self {
            region,
            free,
            addresses,
            pool: pool.clone(),
            page_bytes,
            pages,
            is_shared,
            graph,
        }))
    }

    pub fn has_addresses_for(&self, bytes: usize) -> bool {
        self.free.find(bytes.next_multiple_of(ALIGNMENT)).end <= self.addresses.bytes
    }

    pub fn mapped_bytes(&self) -> usize {
        self.pages.len() * self.page_bytes
    }

    pub fn graph(&self) -> Weak<()> {
        Arc::downgrade(&self.graph)
    }

    /// Gives at least `bytes`, and the pages that they lie in. After an error it holds no more than before.
    pub fn take(
        &mut self,
        bytes: usize,
        mut shared: Option<&mut Claim>,
    ) -> Result<(ByteRange, Vec<Arc<Page>>)> {
        let range = self.free.find(bytes.next_multiple_of(ALIGNMENT));
        let (first, end) = (range.start / self.page_bytes, range.end.div_ceil(self.page_bytes));
        let (devices, next_shared) = (self.pool.devices(), shared.as_ref().map(|it| it.next_page));
        let new_page = || PoolPage::new(&self.pool, self.page_bytes);
        let map_page = |index| {
            let memory =
                shared.as_mut().map_or_else(new_page, |shared| shared.take_page(&new_page))?;
            let page = ByteRange::new(index * self.page_bytes, self.page_bytes);
            // SAFETY: no page from there on is mapped, since `added` is either kept or unmapped at once.
            Ok((page, unsafe { self.map(page, memory, &devices) }?))
        };
        let added: Result<Vec<_>> = (self.pages.len()..end).map(map_page).collect();
        if let (Err(_), Some((shared, next))) = (&added, shared.zip(next_shared)) {
            shared.next_page = next;
        }
        let known = self.pages.len();
        for (range, mapping) in added? {
            let mapping = Mutex::new(Rank::Page, Some(mapping));
            self.pages.push(Arc::new(Page { region: self.region.clone(), range, mapping }));
        }
        self.pool.register_pages(&self.pages[known..], &devices)?;
        self.free.take(range);
        Ok((range, self.pages[first..end].to_vec()))
    }

    /// # Safety
    /// That page is not mapped.
    unsafe fn map(
        &self,
        page: ByteRange,
        memory: Arc<PoolPage>,
        devices: &[Device],
    ) -> Result<Mapping> {
        // SAFETY: as the caller promises. The memory is one page long.
        let mapped = unsafe {
            Mapped::new(&self.addresses, page.start, &memory.physical, page.len(), devices)
        };
        Ok((mapped?, memory))
    }

    /// Puts memory of its own behind each page that still has a buffer in it, and then lets work use the arena.
    pub fn keep_held_bytes_apart(&self, make_room: MakeRoom<'_>) -> Result<()> {
        if !self.is_shared {
            return Ok(());
        }
        for page in self.pages.iter().filter(|page| !self.free.is_free(page.range)) {
            let mut own = None;
            make_room(self.page_bytes, &mut || {
                PoolPage::new(&self.pool, self.page_bytes).map(|page| own = Some(page))
            })?;
            let mut mapping = page.mapping.lock();
            // The arena is barred, so nothing has used this mapping.
            mapping.take().map_or(Ok(()), |(mapped, _shared)| mapped.destroy_now())?;
            let own = own.expect("room was made");
            // SAFETY: the page was just unmapped.
            *mapping = Some(unsafe { self.map(page.range, own, &self.pool.devices()) }?);
        }
        self.region.lift_bar(&NOT_SETTLED);
        Ok(())
    }

    /// What a graph keeps of it.
    pub fn into_owner(self) -> Retained {
        Arc::new((self.pages, self.graph))
    }
}

impl Page {
    pub fn open_to(&self, device: Device) -> Result<()> {
        let Some((mapped, _)) = &*self.mapping.lock() else { return Ok(()) };
        mapped.open_to(&*mapped.context().enter()?, device)
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        let Some(mapping) = self.mapping.get_mut().take() else { return };
        let (region, range) = (self.region.clone(), self.range);
        run_or_defer(move || {
            let uses = region.uses(range);
            mapping.0.context().clone().drop_after(uses, Arc::new(mapping), Holds::PerhapsMemory);
            Ok(())
        });
    }
}

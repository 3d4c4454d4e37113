//! One piece of memory from the driver, and its uses.

mod free;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::held::take_held;
use super::{Buffer, Kind, Pool, RawMemory, Visibility};
use crate::base::{AccessKind, Block, Result, Retained};
use crate::driver::{Account, Owned, PeerSet, Raw, RawContext};
use crate::sync::{Barred, HazardTracker, LockedClock, StreamClock};
use crate::sys::CUctx_st;

/// It lives as long as any [`Buffer`] in it, and is freed after its last use.
pub(crate) struct Region {
    pub hazards: HazardTracker,
    pub is_read_only: bool,
    address: u64,
    /// Where guards find the memory, or zero if the host can't reach it.
    pub host_address: u64,
    visibility: Visibility,
    /// The context whose streams can always address the memory, or null if all can.
    owner_context: Raw<CUctx_st>,
    backing: Backing,
    /// The user's pool that the memory is from.
    pool: Option<Arc<Pool>>,
    /// Where the context's ledger counts the bytes, if it does.
    account: Option<Account>,
    /// If the memory can be taken away for a while: a token that work reads which needs the memory but must not be
    /// ordered by its bytes, as a wait for a value does.
    pub presence: Option<Box<Buffer>>,
    exports: [AtomicU32; 2],
}

enum Backing {
    /// The region has no bytes, or has been freed.
    None,
    /// Stream-ordered memory, which is freed on the free stream. That has the context.
    Pooled {
        /// For the block cache.
        serial: u64,
    },
    Owned(Owned<RawMemory>),
    /// Memory of this context that lasts while its owner does, or that other code keeps alive.
    Foreign(Arc<RawContext>, Option<Retained>),
}

type FreeStream<'a> = Option<&'a Arc<StreamClock>>;

impl Region {
    pub fn empty() -> Self {
        Self::new(0, 0, Backing::None, None).visible_to(Visibility::Everyone)
    }

    /// One byte that has no memory, for work to be ordered by.
    pub fn token() -> Self {
        Self::new(0, 1, Backing::None, None).visible_to(Visibility::Everyone)
    }

    pub fn owning(memory: Owned<RawMemory>, bytes: usize, free_stream: FreeStream<'_>) -> Self {
        Self::new(memory.address, bytes, Backing::Owned(memory), free_stream)
    }

    /// Allocates from `pool` in `stream`'s order. The thread is in the relaxed capture mode, and `stream` is in no capture.
    pub fn allocate(
        pool: &Arc<Pool>,
        bytes: usize,
        account: Account,
        stream: &mut LockedClock<'_>,
        free_stream: &Arc<StreamClock>,
    ) -> Result<Arc<Self>> {
        let block =
            Block { address: pool.allocate(stream, bytes)?, serial: stream.cached.next_serial() };
        free_stream.context.ledger.add(account, bytes);
        Ok(Self::of_block(
            block,
            bytes,
            account,
            (!pool.is_own()).then(|| pool.clone()),
            stream,
            free_stream,
        ))
    }

    /// From the block cache. `stream` is in no capture.
    #[inline(always)]
    pub fn reuse_cached(stream: &mut LockedClock<'_>, bytes: usize) -> Option<Arc<Self>> {
        let block = stream.cached.take(bytes)?;
        stream.clock.context.ledger.reuse_cached(bytes);
        Some(Self::of_block(block, bytes, Account::Pool, None, stream, stream.clock))
    }

    /// From the blocks that a step holds.
    pub fn reuse_held(stream: &mut LockedClock<'_>, bytes: usize) -> Option<Arc<Self>> {
        let block = take_held(stream, bytes)?;
        Some(Self::of_block(block, bytes, Account::Pool, None, stream, stream.clock))
    }

    #[inline(always)]
    fn of_block(
        Block { address, serial }: Block,
        bytes: usize,
        account: Account,
        pool: Option<Arc<Pool>>,
        stream: &LockedClock<'_>,
        free_stream: &Arc<StreamClock>,
    ) -> Arc<Self> {
        // `Arc::new` would make it on the stack and copy it, which takes a tenth of an allocation's time.
        let room = Arc::<Self>::new_uninit();
        // SAFETY: nothing else has the new `Arc`, and all of its value is written.
        let region = unsafe {
            let start = Arc::as_ptr(&room).cast::<Self>().cast_mut();
            start.write(Self::new(address, bytes, Backing::Pooled { serial }, Some(free_stream)));
            ((*start).pool, (*start).account) = (pool, Some(account));
            room.assume_init()
        };
        region.hazards.note_allocation(stream);
        region
    }

    /// Counts its bytes as in use until it is freed or given away.
    pub fn counted_as(mut self, account: Account) -> Self {
        self.context().inspect(|context| context.ledger.add(account, self.bytes()));
        self.account = Some(account);
        self
    }

    /// For memory that other contexts can address whenever they can address `pool`'s.
    pub fn standing_in_for(mut self, pool: &Arc<Pool>) -> Self {
        self.pool = (!pool.is_own()).then(|| pool.clone());
        self.visible_to(Visibility::Peers)
    }

    /// Takes over memory from `cuMemAlloc`, or if it `is_pooled` from any pool.
    ///
    /// # Safety
    /// The memory is of `free_stream`'s context, and nothing else frees it.
    pub unsafe fn from_raw(
        address: u64,
        bytes: usize,
        is_pooled: bool,
        free_stream: &Arc<StreamClock>,
    ) -> Self {
        if is_pooled {
            let region =
                Self::new(address, bytes, Backing::Pooled { serial: 0 }, Some(free_stream));
            return region.visible_to(Visibility::Nobody);
        }
        // SAFETY: as the caller promises.
        let memory =
            unsafe { Owned::new(&free_stream.context, RawMemory { address, kind: Kind::Plain }) };
        Self::owning(memory, bytes, Some(free_stream))
    }

    /// `owner` is dropped after the last use.
    ///
    /// # Safety
    /// `context` can use these bytes for as long as `owner` lives or, with none, until their last use ends.
    pub unsafe fn foreign(
        context: &Arc<RawContext>,
        address: u64,
        bytes: usize,
        free_stream: FreeStream<'_>,
        owner: Option<Retained>,
    ) -> Self {
        let backing = Backing::Foreign(context.clone(), owner);
        Self::new(address, bytes, backing, free_stream).visible_to(Visibility::Nobody)
    }

    #[inline(always)]
    fn new(address: u64, bytes: usize, backing: Backing, stream: FreeStream<'_>) -> Self {
        let context = backing.context(stream);
        Self {
            hazards: HazardTracker::new(bytes, stream.cloned()),
            is_read_only: false,
            address,
            host_address: 0,
            visibility: Visibility::Peers,
            owner_context: Raw(context.map_or(std::ptr::null_mut(), RawContext::raw)),
            backing,
            pool: None,
            account: None,
            presence: None,
            exports: Default::default(),
        }
    }

    /// For memory that the host reaches too, at an address that may differ from the device's.
    pub fn on_host(mut self, host: u64, device: u64) -> Self {
        (self.host_address, self.address) = (host, device);
        // Only an address that is the host's own is sure to hold on every device.
        self.visible_to(if host == device { Visibility::Everyone } else { Visibility::Nobody })
    }

    pub fn visible_to(mut self, visibility: Visibility) -> Self {
        if matches!(visibility, Visibility::Everyone) {
            self.owner_context = Raw::default();
        }
        self.visibility = visibility;
        self
    }

    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.hazards.whole(AccessKind::Read).range.len()
    }

    pub fn is_on_host(&self) -> bool {
        self.host_address != 0
    }

    /// The number of live exports with that kind of access.
    #[inline]
    pub fn exports(&self, kind: AccessKind) -> &AtomicU32 {
        &self.exports[kind as usize]
    }

    /// For a region that a stream waits for a value in. No tracker knows that the stream needs the next write, so the
    /// region counts from now on as exported to a reader.
    pub fn keep_writes_out_of_steps(&self) {
        self.exports(AccessKind::Read).fetch_or(1 << 31, Ordering::Relaxed);
    }

    /// Whether it is device memory that the crate has allocated in `context`. Any other may be the host's, or
    /// a `__constant__` variable.
    pub fn is_allocated_in(&self, context: &RawContext) -> bool {
        self.owner_context.0 == context.raw() && !matches!(self.visibility, Visibility::Nobody)
    }

    /// Whether it is device memory from `cuMemAlloc`.
    #[cfg(unix)]
    pub fn is_plain(&self) -> bool {
        matches!(&self.backing, Backing::Owned(memory) if memory.kind == Kind::Plain)
    }

    fn context(&self) -> Option<&RawContext> {
        self.backing.context(self.hazards.home.as_ref())
    }

    /// The context that it is device memory of.
    pub fn device_context(&self) -> Option<&RawContext> {
        self.context().filter(|_| !self.is_on_host())
    }

    #[inline]
    pub fn is_always_visible_to(&self, user: &RawContext) -> bool {
        self.owner_context.0 == user.raw() || self.owner_context.0.is_null()
    }

    pub fn is_visible_to(&self, user: &RawContext) -> bool {
        self.is_always_visible_to(user) || self.peers().is_some_and(|peers| peers.has(user))
    }

    fn peers(&self) -> Option<&PeerSet> {
        match (&self.visibility, &self.pool) {
            (Visibility::Peers, Some(pool)) => pool.peers.as_ref(),
            (Visibility::Peers, None) => self.context().map(|own| &own.peers),
            (Visibility::Granted(peers), _) => Some(peers),
            (Visibility::Everyone | Visibility::Nobody, _) => None,
        }
    }

    #[inline]
    pub fn check_visible(&self, user: &RawContext, what: impl std::fmt::Display) -> Result<()> {
        if self.is_always_visible_to(user) || self.is_visible_to(user) {
            return Ok(());
        }
        self.context().map_or(Ok(()), |own| own.check_same(user, what))
    }

    /// Refuses all work on it from now on, and waits for what there is. After an error there is no bar.
    pub fn bar(&self, reason: &'static Barred) -> Result<()> {
        // The token comes first, since a wait for a value may need a write to end it.
        self.presence.iter().try_for_each(|token| token.region().bar(reason))?;
        self.hazards.bar(reason).inspect_err(|_| self.lift_bar(reason))
    }

    pub fn lift_bar(&self, reason: &'static Barred) {
        self.presence.iter().for_each(|token| token.region().lift_bar(reason));
        self.hazards.lift_bar(reason);
    }
}

impl Backing {
    #[inline]
    fn context<'a>(&'a self, free_stream: FreeStream<'a>) -> Option<&'a RawContext> {
        match self {
            Self::None => None,
            Self::Pooled { .. } => free_stream.map(|stream| &*stream.context),
            Self::Owned(memory) => Some(memory.context()),
            Self::Foreign(context, _) => Some(context),
        }
    }
}

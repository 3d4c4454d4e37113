//! Memory: regions from the driver, buffers as ranges of them, pools, scratch and staging.

mod buffer;
mod cache;
mod deferred_free;
mod held;
mod pages;
mod pool;
mod raw;
mod region;
mod scratch;
mod staging;
mod visibility;

pub(crate) use self::buffer::{Access, Buffer};
pub(crate) use self::cache::{
    LARGEST_CACHED, OVERFLOWS_BETWEEN_SWEEPS, release_cached, set_cache_limit, size_class,
    take_cached,
};
pub(crate) use self::deferred_free::DeferredFree;
pub(crate) use self::held::{free_held, free_held_unless_negligible};
pub(crate) use self::pages::{Addresses, Mapped, Physical, page_bytes};
pub use self::pool::PoolStats;
pub(crate) use self::pool::{Pool, PoolPage, handle_type};
pub(crate) use self::raw::{Kind, RawMemory, byte_count, host_ptr};
pub(crate) use self::region::Region;
pub(crate) use self::scratch::{Request, Scratch, SharedPages};
pub(crate) use self::staging::{CHUNK_BYTES, Chunk, ChunkLease, SMALL_BYTES, Staging};
pub(crate) use self::visibility::{Visibility, full_access, location};

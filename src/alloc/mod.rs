//! Memory: regions from the driver, buffers as ranges of them, pools, scratch and staging.

mod buffer;
mod deferred_free;
mod pool;
mod raw;
mod region;
mod scratch;
mod staging;
mod visibility;

pub(crate) use self::buffer::{Access, Buffer};
pub(crate) use self::deferred_free::DeferredFree;
pub use self::pool::PoolStats;
pub(crate) use self::pool::{Pool, handle_type};
pub(crate) use self::raw::{Kind, RawMemory, byte_count, host_ptr};
pub(crate) use self::region::Region;
pub(crate) use self::scratch::Scratch;
pub(crate) use self::staging::{CHUNK_BYTES, Chunk, ChunkLease, SMALL_BYTES, Staging};
pub(crate) use self::visibility::{Visibility, full_access, location};

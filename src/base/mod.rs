//! Plain data and containers, which never call the driver.

#[macro_use]
mod macros;

mod bins;
mod error;
mod inline_vec;
mod mutex;
mod node;
mod range;
mod range_map;
mod version;
mod weak_list;
mod word_map;

pub(crate) use self::bins::{Bins, Block, HeldBlocks};
pub use self::error::{Error, ErrorKind, Result};
pub(crate) use self::error::{bail, error, not_owned};
pub(crate) use self::inline_vec::InlineVec;
pub(crate) use self::mutex::{Mutex, MutexGuard, Rank, unranked};
pub(crate) use self::node::GraphId;
pub use self::node::Node;
pub(crate) use self::range::{AccessKind, ByteRange};
pub(crate) use self::range_map::RangeMap;
pub use self::version::Version;
pub(crate) use self::weak_list::WeakList;
pub(crate) use self::word_map::{WordHasher, WordMap};

/// Anything that is held only so that it stays alive.
pub(crate) type Retained = std::sync::Arc<dyn std::any::Any + Send + Sync>;

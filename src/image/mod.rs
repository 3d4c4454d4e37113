//! Reading PTX, cubins and fatbins, with no driver.

mod archive;
mod bytes;
mod cubin;
#[cfg(feature = "demangle")]
mod demangle;
mod elf;
mod fatbin;
mod host;
mod info;
mod loadable;
pub(crate) mod mangled;
mod param;
mod ptx;
mod ptx_variables;
mod scan;
mod symbols;
mod text;
mod tokens;
mod unpack;
mod writes;

#[cfg(feature = "demangle")]
pub(crate) use self::demangle::demangle;
pub(crate) use self::info::read_file;
pub use self::info::{ImageFormat, ImageInfo, ImageVariant};
pub(crate) use self::loadable::{Loadable, Padded};
pub(crate) use self::param::ParamList;
pub use self::param::{Param, ParamKind};
pub use self::scan::ScanOptions;
pub(crate) use self::symbols::LaunchBounds;
pub use self::symbols::{GlobalInfo, GlobalKind, KernelInfo};

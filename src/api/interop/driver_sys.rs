//! Conversions to and from the handles of the crate `cuda-driver-sys`.
//!
//! That crate links libcuda at build time, and this one must then load the same file: do not name
//! another in `CUDRIVE_DRIVER`, or install the emulator.

use cuda_driver_sys as theirs;

use crate::api::sealed::Sealed;
use crate::sys;
use crate::{Context, Error, Event, Graph, GraphExec, Kernel, Library, Node, Result, Stream};

/// Something that has a handle in `cuda-driver-sys`.
pub trait ToDriverSys: Sealed {
    /// That handle's type.
    type Handle;

    /// The handle, as `as_raw` gives it. A kernel gives its function, and a library its module.
    fn to_driver_sys(&self) -> Self::Handle;
}

/// A handle of `cuda-driver-sys`.
pub trait ToCudrive: Sealed {
    /// The same handle in [`sys`].
    type Raw;

    /// The handle, for a `borrow_raw` or a `from_raw`.
    fn to_cudrive(self) -> Self::Raw;
}

macro_rules! handles {
    ($($owner:ident::$getter:ident => $handle:ident,)*) => {$(
        impl Sealed for $owner {}
        impl Sealed for theirs::$handle {}

        impl ToDriverSys for $owner {
            type Handle = theirs::$handle;

            fn to_driver_sys(&self) -> Self::Handle {
                self.$getter().cast()
            }
        }

        impl ToCudrive for theirs::$handle {
            type Raw = sys::$handle;

            fn to_cudrive(self) -> Self::Raw {
                self.cast()
            }
        }
    )*};
}

handles! {
    Context::as_raw => CUcontext,
    Event::as_raw => CUevent,
    Graph::as_raw => CUgraph,
    GraphExec::as_raw => CUgraphExec,
    Kernel::as_raw_function => CUfunction,
    Library::as_raw_module => CUmodule,
    Node::as_raw => CUgraphNode,
    Stream::as_raw => CUstream,
}

/// Turns a status of `cuda-driver-sys` into a result.
pub fn check(status: theirs::CUresult) -> Result<()> {
    Error::check(sys::CUresult(status as u32))
}

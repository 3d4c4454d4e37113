//! Conversions to and from the handles of the crate `cuda-driver-sys`.
//!
//! That crate links libcuda at build time, and cudrive must then load the same file. Do not name
//! another file in `CUDRIVE_DRIVER`, and do not install the emulator.

use cuda_driver_sys as theirs;

use crate::api::sealed::Sealed;
use crate::sys;
use crate::{Context, Error, Event, Graph, GraphExec, Kernel, Library, Node, Result, Stream};

/// A cudrive type that has a corresponding handle in `cuda-driver-sys`.
pub trait ToDriverSys: Sealed {
    /// The handle's type in `cuda-driver-sys`.
    type Handle;

    /// Returns the same handle as `as_raw`. A kernel returns its function, and a library returns
    /// its module.
    fn to_driver_sys(&self) -> Self::Handle;
}

/// A handle of `cuda-driver-sys`.
pub trait ToCudrive: Sealed {
    /// The same handle in [`sys`].
    type Raw;

    /// Converts the handle, for use with a `borrow_raw` or `from_raw` function.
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

/// Converts a `cuda-driver-sys` status into a [`Result`].
pub fn check(status: theirs::CUresult) -> Result<()> {
    Error::check(sys::CUresult(status as u32))
}

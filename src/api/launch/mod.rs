//! Launching kernels.
//!
//! Start with [`Stream::launch`]. It takes a [`Kernel`], a [`LaunchConfig`] with the grid, the
//! block and other attributes, and the arguments. cudrive checks the arguments against the kernel's
//! parameters, and orders the launch with the other uses of its buffers.
//!
//! - [`KernelArg`] is one argument: a value, `&buffer` for memory that the kernel reads, or `&mut
//!   buffer` for memory that the kernel writes. [`null`] and [`OrNull`] pass null pointers, and
//!   [`Arg`] covers the other cases.
//! - [`LaunchArgs`] is all the arguments of a launch: usually a tuple, or an [`Args`] list that is
//!   built at run time.
//! - [`Kernel::typed`] checks a [`KernelSignature`] of [`In`], [`Out`] and value types, and returns
//!   a [`TypedKernel`]. With [`Stream::launch_typed`], an argument of the wrong type does not
//!   compile.
//! - [`TensorMap`] describes a tensor to the Tensor Memory Accelerator (TMA), and is passed as an
//!   argument.
//!
//! Every launch is `unsafe`, because cudrive cannot check what device code does. The
//! [`library`](crate::library) module loads kernels, and the manual's
//! [kernels](crate::manual::kernels) page has examples.

mod arg;
mod args;
mod check;
mod erased;
mod null;
mod strict;
mod tensor_map;
mod typed;

use std::ffi::c_void;

pub use self::arg::KernelArg;
pub use self::args::{Args, LaunchArgs};
pub(crate) use self::check::explain_listed;
pub use self::null::{Null, OrNull, null};
pub use self::tensor_map::{TensorElement, TensorMap, TensorMapOptions};
pub use self::typed::{ArgFor, ArgsFor, In, KernelSignature, Out, TypedKernel};
pub use crate::op::{Arg, Dim3, LaunchConfig};
use crate::op::{Launch, OwnedOp};
use crate::{Context, Error, Kernel, Result, Stream};

/// # Launches
impl Stream {
    /// Enqueues a launch of `kernel`, after checking the number and sizes of `args` against the
    /// kernel's parameters. Where PTX distinguishes floats from integers, that is checked too.
    ///
    /// Calls [`cuLaunchKernel`](crate::sys::Driver::cuLaunchKernel), or
    /// [`cuLaunchKernelEx`](crate::sys::Driver::cuLaunchKernelEx) for a launch with attributes.
    ///
    /// # Errors
    /// - [`ArgumentMismatch`](crate::ErrorKind::ArgumentMismatch) if the arguments do not match the
    ///   parameters. With `CUDRIVE_CHECK=all` in the environment, that includes `&buffer` for a
    ///   parameter that [is written](crate::Param::is_written), and an element type that the kernel's
    ///   mangled name contradicts.
    /// - [`InvalidLaunch`](crate::ErrorKind::InvalidLaunch) if the driver refuses `config`. The
    ///   message names the broken limit, where cudrive can find it.
    ///
    /// # Safety
    /// cudrive cannot check device code. The caller guarantees that, with this grid and these
    /// arguments:
    /// - the kernel touches only the buffers and views in `args`, memory that the caller keeps
    ///   alive and in order, and what an enclosing [`with_ptrs`](Self::with_ptrs) on this stream
    ///   declares, unless that call began in a capture that has since ended;
    /// - the kernel writes only those passed as `&mut`, as a mutable view, by `shared_mut` or by
    ///   [`Arg::inferred`];
    /// - the kernel follows the rules of a
    ///   [programmatic dependency](LaunchConfig::programmatic_dependency), if the launch has one;
    /// - each argument is valid for the parameter's real type, and, if [`Kernel::params`] gives an
    ///   error, the arguments are right in number and size too.
    #[inline]
    #[doc(alias = "cuLaunchKernel")]
    pub unsafe fn launch(
        &self,
        kernel: &Kernel,
        config: LaunchConfig,
        args: impl LaunchArgs,
    ) -> Result<()> {
        args.visit(|args, params| {
            check::arguments(kernel, args)?;
            // SAFETY: the caller vouches for the kernel, and for what could not be checked.
            unsafe { self.enqueue(kernel, config, args, params) }
        })
        .map_err(|error| cannot_launch(kernel, error))
    }

    /// Enqueues a launch like [`launch`](Self::launch), without checking the arguments against the
    /// parameters. The launch is still ordered with the other uses of its buffers.
    ///
    /// # Safety
    /// As for `launch`, and the arguments are right in number and size.
    #[inline]
    pub unsafe fn launch_unchecked(
        &self,
        kernel: &Kernel,
        config: LaunchConfig,
        args: impl LaunchArgs,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the kernel and its arguments.
        args.visit(|args, params| unsafe { self.enqueue(kernel, config, args, params) })
            .map_err(|error| cannot_launch(kernel, error))
    }

    /// # Safety
    /// As for `launch_unchecked`, and `params` points to the values of `args`.
    #[inline(always)]
    unsafe fn enqueue(
        &self,
        kernel: &Kernel,
        config: LaunchConfig,
        args: &[Arg<'_>],
        params: &mut [*mut c_void],
    ) -> Result<()> {
        if config.is_empty() {
            return self.0.skip();
        }
        let function = kernel.function_for(self.context())?;
        // SAFETY: as the caller promises.
        let launch = unsafe { Launch::new(function, config, args, params) };
        self.0.submit(launch).map_err(|error| check::explain(error, self.context(), kernel, config))
    }
}

/// Checks a launch, and passes it to `action` as the operation of a graph node.
///
/// # Safety
/// As for [`Stream::launch`], whenever that node runs.
pub(crate) unsafe fn with_node<R>(
    context: &Context,
    kernel: &Kernel,
    config: LaunchConfig,
    args: impl LaunchArgs,
    action: impl FnOnce(OwnedOp) -> Result<R>,
) -> Result<R> {
    let node = args.visit(|args, params| {
        check::arguments(kernel, args)?;
        if config.is_empty() {
            return Ok(OwnedOp::empty());
        }
        // SAFETY: as the caller promises.
        let launch = unsafe { Launch::new(kernel.function_for(context)?, config, args, params) };
        OwnedOp::new(&launch, context.raw_context())
    });
    let explain = |error| check::explain(error, context, kernel, config);
    node.and_then(|node| action(node).map_err(explain))
        .map_err(|error| error.prefix(format_args!("cannot put {:?} in a node", kernel.name())))
}

#[cold]
fn cannot_launch(kernel: &Kernel, error: Error) -> Error {
    error.prefix(format_args!("cannot launch {:?}", kernel.name()))
}

//! Running a kernel.

mod arg;
mod args;
mod check;
mod tensor_map;
mod typed;

use std::ffi::c_void;

pub use self::arg::KernelArg;
pub use self::args::{Args, LaunchArgs};
pub use self::tensor_map::{TensorElement, TensorMap, TensorMapOptions};
pub use self::typed::{ArgFor, ArgsFor, In, KernelSignature, Out, TypedKernel};
pub use crate::op::{Arg, Dim3, LaunchConfig};
use crate::op::{Launch, OwnedOp};
use crate::{Context, Error, Kernel, Result, Stream};

impl Stream {
    /// Queues `kernel`, after checking the number and sizes of `args` against its parameters. Where
    /// PTX tells floats from integers, that is checked too.
    ///
    /// # Safety
    /// Nothing can vouch for device code, so the caller does. With this grid and these arguments:
    /// - the kernel touches only the buffers and views in `args`, memory that the caller keeps
    ///   alive and in order, and what an enclosing [`with_ptrs`](Self::with_ptrs) on this stream
    ///   declares, unless that call began in a capture that has since ended;
    /// - it writes only those passed as `&mut`, as a mutable view or by `shared_mut`;
    /// - it keeps the rule of a [programmatic dependency](LaunchConfig::programmatic_dependency), if it has one;
    /// - each argument is valid for the parameter's real type, and, if [`Kernel::params`] gives an
    ///   error, they are right in number and size too.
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

    /// As [`launch`](Self::launch), without comparing the arguments with the parameters. Buffers
    /// are still kept in order.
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

/// Checks a launch, and gives it to `action` in the form of a graph's node.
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

//! Running a kernel.

mod arg;
mod args;
mod attributes;
mod check;
mod config;
mod node;
mod tensor_map;
mod typed;

use std::ffi::c_void;

pub use self::arg::{Arg, KernelArg};
pub use self::args::{Args, LaunchArgs};
pub(crate) use self::attributes::Attributes;
pub use self::config::{Dim3, LaunchConfig};
pub(crate) use self::node::with_node_params;
pub use self::tensor_map::{TensorElement, TensorMap, TensorMapOptions};
pub use self::typed::{ArgFor, ArgsFor, In, KernelSignature, Out, TypedKernel};
use crate::driver::call;
use crate::order::{Capturable, KernelUse, Work};
use crate::{Error, Kernel, Result, Stream};

impl Stream {
    /// Queues `kernel`, after checking the number and sizes of `args` against its parameters. Where
    /// PTX tells floats from integers, that is checked too.
    ///
    /// # Safety
    /// Nothing can vouch for device code, so the caller does. With this grid and these arguments:
    /// - the kernel touches only the buffers and views in `args`, memory that the caller keeps
    ///   alive and in order, and what an enclosing [`with_ptrs`](Self::with_ptrs) on this stream
    ///   declares, unless a capture has ended since;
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
            kernel.known_params().map_or(Ok(()), |params| check::arguments(params, args))?;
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
        let ([gx, gy, gz], [bx, by, bz]) = (config.grid().to_array(), config.block().to_array());
        if config.is_empty() {
            return self.clock().skip();
        }
        check::reachable(self.context(), args)?;
        let (function, shared) = (kernel.function_in(self.context())?, config.raw_shared_bytes());

        let accesses = args.iter().filter_map(Arg::access);
        let mut turn = self.clock().turn(Work("launch", Capturable::Always), accesses)?;
        if let Some(launches) = kernel.launches() {
            turn.note_read(launches)?;
        }
        if let Some(recording) = turn.recording() {
            recording.keep(kernel.code());
            args.iter()
                .filter_map(Arg::object)
                .for_each(|(object, _)| recording.keep(object.clone()));
        }
        let (stream, params, no_extra) = (turn.stream(), params.as_mut_ptr(), std::ptr::null_mut());
        // SAFETY: the handles are live, the driver copies the arguments before it returns, and the
        // turn orders the buffers. The caller vouches for the rest.
        let result = unsafe {
            if config.attributes.is_empty() {
                call!(
                    turn,
                    cuLaunchKernel(
                        function, gx, gy, gz, bx, by, bz, shared, stream, params, no_extra
                    )
                )
            } else {
                let cu = self.raw_context().driver;
                config.with_raw(stream, |config| {
                    call!(cu, cuLaunchKernelEx(config, function, params, no_extra))
                })
            }
        };
        if result.is_ok() {
            turn.note_single_node(|| Some(KernelUse::new(kernel, function, args)));
        }
        drop(turn);
        result.map_err(|error| check::explain(error, self.context(), kernel, config))
    }
}

#[cold]
fn cannot_launch(kernel: &Kernel, error: Error) -> Error {
    error.prefix(format_args!("cannot launch {:?}", kernel.name()))
}

//! A launch as the parameters of a graph's node.

use super::{Arg, LaunchArgs, LaunchConfig, check};
use crate::order::{KernelUse, Needs};
use crate::sys::CUDA_KERNEL_NODE_PARAMS;
use crate::{Context, Kernel, Result};

/// Checks a launch, and gives it to `action`, or `None` if its grid is empty. The parameters point
/// to the arguments, and so are valid only during that call.
pub(crate) fn with_node_params<R>(
    context: &Context,
    kernel: &Kernel,
    config: LaunchConfig,
    args: impl LaunchArgs,
    action: impl FnOnce(Option<(&CUDA_KERNEL_NODE_PARAMS, Needs)>) -> Result<R>,
) -> Result<R> {
    let result = args.visit(|args, pointers| {
        kernel.known_params().map_or(Ok(()), |params| check::arguments(params, args))?;
        if config.is_empty() {
            return action(None);
        }
        check::reachable(context, args)?;
        let ([gx, gy, gz], [bx, by, bz]) = (config.grid().to_array(), config.block().to_array());
        let params = CUDA_KERNEL_NODE_PARAMS {
            func: kernel.function_in(context)?,
            gridDimX: gx,
            gridDimY: gy,
            gridDimZ: gz,
            blockDimX: bx,
            blockDimY: by,
            blockDimZ: bz,
            sharedMemBytes: config.raw_shared_bytes(),
            kernelParams: pointers.as_mut_ptr(),
            ..Default::default()
        };
        let mut needs = Needs::of(args.iter().filter_map(Arg::access)).checked()?;
        needs.objects =
            args.iter().filter_map(Arg::object).map(|(object, _)| object.clone()).collect();
        needs.kernel = Some(KernelUse::new(kernel, params.func, args));
        action(Some((&params, needs)))
            .map_err(|error| check::explain(error, context, kernel, config))
    });
    result.map_err(|error| error.prefix(format_args!("cannot put {:?} in a node", kernel.name())))
}

//! Comparing a launch with its kernel, and saying what is wrong with it.

use super::arg::{Shape, describe};
use super::{Arg, LaunchConfig};
use crate::ParamKind;
use crate::driver::{call, out};
use crate::error::error;
use crate::sys::{CUfunction, CUfunction_attribute};
use crate::{Context, DeviceAttribute, Error, ErrorKind, Param, Result};

const PORTABLE_CLUSTER_BLOCKS: u128 = 8;

#[inline]
pub(super) fn arguments(params: &[Param], args: &[Arg<'_>]) -> Result<()> {
    shapes(params, args.iter().map(Arg::shape))
}

#[inline]
pub(super) fn shapes(params: &[Param], args: impl ExactSizeIterator<Item = Shape>) -> Result<()> {
    if params.len() != args.len() {
        return Err(error!(
            ArgumentMismatch,
            "it takes {} arguments, and got {}",
            params.len(),
            args.len()
        ));
    }
    for (index, (param, arg)) in params.iter().zip(args).enumerate() {
        let kinds = [param.kind(), arg.kind];
        if param.size() != arg.size
            || (kinds[0] != kinds[1] && !kinds.contains(&ParamKind::Unknown))
        {
            return Err(mismatch(index, param, arg));
        }
    }
    Ok(())
}

#[inline]
pub(super) fn reachable(context: &Context, args: &[Arg<'_>]) -> Result<()> {
    let mut accesses = args.iter().filter_map(Arg::access);
    let has_object = args.iter().any(|arg| arg.object().is_some());
    match !has_object && accesses.all(|access| access.allocation.is_native_to(context.core())) {
        true => Ok(()),
        false => each_reachable(context, args),
    }
}

#[cold]
fn each_reachable(context: &Context, args: &[Arg<'_>]) -> Result<()> {
    for (index, access) in args.iter().enumerate().filter_map(|(i, arg)| Some((i, arg.access()?))) {
        access.allocation.check_reachable(context.core(), format_args!("argument {index}"))?;
        args[index].object().map_or(Ok(()), |(_, own)| {
            own.check_same(context.core(), format_args!("argument {index}"))
        })?;
    }
    Ok(())
}

#[cold]
fn mismatch(index: usize, param: &Param, arg: Shape) -> Error {
    let integer = if param.size() == 8 { "an integer or pointer" } else { "an integer" };
    let (given, wanted) = (arg.describe(), describe(param.size(), param.kind(), integer));
    error!(
        ArgumentMismatch,
        "argument {index} (counted from 0) is {given}, and the kernel takes {wanted}"
    )
}

/// Adds the limit that a refused launch exceeds, if it exceeds one.
#[cold]
pub(super) fn explain(
    error: Error,
    context: &Context,
    function: CUfunction,
    config: LaunchConfig,
) -> Error {
    if error.code().is_none()
        || !matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::InvalidLaunch)
    {
        return error;
    }
    let error = error.with_kind(ErrorKind::InvalidLaunch);
    match exceeded_limit(context, function, config) {
        Ok(Some(limit)) => error.doing(limit),
        _ => error,
    }
}

fn exceeded_limit(
    context: &Context,
    function: CUfunction,
    config: LaunchConfig,
) -> Result<Option<String>> {
    use DeviceAttribute as A;
    let cu = context.core().enter_relaxed()?;
    let device = |attribute| context.device().attribute(attribute).map(|limit| limit as u64);
    let kernel = |which| {
        // SAFETY: the function is live, and the pointer is to a live integer.
        out(|value| unsafe { call!(cu, cuFuncGetAttribute(value, which, function)) })
            .map(|v| v as u64)
    };

    let (block, bytes) = (config.block(), config.shared_bytes as u64);
    let threads = block.volume();
    let most_threads = kernel(CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
    if threads == 0 {
        return Ok(Some(format!("the block {block} has no threads")));
    }
    if threads > most_threads.into() {
        let remedy = match most_threads < device(A::MAX_THREADS_PER_BLOCK)? {
            true => "; its registers or launch bounds set that, so use fewer or raise them",
            false => "",
        };
        return Ok(Some(format!(
            "the block has {threads} threads, and the limit is {most_threads}{remedy}"
        )));
    }
    let shapes = [
        ("block", block, [A::MAX_BLOCK_DIM_X, A::MAX_BLOCK_DIM_Y, A::MAX_BLOCK_DIM_Z]),
        ("grid", config.grid(), [A::MAX_GRID_DIM_X, A::MAX_GRID_DIM_Y, A::MAX_GRID_DIM_Z]),
    ];
    for (name, shape, limits) in shapes {
        for ((size, limit), axis) in shape.to_array().into_iter().zip(limits).zip(['x', 'y', 'z']) {
            let limit = device(limit)?;
            if u64::from(size) > limit {
                return Ok(Some(format!(
                    "the {name} {shape} is too large: the limit in {axis} is {limit}"
                )));
            }
        }
    }
    if let Some(cluster) = config.attributes.cluster {
        let divides = |(blocks, size): (u32, u32)| size > 0 && blocks.is_multiple_of(size);
        if device(A::CLUSTER_LAUNCH)? == 0 {
            return Ok(Some("clusters need compute capability 9.0".to_owned()));
        } else if !config.grid().to_array().into_iter().zip(cluster.to_array()).all(divides) {
            return Ok(Some(format!(
                "the grid {} is not a whole number of clusters {cluster}",
                config.grid()
            )));
        } else if cluster.volume() > PORTABLE_CLUSTER_BLOCKS {
            return Ok(Some(format!(
                "the cluster {cluster} has more than {PORTABLE_CLUSTER_BLOCKS} blocks; \
                 KernelAttribute::NON_PORTABLE_CLUSTER_SIZE_ALLOWED raises that as far as the device can"
            )));
        }
    }
    if config.attributes.is_cooperative {
        // SAFETY: the function is live, and the pointer is to a live integer.
        let each: i32 = out(|each| unsafe {
            call!(
                cu,
                cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    each,
                    function,
                    threads as i32,
                    config.shared_bytes
                )
            )
        })?;
        let (blocks, most) =
            (config.grid().volume(), each as u64 * device(A::MULTIPROCESSOR_COUNT)?);
        if most > 0 && blocks > most.into() {
            return Ok(Some(format!(
                "a cooperative launch has {blocks} blocks, and only {most} can be resident at once"
            )));
        }
    }
    let allowed = kernel(CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)?;
    let fixed = kernel(CUfunction_attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
    let possible = device(A::MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?.saturating_sub(fixed);
    Ok((bytes > allowed).then(|| {
        format!(
            "it asks for {bytes} bytes of dynamic shared memory, and the limit is {allowed}; \
             Kernel::set_max_dynamic_shared_memory raises that up to {possible}"
        )
    }))
}

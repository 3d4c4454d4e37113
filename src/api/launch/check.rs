//! Checks a launch against its kernel, and explains why the driver refused a launch.

use super::{Arg, Dim3, LaunchConfig, strict};
use crate::base::{bail, error};
use crate::driver::{RawContext, call, out};
use crate::image::{LaunchBounds, Param, ParamKind};
use crate::op::{Shape, describe};
use crate::sys::{CUfunction, CUfunction_attribute};
use crate::{Context, DeviceAttribute, Error, ErrorKind, Kernel, KernelAttribute, Result};

const PORTABLE_CLUSTER_BLOCKS: u128 = 8;

#[inline]
pub(super) fn arguments(kernel: &Kernel, args: &[Arg<'_>]) -> Result<()> {
    shapes(kernel, args.iter().map(|arg| arg.shape))?;
    if kernel.context().raw_context().checks_all { strict::check(kernel, args) } else { Ok(()) }
}

#[inline]
pub(super) fn shapes(kernel: &Kernel, args: impl ExactSizeIterator<Item = Shape>) -> Result<()> {
    let Some(params) = kernel.known_params() else { return Ok(()) };
    let (wanted, given) = (params.len(), args.len());
    if wanted != given {
        bail!(ArgumentMismatch, "the kernel takes {wanted} arguments, and got {given}");
    }
    for (index, (param, arg)) in params.iter().zip(args).enumerate() {
        let kinds = [param.kind(), arg.kind];
        let kinds_differ = kinds[0] != kinds[1] && !kinds.contains(&ParamKind::Unknown);
        if param.size() != arg.size || kinds_differ {
            return Err(mismatch(index, param, arg));
        }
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

/// Adds to `error` the rule that a refused launch breaks, if any. Older drivers have no error log
/// that would name the rule.
#[cold]
pub(super) fn explain(
    error: Error,
    context: &Context,
    kernel: &Kernel,
    config: LaunchConfig,
) -> Error {
    explain_with(error, || {
        let (function, bounds) = (kernel.function_in(context)?, kernel.launch_bounds(context)?);
        Ok(RefusedLaunch { context: context.raw_context(), function, config, bounds })
    })
}

/// As [`explain`], for a launch in a step. Its image is not at hand, so the rules that need that are left out.
pub(crate) fn explain_listed(
    error: Error,
    context: &RawContext,
    function: CUfunction,
    config: LaunchConfig,
) -> Error {
    let bounds = Some(LaunchBounds::default());
    explain_with(error, || Ok(RefusedLaunch { context, function, config, bounds }))
}

fn explain_with<'a>(error: Error, launch: impl FnOnce() -> Result<RefusedLaunch<'a>>) -> Error {
    let is_invalid = matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::InvalidLaunch);
    if error.code().is_none() || !is_invalid {
        return error;
    }
    let error = error.with_kind(ErrorKind::InvalidLaunch);
    match launch().ok().and_then(|launch| launch.broken_rule()) {
        Some(rule) => error.prefix(rule),
        None => error,
    }
}

/// The rule that a launch breaks, if any.
type Verdict = Result<Option<String>>;

struct RefusedLaunch<'a> {
    context: &'a RawContext,
    function: CUfunction,
    config: LaunchConfig,
    /// None if the kernel's image could not be read.
    bounds: Option<LaunchBounds>,
}

impl RefusedLaunch<'_> {
    /// Returns the first broken rule. If a driver query fails, only the check that made the query
    /// is skipped.
    fn broken_rule(&self) -> Option<String> {
        let checks: [fn(&Self) -> Verdict; 8] = [
            Self::block,
            Self::dimensions,
            Self::shared_memory,
            Self::cluster_shape,
            Self::cluster_size,
            Self::residency,
            Self::required_block,
            Self::unknown_bounds,
        ];
        checks.into_iter().find_map(|check| check(self).ok().flatten())
    }

    fn block(&self) -> Verdict {
        let (block, bounds) = (self.config.block(), self.bounds.unwrap_or_default());
        let threads = block.volume();
        // A CUDA 13 driver takes a block of one thread to mean the required block.
        if let Some(rule) = self.required_block()?.filter(|_| threads != 1) {
            return Ok(Some(rule));
        } else if threads == 0 {
            return Ok(Some(format!("the block {block} has no threads")));
        }
        let possible = u128::from(self.of_kernel(KernelAttribute::MAX_THREADS_PER_BLOCK)?);
        let declared = bounds.max_block.map(|size| Dim3::from(size).volume());
        let (limit, remedy) = match declared.filter(|&declared| declared <= possible) {
            Some(declared) => {
                (declared, "; its launch bounds (.maxntid) set that, so use fewer or raise them")
            }
            None if possible < self.of_device(DeviceAttribute::MAX_THREADS_PER_BLOCK)?.into() => {
                (possible, "; its registers or launch bounds set that, so use fewer or raise them")
            }
            None => (possible, ""),
        };
        Ok((threads > limit)
            .then(|| format!("the block has {threads} threads, and the limit is {limit}{remedy}")))
    }

    fn required_block(&self) -> Verdict {
        let block = self.config.block();
        let required = self.bounds.and_then(|bounds| bounds.required_block).map(Dim3::from);
        Ok(required.filter(|&required| required != block).map(|required| {
            format!("the block is {block}, and the kernel requires {required} by its .reqntid")
        }))
    }

    fn dimensions(&self) -> Verdict {
        use DeviceAttribute as A;
        let (block, grid) = (self.config.block(), self.config.grid());
        let shapes = [
            ("block", block, [A::MAX_BLOCK_DIM_X, A::MAX_BLOCK_DIM_Y, A::MAX_BLOCK_DIM_Z]),
            ("grid", grid, [A::MAX_GRID_DIM_X, A::MAX_GRID_DIM_Y, A::MAX_GRID_DIM_Z]),
        ];
        for (name, shape, limits) in shapes {
            let sizes = shape.to_array().into_iter();
            for ((size, limit), axis) in sizes.zip(limits).zip(['x', 'y', 'z']) {
                let limit = self.of_device(limit)?;
                if size > limit {
                    let rule = format!("the limit in {axis} is {limit}");
                    return Ok(Some(format!("the {name} {shape} is too large: {rule}")));
                }
            }
        }
        Ok(None)
    }

    fn shared_memory(&self) -> Verdict {
        let bytes = self.config.shared_bytes;
        let allowed = self.of_kernel(KernelAttribute::MAX_DYNAMIC_SHARED_MEMORY)?;
        let fixed = self.of_kernel(KernelAttribute::STATIC_SHARED_MEMORY)?;
        let total = self.of_device(DeviceAttribute::MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let possible = total.saturating_sub(fixed);
        Ok((bytes > allowed as usize).then(|| {
            format!(
                "the launch asks for {bytes} bytes of dynamic shared memory, and the limit is {allowed}; \
                 Kernel::set_max_dynamic_shared_memory raises that up to {possible}"
            )
        }))
    }

    fn cluster_shape(&self) -> Verdict {
        let (given, grid) = (self.config.attributes.cluster, self.config.grid());
        if given.is_some() && self.of_device(DeviceAttribute::CLUSTER_LAUNCH)? == 0 {
            return Ok(Some("clusters need compute capability 9.0".to_owned()));
        }
        let divides = |(blocks, size): (u32, u32)| size > 0 && blocks.is_multiple_of(size);
        Ok(match (given, self.required_cluster()?) {
            (Some(given), Some(required)) if given != required => Some(format!(
                "the cluster is {given}, and the kernel requires {required} by its \
                 .reqnctapercluster or its REQUIRED_CLUSTER attributes"
            )),
            (Some(cluster), _) | (_, Some(cluster)) => {
                (!grid.to_array().into_iter().zip(cluster.to_array()).all(divides))
                    .then(|| format!("the grid {grid} is not a whole number of clusters {cluster}"))
            }
            (None, None) => {
                (self.of_kernel(KernelAttribute::CLUSTER_SIZE_MUST_BE_SET)? != 0).then(|| {
                    "the kernel requires a cluster by its .explicitcluster: give one with \
                     LaunchConfig::cluster"
                        .to_owned()
                })
            }
        })
    }

    fn cluster_size(&self) -> Verdict {
        let Some(cluster) = self.cluster()? else { return Ok(None) };
        let blocks = cluster.volume();
        let declared = self.bounds.and_then(|bounds| bounds.max_cluster_blocks);
        if let Some(limit) = declared.filter(|&limit| blocks > limit.into()) {
            return Ok(Some(format!(
                "the cluster {cluster} has {blocks} blocks, and the kernel's .maxclusterrank limits it to {limit}"
            )));
        } else if blocks > PORTABLE_CLUSTER_BLOCKS
            && self.of_kernel(KernelAttribute::NON_PORTABLE_CLUSTER_SIZE_ALLOWED)? == 0
        {
            return Ok(Some(format!(
                "the cluster {cluster} has more than {PORTABLE_CLUSTER_BLOCKS} blocks; \
                 KernelAttribute::NON_PORTABLE_CLUSTER_SIZE_ALLOWED raises that as far as the device can"
            )));
        }
        let cu = self.context.enter()?;
        let limit: i32 = self.shape_alone().with_raw(std::ptr::null_mut(), |config| {
            // SAFETY: the function is live, and the pointers are to live values.
            out(|size| unsafe {
                call!(cu, cuOccupancyMaxPotentialClusterSize(size, self.function, config))
            })
        })?;
        Ok((limit > 0 && blocks > limit.unsigned_abs().into()).then(|| {
            format!("the cluster {cluster} has {blocks} blocks, and the limit for this kernel is {limit}")
        }))
    }

    fn residency(&self) -> Verdict {
        if !self.config.attributes.is_cooperative {
            return Ok(None);
        }
        let cu = self.context.enter()?;
        let raw = self.function;
        let (count, factor, note): (i32, u128, _) = match self.cluster()? {
            // A cluster must fit in one group of multiprocessors, which leaves some of them idle.
            Some(cluster) => {
                let config = self.shape_alone().cluster(cluster);
                let clusters = config.with_raw(std::ptr::null_mut(), |config| {
                    // SAFETY: the function is live, and the pointers are to live values.
                    out(|count| unsafe {
                        call!(cu, cuOccupancyMaxActiveClusters(count, raw, config))
                    })
                })?;
                (clusters, cluster.volume(), format!(", in clusters of {cluster}"))
            }
            None => {
                let threads = i32::try_from(self.config.block().volume()).unwrap_or(i32::MAX);
                let bytes = self.config.shared_bytes;
                // SAFETY: the function is live, and the pointer is to a live integer.
                let each = out(|n| unsafe {
                    call!(cu, cuOccupancyMaxActiveBlocksPerMultiprocessor(n, raw, threads, bytes))
                })?;
                (each, self.of_device(DeviceAttribute::MULTIPROCESSOR_COUNT)?.into(), String::new())
            }
        };
        let blocks = self.config.grid().volume();
        let most = u128::from(count.unsigned_abs()) * factor;
        Ok((most > 0 && blocks > most).then(|| {
            format!(
                "a cooperative launch has {blocks} blocks, and only {most} can be resident at once{note}"
            )
        }))
    }

    fn unknown_bounds(&self) -> Verdict {
        Ok(self.bounds.is_none().then(|| {
            "the launch may break the kernel's .reqntid or .maxclusterrank, which cudrive can read only \
             from an image that it loaded (a compressed fatbin needs the feature `decompress`)"
                .to_owned()
        }))
    }

    /// Returns the launch's cluster size, or else the size that the kernel requires.
    fn cluster(&self) -> Result<Option<Dim3>> {
        self.config.attributes.cluster.map_or_else(|| self.required_cluster(), |own| Ok(Some(own)))
    }

    fn required_cluster(&self) -> Result<Option<Dim3>> {
        let sizes = [
            self.of_kernel(KernelAttribute::REQUIRED_CLUSTER_WIDTH)?,
            self.of_kernel(KernelAttribute::REQUIRED_CLUSTER_HEIGHT)?,
            self.of_kernel(KernelAttribute::REQUIRED_CLUSTER_DEPTH)?,
        ];
        Ok((!sizes.contains(&0)).then(|| sizes.into()))
    }

    /// Returns the launch's grid, block and shared memory, without its attributes.
    fn shape_alone(&self) -> LaunchConfig {
        LaunchConfig::new(self.config.grid(), self.config.block())
            .shared_memory(self.config.shared_bytes)
    }

    fn of_device(&self, attribute: DeviceAttribute) -> Result<u32> {
        self.context.device.attribute(attribute).map(i32::unsigned_abs)
    }

    fn of_kernel(&self, attribute: KernelAttribute) -> Result<u32> {
        let cu = self.context.enter()?;
        let attribute = CUfunction_attribute(attribute.as_raw());
        // SAFETY: the function is live, and the pointer is to a live integer.
        out(|value| unsafe { call!(cu, cuFuncGetAttribute(value, attribute, self.function)) })
            .map(i32::unsigned_abs)
    }
}

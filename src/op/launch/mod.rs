//! Running a kernel.

mod arg;
mod attributes;
mod config;
mod signature;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

pub use self::arg::Arg;
pub(crate) use self::arg::{Shape, describe};
use self::attributes::Attributes;
pub use self::config::{Dim3, LaunchConfig};
pub(crate) use self::signature::{Signature, probe_params};
use super::resources::KernelUse;
use super::{CaptureSupport, Mode, NodeOp, NodeParams, Nodes, Op, OpInfo, Resources, Target};
use crate::alloc::Access;
use crate::base::{Result, Retained};
use crate::driver::{Current, RawContext, call, report, retry_once};
use crate::sync::HazardTracker;
use crate::sys::{CUDA_KERNEL_NODE_PARAMS, CUfunction, CUgraphNode, CUlaunchAttribute};

/// A kernel's form in one context.
pub(crate) struct Function<'a> {
    pub raw: CUfunction,
    pub signature: &'a Arc<Signature>,
    /// What a graph must keep for the code to stay loaded, and what unloading it waits for.
    pub library: Option<(&'a Retained, &'a HazardTracker)>,
}

pub(crate) struct Launch<'a> {
    function: Function<'a>,
    config: LaunchConfig,
    args: &'a [Arg<'a>],
    pointers: &'a [*mut c_void],
}

impl<'a> Launch<'a> {
    /// # Safety
    /// As for `Stream::launch_unchecked`, whenever the work runs. `pointers` point to the values of `args`.
    #[inline(always)]
    pub unsafe fn new(
        function: Function<'a>,
        config: LaunchConfig,
        args: &'a [Arg<'a>],
        pointers: &'a [*mut c_void],
    ) -> Self {
        Self { function, config, args, pointers }
    }
}

impl Op for Launch<'_> {
    #[inline(always)]
    fn info(&self) -> OpInfo {
        OpInfo::new("launch", CaptureSupport::AnyCapture, Nodes::One)
    }

    #[inline(always)]
    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        self.args.iter().filter_map(|arg| arg.access)
    }

    #[inline(always)]
    fn check(&self, context: &RawContext) -> Result<()> {
        let has_object = self.args.iter().any(|arg| arg.object.is_some());
        match !has_object
            && self.accesses().all(|access| access.region().is_always_visible_to(context))
        {
            true => Ok(()),
            false => check_each_visible(context, self.args),
        }
    }

    fn add_resources(&self, resources: &mut Resources) {
        let Function { raw, signature, library } = self.function;
        let padded = (0..self.args.len()).filter(|&index| self.args[index].is_padded).collect();
        resources.kernel =
            Some(KernelUse { signature: signature.clone(), function: raw.addr(), padded });
        resources.objects.extend(library.map(|(library, _)| library.clone()));
        let described = self.args.iter().filter_map(|arg| arg.object);
        resources.descriptions.extend(described.map(|(object, _)| object.clone()));
        resources.is_movable = true;
    }

    #[inline(always)]
    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        if let (Mode::Direct, Some((_, launches))) = (target.mode, self.function.library) {
            target.stream.note_need_of(launches);
        }
        let (cu, stream, raw, config) = (&*target.cu, target.raw(), self.function.raw, self.config);
        let ([gx, gy, gz], [bx, by, bz]) = (config.grid().to_array(), config.block().to_array());
        let (args, none) = (self.pointers.as_ptr().cast_mut(), std::ptr::null_mut());
        // SAFETY: the handles are live, and the driver only reads the arguments, before it returns. `new`'s
        // caller vouches for the rest.
        unsafe {
            if config.attributes.is_empty() {
                let shared = config.raw_shared_bytes();
                call!(cu, cuLaunchKernel(raw, gx, gy, gz, bx, by, bz, shared, stream, args, none))
            } else {
                config
                    .with_raw(stream, |config| call!(cu, cuLaunchKernelEx(config, raw, args, none)))
            }
        }
    }
}

#[cold]
fn check_each_visible(context: &RawContext, args: &[Arg<'_>]) -> Result<()> {
    for (index, arg) in args.iter().enumerate() {
        if let Some(access) = arg.access {
            access.region().check_visible(context, format_args!("argument {index}"))?;
        }
        if let Some((_, own)) = arg.object {
            own.check_same(context, format_args!("argument {index}"))?;
        }
    }
    Ok(())
}

impl NodeOp for Launch<'_> {
    fn node_params(&self) -> Result<NodeParams> {
        let sizes = Vec::from_iter(self.args.iter().map(|arg| arg.shape.size));
        let mut bytes = Vec::with_capacity(sizes.iter().sum());
        for (pointer, &size) in self.pointers.iter().zip(&sizes) {
            // SAFETY: the argument's value has that many bytes, which are copied as perhaps uninitialised.
            bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(pointer.cast(), size) });
        }
        let args =
            OwnedArgs { sizes, bytes, has_padding: self.args.iter().any(|arg| arg.is_padded) };
        let function = self.function.raw.expose_provenance();
        Ok(NodeParams::Kernel(KernelParams { function, config: self.config, args }))
    }
}

#[derive(Clone, PartialEq)]
pub(crate) struct KernelParams {
    pub function: usize,
    pub config: LaunchConfig,
    args: OwnedArgs,
}

/// The values of a launch's arguments, end to end.
#[derive(Clone)]
struct OwnedArgs {
    sizes: Vec<usize>,
    bytes: Vec<MaybeUninit<u8>>,
    has_padding: bool,
}

/// Padding can't be compared, so arguments that have any equal no others.
impl PartialEq for OwnedArgs {
    fn eq(&self, other: &Self) -> bool {
        // SAFETY: this is used only on arguments with no padding, all of whose bytes are initialised.
        let values = |args: &Self| unsafe {
            std::slice::from_raw_parts(args.bytes.as_ptr().cast::<u8>(), args.bytes.len())
        };
        !self.has_padding
            && !other.has_padding
            && self.sizes == other.sizes
            && values(self) == values(other)
    }
}

impl KernelParams {
    /// Gives `action` the driver's form, which has no attributes and points to the stack.
    pub(super) fn with_raw<R>(&self, action: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> R) -> R {
        let OwnedArgs { sizes, bytes, .. } = &self.args;
        let starts = sizes.iter().scan(0, |next, size| Some(std::mem::replace(next, *next + size)));
        let mut pointers =
            Vec::from_iter(starts.map(|start| bytes[start..].as_ptr().cast_mut().cast()));
        let ([gx, gy, gz], [bx, by, bz]) =
            (self.config.grid().to_array(), self.config.block().to_array());
        action(&CUDA_KERNEL_NODE_PARAMS {
            func: std::ptr::with_exposed_provenance_mut(self.function),
            gridDimX: gx,
            gridDimY: gy,
            gridDimZ: gz,
            blockDimX: bx,
            blockDimY: by,
            blockDimZ: bz,
            sharedMemBytes: self.config.raw_shared_bytes(),
            kernelParams: pointers.as_mut_ptr(),
            ..Default::default()
        })
    }

    /// # Safety
    /// `node` was just made from these parameters, and its graph is locked.
    pub(super) unsafe fn finish_node(&self, cu: &Current, node: CUgraphNode) -> Result<()> {
        // SAFETY: as the caller promises. A node that is destroyed again was never handed out.
        unsafe {
            let set = |one: CUlaunchAttribute| {
                call!(cu, cuGraphKernelNodeSetAttribute(node, one.id, &one.value))
            };
            let destroy = || report(retry_once(|| call!(cu, cuGraphDestroyNode(node))));
            self.config.attributes.to_raw().try_for_each(set).inspect_err(|_| destroy())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::{Error, ErrorKind};
    use crate::image::ParamKind;

    fn owned(grid: u32, value: u32, is_padded: bool) -> NodeParams {
        let signature = Arc::new(Signature {
            name: String::new(),
            raw: Default::default(),
            function: Default::default(),
            params: Err(Error::new(ErrorKind::Unsupported, "")),
            required_block: Default::default(),
        });
        let function = Function { raw: std::ptr::null_mut(), signature: &signature, library: None };
        let args = [Arg::by_value(&value, ParamKind::Unknown, is_padded)];
        let pointers = [args[0].as_param(&0)];
        // SAFETY: it never runs.
        unsafe { Launch::new(function, LaunchConfig::new(grid, 1), &args, &pointers) }
            .node_params()
            .unwrap()
    }

    #[test]
    fn owned_lists_outlive_their_arguments_and_compare_by_value() {
        let step = |position| {
            vec![
                owned(1, 7, false),
                owned(1, position, false),
                owned(position, 7, false),
                owned(1, 7, true),
            ]
        };
        let same = |a: Vec<NodeParams>, b: Vec<NodeParams>| {
            Vec::from_iter(a.iter().zip(&b).map(|(a, b)| a == b))
        };
        assert_eq!(same(step(1), step(1)), [true, true, true, false]);
        assert_eq!(same(step(1), step(2)), [true, false, false, false]);
    }
}

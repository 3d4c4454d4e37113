//! Running a kernel.

mod arg;
mod attributes;
mod calls;
mod config;
mod signature;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

pub use self::arg::Arg;
pub(crate) use self::arg::{Element, Shape, describe};
pub(super) use self::attributes::Attributes;
pub use self::config::{Dim3, LaunchConfig};
pub(crate) use self::signature::{Signature, probe_params};
use super::resources::KernelUse;
use super::{
    CaptureSupport, Extents, Listable, Mode, NodeOp, NodeParams, Nodes, Op, OpInfo, Resources,
    Target,
};
use crate::alloc::Access;
use crate::base::{Result, Retained};
use crate::driver::RawContext;
use crate::sync::HazardTracker;
use crate::sys::{CUDA_KERNEL_NODE_PARAMS, CUfunction};

/// A kernel's form in one context.
pub(crate) struct Function<'a> {
    pub raw: CUfunction,
    pub signature: &'a Arc<Signature>,
    /// What a graph must keep for the code to stay loaded, and what unloading it waits for.
    pub library: Option<(&'a Retained, &'a HazardTracker)>,
}

pub(crate) struct Launch<'a> {
    pub(super) function: Function<'a>,
    pub(super) config: LaunchConfig,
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
        if args.iter().any(|arg| arg.is_inferred) {
            // The PTX is read now, while no lock is held.
            function.signature.is_written(0);
        }
        Self { function, config, args, pointers }
    }

    /// The bytes of each argument.
    pub(super) fn values(&self) -> impl Iterator<Item = &[MaybeUninit<u8>]> {
        self.pointers.iter().zip(self.args).map(|(pointer, arg)| {
            // SAFETY: the argument's value has that many bytes, which are taken as perhaps uninitialised.
            unsafe { std::slice::from_raw_parts(pointer.cast(), arg.shape.size) }
        })
    }

    pub(super) fn has_padding(&self) -> bool {
        self.args.iter().any(|arg| arg.is_padded)
    }
}

impl Op for Launch<'_> {
    #[inline(always)]
    fn info(&self) -> OpInfo {
        OpInfo::new("launch", CaptureSupport::AnyCapture, Nodes::One)
    }

    #[inline(always)]
    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        let signature = &**self.function.signature;
        self.args.iter().enumerate().filter_map(move |(index, arg)| arg.access_by(signature, index))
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
        // SAFETY: the handles are live, and `new`'s caller vouches for the rest.
        unsafe { self.config.launch(&target.cu, self.function.raw, self.pointers, target.raw()) }
    }

    #[inline(always)]
    fn as_listable(&self) -> Option<Listable<'_>> {
        Some(Listable::Launch(self))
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
        let bytes = self.values().flatten().copied().collect();
        let args = OwnedArgs { sizes, bytes, has_padding: self.has_padding() };
        let function = self.function.raw.expose_provenance();
        Ok(NodeParams::Kernel(KernelParams {
            function,
            config: self.config,
            args,
            extents: Extents::of(self.accesses()),
        }))
    }
}

#[derive(Clone, PartialEq)]
pub(crate) struct KernelParams {
    pub function: usize,
    pub config: LaunchConfig,
    args: OwnedArgs,
    extents: Extents,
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
        let pointers =
            Vec::from_iter(starts.map(|start| bytes[start..].as_ptr().cast_mut().cast()));
        let _told = self.extents.tell();
        action(
            &self.config.to_node(std::ptr::with_exposed_provenance_mut(self.function), &pointers),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::{ParamKind, ParamList};

    fn owned(grid: u32, value: u32, is_padded: bool) -> NodeParams {
        let (raw, function) = Default::default();
        let signature =
            Arc::new(Signature::new(String::new(), raw, function, Ok(ParamList::new(Vec::new()))));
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

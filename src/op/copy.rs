//! Copies between buffers.

use std::collections::HashMap;

use super::{
    CaptureSupport, Listable, Mode, Move, NodeOp, NodeParams, Nodes, Op, OpInfo, Resources, Source,
    Target,
};
use crate::alloc::Access;
use crate::base::{AccessKind, ErrorKind, RangeMap, Result, bail};
use crate::driver::{RawContext, call};
use crate::sync::Cut;
use crate::sys::{CUDA_MEMCPY3D, CUcontext, CUmemcpyAttributes, CUmemcpySrcAccessOrder};

const COPY: OpInfo = OpInfo::new("copy", CaptureSupport::AnyCapture, Nodes::One);
const PEER_COPY: OpInfo =
    OpInfo::not_capturable("copy between GPUs", "enable peer access, or copy before or after it");

pub(crate) struct LinearCopy<'a> {
    from: Access<'a>,
    to: Access<'a>,
    /// The contexts of the two sides, if the stream can't address both.
    between: Option<[CUcontext; 2]>,
}

impl<'a> LinearCopy<'a> {
    /// `from` is read and `to` is written.
    #[inline]
    pub fn new(from: Access<'a>, to: Access<'a>) -> Result<Self> {
        assert_eq!(from.bytes(), to.bytes());
        check_apart(from, to).map(|()| Self { from, to, between: None })
    }

    /// Lets it copy between GPUs where `context` can't address both sides.
    #[inline]
    pub fn or_between_gpus(mut self, context: &RawContext) -> Self {
        let [from, to] = [self.from.region(), self.to.region()];
        if !(from.is_visible_to(context) && to.is_visible_to(context)) {
            let contexts = from.device_context().zip(to.device_context());
            self.between = contexts.map(|(from, to)| [from.raw(), to.raw()]);
        }
        self
    }
}

impl Op for LinearCopy<'_> {
    const CUT: Option<Cut> = Some(Cut::Transfer);

    fn info(&self) -> OpInfo {
        match self.between {
            None => COPY,
            Some(_) => PEER_COPY,
        }
    }

    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        [self.from, self.to].into_iter()
    }

    fn is_empty(&self) -> bool {
        !self.from.has_bytes()
    }

    fn check(&self, context: &RawContext) -> Result<()> {
        if self.between.is_some() { Ok(()) } else { check_visible(context, self.from, self.to) }
    }

    fn add_resources(&self, resources: &mut Resources) {
        resources.is_movable = true;
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        let (from, to, bytes) = (self.from.address(), self.to.address(), self.from.bytes());
        // SAFETY: both ranges lie in live regions, of those contexts, and do not overlap.
        unsafe {
            match self.between {
                None => target.copy(to, from, bytes),
                Some([source, sink]) => {
                    call!(target.cu, cuMemcpyPeerAsync(to, sink, from, source, bytes, target.raw()))
                }
            }
        }
    }

    fn as_listable(&self) -> Option<Listable<'_>> {
        Some(Listable::Move(Move { from: Source::Buffer(self.from), to: self.to }))
    }
}

impl NodeOp for LinearCopy<'_> {
    fn node_params(&self) -> Result<NodeParams> {
        Ok(NodeParams::Copy {
            to: self.to.address(),
            from: self.from.address(),
            bytes: self.from.bytes(),
        })
    }
}

/// A copy in two or three dimensions, or from or to an array.
pub(crate) struct BoxCopy<'a> {
    from: Access<'a>,
    to: Access<'a>,
    params: &'a CUDA_MEMCPY3D,
}

impl<'a> BoxCopy<'a> {
    /// # Safety
    /// `params` reads only within `from`, and writes only within `to`.
    pub unsafe fn new(from: Access<'a>, to: Access<'a>, params: &'a CUDA_MEMCPY3D) -> Result<Self> {
        check_apart(from, to).map(|()| Self { from, to, params })
    }
}

impl Op for BoxCopy<'_> {
    const CUT: Option<Cut> = Some(Cut::Transfer);

    fn info(&self) -> OpInfo {
        COPY
    }

    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        [self.from, self.to].into_iter()
    }

    fn check(&self, context: &RawContext) -> Result<()> {
        check_visible(context, self.from, self.to)
    }

    fn add_resources(&self, resources: &mut Resources) {
        resources.is_movable = true;
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        // SAFETY: the box lies within the accesses.
        unsafe { call!(target.cu, cuMemcpy3DAsync_v2(self.params, target.raw())) }
    }
}

/// Copies in no order, each a source and a destination.
pub(crate) struct CopyBatch<'a>(Vec<[Access<'a>; 2]>);

impl<'a> CopyBatch<'a> {
    pub fn new(copies: Vec<LinearCopy<'a>>) -> Result<Self> {
        let copies = copies.iter().filter(|copy| !copy.is_empty());
        let pairs = Vec::from_iter(copies.map(|copy| [copy.from, copy.to]));
        if have_overlap(pairs.iter().map(|pair| pair[1]).chain(pairs.iter().map(|pair| pair[0]))) {
            bail!(InvalidInput, "a destination of the batch overlaps another of its views");
        }
        Ok(Self(pairs))
    }
}

/// Whether any access overlaps a write that comes before it.
pub(crate) fn have_overlap<'a>(mut accesses: impl Iterator<Item = Access<'a>>) -> bool {
    let mut written = HashMap::<usize, RangeMap<()>>::new();
    accesses.any(|access| {
        let written = written.entry(access.region_key()).or_default();
        let overlaps = written.overlapping(access.range).next().is_some();
        if access.kind == AccessKind::Write {
            written.set(access.range, Some(()));
        }
        overlaps
    })
}

impl Op for CopyBatch<'_> {
    const CUT: Option<Cut> = Some(Cut::Transfer);

    fn info(&self) -> OpInfo {
        OpInfo { nodes: Nodes::Several, ..COPY }
    }

    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        self.0.as_flattened().iter().copied()
    }

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        if target.mode == Mode::Direct && !target.stream.clock.is_legacy() {
            match copy_at_once(target, &self.0) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::DriverTooOld | ErrorKind::Unsupported) => {
                }
                result => return result,
            }
        }
        let mut copies = self.0.iter().map(|&[from, to]| LinearCopy { from, to, between: None });
        copies.try_for_each(|mut copy| copy.enqueue(target))
    }
}

fn copy_at_once(target: &Target<'_>, pairs: &[[Access<'_>; 2]]) -> Result<()> {
    let [mut from, mut to] =
        [0, 1].map(|side| Vec::from_iter(pairs.iter().map(|pair| pair[side].address())));
    let mut sizes: Vec<usize> = pairs.iter().map(|pair| pair[0].bytes()).collect();
    let in_order = CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
    let order = &mut CUmemcpyAttributes { srcAccessOrder: in_order, ..Default::default() };
    let (to, from, sizes) = (to.as_mut_ptr(), from.as_mut_ptr(), sizes.as_mut_ptr());
    let (cu, count, stream) = (&target.cu, pairs.len(), target.raw());
    // SAFETY: each array has an entry for each pair, and the one set of attributes is for them all.
    unsafe {
        call!(cu, cuMemcpyBatchAsync(to, from, sizes, count, order, &mut 0, 1, &mut 0, stream))
    }
}

#[inline]
fn check_visible(context: &RawContext, from: Access<'_>, to: Access<'_>) -> Result<()> {
    from.region().check_visible(context, "the source")?;
    to.region().check_visible(context, "the destination")
}

#[inline]
fn check_apart(from: Access<'_>, to: Access<'_>) -> Result<()> {
    if from.region_key() == to.region_key() && from.range.overlaps(to.range) {
        bail!(InvalidInput, "the source and the destination of a copy overlap");
    }
    Ok(())
}

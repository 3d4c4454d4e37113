//! Setting every element of a buffer.

use super::{
    CaptureSupport, Listable, Move, NodeOp, NodeParams, Nodes, Op, OpInfo, Resources, Source,
    Target,
};
use crate::alloc::Access;
use crate::base::{Result, error};
use crate::driver::call;
use crate::sync::Cut;
use crate::sys::CUDA_MEMSET_NODE_PARAMS;

pub(crate) struct Fill<'a> {
    destination: Access<'a>,
    element: &'a [u8],
    /// The one memset that does it all, if the element's bytes repeat every 1, 2 or 4.
    memset: Option<Memset>,
}

/// Sets `count` words of `word_bytes` each.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Memset {
    address: u64,
    count: usize,
    value: u32,
    word_bytes: usize,
}

impl<'a> Fill<'a> {
    /// `destination` is written, and is a whole number of `element`s.
    pub fn new(destination: Access<'a>, element: &'a [u8]) -> Self {
        let start = destination.address();
        // The widest, so that a node keeps its shape when only its value changes.
        let mut words = word_widths(start, element).filter_map(|width| element.get(..width));
        let word = words.find(|word| element.chunks(word.len()).all(|other| other == *word));
        let memset = word.map(|word| Memset::new(start, word, destination.bytes() / word.len()));
        Self { destination, element, memset }
    }
}

/// The sizes of word, widest first, that the driver fills with and that elements from `start` on consist of.
fn word_widths(start: u64, element: &[u8]) -> impl Iterator<Item = usize> {
    [4, 2, 1].into_iter().filter(move |&width| {
        element.len().is_multiple_of(width) && start.is_multiple_of(width as u64)
    })
}

impl Op for Fill<'_> {
    const CUT: Option<Cut> = Some(Cut::Transfer);

    fn info(&self) -> OpInfo {
        let nodes = if self.memset.is_some() { Nodes::One } else { Nodes::Several };
        OpInfo::new("fill", CaptureSupport::AnyCapture, nodes)
    }

    fn accesses(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        std::iter::once(self.destination)
    }

    fn is_empty(&self) -> bool {
        !self.destination.has_bytes()
    }

    fn add_resources(&self, resources: &mut Resources) {
        resources.is_movable = true;
    }

    fn enqueue(&mut self, target: &mut Target<'_>) -> Result<()> {
        if let Some(memset) = self.memset {
            // SAFETY: these words are the destination.
            return unsafe { memset.enqueue(target) };
        }
        let (start, bytes) = (self.destination.address(), self.destination.bytes());
        let width = word_widths(start, self.element).next().unwrap_or(1);
        for (word, address) in self.element.chunks(width).zip((start..).step_by(width)) {
            // SAFETY: this word is in the destination's first element.
            unsafe { Memset::new(address, word, 1).enqueue(target) }?;
        }
        let mut filled = self.element.len();
        while filled < bytes {
            let more = filled.min(bytes - filled);
            // SAFETY: both ranges lie in the destination, and do not overlap.
            unsafe { target.copy(start + filled as u64, start, more) }?;
            filled += more;
        }
        Ok(())
    }

    fn as_listable(&self) -> Option<Listable<'_>> {
        Some(Listable::Move(Move { from: Source::Element(self.element), to: self.destination }))
    }
}

impl NodeOp for Fill<'_> {
    fn node_params(&self) -> Result<NodeParams> {
        self.memset.map(NodeParams::Fill).ok_or_else(|| {
            error!(
                InvalidInput,
                "one node can only fill with a value whose bytes repeat every 1, 2 or 4: launch a kernel, \
                 or copy from a filled buffer"
            )
        })
    }
}

impl Memset {
    fn new(address: u64, word: &[u8], count: usize) -> Self {
        let value = word.iter().rev().fold(0, |value, &byte| value << 8 | u32::from(byte));
        Self { address, count, value, word_bytes: word.len() }
    }

    pub fn to_raw(self) -> CUDA_MEMSET_NODE_PARAMS {
        let (dst, width, value, size) = (self.address, self.count, self.value, self.word_bytes);
        CUDA_MEMSET_NODE_PARAMS { dst, pitch: 0, value, elementSize: size as u32, width, height: 1 }
    }

    /// # Safety
    /// The words are aligned, and the operation writes them.
    unsafe fn enqueue(self, target: &Target<'_>) -> Result<()> {
        let Self { address, count, value, word_bytes } = self;
        // SAFETY: as the caller promises.
        unsafe {
            match word_bytes {
                4 => call!(target.cu, cuMemsetD32Async(address, value, count, target.raw())),
                2 => call!(target.cu, cuMemsetD16Async(address, value as u16, count, target.raw())),
                _ => call!(target.cu, cuMemsetD8Async(address, value as u8, count, target.raw())),
            }
        }
    }
}

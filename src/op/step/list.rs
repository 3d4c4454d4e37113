//! Operations that own their arguments, in order. A list keeps no buffer and no library alive.

use std::ffi::c_void;
use std::hash::{Hash, Hasher};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;

use super::{CapturedWork, SingleGraphs};
use crate::base::{Error, Result, WordHasher};
use crate::driver::{Current, RawContext};
use crate::op::{Extents, Launch, LaunchConfig, Signature};
use crate::sync::{LockedClock, StreamClock};
use crate::sys::CUfunction;

/// A shorter chunk costs more launches of graphs, and a longer one keeps the device waiting.
const SHORTEST_CHUNK: usize = 20;
const LONGEST_CHUNK: usize = 128;
/// One mark in 32 is below this.
const LOW_MARK: u64 = u64::MAX / 32;

/// Adds to the driver's refusal of a launch the rule that the launch breaks.
pub(crate) type Explain = fn(Error, &RawContext, CUfunction, LaunchConfig) -> Error;

#[derive(Default)]
pub(crate) struct OpList {
    pub(super) items: Vec<Item>,
    /// The launches' arguments, each padded with zeros to whole words.
    words: Vec<MaybeUninit<u64>>,
    /// Where each argument starts in `words`.
    starts: Vec<usize>,
    /// For each item, a hash of the last four kernels' names.
    marks: Vec<u64>,
    shape: WordHasher,
}

pub(super) enum Item {
    Launch(ListedLaunch),
    Captured(Arc<CapturedWork>),
}

pub(super) struct ListedLaunch {
    /// Tells the kernel from one that is loaded later and gets the same handle.
    signature: Arc<Signature>,
    settings: u64,
    function: usize,
    pub config: LaunchConfig,
    words: Range<usize>,
    args: Range<usize>,
    has_padding: bool,
    pub extents: Extents,
}

impl ListedLaunch {
    pub fn function(&self) -> CUfunction {
        std::ptr::with_exposed_provenance_mut(self.function)
    }

    /// All that a patch can't change. The driver checks that a cooperative grid fits only when it makes the node.
    fn shape(&self) -> impl PartialEq + Hash + use<> {
        let attributes = self.config.attributes;
        let kernel = (Arc::as_ptr(&self.signature).addr(), self.settings, self.function);
        let fixed = attributes.is_cooperative.then_some(self.config);
        (kernel, self.words.len(), (!attributes.is_empty()).then_some((attributes, fixed)))
    }
}

impl OpList {
    #[inline]
    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn clear(&mut self) {
        self.items.clear();
        self.words.clear();
        self.starts.clear();
        self.marks.clear();
        self.shape = WordHasher::default();
    }

    /// Notes that `stream` needs the launch's library, whose unloading then flushes the list.
    pub fn push_launch(
        &mut self,
        launch: &Launch<'_>,
        extents: Extents,
        stream: &mut LockedClock<'_>,
    ) {
        let (first_word, first_arg) = (self.words.len(), self.starts.len());
        for value in launch.values() {
            let start = self.words.len();
            self.starts.push(start);
            self.words.resize(start + value.len().div_ceil(8), MaybeUninit::new(0));
            let to = self.words[start..].as_mut_ptr().cast();
            // SAFETY: the new words have room for the value, and may be uninitialised as it may.
            unsafe { value.as_ptr().copy_to_nonoverlapping(to, value.len()) };
        }
        let (function, signature) = (&launch.function, launch.function.signature);
        function.library.inspect(|(_, launches)| stream.note_need_of(launches));
        let listed = ListedLaunch {
            signature: signature.clone(),
            settings: signature.settings.hash(),
            function: function.raw.expose_provenance(),
            config: launch.config,
            words: first_word..self.words.len(),
            args: first_arg..self.starts.len(),
            has_padding: launch.has_padding(),
            extents,
        };
        listed.shape().hash(&mut self.shape);
        self.push(Item::Launch(listed), signature.name_hash);
    }

    /// The kernels of other code leave the ends of chunks where they are.
    pub fn push_captured(&mut self, work: Arc<CapturedWork>) {
        work.chain.hash(&mut self.shape);
        self.push(Item::Captured(work), 1);
    }

    fn push(&mut self, item: Item, name_hash: u64) {
        self.marks.push((self.marks.last().unwrap_or(&0) << 16) ^ name_hash);
        self.items.push(item);
    }

    /// Whether a chunk ends here. That hardly depends on where it began, so an added operation changes only its own chunk.
    #[inline]
    pub fn is_complete(&self) -> bool {
        let Some((&last, earlier)) = self.marks.split_last() else { return false };
        let last_few_are_from = |count: usize, least: u64| {
            earlier.len() >= count && earlier.iter().rev().take(count).all(|&mark| mark >= least)
        };
        match self.len() {
            LONGEST_CHUNK.. => true,
            _ if last < LOW_MARK && last_few_are_from(SHORTEST_CHUNK - 1, LOW_MARK) => true,
            // Kernels that repeat may have no low mark, or too many. Their least mark then serves.
            len => len >= LONGEST_CHUNK * 2 / 3 && last_few_are_from(LONGEST_CHUNK / 4, last),
        }
    }

    /// Equal for lists that one graph can serve.
    pub fn shape_hash(&self) -> u64 {
        self.shape.finish()
    }

    pub fn captured_count(&self) -> usize {
        self.items.iter().filter(|item| matches!(item, Item::Captured(_))).count()
    }

    /// Such work is last in its list.
    pub fn has_work_that_cannot_join(&self) -> bool {
        matches!(self.items.last(), Some(Item::Captured(work)) if !work.can_join())
    }

    /// The nodes of its graph, and the bytes of their arguments.
    pub(super) fn size(&self) -> (usize, usize) {
        let nodes = self.items.iter().map(|item| match item {
            Item::Launch(_) => 1,
            Item::Captured(work) => 1 + work.chain.as_ref().map_or(0, Vec::len),
        });
        (nodes.sum(), size_of_val(&self.words[..]))
    }

    /// Whether an item is sure to do what the one in its place in `other` does. None if no patch could make it so.
    pub(super) fn is_same_at(&self, index: usize, other: &Self) -> Option<bool> {
        match (&self.items[index], other.items.get(index)?) {
            (Item::Launch(own), Item::Launch(old)) if own.shape() == old.shape() => {
                let values = |list: &Self, launch: &ListedLaunch| {
                    let words = &list.words[launch.words.clone()];
                    // SAFETY: this is used only on arguments with no padding, all of whose bytes are initialised.
                    unsafe { std::slice::from_raw_parts(words.as_ptr().cast::<u64>(), words.len()) }
                };
                let is_comparable = !own.has_padding && !old.has_padding;
                Some(
                    is_comparable
                        && own.config == old.config
                        && own.extents == old.extents
                        && values(self, own) == values(other, old),
                )
            }
            (Item::Captured(own), Item::Captured(old)) if own.chain == old.chain => {
                Some(Arc::ptr_eq(own, old))
            }
            _ => None,
        }
    }

    /// The `kernelParams` of all launches, which are valid until the list changes.
    pub(super) fn params(&self) -> Params {
        let pointer = |&start: &usize| self.words[start..].as_ptr().cast_mut().cast();
        Params(self.starts.iter().map(pointer).collect())
    }

    /// Enqueues each operation by itself, and gives the errors.
    ///
    /// # Safety
    /// The list is the stream's backlog, and `cu` has the stream's context in the relaxed capture mode.
    pub unsafe fn enqueue_each(
        &self,
        cu: &Current,
        stream: &Arc<StreamClock>,
        explain: Explain,
        singles: &mut SingleGraphs,
    ) -> Vec<Error> {
        let params = self.params();
        let enqueue = |item: &Item| match item {
            Item::Launch(launch) => {
                let (function, name) = (launch.function(), &launch.signature.name);
                let _told = launch.extents.tell();
                // SAFETY: the launch was sound when it was listed, and what it needs waits for the flush.
                unsafe { launch.config.launch(cu, function, params.of(launch), stream.raw()) }
                    .map_err(|error| explain(error, &stream.context, function, launch.config))
                    .map_err(|error| error.prefix(format_args!("cannot launch {name:?}")))
            }
            // SAFETY: as the caller promises.
            Item::Captured(work) => unsafe { singles.launch(cu, stream, work) }
                .map_err(|error| error.prefix("cannot launch what with_ptrs captured")),
        };
        self.items.iter().map(enqueue).filter_map(Result::err).collect()
    }
}

pub(super) struct Params(Vec<*mut c_void>);

impl Params {
    pub fn of(&self, launch: &ListedLaunch) -> &[*mut c_void] {
        &self.0[launch.args.clone()]
    }
}

//! Uses that repeat with each replay of an executable, and are noted only once.
//!
//! A replay would otherwise lock every region that it uses. Instead its *footprint* stands in the region's tracker,
//! and refers to the executable's latest launches. The first conflicting use by anything else turns the footprint
//! into ordinary uses and tells the executable, whose next replay is then ordered in the ordinary way.
//!
//! A footprint begins to stand after a launch that follows all that it conflicts with. The driver runs one
//! executable's launches in order, so later launches follow all that too, on any stream.

use std::sync::Arc;

use crate::base::{AccessKind, ByteRange, InlineVec, Mutex};
use crate::sync::{LockedClock, SyncPoint};

type Span = (ByteRange, AccessKind);

/// The bytes of one region that a replay writes and reads.
#[derive(Clone)]
pub(crate) enum Footprint {
    One(Span),
    /// The writes and then the reads, each sorted and apart.
    Many(Arc<[Span]>),
}

/// What one executable shares with the trackers in which its footprints stand.
#[derive(Default)]
pub(crate) struct Replays(Mutex<ReplayState>);

#[derive(Default)]
struct ReplayState {
    /// Together these follow every launch. There are two while a launch on another stream may yet fail.
    launches: InlineVec<SyncPoint>,
    /// The regions whose footprints no longer stand.
    ended: Vec<usize>,
}

pub(super) struct Standing {
    pub footprint: Footprint,
    pub replays: Arc<Replays>,
    /// Names the region to `replays`.
    pub key: usize,
}

/// Sorts the writes before the reads, since noting a write may cover a read.
fn place((range, kind): Span) -> (bool, usize) {
    (kind == AccessKind::Read, range.start)
}

impl Footprint {
    pub fn new(mut spans: Vec<Span>) -> Self {
        spans.sort_unstable_by_key(|&span| place(span));
        spans.dedup_by(|next, kept| {
            let merges = next.1 == kept.1 && next.0.touches(kept.0);
            kept.0 = if merges { kept.0.hull(next.0) } else { kept.0 };
            merges
        });
        let all = spans.clone();
        spans.retain(|&(range, kind)| {
            kind == AccessKind::Write
                || !first_over(&all, range, AccessKind::Write)
                    .is_some_and(|write| write.contains(range))
        });
        if let [only] = spans[..] { Self::One(only) } else { Self::Many(spans.into()) }
    }

    #[inline]
    fn spans(&self) -> &[Span] {
        match self {
            Self::One(only) => std::slice::from_ref(only),
            Self::Many(spans) => spans,
        }
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Span> + Clone {
        self.spans().iter().copied()
    }

    pub(super) fn conflicts_with(&self, range: ByteRange, kind: AccessKind) -> bool {
        kind.conflicting().iter().any(|&own| first_over(self.spans(), range, own).is_some())
    }
}

/// The first span of `kind` that overlaps `range`.
fn first_over(spans: &[Span], range: ByteRange, kind: AccessKind) -> Option<ByteRange> {
    let wanted = place((range, kind));
    let index = spans.partition_point(|&span| (place(span).0, span.0.end) <= wanted);
    spans.get(index).filter(|span| span.1 == kind && span.0.overlaps(range)).map(|span| span.0)
}

impl Replays {
    /// Notes a launch that is about to be enqueued, unless a footprint has stopped standing. Tells whether it did.
    pub fn begin_launch(&self, stream: &LockedClock<'_>) -> bool {
        let mut state = self.0.lock();
        if state.ended.is_empty() {
            state.launches.retain(|launch| !launch.is_on(stream.clock));
            state.launches.push(stream.clock.sync_point());
        }
        state.ended.is_empty()
    }

    /// That launch has been enqueued, and follows the earlier ones.
    pub fn end_launch(&self, stream: &LockedClock<'_>) {
        self.0.lock().launches.retain(|launch| launch.is_on(stream.clock));
    }

    /// The regions whose footprints have stopped standing since the last call.
    pub fn take_ended(&self) -> Vec<usize> {
        std::mem::take(&mut self.0.lock().ended)
    }

    /// Returns the launches that the footprint stood for.
    pub(super) fn end_standing(&self, key: usize) -> Vec<SyncPoint> {
        let mut state = self.0.lock();
        state.ended.push(key);
        Vec::from_iter(state.launches.iter().cloned())
    }
}

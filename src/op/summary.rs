//! What a whole replay uses: the bytes of each region, and the events.

use std::collections::HashMap;
use std::sync::Arc;

use super::event::EventUse;
use super::{EventState, Resources};
use crate::alloc::{Access, Buffer};
use crate::base::{AccessKind, ByteRange};
use crate::driver::process;
use crate::sync::{Footprint, LockedClock, Replays};

/// Footprints try to stand after the 2nd launch, the 4th, the 8th and so on, and in the end this often. So one that
/// is overturned before each launch costs little.
const LONGEST_BETWEEN_TRIES: u64 = 1024;

#[derive(Default)]
pub(crate) struct ReplaySummary {
    /// A buffer and the footprint for each region. The first `standing` of them stand, and need no ordering.
    footprints: Vec<(Buffer, Footprint)>,
    standing: usize,
    /// Apart from the footprints, so that a replay reads little memory.
    regions: HashMap<usize, RegionUses>,
    /// The regions whose footprints are out of date.
    stale: Vec<usize>,
    replays: Arc<Replays>,
    launches: u64,
    /// By address.
    pub(super) events: HashMap<usize, EventUses>,
    pub waits_for_a_value: bool,
}

struct RegionUses {
    /// The region's place in `footprints`.
    position: usize,
    /// How many nodes make each access.
    counts: HashMap<(ByteRange, AccessKind), usize>,
    is_stale: bool,
}

pub(super) struct EventUses {
    pub event: Arc<EventState>,
    pub is_recorded: bool,
    pub is_awaited: bool,
}

impl ReplaySummary {
    pub fn add(&mut self, resources: &Resources) {
        for access in resources.accesses() {
            let region = self.regions.entry(access.region_key()).or_insert_with(|| {
                self.footprints
                    .push((access.to_buffer(), Footprint::One((access.range, access.kind))));
                RegionUses {
                    position: self.footprints.len() - 1,
                    counts: HashMap::new(),
                    is_stale: false,
                }
            });
            let count = region.counts.entry((access.range, access.kind)).or_default();
            *count += 1;
            if *count == 1 && region.counts.len() > 1 {
                self.note_stale(access.region_key());
            }
        }
        self.waits_for_a_value |= resources.waits_for_a_value;
        if let Some(EventUse { event, is_recorded }) = &resources.event {
            let unused = EventUses { event: event.clone(), is_recorded: false, is_awaited: false };
            let uses = self.events.entry(Arc::as_ptr(event).addr()).or_insert(unused);
            uses.is_recorded |= is_recorded;
            uses.is_awaited |= !is_recorded;
        }
    }

    /// Undoes an `add` of work that has no event.
    pub fn remove(&mut self, resources: &Resources) {
        for access in resources.accesses() {
            let (key, span) = (access.region_key(), (access.range, access.kind));
            let counts = &mut self.regions.get_mut(&key).expect("it was added").counts;
            match counts.remove(&span) {
                Some(count @ 2..) => _ = counts.insert(span, count - 1),
                _ if counts.is_empty() => {
                    self.end_standing(key);
                    self.swap(self.regions[&key].position, self.footprints.len() - 1);
                    self.footprints.pop();
                    self.regions.remove(&key);
                }
                _ => self.note_stale(key),
            }
        }
    }

    /// Call before each launch.
    #[inline]
    pub fn refresh(&mut self) {
        if self.standing > 0 {
            self.replays.take_ended().into_iter().for_each(|key| self.note_ordinary(key));
        }
        while let Some(key) = self.stale.pop() {
            if let Some(region) = self.regions.get_mut(&key) {
                self.footprints[region.position].1 =
                    Footprint::new(region.counts.keys().copied().collect());
                region.is_stale = false;
            }
        }
    }

    /// The accesses of the footprints that do not stand.
    #[inline]
    pub(super) fn accesses_to_order(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        self.footprints[self.standing..].iter().flat_map(|(buffer, footprint)| {
            footprint.iter().map(move |(range, kind)| Access { buffer, range, kind })
        })
    }

    /// Tells whether the launch may go ahead. It may not if a footprint has stopped standing since the refresh.
    pub(super) fn begin_launch(&self, stream: &LockedClock<'_>) -> bool {
        self.standing == 0 || self.replays.begin_launch(stream)
    }

    /// Call once the launch is enqueued.
    pub(super) fn end_launch(&mut self, stream: &LockedClock<'_>) {
        self.launches += 1;
        let is_try = self.launches > 1
            && (self.launches.is_power_of_two()
                || self.launches.is_multiple_of(LONGEST_BETWEEN_TRIES));
        if self.standing == 0 && is_try {
            // Whatever ended while none stood is ordinary already.
            self.replays.take_ended();
            self.replays.begin_launch(stream);
        }
        if self.standing > 0 || is_try {
            self.replays.end_launch(stream);
        }
        for position in (self.standing..self.footprints.len()).take_while(|_| is_try) {
            let (buffer, footprint) = &self.footprints[position];
            if buffer.region().hazards.let_stand(
                footprint,
                &self.replays,
                buffer.region_key(),
                stream,
            ) {
                self.swap(position, self.standing);
                self.standing += 1;
            }
        }
    }

    fn note_stale(&mut self, key: usize) {
        self.end_standing(key);
        let region = self.regions.get_mut(&key).expect("it was added");
        if !std::mem::replace(&mut region.is_stale, true) {
            self.stale.push(key);
        }
    }

    fn end_standing(&mut self, key: usize) {
        let position = self.regions[&key].position;
        if position < self.standing {
            self.footprints[position].0.region().hazards.end_standing(&self.replays);
            self.note_ordinary(key);
        }
    }

    fn note_ordinary(&mut self, key: usize) {
        if let Some(position) = self.regions.get(&key).map(|region| region.position)
            && position < self.standing
        {
            self.standing -= 1;
            self.swap(position, self.standing);
        }
    }

    fn swap(&mut self, a: usize, b: usize) {
        self.footprints.swap(a, b);
        for position in [a, b] {
            let key = self.footprints[position].0.region_key();
            self.regions.get_mut(&key).expect("each footprint has a region").position = position;
        }
    }
}

impl Drop for ReplaySummary {
    fn drop(&mut self) {
        for (buffer, _) in self.footprints[..self.standing].iter().filter(|_| !process::is_forked())
        {
            buffer.region().hazards.end_standing(&self.replays);
        }
    }
}

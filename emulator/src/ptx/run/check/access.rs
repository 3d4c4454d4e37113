//! Checking one load or store: its bounds, its races and its undefined bits.

use super::order::Signal;
use super::races::Access;
use super::{Mistake, Shadow, Target};
use crate::ReportKind;
use crate::ptx::Space;
use crate::ptx::run::memory::{Location, Manner, Pointer, Value};
use crate::ptx::run::thread::Step;

pub fn shared_key(place: usize, index: usize) -> u64 {
    (place as u64) << 32 | index as u64
}

impl Step<'_, '_> {
    /// Gives the shadow of `bits`, which have just been loaded.
    pub fn check_load(
        &mut self,
        at: Pointer,
        location: Location,
        size: usize,
        manner: Manner,
        bits: u64,
    ) -> Shadow {
        self.check_bounds(at, location, size, false);
        self.check_order(at, location, size, self.access(manner, false, false));
        let mut shadow = match location {
            Location::Shared { place, index } => {
                Shadow::read(&self.checker().marks[place][index..][..size])
            }
            Location::Local(index) => Shadow::read(&self.thread.marks[index..][..size]),
            Location::Global(_) => {
                Shadow::default().with_bits(self.memory.undefined_bits(at.address, size))
            }
            Location::Param | Location::Workspace => Shadow::default(),
        };
        if let (Location::Param, 8) = (location, size) {
            let view = self.launch.extents.iter().position(|extent| extent.address == bits);
            shadow.notes.target =
                view.and_then(|index| index.try_into().ok()).map_or(Target::None, Target::View);
        }
        if shadow.is_undefined() && shadow.notes.origin == 0 {
            let source = |step: &Self| {
                format!("a read of uninitialised memory, {}", step.name_bytes(at.address, location))
            };
            return self.undefined_from(shadow.undefined, source);
        }
        shadow
    }

    /// `value` has just been stored. It `is_unchanged` if the bytes had it before.
    pub fn check_store(
        &mut self,
        at: Pointer,
        location: Location,
        size: usize,
        manner: Manner,
        value: Value,
        is_unchanged: bool,
    ) {
        self.check_bounds(at, location, size, true);
        self.check_order(at, location, size, self.access(manner, true, is_unchanged));
        let shadow = value.shadow.field(0, 8 * size as u32);
        match location {
            Location::Shared { place, index } => {
                shadow.write(&mut self.checker().marks[place][index..][..size])
            }
            Location::Local(index) => shadow.write(&mut self.thread.marks[index..][..size]),
            // A result counts as defined once it has been reported, so that one mistake has one report.
            Location::Global(_) if shadow.notes.is_computed => {
                self.check_defined(shadow, "goes into a result in global memory");
                self.memory.set_undefined_bits(at.address, size, 0);
            }
            Location::Global(_) => {
                self.memory.set_undefined_bits(at.address, size, shadow.undefined)
            }
            Location::Param | Location::Workspace => {}
        }
    }

    fn access(&self, manner: Manner, is_write: bool, is_repeat: bool) -> Access {
        let time = self.block.checker.as_ref().map_or(0, |checker| checker.clock.now);
        Access {
            thread: self.id(),
            time,
            site: self.thread.site(),
            manner,
            is_write,
            is_repeat,
            bytes: 0,
        }
    }

    fn check_order(&mut self, at: Pointer, location: Location, size: usize, access: Access) {
        let (Some(checker), order) = (&mut self.block.checker, &mut self.thread.order) else {
            return;
        };
        let (words, key) = match location {
            Location::Shared { place, index } => (&mut checker.shared, shared_key(place, index)),
            Location::Global(host_address) => (&mut checker.global, host_address as u64),
            Location::Workspace => (&mut checker.global, at.address),
            Location::Local(_) | Location::Param => return,
        };
        if access.is_write && access.manner != Manner::Plain && !order.for_block.is_empty() {
            words.signals.entry(key).or_insert_with(Signal::default).send(access.thread, order);
        } else if !access.is_write && access.manner.observes() && !words.signals.is_empty() {
            words.signals.get(&key).inspect(|signal| signal.receive(access.thread, order));
        }
        let follows = |other: &Access| {
            other.thread == access.thread
                || checker.clock.covers(&order.known, other.thread, other.time)
        };
        let Some(earlier) = words.add(key, size, access, follows) else { return };
        let sites = [earlier.site.min(access.site), earlier.site.max(access.site)];
        self.report_once(Mistake::Race(sites), ReportKind::Race, |step| {
            let [first, second] = [earlier, access].map(|one| step.name_access(&one));
            format!(
                "nothing orders {first}, and {second}, {}",
                step.name_bytes(at.address, location)
            )
        });
    }

    fn check_bounds(&mut self, at: Pointer, location: Location, size: usize, is_write: bool) {
        let verb = if is_write { "a write" } else { "a read" };
        let is_within = |start: u64, bytes: usize, address: u64| {
            address >= start && address - start + size as u64 <= bytes as u64
        };
        match (at.target, location) {
            (Target::View(view), Location::Global(_)) => {
                let start = self.launch.extents[usize::from(view)].address;
                // One buffer may be several arguments.
                let own = self.launch.extents.iter().filter(|extent| extent.address == start);
                let covering =
                    own.clone().filter(|extent| is_within(start, extent.bytes, at.address));
                let offset = at.address.wrapping_sub(start) as i64;
                match covering.map(|extent| extent.is_writable).max() {
                    None => {
                        let bytes = own.map(|extent| extent.bytes).max().unwrap_or(0);
                        self.report(ReportKind::OutOfBounds, |step| {
                            format!("{verb} of {size} bytes at offset {offset} lies outside the {bytes}-byte view that is {},", step.name_view(start))
                        });
                    }
                    Some(false) if is_write => self.report(ReportKind::ReadOnly, |step| {
                        format!(
                            "a write goes through {}, which was passed as & and not as &mut,",
                            step.name_view(start)
                        )
                    }),
                    Some(_) => {}
                }
            }
            (Target::Variable(number), Location::Shared { index, .. }) => {
                let (variable, start) = (
                    &self.launch.module.variables[usize::from(number)],
                    self.launch.addresses[usize::from(number)],
                );
                let bytes = if variable.space == Space::Shared {
                    variable.size
                } else {
                    self.launch.shared_bytes().saturating_sub(start as usize)
                };
                if !is_within(start, bytes, index as u64) {
                    let (name, offset) = (&variable.name, index as i64 - start as i64);
                    self.report(ReportKind::OutOfBounds, |_| {
                        format!("{verb} of {size} bytes at offset {offset} lies outside the {bytes}-byte shared variable `{name}`,")
                    });
                }
            }
            _ => {}
        }
    }
}

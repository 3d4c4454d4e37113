//! Words that streams write and wait on, and the order that this gives.

use std::collections::BTreeMap;
use std::sync::Arc;

use cudrive_sys::CUstreamWaitValue_flags as Comparison;

use super::queue::{Label, Op};
use super::{Clock, Place, State};

/// A value of 4 or 8 bytes, and where it is to be.
#[derive(Clone)]
pub(crate) struct Word {
    pub place: Place,
    pub bytes: usize,
    pub value: u64,
}

impl Word {
    pub(super) fn is_met_by(&self, found: u64, comparison: Comparison) -> bool {
        // This moves a word's highest bit to the sign, and drops all above it.
        let signed = |bits: u64| (bits << (64 - 8 * self.bytes)) as i64;
        match comparison {
            Comparison::CU_STREAM_WAIT_VALUE_EQ => found == self.value,
            Comparison::CU_STREAM_WAIT_VALUE_AND => found & self.value != 0,
            Comparison::CU_STREAM_WAIT_VALUE_NOR => signed(!(found | self.value)) != 0,
            _ => signed(found.wrapping_sub(self.value)) >= 0,
        }
    }
}

/// What comes before a value: these operations, and those that the host had waited for by this serial.
#[derive(Clone)]
pub(super) struct Signal {
    pub clock: Clock,
    serial: u64,
}

impl Signal {
    pub fn after(op: &Op) -> Self {
        Self { clock: op.end(), serial: op.knows_until }
    }
}

/// The last value that a stream wrote at each offset of a block.
pub(super) type Signals = BTreeMap<usize, (u64, Signal)>;

/// A wait that has ended. What follows the wait also follows the signal, which no clock could say beforehand.
pub(super) struct Handover {
    wait: Arc<Label>,
    signal: Signal,
}

impl State {
    /// Notes that `op` wrote `value` at `offset` in the block at `block`.
    pub(super) fn note_signal(&mut self, op: &Op, (block, offset): (u64, usize), value: u64) {
        let signal = Signal::after(op);
        self.memory
            .blocks
            .entry(block)
            .and_modify(|block| _ = block.signals.insert(offset, (value, signal)));
    }

    /// Notes that the wait `op` ended on `value`.
    pub(super) fn note_handover(&mut self, op: &Op, (block, offset): (u64, usize), value: u64) {
        let signal = match self.memory.blocks[&block].signals.get(&offset) {
            Some((written, signal)) if *written == value => signal.clone(),
            _ => self.host_signal(),
        };
        self.hand_over(op, signal);
    }

    /// The host signals after all that it has waited for.
    pub(super) fn host_signal(&self) -> Signal {
        Signal { clock: Clock::default(), serial: self.queues.next_serial() }
    }

    pub(super) fn hand_over(&mut self, wait: &Op, signal: Signal) {
        self.handovers.push(Handover { wait: wait.label.clone(), signal });
    }

    /// Adds to `op` what the waits before it have waited for.
    pub(super) fn apply_handovers(&mut self, op: &mut Op, oldest_serial: u64) {
        self.handovers.retain(|handover| !handover.wait.is_known_by(oldest_serial));
        for Handover { wait, signal } in self.handovers.iter().rev() {
            if op.follows(wait) {
                op.clock.join(&signal.clock);
                op.knows_until = op.knows_until.max(signal.serial);
            }
        }
    }

    /// The host has learnt that `clock` is reached, and so all that its waits have waited for.
    pub fn learn(&mut self, clock: &Clock) {
        self.queues.learn(clock);
        for Handover { wait, signal } in self.handovers.iter().rev() {
            if wait.is_known_by(self.queues.next_serial()) {
                self.queues.learn(&signal.clock);
            }
        }
    }
}

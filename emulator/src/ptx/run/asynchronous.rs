//! `cp.async` and `mbarrier`.
//!
//! A copy reads its source at once, and writes its destination only when the thread waits for it. Until then the
//! destination is undefined, so a missing wait shows.

use super::Outcome;
use super::memory::{Manner, Pointer, SHARED_WINDOW, Scope, Value, window_of};
use super::thread::{Step, malformed};
use crate::ptx::isa::{Mod, Type};
use crate::ptx::module::Instruction;

const WORD_BYTES: usize = 4;

/// A thread's unfinished copies, a word at a time.
#[derive(Default)]
pub(super) struct Copies {
    /// Each word, with the number of its group.
    words: Vec<(u64, Pointer, Value)>,
    /// The groups that have been committed.
    groups: u64,
}

/// The state of an `mbarrier`. A GPU's layout of it is private too.
#[derive(Clone, Copy)]
struct Barrier {
    phase: u64,
    expected: u64,
    pending: u64,
    /// Bytes that are still to arrive, modulo the field's size.
    transactions: u64,
}

impl Barrier {
    const FIELD_BITS: u32 = 21;
    const FIELD: u64 = (1 << Self::FIELD_BITS) - 1;

    fn unpack(bits: u64) -> Self {
        let [transactions, pending, expected, phase] =
            [0, 1, 2, 3].map(|index| bits >> (index * Self::FIELD_BITS) & Self::FIELD);
        Self { phase, expected, pending, transactions }
    }

    fn pack(self) -> u64 {
        [self.phase, self.expected, self.pending, self.transactions]
            .into_iter()
            .fold(0, |bits, field| bits << Self::FIELD_BITS | field & Self::FIELD)
    }

    fn settled(self) -> Self {
        let is_complete = (self.pending | self.transactions) & Self::FIELD == 0;
        if is_complete {
            Self { phase: self.phase ^ 1, pending: self.expected, ..self }
        } else {
            self
        }
    }
}

impl Step<'_, '_> {
    pub fn copy_asynchronously(&mut self, instruction: &Instruction) -> Outcome {
        let Instruction { mods, ref operands, .. } = *instruction;
        let operand = |index: usize| operands.get(index).ok_or_else(malformed);
        if mods.has(Mod::CommitGroup) {
            self.thread.copies.groups += 1;
            Ok(())
        } else if mods.has(Mod::WaitGroup) {
            self.finish_copies(
                self.thread.copies.groups.saturating_sub(self.read(operand(0)?, Type::U32)?),
            )
        } else if mods.has(Mod::WaitAll) {
            self.finish_copies(u64::MAX)
        } else if mods.has(Mod::Mbarrier) {
            self.finish_copies(u64::MAX)?;
            let (at, arrivals) =
                (self.pointer(operand(0)?, window_of(mods))?, u64::from(mods.has(Mod::Noinc)));
            self.update_barrier(at, |barrier| {
                barrier.pending = barrier.pending.wrapping_sub(arrivals)
            })
            .map(drop)
        } else {
            let size = self.read(operand(2)?, Type::U32)? as u32 as usize;
            let limit = operands.get(3).filter(|_| operands.len() > 4 || !mods.has(Mod::CacheHint));
            let taken = match limit.map(|limit| self.read(limit, Type::U32)).transpose()? {
                Some(ignores) if mods.has(Mod::IgnoreSource) => size * (!ignores & 1) as usize,
                Some(bytes) => size.min(bytes as u32 as usize),
                None => size,
            };
            if ![4, 8, 16].contains(&size) {
                return Err(malformed());
            }
            let to = self.pointer(operand(0)?, Some(SHARED_WINDOW))?.aligned(size)?;
            let from =
                if taken == 0 { to } else { self.pointer(operand(1)?, None)?.aligned(size)? };
            (0..size).step_by(WORD_BYTES).try_for_each(|offset| {
                self.begin_copy(to.plus(offset), from.plus(offset), taken.saturating_sub(offset))
            })
        }
    }

    /// The word gets up to `taken` bytes, and then zeros.
    fn begin_copy(&mut self, to: Pointer, from: Pointer, taken: usize) -> Outcome {
        let (step, mut word) = (if taken >= WORD_BYTES { WORD_BYTES } else { 1 }, Value::default());
        for offset in (0..taken.min(WORD_BYTES)).step_by(step) {
            word.insert(self.load(from.plus(offset), step, Manner::Plain)?, 8 * offset as u32);
        }
        let shadow =
            self.undefined_from(u64::MAX, |_| "a copy that has not been waited for".to_owned());
        // Unlike a fixed pattern, this does not make two different copies to one place look like a repeated store.
        self.store(
            to,
            WORD_BYTES,
            Value { bits: !word.bits, shadow: shadow.computed() },
            Manner::Plain,
        )?;
        self.thread.copies.words.push((self.thread.copies.groups, to, word));
        Ok(())
    }

    /// Finishes the copies of the first `groups` groups.
    fn finish_copies(&mut self, groups: u64) -> Outcome {
        let words = &mut self.thread.copies.words;
        let finished = Vec::from_iter(words.drain(..words.partition_point(|word| word.0 < groups)));
        finished
            .into_iter()
            .try_for_each(|(_, to, word)| self.store(to, WORD_BYTES, word, Manner::Plain))
    }

    /// Tells whether the thread has tested a barrier in vain, and so should give way.
    pub fn mbarrier(&mut self, instruction: &Instruction) -> Outcome<bool> {
        use Mod::{
            Arrive, ArriveDrop, CompleteTx, ExpectTx, Init, Inval, PendingCount, TestWait, TryWait,
        };
        let Instruction { mods, ref operands, .. } = *instruction;
        let operations = [
            Init,
            Inval,
            Arrive,
            ArriveDrop,
            ExpectTx,
            CompleteTx,
            TestWait,
            TryWait,
            PendingCount,
        ];
        let operation = mods.first_of(&operations).ok_or_else(malformed)?;
        let (result, rest) = operands
            .split_at(usize::from(!matches!(operation, Init | Inval | ExpectTx | CompleteTx)));
        let address = rest.first().ok_or_else(malformed)?;
        if operation == PendingCount {
            return self
                .assign(&result[0], Barrier::unpack(self.read(address, Type::U64)?).pending.into())
                .map(|()| false);
        }
        let (at, number) = (
            self.pointer(address, window_of(mods))?.aligned(8)?,
            rest.get(1).map_or(Ok(1), |number| self.read(number, Type::U64))?,
        );
        match operation {
            Init => self.store(
                at,
                8,
                Barrier { phase: 0, expected: number, pending: number, transactions: 0 }
                    .pack()
                    .into(),
                Manner::Plain,
            )?,
            Inval => {
                let shadow = self
                    .undefined_from(u64::MAX, |_| "a barrier that has been invalidated".to_owned());
                self.store(at, 8, Value { bits: 0, shadow }, Manner::Strong(Scope::Device))?;
            }
            TestWait | TryWait => {
                let awaited =
                    if mods.has(Mod::Parity) { number & 1 } else { Barrier::unpack(number).phase };
                let is_over =
                    self.read_barrier(at, Manner::Strong(Scope::Device))?.phase != awaited;
                return self.assign(&result[0], u64::from(is_over).into()).map(|()| !is_over);
            }
            _ => {
                let bytes = match operation {
                    CompleteTx => number.wrapping_neg(),
                    _ => number * u64::from(mods.has(ExpectTx)),
                };
                let arrivals = if mods.has(ExpectTx) || operation == CompleteTx {
                    result.len() as u64
                } else {
                    number
                };
                let before =
                    self.update_barrier(at, |barrier| {
                        barrier.transactions = barrier.transactions.wrapping_add(bytes);
                        barrier.pending = barrier.pending.wrapping_sub(arrivals);
                        barrier.expected = barrier
                            .expected
                            .wrapping_sub(if operation == ArriveDrop { arrivals } else { 0 });
                    })?;
                result.iter().try_for_each(|state| self.assign(state, before.pack().into()))?;
            }
        }
        Ok(false)
    }

    fn read_barrier(&mut self, at: Pointer, manner: Manner) -> Outcome<Barrier> {
        let Value { bits, shadow } = self.load(at, 8, manner)?;
        self.check_defined(shadow, "is a barrier");
        Ok(Barrier::unpack(bits))
    }

    /// Gives the barrier's state before the change.
    fn update_barrier(
        &mut self,
        at: Pointer,
        change: impl FnOnce(&mut Barrier),
    ) -> Outcome<Barrier> {
        self.fence(Scope::Device);
        let before = self.read_barrier(at, Manner::Reduce(Scope::Device))?;
        let mut after = before;
        change(&mut after);
        self.store(at, 8, after.settled().pack().into(), Manner::Reduce(Scope::Device))
            .map(|()| before)
    }
}

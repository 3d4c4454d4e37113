//! Stream-ordered writes of a word, and waits for a word's value.

use std::sync::Arc;

use bytemuck::Pod;

use super::{AsView, AsViewMut, DeviceView};
use crate::alloc::Access;
use crate::api::sealed::Sealed;
use crate::base::{AccessKind, bail};
use crate::driver::{Holds, process};
use crate::op::{WaitValue, WriteValue};
use crate::sys::CUstreamWaitValue_flags as Raw;
use crate::{Result, Stream};

/// A type that a stream can write or wait for: `u32` or `u64`.
pub trait Word: Pod + Into<u64> + Sealed {}

impl Sealed for u32 {}
impl Sealed for u64 {}
impl Word for u32 {}
impl Word for u64 {}

/// The condition that [`Stream::wait_value`] waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Until<T> {
    /// The word equals this value.
    Equal(T),
    /// The word has reached this value, as a counter that may wrap around: the signed difference
    /// `word - value` is not negative.
    Reached(T),
    /// The word has at least one of these bits set.
    AnyBit(T),
}

/// # Writing and waiting for values
impl Stream {
    /// Enqueues a write of `value` to `word`. The write happens after the work enqueued so far,
    /// once that work's writes are visible.
    ///
    /// Calls [`cuStreamWriteValue32`](crate::sys::Driver::cuStreamWriteValue32_v2) or
    /// [`cuStreamWriteValue64`](crate::sys::Driver::cuStreamWriteValue64_v2).
    ///
    /// # Errors
    /// Fails unless `word` has exactly one element. The driver refuses memory from a pool, so take
    /// the word from [`alloc_plain`](Self::alloc_plain) or from pinned memory.
    #[doc(alias = "cuStreamWriteValue32", alias = "cuStreamWriteValue64")]
    pub fn write_value<T: Word>(&self, word: &mut impl AsViewMut<T>, value: T) -> Result<()> {
        let word = self.word(word.as_view(), AccessKind::Write)?;
        self.0.submit(WriteValue { word, value: value.into() })
    }

    /// Makes this stream's later work wait until `word` meets the condition `until`.
    ///
    /// The wait follows earlier writes of the word. Later writes are not ordered after the wait,
    /// because they are what ends it. Nothing else knows of this dependency, so the writer must not
    /// wait for this stream's later work.
    ///
    /// If the value never arrives, the stream never continues. Until the stream continues, any call
    /// that synchronizes the whole device hangs. An allocation, a replay or a wait can make such a
    /// call when it frees dropped objects.
    ///
    /// Capturing this wait first waits for the earlier writes. In a replay, the wait follows only
    /// its own stream's work, so wait for any reset of the word before you replay.
    ///
    /// Calls [`cuStreamWaitValue32`](crate::sys::Driver::cuStreamWaitValue32_v2) or
    /// [`cuStreamWaitValue64`](crate::sys::Driver::cuStreamWaitValue64_v2).
    ///
    /// # Errors
    /// Fails unless `word` has exactly one element.
    ///
    /// # Examples
    /// ```no_run
    /// # let ctx = cudrive::Context::new(0)?;
    /// # let stream = ctx.create_stream()?;
    /// let mut flag = ctx.alloc_pinned::<u32>(1)?;
    /// stream.wait_value(&flag, cudrive::Until::Equal(1))?;
    /// flag.write()?[0] = 1; // the stream goes on
    /// # Ok::<(), cudrive::Error>(())
    /// ```
    #[doc(alias = "cuStreamWaitValue32", alias = "cuStreamWaitValue64")]
    pub fn wait_value<T: Word>(&self, word: &impl AsView<T>, until: Until<T>) -> Result<()> {
        let (value, flags) = match until {
            Until::Equal(value) => (value.into(), Raw::CU_STREAM_WAIT_VALUE_EQ.0),
            Until::Reached(value) => (value.into(), Raw::CU_STREAM_WAIT_VALUE_GEQ.0),
            Until::AnyBit(value) => (value.into(), Raw::CU_STREAM_WAIT_VALUE_AND.0),
        };
        let word = self.word(word.as_view(), AccessKind::Read)?;
        process::check_usable()?;
        word.region().keep_writes_out_of_steps();
        self.0.follow(WaitValue::INFO, &word.as_use().conflicts())?;
        let mut enqueued = None;
        self.0.submit(WaitValue { word, value, flags, enqueued: &mut enqueued })?;
        self.raw_context().drop_after(
            Vec::from_iter(enqueued),
            Arc::new(word.to_buffer()),
            Holds::NoMemory,
        );
        Ok(())
    }

    fn word<'a, T: Word>(&self, word: DeviceView<'a, T>, kind: AccessKind) -> Result<Access<'a>> {
        let len = word.len();
        if len != 1 {
            bail!(InvalidInput, "a value needs a view of one element, but this has {len}");
        }
        let access = word.access(kind);
        access.region().check_visible(self.raw_context(), "the word").map(|()| access)
    }
}

//! Writing a word in a stream's order, and holding a stream back until a word has a value.

use std::sync::Arc;

use bytemuck::Pod;

use super::{AsView, AsViewMut, DeviceView};
use crate::alloc::Access;
use crate::api::sealed::Sealed;
use crate::base::{AccessKind, error};
use crate::driver::process;
use crate::op::{WaitValue, WriteValue};
use crate::sys::CUstreamWaitValue_flags as Raw;
use crate::{Result, Stream};

/// `u32` or `u64`.
pub trait Word: Pod + Into<u64> + Sealed {}

impl Sealed for u32 {}
impl Sealed for u64 {}
impl Word for u32 {}
impl Word for u64 {}

/// What [`Stream::wait_value`] waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Until<T> {
    /// The word is this.
    Equal(T),
    /// The word has reached this, as a counter that may wrap around: their signed difference is not negative.
    Reached(T),
    /// The word has one of these bits set.
    AnyBit(T),
}

impl Stream {
    /// Sets `word`, which has one element, after the work queued so far and its writes are visible.
    ///
    /// The driver refuses a pool's memory: take the word from [`alloc_plain`](Self::alloc_plain) or pinned memory.
    #[doc(alias = "cuStreamWriteValue32", alias = "cuStreamWriteValue64")]
    pub fn write_value<T: Word>(&self, word: &mut impl AsViewMut<T>, value: T) -> Result<()> {
        let word = self.word(word.as_view(), AccessKind::Write)?;
        self.0.submit(WriteValue { word, value: value.into() })
    }

    /// Holds later work back until `word`, which has one element, is as `until` says.
    ///
    /// The wait follows earlier writes of the word, and later ones do not wait for it: they are what ends it.
    /// Nothing else knows of this order, so the writer must not wait for this stream's later work. If the
    /// value never comes, the stream never goes on. Until it does, a call that waits for the whole device
    /// hangs, and an allocation, replay or wait can make one when it frees what was dropped.
    ///
    /// A capture of it first waits for the earlier writes. A replay of it follows only its own stream's work,
    /// so wait for a reset of the word before replaying.
    ///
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
        self.0.follow(WaitValue::INFO, &word.as_use().conflicts())?;
        let mut enqueued = None;
        self.0.submit(WaitValue { word, value, flags, enqueued: &mut enqueued })?;
        self.raw_context().drop_after(Vec::from_iter(enqueued), Arc::new(word.to_buffer()));
        Ok(())
    }

    fn word<'a, T: Word>(&self, word: DeviceView<'a, T>, kind: AccessKind) -> Result<Access<'a>> {
        let len = word.len();
        if len != 1 {
            return Err(error!(
                InvalidInput,
                "a value needs a view of one element, and this has {len}"
            ));
        }
        let access = word.access(kind);
        access.region().check_visible(self.raw_context(), "the word").map(|()| access)
    }
}

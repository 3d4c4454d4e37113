//! The operations that the rows are written in, so that every contender does the same work.

mod cudarc;
mod cudrive;
mod raw;

use std::ffi::c_void;
use std::ops::Range;

use anyhow::Result;

pub use self::cudarc::Cudarc;
pub use self::cudrive::Cudrive;
pub use self::raw::Raw;
pub(crate) use self::raw::call;

pub const KERNELS: &str = include_str!("../../../kernels/vector.ptx");
const BLOCK: u32 = 256;

/// Each implementation is the plain way to do these with that API.
pub trait Api: Sync {
    type Stream: Send + Sync;
    type Event;
    type Buffer: Send + Sync;
    type Pinned;
    type Exec;

    /// Whether it keeps memory in order across streams without the caller's events.
    fn orders_memory(&self) -> bool;
    fn can_capture(&self) -> bool {
        true
    }

    fn stream(&self) -> Result<Self::Stream>;
    fn synchronize(&self, stream: &Self::Stream) -> Result<()>;
    fn event(&self) -> Result<Self::Event>;
    fn record(&self, stream: &Self::Stream, event: &Self::Event) -> Result<()>;
    fn wait(&self, stream: &Self::Stream, event: &Self::Event) -> Result<()>;

    fn alloc(&self, stream: &Self::Stream, len: usize) -> Result<Self::Buffer>;
    fn upload(&self, stream: &Self::Stream, from: &[f32], to: &mut Self::Buffer) -> Result<()>;
    /// The data is there on return, for both.
    fn download(&self, stream: &Self::Stream, from: &Self::Buffer) -> Result<Vec<f32>>;
    fn download_into(
        &self,
        stream: &Self::Stream,
        from: &Self::Buffer,
        to: &mut [f32],
    ) -> Result<()>;

    fn pinned(&self, values: &[f32]) -> Result<Self::Pinned>;
    fn read_pinned(&self, pinned: &Self::Pinned) -> Result<Vec<f32>>;
    fn copy_in(
        &self,
        stream: &Self::Stream,
        from: &Self::Pinned,
        to: &mut Self::Buffer,
    ) -> Result<()>;
    fn copy_out(
        &self,
        stream: &Self::Stream,
        from: &Self::Buffer,
        to: &mut Self::Pinned,
    ) -> Result<()>;

    /// The kernels of that name.
    ///
    /// # Safety
    /// Each buffer has at least `len` elements, and uses on other streams are in order.
    unsafe fn add(
        &self,
        stream: &Self::Stream,
        inputs: [&Self::Buffer; 2],
        sum: &mut Self::Buffer,
        len: u32,
    ) -> Result<()>;
    /// `add` with a list of arguments that is built at run time, as most APIs' always is.
    ///
    /// # Safety
    /// As for `add`.
    unsafe fn add_with_list(
        &self,
        stream: &Self::Stream,
        inputs: [&Self::Buffer; 2],
        sum: &mut Self::Buffer,
        len: u32,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.add(stream, inputs, sum, len) }
    }
    /// # Safety
    /// As for `add`.
    unsafe fn churn(
        &self,
        stream: &Self::Stream,
        state: &mut Self::Buffer,
        steps: u32,
        len: u32,
    ) -> Result<()>;

    /// Lets another library read `inputs` and write `output` on the stream, by their addresses and its handle.
    fn lend(
        &self,
        stream: &Self::Stream,
        inputs: [&Self::Buffer; 2],
        output: &mut Self::Buffer,
        work: impl FnOnce([u64; 3], *mut c_void) -> Result<()>,
    ) -> Result<()>;

    /// If `parallel`, independent work may run side by side, should the API offer that.
    fn capture(
        &self,
        stream: &Self::Stream,
        parallel: bool,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<Self::Exec>;
    /// # Safety
    /// The captured buffers are live.
    unsafe fn replay(&self, stream: &Self::Stream, exec: &mut Self::Exec) -> Result<()>;

    fn upload_new(&self, stream: &Self::Stream, values: &[f32]) -> Result<Self::Buffer> {
        let mut buffer = self.alloc(stream, values.len())?;
        self.upload(stream, values, &mut buffer).map(|()| buffer)
    }

    fn filled(&self, stream: &Self::Stream, value: f32, len: usize) -> Result<Self::Buffer> {
        let buffer = self.upload_new(stream, &vec![value; len])?;
        self.synchronize(stream).map(|()| buffer)
    }
}

/// Some elements of a buffer.
pub type Part<'a, A> = (&'a <A as Api>::Buffer, Range<usize>);

/// For the rows that compare automatic ordering with events placed by hand. The caller of an API that does not
/// order memory keeps the uses of each part in order.
pub trait Parts: Api {
    /// Memory from `cuMemAlloc`, not from a pool.
    fn alloc_plain(&self, stream: &Self::Stream, len: usize) -> Result<Self::Buffer>;
    fn copy_in_part(
        &self,
        stream: &Self::Stream,
        from: &Self::Pinned,
        to: Part<'_, Self>,
    ) -> Result<()>;
    fn copy_out_part(
        &self,
        stream: &Self::Stream,
        from: Part<'_, Self>,
        to: &mut Self::Pinned,
    ) -> Result<()>;
    /// `sum = input + input`. Both are as long.
    fn double(
        &self,
        stream: &Self::Stream,
        input: Part<'_, Self>,
        sum: Part<'_, Self>,
    ) -> Result<()>;
    fn churn_part(&self, stream: &Self::Stream, state: Part<'_, Self>, steps: u32) -> Result<()>;
    /// Frees a buffer whose last use is on `stream`.
    fn free_after(&self, stream: &Self::Stream, buffer: Self::Buffer);

    /// Does nothing for an API that orders memory by itself.
    fn record_by_hand(&self, stream: &Self::Stream, event: &Self::Event) -> Result<()> {
        if self.orders_memory() { Ok(()) } else { self.record(stream, event) }
    }

    /// Does nothing for an API that orders memory by itself.
    fn wait_by_hand(&self, stream: &Self::Stream, event: &Self::Event) -> Result<()> {
        if self.orders_memory() { Ok(()) } else { self.wait(stream, event) }
    }

    fn streams(&self, count: usize) -> Result<Vec<Self::Stream>> {
        (0..count).map(|_| self.stream()).collect()
    }
}

//! cudrive, with every check on.

use std::ffi::c_void;

use anyhow::Result;
use cudrive::{
    Args, Context, DeviceSlice, Event, GraphExec, Kernel, LaunchConfig, PinnedSlice, Stream,
};

use super::{Api, KERNELS, Part, Parts};

pub struct Cudrive {
    pub ctx: Context,
    add: Kernel,
    churn: Kernel,
}

impl Cudrive {
    pub fn new() -> Result<Self> {
        let ctx = Context::new(0)?;
        let library = ctx.load_library(KERNELS)?;
        Ok(Self { ctx, add: library.kernel("add")?, churn: library.kernel("churn")? })
    }
}

impl Api for Cudrive {
    type Stream = Stream;
    type Event = Event;
    type Buffer = DeviceSlice<f32>;
    type Pinned = PinnedSlice<f32>;
    type Exec = GraphExec;

    fn orders_memory(&self) -> bool {
        true
    }

    fn stream(&self) -> Result<Stream> {
        Ok(self.ctx.create_stream()?)
    }

    fn synchronize(&self, stream: &Stream) -> Result<()> {
        Ok(stream.synchronize()?)
    }

    fn event(&self) -> Result<Event> {
        Ok(self.ctx.create_event()?)
    }

    fn record(&self, stream: &Stream, event: &Event) -> Result<()> {
        Ok(stream.record(event)?)
    }

    fn wait(&self, stream: &Stream, event: &Event) -> Result<()> {
        Ok(stream.wait(event)?)
    }

    fn alloc(&self, stream: &Stream, len: usize) -> Result<Self::Buffer> {
        Ok(stream.alloc(len)?)
    }

    fn upload(&self, stream: &Stream, from: &[f32], to: &mut Self::Buffer) -> Result<()> {
        Ok(stream.upload_into(from, to)?)
    }

    fn download(&self, stream: &Stream, from: &Self::Buffer) -> Result<Vec<f32>> {
        Ok(stream.download(from)?)
    }

    fn download_into(&self, stream: &Stream, from: &Self::Buffer, to: &mut [f32]) -> Result<()> {
        Ok(stream.download_into(from, to)?)
    }

    fn pinned(&self, values: &[f32]) -> Result<Self::Pinned> {
        Ok(self.ctx.alloc_pinned_from(values)?)
    }

    fn read_pinned(&self, pinned: &Self::Pinned) -> Result<Vec<f32>> {
        Ok(pinned.read()?.to_vec())
    }

    fn copy_in(&self, stream: &Stream, from: &Self::Pinned, to: &mut Self::Buffer) -> Result<()> {
        Ok(stream.copy(from, to)?)
    }

    fn copy_out(&self, stream: &Stream, from: &Self::Buffer, to: &mut Self::Pinned) -> Result<()> {
        Ok(stream.copy(from, to)?)
    }

    unsafe fn add(
        &self,
        stream: &Stream,
        [a, b]: [&Self::Buffer; 2],
        sum: &mut Self::Buffer,
        len: u32,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        Ok(unsafe {
            stream.launch(&self.add, LaunchConfig::for_elements(len as usize), (a, b, sum, len))
        }?)
    }

    unsafe fn add_with_list(
        &self,
        stream: &Stream,
        inputs: [&Self::Buffer; 2],
        sum: &mut Self::Buffer,
        len: u32,
    ) -> Result<()> {
        let mut args = Args::new();
        args.extend(inputs);
        args.push(sum).push(len);
        // SAFETY: as the caller promises.
        Ok(unsafe { stream.launch(&self.add, LaunchConfig::for_elements(len as usize), args) }?)
    }

    unsafe fn churn(
        &self,
        stream: &Stream,
        state: &mut Self::Buffer,
        steps: u32,
        len: u32,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        Ok(unsafe {
            stream.launch(
                &self.churn,
                LaunchConfig::for_elements(len as usize),
                (state, steps, len),
            )
        }?)
    }

    fn lend(
        &self,
        stream: &Self::Stream,
        [a, b]: [&Self::Buffer; 2],
        output: &mut Self::Buffer,
        work: impl FnOnce([u64; 3], *mut c_void) -> Result<()>,
    ) -> Result<()> {
        stream.with_ptrs((a, b, output), |(a, b, output)| {
            work([a, b, output].map(|ptr| ptr.as_raw()), stream.as_raw().cast())
        })?
    }

    fn capture(
        &self,
        stream: &Stream,
        parallel: bool,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<GraphExec> {
        let graph = stream.capture(work)?;
        if parallel {
            // SAFETY: both kernels touch only their arguments.
            unsafe { graph.parallelize()? };
        }
        Ok(graph.instantiate()?)
    }

    unsafe fn replay(&self, stream: &Stream, exec: &mut GraphExec) -> Result<()> {
        // SAFETY: both kernels are right for any values.
        Ok(unsafe { exec.launch(stream) }?)
    }
}

impl Parts for Cudrive {
    fn alloc_plain(&self, stream: &Stream, len: usize) -> Result<Self::Buffer> {
        Ok(stream.alloc_plain(len)?)
    }

    fn copy_in_part(
        &self,
        stream: &Stream,
        from: &Self::Pinned,
        (to, range): Part<'_, Self>,
    ) -> Result<()> {
        Ok(stream.copy(from, &mut to.slice(range).shared_mut())?)
    }

    fn copy_out_part(
        &self,
        stream: &Stream,
        (from, range): Part<'_, Self>,
        to: &mut Self::Pinned,
    ) -> Result<()> {
        Ok(stream.copy(&from.slice(range), to)?)
    }

    fn double(&self, stream: &Stream, input: Part<'_, Self>, sum: Part<'_, Self>) -> Result<()> {
        let (input, sum) = (input.0.slice(input.1), sum.0.slice(sum.1));
        let len = input.len().min(sum.len());
        let args = (&input, &input, sum.shared_mut(), len as u32);
        // SAFETY: each view has `len` elements or more.
        Ok(unsafe { stream.launch(&self.add, LaunchConfig::for_elements(len), args) }?)
    }

    fn churn_part(
        &self,
        stream: &Stream,
        (state, range): Part<'_, Self>,
        steps: u32,
    ) -> Result<()> {
        let (config, state) = (LaunchConfig::for_elements(range.len()), state.slice(range));
        // SAFETY: the view has that many elements.
        Ok(unsafe {
            stream.launch(&self.churn, config, (state.shared_mut(), steps, state.len() as u32))
        }?)
    }

    fn free_after(&self, _: &Stream, _: Self::Buffer) {}
}

//! cudarc, with its default settings or with its event tracking off.

use std::ffi::c_void;
use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{
    CudaContext, CudaEvent, CudaFunction, CudaGraph, CudaSlice, CudaStream, DevicePtr,
    DevicePtrMut, LaunchConfig, PinnedHostSlice, PushKernelArg,
};

use super::{Api, BLOCK, KERNELS};

pub struct Cudarc {
    ctx: Arc<CudaContext>,
    add: CudaFunction,
    churn: CudaFunction,
}

impl Cudarc {
    pub fn new(tracking: bool) -> Result<Self> {
        let ctx = CudaContext::new(0)?;
        if !tracking {
            // SAFETY: the rows place their own events when `orders_memory` is false.
            unsafe { ctx.disable_event_tracking() };
        }
        let module = ctx.load_module(KERNELS.into())?;
        Ok(Self { ctx, add: module.load_function("add")?, churn: module.load_function("churn")? })
    }
}

fn config(len: u32) -> LaunchConfig {
    LaunchConfig {
        grid_dim: (len.div_ceil(BLOCK), 1, 1),
        block_dim: (BLOCK, 1, 1),
        shared_mem_bytes: 0,
    }
}

impl Api for Cudarc {
    type Stream = Arc<CudaStream>;
    type Event = CudaEvent;
    type Buffer = CudaSlice<f32>;
    type Pinned = PinnedHostSlice<f32>;
    type Exec = CudaGraph;

    fn orders_memory(&self) -> bool {
        self.ctx.is_event_tracking()
    }

    /// Its tracking waits on events from outside the capture, which the driver refuses.
    fn can_capture(&self) -> bool {
        !self.ctx.is_event_tracking()
    }

    fn stream(&self) -> Result<Self::Stream> {
        Ok(self.ctx.new_stream()?)
    }

    fn synchronize(&self, stream: &Self::Stream) -> Result<()> {
        Ok(stream.synchronize()?)
    }

    fn event(&self) -> Result<CudaEvent> {
        Ok(self.ctx.new_event(None)?)
    }

    fn record(&self, stream: &Self::Stream, event: &CudaEvent) -> Result<()> {
        Ok(event.record(stream)?)
    }

    fn wait(&self, stream: &Self::Stream, event: &CudaEvent) -> Result<()> {
        Ok(stream.wait(event)?)
    }

    fn alloc(&self, stream: &Self::Stream, len: usize) -> Result<Self::Buffer> {
        // SAFETY: any bytes are a float.
        Ok(unsafe { stream.alloc(len) }?)
    }

    fn upload(&self, stream: &Self::Stream, from: &[f32], to: &mut Self::Buffer) -> Result<()> {
        Ok(stream.memcpy_htod(from, to)?)
    }

    fn download(&self, stream: &Self::Stream, from: &Self::Buffer) -> Result<Vec<f32>> {
        Ok(stream.clone_dtoh(from)?)
    }

    fn download_into(
        &self,
        stream: &Self::Stream,
        from: &Self::Buffer,
        to: &mut [f32],
    ) -> Result<()> {
        Ok(stream.memcpy_dtoh(from, to)?)
    }

    fn pinned(&self, values: &[f32]) -> Result<Self::Pinned> {
        // SAFETY: it is filled next.
        let mut pinned = unsafe { self.ctx.alloc_pinned_with_flags(values.len(), 0) }?;
        pinned.as_mut_slice()?.copy_from_slice(values);
        Ok(pinned)
    }

    fn read_pinned(&self, pinned: &Self::Pinned) -> Result<Vec<f32>> {
        Ok(pinned.as_slice()?.to_vec())
    }

    fn copy_in(
        &self,
        stream: &Self::Stream,
        from: &Self::Pinned,
        to: &mut Self::Buffer,
    ) -> Result<()> {
        Ok(stream.memcpy_htod(from, to)?)
    }

    fn copy_out(
        &self,
        stream: &Self::Stream,
        from: &Self::Buffer,
        to: &mut Self::Pinned,
    ) -> Result<()> {
        Ok(stream.memcpy_dtoh(from, to)?)
    }

    unsafe fn add(
        &self,
        stream: &Self::Stream,
        [a, b]: [&Self::Buffer; 2],
        sum: &mut Self::Buffer,
        len: u32,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            stream.launch_builder(&self.add).arg(a).arg(b).arg(sum).arg(&len).launch(config(len))
        }?;
        Ok(())
    }

    unsafe fn churn(
        &self,
        stream: &Self::Stream,
        state: &mut Self::Buffer,
        steps: u32,
        len: u32,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            stream.launch_builder(&self.churn).arg(state).arg(&steps).arg(&len).launch(config(len))
        }?;
        Ok(())
    }

    fn lend(
        &self,
        stream: &Self::Stream,
        [a, b]: [&Self::Buffer; 2],
        output: &mut Self::Buffer,
        work: impl FnOnce([u64; 3], *mut c_void) -> Result<()>,
    ) -> Result<()> {
        let ((a, _a), (b, _b)) = (a.device_ptr(stream), b.device_ptr(stream));
        let (output, _output) = output.device_ptr_mut(stream);
        work([a, b, output], stream.cu_stream().cast())
    }

    fn capture(
        &self,
        stream: &Self::Stream,
        _: bool,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<CudaGraph> {
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        work()?;
        // Its flags have no "none", and this one means nothing without allocation nodes.
        let flag = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        stream.end_capture(flag)?.context("nothing was captured")
    }

    unsafe fn replay(&self, _: &Self::Stream, exec: &mut CudaGraph) -> Result<()> {
        Ok(exec.launch()?)
    }
}

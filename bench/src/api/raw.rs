//! The driver at its best: `CUfunction` handles, and a pool that keeps its memory.

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;

use anyhow::Result;
use cudrive::sys::*;

use super::{Api, BLOCK, KERNELS, Part, Parts};

macro_rules! call_driver {
    ($driver:expr, $function:ident($($arg:expr),*)) => {{
        #[allow(unused_unsafe, reason = "some callers are in a block of their own")]
        // SAFETY: the benchmark passes live handles, and memory of the stated sizes.
        match unsafe { $driver.$function($($arg),*) } {
            cudrive::sys::CUresult::CUDA_SUCCESS => Ok(()),
            status => Err(anyhow::anyhow!("{} gave {status:?}", stringify!($function))),
        }
    }};
}
pub(crate) use call_driver as call;

/// A call that answers through its first parameter.
macro_rules! make {
    ($driver:expr, $function:ident($($arg:expr),*)) => {{
        let mut answer = Default::default();
        call!($driver, $function(&mut answer $(, $arg)*)).map(|()| answer)
    }};
}

#[derive(Clone)]
pub struct Raw {
    pub driver: &'static Driver,
    pub context: CUcontext,
    /// For a thread that has no current context: it pushes and pops around each launch.
    pub pushes_context: bool,
    pool: CUmemoryPool,
    add: CUfunction,
    churn: CUfunction,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Sync for Raw {}

/// A handle and the function that destroys it.
pub struct Handle<T>(*mut T, &'static Driver, unsafe fn(&Driver, *mut T) -> CUresult);

// SAFETY: as for `Raw`.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Raw`.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: this is the handle's one owner.
        _ = unsafe { self.2(self.1, self.0) };
    }
}

/// It is dropped before its stream.
pub struct Buffer {
    address: CUdeviceptr,
    len: usize,
    stream: usize,
    driver: &'static Driver,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        _ = call!(self.driver, cuMemFreeAsync(self.address, self.stream as CUstream));
    }
}

impl Raw {
    /// `context` is current, and lasts as long as the process.
    pub fn new(context: CUcontext) -> Result<Self> {
        let (driver, image) = (driver()?, CString::new(KERNELS)?);
        let code = image.as_ptr().cast();
        let library: CUlibrary = make!(
            driver,
            cuLibraryLoadData(code, null_mut(), null_mut(), 0, null_mut(), null_mut(), 0)
        )?;
        let function = |name: &CStr| {
            let kernel = make!(driver, cuLibraryGetKernel(library, name.as_ptr()))?;
            make!(driver, cuKernelGetFunction(kernel))
        };
        let mut properties = CUmemPoolProps {
            allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            ..Default::default()
        };
        properties.location.type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        let (pool, mut keep_all) = (make!(driver, cuMemPoolCreate(&properties))?, u64::MAX);
        let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        call!(driver, cuMemPoolSetAttribute(pool, threshold, (&raw mut keep_all).cast()))?;
        let (add, churn) = (function(c"add")?, function(c"churn")?);
        Ok(Self { driver, context, pushes_context: false, pool, add, churn })
    }

    /// Makes the context current on this thread.
    pub fn enter(&self) -> Result<()> {
        call!(self.driver, cuCtxSetCurrent(self.context))
    }

    #[inline]
    fn launch(
        &self,
        stream: CUstream,
        function: CUfunction,
        len: u32,
        args: &mut [*const c_void],
    ) -> Result<()> {
        let (grid, args) = (len.div_ceil(BLOCK), args.as_mut_ptr().cast());
        if self.pushes_context {
            call!(self.driver, cuCtxPushCurrent_v2(self.context))?;
        }
        call!(
            self.driver,
            cuLaunchKernel(function, grid, 1, 1, BLOCK, 1, 1, 0, stream, args, null_mut())
        )?;
        if self.pushes_context {
            call!(self.driver, cuCtxPopCurrent_v2(&mut null_mut()))?;
        }
        Ok(())
    }
}

fn address_of<T>(value: &T) -> *const c_void {
    std::ptr::from_ref(value).cast()
}

impl Api for Raw {
    type Stream = Handle<CUstream_st>;
    type Event = Handle<CUevent_st>;
    type Buffer = Buffer;
    type Pinned = (Handle<c_void>, usize);
    type Exec = Handle<CUgraphExec_st>;

    fn orders_memory(&self) -> bool {
        false
    }

    fn stream(&self) -> Result<Self::Stream> {
        let raw = make!(self.driver, cuStreamCreate(CUstream_flags::CU_STREAM_NON_BLOCKING.0))?;
        Ok(Handle(raw, self.driver, Driver::cuStreamDestroy_v2))
    }

    fn synchronize(&self, stream: &Self::Stream) -> Result<()> {
        call!(self.driver, cuStreamSynchronize(stream.0))
    }

    fn event(&self) -> Result<Self::Event> {
        let raw = make!(self.driver, cuEventCreate(CUevent_flags::CU_EVENT_DISABLE_TIMING.0))?;
        Ok(Handle(raw, self.driver, Driver::cuEventDestroy_v2))
    }

    fn record(&self, stream: &Self::Stream, event: &Self::Event) -> Result<()> {
        call!(self.driver, cuEventRecord(event.0, stream.0))
    }

    fn wait(&self, stream: &Self::Stream, event: &Self::Event) -> Result<()> {
        call!(self.driver, cuStreamWaitEvent(stream.0, event.0, 0))
    }

    fn alloc(&self, stream: &Self::Stream, len: usize) -> Result<Buffer> {
        let address = make!(self.driver, cuMemAllocFromPoolAsync(4 * len, self.pool, stream.0))?;
        Ok(Buffer { address, len, stream: stream.0 as usize, driver: self.driver })
    }

    fn upload(&self, stream: &Self::Stream, from: &[f32], to: &mut Buffer) -> Result<()> {
        call!(
            self.driver,
            cuMemcpyHtoDAsync_v2(to.address, from.as_ptr().cast(), size_of_val(from), stream.0)
        )
    }

    fn download(&self, stream: &Self::Stream, from: &Buffer) -> Result<Vec<f32>> {
        // The system hands out zero pages untouched.
        let mut values = vec![0.0; from.len];
        self.download_into(stream, from, &mut values).map(|()| values)
    }

    /// The driver returns from a copy to ordinary memory only when it is done.
    fn download_into(&self, stream: &Self::Stream, from: &Buffer, to: &mut [f32]) -> Result<()> {
        call!(
            self.driver,
            cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from.address, size_of_val(to), stream.0)
        )
    }

    fn pinned(&self, values: &[f32]) -> Result<Self::Pinned> {
        let start: *mut c_void = make!(self.driver, cuMemHostAlloc(size_of_val(values), 0))?;
        // SAFETY: it was just allocated with that size.
        unsafe { start.cast::<f32>().copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        Ok((Handle(start, self.driver, Driver::cuMemFreeHost), values.len()))
    }

    fn read_pinned(&self, (start, len): &Self::Pinned) -> Result<Vec<f32>> {
        // SAFETY: it has that many floats, and the rows wait for the device first.
        Ok(unsafe { std::slice::from_raw_parts(start.0.cast(), *len) }.to_vec())
    }

    fn copy_in(
        &self,
        stream: &Self::Stream,
        (from, len): &Self::Pinned,
        to: &mut Buffer,
    ) -> Result<()> {
        call!(self.driver, cuMemcpyHtoDAsync_v2(to.address, from.0, 4 * len, stream.0))
    }

    fn copy_out(
        &self,
        stream: &Self::Stream,
        from: &Buffer,
        (to, len): &mut Self::Pinned,
    ) -> Result<()> {
        call!(self.driver, cuMemcpyDtoHAsync_v2(to.0, from.address, 4 * *len, stream.0))
    }

    unsafe fn add(
        &self,
        stream: &Self::Stream,
        [a, b]: [&Buffer; 2],
        sum: &mut Buffer,
        len: u32,
    ) -> Result<()> {
        let mut args = [
            address_of(&a.address),
            address_of(&b.address),
            address_of(&sum.address),
            address_of(&len),
        ];
        self.launch(stream.0, self.add, len, &mut args)
    }

    unsafe fn churn(
        &self,
        stream: &Self::Stream,
        state: &mut Buffer,
        steps: u32,
        len: u32,
    ) -> Result<()> {
        self.launch(
            stream.0,
            self.churn,
            len,
            &mut [address_of(&state.address), address_of(&steps), address_of(&len)],
        )
    }

    fn lend(
        &self,
        stream: &Self::Stream,
        [a, b]: [&Self::Buffer; 2],
        output: &mut Self::Buffer,
        work: impl FnOnce([u64; 3], *mut c_void) -> Result<()>,
    ) -> Result<()> {
        work([a.address, b.address, output.address], stream.0.cast())
    }

    fn capture(
        &self,
        stream: &Self::Stream,
        _: bool,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<Self::Exec> {
        let (mode, mut graph) =
            (CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, null_mut());
        call!(self.driver, cuStreamBeginCapture_v2(stream.0, mode))?;
        work()?;
        call!(self.driver, cuStreamEndCapture(stream.0, &mut graph))?;
        let graph = Handle(graph, self.driver, Driver::cuGraphDestroy);
        Ok(Handle(
            make!(self.driver, cuGraphInstantiateWithFlags(graph.0, 0))?,
            self.driver,
            Driver::cuGraphExecDestroy,
        ))
    }

    unsafe fn replay(&self, stream: &Self::Stream, exec: &mut Self::Exec) -> Result<()> {
        call!(self.driver, cuGraphLaunch(exec.0, stream.0))
    }
}

fn start((buffer, range): &Part<'_, Raw>) -> CUdeviceptr {
    assert!(range.start <= range.end && range.end <= buffer.len);
    buffer.address + 4 * range.start as u64
}

impl Parts for Raw {
    fn alloc_plain(&self, stream: &Self::Stream, len: usize) -> Result<Buffer> {
        let address = make!(self.driver, cuMemAlloc_v2(4 * len))?;
        Ok(Buffer { address, len, stream: stream.0 as usize, driver: self.driver })
    }

    fn copy_in_part(
        &self,
        stream: &Self::Stream,
        (from, len): &Self::Pinned,
        to: Part<'_, Self>,
    ) -> Result<()> {
        assert_eq!(*len, to.1.len());
        call!(self.driver, cuMemcpyHtoDAsync_v2(start(&to), from.0, 4 * len, stream.0))
    }

    fn copy_out_part(
        &self,
        stream: &Self::Stream,
        from: Part<'_, Self>,
        (to, len): &mut Self::Pinned,
    ) -> Result<()> {
        assert_eq!(*len, from.1.len());
        call!(self.driver, cuMemcpyDtoHAsync_v2(to.0, start(&from), 4 * *len, stream.0))
    }

    fn double(
        &self,
        stream: &Self::Stream,
        input: Part<'_, Self>,
        sum: Part<'_, Self>,
    ) -> Result<()> {
        let (len, input, sum) = (input.1.len().min(sum.1.len()) as u32, start(&input), start(&sum));
        let args =
            &mut [address_of(&input), address_of(&input), address_of(&sum), address_of(&len)];
        self.launch(stream.0, self.add, len, args)
    }

    fn churn_part(&self, stream: &Self::Stream, state: Part<'_, Self>, steps: u32) -> Result<()> {
        let (len, state) = (state.1.len() as u32, start(&state));
        self.launch(
            stream.0,
            self.churn,
            len,
            &mut [address_of(&state), address_of(&steps), address_of(&len)],
        )
    }

    fn free_after(&self, stream: &Self::Stream, mut buffer: Buffer) {
        buffer.stream = stream.0 as usize;
    }
}

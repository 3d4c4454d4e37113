//! Just enough wrapping to keep raw calls short.

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;

pub use cudrive_sys::*;

pub const TESTING: &str = include_str!("../../../kernels/testing.ptx");
pub const SUCCESS: CUresult = CUresult::CUDA_SUCCESS;
pub const INVALID_VALUE: CUresult = CUresult::CUDA_ERROR_INVALID_VALUE;
pub const THREAD_LOCAL: CUstreamCaptureMode =
    CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;

/// The status of a call through `$gpu`'s driver.
macro_rules! status {
    ($gpu:expr, $function:ident($($arg:expr),*)) => {{
        #[allow(unused_unsafe)]
        unsafe { $gpu.driver.$function($($arg),*) }
    }};
}

/// A call that must succeed.
macro_rules! ok {
    ($gpu:expr, $function:ident($($arg:expr),*)) => {
        assert_eq!(status!($gpu, $function($($arg),*)), SUCCESS, stringify!($function))
    };
}

/// A call that must succeed, and answers through its first parameter.
macro_rules! made {
    ($gpu:expr, $function:ident($($arg:expr),*)) => {{
        let mut answer = Default::default();
        ok!($gpu, $function(&mut answer $(, $arg)*));
        answer
    }};
}

/// A call that must succeed, and answers through its last parameter.
macro_rules! asked {
    ($gpu:expr, $function:ident($($arg:expr),*)) => {{
        let mut answer = Default::default();
        ok!($gpu, $function($($arg,)* &mut answer));
        answer
    }};
}

/// The addresses of a launch's arguments.
macro_rules! args {
    ($($arg:expr),*) => { &mut [$(std::ptr::from_ref(&$arg).cast_mut().cast()),*] };
}

/// A device's primary context, current on this thread, with two streams and the test kernels.
pub struct Gpu {
    pub driver: &'static Driver,
    pub context: CUcontext,
    pub a: CUstream,
    pub b: CUstream,
    pub library: CUlibrary,
    device: CUdevice,
}

unsafe impl Sync for Gpu {}

impl Gpu {
    pub fn open() -> Self {
        Self::open_on(driver().unwrap(), 0)
    }

    pub fn open_on(driver: &'static Driver, device: CUdevice) -> Self {
        let mut gpu = Self {
            driver,
            context: null_mut(),
            a: null_mut(),
            b: null_mut(),
            library: null_mut(),
            device,
        };
        ok!(gpu, cuInit(0));
        gpu.context = made!(gpu, cuDevicePrimaryCtxRetain(device));
        ok!(gpu, cuCtxPushCurrent_v2(gpu.context));
        (gpu.a, gpu.b) = (made!(gpu, cuStreamCreate(1)), made!(gpu, cuStreamCreate(1)));
        gpu.library = gpu.load(TESTING.as_bytes());
        // Loading a kernel may wait for running ones.
        _ = [c"spin", c"store", c"mix"].map(|name| gpu.function(gpu.library, name));
        gpu
    }

    pub fn load(&self, image: &[u8]) -> CUlibrary {
        let mut words = vec![0u64; image.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut words)[..image.len()].copy_from_slice(image);
        made!(
            self,
            cuLibraryLoadData(
                words.as_ptr().cast(),
                null_mut(),
                null_mut(),
                0,
                null_mut(),
                null_mut(),
                0
            )
        )
    }

    pub fn function(&self, library: CUlibrary, name: &CStr) -> CUfunction {
        let kernel: CUkernel = made!(self, cuLibraryGetKernel(library, name.as_ptr()));
        made!(self, cuKernelGetFunction(kernel))
    }

    pub fn launch_from(
        &self,
        library: CUlibrary,
        name: &str,
        stream: CUstream,
        threads: u32,
        args: &mut [*mut c_void],
    ) -> CUresult {
        let function = self.function(library, &CString::new(name).unwrap());
        let (grid, block) = (threads.div_ceil(256), threads.min(256));
        status!(
            self,
            cuLaunchKernel(
                function,
                grid,
                1,
                1,
                block,
                1,
                1,
                0,
                stream,
                args.as_mut_ptr(),
                null_mut()
            )
        )
    }

    pub fn launch(&self, name: &str, stream: CUstream, args: &mut [*mut c_void]) {
        assert_eq!(self.launch_from(self.library, name, stream, 1, args), SUCCESS);
    }

    pub fn store(&self, stream: CUstream, address: u64, value: u32) {
        self.launch("store", stream, args![address, value]);
    }

    /// Keeps `stream` busy for far longer than a few calls take.
    pub fn stall(&self, stream: CUstream) {
        self.launch("spin", stream, args![400_000u32]);
    }

    pub fn is_busy(&self, stream: CUstream) -> bool {
        status!(self, cuStreamQuery(stream)) == CUresult::CUDA_ERROR_NOT_READY
    }

    pub fn alloc(&self, bytes: usize) -> u64 {
        made!(self, cuMemAlloc_v2(bytes))
    }

    pub fn create_pool(&self) -> CUmemoryPool {
        let mut properties =
            CUmemPoolProps { allocType: CUmemAllocationType(1), ..Default::default() };
        properties.location.type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        made!(self, cuMemPoolCreate(&properties))
    }

    pub fn read(&self, address: u64, words: usize) -> Vec<u32> {
        let mut host = vec![0u32; words];
        ok!(self, cuCtxSynchronize());
        ok!(self, cuMemcpyDtoH_v2(host.as_mut_ptr().cast(), address, 4 * words));
        host
    }

    /// Runs kernel `name` of `library` with a pointer to `input` and one to `words` of output.
    pub fn run(
        &self,
        library: CUlibrary,
        name: &str,
        threads: u32,
        input: &[u32],
        words: usize,
    ) -> Vec<u32> {
        let (from, to) = (self.alloc(size_of_val(input)), self.alloc(4 * words));
        ok!(self, cuMemcpyHtoDAsync_v2(from, input.as_ptr().cast(), size_of_val(input), self.a));
        assert_eq!(self.launch_from(library, name, self.a, threads, args![from, to]), SUCCESS);
        let output = self.read(to, words);
        ok!(self, cuMemFree_v2(from));
        ok!(self, cuMemFree_v2(to));
        output
    }

    /// Captures `work` on stream `a`, and tells how the capture ended.
    pub fn try_capture(
        &self,
        mode: CUstreamCaptureMode,
        work: impl FnOnce(),
    ) -> Result<CUgraph, CUresult> {
        let mut graph = null_mut();
        ok!(self, cuStreamBeginCapture_v2(self.a, mode));
        work();
        match status!(self, cuStreamEndCapture(self.a, &mut graph)) {
            SUCCESS => Ok(graph),
            failure => Err(failure),
        }
    }

    pub fn capture(&self, work: impl FnOnce()) -> CUgraphExec {
        let graph = self.try_capture(THREAD_LOCAL, work).unwrap();
        let exec = made!(self, cuGraphInstantiateWithFlags(graph, 0));
        ok!(self, cuGraphDestroy(graph));
        exec
    }

    /// The nodes of `graph`, in the order in which they were added.
    pub fn nodes(&self, graph: CUgraph) -> Vec<CUgraphNode> {
        let (mut nodes, mut count) = (vec![null_mut(); 16], 16);
        ok!(self, cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count));
        nodes.truncate(count);
        nodes
    }

    /// Runs `work` on a new thread on which the context is current.
    pub fn on_another_thread<R: Send>(&self, work: impl FnOnce(&Self) -> R + Send) -> R {
        let entered = || {
            ok!(self, cuCtxSetCurrent(self.context));
            work(self)
        };
        std::thread::scope(|scope| scope.spawn(entered).join().unwrap())
    }

    pub fn log(&self) -> String {
        let (mut buffer, mut size) = (vec![0u8; 25_601], 25_600);
        ok!(self, cuLogsDumpToMemory(null_mut(), buffer.as_mut_ptr().cast(), &mut size, 0));
        CStr::from_bytes_until_nul(&buffer).unwrap().to_string_lossy().into_owned()
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // After a fault these fail.
        status!(self, cuLibraryUnload(self.library));
        _ = [self.a, self.b].map(|stream| status!(self, cuStreamDestroy_v2(stream)));
        status!(self, cuCtxPopCurrent_v2(&mut null_mut()));
        status!(self, cuDevicePrimaryCtxRelease_v2(self.device));
    }
}

/// Runs `test` on a GPU if there is one, or else on the emulator.
pub fn anywhere(test: impl FnOnce(&Gpu)) {
    test_harness::anywhere(|| {
        test(&Gpu::open());
        Ok(())
    });
}

/// PTX for a kernel `k(u64 in, u64 out)`, whose `%in` and `%out` hold those.
pub fn kernel(target: u32, body: &str) -> String {
    format!(
        ".version 8.0\n.target sm_{target}\n.address_size 64\n\
         .visible .entry k(.param .u64 p0, .param .u64 p1) {{\n.reg .b64 %in, %out;\n\
         ld.param.u64 %in, [p0];\nld.param.u64 %out, [p1];\n{body}\nret;\n}}\n"
    )
}

/// As [`anywhere`], with no other test's process on the GPU.
pub fn alone(test: impl FnOnce(&Gpu)) {
    test_harness::alone(|| {
        test(&Gpu::open());
        Ok(())
    });
}

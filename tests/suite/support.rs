//! What most tests start from.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

pub use cudrive::sys::CUresult;
pub use cudrive::*;
pub use cudrive_emulator::Config;
pub use test_harness::Outcome;

pub const TESTING: &str = include_str!("../../kernels/testing.ptx");
pub const VECTOR: &str = include_str!("../../kernels/vector.ptx");
pub const CONDITIONAL: &str = include_str!("../../kernels/conditional.ptx");
pub const FEATURES: &str = include_str!("../../kernels/features.ptx");
pub const LIBRARY: &str = include_str!("../../kernels/library.ptx");
pub const IMAGES: &str = include_str!("../../kernels/images.ptx");

/// A raw driver call that must succeed.
macro_rules! raw {
    ($function:ident($($arg:expr),*)) => {{
        let driver = sys::driver().unwrap();
        // SAFETY: the tests pass live handles and pointers.
        assert_eq!(unsafe { driver.$function($($arg),*) }, CUresult::CUDA_SUCCESS, stringify!($function));
    }};
}

/// The call fails with this kind, and its message has these words.
#[track_caller]
pub fn fails<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let Err(error) = result else { panic!("the call succeeded, and should give {kind:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
    error
}

/// As [`fails`], for a call that gives its value back.
#[track_caller]
pub fn gives_back<T, V>(result: Result<T, Refused<V>>, kind: ErrorKind, words: &[&str]) -> V {
    let Err(refused) = result else { panic!("the call succeeded, and should give {kind:?}") };
    fails::<()>(Err(refused.error().clone()), kind, words);
    refused.into_inner()
}

/// A context with two streams and the test kernels.
pub struct Gpu {
    pub ctx: Context,
    pub a: Stream,
    pub b: Stream,
    pub library: Library,
}

pub fn anywhere(test: impl FnOnce(&Gpu) -> Outcome) {
    test_harness::anywhere(|| test(&Gpu::open(0)?));
}

pub fn emulated(test: impl FnOnce(&Gpu) -> Outcome) {
    emulated_as(Config::new(), test);
}

pub fn emulated_as(config: Config, test: impl FnOnce(&Gpu) -> Outcome) {
    test_harness::emulated_as(config, || test(&Gpu::open(0)?));
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Self> {
        Self::within(Context::new(ordinal)?)
    }

    pub fn within(ctx: Context) -> Result<Self> {
        let library = ctx.load_library(TESTING)?;
        // Loading a kernel may wait for running ones.
        ["gate", "spin", "mix", "bump", "store"]
            .into_iter()
            .try_for_each(|name| library.kernel(name).map(drop))?;
        Ok(Self { a: ctx.create_stream()?, b: ctx.create_stream()?, ctx, library })
    }

    pub fn launch(
        &self,
        stream: &Stream,
        name: &str,
        config: LaunchConfig,
        args: impl LaunchArgs,
    ) -> Result<()> {
        // SAFETY: the tests give each kernel what its source asks for, or fault in a process of their own.
        unsafe { stream.launch(&self.library.kernel(name)?, config, args) }
    }

    /// Launches one thread.
    pub fn run(&self, stream: &Stream, name: &str, args: impl LaunchArgs) -> Result<()> {
        self.launch(stream, name, LaunchConfig::new(1, 1), args)
    }

    /// `out = 3 * out + input + k`.
    pub fn mix(
        &self,
        stream: &Stream,
        out: &mut impl AsViewMut<u32>,
        input: &impl AsView<u32>,
        k: u32,
    ) -> Result<()> {
        let (out, input) = (out.as_view_mut(), input.as_view());
        let len = out.len().min(input.len()) as u32;
        self.launch(stream, "mix", threads(len), (out, input, k, len))
    }

    /// `out += k`, not atomically.
    pub fn bump(&self, stream: &Stream, out: &impl AsView<u32>, k: u32) -> Result<()> {
        let out = out.as_view();
        self.launch(
            stream,
            "bump",
            threads(out.len() as u32),
            (out.shared_mut(), k, out.len() as u32),
        )
    }

    /// Has a kernel use memory that nothing has written yet.
    #[track_caller]
    pub fn use_new(&self, stream: &Stream, out: &impl AsView<u32>) -> Result<()> {
        stream.fill(&mut out.as_view().shared_mut(), 0)?;
        self.bump(stream, out, 1)
    }

    /// As [`mix`](Self::mix), the way another library would: by a raw launch inside `with_ptrs`.
    #[track_caller]
    pub fn foreign_mix(
        &self,
        stream: &Stream,
        out: &impl AsView<u32>,
        input: &impl AsView<u32>,
        k: u32,
    ) -> Result<()> {
        let (out, mix) = (out.as_view(), self.library.kernel("mix")?);
        let len = out.len() as u32;
        stream.with_ptrs((out.shared_mut(), input.as_view()), |(out, input)| {
            let (out, input) = (out.as_raw(), input.as_raw());
            let args: [*const std::ffi::c_void; 4] = [
                (&raw const out).cast(),
                (&raw const input).cast(),
                (&raw const k).cast(),
                (&raw const len).cast(),
            ];
            let (driver, function, none) =
                (sys::driver().unwrap(), mix.as_raw_function(), std::ptr::null_mut());
            // SAFETY: the tests give buffers of one length.
            Error::check(unsafe {
                driver.cuLaunchKernel(
                    function,
                    len.div_ceil(64),
                    1,
                    1,
                    64,
                    1,
                    1,
                    0,
                    stream.as_raw(),
                    args.as_ptr() as _,
                    none,
                )
            })
        })?
    }

    /// A node for `out = 3 * out + input + k`.
    pub fn add_mix(
        &self,
        graph: &Graph,
        after: &[Node],
        out: &impl AsView<u32>,
        input: &impl AsView<u32>,
        k: u32,
    ) -> Result<Node> {
        let (out, mix) = (out.as_view(), self.library.kernel("mix")?);
        let len = out.len() as u32;
        // SAFETY: the tests give buffers of one length.
        unsafe {
            graph.add_kernel(after, &mix, threads(len), (out.shared_mut(), input.as_view(), k, len))
        }
    }

    /// Keeps `stream` busy for far longer than a few calls take.
    pub fn stall(&self, stream: &Stream) -> Result<()> {
        self.run(stream, "spin", (60_000u32,))
    }

    /// Blocks `stream` until the gate is dropped. Whatever waits for the device meanwhile fails the test.
    pub fn gate(&self, stream: &Stream) -> Result<Gate> {
        let mut flags = self.ctx.alloc_pinned::<u32>(2)?;
        self.run(stream, "gate", (&mut flags, 20u32))?;
        Ok(Gate(flags))
    }
}

pub fn threads(count: u32) -> LaunchConfig {
    LaunchConfig::new(count.div_ceil(64), count.clamp(1, 64))
}

/// A raw launch of one-thread blocks, with the grid's width and the cluster of `config`.
pub fn launch_as_other_code(
    stream: &Stream,
    kernel: &Kernel,
    config: LaunchConfig,
    args: &mut [*mut std::ffi::c_void],
) {
    let mut cluster = sys::CUlaunchAttribute {
        id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
        ..Default::default()
    };
    let [x, y, z] = config.get_cluster().map_or([0; 3], Dim3::to_array);
    cluster.value.clusterDim = sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x, y, z };
    let raw = sys::CUlaunchConfig {
        gridDimX: config.grid().to_array()[0],
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: 1,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: 0,
        hStream: stream.as_raw(),
        attrs: &mut cluster,
        numAttrs: (x > 0).into(),
    };
    raw!(cuLaunchKernelEx(&raw, kernel.as_raw_function(), args.as_mut_ptr(), std::ptr::null_mut()));
}

pub fn replay(exec: &mut GraphExec, stream: &Stream) -> Result<()> {
    // SAFETY: the test kernels are right for any data.
    unsafe { exec.launch(stream) }
}

pub fn step<R>(
    cache: &mut GraphCache,
    stream: &Stream,
    work: impl FnOnce() -> Result<R>,
) -> Result<R> {
    // SAFETY: the tests declare other code's work, and their kernels are right for any data.
    unsafe { cache.run(stream, work) }
}

pub fn run_once(graph: &Graph, stream: &Stream) -> Result<()> {
    replay(&mut graph.instantiate()?, stream)
}

pub struct Gate(PinnedSlice<u32>);

impl Drop for Gate {
    fn drop(&mut self) {
        self.open();
    }
}

impl Gate {
    /// Unlike dropping it, this does not wait for the device.
    pub fn open(&self) {
        let start =
            std::ptr::with_exposed_provenance::<[AtomicU32; 2]>(self.0.as_ptr().as_raw() as usize);
        // SAFETY: the flags are live pinned memory, which the kernel accesses as volatile.
        let [open, timed_out] = unsafe { &*start };
        assert!(
            timed_out.load(Ordering::SeqCst) == 0 || std::thread::panicking(),
            "something waited for the gate"
        );
        open.store(1, Ordering::SeqCst);
    }
}

pub fn on_another_thread<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

pub fn current_context() -> sys::CUcontext {
    let mut current = std::ptr::null_mut();
    raw!(cuCtxGetCurrent(&mut current));
    current
}

/// Collects what the process's error handler gets.
pub fn handled_errors() -> Arc<Mutex<Vec<Error>>> {
    let errors = Arc::<Mutex<Vec<Error>>>::default();
    let sink = errors.clone();
    set_error_handler(move |error| sink.lock().unwrap().push(error));
    errors
}

/// Every call to the emulator that `work` makes, by function.
pub fn driver_calls(work: impl FnOnce() -> Outcome) -> Outcome<Vec<(&'static str, u64)>> {
    let before = cudrive_emulator::call_counts();
    work()?;
    let made = cudrive_emulator::call_counts()
        .into_iter()
        .map(|(name, n)| (name, n - before.get(name).unwrap_or(&0)));
    Ok(made.filter(|&(_, count)| count > 0).collect())
}

/// How often `work` calls that function of the emulator.
pub fn calls_to(function: &str, work: impl FnOnce() -> Result<()>) -> Result<u64> {
    let count = || cudrive_emulator::call_counts().get(function).copied().unwrap_or(0);
    let before = count();
    work().map(|()| count() - before)
}

pub fn create_streams(gpu: &Gpu, count: usize) -> Result<Vec<Stream>> {
    (0..count).map(|_| gpu.ctx.create_stream()).collect()
}

/// For what the emulator lacks. It gets a process of its own, in case it faults.
pub fn on_gpu(test: impl FnOnce(&Gpu) -> Outcome) {
    test_harness::isolated(|| test(&Gpu::open(0)?));
}

/// Dropping `object` on this thread, and another on a second one, leaves a capture intact.
pub fn check_drops_in_capture<T: Send>(gpu: &Gpu, make: impl Fn() -> Result<T>) -> Outcome {
    let (here, there, count) = (make()?, make()?, gpu.a.zeros::<u32>(1)?);
    let errors = handled_errors();
    let graph = gpu.a.capture(|| {
        gpu.bump(&gpu.a, &count, 1)?;
        drop(here);
        on_another_thread(|| drop(there));
        gpu.bump(&gpu.a, &count, 2)
    })?;
    run_once(&graph, &gpu.a)?;
    assert_eq!(gpu.a.download(&count)?, [3]);
    assert!(errors.lock().unwrap().is_empty(), "{errors:?}");
    Ok(())
}

/// What holds for every kind of memory: it is ordered across streams, outlasts its queued uses, is
/// owned by graphs, and can be dropped during a capture. `view` gives 64 elements.
pub fn check_is_a_buffer<B: Send>(
    gpu: &Gpu,
    make: impl Fn() -> Result<B>,
    view: impl Fn(&B) -> DeviceView<'_, u32>,
) -> Outcome {
    let (buffer, mut out) = (make()?, gpu.a.zeros::<u32>(64)?);
    gpu.stall(&gpu.a)?;
    gpu.a.fill(&mut view(&buffer).shared_mut(), 5)?;
    gpu.bump(&gpu.b, &view(&buffer), 1)?;
    gpu.stall(&gpu.a)?;
    gpu.mix(&gpu.a, &mut out, &view(&buffer), 0)?;
    drop(buffer);
    assert_eq!(gpu.b.download(&out)?, [6; 64]);

    let buffer = make()?;
    gpu.a.upload_into(&[1; 64], &mut view(&buffer).shared_mut())?;
    let work =
        || gpu.bump(&gpu.a, &view(&buffer), 2).and_then(|()| gpu.a.copy(&view(&buffer), &mut out));
    let mut exec = gpu.a.capture(work)?.instantiate()?;
    drop(buffer);
    gpu.ctx.synchronize()?;
    let successor = make()?;
    gpu.a.zero(&mut view(&successor).shared_mut())?;
    replay(&mut exec, &gpu.b)?;
    gpu.stall(&gpu.a)?;
    replay(&mut exec, &gpu.a)?;
    drop((exec, successor));
    assert_eq!(gpu.b.download(&out)?, [5; 64]);
    check_drops_in_capture(gpu, make)
}

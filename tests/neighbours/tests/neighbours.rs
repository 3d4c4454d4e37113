//! cudrive beside the libraries that its users have too. They all need a GPU.

use std::process::Command;

use cudarc::cublas::result as blas;
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::driver::{CudaContext, DevicePtr as _, PushKernelArg};
use cudarc::nccl::result as nccl;
use cudarc::nccl::sys::{ncclDataType_t, ncclRedOp_t};
use cudrive::{
    Context, DevicePtr, DeviceSlice, DeviceSpan, GraphCache, GraphCacheOptions, Kernel,
    LaunchConfig, Stream,
};
use test_harness::{Outcome, isolated};

const VECTOR: &str = include_str!("../../../kernels/vector.ptx");

/// Keeps `stream` busy, so that work which is out of order shows.
fn stall(stream: &Stream, spin: &Kernel) -> Outcome {
    // SAFETY: it touches no memory.
    Ok(unsafe { stream.launch(spin, LaunchConfig::new(1, 1), (50_000u32,)) }?)
}

fn open() -> Outcome<(Context, Stream, Stream, Kernel)> {
    let ctx = Context::new(0)?;
    let spin = ctx.load_library(include_str!("../../../kernels/testing.ptx"))?.kernel("spin")?;
    Ok((ctx.clone(), ctx.create_stream()?, ctx.create_stream()?, spin))
}

/// One runs other code between its graphs, and one inside them.
fn both_kinds_of_cache() -> [GraphCache; 2] {
    [false, true]
        .map(|on| GraphCache::with_options(&GraphCacheOptions::new().capture_other_code(on)))
}

#[test]
#[ignore = "needs a GPU and cuBLAS"]
fn cublas_multiplies_our_matrices_eagerly_and_in_a_capture() {
    isolated(|| {
        let (ctx, stream, other, spin) = open()?;
        let _current = ctx.enter()?;
        let (handle, mut workspace) = (blas::create_handle()?, stream.alloc::<u8>(32 << 20)?);
        // SAFETY: all three are live. With a workspace, cuBLAS allocates nothing during a capture.
        unsafe {
            blas::set_stream(handle, stream.as_raw().cast())?;
            cudarc::cublas::sys::cublasSetWorkspace_v2(
                handle,
                workspace.as_ptr().as_raw() as _,
                workspace.len(),
            )
            .result()?;
        }
        let (mut a, b, mut c) = (
            stream.zeros::<f32>(4)?,
            stream.upload(&[1f32, 2.0, 3.0, 4.0])?,
            stream.zeros::<f32>(4)?,
        );
        let mut multiply =
            |a: &DeviceSlice<f32>, b: &DeviceSlice<f32>, c: &mut DeviceSlice<f32>| -> Outcome {
                Ok(stream.with_ptrs((a, b, c, &mut workspace), |(a, b, c, _)| {
                    // SAFETY: each matrix is 2 by 2.
                    unsafe {
                        blas::sgemm(
                            handle,
                            CUBLAS_OP_N,
                            CUBLAS_OP_N,
                            2,
                            2,
                            2,
                            &1.0,
                            a.as_raw() as _,
                            2,
                            b.as_raw() as _,
                            2,
                            &0.0,
                            c.as_raw() as _,
                            2,
                        )
                    }
                })??)
            };
        multiply(&a, &b, &mut c)?;
        stall(&other, &spin)?;
        other.upload_into(&[1.0, 0.0, 1.0, 2.0], &mut a)?;
        multiply(&a, &b, &mut c)?;
        assert_eq!(other.download(&c)?, [3.0, 4.0, 7.0, 8.0]);

        let mut exec = stream.capture(|| multiply(&a, &b, &mut c))?.instantiate()?;
        drop(b);
        let _newer = stream.zeros::<f32>(4)?;
        other.fill(&mut a, 10.0)?;
        // SAFETY: the product is right for any values, and the handle is live.
        unsafe { exec.launch(&stream)? };
        assert_eq!(other.download(&c)?, [30.0, 30.0, 70.0, 70.0]);
        // SAFETY: its work has finished.
        Ok(unsafe { blas::destroy_handle(handle) }?)
    });
}

/// With one rank, the sum is that rank's own values.
#[test]
#[ignore = "needs a GPU and NCCL"]
fn nccl_reduces_our_buffers_on_our_stream() {
    isolated(|| {
        let ((_ctx, stream, other, spin), mut comm) = (open()?, std::ptr::null_mut());
        let check = |status: Result<_, nccl::NcclError>| {
            status.map(drop).map_err(|error| format!("{:?}", error.0))
        };
        // SAFETY: there is room for one communicator, on device 0.
        check(unsafe { nccl::comm_init_all(&mut comm, 1, &0) })?;
        let (mut values, mut sums) = (other.zeros::<f32>(1000)?, other.zeros::<f32>(1000)?);
        let reduce = |values: &DeviceSlice<f32>, sums: &mut DeviceSlice<f32>| -> Outcome {
            Ok(check(stream.with_ptrs((values, sums), |(values, sums)| {
                let (kind, sum) = (ncclDataType_t::ncclFloat32, ncclRedOp_t::ncclSum);
                let (from, to) = (values.as_raw() as _, sums.as_raw() as _);
                // SAFETY: both have 1000 floats.
                unsafe { nccl::all_reduce(from, to, 1000, kind, sum, comm, stream.as_raw().cast()) }
            })?)?)
        };
        for mut cache in both_kinds_of_cache() {
            for value in [1.0, 2.0, 3.0] {
                let step = || -> Outcome {
                    (0..4).try_for_each(|_| stream.fill(&mut values, value))?;
                    reduce(&values, &mut sums).and(Ok(stream.zero(&mut values)?))
                };
                // SAFETY: NCCL gets the stream only in `with_ptrs`, and can be captured.
                unsafe { cache.run(&stream, step) }?;
                assert_eq!(other.download(&sums)?, [value; 1000]);
            }
        }
        stall(&other, &spin)?;
        other.fill(&mut values, 2.5)?;
        reduce(&values, &mut sums)?;
        drop(values);
        assert_eq!(other.download(&sums)?, [2.5; 1000]);
        // SAFETY: its work has finished.
        Ok(check(unsafe { nccl::comm_destroy(comm) })?)
    });
}

#[test]
#[ignore = "needs a GPU, and Python with PyTorch"]
fn a_pytorch_tensor_comes_is_changed_and_goes_back_eagerly_and_in_its_graph() {
    isolated(|| {
        let plugin = std::env::current_exe()?.with_file_name("libtorch_plugin.so");
        let output = Command::new("timeout")
            .args(["200", "python3", "-c", include_str!("torch_plugin.py")])
            .arg(plugin)
            .output()?;
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(output.status.success() && stdout.contains("passed"), "{stdout}\n{stderr}");
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn cudarc_shares_a_context_a_stream_a_buffer_and_a_function() {
    isolated(|| {
        let their_ctx = CudaContext::new(0)?;
        let (their_stream, their_saxpy) = (
            their_ctx.new_stream()?,
            their_ctx.load_module(VECTOR.into())?.load_function("saxpy")?,
        );
        let their_x = their_stream.clone_htod(&[1f32, 2.0])?;
        let span =
            DeviceSpan::<f32>::new(DevicePtr::from_raw(their_x.device_ptr(&their_stream).0), 2);
        // SAFETY: cudarc's objects outlive ours, all work is on one stream, and saxpy has 2 floats of each buffer.
        unsafe {
            let ctx = Context::borrow_raw(their_ctx.cu_ctx().cast())?;
            assert_eq!(ctx, Context::new(0)?);
            let stream = Stream::borrow_raw(&ctx, their_stream.cu_stream().cast())?;
            let (x, mut y) = (stream.import(span, their_x)?, stream.upload(&[10f32, 20.0])?);
            let saxpy = Kernel::borrow_raw_function(&ctx, their_saxpy.cu_function().cast())?;
            stream.launch(&saxpy, LaunchConfig::new(1, 2), (2f32, &x, &mut y, 2u32))?;
            stream.with_ptrs((&x, &mut y), |(x, y)| {
                let (x, y, config) =
                    (x.as_raw(), y.as_raw(), cudarc::driver::LaunchConfig::for_num_elems(2));
                their_stream
                    .launch_builder(&their_saxpy)
                    .arg(&1f32)
                    .arg(&x)
                    .arg(&y)
                    .arg(&2u32)
                    .launch(config)
            })??;

            let given = y.into_raw()?;
            let their_y = their_stream.upgrade_device_ptr::<f32>(given.ptr().as_raw(), given.len());
            assert_eq!(their_stream.clone_dtoh(&their_y)?, [13.0, 26.0]);
            let back = DeviceSlice::<f32>::from_raw(
                &stream,
                DeviceSpan::new(DevicePtr::from_raw(their_y.leak()), 2),
            )?;
            assert_eq!(stream.download(&back)?, [13.0, 26.0]);
        }
        Ok(their_ctx.check_err()?)
    });
}

/// cuBLAS picks other kernels and cluster sizes as the length grows.
#[test]
#[ignore = "needs a GPU and cuBLAS"]
fn a_recaptured_or_cached_product_of_a_growing_length_equals_the_direct_one() {
    use cudarc::cublas::sys::{self, cudaDataType_t::CUDA_R_16BF};
    const MOST: usize = 4096;
    isolated(|| {
        let (ctx, stream, ..) = open()?;
        let _current = ctx.enter()?;
        let (handle, workspace) = (blas::create_handle()?, stream.alloc::<u8>(32 << 20)?);
        // SAFETY: all three are live.
        unsafe {
            blas::set_stream(handle, stream.as_raw().cast())?;
            sys::cublasSetWorkspace_v2(handle, workspace.as_ptr().as_raw() as _, workspace.len())
                .result()?;
        }
        // Numbers from 0.5 to 2 of either sign, as bfloat16.
        let number =
            |index: usize| (index.wrapping_mul(0x9e37_79b9) >> 11) as u16 & 0x80ff | 0x3f00;
        let input = stream.upload(&Vec::from_iter((0..MOST * MOST).map(number)))?;
        let output = stream.alloc::<u16>(MOST * MOST)?;
        let multiply = |[m, n, k]: [usize; 3]| -> Outcome {
            let ([m, n, k], buffers) = (
                [m, n, k].map(|size| size as i32),
                (&input, output.shared_mut(), workspace.shared_mut()),
            );
            Ok(stream.with_ptrs(buffers, |(input, output, _)| {
                let (input, [alpha, beta]) =
                    (input.as_raw() as _, [&1f32, &0f32].map(|x| std::ptr::from_ref(x).cast()));
                let (compute, algorithm) = (
                    sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                    sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
                );
                // SAFETY: no matrix is larger than its buffer.
                unsafe {
                    blas::gemm_ex(
                        handle,
                        CUBLAS_OP_N,
                        CUBLAS_OP_N,
                        m,
                        n,
                        k,
                        alpha,
                        input,
                        CUDA_R_16BF,
                        m,
                        input,
                        CUDA_R_16BF,
                        k,
                        beta,
                        output.as_raw() as _,
                        CUDA_R_16BF,
                        m,
                        compute,
                        algorithm,
                    )
                }
            })??)
        };
        let shapes: [fn(usize) -> [usize; 3]; 3] =
            [|len| [1024, 8 * len, 1024], |len| [32 * len, 16, 512], |len| [128, 64, 40 * len]];
        let mut clusters = std::collections::HashSet::new();
        let mut caches = both_kinds_of_cache();
        for shape in shapes {
            let mut exec = ctx.create_graph()?.instantiate()?;
            for size in (1..=100).map(shape) {
                let product = output.slice(..size[0] * size[1]);
                multiply(size)?;
                let direct = stream.download(&product)?;
                stream.zero(&mut product.shared_mut())?;
                let graph = stream.capture(|| multiply(size))?;
                let launches =
                    graph.nodes()?.into_iter().filter_map(|node| graph.kernel_node(node).ok());
                clusters.extend(launches.map(|launch| launch.config.get_cluster()));
                match exec.update(&graph) {
                    Err(error) if error.kind() == cudrive::ErrorKind::UpdateRefused => {
                        exec = graph.instantiate()?
                    }
                    outcome => outcome?,
                }
                // SAFETY: the product is right for any values, and the handle is live.
                unsafe { exec.launch(&stream)? };
                assert!(stream.download(&product)? == direct, "the replay differs at {size:?}");
                for cache in &mut caches {
                    let step = || -> Outcome {
                        (0..4)
                            .try_for_each(|_| stream.zero(&mut product.slice(..64).shared_mut()))?;
                        multiply(size)
                    };
                    stream.zero(&mut product.shared_mut())?;
                    // SAFETY: cuBLAS gets the stream only in `with_ptrs`, and can be captured.
                    unsafe { cache.run(&stream, step) }?;
                    assert!(stream.download(&product)? == direct, "the step differs at {size:?}");
                }
            }
        }
        assert!(clusters.len() > 2, "cuBLAS used only {clusters:?}, which tests too little");
        let [between, inside] = caches.map(|cache| cache.stats());
        assert_eq!((between.replayed, between.cuts.other_code), (299 * 4, 300));
        assert!(inside.replayed > 200 * 5 && inside.cuts.other_code == 0, "{inside:?}");
        // SAFETY: its work has finished.
        Ok(unsafe { blas::destroy_handle(handle) }?)
    });
}

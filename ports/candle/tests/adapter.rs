//! The adapter, used as candle uses it. The bundle runs candle itself.

use std::io;
use std::sync::Arc;

use cudarc::cudrive::sys;
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DevicePtr, LaunchConfig, PushKernelArg,
};
use test_harness::Outcome;

const ONE: LaunchConfig =
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };

struct Device {
    stream: Arc<CudaStream>,
    /// `out = 3 * out + input + k`.
    mix: CudaFunction,
    spin: CudaFunction,
}

impl Device {
    fn new() -> Outcome<Self> {
        let context = CudaContext::new(0)?;
        let module = context.load_module(include_str!("../../../kernels/testing.ptx").into())?;
        Ok(Self {
            stream: context.per_thread_stream(),
            mix: module.load_function("mix")?,
            spin: module.load_function("spin")?,
        })
    }

    fn stall(&self) -> io::Result<()> {
        // SAFETY: it touches no memory.
        unsafe { self.stream.launch_builder(&self.spin).arg(&20_000u32).launch(ONE) }
            .map_err(io::Error::other)
    }

    /// Passes the output as `&`, and a `usize` for an `unsigned`.
    fn mix(&self, out: &CudaSlice<u32>, input: &CudaSlice<u32>, k: u32) -> io::Result<()> {
        let mut launch = self.stream.launch_builder(&self.mix);
        // SAFETY: it updates one word and reads another.
        unsafe { launch.arg(out).arg(input).arg(&k).arg(&1usize).launch(ONE) }
            .map_err(io::Error::other)
    }

    /// Passes the addresses as integers, as candle's strided copy does.
    fn mix_by_address(&self, out: &CudaSlice<u32>, input: &CudaSlice<u32>) -> io::Result<()> {
        let _guards = (out.device_ptr(&self.stream).1, input.device_ptr(&self.stream).1);
        let [out, input] = [out, input].map(|buffer| buffer.slice(0..).device_ptr(&self.stream).0);
        let mut launch = self.stream.launch_builder(&self.mix);
        // SAFETY: as in `mix`.
        unsafe { launch.arg(&out).arg(&input).arg(&0u32).arg(&1u32).launch(ONE) }
            .map_err(io::Error::other)
    }

    fn read(&self, buffer: &CudaSlice<u32>) -> Outcome<Vec<u32>> {
        Ok(self.stream.clone_dtoh(buffer)?)
    }
}

/// A thread keeps its current context alive, and the harness looks for leaks.
fn on_own_thread(test: fn() -> Outcome) {
    test_harness::isolated(|| {
        Ok(std::thread::spawn(move || test().map_err(|error| error.to_string())).join().unwrap()?)
    });
}

/// Stands for a C launcher.
fn store(address: u64, value: u32, stream: sys::CUstream) {
    // SAFETY: the tests pass one live word.
    let status = unsafe { sys::driver().unwrap().cuMemsetD32Async(address, value, 1, stream) };
    assert_eq!(status, sys::CUresult::CUDA_SUCCESS);
}

#[test]
fn an_output_that_is_passed_as_shared_or_by_address_is_ordered_as_a_write() {
    on_own_thread(|| {
        let (first, second) = (Device::new()?, Device::new()?);
        let (input, out) = (first.stream.clone_htod(&[5u32])?, first.stream.alloc_zeros(1)?);
        first.stall()?;
        first.mix(&out, &input, 1)?;
        assert_eq!(second.read(&out)?, [6]);
        first.stall()?;
        first.mix_by_address(&out, &input)?;
        assert_eq!(second.read(&out)?, [23]);
        Ok(())
    });
}

#[test]
fn work_on_stream_0_is_in_order() {
    on_own_thread(|| {
        let device = Device::new()?;
        let (input, out) = (device.stream.clone_htod(&[5u32])?, device.stream.alloc_zeros(1)?);
        device.stall()?;
        device.mix(&out, &input, 0)?;
        store(input.device_ptr(&device.stream).0, 100, std::ptr::null_mut());
        device.mix(&out, &input, 0)?;
        assert_eq!(device.read(&out)?, [115]);
        Ok(())
    });
}

#[test]
fn steps_become_graphs_and_give_the_same_values() {
    on_own_thread(|| {
        let device = Device::new()?;
        let (out, mut expected) = (device.stream.alloc_zeros(1)?, 0u32);
        for round in 0..6u32 {
            let step = || {
                for k in 0..4 {
                    let input = device
                        .stream
                        .clone_htod(&vec![round; 1 + round as usize])
                        .map_err(io::Error::other)?;
                    device.mix(&out, &input, k)?;
                    device.mix_by_address(&out, &input)?;
                    expected = [round + k, round]
                        .iter()
                        .fold(expected, |sum, term| sum.wrapping_mul(3).wrapping_add(*term));
                }
                io::Result::Ok(())
            };
            // SAFETY: no other code uses the GPU.
            unsafe { device.stream.cached_step(step)? };
        }
        assert_eq!(device.read(&out)?, [expected]);
        let stats = device.stream.cache_stats();
        assert!(stats.replayed >= 4 * 12 && stats.cuts.other_code == 0, "{stats:?}");
        Ok(())
    });
}

#[test]
fn a_c_launcher_in_a_step_comes_after_the_work_before_it() {
    on_own_thread(|| {
        let device = Device::new()?;
        for _ in 0..4 {
            let (input, out) = (device.stream.clone_htod(&[1u32])?, device.stream.alloc_zeros(1)?);
            let step = || {
                device.mix(&out, &input, 0)?;
                // candle takes the stream and the address early, and drops the guard at once.
                let (raw, address) =
                    (device.stream.cu_stream(), input.device_ptr(&device.stream).0);
                device.mix(&out, &input, 0)?;
                store(address, 100, raw);
                device.mix(&out, &input, 0)
            };
            // SAFETY: the launcher gets the stream within the step.
            unsafe { device.stream.cached_step(step)? };
            assert_eq!(device.read(&out)?, [112]);
        }
        Ok(())
    });
}

#[test]
fn copies_take_a_longer_destination_and_refuse_a_shorter_one() {
    on_own_thread(|| {
        let stream = Device::new()?.stream;
        let (source, mut longer, mut host) =
            (stream.clone_htod(&[1u16, 2, 3])?, stream.alloc_zeros::<u16>(5)?, [9; 6]);
        stream.memcpy_dtod(&source.slice(1..), &mut longer.slice_mut(2..))?;
        stream.memcpy_htod(&[7], &mut longer)?;
        stream.memcpy_dtoh(&longer.clone(), &mut host)?;
        assert_eq!(host, [7, 0, 2, 3, 0, 9]);
        assert!(stream.memcpy_dtod(&source, &mut longer.slice_mut(3..)).is_err());
        assert!(stream.memcpy_dtoh(&longer, &mut [0; 4]).is_err());
        assert!(stream.alloc_zeros::<u64>(usize::MAX / 4).is_err());
        Ok(())
    });
}

//! Times a checked launch beside the same launch through the raw driver: `bench [OUTDIR]`.

use std::ffi::c_void;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use cudrive::sys::CUresult;
use cudrive::{Context, LaunchConfig};

const ROUNDS: usize = 1001;
/// Few enough that the driver's queue never fills, which would time the device and not the host.
const LAUNCHES: usize = 200;
const LEN: usize = 256;

fn main() -> Result<()> {
    let ctx = Context::new(0)?;
    let (device, version) = (ctx.device().name()?, cudrive::driver_version()?);
    ensure!(!device.contains("emulator"), "the benchmark needs a real GPU");
    let (_current, driver, stream) = (ctx.enter()?, cudrive::sys::driver()?, ctx.create_stream()?);
    let add = ctx.load_library(include_str!("../../kernels/vector.ptx"))?.kernel("add")?;
    let (a, b, mut sum) =
        (stream.upload(&[1f32; LEN])?, stream.upload(&[2f32; LEN])?, stream.zeros::<f32>(LEN)?);

    // Both sides use one stream, so its handle is out and each checked launch also asks about capture.
    let (function, raw_stream, len) = (add.as_raw_function(), stream.as_raw(), LEN as u32);
    let addresses = [a.as_ptr(), b.as_ptr(), sum.as_ptr()];
    let launch_raw = || {
        let mut params: [*const c_void; 4] = [
            (&raw const addresses[0]).cast(),
            (&raw const addresses[1]).cast(),
            (&raw const addresses[2]).cast(),
            (&raw const len).cast(),
        ];
        let (params, no_extra) = (params.as_mut_ptr().cast(), std::ptr::null_mut());
        // SAFETY: the kernel reads `len` floats of two buffers and writes `len` of the third.
        let status = unsafe {
            driver.cuLaunchKernel(function, 1, 1, 1, len, 1, 1, 0, raw_stream, params, no_extra)
        };
        ensure!(status == CUresult::CUDA_SUCCESS, "the raw launch failed: {status:?}");
        Ok(())
    };

    let mut times = [Vec::new(), Vec::new()];
    for round in 0..2 * ROUNDS {
        // Raw, checked, checked, raw: neither side always goes first.
        let side = round.div_ceil(2) % 2;
        stream.zero(&mut sum)?;
        stream.synchronize()?;
        let start = Instant::now();
        for _ in 0..LAUNCHES {
            match side {
                0 => launch_raw()?,
                // SAFETY: as for the raw launch.
                _ => unsafe {
                    stream.launch(&add, LaunchConfig::for_elements(LEN), (&a, &b, &mut sum, len))
                }?,
            }
        }
        times[side].push(start.elapsed().as_secs_f64() * 1e6 / LAUNCHES as f64);
        ensure!(stream.download(&sum)? == [3.0; LEN], "the result is wrong");
    }

    let [raw, checked] = times.map(quartiles);
    println!(
        "{device}, CUDA {version}: µs for a launch, as median (quartiles) of {ROUNDS} interleaved rounds"
    );
    for (name, [low, median, high]) in [("raw", raw), ("cudrive", checked)] {
        println!("{name:8} {median:.3} ({low:.3} to {high:.3})");
    }
    println!("ratio    {:.3}", checked[1] / raw[1]);
    if let Some(dir) = std::env::args_os().nth(1) {
        let rows = serde_json::json!([{ "name": "launch", "raw": raw[1], "cudrive": checked[1] }]);
        let report =
            serde_json::json!({ "device": device, "driver": version.to_string(), "rows": rows });
        std::fs::write(Path::new(&dir).join("bench.json"), format!("{report:#}\n"))?;
    }
    Ok(())
}

fn quartiles(mut samples: Vec<f64>) -> [f64; 3] {
    samples.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| samples[samples.len() * quarter / 4])
}

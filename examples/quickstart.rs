//! Loads kernels, prints their parameters, and runs one computation eagerly and as a graph.

use std::error::Error;
use std::time::{Duration, Instant};

use cudrive::{Context, DeviceSlice, LaunchConfig, Library, Stream};
use cudrive_emulator::Backend;

const LEN: usize = 1024;
const STEPS: usize = 50;
const HEATING: f32 = 0.01;

fn main() -> Result<(), Box<dyn Error>> {
    let backend = cudrive_emulator::install_if_no_gpu()?;
    let ctx = Context::new(0)?;
    println!("Running on {backend}: {}, CUDA {}", ctx.device().name()?, cudrive::driver_version()?);

    let library = ctx.load_library(include_str!("../kernels/vector.ptx"))?;
    println!("The parameters of saxpy(float a, const float *x, float *y, unsigned n):");
    for param in library.kernel("saxpy")?.params()? {
        println!("  {} bytes at offset {}", param.size(), param.offset());
    }

    let sources: Vec<f32> = (0..LEN).map(|i| (i % 7) as f32).collect();
    let expected = diffuse_on_cpu(&sources);
    let stream = ctx.create_stream()?;
    let sources = stream.upload(&sources)?;
    let mut result = stream.zeros::<f32>(LEN + 1)?;
    let rounds = if backend == Backend::Gpu { 20 } else { 1 };

    let eager = best_time(rounds, &stream, || diffuse(&stream, &library, &sources, &mut result))?;
    check("Eager", &stream.download(&result)?, &expected)?;

    // The same code, recorded once. Its temporary buffers now belong to the graph.
    let graph = stream.capture(|| diffuse(&stream, &library, &sources, &mut result))?;
    let mut exec = graph.instantiate()?;
    stream.zero(&mut result)?;
    // SAFETY: these kernels are right for any values.
    let replayed = best_time(rounds, &stream, || unsafe { exec.launch(&stream) })?;
    check("Graph", &stream.download(&result)?, &expected)?;

    let nodes = graph.node_count()?;
    match backend {
        Backend::Gpu => {
            println!("{nodes} operations took {eager:.0?} eagerly and {replayed:.0?} as a graph")
        }
        _ => println!(
            "{nodes} operations took the CPU's interpreter {eager:.0?} eagerly and {replayed:.0?} as a graph, \
             which says nothing about a GPU"
        ),
    }
    Ok(())
}

/// Heats a ring and lets the heat spread. `result` gets the temperatures, and then their sum.
fn diffuse(
    stream: &Stream,
    library: &Library,
    sources: &DeviceSlice<f32>,
    result: &mut DeviceSlice<f32>,
) -> cudrive::Result<()> {
    let (saxpy, smooth, sum) =
        (library.kernel("saxpy")?, library.kernel("smooth")?, library.kernel("sum")?);
    let (config, len) = (LaunchConfig::for_elements(LEN), LEN as u32);
    let (mut heat, mut next) = (stream.zeros::<f32>(LEN)?, stream.alloc::<f32>(LEN)?);
    for _ in 0..STEPS {
        // SAFETY: each kernel reads `len` floats of its first buffer and writes `len` of its second.
        unsafe {
            stream.launch(&saxpy, config, (HEATING, sources, &mut heat, len))?;
            stream.launch(&smooth, config, (&heat, &mut next, len))?;
        }
        std::mem::swap(&mut heat, &mut next);
    }
    let (mut temperatures, mut total) = result.split_at_mut(LEN);
    stream.copy(&heat, &mut temperatures)?;
    stream.zero(&mut total)?;
    // SAFETY: it reads `len` floats and adds to one.
    unsafe { stream.launch(&sum, config, (&heat, total, len)) }
}

fn diffuse_on_cpu(sources: &[f32]) -> Vec<f32> {
    let mut heat = vec![0.0; LEN];
    for _ in 0..STEPS {
        let heated = |i: usize| HEATING * sources[i % LEN] + heat[i % LEN];
        heat = (LEN..2 * LEN)
            .map(|i| 0.25 * heated(i - 1) + 0.5 * heated(i) + 0.25 * heated(i + 1))
            .collect();
    }
    heat.push(heat.iter().sum());
    heat
}

fn best_time(
    rounds: usize,
    stream: &Stream,
    mut work: impl FnMut() -> cudrive::Result<()>,
) -> cudrive::Result<Duration> {
    (0..rounds).try_fold(Duration::MAX, |best, _| {
        let start = Instant::now();
        work()?;
        stream.synchronize()?;
        Ok(best.min(start.elapsed()))
    })
}

fn check(name: &str, found: &[f32], expected: &[f32]) -> Result<(), String> {
    let is_close =
        |index: usize| (found[index] - expected[index]).abs() <= 1e-4 * expected[index].abs();
    if let Some(index) = (0..expected.len()).find(|&index| !is_close(index)) {
        return Err(format!(
            "{name}: element {index} is {}, and the CPU gives {}",
            found[index], expected[index]
        ));
    }
    println!("{name}: all {} values match the CPU's (total heat {:.2})", found.len(), found[LEN]);
    Ok(())
}

//! Builds a graph node by node, updates it between replays, and prints it for Graphviz.
//!
//! `cargo run --example graph_builder -- graph.dot` also writes the picture to that file.

use std::error::Error;
use std::sync::mpsc;

use cudrive::{Context, LaunchConfig};

const LEN: usize = 512;

fn main() -> Result<(), Box<dyn Error>> {
    let backend = cudrive_emulator::install_if_no_gpu()?;
    println!("Running on {backend}");
    let ctx = Context::new(0)?;
    let stream = ctx.create_stream()?;
    let library = ctx.load_library(include_str!("../kernels/vector.ptx"))?;
    let (saxpy, sum) = (library.kernel("saxpy")?, library.kernel("sum")?);
    let (config, len) = (LaunchConfig::for_elements(LEN), LEN as u32);

    let (mut input, mut output) = (ctx.alloc_pinned::<f32>(LEN)?, ctx.alloc_pinned::<f32>(1)?);
    let (mut x, mut y) = (stream.alloc::<f32>(LEN)?, stream.alloc::<f32>(LEN)?);
    let mut total = stream.alloc::<f32>(1)?;

    // output = sum(a * input + offset). Nodes that no path connects run side by side.
    let graph = ctx.create_graph()?;
    let upload = graph.add_copy(&[], &input, &mut x)?;
    let offset = graph.add_fill(&[], &mut y, 1.0)?;
    let clear = graph.add_fill(&[], &mut total, 0.0)?;
    // SAFETY: saxpy reads `len` floats of x and updates `len` of y.
    let scale =
        unsafe { graph.add_kernel(&[upload, offset], &saxpy, config, (2.0f32, &x, &mut y, len))? };
    // SAFETY: sum reads `len` floats of y and adds to the total.
    let reduce = unsafe { graph.add_kernel(&[scale, clear], &sum, config, (&y, &mut total, len))? };
    let download = graph.add_copy(&[reduce], &total, &mut output)?;
    let (announce, announcements) = mpsc::channel();
    graph.add_host_fn(&[download], move || _ = announce.send(()))?;

    let picture = graph.to_dot()?;
    print!("{picture}");
    if let Some(path) = std::env::args_os().nth(1) {
        std::fs::write(path, picture)?;
    }

    let mut exec = graph.instantiate()?;
    for (value, a, addend) in [(1.0, 2.0f32, 1.0), (3.0, 0.5, 0.25), (2.0, -1.0, 8.0)] {
        input.write()?.fill(value);
        exec.set_fill(offset, &mut y, addend)?;
        // SAFETY: the buffers are those that the node was built with, and any values will do.
        unsafe {
            exec.set_kernel(scale, &saxpy, config, (a, &x, &mut y, len))?;
            exec.launch(&stream)?;
        }
        announcements.recv()?;
        let (found, expected) = (output.read()?[0], LEN as f32 * (a * value + addend));
        println!("The sum of {LEN} times ({a} * {value} + {addend}) is {found}");
        if found != expected {
            return Err(format!("it should be {expected}").into());
        }
    }
    Ok(())
}

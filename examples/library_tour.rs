//! Lists a library's kernels, parameters, attributes and variables, then runs a kernel in a graph and
//! updates it there.

use std::error::Error;

use cudrive::{Context, In, Kernel, KernelAttribute, LaunchConfig, Out};

fn describe(kernel: &Kernel) -> cudrive::Result<()> {
    println!("Kernel {}", kernel.name());
    #[cfg(feature = "demangle")]
    println!("  which is {}", kernel.demangled_name());
    for (index, param) in kernel.params()?.iter().enumerate() {
        println!(
            "  parameter {index}: {} bytes at {}, {:?}",
            param.size(),
            param.offset(),
            param.kind()
        );
    }
    for attribute in [
        KernelAttribute::MAX_THREADS_PER_BLOCK,
        KernelAttribute::STATIC_SHARED_MEMORY,
        KernelAttribute::REGISTERS,
    ] {
        println!("  {attribute:?}: {}", kernel.attribute(attribute)?);
    }
    let threads = kernel.suggested_block_size(0)?.threads;
    println!(
        "  best with {threads} threads, in {} blocks on each multiprocessor",
        kernel.max_active_blocks(threads, 0)?
    );
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("Running on {}", cudrive_emulator::install_if_no_gpu()?);
    let ctx = Context::new(0)?;
    let library = ctx.load_library(include_str!("../kernels/library.ptx"))?;
    assert_eq!(library.kernel_count()?, 2);
    library.kernels()?.iter().try_for_each(describe)?;
    for global in library.image().ok_or("the library has no image")?.globals()? {
        println!("Variable {}: {} bytes, {:?}", global.name(), global.size(), global.kind());
    }

    let (stream, graph, config) =
        (ctx.create_stream()?, ctx.create_graph()?, LaunchConfig::new(1, 4));
    let weigh = library.kernel("weigh")?.typed::<(In<f32>, Out<f32>, u32)>()?;
    let (ones, tens, mut y) =
        (stream.upload(&[1.0; 4])?, stream.upload(&[10.0; 4])?, stream.zeros(4)?);
    // SAFETY: weigh reads and writes 4 floats. Its variables are only ever used on this one stream.
    let (node, mut exec) = unsafe {
        let node =
            graph.add_kernel(&[], weigh.untyped(), config, weigh.args((&ones, &mut y, 4)))?;
        let mut exec = graph.instantiate()?;
        exec.launch(&stream)?;
        (node, exec)
    };
    assert_eq!(stream.download(&y)?, [1.0, 2.0, 3.0, 4.0]);

    stream.upload_into(&[4.0f32, 3.0, 2.0, 1.0], &mut library.global("weights")?)?;
    // SAFETY: as above.
    unsafe {
        exec.set_kernel(node, weigh.untyped(), config, weigh.args((&tens, &mut y, 3)))?;
        exec.launch(&stream)?;
    }
    let (y, calls) = (stream.download(&y)?, stream.download(&library.global::<u32>("calls")?)?);
    println!("With new weights and arguments, the graph gives {y:?}, and `calls` is {}", calls[0]);
    assert_eq!((y, calls), (vec![40.0, 30.0, 20.0, 4.0], vec![9]));
    Ok(())
}

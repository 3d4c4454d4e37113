//! The `cudrive` command.

mod bindgen;
mod devices;
mod doctor;
mod inspect;
mod output;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Looks at CUDA kernels, GPUs and the driver.
#[derive(Parser)]
#[command(name = "cudrive", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Lists the targets, kernels and parameters in a file. It needs no GPU.
    Inspect(inspect::Arguments),
    /// Compiles CUDA C++ with nvcc, and writes its image and a typed Rust function for each kernel.
    Bindgen(bindgen::Arguments),
    /// Lists the GPUs.
    Devices {
        /// Prints JSON.
        #[arg(long)]
        json: bool,
    },
    /// Says which driver is found, or why none is, and what to do. It fails if no GPU works.
    Doctor,
}

fn main() -> ExitCode {
    let out = &mut io::BufWriter::new(io::stdout().lock());
    let result = match Arguments::parse().command {
        Command::Inspect(arguments) => inspect::run(out, &arguments),
        Command::Bindgen(arguments) => bindgen::run(arguments),
        Command::Devices { json } => devices::run(out, json),
        Command::Doctor => doctor::run(out),
    };
    let flushed = out.flush();
    match result.and(flushed.map_err(Into::into)) {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has all that it wants.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|e: &io::Error| e.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            _ = writeln!(io::stderr(), "cudrive: {error}");
            ExitCode::FAILURE
        }
    }
}

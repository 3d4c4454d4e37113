//! Rows for the emulator's interpreter. Run them with and without `CUDRIVE_CHECK=all`, to see what the checks cost.

use anyhow::Result;
use cudrive::{Context, LaunchConfig};

use crate::measure::{Row, time};

const VECTOR: &str = include_str!("../../kernels/vector.ptx");
const MISTAKES: &str = include_str!("../../kernels/mistakes.ptx");
const ORDINARY: &str = include_str!("../../kernels/ordinary.ptx");

/// Each row's name, its kernel, and its blocks of 64 threads.
const ROWS: [(&str, &str, &str, u32); 7] = [
    ("emulator_add", VECTOR, "add", 2000),
    ("emulator_add_10x", VECTOR, "add", 20_000),
    ("emulator_atomics", MISTAKES, "global_histogram_right", 2000),
    ("emulator_tiles", MISTAKES, "overwrite_tile_right", 1000),
    ("emulator_shuffles", MISTAKES, "shuffle_from_exited_right", 1000),
    ("emulator_lock", MISTAKES, "spin_lock_right", 4000),
    ("emulator_sort", ORDINARY, "sort_descending", 50),
];

/// This chooses the process's driver, unless `CUDRIVE_DRIVER` does.
pub fn rows() -> Result<()> {
    if std::env::var_os(cudrive::sys::DRIVER_VARIABLE).is_none() {
        cudrive_emulator::install()?;
    }
    let stream = Context::new(0)?.create_stream()?;
    for (name, image, kernel, blocks) in ROWS {
        let (kernel, len) = (stream.context().load_library(image)?.kernel(kernel)?, 64 * blocks);
        let (input, mut output) =
            (stream.upload(&Vec::from_iter(0..len))?, stream.zeros::<u32>(len as usize)?);
        let config = LaunchConfig::new(blocks, 64);
        let round = |_| {
            time(|| {
                // SAFETY: no kernel touches more than `len` elements of either buffer.
                unsafe {
                    match image == VECTOR {
                        true => stream.launch(&kernel, config, (&input, &input, &mut output, len)),
                        false => stream.launch(&kernel, config, (&mut output, &input)),
                    }
                }?;
                Ok(stream.synchronize()?)
            })
        };
        Row::measure(name, 5, vec![("cudrive", Some(Box::new(round)))])?;
    }
    Ok(())
}

//! Checks that candle's models give the same results on cudarc and on cudrive, and times them.
//!
//! One program cannot hold both, since they have the same crate name. So each way of running the models is a
//! process, and this one gives them their turns.

mod compare;
mod decode;
mod embed;
#[path = "../../../../bench/src/measure.rs"]
#[allow(dead_code, reason = "the main benchmark uses the rest")]
mod measure;
mod worker;

use std::path::Path;

use anyhow::{Result, bail};

const USAGE: &str = "usage: candle-check trim MODEL_DIR NEW_MODEL_DIR
       candle-check compare CUDARC_BUILD MODEL_DIR OUTDIR [small]";

/// How large the work is.
#[derive(Clone, Copy, PartialEq)]
enum Size {
    Full,
    /// Small enough for an emulator. The times then mean nothing.
    Small,
}

fn main() -> Result<()> {
    let mut args = Vec::from_iter(std::env::args().skip(1));
    let size = args.pop_if(|last| last == "small").map_or(Size::Full, |_| Size::Small);
    match Vec::from_iter(args.iter().map(String::as_str))[..] {
        ["trim", from, to] => embed::trim_model(Path::new(from), Path::new(to)),
        ["compare", cudarc, model, out] => {
            compare::run(Path::new(cudarc), Path::new(model), Path::new(out), size)
        }
        ["serve", mode, model] => worker::serve(mode, Path::new(model), size),
        _ => bail!(USAGE),
    }
}

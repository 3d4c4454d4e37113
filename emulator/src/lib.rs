//! A strict emulator of the CUDA driver, for testing GPU code where there is no GPU.
//!
//! It implements the driver's C interface on the CPU and interprets real PTX, so the same program
//! runs on it as on a GPU. It also [reports](Report) mistakes that a GPU hides, such as two streams
//! racing for a buffer, whatever the schedule happens to be. It is a test tool, and slow.
//!
//! ```
//! let backend = cudrive_emulator::install_if_no_gpu()?;
//! println!("running on {backend}");
//! // From here on, use cudrive as usual.
//! assert!(cudrive_emulator::take_reports().is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! There is one emulator in a process. Tests that [configure](Config) or steer it, or that count
//! its [live objects](live_objects), each need a [process of their own](isolated).

mod api;
mod config;
mod control;
#[cfg(unix)]
pub mod graphics;
mod install;
mod isolate;
mod machine;
mod ptx;
mod report;

pub use crate::config::{Config, configure};
pub use crate::control::{
    Hold, call_count, call_counts, fail_call, hold, live_objects, on_call, on_return, take_reports,
};
pub use crate::install::{
    BACKEND_VARIABLE, Backend, ChoiceError, driver, install, install_if_no_gpu,
};
pub use crate::isolate::isolated;
pub use crate::report::{Report, ReportKind};

/// What fresh memory is filled with, so that reading it shows.
const UNINITIALIZED: u8 = 0xa5;
const DEVICE_NAME: &str = "cudrive emulator (not a GPU)";

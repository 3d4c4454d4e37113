#![doc = include_str!("../README.md")]

#[cfg(any(feature = "cudnn", feature = "nccl"))]
compile_error!("cudrive's adapter does not cover candle's features `cudnn` and `nccl`");

#[macro_use]
mod loading;

pub mod cublas;
pub mod curand;
pub mod driver;
pub mod nvrtc;

/// The crate underneath.
pub use cudrive;

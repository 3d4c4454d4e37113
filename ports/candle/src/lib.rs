#![doc = include_str!("../README.md")]

#[macro_use]
mod loading;

pub mod cublas;
pub mod curand;
pub mod driver;
pub mod nvrtc;

/// The crate underneath.
pub use cudrive;

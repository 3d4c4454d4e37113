//! The manual.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/memory.md")]
#[cfg_attr(feature = "nvrtc", doc = include_str!("../docs/kernels.md"))]
#[doc = include_str!("../docs/interop.md")]
#[doc = include_str!("../docs/graphs.md")]
#[doc = include_str!("../docs/safety.md")]
#[doc = include_str!("../docs/emulator.md")]
mod the_manuals_code_runs {}

//! The manual, with one page for each topic. Start with the [guide].
//!
//! This module exists only in the documentation, so code cannot import it.

/// Declares a page of `docs/`, in the form that `build.rs` gives it.
macro_rules! page {
    ($name:ident, $summary:literal) => {
        #[doc = concat!($summary, "\n\n")]
        #[doc = include_str!(concat!(env!("OUT_DIR"), "/", stringify!($name), ".md"))]
        pub mod $name {}
    };
}

page!(guide, "Contexts, buffers, streams, launches, timing, errors and environment variables.");
page!(memory, "Pools; pinned, managed and virtual memory; textures; several GPUs and processes.");
page!(
    bindings,
    "From a `.cu` file to a typed Rust call, with `cudrive-build` or `cudrive bindgen`."
);
page!(kernels, "Names, parameters, what a kernel writes, typed launches and launch attributes.");
// The page's example compiles only with the feature.
#[cfg(any(feature = "nvrtc", not(doctest)))]
page!(compiling, "Compiling CUDA C++ to PTX by hand, or at run time with NVRTC.");
page!(
    images,
    "Reading and checking PTX, cubins, fatbins and host libraries, and the `cudrive` command."
);
page!(steps, "`GraphCache`: graph speed for ordinary code whose steps change.");
page!(graphs, "Capture, building, updates, loops on the device and `parallelize`.");
page!(interop, "cuBLAS, NCCL, PyTorch, raw handles and coming from cudarc.");
// The page's examples use descriptors.
#[cfg(any(unix, not(doctest)))]
page!(graphics, "Sharing memory with Vulkan, wgpu and OpenGL.");
page!(safety, "What cudrive guarantees, what `unsafe` asks of you, and which calls block.");
page!(emulator, "Testing your crate with no GPU.");
page!(performance, "Measured figures and their method.");
page!(coverage, "Which driver functions are wrapped.");

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}

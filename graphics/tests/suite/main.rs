//! These need a GPU, NVRTC, and the Vulkan and EGL loaders. Each runs in a process of its own.

mod opengl;
mod vulkan;

use cudrive::ErrorKind;

const SIZE: [u32; 2] = [200, 120];
const WORDS: usize = (SIZE[0] * SIZE[1]) as usize;

/// Also fails if a drop does.
fn on_gpu(test: impl FnOnce() -> anyhow::Result<()>) {
    test_harness::in_child("", &[], || {
        cudrive::set_error_handler(|error| {
            eprintln!("a drop failed: {error}");
            std::process::exit(1)
        });
        Ok(test().map_err(|error| format!("{error:#}"))?)
    });
}

#[track_caller]
fn fails<T: std::fmt::Debug>(result: cudrive::Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    println!("{error}");
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{:?}: {error}",
        error.kind()
    );
}

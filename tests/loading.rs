//! Finding the driver, with real shared libraries: the emulator's, and stubs that `rustc` builds here.
#![cfg(target_os = "linux")]

use std::path::{Path, PathBuf};
use std::process::Command;

use cudrive::{Context, ErrorKind, sys};
use test_harness::{Outcome, in_child};

/// What the toolkit's stub does.
const STUB: &str = r#"
    #[no_mangle] extern "C" fn cuInit(_: u32) -> u32 { 34 }
    #[no_mangle] extern "C" fn cuDriverGetVersion(_: *mut i32) -> u32 { 34 }"#;

/// Cargo builds it beside this test, as a dev-dependency.
fn emulator() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libcuda_emulator.so")
}

/// A folder of libraries, each built from its source or else the emulator.
fn folder(name: &str, libraries: &[(&str, Option<&str>)]) -> String {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("loading").join(name);
    if !test_harness::is_child() {
        _ = std::fs::remove_dir_all(&dir);
        std::fs::create_dir_all(&dir).unwrap();
        for (file, source) in libraries {
            let Some(source) = source else {
                std::os::unix::fs::symlink(emulator(), dir.join(file)).unwrap();
                continue;
            };
            std::fs::write(dir.join("fake.rs"), source).unwrap();
            let built = Command::new("rustc")
                .args(["--crate-type=cdylib", "fake.rs", "-o", file])
                .current_dir(&dir)
                .status();
            assert!(built.unwrap().success());
        }
    }
    dir.into_os_string().into_string().unwrap()
}

fn searching(path: &str, test: impl FnOnce() -> Outcome) {
    in_child("", &[("LD_LIBRARY_PATH", path), ("CUDRIVE_DRIVER", "")], test);
}

fn runs_a_kernel() -> Outcome {
    let stream = Context::new(0)?.create_stream()?;
    let kernel =
        stream.context().load_library(include_str!("../kernels/images.ptx"))?.kernel("add_one")?;
    let mut buffer = stream.upload(&[41u32])?;
    // SAFETY: the kernel updates one word.
    unsafe { stream.launch(&kernel, cudrive::LaunchConfig::new(1, 1), (&mut buffer, 1u32))? };
    assert_eq!(stream.download(&buffer)?, [42]);
    assert!(stream.context().device().name()?.contains("emulator"));
    Ok(())
}

/// Even a panic that is caught would end a program built with `panic = "abort"`.
fn has_no_driver(words: &[&str]) -> Outcome {
    std::panic::set_hook(Box::new(|_| std::process::abort()));
    let (available, version, context) =
        (cudrive::is_available(), cudrive::driver_version(), Context::new(0));
    drop(std::panic::take_hook());
    let error = context.unwrap_err();
    assert!(!available && version.is_err() && error.kind() == ErrorKind::NoDriver);
    words
        .iter()
        .for_each(|word| assert!(error.to_string().contains(word), "{word:?} is not in: {error}"));
    Ok(())
}

#[test]
fn a_missing_driver_is_an_error_and_the_emulator_can_still_be_installed() {
    in_child("", &[("CUDRIVE_DRIVER", "/no/such/libcuda.so")], || {
        has_no_driver(&["/no/such/libcuda.so", "No such file"])?;
        cudrive_emulator::install()?;
        runs_a_kernel()
    });
}

#[test]
fn the_variable_names_the_driver_and_nothing_replaces_it() {
    in_child(
        "",
        &[("CUDRIVE_DRIVER", emulator().to_str().unwrap()), ("CUDRIVE_BACKEND", "")],
        || {
            runs_a_kernel()?;
            assert!(matches!(
                cudrive_emulator::install(),
                Err(sys::LoadError::AlreadyLoaded { .. })
            ));
            assert_eq!(cudrive_emulator::install_if_no_gpu()?, cudrive_emulator::Backend::Emulator);
            assert!(
                sys::Function::ALL.iter().all(|&function| sys::driver().unwrap().has(function))
            );
            Ok(())
        },
    );
}

#[test]
fn the_versioned_name_alone_loads() {
    searching(&folder("versioned", &[("libcuda.so.1", None)]), runs_a_kernel);
}

#[test]
fn the_real_driver_wins_over_a_stub_that_comes_first() {
    let stubs = folder("stubs-first", &[("libcuda.so", Some(STUB))]);
    searching(
        &format!("{stubs}:{}", folder("real-second", &[("libcuda.so.1", None)])),
        runs_a_kernel,
    );
}

#[test]
fn a_stub_and_another_library_are_told_for_what_they_are() {
    // Both names are taken, so that the machine's own driver, if it has one, is not found.
    let path = folder("no-driver", &[("libcuda.so.1", Some("")), ("libcuda.so", Some(STUB))]);
    searching(&path, || {
        has_no_driver(&[
            "\"libcuda.so.1\": not a CUDA driver",
            "\"libcuda.so\": the toolkit's stub",
        ])
    });
}

#[test]
fn only_the_shared_emulator_defines_the_drivers_symbols() {
    let defines_cu_init = |file: PathBuf| {
        let symbols = Command::new("nm").arg("--defined-only").arg(file).output().unwrap().stdout;
        String::from_utf8_lossy(&symbols).lines().any(|line| line.ends_with(" cuInit"))
    };
    assert!(defines_cu_init(emulator()) && !defines_cu_init(std::env::current_exe().unwrap()));
}

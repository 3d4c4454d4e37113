//! Giving a test a process, and so an emulator, of its own.

use std::process::{Command, ExitCode, Termination};

use crate::take_reports;

/// In the new process, this holds the name of the test.
const VARIABLE: &str = "CUDRIVE_ISOLATED_TEST";

/// Runs `test` in a process of its own, so that its faults and reports reach no other test.
///
/// Make this call the whole body of a `#[test]` function. It starts the test program again, with
/// only that test selected. `test` may return a `Result`, and may [`configure`](crate::configure) the
/// emulator before installing it.
///
/// ```no_run
/// #[test]
/// fn adds() {
///     cudrive_emulator::isolated(|| {
///         cudrive_emulator::install_if_no_gpu()?;
///         // From here on, use cudrive as usual.
///         Ok::<(), Box<dyn std::error::Error>>(())
///     });
/// }
/// ```
///
/// # Panics
/// If `test` panics or returns an error, or leaves a [report](take_reports) behind. Also if this
/// thread is not one on which the standard test harness runs a test.
#[allow(clippy::test_attr_in_doctest, reason = "the example shows a test")]
#[track_caller]
pub fn isolated<R: Termination>(test: impl FnOnce() -> R) {
    let thread = std::thread::current();
    let name = thread
        .name()
        .filter(|&name| name != "main")
        .expect("call `isolated` on the thread of a #[test] function");
    let done = format!("{VARIABLE}: {name} has passed");
    if let Ok(selected) = std::env::var(VARIABLE) {
        assert_eq!(selected, name, "call `isolated` on the thread of a #[test] function");
        assert!(test().report() == ExitCode::SUCCESS, "the test returned an error");
        assert!(take_reports().is_empty(), "the emulator has reported mistakes");
        return println!("{done}");
    }
    let mut command = Command::new(std::env::current_exe().expect("the test program has a path"));
    command
        .args(["--exact", "--include-ignored", "--nocapture", "--test-threads=2", "--", name])
        .env(VARIABLE, name);
    let output = command.output().expect("the test program can be started");
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    print!("{stdout}");
    assert!(
        output.status.success() && stdout.contains(&done),
        "the test's process failed ({}):\n{stderr}",
        output.status
    );
}

//! Runs a test on a GPU or on the emulator, within a time limit.
//!
//! Each function here is a test's whole body. Where it starts a process for the test, it runs the
//! test binary again with that one test selected. On the emulator, a test also fails if it leaves a
//! report or a live object behind.

use std::io::Write;
use std::process::{Command, Output};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, Once, PoisonError, RwLock};
use std::time::Duration;

pub use cudrive_emulator::{Backend, Config};

/// A test's outcome.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Holds the name of the variant that a child process is to run.
const CHILD_VARIABLE: &str = "CUDRIVE_TEST_CHILD";
const TIME_LIMIT: Duration = Duration::from_secs(240);

/// A child process has a share of this.
static DEVICE: RwLock<()> = RwLock::new(());

/// What the process runs on.
pub fn backend() -> Backend {
    cudrive_emulator::install_if_no_gpu().unwrap_or_else(|error| panic!("{error}"))
}

/// Runs `test` on a GPU if there is one, or else on the emulator.
pub fn anywhere(test: impl FnOnce() -> Outcome) {
    if is_child() || announce() == Backend::Emulator {
        return isolated(test);
    }
    // Starting a process and a context for each test would take minutes. Captures and waits reach
    // across a context, so the tests take turns instead.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    with_time_limit(test);
}

/// As [`anywhere`], while no other test's process has the GPU. It is for a test that reads or fills the GPU's free memory.
pub fn alone(test: impl FnOnce() -> Outcome) {
    anywhere(|| {
        let _alone = DEVICE.write().unwrap_or_else(PoisonError::into_inner);
        test()
    });
}

/// As [`anywhere`], always in a process of its own.
pub fn isolated(test: impl FnOnce() -> Outcome) {
    in_child("", &[], || {
        let backend = backend();
        test()?;
        check_clean(backend)
    });
}

/// As [`isolated`], for a test that kills its context. What it leaves behind is not checked.
pub fn faulting(test: impl FnOnce() -> Outcome) {
    in_child("", &[], || {
        backend();
        test()
    });
}

/// Runs `test` on the emulator, even where there is a GPU.
pub fn emulated(test: impl FnOnce() -> Outcome) {
    emulated_as(Config::new(), test);
}

/// Runs `test` on the emulator, posing as `config` says. A test may call this with several.
pub fn emulated_as(config: Config, test: impl FnOnce() -> Outcome) {
    emulated_messily(config, || test().and_then(|()| check_clean(Backend::Emulator)));
}

/// As [`emulated_as`], without checking what the test leaves behind.
pub fn emulated_messily(config: Config, test: impl FnOnce() -> Outcome) {
    let variables =
        [(cudrive_emulator::BACKEND_VARIABLE, "emulator"), (cudrive_sys::DRIVER_VARIABLE, "")];
    in_child(&format!("{config:?}"), &variables, || {
        cudrive_emulator::configure(config);
        cudrive_emulator::install()?;
        test()
    });
}

/// Runs `test` in a process of its own, with these environment variables and no driver chosen.
///
/// `variant` tells apart several calls in one test.
pub fn in_child(variant: &str, variables: &[(&str, &str)], test: impl FnOnce() -> Outcome) {
    if let Some(output) = child_output(variant, variables, test) {
        let (stdout, stderr) =
            (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        let passed = output.status.success() && stdout.contains(&finished(variant));
        assert!(passed, "the test's process failed ({}):\n{stdout}\n{stderr}", output.status);
    }
}

/// As [`in_child`], but gives the parent the child's output unjudged. The child gets `None`.
pub fn child_output(
    variant: &str,
    variables: &[(&str, &str)],
    test: impl FnOnce() -> Outcome,
) -> Option<Output> {
    match std::env::var(CHILD_VARIABLE) {
        Ok(wanted) if wanted == format!("variant {variant}") => {
            with_time_limit(test);
            println!("{}", finished(variant));
            None
        }
        Ok(_) => None,
        Err(_) => {
            let _share = DEVICE.read().unwrap_or_else(PoisonError::into_inner);
            let thread = std::thread::current();
            let mut command =
                Command::new(std::env::current_exe().expect("the test binary has a path"));
            command.args([
                thread.name().expect("a test's thread has its name"),
                "--exact",
                "--include-ignored",
            ]);
            command
                .args(["--nocapture", "--test-threads=2"])
                .env(CHILD_VARIABLE, format!("variant {variant}"));
            Some(command.envs(variables.iter().copied()).output().expect("the test binary starts"))
        }
    }
}

fn finished(variant: &str) -> String {
    format!("finished variant <{variant}>")
}

/// Whether this process was started for one test.
pub fn is_child() -> bool {
    std::env::var_os(CHILD_VARIABLE).is_some()
}

/// Says once what the tests run on, past the test runner's capture of output.
fn announce() -> Backend {
    static ONCE: Once = Once::new();
    let backend = backend();
    ONCE.call_once(|| _ = writeln!(std::io::stderr(), "these tests run on {backend}"));
    backend
}

fn with_time_limit(test: impl FnOnce() -> Outcome) {
    let (running, ended) = mpsc::channel::<()>();
    let name = std::thread::current().name().unwrap_or("a test").to_owned();
    let watchdog = std::thread::spawn(move || {
        if ended.recv_timeout(TIME_LIMIT) == Err(RecvTimeoutError::Timeout) {
            _ = writeln!(std::io::stderr(), "{name} ran for more than {TIME_LIMIT:?}");
            std::process::abort();
        }
    });
    let outcome = test();
    drop(running);
    watchdog.join().expect("the watchdog does not panic");
    outcome.unwrap_or_else(|error| panic!("{error}"));
}

/// On the emulator, fails if there is a report or a live object.
pub fn check_clean(backend: Backend) -> Outcome {
    if backend == Backend::Emulator {
        assert_eq!(cudrive_emulator::take_reports(), [], "the emulator found mistakes");
        assert_eq!(cudrive_emulator::live_objects(), [""; 0], "objects were leaked");
    }
    Ok(())
}

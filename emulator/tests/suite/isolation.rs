//! `isolated`, as users call it.

use cudrive_emulator::{install, isolated};

use crate::raw::*;

fn fault() {
    install().unwrap();
    let gpu = Gpu::open();
    gpu.store(gpu.a, 8, 1);
    status!(gpu, cuStreamSynchronize(gpu.a));
}

#[test]
#[should_panic = "the emulator has reported mistakes"]
fn a_test_that_leaves_a_report_fails() {
    isolated(fault);
}

#[test]
#[should_panic = "no luck"]
fn a_test_that_returns_an_error_fails() {
    isolated(|| Err::<(), _>("no luck"));
}

#[test]
fn a_test_has_an_emulator_of_its_own() {
    isolated(|| {
        assert_eq!(cudrive_emulator::call_count(), 0);
        fault();
        assert_eq!(cudrive_emulator::take_reports().len(), 1);
    });
}

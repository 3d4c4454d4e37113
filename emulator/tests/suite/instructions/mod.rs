//! Every form of instruction that the emulator runs, on awkward inputs, against a GPU's results.
//!
//! `forms.txt` has the forms, and `answers.txt` has what a GPU gave. After changing the forms or their
//! inputs, record the answers again on a GPU of compute capability 9.0:
//!
//! ```sh
//! CUDRIVE_RECORD_ANSWERS=$PWD/emulator/tests/suite/instructions/answers.txt \
//!     cargo test -p cudrive-emulator --test suite -- --ignored the_emulator_equals_the_gpu
//! ```
//!
//! That test also prints the inputs on which the emulator differs, which a digest cannot tell.

mod agreement;
mod answers;
mod coverage;
mod forms;
mod kernels;
mod values;

use self::answers::Answers;
use self::forms::Form;
use self::kernels::Runner;
use self::values::{Columns, ROWS};
use crate::raw::*;

fn describe(form: &Form, columns: &Columns, row: usize, [real, found]: [u64; 2]) -> String {
    let inputs: Vec<_> = form.inputs.iter().map(|input| columns[input][row]).collect();
    format!("{}: for {inputs:x?} the GPU gives {real:x}, not {found:x}", form.code)
}

#[test]
fn every_form_gives_the_recorded_answers() {
    anywhere(|gpu| {
        let (families, answers) = (forms::families(), Answers::recorded());
        let runner = Runner::new(gpu, &families);
        let mut differences = Vec::new();
        for (index, family) in families.iter().enumerate() {
            differences.extend(answers.differences(family, &runner.run(index), &runner.columns));
        }
        assert!(
            differences.is_empty(),
            "{}\nRun `the_emulator_equals_the_gpu` on a GPU to see the values, or to record them.",
            differences.join("\n")
        );
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_emulator_equals_the_gpu() {
    anywhere(|gpu| {
        assert_eq!(test_harness::backend(), test_harness::Backend::Gpu);
        static EMULATOR: std::sync::LazyLock<Driver> =
            std::sync::LazyLock::new(cudrive_emulator::driver);
        let (families, emulator) = (forms::families(), Gpu::open_on(&EMULATOR, 0));
        let (on_gpu, on_emulator) =
            (Runner::new(gpu, &families), Runner::new(&emulator, &families));
        let (mut recording, mut differences) = (answers::HEADER.to_owned(), Vec::new());
        let columns = &on_gpu.columns;
        for (index, family) in families.iter().enumerate() {
            let (real, emulated) = (on_gpu.run(index), on_emulator.run(index));
            recording += &answers::line(family, &real);
            for (form, (real, emulated)) in family.iter().zip(real.iter().zip(&emulated)) {
                let pairs = real.iter().zip(emulated).flat_map(|(real, emulated)| {
                    (0..ROWS).map(|row| (row, [real[row], emulated[row]]))
                });
                let wrong =
                    pairs.filter(|&(row, pair)| !agreement::agree(form, columns, row, pair));
                differences
                    .extend(wrong.take(3).map(|(row, pair)| describe(form, columns, row, pair)));
            }
        }
        if let Some(path) = std::env::var_os("CUDRIVE_RECORD_ANSWERS") {
            std::fs::write(path, recording).unwrap();
        }
        assert!(differences.is_empty(), "{}", differences.join("\n"));
    });
}

/// `ptxas` accepts these, but a GPU does not compute what their names say. The last needs `sm_100`.
#[test]
fn forms_without_a_known_answer_fail_by_name() {
    let codes = [
        "madc.hi.u16 h, h, h, h",
        "fma.rz.bf16 h, h, h, h",
        "fma.rm.bf16x2 r, r, r, r",
        "add.rn.f32.f16 r, h, r",
    ];
    for (index, code) in codes.into_iter().enumerate() {
        // A process for each case, since a fault kills the context. The configuration tells them apart.
        test_harness::emulated_messily(test_harness::Config::new().devices(index + 1), || {
            let gpu = Gpu::open();
            let library =
                gpu.load(kernel(90, &format!(".reg .b16 h; .reg .b32 r; {code};")).as_bytes());
            assert_eq!(gpu.launch_from(library, "k", gpu.a, 1, args![0u64, 0u64]), SUCCESS);
            assert_ne!(status!(gpu, cuStreamSynchronize(gpu.a)), SUCCESS);
            let [report] = &cudrive_emulator::take_reports()[..] else { panic!("not one report") };
            assert_eq!(report.kind(), cudrive_emulator::ReportKind::Unsupported);
            assert!(report.to_string().contains(code.split(' ').next().unwrap()), "{report}");
            Ok(())
        });
    }
}

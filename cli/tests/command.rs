//! The command, as people run it.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

/// Its success, output and errors, with `driver` as the driver.
fn run_on(driver: &Path, args: &[&str]) -> (bool, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cudrive"));
    command
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../kernels"))
        .env("CUDRIVE_DRIVER", driver);
    let output = command.args(args).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.success(), stdout, stderr)
}

fn run(args: &[&str]) -> (bool, String, String) {
    run_on(Path::new("no-such-driver"), args)
}

fn run_on_emulator(args: &[&str]) -> (bool, String, String) {
    let name =
        format!("{}cuda_emulator{}", std::env::consts::DLL_PREFIX, std::env::consts::DLL_SUFFIX);
    run_on(&std::env::current_exe().unwrap().with_file_name(name), args)
}

#[test]
fn inspect_prints_a_table() {
    let expected = "\
Targets
  PTX 8.0 for sm_75

Kernel weigh
  #  offset  size  kind
  0  0       8     integer
  1  8       8     integer
  2  16      4     integer

Kernel _ZN4tour7reverseIfEEvPT_
  void tour::reverse<float>(float*)
  #  offset  size  kind
  0  0       8     integer

Variables
  kind      size  name
  device    4     calls
  constant  16    weights
  managed   8     balance
";
    assert_eq!(run(&["inspect", "library.ptx"]), (true, expected.to_owned(), String::new()));
    assert!(run(&["inspect", "testing.ptx"]).1.contains("  2  64?     64    -\n"));
}

#[test]
fn inspect_filters_by_name_and_architecture_and_tells_what_is_written() {
    let inspect = |args: &[&str]| -> Value {
        serde_json::from_str(&run(&[&["inspect", "--json"], args].concat()).1).unwrap()
    };
    let written = |report: &Value| {
        Value::from_iter(
            report["kernels"][0]["params"].as_array().unwrap().iter().map(|p| p["written"].clone()),
        )
    };
    let old = inspect(&["--name", "scatter", "--arch", "sm_75,8.0", "writes.fatbin"]);
    assert_eq!(
        (written(&old), old["targets"].as_array().unwrap().len()),
        (json!([false, false, true]), 1)
    );
    assert_eq!(written(&inspect(&["--name=scatter", "writes.fatbin"])), json!([null, null, true]));
    let scales = inspect(&["--name", "scale<float,", "bindings.fatbin"]);
    assert_eq!(scales["kernels"].as_array().unwrap().len(), 2);
    assert!(
        run(&["inspect", "--arch=80", "writes.fatbin"])
            .1
            .contains("those architectures\n\nTargets\n  PTX 8.0 for sm_75")
    );
    assert!(run(&["inspect", "--arch=hopper", "writes.fatbin"]).2.contains("as sm_90"));

    let program = env!("CARGO_BIN_EXE_cudrive");
    assert_eq!(inspect(&[program])["format"], "host_code");
    assert_eq!(run(&["inspect", program]).1, "No device code\n\nNo kernels\n");
}

#[test]
fn inspect_prints_the_same_json_parameters_for_every_form() {
    for file in [
        "images.ptx",
        "images.sm_90.cubin",
        "images.fatbin",
        "images.compressed.fatbin",
        "images.zstd.fatbin",
    ] {
        let report: Value = serde_json::from_str(&run(&["inspect", "--json", file]).1).unwrap();
        let kernels = report["kernels"].as_array().unwrap();
        let params = kernels.iter().find(|kernel| kernel["name"] == "seven").unwrap()["params"]
            .as_array()
            .unwrap();
        let layout: Value =
            params.iter().map(|param| json!([param["offset"], param["size"]])).collect();
        assert_eq!(
            (kernels.len(), layout),
            (3, json!([[0, 1], [8, 8], [16, 2], [32, 16], [48, 3], [56, 8], [64, 1]])),
            "{file}"
        );
        assert_eq!(report["format"], file.rsplit('.').next().unwrap());
    }
}

#[test]
fn inspect_says_why_the_kernels_of_lto_ir_are_not_listed() {
    const LTO_IR: u8 = 8;
    let plain = include_bytes!("../../kernels/images.fatbin");
    let (dir, mut lto) = (tempfile::tempdir().unwrap(), plain.to_vec());
    let first_payload = u32::from_le_bytes(lto[24..28].try_into().unwrap()) as usize;
    (lto[16], lto[16 + 64 + first_payload]) = (LTO_IR, LTO_IR);
    let path = dir.path().join("lto.fatbin");
    for (image, kernels) in [(lto.clone(), 0), ([&lto[..], plain].concat(), 3)] {
        std::fs::write(&path, image).unwrap();
        let (succeeded, table, _) = run(&["inspect", path.to_str().unwrap()]);
        assert!(succeeded && table.contains("LTO IR") && !table.contains("No kernels"), "{table}");
        let json = run(&["inspect", "--json", path.to_str().unwrap()]).1;
        let report: Value = serde_json::from_str(&json).unwrap();
        assert_eq!(report["kernels"].as_array().unwrap().len(), kernels);
        assert!(report["warning"].as_str().unwrap().contains("nvcc -dlink"));
    }
}

#[test]
fn names_from_a_file_stay_text() {
    let dir = tempfile::tempdir().unwrap();
    let (mut cubin, name) =
        (include_bytes!("../../kernels/images.sm_90.cubin").to_vec(), "\x1b[2J\u{9b}\n");
    while let Some(at) = cubin.windows(7).position(|window| window == b"add_one") {
        cubin[at..at + 7].copy_from_slice(name.as_bytes());
    }
    let path = dir.path().join("odd.cubin");
    std::fs::write(&path, cubin).unwrap();
    let (table, json) = (
        run(&["inspect", path.to_str().unwrap()]).1,
        run(&["inspect", "--json", path.to_str().unwrap()]).1,
    );
    let error = run(&["inspect", "\x1b[2J"]).2;
    assert!(
        [&table, &json, &error]
            .iter()
            .all(|text| text.chars().all(|c| matches!(c, '\n' | ' '..='~')))
    );
    assert!(table.contains(r"Kernel \u{1b}[2J\u{9b}\n"), "{table}");
    let report: Value = serde_json::from_str(&json).unwrap();
    assert!(report["kernels"].as_array().unwrap().iter().any(|kernel| kernel["name"] == name));
}

#[test]
fn a_bad_file_fails_with_its_name_and_the_cause() {
    for (file, cause) in [("missing.ptx", "os error"), ("vector.cu", "CUDA C++"), (".", "os error")]
    {
        let (succeeded, stdout, stderr) = run(&["inspect", file]);
        assert!(
            !succeeded && stdout.is_empty() && stderr.contains(file) && stderr.contains(cause),
            "{stderr}"
        );
    }
}

#[test]
fn devices_lists_each_gpu() {
    let (succeeded, table, _) = run_on_emulator(&["devices"]);
    assert!(succeeded && table.lines().count() == 3 && table.contains("4096 MiB"), "{table}");
    let report: Value = serde_json::from_str(&run_on_emulator(&["devices", "--json"]).1).unwrap();
    assert_eq!(
        (&report["devices"][1]["ordinal"], &report["devices"][1]["compute_capability"]),
        (&json!(1), &json!("9.0"))
    );
    let (succeeded, _, error) = run(&["devices"]);
    assert!(!succeeded && error.contains("no CUDA driver"), "{error}");
}

#[test]
fn doctor_names_the_driver_or_says_what_to_do() {
    let (succeeded, report, _) = run_on_emulator(&["doctor"]);
    assert!(
        succeeded
            && report.contains("cuda_emulator")
            && report.contains("(not a GPU): runs a kernel"),
        "{report}"
    );
    let (succeeded, report, _) = run(&["doctor"]);
    assert!(
        !succeeded && report.contains("no-such-driver") && report.contains("unset CUDRIVE_DRIVER"),
        "{report}"
    );
}
